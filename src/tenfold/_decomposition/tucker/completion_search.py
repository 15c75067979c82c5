"""Tucker completion: held-out entries select the start, the rank and the prior."""

import math
from collections.abc import Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from tenfold import _backend as backend
from tenfold._data.additive import fit_additive_model
from tenfold._data.holdout import Holdout, create_holdout
from tenfold._data.observed import ObservedEntries, estimate_completion_bytes
from tenfold._decomposition.format import Solution
from tenfold._decomposition.tucker.completion import (
    OVERFIT_RULE,
    CompletionRunner,
    Trial,
    select_best,
)
from tenfold._decomposition.tucker.completion_prior import PriorSearch
from tenfold._decomposition.tucker.completion_ranks import (
    DEFAULT_CLIP,
    MIN_USED_FRACTION,
    RankEditor,
    Ranks,
    get_ranks,
    has_spike,
    truncate_point,
)
from tenfold._decomposition.tucker.shrinkage import Prior
from tenfold._linalg.groups import Group
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import (
    count_tucker_params,
    get_core_shape,
    limit_to_attainable_ranks,
)
from tenfold._solver.context import SolverContext
from tenfold._utils.memory import format_bytes, parse_memory_limit


class Start(NamedTuple):
    """A spectral start with this `clip`, at `rank_factor` times the requested rank."""

    clip: float
    rank_factor: float


_FIRST_START = Start(DEFAULT_CLIP, 1)
# Further starts to try while the fit is poor: more of them trade time for recovery.
_RESTARTS = (Start(0.1, 2), Start(0.4, 0.4), Start(1.5, 2), Start(0.1, 0.6), Start(0.4, 3))
# Below this fraction of the additive model's error, a fit is close enough to hide excess rank.
_NEGLIGIBLE_FRACTION = 0.01
# Relative increase of a rank per stage: trades stages for overshoot.
_GROWTH_RATE = 0.6
# Up to this size, a core is cheap enough to prune at each stage of growth.
_SMALL_CORE_SIZE = 4096
# Extra progress required per core entry and observed entry: trades accuracy for large cores' time.
_CORE_COST = 20
# Most parameters per observed entry that the rank grows to: trades time for accuracy on noisy data.
_MAX_PARAMS_PER_ENTRY = 3
# A step holds about 32 arrays of the model's size.
_BYTES_PER_PARAM = 256
# Standard errors by which interactions must beat the additive model on held-out entries, unless
# they leave this fraction of its error: both trade weak interactions for spurious ones.
_MIN_Z_SCORE, _DECISIVE_FRACTION = 2.0, 0.5


class TuckerCompletion:
    """Selects a model on most of the entries, and then continues it on all of them.

    It computes in double precision, as a large offset leaves single precision too few digits.
    """

    def __init__(
        self, entries: ObservedEntries, context: SolverContext, holdout: Holdout | None = None
    ) -> None:
        self._max_params = _count_affordable_params(entries, context.memory)
        dtype = backend.get_dtype_name(entries.values)
        self._holdout = holdout or create_holdout(entries.to_double(), context.generator)
        self._entries, self._context = (entries := self._holdout.entries), context
        self._additive = fit_additive_model(entries, self._holdout.host_weights, context.monitor)
        predictions = backend.asarray_like(self._additive.predict(entries.indices), entries.values)
        self._additive_residual = predictions - entries.values
        baseline = self._holdout.compute_errors(self._additive_residual)
        self._runner = CompletionRunner(self._holdout, baseline, context.monitor, dtype)
        self._editor = RankEditor(self._runner, context.generator)
        self._priors = PriorSearch(self._runner, context.generator)

    def fit_to_rank(self, ranks: Ranks, init: Tucker | None = None) -> Solution[Tucker]:
        """A model of at most `ranks`."""
        runner = self._runner
        if init is not None:
            point = truncate_point(init.map_arrays(backend.to_double), ranks)
            best = self._prune_rank(runner.run_validated(point, Prior()))
            return self._finalize_fit(self._priors.tune_prior(best), ranks)
        best = self._priors.run_from_start(self._create_start(ranks, _FIRST_START))
        for start in _RESTARTS:
            if not (runner.needs_restart(best) and runner.can_search()):
                break
            best = select_best(
                best, runner.run_validated(self._create_start(ranks, start), Prior())
            )
        best = self._priors.tune_prior(self._prune_rank(self._reseed_directions(best, ranks)))
        if best.is_overfit and not runner.is_exact(best) and runner.can_search():
            best = select_best(best, self._grow_rank(ranks))
        return self._finalize_fit(best, ranks)

    def fit_validated_rank(
        self, groups: Sequence[Group], target_error: float = 0.0, max_params: float = math.inf
    ) -> Solution[Tucker]:
        """A model of the rank that predicts the held-out entries best.

        The rank stops growing at a held-out `target_error`, or past `max_params` parameters.
        """
        shape = self._entries.shape
        max_ranks = limit_to_attainable_ranks({group: shape[group[0]] for group in groups}, shape)
        best = self._grow_rank(max_ranks, target_error, max_params)
        points = self._editor.iter_truncations(best)
        trials = (self._runner.measure_point(point, best.prior) for point in points)
        equivalent_trials = takewhile(lambda trial: self._is_equivalent(trial, best), trials)
        return self._finalize_fit(best, max_ranks, [best, *equivalent_trials][-1])

    def _is_equivalent(self, trial: Trial, reference: Trial) -> bool:
        is_exact = trial.errors.reported <= self._runner.exact_error
        return is_exact or not self._runner.is_progress(reference, trial)

    def _create_baseline(self, max_ranks: Ranks, threshold: float) -> Tucker:
        """The directions of the additive model that exceed `threshold` times the noise."""
        point = self._editor.convert_additive(self._additive, max_ranks)
        used = self._editor.count_used_ranks(point, self._runner.baseline.noise_variance, threshold)
        return truncate_point(point, {g: min(used[g], rank) for g, rank in max_ranks.items()})

    def _create_start(self, ranks: Ranks, start: Start) -> Tucker:
        point = self._create_baseline(ranks, 1.0)
        if not self._context.monitor.check_search_limits():
            return point
        counts = {group: math.ceil(start.rank_factor * rank) for group, rank in ranks.items()}
        total_ranks = {group: rank + counts[group] for group, rank in get_ranks(point).items()}
        point = self._editor.increase_rank(point, total_ranks, start.clip)
        if start.rank_factor != 1:
            point = self._runner.run_validated(truncate_point(point, counts), Prior()).point
        if start.rank_factor < 1:
            point = self._editor.increase_rank(point, ranks, start.clip)
        return truncate_point(point, ranks)

    def _reseed_directions(self, best: Trial, ranks: Ranks) -> Trial:
        """Replace the directions that the prior suppressed while the residual was larger."""
        runner, threshold = self._runner, 10 * MIN_USED_FRACTION
        while not runner.is_exact(best) and not best.is_overfit and runner.can_search():
            used = self._editor.count_used_ranks(best.point, best.errors.noise_variance, threshold)
            if used == ranks:
                break
            point = self._editor.increase_rank(truncate_point(best.point, used), ranks)
            previous, best = best, select_best(best, runner.run_validated(point, best.prior))
            if best.score >= (1 - OVERFIT_RULE.progress) * previous.score:
                break
        return best

    def _prune_rank(self, best: Trial, target_error: float = 0.0) -> Trial:
        """Rerun without the weakest directions if the model may have excess rank.

        Excess rank concentrates on a few missing entries, where the gradient does not reach it.
        """
        runner = self._runner
        negligible_error = _NEGLIGIBLE_FRACTION * runner.baseline.scattered
        while not runner.needs_restart(best) and (
            best.is_overfit or best.errors.scattered < negligible_error or has_spike(best.point)
        ):
            if best.errors.reported < target_error:
                break
            trials = [best]
            for point in chain([best.point], self._editor.iter_truncations(best)):
                if not runner.can_search():
                    break
                trials.append(runner.run_validated(point, best.prior))
                if trials[-1].errors.training > best.errors.scattered + negligible_error:
                    break
            reference = select_best(*trials)
            previous, best = best, [t for t in trials if self._is_equivalent(t, reference)][-1]
            if best.score >= (1 - OVERFIT_RULE.progress) * previous.score:
                break
        return best

    def _propose_ranks(self, trial: Trial, max_ranks: Ranks, grow_all: bool) -> Ranks:
        """Higher ranks for the groups that use all of their directions, or for every group."""
        ranks, variance = dict(get_ranks(trial.point)), trial.errors.noise_variance
        used = self._editor.count_used_ranks(trial.point, variance, MIN_USED_FRACTION)
        for group, rank in ranks.items():
            if grow_all or used[group] == rank:
                ranks[group] = min(rank + max(2, math.ceil(_GROWTH_RATE * rank)), max_ranks[group])
        return limit_to_attainable_ranks(ranks, trial.point.shape)

    def _grow_rank(
        self, max_ranks: Ranks, target_error: float = 0.0, max_params: float = math.inf
    ) -> Trial:
        """Raise the ranks from those of the additive model while the held-out score falls."""
        runner, shape, count = self._runner, self._entries.shape, self._entries.count
        best = last = runner.measure_point(
            self._create_baseline(max_ranks, MIN_USED_FRACTION), Prior()
        )
        failure_count = stage_count = 0
        tried_ranks: list[Ranks] = []
        while not runner.is_exact(best) and failure_count < 2 and runner.can_search():
            if best.errors.reported <= target_error or best.point.n_params > max_params:
                return best
            # Data without a dominant component shows nothing until most of its rank is there.
            grow_all = failure_count > 0 or runner.needs_restart(last)
            ranks = self._propose_ranks(last, max_ranks, grow_all)
            core_size = math.prod(get_core_shape(ranks, shape))
            is_small = core_size <= _SMALL_CORE_SIZE
            if count_tucker_params(ranks, shape) > self._max_params or (
                core_size > count and not is_small
            ):
                break
            if has_grown := ranks != get_ranks(last.point) or not stage_count:
                last = runner.run_validated(
                    self._editor.increase_rank(last.point, ranks), last.prior
                )
                last = self._prune_rank(last, target_error) if is_small else last
                # The prior affects the best rank, so it is also searched while runs are cheap.
                if (stage_count := stage_count + 1) in (1, 3):
                    last = self._priors.tune_prior(last)
            cost_factor = 1 if is_small else 1 + _CORE_COST * core_size / count
            if last.score < (1 - cost_factor * runner.get_min_progress(best)) * best.score:
                best, failure_count = last, 0
            elif ranks in tried_ranks or not (has_grown and runner.needs_restart(last)):
                # Pruning can undo a stage, which would then be repeated without end.
                failure_count += 1 if is_small else 2
            tried_ranks.append(ranks)
        return self._priors.tune_prior(last if runner.is_progress(last, best) else best)

    def _is_additive(self, best: Trial, max_ranks: Ranks) -> bool:
        """Whether the additive model is within `max_ranks`, and `best` is not clearly better."""
        shape, baseline = self._entries.shape, self._runner.baseline
        has_rank = all(rank >= min(1 + len(g), shape[g[0]]) for g, rank in max_ranks.items())
        if (
            not (has_rank and self._holdout.count)
            or best.errors.scattered <= _DECISIVE_FRACTION * baseline.scattered
        ):
            return False
        residual = self._runner.compute_residual(best.point)
        return self._holdout.compute_z_score(residual, self._additive_residual) < _MIN_Z_SCORE

    def _finalize_fit(
        self, best: Trial, max_ranks: Ranks, truncated: Trial | None = None
    ) -> Solution[Tucker]:
        """Continue `best` on all entries, and then reduce it to the rank of `truncated`.

        In the other order, the remaining directions would grow to fit the noise.
        """
        entries, (final_point, errors, _) = self._entries, truncated or best
        if self._is_additive(truncated or best, max_ranks):
            additive = fit_additive_model(entries, monitor=self._context.monitor)
            point = self._editor.convert_additive(additive, max_ranks)
            point, errors = truncate_point(point, max_ranks), self._runner.baseline
        else:
            point = self._runner.run_final(best, self._context.tol)
            if point.rank != final_point.rank:
                point = truncate_point(point, get_ranks(final_point))
        model = self._runner.to_result_model(point)
        values = backend.to_double(model.gather_entries(entries.indices))
        squared_error = compute_squared_norm(values - entries.values)
        error = entries.scale.to_relative_error(squared_error)
        report = entries.create_report(error, errors.reported if self._holdout.count else None)
        return Solution(model, squared_error, entries.scale, report)


def _count_affordable_params(entries: ObservedEntries, memory: int | str | None) -> float:
    """The most parameters for rank growth. Raises MemoryError if the entries exceed `memory`."""
    max_params = _MAX_PARAMS_PER_ENTRY * entries.count
    if memory is None:
        return max_params
    required_bytes = estimate_completion_bytes(entries.count, entries.shape)
    if (remaining_bytes := parse_memory_limit(memory) - required_bytes) < 0:
        raise MemoryError(
            f"memory={memory!r} is too small: completing {entries.count:,} observed entries "
            f"requires memory >= {format_bytes(1.01 * required_bytes)}"
        )
    # The estimate includes a model of rank 4.
    return min(max_params, 4 * sum(entries.shape) + 256 + remaining_bytes / _BYTES_PER_PARAM)
