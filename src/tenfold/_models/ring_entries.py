"""The values of a ring or a train at a list of entries."""

from collections.abc import Sequence

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, get_adapter, get_namespace, iter_slices, take
from tenfold._models.ring_contraction import multiply_slices

# Entries are grouped by index once each slice would be gathered into this many values. Less makes
# more small products, and more copies more slices.
_MIN_GATHERED_VALUES = 6000


def compute_ring_entries(cores: Sequence[Array], columns: Sequence[Array]) -> Array:
    """tr(G_0[:, i_0, :] ⋯ G_N−1[:, i_N−1, :]) for one vector of indices per mode."""
    xp, first = get_namespace(cores[0]), cores[0]
    last = multiply_slices(cores[-1:], columns[-1:])
    if first.shape[0] > 1:
        return xp.sum(multiply_slices(cores[:-1], columns[:-1]) * last.mT, axis=(1, 2))
    rows = take(first[0, :, :], columns[0])
    for core, indices in zip(cores[1:-1], columns[1:-1], strict=True):
        rows = _multiply_rows(rows, core, indices)
    return xp.sum(rows * last[:, :, 0], axis=1)


def _multiply_rows(rows: Array, core: Array, indices: Array) -> Array:
    """rows[m] · core[:, indices[m], :] for each m."""
    concat, (left, size, right) = get_namespace(core).concat, core.shape
    count = indices.shape[0]
    is_grouped = count * left * right >= _MIN_GATHERED_VALUES * size
    if not is_grouped or backend.is_on_accelerator(core) or get_adapter(core).compiles_per_shape:
        parts = [
            (rows[span, None, :] @ multiply_slices([core], [indices[span]]))[:, 0, :]
            for span in iter_slices(count, backend.get_block_size(core) // (left * right))
        ]
        return parts[0] if len(parts) == 1 else concat(parts)
    # NumPy sorts 16-bit integers in linear time.
    host_indices = backend.to_host(indices).astype(np.min_scalar_type(size))
    order, inverse = np.argsort(host_indices, kind="stable"), np.empty(count, np.int64)
    inverse[order] = np.arange(count)
    rows, ends = take(rows, order), [0, *np.cumsum(np.bincount(host_indices)).tolist()]
    parts = [rows[ends[k] : ends[k + 1], :] @ core[:, k, :] for k in range(len(ends) - 1)]
    return take(concat(parts), inverse)
