"""The bookkeeping of ring sweeps: limits, history and the best state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._decomposition.ring.targets import State, Target
from tenfold._decomposition.ring.updates import Update
from tenfold._models.ring import TensorRing
from tenfold._solver.monitor import Monitor
from tenfold._solver.result import Status

# The sweeps over which progress is measured. More smooth out the uneven progress of
# extrapolation; fewer stop sooner.
_PLATEAU_WINDOW = 10
# The relative errors below which further sweeps change only rounding errors, and below which a
# plateau is caused by rounding and is not a local minimum.
_EXACT_ERROR, SOLVED_ERROR = 1e-13, 1e-9
# Multiplications per second assumed on a CPU and on an accelerator, to skip a sweep that cannot
# end within `max_time`. Higher rates risk a longer overrun; lower ones leave time unused.
_CPU_FLOP_RATE, _ACCELERATOR_FLOP_RATE = 2e10, 2e12
# A final state within this fraction of the least squared error is kept, for its lower sensitivity.
_BEST_TOL = 1e-6


@dataclass
class BestState:
    """The recorded state of least error within `max_sensitivity`."""

    max_sensitivity: float = math.inf
    squared_error: float = math.inf
    # Returns that state, with cores for the unprojected target.
    get_state: Callable[[], State] | None = None

    def select_state(self, final: State) -> State:
        """`final`, unless a recorded state has less error."""
        if self.get_state is None or final.squared_error <= (1 + _BEST_TOL) * self.squared_error:
            return final
        return self.get_state()


@dataclass(frozen=True)
class SweepRunner:
    """Tests the limits before a sweep on `target`, and records the state after it.

    `to_model` and `to_data_sensitivity` convert to the data's coordinates. `output_eps` is the
    machine epsilon of the returned model, and `expand_cores` undoes the projections of `target`.
    A search leaves part of the limits to a later run, and any run `reserved_iterations`.
    """

    target: Target
    monitor: Monitor
    to_model: Callable[[Sequence[Array]], TensorRing]
    to_data_sensitivity: Callable[[float], float]
    output_eps: float
    is_search: bool
    best: BestState
    expand_cores: Callable[[Sequence[Array]], Sequence[Array]] = tuple
    reserved_iterations: int = 0

    @property
    def remaining_iterations(self) -> float:
        return self.monitor.remaining_iterations - self.reserved_iterations

    def replace_target(
        self, target: Target, expand_cores: Callable[[Sequence[Array]], Sequence[Array]]
    ) -> "SweepRunner":
        """The same run on a projected target, whose cores `expand_cores` maps to this one's."""
        return replace(
            self, target=target, expand_cores=lambda cores: self.expand_cores(expand_cores(cores))
        )

    def compute_error(self, state: State) -> float:
        return math.sqrt(state.squared_error / self.target.squared_norm)

    def is_solved(self, state: State) -> bool:
        return self._is_error_below(state, max(SOLVED_ERROR, self.output_eps))

    def is_exact(self, state: State) -> bool:
        return self._is_error_below(state, max(_EXACT_ERROR, self.output_eps / 2))

    def _is_error_below(self, state: State, max_error: float) -> bool:
        core_squared_error = state.squared_error - self.target.projection_squared_error
        return core_squared_error <= max_error**2 * self.target.squared_norm

    def estimate_seconds(self, flops: float) -> float:
        is_on_accelerator = backend.is_on_accelerator(self.target.template)
        return flops / (_ACCELERATOR_FLOP_RATE if is_on_accelerator else _CPU_FLOP_RATE)

    def estimate_sweep_seconds(self, bonds: Sequence[int]) -> float:
        return self.estimate_seconds(self.target.count_sweep_flops(bonds))

    def check_limits(self, sweep_seconds: float = 0.0) -> bool:
        """Whether a sweep of this duration is within the limits. Sets the status if not."""
        monitor = self.monitor
        is_within = monitor.check_search_limits() if self.is_search else monitor.check_limits()
        if is_within and self.remaining_iterations <= 0:
            monitor.record_iteration_limit()
            return False
        if is_within and sweep_seconds > monitor.remaining_seconds:
            monitor.interrupt(Status.TIME_LIMIT)
            return False
        return is_within

    def update_best_state(self, state: State) -> None:
        best = self.best
        if state.squared_error < best.squared_error and state.sensitivity <= best.max_sensitivity:
            best.squared_error, best.get_state = (
                state.squared_error,
                partial(self._expand_state, state),
            )

    def record_state(self, state: State, **values: float) -> None:
        self.update_best_state(state)
        self.monitor.record(
            lambda: self.to_model(self.expand_cores(state.cores)),
            error=self.compute_error(state),
            sensitivity=self.to_data_sensitivity(state.sensitivity),
            **values,
        )

    def _expand_state(self, state: State) -> State:
        return state._replace(cores=tuple(self.expand_cores(state.cores)))

    def run_sweep(self, state: State, update: Update) -> State:
        """One sweep of `update`, or none if a limit is reached."""
        if not self.check_limits(self.estimate_sweep_seconds(state.bonds)):
            return state
        metrics, *cores = self.target.sweep(state.cores, update)
        trial = State(tuple(cores), *backend.to_host(metrics).tolist())
        if not math.isfinite(trial.squared_error + trial.sensitivity):
            self.monitor.interrupt(Status.NONFINITE)
        elif self.target.is_error_reliable(trial):
            state = trial
        else:
            state = trial._replace(squared_error=self.target.compute_squared_error(cores))
        self.record_state(state)
        return state


class PlateauDetector:
    """Detects that the error decreases by less than the fraction `tol` per sweep."""

    def __init__(self, tol: float) -> None:
        self._tol = tol
        self._squared_errors: list[float] = []

    def check_state(self, state: State) -> bool:
        self._squared_errors.append(state.squared_error)
        if len(self._squared_errors) <= _PLATEAU_WINDOW or not self._tol:
            return False
        earlier = self._squared_errors[-_PLATEAU_WINDOW - 1]
        return earlier - state.squared_error <= 2 * _PLATEAU_WINDOW * self._tol * earlier
