"""The JAX adapter."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from tenfold._backend.adapter import Array, ArrayAdapter, HostArray
from tenfold._backend.pytree import register_pending_pytrees

register_pending_pytrees()


class Adapter(ArrayAdapter):
    has_call_overhead = can_differentiate = compiles_per_shape = True

    @staticmethod
    def use_full_precision(thread_settings: ExitStack, process_settings: ExitStack) -> None:
        thread_settings.enter_context(jax.default_matmul_precision("highest"))

    def get_device(self, x: Array) -> Any:
        # A tracer has no device, and a sharding does not apply to arrays of other shapes.
        return None if isinstance(x, jax.core.Tracer) else min(x.devices(), key=str)

    def is_on_accelerator(self, x: Array) -> bool:
        return getattr(self.get_device(x), "platform", "cpu") != "cpu"

    def supports_float64(self, device: Any) -> bool:
        return jax.config.jax_enable_x64

    def resolve_device(self, device: Any) -> Any:
        if not isinstance(device, str):
            return device
        platform, _, index = device.partition(":")
        try:
            return jax.devices(platform)[int(index or 0)]
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"device {device!r} is not available to JAX: {error}") from None

    def to_host(self, x: Array) -> HostArray:
        return np.asarray(x)

    def from_host(self, values: HostArray, device: Any) -> Array:
        # Constants may be cached, so they must not become tracers under jax.jit.
        with jax.ensure_compile_time_eval():
            return jax.device_put(values, device, may_alias=False)

    def create_identity(self, size: int, template: Array) -> Array:
        return self.from_host(np.eye(size, dtype=template.dtype), self.get_device(template))

    def read_scalar(self, x: Array, default: float) -> float:
        value = self.stop_gradient(x)
        return default if isinstance(value, jax.core.Tracer) else float(value)

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def to_contiguous(self, x: Array) -> Array:
        return x

    def scatter_add(self, values: Array, indices: Array, length: int, axis: int) -> Array:
        return jax.ops.segment_sum(values.swapaxes(0, axis), indices, length).swapaxes(0, axis)

    def set_rows(self, table: Array, indices: Array, values: Array) -> Array:
        return table.at[indices].set(values)

    def compute_value_and_gradients(
        self, function: Callable[[Sequence[Array]], Any], arrays: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        value, gradients = jax.value_and_grad(function)(list(arrays))
        # JAX's gradient in a complex array is ∂/∂Re − i·∂/∂Im.
        return value, [gradient.conj() for gradient in gradients]
