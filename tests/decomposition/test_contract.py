"""The rules that every fit follows, whatever its format."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    add_noise,
    assert_true_error,
    compute_full_tensor,
    compute_relative_error,
    make_image,
    make_random_tucker,
)

import tenfold
from tenfold import Status

FORMATS = [tenfold.tucker, tenfold.tensor_train, tenfold.tensor_ring]
CALLS = {
    "tucker": partial(tenfold.tucker, rank=3),
    "tucker-rtol": partial(tenfold.tucker, rtol=0.2),
    "tucker-size": partial(tenfold.tucker, max_params=150),
    "train": partial(tenfold.tensor_train, rank=3),
    "train-rtol": partial(tenfold.tensor_train, rtol=0.2),
    "train-size": partial(tenfold.tensor_train, max_params=150),
    "ring": partial(tenfold.tensor_ring, rank=2, max_iter=60),
    "ring-rtol": partial(tenfold.tensor_ring, rtol=0.2, max_iter=60),
    "ring-size": partial(tenfold.tensor_ring, max_params=150, max_iter=60),
    "cp": partial(tenfold.cp, rank=5, max_iter=60),
    "compress": partial(tenfold.compress, rtol=0.2, max_iter=60),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
X = add_noise(compute_full_tensor(make_random_tucker((9, 8, 7), (3, 3, 3))), 0.1)


def compute_baseline_error(x):
    """The error of a rank-1 truncation by NumPy, which a zero or untrained model cannot match."""
    truncated = x = oracles.to_double(x) / np.abs(x).max()
    for mode in range(x.ndim):
        vector = np.linalg.svd(oracles.unfold_mode(truncated, mode), full_matrices=False)[0][:, :1]
        projectors = [vector @ vector.conj().T if k == mode else None for k in range(x.ndim)]
        truncated = oracles.expand_factors(truncated, projectors)
    return compute_relative_error(x, truncated)


@every_call
@pytest.mark.parametrize("dtype", ["uint8", "int64", "bool"])
def test_integers_fit_as_their_float_copy(backend, call, dtype):
    x = make_image(12, 10)
    x = x > 128 if dtype == "bool" else x.astype(dtype)
    fit = call(backend.array(x))
    assert fit.error == call(backend.array(x.astype(float))).error
    backend.host(fit.model.to_dense(), "float64")
    assert assert_true_error(fit, x) <= max(0.2, compute_baseline_error(x))


@every_call
@pytest.mark.parametrize("dtype", oracles.DTYPES)
def test_dtype_and_device_are_kept_and_the_input_untouched(backend, call, dtype):
    x = (X * np.exp(1j * np.arange(7)) if "complex" in dtype else X).astype(dtype)
    given = backend.array(x)
    fit = call(given)
    backend.host(fit.model.to_dense(), dtype)
    np.testing.assert_array_equal(backend.host(given), x)
    assert assert_true_error(fit, x) < 0.6
    assert all(len(column) == fit.iterations for column in fit.history.values())


@every_call
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_constant_data(backend, call, value):
    x = np.full((6, 5, 4), value)
    fit = call(backend.array(x))
    assert fit.error <= value * 1e-12
    np.testing.assert_allclose(backend.host(fit.model.to_dense()), x, atol=value * 1e-11)


@every_call
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        ("float64", 1e-250),
        ("float64", 1e250),
        ("float32", 1e-30),
        ("float32", 1e30),
        ("float32", 1e12),
    ],
)
def test_error_is_independent_of_the_data_scale(backend, call, dtype, scale):
    x = (X * scale).astype(dtype)
    actual = assert_true_error(call(backend.array(x)), x)
    assert actual == pytest.approx(call(X).error, rel=0.25)
    assert actual < 0.8 * compute_baseline_error(X)


@every_call
@pytest.mark.parametrize("shape", [(1, 6, 5), (6, 1, 1), (1, 1), (4, 1, 5, 1)])
def test_modes_of_size_one(backend, call, shape):
    x = np.random.default_rng(0).standard_normal(shape)
    assert assert_true_error(call(backend.array(x)), x) < 0.5


@every_call
def test_views_and_other_containers(call):
    padded = np.zeros((18, 8, 21))
    padded[::2, :, ::-3] = X
    for equivalent in (
        np.asfortranarray(X),
        padded[::2, :, ::-3],
        X.tolist(),
        X.astype(">f8"),
        np.ma.array(X),
        X.astype(np.longdouble),
    ):
        fit = call(equivalent)
        assert assert_true_error(fit, X) == pytest.approx(call(X).error, rel=0.02)
        assert fit.model.dtype == np.float64
    assert call(X.astype(np.float16)).model.dtype == np.float32
    assert call(np.broadcast_to(np.arange(7.0), X.shape)).error <= 0.2


@every_call
def test_torch_inputs_record_no_graph(backend, torch, call):
    x = backend.array(X).requires_grad_()
    assert not call(x.permute(2, 0, 1)).model.to_dense().requires_grad
    assert call(x.to(torch.bfloat16)).model.dtype == torch.float32


@every_call
def test_the_same_call_gives_the_same_answer_from_any_thread(call):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    with ThreadPoolExecutor(3) as pool:
        seeds = [5, np.random.default_rng(5), 5]
        first, *others = pool.map(lambda rng: call(X, rng=rng).model.to_dense(), seeds)
    assert all(np.array_equal(first, other) for other in others)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_seed_gives_the_same_start_on_every_backend(backend):
    errors = [
        tenfold.tensor_ring(x, 2, method="als", max_iter=3, rng=seed).error
        for x, seed in ((X, 1), (backend.array(X), 1), (X, 2))
    ]
    assert errors[0] == pytest.approx(errors[1], rel=1e-8)
    assert errors[0] != pytest.approx(errors[2], rel=1e-8)


@settings(max_examples=25)
@given(
    oracles.models(),
    st.sampled_from([*FORMATS, tenfold.compress]),
    st.sampled_from([0.5, 0.05, 1e-4]),
    st.integers(-30, 30),
)
def test_rtol_and_max_params_always_hold(model, call, rtol, power):
    x = (add_noise(compute_full_tensor(model), 0.02) * 10.0**power).astype(model.dtype)
    assert assert_true_error(call(x, rtol=rtol), x) <= rtol
    limit = sum(x.shape) + 1 + int(rtol * 100)
    fit = call(x, max_params=limit)
    assert fit.model.n_params <= limit
    assert assert_true_error(fit, x) <= 1.05 * compute_baseline_error(x) + 1e-5


@pytest.mark.parametrize("has_missing_entries", [False, True])
@pytest.mark.parametrize(
    "call", [partial(tenfold.tucker, rank=2, tol=0), partial(tenfold.tensor_ring, rank=2)]
)
def test_limits_callbacks_and_progress(call, has_missing_entries, capsys):
    x = add_noise(X, 2.0)
    observed = np.random.default_rng(0).random(x.shape) < (0.8 if has_missing_entries else 2)
    call, callback_fits = partial(call, x, observed=observed), []
    stopped = call(callback=lambda fit: callback_fits.append(fit) or fit.iterations == 2)
    assert (stopped.status, stopped.iterations, len(callback_fits)) == (Status.STOPPED, 2, 2)
    assert {fit.status for fit in callback_fits} == {Status.RUNNING}
    assert callback_fits[-1].error == pytest.approx(
        compute_relative_error(x[observed], compute_full_tensor(callback_fits[-1].model)[observed]),
        rel=0.1,
    )
    for fit, status in (
        (call(max_iter=3), Status.MAX_ITER),
        (call(max_time=0), Status.TIME_LIMIT),
        (stopped, Status.STOPPED),
    ):
        assert fit.status is status
        assert fit.iterations <= 3
        assert assert_true_error(fit, x, observed) <= 1
    # With missing entries, shrinking nearly to zero is right for data that is mostly noise.
    assert has_missing_entries or assert_true_error(call(max_iter=50), x) < compute_baseline_error(
        x
    )
    assert capsys.readouterr() == ("", "")
    call(progress=True, max_iter=5)
    assert capsys.readouterr().err


@pytest.mark.parametrize("call", FORMATS)
@pytest.mark.parametrize(
    ("x", "options", "error", "expected_message"),
    [
        (X, {}, ValueError, "exactly one of rank, rtol and max_params, not none"),
        (X, {"rank": 2, "rtol": 0.1}, ValueError, "rank=2 and rtol=0.1"),
        (X, {"rank": 0}, ValueError, "rank must be at least 1, not 0"),
        (X, {"rank": 2.5}, TypeError, "rank must be an integer"),
        (X, {"rank": (2,) * 6}, ValueError, "rank must be"),
        (X, {"rtol": 1.5}, ValueError, "rtol must be"),
        (X, {"rtol": float("nan")}, ValueError, "rtol must be"),
        (X, {"rtol": 1e-17}, ValueError, "smallest that can is 8e-15"),
        (
            X.astype("float32"),
            {"rtol": 1e-9},
            ValueError,
            "float32; the smallest that can is 4e-06",
        ),
        (X, {"max_params": 5}, ValueError, "requires max_params >= 2[45]"),
        (X, {"rank": 2, "rng": "a"}, TypeError, "rng must be"),
        (X, {"rank": 2, "max_iter": -1}, ValueError, "max_iter"),
        (X, {"rank": 2, "observed": np.ones(3)}, ValueError, "observed must have"),
        (X, {"rank": 2, "observed": np.abs(X)}, ValueError, "no weights"),
        (X, {"rank": 2, "device": "tpu"}, ValueError, "device must be"),
        (np.ones(5), {"rank": 1}, ValueError, "two or more modes"),
        (np.ones((3, 0)), {"rank": 1}, ValueError, "none empty"),
        ([[1, 2], [3]], {"rank": 1}, ValueError, "rectangular"),
        ([["a"]], {"rank": 1}, TypeError, "numbers"),
        ([[1, np.inf]], {"rank": 1}, ValueError, r"infinity at \(0, 1\)"),
        ([[np.nan] * 2] * 2, {"rank": 1}, ValueError, "no observed entry"),
    ],
)
def test_fit_rejects_invalid_arguments(call, x, options, error, expected_message):
    with pytest.raises(error, match=expected_message):
        call(x, **options)


@pytest.mark.parametrize("call", [*FORMATS, tenfold.compress])
@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 8e-15), ("float32", 4e-6)])
def test_fit_reaches_the_minimum_rtol(call, dtype, rtol):
    for x in (X.astype(dtype), oracles.make_grid_function(20).astype(dtype)):
        assert assert_true_error(call(x, rtol=rtol), x) <= rtol


@pytest.mark.parametrize(
    ("shared", "rank", "expected_message"),
    [
        ((0, 1), 2, "equal sizes"),
        ((0, 0), 2, "twice"),
        ((0, 5), 2, "modes are 0 to 2"),
        ((0, 2), (2, 2, 3), "one integer rank"),
    ],
)
def test_fit_rejects_invalid_shared_groups(shared, rank, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        tenfold.tucker(np.ones((4, 5, 4)), rank, shared=shared)


def test_no_optional_library_is_imported():
    code = "import sys, tenfold; tenfold.compress([[1, 2], [3, 4]], rtol=0.1); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "cupy", "scipy", "matplotlib", "tensorly", "xarray", "PIL"} & set(modules)


@every_call
def test_results_of_small_tensors_stay_in_torch(backend, torch, call):
    x, callback_fits = backend.array(make_image(12, 10).astype("float32")), []
    fit = call(x=x.requires_grad_(), callback=callback_fits.append)
    assert_true_error(fit, x)
    for result in (fit, *callback_fits[:1], *fit.candidates):
        assert result.model is None or backend.host(result.model.to_dense(), "float32").any()


def test_nullable_data_frames_have_missing_entries():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(np.outer(np.arange(1, 30), np.arange(1, 9))).astype("Float64")
    frame.iloc[2, 3] = pandas.NA
    assert tenfold.tucker(frame, 1).model.to_dense()[2, 3] == pytest.approx(12)
    with pytest.raises(TypeError, match="must hold numbers"):
        tenfold.tucker(frame.astype(str), 1)
