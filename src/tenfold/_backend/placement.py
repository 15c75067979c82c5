"""Every decision to compute on the host in place of an array's own library and device.

Work on a device without float64 always goes to the host, because the solvers accumulate in double
precision. All other rules only save time, and `set_host_offload` turns them off.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import numpy as np

from tenfold._backend.adapter import Array, get_adapter, is_array, map_arrays
from tenfold._backend.dtypes import supports_float64
from tenfold._backend.transfer import is_on_accelerator, move_array, to_device_of, to_host

# Up to this many entries, NumPy's cheaper calls outweigh another library's faster arithmetic.
_MAX_HOST_ENTRIES = 1 << 17
# Work between PyTorch's CPU calls must not wake NumPy's threads, which spin against PyTorch's.
_MAX_BRIEF_HOST_ENTRIES = 1 << 11
# A GPU factorises with many small kernels in turn. Up to this many multiplications the host
# finishes sooner, copies included.
_MAX_HOST_FACTORIZATION_FLOPS = {"spectral": 140**3, "qr": 300_000}

_IS_OFFLOAD_ENABLED = ContextVar("is_offload_enabled", default=True)


@contextmanager
def set_host_offload(enabled: bool) -> Iterator[None]:
    """Turn the rules that only save time on or off, within a context."""
    token = _IS_OFFLOAD_ENABLED.set(enabled)
    try:
        yield
    finally:
        _IS_OFFLOAD_ENABLED.reset(token)


def should_compute_on_host(*arrays: Any, briefly: bool = False) -> bool:
    """Whether work on these arrays of one device belongs in NumPy; False if they are NumPy's.

    `briefly` is for work that alternates with calls of the arrays' own library.
    """
    first = arrays[0]
    if isinstance(first, np.ndarray) or (adapter := get_adapter(first)).is_sparse(first):
        return False
    if not supports_float64(first):
        return True
    if not (adapter.has_call_overhead and _IS_OFFLOAD_ENABLED.get()):
        return False
    is_brief = briefly and not is_on_accelerator(first)
    max_entries = _MAX_BRIEF_HOST_ENTRIES if is_brief else _MAX_HOST_ENTRIES
    return adapter.compiles_per_shape or all(math.prod(x.shape) <= max_entries for x in arrays)


def choose_result_template(x: Any, device: Any) -> Array | None:
    """An array on the device of a fit's result if the fit should run in NumPy, or else None."""
    if device is None:
        return x if should_compute_on_host(x) else None
    empty = np.zeros(0, np.float32)
    template = move_array(to_device_of(empty, x) if is_array(x) else empty, device=device)
    # A small tensor goes to the device that the caller named, unless no tensor should.
    is_any_size = get_adapter(template).compiles_per_shape or not supports_float64(template)
    return template if is_any_size and should_compute_on_host(template) else None


def move_for_factorization(matrix: Array, kind: str = "spectral") -> Array:
    """`matrix`, on the host if it is too small for its accelerator."""
    is_small = (
        is_on_accelerator(matrix)
        and _IS_OFFLOAD_ENABLED.get()
        and math.prod(matrix.shape) * min(matrix.shape[-2:]) <= _MAX_HOST_FACTORIZATION_FLOPS[kind]
    )
    return to_host(matrix) if is_small else matrix


def run_on_host_if_needed[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Run `function` in NumPy where its first argument, an array or a model, belongs on the host.

    The result returns to that argument's device, outside any autograd graph.
    """

    @wraps(function)
    def run_function(*arguments: Any, **options: Any) -> Any:
        first = arguments[0] if arguments else next(iter(options.values()), None)
        arrays = getattr(first, "arrays", (first,))
        if not should_compute_on_host(*arrays):
            return function(*arguments, **options)
        result = function(*map_arrays(to_host, arguments), **map_arrays(to_host, options))
        return map_arrays(lambda values: to_device_of(values, arrays[0]), result)

    return run_function
