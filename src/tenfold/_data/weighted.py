"""A dense tensor with a weight for each entry."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray
from tenfold._data.dense import DenseData
from tenfold._data.observed import ObservedEntries
from tenfold._data.scaling import DataScale
from tenfold._linalg.entries import scatter_to_dense
from tenfold._linalg.matrix import compute_exponent, compute_real_dot, ldexp
from tenfold._utils.memory import check_unstreamed_size

# Bytes that a fit holds per entry.
_ENTRY_BYTES = 80


@dataclass(frozen=True)
class WeightedData(DataScale):
    """`squared_norm` is Σ weights · |x|². `weights` is in double precision, and 0 where missing."""

    x: Array
    weights: Array
    observed: None = None


def check_weighted_memory(x: Any, memory: Any) -> None:
    entry_count = math.prod(getattr(x, "shape", ()))
    check_unstreamed_size("weighted data", _ENTRY_BYTES * entry_count, memory)


def scatter_entries(entries: ObservedEntries, weights: HostArray) -> WeightedData:
    """Return observed entries as a dense tensor, with one of `weights` for each."""
    flat, size = (
        np.ravel_multi_index(tuple(entries.indices.T), entries.shape),
        math.prod(entries.shape),
    )
    values = entries.values
    x = scatter_to_dense(values, backend.to_device_of(flat, values), size)
    dense_weights = backend.to_device_of(np.bincount(flat, weights, size), values)
    squared_norm = compute_real_dot(backend.to_double(x), dense_weights * x)
    x, dense_weights = (backend.reshape(array, entries.shape) for array in (x, dense_weights))
    return WeightedData(entries.shape, squared_norm, entries.scale.exponent, x, dense_weights)


def attach_weights(data: DenseData, weights: Any) -> WeightedData:
    """Validate the argument `weights`, and combine it with the data's missing entries."""
    if isinstance(weights, np.ma.MaskedArray):
        weights = weights.filled(0)
    weights = backend.detach(backend.as_floating("weights", weights))
    if backend.is_complex(weights):
        raise TypeError(f"weights must be real, not {backend.get_dtype_name(weights)}")
    shape, xp = tuple(weights.shape), backend.get_namespace(data.x)
    if len(shape) != len(data.shape) or any(
        size not in (1, expected) for size, expected in zip(shape, data.shape, strict=True)
    ):
        raise ValueError(
            f"weights must have the data's shape {data.shape}, or size 1 in some of its modes, "
            f"not {shape}"
        )
    weights = backend.to_double(backend.move_array(weights, xp, backend.get_device(data.x)))
    weights = xp.broadcast_to(weights, data.shape)
    if data.observed is not None:
        mask = backend.to_device_of(data.observed, weights)
        weights = xp.where(mask, weights, backend.create_zeros((), weights))
    is_valid = xp.isfinite(weights) & (weights >= 0)
    if not bool(xp.all(is_valid)):
        index = tuple(np.argwhere(~backend.to_host(is_valid))[0].tolist())
        raise ValueError(
            f"weights must be finite and non-negative, but has {float(weights[index])} at {index}"
        )
    if not bool(xp.any(weights > 0)):
        raise ValueError("weights must be positive at one or more observed entries, but are all 0")
    weights = backend.to_contiguous(ldexp(weights, -compute_exponent(weights)))
    x = xp.where(weights > 0, data.x, backend.create_zeros((), data.x))
    squared_norm = compute_real_dot(backend.to_double(x), weights * x)
    return WeightedData(data.shape, squared_norm, data.exponent, x, weights)
