"""Leading left singular vectors of unfoldings laid side by side, by direct factorisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import (
    Array,
    HostArray,
    adjoint,
    count_entries,
    get_namespace,
    iter_unfolding_blocks,
    unfold,
)
from tenfold._linalg.matrix import compute_eigh, compute_svd, orthonormalize_columns
from tenfold._linalg.reductions import compute_gram, compute_squared_norm, multiply_by_gram

# Tensors, each with the mode that is unfolded. Their unfoldings side by side form the matrix M.
type Unfoldings = Sequence[tuple[Array, int]]

# A Gram matrix resolves eigenvalues down to this many eps of the trace, to about 0.1%.
GRAM_NOISE = 2000.0
# Oversampling ends once the squared error is this many times below the limit.
OVERSAMPLED_ERROR_DIVISOR = 16
# Up to this many entries, converting to double precision costs less than a wasted first attempt.
_MAX_SMALL_ENTRIES = 50_000
# Up to this many multiplications, one SVD costs less than the calls of any other way.
_MAX_SVD_FLOPS = 2000
# While eigenvalues are within this ratio of each other, M V needs only scaling to be orthonormal.
_MIN_EIGENVALUE_RATIO = 1 / 16


def find_min_rank(squared_values: HostArray, max_squared_error: float) -> int:
    """The fewest leading values, at least one, that leave a sum within `max_squared_error`."""
    tails = np.cumsum(squared_values[:0:-1])
    return 1 + int(np.count_nonzero(tails > max(max_squared_error, 0.0)))


@dataclass(frozen=True)
class TruncationRule:
    """How many directions to keep: `rank`, or fewer within `max_squared_error`."""

    rank: int
    max_squared_error: float | None = None
    # Keep some directions beyond those, for a later step to choose among.
    oversample: bool = False

    def choose_rank(self, eigenvalues: HostArray) -> int:
        max_rank = min(self.rank, len(eigenvalues))
        if self.max_squared_error is None:
            return max_rank
        required_rank = find_min_rank(eigenvalues, self.max_squared_error)
        if self.oversample:
            oversampled_rank = find_min_rank(
                eigenvalues, self.max_squared_error / OVERSAMPLED_ERROR_DIVISOR
            )
            required_rank = min(oversampled_rank, self.count_oversampled(required_rank))
        return min(max_rank, required_rank)

    def count_oversampled(self, required_rank: int) -> int:
        """The most directions that oversampling keeps."""
        return min(required_rank + required_rank // 2 + 8, self.rank)


class Subspace(NamedTuple):
    basis: Array
    # Squared singular values, largest first, including those of the directions left out.
    eigenvalues: HostArray

    @property
    def squared_error(self) -> float:
        return float(self.eigenvalues[self.basis.shape[1] :].sum())


def get_joint_shape(unfoldings: Unfoldings) -> tuple[int, int]:
    """The shape of M."""
    x, mode = unfoldings[0]
    return x.shape[mode], sum([count_entries(block) for block, _ in unfoldings]) // x.shape[mode]


def compute_joint_squared_norm(unfoldings: Unfoldings) -> float:
    return sum(compute_squared_norm(block) for block, _ in unfoldings)


def compute_joint_gram(unfoldings: Unfoldings) -> Array:
    return reduce(add, (compute_gram(x, mode) for x, mode in unfoldings))


def multiply_by_joint_gram(unfoldings: Unfoldings, basis: Array) -> Array:
    return reduce(add, (multiply_by_gram(x, mode, basis) for x, mode in unfoldings))


def concat_unfoldings(unfoldings: Unfoldings) -> Array:
    if len(unfoldings) == 1 and count_entries(unfoldings[0][0]) <= _MAX_SMALL_ENTRIES:
        return unfold(*unfoldings[0])
    parts = [block for x, mode in unfoldings for block in iter_unfolding_blocks(x, mode)]
    return parts[0] if len(parts) == 1 else get_namespace(parts[0]).concat(parts, axis=1)


def find_leading_subspace(unfoldings: Unfoldings, rule: TruncationRule) -> Subspace:
    """The leading left singular vectors of M, as accurate as an SVD's wherever that matters.

    The Gram matrix of M's shorter side costs min(n, m)²·max(n, m) and serves unless the
    eigenvalues that decide the rank are lost in its rounding.
    """
    rows, columns = get_joint_shape(unfoldings)
    if len(unfoldings) == 1 and rows * columns * min(rows, columns) <= _MAX_SVD_FLOPS:
        eigenvalues, vectors = _compute_spectrum_by_svd(unfold(*unfoldings[0]))
        return Subspace(vectors[:, : rule.choose_rank(eigenvalues)], eigenvalues)
    if columns < rows:
        matrix = concat_unfoldings(unfoldings)
        right = find_leading_subspace([(adjoint(matrix), 0)], rule)
        image, kept = matrix @ right.basis, right.eigenvalues[: right.basis.shape[1]]
        # In single precision the eigenvalues are too inexact to normalise the columns.
        if kept[-1] > _MIN_EIGENVALUE_RATIO * kept[0] and not backend.is_single(image):
            return Subspace(image * backend.asarray_like(kept**-0.5, image), right.eigenvalues)
        return Subspace(orthonormalize_columns(image), right.eigenvalues)
    x = unfoldings[0][0]
    is_single = backend.is_single(x)
    starts_in_double = is_single and rows * columns <= _MAX_SMALL_ENTRIES
    if is_single and rule.max_squared_error is not None and not starts_in_double:
        squared_norm = compute_joint_squared_norm(unfoldings)
        starts_in_double = not is_limit_resolved(
            rule.max_squared_error, squared_norm, backend.get_eps(x)
        )
    eigenvalues, vectors = compute_eigh(
        _compute_double_gram(unfoldings) if starts_in_double else compute_joint_gram(unfoldings)
    )
    if not starts_in_double and not _is_resolved(eigenvalues, rule, backend.get_eps(x)):
        if is_single:
            eigenvalues, vectors = compute_eigh(_compute_double_gram(unfoldings))
        elif columns < 4 * rows or rows * columns <= _MAX_SMALL_ENTRIES // 10:
            eigenvalues, vectors = _compute_spectrum_by_svd(concat_unfoldings(unfoldings))
        else:
            eigenvalues, vectors = _compute_spectrum_by_second_gram(unfoldings, vectors)
    basis = backend.cast(vectors[:, : rule.choose_rank(eigenvalues)], backend.get_dtype_name(x))
    return Subspace(basis, eigenvalues)


def is_limit_resolved(max_squared_error: float, squared_norm: float, eps: float) -> bool:
    """Whether a Gram matrix of trace `squared_norm` can tell which rank keeps the limit."""
    return max_squared_error >= 16 * GRAM_NOISE * eps * squared_norm


def _is_resolved(eigenvalues: HostArray, rule: TruncationRule, eps: float) -> bool:
    squared_norm = float(eigenvalues.sum())
    if rule.max_squared_error is not None:
        return is_limit_resolved(rule.max_squared_error, squared_norm, eps)
    noise = GRAM_NOISE * eps * squared_norm
    count = rule.choose_rank(eigenvalues)
    if count == len(eigenvalues):
        return bool(eigenvalues[-1] >= noise)
    # Directions that are all strong are exact even when nothing is left outside them.
    return bool(
        eigenvalues[count:].sum() >= noise or eigenvalues[count - 1] >= 0.02 * eigenvalues[0]
    )


def _compute_double_gram(unfoldings: Unfoldings) -> Array:
    return reduce(add, (compute_gram(x, mode, backend.to_double) for x, mode in unfoldings))


def _compute_spectrum_by_svd(matrix: Array) -> tuple[HostArray, Array]:
    vectors, values, _ = compute_svd(matrix)
    return backend.to_host(values).astype(np.float64) ** 2, vectors


def _compute_spectrum_by_second_gram(
    unfoldings: Unfoldings, vectors: Array
) -> tuple[HostArray, Array]:
    """Singular vectors to full precision, from a first Gram matrix's eigenvectors V.

    The rows of Vᴴ M are graded in size, so their Gram matrix keeps its small entries. Scaled to a
    unit diagonal it factors as L Lᴴ without loss, and L has the singular values of M.
    """
    xp = get_namespace(vectors)
    rotation = adjoint(vectors)
    graded = reduce(add, (compute_gram(x, mode, lambda s: rotation @ s) for x, mode in unfoldings))
    row_norms = xp.sqrt(backend.real(xp.linalg.diagonal(graded)))
    divisors = xp.where(row_norms > 0, row_norms, xp.ones_like(row_norms))
    values, inner = compute_eigh(graded / divisors[:, None] / divisors)
    eigenvalues, left = _compute_spectrum_by_svd(
        row_norms[:, None] * inner * backend.asarray_like(np.sqrt(values), inner)
    )
    return eigenvalues, vectors @ left
