"""A sparse tensor, whose absent entries are zeros."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray
from tenfold._data.dense import create_scaled_data
from tenfold._data.scaling import DataScale
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.base import Model
from tenfold._utils.memory import check_unstreamed_size

# A difference of squared norms is accurate to 0.1% above this many eps of the data's.
_MIN_RESOLVED_EPS = 1e4
# Below that, all entries are subtracted if they are at most this many, or this many per stored one.
_MAX_SUBTRACTED_SIZE, _MAX_SIZE_PER_ENTRY = 1 << 25, 100
# Bytes that a fit holds per stored entry, besides one index per pair of modes.
_ENTRY_BYTES = 160


@dataclass(frozen=True)
class SparseData(DataScale):
    """Distinct (m, order) host `indices`, and their values `x` at a safe scale."""

    indices: HostArray
    x: Array
    observed: None = None

    def refine_squared_error(self, model: Model, estimate: float) -> float:
        """Return ‖x − model‖², given an `estimate` that is a difference of squared norms.

        An estimate that is lost in rounding is replaced by subtracting dense blocks, where the
        tensor has few enough zeros for that.
        """
        is_resolved = estimate > _MIN_RESOLVED_EPS * backend.get_eps(self.x) * self.squared_norm
        max_size = max(_MAX_SUBTRACTED_SIZE, _MAX_SIZE_PER_ENTRY * len(self.indices))
        if is_resolved or math.prod(self.shape) > max_size:
            return estimate
        model, values = model.map_arrays(backend.to_double), backend.to_double(self.x)
        flat = np.ravel_multi_index(tuple(self.indices.T), self.shape)
        order, slice_size, squared_error = np.argsort(flat), math.prod(self.shape[1:]), 0.0
        flat = flat[order]
        for rows in backend.iter_slices(
            self.shape[0], backend.get_block_size(values) // slice_size
        ):
            first, stop = np.searchsorted(flat, [rows.start * slice_size, rows.stop * slice_size])
            block = backend.reshape(model[rows], (-1,))
            offsets = flat[first:stop] - rows.start * slice_size
            stored = backend.take(values, order[first:stop])
            residual = block - backend.scatter_add(stored, offsets, block.shape[0])
            squared_error += compute_squared_norm(residual)
        return squared_error


def prepare_sparse_input(
    x: Any, observed: Any, weights: Any, device: Any, memory: Any
) -> SparseData:
    """Validate a sparse array, and sum the values of repeated indices."""
    if observed is not None or weights is not None:
        raise ValueError(
            f"a sparse x takes no {'weights' if observed is None else 'observed'}: "
            "its absent entries are zeros; if they are missing, pass the others to complete()"
        )
    shape = tuple(x.shape)
    backend.check_tensor_shape(shape)
    indices, values = backend.extract_sparse_entries(x)
    values = backend.move_array(backend.as_floating("x", values), device=device)
    if not len(indices):
        indices, values = np.zeros((1, len(shape)), np.int64), backend.create_zeros((1,), values)
    if not backend.is_all_finite(values):
        index = tuple(indices[np.isfinite(backend.to_host(values)).argmin()].tolist())
        raise ValueError(f"a sparse x must be finite, but has a NaN or an infinity at {index}")
    keys = backend.compute_index_keys(indices, shape)
    if not np.diff(np.sort(keys)).all():
        _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        indices, values = indices[first_rows], backend.scatter_add(values, inverse, len(first_rows))
    byte_count = len(indices) * (_ENTRY_BYTES + 8 * len(shape) ** 2)
    check_unstreamed_size("sparse data", byte_count, memory)
    scaled = create_scaled_data(values, compute_squared_norm(values))
    return SparseData(shape, scaled.squared_norm, scaled.exponent, indices, scaled.x)
