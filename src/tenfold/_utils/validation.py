"""Checks of scalar arguments, with messages that name the argument and what it accepts."""

import math
import operator
from collections.abc import Collection
from typing import Any


def validate_integer(name: str, value: Any, minimum: int | None = 1) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if minimum is not None and integer < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {integer}")
    return integer


def validate_number(
    name: str, value: Any, *, zero: bool = False, below: float = math.inf, infinite: bool = False
) -> float:
    """Return a float above zero (or at it, if `zero`) and under `below`."""
    if isinstance(value, bool | str | bytes | complex) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    real = float(value)
    if not (0 < real < below or (zero and real == 0) or (infinite and real == math.inf)):
        upper = "finite" if below == math.inf else f"below {below:g}"
        lower = "at least 0" if zero else "above 0"
        raise ValueError(f"{name} must be {lower} and {upper}, not {value!r}")
    return real


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def validate_mode(name: str, value: Any, order: int) -> int:
    """Return a mode in `range(order)`; negative modes count from the end."""
    index = validate_integer(name, value, minimum=None)
    if not -order <= index < order:
        raise ValueError(f"{name} names mode {index}, but the modes are 0 to {order - 1}")
    return index % order


def is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | dict):
        return False
    return value.ndim > 0 if hasattr(value, "ndim") else hasattr(value, "__len__")


def validate_shape(value: Any) -> tuple[int, ...]:
    if not is_sequence(value) or len(value) < 2:
        raise ValueError(f"shape must give the sizes of two or more modes, not {value!r}")
    return tuple(validate_integer("each size in shape", size) for size in value)


def check_exactly_one(**sizes: Any) -> None:
    provided = {name: value for name, value in sizes.items() if value is not None}
    if len(provided) != 1:
        description = (
            " and ".join(f"{name}={value!r}" for name, value in provided.items()) or "none"
        )
        *first, last = sizes
        raise ValueError(f"give exactly one of {', '.join(first)} and {last}, not {description}")
