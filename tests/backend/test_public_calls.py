"""Every public call on single-precision arrays gives NumPy's result on each backend.

That includes devices without float64, and PyTorch under autocast and TF32.
"""

from contextlib import ExitStack

import numpy as np
import pytest
from oracles import (
    add_noise,
    compute_full_tensor,
    compute_relative_error,
    make_random_ring,
    make_random_tucker,
)

import tenfold
from tenfold import riemann

SHAPE = (9, 9, 7)
TUCKER = make_random_tucker(SHAPE, (3, 3, 2)).to(dtype="float32")
FACTORS = np.random.default_rng(0).standard_normal((3, 9, 3)).astype("float32")
MODELS = {
    "tucker": TUCKER,
    "ring": make_random_ring(SHAPE, 2).to(dtype="float32"),
    "cp": tenfold.CP(np.ones(3, "float32"), [FACTORS[0], FACTORS[1], FACTORS[2, :7]]),
}
X = add_noise(compute_full_tensor(TUCKER), 1e-3).astype("float32")
OBSERVED = np.random.default_rng(1).random(SHAPE) > 0.2
INDICES = np.argwhere(OBSERVED)


@pytest.fixture
def library(any_backend):
    """The backend, with PyTorch set to multiply in reduced precision."""
    with ExitStack() as stack:
        if any_backend.name.startswith("torch"):
            torch = any_backend.xp
            stack.enter_context(torch.autocast(any_backend.device.split(":")[0], torch.bfloat16))
            stack.callback(torch.set_float32_matmul_precision, "highest")
            torch.set_float32_matmul_precision("medium")
        yield any_backend


def to_numpy(library, result):
    """A result's values in double precision, after a check of its library, device and dtype."""
    if isinstance(result, float):
        return result
    if hasattr(result, "to_parameters"):
        assert all(library.host(array, "float32").size for array in result.arrays)
        return result.to(np, "cpu", "float64").to_dense()
    return library.host(result, "float32").astype("float64")


FITS = {
    "tucker": lambda x: tenfold.tucker(x, rtol=1e-4),
    "tucker shared": lambda x: tenfold.tucker(x, (6, 6, 2), shared=(0, 1)),
    "tucker missing": lambda x: tenfold.tucker(x, (3, 3, 2), observed=OBSERVED),
    "tucker streamed": lambda x: tenfold.tucker(x, (3, 3, 2), observed=OBSERVED, memory=100_000),
    "tucker init": lambda x: tenfold.tucker(x, (3, 3, 2), init=tenfold.tucker(x, 2).model),
    "train": lambda x: tenfold.tensor_train(x, rtol=2e-3),
    "ring": lambda x: tenfold.tensor_ring(x, 3, max_iter=40),
    "cp": lambda x: tenfold.cp(x, 6, max_iter=40),
    "cp nonnegative": lambda x: tenfold.cp(x, 2, nonnegative=True, max_iter=10),
    "tucker nonnegative": lambda x: tenfold.tucker(x, 2, nonnegative=True, max_iter=10),
    "select_rank": lambda x: tenfold.select_rank(x, "cp", 2).fit,
    "compress": lambda x: tenfold.compress(x, max_params=95, max_iter=5),
    "correct": lambda x: tenfold.correct_sensitivity(
        x, tenfold.tensor_train(x, 3).model, max_iter=3
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_fit_reports_its_true_error(library, name):
    fit = FITS[name](library.array(X))
    mask = OBSERVED if "missing" in name or "streamed" in name else ...
    error = compute_relative_error(X[mask], to_numpy(library, fit.model)[mask])
    assert fit.error == pytest.approx(error, rel=0.02, abs=1e-6)
    assert error <= 1.5 * FITS[name](X).error + 1e-4


def test_complete_takes_the_librarys_arrays(library):
    values, indices = library.array(X[OBSERVED]), library.array(INDICES)
    fit = tenfold.complete(indices, values, SHAPE, rank=(3, 3, 2))
    assert compute_relative_error(X, to_numpy(library, fit.model)) < 2e-3


METHODS = {
    "to_dense": lambda model, x: model.to_dense(),
    "entries": lambda model, x: model.entries(INDICES),
    "slice": lambda model, x: model[2:5, ::-2, [1, 3]],
    "norm": lambda model, x: model.norm(),
    "inner": lambda model, x: model.inner(model),
    "inner dense": lambda model, x: model.inner(x),
    "spectrum": lambda model, x: model.spectrum(0)[:2],
    "sensitivity": lambda model, x: model.sensitivity(),
    "arithmetic": lambda model, x: (model + 2 * model) * model - 1.5,
    "round": lambda model, x: (model + model).to_tucker().round(rtol=1e-4),
    "sum": lambda model, x: model.sum(axis=(0, 1)),
    "mean": lambda model, x: model.mean(axis=2),
    "multiply_mode": lambda model, x: model.multiply_mode(x[0, :, :], 2),
}
MODEL_METHODS = {
    "tucker": {"share": lambda model, x: model.share((0, 1))},
    "ring": {
        "balance": lambda model, x: model.balance(),
        "to_train": lambda model, x: model.to_train(),
        "round ring": lambda model, x: (model + model).round(rtol=1e-4),
    },
    "cp": {
        "normalize": lambda model, x: model.normalize(),
        "transform": lambda model, x: model.transform(x, mode=0),
    },
}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in MODELS for name in METHODS | MODEL_METHODS[kind]]
)
def test_model_method_matches_double_precision(library, kind, name):
    method, model = (METHODS | MODEL_METHODS[kind])[name], MODELS[kind]
    expected = method(model.to(dtype="float64"), X.astype("float64"))
    expected = expected.to_dense() if hasattr(expected, "to_dense") else expected
    actual = to_numpy(library, method(library.model(model), library.array(X)))
    assert compute_relative_error(np.atleast_1d(expected), np.atleast_1d(actual)) < 2e-5


def test_the_codec_keeps_its_bound(library):
    encoded = tenfold.encode(library.array(X), atol=1e-2)
    decoded = tenfold.decode(encoded, xp=library.xp, device=library.device)
    assert np.abs(to_numpy(library, decoded) - X).max() <= 1e-2


def test_a_saved_model_keeps_its_values(library, tmp_path):
    tenfold.save(tmp_path / "model.npz", library.model(TUCKER))
    assert (
        compute_relative_error(
            compute_full_tensor(TUCKER), compute_full_tensor(tenfold.load(tmp_path / "model.npz"))
        )
        < 1e-6
    )


@pytest.mark.parametrize("kind", ["dense", "entries", "function"])
def test_minimize_reaches_single_precision(library, kind):
    target = compute_full_tensor(TUCKER).astype("float32")
    x, start = (
        library.array(target),
        tenfold.tucker(add_noise(target, 0.1).astype("float32"), (3, 3, 2)),
    )
    if kind == "function" and not (library.name == "jax" or library.name.startswith("torch")):
        with pytest.raises(TypeError, match="value_and_derivatives"):
            riemann.minimize(lambda point: point.norm(), library.model(start.model))
        return
    loss = {
        "dense": lambda: riemann.LeastSquares(x),
        "entries": lambda: riemann.LeastSquares(INDICES, library.array(target[OBSERVED])),
        "function": lambda: lambda point: ((point.to_dense() - x) ** 2).sum(),
    }[kind]()
    fit = riemann.minimize(loss, library.model(start.model), max_iter=25)
    assert compute_relative_error(target, to_numpy(library, fit.model)) < 2e-5


def test_manifold_geometry_matches_double_precision(library):
    def compute_step(point, x):
        manifold = riemann.TuckerManifold.of(point)
        gradient = manifold.gradient(point, riemann.LeastSquares(2 * x))
        moved = manifold.retract(point, -0.5 * (gradient + manifold.project(point, x)))
        return manifold.retract(moved, 0.1 * manifold.transport(point, moved, gradient))

    expected = compute_step(TUCKER.to(dtype="float64"), X.astype("float64")).to_dense()
    actual = to_numpy(library, compute_step(library.model(TUCKER), library.array(X)))
    assert compute_relative_error(expected, actual) < 2e-5


@pytest.mark.parametrize("kind", MODELS)
def test_models_are_jax_pytrees(any_backend, kind):
    if any_backend.name != "jax":
        pytest.skip("needs JAX")
    jax = pytest.importorskip("jax")
    model, expected = any_backend.model(MODELS[kind]), MODELS[kind].to_dense()
    assert len(jax.tree.leaves(model)) == len(model.arrays)
    doubled = jax.jit(lambda item: 2 * item)(model)
    assert compute_relative_error(2 * expected, to_numpy(any_backend, doubled)) < 1e-6

    def compute_loss(item):
        return (
            item.norm() ** 2
            + item.inner(item)
            + item.entries(INDICES[:1])[0] * 0
            + item[0].sum() * 0
        )

    # The tensor is linear in each array, so <array, gradient> = 2 · loss for a quadratic loss.
    gradient = jax.jit(jax.grad(compute_loss))(model)
    assert type(gradient) is type(model)
    for array, derivative in zip(model.arrays, gradient.arrays, strict=True):
        assert float((array * derivative).sum()) == pytest.approx(4 * np.sum(expected**2), rel=1e-4)
