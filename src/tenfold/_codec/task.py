"""What a coding method is asked to encode, and what it returns."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tenfold._backend import Array, HostArray, iter_slices
from tenfold._codec.bits import BitWriter
from tenfold._codec.statistics import compute_errors

# Integers below this magnitude keep a few spare bits in double precision.
MAX_EXACT_INTEGER = 1 << 48
# The fraction of a bound that is left for the rounding in a user's own check.
SAFETY_MARGIN = 1e-6


class Encoding(NamedTuple):
    writer: BitWriter
    decoded: HostArray


@dataclass(frozen=True, eq=False)
class CodingTask:
    """Finite values in C order. Entries in `ignored` are stored elsewhere and may decode to
    anything; they hold a value within the range of the others."""

    values: HostArray
    ignored: HostArray | None
    # The bound is on every error if `is_pointwise`, and otherwise on their root mean square.
    bound: float
    is_pointwise: bool
    minimum: Any
    maximum: Any
    # An array on the device that computes the transform, or None for NumPy.
    template: Array | None = None

    @cached_property
    def count(self) -> int:
        """The entries that the bound is on."""
        ignored_count = 0 if self.ignored is None else int(np.count_nonzero(self.ignored))
        return self.values.size - ignored_count

    @property
    def magnitude(self) -> float:
        return max(-float(self.minimum), float(self.maximum))

    @property
    def precision(self) -> float:
        """An upper bound on the spacing of floating-point values in the range; 0 for integers."""
        if self.values.dtype.kind != "f":
            return 0.0
        limits = np.finfo(self.values.dtype)
        return max(float(limits.eps) * self.magnitude, float(limits.smallest_subnormal))

    @cached_property
    def is_integer(self) -> bool:
        """Whether all values are integers, whatever their dtype."""
        if self.values.dtype.kind != "f":
            return True
        flat = self.values.ravel()
        return (
            self.precision < 0.25
            and self.magnitude < MAX_EXACT_INTEGER
            and all(
                (np.rint(flat[block]) == flat[block]).all()
                for block in iter_slices(len(flat), 1 << 15)
            )
        )

    @property
    def needs_lossless(self) -> bool:
        if self.values.dtype.kind == "f" and self.bound <= 2 * self.precision:
            return True
        if (
            self.values.dtype.kind != "f"
            and int(self.maximum) - int(self.minimum) >= MAX_EXACT_INTEGER
        ):
            return True
        # One integer that is off by one would exceed the bound.
        return (
            self.bound * (1 if self.is_pointwise else math.sqrt(self.count)) < 1 and self.is_integer
        )

    def measure_error(self, decoded: HostArray) -> float:
        """The error that the bound is on."""
        rmse, max_error = compute_errors(
            np.ma.MaskedArray(
                self.values, self.ignored if self.ignored is not None else np.ma.nomask
            ),
            decoded,
        )
        return max_error if self.is_pointwise else rmse
