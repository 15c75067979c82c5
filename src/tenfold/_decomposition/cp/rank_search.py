"""The smallest CP rank found that meets an error bound."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tenfold._backend import get_namespace, real, to_host
from tenfold._decomposition.cp.als import Problem, State, create_state
from tenfold._decomposition.cp.initialization import compute_orthogonal_terms
from tenfold._decomposition.cp.solver import (
    CPSolver,
    compute_core_rank,
    estimate_start_cost,
    expand_factors,
    is_unconstrained,
    project_target,
)
from tenfold._decomposition.cp.targets import DenseTarget
from tenfold._linalg.groups import Group
from tenfold._linalg.hosvd import compute_sf_hosvd
from tenfold._linalg.matrix import compute_eigh
from tenfold._linalg.reductions import compute_gram
from tenfold._linalg.subspace import find_min_rank

# The search runs on a Tucker core that uses this fraction of the squared error allowed. A larger
# fraction gives a smaller core and a higher rank.
_PROJECTION_ERROR_FRACTION = 0.05
# A rank that fails is multiplied by this. Bisection ends within this fraction of the rank.
_RANK_GROWTH, _RANK_RESOLUTION = 1.6, 0.04
# One rank is tried for at most this many sweeps of at most this many multiply-adds each.
_MAX_TRIAL_SWEEP_COUNT, _MAX_TRIAL_SWEEP_COST = 300, 3e9
# A constrained search gives up once this many rank increases each lowered the squared error by less
# than this fraction.
_MAX_STALLED_INCREASE_COUNT, _MIN_ERROR_DECREASE = 3, 0.02


def compute_max_rank(problem: Problem) -> int:
    """Return a rank that suffices for any tensor of the problem's shape and symmetry."""
    shape = problem.target.shape
    rank = math.prod(shape) // max(shape)
    return (
        rank
        if len(problem.groups) == len(shape)
        else rank * 2 ** (len(shape) - len(problem.groups))
    )


def search_rank(
    solver: CPSolver, problem: Problem, max_squared_error: float, max_rank: int | None = None
) -> State:
    """Return the state of the least rank found within the bound, or else the most accurate one.

    With `max_rank`, that rank is tried first, and the search ends if it fails.
    """
    solver = replace(solver, max_sweep_count=_MAX_TRIAL_SWEEP_COUNT)
    target = problem.target
    if not is_unconstrained(problem):
        return _bisect_rank(solver, problem, max_squared_error, 0, None, max_rank)
    assert isinstance(target, DenseTarget)
    core_error_limit = max(
        max_squared_error * target.norm**2 - target.projection_squared_error, 0.0
    )
    ranks: dict[Group, int] = {(mode,): size for mode, size in enumerate(target.shape)}
    truncation = compute_sf_hosvd(
        target.x, ranks, solver.generator, _PROJECTION_ERROR_FRACTION * core_error_limit
    )
    core, bases = project_target(target, truncation)
    core_problem = replace(problem, target=core)
    # The tail of every unfolding's spectrum is a lower bound on the error.
    spectra = (compute_eigh(compute_gram(core.x, mode))[0] for mode in range(len(core.shape)))
    failing_rank = max(find_min_rank(spectrum, core_error_limit) for spectrum in spectra) - 1
    state = _truncate_orthogonal_terms(core_problem, core, max_squared_error)
    if len(core.shape) > 2:
        solver = replace(
            solver, runner=solver.runner.as_search(partial(expand_factors, bases=bases))
        )
        state = _bisect_rank(solver, core_problem, max_squared_error, failing_rank, state, max_rank)
    return create_state(problem, expand_factors(state.factors, bases), state.squared_error)


def _truncate_orthogonal_terms(
    problem: Problem, core: DenseTarget, max_squared_error: float
) -> State:
    """Return a state that meets the bound without any sweep, at a rank that may be high."""
    last_mode, xp = int(np.argmax(core.shape)), get_namespace(core.x)
    terms = compute_orthogonal_terms(core.x / core.norm, math.prod(core.shape), last_mode + 1)
    squared_weights = to_host(real(xp.vecdot(terms[last_mode], terms[last_mode])))[0]
    projection_squared_error = core.projection_squared_error / core.norm**2
    rank = find_min_rank(squared_weights, max_squared_error - projection_squared_error)
    squared_error = squared_weights[rank:].sum() + projection_squared_error
    template = real(terms[0][:, 0, 0])
    return create_state(
        problem, [z[:, :rank, :] for z in terms], 0 * template + float(squared_error)
    )


def _bisect_rank(
    solver: CPSolver,
    problem: Problem,
    max_squared_error: float,
    failing_rank: int,
    passing: State | None,
    max_rank: int | None,
) -> State:
    """Raise the rank above `failing_rank` until the bound is met, and then bisect."""
    failing, stalled_increase_count, rank_limit = None, 0, compute_max_rank(problem)
    passing_rank = rank_limit + 1 if passing is None else passing.squared_weights.shape[1]
    while passing_rank - failing_rank > max(1, _RANK_RESOLUTION * failing_rank):
        rank = failing_rank + 1 if failing is None else math.ceil(_RANK_GROWTH * failing_rank)
        is_max_rank_trial = max_rank is not None and passing_rank > max_rank > failing_rank
        if passing is not None:
            midpoint = (failing_rank + passing_rank) // 2
            rank = midpoint if max_rank else min(rank, midpoint)
            rank = max_rank if max_rank and is_max_rank_trial else rank
            is_too_costly = estimate_search_cost(problem, rank) > _MAX_TRIAL_SWEEP_COST
            if is_too_costly or not solver.runner.check_limits():
                break
        rank = min(rank, rank_limit)
        state = solver.solve(problem, rank, None, max_squared_error)
        squared_error = float(state.squared_error[0])
        if squared_error <= max_squared_error:
            passing, passing_rank = state, rank
            continue
        previous_error = math.inf if failing is None else float(failing.squared_error[0])
        is_stalled = squared_error > (1 - _MIN_ERROR_DECREASE) * previous_error
        stalled_increase_count = stalled_increase_count + 1 if is_stalled else 0
        failing, failing_rank = state if squared_error < previous_error else failing, rank
        has_stalled = stalled_increase_count >= _MAX_STALLED_INCREASE_COUNT and rank > max(
            problem.target.shape
        )
        if rank == max_rank or (
            passing is None and (has_stalled or not solver.runner.check_limits())
        ):
            break
    result = passing or failing
    assert result is not None
    return result


def estimate_search_cost(problem: Problem, rank: int) -> float:
    """Return the multiply-adds of one sweep on the core that a fit of `rank` searches on."""
    shape = problem.target.shape
    core_fraction = math.prod(min(compute_core_rank(rank) / size, 1.0) for size in shape)
    data_cost = problem.target.estimate_sweep_cost(rank)
    return estimate_start_cost(problem, rank) - (1 - core_fraction) * data_cost
