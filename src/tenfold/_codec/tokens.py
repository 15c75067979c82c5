"""Integers as tokens, which are entropy coded, and raw bits, which are not.

A magnitude below 16 is its own token. A larger one's token holds its bit length, its second bit
and its parity; the bits between are raw. The sign of a nonzero integer is one more raw bit.
"""

import numpy as np

from tenfold._backend import HostArray, iter_slices
from tenfold._codec.bits import pack_fields, unpack_fields

DIRECT_TOKEN_COUNT = 16
TOKEN_COUNT = 254
# Entries whose indices are listed at once; they should stay in the cache.
_BLOCK_SIZE = 1 << 16

_large = np.arange(TOKEN_COUNT - DIRECT_TOKEN_COUNT, dtype=np.uint64)
RAW_WIDTHS = np.concatenate([np.zeros(DIRECT_TOKEN_COUNT, np.uint64), _large // 4 + 2])
# The smallest magnitude of each token.
TOKEN_BASES = np.arange(TOKEN_COUNT, dtype=np.uint64)
TOKEN_BASES[DIRECT_TOKEN_COUNT:] = ((2 + _large // 2 % 2) << (_large // 4 + 3)) + _large % 2


def split_integers(values: HostArray) -> tuple[HostArray, HostArray]:
    """The tokens of a vector of signed integers, and its raw bits: all signs, then the rest."""
    tokens, signs, middles = np.empty(len(values), np.uint8), [], []
    for block in iter_slices(len(values), _BLOCK_SIZE):
        tokens[block] = magnitudes = np.abs(values[block]).view(f"u{values.itemsize}")
        signs.append(np.compress(magnitudes > 0, values[block] < 0).view(np.uint8))
        (indices,) = (magnitudes >= DIRECT_TOKEN_COUNT).nonzero()
        if len(indices):
            large = magnitudes[indices].astype(np.uint64)
            # Clearing the third of any three set bits keeps the conversion from rounding up.
            leading = (large & ~(large >> 2 & large >> 1)).astype(np.float64)
            widths = (leading.view(np.uint64) >> 52) - (1023 + 2)
            flags = (large >> widths & 2) + (large & 1)
            tokens[block][indices] = 4 * widths + 8 + flags
            middles.append(pack_fields(large >> 1, widths))
    return tokens, np.concatenate(signs + middles)


def count_raw_bits(tokens: HostArray) -> int:
    blocks = (tokens[block] for block in iter_slices(len(tokens), _BLOCK_SIZE))
    widths = (RAW_WIDTHS.take(block[block >= DIRECT_TOKEN_COUNT]) for block in blocks)
    return int(np.count_nonzero(tokens)) + sum(int(part.sum()) for part in widths)


def join_integers(tokens: HostArray, raw_bits: HostArray) -> HostArray:
    """The inverse of `split_integers`: int32 if all tokens fit it, and int64 otherwise."""
    is_narrow = TOKEN_BASES[tokens.max(initial=0)] < 1 << 29
    values: HostArray = tokens.astype(np.int32 if is_narrow else np.int64)
    sign_position, position = 0, int(np.count_nonzero(tokens))
    for block in iter_slices(len(tokens), _BLOCK_SIZE):
        (indices,) = (tokens[block] >= DIRECT_TOKEN_COUNT).nonzero()
        if len(indices):
            large = tokens[block][indices].astype(np.intp)
            widths = RAW_WIDTHS.take(large)
            bits = raw_bits[position : (position := position + int(widths.sum()))]
            magnitudes = TOKEN_BASES.take(large) + (unpack_fields(bits, widths) << 1)
            values[block][indices] = magnitudes.view(np.int64)
        (indices,) = (tokens[block] > 0).nonzero()
        bits = raw_bits[sign_position : (sign_position := sign_position + len(indices))]
        signs = np.zeros(block.stop - block.start, np.int8)
        signs[indices] = 1 - 2 * bits.view(np.int8)
        values[block] *= signs
    return values
