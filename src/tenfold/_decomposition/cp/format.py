"""The CP format."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._data.dense import DenseData
from tenfold._data.observed import ObservedEntries
from tenfold._data.scaling import DataScale
from tenfold._data.sparse import SparseData
from tenfold._data.weighted import WeightedData
from tenfold._decomposition.constraints import (
    Nonnegative,
    is_constrained,
    validate_nonnegative_modes,
)
from tenfold._decomposition.cp.completion import CPCompletion
from tenfold._decomposition.cp.fitter import CPFitter
from tenfold._decomposition.cp.layout import ModeLayout
from tenfold._decomposition.cp.solver import compute_core_rank
from tenfold._decomposition.cp.targets import CoordinateTarget, DenseTarget, Target, WeightedTarget
from tenfold._decomposition.format import (
    FixedRank,
    Format,
    MaxError,
    MaxParams,
    MinSensitivity,
    Shape,
    SizeConstraint,
    SkippedCandidateError,
    Solution,
    validate_factor_init,
)
from tenfold._linalg.groups import Group
from tenfold._linalg.rounding import compute_min_rtol
from tenfold._models.cp import CP
from tenfold._models.tucker_ranks import (
    Shared,
    limit_to_attainable_ranks,
    list_groups,
    validate_shared_groups,
)
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Fit
from tenfold._utils.validation import validate_integer, validate_number

# In `compress`, CP is tried if one sweep on its core takes at most this many multiply-adds, or this
# many per entry of the data. A search then takes about as long as a few Tucker fits.
_MAX_CANDIDATE_SWEEP_COST, _MAX_CANDIDATE_COST_PER_ENTRY = 2e6, 2
# Streamed data is projected on this multiple of the core that a fit in memory searches on, since no
# sweep on the data follows.
_STREAMED_CORE_FACTOR = 2


@dataclass(frozen=True)
class CPFormat(Format[CP]):
    """`max_rank` is set for a candidate of `compress`: only up to that rank can it win."""

    name = "cp"
    model_type = CP

    shared: Shared = ()
    nonnegative: Nonnegative = False
    max_sensitivity: float | None = None
    n_init: int | None = None
    max_rank: int | None = None

    @property
    def allows_projection(self) -> bool:
        return not is_constrained(self.nonnegative)

    def get_shared_groups(self, shape: Shape) -> tuple[Group, ...]:
        return validate_shared_groups(self.shared, shape)

    def _list_groups(self, shape: Shape) -> list[Group]:
        return list_groups(self.get_shared_groups(shape), len(shape))

    def validate_rank(self, rank: Any, shape: Shape) -> int:
        return validate_integer("rank", rank)

    def count_min_params(self, shape: Shape) -> int:
        return 1 + sum(shape[group[0]] for group in self._list_groups(shape))

    def get_projection_ranks(self, rank: Any, shape: Shape) -> dict[Group, int]:
        core_rank = _STREAMED_CORE_FACTOR * compute_core_rank(rank)
        ranks = {group: min(core_rank, shape[group[0]]) for group in self._list_groups(shape)}
        return limit_to_attainable_ranks(ranks, shape)

    def validate_init(self, init: Any) -> CP:
        def build_model() -> CP:
            is_pair = len(init) == 2 and isinstance(init[1], list | tuple) and np.ndim(init[0]) < 2
            return CP.from_tensorly(init) if is_pair else CP(None, init)

        return validate_factor_init(init, CP, build_model)

    def has_nonnegative_entries(self, shape: Shape, template: Array) -> bool:
        modes = validate_nonnegative_modes(self.nonnegative, self._list_groups(shape), template)
        return len(modes) == len(shape)

    def check_options(self, data: Any, size: SizeConstraint) -> None:
        template = data.values if isinstance(data, ObservedEntries) else data.x
        validate_nonnegative_modes(self.nonnegative, self._list_groups(data.shape), template)
        if self.n_init is not None:
            validate_integer("n_init", self.n_init)
            if self.n_init > 1 and getattr(size, "init", None) is not None:
                raise ValueError(f"init is the only start, so it takes no n_init={self.n_init}")
        if self.max_sensitivity is not None:
            validate_number("max_sensitivity", self.max_sensitivity)
            if not isinstance(size, FixedRank | MaxParams):
                raise ValueError("max_sensitivity needs rank or max_params")

    def create_layout(
        self, shape: Shape, template: Array, size: SizeConstraint, memory_order: Any = None
    ) -> ModeLayout:
        """Return the layout of this format's constraints, or of those that a given model meets."""
        format = self
        if isinstance(size, MinSensitivity):
            is_nonnegative = not backend.is_complex(template) and all(
                (backend.to_host(array).real >= 0).all() for array in size.model.arrays
            )
            shared = size.model.shared if size.model.shape == shape else ()
            format = CPFormat(shared, is_nonnegative)
        groups = list_groups(format.get_shared_groups(shape), len(shape))
        modes = validate_nonnegative_modes(format.nonnegative, groups, template)
        return ModeLayout(groups, modes, memory_order)

    def fit_dense(
        self, data: DenseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[CP]:
        layout = self.create_layout(data.shape, data.x, size, backend.get_memory_order(data.x))

        def create_target() -> Target:
            x = layout.arrange_tensor(data.x)
            return DenseTarget(x, data.squared_norm, data.projection_squared_error)

        if isinstance(size, MaxError) and data.projection_error_margin:
            margin = data.projection_error_margin / (
                data.squared_norm + data.projection_squared_error
            )
            size = MaxError(math.sqrt(max(size.rtol**2 - margin, 0.0)))
        return self._fit_target(create_target, layout, data, data.x, size, context)

    def fit_weighted(
        self, data: WeightedData, size: SizeConstraint, context: SolverContext
    ) -> Solution[CP]:
        layout = self.create_layout(data.shape, data.x, size)

        def create_target() -> Target:
            return WeightedTarget(*map(layout.arrange_tensor, (data.x, data.weights)))

        return self._fit_target(create_target, layout, data, data.x, size, context)

    def fit_sparse(
        self, data: SparseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[CP]:
        layout = self.create_layout(data.shape, data.x, size)
        indices, shape = layout.arrange_entries(data.indices, data.shape)
        create_target = partial(CoordinateTarget, indices, data.x, shape, is_sparse=True)
        solution = self._fit_target(create_target, layout, data, data.x, size, context)
        squared_error = data.refine_squared_error(solution.model, solution.squared_error)
        return replace(solution, squared_error=squared_error)

    def fit_observed(
        self, entries: ObservedEntries, size: SizeConstraint, context: SolverContext
    ) -> Solution[CP]:
        if not entries.scale.squared_norm:
            solution = self._create_zero_solution(entries.scale, entries.values, size)
            return replace(solution, details=entries.create_report(0.0, 0.0))
        layout = self.create_layout(entries.shape, entries.values, size)
        return CPCompletion(entries, layout, context, self.n_init).fit(size, self.max_sensitivity)

    def _fit_target(
        self,
        create_target: Callable[[], Target],
        layout: ModeLayout,
        scale: DataScale,
        template: Array,
        size: SizeConstraint,
        context: SolverContext,
    ) -> Solution[CP]:
        if not scale.squared_norm:
            return self._create_zero_solution(scale, template, size)
        fitter = CPFitter(create_target(), layout, scale, template, context, self.n_init)
        if isinstance(size, MinSensitivity):
            return fitter.create_solution(fitter.correct_model(size.model, size.rtol))
        if isinstance(size, MaxError):
            state = fitter.fit_rtol(size.rtol, self.max_rank)
            if self.max_rank is not None and state.squared_weights.shape[1] > self.max_rank:
                raise SkippedCandidateError("the search found none smaller")
            solution = fitter.create_solution(state, remeasure=True)
            if solution.error > size.rtol + 2 * compute_min_rtol(template):
                raise ValueError(
                    f"rtol={size.rtol!r} cannot be reached under the given constraints and limits; "
                    f"the least error is {solution.error:.4g}, at rank {solution.model.rank}"
                )
            return solution
        if isinstance(size, MaxParams):
            size = FixedRank(size.max_params // self.count_min_params(scale.shape))
        assert isinstance(size, FixedRank)
        start = None if size.init is None else fitter.convert_model("init", size.init)
        state = fitter.fit_rank(size.rank, start)
        return fitter.create_solution(fitter.bound_sensitivity(state, self.max_sensitivity))

    def _create_zero_solution(
        self, scale: DataScale, template: Array, size: SizeConstraint
    ) -> Solution[CP]:
        rank = size.model.rank if isinstance(size, MinSensitivity) else getattr(size, "rank", 1)
        shape = template.shape if isinstance(scale, DenseData) else scale.shape
        bases = {
            group: backend.create_zeros((shape[group[0]], rank), template)
            for group in self._list_groups(scale.shape)
        }
        model = CP.from_validated_arrays(backend.create_zeros((rank,), template), bases)
        return Solution(model.normalize(), 0.0, scale)

    def propose_candidates(
        self, data: DenseData, size: SizeConstraint, fits: Mapping[str, Fit[Any]]
    ) -> Iterator[tuple[str, Format[Any] | str]]:
        if isinstance(size, MaxParams):
            max_params = size.max_params
        else:
            max_params = min(fit.model.n_params for fit in fits.values()) - 1
        rank, entry_count = max_params // self.count_min_params(data.shape), math.prod(data.shape)
        core_shape = [min(compute_core_rank(rank), length) for length in data.x.shape]
        cost = rank * (math.prod(core_shape) + rank * sum(core_shape))
        if len(data.shape) == 2:
            yield self.name, "for a matrix it is no better than a train"
        elif rank < 1:
            yield self.name, "its smallest model is no smaller"
        elif cost > max(_MAX_CANDIDATE_SWEEP_COST, _MAX_CANDIDATE_COST_PER_ENTRY * entry_count):
            yield self.name, "its search would take too long"
        else:
            yield self.name, replace(self, max_rank=rank)
