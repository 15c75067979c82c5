"""Starts for a CP fit, as factors of shape (batch, rank, size)."""

from collections.abc import Sequence

import numpy as np

from tenfold._backend import (
    Array,
    Generator,
    adjoint,
    asarray_like,
    draw_gaussian,
    get_namespace,
    invert_permutation,
    is_complex,
    move_for_factorization,
    permute,
    real,
    reshape,
    take,
    to_device_of,
    to_host,
)
from tenfold._decomposition.cp.als import Problem
from tenfold._linalg.matrix import compute_svd, diagonalize_hermitian

# New components start at this fraction of the residual's norm. Larger ones disturb the others;
# smaller ones take more sweeps to grow.
_NEW_COMPONENT_SCALE = 0.1


def draw_random_factors(
    problem: Problem, rank: int, start_count: int, generator: Generator, norm: float = 1.0
) -> list[Array]:
    """Return random factors whose model has about the given `norm`."""
    target, factors = problem.target, []
    for group in problem.groups:
        shape = (start_count, rank, target.shape[group[0]])
        if group[0] in problem.nonnegative_modes:
            # Cubing lowers the cosine between non-negative columns from 0.75 to 0.44.
            factor = asarray_like(
                generator.random(shape) ** 3 * (7 / shape[2]) ** 0.5, target.template
            )
        else:
            factor = draw_gaussian(generator, shape, target.template) / shape[2] ** 0.5
        factors += [factor] * len(group)
    return [*factors[:-1], factors[-1] * (norm / rank**0.5)]


def compute_orthogonal_terms(x: Array, max_rank: int, first_mode: int = 0) -> list[Array]:
    """Return the `max_rank` largest terms of an expansion of `x` in orthogonal rank-1 tensors.

    Singular value decompositions split off one mode after another, from `first_mode` on. The last
    of those modes carries the weights, in descending order. For a matrix this is its truncated SVD.
    """
    xp = get_namespace(x)
    order = [(first_mode + offset) % x.ndim for offset in range(x.ndim)]
    factors: list[Array] = []
    remainders = reshape(permute(x, order), (1, -1))
    for mode in order[:-1]:
        left, right = _split_matrices(reshape(remainders, (remainders.shape[0], x.shape[mode], -1)))
        right = reshape(right, (-1, right.shape[2]))
        kept = xp.argsort(-real(xp.vecdot(right, right)))[: min(max_rank, right.shape[0])]
        factors = [take(factor, kept // left.shape[1]) for factor in factors]
        factors.append(take(reshape(left, (-1, x.shape[mode])), kept))
        remainders = take(right, kept)
    factors.append(remainders)
    return [factors[index][None, :, :] for index in invert_permutation(order)]


def share_factors(problem: Problem, factors: Sequence[Array]) -> list[Array]:
    """Return each component projected on the tensors that repeat its first vector in each group."""
    xp, factors = get_namespace(factors[0]), list(factors)
    for group in problem.groups:
        if len(group) > 1:
            norms = xp.linalg.vector_norm(factors[group[0]], axis=2, keepdims=True)
            unit = factors[group[0]] / xp.where(norms > 0, norms, xp.ones_like(norms))
            for mode in group:
                factors[-1] = factors[-1] * xp.vecdot(unit, factors[mode])[..., None]
                factors[mode] = unit
    return factors


def _split_matrices(matrices: Array) -> tuple[Array, Array]:
    """Return Uᵀ and Σ Vᴴ of each matrix, with the singular values in ascending order."""
    if matrices.shape[1] <= matrices.shape[2]:
        # The split is exact for any unitary U, so the Gram matrix's precision suffices.
        grams = move_for_factorization(matrices @ adjoint(matrices))
        left = to_device_of(diagonalize_hermitian(grams)[1], matrices)
        return left.mT, adjoint(left) @ matrices
    xp = get_namespace(matrices)
    left, values, right = compute_svd(matrices)
    return xp.flip(left.mT, axis=1), xp.flip(right * values[..., None], axis=1)


def solve_matrix_pencil(core: Array, generator: Generator) -> list[Array]:
    """Return the factors of a CP tensor whose rank equals its two largest mode sizes.

    Two random combinations of slices are A D Bᵀ with different diagonal matrices D, so A holds
    the eigenvectors of their quotient. The result is exact without noise, however collinear the
    factors are. The Array API has no general eigensolver, so this runs on the host.
    """
    order = sorted(range(core.ndim), key=lambda mode: -core.shape[mode])
    x, rank = to_host(core).transpose(order), max(core.shape)
    slices = x.reshape(rank, rank, -1)
    first, second = np.moveaxis(slices @ generator.standard_normal((slices.shape[2], 2)), 2, 0)
    vectors = np.linalg.eig(first @ np.linalg.pinv(second))[1]
    # A conjugate pair of eigenvectors spans the same plane as re + im and re − im.
    vectors = vectors if is_complex(core) else vectors.real + vectors.imag
    remainders, factors = np.linalg.pinv(vectors) @ x.reshape(rank, -1), [vectors.T]
    for size in x.shape[1:-1]:
        left, right = _split_matrices(remainders.reshape(rank, size, -1))
        remainders = right[:, -1]
        factors.append(left[:, -1])
    factors.append(remainders)
    return [asarray_like(factors[index][None], core) for index in invert_permutation(order)]


def resize_factors(
    problem: Problem, factors: Sequence[Array], rank: int, error: float, generator: Generator
) -> list[Array]:
    """Drop the smallest components of one start, or add random ones, to reach `rank`."""
    xp, current_rank = get_namespace(factors[0]), factors[0].shape[1]
    if current_rank >= rank:
        weights = xp.prod(
            xp.stack([xp.linalg.vector_norm(z[0, ...], axis=1) for z in factors]), axis=0
        )
        return [take(factor, xp.argsort(-weights)[:rank], 1) for factor in factors]
    norm = _NEW_COMPONENT_SCALE * error
    added = draw_random_factors(problem, rank - current_rank, 1, generator, norm)
    return [xp.concat(pair, axis=1) for pair in zip(factors, added, strict=True)]
