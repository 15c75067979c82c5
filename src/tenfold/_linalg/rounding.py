"""The one model of rounding error: what a dtype can resolve, and which `rtol` it can keep."""

import math
from typing import Any

from tenfold._backend import Array, get_dtype_name, get_eps, is_single
from tenfold._utils.validation import validate_number

# Storing and multiplying out a model leaves an error of a few eps; this many can be guaranteed.
_REACHABLE_EPS = 32
# A difference of two squared norms is accurate to this many eps of the larger one.
CANCELLATION_EPS = 16.0
# Rounding errors are correlated for nearly constant data, so the `rtol` check multiplies
# `rounding_error_bound` by this safety factor.
ROUNDING_SAFETY_FACTOR = 8.0
# Rounding may be this fraction of a reported squared error; less would need more reads of the data.
_NEGLIGIBLE_FRACTION = 0.005
# Squared norms for which neither the Gram matrices nor their smallest resolved values leave the
# dtype's range. Other data is copied at another scale.
_SAFE_RANGE_SINGLE, _SAFE_RANGE_DOUBLE = (1e-12, 1e28), (1e-60, 1e60)


def is_safe_scale(squared_norm: float, template: Array) -> bool:
    low, high = _SAFE_RANGE_SINGLE if is_single(template) else _SAFE_RANGE_DOUBLE
    return low < squared_norm < high


def compute_rounding_error_bound(squared_norm: float, template: Array) -> float:
    """A bound on the rounding error of `squared_norm` minus the squared norm of a projection."""
    return CANCELLATION_EPS * get_eps(template) * squared_norm


def is_rounding_negligible(rounding_error_bound: float, squared_error: float) -> bool:
    return rounding_error_bound <= _NEGLIGIBLE_FRACTION * squared_error


def compute_min_rtol(x: Array) -> float:
    """The smallest `rtol` that x's dtype can keep, rounded up to one digit."""
    min_rtol = _REACHABLE_EPS * get_eps(x)
    unit = 10.0 ** math.floor(math.log10(min_rtol))
    return float(f"{math.ceil(min_rtol / unit) * unit:.0e}")


def validate_rtol(rtol: Any, x: Array) -> float:
    value = validate_number("rtol", rtol, zero=True, below=1)
    if value < compute_min_rtol(x):
        raise ValueError(
            f"rtol={rtol!r} cannot be reached in {get_dtype_name(x)}; "
            f"the smallest that can is {compute_min_rtol(x):g}"
        )
    return value


def compute_max_squared_error(rtol: float, squared_norm: float, x: Array) -> float:
    """The largest squared truncation error at which `rtol` still holds after rounding."""
    eps = get_eps(x)
    return squared_norm * max(rtol**2 * (1 - 1e-9) - 2 * rtol * eps - (12 * eps) ** 2, 0.0)
