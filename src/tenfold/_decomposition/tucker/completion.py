"""Runs of Tucker completion at a fixed rank and prior, by Riemannian conjugate gradients."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._data.holdout import Holdout, HoldoutErrors
from tenfold._decomposition.tucker.completion_loss import (
    CompletionLoss,
    EntryEvaluator,
    compute_slice_densities,
)
from tenfold._decomposition.tucker.shrinkage import Prior
from tenfold._linalg.hosvd import Truncation, canonicalize_truncation
from tenfold._models.tucker import Tucker
from tenfold._solver.monitor import Monitor
from tenfold.riemann import iter_steps

# Relative decrease of the held-out score that counts as progress: trades steps for accuracy.
_MIN_PROGRESS = 0.004
# The same in standard errors of the score, which is the larger limit for few held-out entries.
_MIN_STANDARD_ERRORS = 0.3
# Decrease of the training error per step that continues a run whatever the score does: trades
# steps for convergence on noiseless data.
_FAST_DECREASE = 0.1
# A model overfits if its held-out error is this many times its training error.
_OVERFIT_RATIO = 2.0
# A fit is poor if its held-out error is above this fraction of the additive model's.
_POOR_FRACTION = 0.5
# Entries are scarce below this multiple of the square root of the tensor's size, where a spectral
# start is unreliable: trades the time of restarts and long runs for recovery.
_SCARCE_RATIO = 30
# The final run ends when a step lowers the error by less than this fraction.
_DEFAULT_TOL = 1e-3
# Fewest steps of the final run. Estimates in gaps converge long after the training error does.
_MIN_FINAL_STEPS, _MIN_FINAL_GAP_STEPS = 2, 15


class StoppingRule(NamedTuple):
    """A run ends after `max_stalled_steps` steps that lower its score by less than `progress`."""

    max_stalled_steps: int
    progress: float
    max_steps: float = math.inf


# Scarce entries are overfitted for many steps before the true factors emerge. An overfitting run
# is interrupted so that its rank can be pruned.
OVERFIT_RULE, _POOR_FIT_RULE = StoppingRule(10, 0.15, 30), StoppingRule(30, _MIN_PROGRESS)


class Trial(NamedTuple):
    point: Tucker
    errors: HoldoutErrors
    prior: Prior

    @property
    def score(self) -> float:
        return self.errors.score

    @property
    def is_overfit(self) -> bool:
        return self.errors.scattered > _OVERFIT_RATIO * self.errors.training


def select_best(*trials: Trial) -> Trial:
    return min(trials, key=lambda trial: trial.score)


def count_degrees_of_freedom(point: Tucker) -> int:
    return point.n_params - sum(basis.shape[1] ** 2 for basis in point.bases.values())


class CompletionRunner:
    """Runs the optimiser on the training entries of `holdout`, records each step, and compares
    trials. `baseline` holds the additive model's errors, and `dtype` is that of the data."""

    def __init__(
        self, holdout: Holdout, baseline: HoldoutErrors, monitor: Monitor, dtype: str
    ) -> None:
        self.holdout, self.baseline, self._monitor, self._dtype = holdout, baseline, monitor, dtype
        self._evaluator = EntryEvaluator(entries := holdout.entries)
        self._is_scarce = entries.count**2 < _SCARCE_RATIO**2 * math.prod(entries.shape)
        # The error at which the data's own dtype leaves nothing to fit.
        self._min_error = 5e-8 if dtype in ("float32", "complex64") else 1e-11
        self.exact_error = 100 * self._min_error

    def _check_search_limits(self) -> bool:
        # The default iteration limit applies to all runs of the search together.
        monitor = self._monitor
        return monitor.check_search_limits() and monitor.check_run_length(monitor.iterations)

    def can_search(self) -> bool:
        return bool(self.holdout.count) and self._check_search_limits()

    def is_exact(self, trial: Trial) -> bool:
        return trial.errors.scattered <= self.exact_error

    def _is_recoverable(self, trial: Trial) -> bool:
        """Whether the entries are scarce, yet outnumber the degrees of freedom."""
        is_determined = count_degrees_of_freedom(trial.point) < self.holdout.entries.count
        return self._is_scarce and is_determined and bool(self.holdout.count)

    def needs_restart(self, trial: Trial) -> bool:
        is_poor = trial.errors.scattered > _POOR_FRACTION * self.baseline.scattered
        return is_poor and not self.is_exact(trial) and self._is_recoverable(trial)

    def get_min_progress(self, trial: Trial) -> float:
        # Where the baseline explains nearly all that can be explained, smaller decreases matter.
        explained_fraction = 1 - trial.score / (self.baseline.score or 1.0)
        return _MIN_PROGRESS * min(max(4 * explained_fraction, 0.1), 1)

    def is_progress(self, trial: Trial, reference: Trial) -> bool:
        return trial.score < (1 - self.get_min_progress(reference)) * reference.score

    def _select_rule(self, trial: Trial) -> StoppingRule:
        progress = self.get_min_progress(trial)
        if self.needs_restart(trial):
            return _POOR_FIT_RULE
        if trial.is_overfit and self._is_recoverable(trial):
            return OVERFIT_RULE
        if trial.is_overfit or self.holdout.has_gaps:
            return StoppingRule(
                2, progress, OVERFIT_RULE.max_steps if trial.is_overfit else math.inf
            )
        if progress < _MIN_PROGRESS or self._is_scarce:
            return StoppingRule(4, progress)
        standard_error = 1 / math.sqrt(self.holdout.count or 1)
        return StoppingRule(1, max(progress, _MIN_STANDARD_ERRORS * standard_error))

    def compute_residual(self, point: Tucker) -> Array:
        return self._evaluator.evaluate_point(point).residual

    def measure_point(self, point: Tucker, prior: Prior) -> Trial:
        return Trial(point, self.holdout.compute_errors(self.compute_residual(point)), prior)

    def _iter_trials(
        self,
        start: Tucker,
        prior: Prior,
        method: str = "cg",
        *,
        core_only: bool = False,
        final_errors: HoldoutErrors | None = None,
    ) -> Iterator[Trial]:
        """`start` and the point after each step, while the monitor and the line search allow.

        The noise variance follows the held-out error. With `final_errors`, all entries are fitted,
        and it falls from its value there in proportion to the squared training error.
        """
        is_final, monitor = final_errors is not None, self._monitor
        holdout = self.holdout.release() if is_final else self.holdout
        densities = compute_slice_densities(holdout, start)
        errors: HoldoutErrors

        def update_loss(point: Tucker) -> CompletionLoss:
            nonlocal errors
            errors = holdout.compute_errors(self.compute_residual(point))
            variance = errors.noise_variance
            if final_errors is not None:
                ratio = min(errors.training / (final_errors.training or 1.0), 1.0)
                variance = final_errors.noise_variance * ratio**2
            return CompletionLoss(self._evaluator, holdout, densities, prior, variance, core_only)

        iterates = iter_steps(update_loss(start), start, method, update_loss=update_loss)
        for index, iterate in enumerate(iterates):
            if index:
                metrics = {"validation": errors.reported} if holdout.count else {}
                model = partial(self._to_data_model, iterate.point)
                monitor.record(model, error=errors.training, **metrics)
            yield Trial(iterate.point, errors, prior)
            if errors.training <= self._min_error or not (
                monitor.check_run_length(index) if is_final else self._check_search_limits()
            ):
                return

    def run_step(self, start: Tucker, prior: Prior, *, core_only: bool = False) -> Trial:
        return list(islice(self._iter_trials(start, prior, "gd", core_only=core_only), 2))[-1]

    def run_validated(self, start: Tucker, prior: Prior, *, keep_last: bool = False) -> Trial:
        """The trial with the lowest held-out score on the path from `start`, or the last one."""
        trials = self._iter_trials(start, prior)
        best = next(trials)
        reference_score, stalled_step_count = best.score, 0
        training_error, previous_decrease = best.errors.training, math.inf
        for step_count, trial in enumerate(trials, start=1):
            best, rule = trial if keep_last else select_best(best, trial), self._select_rule(trial)
            stalled_step_count += 1
            if trial.score < (1 - rule.progress) * reference_score:
                reference_score, stalled_step_count = trial.score, 0
            # Near a saddle point the score is flat, but the training error falls ever faster.
            decrease = 1 - trial.errors.training / training_error
            min_decrease = min(max(previous_decrease, 2 * _MIN_PROGRESS), _FAST_DECREASE)
            if decrease > min_decrease and not trial.is_overfit:
                stalled_step_count = min(stalled_step_count, rule.max_stalled_steps - 1)
            training_error, previous_decrease = trial.errors.training, decrease
            if stalled_step_count >= rule.max_stalled_steps or step_count >= rule.max_steps:
                break
        return best

    def run_final(self, best: Trial, tol: float | None) -> Tucker:
        """Continue from `best` on all entries, with its prior and noise variance."""
        if not self._monitor.check_limits():
            return best.point
        if tol is None:
            # Where the search ended early to avoid overfitting, this run must do so too.
            is_limited = best.errors.scattered > 1.1 * best.errors.training
            tol = 2 * _MIN_PROGRESS if is_limited else _DEFAULT_TOL
        min_step_count = _MIN_FINAL_GAP_STEPS if self.holdout.has_gaps else _MIN_FINAL_STEPS
        trials = self._iter_trials(best.point, best.prior, final_errors=best.errors)
        last = next(trials)
        for step_count, trial in enumerate(trials, start=1):
            decrease, last = 1 - trial.errors.training / last.errors.training, trial
            if step_count >= min_step_count and decrease < tol:
                break
        return last.point

    def to_result_model(self, point: Tucker) -> Tucker:
        """`point` with its directions in order of importance, in the data's dtype."""
        truncation = canonicalize_truncation(Truncation(point.core, point.bases))
        model = Tucker.from_validated_arrays(*truncation)
        return model.map_arrays(lambda array: backend.cast(array, self._dtype))

    def _to_data_model(self, point: Tucker) -> Tucker:
        return self.holdout.entries.scale.to_data_coordinates(self.to_result_model(point))
