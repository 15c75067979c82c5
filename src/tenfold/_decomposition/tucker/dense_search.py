"""The choice of Tucker ranks for an error or a size, where all entries are observed."""

import math
from collections.abc import Callable

from tenfold import _backend as backend
from tenfold._backend import Array, count_entries
from tenfold._decomposition.format import Solution
from tenfold._decomposition.tucker.dense import DenseTucker
from tenfold._linalg.groups import Group, list_unfoldings, project_groups
from tenfold._linalg.hosvd import (
    Truncation,
    complete_basis,
    compute_full_rotation,
    compute_sf_hosvd,
    pad_truncation,
)
from tenfold._linalg.rank_table import RankTable, compute_discarded_squared_norm, slice_truncation
from tenfold._linalg.reductions import (
    compute_projection_error,
    compute_squared_residual,
)
from tenfold._linalg.rounding import (
    ROUNDING_SAFETY_FACTOR,
    is_rounding_negligible,
)
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import compute_rank_limits, limit_to_attainable_ranks

type RankSelector = Callable[[Truncation], dict[Group, int]]

# Under `rtol`, a core with this fraction of the data's entries, and this many, is not refined: that
# would take ten times as long as finding it, and save 0 to 3% of the parameters.
_MIN_UNREFINED_FRACTION, _MIN_UNREFINED_ENTRIES = 0.05, 20_000
# Rounds of choosing ranks and refining at them; later rounds rarely change the choice.
_MAX_RANK_ROUNDS = 6
# Under `max_params` the error is all that counts, so `tol` is this many times smaller.
_MAX_PARAMS_TOL_DIVISOR = 30


class DenseTuckerSearch(DenseTucker):
    """Chooses ranks on an oversampled core, and then refines as at given ranks."""

    def fit_to_rtol(self, rtol: float) -> Solution[Tucker]:
        x, max_squared_error = self._data.x, self._data.get_max_squared_error(rtol)
        sizes = {group: x.shape[group[0]] for group in self._groups}
        oversampled = compute_sf_hosvd(
            x,
            sizes,
            self._generator,
            max_squared_error,
            return_oversampled=self._refine,
            squared_norm=self._data.squared_norm,
        )
        squared_error, bound = compute_projection_error(
            x,
            self._data.squared_norm,
            oversampled.core,
            oversampled.factors,
            1e-3 * max_squared_error,
        )
        remaining = max_squared_error - squared_error - ROUNDING_SAFETY_FACTOR * bound

        def select_ranks(truncation: Truncation) -> dict[Group, int]:
            return RankTable(truncation, self._data.shape, remaining).select_smallest_ranks()

        if (selected := self._slice_large_core(oversampled, select_ranks)) is not None:
            squared_error += compute_discarded_squared_norm(oversampled.core, selected.core.shape)
            if not is_rounding_negligible(bound, squared_error):
                squared_error = compute_squared_residual(x, selected.core, selected.factors)
            return self._finish_one_pass(selected, squared_error)
        inner = self._select_ranks(oversampled, select_ranks)
        return self._finish_sweeps(self._create_hooi(oversampled, inner, (squared_error, bound)))

    def _slice_large_core(
        self, oversampled: Truncation, select_ranks: RankSelector
    ) -> Truncation | None:
        """The one-pass result, if it keeps so much of the data that refining it would not pay."""
        x, shape = self._data.x, self._data.shape
        min_count = max(_MIN_UNREFINED_FRACTION * count_entries(x), _MIN_UNREFINED_ENTRIES)
        if count_entries(oversampled.core) < min_count or len(self._groups) < x.ndim:
            return None
        ranks = select_ranks(oversampled)
        if (
            math.prod(ranks.values()) < min_count
            or limit_to_attainable_ranks(ranks, shape) != ranks
        ):
            return None
        return slice_truncation(oversampled, ranks)

    def fit_to_max_params(self, max_params: int) -> Solution[Tucker]:
        x, self._tol = self._data.x, self._tol / _MAX_PARAMS_TOL_DIVISOR
        limits, uniform = compute_rank_limits(self._groups, self._data.shape, max_params)
        limits = {group: min(limit, x.shape[group[0]]) for group, limit in limits.items()}
        # Search below twice the uniform ranks, and further only where the choice reaches that.
        caps = {group: min(limits[group], 2 * uniform[group]) for group in self._groups}

        def select_ranks(truncation: Truncation) -> dict[Group, int]:
            return RankTable(truncation, self._data.shape).select_most_accurate_ranks(max_params)

        while True:
            oversampled = compute_sf_hosvd(
                x, caps, self._generator, return_oversampled=self._refine
            )
            inner = self._select_ranks(oversampled, select_ranks)
            capped = [g for g, rank in inner.ranks.items() if caps[g] <= rank < limits[g]]
            if not capped:
                return self._finish_sweeps(self._create_hooi(oversampled, inner))
            caps.update({group: min(limits[group], 2 * inner.ranks[group]) for group in capped})

    def _select_ranks(self, oversampled: Truncation, select_ranks: RankSelector) -> Truncation:
        """The best truncation of the oversampled core."""
        shape, core, max_ranks = self._data.shape, oversampled.core, oversampled.ranks
        ordered = pad_truncation(compute_sf_hosvd(core, max_ranks, None, 0.0), max_ranks)
        ranks = select_ranks(ordered)
        for _ in range(_MAX_RANK_ROUNDS if self._refine else 0):
            # Refining at one choice of ranks shifts the slices' norms, and may allow a better one.
            refined = self._refine_on_core(oversampled, slice_truncation(ordered, ranks), ranks)
            ordered = _extend_to_square_bases(core, refined)
            previous_ranks, ranks = ranks, select_ranks(ordered)
            if ranks == previous_ranks:
                break
        selected, attainable = (
            slice_truncation(ordered, ranks),
            limit_to_attainable_ranks(ranks, shape),
        )
        if attainable == ranks:
            return selected
        return compute_sf_hosvd(selected.core, attainable).compose_with(selected.bases)


def _extend_to_square_bases(x: Array, refined: Truncation) -> Truncation:
    """x on square factors that begin with the refined ones, and go on by decreasing norm."""
    bases = {}
    for group, basis in refined.bases.items():
        length, rank = basis.shape
        parts = [basis @ compute_full_rotation(list_unfoldings(refined.core, group))]
        if rank < length:
            complement = complete_basis(basis, length)[:, rank:]
            projection = project_groups(x, {g: u for g, u in refined.bases.items() if g != group})
            unfoldings = [
                (
                    project_groups(
                        projection, {(k,): complement if k == mode else basis for k in group}
                    ),
                    mode,
                )
                for mode in group
            ]
            parts.append(complement @ compute_full_rotation(unfoldings))
        bases[group] = backend.get_namespace(x).concat(parts, axis=1)
    return Truncation(project_groups(x, bases), bases)
