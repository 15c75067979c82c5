"""The operations in which array libraries differ, and the lookup of an array's adapter."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import Any

import array_api_compat as compat
import numpy as np

type Array = Any
type Namespace = Any
type Kernel = Callable[..., Any]
type HostArray = np.ndarray[Any, Any]

# Each library's import name, which is also that of its adapter module, and its namespace test.
LIBRARIES: dict[str, Callable[[Namespace], bool]] = {
    "numpy": compat.is_numpy_namespace,
    "torch": compat.is_torch_namespace,
    "cupy": compat.is_cupy_namespace,
    "jax": compat.is_jax_namespace,
}


class ArrayAdapter:
    """Array API defaults. A subclass overrides what its library lacks or does faster."""

    # Whether a call costs so much more than NumPy's that small work is faster on the host.
    has_call_overhead = False
    # Whether each operation is compiled for each new shape, which a solver's many shapes repeat.
    compiles_per_shape = False
    can_differentiate = False

    def __init__(self, xp: Namespace) -> None:
        self.xp = xp
        self.linalg: Namespace = getattr(xp, "linalg", xp)

    @staticmethod
    def use_full_precision(thread_settings: ExitStack, process_settings: ExitStack) -> None:
        """Turn off reduced-precision products, and push what restores them on the stacks."""

    def get_device(self, x: Array) -> Any:
        return x.device

    def supports_float64(self, device: Any) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=device)

    def read_scalar(self, x: Array, default: float) -> float:
        """The value of a 0-d array, or `default` while a compiler traces it and it has none."""
        return float(self.stop_gradient(x))

    def is_on_accelerator(self, x: Array) -> bool:
        return False

    def is_sparse(self, x: Array) -> bool:
        return hasattr(x, "todense")

    def resolve_device(self, device: Any) -> Any:
        """The library's own form of a device that a user named."""
        return device

    def to_host(self, x: Array) -> HostArray:
        default_device = self.xp.__array_namespace_info__().default_device()
        return np.from_dlpack(self.xp.asarray(x, device=default_device))

    def from_host(self, values: HostArray, device: Any) -> Array:
        return self.xp.asarray(values, device=device)

    def create_zeros(self, shape: tuple[int, ...], template: Array) -> Array:
        return self.xp.zeros(shape, dtype=template.dtype, device=self.get_device(template))

    def create_identity(self, size: int, template: Array) -> Array:
        return self.xp.eye(size, dtype=template.dtype, device=self.get_device(template))

    def stop_gradient(self, x: Array) -> Array:
        return x

    def copy(self, x: Array) -> Array:
        return self.xp.asarray(x, copy=True)

    def to_contiguous(self, x: Array) -> Array:
        return self.xp.reshape(self.xp.reshape(x, (-1,)), x.shape)

    def get_strides(self, x: Array) -> Sequence[int] | None:
        """The strides, or None if `x` is in C order or its layout is not exposed."""
        return None if not hasattr(x, "strides") or x.flags.c_contiguous else x.strides

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return self.xp.take(x, indices, axis=axis)

    def scatter_add(self, values: Array, indices: Array, length: int, axis: int) -> Array:
        # The standard has no scatter operation.
        arrays = self.to_host(values), self.to_host(indices)
        sums = get_library_adapter(np).scatter_add(*arrays, length, axis)
        return self.from_host(sums, self.get_device(values))

    def set_rows(self, table: Array, indices: Array, values: Array) -> Array:
        # The standard cannot assign at an index array, so the rows are gathered instead.
        sources = np.arange(table.shape[0])
        sources[self.to_host(indices)] = table.shape[0] + np.arange(values.shape[0])
        rows = self.from_host(sources, self.get_device(table))
        table[...] = self.take(self.xp.concat([table, values]), rows, 0)
        return table

    def exponentiate_buffer(self, buffer: Array, max_exponent: float | None) -> Array:
        clipped = buffer if max_exponent is None else self.xp.clip(buffer, max=max_exponent)
        return self.xp.exp(clipped)

    def subtract_observed(self, values: Array, buffer: Array) -> Array:
        """values − buffer, with 0 where `values` is NaN. This may overwrite `buffer`."""
        return self.xp.where(self.xp.isnan(values), self.create_zeros((), values), values - buffer)

    def count_per_row(self, flags: Array) -> HostArray:
        return self.to_host(self.xp.count_nonzero(flags, axis=1))

    def contract_entrywise(self, blocks: Array, rows: Array, axis: int) -> Array:
        """The sum over `axis` of (a, b, m) blocks times (a, m) or (b, m) rows."""
        return self.xp.sum(blocks * (rows if axis else rows[:, None, :]), axis=axis)

    def compute_square_sums(self, rows: Array) -> Array:
        """Partial sums of a large matrix's squared entries, each accurate as the sum of a row."""
        return self.xp.vecdot(rows, rows)

    def compute_trace(self, matrix: Array) -> Array:
        return self.linalg.trace(matrix)

    def compute_svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        return self.linalg.svd(matrix, full_matrices=False)

    def solve(self, matrix: Array, right_sides: Array) -> Array:
        return self.linalg.solve(matrix, right_sides)

    def solve_definite(self, matrix: Array, right_sides: Array) -> Array:
        """`solve` for positive definite matrices. For any other the result may be NaN."""
        return self.solve(matrix, right_sides)

    def compute_cholesky(self, matrix: Array) -> tuple[Array, Array]:
        """The lower factors of a batch, and a flag for each that is positive definite."""
        try:
            lower = self.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            factors = (self.compute_cholesky(item)[0] for item in self.xp.unstack(matrix))
            lower = matrix * np.nan if matrix.ndim == 2 else self.xp.stack(list(factors))
        return lower, self.xp.all(self.xp.isfinite(lower), axis=(-2, -1))

    def can_record_kernel(self, x: Array) -> bool:
        return False

    def record_kernel(self, kernel: Kernel, arguments: tuple[Any, ...]) -> Kernel:
        """A faster equivalent of `kernel` for arrays of the shapes of `arguments`."""
        raise NotImplementedError(f"{self.xp.__name__} cannot record a kernel")

    def compute_value_and_gradients(
        self, function: Callable[[Sequence[Array]], Any], arrays: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        raise NotImplementedError(f"{self.xp.__name__} has no automatic differentiation")


_ADAPTERS: dict[type, ArrayAdapter] = {}


def get_adapter(x: Any) -> ArrayAdapter:
    """The adapter of an array's library, or NumPy's for anything that is not an array."""
    # A namespace lookup costs as much as a small product, so it is cached by type.
    try:
        return _ADAPTERS[type(x)]
    except KeyError:
        # NumPy follows the standard itself, and its compatibility layer is slow to import and call.
        is_numpy = isinstance(x, np.ndarray | np.generic) or not is_array(x)
        namespace = np if is_numpy else compat.array_namespace(x)
        return _ADAPTERS.setdefault(type(x), _create_adapter(namespace))


def get_library_adapter(xp: Namespace) -> ArrayAdapter:
    if not hasattr(xp, "asarray"):
        raise TypeError(f"xp must be an array library such as numpy, cupy or torch, not {xp!r}")
    return get_adapter(xp.asarray([0.0]))


@cache
def import_adapter_class(library: str) -> type[ArrayAdapter]:
    return import_module(f"{__package__}.{library}").Adapter


@cache
def _create_adapter(xp: Namespace) -> ArrayAdapter:
    for name, is_its_namespace in LIBRARIES.items():
        if is_its_namespace(xp):
            return import_adapter_class(name)(xp)
    return ArrayAdapter(xp)


def get_namespace(x: Array) -> Namespace:
    return get_adapter(x).xp


def is_array(x: Any) -> bool:
    """Whether `x` is held in memory by a library that computes with it."""
    return bool(compat.is_array_api_obj(x)) and not is_dask_array(x)


def map_arrays(function: Callable[[Array], Array], value: Any) -> Any:
    """`value` with `function` applied to the arrays in its models, dicts, lists and tuples."""
    if hasattr(value, "map_arrays"):
        return value.map_arrays(function)
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_arrays(function, item) for item in value)
    return function(value) if is_array(value) else value


def can_differentiate(x: Array) -> bool:
    return get_adapter(x).can_differentiate


def compute_value_and_gradients(
    function: Callable[[Sequence[Array]], Any], arrays: Sequence[Array]
) -> tuple[float, list[Array]]:
    """A real scalar function's value, and its gradient ∂/∂Re + i·∂/∂Im in each array."""
    value, gradients = get_adapter(arrays[0]).compute_value_and_gradients(function, arrays)
    return float(value), gradients


def is_host_array(x: Any) -> bool:
    return isinstance(x, np.ndarray)


def is_dask_array(x: Any) -> bool:
    return bool(compat.is_dask_array(x))
