"""Ring fits of observed entries: held-out entries select a model, which is refitted on all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._data.holdout import create_holdout
from tenfold._data.observed import ObservedEntries
from tenfold._decomposition.format import Solution
from tenfold._decomposition.ring.annealing import find_best_restart, run_penalty_schedule
from tenfold._decomposition.ring.initialization import resize_bonds
from tenfold._decomposition.ring.runner import SweepRunner
from tenfold._decomposition.ring.sampled_target import SampledTarget
from tenfold._decomposition.ring.sensitivity_control import balance_state, shrink_state
from tenfold._decomposition.ring.solver import RingSolver
from tenfold._decomposition.ring.targets import State
from tenfold._decomposition.ring.variational import Posterior, VariationalSweeper
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.ring import TensorRing
from tenfold._models.ring_ranks import count_ring_params
from tenfold._solver.context import SolverContext

# The penalised sweeps from each start, and their strength. More rank the starts more reliably.
_INITIAL_SWEEP_COUNT, _INITIAL_STRENGTH = 60, 1.0
# The rank search restarts only with this many iterations left; below, larger bonds need them.
_MIN_RESTART_ITERATIONS = 2000
# A mean squared error near this fraction of the data's variance is not worth a restart.
_MIN_RESTART_VARIANCE = 1e-7
# A ring whose held-out error is this many times its training error interpolates, and estimates
# too little noise. It is fitted again from this fraction of the data's variance as noise: more
# removes larger spurious terms, and also true ones.
_OVERFIT_RATIO, _PRUNING_VARIANCE = 3.0, 0.1
# Variational sweeps end when this many change the held-out error and the noise level by less than
# `tol` times this factor each. A longer window passes more plateaus.
_STALL_WINDOW, _TOL_FACTOR = 5, 4
# A later iterate is preferred up to this multiple of the least held-out error, which is noisy.
_MAX_SCORE_RATIO = 1.05
# The sweeps on all entries, unless the error still decreases by this fraction per sweep.
_REFIT_SWEEP_COUNT, _FAST_DECREASE = 5, 0.02
# Larger bonds must lower the held-out error by this fraction; this many failures end the search.
_MIN_RANK_IMPROVEMENT, _MAX_FAILED_INCREASE_COUNT = 0.01, 2
# Above this held-out error, larger bonds are tried even if the last ones did not help.
_POOR_FIT_ERROR = 0.5
# Below this held-out error, larger bonds start from the last fit and not at random.
_WARM_START_ERROR = 0.1


class Trial(NamedTuple):
    """A fit of the training entries, with its held-out errors."""

    posterior: Posterior
    score: float
    validation_error: float
    is_overfitted: bool = False


class RingCompletion(RingSolver):
    def __init__(
        self,
        entries: ObservedEntries,
        context: SolverContext,
        method: str = "auto",
        max_sensitivity: float | None = None,
    ) -> None:
        super().__init__(entries.scale, entries.values, context, method, max_sensitivity)
        self._entries = entries.to_double()
        self._holdout = create_holdout(self._entries, context.generator)
        self._target = SampledTarget(self._entries, self._holdout.weights)
        self._runner = self._create_runner(self._target, is_search=True)
        values = self._entries.values
        deviations = values - backend.get_namespace(values).sum(values) / entries.count
        self._data_variance = compute_squared_norm(deviations) / entries.count
        self._sweeper = VariationalSweeper(self._target, context.generator)

    def fit_to_rank(self, bonds: Sequence[int], init: TensorRing | None) -> Solution[TensorRing]:
        if not self._target.squared_norm:
            return self._refit_trial(None, bonds)
        self._check_memory(bonds)
        if init is None and self._is_too_slow(self._runner, bonds):
            bonds = [1] * len(bonds)
        state = self._convert_init(self._target, init, bonds)
        if self._method == "auto":
            return self._refit_trial(self._run_trial(bonds, state), bonds)
        cores = self._run_method(self._runner, bonds, state).cores
        return self._refit_trial(self._create_trial(cores), bonds)

    def fit_validated_rank(
        self, create_bonds: Callable[[int], tuple[int, ...]]
    ) -> Solution[TensorRing]:
        """Raise the argument of `create_bonds` for as long as the held-out error decreases."""
        shape, bond, bonds, failure_count = self._entries.shape, 1, create_bonds(1), 0
        if not self._target.squared_norm:
            return self._refit_trial(None, bonds)
        best = last = self._run_trial(bonds, None, can_restart=False)
        while (
            self._holdout.count
            and failure_count < _MAX_FAILED_INCREASE_COUNT
            and best.score > 10 * max(1e-9, self._runner.output_eps)
            and self._runner.check_limits()
        ):
            bond += math.ceil(bond / 4)
            previous_bonds, bonds, state = bonds, create_bonds(bond), None
            if bonds == previous_bonds or count_ring_params(bonds, shape) > self._entries.count:
                break
            if last.score < _WARM_START_ERROR:
                cores = resize_bonds(last.posterior.cores, bonds, shape, self._generator)
                (state,) = self._run_initial_sweeps(
                    self._target.create_state(cores), _INITIAL_SWEEP_COUNT // 2
                )
            can_restart = self._monitor.remaining_iterations >= _MIN_RESTART_ITERATIONS
            last = self._run_trial(bonds, state, can_restart)
            if last.score < (1 - _MIN_RANK_IMPROVEMENT) * best.score:
                best, failure_count = last, 0
            elif best.score <= _POOR_FIT_ERROR:
                failure_count += 1
        return self._refit_trial(best, [core.shape[0] for core in best.posterior.cores])

    def correct_ring(self, ring: TensorRing, rtol: float | None) -> Solution[TensorRing]:
        return self._correct_ring(self._create_runner(SampledTarget(self._entries)), ring, rtol)

    def _create_trial(self, cores: Sequence[Array]) -> Trial:
        posterior = self._sweeper.create_posterior(cores)
        return self._score_posterior(posterior, self._target.compute_residual(cores))

    def _score_posterior(self, posterior: Posterior, residual: Array) -> Trial:
        errors = self._holdout.compute_errors(residual)
        is_overfitted = errors.scattered > _OVERFIT_RATIO * errors.training
        return Trial(posterior, errors.score, errors.reported, is_overfitted)

    def _run_initial_sweeps(self, state: State, max_sweep_count: int) -> list[State]:
        sweep_count = int(min(max_sweep_count, self._monitor.remaining_iterations / 3))
        return run_penalty_schedule(self._runner, [state], [_INITIAL_STRENGTH] * sweep_count)

    def _run_trial(
        self, bonds: Sequence[int], state: State | None, can_restart: bool = True
    ) -> Trial:
        def run_random_start(*_: object) -> list[State]:
            start = self._target.draw_random_state(bonds, self._generator)
            return self._run_initial_sweeps(start, _INITIAL_SWEEP_COUNT)

        if state is None:
            lower_bound = _MIN_RESTART_VARIANCE * self._data_variance * math.prod(self._scale.shape)
            (state,) = run_random_start()
            if can_restart:
                state = find_best_restart(run_random_start, state, self._runner, lower_bound)
        trial = self._run_variational(self._create_trial(balance_state(self._runner, state).cores))
        variance = _PRUNING_VARIANCE * self._data_variance
        if trial.is_overfitted and trial.posterior.noise_variance < variance:
            start = trial._replace(posterior=trial.posterior._replace(noise_variance=variance))
            trial = min(trial, self._run_variational(start), key=lambda trial: trial.score)
        return trial

    def _run_variational(self, trial: Trial) -> Trial:
        runner, best = self._runner, trial
        best_scores: list[float] = []
        variances: list[float] = []
        min_ratio = (1 - _TOL_FACTOR * self._tol) ** _STALL_WINDOW
        seconds = runner.estimate_seconds(self._sweeper.count_sweep_flops(trial.posterior))
        while runner.check_limits(seconds) and self._monitor.check_run_length(len(variances)):
            posterior, residual = self._sweeper.sweep(trial.posterior)
            trial = self._score_posterior(posterior, residual)
            _record_posterior(runner, posterior, residual, validation=trial.validation_error)
            best_scores.append(min([trial.score, *best_scores[-1:]]))
            variances.append(posterior.noise_variance)
            # The start is never selected: it can be accurate except in slices with few entries.
            best = trial if trial.score <= _MAX_SCORE_RATIO * best_scores[-1] else best
            if len(variances) > _STALL_WINDOW:
                recent = variances[-1 - _STALL_WINDOW :]
                is_stalled = best_scores[-1] >= min_ratio * best_scores[-1 - _STALL_WINDOW]
                is_stationary = min(recent) >= min_ratio**2 * max(recent)
                if is_stalled and (is_stationary or best is not trial):
                    break
        return best

    def _refit_trial(self, trial: Trial | None, bonds: Sequence[int]) -> Solution[TensorRing]:
        if not self._scale.squared_norm:
            return replace(
                self._create_zero_solution(bonds), details=self._entries.create_report(0, None)
            )
        target = SampledTarget(self._entries)
        runner, sweeper = self._create_runner(target), VariationalSweeper(target, self._generator)
        if trial is None:
            # All nonzero values were held out.
            cores = target.draw_random_state(bonds, self._generator).cores
            trial = Trial(sweeper.create_posterior(cores), 1.0, 1.0)
        posterior = trial.posterior
        if self._method == "auto":
            errors = [math.inf]
            seconds = runner.estimate_seconds(sweeper.count_sweep_flops(posterior))
            while runner.check_limits(seconds) and self._monitor.check_run_length(len(errors)):
                posterior, residual = sweeper.sweep(posterior)
                errors.append(_record_posterior(runner, posterior, residual))
                is_slow = errors[-1] >= (1 - _FAST_DECREASE) * errors[-2]
                if len(errors) > _REFIT_SWEEP_COUNT and is_slow:
                    break
            state = self._enforce_bound(runner, target.create_state(posterior.cores))
        else:
            state = self._run_method(runner, bonds, target.create_state(posterior.cores))
        validation_error = trial.validation_error
        if state.squared_error >= target.squared_norm:
            # The run ended at a ring that is worse than zero, so the mean replaces it.
            mean = backend.get_namespace(target.template).sum(target.template) / target.entry_count
            ones = [backend.create_zeros((1, length, 1), mean) + 1 for length in target.shape]
            cores = (mean * ones[0], *ones[1:])
            state = shrink_state(runner, target.create_state(cores), runner.best.max_sensitivity)
            validation_error = self._create_trial(state.cores).validation_error
        solution = self._finalize_state(runner, state)
        reported_error = validation_error if self._holdout.count else None
        return replace(
            solution, details=self._entries.create_report(solution.error, reported_error)
        )


def _record_posterior(
    runner: SweepRunner, posterior: Posterior, residual: Array, **values: float
) -> float:
    """Record a variational sweep, and return its relative error."""
    target = runner.target
    assert isinstance(target, SampledTarget)
    squared_error = compute_squared_norm(target.mask_entries(residual)) / target.training_fraction
    state = target.create_state(posterior.cores, squared_error)
    runner.record_state(state, **values)
    return runner.compute_error(state)
