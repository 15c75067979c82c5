"""The default ring solver: short runs from a few starts, then a decreasing sensitivity penalty."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean

import numpy as np

from tenfold._backend import Generator
from tenfold._decomposition.ring.descent import MAX_QUEUE_LENGTH, Descent, get_max_batch_size
from tenfold._decomposition.ring.initialization import compute_svd_cores, resize_bonds
from tenfold._decomposition.ring.projected import ProjectedProblem
from tenfold._decomposition.ring.runner import PlateauDetector, SweepRunner
from tenfold._decomposition.ring.targets import State, get_squared_error
from tenfold._models.ring_ranks import compute_bond_products

DEFAULT_TOL = 2.5e-4
# Penalty strengths at the start, after the initial sweeps, and at the end. Strong penalties remove
# local minima; the final one trades 0.05% of the error for each factor e of sensitivity.
_INITIAL_STRENGTH, _INTERMEDIATE_STRENGTH, FINAL_STRENGTH = 1.0, 0.2, 0.001
# The sweeps from each start. More rank the starts more reliably, and cost as much more.
_INITIAL_SWEEP_COUNT = 40
# The annealing runs this many sweeps, plus this many per unit of the mean R_n·R_n+1, up to a
# limit: larger bonds converge more slowly. Doubling the sweeps lowers the error by about 1%.
_BASE_SWEEP_COUNT, _SWEEPS_PER_BOND_PRODUCT, _MAX_ANNEALING_SWEEP_COUNT = 30, 6, 72
# A squared error that decreases by this fraction per sweep, over this many sweeps, is converging
# to an exact fit. A smaller fraction finds more of those, and prolongs other runs.
_FAST_DECREASE, _FAST_DECREASE_WINDOW = 0.025, 8
# Restarts on up to this many entries cost little, so more of them must agree.
_MAX_CHEAP_ENTRY_COUNT = 20_000
# For cheap and for other targets: the most starts, and how many must come within which factor of
# the least squared error. Stricter rules miss fewer exact fits, and take longer on noisy data.
_CHEAP_RESTART_RULE, _RESTART_RULE = (24, 6, 1.02), (8, 2, 1.08)
# The starts of the first run, if they fit in one batch. More find lower minima, and slow a fit that
# needs no restart.
_FIRST_START_COUNT = 3
# A squared error within this factor of its lower bound is not worth a restart.
_MAX_LOWER_BOUND_RATIO = 10
# A run that continues another begins with the momentum of this many sweeps. More regains its speed
# sooner, and has more sweeps rejected.
_CONTINUED_STREAK = 40
# The sweeps on the unprojected tensor that may each confirm convergence, without a whole window.
_FINISHING_SWEEP_COUNT = 4
# The sweeps of `max_iter` that are kept for the unprojected tensor, where they gain about 1%.
_RESERVED_SWEEP_COUNT = 3
# Further runs on the projection may cost as much as this many sweeps on the tensor, up to a count.
_EXTRA_RUN_COST, _MAX_EXTRA_RUN_COUNT = 3, 7
# The call overhead of one sweep.
_CALL_SECONDS = 7e-4


def find_best_restart(
    restart: Callable[[State, int], Sequence[State]],
    first: State,
    runner: SweepRunner,
    min_squared_error: float = 0.0,
    is_continued: bool = False,
) -> State:
    """Call `restart(last state, most states to return)` while it may find a much lower error.

    The local minima of data that a ring fits well differ widely, whereas those of other data lie
    close together. `min_squared_error` is a lower bound. With `is_continued`, a restart begins
    at the last state and often returns to the same minimum, so more results must agree.
    """
    is_cheap = runner.target.entry_count * runner.target.entry_cost <= _MAX_CHEAP_ENTRY_COUNT
    max_count, min_agreeing_count, max_ratio = _CHEAP_RESTART_RULE if is_cheap else _RESTART_RULE
    if is_continued:
        max_count, min_agreeing_count = 2 * max_count, 3 * min_agreeing_count
    squared_errors, best, last = [first.squared_error], first, first
    while not runner.is_solved(best):
        agreeing_count = sum(error <= max_ratio * best.squared_error for error in squared_errors)
        count = min(min_agreeing_count - agreeing_count, max_count - len(squared_errors))
        is_near_bound = best.squared_error <= _MAX_LOWER_BOUND_RATIO * min_squared_error
        if count <= 0 or is_near_bound or not runner.check_limits():
            break
        states = restart(last, count)
        squared_errors += map(get_squared_error, states)
        best, last = min(best, *states, key=get_squared_error), states[-1]
    return best


def run_penalty_schedule(
    runner: SweepRunner, states: Sequence[State], strengths: Sequence[float], streak: int = 0
) -> list[State]:
    """Run one sweep on all `states` per value in `strengths`, or until one state is exact.

    The last value is repeated while the least squared error converges fast.
    """
    descent = Descent(runner, states, is_penalized=True, streak=streak)
    squared_errors = [descent.best_state.squared_error]
    while strengths and not runner.is_exact(descent.best_state):
        upcoming = strengths[len(squared_errors) - 1 :]
        if not upcoming and not _is_converging_fast(squared_errors):
            break
        if not descent.run_sweep(upcoming or strengths[-1:]):
            break
        squared_errors.append(descent.best_state.squared_error)
    return descent.states


def _is_converging_fast(squared_errors: Sequence[float]) -> bool:
    window = _FAST_DECREASE_WINDOW
    return (
        len(squared_errors) > window + 2
        and squared_errors[-1] < (1 - _FAST_DECREASE) ** window * squared_errors[-window - 1]
    )


def run_until_converged(
    runner: SweepRunner, state: State, strengths: Sequence[float], tol: float
) -> State:
    """Run one sweep per value in `strengths`, and repeat the last value until a plateau."""
    descent = Descent(runner, [state], is_penalized=True, streak=_CONTINUED_STREAK)
    plateau = PlateauDetector(tol)
    final_strengths = [strengths[-1] if strengths else FINAL_STRENGTH] * (MAX_QUEUE_LENGTH // 2)
    sweep_count = 0
    while not runner.is_exact(state := descent.best_state):
        upcoming = strengths[sweep_count:]
        if plateau.check_state(state) and (not upcoming or runner.is_solved(state)):
            break
        if not runner.monitor.check_run_length(sweep_count):
            break
        if not descent.run_sweep(upcoming or final_strengths):
            break
        sweep_count += 1
    return state


def create_schedule(first_strength: float, last_strength: float, sweep_count: float) -> list[float]:
    """Penalty strengths in geometric progression, one per sweep."""
    return np.geomspace(first_strength, last_strength, max(int(sweep_count), 0)).tolist()


def _create_annealing(runner: SweepRunner, bonds: Sequence[int], strength: float) -> list[float]:
    sweep_count = _BASE_SWEEP_COUNT + _SWEEPS_PER_BOND_PRODUCT * mean(compute_bond_products(bonds))
    sweep_count = min(sweep_count, _MAX_ANNEALING_SWEEP_COUNT, runner.remaining_iterations)
    return create_schedule(strength, FINAL_STRENGTH, sweep_count)


def refine_state(runner: SweepRunner, state: State, tol: float) -> State:
    """Anneal from a penalty that is too weak to leave the state's basin."""
    strengths = _create_annealing(runner, state.bonds, _INTERMEDIATE_STRENGTH / 7)
    return min(run_until_converged(runner, state, strengths, tol), state, key=get_squared_error)


def anneal_from_restarts(
    runner: SweepRunner, bonds: Sequence[int], tol: float, generator: Generator
) -> State:
    projection = ProjectedProblem.from_bonds(runner, bonds, generator)
    projected_runner, target = projection.runner, projection.runner.target
    sweep_count = min(_INITIAL_SWEEP_COUNT, runner.remaining_iterations / 3)
    if projected_runner is not runner:
        reserved_count = int(min(_RESERVED_SWEEP_COUNT, sweep_count / 2))
        projected_runner = replace(projected_runner, reserved_iterations=reserved_count)
    strengths = create_schedule(_INITIAL_STRENGTH, _INTERMEDIATE_STRENGTH, sweep_count)

    def run_random_starts(_: State | None, max_count: int) -> list[State]:
        count = min(max_count, get_max_batch_size(projected_runner, bonds))
        states = [target.draw_random_state(bonds, generator) for _ in range(count)]
        return run_penalty_schedule(projected_runner, states, strengths)

    if target.is_dense and (len(bonds) != 3 or min(bonds) == 1):
        state = target.create_state(compute_svd_cores(target.template, bonds, generator))
        if len(bonds) == 2 or projected_runner.is_solved(state):
            return run_until_converged(runner, projection.expand_state(state), [], tol)
        projected_runner.update_best_state(state)
        state = target.create_state(resize_bonds(state.cores, bonds, target.sizes, generator))
        (state,) = run_penalty_schedule(projected_runner, [state], strengths)
    else:
        state = min(run_random_starts(None, _FIRST_START_COUNT), key=get_squared_error)
    min_squared_error = projection.estimate_min_squared_error(bonds)
    state = find_best_restart(run_random_starts, state, projected_runner, min_squared_error)
    strengths = _create_annealing(projected_runner, bonds, _INTERMEDIATE_STRENGTH)
    if projected_runner is runner:
        return run_until_converged(runner, state, strengths, tol)
    anneal = partial(
        run_until_converged, projected_runner, strengths=strengths, tol=max(tol, DEFAULT_TOL)
    )
    state, run_length = anneal(state), sweep_count + len(strengths)
    if projected_runner.remaining_iterations <= 0:
        runner.monitor.record_iteration_limit()
    # Weak components emerge late, so only whole runs rank the local minima that differ in them.
    for _ in range(_count_extra_runs(runner, projected_runner, bonds, run_length)):
        has_iterations = runner.monitor.remaining_iterations >= 2 * run_length
        if projected_runner.is_solved(state) or not has_iterations:
            break
        state = min(state, anneal(*run_random_starts(None, 1)), key=get_squared_error)
    return _finish_unprojected(runner, projection.expand_state(state), tol)


def _count_extra_runs(
    runner: SweepRunner, projected_runner: SweepRunner, bonds: Sequence[int], run_length: float
) -> int:
    """How many runs of `run_length` sweeps on the projection are cheap beside the full tensor."""
    if not run_length:
        return 0
    run_seconds = run_length * (projected_runner.estimate_sweep_seconds(bonds) + _CALL_SECONDS)
    max_seconds = _EXTRA_RUN_COST * runner.estimate_sweep_seconds(bonds)
    return min(int(max_seconds / run_seconds), _MAX_EXTRA_RUN_COUNT)


def _finish_unprojected(runner: SweepRunner, state: State, tol: float) -> State:
    """Sweeps after those on a projection. They end early if one confirms its convergence."""
    descent = Descent(runner, [state], is_penalized=True)
    for _ in range(_FINISHING_SWEEP_COUNT):
        if runner.is_exact(state) or not descent.run_sweep([FINAL_STRENGTH]):
            break
        previous, state = state, descent.best_state
        if abs(previous.squared_error - state.squared_error) < 2 * tol * state.squared_error:
            return state
    return run_until_converged(runner, state, [], tol)
