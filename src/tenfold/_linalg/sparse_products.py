"""Products of a sparse tensor with dense factors, and the subspaces that follow from them."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, HostArray, adjoint, conj, permute, reshape
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.hosvd import Truncation, complete_basis
from tenfold._linalg.khatri_rao import compute_khatri_rao
from tenfold._linalg.matrix import compute_eigh, orthonormalize_columns
from tenfold._linalg.mode_products import multiply_modes
from tenfold._linalg.segments import SegmentedEntries
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace
from tenfold._utils.memory import check_memory_available

# The start takes this many steps of subspace iteration, with this many extra columns. More give a
# better start for the same cost as a sweep each.
_POWER_STEP_COUNT, _OVERSAMPLING = 3, 6
# Bytes held per entry of a mode's projection: the segments' sums, their total, and a copy.
_PROJECTION_BYTES = 48


class SparseProjector:
    """Multiplies a sparse tensor by the adjoints of dense factors."""

    def __init__(self, indices: HostArray, values: Array, shape: Sequence[int]) -> None:
        self._indices, self.values, self._shape = indices, values, tuple(shape)
        self._segments: dict[int, SegmentedEntries] = {}

    def get_segments(self, mode: int) -> SegmentedEntries:
        """Return the entries sorted by `mode`, which are built on first use."""
        if mode not in self._segments:
            self._segments[mode] = SegmentedEntries(self._indices, self.values, self._shape, mode)
        return self._segments[mode]

    def project(self, factors: Sequence[Array | None]) -> Array:
        """Return the dense product; None leaves a mode as it is."""
        shape, order = self._shape, len(factors)
        # The longest mode without a factor indexes the rows; other such modes take an identity.
        mode = max(range(order), key=lambda k: (factors[k] is None, shape[k]))
        others = [other for other in range(order) if other != mode]
        widths = [shape[k] if (u := factors[k]) is None else u.shape[1] for k in others]
        check_memory_available(
            f"the product of a sparse tensor with factors of ranks {tuple(widths)}",
            _PROJECTION_BYTES * shape[mode] * math.prod(widths),
            backend.is_on_accelerator(self.values),
        )
        tables = {
            k: backend.create_identity(shape[k], self.values) if u is None else conj(u)
            for k, u in enumerate(factors)
            if k != mode
        }

        def reduce_segments(values: Array, rows: list[Array]) -> Array:
            split = len(rows) // 2
            left = compute_khatri_rao([values.mT, *rows[:split]])
            return reshape(left.mT @ compute_khatri_rao(rows[split:]), (values.shape[0], -1))

        row_width = math.prod(widths) // widths[0] + sum(widths)
        sums = self.get_segments(mode).sum_over_slices(tables, row_width, reduce_segments)
        product = reshape(sums.mT, (shape[mode], *widths))
        product = permute(product, backend.invert_permutation([mode, *others]))
        factor = factors[mode]
        return product if factor is None else multiply_modes(product, {mode: adjoint(factor)})

    def run_hooi_sweep(self, bases: Mapping[Group, Array]) -> Truncation:
        """Return the projection after replacing each basis by the best for the other ones."""
        bases = dict(bases)
        for group, basis in bases.items():
            factors, rank = list_per_mode(bases, len(self._shape)), basis.shape[1]
            blocks = [(self.project([*factors[:k], None, *factors[k + 1 :]]), k) for k in group]
            leading = find_leading_subspace(blocks, TruncationRule(rank)).basis
            bases[group] = complete_basis(leading, rank)
        if len(group) > 1:
            return Truncation(self.project(list_per_mode(bases, len(self._shape))), bases)
        return Truncation(multiply_modes(blocks[0][0], {group[0]: adjoint(bases[group])}), bases)

    def find_leading_basis(self, group: Group, rank: int, generator: Generator) -> Array:
        """Return about the leading left singular vectors of the group's unfoldings side by side."""
        indices, shape, unfoldings = self._indices, self._shape, []
        size = shape[group[0]]
        for mode in group:
            keys = backend.compute_index_keys(
                np.delete(indices, mode, 1), np.delete(shape, mode).tolist()
            )
            distinct_keys, fibres = np.unique(keys, return_inverse=True)
            pairs, matrix_shape = np.stack([indices[:, mode], fibres]).T, (size, len(distinct_keys))
            unfoldings.append(
                (
                    SegmentedEntries(pairs, self.values, matrix_shape, 0),
                    SegmentedEntries(pairs, conj(self.values), matrix_shape, 1),
                )
            )
        width = min(rank + _OVERSAMPLING, size)
        image = backend.draw_gaussian(generator, (size, width), self.values)
        for _ in range(_POWER_STEP_COUNT):
            basis = orthonormalize_columns(image)
            products = (
                _multiply_table(m, _multiply_table(m_adjoint, basis)) for m, m_adjoint in unfoldings
            )
            image = reduce(add, products)
        rotation = compute_eigh(adjoint(basis) @ image)[1][:, :rank]
        return orthonormalize_columns(image @ rotation)


def _multiply_table(matrix: SegmentedEntries, table: Array) -> Array:
    return matrix.sum_over_slices(
        {0: table, 1: table}, table.shape[1], lambda v, rows: (v @ rows[0])[:, 0, :]
    ).mT
