"""The driver of CP sweeps: it reads their statistics every few sweeps and makes all decisions."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tenfold._backend import Array, HostArray, asarray_like, get_namespace, to_device_of, to_host
from tenfold._decomposition.cp.als import Problem, State, normalize_state, run_sweep, select_starts
from tenfold._solver.monitor import Monitor
from tenfold._solver.result import Status

# Sweeps between two reads from the device. More save reads, and overrun the stopping point further.
_READ_INTERVAL = 4
# A sweep of more multiply-adds than this is read at once, which keeps `max_time` at little cost.
_MAX_UNREAD_COST = 1e9
# The annealed part of the penalty is multiplied by this after each sweep. A slower schedule avoids
# more local minima and takes longer.
_PENALTY_DECAY = 0.88
# Annealing scales with the explained norm, whose square counts as at least this fraction.
_MIN_EXPLAINED_FRACTION = 1e-3
# A penalty in proportion to the squared error cannot bound components that diverge while the error
# tends to 0. So below this error, its strength grows as (Σ weights / √rank / this size)^exponent. A
# smaller size gives smaller components and a larger error.
_BARRIER_ERROR, BARRIER_SIZE, _BARRIER_EXPONENT = 3e-3, 12.0, 5
# The rate of convergence is averaged over at least this many sweeps, or this fraction of the run.
_MIN_WINDOW, _WINDOW_FRACTION = 8, 0.2
# A start is extrapolated at its current rate for this many sweeps, to estimate its final error.
_HORIZON = 50
# The worse half of the starts is dropped after every this many sweeps.
_HALVING_INTERVAL = 32
# Below max(this many eps, this value), a squared error is measured by subtracting entries.
_GRAM_RESOLUTION_EPS, _GRAM_RESOLUTION = 1e4, 1e-9
# A fit is exact at a relative error of this many eps, or of this value. Where entries cannot be
# subtracted, only the squared error is resolved that far.
_EXACT_EPS = 16.0
MAX_EXACT_ERROR = 1e-13

type FactorMap = Callable[[Sequence[Array]], Sequence[Array]]
type Recorder = Callable[[Callable[[], Sequence[Array]], float, HostArray], None]


@dataclass(frozen=True)
class Schedule:
    """The penalty μ Σ_r (weight_r²)^exponent of a run, and its stopping rule.

    At sweep t, μ is `final_strength` + `initial_strengths` · decay^t. If `is_relative`, it is
    multiplied by the squared error, so that it vanishes at an exact fit.
    """

    final_strength: float
    # The run ends when no start is expected to lower the least error by this fraction.
    tol: float
    initial_strengths: Sequence[float] | None = None
    exponent: float = 0.5
    is_relative: bool = True
    # Whether a steep further penalty stops components that diverge toward an exact fit.
    has_barrier: bool = False
    # The run also ends when the squared error reaches this value.
    target_squared_error: float = 0.0
    # The least number of sweeps over which the rate of convergence is averaged.
    min_window: int = _MIN_WINDOW
    # A trial ends after this many sweeps, which does not affect the fit's status.
    max_sweep_count: float = np.inf


def compute_exact_threshold(problem: Problem) -> float:
    """Return the squared relative error at which a fit counts as exact."""
    if not problem.target.can_subtract:
        return _EXACT_EPS * problem.target.eps
    return max(_EXACT_EPS * problem.target.eps, MAX_EXACT_ERROR) ** 2


class SweepRunner:
    """Runs sweeps within a monitor's limits, and passes each sweep's best start to `record`."""

    def __init__(self, monitor: Monitor, record: Recorder, *, is_search: bool = False) -> None:
        self.monitor, self._record, self._is_search = monitor, record, is_search

    def as_search(self, expand: FactorMap = list) -> "SweepRunner":
        """Return a runner that leaves part of the monitor's limits to the run that follows it.

        `expand` maps the factors of a projected problem to those of this runner's problem.
        """

        def record(get_factors: Callable[[], Sequence[Array]], *statistics: Any) -> None:
            self._record(lambda: expand(get_factors()), *statistics)

        return SweepRunner(self.monitor, record, is_search=True)

    def check_limits(self) -> bool:
        """Return whether another sweep is allowed."""
        return (
            self.monitor.check_search_limits() if self._is_search else self.monitor.check_limits()
        )

    def run(self, problem: Problem, state: State, schedule: Schedule) -> State:
        """Return the best start once the run has converged."""
        monitor = self.monitor
        start_count, rank = state.squared_weights.shape
        strengths = np.array(schedule.initial_strengths or [0.0] * start_count)
        scale = rank ** (schedule.exponent - 1) if schedule.is_relative else 1
        resolution = max(_GRAM_RESOLUTION_EPS * problem.target.eps, _GRAM_RESOLUTION)
        goal = max(schedule.target_squared_error, compute_exact_threshold(problem))
        is_expensive = problem.target.estimate_sweep_cost(rank) > _MAX_UNREAD_COST
        read_interval = 1 if is_expensive else _READ_INTERVAL
        # Row t holds the squared error of each start after t sweeps.
        history, squared_weights = (
            to_host(state.squared_error)[None, :],
            to_host(state.squared_weights),
        )
        while self.check_limits():
            sweep_count = len(history) - 1
            if sweep_count >= schedule.max_sweep_count or not monitor.check_run_length(sweep_count):
                break
            count = min(read_interval, max(schedule.min_window, sweep_count // 2))
            count = int(min(count, monitor.remaining_iterations))
            decays = _PENALTY_DECAY ** np.arange(sweep_count, sweep_count + count)[:, None]
            # The explained norm is the scale of the weights that a strong penalty must not remove.
            explained = np.sqrt(np.clip(1 - history[-1], _MIN_EXPLAINED_FRACTION, 1))
            annealed = strengths * explained * decays
            if schedule.has_barrier:
                annealed = annealed + _compute_barrier(history[-1], squared_weights)
            penalties = asarray_like((schedule.final_strength + annealed) * scale, state.age)
            subtract_entries = bool(history[-1].min() < resolution)
            states, statistics = _run_sweeps(problem, state, schedule, penalties, subtract_entries)
            history = np.concatenate([history, np.fmin(statistics[:, :, 0], np.inf)])
            squared_weights = statistics[-1, :, 1:]
            bests = history[-count:].argmin(axis=1).tolist()
            for state, rows, best in zip(states, statistics, bests, strict=True):
                get_factors = partial(_get_factors, state, best)
                self._record(get_factors, float(rows[best, 0]), rows[best, 1:])
                if rows[best, 0] <= goal or monitor.status is Status.STOPPED:
                    return select_starts(state, to_device_of(np.array([best]), state.age))
            if _has_converged(history, schedule):
                break
            if len(strengths) > 1 and (len(history) - 1) % _HALVING_INTERVAL < count:
                kept = np.argsort(history[-1], kind="stable")[: (len(strengths) + 1) // 2]
                state = select_starts(state, to_device_of(kept, state.age))
                history, strengths = history[:, kept], strengths[kept]
                squared_weights = squared_weights[kept]
        return select_starts(state, to_device_of(history[-1].argmin(keepdims=True), state.age))


def _run_sweeps(
    problem: Problem, state: State, schedule: Schedule, penalties: Array, subtract_entries: bool
) -> tuple[list[State], HostArray]:
    """Return the state after each row of `penalties`, and its squared error and squared weights.

    If a Gram matrix is singular, which NumPy raises and other libraries turn into NaN, the sweeps
    are repeated with a larger ridge.
    """

    def run_attempt(problem: Problem) -> tuple[list[State], HostArray]:
        normalize, sweep = _bind_kernels(problem, state, schedule, subtract_entries)
        states, statistics, current = [], [], normalize(state)
        for step in range(penalties.shape[0]):
            current, sweep_statistics = sweep(current, penalties[step, :])
            states.append(current)
            statistics.append(sweep_statistics)
        return states, to_host(get_namespace(penalties).stack(statistics))

    with suppress(np.linalg.LinAlgError):
        states, statistics = run_attempt(problem)
        if np.isfinite(statistics).all():
            return states, statistics
    return run_attempt(replace(problem, has_safe_ridge=True))


def _bind_kernels(
    problem: Problem, state: State, schedule: Schedule, subtract_entries: bool
) -> tuple[Callable[[State], State], Callable[[State, Array], tuple[State, Array]]]:
    """Return `normalize_state`, and a sweep that also returns the statistics for the driver."""
    target, exponent, is_relative = problem.target, schedule.exponent, schedule.is_relative

    def sweep(state: State, penalty: Array) -> tuple[State, Array]:
        penalty = penalty * state.squared_error if is_relative else penalty
        state = run_sweep(problem, state, penalty, exponent, subtract_entries)
        parts = [state.squared_error[:, None], state.squared_weights]
        return state, get_namespace(penalty).concat(parts, axis=1)

    if target.kernels is None:
        return normalize_state, sweep
    start_count, rank = state.squared_weights.shape
    residual_count = subtract_entries * math.prod(target.shape)
    entry_count = start_count * (target.count_workspace(rank) + rank**2 + residual_count)
    constraints = problem.groups, problem.nonnegative_modes, problem.observed_count
    name = constraints, problem.has_safe_ridge, exponent, is_relative, subtract_entries
    return (
        target.kernels.wrap_kernel(normalize_state, normalize_state, entry_count),
        target.kernels.wrap_kernel(name, sweep, entry_count),
    )


def _compute_barrier(squared_errors: HostArray, squared_weights: HostArray) -> HostArray:
    sizes = np.sqrt(squared_weights).sum(axis=1) / np.sqrt(squared_weights.shape[1])
    gates = 1 / (1 + (squared_errors / _BARRIER_ERROR**2) ** 2)
    return np.minimum(gates * (sizes / BARRIER_SIZE) ** _BARRIER_EXPONENT, 1.0)


def _get_factors(state: State, start: int) -> Sequence[Array]:
    return [factor[start : start + 1, :, :] for factor in state.factors]


def _has_converged(history: HostArray, schedule: Schedule) -> bool:
    window = max(schedule.min_window, int(_WINDOW_FRACTION * len(history)))
    if len(history) <= window:
        return False
    # The range also counts an overshoot of the momentum, and a rise under a fixed penalty.
    errors = np.sqrt(history[-1 - window :])
    rates = (errors.max(axis=0) - errors.min(axis=0)) / window
    return not (errors[-1] - _HORIZON * rates < errors[-1].min() * (1 - schedule.tol)).any()
