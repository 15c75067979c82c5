"""The search for the prior of Tucker completion, on held-out entries."""

from tenfold._backend import Generator
from tenfold._decomposition.tucker.completion import (
    CompletionRunner,
    Trial,
    count_degrees_of_freedom,
    select_best,
)
from tenfold._decomposition.tucker.completion_structure import (
    compute_sampling_features,
    find_ordered_groups,
    interpolate_empty_slices,
)
from tenfold._decomposition.tucker.shrinkage import Prior, RowOperator
from tenfold._models.tucker import Tucker

# With this many entries per degree of freedom and no gaps, the prior changes the error by less
# than a run can resolve, and is not searched.
_MAX_ENTRIES_PER_PARAM = 100
# Ratios of the searches for the strength and the smoothness: they trade runs for resolution.
_STRENGTH_RATIO, _SMOOTHNESS_RATIO = 2.0, 4.0
# Both weights stay within this factor of 1.
_MAX_WEIGHT = 100.0
# Standard errors by which sampling features may raise the held-out error at a low rank.
_MAX_HARM_Z_SCORE = 1.5


class PriorSearch:
    """Changes one hyperparameter at a time, and keeps a change that lowers the held-out score."""

    def __init__(self, runner: CompletionRunner, generator: Generator) -> None:
        self._runner, self._holdout, self._generator = runner, runner.holdout, generator
        self._has_tried_features = False

    def _is_relevant(self, point: Tucker) -> bool:
        entries = self._holdout.entries
        max_count = _MAX_ENTRIES_PER_PARAM * count_degrees_of_freedom(point)
        return (self._holdout.has_gaps or entries.count < max_count) and self._runner.can_search()

    def _can_improve(self, trial: Trial) -> bool:
        return trial.errors.reported > self._runner.exact_error and self._is_relevant(trial.point)

    def _add_smoothness(self, point: Tucker, prior: Prior) -> tuple[Tucker, Prior] | None:
        """A start and a prior that smooth every ordered mode, unless `prior` does so already."""
        groups = find_ordered_groups(point, self._holdout)
        if set(groups) <= set(prior.ordered_groups):
            return None
        prior = prior._replace(smoothness=prior.smoothness or 1.0, ordered_groups=groups)
        return interpolate_empty_slices(point, self._holdout, groups), prior

    def run_from_start(self, start: Tucker) -> Trial:
        """The first run. Smoothness speeds it up, so one step with and without it decides."""
        prior = Prior()
        if self._is_relevant(start) and (smoothed := self._add_smoothness(start, prior)):
            trials = self._runner.run_step(start, prior), self._runner.run_step(*smoothed)
            start, _, prior = select_best(*trials)
        return self._runner.run_validated(start, prior)

    def _continue_step(self, best: Trial, step: Trial) -> Trial:
        """The run after a first `step` with a new prior, if it promises and delivers progress."""
        runner = self._runner
        if step.score < (1 - runner.get_min_progress(best) / 2) * best.score:
            # A transient minimum on the way to a worse equilibrium is no merit of the prior.
            step = runner.run_validated(step.point, step.prior, keep_last=True)
        return step if runner.is_progress(step, best) else best

    def _try_prior(self, best: Trial, start: Tucker, prior: Prior) -> Trial:
        if not self._runner.can_search():
            return best
        return self._continue_step(best, self._runner.run_step(start, prior))

    def _try_run(self, best: Trial, prior: Prior) -> Trial:
        """The same for a prior whose effect takes several steps to show."""
        trial = self._runner.run_validated(best.point, prior)
        return trial if self._runner.is_progress(trial, best) else best

    def _try_features(self, best: Trial) -> Trial:
        """Add sampling features unless they do clear harm, as their benefit grows with the rank."""
        runner, features = self._runner, compute_sampling_features(self._holdout, self._generator)
        if not features:
            return best
        regressions = {group: RowOperator(features=matrix) for group, matrix in features.items()}
        priors = best.prior, best.prior._replace(regressions=regressions)
        baseline, extended = (runner.run_validated(best.point, p, keep_last=True) for p in priors)
        residuals = (runner.compute_residual(trial.point) for trial in (baseline, extended))
        return best if self._holdout.compute_z_score(*residuals) > _MAX_HARM_Z_SCORE else extended

    def _search_weight(self, best: Trial, name: str, ratio: float) -> Trial:
        """Multiply the weight `name` by `ratio` while that helps, or divide it if that harms."""
        can_reverse = True
        while self._runner.can_search():
            weight = ratio * getattr(best.prior, name)
            if not 1 / _MAX_WEIGHT < weight < _MAX_WEIGHT:
                break
            step = self._runner.run_step(best.point, best.prior._replace(**{name: weight}))
            previous, best = best, self._continue_step(best, step)
            if best is previous:
                if not can_reverse or step.score < best.score:
                    break
                ratio = 1 / ratio
            can_reverse = False
        return best

    def tune_prior(self, best: Trial) -> Trial:
        """Search the smoothness, the sampling features and the strength, starting from `best`."""
        if not self._can_improve(best):
            return best
        if smoothed := self._add_smoothness(best.point, best.prior):
            best = self._try_prior(best, *smoothed)
        if not self._has_tried_features:
            best, self._has_tried_features = self._try_features(best), True
        if self._holdout.has_gaps and best.errors.scattered > 1.1 * best.errors.training:
            # Weak directions that are shrunk, and not suppressed, carry detail into the gaps.
            strength = _STRENGTH_RATIO * best.prior.strength
            best = self._try_run(
                best, best.prior._replace(strength=strength, eigenvalue_offset=1.0)
            )
        if self._holdout.has_gaps and best.prior.ordered_groups:
            prior = best.prior._replace(difference_order=3 - best.prior.difference_order)
            best = self._try_prior(best, best.point, prior)
            best = self._search_weight(best, "smoothness", _SMOOTHNESS_RATIO)
        is_too_weak = best.errors.scattered > 1.1 * best.errors.training
        ratio = _STRENGTH_RATIO if is_too_weak else 1 / _STRENGTH_RATIO
        return self._search_weight(best, "strength", ratio)
