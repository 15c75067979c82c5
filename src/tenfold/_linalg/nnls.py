"""Batched normal equations H Z = F, with or without the constraint Z ≥ 0.

Z and F have shape (batch, rank, size). H has shape (batch, rank, rank), or (batch, size, rank,
rank) where each column of Z has its own matrix.
"""

from tenfold._backend import (
    Array,
    conj,
    count_entries,
    create_identity,
    create_zeros,
    get_block_size,
    get_eps,
    get_namespace,
    iter_slices,
    permute,
)
from tenfold._linalg.matrix import solve_left

# The exact solver exchanges all violating variables for this many rounds, and then only the last
# one of each column, which is slower but cannot cycle.
_FULL_EXCHANGE_ROUND_COUNT = 10
_ROUNDS_PER_VARIABLE = 20


def compute_weighted_grams(design: Array, weights: Array) -> Array:
    """Return H of shape (1, size, rank, rank), for a (rank, m) design and (size, m) weights."""
    step = get_block_size(design) // count_entries(design)
    grams = [
        (weights[block, None, :] * conj(design)) @ design.mT
        for block in iter_slices(weights.shape[0], step)
    ]
    return get_namespace(design).concat(grams)[None, ...]


def multiply_normal_matrix(matrix: Array, unknowns: Array) -> Array:
    """Return H Z."""
    if matrix.ndim == 3:
        return matrix @ unknowns
    return (matrix @ unknowns.mT[..., None])[..., 0].mT


def solve_normal_equations(matrix: Array, right_hand_side: Array) -> Array:
    """Return H⁻¹ F."""
    if matrix.ndim == 3:
        return solve_left(matrix, right_hand_side)
    return solve_left(matrix, right_hand_side.mT[..., None])[..., 0].mT


def run_hals(matrix: Array, right_hand_side: Array, start: Array, pass_count: int) -> Array:
    """Return Z ≥ 0 after `pass_count` passes of coordinate descent over the rows of `start`.

    This is hierarchical alternating least squares (HALS). H must be real with a positive diagonal.
    """
    xp, rank = get_namespace(start), start.shape[1]
    matrices = matrix[..., None] if matrix.ndim == 3 else permute(matrix, (0, 2, 3, 1))
    diagonal = xp.linalg.diagonal(matrix)
    diagonal = diagonal[..., None] if matrix.ndim == 3 else diagonal.mT
    scaled = matrices / diagonal[:, :, None, :]
    couplings = [scaled[:, :, row, :] for row in range(rank)]
    # The scaled gradient is kept current, so that no row is assigned in place.
    gradient = (multiply_normal_matrix(matrix, start) - right_hand_side) / diagonal
    rows = [start[:, row : row + 1, :] for row in range(rank)]
    for _ in range(pass_count):
        for row, coupling in enumerate(couplings):
            decrease = xp.minimum(gradient[:, row : row + 1, :], rows[row])
            rows[row] = rows[row] - decrease
            gradient = gradient - coupling * decrease
    return xp.concat(rows, axis=1)


def solve_nonnegative(matrix: Array, right_hand_side: Array) -> Array:
    """Return the exact Z ≥ 0 by block principal pivoting, for a real, positive definite H.

    Each round reads one flag from the device.
    """
    xp, rank = get_namespace(matrix), matrix.shape[-1]
    matrices = matrix[:, None, :, :] if matrix.ndim == 3 else matrix
    identity, vectors = create_identity(rank, matrix), right_hand_side.mT
    tolerance = rank * get_eps(matrix) * xp.max(xp.abs(vectors), axis=-1, keepdims=True)
    is_free = vectors > 0
    for round_index in range(_FULL_EXCHANGE_ROUND_COUNT + _ROUNDS_PER_VARIABLE * rank):
        reduced = xp.where(is_free[..., :, None] & is_free[..., None, :], matrices, identity)
        solution = solve_left(reduced, xp.where(is_free, vectors, 0 * vectors)[..., None])
        gradient = (matrices @ solution)[..., 0] - vectors
        violates = xp.where(is_free, solution[..., 0] < 0, gradient < -tolerance)
        if not bool(xp.any(violates)):
            break
        if round_index >= _FULL_EXCHANGE_ROUND_COUNT:
            counts = xp.cumulative_sum(xp.astype(violates, matrix.dtype), axis=-1)
            violates = violates & (counts == counts[..., -1:])
        is_free = is_free ^ violates
    return clip_negative(solution[..., 0].mT)


def clip_negative(values: Array) -> Array:
    """Return max(values, 0)."""
    return get_namespace(values).maximum(values, create_zeros((), values))
