"""Plain alternating least squares (ALS), and sensitivity control by correction or by a bound."""

import itertools
import math
from functools import partial

from tenfold._decomposition.ring.annealing import find_best_restart
from tenfold._decomposition.ring.descent import MAX_QUEUE_LENGTH, Descent
from tenfold._decomposition.ring.initialization import compute_gaussian_sensitivity
from tenfold._decomposition.ring.runner import PlateauDetector, SweepRunner
from tenfold._decomposition.ring.targets import State, get_squared_error
from tenfold._decomposition.ring.updates import (
    SensitivityCorrection,
    Update,
    solve_within_sensitivity,
)
from tenfold._models.ring_balancing import balance_cores

DEFAULT_TOL = 1e-6
# The tolerance and the most sweeps between two corrections: longer rounds correct less often.
_ROUND_TOL, _MAX_ROUND_SWEEP_COUNT = 1e-3, 2500
# A correction at constant error cannot leave a local minimum, so it may multiply the error. One
# setting would return to one minimum, so corrections cycle through these (factor, sweep count).
_CORRECTION_SCHEDULE = ((3.0, 4), (20.0, 8), (6.0, 6), (20.0, 3))
# The largest relative error after a correction; at 1 the ring could become zero.
_MAX_CORRECTED_ERROR = 0.98
# Without an exact fit, this many rounds follow, each a small correction and some ALS sweeps.
_SMALL_CORRECTION, _SMALL_CORRECTION_COUNT, _SMALL_CORRECTION_SWEEP_COUNT = (1.005, 6), 6, 100
# In sensitivities of a Gaussian ring: the default bound, and each round's (first bound, growth
# per sweep). Slower growth avoids more local minima, and takes more sweeps.
_DEFAULT_BOUND = 10.0
_BOUND_SCHEDULE = ((0.15, 1.06), (0.01, 1.3), (0.3, 1.05), (0.001, 2.0), (0.05, 1.15))
# Sensitivity is minimised in this many rounds of this many sweeps, with balancing in between.
_SEARCH_ROUND_COUNT, _SEARCH_SWEEP_COUNT = 3, 50
# The factor on the penalty strength per sweep. A larger one reaches the error bound sooner, and
# oscillates more around it.
_STRENGTH_STEP = 1.15
# The search ends when this many sweeps lower the sensitivity by less than this fraction.
_SEARCH_WINDOW, _SEARCH_TOL = 30, 0.002
# A relative decrease of the sensitivity below this size does not justify any loss of accuracy.
_MIN_SENSITIVITY_DECREASE = 0.001


def balance_state(runner: SweepRunner, state: State, max_sweep_count: int = 3) -> State:
    sweep_count = max_sweep_count if runner.monitor.remaining_seconds else 1
    return runner.target.create_state(balance_cores(state.cores, runner.target.sizes, sweep_count))


def run_until_plateau(
    runner: SweepRunner,
    state: State,
    tol: float,
    update: Update | None = None,
    max_sweep_count: int | None = None,
) -> State:
    """Sweeps of `update`, or of ALS, until the error decreases by less than `tol` per sweep."""
    plateau, descent = PlateauDetector(tol), Descent(runner, [state], is_penalized=False)
    sweep_count = 0
    while not plateau.check_state(state) and not (tol and runner.is_exact(state)):
        if sweep_count == max_sweep_count:
            break
        if not (runner.check_limits() and runner.monitor.check_run_length(sweep_count)):
            break
        if update is not None:
            state = runner.run_sweep(state, update)
        elif descent.run_sweep([0.0] * MAX_QUEUE_LENGTH):
            state = descent.best_state
        sweep_count += 1
    return state


def run_correction(
    runner: SweepRunner, state: State, max_squared_error: float, sweep_count: int
) -> State:
    # The core that raises the error varies, so that repeated corrections reach other minima.
    skipped_core_count = runner.monitor.iterations % len(state.cores)
    for _ in range(sweep_count):
        update = SensitivityCorrection(max_squared_error - state.squared_error, skipped_core_count)
        state = runner.run_sweep(state, update)
    return state


def fit_with_correction(
    runner: SweepRunner, state: State, max_sensitivity: float | None, tol: float
) -> State:
    """ALS, corrected at each plateau with a sensitivity above `max_sensitivity` (None: any)."""
    error_limit = _MAX_CORRECTED_ERROR**2 * runner.target.squared_norm
    corrections = itertools.cycle(_CORRECTION_SCHEDULE)

    def needs_correction(state: State) -> bool:
        return not runner.is_solved(state) and state.sensitivity > (max_sensitivity or 0.0)

    def correct_state(state: State, factor: float, sweep_count: int) -> State:
        squared_error = max(min(factor**2 * state.squared_error, error_limit), state.squared_error)
        return run_correction(runner, balance_state(runner, state), squared_error, sweep_count)

    def run_round(state: State, _: int) -> list[State]:
        state = correct_state(state, *next(corrections))
        return [run_until_plateau(runner, state, _ROUND_TOL, None, _MAX_ROUND_SWEEP_COUNT)]

    best = run_until_plateau(runner, state, _ROUND_TOL, None, _MAX_ROUND_SWEEP_COUNT)
    if not needs_correction(best):
        best = run_until_plateau(runner, best, tol)
    if needs_correction(best):
        best = state = find_best_restart(run_round, best, runner, is_continued=True)
    for _ in range(_SMALL_CORRECTION_COUNT):
        if needs_correction(best) and runner.check_limits():
            state = correct_state(state, *_SMALL_CORRECTION)
            state = run_until_plateau(runner, state, tol, None, _SMALL_CORRECTION_SWEEP_COUNT)
            best = min(best, state, key=get_squared_error)
    if not needs_correction(best):
        return best
    return minimize_sensitivity(runner, best, best.squared_error)


def shrink_state(runner: SweepRunner, state: State, max_sensitivity: float) -> State:
    """The balanced state, scaled down if its sensitivity is above `max_sensitivity`."""
    state = balance_state(runner, state)
    if state.sensitivity <= max_sensitivity:
        return state
    scale = (0.999 * max_sensitivity / state.sensitivity) ** (0.5 / (len(state.cores) - 1))
    return runner.target.create_state([core * scale for core in state.cores])


def fit_with_bound(
    runner: SweepRunner, state: State, max_sensitivity: float | None, tol: float, is_random: bool
) -> State:
    """The least error at a sensitivity of at most `max_sensitivity`.

    From a random state, the bound begins small and grows, which avoids most local minima. That
    continuation is repeated if the fit reaches a plateau.
    """
    target = runner.target
    unit = compute_gaussian_sensitivity(target.squared_norm, target.sizes, state.bonds)
    final_bound = _DEFAULT_BOUND * unit if max_sensitivity is None else max_sensitivity
    runner.best.max_sensitivity = final_bound
    schedules = itertools.cycle(_BOUND_SCHEDULE)
    update = partial(solve_within_sensitivity, max_sensitivity=final_bound)

    def run_continuation(state: State, _: int = 1) -> list[State]:
        relative_bound, growth = next(schedules)
        bound = min(relative_bound * unit, final_bound)
        state = shrink_state(runner, state, bound)
        while bound < final_bound and state.sensitivity > 0.5 * bound and runner.check_limits():
            state = runner.run_sweep(
                state, partial(solve_within_sensitivity, max_sensitivity=bound)
            )
            bound *= growth
        return [run_until_plateau(runner, state, _ROUND_TOL, update, _MAX_ROUND_SWEEP_COUNT)]

    if is_random:
        (state,) = run_continuation(state)
        state = find_best_restart(run_continuation, state, runner, is_continued=True)
    return run_until_plateau(runner, shrink_state(runner, state, final_bound), tol, update)


def minimize_sensitivity(runner: SweepRunner, state: State, max_squared_error: float) -> State:
    """The least sensitive ring found whose squared error is at most `max_squared_error`.

    Correcting one core at a time soon stalls, since each core uses all the remaining error. So one
    penalty on all cores is adjusted toward the error bound, and correction only finishes.
    """

    def is_feasible(state: State) -> bool:
        return state.squared_error <= max_squared_error

    best = state = initial = balance_state(runner, state, 100)
    if runner.is_solved(state._replace(squared_error=max_squared_error)):
        return best
    # Error² grows with the square of the strength, and about doubles at a strength of 1.
    error_ratio = max_squared_error / max(state.squared_error, 1e-300)
    strength = min(1.0, max(0.01, math.sqrt(max(error_ratio - 1, 0.0))))
    if error_ratio > 2:
        for fraction in (0.3, 0.6, 0.9):
            state = run_correction(runner, state, fraction * max_squared_error, 1)
    sensitivities: list[float] = []
    for _ in range(_SEARCH_ROUND_COUNT):
        descent = Descent(runner, [state], is_penalized=True)
        for _ in range(_SEARCH_SWEEP_COUNT):
            state = descent.best_state
            if is_feasible(state) and (
                state.sensitivity < best.sensitivity or not is_feasible(best)
            ):
                best = state
            strength *= _STRENGTH_STEP if is_feasible(state) else 1 / _STRENGTH_STEP
            sensitivities.append(best.sensitivity)
            is_converged = (
                len(sensitivities) > _SEARCH_WINDOW + 10
                and is_feasible(best)
                and best.sensitivity > (1 - _SEARCH_TOL) * sensitivities[-_SEARCH_WINDOW]
            )
            if is_converged or runner.is_exact(state) or not descent.run_sweep([strength]):
                break
        state = balance_state(runner, descent.best_state)
    if not is_feasible(best):
        return state
    max_sensitivity = (1 - _MIN_SENSITIVITY_DECREASE) * initial.sensitivity
    if is_feasible(initial) and best.sensitivity > max_sensitivity:
        return initial
    corrected = run_correction(runner, balance_state(runner, best), max_squared_error, 2)
    is_better = is_feasible(corrected) and corrected.sensitivity < best.sensitivity
    return corrected if is_better else best
