"""A function's values at entries of its grid, each evaluated once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray

# Coordinates in one call of the function: more make fewer calls, and need more memory.
_MAX_BATCH_COORDINATES = 1 << 23


class Sampler:
    """`template` has the grids' library and device, and the dtype of the values seen so far."""

    def __init__(self, function: Callable[..., Any], grids: Sequence[Array]) -> None:
        self._function, self._grids = function, grids
        # All grids in one vector, so that a batch takes a few calls however many modes there are.
        dtype = backend.get_common_dtype(grids)
        self._table = backend.get_namespace(grids[0]).concat(
            [backend.cast(g, dtype) for g in grids]
        )
        self._table_offsets = np.cumsum([0, *(grid.shape[0] for grid in grids)])
        self._has_mixed_dtypes = any(backend.get_dtype_name(grid) != dtype for grid in grids)
        self.shape = tuple(grid.shape[0] for grid in grids)
        self.evaluation_count = 0
        self.template: Array = None
        # An entry's key is its flat index. Where that would overflow, it is a 64-bit hash.
        if math.prod(self.shape) <= 2**64:
            strides = [math.prod(self.shape[mode + 1 :]) % 2**64 for mode in range(len(grids))]
            self._multipliers = np.array(strides, dtype=np.uint64)
        else:
            self._multipliers = np.random.default_rng(0).integers(
                2**64, size=len(grids), dtype=np.uint64
            )
        # Sorted (keys, values), each run at most half as long as the one before it.
        self._runs: list[tuple[HostArray, HostArray]] = []

    def read_entries(self, indices: HostArray) -> HostArray:
        """The values, in double precision, at the columns of an (order, m) array."""
        return self.read_block([indices])

    def read_block(
        self, parts: Sequence[HostArray], modes: Sequence[int] | None = None
    ) -> HostArray:
        """The values at every combination of one column from each part, one axis per part.

        The parts' rows are the indices of `modes` in turn; by default, of all modes in order.
        """
        mode_order = np.arange(len(self.shape)) if modes is None else np.array(modes)
        keys, offsets = np.zeros((), np.uint64), np.cumsum([0, *map(len, parts)])
        multipliers = self._multipliers[mode_order]
        for part, offset in zip(parts, offsets, strict=False):
            keys = keys[..., None] + multipliers[offset : offset + len(part)] @ part.astype(
                np.uint64
            )
        distinct, first_positions, inverse = np.unique(keys, return_index=True, return_inverse=True)
        is_new, value_parts = np.ones(len(distinct), bool), []
        for run_keys, run_values in self._runs:
            positions = np.minimum(np.searchsorted(run_keys, distinct), len(run_keys) - 1)
            hits = np.flatnonzero(run_keys[positions] == distinct)
            value_parts.append((hits, run_values[positions[hits]]))
            is_new[hits] = False
        new = np.flatnonzero(is_new)
        for span in backend.iter_slices(len(new), _MAX_BATCH_COORDINATES // len(self.shape)):
            columns = np.unravel_index(first_positions[new[span]], keys.shape)
            values = self._evaluate(parts, columns, mode_order)
            value_parts.append((new[span], values))
            self._store(distinct[new[span]], values)
        result = np.empty(len(distinct), np.result_type(*(values for _, values in value_parts)))
        for positions, values in value_parts:
            result[positions] = values
        return result[inverse].reshape(keys.shape)

    def _evaluate(
        self, parts: Sequence[HostArray], columns: Sequence[HostArray], mode_order: HostArray
    ) -> HostArray:
        """Call the function at the points that consist of these columns of each part."""
        xp, rows = backend.get_namespace(self._table), list[Array]()
        for part, chosen in zip(parts, columns, strict=True):
            offsets = self._table_offsets[mode_order[len(rows) : len(rows) + len(part)], None]
            table = backend.reshape(backend.take(self._table, (part + offsets).ravel()), part.shape)
            rows += xp.unstack(backend.take(table, chosen, 1))
        coordinates, count = [rows[row] for row in np.argsort(mode_order).tolist()], len(columns[0])
        if self._has_mixed_dtypes:
            coordinates = list(
                map(backend.cast, coordinates, map(backend.get_dtype_name, self._grids))
            )

        def format_point(position: int) -> str:
            return f"the point {tuple(backend.to_host(c)[position].item() for c in coordinates)}"

        result = backend.as_floating("the function's value", self._function(*coordinates))
        values = backend.to_host(result)
        if values.shape != (count,):
            raise ValueError(
                f"function returned shape {values.shape} for coordinates of shape ({count},), "
                f"starting at {format_point(0)}; it must return one value per point"
            )
        if not (is_finite := np.isfinite(values)).all():
            position = int(is_finite.argmin())
            raise ValueError(f"function returned {values[position]} at {format_point(position)}")
        if self.template is None or (
            values.dtype.kind == "c" and not backend.is_complex(self.template)
        ):
            self.template = backend.to_device_of(values[:0], self._grids[0])
        self.evaluation_count += count
        return values.astype(np.result_type(values.dtype, np.float64))

    def _store(self, keys: HostArray, values: HostArray) -> None:
        while self._runs and len(self._runs[-1][0]) < 2 * len(keys):
            keys, values = map(np.concatenate, zip(self._runs.pop(), (keys, values), strict=True))
            order = np.argsort(keys, kind="stable")
            keys, values = keys[order], values[order]
        self._runs.append((keys, values))
