"""Completion of data with an offset, gaps, land and unevenly sampled slices."""

import tracemalloc

import numpy as np
import pytest
from oracles import compute_full_tensor, compute_relative_error, make_random_tucker

import tenfold
from tenfold import riemann
from tenfold._data.holdout import create_holdout
from tenfold._data.observed import ObservedEntries, estimate_completion_bytes
from tenfold._decomposition.tucker.completion_loss import (
    CompletionLoss,
    EntryEvaluator,
    compute_slice_densities,
)
from tenfold._decomposition.tucker.completion_structure import compute_sampling_features
from tenfold._decomposition.tucker.shrinkage import Prior, RowOperator

SHAPE = (36, 16, 20)


def generate_field(noise=0.05):
    """A travelling wave around 280, smooth along every mode."""
    t, y, x = np.ix_(*(np.linspace(0, 1, size) for size in SHAPE))
    field = 280 + 6 * y + 2 * np.sin(5 * t + 4 * x) * np.cos(2 * y) + 3 * t * x
    return field + noise * np.random.default_rng(0).standard_normal(SHAPE)


def create_mask(region):
    mask = np.zeros(SHAPE, dtype=bool)
    mask[region] = True
    return mask


def test_completion_loss_has_its_own_gradient(backend):
    rng, shape = np.random.default_rng(0), (9, 7, 9)
    indices = np.argwhere(rng.random(shape) < 0.5)
    values = backend.array(rng.standard_normal(len(indices)) * (1 + 0.5j))
    holdout = create_holdout(entries := ObservedEntries.from_entries(indices, values, shape), rng)
    manifold = riemann.TuckerManifold(shape, 3, shared=(0, 2))
    point = manifold.random_point(xp=backend.xp, device=backend.device, dtype="complex128")
    features = backend.array(np.linalg.qr(rng.standard_normal((7, 2)))[0] + 0j)
    prior = Prior(3.0, 2.0, ((0, 2),), 2, regressions={(1,): RowOperator(features=features)})
    densities = compute_slice_densities(holdout, point)
    loss = CompletionLoss(EntryEvaluator(entries), holdout, densities, prior, 0.1)
    assert riemann.check_gradient(loss, point).ok
    u, v = (manifold.random_tangent(point, seed) for seed in (1, 2))
    assert u.inner(loss.precondition(v)) == pytest.approx(v.inner(loss.precondition(u)))
    assert u.inner(loss.precondition(u)) > 0


@pytest.mark.parametrize("rank", [None, 3, 7, (None, 4, 4)])
@pytest.mark.parametrize("entry_count", [0, 2])
def test_undersampled_slice_stays_in_range(rank, entry_count):
    anomalies = compute_full_tensor(make_random_tucker(SHAPE, (2, 2, 2)))
    x = 280 + 3 * anomalies / anomalies.std()
    x += 0.05 * np.random.default_rng(0).standard_normal(SHAPE)
    missing_mask = create_mask(np.s_[11])
    missing_mask[11, 2 : 2 + entry_count, 5] = False
    estimates = tenfold.tucker(x.astype("float32"), rank, observed=~missing_mask).model[11]
    assert np.sqrt(np.mean((estimates - x[11]) ** 2)) < 1.5 * max(x[11].std(), x.std())


def test_missing_slices_of_an_ordered_mode_are_interpolated(backend):
    x, missing_mask = generate_field(), create_mask(np.s_[[6, 17, 18, 27]])
    fit = tenfold.tucker(backend.array(np.where(missing_mask, np.nan, x)), 4)
    error = compute_relative_error(x[missing_mask], compute_full_tensor(fit.model)[missing_mask])
    time_mean = np.broadcast_to(x.mean(axis=0), SHAPE)
    assert error < 0.1 * compute_relative_error(x[missing_mask], time_mean[missing_mask])
    assert 0.5 < fit.validation_error / error < 2


@pytest.mark.parametrize("region", [np.s_[[3, 12, 20, 30]], np.s_[:, [4, 9]]])
@pytest.mark.parametrize("scattered_fraction", [0, 0.6])
def test_validation_error_covers_unpredictable_slices(region, scattered_fraction):
    x, missing_mask = compute_full_tensor(make_random_tucker(SHAPE, (3, 3, 3))), create_mask(region)
    missing_mask |= np.random.default_rng(0).random(SHAPE) < scattered_fraction
    fit = tenfold.tucker(np.where(missing_mask, np.nan, x), 3)
    assert fit.error < 1e-6
    assert (
        0.5
        < fit.validation_error
        / compute_relative_error(x[missing_mask], compute_full_tensor(fit.model)[missing_mask])
        < 2
    )


@pytest.mark.parametrize("call", [tenfold.tucker, tenfold.tensor_train])
@pytest.mark.parametrize("size", [{"rtol": 0.01}, {"rtol": 1e-4}, {"max_params": 150}])
def test_validation_error_describes_the_returned_model(call, size):
    x, missing_mask = generate_field(), np.random.default_rng(1).random(SHAPE) < 0.2
    fit = call(np.where(missing_mask, np.nan, x), **size)
    error = compute_relative_error(x[missing_mask], compute_full_tensor(fit.model)[missing_mask])
    assert fit.validation_error == pytest.approx(error, rel=0.3)


def test_land_is_interpolated_without_completion(backend, monkeypatch):
    monkeypatch.delattr("tenfold._decomposition.imputation.TuckerCompletion")
    x, missing_mask = generate_field(), create_mask(np.s_[:, 5:9, 6:12])
    fit = tenfold.tucker(backend.array(np.where(missing_mask, np.nan, x)), rtol=5e-4)
    estimates = compute_full_tensor(fit.model)
    assert fit.error == pytest.approx(
        compute_relative_error(x[~missing_mask], estimates[~missing_mask])
    )
    assert fit.error <= 5e-4
    assert (
        compute_relative_error(x[missing_mask], estimates[missing_mask])
        < 3 * fit.validation_error
        < 0.01
    )
    assert fit.model.n_params < 1.5 * tenfold.tucker(x, rtol=5e-4).model.n_params


@pytest.mark.parametrize(
    ("x", "rank"),
    [(compute_full_tensor(make_random_tucker(SHAPE, (2, 2, 2))), 2), (generate_field(0), 4)],
)
def test_land_does_not_raise_the_rank_of_exact_data(x, rank):
    fit = tenfold.tucker(np.where(create_mask(np.s_[:, 5:9, 6:12]), np.nan, x), rtol=1e-6)
    assert max(fit.model.rank) <= rank


def test_excess_rank_is_pruned():
    x = compute_full_tensor(make_random_tucker((18, 20, 16), (2, 2, 2)))
    fit = tenfold.tucker(x, 8, observed=np.random.default_rng(0).random(x.shape) < 0.2)
    assert compute_relative_error(x, compute_full_tensor(fit.model)) < 1e-6


def test_sampling_features_reveal_the_groups_that_share_entries():
    rng, shape = np.random.default_rng(0), (160, 400)
    groups, genres = rng.integers(2, size=shape[0]), rng.integers(2, size=shape[1])
    popularities = rng.choice([0.08, 0.3], shape[1])
    all_features = []
    for rates in (np.where(groups[:, None] == genres, 1, 0.05) * popularities, 0.1):
        indices = np.argwhere(rng.random(shape) < rates)
        entries = ObservedEntries.from_entries(indices, np.ones(len(indices)), shape)
        all_features.append(compute_sampling_features(create_holdout(entries, rng), rng))
    features, signs = all_features[0][1,], 2.0 * genres - 1
    assert compute_relative_error(signs, features @ (features.T @ signs)) < 0.5
    assert all_features[1] == {}


@pytest.mark.parametrize("fraction", [0.012, 0.03, 0.5])
def test_completion_stays_within_its_memory_estimate(fraction):
    rng, shape = np.random.default_rng(0), (70, 60, 50)
    indices = np.argwhere(rng.random(shape) < fraction)
    values = make_random_tucker(shape, (6, 6, 6)).entries(indices)
    limit = estimate_completion_bytes(len(indices), shape)
    with pytest.raises(MemoryError, match="requires memory >="):
        tenfold.complete(indices, values, shape, memory=limit // 2)
    tenfold.complete(indices[:50], values[:50], shape, max_iter=2)
    tracemalloc.start()
    tenfold.complete(indices, values, shape, memory=limit, max_iter=25)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limit


def test_completion_without_time_returns_the_additive_model():
    x = generate_field()
    missing_mask = np.random.default_rng(0).random(SHAPE) < 0.5
    fit = tenfold.tucker(np.where(missing_mask, np.nan, x), 5, max_time=0)
    assert (fit.iterations, fit.status) == (0, tenfold.Status.TIME_LIMIT)
    assert compute_relative_error(x, compute_full_tensor(fit.model)) < 0.7 * compute_relative_error(
        x, np.full(SHAPE, x.mean())
    )
