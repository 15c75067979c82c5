"""Streamed fits of data with missing entries."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from counting_source import CountingSource
from oracles import (
    add_noise,
    compute_full_tensor,
    compute_relative_error,
    make_grid_function,
    make_random_tucker,
)

import tenfold

SHAPE = (90, 50, 60)
LOW_RANK = compute_full_tensor(make_random_tucker(SHAPE, (4, 3, 5)))
NOISY = add_noise(LOW_RANK, 0.05)
SCATTERED = np.random.default_rng(0).random(SHAPE) > 0.3
OCEAN = np.broadcast_to(np.hypot(*np.ogrid[-20:30, -35:25]) > 14, SHAPE)


def fit_observed(call, x, observed, memory="5MB"):
    """The fit, after a check of its error and peak memory, and the number of passes."""
    source = CountingSource(np.where(observed, x, np.nan).astype(x.dtype))
    tracemalloc.start()
    fit = call(source, memory=memory)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    assert fit.model.dtype == x.dtype
    assert fit.error == pytest.approx(
        compute_relative_error(x[observed], compute_full_tensor(fit.model)[observed]), rel=0.01
    )
    return fit, source.pass_count


@pytest.mark.parametrize("observed", [SCATTERED, OCEAN], ids=["scattered", "ocean"])
@pytest.mark.parametrize(
    ("call", "x"),
    [
        (partial(tenfold.tucker, rank=(4, 3, 5)), NOISY),
        (partial(tenfold.tucker, rtol=0.051), (1e-25 * NOISY).astype("float32")),
        (partial(tenfold.tucker, max_params=900), NOISY),
        (partial(tenfold.tensor_train, rank=(4, 5)), 1j * NOISY),
    ],
)
def test_missing_entries_are_recovered_to_the_noise_level(call, x, observed):
    fit, _ = fit_observed(call, x, observed)
    assert compute_relative_error(x[~observed], compute_full_tensor(fit.model)[~observed]) < 0.06
    assert fit.error <= 0.051


def test_an_excess_rank_does_not_reproduce_the_initial_imputation():
    fit = tenfold.tucker(LOW_RANK + 0, 9, observed=SCATTERED, memory="5MB")
    assert compute_relative_error(LOW_RANK, compute_full_tensor(fit.model)) < 1e-6


def test_a_land_mask_takes_few_passes_and_is_kept_compactly():
    x = 288 + make_grid_function(90)[:, :50, :60]
    fit, pass_count = fit_observed(partial(tenfold.tucker, rtol=1e-5), x, OCEAN)
    assert pass_count <= 5
    assert fit.error <= 1e-5
    assert fit.model.n_params <= 1.5 * tenfold.tucker(x, rtol=1e-5).model.n_params
    np.testing.assert_array_equal(fit.model.labels.missing_mask, ~OCEAN[:1])


def test_masks_and_observed_combine_and_empty_slices_are_reported():
    observed = np.ones(SHAPE, bool)
    observed[70] = False
    x = np.ma.masked_array(np.where(OCEAN & observed, 288 + NOISY / NOISY.std(), np.inf), ~OCEAN)
    fit = tenfold.tucker(CountingSource(x), 6, observed=observed, memory="5MB")
    assert fit.empty_slices == {0: (70,)}
    assert np.abs(fit.model[70] - 288).max() < 10
    np.testing.assert_array_equal(fit.model.labels.missing_mask, ~(OCEAN & observed))


def test_a_train_of_high_order_and_every_candidate_report_observed_errors():
    x, observed = make_grid_function(8, order=6), np.resize(SCATTERED, (8,) * 6)
    assert fit_observed(partial(tenfold.tensor_train, rtol=1e-3), x, observed)[0].error <= 1e-3
    fit = tenfold.compress(NOISY, rtol=0.06, observed=SCATTERED, memory="5MB", max_iter=5)
    for candidate in (item for item in fit.candidates if item.model is not None):
        expected = compute_relative_error(
            NOISY[SCATTERED], compute_full_tensor(candidate.model)[SCATTERED]
        )
        assert candidate.error == pytest.approx(expected, rel=0.01)


def test_data_that_could_be_loaded_is_streamed_if_completion_exceeds_the_limit():
    x = np.where(SCATTERED, NOISY, np.nan)
    tracemalloc.start()
    fit = tenfold.tucker(x, (4, 3, 5), memory=3.5 * x.nbytes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5 * x.nbytes
    assert fit.error < 0.051


def test_an_rtol_below_the_noise_is_refused():
    with pytest.raises(MemoryError, match=r"too small for rtol=0.001 \(rank .* gives 0.04"):
        tenfold.tucker(NOISY, rtol=0.001, observed=SCATTERED, memory="2MB")
