"""Which calibration batches each step of a compression uses."""

import math
from typing import Any, NamedTuple

from torch import Tensor

# One batch in this many is held out from the metrics, up to the maximum count.
_HOLD_OUT_PERIOD, _MAX_HELD_OUT_COUNT = 4, 16
# One batch in this many is for validation; below the minimum count it is also trained on.
_VALIDATION_PERIOD, _MIN_BATCHES_TO_HOLD_OUT = 16, 8


class CalibrationSplit(NamedTuple):
    """Batches, and the slice of a layer's first axis that is used of each."""

    batches: list[Any]
    inputs: slice = slice(None)

    def select_inputs(self, values: Tensor) -> Tensor:
        return values[self.inputs] if len(values) > 1 else values


class CalibrationSplits(NamedTuple):
    """`estimation` gives the metrics, and `held_out` measures the layers fitted in them.

    `training` tunes the layers, and `validation` decides whether the tuning is kept.
    """

    estimation: CalibrationSplit
    held_out: CalibrationSplit
    training: list[Any]
    validation: list[Any]


def split_calibration(shuffled: list[Any], allocates_ranks: bool) -> CalibrationSplits:
    """The splits. Validation takes held-out batches, which only an allocation of ranks needs.

    A layer with one row for each input, such as a classifier, fits a few hundred rows exactly at
    a low rank. Only other rows show its error.
    """
    batch_count = len(shuffled)
    held_out_count = min(math.ceil(batch_count / _HOLD_OUT_PERIOD), _MAX_HELD_OUT_COUNT)
    validation_count = min(math.ceil(batch_count / _VALIDATION_PERIOD), held_out_count)
    estimation = CalibrationSplit(shuffled[held_out_count:])
    held_out = CalibrationSplit(shuffled[:held_out_count])
    if batch_count == 1:
        estimation, held_out = (CalibrationSplit(shuffled, slice(k, None, 2)) for k in (0, 1))
    training = shuffled[validation_count:] if batch_count >= _MIN_BATCHES_TO_HOLD_OUT else shuffled
    if not allocates_ranks:
        estimation = CalibrationSplit(training)
    return CalibrationSplits(estimation, held_out, training, shuffled[:validation_count])
