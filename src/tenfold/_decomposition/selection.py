"""The choice among all formats, which `compress` makes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NoReturn

import numpy as np

from tenfold import _backend as backend
from tenfold._data.dense import DenseData
from tenfold._data.scaling import DataScale
from tenfold._data.stream import Stream
from tenfold._decomposition.format import (
    Format,
    MaxError,
    MaxParams,
    Shape,
    SizeConstraint,
    SkippedCandidateError,
    Solution,
)
from tenfold._decomposition.pipeline import fit_prepared_data
from tenfold._decomposition.registry import FORMATS, create_format
from tenfold._linalg.matrix import compute_exponent, ldexp
from tenfold._linalg.rounding import compute_min_rtol
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace, find_min_rank
from tenfold._models.tucker_ranks import count_tucker_params, group_modes_by_size
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Candidate, Fit, Status

# Above this order, the Tucker core of streamed data is about as large as the data.
_MAX_PROJECTED_ORDER = 5

type Proposals = Iterable[tuple[str, Format[Any] | str]]


@dataclass(frozen=True)
class BestFormat(Format[Any]):
    """Fits each candidate that could be best, under `MaxError` or `MaxParams`."""

    name = "model"

    def count_min_params(self, shape: Shape) -> int:
        fully_shared = dict.fromkeys(group_modes_by_size(shape), 1)
        return min(sum(shape), count_tucker_params(fully_shared, shape))

    def get_shared_groups(self, shape: Shape) -> None:
        return None

    def is_streamed_directly(self, shape: Shape) -> bool:
        return len(shape) > _MAX_PROJECTED_ORDER

    def _reject_rank(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError("give rtol or max_params to choose among the formats")

    validate_rank = get_projection_ranks = fit_observed = _reject_rank

    def fit_streamed(
        self, stream: Stream, size: SizeConstraint, context: SolverContext
    ) -> Solution[Any]:
        reason = "streamed data of this order has no small Tucker core to fit it on"
        proposals = [
            (format.name, format if format.is_streamed_directly(stream.shape) else reason)
            for format in map(create_format, FORMATS)
        ]
        return select_format(proposals, {}, stream, size, context)

    def fit_dense(
        self, data: DenseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[Any]:
        fits: dict[str, Fit[Any]] = {}

        @cache
        def count_min_params(rtol: float) -> int:
            # Without shared factors, each mode stores at least one vector per unit of its rank.
            return int(np.dot(data.shape, _compute_min_mode_ranks(fits["tucker"], rtol)))

        def iter_proposals() -> Proposals:
            for format in map(create_format, FORMATS):
                reason = _get_skip_reason(format, data, size, fits, context, count_min_params)
                yield from (
                    [(format.name, reason)]
                    if reason
                    else format.propose_candidates(data, size, fits)
                )

        return select_format(iter_proposals(), fits, data, size, context)


def select_format(
    proposals: Proposals,
    fits: dict[str, Fit[Any]],
    data: DenseData | Stream,
    size: SizeConstraint,
    context: SolverContext,
) -> Solution[Any]:
    """Fit the proposals into `fits`, and return the best with all candidates in its details."""
    skipped = []
    for name, format in proposals:
        try:
            if isinstance(format, str):
                raise SkippedCandidateError(format)
            child_context = replace(context, monitor=context.monitor.create_child())
            fits[name] = fit_prepared_data(format, data, size, child_context)
        except SkippedCandidateError as reason:
            skipped.append(Candidate(name, None, None, None, str(reason)))

    def compute_cost(fit: Fit[Any]) -> tuple[float, float]:
        # Errors at the level of rounding count as equal.
        error, n_params = max(fit.error or 0.0, compute_min_rtol(data.x)), fit.model.n_params
        return (n_params, error) if isinstance(size, MaxError) else (error, n_params)

    best, entry_count = min(fits.values(), key=compute_cost), math.prod(data.shape)
    fitted = [
        Candidate(n, f.model.rank, f.model.n_params, f.error, "", f.model) for n, f in fits.items()
    ]
    details = vars(best) | {"candidates": (*fitted, *skipped)}
    if best.model.n_params >= entry_count:
        details["notes"] += (
            f"no model is smaller than the data: the best has {best.model.n_params} "
            f"parameters for {entry_count} entries",
        )
    if context.monitor.status is not Status.CONVERGED:
        details["status"] = context.monitor.status
    # `best` is in the data's coordinates already.
    return Solution(best.model, (best.error or 0.0) ** 2, DataScale(data.shape, 1.0, 0), details)


def _get_skip_reason(
    format: Format[Any],
    data: DenseData,
    size: SizeConstraint,
    fits: Mapping[str, Fit[Any]],
    context: SolverContext,
    count_min_params: Callable[[float], int],
) -> str:
    """Why a format other than Tucker need not be fitted, or "" if it must be."""
    if format.name == "tucker":
        return ""
    if isinstance(size, MaxParams) and size.max_params < format.count_min_params(data.shape):
        return "its smallest model is over max_params"
    if "tucker" not in fits:
        return ""
    if context.monitor.status is Status.STOPPED or not context.monitor.remaining_seconds:
        return "the run had ended"
    if isinstance(size, MaxError) and data.squared_norm:
        min_params = count_min_params(size.rtol)
        if min_params >= min(fit.model.n_params for fit in fits.values()):
            return f"it would need at least {min_params} parameters"
    return ""


def _compute_min_mode_ranks(tucker_fit: Fit[Any], rtol: float) -> list[int]:
    """For each mode, a rank below which no model of any format can keep `rtol`.

    The fit is a projection of the data on orthonormal factors, so its core's singular values are
    no larger than the data's.
    """
    core, ranks = backend.to_double(tucker_fit.model.core), []
    core = ldexp(core, -compute_exponent(core))
    for mode, size in enumerate(core.shape):
        eigenvalues = find_leading_subspace([(core, mode)], TruncationRule(size)).eigenvalues
        squared_norm = eigenvalues.sum() / max(1 - (tucker_fit.error or 0.0) ** 2, 1e-300)
        ranks.append(find_min_rank(eigenvalues, rtol**2 * squared_norm))
    return ranks
