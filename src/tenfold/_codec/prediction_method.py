"""Coding by prediction: round to a uniform grid, and code the differences between neighbors.

This suits piecewise constant data, integers and bounds near the dtype's precision, where a
transform spreads each discontinuity over many coefficients.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.bits import BitReader, BitWriter
from tenfold._codec.integer_arrays import (
    choose_difference_axes,
    read_differences,
    sample_blocks,
    write_differences,
)
from tenfold._codec.task import SAFETY_MARGIN, CodingTask, Encoding
from tenfold._codec.value_range import ValueRange, convert_bound_to_units

# Candidates for the step under a bound on the RMSE, as multiples of √12 times the bound.
_STEP_FACTORS = 2 ** np.linspace(-0.5, 3, 29)
_STEP_SEARCH_SIZE = 4096
_MAX_ATTEMPTS = 8


def _fill_forward(indices: HostArray, ignored: HostArray | None) -> HostArray:
    """Give each ignored entry the value of its predecessor, which makes most differences zero."""
    if ignored is None:
        return indices
    sources = np.where(ignored.ravel(), 0, np.arange(indices.size, dtype=np.int32))
    return indices.take(np.maximum.accumulate(sources)).reshape(indices.shape)


class GridQuantizer:
    """Rounding of a task's values to multiples of `step` units above the range's lower limit."""

    def __init__(self, task: CodingTask) -> None:
        self._task = task
        self._range = ValueRange.from_extremes(
            task.minimum, task.maximum, task.bound, task.is_integer
        )
        self._sample = self._range.to_units(sample_blocks(task.values), np.float64)
        self._bound = convert_bound_to_units(task.bound)
        units = self._bound / task.bound if task.is_integer else 0.0
        if not task.is_pointwise:
            self._step = self._search_step(units)
        elif task.is_integer:
            self._step = math.ldexp(2 * math.floor(task.bound) + 1, -self._range.exponent)
        else:
            # Double precision rounds several times, and any narrower dtype only once.
            rounding = task.precision / task.bound * (2 if task.values.itemsize == 8 else 0.5)
            self._step = 2 * self._bound * max(1 - SAFETY_MARGIN - rounding, 0.25)

    def _search_step(self, integer_spacing: float) -> float:
        """The largest candidate within the bound on a sample. Data with few levels allows more."""
        flat = self._task.values.ravel()
        indices = np.random.default_rng(0).integers(0, len(flat), _STEP_SEARCH_SIZE)
        sample = self._range.to_units(flat[indices], np.float64)
        steps = _STEP_FACTORS[:, None] * (math.sqrt(12) * self._bound)
        if integer_spacing:
            steps = np.concatenate(
                [steps, np.maximum(steps // integer_spacing, 1) * integer_spacing]
            )
        decoded = np.minimum(np.rint(sample / steps) * steps, self._range.span)
        if integer_spacing:
            decoded = np.rint(decoded / integer_spacing) * integer_spacing
        errors = np.mean((decoded - sample) ** 2, axis=1) * (len(flat) / self._task.count)
        return float(steps[errors <= 1.02 * self._bound**2].max(initial=steps.min()))

    def estimate_bit_count(self) -> float:
        return choose_difference_axes(self._round(self._sample, self._step))[1] * self._task.count

    def _round(self, units: HostArray, step: float) -> HostArray:
        is_narrow, indices = self._range.span < step * 2**24, units / step
        return np.rint(indices, out=indices).astype(np.int32 if is_narrow else np.int64)

    def encode(self) -> Encoding | None:
        task = self._task
        units = self._range.to_units(task.values, np.float64)
        step, best = self._step, None
        for attempt in range(_MAX_ATTEMPTS):
            indices = self._round(units, step)
            decoded = self._range.from_units(indices * step)
            fraction = task.measure_error(decoded) / task.bound
            if fraction <= 1:
                best = step, indices, decoded
            if best and (task.is_pointwise or attempt >= 2 or not 0.7 < fraction < 0.99):
                break
            step *= (1 - 0.002 * 2**attempt) / min(fraction, 2)
        if best is None:
            return None
        writer = BitWriter()
        self._range.write(writer)
        writer.write_float(best[0])
        write_differences(writer, _fill_forward(best[1], task.ignored))
        return Encoding(writer, best[2])


def decode_prediction(reader: BitReader, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
    value_range, step = ValueRange.read(reader, dtype), reader.read_float()
    return value_range.from_units(read_differences(reader, shape) * step)


def _flip_negative_magnitudes(bits: HostArray) -> HostArray:
    """Map the bit patterns of floats to integers in the same order, or back."""
    return bits ^ (bits >> (8 * bits.itemsize - 1) & np.iinfo(bits.dtype).max)


def encode_lossless(task: CodingTask) -> Encoding:
    x, writer = task.values, BitWriter()
    uses_bit_patterns = x.dtype.kind == "f" and (
        not task.is_integer or bool((np.signbit(x) & (x == 0)).any())
    )
    integers = _flip_negative_magnitudes(x.view(f"i{x.itemsize}")) if uses_bit_patterns else x
    integers = integers.astype(np.int32 if x.itemsize <= 2 else np.int64)
    writer.write_fixed(uses_bit_patterns, 1)
    write_differences(writer, _fill_forward(integers, task.ignored))
    return Encoding(writer, x)


def decode_lossless(reader: BitReader, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
    uses_bit_patterns, integers = reader.read_fixed(1), read_differences(reader, shape)
    if uses_bit_patterns:
        return _flip_negative_magnitudes(integers.astype(f"i{dtype.itemsize}")).view(dtype)
    return integers.astype(dtype)
