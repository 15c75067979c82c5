"""Monotone sweeps on error² + μ · sensitivity, for one ring or a batch of rings.

The kernels read no value from the device. The driver queues several sweeps on the assumption that
each is accepted, reads their metrics at once, and discards those after a rejected one. So the
iterates do not depend on how many sweeps are queued.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, get_namespace
from tenfold._decomposition.ring.runner import SweepRunner
from tenfold._decomposition.ring.targets import State, Target, get_squared_error
from tenfold._decomposition.ring.updates import MIN_DAMPING, NormalEquations, solve_damped

# Each core moves this many times as far as its minimiser. With momentum, 4/3 or more diverges.
_RELAXATION = 1.28
# The accepted sweeps in a row before over-relaxation begins, since it slows a fast descent.
_MIN_RELAXATION_STREAK = 3
# The factor on the damping after a sweep that rounding errors spoiled, its factor after any other
# sweep, and its limit. Slower decay wastes fewer sweeps, and converges more slowly.
_DAMPING_GROWTH, _DAMPING_DECAY, _MAX_DAMPING = 100.0, 0.8, 1e-4
# A relative increase of the objective up to this size is rounding error in the metrics.
_OBJECTIVE_TOL = 1e-7
# Limits on the queued sweeps. Longer queues wait less for the device, and discard more work.
MAX_QUEUE_LENGTH, _MAX_QUEUE_SECONDS = 8, 0.02
# Limits on a batch of rings. Beyond this duration of a sweep, call overhead no longer matters.
_MAX_BATCH_SIZE, _MAX_BATCH_SECONDS = 8, 1.5e-4


def run_als_sweep(target: Target, controls: Array, *cores: Array) -> tuple[Array, ...]:
    """The kernel of plain alternating least squares; `controls` as in `run_penalized_sweep`."""
    damping = controls[0, ...]
    return target.sweep(cores, lambda equations: solve_damped(equations, equations.h, damping))


def run_penalized_sweep(
    target: Target, controls: Array, metrics: Array, *arrays: Array
) -> tuple[Array, ...]:
    """The kernel of a penalised sweep, from the current cores followed by the previous ones.

    `controls` has shape (4, ..., 1, 1): damping, penalty strength, momentum and relaxation.
    """
    damping, strength, momentum, relaxation = (controls[row, ...] for row in range(4))
    squared_error, squared_norm, sensitivity = (metrics[row, ..., None, None] for row in range(3))
    scale = get_namespace(metrics).minimum(squared_error, squared_norm)
    weight = strength * scale / (sensitivity + 1e-300)

    def update(equations: NormalEquations) -> Array:
        x = solve_damped(equations, equations.compute_penalized_matrix(weight), damping)
        return equations.x + relaxation * (x - equations.x)

    pairs = zip(arrays[: len(target.shape)], arrays[len(target.shape) :], strict=True)
    return target.sweep([core + momentum[..., None] * (core - old) for core, old in pairs], update)


def get_max_batch_size(runner: SweepRunner, bonds: Sequence[int]) -> int:
    """How many rings of these bonds are worth sweeping together."""
    size = int(_MAX_BATCH_SECONDS / runner.estimate_sweep_seconds(bonds))
    return max(min(size, _MAX_BATCH_SIZE), 1) if runner.target.is_dense else 1


class _Iterate(NamedTuple):
    """The cores of all rings, with a batch axis unless there is one ring, and their states."""

    cores: Sequence[Array]
    states: list[State]


class Descent:
    """Sweeps on rings of equal bonds, none of which ever raises its objective.

    With penalty strength c, the weight is μ = c · min(error², ‖ring‖²) / sensitivity. It vanishes
    as a fit becomes exact, and cannot shrink a poor fit to zero. A penalised sweep starts from
    a point extrapolated as in Nesterov's method, and a rejected one resets the momentum. A rejected
    sweep without momentum is caused by rounding errors, and raises the damping.

    A positive `streak` continues a slow descent: the momentum begins as after that many accepted
    sweeps, and the updates are over-relaxed.
    """

    def __init__(
        self, runner: SweepRunner, states: Sequence[State], is_penalized: bool, streak: int = 0
    ) -> None:
        self._runner, self._target, self._is_penalized = runner, runner.target, is_penalized
        template = self._target.template
        kernel = run_penalized_sweep if is_penalized else run_als_sweep
        self._kernel = self._target.bind_kernel(kernel, states[0].bonds, len(states))
        self._batch_shape = (len(states),) if len(states) > 1 else ()
        self._current = self._previous = self._stack_states(states)
        self._streaks, self._damping = [streak] * len(states), MIN_DAMPING
        self._needs_residual = False
        self._relaxation = _RELAXATION if streak and self._target.is_dense else 1.0
        self._sweep_seconds = len(states) * runner.estimate_sweep_seconds(states[0].bonds)
        self._queue: deque[tuple[float, _Iterate]] = deque()
        self._queue_length = self._max_queue_length = 1
        if self._target.is_dense and backend.get_adapter(template).has_call_overhead:
            affordable_length = int(_MAX_QUEUE_SECONDS / self._sweep_seconds)
            self._max_queue_length = max(min(affordable_length, MAX_QUEUE_LENGTH), 1)

    @property
    def states(self) -> list[State]:
        return self._current.states

    @property
    def best_state(self) -> State:
        return min(self.states, key=get_squared_error)

    def run_sweep(self, strengths: Sequence[float]) -> bool:
        """One sweep at `strengths[0]`, or False if a limit is reached.

        The other `strengths` are those expected for the next sweeps.
        """
        if not self._runner.check_limits(self._sweep_seconds):
            return False
        if not self._queue or self._queue[0][0] != strengths[0]:
            length = min(self._queue_length, self._runner.monitor.remaining_iterations)
            self._fill_queue(strengths[: int(length)])
        _, trial = self._queue.popleft()
        trial = self._measure_errors(trial)
        accepted = [
            self._is_accepted(new, old, strengths[0])
            for new, old in zip(trial.states, self.states, strict=True)
        ]
        damping = max(self._damping * _DAMPING_DECAY, MIN_DAMPING)
        if not all(accepted):
            self._clear_queue()
            pairs = zip(accepted, self._streaks, strict=True)
            if any(not is_accepted and not streak for is_accepted, streak in pairs):
                damping = min(self._damping * _DAMPING_GROWTH, _MAX_DAMPING)
                self._needs_residual, self._current = True, self._measure_errors(self._current)
            triples = zip(accepted, trial.states, self.states, strict=True)
            trial = self._stack_states([new if keep else old for keep, new, old in triples])
        self._streaks = [
            streak + 1 if is_accepted and self._is_penalized else 0
            for streak, is_accepted in zip(self._streaks, accepted, strict=True)
        ]
        self._previous, self._current, self._damping = self._current, trial, damping
        self._runner.record_state(self.best_state)
        return True

    def _is_accepted(self, new: State, old: State, strength: float) -> bool:
        weight = strength * min(old.squared_error, old.squared_norm) / (old.sensitivity + 1e-300)
        objective = old.squared_error + weight * old.sensitivity
        return new.squared_error + weight * new.sensitivity <= (1 + _OBJECTIVE_TOL) * objective

    def _clear_queue(self) -> None:
        self._queue.clear()
        self._queue_length = 1

    def _measure_errors(self, iterate: _Iterate) -> _Iterate:
        """Recompute unreliable errors from the residual, which invalidates the queued sweeps."""
        states = list(iterate.states)
        for index, state in enumerate(states):
            if self._needs_residual or not self._target.is_error_reliable(state):
                self._clear_queue()
                squared_error = self._target.compute_squared_error(state.cores)
                states[index] = state._replace(squared_error=squared_error)
        return _Iterate(iterate.cores, states)

    def _fill_queue(self, strengths: Sequence[float]) -> None:
        template, xp = self._target.template, get_namespace(self._target.template)
        controls = self._create_controls(strengths)
        cores, previous_cores = self._current.cores, self._previous.cores
        metrics = np.array([state[1:] for state in self.states]).T.reshape(3, *self._batch_shape)
        metrics = backend.to_device_of(metrics, template) if self._is_penalized else metrics
        results = []
        for index in range(len(strengths)):
            arrays = (metrics, *cores, *previous_cores) if self._is_penalized else cores
            previous_cores, (metrics, *cores) = cores, self._kernel(controls[index, ...], *arrays)
            results.append((metrics, cores))
        all_metrics = xp.stack([row for row, _ in results]) if len(results) > 1 else metrics
        host_metrics = backend.to_host(all_metrics).reshape(len(results), 3, -1).mT.tolist()
        self._queue = deque(
            (strength, _Iterate(cores, self._unstack_states(cores, rows)))
            for strength, (_, cores), rows in zip(strengths, results, host_metrics, strict=True)
        )
        self._queue_length = min(2 * self._queue_length, self._max_queue_length)

    def _create_controls(self, strengths: Sequence[float]) -> Array:
        """The kernel's `controls` for consecutive sweeps that are all accepted."""
        damping, relaxation, rows = self._damping, self._relaxation, []
        for index, strength in enumerate(strengths):
            streaks = [streak + index for streak in self._streaks]
            rows += [damping] * len(streaks) + [strength] * len(streaks)
            rows += [streak / (streak + 3) for streak in streaks]
            rows += [relaxation if streak >= _MIN_RELAXATION_STREAK else 1.0 for streak in streaks]
            damping = max(damping * _DAMPING_DECAY, MIN_DAMPING)
        controls = np.array(rows).reshape(len(strengths), 4, *self._batch_shape, 1, 1)
        return backend.to_device_of(controls, self._target.template)

    def _stack_states(self, states: Sequence[State]) -> _Iterate:
        if not self._batch_shape:
            return _Iterate(states[0].cores, list(states))
        stack = get_namespace(self._target.template).stack
        cores_by_mode = zip(*(state.cores for state in states), strict=True)
        return _Iterate([stack(cores) for cores in cores_by_mode], list(states))

    def _unstack_states(self, cores: Sequence[Array], metrics: list[list[float]]) -> list[State]:
        if not self._batch_shape:
            return [State(tuple(cores), *metrics[0])]
        return [
            State(tuple([core[index, ...] for core in cores]), *row)
            for index, row in enumerate(metrics)
        ]
