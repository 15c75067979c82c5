"""Trading error against sensitivity: a bound on one, and the least of the other.

Both use the size S = Σ_r (weight_r²)^exponent, which is the sensitivity up to a constant factor.
Updating one factor at a time on its regularization path soon stalls, since the first factor uses
all the slack. So one penalty on all factors is found by bisection, and the path only finishes.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import mul
from typing import NamedTuple

from tenfold._backend import get_namespace, real
from tenfold._decomposition.cp.als import Problem, State, compute_gram, create_state
from tenfold._decomposition.cp.runner import compute_exact_threshold
from tenfold._decomposition.cp.solver import CPSolver
from tenfold._solver.regularization_path import RegularizationPath

# The penalty changes by this factor until it brackets the bound, at most this many times.
_BRACKET_FACTOR, _MAX_BRACKET_STEP_COUNT = 10.0, 30
# Each bisection step halves the logarithm of the bracket, and costs one run of at most this length.
_BISECTION_STEP_COUNT, _MAX_TRIAL_SWEEP_COUNT = 6, 200
# The first penalty is as large as this squared error, even if the fit is more accurate.
_MIN_INITIAL_PENALTY = 1e-4
# A result stays this fraction inside its bound, to keep it through rounding.
_BOUND_MARGIN = 1e-5


class _Trial(NamedTuple):
    state: State
    squared_error: float
    size: float


def _measure_state(state: State, exponent: float) -> _Trial:
    size = get_namespace(state.age).sum(state.squared_weights**exponent)
    return _Trial(state, float(state.squared_error[0]), float(size))


def bound_sensitivity(
    solver: CPSolver, problem: Problem, state: State, exponent: float, max_size: float
) -> State:
    """Return the most accurate state found whose size is at most `max_size`."""
    max_size *= 1 - _BOUND_MARGIN
    initial_measures = _measure_state(state, exponent)
    if initial_measures.size <= max_size:
        return state
    trials = _search_penalty(
        solver, problem, initial_measures, exponent, lambda t: t.size > max_size
    )
    # Scaling the weights meets any bound, also where the limits ended the search early.
    scaled = [
        _measure_state(
            _scale_state(problem, t.state, (max_size / t.size) ** (0.5 / exponent)), exponent
        )
        if t.size > max_size
        else t
        for t in (initial_measures, *trials)
    ]
    best = min(scaled, key=lambda trial: trial.squared_error)

    def choose_weight(path: RegularizationPath, trial: _Trial) -> float:
        return path.find_weight_within_penalty(max_size - (1 - exponent) * trial.size)

    finished = _follow_paths(problem, best, exponent, choose_weight)
    is_better = finished.squared_error < best.squared_error
    is_within_bound = finished.size <= max_size * (1 + _BOUND_MARGIN / 2)
    return (finished if is_better and is_within_bound else best).state


def reduce_sensitivity(
    solver: CPSolver, problem: Problem, state: State, exponent: float, max_squared_error: float
) -> State:
    """Return the smallest state found within `max_squared_error`, or else the most accurate."""
    initial_measures = _measure_state(state, exponent)
    limit = max(max_squared_error * (1 - _BOUND_MARGIN), compute_exact_threshold(problem))
    trials = _search_penalty(
        solver, problem, initial_measures, exponent, lambda t: t.squared_error <= limit
    )
    feasible = [trial for trial in trials if trial.squared_error <= limit]
    feasible += [initial_measures] * (initial_measures.squared_error <= max_squared_error)
    if not feasible:
        return min([initial_measures, *trials], key=lambda trial: trial.squared_error).state
    best = min(feasible, key=lambda trial: trial.size)

    def choose_weight(path: RegularizationPath, trial: _Trial) -> float:
        return path.find_weight_within_error(limit - trial.squared_error)

    finished = _follow_paths(problem, best, exponent, choose_weight)
    is_within_bound = finished.squared_error <= limit * (1 + _BOUND_MARGIN / 2)
    return (finished if finished.size < best.size and is_within_bound else best).state


def _scale_state(problem: Problem, state: State, scale: float) -> State:
    return create_state(problem, [*state.factors[:-1], state.factors[-1] * scale])


def _search_penalty(
    solver: CPSolver,
    problem: Problem,
    trial: _Trial,
    exponent: float,
    is_penalty_too_low: Callable[[_Trial], bool],
) -> list[_Trial]:
    """Return the fits of a bisection for the penalty at which `is_penalty_too_low` turns false."""
    trials: list[_Trial] = []
    rank = trial.state.squared_weights.shape[1]
    schedule = replace(
        solver.create_schedule(problem, rank),
        exponent=exponent,
        is_relative=False,
        max_sweep_count=_MAX_TRIAL_SWEEP_COUNT,
    )
    penalty = 0.1 * max(trial.squared_error, _MIN_INITIAL_PENALTY) * rank ** (exponent - 1)
    low, high = 0.0, math.inf
    for _ in range(_MAX_BRACKET_STEP_COUNT):
        if not solver.runner.monitor.check_limits():
            break
        state = create_state(problem, trial.state.factors, trial.state.squared_error)
        state = solver.runner.run(problem, state, replace(schedule, final_strength=penalty))
        trial = _measure_state(create_state(problem, state.factors), exponent)
        is_stalled = bool(trials) and trial.squared_error == trials[-1].squared_error
        trials.append(trial)
        low, high = (penalty, high) if is_penalty_too_low(trial) else (low, penalty)
        if is_stalled or high <= low * _BRACKET_FACTOR ** (0.5**_BISECTION_STEP_COUNT) * 1.001:
            break
        if low and high < math.inf:
            penalty = math.sqrt(low * high)
        elif low:
            penalty = low * _BRACKET_FACTOR
        elif high * trial.size > _BOUND_MARGIN * trial.squared_error:
            penalty = high / _BRACKET_FACTOR
        else:
            break
    return trials


def _follow_paths(
    problem: Problem,
    trial: _Trial,
    exponent: float,
    choose_weight: Callable[[RegularizationPath, _Trial], float],
) -> _Trial:
    """Replace each unconstrained factor by the point of its path that `choose_weight` selects."""
    xp, factors = get_namespace(trial.state.age), list(trial.state.factors)
    for mode, equations in enumerate(problem.target.iter_equations(factors)):
        is_free = (mode,) in problem.groups and mode not in problem.nonnegative_modes
        if is_free and equations.slice_grams is None and trial.size:
            gram = reduce(mul, map(compute_gram, factors[:mode] + factors[mode + 1 :]))[0, :, :]
            # The size is concave in the squared weights, so its tangent is an upper bound.
            squared_weights = trial.state.squared_weights[0, :] + problem.target.eps**2 * trial.size
            slopes = exponent * squared_weights ** (exponent - 1) * real(xp.linalg.diagonal(gram))
            right_hand_side, current = equations.right_hand_side[0, :, :], factors[mode][0, :, :]
            path = RegularizationPath(gram.mT, slopes, right_hand_side.mT, current.mT)
            factors[mode] = path.solve(choose_weight(path, trial)).mT[None, :, :]
            trial = _measure_state(create_state(problem, factors), exponent)
    return trial
