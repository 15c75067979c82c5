"""Evaluation of a Tucker tensor at a fixed list of indices, and the adjoint of that map."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import (
    Array,
    HostArray,
    conj,
    get_block_size,
    get_namespace,
    invert_permutation,
    iter_slices,
    permute,
    reshape,
    scatter_add,
    take,
)
from tenfold._linalg.entries import (
    compute_entry_values,
    compute_row_kronecker,
    contract_all_modes,
    contract_first_mode,
    contract_last_mode,
    gather_factor_rows,
    scatter_to_dense,
)
from tenfold._linalg.mode_products import expand_core
from tenfold._models.tucker import Tucker
from tenfold.riemann._projection import Pullback, compute_dense_pullback
from tenfold.riemann._tangent import Dual, TangentVector

# Most tensor entries per observed entry for `DenseSampling`: trades memory for speed.
_MAX_DENSE_RATIO = 64


class Entries(NamedTuple):
    """A sparse tensor: `values` at an (m, order) array of `indices`, and zero elsewhere."""

    indices: Any
    values: Any


class Sampling(ABC):
    """The linear map from a tensor to its values at a list of indices."""

    @abstractmethod
    def compute_values(self, point: Tucker) -> Array: ...

    @abstractmethod
    def compute_tangent_values(self, vector: TangentVector) -> Array: ...

    @abstractmethod
    def compute_pullback(self, point: Tucker, weights: Array) -> Pullback:
        """The derivatives of Re⟨weights, compute_values(point)⟩."""


def is_dense_cheaper(count: int, shape: Sequence[int], rank: Sequence[int]) -> bool:
    """Compare the estimated nanoseconds of both samplings, which memory traffic dominates."""
    size = math.prod(shape)
    sparse = count * (4 * sum(rank) + 1.5 * math.prod(rank) / rank[0] + 0.1 * math.prod(rank))
    return size <= _MAX_DENSE_RATIO * count and size * (3 + 0.1 * min(rank)) + 6 * count < sparse


def create_sampling(indices: HostArray, point: Tucker, has_repeats: bool = False) -> Sampling:
    """The map to the values at (m, order) `indices`, for points of this shape and rank.

    The indices must be distinct unless `has_repeats` is set.
    """
    if is_dense_cheaper(len(indices), point.shape, point.rank):
        return DenseSampling(indices, point, has_repeats)
    return SparseSampling(indices, point)


class SparseSampling(Sampling):
    """Works entry by entry, in chunks; time and memory follow the number of entries."""

    def __init__(self, indices: HostArray, point: Tucker) -> None:
        self._count = len(indices)
        self._columns = [
            backend.to_device_of(np.ascontiguousarray(c), point.core) for c in indices.T
        ]

    def _iter_chunks(self, point: Tucker) -> Iterator[slice]:
        return iter_slices(
            self._count,
            max(
                get_block_size(point.core) // 2 // max(math.prod(point.rank[1:]), point.rank[0]),
                256,
            ),
        )

    def _gather_rows(self, factors: Sequence[Array], chunk: slice) -> list[Array]:
        return [
            gather_factor_rows(u, c[chunk]) for u, c in zip(factors, self._columns, strict=True)
        ]

    def compute_values(self, point: Tucker) -> Array:
        core, factors = point.to_tensorly()
        parts = [
            compute_entry_values(core, self._gather_rows(factors, chunk))
            for chunk in self._iter_chunks(point)
        ]
        return get_namespace(core).concat(parts)

    def compute_tangent_values(self, vector: TangentVector) -> Array:
        point = vector.point
        core, factors = point.to_tensorly()
        pairs = zip(vector.factors, factors, strict=True)
        directions = [0 * factor if d is None else d for d, factor in pairs]
        matrix, matrix_derivative = (
            reshape(g, (core.shape[0], -1)).mT for g in (core, vector.core)
        )
        parts = []
        for chunk in self._iter_chunks(point):
            rows, direction_rows = (
                self._gather_rows(factors, chunk),
                self._gather_rows(directions, chunk),
            )
            value, derivative = (
                matrix @ rows[0],
                matrix_derivative @ rows[0] + matrix @ direction_rows[0],
            )
            for row, direction_row in zip(rows[1:], direction_rows[1:], strict=True):
                derivative = contract_first_mode(derivative, row) + contract_first_mode(
                    value, direction_row
                )
                value = contract_first_mode(value, row)
            parts.append(contract_all_modes(derivative, []))
        return get_namespace(core).concat(parts)

    def compute_pullback(self, point: Tucker, weights: Array) -> Pullback:
        core, factors = point.to_tensorly()
        xp, factors = get_namespace(core), [conj(factor) for factor in factors]
        matrix = conj(reshape(core, (core.shape[0], -1)))
        d_core, sums = 0 * matrix, [backend.create_zeros(u.shape[::-1], u) for u in factors]
        pending: list[list[Array]] = []
        start = 0
        for chunk in self._iter_chunks(point):
            first, *others = self._gather_rows(factors, chunk)
            weighted, outer = weights[chunk] * first, compute_row_kronecker(others)
            d_core = d_core + weighted @ outer.mT
            pending.append(
                [
                    weights[chunk] * (matrix @ outer),
                    *_contract_leaving_one_out(matrix.mT @ weighted, others),
                ]
            )
            # A scatter costs a mode's length, so chunks are buffered until they exceed that length.
            if chunk.stop - start >= 2 * max(point.shape) or chunk.stop == self._count:
                for mode, parts in enumerate(zip(*pending, strict=True)):
                    values = parts[0] if len(parts) == 1 else xp.concat(parts, axis=1)
                    indices = self._columns[mode][start : chunk.stop]
                    sums[mode] = sums[mode] + scatter_add(
                        values, indices, point.shape[mode], axis=1
                    )
                pending, start = [], chunk.stop
        pairs = zip(sums, point.factors, strict=True)
        return reshape(d_core, core.shape), [None if u is None else d.mT for d, u in pairs]


def _contract_leaving_one_out(partial: Array, rows: Sequence[Array]) -> list[Array]:
    """For each mode of `partial`, its contraction with the rows of all the other modes."""
    results = []
    for mode, mode_rows in enumerate(rows):
        result = partial
        for later in reversed(rows[mode + 1 :]):
            result = contract_last_mode(result, later)
        results.append(result)
        if mode + 1 < len(rows):
            partial = contract_first_mode(partial, mode_rows)
    return results


class DenseSampling(Sampling):
    """Goes through the full tensor, multiplying it only along the mode that shrinks it most."""

    def __init__(self, indices: HostArray, point: Tucker, has_repeats: bool) -> None:
        self._scatter = scatter_add if has_repeats else scatter_to_dense
        self._mode = min(range(point.ndim), key=lambda k: (point.rank[k] + 8) / point.shape[k])
        self._order = [self._mode, *(k for k in range(point.ndim) if k != self._mode)]
        self._shape = [point.shape[k] for k in self._order]
        flat = np.ravel_multi_index(tuple(indices[:, k] for k in self._order), self._shape)
        self._flat = backend.to_device_of(flat, point.core)

    def _get_other_factors(self, point: Tucker) -> list[Array | None]:
        return [None if k == self._mode else u for k, u in enumerate(point.factors)]

    def _unfold_tensor(self, x: Array) -> Array:
        return reshape(permute(x, self._order), (x.shape[self._mode], -1))

    def _sample_product(self, factor: Array, right_matrix: Array) -> Array:
        return take(reshape(factor @ right_matrix, (-1,)), self._flat)

    def compute_values(self, point: Tucker) -> Array:
        right_matrix = self._unfold_tensor(expand_core(point.core, self._get_other_factors(point)))
        return self._sample_product(point.get_factor(self._mode), right_matrix)

    def compute_tangent_values(self, vector: TangentVector) -> Array:
        point, pairs = vector.point, vector.get_factor_pairs()
        xp = get_namespace(point.core)
        dual = Dual(point.core, vector.core).multiply_modes(
            pairs, [k for k in pairs if k != self._mode]
        )
        if self._mode not in pairs:
            return take(reshape(self._unfold_tensor(dual.derivative), (-1,)), self._flat)
        right_matrix = xp.concat(
            [self._unfold_tensor(dual.derivative), self._unfold_tensor(dual.value)], axis=0
        )
        return self._sample_product(xp.concat(pairs[self._mode], axis=1), right_matrix)

    def compute_pullback(self, point: Tucker, weights: Array) -> Pullback:
        y = reshape(
            self._scatter(weights, self._flat, math.prod(self._shape)), (self._shape[0], -1)
        )
        factor, others = point.get_factor(self._mode), self._get_other_factors(point)
        reduced = reshape(backend.adjoint(factor) @ y, (-1, *self._shape[1:]))
        d_core, d_factors = compute_dense_pullback(
            permute(reduced, invert_permutation(self._order)), point.core, others
        )
        if point.factors[self._mode] is not None:
            d_factors[self._mode] = y @ backend.adjoint(
                self._unfold_tensor(expand_core(point.core, others))
            )
        return d_core, d_factors
