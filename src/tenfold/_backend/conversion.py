"""Users' values as floating-point arrays and index lists."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold._backend.adapter import Array, HostArray, get_adapter, is_array, is_host_array
from tenfold._backend.dtypes import (
    FLOAT_DTYPES,
    cast,
    get_common_dtype,
    get_dtype_name,
    supports_float64,
)
from tenfold._backend.indexing import take
from tenfold._backend.transfer import check_same_device, detach, to_host

_HOST_DTYPES = {"f2": "float32", "f4": "float32", "c8": "complex64"}


def as_floating(name: str, value: Any) -> Array:
    """`value` as an array of one of the four dtypes that tenfold computes in."""
    if get_adapter(value).is_sparse(value):
        raise TypeError(f"{name} is a sparse array; pass a dense one, or its entries to complete()")
    if isinstance(value, np.ndarray | np.generic) or not is_array(value):
        return _as_host_floating(name, value)
    kind = get_dtype_name(value)
    if kind in FLOAT_DTYPES:
        return value
    if kind.startswith("complex"):
        return cast(value, "complex64")
    return cast(value, "float64" if "float" not in kind and supports_float64(value) else "float32")


def _as_host_floating(name: str, value: Any) -> HostArray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype == object and hasattr(value, "to_numpy") and _has_numeric_columns(value):
        # pandas converts its nullable dtypes to objects unless it is given a value for NA.
        array = value.to_numpy(float, na_value=np.nan)
    kind = array.dtype.kind
    if kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, not values of dtype {array.dtype}")
    default_dtype = "complex128" if kind == "c" else "float64"
    return array.astype(_HOST_DTYPES.get(array.dtype.str[1:], default_dtype), copy=False)


def _has_numeric_columns(frame: Any) -> bool:
    dtypes: Any = getattr(frame, "dtypes", object)
    return all(getattr(dtype, "kind", "O") in "biuf" for dtype in np.ravel(dtypes))


def move_input_to_host(x: Any) -> Any:
    """Another library's array as a floating NumPy array, and any other input as it is."""
    return to_host(as_floating("x", x)) if is_array(x) and not is_host_array(x) else x


def check_tensor_shape(shape: Sequence[int]) -> None:
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"x must have two or more modes, none empty, not shape {tuple(shape)}")


def as_family(name: str, values: Sequence[Any]) -> list[Array]:
    """The arrays of one model: floating, of one dtype, in one library and on one device."""
    arrays = [as_floating(name, value) for value in values]
    check_same_device(name, arrays)
    dtype = get_common_dtype(arrays)
    return [cast(array, dtype) for array in arrays]


def as_indices(indices: Any, shape: Sequence[int]) -> HostArray:
    """Checked (m, order) positions in a tensor of `shape`, as int64 on the host."""
    positions = to_host(indices)
    if positions.size == 0:
        return np.zeros((0, len(shape)), dtype=np.int64)
    if positions.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {positions.dtype}")
    if positions.ndim != 2 or positions.shape[1] != len(shape):
        raise ValueError(
            f"indices must have shape (m, {len(shape)}), one row per entry, not {positions.shape}"
        )
    # Checked here because CuPy wraps an index that is out of range.
    for mode, size in enumerate(shape):
        column = positions[:, mode]
        if column.min() < 0 or column.max() >= size:
            row = int(np.argmax((column < 0) | (column >= size)))
            reason = "negative" if column[row] < 0 else "out of range"
            raise ValueError(
                f"indices[{row}] = {tuple(positions[row].tolist())} is {reason}: "
                f"mode {mode} takes 0 to {size - 1}"
            )
    return positions.astype(np.int64, copy=False)


def as_entries(indices: Any, values: Any, shape: Sequence[int]) -> tuple[HostArray, Array]:
    """Distinct positions in C order, with their values. A NaN or masked value is left out."""
    positions = as_indices(indices, shape)
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), np.nan, as_floating("values", values.data))
    values = detach(as_floating("values", values))
    if tuple(values.shape) != (len(positions),):
        raise ValueError(
            f"values must have shape ({len(positions)},), one per row of indices, "
            f"not {tuple(values.shape)}"
        )
    host_values = to_host(values)
    if np.isinf(host_values).any():
        raise ValueError(f"values[{np.argmax(np.isinf(host_values))}] is infinite")
    observed_rows = np.flatnonzero(~np.isnan(host_values))
    if not len(observed_rows):
        raise ValueError("values has no observed entry: it is empty, or all NaN")
    keys = compute_index_keys(positions, shape)[observed_rows]
    order = np.argsort(keys, kind="stable")
    rows, repeated = observed_rows[order], np.flatnonzero(np.diff(keys[order]) == 0)
    conflicts = repeated[host_values[rows[repeated]] != host_values[rows[repeated + 1]]]
    if len(conflicts):
        first, second = rows[conflicts[0]], rows[conflicts[0] + 1]
        raise ValueError(
            f"indices has the duplicate {tuple(positions[first].tolist())}, in rows {first} and "
            f"{second}, with the different values {host_values[first]} and {host_values[second]}"
        )
    rows = np.delete(rows, repeated + 1)
    return positions[rows], take(values, rows)


def compute_index_keys(positions: HostArray, shape: Sequence[int]) -> HostArray:
    """Integers that sort as the positions do, even where flat indices would overflow."""
    keys, key_range = np.zeros(len(positions), dtype=np.int64), 1
    for column, size in zip(positions.T, shape, strict=True):
        if key_range * size >= 2**63:
            keys, key_range = np.unique(keys, return_inverse=True)[1], len(keys)
        keys, key_range = keys * size + column, key_range * size
    return keys
