"""Matrix factorisations and norms that behave alike in every library."""

import math

import numpy as np

from tenfold._backend import (
    Array,
    HostArray,
    adjoint,
    cast,
    conj,
    count_entries,
    detach,
    get_adapter,
    get_cached_identity,
    get_dtype_name,
    get_eps,
    get_namespace,
    is_complex,
    is_on_accelerator,
    is_single,
    move_for_factorization,
    read_scalar,
    real,
    reshape,
    to_device_of,
    to_double,
    to_host,
    to_memory_order,
    to_single,
)
from tenfold._linalg.mode_products import multiply_matrices

# Below this many operations, Householder QR beats the several calls of Cholesky QR.
_MAX_HOUSEHOLDER_FLOPS = 500_000
# Column norms for which Cholesky QR's Gram matrix neither underflows nor overflows in float32.
_MIN_COLUMN_NORM, _MAX_COLUMN_NORM = 1e-12, 1e15
# The largest loss of orthogonality in Cholesky QR that a second step repairs.
_MAX_ORTHOGONALITY_LOSS = 1e-2
# The largest power of two in one multiplication, which float32 must hold.
_MAX_EXPONENT_STEP = 100


def compute_dot(a: Array, b: Array) -> Array:
    """Σ conj(a)·b over arrays of one shape, as a 0-d array."""
    return conj(reshape(a, (-1,))) @ reshape(b, (-1,))


def compute_real_dot(a: Array, b: Array) -> float:
    return float(real(compute_dot(a, b)))


def compute_max_magnitude(x: Array) -> float:
    """max |x|, over real and imaginary parts, without a temporary of the size of x."""
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":
        return float(max(x.max(), -x.min()))
    xp = get_namespace(x)
    x = detach(x)
    parts = (xp.real(x), xp.imag(x)) if is_complex(x) else (x,)
    bounds = xp.stack([bound for part in parts for bound in (xp.max(part), -xp.min(part))])
    return read_scalar(xp.max(bounds), default=0.5)


def compute_exponent(x: Array) -> int:
    """The e for which x · 2^−e has its largest entry in [1/2, 1)."""
    return math.frexp(compute_max_magnitude(x))[1]


def ldexp(x: Array, exponent: int) -> Array:
    """x · 2^exponent, exactly, even where that power of two is outside the dtype's range."""
    while exponent:
        step = max(-_MAX_EXPONENT_STEP, min(_MAX_EXPONENT_STEP, exponent))
        x, exponent = x * 2.0**step, exponent - step
    return x


def compute_norm(x: Array) -> Array:
    """The Frobenius norm as a differentiable 0-d array, safe from overflow and underflow."""
    exponent = compute_exponent(x)
    flat = reshape(to_memory_order(ldexp(x, -exponent)), (-1,))
    return ldexp(get_namespace(x).linalg.vector_norm(flat), exponent)


def diagonalize_hermitian(hermitian: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and eigenvectors of a batch, both left on the device."""
    eigh = get_adapter(hermitian).linalg.eigh
    if not (is_single(hermitian) and is_on_accelerator(hermitian)):
        return eigh(hermitian)
    # In single precision, cuSOLVER fails to converge on some matrices that lack rank.
    values, vectors = eigh(to_double(hermitian))
    return to_single(values), to_single(vectors)


def compute_eigh(hermitian: Array) -> tuple[HostArray, Array]:
    """Eigenvalues (on the host, float64, not negative) and eigenvectors, largest first."""
    moved = move_for_factorization(hermitian)
    # Negating gives the descending order without a reversed copy of the vectors.
    values, vectors = diagonalize_hermitian(-moved)
    return np.maximum(-to_host(values), 0.0, dtype=np.float64), to_device_of(vectors, hermitian)


def compute_svd(matrix: Array) -> tuple[Array, Array, Array]:
    moved = move_for_factorization(matrix)
    left, values, right = get_adapter(moved).compute_svd(moved)
    return to_device_of(left, matrix), to_device_of(values, matrix), to_device_of(right, matrix)


def solve_left(matrix: Array, right_sides: Array) -> Array:
    """matrix⁻¹ · right_sides for regular matrices, with broadcast batch axes and no host read."""
    adapter = get_adapter(matrix)
    if matrix.shape[:-2] != right_sides.shape[:-2]:
        # CuPy does not broadcast, and PyTorch may take `right_sides` for a batch of vectors.
        batch_shape = np.broadcast_shapes(matrix.shape[:-2], right_sides.shape[:-2])
        matrix, right_sides = (
            adapter.xp.broadcast_to(x, (*batch_shape, *x.shape[-2:])) for x in (matrix, right_sides)
        )
    return adapter.solve(matrix, right_sides)


def solve_definite(matrix: Array, right_sides: Array) -> Array:
    """`solve_left` for positive definite matrices, without broadcasting."""
    return get_adapter(matrix).solve_definite(matrix, right_sides)


def solve_right(left_sides: Array, matrix: Array) -> Array:
    """left_sides · matrix⁻¹."""
    return solve_left(matrix.mT, left_sides.mT).mT


def compute_trace(matrix: Array) -> Array:
    return get_adapter(matrix).compute_trace(matrix)


def add_damping(gram: Array, fraction: float) -> Array:
    """A Gram matrix made definite by adding `fraction` of its trace to its diagonal."""
    tiny = 1e-30 if is_single(gram) else 1e-200
    damping = fraction * compute_trace(gram) + tiny
    damping = damping if gram.ndim == 2 else damping[..., None, None]
    return gram + damping * get_cached_identity(gram.shape[-1], gram)


def factorize_cholesky(hermitian: Array) -> tuple[Array, Array]:
    """Lower factors of a batch, and an array of flags for those that exist; no host read.

    The factor of a matrix that is not positive definite is arbitrary, and may hold NaN.
    """
    return get_adapter(hermitian).compute_cholesky(hermitian)


def compute_cholesky(hermitian: Array) -> Array | None:
    """The lower factor, or None if the matrix is not positive definite."""
    lower, is_definite = factorize_cholesky(hermitian)
    return lower if is_definite else None


def orthonormalize_columns(matrix: Array) -> Array:
    """Q of a thin QR factorisation, orthonormal to rounding even if the matrix lacks rank."""
    rows, columns = matrix.shape
    if rows >= 2 * columns and count_entries(matrix) * columns > _MAX_HOUSEHOLDER_FLOPS:
        basis = _compute_cholesky_basis(matrix)
        if basis is not None:
            return basis
        if (double := to_double(matrix)) is not matrix:
            return cast(orthonormalize_columns(double), get_dtype_name(matrix))
    return compute_householder_basis(matrix)


def compute_householder_basis(matrix: Array) -> Array:
    moved = move_for_factorization(matrix, "qr")
    return to_device_of(get_adapter(moved).linalg.qr(moved)[0], matrix)


def _compute_cholesky_basis(matrix: Array) -> Array | None:
    """Q by Cholesky QR, repeated once if needed, or None where conditioning forbids it."""
    columns = matrix.shape[1]
    for _ in range(2):
        with np.errstate(over="ignore", invalid="ignore"):
            gram = move_for_factorization(multiply_matrices(adjoint(matrix), matrix))
        xp = get_namespace(gram)
        column_norms = xp.sqrt(real(xp.linalg.diagonal(gram)))
        host_norms = to_host(column_norms)
        if not _MIN_COLUMN_NORM < host_norms.min() <= host_norms.max() < _MAX_COLUMN_NORM:
            return None
        lower = compute_cholesky(gram / (column_norms[:, None] * column_norms))
        if lower is None:
            return None
        whitening = adjoint(solve_left(lower, get_cached_identity(columns, lower)))
        # Orthogonality is lost in proportion to the squared condition number, which this tracks.
        amplification = compute_real_dot(whitening, whitening)
        if not amplification * get_eps(matrix) < _MAX_ORTHOGONALITY_LOSS:
            return None
        matrix = matrix @ to_device_of(whitening / column_norms[:, None], matrix)
        if amplification < 4 * columns:
            break
    return matrix
