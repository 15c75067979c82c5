"""The column space of a matrix whose columns can only be sampled."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tenfold._backend import Generator, HostArray
from tenfold._cross.sampler import Sampler
from tenfold._linalg.subspace import TruncationRule

# A rank is accepted once this many further columns add nothing. More miss less, and cost more.
OVERSAMPLING = 2
# A smallest singular value below this many eps of the largest is the function's rounding noise.
_MAX_NOISE_EPS = 300
# Up to this many eps of the largest singular value, a direction is rounding in any case.
_MIN_TOL_EPS = 2


@dataclass(frozen=True)
class SweepSettings:
    """`tol` is the relative error of each truncation; `eps` is that of the function's dtype."""

    sampler: Sampler
    generator: Generator
    tol: float
    max_rank: int
    eps: float
    # Entries that the last model got most wrong, as (order, m) indices; None while sweeps progress.
    missed_entries: HostArray | None = None

    def extend_pivots(self, modes: list[int], pivots: HostArray) -> HostArray:
        """The columns through the missed entries and `pivots` in `modes`, up to `max_rank`."""
        if self.missed_entries is not None:
            pivots = np.concatenate([self.missed_entries[modes], pivots], axis=1)
        return pivots[:, : self.max_rank]

    def draw_indices(self, modes: range | list[int], count: int) -> HostArray:
        """Uniform indices of shape (len(modes), count)."""
        sizes = np.array([self.sampler.shape[mode] for mode in modes], dtype=np.intp)
        return self.generator.integers(sizes[:, None], size=(len(sizes), count))

    def find_column_basis(
        self, matrix: HostArray, read_random_columns: Callable[[int], HostArray]
    ) -> HostArray:
        """An orthonormal basis for `matrix` and as many random columns as its rank calls for.

        Columns are added up to a total of `max_rank` + `OVERSAMPLING`.
        """
        max_count = self.max_rank + OVERSAMPLING
        while True:
            # Pivot columns are extreme ones; unscaled, they would hide errors in typical columns.
            peaks = np.abs(matrix).max(axis=0)
            scales = np.maximum(peaks, np.sort(peaks)[len(peaks) // 2])
            vectors, values, _ = np.linalg.svd(
                matrix / np.where(scales, scales, 1.0), full_matrices=False
            )
            tol = max(self.tol, _MIN_TOL_EPS * self.eps)
            rank = TruncationRule(self.max_rank, (tol * values[0]) ** 2).choose_rank(values**2)
            if values[-1] < _MAX_NOISE_EPS * self.eps * values[0]:
                rank = min(rank, int(np.count_nonzero(values > 2 * values[-1])) + 1)
            count = matrix.shape[1]
            if rank + OVERSAMPLING <= count or rank == len(matrix) or count >= max_count:
                return vectors[:, :rank]
            extra_count = min(max(OVERSAMPLING, count // 3), max_count - count)
            matrix = np.concatenate([matrix, read_random_columns(extra_count)], axis=1)
