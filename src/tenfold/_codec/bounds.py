"""The guarantees that a caller can ask for, and their conversion to absolute errors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tenfold._codec.statistics import Summary
from tenfold._utils.validation import check_exactly_one, validate_number

# The order is that of the codes in a stream's header.
BOUND_KINDS = ("atol", "rmse", "psnr", "rtol", "ratio")


class Bound(NamedTuple):
    """One of `BOUND_KINDS` and its value."""

    kind: str
    value: float

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "Bound":
        """Validate the one argument that is not None."""
        check_exactly_one(**arguments)
        kind = next(name for name, value in arguments.items() if value is not None)
        is_error = kind in ("atol", "rmse", "rtol")
        limit = 1 if kind == "rtol" else math.inf
        return cls(kind, validate_number(kind, arguments[kind], zero=is_error, below=limit))

    def to_absolute(self, data: Summary) -> "Bound":
        """For `psnr` and `rtol`, the `rmse` bound that is equivalent on this data."""
        if self.kind == "psnr":
            half_range = max(data.maximum / 2 - data.minimum / 2, 0.0)
            return Bound("rmse", half_range * (2 * 10 ** (-self.value / 20)))
        if self.kind != "rtol":
            return self
        if 0 < data.std <= self.value * data.rms:
            raise ValueError(
                f"rtol={self.value:g} would be met by a constant: the data's standard deviation, "
                f"{data.std:.4g}, is {data.std / data.rms:.3g} of its root mean square; give a "
                "smaller rtol, or use atol, rmse or psnr"
            )
        return Bound("rmse", self.value * data.rms)


def distribute_rmse(rmse: float, chunks: Sequence[Summary]) -> float:
    """The RMSE that each chunk may have, given that constant chunks are stored exactly."""
    varying_count = sum(chunk.count for chunk in chunks if not chunk.is_constant)
    total_count = sum(chunk.count for chunk in chunks)
    return rmse * math.sqrt(total_count / varying_count) if varying_count else rmse
