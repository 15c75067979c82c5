"""The CuPy adapter."""

from contextlib import ExitStack
from typing import Any

import cupy
import cupy.cublas
from cupy._core import get_compute_type, set_compute_type

from tenfold._backend.adapter import Array, ArrayAdapter, HostArray

# CuPy's COMPUTE_TYPE_DEFAULT, which the environment variable CUPY_TF32 replaces.
_DEFAULT_COMPUTE_TYPE = 1


class Adapter(ArrayAdapter):
    has_call_overhead = True

    @staticmethod
    def use_full_precision(thread_settings: ExitStack, process_settings: ExitStack) -> None:
        if (compute_type := get_compute_type("float32")) != _DEFAULT_COMPUTE_TYPE:
            process_settings.callback(set_compute_type, "float32", compute_type)
            set_compute_type("float32", _DEFAULT_COMPUTE_TYPE)

    def supports_float64(self, device: Any) -> bool:
        return True

    def is_on_accelerator(self, x: Array) -> bool:
        return True

    def resolve_device(self, device: Any) -> Any:
        is_name = isinstance(device, str) and device.startswith("cuda")
        return cupy.cuda.Device(int(device.partition(":")[2] or 0)) if is_name else device

    def to_host(self, x: Array) -> HostArray:
        return x.get()

    def create_zeros(self, shape: tuple[int, ...], template: Array) -> Array:
        # The compatibility layer's `zeros` ignores `device` and allocates on the current one.
        with template.device:
            return cupy.zeros(shape, dtype=template.dtype)

    def create_identity(self, size: int, template: Array) -> Array:
        with template.device:
            return cupy.eye(size, dtype=template.dtype)

    def scatter_add(self, values: Array, indices: Array, length: int, axis: int) -> Array:
        rows = values.swapaxes(0, axis)
        table = self.create_zeros((length, *rows.shape[1:]), values)
        cupy.add.at(table, indices, rows)
        return table.swapaxes(0, axis)

    def set_rows(self, table: Array, indices: Array, values: Array) -> Array:
        table[indices] = values
        return table

    def compute_square_sums(self, rows: Array) -> Array:
        # CuPy's own products of vectors take up to 7 times as long. cuBLAS shares the sum among
        # thousands of threads, and its length must fit 32 bits.
        with rows.device:
            flat = cupy.ascontiguousarray(rows).ravel()
            return cupy.cublas.dotc(flat, flat)

    def compute_trace(self, matrix: Array) -> Array:
        return matrix.trace(0, matrix.ndim - 2, matrix.ndim - 1)

    def compute_cholesky(self, matrix: Array) -> tuple[Array, Array]:
        # CuPy reports a failure only by synchronizing, and the factor may still be finite.
        # A true factor has a positive diagonal, and its squared row norms are that of `matrix`.
        lower = cupy.linalg.cholesky(matrix)
        diagonal = self.linalg.diagonal(matrix).real
        deviation = abs((abs(lower) ** 2).sum(axis=-1) - diagonal)
        is_close = deviation <= 8 * matrix.shape[-1] * cupy.finfo(diagonal.dtype).eps * diagonal
        return lower, (is_close & (self.linalg.diagonal(lower).real > 0)).all(axis=-1)
