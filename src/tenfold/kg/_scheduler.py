"""Early stopping, and the changes of penalty that are tried before it."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Self

# The validation MRR must rise by this fraction to count as progress; less makes runs longer.
_MIN_RELATIVE_PROGRESS = 0.001
# A trial multiplies or divides the penalty by this; a larger factor searches further and coarser.
_PENALTY_FACTOR = 1.25
# The fields' names in a checkpoint.
_STORED_KEYS = "penalty patience tries best mark since factor best_penalty stalls"


@dataclass
class PenaltyScheduler:
    """Stops a stalled run, once neither a higher nor a lower penalty brings progress."""

    penalty: float
    max_stalled_epochs: int
    max_trials: int
    best_mrr: float = -1.0
    # The last result that counted as progress, and the epoch since which none has.
    reference_mrr: float = -1.0
    reference_epoch: int = 0
    factor: float = _PENALTY_FACTOR
    best_penalty: float = 0.0
    stall_count: int = 0

    def record_mrr(self, epoch: int, mrr: float) -> bool:
        """Update the schedule with a validation result, and return whether it is the best yet."""
        if mrr > (1 + _MIN_RELATIVE_PROGRESS) * self.reference_mrr:
            self.reference_mrr, self.reference_epoch = mrr, epoch
            self.stall_count, self.best_penalty = 0, self.penalty
        elif epoch - self.reference_epoch >= self.max_stalled_epochs:
            self.factor = 1 / self.factor if self.stall_count else self.factor
            self.reference_epoch, self.stall_count = epoch, self.stall_count + 1
            self.penalty = self.best_penalty * (self.factor if self.max_trials else 1.0)
        is_best, self.best_mrr = mrr > self.best_mrr, max(mrr, self.best_mrr)
        return is_best

    @property
    def has_converged(self) -> bool:
        return self.stall_count > self.max_trials

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(_STORED_KEYS.split(), astuple(self), strict=True))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(*(stored[key] for key in _STORED_KEYS.split()))
