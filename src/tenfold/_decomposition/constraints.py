"""Validation of the argument `nonnegative`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._linalg.groups import Group
from tenfold._utils.validation import is_sequence, validate_mode

type Nonnegative = bool | Sequence[int]


def is_constrained(nonnegative: Any) -> bool:
    """Return whether `nonnegative` is anything but False or an empty sequence of modes."""
    return len(nonnegative) > 0 if is_sequence(nonnegative) else nonnegative not in (False,)


def validate_nonnegative_modes(
    nonnegative: Any, groups: Sequence[Group], template: Array
) -> frozenset[int]:
    """Return the modes that `nonnegative` names, among the modes of `groups`."""
    order = sum(map(len, groups))
    if isinstance(nonnegative, bool | np.bool_):
        modes = frozenset(range(order) if nonnegative else ())
    elif is_sequence(nonnegative):
        modes = frozenset(validate_mode("nonnegative", mode, order) for mode in nonnegative)
    else:
        raise TypeError(
            f"nonnegative must be True, False or modes such as (0, 2), not {nonnegative!r}"
        )
    for group in groups:
        if modes & set(group) and not modes >= set(group):
            raise ValueError(
                f"nonnegative={nonnegative!r} must name all or none of the shared modes {group}"
            )
    if modes and backend.is_complex(template):
        raise TypeError(f"nonnegative needs real data, not {backend.get_dtype_name(template)}")
    return modes
