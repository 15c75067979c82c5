"""Khatri–Rao products and their contraction with a dense tensor.

Factors are stored transposed and batched, with shape (batch, rank, size).
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from tenfold._backend import Array, get_block_size, get_namespace, iter_slices, real, reshape


def compute_khatri_rao(factors: Sequence[Array]) -> Array:
    """Return each component's Kronecker product, with shape (batch, rank, product of sizes)."""
    product = factors[0]
    for factor in factors[1:]:
        product = reshape(product[..., None] * factor[..., None, :], (*factor.shape[:-1], -1))
    return product


def find_balanced_split(shape: Sequence[int]) -> int:
    """Return the number of leading modes for which the matricization is closest to square."""
    return min(range(1, len(shape)), key=lambda k: math.prod(shape[:k]) + math.prod(shape[k:]))


def iter_mttkrp(x: Array, factors: Sequence[Array], first_mode: int = 0) -> Iterator[Array]:
    """Yield, from `first_mode` on, `x` contracted with every other factor, per component.

    This is the matricized tensor times Khatri–Rao product (MTTKRP), on a dimension tree that reads
    `x` twice for all modes. `factors` is read lazily: the caller may replace the factor of the mode
    just yielded, and later modes use the replacement. Nothing is conjugated.
    """
    split = find_balanced_split(x.shape)
    matrix = reshape(x, (math.prod(x.shape[:split]), -1))
    batch_size, rank, _ = factors[0].shape
    for first, stop, others, operand in (
        (0, split, slice(split, None), matrix.mT),
        (split, x.ndim, slice(split), matrix),
    ):
        if stop <= first_mode:
            continue
        product = reshape(compute_khatri_rao(factors[others]), (batch_size * rank, -1))
        partial = reshape(product @ operand, (batch_size, rank, -1))
        del product
        skipped_count = max(first_mode - first, 0)
        yield from islice(_iter_subtree(partial, factors, first, stop), skipped_count, None)


def _iter_subtree(
    partial: Array, factors: Sequence[Array], first: int, stop: int
) -> Iterator[Array]:
    if stop - first == 1:
        yield partial
        return
    middle = (first + stop) // 2
    trailing = compute_khatri_rao(factors[middle:stop])
    partial = reshape(partial, (*partial.shape[:2], -1, trailing.shape[2]))
    yield from _iter_subtree((partial @ trailing[..., None])[..., 0], factors, first, middle)
    leading = compute_khatri_rao(factors[first:middle])
    yield from _iter_subtree((leading[..., None, :] @ partial)[..., 0, :], factors, middle, stop)


def compute_squared_residuals(
    x: Array, factors: Sequence[Array], weights: Array | None = None
) -> Array:
    """Return Σ weights · |x − model|² per batch element, by subtracting blocks of entries."""
    xp, split = get_namespace(x), find_balanced_split(x.shape)
    left, right = compute_khatri_rao(factors[:split]).mT, compute_khatri_rao(factors[split:])
    matrix_shape = (left.shape[1], right.shape[2])
    matrix = reshape(x, matrix_shape)
    block_sums = []
    for rows in iter_slices(left.shape[1], get_block_size(x) // (right.shape[0] * right.shape[2])):
        residual = weighted = left[:, rows, :] @ right - matrix[rows, :]
        if weights is not None:
            weighted = residual * reshape(weights, matrix_shape)[rows, :]
        block_sums.append(xp.sum(real(xp.vecdot(residual, weighted)), axis=1))
    return block_sums[0] if len(block_sums) == 1 else xp.sum(xp.stack(block_sums), axis=0)
