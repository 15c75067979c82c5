"""The Tucker format with non-negative modes or weighted entries."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, get_namespace
from tenfold._data.dense import DenseData, create_scaled_data
from tenfold._data.holdout import create_holdout
from tenfold._data.observed import ObservedEntries
from tenfold._data.scaling import DataScale
from tenfold._data.sparse import SparseData
from tenfold._data.weighted import WeightedData, scatter_entries
from tenfold._decomposition.constraints import (
    Nonnegative,
    is_constrained,
    validate_nonnegative_modes,
)
from tenfold._decomposition.format import FixedRank, MaxError, Shape, SizeConstraint, Solution
from tenfold._decomposition.tucker.constrained import (
    ConstrainedTucker,
    canonicalize_model,
    create_start,
)
from tenfold._decomposition.tucker.format import TuckerFormat, convert_init
from tenfold._decomposition.tucker.nonnegative import ConstrainedProblem
from tenfold._decomposition.tucker.sparse import SparseTucker
from tenfold._linalg.groups import Group
from tenfold._linalg.hosvd import Truncation, compute_sf_hosvd, pad_truncation
from tenfold._linalg.matrix import compute_real_dot
from tenfold._linalg.mode_products import project_on_factors
from tenfold._linalg.nnls import clip_negative
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._linalg.rounding import compute_min_rtol
from tenfold._models.tucker import Tucker
from tenfold._solver.context import SolverContext
from tenfold._solver.monitor import Monitor

# Dense data is searched on an unconstrained approximation of ranks slope · r + offset, if its core
# is at most this fraction of the data. A larger core leaves fewer sweeps on the data.
_SEARCH_RANK_SLOPE, _SEARCH_RANK_OFFSET, _MAX_SEARCH_FRACTION = 1.5, 4, 0.3
# Below this tolerance, which sweeps cannot resolve, the model keeps the full ranks.
_MIN_SEARCHED_RTOL = 1e-7

type Ranks = Mapping[Group, int]


@dataclass(frozen=True)
class ConstrainedTuckerFormat(TuckerFormat):
    """Under `rtol` and `max_params`, the ranks are those of a fit without the constraints."""

    nonnegative: Nonnegative = False

    @property
    def allows_projection(self) -> bool:
        return not is_constrained(self.nonnegative)

    def has_nonnegative_entries(self, shape: Shape, template: Array) -> bool:
        modes = validate_nonnegative_modes(self.nonnegative, self._list_groups(shape), template)
        return len(modes) == len(shape)

    def check_options(self, data: Any, size: SizeConstraint) -> None:
        super().check_options(data, size)
        validate_nonnegative_modes(self.nonnegative, self._list_groups(data.shape), data.x)
        if self.method == "hosvd":
            raise ValueError("method='hosvd' takes neither nonnegative nor weights; use 'auto'")

    def fit_dense(
        self, data: DenseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[Tucker]:
        x = backend.to_double(data.x)
        squared_norm = compute_squared_norm(x)
        problem = self._create_problem(data, partial(project_on_factors, x), squared_norm)
        if isinstance(size, MaxError) and len(problem.nonnegative_modes) == x.ndim:
            min_error = data.to_relative_error(compute_squared_norm(clip_negative(-x)))
            if min_error > size.rtol + compute_min_rtol(data.x):
                raise ValueError(
                    f"rtol={size.rtol:.4g} cannot be reached with nonnegative=True; "
                    f"the negative entries of x leave an error of {min_error:.4g}"
                )
        size = self._fix_ranks(size, data, partial(super().fit_dense, data), context)
        solver = ConstrainedTucker(data, data.x, context)
        search_ranks = {
            group: min(int(_SEARCH_RANK_SLOPE * rank) + _SEARCH_RANK_OFFSET, x.shape[group[0]])
            for group, rank in size.rank.items()
        }
        fraction = math.prod((r / x.shape[g[0]]) ** len(g) for g, r in search_ranks.items())
        if size.init is not None or fraction > _MAX_SEARCH_FRACTION or not squared_norm:
            model = solver.run(problem, _create_dense_start(problem, x, data, size, context))
        else:
            outer = compute_sf_hosvd(x, search_ranks, context.generator, use_loose_tolerance=True)
            inner = compute_sf_hosvd(outer.core, size.rank).compose_with(outer.bases)
            search = replace(problem, project=Tucker.from_validated_arrays(*outer).project_on)
            start = _convert_truncation(search, pad_truncation(inner, size.rank))
            model = solver.run(
                problem, solver.run(search, start, is_search=True), is_refinement=True
            )
        model = canonicalize_model(problem, model).to(dtype=data.x.dtype)
        return Solution(
            model, model.map_arrays(backend.to_double).compute_squared_residual(x), data
        )

    def fit_weighted(
        self, data: WeightedData, size: SizeConstraint, context: SolverContext
    ) -> Solution[Tucker]:
        xp, x, weights = get_namespace(data.x), backend.to_double(data.x), data.weights
        weighted_x = weights * x
        problem = self._create_problem(
            data, partial(project_on_factors, weighted_x), data.squared_norm
        )
        problem, solver = (
            replace(problem, weights=weights),
            ConstrainedTucker(data, data.x, context),
        )
        # The start sees entries of below-average weight shrunk toward the mean.
        mean = xp.sum(weighted_x) / xp.sum(weights)
        filled = mean + xp.minimum(weights / xp.mean(weights), xp.ones_like(weights)) * (x - mean)

        def fit_ranks(size: FixedRank) -> Solution[Tucker]:
            model = solver.run(problem, _create_dense_start(problem, filled, data, size, context))
            model = canonicalize_model(problem, model).to(dtype=data.x.dtype)
            residual = x - backend.to_double(model.to_dense())
            return Solution(model, compute_real_dot(residual, weights * residual), data)

        def fit_unconstrained(size: SizeConstraint, context: SolverContext) -> Solution[Tucker]:
            dense = filled
            if isinstance(size, MaxError):
                # Filled entries would inflate the ranks, so they come from a fit that meets rtol.
                for ranks in self.iter_doubled_ranks(data.shape):
                    if (solution := fit_ranks(FixedRank(ranks))).error <= size.rtol:
                        break
                dense = backend.to_double(solution.model.to_dense())
                size = MaxError(math.sqrt(max(size.rtol**2 - solution.error**2, 0.0)))
            dense_data = create_scaled_data(dense, compute_squared_norm(dense))
            return TuckerFormat(self.shared).fit_dense(dense_data, size, context)

        return fit_ranks(self._fix_ranks(size, data, fit_unconstrained, context))

    def fit_sparse(
        self, data: SparseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[Tucker]:
        size = self._fix_ranks(size, data, partial(super().fit_sparse, data), context)
        sparse = SparseTucker(data, context)
        values = sparse.projector.values
        problem = self._create_problem(data, sparse.projector.project, compute_squared_norm(values))
        if (init := convert_init(size, data, values, problem.project)) is None:
            start = _convert_truncation(problem, sparse.compute_start(size.rank))
        else:
            start = _convert_init(problem, init, size.rank)
        model = ConstrainedTucker(data, data.x, context).run(problem, start)
        model = canonicalize_model(problem, model)
        inner_product = compute_real_dot(model.core, problem.project(model.factors))
        estimate = max(problem.squared_norm - 2 * inner_product + float(model.norm()) ** 2, 0.0)
        model = model.to(dtype=data.x.dtype)
        return Solution(model, data.refine_squared_error(model, estimate), data)

    def fit_observed(
        self, entries: ObservedEntries, size: SizeConstraint, context: SolverContext
    ) -> Solution[Tucker]:
        if not isinstance(size, FixedRank):
            # Held-out entries choose the ranks of the fit without constraints.
            rank = super().fit_observed(entries, size, context).model.rank
            size = FixedRank({g: rank[g[0]] for g in self._list_groups(entries.shape)})
        holdout = create_holdout(entries, context.generator)
        solution = self.fit_weighted(scatter_entries(entries, holdout.host_weights), size, context)
        errors = holdout.compute_errors(
            solution.model.gather_entries(entries.indices) - entries.values
        )
        size = FixedRank(size.rank, solution.scale.to_data_coordinates(solution.model))
        solution = self.fit_weighted(
            scatter_entries(entries, np.ones(entries.count)), size, context
        )
        validation_error = errors.reported if holdout.count else None
        return replace(solution, details=entries.create_report(solution.error, validation_error))

    def _create_problem(
        self, data: Any, project: Callable[..., Array], squared_norm: float
    ) -> ConstrainedProblem:
        modes = validate_nonnegative_modes(self.nonnegative, self._list_groups(data.shape), data.x)
        return ConstrainedProblem(project, squared_norm, modes)

    def _fix_ranks(
        self,
        size: SizeConstraint,
        scale: DataScale,
        fit_unconstrained: Callable[[SizeConstraint, SolverContext], Solution[Tucker]],
        context: SolverContext,
    ) -> FixedRank:
        if isinstance(size, FixedRank):
            return size
        groups = self._list_groups(scale.shape)
        if isinstance(size, MaxError) and size.rtol <= _MIN_SEARCHED_RTOL:
            return FixedRank({group: scale.shape[group[0]] for group in groups})
        rank = fit_unconstrained(size, replace(context, monitor=Monitor())).model.rank
        return FixedRank({group: rank[group[0]] for group in groups})


def _create_dense_start(
    problem: ConstrainedProblem, x: Array, scale: DataScale, size: FixedRank, context: SolverContext
) -> Tucker:
    if (init := convert_init(size, scale, x, partial(project_on_factors, x))) is not None:
        return _convert_init(problem, init, size.rank)
    truncation = compute_sf_hosvd(x, size.rank, context.generator)
    return _convert_truncation(problem, pad_truncation(truncation, size.rank))


def _convert_init(problem: ConstrainedProblem, init: Tucker, ranks: Ranks) -> Tucker:
    if all(init.rank[group[0]] == rank for group, rank in ranks.items()):
        return create_start(problem, init, is_spectral=False)
    return _convert_truncation(problem, init.truncate_to_ranks(ranks))


def _convert_truncation(problem: ConstrainedProblem, truncation: Truncation) -> Tucker:
    return create_start(problem, Tucker.from_validated_arrays(*truncation), is_spectral=True)
