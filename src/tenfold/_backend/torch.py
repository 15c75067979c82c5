"""The PyTorch adapter."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch

from tenfold._backend.adapter import Array, ArrayAdapter, HostArray, Kernel
from tenfold._backend.torch_graphs import is_capture_safe, record_graph

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_MATMUL_SETTINGS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)


class Adapter(ArrayAdapter):
    has_call_overhead = can_differentiate = True

    @staticmethod
    def use_full_precision(thread_settings: ExitStack, process_settings: ExitStack) -> None:
        for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            thread_settings.enter_context(torch.autocast(device, enabled=False))
        precisions = [settings.fp32_precision for settings in _MATMUL_SETTINGS]
        if "tf32" in precisions or "bf16" in precisions:
            # PyTorch keeps an older setting beside these, and raises on reading it if they differ.
            overall_precision = "highest"
            with suppress(RuntimeError):
                overall_precision = torch.get_float32_matmul_precision()
            process_settings.callback(_restore_precisions, overall_precision, precisions)
            torch.set_float32_matmul_precision("highest")

    def supports_float64(self, device: Any) -> bool:
        return getattr(device, "type", device) not in ("mps", "mps:0")

    def is_on_accelerator(self, x: Array) -> bool:
        return not x.is_cpu

    def is_sparse(self, x: Array) -> bool:
        return x.layout != torch.strided

    def resolve_device(self, device: Any) -> Any:
        if str(device).startswith("cuda") and not torch.cuda.is_available():
            raise ValueError(f"device {device!r} is not available: PyTorch finds no CUDA GPU")
        return device

    def to_host(self, x: Array) -> HostArray:
        return x.numpy(force=True)

    def from_host(self, values: HostArray, device: Any) -> Array:
        # PyTorch refuses negative strides and warns about read-only memory.
        return self.xp.asarray(np.require(values, requirements=["C", "W"]), device=device)

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def copy(self, x: Array) -> Array:
        return x.clone()

    def to_contiguous(self, x: Array) -> Array:
        return x.contiguous()

    def get_strides(self, x: Array) -> Sequence[int] | None:
        return None if x.is_contiguous() else x.stride()

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return x.index_select(axis, indices)

    def scatter_add(self, values: Array, indices: Array, length: int, axis: int) -> Array:
        shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
        return values.new_zeros(shape).index_add_(axis, indices, values)

    def set_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return table.index_put_((indices,), values)

    def compute_square_sums(self, rows: Array) -> Array:
        # On CUDA a reduction reads memory faster than a batch of products does.
        if rows.is_cuda:
            return torch.linalg.vector_norm(rows, dim=1).square()
        return super().compute_square_sums(rows)

    def compute_trace(self, matrix: Array) -> Array:
        return matrix.trace() if matrix.ndim == 2 else matrix.diagonal(0, -2, -1).sum(-1)

    def compute_svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        # The default driver on CUDA is the less precise Jacobi method.
        driver = "gesvd" if matrix.is_cuda else None
        return torch.linalg.svd(matrix, full_matrices=False, driver=driver)

    def solve(self, matrix: Array, right_sides: Array) -> Array:
        # `solve` synchronizes with the device, to check that the matrix is regular.
        return torch.linalg.solve_ex(matrix, right_sides)[0]

    def solve_definite(self, matrix: Array, right_sides: Array) -> Array:
        # On CUDA, LU takes twice as long.
        lower, info = torch.linalg.cholesky_ex(matrix)
        lower = lower.masked_fill(info.bool()[..., None, None], torch.nan)
        whitened = torch.linalg.solve_triangular(lower, right_sides, upper=False)
        return torch.linalg.solve_triangular(lower.mH, whitened, upper=True)

    def compute_cholesky(self, matrix: Array) -> tuple[Array, Array]:
        lower, info = torch.linalg.cholesky_ex(matrix)
        return lower, info == 0

    def can_record_kernel(self, x: Array) -> bool:
        return x.is_cuda and is_capture_safe()

    def record_kernel(self, kernel: Kernel, arguments: tuple[Any, ...]) -> Kernel:
        return record_graph(kernel, arguments)

    def compute_value_and_gradients(
        self, function: Callable[[Sequence[Array]], Any], arrays: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        leaves = [array.detach().requires_grad_() for array in arrays]
        with torch.enable_grad():
            value = function(leaves)
            if not isinstance(value, torch.Tensor) or value.numel() != 1 or value.is_complex():
                raise TypeError(f"loss must return a real scalar tensor, not {value!r}")
            if not value.requires_grad:
                raise ValueError("loss does not depend on the point through PyTorch operations")
            gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
        return value.detach(), list(gradients)


def _restore_precisions(overall_precision: str, precisions: Sequence[str]) -> None:
    torch.set_float32_matmul_precision(overall_precision)
    for settings, precision in zip(_MATMUL_SETTINGS, precisions, strict=True):
        # A setting of "none" reads as the value that it inherits.
        settings.fp32_precision = "none"
        if settings.fp32_precision != precision:
            settings.fp32_precision = precision
