"""Integer arrays in their own domain: corrections, prediction residuals and masks."""

import itertools
import lzma
import math
from collections.abc import Sequence

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.bits import BitReader, BitWriter, raise_corrupt
from tenfold._codec.contexts import Scan
from tenfold._codec.entropy import (
    SMALL_ENTRY_COUNT,
    choose_lane_count,
    read_integers,
    write_integers,
)

# An array is cut into tiles that are coded side by side. Short tiles take fewer passes, and
# long ones have fewer entries on a border, where a context lacks a neighbor.
_MIN_TILE_LENGTHS = {1: 256, 2: 64, 3: 24}
_MIN_TILE_LENGTH = 12
# Up to these fractions of nonzero entries, a list of gaps, or else patterns of four entries,
# are nearly as small as one symbol for each entry, and much faster.
_MAX_GAP_DENSITY, _MAX_PATTERN_DENSITY, _MIN_PATTERN_ROW_LENGTH = 1 / 150, 0.3, 16
# The patterns of four flags, by their count of set flags.
_PATTERNS = np.array(sorted(range(16), key=int.bit_count))
_PATTERN_RANKS = np.argsort(_PATTERNS).astype(np.int8)
_PATTERN_FLAGS = _PATTERNS[:, None] >> np.arange(4) & 1 > 0
_LZMA_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 1 << 17}]
_SAMPLE_SIZE, _SAMPLE_BLOCK_COUNT = 1 << 15, 8


def _choose_tile_length(length: int, order: int) -> int:
    """The tile length that needs the least padding, within a factor of two of the minimum."""
    minimum = _MIN_TILE_LENGTHS.get(order, _MIN_TILE_LENGTH)
    if length <= 2 * minimum:
        return length
    return min(range(minimum, 2 * minimum + 1), key=lambda size: -length % size)


def _plan_tiles(shape: Sequence[int]) -> tuple[Scan, list[int], list[int]]:
    """The scan, the padded shape with each axis split in two, and the permutation between."""
    grid = tuple(_choose_tile_length(length, len(shape)) for length in shape)
    counts = tuple(-(-length // size) for length, size in zip(shape, grid, strict=True))
    split_shape = [*itertools.chain(*zip(counts, grid, strict=True))]
    axes = [*range(1, 2 * len(shape), 2), *range(0, 2 * len(shape), 2)]
    return Scan(grid, np.full(math.prod(grid[:-1]), grid[-1]), counts), split_shape, axes


def _write_dense(writer: BitWriter, array: HostArray, entry_count: int) -> None:
    scan, split_shape, axes = _plan_tiles(array.shape)
    padding = [(0, -length % size) for length, size in zip(array.shape, scan.grid, strict=True)]
    values = scan.gather(np.pad(array, padding).reshape(split_shape).transpose(axes))
    lane_count = choose_lane_count(len(values), 4 * int(np.count_nonzero(values)), entry_count)
    write_integers(writer, scan, values, lane_count, smooth_positions=False)


def _read_dense(reader: BitReader, shape: Sequence[int]) -> HostArray:
    scan, _, axes = _plan_tiles(shape)
    tiles = scan.scatter(read_integers(reader, scan, smooth_positions=False)[0])
    padded = tiles.transpose(np.argsort(axes).tolist()).reshape(
        np.multiply(scan.grid, scan.position_shape)
    )
    return padded[tuple(map(slice, shape))]


def _write_gaps(writer: BitWriter, array: HostArray, entry_count: int) -> None:
    indices = np.flatnonzero(array != 0)
    writer.write_unsigned(len(indices))
    if len(indices):
        values, gaps = array.ravel()[indices], np.diff(indices, prepend=-1)
        _write_dense(writer, np.where(values < 0, -gaps, gaps), entry_count)
        _write_dense(writer, values - np.sign(values), entry_count)


def _read_gaps(reader: BitReader, shape: Sequence[int]) -> HostArray:
    if not (count := reader.read_unsigned(0, math.prod(shape))):
        return np.zeros(shape, np.int32)
    gaps, excess = _read_dense(reader, (count,)), _read_dense(reader, (count,))
    array = np.zeros(shape, excess.dtype)
    array.put(np.cumsum(np.abs(gaps)) - 1, excess + np.sign(gaps), mode="clip")
    return array


def _write_patterns(writer: BitWriter, array: HostArray, entry_count: int) -> None:
    """Code which of each four entries are nonzero as one symbol, which takes a quarter the time."""
    flags = np.zeros((*array.shape[:-1], -(-array.shape[-1] // 4) * 4), bool)
    flags[..., : array.shape[-1]] = is_nonzero = array != 0
    # The product gathers the four bytes' bits in its top byte.
    ranks = _PATTERN_RANKS.take(flags.view("<u4") * np.uint32(0x01020408) >> 24)
    values = np.compress(is_nonzero.ravel(), array)
    excess = values - np.sign(values)
    # A nonzero excess carries its entry's sign, and each nonzero rank carries one more.
    signs = np.compress(excess == 0, values < 0)
    (carriers,) = (ranks.ravel() > 0).nonzero()
    carriers = carriers[: len(signs)]
    ranks.ravel()[carriers] *= 1 - 2 * signs[: len(carriers)].view(np.int8)
    _write_dense(writer, ranks, max(entry_count // 2, SMALL_ENTRY_COUNT))
    write_array(writer, excess, max(entry_count // 4, SMALL_ENTRY_COUNT))
    writer.write_bits(signs[len(carriers) :].view(np.uint8))


def _read_patterns(reader: BitReader, shape: Sequence[int]) -> HostArray:
    ranks = _read_dense(reader, (*shape[:-1], -(-shape[-1] // 4))).astype(np.int8, order="C")
    flags = _PATTERN_FLAGS.take(np.abs(ranks), axis=0, mode="clip").reshape(*shape[:-1], -1)
    indices = np.flatnonzero(flags[..., : shape[-1]])
    if not len(indices):
        raise_corrupt("an array of patterns has no nonzero entry")
    values = read_array(reader, indices.shape, allow_patterns=False).copy()
    (units,) = (values == 0).nonzero()
    carried = np.compress(ranks.ravel() != 0, ranks < 0)[: len(units)].view(np.uint8)
    signs = np.concatenate([carried, reader.read_bits(len(units) - len(carried))])
    values += np.sign(values)
    values[units] = 1 - 2 * signs.view(np.int8)
    array = np.zeros(shape, values.dtype)
    array.ravel()[indices] = values
    return array


def _write_repeats(writer: BitWriter, array: HostArray) -> None:
    """A dictionary coder, for the exact repetitions of synthetic patterns."""
    exponent = next(k for k in range(4) if (array.astype(f"i{1 << k}") == array).all())
    data = array.astype(f"<i{1 << exponent}").tobytes()
    data = lzma.compress(data, lzma.FORMAT_RAW, filters=_LZMA_FILTERS)
    writer.write_unsigned(3)
    writer.write_fixed(exponent, 2)
    writer.write_unsigned(len(data), 6)
    writer.write_bytes(data)


def _read_repeats(reader: BitReader, shape: Sequence[int]) -> HostArray:
    dtype = np.dtype(f"<i{1 << reader.read_fixed(2)}")
    data, size = reader.read_bytes(reader.read_unsigned(6)), math.prod(shape) * dtype.itemsize
    try:
        data = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_LZMA_FILTERS).decompress(data, size)
    except lzma.LZMAError as error:
        raise_corrupt(f"an LZMA2 field is not valid ({error})")
    if len(data) != size:
        raise_corrupt("an LZMA2 field ends early")
    return np.frombuffer(data, dtype).reshape(shape)


def write_array(writer: BitWriter, array: HostArray, entry_count: int = 0) -> None:
    """Write signed integers whose shape the decoder knows.

    A part of another array gives `entry_count`, the size that its time should be in proportion to.
    """
    density = np.count_nonzero(array != 0) / array.size
    is_large = array.size >= SMALL_ENTRY_COUNT and array.shape[-1] >= _MIN_PATTERN_ROW_LENGTH
    if density <= _MAX_GAP_DENSITY:
        layout = 1
    else:
        layout = 2 if not entry_count and is_large and density <= _MAX_PATTERN_DENSITY else 0
    writer.write_unsigned(layout)
    (_write_dense, _write_gaps, _write_patterns)[layout](writer, array, entry_count or array.size)


def read_array(reader: BitReader, shape: Sequence[int], allow_patterns: bool = True) -> HostArray:
    layout = reader.read_unsigned(0, 3 if allow_patterns else 1)
    return (_read_dense, _read_gaps, _read_patterns, _read_repeats)[layout](reader, shape)


def sample_blocks(array: HostArray) -> HostArray:
    """Equal blocks from all over `array`, stacked along a new first axis."""
    if array.size <= _SAMPLE_SIZE:
        return array[None]
    block_shape, remaining = list(array.shape), _SAMPLE_SIZE / _SAMPLE_BLOCK_COUNT
    for index, axis in enumerate(np.argsort(array.shape)):
        block_shape[axis] = min(array.shape[axis], round(remaining ** (1 / (array.ndim - index))))
        remaining /= block_shape[axis]
    generator, count = np.random.default_rng(0), _SAMPLE_BLOCK_COUNT
    corners = [
        ((generator.permutation(count) + 0.5) / count * (length - size + 1)).astype(int)
        for length, size in zip(array.shape, block_shape, strict=True)
    ]
    return np.lib.stride_tricks.sliding_window_view(array, block_shape)[tuple(corners)]


def _estimate_bits(residuals: HostArray, use_contexts: bool) -> float:
    """Bits per entry: the entropy of the bit lengths, and the raw bits below the leading one."""
    lengths = np.frexp(residuals.astype(np.float32))[1]
    symbols = lengths
    if use_contexts:
        neighbors = sum(np.roll(lengths, 1, axis) for axis in range(1, lengths.ndim))
        symbols = lengths + 65 * (2 * neighbors // (lengths.ndim - 1))
    counts: HostArray = np.bincount(symbols.ravel(), minlength=65 * (int(symbols.max()) // 65 + 1))
    counts = counts.reshape(-1, 65)
    information = np.log2((counts.sum(axis=1, keepdims=True) + 0.5) / (counts + 0.5))
    return float((counts * information).sum() / lengths.size + lengths.mean())


def choose_difference_axes(blocks: HostArray) -> tuple[list[int], float]:
    """The axes along which differences make the sample cheapest, and its bits per entry."""
    interior = (slice(None), *(slice(int(size > 4), None) for size in blocks.shape[1:]))
    axes: list[int] = []
    cost = _estimate_bits(blocks[interior], False)
    while len(axes) < blocks.ndim - 1:
        candidates = {
            axis: subtract_predecessors(blocks, [axis + 1])
            for axis in range(blocks.ndim - 1)
            if axis not in axes
        }
        costs = {axis: _estimate_bits(part[interior], False) for axis, part in candidates.items()}
        best = min(costs, key=costs.__getitem__)
        if costs[best] >= cost:
            break
        axes, cost, blocks = [*axes, best], costs[best], candidates[best]
    return axes, _estimate_bits(blocks[interior], True)


def subtract_predecessors(array: HostArray, axes: Sequence[int]) -> HostArray:
    """The residuals of the Lorenzo predictor on `axes`. Overflow wraps around, reversibly."""
    for axis in axes:
        source = array.swapaxes(0, axis)
        array = np.empty_like(array)
        array.swapaxes(0, axis)[:1] = source[:1]
        np.subtract(source[1:], source[:-1], out=array.swapaxes(0, axis)[1:])
    return array


def write_differences(writer: BitWriter, array: HostArray) -> None:
    """Write an array of signed integers whose neighbors are similar."""
    repeats = [
        bool((view[:1] == view[-1:]).all() and (view[:1] == view).all())
        for view in (array.swapaxes(0, axis) for axis in range(array.ndim))
    ]
    array = array[tuple(slice(1 if is_repeated else None) for is_repeated in repeats)]
    axes, _ = choose_difference_axes(sample_blocks(array))
    for axis, is_repeated in enumerate(repeats):
        writer.write_fixed(2 if is_repeated else axis in axes, 2)
    residuals, candidates = subtract_predecessors(array, axes), [BitWriter()]
    write_array(candidates[0], residuals)
    # Only data that is already cheap can repeat exactly, and LZMA is slow on the rest.
    if candidates[0].bit_count < residuals.size < SMALL_ENTRY_COUNT:
        candidates.append(BitWriter())
        _write_repeats(candidates[1], residuals)
    writer.extend(min(candidates, key=lambda candidate: candidate.bit_count))


def read_differences(reader: BitReader, shape: Sequence[int]) -> HostArray:
    kinds = [reader.read_fixed(2) for _ in shape]
    stored_shape = [1 if kind >= 2 else size for kind, size in zip(kinds, shape, strict=True)]
    array = read_array(reader, stored_shape).astype(np.int64)
    for axis in np.flatnonzero(np.equal(kinds, 1)).tolist():
        slices = array.swapaxes(0, axis)
        if math.prod(array.shape[axis + 1 :]) < 64 or slices[0].size < 512:
            np.cumsum(array, axis, out=array)
        else:
            # NumPy accumulates an outer axis with a stride, which is far slower than this.
            for previous, current in itertools.pairwise(slices):
                current += previous
    return np.broadcast_to(array, shape)
