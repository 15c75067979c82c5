"""Quantizing a core: its support, its step, and landing just under a given squared error."""

import math
from typing import Any

import numpy as np

from tenfold._backend import HostArray, iter_slices
from tenfold._codec.contexts import Scan
from tenfold._codec.core import MAX_TILE_COUNT, STEP_DENOMINATOR, QuantizedCore, Support
from tenfold._codec.entropy import choose_lane_count
from tenfold._codec.trellis import (
    CLASS_COUNT,
    CLASS_RESOLUTION,
    MAGNITUDE_RESOLUTION,
    quantize_lanes,
)

# The squared error, in squared steps, that one bit is worth.
MULTIPLIER = 0.28
# The mean squared error of the trellis (second row) at some magnitudes (first row), in steps.
_ERROR_CURVE = (0.5, 0.75, 1, 1.25, 1.5, 2, 3), (0.25, 0.45, 0.48, 0.38, 0.3, 0.2, 0.25)
# An entry pays for its bits above this magnitude in steps; coding any costs this squared error.
_MIN_USEFUL_MAGNITUDE, _SYMBOL_COST = 1.4, 0.0025
# The support and the classes see magnitudes up to this many steps.
_MAX_MAGNITUDE = 6
# The support has one extent for about this many useful entries, up to a maximum.
_ENTRIES_PER_EXTENT, _MAX_EXTENT_COUNT = 60, 256
_HISTOGRAM_SAMPLE_SIZE, _TRIAL_SHAPE = 1 << 17, (60, 768)
_TRIAL_MARGIN = 12
_BLOCK_SIZE = 1 << 16
# The multipliers that lower and raise the error, and about how far, per nonzero entry.
_LOW_MULTIPLIER, _HIGH_MULTIPLIER, _MULTIPLIER_EFFECT = 0.05, 0.7, 0.045
_MAX_ATTEMPTS = 8


class ErrorModel:
    """Predicts a core's squared error at any step, from a histogram of its magnitudes."""

    def __init__(self, core: HostArray) -> None:
        flat = core.ravel("K")
        stride = max(len(flat) // _HISTOGRAM_SAMPLE_SIZE, 1)
        while math.gcd(stride, len(flat)) > 1:
            stride += 1
        sample = flat[::stride].astype(np.float32)
        # The exponent and four bits of the mantissa.
        counts = np.bincount(sample.view(np.int32) >> 19 & 0xFFF)
        (bins,) = counts.nonzero()
        self._counts = counts[bins] * (len(flat) / len(sample))
        self._magnitudes = ((2 * bins + 1) << 18).astype(np.int32).view(np.float32).astype(float)

    def predict_squared_errors(self, steps: HostArray) -> HostArray:
        ratios = self._magnitudes / steps[:, None]
        errors = np.where(ratios < 0.5, ratios * ratios, np.interp(ratios, *_ERROR_CURVE))
        return errors @ self._counts * steps * steps

    def estimate_bit_count(self, noise: float) -> float:
        """The size of the core for a coder that knew each entry's magnitude in advance."""
        return float(np.log2(1 + (self._magnitudes / noise) ** 2) @ self._counts) / 2

    def find_step(self, squared_error: float) -> float:
        """The step between 1 and 2**15 units whose predicted error is nearest."""
        low, high = 1.0, 2.0**15
        for _ in range(4):
            steps = np.geomspace(low, high, 16)
            count = np.count_nonzero(self.predict_squared_errors(steps[1:-1]) < squared_error)
            low, high = steps[count], steps[count + 1]
        return float(low)

    def rescale_step(self, step: float, factor: float) -> float:
        """The step that multiplies the squared error by `factor`."""
        return self.find_step(factor * self.predict_squared_errors(np.array([step]))[0])


def _measure_cells(cells: HostArray, step: float) -> tuple[HostArray, HostArray, int]:
    """Coarse magnitudes, the gain from coding each cell, and the count of useful entries."""
    coarse, gains = np.empty(cells.shape, np.uint8), np.empty(len(cells), np.float32)
    threshold, useful_count = round((MAGNITUDE_RESOLUTION * _MIN_USEFUL_MAGNITUDE) ** 2), 0
    for block in iter_slices(len(cells), max(_BLOCK_SIZE // cells.shape[1], 1)):
        scaled = np.abs(cells[block])
        scaled *= MAGNITUDE_RESOLUTION / step
        squares = scaled.clip(0, MAGNITUDE_RESOLUTION * _MAX_MAGNITUDE, out=scaled).astype(np.int16)
        coarse[block] = squares
        squares *= squares
        squares -= threshold
        is_useful = squares > 0
        useful_count += int(np.count_nonzero(is_useful))
        squares *= is_useful
        gains[block] = np.einsum("ij->i", squares.astype(np.float32))
    gains -= _SYMBOL_COST * MAGNITUDE_RESOLUTION**2 * cells.shape[1]
    return coarse, gains, useful_count


def _choose_support(gains: HostArray, useful_count: int) -> Support:
    """End each fiber of tiles where the error that the rest would remove no longer pays."""
    for axis in range(gains.ndim):
        others = tuple(k for k in range(gains.ndim) if k != axis)
        size = np.flatnonzero(gains.max(axis=others) > 0).max(initial=0) + 1
        gains = gains[(slice(None),) * axis + (slice(size),)]
    max_count = min(max(useful_count // _ENTRIES_PER_EXTENT, 1), _MAX_EXTENT_COUNT, MAX_TILE_COUNT)
    length = 1
    while math.prod(-(-size // length) for size in gains.shape[:-1]) > max_count:
        length += 1
    for axis, size in enumerate(gains.shape):
        gains = np.add.reduceat(gains, np.arange(0, size, length), axis)
    totals = np.cumsum(gains, axis=-1, dtype=np.float64)
    return Support(np.where(totals.max(axis=-1) > 0, totals.argmax(axis=-1) + 1, 0), length)


def _classify_entries(coarse: HostArray) -> HostArray:
    """The class of each entry, from the mean magnitude in a window of 3 along up to four axes."""
    axes = [axis for axis, size in enumerate(coarse.shape) if size > 2]
    axes = (axes * 4 if len(axes) < 3 else axes)[:4]
    strides = [math.prod(coarse.shape[axis + 1 :]) for axis in axes]
    running_sum = np.pad(coarse.ravel(), sum(strides), "reflect").astype(np.int16)
    for stride in strides:
        wider = running_sum[: -2 * stride] + running_sum[stride:-stride]
        running_sum = np.add(wider, running_sum[2 * stride :], out=wider)
    running_sum //= 3 ** len(axes) * MAGNITUDE_RESOLUTION // CLASS_RESOLUTION
    return running_sum.clip(np.int16(0), np.int16(CLASS_COUNT - 1), out=running_sum).astype(
        np.uint8
    )


def _sum_uncoded_squares(core: HostArray, corner: HostArray, scan: Scan) -> float:
    running_sum, axes = 0.0, list(range(core.ndim))
    for axis, size in enumerate(scan.grid):
        uncoded = core[(*map(slice, scan.grid[:axis]), slice(size, None))]
        running_sum += float(np.einsum(uncoded, axes, uncoded, axes, [0]).sum(dtype=np.float64))
    cells = corner.reshape(len(scan.extents), scan.grid[-1], -1)
    squared_norms = np.einsum("ijk,ijk->ij", cells, cells)
    squared_norms *= np.arange(scan.grid[-1]) >= scan.extents[:, None]
    return running_sum + float(squared_norms.sum(dtype=np.float64))


class CoreQuantizer:
    """Quantizes a core whose first `order` axes are the grid of cells."""

    def __init__(self, core: HostArray, order: int, model: ErrorModel, step: float) -> None:
        self._core, self._order, self._model = core, order, model
        self._choose_layout(step)
        self._is_quantized = False

    def _choose_layout(self, step: float) -> None:
        """Fix the support and the lanes, which suit steps near this one."""
        core, self._layout_step = self._core, step
        grid, position_shape = core.shape[: self._order], core.shape[self._order :]
        coarse, gains, useful_count = _measure_cells(core.reshape(math.prod(grid), -1), step)
        self._support = _choose_support(gains.reshape(grid), useful_count)
        scan = self._scan = self._support.create_scan(grid, position_shape)
        index = tuple(map(slice, scan.grid))
        corner = np.ascontiguousarray(core[index])
        self.lane_count = choose_lane_count(scan.symbol_count, 6 * useful_count, core.size)
        coefficients = scan.gather(corner, self.lane_count)
        self._signs = 1 - 2 * (coefficients[: scan.symbol_count] < 0).view(np.int8)
        self._magnitudes = np.abs(coefficients, out=coefficients).reshape(-1, self.lane_count)
        classes = _classify_entries(coarse.reshape(core.shape)[index])
        self._classes = scan.gather(classes, self.lane_count).reshape(-1, self.lane_count)
        self._uncoded_error = _sum_uncoded_squares(core, corner, scan)

    def quantize(self, step: float) -> None:
        if not 0.8 < step / self._layout_step < 1.25:
            self._choose_layout(step)
        self._step = round(step * STEP_DENOMINATOR) / STEP_DENOMINATOR
        self._values, self._unions, self._lane_errors = quantize_lanes(
            self._magnitudes, self._classes, self._step, MULTIPLIER
        )
        self._is_quantized, self._adjusted_count = True, 0

    @property
    def squared_error(self) -> float:
        return self._uncoded_error + float(self._lane_errors.sum())

    def _calibrate_step(self, target: float) -> float:
        """The step for `target`, from a trial of the trellis on a sample of a large core."""
        step, count = self._layout_step, self._scan.symbol_count
        if count < 2 * math.prod(_TRIAL_SHAPE):
            return step
        # Runs along the lanes keep the mix of neighbors that the trellis will meet.
        generator, (run_length, run_count) = np.random.default_rng(0), _TRIAL_SHAPE
        starts = (np.arange(run_count) + generator.random(run_count)) * (count / run_count)
        indices = starts.astype(int) + np.arange(run_length)[:, None] * self.lane_count
        magnitudes = self._magnitudes.take(indices, mode="wrap")
        classes, trials = self._classes.take(indices, mode="wrap"), []
        for _ in range(3):
            errors = quantize_lanes(magnitudes, classes, step, MULTIPLIER)[0] * step - magnitudes
            # The fixed start of a run is not typical of a lane.
            mean_error = float(np.mean(errors[_TRIAL_MARGIN:] ** 2))
            trials.append((step, self._uncoded_error + count * mean_error))
            step = self._propose_step(trials, target)
            if abs(trials[-1][1] - target) < 0.02 * target:
                break
        return step

    def _adjust_lanes(self, excess: float, fraction: float) -> None:
        """Quantize this fraction of the lanes with another multiplier, to cancel `excess`."""
        start = self._adjusted_count
        lanes = slice(start, start + math.ceil(fraction * self.lane_count) + 2)
        multiplier = _LOW_MULTIPLIER if excess > 0 else _HIGH_MULTIPLIER
        values, unions, errors = quantize_lanes(
            self._magnitudes[:, lanes], self._classes[:, lanes], self._step, multiplier
        )
        changes: Any = errors - self._lane_errors[lanes]
        excesses = np.cumsum(np.append(excess, changes))
        if excesses.min() <= 0:
            excesses[excesses > 0] = np.inf
        count = int(np.abs(excesses).argmin())
        lanes, self._adjusted_count = slice(start, start + count), start + (count or len(errors))
        self._values[:, lanes], self._unions[:, lanes] = values[:, :count], unions[:, :count]
        self._lane_errors[lanes] = errors[:count]

    def meet_squared_error(self, target: float, tolerance: float) -> None:
        """Come under `target` by about the fraction `tolerance` at most, if a few attempts can."""
        if not self._is_quantized:
            self.quantize(self._calibrate_step(target))
        trials = [(self._step, self.squared_error)]
        for attempt in range(_MAX_ATTEMPTS):
            excess = self.squared_error - target
            is_near = excess > -tolerance * (1 + attempt) * target
            if excess <= 0 and (is_near or not self._scan.symbol_count):
                return
            effect = _MULTIPLIER_EFFECT * (np.count_nonzero(self._values > 0) + 1) * self._step**2
            fraction = abs(excess) / effect
            if fraction < 1 - self._adjusted_count / self.lane_count:
                self._adjust_lanes(excess, 1.3 * fraction)
            else:
                self.quantize(self._propose_step(trials, target * (1 - tolerance / 2 * attempt)))
                trials.append((self._step, self.squared_error))

    def _propose_step(self, trials: list[tuple[float, float]], target: float) -> float:
        """The secant method on the last trial and the latest one on the other side, if any."""
        step, error = trials[-1]
        if self._uncoded_error > target:
            return max(0.79 * self._layout_step, 1)
        opposite = [trial for trial in trials if (trial[1] > target) != (error > target)]
        other_step, other_error = (opposite or trials[-2:-1] or trials)[-1]
        if (step - other_step) * (error - other_error) <= 0:
            return self._model.rescale_step(step, target / (error + 1))
        change = (target - error) * (step - other_step) / (error - other_error)
        return min(max(step + change, step / 2, 1), 2 * step, 2**15)

    def get_core(self) -> QuantizedCore:
        count = self._scan.symbol_count
        values, unions = self._values.ravel()[:count] * self._signs, self._unions.ravel()[:count]
        return QuantizedCore(self._support, self._scan, self._step, values, unions)
