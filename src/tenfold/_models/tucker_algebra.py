"""Exact sums and products of Tucker models, and merging their factors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, get_namespace, take, to_contiguous
from tenfold._linalg.groups import Group
from tenfold._linalg.khatri_rao import compute_khatri_rao
from tenfold._linalg.mode_products import multiply_modes
from tenfold._models.padding import join_diagonally
from tenfold._models.tucker_ranks import list_groups, split_groups

type CoreAndBases = tuple[Array, dict[Group, Array]]


def _pair_factors(left: Any, right: Any) -> dict[Group, tuple[Array, Array]]:
    """The factors of each group that both models compress; modes share where they do in both."""
    right_groups = [right.get_group(mode) for mode in range(right.ndim)]
    groups = split_groups(list_groups(left.shared, left.ndim), right_groups)
    pairs = {group: (left.factors[group[0]], right.factors[group[0]]) for group in groups}
    return {group: (u, v) for group, (u, v) in pairs.items() if u is not None and v is not None}


def _expand_other_modes(model: Any, groups: Sequence[Group]) -> Array:
    """The core, multiplied by the factors of the modes outside `groups`."""
    modes = set(range(model.ndim)).difference(*groups)
    factors = {mode: model.factors[mode] for mode in modes if model.factors[mode] is not None}
    return multiply_modes(model.core, factors)


def add_tuckers(left: Any, right: Any) -> CoreAndBases:
    """Factors are joined side by side unless they are one object, and cores along the diagonal."""
    pairs, concat = _pair_factors(left, right), get_namespace(left.core).concat
    left_core, right_core = (_expand_other_modes(model, list(pairs)) for model in (left, right))
    joined_modes = [mode for group, (u, v) in pairs.items() if u is not v for mode in group]
    bases = {group: u if u is v else concat([u, v], axis=1) for group, (u, v) in pairs.items()}
    return (to_contiguous(join_diagonally(left_core, right_core, joined_modes)), bases)


def multiply_tuckers(left: Any, right: Any) -> CoreAndBases:
    """Cores multiply as a Kronecker product, and factors as one row by row.

    A group whose factor would have more columns than rows gets an identity factor.
    """
    pairs = _pair_factors(left, right)
    tall = {g: (u, v) for g, (u, v) in pairs.items() if u.shape[1] * v.shape[1] <= u.shape[0]}
    is_tall = [any(mode in group for group in tall) for mode in range(left.ndim)]
    sizes = list(zip(is_tall, left.rank, right.rank, left.shape, strict=True))
    ranks = [a * b if is_paired else size for is_paired, a, b, size in sizes]
    left.check_memory(f"a product of rank {tuple(ranks)}", 3 * math.prod(ranks))
    left_core, right_core = (_expand_other_modes(model, list(tall)) for model in (left, right))
    for mode, (is_paired, a, b, _) in enumerate(sizes):
        if is_paired:
            left_core = take(left_core, np.arange(a * b) // b, mode)
            right_core = take(right_core, np.arange(a * b) % b, mode)
    bases = {
        group: compute_khatri_rao([u, v])
        if group in tall
        else backend.create_identity(u.shape[0], u)
        for group, (u, v) in pairs.items()
    }
    return (to_contiguous(left_core * right_core), bases)


def merge_groups(model: Any, groups: Sequence[Group]) -> CoreAndBases:
    """The same tensor with one factor for all of `groups`."""
    stacked = get_namespace(model.core).concat([model.get_factor(g[0]) for g in groups], axis=1)
    rows, column_count = stacked.shape
    # Each mode's old factor is the new one times its own block of columns of `coefficients`.
    basis, coefficients = stacked, backend.create_identity(column_count, stacked)
    if column_count > rows:
        basis, coefficients = backend.create_identity(rows, stacked), stacked
    blocks, start = {}, 0
    for group in groups:
        stop = start + model.rank[group[0]]
        blocks.update(dict.fromkeys(group, coefficients[:, start:stop]))
        start = stop
    bases = {g: u for g, u in model.bases.items() if g not in groups}
    bases[tuple(sorted(blocks))] = basis
    return (to_contiguous(multiply_modes(model.core, blocks)), bases)
