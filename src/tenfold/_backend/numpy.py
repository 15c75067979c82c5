"""The NumPy adapter."""

from typing import Any

import numpy as np

from tenfold._backend.adapter import ArrayAdapter, HostArray

# Above this row length, a Python loop over rows beats count_nonzero's conversion to integers.
_MIN_LOOPED_ROW_LENGTH = 1000


class Adapter(ArrayAdapter):
    def get_device(self, x: Any) -> str:
        return "cpu"

    def supports_float64(self, device: Any) -> bool:
        return True

    def to_host(self, x: Any) -> HostArray:
        return x if isinstance(x, np.ndarray) else np.asarray(x)

    def to_contiguous(self, x: HostArray) -> HostArray:
        return np.ascontiguousarray(x)

    def take(self, x: HostArray, indices: HostArray, axis: int) -> HostArray:
        return x.take(indices, axis)

    def scatter_add(
        self, values: HostArray, indices: HostArray, length: int, axis: int
    ) -> HostArray:
        if values.ndim == 1:
            return np.bincount(indices, values, length).astype(values.dtype, copy=False)
        if axis:
            return np.array([np.bincount(indices, row, length) for row in values], values.dtype)
        # Copying one row per index is much faster than adding it, so only the repeats are added.
        copied = np.full(length, -1)
        copied[indices] = np.arange(len(indices))
        table = values.take(copied, axis=0)
        table[copied < 0] = 0
        repeats = np.flatnonzero(copied[indices] != np.arange(len(indices)))
        row_size = values[0].size
        flat_indices = indices[repeats, None] * row_size + np.arange(row_size)
        np.add.at(table.reshape(-1), flat_indices.reshape(-1), values[repeats].reshape(-1))
        return table

    def set_rows(self, table: HostArray, indices: HostArray, values: HostArray) -> HostArray:
        table[indices] = values
        return table

    def exponentiate_buffer(self, buffer: HostArray, max_exponent: float | None) -> HostArray:
        clipped = buffer if max_exponent is None else np.minimum(buffer, max_exponent, out=buffer)
        return np.exp(clipped, out=buffer)

    def subtract_observed(self, values: HostArray, buffer: HostArray) -> HostArray:
        np.subtract(values, buffer, out=buffer)
        np.copyto(buffer, 0, where=np.isnan(values))
        return buffer

    def count_per_row(self, flags: HostArray) -> HostArray:
        if flags.shape[1] > _MIN_LOOPED_ROW_LENGTH:
            return np.array([np.count_nonzero(row) for row in flags], dtype=np.int64)
        return np.count_nonzero(flags, axis=1)

    def contract_entrywise(self, blocks: HostArray, rows: HostArray, axis: int) -> HostArray:
        return np.einsum("abm,bm->am" if axis else "abm,am->bm", blocks, rows)

    def compute_trace(self, matrix: HostArray) -> HostArray:
        return matrix.trace(0, -2, -1)
