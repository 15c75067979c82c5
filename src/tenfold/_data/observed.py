"""The observed entries of a tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, reshape, take
from tenfold._data.dense import DenseData
from tenfold._data.scaling import DataScale
from tenfold._linalg.matrix import compute_norm, ldexp
from tenfold._linalg.reductions import compute_squared_norm

# A note lists at most this many empty slices of a mode.
_MAX_LISTED_SLICES = 10


@dataclass(frozen=True)
class ObservedEntries:
    """(m, order) `indices` in C order, and `values` scaled to magnitudes near 1.

    The indices are distinct unless `has_repeats` is set, which only Tucker completion supports.
    """

    indices: HostArray
    values: Array
    scale: DataScale
    has_repeats: bool = False

    @classmethod
    def from_entries(
        cls, indices: HostArray, values: Array, shape: tuple[int, ...], exponent: int = 0
    ) -> Self:
        shift = math.frexp(float(compute_norm(values / math.sqrt(len(indices)))))[1]
        values = ldexp(values, -shift)
        scale = DataScale(shape, compute_squared_norm(values), exponent + shift)
        return cls(indices, values, scale)

    @classmethod
    def from_dense_data(cls, data: DenseData) -> Self:
        assert data.observed is not None
        values = take(reshape(data.x, (-1,)), np.flatnonzero(data.observed))
        return cls.from_entries(np.argwhere(data.observed), values, data.shape, data.exponent)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scale.shape

    @property
    def count(self) -> int:
        return len(self.indices)

    @property
    def observed_fraction(self) -> float:
        return self.count / math.prod(self.shape)

    @cached_property
    def slice_counts(self) -> list[HostArray]:
        """For each mode, the number of entries in each slice."""
        pairs = zip(self.indices.T, self.shape, strict=True)
        return [np.bincount(column, minlength=size) for column, size in pairs]

    def to_double(self) -> Self:
        return replace(self, values=backend.to_double(self.values))

    def create_report(self, error: float, validation_error: float | None) -> dict[str, Any]:
        return create_report(self.slice_counts, error, validation_error)


def estimate_completion_bytes(observed_count: int, shape: Sequence[int]) -> int:
    """An upper estimate of the memory that completion needs at a rank of up to 4."""
    # Dense arrays are used only up to 64 entries per observed one.
    dense_count = size if (size := math.prod(shape)) <= 64 * observed_count else 0
    chunk_bytes = min(64 * 4 ** (len(shape) - 1) * observed_count, 8_000_000)
    entry_bytes = (16 * len(shape) + 80) * observed_count
    return entry_bytes + chunk_bytes + 32 * dense_count + 1024 * sum(shape)


def create_report(
    slice_counts: Sequence[HostArray], error: float, validation_error: float | None
) -> dict[str, Any]:
    """The fields of a `Fit` that describe its missing entries."""
    empty_slices = {
        mode: tuple(np.flatnonzero(counts == 0).tolist())
        for mode, counts in enumerate(slice_counts)
        if not counts.all()
    }
    notes = []
    for mode, slices in empty_slices.items():
        listed = ", ".join(map(str, slices[:_MAX_LISTED_SLICES]))
        notes.append(
            f"mode {mode} has no observed entry in slice {listed}"
            f"{', …' * (len(slices) > _MAX_LISTED_SLICES)}; values there come from other slices"
        )
    if validation_error is not None and validation_error > 0.9:
        notes.append(
            "held-out entries are predicted no better than by zero: too few entries, or no low rank"
        )
    elif validation_error is not None and validation_error > max(3 * error, 0.01):
        notes.append("validation_error, which applies to the missing entries, far exceeds error")
    return {
        "validation_error": validation_error,
        "empty_slices": empty_slices,
        "notes": tuple(notes),
    }
