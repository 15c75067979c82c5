"""Coordinate lists sorted by one mode and cut into equal segments, for batched matrix products."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tenfold._backend import (
    Array,
    HostArray,
    create_zeros,
    get_block_size,
    get_namespace,
    iter_slices,
    reshape,
    scatter_add,
    take,
    to_contiguous,
    to_device_of,
)

# Longer segments make fewer, larger matrix products, but pad each slice with more zeros.
_MAX_SEGMENT_LENGTH = 128
_SEGMENTS_PER_SLICE = 3
# Gathered rows are held in blocks of this fraction of the block size, to stay in the L2 cache.
_BLOCK_DIVISOR = 4

# One (size, columns) table for each other mode, indexed by mode.
type Tables = Sequence[Array] | Mapping[int, Array]


class SegmentedEntries:
    """The entries of a tensor in segments that each lie within one slice of `mode`.

    The last segment of a slice is padded with entries of value 0, which gather a row of zeros.
    """

    def __init__(self, indices: HostArray, values: Array, shape: Sequence[int], mode: int) -> None:
        self._size, self._mode = shape[mode], mode
        entry_count, column = len(indices), indices[:, mode]
        counts = np.bincount(column, minlength=self._size)
        mean_count = entry_count // max(int(np.count_nonzero(counts)), 1)
        self._length = min(max(mean_count // _SEGMENTS_PER_SLICE, 2), _MAX_SEGMENT_LENGTH)
        segment_counts = -(-counts // self._length)
        padding = segment_counts * self._length - counts
        # A stable sort of narrow integers is a radix sort.
        order = np.argsort(column.astype(np.min_scalar_type(self._size)), kind="stable")
        sources = np.full(int(segment_counts.sum()) * self._length, entry_count)
        sources[np.arange(entry_count) + np.repeat(np.cumsum(padding) - padding, counts)] = order
        self._slices = to_device_of(np.repeat(np.arange(self._size), segment_counts), values)
        self._columns = {
            other: to_device_of(np.append(indices[:, other], size).take(sources), values)
            for other, size in enumerate(shape)
            if other != mode
        }
        padded_values = take(_append_zero_row(values), to_device_of(sources, values))
        self._values = reshape(padded_values, (-1, 1, self._length))

    def iter_blocks(
        self, tables: Tables, row_width: int
    ) -> Iterator[tuple[Array, Array, list[Array]]]:
        """Yield blocks of slice indices, values, and the rows of each other mode's table.

        Their shapes are (segments,), (segments, 1, length) and (segments, length, columns).
        `row_width` is the number of values per entry in the caller's largest temporary.
        """
        padded = {mode: _append_zero_row(tables[mode]) for mode in self._columns}
        block_size = get_block_size(self._values) // _BLOCK_DIVISOR
        for block in iter_slices(self._values.shape[0], block_size // (self._length * row_width)):
            entries = slice(block.start * self._length, block.stop * self._length)
            shape = (block.stop - block.start, self._length, -1)
            rows = [
                reshape(take(padded[mode], column[entries]), shape)
                for mode, column in self._columns.items()
            ]
            yield self._slices[block], self._values[block, ...], rows

    def sum_over_slices(
        self,
        tables: Tables,
        row_width: int,
        reduce_segments: Callable[[Array, list[Array]], Array],
    ) -> Array:
        """Sum the (segments, width) results of `reduce_segments` into a (width, size) array."""
        blocks = self.iter_blocks(tables, row_width)
        sums = [reduce_segments(values, rows) for _, values, rows in blocks]
        return scatter_add(get_namespace(sums[0]).concat(sums), self._slices, self._size).mT


def _append_zero_row(table: Array) -> Array:
    zero_row = create_zeros((1, *table.shape[1:]), table)
    return to_contiguous(get_namespace(table).concat([table, zero_row]))
