"""Finding the subspaces of double-precision data in single precision, at half the cost.

Rounding turns a subspace by a small angle, which adds its square to the error. So where the data
is far from low rank, only the projection on the subspace needs double precision.
"""

from collections.abc import Callable

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint
from tenfold._linalg.matrix import compute_cholesky, orthonormalize_columns
from tenfold._linalg.rounding import is_safe_scale
from tenfold._linalg.subspace import GRAM_NOISE, Unfoldings, get_joint_shape

# Smaller matrices take less time than the test and the copy; larger copies take too much memory.
_MIN_ENTRIES, _MAX_ENTRIES = 200_000, 1 << 23
# Copying an entry costs as much as single precision saves on a Gram matrix of this size.
_MIN_SHORT_SIDE = 48
_SINGLE_TEMPLATE = np.zeros(0, np.float32)


def reduce_precision(
    unfoldings: Unfoldings, rank: int, get_squared_norm: Callable[[], float]
) -> Unfoldings:
    """The unfoldings, in single precision if that finds `rank` directions as well and sooner.

    `get_squared_norm` returns that of all the unfoldings.
    """
    (x, mode), (row_count, column_count) = unfoldings[0], get_joint_shape(unfoldings)
    sample_count = rank + 2
    if (
        backend.is_single(x)
        or backend.is_on_accelerator(x)
        or not _MIN_ENTRIES <= row_count * column_count <= _MAX_ENTRIES
        or min(row_count, column_count) < max(_MIN_SHORT_SIDE, 2 * sample_count)
        or not is_safe_scale(squared_norm := get_squared_norm(), _SINGLE_TEMPLATE)
    ):
        return unfoldings
    # A sample's least eigenvalue is about what one fibre has outside the leading directions.
    fibres = _sample_fibres(x, mode, sample_count)
    noise = GRAM_NOISE * backend.get_eps(_SINGLE_TEMPLATE) * squared_norm / column_count
    identity = backend.get_cached_identity(sample_count, x)
    if compute_cholesky(adjoint(fibres) @ fibres - noise * identity) is None:
        return unfoldings
    return [(backend.to_single(block), mode) for block, mode in unfoldings]


def restore_precision(basis: Array, template: Array) -> Array:
    """A basis found in single precision, orthonormal in the precision of `template`."""
    if backend.is_single(basis) == backend.is_single(template):
        return basis
    return orthonormalize_columns(backend.to_double(basis))


def _sample_fibres(x: Array, mode: int, count: int) -> Array:
    """`count` evenly spaced columns of the mode's unfolding."""
    blocks = backend.reshape_to_3d(x, mode)
    left, _, right = blocks.shape
    columns = ((np.arange(count) + 0.5) * (left * right / count)).astype(int).tolist()
    fibres = [blocks[column // right, :, column % right] for column in columns]
    return backend.get_namespace(x).stack(fibres, axis=1)
