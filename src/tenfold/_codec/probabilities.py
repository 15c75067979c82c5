"""Probability tables of tokens, one for each context, that adapt to the tokens seen so far.

Encoder and decoder must agree on every bit, so this module uses only integer arithmetic and
single IEEE 754 operations, which round alike on every CPU. Its constants are part of the format.
"""

from functools import lru_cache

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.rans import PROBABILITY_BITS
from tenfold._codec.tokens import DIRECT_TOKEN_COUNT, RAW_WIDTHS, TOKEN_BASES, TOKEN_COUNT

# A level is about log2(1 + magnitude), in fixed point with this many fractional bits.
LEVEL_BITS = 12
_CONTEXT_COUNT = 128
# One observed token weighs 2**_COUNT_BITS, and a whole prior 2**_PRIOR_BITS.
_COUNT_BITS, _PRIOR_BITS = 17, 24
# A longer segment is counted at a stride, which loses little and saves time.
_MAX_COUNTED_SYMBOLS = 1 << 16


def compute_levels(magnitudes: HostArray) -> HostArray:
    """log2(1 + magnitudes), linearly interpolated between the powers of two, in fixed point."""
    bits = (1.0 + magnitudes).view(np.int64)
    return ((bits >> (52 - LEVEL_BITS)) - (1023 << LEVEL_BITS)).astype(np.int32)


@lru_cache(maxsize=32)
def _build_priors(token_count: int, use_trellis: bool) -> tuple[HostArray, HostArray]:
    """The level of each (union, token), and the prior weight of each (context, union, token).

    A context takes the distribution, from a family of scales, whose mean level is its own.
    """
    tokens = np.arange(min(token_count + 16, TOKEN_COUNT))
    is_large = tokens >= DIRECT_TOKEN_COUNT
    # A large token shares its interval of indices with the token of the other parity.
    lower = TOKEN_BASES[np.where(is_large, tokens & ~1, tokens)].astype(np.float64)
    widths = np.where(is_large, 2 << RAW_WIDTHS[tokens], 1).astype(np.float64)
    lower = lower - np.array([[0.5], [1.0]] if use_trellis else [[0.5]])
    levels = compute_levels(np.maximum(lower + widths / 2, 0))
    edges = np.stack([lower, lower + widths])
    edges[0, :, 0] = 0
    if use_trellis:
        edges[1, 1, 0] = edges[0, 1, 1] = 0.3125
    scales = np.cumprod(np.full(70 + 3 * token_count // 2, 1.125)) / 64
    ratios = edges / scales[:, None, None, None]
    # Between a Gaussian and a Laplace law, with a heavy tail in case the prediction is far off.
    body = np.square(np.square(1 / (1 + ratios * (1 + 1.5 * ratios))))
    survival = 0.9375 * body + 0.0625 / np.square(1 + 2 * ratios)
    masses = (survival[:, 0] - survival[:, 1]) * np.where(is_large, 0.5, 1)
    weights = (masses * (1 << _PRIOR_BITS)).astype(np.int64)
    mean_levels = (weights * levels).sum(axis=(1, 2)) // (len(levels) << _PRIOR_BITS)
    targets = (2 * np.arange(_CONTEXT_COUNT) + 1) ** 2 << (LEVEL_BITS - 10)
    targets = targets[: int(np.sqrt(levels[0, token_count - 1])) // 4 + 1]
    chosen = np.maximum.accumulate(mean_levels[:-1]).searchsorted(targets)
    return levels, weights[chosen, :, :token_count]


class AdaptiveTables:
    """Frequencies by (context, union, column); a *symbol* is a flat index into them.

    The columns are `token_count` tokens, an even number, and two escapes, which stand for an
    even or an odd token whose frequency is zero.
    """

    def __init__(self, token_count: int, use_trellis: bool) -> None:
        levels, priors = _build_priors(token_count, use_trellis)
        self._union_count, self.width = len(levels), token_count + 2
        self._max_level = levels[0, token_count - 1]
        weights = np.zeros((len(priors), len(levels), self.width), np.int64)
        weights[..., :-2] = priors
        self._priors = weights.reshape(-1, self.width)
        self._counts = np.zeros_like(self._priors)
        _, unions, tokens = np.indices(weights.shape, np.int32).reshape(3, -1)
        # For each symbol, from the lowest bits: 8 of its token, 1 of its union, and its level.
        self.records = tokens | unions << 8 | levels[unions, tokens % token_count] << 9

    def select_tables(self, levels: HostArray) -> HostArray:
        """The first table of the context floor(16 √level), which resolves small levels finely."""
        roots = np.sqrt(levels.clip(np.int32(0), self._max_level), dtype=np.float32)
        tables = roots.astype(np.int32)
        tables >>= LEVEL_BITS // 2 - 4
        tables *= self._union_count
        return tables

    def update(self, symbols: HostArray) -> None:
        """Count a segment's symbols, after halving the earlier counts."""
        sample = symbols[:: len(symbols) // _MAX_COUNTED_SYMBOLS | 1]
        counts = np.bincount(sample, minlength=self._counts.size).reshape(self._counts.shape)
        self._counts = (self._counts >> 1) + (counts << _COUNT_BITS)

    def compute_frequencies(self) -> HostArray:
        """One table to a row, each summing to 2**PROBABILITY_BITS."""
        weights = self._priors + self._counts
        available = (1 << PROBABILITY_BITS) - self.width
        scales = available / (weights.sum(axis=1, keepdims=True) + 1)
        frequencies = (weights * scales + 0.5).astype(np.int64)
        frequencies[:, -2:] = 1
        rows, modes = np.arange(len(weights)), weights.argmax(axis=1)
        frequencies[rows, modes] += (1 << PROBABILITY_BITS) - frequencies.sum(axis=1)
        return frequencies
