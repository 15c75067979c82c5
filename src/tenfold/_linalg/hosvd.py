"""SF-HOSVD: truncate a tensor one group of modes after another."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import (
    MIN_BATCHED_TRAILING_SIZE,
    Array,
    Generator,
    adjoint,
    get_namespace,
    reshape_to_3d,
    to_contiguous,
)
from tenfold._linalg.group_truncation import truncate_group
from tenfold._linalg.groups import Group, list_per_mode, list_unfoldings, project_groups
from tenfold._linalg.matrix import compute_householder_basis
from tenfold._linalg.subspace import TruncationRule, Unfoldings, find_leading_subspace


class Truncation(NamedTuple):
    """A tensor's projection on orthonormal factors, one for each group."""

    core: Array
    bases: dict[Group, Array]

    @property
    def factors(self) -> list[Array | None]:
        return list_per_mode(self.bases, self.core.ndim)

    @property
    def ranks(self) -> dict[Group, int]:
        return {group: basis.shape[1] for group, basis in self.bases.items()}

    def compose_with(self, outer_bases: Mapping[Group, Array]) -> "Truncation":
        """This truncation of a core, as a truncation of the tensor with factors `outer_bases`."""
        bases = dict(outer_bases)
        for group, basis in self.bases.items():
            bases[group] = outer_bases[group] @ basis if group in outer_bases else basis
        return Truncation(self.core, bases)


def compute_sf_hosvd(
    x: Array,
    ranks: Mapping[Group, int],
    rng: Generator | None = None,
    max_squared_error: float | None = None,
    *,
    return_oversampled: bool = False,
    use_loose_tolerance: bool = False,
    squared_norm: float | None = None,
) -> Truncation:
    """Truncate x to `ranks`, or below them within `max_squared_error`.

    The error is within √d of the best at the ranks returned. `rng` allows sketching where it is
    faster. A loose tolerance, and oversampled factors, are for a refinement to finish.
    `squared_norm` is ‖x‖², which may save a read.
    """
    bases = {}
    order = sort_groups_for_truncation(x, ranks, max_squared_error is None)
    for index, group in enumerate(order):
        if max_squared_error is None:
            rule = TruncationRule(ranks[group])
        elif return_oversampled:
            # Tails of different modes overlap, so the first may need nearly the whole error limit.
            rule = TruncationRule(ranks[group], max_squared_error * 0.9, oversample=True)
        else:
            rule = TruncationRule(ranks[group], max_squared_error / (len(order) - index))
        x, bases[group], squared_error = truncate_group(
            x, group, rule, rng, return_oversampled, use_loose_tolerance, squared_norm
        )
        squared_norm = None
        if max_squared_error is not None:
            max_squared_error = max(max_squared_error - squared_error, 0.0)
    return Truncation(x, {group: bases[group] for group in ranks})


def sort_groups_for_truncation(
    x: Array, ranks: Mapping[Group, int], are_ranks_known: bool = True
) -> list[Group]:
    """Groups that shrink the tensor most come first. With unknown ranks, those are the longest."""

    def compute_kept_fraction(group: Group) -> float:
        left, length, right = reshape_to_3d(x, group[0]).shape
        # A mode just above a few trailing entries is slow to reach in memory.
        layout_penalty = 1.5 if left > 1 and 1 < right < MIN_BATCHED_TRAILING_SIZE else 1.0
        return layout_penalty * (ranks[group] if are_ranks_known else 1) / length

    return sorted(ranks, key=compute_kept_fraction)


def canonicalize_truncation(truncation: Truncation) -> Truncation:
    """The same tensor, with columns ordered by singular value and largest entries positive."""
    core, bases = truncation.core, {}
    for group, basis in truncation.bases.items():
        rotation = compute_full_rotation(list_unfoldings(core, group))
        basis = basis @ rotation
        phases = compute_column_phases(basis)
        bases[group] = to_contiguous(basis * phases)
        core = project_groups(core, {group: rotation * phases})
    return Truncation(to_contiguous(core), bases)


def restore_orthonormality(truncation: Truncation) -> Truncation:
    """The projection on the same spans, where rounding left the factors only nearly orthonormal.

    If UᴴU = I + E, then U Uᴴ is off by E in each mode. Multiplying U and the core by I − E/2 in
    double precision cancels that.
    """
    dtype, corrections, bases = backend.get_dtype_name(truncation.core), {}, {}
    for group, basis in truncation.bases.items():
        basis = backend.to_double(basis)
        identity = backend.get_cached_identity(basis.shape[1], basis)
        corrections[group] = 1.5 * identity - 0.5 * (adjoint(basis) @ basis)
        bases[group] = backend.cast(basis @ corrections[group], dtype)
    core = project_groups(backend.to_double(truncation.core), corrections)
    return Truncation(to_contiguous(backend.cast(core, dtype)), bases)


def compute_column_phases(basis: Array) -> Array:
    """The row of unit numbers that makes each column's largest entry real and positive."""
    xp = get_namespace(basis)
    peaks = xp.take_along_axis(basis, xp.argmax(xp.abs(basis), axis=0)[None, :], axis=0)
    return backend.conj(peaks) / xp.abs(peaks)


def compute_full_rotation(unfoldings: Unfoldings) -> Array:
    """A square unitary matrix whose columns are the unfoldings' singular vectors, largest first."""
    x, mode = unfoldings[0]
    return complete_basis(
        find_leading_subspace(unfoldings, TruncationRule(x.shape[mode])).basis, x.shape[mode]
    )


def complete_basis(basis: Array, column_count: int) -> Array:
    """`basis` with further orthonormal columns, up to `column_count`."""
    rows, columns = basis.shape
    if columns >= column_count:
        return basis
    xp = get_namespace(basis)
    # Householder QR gives orthonormal columns even where the input has none.
    padded = xp.concat(
        [basis, backend.asarray_like(np.zeros((rows, column_count - columns)), basis)], axis=1
    )
    return xp.concat([basis, compute_householder_basis(padded)[:, columns:]], axis=1)


def pad_truncation(truncation: Truncation, ranks: Mapping[Group, int]) -> Truncation:
    """The same tensor at ranks no lower than `ranks`, with zeros in the new part of the core."""
    core, bases = truncation.core, dict(truncation.bases)
    for group, rank in ranks.items():
        column_count = bases[group].shape[1]
        if column_count < rank:
            bases[group] = complete_basis(bases[group], rank)
            core = project_groups(
                core, {group: backend.asarray_like(np.eye(column_count, rank), core)}
            )
    return Truncation(core, bases)
