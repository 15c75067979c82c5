"""Trellis-coded quantization, with a Viterbi search over many independent lanes at once.

In an even state a magnitude is one of 0, 2, 4, …, and in an odd state one of 0, 1, 3, …. Its index
in that list is what gets coded, and the index's parity selects the next state. At equal rate,
the best path has about 1 dB less error than rounding each entry on its own.
"""

from functools import lru_cache

import numpy as np

from tenfold._backend import HostArray, iter_slices

STATE_COUNT = 8
_STATES = np.arange(STATE_COUNT)
# Ungerboeck's code with the parity checks 13 and 04 (octal), as NEXT_STATE[state, parity].
NEXT_STATE = ((_STATES >> 1) ^ (_STATES & 1) * 0b101)[:, None] ^ np.array([0, 0b010])
# The two branches into state s are rows s and STATE_COUNT + s. A branch's magnitudes share one
# residue modulo 4, except that 0 also counts as residue 3.
_BRANCHES = np.argsort(NEXT_STATE.ravel(), kind="stable").reshape(-1, 2).T.ravel()
_SOURCES = _BRANCHES // 2
_RESIDUES = np.where(_STATES[:, None] & 1, [3, 1], [0, 2]).ravel()[_BRANCHES]

# The search sees magnitudes in sixteenths, and from 8 on only modulo 4.
MAGNITUDE_RESOLUTION = 16
_BIN_COUNT = 8 * MAGNITUDE_RESOLUTION
# Class c stands for entries whose neighbors have a mean magnitude of about c / 8.
CLASS_COUNT, CLASS_RESOLUTION = 32, 8
# A path's metric is one int32: its cost in 64ths, then the residues of its last steps, two bits
# each, then the state before them. Taking a minimum thus also carries the survivor's history.
_COST_RESOLUTION, _GROUP_LENGTH, _STATE_BITS = 64, 6, 3
_HISTORY_BITS = _STATE_BITS + 2 * _GROUP_LENGTH
_HISTORY_SHIFTS = (_STATE_BITS + 2 * np.arange(_GROUP_LENGTH, dtype=np.int32))[:, None]
# Symbols whose branch costs are prepared together; they should stay in the cache.
_BLOCK_SIZE = 1 << 16


@lru_cache(maxsize=4)
def _build_tables(multiplier: float) -> tuple[HostArray, HostArray]:
    """The cost and the best magnitude for each (class, bin) and residue.

    The cost is the squared error plus `multiplier` times the bits under a Laplace law.
    """
    scales = ((np.arange(CLASS_COUNT) + 0.5) / CLASS_RESOLUTION + 0.1)[:, None, None, None]
    centers = ((np.arange(_BIN_COUNT) + 0.5) / MAGNITUDE_RESOLUTION)[:, None, None]
    candidates = np.array([[0, 4, 8], [1, 5, 9], [2, 6, 10], [0, 3, 7]])
    is_odd = (np.arange(4) & 1)[:, None]
    nonzero = np.exp(-np.where(is_odd, 0.75, 1.2) / scales)
    decay = np.exp(-(candidates - 2 + is_odd) / scales) * -np.expm1(-2 / scales)
    bits = -np.log2(np.where(candidates > 0, nonzero / 2 * decay, 1 - nonzero))
    costs = (centers - candidates) ** 2 + multiplier * bits
    magnitudes = candidates[np.arange(4), costs.argmin(axis=-1)]
    costs = costs.min(axis=-1)
    costs = np.rint((costs - costs.min(axis=-1, keepdims=True)) * _COST_RESOLUTION)
    return costs.reshape(-1, 4).astype(np.int16), magnitudes.ravel().astype(np.uint8)


def quantize_lanes(
    magnitudes: HostArray, classes: HostArray, step: float, multiplier: float
) -> tuple[HostArray, HostArray, HostArray]:
    """Minimize squared error + multiplier · bits, in units of `step`, along each column.

    Returns the quantized magnitudes in steps, the parity of the state at each, and each
    column's squared error.
    """
    step_count, lane_count = magnitudes.shape
    cost_table, magnitude_table = _build_tables(multiplier)
    group_count = max(_BLOCK_SIZE // (lane_count * _GROUP_LENGTH), 1)
    blocks = list(iter_slices(step_count, group_count * _GROUP_LENGTH))
    integer = np.int32 if magnitudes.max(initial=0) < step * 2**26 else np.int64
    values, keys = np.empty(magnitudes.shape, integer), np.empty(magnitudes.shape, np.int16)
    metrics = np.full((STATE_COUNT, lane_count), 1 << 29, np.int32)
    metrics[0] = 0
    origins = _STATES.astype(np.int32)[:, None]
    residue_bits = np.tile(np.arange(4, dtype=np.int32) << _HISTORY_SHIFTS, (group_count, 1))
    sums = np.empty((2 * STATE_COUNT, lane_count), np.int32)
    first, second, histories = sums[:STATE_COUNT], sums[STATE_COUNT:], []
    for block in blocks:
        bins = (magnitudes[block] * (MAGNITUDE_RESOLUTION / step)).astype(integer)
        folded = np.minimum(bins, bins & (_BIN_COUNT - 1) | _BIN_COUNT // 2)
        np.floor_divide(bins - folded, MAGNITUDE_RESOLUTION, out=values[block])
        keys[block] = folded.astype(np.int16) + classes[block] * np.int16(_BIN_COUNT)
        costs = cost_table.take(keys[block], axis=0).transpose(0, 2, 1).astype(np.int32, order="C")
        costs <<= _HISTORY_BITS
        costs += residue_bits[: len(costs), :, None]
        for group in iter_slices(len(costs), _GROUP_LENGTH):
            metrics -= metrics.min(axis=0) & -(1 << _HISTORY_BITS)
            metrics &= -(1 << _HISTORY_BITS)
            metrics |= origins
            for step_costs in costs[group]:
                np.add(metrics.take(_SOURCES, 0), step_costs.take(_RESIDUES, 0), sums)
                np.minimum(first, second, out=metrics)
            histories.append(metrics.astype(np.int16))
    states, lanes = metrics.argmin(axis=0), np.arange(lane_count)
    unions, errors = np.empty(magnitudes.shape, bool), np.zeros(lane_count)
    for block in reversed(blocks):
        paths = np.empty((-(-len(keys[block]) // _GROUP_LENGTH), 1, lane_count), np.int16)
        for path in paths[::-1, 0]:
            path[:] = histories.pop()[states, lanes]
            states = path & (STATE_COUNT - 1)
        residues = (paths >> _HISTORY_SHIFTS.astype(np.int16) & 3).reshape(-1, lane_count)
        residues = residues[: len(keys[block])]
        unions[block] = residues & 1
        values[block] += magnitude_table.take(keys[block] * 4 + residues)
        differences = np.multiply(values[block], step, dtype=magnitudes.dtype) - magnitudes[block]
        errors += np.einsum("ij,ij->j", differences, differences)
    return values, unions, errors
