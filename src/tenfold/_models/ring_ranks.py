"""Bonds and parameter counts of rings and trains."""

from collections.abc import Sequence
from typing import Any

from tenfold._utils.validation import is_sequence, validate_integer

type Bonds = int | Sequence[int]


def validate_ring_bonds(rank: Any, order: int) -> tuple[int, ...]:
    """(R_0 … R_N−1) from an integer, N bonds, or N + 1 with the first repeated."""
    bonds = _validate_integers(rank, order)
    if len(bonds) == order + 1 and bonds[0] == bonds[-1]:
        return bonds[:-1]
    if len(bonds) != order:
        raise ValueError(
            f"rank must be an integer, {order} bonds, or {order + 1} whose last equals the first, "
            f"not {rank!r}"
        )
    return bonds


def validate_train_bonds(rank: Any, shape: Sequence[int]) -> tuple[int, ...]:
    """The N − 1 attainable inner bonds, from those, an integer, or a list with the outer 1s."""
    order = len(shape)
    bonds = _validate_integers(rank, order - 1)
    if len(bonds) == order + 1 and bonds[0] == bonds[-1] == 1:
        bonds = bonds[1:-1]
    elif len(bonds) == order and bonds[0] == 1:
        bonds = bonds[1:]
    if len(bonds) != order - 1:
        raise ValueError(
            f"rank must be an integer, {order - 1} inner bonds, or {order + 1} that begin and "
            f"end with 1, not {rank!r}"
        )
    chain = [1, *bonds, 1]
    for k in range(1, order):
        chain[k] = min(chain[k], chain[k - 1] * shape[k - 1])
    for k in range(order - 1, 0, -1):
        chain[k] = min(chain[k], chain[k + 1] * shape[k])
    return tuple(chain[1:-1])


def compute_bond_products(bonds: Sequence[int]) -> list[int]:
    """R_n·R_n+1 for each core."""
    return [bond * bonds[(n + 1) % len(bonds)] for n, bond in enumerate(bonds)]


def count_ring_params(bonds: Sequence[int], shape: Sequence[int]) -> int:
    return sum(
        product * size for product, size in zip(compute_bond_products(bonds), shape, strict=True)
    )


def _validate_integers(rank: Any, count: int) -> tuple[int, ...]:
    if is_sequence(rank):
        return tuple(validate_integer("each rank", value) for value in rank)
    return (validate_integer("rank", rank),) * count
