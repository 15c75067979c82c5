"""Products of consecutive ring cores, and of their transfer matrices.

A core has shape (..., R_a, I, R_b). Leading axes are a batch of rings with equal bonds.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, reduce
from operator import matmul
from typing import Any

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, get_namespace, permute, reshape, take, to_contiguous


def permute_trailing(x: Array, axes: tuple[int, ...]) -> Array:
    """Permute the last len(`axes`) axes of x."""
    batch_ndim = x.ndim - len(axes)
    if batch_ndim:
        axes = (*range(batch_ndim), *(batch_ndim + axis for axis in axes))
    return permute(x, axes)


def rotate_left(items: Sequence[Any], start: int) -> list[Any]:
    """The items in cyclic order from position `start`."""
    return [*items[start:], *items[:start]]


def merge_cores(first: Array, second: Array) -> Array:
    """Two adjacent cores as one, of shape (R_a, I·J, R_c)."""
    *batch, left, _, bond = first.shape
    product = reshape(first, (*batch, -1, bond)) @ reshape(second, (*batch, bond, -1))
    return reshape(product, (*batch, left, -1, second.shape[-1]))


def as_matrix(core: Array) -> Array:
    """A core as X, of shape (I, R_a·R_b)."""
    return reshape(permute_trailing(core, (1, 0, 2)), (*core.shape[:-3], core.shape[-2], -1))


def as_core(matrix: Array, left_bond: int) -> Array:
    """The inverse of `as_matrix`."""
    return permute_trailing(reshape(matrix, (*matrix.shape[:-1], left_bond, -1)), (1, 0, 2))


def as_complement(core: Array) -> Array:
    """The merged rest of a ring as Z, of shape (I, R_a·R_b), so that the tensor is X Zᵀ."""
    return reshape(permute_trailing(core, (1, 2, 0)), (*core.shape[:-3], core.shape[-2], -1))


def multiply_slices(cores: Sequence[Array], columns: Sequence[Array]) -> Array:
    """For each entry, the product of the cores' slices at its indices: shape (m, R_a, R_b)."""
    return reduce(matmul, map(_gather_slices, cores, columns))


def _gather_slices(core: Array, indices: Array) -> Array:
    # Gathering from a permuted view copies all of it first.
    if core.shape[1] <= indices.shape[0]:
        return take(permute(core, (1, 0, 2)), indices)
    return to_contiguous(permute(take(core, indices, 1), (1, 0, 2)))


def as_transfer_matrix(gram: Array, left_bond: int) -> Array:
    """A core's Gram matrix Xᴴ X as its transfer matrix."""
    batch, right_bond = gram.shape[:-2], gram.shape[-1] // left_bond
    blocks = reshape(gram, (*batch, left_bond, right_bond, left_bond, right_bond))
    return reshape(permute_trailing(blocks, (0, 2, 1, 3)), (*batch, left_bond**2, right_bond**2))


def compute_transfer_matrix(first: Array, second: Array) -> Array:
    """Σ_i conj(first_i) ⊗ second_i."""
    (*batch, a, _, b), (c, _, d) = first.shape, second.shape[-3:]
    matrix = as_matrix(first)
    gram = adjoint(matrix) @ (matrix if second is first else as_matrix(second))
    blocks = permute_trailing(reshape(gram, (*batch, a, b, c, d)), (0, 2, 1, 3))
    return reshape(blocks, (*batch, a * c, b * d))


def as_normal_matrix(transfer: Array) -> Array:
    """A subchain's transfer matrix as H = Zᵀ conj(Z), for the core X that closes the ring."""
    *batch, row_count, column_count = transfer.shape
    right, left = math.isqrt(row_count), math.isqrt(column_count)
    blocks = permute_trailing(reshape(transfer, (*batch, right, right, left, left)), (3, 1, 2, 0))
    return reshape(blocks, (*batch, left * right, left * right))


class TransferProducts:
    """The Gram data of consecutive cores, from which sensitivity and normal equations follow.

    `transfer` is the product of the cores' transfer matrices. The product of `noise_factors` is
    the sum, over the cores, of that product with one core replaced by unit noise. They are
    computed on first use, since unpenalised updates do not need them.
    """

    def __init__(
        self, transfer: Array, compute_noise_factors: Callable[[], tuple[Array, Array]]
    ) -> None:
        self.transfer, self._compute_noise_factors = transfer, compute_noise_factors

    @classmethod
    def from_core(cls, core: Array, size: int) -> "TransferProducts":
        def compute_noise_factors() -> tuple[Array, Array]:
            *batch, left, _, right = core.shape
            heads = size * reshape(backend.get_cached_identity(left, core), (-1, 1))
            tails = reshape(backend.get_cached_identity(right, core), (1, -1))
            if not batch:
                return heads, tails
            broadcast = get_namespace(core).broadcast_to
            return broadcast(heads, (*batch, left**2, 1)), broadcast(tails, (*batch, 1, right**2))

        return cls(compute_transfer_matrix(core, core), compute_noise_factors)

    @cached_property
    def noise_factors(self) -> tuple[Array, Array]:
        return self._compute_noise_factors()

    def concatenate(self, other: "TransferProducts") -> "TransferProducts":
        """The products of these cores followed by `other`'s."""

        def compute_noise_factors() -> tuple[Array, Array]:
            (heads, tails), (other_heads, other_tails) = self.noise_factors, other.noise_factors
            concat = get_namespace(heads).concat
            return (
                concat([heads, self.transfer @ other_heads], axis=-1),
                concat([tails @ other.transfer, other_tails], axis=-2),
            )

        return TransferProducts(self.transfer @ other.transfer, compute_noise_factors)

    def compute_ring_norms(self, other: "TransferProducts") -> tuple[Array, Array]:
        """The squared norm and the sensitivity of the ring of these cores and `other`'s."""
        (heads, tails), (other_heads, other_tails) = self.noise_factors, other.noise_factors
        sensitivity = _compute_product_trace(tails @ other.transfer, heads)
        sensitivity = sensitivity + _compute_product_trace(other_tails @ self.transfer, other_heads)
        return _compute_product_trace(self.transfer, other.transfer), sensitivity


def _compute_product_trace(first: Array, second: Array) -> Array:
    """Re tr(first · second)."""
    return backend.real(get_namespace(first).sum(first * second.mT, axis=(-2, -1)))


class CoreTree:
    """Consecutive cores as a binary tree, whose products are computed on first use.

    `sizes` are the mode sizes that sensitivity counts, which exceed the cores' own where a ring
    is fitted to a projected tensor.
    """

    def __init__(self, cores: Sequence[Array], sizes: Sequence[int]) -> None:
        self.cores, self.sizes = tuple(cores), tuple(sizes)

    @classmethod
    def from_halves(cls, first: "CoreTree", second: "CoreTree") -> "CoreTree":
        tree = cls(first.cores + second.cores, first.sizes + second.sizes)
        tree.halves = first, second
        return tree

    @cached_property
    def halves(self) -> tuple["CoreTree", "CoreTree"]:
        middle = find_balanced_split(tuple([core.shape[-2] for core in self.cores]))
        return (
            CoreTree(self.cores[:middle], self.sizes[:middle]),
            CoreTree(self.cores[middle:], self.sizes[middle:]),
        )

    @cached_property
    def merged(self) -> Array:
        if len(self.cores) == 1:
            return self.cores[0]
        return merge_cores(self.halves[0].merged, self.halves[1].merged)

    @cached_property
    def products(self) -> TransferProducts:
        if len(self.cores) == 1:
            return TransferProducts.from_core(self.cores[0], self.sizes[0])
        return self.halves[0].products.concatenate(self.halves[1].products)


@lru_cache(maxsize=1024)
def find_balanced_split(lengths: tuple[int, ...]) -> int:
    """The index that splits `lengths` into two parts with the least sum of products."""
    return min(
        range(1, len(lengths)), key=lambda k: math.prod(lengths[:k]) + math.prod(lengths[k:])
    )
