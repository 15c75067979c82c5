"""The map between a chunk's values and the scaled floating-point numbers that methods work on."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.bits import BitReader, BitWriter, raise_corrupt

# The unit is the power of two that puts the error bound in [2**4, 2**5).
_BOUND_BITS = 5


def convert_bound_to_units(bound: float) -> float:
    return math.frexp(bound)[0] * (1 << _BOUND_BITS)


@dataclass(frozen=True)
class ValueRange:
    """Decoded values are clipped to [low, high], which lies within the input's range.

    If `is_integer`, the limits are values and decoded values are rounded to integers. Otherwise,
    they are multiples of the unit, 2**exponent.
    """

    dtype: np.dtype[Any]
    is_integer: bool
    exponent: int
    low: int
    high: int

    @classmethod
    def from_extremes(
        cls, minimum: Any, maximum: Any, bound: float, is_integer: bool
    ) -> "ValueRange":
        exponent = math.frexp(bound)[1] - _BOUND_BITS
        if is_integer:
            return cls(minimum.dtype, True, exponent, int(minimum), int(maximum))
        # Scaling can underflow to zero, which would move a limit outward.
        low = max(math.ceil(math.ldexp(minimum, -exponent)), int(minimum > 0) or -math.inf)
        high = min(math.floor(math.ldexp(maximum, -exponent)), -int(maximum < 0) or math.inf)
        return cls(minimum.dtype, False, exponent, int(low), int(high))

    @property
    def span(self) -> float:
        """high − low, in units."""
        return math.ldexp(self.high - self.low, -self.exponent if self.is_integer else 0)

    def to_units(self, x: HostArray, dtype: Any, origin: int = 0) -> HostArray:
        """The distance of x above `low`, in units, minus `origin`."""
        if self.is_integer:
            if x.dtype.kind == "f":
                result = np.subtract(x, self.low, dtype=np.result_type(x, dtype))
            else:
                result = (x - x.dtype.type(self.low)).view(f"u{x.itemsize}")
            result = _scale(result.astype(dtype, copy=False), -self.exponent)
            result -= origin
            return result
        result = _scale(x.astype(np.result_type(x, dtype)), -self.exponent)
        result -= self.low + origin
        return result.astype(dtype, copy=False)

    def from_units(self, y: HostArray, origin: float = 0) -> HostArray:
        """The inverse of `to_units`, clipped and rounded to the chunk's dtype. It overwrites y."""
        if not self.is_integer:
            result = y.astype(np.result_type(y, self.dtype), copy=False)
            result += self.low + origin
            np.clip(result, self.low, self.high, out=result)
            return _scale(result, self.exponent).astype(self.dtype, copy=False)
        result = _scale(np.add(y, origin, out=y), self.exponent)
        np.rint(np.clip(result, 0, self.high - self.low, out=result), out=result)
        if self.dtype.kind == "f":
            result = np.add(result, self.low, dtype=np.result_type(y, self.dtype))
            return result.astype(self.dtype, copy=False)
        return result.astype(f"u{self.dtype.itemsize}").view(self.dtype) + self.dtype.type(self.low)

    def write(self, writer: BitWriter) -> None:
        writer.write_fixed(self.is_integer, 1)
        writer.write_signed(self.exponent, 3)
        writer.write_signed(self.low, 10)
        writer.write_unsigned(self.high - self.low, 10)

    @classmethod
    def read(cls, reader: BitReader, dtype: np.dtype[Any]) -> "ValueRange":
        is_integer, exponent = bool(reader.read_fixed(1)), reader.read_signed(3, 1100)
        low = reader.read_signed(10)
        high = low + reader.read_unsigned(10)
        if dtype.kind != "f":
            limits = np.iinfo(dtype)
            if not is_integer or low < limits.min or high > limits.max:
                raise_corrupt(f"the range of values does not fit {dtype}")
        if is_integer and abs(exponent) > 100:
            raise_corrupt("the unit of an integer chunk is out of range")
        return cls(dtype, is_integer, exponent, low, high)


def _scale(buffer: HostArray, exponent: int) -> HostArray:
    """Multiply by 2**exponent in place."""
    if abs(exponent) < 126:
        return np.multiply(buffer, 2.0**exponent, out=buffer)
    return np.ldexp(buffer, exponent, out=buffer)
