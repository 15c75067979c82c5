"""Orthonormal bases of one mode: local cosines, and quantized HOSVD factors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tenfold._backend import (
    Array,
    HostArray,
    asarray_like,
    get_namespace,
    permute,
    reshape,
    reshape_to_3d,
    to_contiguous,
)
from tenfold._linalg.mode_products import multiply_mode

# The longest block of cosines, and so the longest mode with a factor. Up to this length, a lapped
# basis is also faster as one dense matrix than block by block.
MAX_BLOCK_LENGTH = 512
_PYRAMID_BLOCK_LENGTH = 4


@lru_cache(maxsize=32)
def _build_cosines(length: int, is_last_block: bool = True) -> HostArray:
    """The DCT-II matrix for a mode's last block, and DCT-IV for the others. Rows are functions."""
    frequencies = np.arange(length) + (0.0 if is_last_block else 0.5)
    matrix = np.cos(np.outer(frequencies, np.arange(length) + 0.5) * (np.pi / length))
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def compute_reflection_normal(vector: HostArray, index: int) -> HostArray:
    """The unit normal of the Householder reflection that maps `vector` to a multiple of e_index."""
    normal = vector.astype(np.float64)
    normal[index] += math.copysign(math.sqrt(normal @ normal) or 1.0, normal[index])
    return normal / math.sqrt(normal @ normal)


def _apply_reflections(vectors: HostArray, matrix: HostArray) -> HostArray:
    """H_r ⋯ H_1 `matrix`, where H_j is the reflection for row j of `vectors` and index j.

    The product is orthogonal and well conditioned for any `vectors`, so that quantizing them
    costs coding gain and adds no error.
    """
    normals = np.array([compute_reflection_normal(row, j) for j, row in enumerate(vectors)])
    triangle = np.tril(normals @ normals.T) - np.eye(len(normals)) / 2
    return matrix - normals.T @ np.linalg.solve(triangle, normals @ matrix)


@dataclass(frozen=True, eq=False)
class Basis:
    """Lapped cosines on `block_count` blocks of nearly equal length, the longer ones first.

    Coefficient f · block_count + p has frequency f in block p. One block gives the DCT, which
    the integer Householder vectors in `reflections` rotate into an HOSVD factor.
    """

    length: int
    block_count: int = 1
    reflections: HostArray | None = None

    @property
    def frequency_count(self) -> int:
        return -(-self.length // self.block_count)

    @cached_property
    def matrix(self) -> HostArray:
        """One row for each coefficient. A shorter block has a zero row at the top frequency."""
        if self.block_count > 1:
            return _build_lapped_matrix(self.length, self.block_count)
        cosines = _build_cosines(self.length)
        return (
            cosines if self.reflections is None else _apply_reflections(self.reflections, cosines)
        )

    def analyze(self, x: Array, mode: int) -> Array:
        """The coefficients of x along `mode`."""
        if self.length <= MAX_BLOCK_LENGTH:
            return multiply_mode(x, asarray_like(self.matrix, x), mode)
        return _analyze_blocks(x, mode, self.block_count)

    def synthesize(self, coefficients: Array, mode: int) -> Array:
        """The inverse of `analyze`. Frequencies past the end of `coefficients` are zero."""
        if self.length <= MAX_BLOCK_LENGTH:
            rows = self.matrix[: coefficients.shape[mode]]
            return multiply_mode(coefficients, asarray_like(rows.T, coefficients), mode)
        return _synthesize_blocks(coefficients, mode, self.length, self.block_count)


@lru_cache(maxsize=48)
def _build_lapped_matrix(length: int, block_count: int) -> HostArray:
    return np.ascontiguousarray(_analyze_blocks(np.eye(length), 0, block_count))


def _get_block_starts(length: int, block_count: int) -> HostArray:
    size, longer_count = divmod(length, block_count)
    return np.arange(block_count) * size + np.minimum(np.arange(block_count), longer_count)


def _list_block_groups(length: int, block_count: int) -> list[tuple[slice, slice, HostArray]]:
    """The entries, blocks and cosines of the longer blocks, the shorter ones and the last."""
    size, longer_count = divmod(length, block_count)
    groups, entry, block = [], 0, 0
    for count, cosines in (
        (longer_count, _build_cosines(size + 1, False)),
        (block_count - longer_count - 1, _build_cosines(size, False)),
        (1, _build_cosines(size)),
    ):
        if count:
            entries = slice(entry, entry := entry + count * len(cosines))
            groups.append((entries, slice(block, block := block + count), cosines))
    return groups


def _fold_boundaries(x: Array, block_count: int, direction: int) -> Array:
    """Rotate the pairs of entries that mirror each other across a block boundary, on axis 1."""
    left, length, right = x.shape
    size, longer_count = divmod(length, block_count)
    half, offsets = size // 2, np.arange(size // 2)
    after, before = half + offsets, half - 1 - offsets
    angles = np.pi / 4 * (1 + (offsets + 0.5) / max(half, 1))
    rotation = np.eye(size + 1)
    rotation[after, after] = rotation[before, before] = np.sin(angles)
    rotation[after, before] = direction * np.cos(angles)
    rotation[before, after] = -rotation[after, before]
    # Every block but the first, moved back by half a block, holds one boundary's pairs.
    start = size + (longer_count > 0) - half
    parts = [x[:, :start, :]]
    for count, width in (longer_count - 1, size + 1), (block_count - max(longer_count, 1), size):
        if count > 0:
            entries = slice(start, start := start + count * width)
            blocks = to_contiguous(reshape(x[:, entries, :], (left, count, width, right)))
            rotated = multiply_mode(blocks, asarray_like(rotation[:width, :width], x), 2)
            parts.append(reshape(rotated, (left, -1, right)))
    return get_namespace(x).concat([*parts, x[:, start:, :]] if half else parts, axis=1)


def _analyze_blocks(x: Array, mode: int, block_count: int) -> Array:
    folded = _fold_boundaries(reshape_to_3d(x, mode), block_count, 1)
    left, length, right = folded.shape
    frequency_count, parts = -(-length // block_count), []
    for entries, _, cosines in _list_block_groups(length, block_count):
        padded = np.zeros((frequency_count, len(cosines)))
        padded[: len(cosines)] = cosines
        blocks = reshape(folded[:, entries, :], (left, -1, len(cosines), right))
        parts.append(permute(multiply_mode(blocks, asarray_like(padded, x), 2), (0, 2, 1, 3)))
    shape = (*x.shape[:mode], -1, *x.shape[mode + 1 :])
    return reshape(get_namespace(x).concat(parts, axis=2), shape)


def _synthesize_blocks(x: Array, mode: int, length: int, block_count: int) -> Array:
    left, right = math.prod(x.shape[:mode]), math.prod(x.shape[mode + 1 :])
    coefficients, parts = permute(reshape(x, (left, -1, block_count, right)), (0, 2, 1, 3)), []
    for _, blocks, cosines in _list_block_groups(length, block_count):
        rows = cosines[: coefficients.shape[2]]
        part = to_contiguous(coefficients[:, blocks, : len(rows), :])
        parts.append(reshape(multiply_mode(part, asarray_like(rows.T, x), 2), (left, -1, right)))
    unfolded = _fold_boundaries(get_namespace(x).concat(parts, axis=1), block_count, -1)
    return reshape(unfolded, (*x.shape[:mode], length, *x.shape[mode + 1 :]))


def transform_pyramid(x: HostArray, axes: Sequence[int], inverse: bool) -> HostArray:
    """An orthonormal multilevel transform that leaves each coefficient near its entries.

    One level is a lapped transform on short blocks, with frequency f stored at offset f of its
    block. The next level transforms the entries that start a block along every axis.
    """
    counts = {axis: x.shape[axis] // _PYRAMID_BLOCK_LENGTH for axis in axes}
    bases = {axis: Basis(x.shape[axis], count) for axis, count in counts.items() if count}
    if not bases:
        return x
    starts = [_get_block_starts(size, counts.get(k) or size) for k, size in enumerate(x.shape)]
    x, means = x.copy(), np.ix_(*starts)
    if inverse:
        x[means] = transform_pyramid(x[means], axes, inverse)
    for axis, basis in bases.items():
        blocks = np.repeat(np.arange(basis.block_count), np.diff(starts[axis], append=basis.length))
        layout = (np.arange(basis.length) - starts[axis][blocks]) * basis.block_count + blocks
        if inverse:
            slices = x.swapaxes(0, axis)
            padded = np.zeros(
                (basis.frequency_count * basis.block_count, *slices.shape[1:]), x.dtype
            )
            padded[layout] = slices
            x = basis.synthesize(padded, 0).swapaxes(0, axis)
        else:
            x = basis.analyze(x, axis).take(layout, axis)
    if not inverse:
        x[means] = transform_pyramid(x[means], axes, inverse)
    return x
