"""Gathers, scatters and updates. Indices may be on the host or beside the values.

An update may overwrite its argument, and callers use its result: some arrays are immutable.
"""

import numpy as np

from tenfold._backend.adapter import Array, HostArray, get_adapter
from tenfold._backend.dtypes import is_complex
from tenfold._backend.layout import reshape
from tenfold._backend.transfer import create_zeros, to_device_of


def take(x: Array, indices: Array, axis: int = 0) -> Array:
    """Slices of `x` at indices that are known to be in range."""
    return get_adapter(x).take(x, to_device_of(indices, x), axis)


def scatter_add(values: Array, indices: Array, length: int, axis: int = 0) -> Array:
    """`length` slices along `axis`, each the sum of the slices of `values` that have its index.

    `axis` is 0, or 1 for a matrix.
    """
    adapter, indices = get_adapter(values), to_device_of(indices, values)
    if not is_complex(values):
        return adapter.scatter_add(values, indices, length, axis)
    real_sums = adapter.scatter_add(adapter.xp.real(values), indices, length, axis)
    return real_sums + 1j * adapter.scatter_add(adapter.xp.imag(values), indices, length, axis)


def set_rows(table: Array, indices: Array, values: Array) -> Array:
    """`table` with `values` in the rows at distinct `indices`."""
    return get_adapter(table).set_rows(table, to_device_of(indices, table), values)


def set_flat_entries(buffer: Array, indices: HostArray, value: float) -> Array:
    """`buffer` with `value` at these indices in C order."""
    flat = reshape(buffer, (-1,))
    return reshape(set_rows(flat, indices, create_zeros(indices.shape, flat) + value), buffer.shape)


def add_rows(table: Array, indices: HostArray, values: Array) -> Array:
    """`table` with each of `values` added to its row, at a cost that follows their number."""
    distinct, inverse = np.unique(indices, return_inverse=True)
    sums = scatter_add(values, inverse, len(distinct))
    return set_rows(table, distinct, take(table, distinct) + sums)


def exponentiate_buffer(buffer: Array, max_exponent: float | None = None) -> Array:
    """exp(min(buffer, max_exponent))."""
    return get_adapter(buffer).exponentiate_buffer(buffer, max_exponent)


def count_per_row(flags: Array) -> HostArray:
    return get_adapter(flags).count_per_row(flags)
