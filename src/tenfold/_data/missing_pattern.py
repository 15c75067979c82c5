"""The structure of a mask of missing entries: gaps such as clouds, stripes and land."""

import math
from collections.abc import Sequence

import numpy as np

from tenfold._backend import Generator, HostArray

# Most tensor entries per observed entry for which a dense mask is built: trades memory for the
# detection of gaps in sparse data.
_MAX_MASK_RATIO = 64
# Correlation of neighbours in the mask above which gaps extend along that mode, and above which all
# missing entries count as gaps.
_MIN_CORRELATION, _DOMINANT_CORRELATION = 0.2, 0.5
# Below this observed fraction, weaker signs of gaps are uneven sampling, as in ratings.
_MIN_OBSERVED_FRACTION = 0.15
# Probability that scattered missing entries fill a window: trades small gaps for false ones.
_CHANCE_PROBABILITY = 1e-5
# Gaps with less than this fraction of the missing entries are ignored: trades accuracy for time.
_MIN_GAP_FRACTION = 0.02
# Gaps are selected in cells of this many gap lengths: trades cut gaps for fewer, larger samples.
_CELL_GAP_LENGTHS = 4
# Shifted copies of the mask to draw from: trades time for the variance of the error in small gaps.
_MAX_SHIFT_COUNT = 12
# Largest fraction of the observed entries in one cell: trades training entries for gap size.
_MAX_CELL_FRACTION = 0.2
# A mask is static along a mode of at least this length; shorter modes are typically channels.
_MIN_STATIC_LENGTH = 8


def find_static_mask(missing_mask: HostArray) -> tuple[int, HostArray] | None:
    """A mode and the entries that are missing in each of its slices, as land is at every time.

    The mask has length 1 along that mode. Entirely missing slices alone are no such mask.
    """
    modes = range(missing_mask.ndim)
    for mode in modes:
        if missing_mask.shape[mode] < _MIN_STATIC_LENGTH:
            continue
        static_mask = fibre_mask = missing_mask.all(axis=mode, keepdims=True)
        for other in set(modes) - {mode}:
            axes = tuple(k for k in modes if k != other)
            static_mask = static_mask & ~fibre_mask.all(axis=axes, keepdims=True)
        if static_mask.any():
            return mode, fibre_mask
    return None


def draw_gap_entries(
    indices: HostArray, shape: Sequence[int], count: int, generator: Generator
) -> tuple[HostArray, float]:
    """About `count` rows of `indices` that lie under shifted copies of the data's own gaps, and
    the fraction of the missing entries that lies in gaps. Scattered missing entries give no rows.
    """
    no_gaps = np.zeros(0, dtype=np.int64), 0.0
    if not len(indices) < math.prod(shape) <= _MAX_MASK_RATIO * len(indices):
        return no_gaps
    observed_mask = np.zeros(shape, dtype=bool)
    observed_mask[tuple(indices.T)] = True
    missing_mask = _remove_static_mask(~observed_mask)
    if (gap_mask := _find_gaps(missing_mask)) is None:
        return no_gaps
    cell_shape = [_compute_cell_length(gap_mask, mode) for mode in range(len(shape))]
    selected = np.zeros(len(indices), dtype=bool)
    for shift_index in range(_MAX_SHIFT_COUNT):
        shifted_mask = _shift_mask(gap_mask, generator, keep_edges=shift_index == 0)
        rows = np.flatnonzero(shifted_mask[observed_mask] & ~selected)
        if len(rows):
            cells = _assign_cells(indices[rows], shape, cell_shape, len(indices))
            sizes = np.bincount(cells)
            order = generator.permutation(np.flatnonzero(sizes))
            # Each copy supplies at most half of the entries, unless one cell holds more.
            cell_count = np.searchsorted(np.cumsum(sizes[order]), count / 2) + 1
            selected[rows[np.isin(cells, order[:cell_count])]] = True
        if np.count_nonzero(selected) >= count:
            break
    return np.flatnonzero(selected), np.count_nonzero(gap_mask) / np.count_nonzero(missing_mask)


def _find_gaps(missing_mask: HostArray) -> HostArray | None:
    """The missing entries that are contiguous beyond chance, if there are enough of them."""
    modes, missing_count = range(missing_mask.ndim), np.count_nonzero(missing_mask)
    correlation = max(_compute_correlation(missing_mask, mode) for mode in modes)
    if correlation > _DOMINANT_CORRELATION:
        return missing_mask
    if missing_count > (1 - _MIN_OBSERVED_FRACTION) * missing_mask.size:
        return None
    window_size = math.log(_CHANCE_PROBABILITY, missing_count / missing_mask.size)
    gap_mask = np.zeros_like(missing_mask)
    for mode in modes:
        gap_mask |= _open_slices(missing_mask, mode, window_size)
    if np.count_nonzero(gap_mask) >= _MIN_GAP_FRACTION * missing_count:
        return gap_mask
    return missing_mask if correlation > _MIN_CORRELATION else None


def _open_slices(mask: HostArray, mode: int, window_size: float) -> HostArray | bool:
    """The morphological opening of each slice along `mode` by a box of `window_size` entries."""
    shape = [1 if k == mode else size for k, size in enumerate(mask.shape)]
    windows = (np.minimum(shape, length) for length in range(2, max(shape) + 1))
    window = next((window for window in windows if window.prod() >= window_size), None)
    if window is None:
        return False
    # Doubling the offsets covers a window in a logarithmic number of passes.
    shifts = [
        (axis, min(2**power, length - 2**power))
        for axis, length in enumerate(window.tolist())
        for power in range((length - 1).bit_length())
    ]
    opening = mask
    for axis, shift in shifts:
        opening = opening & np.roll(opening, shift, axis)
    for axis, shift in shifts if opening.any() else ():
        opening = opening | np.roll(opening, -shift, axis)
    return opening


def _remove_static_mask(missing_mask: HostArray) -> HostArray:
    """The missing entries other than land, if there are any: those are the ones to predict."""
    static = find_static_mask(missing_mask)
    if static is None:
        return missing_mask
    remaining_mask = missing_mask & ~static[1]
    return remaining_mask if remaining_mask.any() else missing_mask


def _count_pairs(mask: HostArray, mode: int) -> int:
    slices = np.moveaxis(mask, mode, 0)
    return int(np.count_nonzero(slices[1:] & slices[:-1]))


def _compute_correlation(mask: HostArray, mode: int) -> float:
    """The correlation of neighbours along `mode`, or 0 if it is within four standard errors."""
    fraction = np.count_nonzero(mask) / mask.size
    first_count = np.count_nonzero(np.moveaxis(mask, mode, 0)[:-1])
    correlation = (_count_pairs(mask, mode) / (first_count or 1) - fraction) / (1 - fraction)
    return float(correlation) if correlation > 4 / math.sqrt(mask.size) else 0.0


def _compute_cell_length(gap_mask: HostArray, mode: int) -> int:
    """1 if the mask is independent along `mode`, and else a multiple of the mean gap length."""
    if _compute_correlation(gap_mask, mode) < _MIN_CORRELATION:
        return 1
    missing_count = np.count_nonzero(gap_mask)
    gap_length = missing_count / (missing_count - _count_pairs(gap_mask, mode))
    return min(math.ceil(_CELL_GAP_LENGTHS * gap_length), int(gap_mask.shape[mode]))


def _shift_mask(gap_mask: HostArray, generator: Generator, keep_edges: bool) -> HostArray:
    """A cyclic shift along each mode. With `keep_edges`, gaps at one end move to the other end."""
    shifted_mask = gap_mask
    for mode, size in enumerate(gap_mask.shape):
        slices = np.moveaxis(gap_mask, mode, 0)
        first, last = np.count_nonzero(slices[0]), np.count_nonzero(slices[-1])
        if keep_edges and abs(first - last) * size > 2 * np.count_nonzero(slices):
            shifted_mask = np.flip(shifted_mask, mode)
        else:
            shifted_mask = np.roll(shifted_mask, generator.integers(size), mode)
    return shifted_mask


def _assign_cells(
    indices: HostArray, shape: Sequence[int], cell_shape: Sequence[int], observed_count: int
) -> HostArray:
    """The cell of each entry, with cells halved until none holds too many entries."""
    lengths = np.array(cell_shape)
    while True:
        grid_shape = tuple(-(-np.array(shape) // lengths))
        cells = np.ravel_multi_index(tuple((indices // lengths).T), grid_shape)
        if np.bincount(cells).max() <= max(_MAX_CELL_FRACTION * observed_count, 1):
            return cells
        lengths[lengths.argmax()] -= lengths.max() // 2
