"""What every solver returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple


class Status(Enum):
    """Why a solver stopped."""

    # Seen only by a callback, while the solver has not stopped.
    RUNNING = "running"
    CONVERGED = "converged"
    MAX_ITER = "max_iter"
    TIME_LIMIT = "time_limit"
    STOPPED = "stopped"
    NONFINITE = "nonfinite"


class Candidate(NamedTuple):
    """One format that `compress` considered. A skipped one has only a name and a `note`."""

    name: str
    rank: tuple[int | None, ...] | int | None
    n_params: int | None
    error: float | None
    note: str = ""
    model: Any = None


@dataclass(frozen=True, repr=False, eq=False)
class Fit[ModelT]:
    """A model with the record of how it was found.

    Attributes
    ----------
    model
        The fitted model.
    error
        ‖x − model‖ / ‖x‖ over the observed entries, or None where no data tensor was fitted.
    status
        Why the solver stopped.
    iterations
        Sweeps or steps taken.
    history
        One value per iteration under "error" or "loss", "seconds" and, where they apply,
        "sensitivity" and "validation".
    loss
        The final loss, where no data tensor was fitted.
    validation_error
        With missing entries: the error on observed entries that were held out while the
        penalty, rank and length of the run were chosen. From `cross`: on random entries.
    empty_slices
        With missing entries: for each mode that has any, the slices with no observed entry.
    candidates
        From `compress`: the formats that were considered.
    notes
        Anything about the result that its user should know.
    n_evaluations
        From `cross`: the number of points at which the function was evaluated.
    parameters
        From `riemann.minimize`: the ordinary parameters that were optimised beside the model.
    """

    model: ModelT
    error: float | None
    status: Status
    iterations: int
    history: Mapping[str, list[float]]
    loss: float | None = None
    validation_error: float | None = None
    empty_slices: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    candidates: tuple[Candidate, ...] = ()
    notes: tuple[str, ...] = ()
    n_evaluations: int | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        figures = {name: getattr(self, name) for name in ("error", "loss", "validation_error")}
        parts = [f"{name}={value:.4g}" for name, value in figures.items() if value is not None]
        parts += [f"status={self.status.name}", f"iterations={self.iterations}"]
        if self.notes:
            parts.append(f"notes={self.notes}")
        return f"Fit({self.model!r}, {', '.join(parts)})"
