"""Sketches of a tensor: one mode reduced to a few random sums of its slices, in one read.

A sketch keeps squared norms on average, so its spectrum in another mode estimates the tensor's.
"""

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import (
    MIN_BATCHED_TRAILING_SIZE,
    Array,
    Generator,
    count_entries,
    draw_gaussian,
    get_memory_order,
    invert_permutation,
    permute,
    reshape,
)
from tenfold._linalg.groups import Group
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.subspace import Unfoldings

# Fewer slices make a cheaper and noisier sketch.
_MIN_SKETCH_SLICES = 8
# A sketch needs this many fibres from each slice, or it has too few columns.
_MIN_FIBRES_PER_SLICE = 16


def sketch_other_mode(
    x: Array, group: Group, rank: int, rng: Generator, min_reduction: int = 3
) -> Unfoldings | None:
    """The group's unfoldings with far fewer columns, or None if there are too few to spare.

    Another mode is reduced to `rank` slices or more, each a random sum of slices. Unlike a
    sample of the fibres, such sums cannot miss a feature that only a few slices have. That mode
    must shrink `min_reduction` times or more.
    """
    slice_count = max(rank, _MIN_SKETCH_SLICES)
    memory_order = get_memory_order(x) or range(x.ndim)
    sketches: dict[int, Array] = {}
    unfoldings = []
    for mode in group:
        others = [
            k for k in memory_order if k != mode and x.shape[k] >= min_reduction * slice_count
        ]
        summed_mode = max(others, key=sketches.__contains__, default=None)
        if summed_mode is None or x.shape[mode] < 3 * slice_count:
            return None
        if count_entries(x) < _MIN_FIBRES_PER_SLICE * x.shape[mode] * x.shape[summed_mode]:
            return None
        if summed_mode not in sketches:
            sketches[summed_mode] = sum_slice_groups(x, summed_mode, slice_count, rng)
        unfoldings.append((sketches[summed_mode], mode))
    return unfoldings


def sum_slice_groups(x: Array, mode: int, group_count: int, rng: Generator) -> Array:
    """`group_count` sums of slices with random weights, in one read.

    Slice j goes to sum j mod `group_count`, so the slices of a local feature are never added to
    each other. The weights differ in size, so that equal slices do not cancel.
    """
    if (order := get_memory_order(x)) is not None:
        sums = sum_slice_groups(permute(x, order), order.index(mode), group_count, rng)
        return permute(sums, invert_permutation(order))
    blocks = backend.reshape_to_3d(x, mode)
    left, length, right = blocks.shape
    if right < MIN_BATCHED_TRAILING_SIZE:
        matrix = draw_gaussian(rng, (group_count, length), x) / group_count**0.5
        return multiply_mode(x, matrix, mode)
    weights = rng.choice([-1.0, 1.0], length) * np.sqrt(rng.uniform(0.5, 1.5, length))
    covered = length - length % group_count
    groups = permute(reshape(blocks[:, :covered, :], (left, -1, group_count, right)), (0, 2, 1, 3))
    rows = backend.asarray_like(weights[:covered].reshape(-1, 1, group_count).T.copy(), x)
    sums = (rows @ groups)[:, :, 0, :]
    remainder = backend.asarray_like(weights[covered:, None], x) * blocks[:, covered:, :]
    sums[:, : length - covered, :] += remainder
    return reshape(sums, (*x.shape[:mode], group_count, *x.shape[mode + 1 :]))
