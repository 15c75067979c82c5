"""The order in which an integer array is coded, and the prediction of each entry's magnitude.

An array has the shape (*grid, *position_shape). A *cell* is one index of the grid, and a *fiber*
is the cells along the grid's last axis. Pass t codes all cells whose indices sum to t, so each
cell's predecessor along every axis is known, and many cells take a few vector operations.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tenfold._backend import HostArray, iter_slices
from tenfold._codec.probabilities import LEVEL_BITS

# The constants of this module are part of the stream format.
GAIN_BITS = 4
_WEIGHT_BITS = 8
# A pass is cut into batches of about this many entries, which stay in the cache.
_BATCH_SIZE = 1 << 15
# Entries of one batch that enter the regression; more cost time and gain little.
_SAMPLE_COUNT = 256
# The weights of the three features before any fit, and their weight in the fit, in samples.
_DEFAULT_WEIGHTS, _RIDGE = (0.0, 0.75, 0.25), 64


class Batch(NamedTuple):
    pass_index: int
    fibers: HostArray


@dataclass(frozen=True, eq=False)
class Scan:
    """Only the first `extents[fiber]` cells of each fiber are coded; the rest are zero."""

    grid: tuple[int, ...]
    extents: HostArray
    position_shape: tuple[int, ...]

    @cached_property
    def position_count(self) -> int:
        return math.prod(self.position_shape)

    @cached_property
    def symbol_count(self) -> int:
        return int(self.extents.sum()) * self.position_count

    @cached_property
    def first_passes(self) -> HostArray:
        """For each fiber, the pass that codes its first cell."""
        return np.indices(self.grid[:-1], np.int16).sum(axis=0, dtype=np.int16).ravel()

    @cached_property
    def batches(self) -> list[Batch]:
        """Within a pass, fibers descend, so that none is updated before its successors read it."""
        starts, extents, batches = self.first_passes, self.extents.astype(np.uint16), []
        for index in range(int((starts + extents).max())):
            (fibers,) = ((index - starts).view(np.uint16) < extents).nonzero()
            spans = iter_slices(len(fibers), max(_BATCH_SIZE // self.position_count, 1))
            batches += [Batch(index, fibers[::-1][span].copy()) for span in spans]
        return batches

    @cached_property
    def cells(self) -> HostArray:
        """Flat indices into the grid, in coding order."""
        origins = np.arange(len(self.extents)) * self.grid[-1] - self.first_passes
        parts = [origins.take(fibers) + index for index, fibers in self.batches]
        return np.concatenate([np.zeros(0, np.intp), *parts])

    def gather(self, array: HostArray, multiple: int = 1) -> HostArray:
        """The coded entries in coding order, with zeros up to a multiple of `multiple`."""
        result = np.empty(-(-self.symbol_count // multiple) * multiple, array.dtype)
        result[self.symbol_count :] = 0
        rows = result[: self.symbol_count].reshape(-1, self.position_count)
        array.reshape(-1, self.position_count).take(self.cells, 0, rows, "clip")
        return result

    def scatter(self, values: HostArray) -> HostArray:
        """The inverse of `gather`."""
        array = np.zeros((*self.grid, *self.position_shape), values.dtype)
        _set_rows(array.reshape(-1, self.position_count), self.cells, values)
        return array


def _set_rows(table: HostArray, indices: HostArray, values: HostArray) -> None:
    """Copying each row as one opaque item is several times faster than indexing."""
    row = (
        np.dtype((np.void, table.itemsize * table.shape[1])) if table.shape[1] > 1 else table.dtype
    )
    table.ravel().view(row)[indices] = values.ravel().view(row)


class LevelPredictor:
    """Predicts levels by linear regression on three features of each predecessor.

    The features are the predecessor's level, a moving average of the levels before it along all
    axes, and one along its own axis. With `smooth_positions`, the first average also takes in
    neighboring positions. The weights are fitted to what is already coded, and not stored.
    """

    def __init__(self, scan: Scan, initial_level: int, smooth_positions: bool) -> None:
        self._order = order = len(scan.grid)
        shape = scan.position_shape if smooth_positions else ()
        self._strides = [math.prod(shape[k + 1 :]) for k, size in enumerate(shape) if size > 1]
        fibers = np.arange(len(scan.extents)).reshape(scan.grid[:-1])
        # A fiber stands in for the predecessors that it lacks.
        predecessors = np.broadcast_to(fibers, (order, *fibers.shape)).copy()
        for axis in range(order - 1):
            np.moveaxis(predecessors[axis], axis, 0)[1:] = np.moveaxis(fibers, axis, 0)[:-1]
        self._predecessors = predecessors.reshape(order, -1)
        # In its first pass, a fiber starts from the state of its lowest predecessor.
        self._sources = self._predecessors.min(axis=0)
        by_pass = np.argsort(scan.first_passes, kind="stable")
        self._starting = np.split(by_pass, np.cumsum(np.bincount(scan.first_passes))[:-1])
        self._started_count = 1
        # The features of each fiber's latest cell: two for all axes, and one for each.
        self._state = np.zeros((2 + order, fibers.size, scan.position_count), np.int32)
        self._state[:, 0] = initial_level
        planes = np.array([[0] * order, [1] * order, range(2, 2 + order)])
        self._row_offsets = planes[..., None] * fibers.size
        defaults = np.repeat(_DEFAULT_WEIGHTS, order) / order
        self._ridge = np.column_stack([np.eye(3 * order), defaults]) * (_RIDGE << 14)
        self._moments = np.zeros_like(self._ridge)
        self._samples: list[HostArray] = []
        self._set_weights(defaults)

    def _set_weights(self, weights: HostArray) -> None:
        self._weights = np.rint(weights.clip(-2, 2) * (1 << _WEIGHT_BITS)).astype(np.int32)

    def predict(self, batch: Batch) -> HostArray:
        """The predicted levels of a batch. Call `update` with the true ones before the next."""
        state, self._fibers = self._state, batch.fibers
        for fibers in self._starting[self._started_count : batch.pass_index + 1]:
            state[:, fibers] = state.take(self._sources[fibers], axis=1)
            self._started_count += 1
        rows = self._predecessors.take(batch.fibers, axis=1) + self._row_offsets
        self._features = state.reshape(-1, state.shape[2]).take(rows, axis=0)
        return self._combine_features()

    def apply_gains(self, gains: HostArray) -> HostArray:
        """Scale the features of each cell of the batch by its fixed-point gain; predict again."""
        self._features *= gains[:, None]
        self._features >>= GAIN_BITS
        return self._combine_features()

    def _combine_features(self) -> HostArray:
        features = self._features.reshape(len(self._weights), -1)
        self._predicted = np.einsum("i,ij->j", self._weights, features)
        self._predicted >>= _WEIGHT_BITS
        return self._predicted

    def update(self, levels: HostArray) -> None:
        features = self._features.reshape(3, self._order, -1)
        sample = slice(None, None, len(levels) // _SAMPLE_COUNT | 1)
        rows = features.reshape(-1, len(levels)), levels[None], self._predicted[None]
        self._samples.append(np.concatenate([part[:, sample] for part in rows]))
        average = self._smooth_positions(levels) * self._order
        for predecessor_average in features[1]:
            average += predecessor_average
        average //= 2 * self._order
        along_axes = features[2]
        along_axes *= 3
        along_axes += levels
        along_axes >>= 2
        for table, values in zip(self._state, (levels, average, *along_axes), strict=True):
            _set_rows(table, self._fibers, values)

    def _smooth_positions(self, levels: HostArray) -> HostArray:
        """The filter [1, 2, 1] / 4 along each axis of positions, applied to the flat batch."""
        if not (padding := sum(self._strides)):
            return levels
        window_sum = np.concatenate([levels[:padding], levels, levels[-padding:]])
        for stride in self._strides * 2:
            window_sum = window_sum[stride:] + window_sum[:-stride]
        window_sum >>= 2 * len(self._strides)
        return window_sum

    def fit_weights(self) -> None:
        """Weighted ridge regression on the samples so far, with older ones discounted."""
        samples, self._samples = np.concatenate(self._samples, axis=1), []
        # A small level's variance is about its mean, so it gets more weight. The sums are
        # integers below 2**53, which every BLAS computes exactly.
        one, floor = 1 << LEVEL_BITS, 1 << (LEVEL_BITS - 3)
        importance = (one + floor) // (samples[-1].clip(0, one) + floor)
        rows = (samples[:-1] >> (LEVEL_BITS - 7)).astype(np.float64)
        self._moments = self._moments / 2 + (rows[:-1] * importance) @ rows.T
        system = self._moments + self._ridge
        for index in range(len(system)):
            pivot_row = system[index] / system[index, index]
            system -= system[:, index, None] * pivot_row
            system[index] = pivot_row
        self._set_weights(system[:, -1])
