"""Names, precisions and conversions of dtypes, in any library."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold._backend.adapter import Array, ArrayAdapter, get_adapter, get_namespace

_EPS = {"float32": 2.0**-23, "complex64": 2.0**-23, "float64": 2.0**-52, "complex128": 2.0**-52}
FLOAT_DTYPES = tuple(_EPS)
_DTYPE_NAMES: dict[tuple[type, Any], str] = {}


def format_dtype(dtype: Any) -> str:
    """The name of any library's dtype, such as "float32"."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]


def get_dtype_name(x: Array) -> str:
    try:
        return _DTYPE_NAMES[type(x), x.dtype]
    except KeyError:
        return _DTYPE_NAMES.setdefault((type(x), x.dtype), format_dtype(x.dtype))


def get_common_dtype(arrays: Sequence[Array]) -> str:
    names = set(map(get_dtype_name, arrays))
    return names.pop() if len(names) == 1 else str(np.result_type(*names))


def get_eps(x: Array) -> float:
    return _EPS[get_dtype_name(x)]


def is_complex(x: Array) -> bool:
    return get_dtype_name(x)[0] == "c"


def is_single(x: Array) -> bool:
    return get_dtype_name(x) in ("float32", "complex64")


def is_all_finite(*arrays: Array) -> bool:
    """Whether no array holds a NaN or an infinity; if so, with one read from the device."""
    if isinstance(arrays[0], np.ndarray):
        return all(np.isfinite(array).all() for array in arrays)
    xp = get_namespace(arrays[0])
    with np.errstate(over="ignore", invalid="ignore"):
        # A sum takes one pass where PyTorch's `isfinite` takes four, and is finite only if all are.
        total = xp.abs(sum(map(xp.sum, arrays[1:]), xp.sum(arrays[0])))
    if math.isfinite(get_adapter(total).read_scalar(total, default=0)):
        return True
    flag = xp.all(xp.stack([xp.all(xp.isfinite(array)) for array in arrays]))
    return bool(get_adapter(flag).read_scalar(xp.astype(flag, xp.float32), default=1))


def conj(x: Array) -> Array:
    """The conjugate, without the copy that libraries make of a real array."""
    return get_namespace(x).conj(x) if is_complex(x) else x


def real(x: Array) -> Array:
    return get_namespace(x).real(x) if is_complex(x) else x


def adjoint(matrix: Array) -> Array:
    return conj(matrix).mT


def supports_float64(x: Array) -> bool:
    adapter = get_adapter(x)
    return adapter.supports_float64(adapter.get_device(x))


def check_dtype_supported(name: str, adapter: ArrayAdapter, device: Any) -> None:
    if name in ("float64", "complex128") and not adapter.supports_float64(device):
        raise TypeError(
            f"dtype {name} is not available in {adapter.xp.__name__} on device {device}; "
            "use float32 or complex64, or under JAX set jax_enable_x64"
        )


def cast(x: Array, name: str) -> Array:
    if get_dtype_name(x) == name:
        return x
    if isinstance(x, np.ndarray):
        return x.astype(name)
    adapter = get_adapter(x)
    check_dtype_supported(name, adapter, adapter.get_device(x))
    return adapter.xp.astype(x, getattr(adapter.xp, name))


def to_single(x: Array) -> Array:
    return cast(x, "complex64" if is_complex(x) else "float32")


def to_double(x: Array) -> Array:
    """`x` in double precision, or in single precision on a device that has no other."""
    names = ("float64", "complex128") if supports_float64(x) else ("float32", "complex64")
    return cast(x, names[is_complex(x)])
