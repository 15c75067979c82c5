"""Refining a truncation of a large tensor, with one read of the data per sweep."""

import math

from tenfold._backend import (
    Array,
    Generator,
    adjoint,
    count_entries,
    draw_gaussian,
    get_namespace,
    reshape_to_3d,
)
from tenfold._decomposition.tucker.hooi import (
    Hooi,
    compute_shared_mode_products,
    estimate_remaining_decrease,
)
from tenfold._linalg.group_truncation import MAX_ISOLATED_RATIO
from tenfold._linalg.groups import Group, project_groups
from tenfold._linalg.hosvd import Truncation, complete_basis
from tenfold._linalg.matrix import compute_eigh, orthonormalize_columns
from tenfold._linalg.randomized import compute_sketch_size
from tenfold._linalg.subspace import compute_joint_gram, multiply_by_joint_gram

# Sweeps on a projection may cost this fraction of the read that made it.
_INNER_COST_FRACTION = 0.5
# The projected factor's response to a decrease in the other factors is at most about this fraction
# of that decrease, times the ratio of the eigenvalues at its rank. With a third factor the modes
# are coupled far less. Larger values cost more reads, and leave less error.
_COUPLING_OF_TWO, _COUPLING_OF_MORE = 0.5, 0.012
# Along an inner mode in memory a product is a batch of small ones, which use threads less well.
_INNER_MODE_PENALTY = 1.4


class SingleReadHooi(Hooi):
    """Each sweep reads x once, to project it on one oversampled factor.

    Ordinary sweeps on the projection then move the other factors freely, and the projected one
    within its oversampled span. Two groups are projected in turn. `start` lies within the
    projection `oversampled` of x.
    """

    def __init__(
        self,
        x: Array,
        squared_norm: float,
        start: Truncation,
        squared_error: float,
        tol: float,
        oversampled: Truncation,
        generator: Generator,
    ) -> None:
        super().__init__(x, squared_norm, start, squared_error, tol)
        self._generator, self._oversampled_bases = generator, dict(oversampled.bases)
        # A group that the start was confined in is freed first, by projecting on another.
        cheapest = sorted(self.groups, key=self._estimate_read_cost)[:2]
        self._turns = sorted(cheapest, key=lambda group: group in oversampled.bases)
        self._projection = oversampled.core if len(oversampled.bases) == 1 else None
        self._projected_group = next(iter(oversampled.bases), None)
        self._previous_decrease = math.inf
        self._is_start_isolated = oversampled.ranks.items() <= start.ranks.items()

    def _estimate_read_cost(self, group: Group) -> float:
        """The fraction of x that a projection keeps, raised if the projection is slow to make."""
        left, length, right = reshape_to_3d(self._x, group[0]).shape
        penalty = _INNER_MODE_PENALTY if left > 1 and right > 1 else 1.0
        return penalty * self._bases[group].shape[1] / length

    def sweep(self) -> None:
        if len(self.groups) < 2:
            return super().sweep()
        group = self._turns[0]
        oversampled, eigenvalue_ratio = self._oversample_basis(group)
        self._projection = None
        projection = project_groups(self._x, {group: oversampled})
        bases = {other: self._bases[other] for other in self.groups}
        bases[group] = adjoint(oversampled) @ bases[group]
        start = Truncation(self._core, bases)
        inner = Hooi(projection, self._squared_norm, start, self.squared_error, self._tol, True)
        inner.groups.sort(key=lambda other: other == group)
        inner.sweep()
        free_decrease = sum(value for other, value in inner.decreases.items() if other != group)
        if (
            self.squared_error - inner.squared_error - free_decrease
            > self._tol * inner.squared_error
        ):
            size_ratio = count_entries(self._x) / count_entries(projection)
            inner.run(min(3, int(_INNER_COST_FRACTION * size_ratio / 2)))
        decrease = self.squared_error - inner.squared_error
        self._core, bases = inner.truncation.compose_with({group: oversampled})
        self._bases.update(bases)
        self._oversampled_bases[group], self.squared_error = oversampled, inner.squared_error
        self._projection, self._projected_group = projection, group
        # The next read lets this group respond to the others. Its decrease within the oversampled
        # span is a sample of that response, and the gap in its spectrum bounds the rest.
        coupling = _COUPLING_OF_MORE if sum(map(len, self.groups)) > 2 else _COUPLING_OF_TWO
        response = 2 * (decrease - free_decrease) + coupling * eigenvalue_ratio * free_decrease
        remaining_decrease = estimate_remaining_decrease(decrease, self._previous_decrease)
        self._update_convergence(max(response, remaining_decrease))
        self._previous_decrease = decrease
        self._turns.reverse()
        return None

    def _oversample_basis(self, group: Group) -> tuple[Array, float]:
        """The group's factor with further columns, and the ratio of the eigenvalues at its rank."""
        basis, previous = self._bases[group], self._oversampled_bases.get(group)
        length, rank = basis.shape
        if self._projection is None or self._projected_group == group:
            return basis if previous is None else previous, 1.0
        if previous is not None and previous.shape[1] > rank:
            coordinates = orthonormalize_columns(adjoint(previous) @ basis)
            extra = previous @ complete_basis(coordinates, previous.shape[1])[:, rank:]
        else:
            extra_count = min(length, compute_sketch_size(rank)) - rank
            extra = draw_gaussian(self._generator, (length, extra_count), basis)
        others = {g: self._bases[g] for g in self.groups if g not in (group, self._projected_group)}
        unfoldings = compute_shared_mode_products(
            project_groups(self._projection, others), group, basis
        )
        extra = multiply_by_joint_gram(unfoldings, extra - basis @ (adjoint(basis) @ extra))
        oversampled = orthonormalize_columns(get_namespace(basis).concat([basis, extra], axis=1))
        projected = [(project_groups(x, {(k,): oversampled}), k) for x, k in unfoldings]
        eigenvalues = compute_eigh(compute_joint_gram(projected))[0]
        ratio = float(eigenvalues[rank] / eigenvalues[rank - 1]) if eigenvalues[rank - 1] else 1.0
        if ratio < MAX_ISOLATED_RATIO and self._is_start_isolated:
            return basis, ratio
        return oversampled, ratio
