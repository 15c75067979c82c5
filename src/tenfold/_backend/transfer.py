"""Creating arrays beside a template, and moving them between libraries and devices."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import array_api_compat as compat
import numpy as np

from tenfold._backend.adapter import (
    Array,
    HostArray,
    Namespace,
    get_adapter,
    get_library_adapter,
    get_namespace,
)
from tenfold._backend.dtypes import cast, check_dtype_supported, get_dtype_name, supports_float64
from tenfold._utils.optional import import_optional

# Identity matrices up to this size are cached: larger ones cost memory and save little time.
_MAX_CACHED_IDENTITY_SIZE = 128
_IDENTITIES: dict[tuple[Any, ...], Array] = {}


def get_device(x: Array) -> Any:
    return get_adapter(x).get_device(x)


def is_on_accelerator(x: Any) -> bool:
    return not isinstance(x, np.ndarray) and get_adapter(x).is_on_accelerator(x)


def detach(x: Array) -> Array:
    """`x` outside any autograd graph."""
    return get_adapter(x).stop_gradient(x)


def read_scalar(x: Array, default: float = 0.0) -> float:
    """The value of a real 0-d array, or `default` under `jax.jit`, where it has none."""
    return get_adapter(x).read_scalar(x, default)


def to_host(x: Array) -> HostArray:
    """`x` as a NumPy array; this synchronizes with the device."""
    return x if isinstance(x, np.ndarray) else get_adapter(x).to_host(x)


def asarray_like(values: Any, template: Array) -> Array:
    """Host values in the library, device and dtype of `template`."""
    return to_device_of(np.asarray(values, dtype=get_dtype_name(template)), template)


def to_device_of(values: Array, template: Array) -> Array:
    """Host values in the library and device of `template`, in their own dtype.

    Double precision becomes single on a device without it. An array of the template's
    library is returned as it is.
    """
    if isinstance(template, np.ndarray) or not isinstance(values, np.ndarray | np.generic):
        return values
    if values.dtype.char in "dD" and not supports_float64(template):
        values = values.astype(values.dtype.char.replace("d", "f").replace("D", "F"))
    return get_adapter(template).from_host(np.asarray(values), get_device(template))


def create_zeros(shape: Sequence[int], template: Array) -> Array:
    return get_adapter(template).create_zeros(tuple(shape), template)


def create_identity(size: int, template: Array) -> Array:
    return get_adapter(template).create_identity(size, template)


def get_cached_identity(size: int, template: Array) -> Array:
    """An identity matrix that may be shared between calls, and so must stay out of results."""
    if size > _MAX_CACHED_IDENTITY_SIZE:
        return create_identity(size, template)
    key = (size, type(template), template.dtype, str(get_device(template)))
    if key not in _IDENTITIES:
        _IDENTITIES[key] = create_identity(size, template)
    return _IDENTITIES[key]


def check_same_device(name: str, arrays: Sequence[Array]) -> None:
    first = arrays[0]
    for other in arrays[1:]:
        # A traced array has no device, and combines with any.
        device, other_device = get_device(first), get_device(other)
        is_same_device = device is None or other_device is None or device == other_device
        if get_adapter(other) is not get_adapter(first) or not is_same_device:
            raise TypeError(
                f"{name} must be in one library and on one device, "
                f"not {_describe_device(first)} and {_describe_device(other)}"
            )


def _describe_device(x: Array) -> str:
    return f"{type(x).__module__.partition('.')[0]} on {get_device(x)}"


def move_array(
    x: Array, xp: Namespace | None = None, device: Any = None, dtype: str | None = None
) -> Array:
    """`x` in library `xp`, on `device` and in the named `dtype`; None keeps what `x` has.

    A NumPy array sent to "cuda" goes to CuPy if that is installed, and to PyTorch otherwise.
    """
    dtype = dtype or get_dtype_name(x)
    if xp is None and device is None:
        return cast(x, dtype)
    target = get_library_adapter(_choose_library(x, device) if xp is None else xp)
    device = target.resolve_device(device)
    check_dtype_supported(dtype, target, device)
    if target is not get_adapter(x):
        return target.from_host(cast(to_host(x), dtype), device)
    if supports_float64(x):
        x = cast(x, dtype)
    return cast(x if device is None else compat.to_device(x, device), dtype)


def _choose_library(x: Array, device: Any) -> Namespace:
    if compat.is_cupy_array(x) and device == "cpu":
        return np
    if not compat.is_numpy_array(x) or device == "cpu":
        return get_namespace(x)
    if not isinstance(device, str):
        return import_module(
            type(device).__module__.partition(".")[0].replace("jaxlib", "jax.numpy")
        )
    if device.partition(":")[0] != "cuda":
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    for library in filter(find_spec, ("cupy", "torch")):
        return import_optional(library, "cuda12")
    raise ImportError(
        f"device {device!r} needs CuPy or PyTorch; "
        "run: pip install cupy-cuda12x (or cupy-cuda13x, or torch)"
    )
