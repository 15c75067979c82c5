"""Fits of data with missing entries, and of lists of entries."""

import tracemalloc
from functools import partial

import numpy as np
import oracles
import pytest
from oracles import (
    add_noise,
    assert_true_error,
    compute_full_tensor,
    compute_relative_error,
    make_image,
    make_random_ring,
    make_random_tucker,
)

import tenfold

CALLS = {
    "tucker": partial(tenfold.tucker, rank=2),
    "tucker-any-rank": tenfold.tucker,
    "tucker-rtol": partial(tenfold.tucker, rtol=0.08),
    "ring": partial(tenfold.tensor_ring, rank=2, max_iter=150),
    "train": partial(tenfold.tensor_train, rank=2, max_iter=150),
    "train-size": partial(tenfold.tensor_train, max_params=100),
    "compress": partial(tenfold.compress, rtol=0.08, max_iter=40),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
CLEAN = compute_full_tensor(make_random_tucker((12, 11, 10), (2, 2, 2), seed=3))
X = add_noise(CLEAN, 0.05)


def draw_mask(shape, fraction, seed=0):
    return np.random.default_rng(seed).random(shape) < fraction


def draw_entries(model, count, seed=0):
    flat = np.random.default_rng(seed).choice(np.prod(model.shape), count, replace=False)
    indices = np.stack(np.unravel_index(flat, model.shape), axis=1)
    return indices, model.entries(indices)


@every_call
def test_fit_ignores_values_at_missing_entries(call):
    observed_mask = draw_mask(X.shape, 0.6)
    first, *others = (
        call(np.where(observed_mask, X, np.nan)),
        call(np.where(observed_mask, X, 1e9), observed=observed_mask),
        call(np.where(observed_mask, X, np.inf), observed=observed_mask.astype(int)),
        call(np.ma.array(np.where(observed_mask, X, -7), mask=~observed_mask)),
    )
    assert all(
        np.array_equal(compute_full_tensor(first.model), compute_full_tensor(other.model))
        for other in others
    )


@every_call
@pytest.mark.parametrize(
    ("dtype", "scale"), [("float64", 1e-120), ("float32", 1e20), ("complex64", 1j)]
)
def test_completion_keeps_the_input_dtype(backend, call, dtype, scale):
    observed_mask, x = draw_mask(X.shape, 0.6), (scale * X).astype(dtype)
    fit = call(backend.array(x), observed=backend.array(observed_mask))
    assert assert_true_error(fit, x, observed_mask) <= 0.08
    filled = backend.host(fit.model.to_dense(), dtype)
    assert compute_relative_error(scale * CLEAN[~observed_mask], filled[~observed_mask]) < 0.08
    assert 0.02 < fit.validation_error < 0.12


@pytest.mark.parametrize(
    ("shape", "rank", "shared", "count", "dtype"),
    [
        ((60, 60, 60), (3, 3, 3), [(0, 1, 2)], 2000, "float64"),
        ((50, 60, 40), (3, 2, 3), [], 3500, "complex128"),
        ((30, 30, 30), (3, 3, 3), [], 2700, "float32"),
        ((14, 12, 14, 3), (2, 3, 2, None), [(0, 2)], 1500, "float64"),
        ((80, 70), (3, 3), [], 2200, "float64"),
    ],
)
def test_exact_recovery_from_few_entries(backend, shape, rank, shared, count, dtype):
    truth = make_random_tucker(shape, rank, shared, dtype=dtype)
    indices, values = draw_entries(truth, count)
    fit = tenfold.complete(
        backend.array(indices), backend.array(values), shape, rank, shared=shared
    )
    limit = 1e-5 if dtype == "float32" else 1e-8
    assert (
        compute_relative_error(
            compute_full_tensor(truth), backend.host(fit.model.to_dense(), dtype)
        )
        < limit
    )
    assert fit.model.shared == tuple(shared)
    assert max(fit.error, fit.validation_error) < 10 * limit


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((12, 12, 12), 700, "complex128"),
        ((70, 70, 70), 6000, "float64"),
        ((7,) * 4, 900, "float64"),
    ],
)
def test_exact_recovery_of_a_ring(backend, shape, count, dtype):
    truth = make_random_ring(shape, 2, dtype=dtype)
    indices, values = draw_entries(truth, count)
    fit = tenfold.complete(indices, backend.array(values), shape, 2, format="ring")
    assert (
        compute_relative_error(
            compute_full_tensor(truth), backend.host(fit.model.to_dense(), dtype)
        )
        < 1e-8
    )
    assert fit.model.sensitivity() < 1.05 * truth.sensitivity()


@pytest.mark.parametrize("noise", [0, 0.1])
def test_completion_finds_the_rank_and_tolerates_excess_rank(noise):
    clean = compute_full_tensor(make_random_tucker((30, 32, 28), (2, 4, 3)))
    x, observed_mask = add_noise(clean, noise), draw_mask(clean.shape, 0.2)
    chosen, excess_rank_fit = (
        tenfold.tucker(x, observed=observed_mask),
        tenfold.tucker(x, 7, observed=observed_mask),
    )
    assert chosen.model.rank == (2, 4, 3)
    assert (
        max(
            compute_relative_error(clean, compute_full_tensor(fit.model))
            for fit in (chosen, excess_rank_fit)
        )
        < 0.5 * noise + 1e-7
    )


def test_ring_completion_finds_the_bonds():
    truth = make_random_ring((12, 12, 12), 2)
    fit = tenfold.complete(*draw_entries(truth, 900), truth.shape, format="ring")
    assert fit.model.rank == (2, 2, 2)
    assert compute_relative_error(compute_full_tensor(truth), compute_full_tensor(fit.model)) < 1e-7


@pytest.mark.parametrize(
    "call", [partial(tenfold.tucker, rank=(25, 25, 3)), partial(tenfold.tensor_ring, rank=5)]
)
def test_validation_error_is_accurate_at_a_high_rank(call):
    x = make_image(64, 64)
    observed_mask = draw_mask(x.shape, 0.25)
    fit = call(x, observed=observed_mask)
    missing_error = compute_relative_error(
        x[~observed_mask], compute_full_tensor(fit.model)[~observed_mask]
    )
    assert missing_error < 0.08
    assert fit.validation_error == pytest.approx(missing_error, rel=0.35)
    assert len(fit.history["validation"]) == fit.iterations


def test_noise_is_reported_as_unpredictable():
    x = np.random.default_rng(1).standard_normal((15, 15, 15))
    fit = tenfold.tucker(x, 5, observed=draw_mask(x.shape, 0.3))
    assert "no better than" in fit.notes[0]
    assert float(fit.model.norm()) < np.linalg.norm(x.ravel())


@pytest.mark.parametrize("method", ["als", "ssc", "ssm"])
def test_every_ring_method_accepts_missing_entries(method):
    observed_mask = draw_mask(X.shape, 0.6)
    fit = tenfold.tensor_ring(X, 2, method=method, observed=observed_mask, max_iter=300)
    assert assert_true_error(fit, X, observed_mask) < 0.06


def test_sensitivity_is_controlled_with_missing_entries():
    observed_mask = draw_mask(X.shape, 0.6)
    unbounded = tenfold.tensor_ring(X, 2, observed=observed_mask)
    bound = 0.5 * unbounded.model.sensitivity()
    assert tenfold.tensor_ring(
        X, 2, observed=observed_mask, max_sensitivity=bound
    ).model.sensitivity() <= bound * (1 + 1e-9)
    corrected = tenfold.correct_sensitivity(
        np.where(observed_mask, X, np.nan), unbounded.model, rtol=2 * unbounded.error
    )
    assert assert_true_error(corrected, X, observed_mask) <= 2 * unbounded.error
    assert corrected.model.sensitivity() < 0.95 * unbounded.model.sensitivity()


@every_call
def test_empty_slices_are_reported(call):
    observed_mask = draw_mask(X.shape, 0.7)
    observed_mask[:, [2, 5]] = False
    fit = call(X, observed=observed_mask)
    assert fit.empty_slices == {1: (2, 5)}
    assert any("mode 1" in note and "2, 5" in note for note in fit.notes)
    assert np.abs(compute_full_tensor(fit.model)).max() < 3 * np.abs(X).max()


@every_call
@pytest.mark.parametrize("value", [0.0, 3.0])
@pytest.mark.parametrize("count", [1, 4, 60])
def test_constant_data_and_very_few_entries(call, value, count):
    x = np.full((5, 4, 6), np.nan)
    x.ravel()[np.random.default_rng(0).choice(x.size, count, replace=False)] = value
    fit = call(x)
    assert np.isfinite(compute_full_tensor(fit.model)).all()
    assert assert_true_error(fit, x, ~np.isnan(x)) < (0.1 if count > 4 or not value else 1)


@pytest.mark.parametrize("format", ["tucker", "ring"])
def test_memory_follows_the_entries_and_not_the_shape(format):
    rng, shape = np.random.default_rng(0), (30_000,) * 5
    tracemalloc.start()
    fit = tenfold.complete(
        rng.integers(30_000, size=(20_000, 5)),
        rng.standard_normal(20_000),
        shape,
        2,
        format=format,
        max_iter=3,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.model.shape == shape
    assert peak < 80_000_000


def test_completion_starts_from_init():
    truth = make_random_tucker((40, 40, 40), (3, 3, 3))
    fit = tenfold.complete(*draw_entries(truth, 600), truth.shape, 3, init=truth)
    assert (
        compute_relative_error(compute_full_tensor(truth), compute_full_tensor(fit.model)) < 1e-10
    )


def test_complete_drops_duplicate_and_nan_entries():
    indices, values = draw_entries(make_random_tucker((9, 9, 9), (2, 2, 2)), 300)
    clean_fit = tenfold.complete(indices[1:], values[1:], (9, 9, 9), 2)
    redundant_fit = tenfold.complete(
        np.vstack([indices, indices[5:50]])[::-1],
        np.r_[np.nan, values[1:], values[5:50]][::-1],
        (9, 9, 9),
        2,
    )
    np.testing.assert_array_equal(
        compute_full_tensor(clean_fit.model), compute_full_tensor(redundant_fit.model)
    )


@pytest.mark.parametrize(
    ("indices", "values", "options", "expected_message"),
    [
        ([[0, 0], [0, 3]], [1, 2], {}, r"indices\[1\] = \(0, 3\) is out of range"),
        ([[0, -1], [0, 1]], [1, 2], {}, "negative"),
        (
            [[0, 1], [1, 1], [0, 1]],
            [1, 2, 3],
            {},
            r"\(0, 1\), in rows 0 and 2, with the different values",
        ),
        ([[0, 1]], [1, 2], {}, "one per row"),
        ([[0, 1]], [np.inf], {}, "infinite"),
        ([], [], {}, "no observed entry"),
        ([[0, 1]], [1], {"format": "tree"}, "format must be"),
        ([[0, 1]], [1], {"format": "ring", "shared": (0, 1)}, "takes no shared"),
    ],
)
def test_complete_rejects_invalid_entries(indices, values, options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        tenfold.complete(indices, values, (3, 3), 1, **options)


def test_entries_stay_distinct_where_flat_indices_overflow():
    shape, corner = (2**16,) * 5, 2**16 - 1
    indices = np.array([[0, 1, 2, 3, 4], [1, 1, 2, 3, 4], [corner, 1, 2, 3, 4]])
    fit = tenfold.complete(indices, [1.0, 2.0, 3.0], shape, 1)
    assert oracles.compute_relative_error(
        [1.0, 2.0, 3.0], fit.model.entries(indices)
    ) == pytest.approx(fit.error, abs=1e-6)
