"""The Tucker format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, get_eps
from tenfold._data.dense import DenseData
from tenfold._data.observed import ObservedEntries
from tenfold._data.scaling import DataScale
from tenfold._data.sparse import SparseData
from tenfold._decomposition.format import (
    FixedRank,
    Format,
    MaxError,
    MaxParams,
    Shape,
    SizeConstraint,
    Solution,
    validate_factor_init,
)
from tenfold._decomposition.tucker.completion_search import TuckerCompletion
from tenfold._decomposition.tucker.dense_search import DenseTuckerSearch
from tenfold._decomposition.tucker.nonnegative import Projector
from tenfold._decomposition.tucker.sharing import propose_shared_groups
from tenfold._decomposition.tucker.sparse import SparseTucker
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.hosvd import Truncation, canonicalize_truncation
from tenfold._linalg.matrix import add_damping, compute_max_magnitude, solve_right
from tenfold._linalg.mode_products import multiply_modes, project_on_factors
from tenfold._linalg.sparse_products import SparseProjector
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import (
    Shared,
    compute_rank_limits,
    count_tucker_params,
    group_modes_by_size,
    limit_to_attainable_ranks,
    list_groups,
    validate_shared_groups,
    validate_tucker_ranks,
)
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Fit
from tenfold._utils.validation import validate_choice


@dataclass(frozen=True)
class TuckerFormat(Format[Tucker]):
    name = "tucker"
    model_type = Tucker
    memory_factor = 3

    shared: Shared = ()
    method: str = "auto"

    def get_shared_groups(self, shape: Shape) -> tuple[Group, ...]:
        return validate_shared_groups(self.shared, shape)

    def _list_groups(self, shape: Shape) -> list[Group]:
        return list_groups(self.get_shared_groups(shape), len(shape))

    def validate_rank(self, rank: Any, shape: Shape) -> dict[Group, int]:
        return validate_tucker_ranks(rank, shape, self.get_shared_groups(shape))

    def count_min_params(self, shape: Shape) -> int:
        return count_tucker_params(dict.fromkeys(self._list_groups(shape), 1), shape)

    def get_projection_ranks(self, rank: Any, shape: Shape) -> dict[Group, int]:
        return rank

    def validate_init(self, init: Any) -> Tucker:
        """Return a model; factors alone get a core of zeros, which `convert_init` replaces."""

        def build_model() -> Tucker:
            if len(init) == 2 and isinstance(init[1], list | tuple) and np.ndim(init[1][0]) != 1:
                return Tucker.from_tensorly(init)
            factors = backend.as_family("factors", list(init))
            return Tucker(backend.create_zeros([u.shape[-1] for u in factors], factors[0]), factors)

        return validate_factor_init(init, Tucker, build_model)

    def check_options(self, data: Any, size: SizeConstraint) -> None:
        if validate_choice("method", self.method, ("auto", "hosvd")) == "hosvd" and (
            data.observed is not None or getattr(size, "init", None) is not None
        ):
            raise ValueError("method='hosvd' takes neither missing entries nor init; use 'auto'")

    def fit_dense(
        self, data: DenseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[Tucker]:
        solver = DenseTuckerSearch(
            data, context, self._list_groups(data.shape), self.method == "auto"
        )
        if isinstance(size, MaxError):
            return solver.fit_to_rtol(size.rtol)
        if isinstance(size, MaxParams):
            return solver.fit_to_max_params(size.max_params)
        assert isinstance(size, FixedRank)
        return solver.fit_to_rank(
            size.rank, convert_init(size, data, data.x, partial(project_on_factors, data.x))
        )

    def iter_doubled_ranks(self, shape: Shape) -> Iterator[dict[Group, int]]:
        """Yield equal ranks 1, 2, 4, … for all groups, up to the full ranks."""
        for exponent in range((max(shape) - 1).bit_length() + 1):
            ranks = {g: min(1 << exponent, shape[g[0]]) for g in self._list_groups(shape)}
            yield limit_to_attainable_ranks(ranks, shape)

    def fit_sparse(
        self, data: SparseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[Tucker]:
        solver = SparseTucker(data, context, refine=self.method == "auto")
        if isinstance(size, FixedRank):
            if (
                init := convert_init(size, data, solver.projector.values, solver.projector.project)
            ) is None:
                start = solver.compute_start(size.rank)
            else:
                start = solver.project_on(init.truncate_to_ranks(size.rank).bases)
            core_data = solver.to_dense_data(solver.refine(start))
            truncation = canonicalize_truncation(
                Truncation(core_data.x, dict(core_data.outer_bases))
            )
            model = Tucker.from_validated_arrays(*truncation)
            return Solution(model, core_data.projection_squared_error, data)
        # The dense solver chooses the ranks, on the core of a larger projection.
        if isinstance(size, MaxParams):
            limits, even = compute_rank_limits(
                self._list_groups(data.shape), data.shape, size.max_params
            )
            candidates = [{group: min(limits[group], 2 * even[group]) for group in limits}]
        else:
            candidates = list(self.iter_doubled_ranks(data.shape))
        for ranks in candidates:
            core_data = solver.to_dense_data(solver.refine(solver.compute_start(ranks)))
            if core_data.to_relative_error(0.0) <= getattr(size, "rtol", 1.0):
                break
        return TuckerFormat(self.shared, self.method).fit_dense(core_data, size, context)

    def fit_observed(
        self, entries: ObservedEntries, size: SizeConstraint, context: SolverContext
    ) -> Solution[Tucker]:
        solver = TuckerCompletion(entries, context)
        if isinstance(size, FixedRank):
            init = convert_init(
                size, entries.scale, entries.values, partial(_project_entries, entries)
            )
            return solver.fit_to_rank(size.rank, init)
        return solver.fit_validated_rank(self._list_groups(entries.shape))

    def propose_candidates(
        self, data: DenseData, size: SizeConstraint, fits: Mapping[str, Fit[Any]]
    ) -> Iterator[tuple[str, Format[Any] | str]]:
        if isinstance(size, MaxParams) and size.max_params < self.count_min_params(data.shape):
            yield self.name, "its smallest model is over max_params"
            shared = tuple(group for group in group_modes_by_size(data.shape) if len(group) > 1)
            choices = [shared] if shared else []
        else:
            yield self.name, self
            fit = fits[self.name]
            choices = (
                propose_shared_groups(fit.model, fit.error or 0.0) if data.squared_norm else []
            )
        choices = [shared for shared in choices if all(map(data.can_share, shared))]
        for shared in choices:
            yield f"tucker, shared {', '.join(map(str, shared))}", TuckerFormat(shared)
        if not choices:
            yield "tucker, shared", "no modes of equal size have enough in common"


def _project_entries(entries: ObservedEntries, factors: Sequence[Array | None]) -> Array:
    """Return an unbiased estimate of the full tensor's product with the factors' adjoints."""
    values = backend.to_double(entries.values) / entries.observed_fraction
    factors = [None if factor is None else backend.to_double(factor) for factor in factors]
    return SparseProjector(entries.indices, values, entries.shape).project(factors)


def convert_init(
    size: FixedRank, scale: DataScale, template: Array, project: Projector
) -> Tucker | None:
    """`size.init` in solver coordinates, with the factors and the sharing of `size.rank`.

    A core of zeros is replaced by the least-squares core of the data that `project` multiplies.
    """
    if size.init is None:
        return None
    init = scale.to_solver_coordinates("init", size.init, template)
    if not compute_max_magnitude(init.core):
        duals = {
            g: solve_right(u, add_damping(adjoint(u) @ u, get_eps(u)))
            for g, u in init.bases.items()
        }
        core = project(list_per_mode(duals, init.ndim))
        init = Tucker.from_validated_arrays(
            backend.cast(core, backend.get_dtype_name(template)), init.bases
        )
    compressed_modes = {mode for group in size.rank for mode in group}
    expanded = {
        k: u for k, u in enumerate(init.factors) if u is not None and k not in compressed_modes
    }
    keeps_sharing = set(init.shared) <= set(size.rank)
    bases = {
        init.get_group(k) if keeps_sharing else (k,): init.get_factor(k) for k in compressed_modes
    }
    model = Tucker.from_validated_arrays(multiply_modes(init.core, expanded), bases)
    return model.share([group for group in size.rank if len(group) > 1])
