"""The best ranks at which to truncate a core whose slices are ordered by norm."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold._backend import Array, HostArray, to_host
from tenfold._linalg.groups import Group
from tenfold._linalg.hosvd import Truncation
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._linalg.subspace import find_min_rank


class RankTable:
    """The squared error and the parameter count, for every choice of one rank per group.

    Ranks at which a single mode's tail exceeds `max_squared_error` are left out.
    """

    def __init__(
        self, truncation: Truncation, shape: Sequence[int], max_squared_error: float = math.inf
    ) -> None:
        self.groups, self._max_squared_error = list(truncation.bases), max(max_squared_error, 0.0)
        squares = np.abs(to_host(truncation.core)).astype(np.float64, copy=False)
        squares *= squares
        compressed_modes = sorted(mode for group in self.groups for mode in group)
        uncompressed_modes = tuple(set(range(squares.ndim)) - set(compressed_modes))
        squares = squares.sum(axis=uncompressed_modes) if uncompressed_modes else squares
        self._min_ranks = []
        for group in self.groups:
            axes = list(map(compressed_modes.index, group))
            min_rank = _find_min_mode_rank(squares, axes[0], max_squared_error)
            self._min_ranks.append(min_rank)
            for axis in axes:
                squares = _merge_leading_slices(squares, axis, min_rank)
        squared_errors = _sum_outside_leading_blocks(squares)
        max_ranks = truncation.ranks.values()
        grids = np.ix_(*map(np.arange, np.subtract(list(max_ranks), self._min_ranks) + 1))
        if len(self.groups) == len(compressed_modes):
            axes = [compressed_modes.index(mode) for (mode,) in self.groups]
            self.squared_errors = squared_errors.transpose(axes)
        else:
            grid_of = {k: grid for g, grid in zip(self.groups, grids, strict=True) for k in g}
            self.squared_errors = squared_errors[tuple(map(grid_of.get, compressed_modes))]
        core_size: Any = math.prod(shape[mode] for mode in uncompressed_modes)
        factor_size: Any = 0
        for group, grid, min_rank in zip(self.groups, grids, self._min_ranks, strict=True):
            core_size = core_size * (grid + min_rank) ** len(group)
            factor_size = factor_size + shape[group[0]] * (grid + min_rank)
        self.param_counts = core_size + factor_size

    def select_smallest_ranks(self) -> dict[Group, int]:
        """The smallest model within `max_squared_error`; the whole core has no error."""
        return self._select_ranks(
            np.where(self.squared_errors <= self._max_squared_error, self.param_counts, np.inf),
            self.squared_errors,
        )

    def select_most_accurate_ranks(self, max_params: int) -> dict[Group, int]:
        return self._select_ranks(
            np.where(self.param_counts <= max_params, self.squared_errors, np.inf),
            self.param_counts,
        )

    def _select_ranks(self, cost: HostArray, tie_break: HostArray) -> dict[Group, int]:
        best = np.argmin(np.where(cost == cost.min(), tie_break, np.inf))
        ranks = np.add(np.unravel_index(best, cost.shape), self._min_ranks).tolist()
        return dict(zip(self.groups, ranks, strict=True))


def _find_min_mode_rank(squares: HostArray, axis: int, max_squared_error: float) -> int:
    if max_squared_error == math.inf:
        return 1
    slice_sums = squares.sum(axis=tuple(set(range(squares.ndim)) - {axis}))
    return find_min_rank(slice_sums, max_squared_error)


def _merge_leading_slices(squares: HostArray, axis: int, slice_count: int) -> HostArray:
    if slice_count == 1:
        return squares
    leading, trailing = np.split(squares, [slice_count], axis)
    return np.concatenate([leading.sum(axis, keepdims=True), trailing], axis)


def _sum_outside_leading_blocks(squares: HostArray) -> HostArray:
    """Entry (i, j, …) is the sum of `squares` outside [:i+1, :j+1, …], with no subtraction."""
    squared_errors = np.zeros_like(squares)
    for axis in range(squares.ndim):
        leading_slices = (slice(None),) * axis
        np.cumsum(squared_errors, axis=axis, out=squared_errors)
        tails = np.flip(np.cumsum(np.flip(squares, axis), axis=axis), axis)
        squared_errors[(*leading_slices, slice(None, -1))] += tails[
            (*leading_slices, slice(1, None))
        ]
        squares = tails[(*leading_slices, slice(0, 1))]
    return squared_errors


def slice_truncation(truncation: Truncation, ranks: dict[Group, int]) -> Truncation:
    stops = {mode: rank for group, rank in ranks.items() for mode in group}
    core = truncation.core[tuple(slice(stops.get(k)) for k in range(truncation.core.ndim))]
    return Truncation(core, {group: u[:, : ranks[group]] for group, u in truncation.bases.items()})


def compute_discarded_squared_norm(core: Array, kept_shape: Sequence[int]) -> float:
    """The squared norm of `core` outside its leading block of `kept_shape`, with no subtraction."""
    kept = [slice(size) for size in kept_shape]
    return sum(
        compute_squared_norm(core[(*kept[:mode], slice(size, None), ...)])
        for mode, size in enumerate(kept_shape)
        if size < core.shape[mode]
    )
