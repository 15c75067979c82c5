"""CP fits of observed entries, whose penalty and rank are chosen on held-out entries."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import HostArray
from tenfold._data.holdout import Holdout, HoldoutErrors, create_holdout
from tenfold._data.observed import ObservedEntries
from tenfold._data.weighted import scatter_entries
from tenfold._decomposition.cp.als import State, create_state
from tenfold._decomposition.cp.fitter import CPFitter
from tenfold._decomposition.cp.layout import ModeLayout
from tenfold._decomposition.cp.rank_search import compute_max_rank
from tenfold._decomposition.cp.runner import Schedule
from tenfold._decomposition.cp.targets import CoordinateTarget, Target, WeightedTarget
from tenfold._decomposition.format import FixedRank, MinSensitivity, SizeConstraint, Solution
from tenfold._models.cp import CP
from tenfold._solver.context import SolverContext

# Above this fraction of observed entries, matrix products on a dense mask beat gathering rows.
_MIN_DENSE_FRACTION = 0.08
# A model is overfitted if its held-out error is this multiple of its training error.
_OVERFITTING_RATIO = 1.1
# The penalty of an overfitted model grows by this factor while that helps, at most this many times.
_PENALTY_GROWTH, _MAX_PENALTY_STEP_COUNT = 3.0, 8
# The rank grows by this factor until this many increases in a row lower the held-out error by
# less than this fraction.
_RANK_GROWTH, _MAX_FAILED_INCREASE_COUNT, _MIN_ERROR_DECREASE = 1.2, 2, 0.01
# A held-out error below this many eps cannot be improved by a higher rank.
_EXACT_EPS = 1e3


class Trial(NamedTuple):
    """A fit of the training entries, and the schedule that continues it."""

    state: State
    schedule: Schedule
    errors: HoldoutErrors


class CPCompletion:
    """Fits the training entries of a holdout, and finishes on all observed entries."""

    def __init__(
        self,
        entries: ObservedEntries,
        layout: ModeLayout,
        context: SolverContext,
        start_count: int | None,
    ) -> None:
        self._entries, self._layout = entries, layout
        self._context, self._start_count = context, start_count

    def _create_fitter(self, is_fitted: HostArray, *, has_prior: bool = True) -> CPFitter:
        entries, layout, rows = self._entries, self._layout, np.flatnonzero(is_fitted)
        target: Target
        if entries.observed_fraction < _MIN_DENSE_FRACTION:
            indices, shape = layout.arrange_entries(entries.indices[rows], entries.shape)
            values = backend.take(entries.values, rows)
            target = CoordinateTarget(indices, values, shape, is_sparse=False)
        else:
            data = scatter_entries(entries, is_fitted * 1.0)
            target = WeightedTarget(*map(layout.arrange_tensor, (data.x, data.weights)))
        fitter = CPFitter(
            target, layout, entries.scale, entries.values, self._context, self._start_count
        )
        fitter.problem = replace(fitter.problem, observed_count=len(rows) if has_prior else None)
        return fitter

    def fit(self, size: SizeConstraint, max_sensitivity: float | None) -> Solution[CP]:
        """Return the solution under `FixedRank`, `ValidatedRank` or `MinSensitivity`."""
        entries, all_rows = self._entries, np.ones(self._entries.count, bool)
        if isinstance(size, MinSensitivity):
            fitter, validation_error = self._create_fitter(all_rows, has_prior=False), None
            state = fitter.correct_model(size.model, size.rtol)
        else:
            holdout = create_holdout(entries, self._context.generator)
            if not backend.to_host(entries.values)[holdout.host_weights > 0].any():
                holdout = holdout.release()
            model, trial = self._fit_training_entries(holdout, size)
            fitter = self._create_fitter(all_rows)
            state = create_state(fitter.problem, fitter.to_start(model))
            state = fitter.solver.runner.run(fitter.problem, state, trial.schedule)
            state = fitter.bound_sensitivity(state, max_sensitivity)
            validation_error = trial.errors.reported if holdout.count else None
        solution = fitter.create_solution(state)
        return replace(solution, details=entries.create_report(solution.error, validation_error))

    def _fit_training_entries(self, holdout: Holdout, size: SizeConstraint) -> tuple[CP, Trial]:
        fitter = self._create_fitter(holdout.host_weights > 0)
        fitter.solver = replace(fitter.solver, runner=fitter.solver.runner.as_search())
        if isinstance(size, FixedRank):
            start = None if size.init is None else fitter.convert_model("init", size.init)
            best = self._select_penalty(fitter, holdout, fitter.fit_rank(size.rank, start))
            return fitter.to_model(best.state.factors), best
        rank, failed_count = 1, 0
        best = self._select_penalty(fitter, holdout, fitter.fit_rank(rank))
        while (
            failed_count < _MAX_FAILED_INCREASE_COUNT
            and rank < compute_max_rank(fitter.problem)
            and best.errors.score > _EXACT_EPS * backend.get_eps(self._entries.values)
            and self._context.monitor.check_search_limits()
        ):
            rank = max(rank + 1, int(_RANK_GROWTH * rank))
            trial = self._select_penalty(fitter, holdout, fitter.fit_rank(rank))
            is_better = trial.errors.score < (1 - _MIN_ERROR_DECREASE) * best.errors.score
            best, failed_count = (trial, 0) if is_better else (best, failed_count + 1)
        return fitter.to_model(best.state.factors), best

    def _select_penalty(self, fitter: CPFitter, holdout: Holdout, state: State) -> Trial:
        """Raise the penalty of an overfitted model for as long as its held-out error falls."""
        entries, rank = self._entries, state.squared_weights.shape[1]

        def evaluate_state(state: State, schedule: Schedule) -> Trial:
            model = fitter.to_model(state.factors).to(dtype=entries.values.dtype)
            residual = model.gather_entries(entries.indices) - entries.values
            return Trial(state, schedule, holdout.compute_errors(residual))

        best = trial = evaluate_state(state, fitter.solver.create_schedule(fitter.problem, rank))
        if best.errors.scattered <= max(
            _OVERFITTING_RATIO * best.errors.training, _EXACT_EPS * backend.get_eps(entries.values)
        ):
            return best
        # A Gaussian prior on the factors gives this penalty, for noise of the held-out error.
        parameter_fraction = rank * sum(entries.shape) / entries.count
        penalty = parameter_fraction * min(best.errors.scattered, 1.0) ** 2 / math.sqrt(rank)
        for step in range(_MAX_PENALTY_STEP_COUNT):
            strength = penalty * _PENALTY_GROWTH ** (step - 2)
            schedule = replace(best.schedule, final_strength=strength, is_relative=False)
            state = create_state(fitter.problem, trial.state.factors, trial.state.squared_error)
            state = fitter.solver.runner.run(fitter.problem, state, schedule)
            trial = evaluate_state(state, schedule)
            if trial.errors.score < best.errors.score:
                best = trial
            elif trial.errors.score > (1 + _MIN_ERROR_DECREASE) * best.errors.score:
                break
        return best
