"""Groups of modes that share a factor."""

from collections.abc import Mapping

from tenfold._backend import Array, adjoint
from tenfold._linalg.mode_products import multiply_modes
from tenfold._linalg.subspace import Unfoldings

# Modes with one factor between them. A mode on its own is a group of one.
type Group = tuple[int, ...]


def list_per_mode(by_group: Mapping[Group, Array], order: int) -> list[Array | None]:
    by_mode = {mode: value for group, value in by_group.items() for mode in group}
    return [by_mode.get(mode) for mode in range(order)]


def project_groups(x: Array, bases: Mapping[Group, Array]) -> Array:
    return multiply_modes(x, {k: adjoint(basis) for group, basis in bases.items() for k in group})


def list_unfoldings(x: Array, group: Group) -> Unfoldings:
    return [(x, mode) for mode in group]
