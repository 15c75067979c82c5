"""Validation and allocation measure on batches that the measured step has not used."""

import pytest


@pytest.mark.parametrize("batch_count", [8, 17, 300])
@pytest.mark.parametrize("allocates_ranks", [True, False])
def test_validation_batches_are_not_fitted(torch, batch_count, allocates_ranks):
    from tenfold.nn._splits import split_calibration

    splits = split_calibration(list(range(batch_count)), allocates_ranks)
    assert splits.validation
    assert set(splits.validation).isdisjoint([*splits.estimation.batches, *splits.training])
    assert sorted(splits.validation + splits.training) == list(range(batch_count))
    if allocates_ranks:
        assert set(splits.held_out.batches).isdisjoint(splits.estimation.batches)
