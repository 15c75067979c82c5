"""CP fits, against planted models and dense computations."""

from functools import partial

import numpy as np
import pytest
from cp_oracles import (
    assert_reported_error,
    compute_dense,
    compute_min_congruence,
    create_border_rank_tensor,
    create_collinear_cp,
    create_random_cp,
)
from oracles import DTYPES, add_noise, draw_gaussian, make_image, unfold_mode

import tenfold
from tenfold import CP, Status, cp

TRUTH = create_random_cp((20, 7, 16), 3)
X = add_noise(compute_dense(TRUTH), 0.05)
NONNEGATIVE_TRUTH = create_random_cp((20, 9, 16), 3, nonnegative=True)
MASK = np.random.default_rng(1).random(X.shape) < 0.7


def run_plain_als(x, rank, sweep_count):
    factors = [np.random.default_rng(k).standard_normal((n, rank)) for k, n in enumerate(x.shape)]
    for mode in [0, 1, 2] * sweep_count:
        left, right = factors[:mode] + factors[mode + 1 :]
        design = (left[:, None] * right).reshape(-1, rank)
        factors[mode] = np.linalg.lstsq(design, unfold_mode(x, mode).T)[0].T
    model = CP(None, factors).normalize()
    return model, np.linalg.norm(x - compute_dense(model)) / np.linalg.norm(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fit_recovers_planted_components(backend, dtype):
    truth = create_random_cp((20, 7, 16), 3, dtype=dtype)
    x = add_noise(compute_dense(truth), 0.05).astype(dtype)
    fit = cp(backend.array(x), 3)
    assert assert_reported_error(fit, x) < 0.05
    assert compute_min_congruence(fit.model, truth) > 0.99
    assert fit.status is Status.CONVERGED
    weights = backend.host(fit.model.weights, dtype)
    assert (np.diff(weights.real) <= 0).all()
    for factor in fit.model.factors:
        np.testing.assert_allclose(np.linalg.norm(backend.host(factor), axis=0), 1, rtol=1e-5)
    assert fit.history["sensitivity"][-1] == pytest.approx(fit.model.sensitivity(), rel=1e-4)


def test_fit_works_without_float64(any_backend):
    x = X.astype("float32")
    fit = cp(any_backend.array(x), 3)
    assert assert_reported_error(fit, x) < 0.05
    for result in (fit.model.norm(), fit.model.normalize().weights, fit.model.transform(x)):
        any_backend.host(result, "float32")


@pytest.mark.parametrize(
    ("shape", "rank", "n_init"),
    [((12, 12, 12), 5, None), ((8, 6, 7, 5), 4, None), ((9, 9, 9), 3, 4)],
)
def test_collinear_exact_tensors_are_solved(shape, rank, n_init):
    x = compute_dense(create_collinear_cp(shape, rank, 0.95))
    assert assert_reported_error(cp(x, rank, n_init=n_init), x) < 1e-9


def test_rank_above_every_mode_size_is_solved():
    x = compute_dense(create_random_cp((5, 5, 5), 6))
    assert assert_reported_error(cp(x, 6), x) < 1e-9


def test_a_matrix_gets_the_error_of_its_truncated_svd():
    x = make_image(30, 20)[..., 0].astype(float)
    singular_values = np.linalg.svd(x)[1]
    expected = np.linalg.norm(singular_values[4:]) / np.linalg.norm(singular_values)
    assert assert_reported_error(cp(x, 4), x) == pytest.approx(expected, rel=1e-4)


def test_components_stay_bounded_without_a_best_approximation():
    x = create_border_rank_tensor(noise=0.05)
    als_model, als_error = run_plain_als(x, 2, 1500)
    fit = cp(x, 2)
    assert assert_reported_error(fit, x) < 1.01 * als_error
    converged = cp(x, 2, tol=0, max_iter=1000).model
    continued = cp(x, 2, init=converged, tol=0, max_iter=300).model
    assert continued.weights[0] == pytest.approx(converged.weights[0], rel=0.02)
    assert continued.weights[0] < 20 * np.linalg.norm(x)
    assert als_model.weights[0] > np.linalg.norm(x)


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_components_stay_bounded_where_the_error_tends_to_zero(noise):
    x = create_border_rank_tensor(noise=noise)
    fit = cp(x, 2)
    assert fit.error < run_plain_als(x, 2, 500)[1]
    assert fit.model.weights[0] < 10 * np.linalg.norm(x)


@pytest.mark.parametrize(
    ("shape", "shared", "dtype"),
    [
        ((14, 5, 14), [(0, 2)], "float64"),
        ((6, 6, 6), [(0, 1, 2)], "float64"),
        ((5, 4, 5, 4), [(0, 2), (1, 3)], "float64"),
        ((4, 6, 6), [(1, 2)], "complex128"),
    ],
)
def test_shared_factors_are_recovered(backend, shape, shared, dtype):
    x = compute_dense(create_random_cp(shape, 3, shared, dtype=dtype))
    fit = cp(backend.array(add_noise(x, 0.01)), 3, shared=shared)
    assert fit.model.shared == tuple(shared)
    assert assert_reported_error(fit, add_noise(x, 0.01)) < 0.01


@pytest.mark.parametrize("nonnegative", [True, (0, 2)])
def test_nonnegative_fit_recovers_components_from_data_with_negative_entries(backend, nonnegative):
    x = add_noise(compute_dense(NONNEGATIVE_TRUTH), 0.1)
    assert x.min() < 0
    fit = cp(backend.array(x), 3, nonnegative=nonnegative)
    assert assert_reported_error(fit, x) < 0.1
    assert compute_min_congruence(fit.model, NONNEGATIVE_TRUTH) > 0.98
    minima = [backend.host(factor).min() for factor in fit.model.factors]
    assert minima[0] == minima[2] == 0
    assert (minima[1] == 0) if nonnegative is True else (minima[1] < 0)


def test_nonnegative_fit_of_negative_data_is_zero():
    fit = cp(-np.abs(X), 2, nonnegative=True)
    assert fit.error == pytest.approx(1)
    assert not fit.model.weights.any()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_weights_suppress_noisy_entries(backend, dtype):
    truth, rng = compute_dense(create_random_cp(X.shape, 3, dtype=dtype)), np.random.default_rng(0)
    deviations = np.where(MASK, 0.01, 3.0)
    x = truth + deviations * draw_gaussian(rng, X.shape, dtype)
    x[0, 0, :3] = np.nan
    fit = cp(backend.array(x), 3, weights=deviations**-2)
    assert_reported_error(fit, x, deviations**-2)
    assert np.abs(compute_dense(fit.model) - truth).max() < 0.1


@pytest.mark.parametrize(("shape", "fraction"), [((20, 7, 16), 0.5), ((40, 30, 35), 0.05)])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_missing_entries_are_predicted(backend, shape, fraction, dtype):
    truth = compute_dense(create_random_cp(shape, 2, dtype=dtype))
    x = np.where(np.random.default_rng(0).random(shape) < fraction, add_noise(truth, 0.01), np.nan)
    fit = cp(backend.array(x), 2)
    assert_reported_error(fit, x)
    assert np.linalg.norm(compute_dense(fit.model) - truth) < 0.01 * np.linalg.norm(truth)
    assert 0.005 < fit.validation_error < 0.02


def test_held_out_entries_choose_the_rank():
    assert tenfold.complete(np.argwhere(MASK), X[MASK], X.shape, format="cp").model.rank == 3


def test_slices_with_few_observed_entries_stay_in_range():
    rng = np.random.default_rng(0)
    truth = compute_dense(CP(None, [1 + 0.3 * rng.standard_normal((n, 3)) for n in (60, 12, 10)]))
    fractions = np.where(np.arange(60) < 20, 0.025, 0.6)[:, None, None]
    x = np.where(rng.random(truth.shape) < fractions, add_noise(truth, 0.05), np.nan)
    errors = compute_dense(cp(x, 3).model)[:20] - truth[:20]
    assert np.abs(errors).max() < np.ptp(truth) / 2
    assert errors.std() < truth.std() / 3


@pytest.mark.parametrize(
    "options", [{}, {"nonnegative": True}, {"weights": MASK + 0.5}, {"observed": MASK}]
)
def test_rtol_and_max_params_find_the_planted_rank(options):
    x = add_noise(compute_dense(create_random_cp(X.shape, 3, nonnegative=True)), 0.05)
    weights = options.get("weights", options.get("observed", 1.0))
    fit = cp(x, rtol=0.06, **options)
    assert assert_reported_error(fit, x, weights) <= 0.06
    assert fit.model.rank == 3
    assert cp(x, max_params=4 * 44 - 1, **options).model.rank == 3


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float64", 1e-13), ("float32", 1e-5), ("complex128", 0.3)]
)
def test_rtol_holds_for_noise_without_any_sweep(backend, dtype, rtol):
    x = draw_gaussian(np.random.default_rng(0), (5, 6, 4), dtype)
    assert assert_reported_error(cp(backend.array(x), rtol=rtol, max_iter=0), x) <= rtol


def test_unreachable_rtol_names_the_least_error():
    with pytest.raises(ValueError, match=r"rtol=0.1 cannot be reached.*least error is 0\.[67]"):
        cp(X[:4, :4, :4], rtol=0.1, nonnegative=True, n_init=1)


def test_compress_selects_cp_where_it_is_smallest():
    x = add_noise(compute_dense(create_random_cp((12, 13, 14), 8)), 0.01)
    fit = tenfold.compress(x, rtol=0.012)
    assert (type(fit.model), fit.model.rank) == (CP, 8)
    assert assert_reported_error(fit, x) <= 0.012


@pytest.mark.parametrize("size", [{"rank": 3}, {"rtol": 0.06}])
def test_streamed_fit_matches_the_fit_in_memory(size):
    x = add_noise(compute_dense(create_random_cp((70, 60, 50), 3)), 0.05)
    fit = cp(x, **size, memory="3MB")
    assert fit.model.rank == 3
    assert assert_reported_error(fit, x) < 0.05


@pytest.mark.parametrize("options", [{}, {"nonnegative": (1,)}, {"observed": MASK[:6, :6, :6]}])
def test_max_sensitivity_is_a_tight_bound(backend, options):
    x = create_border_rank_tensor(noise=0.05)
    free = cp(x, 2, **options)
    bound = CP(np.ones(2), np.ones((3, 6, 2)) / 6**0.5).sensitivity()
    fit = cp(backend.array(x), 2, max_sensitivity=bound, **options)
    assert 0.95 * bound < fit.model.sensitivity() <= bound
    assert free.error < assert_reported_error(fit, x, options.get("observed", 1.0)) < 0.5
    assert cp(x, 2, max_sensitivity=1e-3, max_iter=3, **options).model.sensitivity() <= 1e-3


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_correction_removes_cancelling_components(backend, dtype):
    truth = create_random_cp(X.shape, 3, dtype=dtype)
    x, pair = (
        add_noise(compute_dense(truth), 0.05),
        create_random_cp(X.shape, 1, seed=5, dtype=dtype),
    )
    model = truth + 100 * pair - 100 * pair
    fit = tenfold.correct_sensitivity(backend.array(x), backend.model(model))
    assert assert_reported_error(fit, x) <= np.linalg.norm(x - truth.to_dense()) / np.linalg.norm(x)
    assert fit.model.sensitivity() < truth.sensitivity()
    relaxed = tenfold.correct_sensitivity(x, model, rtol=0.2)
    assert 0.199 < assert_reported_error(relaxed, x) <= 0.2
    assert relaxed.model.sensitivity() < 0.9 * fit.model.sensitivity()


def test_correction_keeps_constraints_and_rejects_an_unreachable_rtol():
    truth = create_random_cp((8, 5, 8), 2, [(0, 2)], nonnegative=True)
    x = add_noise(compute_dense(truth), 0.05)
    model = tenfold.correct_sensitivity(x, truth, rtol=0.1).model
    assert model.shared == truth.shared
    assert min(array.min() for array in model.arrays) >= 0
    with pytest.raises(ValueError, match=r"rtol=0.001 is below the model's error"):
        tenfold.correct_sensitivity(x, truth, rtol=0.001)


def test_init_takes_a_model_factors_or_a_tensorly_model():
    tensorly = pytest.importorskip("tensorly")
    pair = TRUTH.to_tensorly()
    assert tenfold.correct_sensitivity(X, tensorly.cp_tensor.CPTensor(pair)).model.rank == 3
    for init in (TRUTH, pair, tensorly.cp_tensor.CPTensor(pair)):
        np.testing.assert_allclose(
            cp(X, 3, init=init, max_iter=0).model.to_dense(), TRUTH.to_dense()
        )
    for rank, init in ((3, list(TRUTH.factors)), (4, TRUTH), (3, TRUTH + 1), (3, 0 * TRUTH)):
        fit = cp(X, rank, init=init)
        assert fit.model.rank == rank
        assert assert_reported_error(fit, X) < 0.05


@pytest.mark.parametrize(
    "options", [{}, {"n_init": 3}, {"observed": MASK}, {"nonnegative": (1,), "weights": MASK + 1}]
)
def test_limits_and_callbacks(options):
    call, seen = partial(cp, X * 1e100, 3, **options), []
    stopped = call(callback=lambda fit: seen.append(fit) or fit.iterations == 2)
    assert (stopped.iterations, len(seen)) == (2, 2)
    weights = options.get("weights", options.get("observed", 1.0))
    for fit, status in (
        (call(max_iter=3), Status.MAX_ITER),
        (call(max_time=0), Status.TIME_LIMIT),
        (stopped, Status.STOPPED),
    ):
        assert fit.status is status
        assert fit.iterations <= 3
        assert_reported_error(fit, X * 1e100, weights)
    if "observed" not in options:
        assert_reported_error(seen[-1], X * 1e100, weights)


@pytest.mark.parametrize("size", [{"rank": 3}, {"rtol": 0.2}, {"rank": 2, "nonnegative": True}])
@pytest.mark.parametrize(
    "x",
    [
        np.zeros((6, 5, 4)),
        np.ones((16, 15, 14)),
        np.ones((1, 1)),
        np.abs(X[:1]),
        np.abs(X[:, :1, :1]),
        np.asfortranarray(NONNEGATIVE_TRUTH.to_dense()),
        NONNEGATIVE_TRUTH.to_dense() * 1e-250,
        (NONNEGATIVE_TRUTH.to_dense() * 1e30).astype("float32"),
        (NONNEGATIVE_TRUTH.to_dense() * 1e11).astype("float32"),
    ],
)
def test_degenerate_shapes_and_scales(x, size):
    limit = 1e-10 if x.min() == x.max() else 0.5
    assert assert_reported_error(cp(x, **size), x) <= limit


@pytest.mark.parametrize(
    ("options", "error", "expected_message"),
    [
        ({"rank": (2, 2, 2)}, TypeError, "rank must be an integer"),
        ({"weights": np.where(MASK, 1, -2)}, ValueError, r"weights must .*non-negative.* -2.0 at"),
        ({"weights": np.ones(16)}, ValueError, "weights must have the data's shape"),
        ({"weights": 0 * X}, ValueError, "weights must be positive"),
        ({"nonnegative": 1}, TypeError, "nonnegative must be True, False or modes"),
        ({"nonnegative": (3,)}, ValueError, "nonnegative names mode 3"),
        ({"nonnegative": True, "x": X * 1j}, TypeError, "nonnegative needs real data"),
        ({"nonnegative": [0], "shared": (0, 1), "x": X[:7]}, ValueError, "all or none"),
        ({"n_init": 10**9}, MemoryError, "a CP fit of rank 2 with n_init=1000000000"),
        ({"weights": MASK, "memory": "100kB"}, MemoryError, "weighted data cannot be streamed"),
        ({"n_init": 0}, ValueError, "n_init must be at least 1"),
        ({"n_init": 2, "init": TRUTH}, ValueError, "takes no n_init=2"),
        ({"init": TRUTH.to_tucker()}, TypeError, "init must be a CP model"),
        ({"init": TRUTH.factors[:2]}, ValueError, r"init has shape \(20, 7\)"),
        ({"max_sensitivity": -1}, ValueError, "max_sensitivity must be"),
        ({"max_sensitivity": 1, "rank": None, "rtol": 0.1}, ValueError, "needs rank"),
        ({"rank": None, "max_params": 43}, ValueError, "44"),
    ],
)
def test_invalid_arguments_are_named(options, error, expected_message):
    with pytest.raises(error, match=expected_message):
        cp(**{"x": X, "rank": 2} | options)


def create_disjoint_boxes(shape, count, seed):
    rng = np.random.default_rng(seed)
    labels = [np.r_[:count, rng.integers(0, count, size - count)] for size in shape]
    return compute_dense(CP(rng.uniform(0.5, 2, count), [np.eye(count)[row] for row in labels]))


@pytest.mark.parametrize("shape", [(50, 30, 40), (14, 12, 13, 11)])
@pytest.mark.parametrize("seed", range(2))
def test_nonnegative_fit_finds_every_disjoint_component(backend, shape, seed):
    x = create_disjoint_boxes(shape, 9, seed)
    assert assert_reported_error(cp(backend.array(x), 9, nonnegative=True), x) < 1e-4


@pytest.mark.parametrize("seed", range(2))
def test_completion_finds_every_disjoint_component(seed):
    x = create_disjoint_boxes((40, 36, 38), 10, seed)
    observed = np.random.default_rng(seed).random(x.shape) < 0.7
    assert cp(x, 10, nonnegative=True, observed=observed).error < 1e-4


@pytest.mark.without_host_offload
def test_sweep_is_repeated_where_rounding_makes_a_gram_matrix_singular(backend, monkeypatch):
    # Without a ridge, equal components cancel a pivot on every platform.
    monkeypatch.setattr("tenfold._decomposition.cp.als._RIDGE_EPS", 0.0)
    x, init = np.ones((4, 4, 4)), CP(np.ones(4) / 4, [np.ones((4, 4))] * 3)
    fit = cp(backend.array(2 * x), 4, init=backend.model(init))
    assert assert_reported_error(fit, 2 * x) < 1e-10


def test_shared_fit_finds_every_disjoint_component():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rows, columns = (np.eye(8)[np.r_[:8, rng.integers(0, 8, n)]] for n in (30, 20))
        x = compute_dense(CP(rng.uniform(0.3, 2, 8), [rows, rows, columns]))
        assert assert_reported_error(cp(x, 8, shared=(0, 1)), x) < 1e-6
