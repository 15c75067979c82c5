"""Moments of data and of errors. They are computed block by block, and `+` merges them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tenfold._backend import HostArray, iter_slices

# Entries converted to double precision at once; they should stay in the cache.
_BLOCK_SIZE = 1 << 15
# Between these magnitudes, a sum of squares neither overflows nor underflows.
_MIN_SAFE, _MAX_SAFE = 1e-140, 1e140


@dataclass(frozen=True)
class Summary:
    """The finite, unmasked entries of an array. The extremes of complex data are of its parts."""

    count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    mean: complex = 0.0
    std: float = 0.0

    @property
    def is_constant(self) -> bool:
        # From 2**53 on, different integers can have the same double-precision value.
        return self.minimum == self.maximum and abs(self.minimum) < 2**53

    @property
    def rms(self) -> float:
        return math.hypot(abs(self.mean), self.std)

    def __add__(self, other: "Summary") -> "Summary":
        count = self.count + other.count
        weight, other_weight = self.count / max(count, 1), other.count / max(count, 1)
        std = math.hypot(
            self.std * math.sqrt(weight),
            other.std * math.sqrt(other_weight),
            abs(self.mean / 2 - other.mean / 2) * (2 * math.sqrt(weight * other_weight)),
        )
        minimum, maximum = min(self.minimum, other.minimum), max(self.maximum, other.maximum)
        is_same = self.mean == other.mean
        mean = self.mean if is_same else self.mean * weight + other.mean * other_weight
        return Summary(count, minimum, maximum, mean, std)


@dataclass(frozen=True)
class ErrorStatistics:
    """How a decoded array differs from its original, over the finite, unmasked entries.

    Attributes
    ----------
    data : Summary
        The original's count, minimum, maximum, mean and standard deviation.
    rmse, max_error : float
        The root mean square and the maximum of the absolute error.
    raw_nbytes, nbytes : int
        The sizes of the original and of its encoding.
    """

    data: Summary = field(default_factory=Summary)
    rmse: float = 0.0
    max_error: float = 0.0
    raw_nbytes: int = 0
    nbytes: int = 0

    @property
    def ratio(self) -> float:
        """The compression ratio, `raw_nbytes / nbytes`."""
        return self.raw_nbytes / self.nbytes if self.nbytes else math.inf

    @property
    def psnr(self) -> float:
        """The peak signal-to-noise ratio in decibels, relative to maximum − minimum."""
        half_range = self.data.maximum / 2 - self.data.minimum / 2
        if not self.rmse or half_range <= 0:
            return -math.inf if self.rmse else math.inf
        return 20 * (math.log10(half_range) + math.log10(2) - math.log10(self.rmse))

    @property
    def relative_error(self) -> float:
        """‖x − y‖ / ‖x‖."""
        return self.rmse and (self.rmse / self.data.rms if self.data.rms else math.inf)

    def __add__(self, other: "ErrorStatistics") -> "ErrorStatistics":
        data = self.data + other.data
        parts = (
            part.rmse * math.sqrt(part.data.count / max(data.count, 1)) for part in (self, other)
        )
        return ErrorStatistics(
            data,
            math.hypot(*parts),
            max(self.max_error, other.max_error),
            self.raw_nbytes + other.raw_nbytes,
            self.nbytes + other.nbytes,
        )


def _iter_valid_blocks(x: Any, *others: Any) -> Iterator[list[HostArray]]:
    """Vectors of the entries of x that are finite and unmasked, and of the same in `others`."""
    mask = np.ravel(x.mask) if np.ma.is_masked(x) else None
    vectors = [np.ravel(np.ma.getdata(array)) for array in (x, *others)]
    for span in iter_slices(len(vectors[0]), _BLOCK_SIZE):
        blocks = [vector[span] for vector in vectors]
        is_valid = np.isfinite(blocks[0])
        if mask is not None:
            is_valid &= ~mask[span]
        if is_valid.all():
            yield blocks
        elif is_valid.any():
            yield [block[is_valid] for block in blocks]


def _compute_rms(values: HostArray, max_magnitude: float) -> float:
    scale = max_magnitude if 0 < max_magnitude < _MIN_SAFE or max_magnitude > _MAX_SAFE else 1.0
    if not math.isfinite(scale):
        return scale
    parts = (values if scale == 1 else values / scale).view(np.float64)
    return scale * math.sqrt(np.einsum("i,i->", parts, parts) / len(values))


def summarize_values(x: Any) -> Summary:
    merged = Summary()
    for (block,) in _iter_valid_blocks(x):
        values: Any = block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)
        parts = values.view(np.float64)
        minimum, maximum = float(parts.min()), float(parts.max())
        magnitude = max(-minimum, maximum)
        scale = 1.0 if _MIN_SAFE < magnitude < _MAX_SAFE else magnitude or 1.0
        if scale != 1:
            values /= scale
        mean = values[0].item() if minimum == maximum else values.mean().item()
        values -= mean
        merged += Summary(
            len(values), minimum, maximum, mean * scale, _compute_rms(values, 1) * scale
        )
    return merged


def compute_errors(x: Any, y: Any) -> tuple[float, float]:
    """The root mean square and the maximum of |x − y| where x is finite and unmasked."""
    merged = ErrorStatistics()
    for first, second in _iter_valid_blocks(x, y):
        if first.dtype.kind in "iu" and first.itemsize == 8 and first.dtype == second.dtype:
            # Double precision does not hold every 64-bit integer.
            larger, smaller = np.maximum(first, second), np.minimum(first, second)
            errors = (larger - smaller).view(np.uint64).astype(np.float64)
        else:
            with np.errstate(over="ignore"):
                errors = np.abs(
                    np.subtract(first, second, dtype=np.result_type(first, second, "f8"))
                )
        max_error = math.inf if math.isnan(largest := float(errors.max())) else largest
        merged += ErrorStatistics(Summary(len(errors)), _compute_rms(errors, max_error), max_error)
    return merged.rmse, merged.max_error


def measure_error(x: Any, y: Any) -> ErrorStatistics:
    """The statistics of y as an approximation of x; both are NumPy arrays of one shape."""
    return ErrorStatistics(summarize_values(x), *compute_errors(x, y), x.nbytes)
