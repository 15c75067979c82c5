"""Truncating the bonds of a ring or a train."""

from collections.abc import Sequence

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, real, reshape, to_contiguous
from tenfold._linalg.matrix import compute_dot, compute_eigh, compute_trace, orthonormalize_columns
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.rounding import compute_max_squared_error
from tenfold._linalg.subspace import TruncationRule
from tenfold._linalg.tt_svd import round_chain
from tenfold._models.ring_contraction import rotate_left
from tenfold._models.ring_norms import compute_bond_grams, compute_ring_norm

# Gram matrices are used while their rounding is at most this fraction of the squared error that is
# allowed or discarded. More extends them to tighter tolerances, and leaves less for truncation.
_MAX_NOISE_FRACTION = 0.25


def round_ring(cores: Sequence[Array], bonds: Sequence[int], rtol: float | None) -> list[Array]:
    """Open the ring at its smallest bond and round that chain; then do the same for that bond."""
    current_bonds = [core.shape[0] for core in cores]
    start = current_bonds.index(closing_bond := min(current_bonds))
    cores, bonds = rotate_left(cores, start), rotate_left(bonds, start)
    if closing_bond == 1 and (rounded := _round_train_by_grams(cores, bonds[1:], rtol)):
        return rotate_left(rounded, -start)
    max_squared_error = rtol and compute_max_squared_error(
        rtol, float(compute_ring_norm(cores)) ** 2, cores[0]
    )
    if closing_bond == 1:
        return rotate_left(round_chain(cores, bonds[1:], max_squared_error), -start)
    # Closing a chain over a bond R can amplify a squared error R times. The errors of the two
    # passes add, so they get 4/5 and 1/5 of the tolerance.
    cores = round_chain(
        cores, bonds[1:], max_squared_error and max_squared_error * 0.8**2 / closing_bond
    )
    cores = rotate_left(cores, -1)
    bonds = [bonds[0], *(core.shape[0] for core in cores[2:])]
    cores = round_chain(
        cores, bonds, max_squared_error and max_squared_error * 0.2**2 / cores[0].shape[0]
    )
    return rotate_left(rotate_left(cores, 1), -start)


def _round_train_by_grams(
    cores: Sequence[Array], bonds: Sequence[int], rtol: float | None
) -> list[Array] | None:
    """Truncate with matrix products in place of an orthogonalization; None if rounding forbids it.

    The square root of a bond's right Gram matrix stands for all cores after that bond.
    """
    eps = backend.get_eps(cores[0])
    if rtol is not None and rtol**2 * _MAX_NOISE_FRACTION < eps * len(cores):
        return None
    left_grams, right_grams = compute_bond_grams(cores)
    squared_norm = float(real(compute_dot(left_grams[0], right_grams[0])))
    noise = eps * sum(
        2 * float(real(compute_trace(left) * compute_trace(right))) + left.shape[0] * squared_norm
        for left, right in zip(left_grams, right_grams, strict=True)
    )
    max_squared_error = rtol and compute_max_squared_error(rtol, squared_norm, cores[0])
    if max_squared_error is not None and not noise < _MAX_NOISE_FRACTION * max_squared_error:
        return None
    result, current, squared_error = [], cores[0], 0.0
    for mode, (bond, right_gram) in enumerate(zip(bonds, right_grams, strict=True)):
        matrix = reshape(current, (-1, current.shape[2]))
        values, vectors = compute_eigh(right_gram)
        weighted = matrix @ (vectors * backend.asarray_like(np.sqrt(values), vectors))
        values, vectors = compute_eigh(adjoint(weighted) @ weighted)
        limit = max_squared_error and (max_squared_error - noise - squared_error) / len(
            bonds[mode:]
        )
        rank = TruncationRule(min(bond, matrix.shape[0]), limit).choose_rank(values)
        squared_error += float(values[rank:].sum())
        basis = orthonormalize_columns(weighted @ vectors[:, :rank])
        result.append(reshape(to_contiguous(basis), (*current.shape[:2], rank)))
        current = multiply_mode(cores[mode + 1], adjoint(basis) @ matrix, 0)
    if rtol is None and not noise < _MAX_NOISE_FRACTION**2 * squared_error:
        return None
    return [*result, to_contiguous(current)]
