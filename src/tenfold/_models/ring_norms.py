"""Inner products and norms of rings and trains."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import matmul

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, conj, get_namespace, real, reshape
from tenfold._linalg.matrix import compute_norm
from tenfold._linalg.tt_svd import orthogonalize_left
from tenfold._models.cancellation import is_accurate_sum
from tenfold._models.ring_contraction import compute_transfer_matrix, rotate_left
from tenfold._models.ring_conversion import convert_ring_to_train


def compute_ring_inner(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Σ conj(left)·right over the tensors of two lists of cores."""
    bond_products = [a.shape[0] * b.shape[0] for a, b in zip(left, right, strict=True)]
    if min(bond_products) > 1:
        return _compute_product_trace(list(map(compute_transfer_matrix, left, right)))
    # An open chain needs no transfer matrices, which would cost a factor R more.
    start = bond_products.index(1)
    *_, overlap = _iter_overlaps(rotate_left(left, start), rotate_left(right, start))
    return overlap[0, 0]


def compute_ring_norm(cores: Sequence[Array]) -> Array:
    """The norm from Gram matrices or, where their terms cancel, by orthogonalization."""
    xp, bonds = get_namespace(cores[0]), [core.shape[0] for core in cores]
    cores = rotate_left(cores, bonds.index(min(bonds)))
    double_cores = list(map(backend.to_double, cores))
    if min(bonds) > 1:
        transfers = list(map(compute_transfer_matrix, double_cores, double_cores))
        squared_norm = real(_compute_product_trace(transfers))
        magnitude = _compute_product_trace(list(map(xp.abs, transfers)))
    else:
        left_grams, right_grams = compute_bond_grams(double_cores)
        squared_norm = real(xp.sum(left_grams[0] * right_grams[0].mT))
        diagonals = (
            xp.concat([xp.linalg.diagonal(gram) for gram in grams])
            for grams in (left_grams, right_grams)
        )
        magnitude = real(reduce(matmul, diagonals))
    if is_accurate_sum(squared_norm, magnitude):
        dtype = "float32" if backend.is_single(cores[0]) else "float64"
        return backend.cast(xp.sqrt(squared_norm), dtype)
    return compute_norm(orthogonalize_left(convert_ring_to_train(cores))[-1])


def compute_bond_grams(cores: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """For each inner bond of a train, Aᴴ A and B Bᴴ, where A B is the unfolding at that bond."""
    right_grams: list[Array] = []
    for core in cores[:0:-1]:
        rows = reshape(core, (core.shape[0], -1))
        weighted = reshape(core, (-1, core.shape[2])) @ right_grams[-1] if right_grams else core
        right_grams.append(reshape(weighted, rows.shape) @ conj(rows).mT)
    return list(_iter_overlaps(cores[:-1], cores[:-1])), right_grams[::-1]


def _iter_overlaps(left: Sequence[Array], right: Sequence[Array]) -> Iterator[Array]:
    """After each pair of cores, Aᴴ B for the open chains A and B up to there."""
    overlap = None
    for a, b in zip(left, right, strict=True):
        carried = b if overlap is None else overlap @ reshape(b, (b.shape[0], -1))
        overlap = adjoint(reshape(a, (-1, a.shape[2]))) @ reshape(carried, (-1, b.shape[2]))
        yield overlap


def _compute_product_trace(transfers: Sequence[Array]) -> Array:
    *others, last = transfers
    return get_namespace(last).sum(reduce(matmul, others) * last.mT)
