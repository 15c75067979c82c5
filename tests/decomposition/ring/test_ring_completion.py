"""Ring and train fits with missing entries estimate those entries and do not overfit."""

import numpy as np
import pytest
from oracles import (
    add_noise,
    assert_true_error,
    compute_full_tensor,
    compute_relative_error,
    make_random_ring,
)

import tenfold

FITS = [tenfold.tensor_ring, tenfold.tensor_train]


def draw_mask(shape, fraction):
    return np.random.default_rng(4).random(shape) < fraction


@pytest.mark.parametrize("fit_function", FITS)
def test_slice_with_two_entries_stays_near_the_other_slices(fit_function):
    truth = 290 + 4 * np.sin(np.indices((16, 12, 14)).T @ [2.0, 0.3, 0.4]).T
    observed = draw_mask(truth.shape, 0.6)
    observed[5] = False
    observed[5, 2, 3] = observed[5, 9, 8] = True
    x = truth + 0.2 * np.random.default_rng(0).standard_normal(truth.shape)
    estimate = compute_full_tensor(fit_function(x, 4, observed=observed, max_iter=300).model)
    assert np.abs(estimate[5] - truth[5]).max() < 10
    assert np.abs(np.delete(estimate - truth, 5, axis=0)).max() < 1


def test_empty_slice_of_an_ordered_mode_is_interpolated(backend):
    times = np.linspace(0, 3, 30)[:, None, None]
    patterns = np.random.default_rng(0).standard_normal((2, 6, 1)) * np.arange(1, 6)
    truth = np.sin(times) * patterns[0] + np.cos(times) * patterns[1]
    observed = np.ones(truth.shape, bool)
    observed[7] = False
    fit = tenfold.tensor_train(
        backend.array(add_noise(truth, 0.01)), 2, observed=observed, max_iter=50
    )
    assert compute_relative_error(
        truth[7], compute_full_tensor(fit.model)[7]
    ) < 0.1 * compute_relative_error(truth[7], truth.mean(axis=0))


@pytest.mark.parametrize(
    ("fit_function", "bonds", "rank"), [(FITS[0], (2, 2, 2), 4), (FITS[1], (1, 2, 2), 7)]
)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_rank_above_the_true_one_does_not_overfit(fit_function, bonds, rank, dtype):
    truth = compute_full_tensor(make_random_ring((18, 18, 18), bonds, dtype=dtype))
    x, observed = add_noise(truth, 0.3, seed=1), draw_mask(truth.shape, 0.3)
    expected, actual = (
        compute_relative_error(
            truth, compute_full_tensor(fit_function(x, bond, observed=observed).model)
        )
        for bond in (2, rank)
    )
    assert actual < 1.25 * expected < 0.2


def test_noise_is_predicted_no_worse_than_by_zero():
    x = np.random.default_rng(0).standard_normal((12, 12, 12))
    observed = draw_mask(x.shape, 0.3)
    fit = tenfold.tensor_train(x, 4, observed=observed)
    assert compute_relative_error(x[~observed], compute_full_tensor(fit.model)[~observed]) < 1.02


def test_train_rank_is_chosen_by_held_out_entries():
    truth = compute_full_tensor(make_random_ring((8, 9, 8), (1, 2, 2)))
    fit = tenfold.tensor_train(truth, observed=draw_mask(truth.shape, 0.6), max_iter=400)
    assert fit.model.rank == (1, 2, 2)
    assert compute_relative_error(truth, compute_full_tensor(fit.model)) < 1e-6


@pytest.mark.parametrize("fit_function", FITS)
def test_interrupted_completion_is_no_worse_than_the_mean(fit_function):
    x = 50 + compute_full_tensor(make_random_ring((6, 7, 8), 2))
    observed = draw_mask(x.shape, 0.5)
    fit = fit_function(x, 2, observed=observed, max_time=0)
    mean_error = compute_relative_error(x[observed], np.full(observed.sum(), x[observed].mean()))
    assert assert_true_error(fit, x, observed) <= 1.0001 * mean_error
