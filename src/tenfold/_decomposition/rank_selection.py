"""`select_rank`: the rank of a CP or Tucker model, by cross-validation over entries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import HostArray, Seed, to_host
from tenfold._data.dense import DenseData
from tenfold._data.prepare import prepare_dense_input
from tenfold._data.weighted import attach_weights
from tenfold._decomposition.constraints import Nonnegative, is_constrained
from tenfold._decomposition.cp.format import CPFormat
from tenfold._decomposition.diagnostics import compute_agreement, compute_core_consistency
from tenfold._decomposition.format import FixedRank, Format
from tenfold._decomposition.pipeline import SizeRequest, run_fit
from tenfold._decomposition.tucker.constrained_format import ConstrainedTuckerFormat
from tenfold._decomposition.tucker.format import TuckerFormat
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import Shared, get_core_shape, limit_to_attainable_ranks
from tenfold._solver.context import SolverContext, create_solver_context
from tenfold._solver.result import Fit, Status
from tenfold._utils.validation import validate_choice, validate_integer

# Each rank is fitted this many times, without another fraction of the entries each time. More
# folds lower the variance of the selection, and cost one fit each.
_FOLD_COUNT, _HELD_OUT_FRACTION = 3, 0.1
# Starts in each CP fit; with one, local minima would pass for a lack of agreement.
_START_COUNT = 3
# A fold that alone disagrees, or whose error is this multiple of the least, is fitted again, at
# most this many times.
_LOCAL_MINIMUM_RATIO, _MAX_RETRY_COUNT = 1.03, 2
# A lower rank is preferred unless its held-out error is larger by this fraction, and by this many
# standard errors of the paired difference.
_MIN_ERROR_INCREASE, _MIN_Z_SCORE = 0.01, 2.0
# Held-out errors below this value, or this many eps, all count as exact.
_EXACT_ERROR, _EXACT_EPS = 1e-6, 100.0
# A CP rank is rejected if its agreement and its core consistency are both below these values.
_MIN_AGREEMENT, _MIN_CORE_CONSISTENCY = 0.9, 0.5
# A rank above a rejected one must lower the held-out error by this fraction, or its agreement may
# be chance.
_MIN_ERROR_DECREASE = 0.15


class RankScore(NamedTuple):
    """The diagnostics of one rank, over several fits that each leave out other entries.

    Attributes
    ----------
    rank : int or tuple of int
        The number of components, or the shape of the Tucker core.
    n_params : int
        The number of parameters.
    error : float
        The relative error on the fitted entries.
    validation_error : float
        The relative error on the held-out entries.
    core_consistency : float or None
        At most 1, which means that interactions between CP components would not improve the fit.
        None for Tucker models, and where the rank exceeds a mode's size.
    agreement : float
        From 0 to 1: how well the fits agree on their least reproducible component or subspace.
    """

    rank: Any
    n_params: int
    error: float
    validation_error: float
    core_consistency: float | None
    agreement: float


@dataclass(frozen=True, eq=False)
class RankSelection:
    """The result of `select_rank`; printing it shows the table.

    Attributes
    ----------
    rank : int or tuple of int
        The selected rank.
    fit : Fit
        The fit of all entries at that rank. Its `notes` say if `max_rank` limited the choice.
    table : tuple of RankScore
        One row per rank that was tried; `pandas.DataFrame` accepts it.
    """

    rank: Any
    fit: Fit[Any]
    table: tuple[RankScore, ...]

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [RankScore._fields]
        for score in self.table:
            values = ("-" if value is None else f"{value:.4g}" for value in score[2:])
            marker = "* " if score.rank == self.rank else ""
            rows.append((f"{marker}{score.rank}", str(score.n_params), *values))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


class _Candidate(NamedTuple):
    score: RankScore
    model: Any
    # The weighted squared residual at each held-out entry.
    squared_residuals: HostArray


@backend.use_full_precision()
def select_rank(
    x: Any,
    format: str = "cp",
    max_rank: int | Sequence[int] = 8,
    *,
    nonnegative: Nonnegative = False,
    shared: Shared = (),
    weights: Any = None,
    observed: Any = None,
    n_init: int | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    device: Any = None,
    rng: Seed = 0,
    progress: bool = False,
) -> RankSelection:
    """Select the rank of a CP or Tucker model, for complete or incomplete data.

    Each rank is fitted three times, each time without another tenth of the entries. The selected
    rank is the lowest whose held-out error is not significantly above the least. A CP rank is
    passed over if its fits disagree and its core consistency is low as well.

    Parameters
    ----------
    x : array_like
        A dense array that fits in memory. NaN and masked entries are missing.
    format : {"cp", "tucker"}, default="cp"
        Tucker ranks grow one mode at a time, in the order of the singular values, and are compared
        without `nonnegative`.
    max_rank : int or sequence of int, default=8
        The largest rank to try; for "tucker", it may be one per mode.
    n_init : int, optional
        The number of starts in each CP fit; 3 by default.
    max_iter : int, optional
        A limit on the iterations of each fit.
    max_time : float, optional
        A limit in seconds, after which the choice is among the ranks tried so far.
    nonnegative, shared, weights, observed, tol, device, rng, progress
        As in `cp` and `tucker`.

    Returns
    -------
    RankSelection

    References
    ----------
    R. Bro and H. A. L. Kiers, "A new efficient method for determining the number of components in
    PARAFAC models", Journal of Chemometrics, 2003.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> x = np.einsum("ir,jr,kr->ijk", *rng.standard_normal((3, 12, 2)))
    >>> select_rank(x + 0.1 * rng.standard_normal(x.shape), max_rank=3).rank
    2
    """
    context = create_solver_context(tol, max_iter, max_time, None, rng, None, progress)
    final_format: Format[Any] = TuckerFormat(shared)
    if validate_choice("format", format, ("cp", "tucker")) == "cp":
        final_format = CPFormat(
            shared, nonnegative, n_init=_START_COUNT if n_init is None else n_init
        )
    elif n_init is not None:
        raise ValueError(f"format='tucker' takes no n_init, but got n_init={n_init!r}")
    elif weights is not None or is_constrained(nonnegative):
        final_format = ConstrainedTuckerFormat(shared, nonnegative=nonnegative)
    data = prepare_dense_input(x, observed)
    for value in [max_rank] if format == "cp" else np.ravel(max_rank):
        validate_integer("max_rank", value)
    final_format.check_options(data, FixedRank(max_rank))
    with context.monitor.show_progress("select_rank"):
        folds = _Folds(data, weights, context, device)
        if isinstance(final_format, CPFormat):
            candidates = folds.iter_cp_candidates(
                final_format, validate_integer("max_rank", max_rank)
            )
            final_format = replace(final_format, n_init=None)
        else:
            candidates = folds.iter_tucker_candidates(TuckerFormat(shared), max_rank)
        tried = [next(candidates)]
        while context.monitor.remaining_seconds and (candidate := next(candidates, None)):
            tried += [candidate] if context.monitor.remaining_seconds else []
        best = _select_candidate(tried, max(_EXACT_ERROR, _EXACT_EPS * backend.get_eps(data.x)))
        request = SizeRequest(best.score.rank, init=data.to_data_coordinates(best.model))
        fit = run_fit(
            final_format, x, request, _split_context(context), observed, device, weights=weights
        )
    notes = fit.notes
    if best is tried[-1] and fit.status is not Status.TIME_LIMIT:
        notes += (f"the selected rank is the largest tried; max_rank={max_rank} may be too low",)
    fit = replace(fit, validation_error=best.score.validation_error, notes=notes)
    return RankSelection(best.score.rank, fit, tuple(candidate.score for candidate in tried))


def _split_context(context: SolverContext) -> SolverContext:
    return replace(context, monitor=context.monitor.create_child())


def _select_candidate(candidates: Sequence[_Candidate], exact_error: float) -> _Candidate:
    def is_interpretable(score: RankScore) -> bool:
        consistency = 1.0 if isinstance(score.rank, tuple) else score.core_consistency or 0.0
        return score.agreement >= _MIN_AGREEMENT or consistency >= _MIN_CORE_CONSISTENCY

    eligible, max_error = [candidates[0]], math.inf
    for candidate in candidates[1:]:
        if not is_interpretable(candidate.score):
            max_error = (1 - _MIN_ERROR_DECREASE) * eligible[-1].score.validation_error
        elif candidate.score.validation_error < max_error:
            eligible, max_error = [*eligible, candidate], math.inf
    best = min(eligible, key=lambda item: item.score.validation_error)

    def is_adequate(candidate: _Candidate) -> bool:
        max_error = max((1 + _MIN_ERROR_INCREASE) * best.score.validation_error, exact_error)
        increases = candidate.squared_residuals - best.squared_residuals
        standard_error = increases.std() / math.sqrt(len(increases))
        return (
            candidate.score.validation_error <= max_error
            or increases.mean() <= _MIN_Z_SCORE * standard_error
        )

    return next(filter(is_adequate, eligible))


class _Folds:
    """The data with several disjoint sets of held-out entries. Models are scored on the host."""

    def __init__(self, data: DenseData, weights: Any, context: SolverContext, device: Any) -> None:
        self._data, self._context, self._device = data, context, device
        host_data = replace(data, x=to_host(data.x))
        weighted = attach_weights(
            host_data, np.ones([1] * len(data.shape)) if weights is None else weights
        )
        self._x, self._weights = backend.to_double(weighted.x), weighted.weights
        entries = context.generator.permutation(np.flatnonzero(self._weights))
        count = int(_HELD_OUT_FRACTION * len(entries))
        if not count:
            minimum = math.ceil(1 / _HELD_OUT_FRACTION)
            raise ValueError(f"x must have at least {minimum} observed entries, not {len(entries)}")
        self._held_out = entries[: _FOLD_COUNT * count].reshape(_FOLD_COUNT, count)

    def _fit_model(self, format: Format[Any], x: Any, rank: Any, weights: Any = None) -> Any:
        context = _split_context(self._context)
        fit = run_fit(format, x, SizeRequest(rank), context, None, self._device, weights=weights)
        return fit.model.map_arrays(lambda array: backend.to_double(to_host(array)))

    def _iter_training_weights(self) -> Iterator[HostArray]:
        for held_out in self._held_out:
            weights = self._weights.copy()
            weights.flat[held_out] = 0
            yield weights

    def _fit_cp_folds(self, format: CPFormat, rank: int) -> list[Any]:
        """Fit each fold, and again where the other folds show that it ended in a local minimum."""

        def fit_fold(weights: HostArray) -> tuple[float, Any]:
            model = self._fit_model(format, self._data.x, rank, weights)
            return float(np.sum(weights * np.abs(self._x - model.to_dense()) ** 2)), model

        results = list(map(fit_fold, self._iter_training_weights()))
        exact_squared_error = _EXACT_ERROR**2 * self._data.squared_norm
        for _ in range(_MAX_RETRY_COUNT):
            for fold, weights in enumerate(self._iter_training_weights()):
                squared_errors, models = zip(*results, strict=True)
                others = models[:fold] + models[fold + 1 :]
                is_outlier = compute_agreement(models) < _MIN_AGREEMENT <= compute_agreement(others)
                is_inaccurate = squared_errors[fold] > _LOCAL_MINIMUM_RATIO**2 * min(squared_errors)
                if (is_outlier or is_inaccurate) and squared_errors[fold] > exact_squared_error:
                    results[fold] = min(results[fold], fit_fold(weights), key=itemgetter(0))
        return [model for _, model in results]

    def iter_cp_candidates(self, format: CPFormat, max_rank: int) -> Iterator[_Candidate]:
        for rank in range(1, max_rank + 1):
            models = self._fit_cp_folds(format, rank)
            if models[0].rank < rank:
                return
            residuals = (np.where(self._weights > 0, self._x - m.to_dense(), 0) for m in models)
            values: list[Any] = list(map(compute_core_consistency, models, residuals))
            yield self._score_models(models, None if None in values else median(values))

    def iter_tucker_candidates(self, format: TuckerFormat, max_rank: Any) -> Iterator[_Candidate]:
        """Impute each fold at `max_rank`, and compare truncations of the imputed data."""
        weighted_format, imputed = ConstrainedTuckerFormat(format.shared), []
        for weights in self._iter_training_weights():
            model = self._fit_model(weighted_format, self._data.x, max_rank, weights)
            estimates = model.to_dense()
            trust = np.minimum(weights / np.median(weights[weights > 0]), 1)
            imputed.append(estimates + trust * (self._x - estimates))
        for rank in _iter_tucker_ranks(model):
            yield self._score_models([self._fit_model(format, x, rank) for x in imputed], None)

    def _score_models(self, models: list[Any], core_consistency: float | None) -> _Candidate:
        squared_values = self._weights * np.abs(self._x) ** 2
        held_out_residuals, squared_errors = [], []
        for model, held_out in zip(models, self._held_out, strict=True):
            squared_residuals = self._weights * np.abs(self._x - model.to_dense()) ** 2
            held_out_residuals.append(squared_residuals.take(held_out))
            squared_errors.append(squared_residuals.sum())
        held_out_error, held_out_norm = (
            np.sum(held_out_residuals),
            squared_values.take(self._held_out).sum(),
        )
        training_error = max(sum(squared_errors) - held_out_error, 0.0)
        training_norm = _FOLD_COUNT * squared_values.sum() - held_out_norm
        score = RankScore(
            models[0].rank,
            models[0].n_params,
            math.sqrt(training_error / (training_norm or 1.0)),
            math.sqrt(held_out_error / (held_out_norm or training_norm or 1.0)),
            core_consistency,
            compute_agreement(models),
        )
        return _Candidate(
            score, models[np.argmin(squared_errors)], np.concatenate(held_out_residuals)
        )


def _iter_tucker_ranks(model: Tucker) -> Iterator[tuple[int, ...]]:
    """Yield the distinct attainable ranks on adding the model's singular values, largest first."""
    steps = [
        (value / math.sqrt(len(group)), group)
        for group in model.bases
        for value in model.spectrum(group)[1:]
    ]
    ranks = dict.fromkeys(model.bases, 1)
    previous = get_core_shape(ranks, model.shape)
    yield previous
    for _, group in sorted(steps, reverse=True):
        ranks[group] += 1
        rank = get_core_shape(limit_to_attainable_ranks(ranks, model.shape), model.shape)
        if rank != previous:
            yield (previous := rank)
