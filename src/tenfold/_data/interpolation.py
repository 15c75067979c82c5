"""Interpolation across a mask that is the same in every slice of a mode, such as land."""

import math

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, HostArray, get_namespace, permute, reshape, take
from tenfold._linalg.reductions import compute_squared_norm

# Slices on which the interpolation is validated: trades time for the variance of its error.
_VALIDATION_SLICE_COUNT = 8


class StaticInterpolation:
    """Fills each masked fibre along `mode` from the nearest observed fibres on each other axis.

    The weights are inverse distances. A combination of observed fibres adds nothing to the rank of
    `mode`.
    """

    def __init__(self, x: Array, mode: int, static_mask: HostArray) -> None:
        self._axes = [mode, *(k for k in range(x.ndim) if k != mode)]
        self._mask = static_mask.squeeze(mode)
        self._matrix = reshape(permute(x, self._axes), (x.shape[mode], -1))

    def fill_tensor(self) -> Array:
        """The tensor with its masked entries interpolated."""
        size = self._mask.size
        targets, columns = np.flatnonzero(self._mask), np.arange(size)
        columns[targets] = size + np.arange(len(targets))
        values = _interpolate_columns(self._matrix, self._mask, targets)
        filled = take(get_namespace(values).concat([self._matrix, values], axis=1), columns, 1)
        shape = (self._matrix.shape[0], *self._mask.shape)
        return permute(reshape(filled, shape), backend.invert_permutation(self._axes))

    def estimate_errors(self, generator: Generator) -> tuple[float, float]:
        """The error under a shifted copy of the mask, relative to the values and their spread."""
        shifts = generator.integers(self._mask.shape)
        extended_mask = self._mask | np.roll(self._mask, shifts, range(self._mask.ndim))
        targets = np.flatnonzero(extended_mask & ~self._mask)
        if not len(targets) or extended_mask.all():
            return math.inf, math.inf
        slice_count = self._matrix.shape[0]
        matrix = self._matrix[:: math.ceil(slice_count / _VALIDATION_SLICE_COUNT), :]
        expected = take(matrix, targets, 1)
        residual = expected - _interpolate_columns(matrix, extended_mask, targets)
        observed = take(matrix, np.flatnonzero(~self._mask), 1)
        anomalies = (
            observed - get_namespace(matrix).sum(observed, axis=1)[:, None] / observed.shape[1]
        )
        squared_error = compute_squared_norm(residual)
        spread = compute_squared_norm(anomalies) * len(targets) / observed.shape[1]
        return (
            math.sqrt(squared_error / (compute_squared_norm(expected) or 1.0)),
            math.sqrt(squared_error / (spread or 1.0)),
        )


def _interpolate_columns(matrix: Array, mask: HostArray, targets: HostArray) -> Array:
    """The columns of `matrix` at the flat indices `targets`, from those outside `mask`."""
    # An entry with no observed one on any of its axes takes an arbitrary observed fibre.
    sources, weights = [], []
    fallback = int(mask.argmin())
    for axis, size in enumerate(mask.shape):
        stride = math.prod(mask.shape[axis + 1 :])
        coordinates = np.arange(size).reshape(-1, *[1] * (mask.ndim - 1 - axis))
        for direction in (1, -1):
            oriented = mask if direction == 1 else np.flip(mask, axis)
            nearest = np.maximum.accumulate(np.where(oriented, -1, coordinates), axis)
            distances = np.where(nearest < 0, 0, coordinates - nearest)
            distances = (distances if direction == 1 else np.flip(distances, axis)).ravel()[targets]
            sources.append(np.where(distances, targets - direction * stride * distances, fallback))
            weights.append(np.where(distances, 1 / np.maximum(distances, 1), 1e-12))
    total_weight = np.sum(weights, axis=0)
    return sum(
        take(matrix, source, 1) * backend.asarray_like(weight / total_weight, matrix)
        for source, weight in zip(sources, weights, strict=True)
    )
