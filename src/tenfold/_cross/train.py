"""Cross approximation by a tensor train."""

import numpy as np

from tenfold._backend import HostArray
from tenfold._cross.skeleton import OVERSAMPLING, SweepSettings
from tenfold._linalg.maxvol import select_interpolation_rows
from tenfold._linalg.tt_svd import reverse_cores
from tenfold._models.ring import TensorRing

# The first sweep only looks for pivots, among this many indices of each mode. More find better
# ones, at more evaluations.
_COARSE_SIZE = 6
# In higher orders, a region that uniform samples miss has too few entries to matter.
_MAX_CONFIRMED_ORDER = 5


class TrainCross:
    """Sweeps go back and forth, each against the pivots of the one before.

    Core k interpolates the fibres f(pivots of the modes before k, :, columns), where the columns
    are the previous sweep's pivots of the modes after k, and random indices.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._modes = shape, list(range(len(shape)))[::-1]
        self.needs_confirmation = len(shape) <= _MAX_CONFIRMED_ORDER
        # For each bond in the coming sweep's order, the pivots of the modes after it, last first.
        self._pivots: list[HostArray] | None = None

    def count_max_evaluations(self, max_rank: int) -> int:
        column_count = max_rank + OVERSAMPLING
        sizes = self._shape if self._pivots else [n + min(n, _COARSE_SIZE) for n in self._shape]
        return column_count * (max(sizes[0], sizes[-1]) * 2 + max_rank * sum(sizes[1:-1]))

    def sweep(self, settings: SweepSettings) -> TensorRing:
        if self._pivots is None:
            coarse = [
                np.linspace(0, n - 1, min(n, _COARSE_SIZE)).round().astype(np.intp)
                for n in self._shape
            ]
            self._sweep_once(settings, coarse)
        return self._sweep_once(settings, [np.arange(size) for size in self._shape])

    def _sweep_once(self, settings: SweepSettings, mode_indices: list[HostArray]) -> TensorRing:
        modes, sampler = self._modes, settings.sampler
        left, cores, pivots = np.zeros((0, 1), np.intp), [], []
        for mode in modes[:-1]:
            indices = mode_indices[mode]
            basis = self._find_basis(settings, left, indices)
            rows, coefficients = select_interpolation_rows(basis)
            cores.append(coefficients.reshape(left.shape[1], len(indices), -1))
            left = np.concatenate(
                [left[:, rows // len(indices)], indices[None, rows % len(indices)]]
            )
            pivots.append(left)
        cores.append(sampler.read_block([left, mode_indices[modes[-1]][None]], modes)[:, :, None])
        self._modes, self._pivots = modes[::-1], pivots[::-1]
        dtype = np.result_type(*{core.dtype for core in cores})
        ordered = cores if modes[0] == 0 else reverse_cores(cores)
        return TensorRing.from_validated_arrays(
            [np.ascontiguousarray(core, dtype) for core in ordered]
        )

    def _find_basis(
        self, settings: SweepSettings, left: HostArray, indices: HostArray
    ) -> HostArray:
        """A basis for the fibres through the pivots `left`, at `indices` of the next mode."""
        position = len(left)
        later_modes = self._modes[:position:-1]
        order = [*self._modes[: position + 1], *later_modes]

        def read_columns(columns: HostArray) -> HostArray:
            block = settings.sampler.read_block([left, indices[None], columns], order)
            return block.reshape(-1, columns.shape[1])

        pivots = (
            self._pivots[position] if self._pivots else np.zeros((len(later_modes), 0), np.intp)
        )
        pivots = settings.extend_pivots(later_modes, pivots)
        # The rank is expected to be that of this bond's last sweep, or of the bond before it.
        count = max(pivots.shape[1], left.shape[1]) + OVERSAMPLING - pivots.shape[1]
        columns = np.concatenate([pivots, settings.draw_indices(later_modes, count)], axis=1)
        return settings.find_column_basis(
            read_columns(columns),
            lambda count: read_columns(settings.draw_indices(later_modes, count)),
        )
