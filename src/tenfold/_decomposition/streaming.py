"""Fits any format to streamed data, on the data's projection."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._data.passes import HostTucker
from tenfold._data.stream import Stream
from tenfold._decomposition.format import FixedRank, Format, MaxError, MaxParams, SizeConstraint
from tenfold._decomposition.tucker.streamed import StreamProjector
from tenfold._decomposition.tucker.streamed_factors import (
    Ranks,
    create_memory_error,
    estimate_required_bytes,
    limit_ranks_to_memory,
)
from tenfold._decomposition.tucker.streamed_one_mode import MAX_SOLVER_MEMORY_FACTOR
from tenfold._linalg.groups import list_unfoldings
from tenfold._linalg.rounding import compute_min_rtol
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace
from tenfold._models.base import Model
from tenfold._models.tucker_ranks import compute_rank_limits, get_core_shape, list_groups
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Fit

# Under `max_params`, the factors grow if that is predicted to remove the first fraction of the
# squared error. If the memory limit forbids it, the fit is refused above the second.
_MIN_GROWTH_GAIN, _MAX_FORGONE_GAIN = 0.02, 0.1
# A direction that a model does not use has at most this many eps of its largest eigenvalue.
_UNUSED_DIRECTION_EPS = 100


def _double_rank(rank: int, max_rank: int) -> int:
    return max(min(2 * rank, max_rank), rank)


class ProjectedStream:
    """`data` is the stream's core, in factors that hold a model of this format and size."""

    def __init__(
        self, stream: Stream, format: Format[Any], size: SizeConstraint, context: SolverContext
    ) -> None:
        self._stream, self._size, self._context = stream, size, context
        shape, shared = stream.shape, format.get_shared_groups(stream.shape)
        self._joins_modes = shared is None
        self._allows_large_core = format.memory_factor <= MAX_SOLVER_MEMORY_FACTOR
        groups = list_groups(shared or (), len(shape))
        self._max_ranks = ranks = {group: shape[group[0]] for group in groups}
        self._min_ranks: Ranks = dict.fromkeys(groups, 1)
        self._max_params = None
        self._tried_ranks: list[Ranks] = []
        if isinstance(size, FixedRank):
            ranks = format.get_projection_ranks(size.rank, shape)
            self.data = StreamProjector(stream, ranks, context).project(self._allows_large_core)
            return
        if isinstance(size, MaxParams):
            self._max_params = max(size.max_params, 1 + sum(shape))
            self._max_ranks, even_ranks = compute_rank_limits(groups, shape, self._max_params)
            ranks = {g: min(self._max_ranks[g], 2 * even_ranks[g]) for g in groups}
        self._project_stream(ranks)

    def _project_stream(self, ranks: Ranks) -> None:
        self._tried_ranks.append(self._min_ranks)
        self.data = StreamProjector(
            self._stream,
            ranks,
            self._context,
            self._size.rtol if isinstance(self._size, MaxError) else None,
            min_ranks=self._min_ranks,
            max_params=self._max_params,
            joins_modes=self._joins_modes,
        ).project(self._allows_large_core)

    def get_dense_rtol(self, rtol: float) -> float:
        """The tolerance on `data` that keeps `rtol` on the observed entries."""
        imputed_norm = self.data.squared_norm + self.data.projection_squared_error
        if not (self._stream.state.missing_fraction and imputed_norm):
            return rtol
        return rtol * math.sqrt(self._stream.state.squared_norm / imputed_norm)

    def measure_fit(self, fit: Fit[Any]) -> Fit[Any]:
        """The fit with its errors on the observed entries, by one more pass if any is missing."""
        state = self._stream.state
        if not state.missing_fraction:
            return fit
        models = {
            id(m): m for m in (fit.model, *(c.model for c in fit.candidates)) if m is not None
        }
        squared_errors = self._stream.compute_squared_residuals(
            list(map(self._to_host_tucker, models.values()))
        )
        errors = {
            key: math.sqrt(squared_error / (state.squared_norm or 1.0))
            for key, squared_error in zip(models, squared_errors, strict=True)
        }
        candidates = tuple(c._replace(error=errors.get(id(c.model))) for c in fit.candidates)
        return replace(
            fit,
            error=errors[id(fit.model)],
            candidates=candidates,
            empty_slices=state.empty_slices or {},
        )

    def _compute_core(self, model: Model) -> backend.Array:
        return self.data.to_solver_coordinates("the model", model, self.data.x).to_dense()

    def _to_host_tucker(self, model: Model) -> HostTucker:
        bases = {k: backend.to_host(u) for group, u in self.data.outer_bases.items() for k in group}
        factors = [bases[k] if k in bases else np.eye(n) for k, n in enumerate(self.data.shape)]
        return backend.to_host(self._compute_core(model)), factors

    def widen_if_limiting(self, fit: Fit[Any]) -> bool:
        """Under `max_params`, project on wider factors if the model uses all their columns."""
        data, stream, size = self.data, self._stream, self._size
        if not isinstance(size, MaxParams) or (fit.error or 0.0) <= compute_min_rtol(stream.x):
            return False
        core, used_ranks, requested, gain = self._compute_core(fit.model), {}, {}, 0.0
        for group, max_rank in self._max_ranks.items():
            eigenvalues = find_leading_subspace(
                list_unfoldings(core, group), TruncationRule(max_rank)
            )[1]
            noise = _UNUSED_DIRECTION_EPS * backend.get_eps(core) * eigenvalues[0]
            used_ranks[group] = rank = max(int(np.count_nonzero(eigenvalues > noise)), 1)
            requested[group] = (
                _double_rank(rank, max_rank) if rank == core.shape[group[0]] else rank
            )
            # No direction outside the factor is stronger than its last one.
            gain += (requested[group] - rank) * eigenvalues[-1]
        if requested != used_ranks:
            # A rank that equals the product of the others can only grow together with them.
            core_size = math.prod(get_core_shape(used_ranks, core.shape))
            for group, rank in used_ranks.items():
                if rank > 1 and rank**2 == core_size:
                    requested[group] = _double_rank(rank, self._max_ranks[group])
        squared_error = (fit.error or 0.0) ** 2 * stream.state.squared_norm
        gain = min(gain, data.projection_squared_error) / squared_error
        if gain < _MIN_GROWTH_GAIN or not self._context.monitor.check_limits():
            return False
        if estimate_required_bytes(stream, used_ranks) <= stream.memory:
            self._min_ranks = limit_ranks_to_memory(stream, requested, used_ranks)
        if self._min_ranks not in (used_ranks, *self._tried_ranks):
            self._project_stream(self._min_ranks)
            return True
        if gain > _MAX_FORGONE_GAIN:
            request = f"max_params={size.max_params} (rank {data.x.shape} gives {fit.error:.3g})"
            raise create_memory_error(stream, request, requested)
        return False
