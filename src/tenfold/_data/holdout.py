"""Observed entries that are excluded from a fit, to select and to validate its model."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, HostArray, take
from tenfold._data.missing_pattern import draw_gap_entries
from tenfold._data.observed import ObservedEntries
from tenfold._linalg.matrix import compute_real_dot
from tenfold._linalg.reductions import compute_squared_norm

# Fraction of the entries that is held out: trades training entries for the variance of selection.
VALIDATION_FRACTION = 0.05
# Beyond this count, the variance of a held-out error is negligible.
_MAX_VALIDATION_COUNT = 50_000
# With fewer observed entries than this, none is held out.
_MIN_SPLIT_COUNT = 10
# Exponent of the error in gaps in `score`. The remainder, on scattered entries, keeps selection
# working where gaps are unpredictable, as whole slices of an unordered mode are.
_GAP_EXPONENT = 0.75


class HoldoutErrors(NamedTuple):
    """The errors of one model, relative to the norm of the values on the same entries.

    Attributes
    ----------
    training
        On the entries that were fitted.
    scattered
        On entries that were held out uniformly at random.
    reported
        On entries that were held out in the pattern of the missing ones.
    score
        The criterion for model selection, which combines `scattered` and `reported`.
    noise_variance
        The geometric mean of the mean squared residuals on training and scattered entries. The
        first understates the noise, and the second overstates it.
    """

    training: float
    scattered: float
    reported: float
    score: float
    noise_variance: float


@dataclass(frozen=True)
class Holdout:
    """The rows of `entries` that are held out at random, and those held out as whole gaps."""

    entries: ObservedEntries
    scattered_rows: HostArray
    gap_rows: HostArray
    # The fraction of the missing entries that lies in gaps.
    gap_fraction: float = 0.0

    @property
    def count(self) -> int:
        return len(self.scattered_rows) + len(self.gap_rows)

    @property
    def has_gaps(self) -> bool:
        return len(self.gap_rows) > 0

    @cached_property
    def host_weights(self) -> HostArray:
        """The weight of each entry in the fit, which is 0 for held-out entries."""
        weights = np.ones(self.entries.count)
        weights[self.scattered_rows] = weights[self.gap_rows] = 0
        return weights

    @cached_property
    def weights(self) -> Array:
        return backend.asarray_like(self.host_weights, self.entries.values)

    @cached_property
    def _device_rows(self) -> list[Array]:
        parts = [rows for rows in (self.scattered_rows, self.gap_rows) if len(rows)]
        return [backend.to_device_of(rows, self.entries.values) for rows in parts]

    @cached_property
    def _value_mean_squares(self) -> list[float]:
        # Where the values of a subset are all 0, its error is relative to all values.
        overall = compute_squared_norm(self.entries.values) / self.entries.count or 1.0
        return [value or overall for value in self._compute_mean_squares(self.entries.values)]

    def _compute_mean_squares(self, values: Array) -> list[float]:
        training_count = self.entries.count - self.count
        training = compute_real_dot(values, self.weights * values) / training_count
        parts = [take(values, rows) for rows in self._device_rows]
        return [training, *(compute_squared_norm(part) / part.shape[0] for part in parts)]

    def compute_errors(self, residual: Array) -> HoldoutErrors:
        """The errors for a `residual` at all entries. If none is held out, they are all equal."""
        squares = self._compute_mean_squares(residual)
        errors = [math.sqrt(a / b) for a, b in zip(squares, self._value_mean_squares, strict=True)]
        index = min(len(errors) - 1, 1)
        weight = self.gap_fraction
        reported = math.sqrt(weight * errors[-1] ** 2 + (1 - weight) * errors[index] ** 2)
        score = reported**_GAP_EXPONENT * errors[index] ** (1 - _GAP_EXPONENT)
        noise_variance = math.sqrt(squares[0] * squares[index])
        return HoldoutErrors(errors[0], errors[index], reported, score, noise_variance)

    def compute_z_score(self, residual: Array, reference_residual: Array) -> float:
        """The paired decrease of the squared error in standard errors: the larger of those on the
        scattered entries and in the gaps."""
        z_scores = []
        for rows in self._device_rows:
            new, old = (abs(backend.to_host(take(r, rows))) for r in (residual, reference_residual))
            decreases = old**2 - new**2
            z_scores.append(decreases.sum() / (np.linalg.norm(decreases - decreases.mean()) or 1.0))
        return float(max(z_scores))

    def release(self) -> "Holdout":
        """The same entries with none held out."""
        return Holdout(self.entries, self.scattered_rows[:0], self.gap_rows[:0])


def create_holdout(
    entries: ObservedEntries,
    generator: Generator,
    fraction: float = VALIDATION_FRACTION,
    *,
    follow_pattern: bool = True,
) -> Holdout:
    """Hold out `fraction` of the entries at random, and as many in gaps if the data has gaps."""
    gap_rows, gap_fraction = np.zeros(0, dtype=np.int64), 0.0
    if entries.count < _MIN_SPLIT_COUNT:
        return Holdout(entries, gap_rows, gap_rows)
    count = max(int(fraction * entries.count), min(entries.count // 5, 50))
    if follow_pattern:
        gap_rows, gap_fraction = draw_gap_entries(entries.indices, entries.shape, count, generator)
    count = min(count, _MAX_VALIDATION_COUNT)
    rows = generator.choice(entries.count, count, replace=False, shuffle=False)
    return Holdout(
        entries, np.setdiff1d(rows, gap_rows, assume_unique=True), gap_rows, gap_fraction
    )
