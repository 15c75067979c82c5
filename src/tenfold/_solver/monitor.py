"""The bookkeeping that all solvers share: limits, history, callback and progress bar."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tenfold._solver.result import Fit, Status
from tenfold._utils.validation import validate_integer, validate_number

type Callback = Callable[[Fit[Any]], bool | None]

# A run that does not converge ends here: a higher limit finishes more slow runs, and waits longer.
DEFAULT_MAX_ITER = 3000
# The fraction of `max_iter` and `max_time` that a search may use; the rest is for the final run.
_SEARCH_FRACTION = 0.8


class Monitor:
    """Counts a solver's iterations and tells it when to stop."""

    def __init__(
        self,
        max_iter: int | None = None,
        max_time: float | None = None,
        callback: Callback | None = None,
        progress: bool = False,
    ) -> None:
        self._start_time = time.perf_counter()
        self.max_iter = math.inf if max_iter is None else validate_integer("max_iter", max_iter, 0)
        self._max_time = math.inf
        if max_time is not None:
            self._max_time = validate_number("max_time", max_time, zero=True, infinite=True)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of a Fit or None, not {callback!r}")
        self._callback = callback
        self.shows_progress = progress
        # Brings a model from where the solver computes to where the caller expects it.
        self.convert_model: Callable[[Any], Any] = lambda model: model
        self._bar: Any = None
        self._interruption: Status | None = None
        self._unfinished: Status | None = None
        self.parent: Monitor | None = None
        self._resumed_seconds = 0.0
        self._displayed_values: dict[str, float] = {}
        self.iterations = 0
        self.history: dict[str, list[float]] = {}

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        return max(self._max_time - self.seconds, 0.0)

    @property
    def remaining_iterations(self) -> float:
        return self.max_iter - self.iterations

    @property
    def status(self) -> Status:
        return self._interruption or self._unfinished or Status.CONVERGED

    def create_child(self) -> "Monitor":
        """A monitor with its own count and history, under this one's clock, callback and bar."""
        child = copy.copy(self)
        child.iterations, child.history, child.parent = 0, {}, self
        return child

    def resume(self, history: dict[str, list[float]]) -> None:
        """Go on after these iterations. The limit on time counts from now."""
        self.history, self.iterations = history, len(history["seconds"])
        self._resumed_seconds = history["seconds"][-1]

    def check_limits(self) -> bool:
        """Whether another iteration is allowed. It sets the status if not."""
        if self._interruption is None:
            if self.iterations >= self.max_iter:
                self._interruption = Status.MAX_ITER
            elif self.seconds >= self._max_time:
                self._interruption = Status.TIME_LIMIT
        return self._interruption is None

    def check_run_length(self, iteration_count: int) -> bool:
        """Whether a run of this length may go on; without `max_iter` it has the default limit."""
        if self.max_iter == math.inf and iteration_count >= DEFAULT_MAX_ITER:
            self.record_iteration_limit()
            return False
        return self.check_limits()

    def check_search_limits(self) -> bool:
        """Like `check_limits`, for a phase that must leave part of the limits to a later one."""
        within = self.iterations < _SEARCH_FRACTION * self.max_iter - 0.5
        within = within and self.seconds < _SEARCH_FRACTION * self._max_time
        if not within and self._interruption is None:
            self._unfinished = (
                Status.TIME_LIMIT
                if self.seconds >= _SEARCH_FRACTION * self._max_time
                else Status.MAX_ITER
            )
        return within and self._interruption is None

    def interrupt(self, status: Status) -> None:
        self._interruption = status

    def record_iteration_limit(self) -> None:
        """Record that a solver ended at its own limit on iterations, not by converging."""
        self._unfinished = Status.MAX_ITER

    def record(self, model: Callable[[], Any], **values: float) -> None:
        """Log one iteration. `model` builds the current model, if there is a callback."""
        self.iterations += 1
        values["seconds"] = self._resumed_seconds + self.seconds
        for name in values.keys() - self.history.keys():
            self.history[name] = [math.nan] * (self.iterations - 1)
        for name, column in self.history.items():
            column.append(values.get(name, math.nan))
        if self._bar is not None:
            del values["seconds"]
            self._displayed_values.update(values)
            self._bar.set_postfix(self._displayed_values, refresh=False)
            self._bar.update()
        if self._callback is not None:
            history = {name: list(column) for name, column in self.history.items()}
            error, loss = values.get("error"), values.get("loss")
            current_model = self.convert_model(model())
            if self._callback(
                Fit(current_model, error, Status.RUNNING, self.iterations, history, loss)
            ):
                self.interrupt(Status.STOPPED)
                (self.parent or self).interrupt(Status.STOPPED)

    @contextmanager
    def show_progress(self, label: str) -> Iterator[None]:
        if not self.shows_progress or self._bar is not None:
            yield
            return
        from tqdm import tqdm

        total = None if self.max_iter == math.inf else self.max_iter
        with tqdm(desc=label, total=total, initial=self.iterations, leave=False) as self._bar:
            yield
        self._bar = None

    def build_fit[ModelT](self, model: ModelT, error: float | None, **details: Any) -> Fit[ModelT]:
        history = self.history or {"loss" if error is None else "error": [], "seconds": []}
        return Fit(model, error, self.status, self.iterations, history, **details)
