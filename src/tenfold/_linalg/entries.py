"""Kernels on lists of entries. The entries run along the last axis, where loops are fastest."""

from collections.abc import Sequence

from tenfold import _backend as backend
from tenfold._backend import Array, get_adapter, reshape, take, to_contiguous


def gather_factor_rows(factor: Array, indices: Array) -> Array:
    """The factor's rows at `indices`, as the columns of an (r, m) array."""
    if factor.shape[0] <= indices.shape[0]:
        return take(to_contiguous(factor.mT), indices, 1)
    return to_contiguous(take(factor, indices).mT)


def contract_first_mode(partial: Array, rows: Array) -> Array:
    """Σ_a partial[a, b, m] · rows[a, m], for a partial of shape (a·b, m)."""
    blocks = reshape(partial, (rows.shape[0], -1, rows.shape[1]))
    return get_adapter(blocks).contract_entrywise(blocks, rows, 0)


def contract_last_mode(partial: Array, rows: Array) -> Array:
    """Σ_b partial[a, b, m] · rows[b, m], for a partial of shape (a·b, m)."""
    blocks = reshape(partial, (-1, *rows.shape))
    return get_adapter(blocks).contract_entrywise(blocks, rows, 1)


def contract_all_modes(partial: Array, rows: Sequence[Array]) -> Array:
    """One value per entry, from contracting every mode of `partial` with that entry's rows."""
    for mode_rows in rows:
        partial = contract_first_mode(partial, mode_rows)
    return partial[0, :]


def compute_entry_values(core: Array, rows: Sequence[Array]) -> Array:
    return contract_all_modes(reshape(core, (core.shape[0], -1)).mT @ rows[0], rows[1:])


def compute_row_kronecker(rows: Sequence[Array]) -> Array:
    """Each entry's Kronecker product of its rows."""
    product = rows[0]
    for mode_rows in rows[1:]:
        product = reshape(product[:, None, :] * mode_rows, (-1, mode_rows.shape[1]))
    return product


def scatter_to_dense(values: Array, indices: Array, length: int) -> Array:
    """A vector of zeros with `values` at distinct `indices`."""
    return backend.set_rows(backend.create_zeros((length,), values), indices, values)
