"""Non-negative and weighted Tucker fits, and starts from factors alone."""

from functools import partial

import numpy as np
import pytest
from cp_oracles import assert_reported_error
from oracles import (
    add_noise,
    compute_full_tensor,
    compute_relative_error,
    draw_gaussian,
    make_random_tucker,
)

from tenfold import Status, Tucker, cp, tucker

SHAPE = (24, 20, 24)
MASK = np.random.default_rng(1).random(SHAPE) < 0.7


def create_nonnegative_tucker(rank=(3, 2, 3), shared=()):
    model = make_random_tucker(SHAPE, rank, shared)
    return model.map_arrays(lambda array: np.maximum(array + 0.5, 0))


TRUTH = create_nonnegative_tucker()
X = add_noise(compute_full_tensor(TRUTH), 0.05)


@pytest.mark.parametrize(
    ("rank", "shared", "dtype"),
    [((3, 2, 3), (), "float32"), ((3, 2, 3), [(0, 2)], "float64"), ((3, None, 2), (), "float64")],
)
def test_nonnegative_fit_reaches_the_noise_level(backend, rank, shared, dtype):
    x = add_noise(compute_full_tensor(create_nonnegative_tucker(rank, shared)), 0.05).astype(dtype)
    assert x.min() < 0
    fit = tucker(backend.array(x), rank, shared=shared, nonnegative=True)
    assert assert_reported_error(fit, x) < 0.051
    assert min(backend.host(array, dtype).min() for array in fit.model.arrays) >= 0
    assert fit.model.shared == tuple(shared)


def test_only_the_named_modes_are_constrained(backend):
    x = X - 2 * X.mean(axis=1, keepdims=True)
    fit = tucker(backend.array(x), (3, 2, 3), nonnegative=(0, 2))
    assert assert_reported_error(fit, x) < 1.01 * tucker(x, (3, 2, 3)).error
    minima = [backend.host(factor).min() for factor in fit.model.factors]
    assert minima[1] < 0 <= min(minima[0], minima[2])


@pytest.mark.parametrize(
    ("dtype", "rank", "nonnegative"),
    [
        ("float64", (3, 2, 3), True),
        ("complex128", (3, 2, 3), False),
        ("float64", (11, 10, 11), False),
    ],
)
def test_weights_suppress_noisy_entries(backend, dtype, rank, nonnegative):
    truth = compute_full_tensor(
        TRUTH if nonnegative else make_random_tucker(SHAPE, rank, dtype=dtype)
    )
    deviations = np.where(MASK, 0.01, 1.0) * np.abs(truth).std()
    x = truth + deviations * draw_gaussian(np.random.default_rng(0), SHAPE, dtype)
    fit = tucker(backend.array(x), rank, weights=deviations**-2, nonnegative=nonnegative)
    assert_reported_error(fit, x, deviations**-2)
    assert compute_relative_error(truth, compute_full_tensor(fit.model)) < 0.01


def test_nonnegative_fit_predicts_missing_entries():
    x = np.where(MASK, X, np.nan)
    for fit in (tucker(x, (3, 2, 3), nonnegative=True), tucker(x, nonnegative=True)):
        assert_reported_error(fit, x)
        assert (
            compute_relative_error(compute_full_tensor(TRUTH), compute_full_tensor(fit.model))
            < 0.02
        )
        assert min(array.min() for array in fit.model.arrays) >= 0
        assert 0.03 < fit.validation_error < 0.07


@pytest.mark.parametrize("options", [{"nonnegative": True}, {"weights": MASK * 1.0}])
def test_rtol_and_max_params_hold(options):
    fit = tucker(X, rtol=0.055, **options)
    assert assert_reported_error(fit, X, options.get("weights", 1.0)) <= 0.055
    assert fit.model.n_params <= 1.5 * TRUTH.n_params
    fit = tucker(X, max_params=TRUTH.n_params, **options)
    assert fit.model.n_params <= TRUTH.n_params
    assert fit.error < 0.1


def test_the_smallest_rtol_holds_for_nonnegative_data_only():
    x = np.random.default_rng(0).random((4, 5, 3))
    assert assert_reported_error(tucker(x, rtol=1e-12, nonnegative=True), x) <= 1e-12
    with pytest.raises(ValueError, match="negative entries of x leave an error of"):
        tucker(x - 0.5, rtol=0.1, nonnegative=True)


@pytest.mark.parametrize("x", [np.zeros((4, 5, 3)), np.ones((4, 5, 3)), -np.ones((4, 5, 3))])
def test_constant_data(x):
    assert assert_reported_error(tucker(x, 2, nonnegative=True), x) == pytest.approx(
        float(x.min() < 0), abs=1e-3
    )


def test_limits_and_callbacks():
    call = partial(tucker, X * 1e100, 3, nonnegative=True)
    for options, status in (
        ({"max_iter": 3}, Status.MAX_ITER),
        ({"max_time": 0}, Status.TIME_LIMIT),
        ({"callback": lambda fit: fit.model.core.max() > 1e100}, Status.STOPPED),
    ):
        fit = call(**options)
        assert (fit.status, fit.iterations <= 3) == (status, True)
        assert_reported_error(fit, X * 1e100)


@pytest.mark.parametrize("options", [{}, {"nonnegative": True}, {"observed": MASK}])
def test_init_takes_factors_alone_or_a_tensorly_model(options):
    tensorly = pytest.importorskip("tensorly")
    call = partial(tucker, X, (3, 2, 3), max_iter=0, **options)
    assert call(init=tensorly.tucker_tensor.TuckerTensor(TRUTH.to_tensorly())).error < 0.051
    assert call(init=list(TRUTH.factors)).error < 0.1
    assert call(init=list(make_random_tucker(SHAPE, (3, 2, 3), seed=3).factors)).error > 0.3


@pytest.mark.parametrize("seed", range(3))
def test_weighted_fit_of_excess_rank_does_not_diverge(backend, seed):
    x = np.indices((6, 9, 6, 11)).sum(axis=0).astype(np.float32)
    weights = np.random.default_rng(seed).integers(0, 3, x.shape)
    fit = tucker(backend.array(x), (6, 7, 6, 7), weights=weights)
    assert fit.status is Status.CONVERGED
    assert fit.error < 1e-5


@pytest.mark.parametrize("fit_function", [tucker, cp])
def test_nonnegative_rtol_ignores_negative_estimates_of_missing_entries(fit_function):
    x = np.indices((12, 11, 10)).sum(axis=0) - 9.0
    observed = x >= 0
    fit = fit_function(x, rtol=0.02, nonnegative=True, observed=observed)
    assert np.linalg.norm((fit.model.to_dense() - x)[observed]) <= 0.02 * np.linalg.norm(
        x[observed]
    )


@pytest.mark.parametrize("seed", [23, 30, 43])
def test_nonnegative_fit_separates_peaks(backend, seed):
    # For these seeds, the positive parts of the singular vectors lead to a local minimum.
    rng, rank = np.random.default_rng(seed), (5, 2, 3)
    offsets = [np.linspace(0, r, 24)[:, None] - np.arange(r) - rng.random(r) / 2 for r in rank]
    core = rng.random(rank) * (rng.random(rank) < 0.5)
    x = compute_full_tensor(Tucker(core, [np.exp(-4 * offset**2) for offset in offsets]))
    assert tucker(backend.array(x), rank, nonnegative=True, max_iter=300).error < 5e-3
