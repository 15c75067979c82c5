"""TT-SVD, and the orthogonalisation and rounding of a chain of cores."""

from collections.abc import Sequence

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, HostArray, adjoint, permute, reshape, to_contiguous
from tenfold._linalg.group_truncation import TruncationStep, truncate_group
from tenfold._linalg.matrix import orthonormalize_columns
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace

# The fraction of the error limit that an oversampled bond may use. A smaller one leaves more
# choice to the later truncation, and makes the TT-SVD slower.
_OVERSAMPLED_ERROR_FRACTION = 0.9
# Up to this many entries, planning a sketch and a memory layout costs more than it could save.
_MAX_SMALL_ENTRIES = 1 << 13


def compute_tt_svd(
    x: Array,
    bonds: Sequence[int],
    generator: Generator,
    max_squared_error: float | None = None,
    oversample: bool = False,
    squared_norm: float | None = None,
) -> list[Array]:
    """Cores of x with inner bonds up to `bonds`, or lower ones within `max_squared_error`.

    With `oversample`, the bonds are larger than that limit needs, for a later truncation.
    All cores but the last are left-orthogonal. The error is within √(N−1) of the best.
    `squared_norm` is ‖x‖², which may save a read.
    """
    cores, left = [], 1
    for mode, bond in enumerate(bonds):
        length = x.shape[0] // left
        # The bonds' tails overlap, so an oversampled one may need nearly all of the error limit.
        divisor = 1 / _OVERSAMPLED_ERROR_FRACTION if oversample else len(bonds) - mode
        rule = TruncationRule(bond, max_squared_error and max_squared_error / divisor, oversample)
        x, basis, squared_error = _split_first_mode(x, rule, generator, squared_norm)
        squared_norm = None
        cores.append(reshape(to_contiguous(basis), (left, length, -1)))
        left = x.shape[0]
        x = reshape(x, (left * x.shape[1], *x.shape[2:]))
        max_squared_error = (
            None if max_squared_error is None else max(max_squared_error - squared_error, 0.0)
        )
    return [*cores, reshape(to_contiguous(x), (left, -1, 1))]


def _split_first_mode(
    x: Array, rule: TruncationRule, generator: Generator | None, squared_norm: float | None = None
) -> TruncationStep:
    if rule.max_squared_error is None and rule.rank >= x.shape[0]:
        return TruncationStep(x, backend.create_identity(x.shape[0], x), 0.0)
    if backend.count_entries(x) > _MAX_SMALL_ENTRIES:
        return truncate_group(x, (0,), rule, generator, squared_norm=squared_norm)
    matrix = reshape(x, (x.shape[0], -1))
    subspace = find_leading_subspace([(matrix, 0)], rule)
    reduced = reshape(adjoint(subspace.basis) @ matrix, (-1, *x.shape[1:]))
    return TruncationStep(
        reduced, subspace.basis, 0.0 if rule.max_squared_error is None else subspace.squared_error
    )


def orthogonalize_left(cores: Sequence[Array]) -> list[Array]:
    """The same chain with the norm gathered in its last core.

    Autograd sees each orthonormal basis as a constant, which leaves the norm's gradient exact.
    """
    result, current = [], cores[0]
    for following in cores[1:]:
        left, length, right = current.shape
        matrix = reshape(current, (left * length, right))
        basis = orthonormalize_columns(backend.detach(matrix))
        result.append(reshape(basis, (left, length, -1)))
        current = multiply_mode(following, adjoint(basis) @ matrix, 0)
    return [*result, current]


def reverse_cores(cores: Sequence[Array]) -> list[Array]:
    """The chain of the tensor with its modes reversed."""
    return [permute(core, (2, 1, 0)) for core in reversed(cores)]


def compute_bond_spectra(cores: Sequence[Array]) -> list[HostArray]:
    """The squared singular values across each inner bond of a left-orthogonal train."""
    *others, current = reverse_cores(cores)[::-1]
    spectra = []
    for core in reversed(others):
        matrix = adjoint(reshape(current, (-1, current.shape[2])))
        vectors, eigenvalues = find_leading_subspace([(matrix, 0)], TruncationRule(matrix.shape[0]))
        spectra.append(eigenvalues)
        if len(spectra) < len(others):
            root = adjoint(vectors * backend.asarray_like(eigenvalues**0.5, vectors))
            current = multiply_mode(core, root, 0)
    return spectra[::-1]


def round_chain(
    cores: Sequence[Array], bonds: Sequence[int], max_squared_error: float | None
) -> list[Array]:
    """Truncate the inner bonds of an open chain to `bonds`, or within `max_squared_error`."""
    cores = reverse_cores(orthogonalize_left(reverse_cores(cores)))
    result, current = [], cores[0]
    for mode, bond in enumerate(bonds):
        left, length, right = current.shape
        matrix = reshape(current, (left * length, right))
        rule = TruncationRule(
            min(bond, right), max_squared_error and max_squared_error / (len(bonds) - mode)
        )
        reduced, basis, squared_error = _split_first_mode(matrix, rule, None)
        result.append(reshape(to_contiguous(basis), (left, length, -1)))
        current = multiply_mode(cores[mode + 1], reduced, 0)
        max_squared_error = (
            None if max_squared_error is None else max(max_squared_error - squared_error, 0.0)
        )
    return [*result, to_contiguous(current)]


def split_core(core: Array, lengths: Sequence[int]) -> list[Array]:
    """Cores with modes of these lengths that merge to exactly this one."""
    cores = []
    for length in lengths[:-1]:
        matrix = reshape(core, (core.shape[0] * length, -1))
        basis = orthonormalize_columns(matrix)
        cores.append(reshape(to_contiguous(basis), (core.shape[0], length, -1)))
        core = reshape(adjoint(basis) @ matrix, (basis.shape[1], -1, core.shape[2]))
    return [*cores, to_contiguous(core)]
