"""The CP model, against dense computations by the definition."""

import pickle

import numpy as np
import pytest
from cp_oracles import compute_dense, contract_cp, create_random_cp
from oracles import (
    DTYPES,
    compute_full_tensor,
    draw_gaussian,
    make_random_ring,
    make_random_tucker,
    unfold_mode,
)

import tenfold
from tenfold import CP

SHAPE = (4, 5, 4, 3)


def assert_array_close(backend, actual, expected, dtype="float64"):
    tolerance = 300 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(backend.host(actual), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rank", [2, 7])
def test_reading_matches_the_definition(backend, dtype, rank):
    host_model = create_random_cp(SHAPE, rank, [(0, 2)], dtype=dtype)
    model, x = backend.model(host_model), compute_dense(host_model)
    spectrum = model.spectrum(1)
    for actual, expected in (
        (model.to_dense(), x),
        (model.to_tucker().to_dense(), x),
        (model.normalize().to_dense(), x),
        (model[1:3, :, [0, 2]], x[1:3, :, [0, 2]]),
        (model.entries([[3, 4, 0, 1]]), x[3, 4, 0, 1:2]),
        (model.norm(), np.linalg.norm(x.ravel())),
        (spectrum, np.linalg.svd(unfold_mode(x, 1))[1][: spectrum.shape[0]]),
    ):
        assert_array_close(backend, actual, expected, dtype)
    assert model.to_tucker().shared == model.shared == ((0, 2),)
    assert model.n_params == rank * (1 + 4 + 5 + 3)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_algebra_matches_the_definition(backend, dtype):
    operands = [create_random_cp(SHAPE, 2 + k, [(0, 2)], k, dtype) for k in range(2)]
    (a, b), (x, y) = map(backend.model, operands), map(compute_dense, operands)
    matrix = draw_gaussian(np.random.default_rng(0), (2, 4))
    for actual, expected in (
        (a - 2 * b + 3, x - 2 * y + 3),
        (a * b, x * y),
        (a.sum(axis=1), x.sum(axis=1)),
        (a.mean(axis=(0, 3)), x.mean(axis=(0, 3))),
        (a.multiply_mode(matrix, 0), np.tensordot(matrix, x, 1)),
    ):
        assert_array_close(backend, actual.to_dense(), expected)
    assert_array_close(backend, a.sum(), x.sum())
    assert (a * b + 1).shared == ((0, 2),)
    assert a.sum(axis=1).shared == ((0, 1),)
    others = [
        make_random_tucker(SHAPE, (2, None, 3, 2), dtype=dtype),
        make_random_ring(SHAPE, 2, dtype=dtype),
    ]
    for other, z in (
        (b, y),
        (backend.array(y), y),
        *((backend.model(m), compute_full_tensor(m)) for m in others),
    ):
        assert_array_close(backend, a.inner(other), np.vdot(x, z))
    assert_array_close(
        backend, backend.model(others[1]).inner(a), np.vdot(compute_full_tensor(others[1]), x)
    )


def test_norm_resolves_a_difference_of_near_equals():
    model = create_random_cp(SHAPE, 3)
    assert float((model * (1 + 1e-11) - model).norm()) == pytest.approx(1e-11 * model.norm(), 1e-3)
    assert float((model * 1e200).norm()) == pytest.approx(1e200 * model.norm())


def test_spectrum_at_a_high_rank():
    model = create_random_cp((6, 7, 8), 70, dtype="complex128")
    expected = np.linalg.svd(unfold_mode(compute_dense(model), 2))[1]
    np.testing.assert_allclose(model.spectrum(2), expected, rtol=1e-9)


def test_normalize_gives_unit_columns_sorted_by_weight():
    model = create_random_cp(SHAPE, 3) + 0 * create_random_cp(SHAPE, 1)
    model = CP(model.weights, [model.factors[0] * [1, 1, 0, 1], *model.factors[1:]]).normalize()
    for factor in model.factors:
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
    assert model.weights[0] > model.weights[1] > model.weights[2] == model.weights[3] == 0
    assert all((factor.max(axis=0) >= -factor.min(axis=0)).all() for factor in model.factors[1:])


@pytest.mark.parametrize("shared", [(), [(0, 2)]])
def test_sensitivity_matches_finite_differences_at_the_best_scaling(shared):
    model = create_random_cp((4, 9, 4), 2, shared).normalize()

    def sum_squared_derivatives(scales):
        bases = {
            g: a * np.abs(model.weights) ** (1 / 3) * scales[g[0]] for g, a in model.bases.items()
        }
        x, total = compute_dense(CP.from_validated_arrays(np.ones(2), bases)), 0.0
        for group, factor in bases.items():
            for step in 1e-7 * np.eye(factor.size).reshape(-1, *factor.shape):
                moved = CP.from_validated_arrays(np.ones(2), bases | {group: factor + step})
                total += np.sum((compute_dense(moved) - x) ** 2) / 1e-14
        return total

    values = [sum_squared_derivatives([s, s**-2, s]) for s in np.linspace(0.84, 0.94, 11)]
    assert min(values) == pytest.approx(model.sensitivity(), rel=1e-3)
    assert (model * 8).sensitivity() == pytest.approx(16 * model.sensitivity())


def test_noise_gains_match_finite_differences():
    model = create_random_cp((4, 3, 4), 2, [(0, 2)])
    arrays, structure = model.to_parameters()
    for name, gains in model.compute_noise_gains().items():
        array, total = arrays[name], 0.0
        for step in 1e-7 * np.eye(array.size).reshape(-1, *array.shape):
            moved = CP.from_parameters(arrays | {name: array + step}, structure)
            total += np.sum((compute_dense(moved) - compute_dense(model)) ** 2) / 1e-14
        assert np.broadcast_to(gains, array.shape).sum() == pytest.approx(total, rel=1e-5)


def test_files_pickles_and_tensorly_keep_the_model(tmp_path):
    model = create_random_cp(SHAPE, 3, [(0, 2)])
    tenfold.save(tmp_path / "model.npz", model)
    for copy in (tenfold.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert copy.shared == model.shared
        np.testing.assert_array_equal(copy.to_dense(), model.to_dense())
    tensorly = pytest.importorskip("tensorly")
    np.testing.assert_allclose(tensorly.cp_to_tensor(model.to_tensorly()), model.to_dense())
    peer = tensorly.random.random_cp(SHAPE, 2, random_state=0)
    np.testing.assert_allclose(CP.from_tensorly(peer).to_dense(), contract_cp(*peer))


@pytest.mark.parametrize(("bonds", "rank"), [((2, 2, 2), 7), ((2, 3, 1), 6)])
def test_a_ring_converts_through_paralind(bonds, rank):
    ring = make_random_ring((4, 5, 6), bonds)
    model = ring.to_paralind().to_cp()
    assert model.rank == rank
    np.testing.assert_allclose(compute_dense(model), compute_full_tensor(ring), atol=1e-12)


def test_gradients_flow_through_a_model(backend, torch):
    host_model = create_random_cp(SHAPE, 2)
    weights = backend.array(host_model.weights).requires_grad_()
    model = CP(weights, [backend.array(factor) for factor in host_model.factors])
    (gradient,) = torch.autograd.grad(model.norm() ** 2, weights)
    components = [contract_cp(unit, host_model.factors) for unit in np.eye(2)]
    expected = [2 * np.vdot(component, compute_dense(host_model)) for component in components]
    np.testing.assert_allclose(backend.host(gradient), expected)


@pytest.mark.parametrize(
    ("weights", "factors", "shared", "expected_message"),
    [
        (None, [np.ones((3, 2))], (), "two or more"),
        (None, [np.ones((3, 2)), np.ones((3, 1))], (), r"factors\[1\] must have shape \(size, 2\)"),
        (None, [np.ones(3), np.ones((3, 1))], (), r"factors\[0\] must have shape"),
        ([1.0], [np.ones((3, 2))] * 2, (), r"weights must have shape \(2,\)"),
        ([1.0, np.nan], [np.ones((3, 2))] * 2, (), "finite"),
        (None, [np.ones((3, 2)), np.zeros((3, 2))], (0, 1), "different factors"),
    ],
)
def test_constructor_rejects_invalid_arrays(weights, factors, shared, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        CP(weights, factors, shared)
