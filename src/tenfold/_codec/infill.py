"""Smooth values for the entries that a transform need not reproduce."""

import math

import numpy as np

from tenfold._backend import HostArray

# Smoothing sweeps at each resolution. More save a few bytes along the edges of masks.
_SWEEP_COUNT = 3


def _sum_pairs(x: HostArray) -> HostArray:
    for axis, size in enumerate(x.shape):
        view = x.swapaxes(0, axis)
        neighbor_sum = view[::2].copy("K")
        neighbor_sum[: size // 2] += view[1::2]
        x = neighbor_sum.swapaxes(0, axis)
    return np.ascontiguousarray(x)


def fill_smoothly(x: HostArray, missing: HostArray) -> HostArray:
    """x with its missing entries interpolated from a pyramid of means; some entry must be known."""
    if not missing.any():
        return x
    weights = (~missing).astype(x.dtype)
    counts = _sum_pairs(weights)
    coarse = fill_smoothly(_sum_pairs(x * weights) / np.maximum(counts, 1), counts == 0)
    coordinates = np.nonzero(missing)
    indices = np.flatnonzero(missing)
    flat = x.flatten()
    flat[indices] = coarse[tuple(coordinate >> 1 for coordinate in coordinates)]
    steps = [
        (math.prod(x.shape[axis + 1 :]), coordinate > 0, coordinate < x.shape[axis] - 1)
        for axis, coordinate in enumerate(coordinates)
    ]
    for _ in range(_SWEEP_COUNT):
        for stride, has_previous, has_next in steps:
            neighbor_sum = flat[indices - stride * has_previous] + flat[indices + stride * has_next]
            flat[indices] = (neighbor_sum + flat[indices]) / 3
    return flat.reshape(x.shape)
