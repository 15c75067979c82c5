"""The options that every solver takes."""

from dataclasses import dataclass
from typing import Any

from tenfold._backend import Generator, create_generator
from tenfold._solver.monitor import Monitor
from tenfold._utils.validation import validate_number


@dataclass(frozen=True)
class SolverContext:
    """`tol` is None for the solver's own default; `memory` is the caller's unparsed limit."""

    monitor: Monitor
    generator: Generator
    tol: float | None = None
    memory: int | str | None = None


def create_solver_context(
    tol: Any = None,
    max_iter: Any = None,
    max_time: Any = None,
    memory: Any = None,
    rng: Any = 0,
    callback: Any = None,
    progress: bool = False,
) -> SolverContext:
    """Validate the public options, and start the clock of `max_time`."""
    tol = None if tol is None else validate_number("tol", tol, zero=True)
    monitor = Monitor(max_iter, max_time, callback, progress)
    return SolverContext(monitor, create_generator(rng), tol, memory)
