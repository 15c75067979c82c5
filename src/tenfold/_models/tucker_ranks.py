"""Groups of modes, ranks and parameter counts of Tucker models."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tenfold._linalg.groups import Group
from tenfold._utils.validation import is_sequence, validate_integer, validate_mode

type Rank = int | Sequence[int | None]
type Shared = Sequence[int] | Sequence[Sequence[int]]


def validate_shared_groups(
    shared: Any, shape: Sequence[int], name: str = "shared"
) -> tuple[Group, ...]:
    """The groups of two or more modes that `shared` names, sorted."""
    if shared is None:
        return ()
    if not is_sequence(shared):
        raise TypeError(
            f"{name} must be a group of modes such as (0, 2), or several such as "
            f"[(0, 1), (2, 3)], not {shared!r}"
        )
    items = list(shared) if all(map(is_sequence, shared)) else [shared]
    groups = [tuple(sorted(validate_mode(name, k, len(shape)) for k in group)) for group in items]
    modes = [mode for group in groups for mode in group]
    if len(set(modes)) < len(modes):
        raise ValueError(f"{name}={shared!r} names a mode twice; each may stand in one group")
    for group in groups:
        if len({shape[mode] for mode in group}) > 1:
            raise ValueError(
                f"{name}={shared!r}: modes {group} have sizes "
                f"{tuple(shape[mode] for mode in group)}, but a shared factor needs equal sizes"
            )
    return tuple(sorted(group for group in groups if len(group) > 1))


def list_groups(shared: Sequence[Group], order: int) -> list[Group]:
    """The shared groups, and every other mode as a group of one."""
    shared_modes = {mode for group in shared for mode in group}
    return sorted([*shared, *((mode,) for mode in range(order) if mode not in shared_modes)])


def split_groups(groups: Sequence[Group], keys: Sequence[Any]) -> list[Group]:
    """The groups, split so that the modes of each have equal `keys`; each mode has a key."""
    if len(groups) == len(keys):
        return list(groups)
    return [
        tuple(mode for mode in group if keys[mode] == key)
        for group in groups
        for key in dict.fromkeys(keys[mode] for mode in group)
    ]


def group_modes_by_size(shape: Sequence[int]) -> list[Group]:
    return [tuple(k for k, n in enumerate(shape) if n == size) for size in dict.fromkeys(shape)]


def validate_tucker_ranks(
    rank: Any, shape: Sequence[int], shared: Sequence[Group]
) -> dict[Group, int]:
    """One attainable rank for each group that is to be compressed."""
    order = len(shape)
    items = list(rank) if is_sequence(rank) else [validate_integer("rank", rank)] * order
    if len(items) != order:
        raise ValueError(f"rank must be an integer or one per mode ({order}), not {rank!r}")
    items = [None if value is None else validate_integer("each rank", value) for value in items]
    ranks = {}
    for group in list_groups(shared, order):
        requested = {items[mode] for mode in group}
        if len(requested) > 1 or (len(group) > 1 and None in requested):
            raise ValueError(f"rank={rank!r}: the shared modes {group} need one integer rank")
        if (value := requested.pop()) is not None:
            ranks[group] = value
    return limit_to_attainable_ranks(ranks, shape)


def limit_to_attainable_ranks(ranks: Mapping[Group, int], shape: Sequence[int]) -> dict[Group, int]:
    """Limit each rank to its mode's size and to the columns that the other ranks leave it."""
    ranks = {group: min(rank, shape[group[0]]) for group, rank in ranks.items()}
    while True:
        core = get_core_shape(ranks, shape)
        reduced = {g: min(rank, len(g) * math.prod(core) // rank) for g, rank in ranks.items()}
        if reduced == ranks:
            return reduced
        ranks = reduced


def get_core_shape(ranks: Mapping[Group, int], shape: Sequence[int]) -> tuple[int, ...]:
    by_mode = {mode: rank for group, rank in ranks.items() for mode in group}
    return tuple(by_mode.get(mode, size) for mode, size in enumerate(shape))


def count_tucker_params(ranks: Mapping[Group, int], shape: Sequence[int]) -> int:
    return math.prod(get_core_shape(ranks, shape)) + sum(shape[g[0]] * r for g, r in ranks.items())


def compute_rank_limits(
    groups: Sequence[Group], shape: Sequence[int], max_params: int
) -> tuple[dict[Group, int], dict[Group, int]]:
    """The largest rank that each group could have on its own, and the largest uniform ranks."""
    ones = dict.fromkeys(groups, 1)

    def find_max_rank(get_ranks: Callable[[int], Mapping[Group, int]], upper_limit: int) -> int:
        ranks = range(1, upper_limit + 1)
        return bisect_right(
            ranks, max_params, key=lambda r: count_tucker_params(get_ranks(r), shape)
        )

    def find_single_group_limit(group: Group) -> int:
        return find_max_rank(lambda rank: {**ones, group: rank}, shape[group[0]])

    def get_uniform_ranks(rank: int) -> dict[Group, int]:
        return {group: min(rank, limit) for group, limit in limits.items()}

    limits = limit_to_attainable_ranks(
        {group: find_single_group_limit(group) for group in groups}, shape
    )
    return limits, get_uniform_ranks(find_max_rank(get_uniform_ranks, max(limits.values())))


def check_max_params(max_params: int, min_params: int, format_name: str) -> None:
    if max_params < min_params:
        raise ValueError(
            f"max_params={max_params} is too small: the smallest {format_name} of this shape "
            f"requires max_params >= {min_params}"
        )
