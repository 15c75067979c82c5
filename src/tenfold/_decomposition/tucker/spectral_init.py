"""New factor directions from the values at the observed entries."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import (
    Array,
    Generator,
    HostArray,
    adjoint,
    compute_index_keys,
    conj,
    draw_gaussian,
    get_namespace,
    reshape,
    scatter_add,
    take,
)
from tenfold._data.observed import ObservedEntries
from tenfold._linalg.entries import gather_factor_rows
from tenfold._linalg.groups import Group
from tenfold._linalg.matrix import compute_eigh, orthonormalize_columns
from tenfold._linalg.reductions import compute_gram, compute_squared_norm

# Subspace iterations and extra columns for a sparse unfolding: both trade time for accuracy.
_ITERATION_COUNT, _OVERSAMPLING = 8, 5
# Observed fraction from which a dense Gram matrix is faster than sparse products.
_MIN_DENSE_FRACTION = 0.03

Operator = Callable[[Array], Array]


class SpectralInitializer:
    """The leading eigenvectors of Σ M Mᴴ over a group's sparse unfoldings M.

    Sampling inflates the diagonal of M Mᴴ by 1/p relative to the rest, at the observed
    fraction p, so the diagonal is scaled down.
    """

    def __init__(self, entries: ObservedEntries, generator: Generator) -> None:
        self._entries, self._generator = entries, generator
        self._fibres: dict[int, tuple[Any, ...]] = {}

    def find_directions(
        self, values: Array, bases: dict[Group, Array], counts: dict[Group, int], clip: float
    ) -> dict[Group, Array]:
        """For each group, `counts` orthonormal columns that are orthogonal to its `bases`.

        Values are clipped at `clip` times their root mean square, so that a few large ones cannot
        dominate a direction.
        """
        xp, entries = get_namespace(values), self._entries
        limit = clip * math.sqrt(compute_squared_norm(values) / entries.count)
        values = values / xp.clip(xp.abs(values) / (limit or 1.0), min=1.0) / (limit or 1.0)
        dense = None
        if entries.observed_fraction >= _MIN_DENSE_FRACTION and max(
            entries.shape
        ) ** 2 <= 4 * math.prod(entries.shape):
            flat = backend.to_device_of(
                np.ravel_multi_index(tuple(entries.indices.T), entries.shape), values
            )
            dense = reshape(scatter_add(values, flat, math.prod(entries.shape)), entries.shape)
        directions = {}
        for group, count in counts.items():
            operators = [
                self._create_sparse_operator(values, k)
                if dense is None
                else self._create_dense_operator(dense, k)
                for k in group
            ]
            directions[group] = self._find_leading_vectors(operators, bases[group], count)
        return directions

    def _find_leading_vectors(
        self, operators: list[Operator], excluded: Array, count: int
    ) -> Array:
        xp = get_namespace(excluded)
        length, rank = excluded.shape

        def orthonormalize_complement(columns: Array) -> Array:
            return orthonormalize_columns(xp.concat([excluded, columns], axis=1))[:, rank:]

        def apply_operator(basis: Array) -> Array:
            return reduce(add, (operator(basis) for operator in operators))

        basis = orthonormalize_complement(
            draw_gaussian(
                self._generator, (length, min(count + _OVERSAMPLING, length - rank)), excluded
            )
        )
        for _ in range(_ITERATION_COUNT):
            image = apply_operator(basis)
            # Without a shift, negative eigenvalues would compete with the leading ones.
            shift = 0.3 * math.sqrt(compute_squared_norm(image) / image.shape[1]) or 1.0
            basis = orthonormalize_complement(image + shift * basis)
        return basis @ compute_eigh(adjoint(basis) @ apply_operator(basis))[1][:, :count]

    def _create_dense_operator(self, x: Array, mode: int) -> Operator:
        gram = compute_gram(x, mode)
        return (
            gram
            * (
                1
                - max(1 - self._entries.observed_fraction, 0)
                * backend.create_identity(gram.shape[0], gram)
            )
        ).__matmul__

    def _create_sparse_operator(self, values: Array, mode: int) -> Operator:
        if mode not in self._fibres:
            entry_rows, fibres, count = _find_shared_fibres(
                self._entries.indices, self._entries.shape, mode
            )
            arrays = entry_rows, self._entries.indices[entry_rows, mode], fibres
            self._fibres[mode] = (*(backend.to_device_of(array, values) for array in arrays), count)
        entry_rows, rows, fibres, count = self._fibres[mode]
        values = take(values, entry_rows)

        def apply_operator(basis: Array) -> Array:
            if not count:
                return 0 * basis
            terms = conj(values) * gather_factor_rows(basis, rows)
            other_terms = take(scatter_add(terms, fibres, count, axis=1), fibres, 1) - terms
            return scatter_add(values * other_terms, rows, basis.shape[0], axis=1).mT

        return apply_operator


def _find_shared_fibres(
    indices: HostArray, shape: tuple[int, ...], mode: int
) -> tuple[HostArray, HostArray, int]:
    """The entries that share their fibre along `mode` with another, and those fibres' indices."""
    keys = compute_index_keys(np.delete(indices, mode, axis=1), shape[:mode] + shape[mode + 1 :])
    _, fibres, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    entries = np.flatnonzero(sizes[fibres] > 1)
    fibre_indices = np.cumsum(sizes > 1)
    return entries, fibre_indices[fibres[entries]] - 1, int(fibre_indices[-1])
