"""Randomised subspace iteration, for ranks far below a mode's size."""

import math
from functools import partial

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import (
    Array,
    Generator,
    adjoint,
    draw_test_matrix,
)
from tenfold._linalg.matrix import (
    compute_eigh,
    compute_householder_basis,
    compute_real_dot,
    orthonormalize_columns,
)
from tenfold._linalg.subspace import (
    GRAM_NOISE,
    Subspace,
    TruncationRule,
    Unfoldings,
    compute_joint_gram,
    concat_unfoldings,
    find_leading_subspace,
    get_joint_shape,
    multiply_by_joint_gram,
)

# Products thinner than this are bound by memory traffic, and cost as much as one this wide.
_MIN_EFFECTIVE_COLUMNS = 16
# BLAS kernels work on this many columns at once: 24 columns cost less than 22 or 26.
_KERNEL_WIDTH = 8
# The call overhead of one iteration, in multiplications.
_ITERATION_OVERHEAD_FLOPS = 8e6
# A flat spectrum ends here; more iterations would gain little error.
_MAX_ITERATIONS = 30
# One iteration suffices if the last eigenvalue is below this fraction of the one at the rank.
_MAX_FAST_RATIO = 0.1
# Until two steps show the rate, those that remain gain at most this fraction of the last one.
_MAX_REMAINING_FRACTION = 0.25
# A Gram matrix is formed for modes up to this many sketch sizes, and iterated at least so far.
_MAX_GRAM_SIZE_RATIO = 12
_GRAM_TOL = 2e-4


def compute_sketch_size(rank: int) -> int:
    """An oversampled rank: more columns converge in fewer, costlier iterations."""
    return _KERNEL_WIDTH * ((rank + max(6, rank // 4) + _KERNEL_WIDTH // 2) // _KERNEL_WIDTH)


def is_sketch_cheaper(unfoldings: Unfoldings, sketch_size: int, iterations: int) -> bool:
    """Whether so many iterations cost fewer multiplications than a Gram matrix and its eigh."""
    row_count, column_count = get_joint_shape(unfoldings)
    short, long = sorted((row_count, column_count))
    direct_flops = short**2 * (0.7 * long + 2.5 * short + 2000)
    product_flops = short * long * max(sketch_size, _MIN_EFFECTIVE_COLUMNS)
    # An iteration also orthonormalises and rotates its basis, and factorises a small matrix.
    other_flops = sketch_size**2 * (5 * row_count + 2000) + _ITERATION_OVERHEAD_FLOPS
    iteration_flops = (2 * iterations + 1) * (product_flops + other_flops / 2)
    return 2 * sketch_size <= short and iteration_flops < direct_flops


def apply_power_step(unfoldings: Unfoldings, basis: Array) -> Array:
    return orthonormalize_columns(multiply_by_joint_gram(unfoldings, basis))


def apply_krylov_step(unfoldings: Unfoldings, basis: Array) -> Array:
    """The best basis of this rank in span(U, G U, G² U), for the Gram matrix G of M.

    It gains about as much as six power steps, and resolves only what G does.
    """
    (row_count, column_count), rank = get_joint_shape(unfoldings), basis.shape[1]
    gram_size = min(row_count, column_count)
    if gram_size > _MAX_GRAM_SIZE_RATIO * max(rank, _MIN_EFFECTIVE_COLUMNS):
        return apply_power_step(unfoldings, apply_power_step(unfoldings, basis))
    if gram_size <= 4 * rank:
        return find_leading_subspace(unfoldings, TruncationRule(rank)).basis
    if column_count < row_count:
        transposed = adjoint(concat_unfoldings(unfoldings))
        right_basis = apply_krylov_step(
            [(transposed, 0)], orthonormalize_columns(transposed @ basis)
        )
        return orthonormalize_columns(adjoint(transposed) @ right_basis)
    gram, xp = compute_joint_gram(unfoldings), backend.get_namespace(basis)
    image = orthonormalize_columns(gram @ basis)
    span = compute_householder_basis(xp.concat([basis, image, gram @ image], axis=1))
    return span @ compute_eigh(adjoint(span) @ (gram @ span))[1][:, :rank]


def _is_convergence_fast(subspace: Subspace, rank: int) -> bool:
    """Whether one iteration from `subspace` should settle its leading `rank` directions."""
    eigenvalues = subspace.eigenvalues
    noise = GRAM_NOISE * backend.get_eps(subspace.basis) * eigenvalues.sum()
    return bool(eigenvalues[-1] <= max(_MAX_FAST_RATIO * eigenvalues[rank - 1], noise))


def find_dominant_range(
    unfoldings: Unfoldings,
    rank: int,
    sketch_size: int,
    squared_norm: float,
    tol: float,
    rng: Generator,
    start: Subspace | None = None,
) -> Subspace:
    """`sketch_size` orthonormal columns that hold the leading `rank` directions of M, in order.

    Stops once further steps would lower the squared error of those directions by less than the
    fraction `tol` of it. `squared_norm` is ‖M‖², and `start` this function's result on a sketch.
    """
    x = unfoldings[0][0]
    noise = GRAM_NOISE * backend.get_eps(x) * squared_norm
    rows, columns = get_joint_shape(unfoldings)
    # One Gram matrix costs as much as a few thin products with M, and makes all later ones cheap.
    uses_gram = (
        2 * rows <= columns
        and rows <= _MAX_GRAM_SIZE_RATIO * max(sketch_size, _MIN_EFFECTIVE_COLUMNS)
        and not (start and _is_convergence_fast(start, rank))
    )
    multiply = (
        compute_joint_gram(unfoldings).__matmul__
        if uses_gram
        else partial(multiply_by_joint_gram, unfoldings)
    )
    tol = min(tol, _GRAM_TOL) if uses_gram else tol
    # Beyond a sketch's rank its basis is arbitrary, and may be orthogonal to the rest of M.
    if start is None or start.eigenvalues[rank - 1] <= noise:
        basis = orthonormalize_columns(multiply(draw_test_matrix(rng, (rows, sketch_size), x)))
    else:
        basis = backend.cast(start.basis, backend.get_dtype_name(x))
    previous_decrease = math.inf
    for _ in range(_MAX_ITERATIONS):
        image = multiply(basis)
        eigenvalues, rotation = compute_eigh(adjoint(basis) @ image)
        basis, image = basis @ rotation, image @ rotation
        squared_error = squared_norm - float(eigenvalues[:rank].sum())
        if squared_error <= noise:
            # Rounding hides the progress. Each step with M itself resolves another factor √eps.
            basis = orthonormalize_columns(image)
            for _ in range(int(uses_gram) + int(eigenvalues[rank - 1] <= noise)):
                basis = apply_power_step(unfoldings, basis)
            break
        # Half a step raises an eigenvalue λ by ‖M Mᴴ u − λ u‖² / λ: the decrease needs no pass.
        kept = np.maximum(eigenvalues[:rank], noise / GRAM_NOISE)
        residual = image[:, :rank] - basis[:, :rank] * backend.asarray_like(kept, image)
        residual = residual * backend.asarray_like(kept**-0.5, image)
        decrease = compute_real_dot(residual, residual)
        # Shifting centres the discarded eigenvalues on zero, which speeds up a flat spectrum.
        basis = orthonormalize_columns(image - float(eigenvalues[-1]) / 2 * basis)
        ratio = min(decrease / previous_decrease, 0.9)
        # The fraction of the error that a step leaves is about the square of this ratio.
        gap_ratio = min(eigenvalues[-1] / kept[-1], _MAX_REMAINING_FRACTION)
        if decrease * max(gap_ratio, ratio / (1 - ratio)) <= tol * squared_error:
            break
        previous_decrease = decrease
    return Subspace(basis, eigenvalues)
