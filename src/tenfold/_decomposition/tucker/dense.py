"""Tucker fits at given ranks, of a tensor whose entries are all observed."""

import math
from collections.abc import Mapping, Sequence

from tenfold import _backend as backend
from tenfold._backend import Array, count_entries
from tenfold._data.dense import DenseData
from tenfold._data.scaling import DataScale
from tenfold._decomposition.format import Solution
from tenfold._decomposition.tucker.hooi import DEFAULT_TOL, Hooi, compute_shared_mode_products
from tenfold._decomposition.tucker.one_pass import compute_one_pass, sort_truncation
from tenfold._decomposition.tucker.single_read_hooi import SingleReadHooi
from tenfold._linalg.groups import Group, list_per_mode, list_unfoldings, project_groups
from tenfold._linalg.hosvd import (
    Truncation,
    canonicalize_truncation,
    complete_basis,
    compute_sf_hosvd,
    pad_truncation,
    restore_orthonormality,
    sort_groups_for_truncation,
)
from tenfold._linalg.randomized import compute_sketch_size, is_sketch_cheaper
from tenfold._linalg.reductions import (
    compute_projection_error,
    compute_squared_norm,
    compute_squared_residual,
)
from tenfold._linalg.rounding import (
    compute_rounding_error_bound,
    is_rounding_negligible,
)
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace
from tenfold._models.tucker import Tucker
from tenfold._solver.context import SolverContext

# For smaller tensors a read costs less than the extra calls made to save it.
_MIN_LARGE_ENTRIES = 400_000
# Oversampling saves reads only if the factor keeps at most this fraction of its mode: on the data,
# and on its first projection.
_MAX_FIRST_FRACTION, _MAX_SECOND_FRACTION = 0.4, 0.2
# A larger one-pass core is only sorted: its slices are nearly orthogonal, and rotating it is slow.
_MAX_ROTATED_CORE_ENTRIES = 50_000
# Sweeps on an oversampled core stop here, since its factors are themselves provisional.
_MAX_CORE_SWEEPS = 8
# Where a read of the data will follow, sweeps on the core stop this many times earlier.
_PROVISIONAL_TOL_FACTOR = 30
# Below this many eps, rounding in the returned arrays shows in the error, so it is measured anew.
_MIN_INFERRED_ERROR_EPS = 100
# A small fit that takes this many sweeps has eigenvalues that nearly tie. If its ranks are at most
# `_MAX_EXCHANGE_RANK`, one direction matters, so each mode tries the next one for a few sweeps.
_MIN_SWEEPS_TO_EXCHANGE, _MAX_EXCHANGE_RANK, _EXCHANGE_SWEEP_COUNT = 4, 10, 3


class DenseTucker:
    """Finds a truncation of the data, and refines it.

    Large data is projected once on oversampled factors. Searches run on that small core, and
    return to the data only to finish.
    """

    def __init__(
        self, data: DenseData, context: SolverContext, groups: Sequence[Group], refine: bool = True
    ) -> None:
        self._data, self._monitor, self._generator = data, context.monitor, context.generator
        self._groups, self._refine = groups, refine
        self._tol = DEFAULT_TOL if context.tol is None else context.tol

    def fit_to_rank(
        self, ranks: Mapping[Group, int], init: Tucker | None = None
    ) -> Solution[Tucker]:
        x = self._data.x
        if init is not None:
            bases = init.truncate_to_ranks(ranks).bases
            return self._finish_sweeps(
                self._create_hooi(Truncation(project_groups(x, bases), bases))
            )
        # A matrix's factors do not interact, so subspace iteration on one of them settles both.
        is_settled = x.ndim == 2 and (0, 1) not in ranks and self._tol >= DEFAULT_TOL
        if self._refine and not is_settled and (hooi := self._start_oversampled(ranks)):
            return self._finish_sweeps(hooi)
        sketch_sizes = {group: compute_sketch_size(rank) for group, rank in ranks.items()}
        if any(is_sketch_cheaper(list_unfoldings(x, g), n, 4) for g, n in sketch_sizes.items()):
            start = compute_sf_hosvd(
                x, ranks, self._generator, squared_norm=self._data.squared_norm
            )
            remaining_decrease = math.inf
        else:
            start, remaining_decrease = compute_one_pass(x, ranks)
        hooi = self._create_hooi(pad_truncation(start, ranks))
        if is_settled or remaining_decrease < 2 * self._tol * hooi.squared_error:
            return self._finish_one_pass(hooi.truncation, hooi.squared_error)
        return self._finish_sweeps(hooi)

    def _start_oversampled(self, ranks: Mapping[Group, int]) -> Hooi | None:
        """Sweeps that start on a projection of large data, which they free at their first read."""
        if (
            oversampled := self._project_one_group(self._data.x, ranks, _MAX_FIRST_FRACTION)
        ) is None:
            return None
        remaining = {group: rank for group, rank in ranks.items() if group not in oversampled.bases}
        second = self._project_one_group(oversampled.core, remaining, _MAX_SECOND_FRACTION)
        core, bases = second or (oversampled.core, {})
        start = compute_sf_hosvd(core, ranks, self._generator, use_loose_tolerance=True)
        refined = self._refine_on_core(oversampled, start.compose_with(bases), ranks, True)
        return self._create_hooi(oversampled, refined)

    def _project_one_group(
        self, x: Array, ranks: Mapping[Group, int], max_fraction: float
    ) -> Truncation | None:
        """Large x on an oversampled factor of the group that shrinks it most, if that pays."""
        if not ranks or count_entries(x) < _MIN_LARGE_ENTRIES:
            return None
        # In a tie the last mode is projected, since the sketch reads the first one fastest.
        group = sort_groups_for_truncation(x, {g: ranks[g] for g in reversed(list(ranks))})[0]
        if compute_sketch_size(ranks[group]) > max_fraction * x.shape[group[0]]:
            return None
        first = {group: ranks[group]}
        return pad_truncation(
            compute_sf_hosvd(x, first, self._generator, return_oversampled=True), first
        )

    def _refine_on_core(
        self,
        oversampled: Truncation,
        start: Truncation,
        ranks: Mapping[Group, int],
        is_provisional: bool = False,
    ) -> Truncation:
        """A truncation of the oversampled core, after sweeps over that core alone."""
        start, squared_norm = pad_truncation(start, ranks), self._data.squared_norm
        if self._monitor.remaining_seconds == 0 or self._monitor.max_iter == 0:
            return start
        squared_error = compute_projection_error(
            oversampled.core, squared_norm, start.core, start.factors
        )[0]
        tol = self._tol
        if (
            is_provisional
            and squared_norm - compute_squared_norm(oversampled.core) > 0.1 * squared_error
        ):
            tol *= _PROVISIONAL_TOL_FACTOR
        hooi = Hooi(oversampled.core, squared_norm, start, squared_error, tol, is_provisional)
        hooi.run(_MAX_CORE_SWEEPS)
        return hooi.truncation

    def _create_hooi(
        self,
        oversampled: Truncation,
        inner: Truncation | None = None,
        projection_error: tuple[float, float] | None = None,
    ) -> Hooi:
        """Sweeps over the data that start from `inner`, a truncation of the oversampled core.

        `projection_error` is the oversampled factors' squared error, and its rounding error bound.
        """
        x, squared_norm, core_error = self._data.x, self._data.squared_norm, 0.0
        start = oversampled if inner is None else inner.compose_with(oversampled.bases)
        bound = compute_rounding_error_bound(squared_norm, x)
        squared_error = max(squared_norm - compute_squared_norm(start.core), 0.0)
        outer_error = squared_error
        if not is_rounding_negligible(bound, squared_error):
            if inner is not None:
                core_error = compute_squared_residual(oversampled.core, inner.core, inner.factors)
            outer_error, bound = projection_error or (0.0, math.inf)
            if not is_rounding_negligible(bound, core_error + outer_error):
                outer_error, bound = (
                    compute_squared_residual(x, oversampled.core, oversampled.factors),
                    0.0,
                )
            squared_error = core_error + outer_error
        elif inner is not None:
            outer_error = squared_norm - compute_squared_norm(oversampled.core)
        arguments = x, squared_norm, start, squared_error, self._tol
        is_large = inner is not None and count_entries(x) >= _MIN_LARGE_ENTRIES
        hooi = (
            SingleReadHooi(*arguments, oversampled, self._generator)
            if is_large
            else Hooi(*arguments)
        )
        # Sweeps over the data can gain at most the error of the oversampled factors.
        hooi.is_converged |= not self._refine or outer_error + bound <= self._tol * squared_error
        return hooi

    def _finish_one_pass(self, truncation: Truncation, squared_error: float) -> Solution[Tucker]:
        is_large = count_entries(truncation.core) > _MAX_ROTATED_CORE_ENTRIES
        order_columns = sort_truncation if is_large else canonicalize_truncation
        return self._create_solution(order_columns(truncation), squared_error)

    def _finish_sweeps(self, hooi: Hooi) -> Solution[Tucker]:
        self._run_sweeps(hooi)
        if (
            self._monitor.iterations >= _MIN_SWEEPS_TO_EXCHANGE
            and count_entries(self._data.x) < _MIN_LARGE_ENTRIES
            and max(hooi.truncation.ranks.values(), default=0) <= _MAX_EXCHANGE_RANK
        ):
            hooi = self._exchange_directions(hooi)
        return self._create_solution(canonicalize_truncation(hooi.truncation), hooi.squared_error)

    def _run_sweeps(self, hooi: Hooi) -> None:
        data, monitor, measured_error = self._data, self._monitor, hooi.squared_error
        while not hooi.is_converged and monitor.check_run_length(monitor.iterations):
            hooi.sweep()
            if hooi.squared_error < 0.3 * measured_error:
                # What is left of a difference carries the rounding error of the larger number.
                core, _ = truncation = hooi.truncation
                hooi.squared_error = compute_projection_error(
                    data.x, data.squared_norm, core, truncation.factors
                )[0]
                # Decreases that the data does not confirm were rounding, as later ones would be.
                hooi.is_converged = hooi.squared_error > 0.7 * measured_error
                measured_error = hooi.squared_error
            monitor.record(
                lambda: data.to_data_coordinates(
                    Tucker.from_validated_arrays(*canonicalize_truncation(hooi.truncation))
                ),
                error=data.to_relative_error(hooi.squared_error),
            )

    def _exchange_directions(self, hooi: Hooi) -> Hooi:
        """Leave a saddle point or local minimum by replacing one factor's weakest direction."""
        x, xp = self._data.x, backend.get_namespace(self._data.x)
        for group in hooi.groups:
            if not (hooi.is_converged and self._monitor.check_limits()):
                break
            others = dict(hooi.truncation.bases)
            basis, projection = others.pop(group), project_groups(x, others)
            unfoldings, rank = (
                compute_shared_mode_products(projection, group, basis),
                basis.shape[1],
            )
            vectors = complete_basis(
                find_leading_subspace(unfoldings, TruncationRule(rank + 1)).basis, rank + 1
            )
            basis = xp.concat([vectors[:, : rank - 1], vectors[:, rank:]], axis=1)
            trial = self._create_hooi(
                Truncation(project_groups(projection, {group: basis}), others | {group: basis})
            )
            # The other factors adapt first, or this one would return to where it was.
            trial.groups.sort(key=lambda other: other == group)
            trial.run(_EXCHANGE_SWEEP_COUNT)
            if trial.squared_error < (1 - 2 * self._tol) * hooi.squared_error:
                trial.is_converged = False
                self._run_sweeps(trial)
                return trial
        return hooi

    def _create_solution(self, truncation: Truncation, squared_error: float) -> Solution[Tucker]:
        data, model = self._data, Tucker.from_validated_arrays(*truncation)
        if (
            squared_error
            < (_MIN_INFERRED_ERROR_EPS * backend.get_eps(data.x)) ** 2 * data.squared_norm
        ):
            if backend.is_single(data.x):
                model = Tucker.from_validated_arrays(*restore_orthonormality(truncation))
            squared_error = model.compute_squared_residual(data.x)
        if not data.outer_bases:
            return Solution(model, squared_error, data)
        # The signs of the columns are fixed on the full factors, as for data in memory.
        model = model.multiply_modes(list_per_mode(data.outer_bases, model.ndim))
        model = Tucker.from_validated_arrays(
            *canonicalize_truncation(Truncation(model.core, model.bases))
        )
        offset = data.projection_squared_error
        scale = DataScale(data.shape, data.squared_norm + offset, data.exponent)
        return Solution(model, squared_error + offset, scale)
