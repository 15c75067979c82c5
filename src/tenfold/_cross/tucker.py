"""Cross approximation by a Tucker model, whose modes may share factors."""

import math
from collections.abc import Sequence

import numpy as np

from tenfold._backend import HostArray, unfold
from tenfold._cross.skeleton import OVERSAMPLING, SweepSettings
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.maxvol import select_interpolation_rows
from tenfold._models.tucker import Tucker


class TuckerCross:
    """Each factor interpolates fibres of its modes, and the core is f at the factors' pivots.

    The fibres are random ones, and those through the core's own pivot fibres in the sweep before.
    """

    needs_confirmation = True

    def __init__(self, shape: tuple[int, ...], groups: Sequence[Group]) -> None:
        self._shape, self._groups = shape, groups
        # For each mode, the indices in the other modes of its pivot fibres.
        # Singularities tend to lie in corners, so the first sweep has the first and last fibre.
        corners = np.outer(np.array(shape) - 1, [0, 1])
        self._fibres = [np.delete(corners, mode, axis=0) for mode in range(len(shape))]

    def count_max_evaluations(self, max_rank: int) -> int:
        fibre_entries = (max_rank + OVERSAMPLING) * sum(self._shape)
        return fibre_entries + math.prod(min(size, max_rank) for size in self._shape)

    def sweep(self, settings: SweepSettings) -> Tucker:
        rows, bases, order = {}, {}, len(self._shape)
        for group in self._groups:
            rows[group], bases[group] = select_interpolation_rows(self._find_basis(settings, group))
        pivots: list[HostArray] = list_per_mode(rows, order)  # type: ignore[assignment]
        core = settings.sampler.read_block([indices[None] for indices in pivots])
        for mode in range(order):
            others = [indices for other, indices in enumerate(pivots) if other != mode]
            row_basis = np.linalg.qr(unfold(core, mode).T)[0]
            columns = np.unravel_index(
                select_interpolation_rows(row_basis)[0], list(map(len, others))
            )
            self._fibres[mode] = np.stack(list(map(np.take, others, columns)))
        dtype = np.result_type(core, *bases.values())
        return Tucker.from_validated_arrays(core, bases).map_arrays(
            lambda array: np.ascontiguousarray(array, dtype)
        )

    def _find_basis(self, settings: SweepSettings, group: Group) -> HostArray:
        def read_fibres(mode: int, random_count: int, with_pivots: bool = False) -> HostArray:
            others = [other for other in range(len(self._shape)) if other != mode]
            fibres = settings.draw_indices(others, random_count)
            if with_pivots:
                pivots = settings.extend_pivots(others, self._fibres[mode])
                fibres = np.concatenate([pivots, fibres], axis=1)
            return settings.sampler.read_block(
                [np.arange(self._shape[mode])[None], fibres], [mode, *others]
            )

        def read_random_fibres(count: int) -> HostArray:
            parts = [read_fibres(k, -(-count // len(group))) for k in group]
            return np.concatenate(parts, axis=1)

        parts = [read_fibres(k, OVERSAMPLING, with_pivots=True) for k in group]
        return settings.find_column_basis(np.concatenate(parts, axis=1), read_random_fibres)
