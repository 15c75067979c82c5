"""A ring's exact forms as a Tucker tensor, a train and a PARALIND model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, permute, reshape
from tenfold._models.cp import CP
from tenfold._models.ring_contraction import as_core, as_matrix

# Strassen's seven products. Row k of each matrix belongs to entry k of A, B or C in row-major
# order, and the three together give tr(A B C).
_STRASSEN = (
    [[1, 0, 1, 0, 1, -1, 0], [0, 0, 0, 0, 1, 0, 1], [0, 1, 0, 0, 0, 1, 0], [1, 1, 0, 1, 0, 0, -1]],
    [[1, 1, 0, -1, 0, 1, 0], [0, 0, 1, 0, 0, 1, 0], [0, 0, 0, 1, 0, 0, 1], [1, 0, -1, 0, 1, 0, 1]],
    [[1, 0, 0, 1, -1, 0, 1], [0, 1, 0, 1, 0, 0, 0], [0, 0, 1, 0, 1, 0, 0], [1, -1, 1, 0, 0, 1, 0]],
)


class Paralind(NamedTuple):
    """The CP model [[A U, B V, C W]] with `loadings` (A, B, C) and `dependences` (U, V, W)."""

    loadings: tuple[Array, ...]
    dependences: tuple[Array, ...]

    def to_cp(self) -> CP:
        """The same tensor as a `CP` model, with the factors A U, B V and C W."""
        return CP(None, [a @ u for a, u in zip(self.loadings, self.dependences, strict=True)])


def create_unit_cores(cores: Sequence[Array]) -> list[Array]:
    """Cores of the matrix-multiplication tensor: their slices are the unit matrices."""
    return [as_core(backend.create_identity(c.shape[0] * c.shape[2], c), c.shape[0]) for c in cores]


def convert_ring_to_train(cores: Sequence[Array]) -> list[Array]:
    """A train of the same tensor, which carries the closing bond along inside the others."""
    first, *middle, last = cores
    carried = backend.create_identity(first.shape[0], first)[:, None, None, :, None]
    return [
        as_matrix(first)[None, :, :],
        *(
            reshape(
                carried * core[None, :, :, None, :],
                (-1, core.shape[1], _get_carried_bond(first, core)),
            )
            for core in middle
        ),
        reshape(permute(last, (2, 0, 1)), (-1, last.shape[1], 1)),
    ]


def _get_carried_bond(first: Array, core: Array) -> int:
    return first.shape[0] * core.shape[2]


def convert_ring_to_paralind(cores: Sequence[Array]) -> Paralind:
    bonds = tuple(core.shape[0] for core in cores)
    if bonds == (2, 2, 2):
        dependences = [np.array(matrix) for matrix in _STRASSEN]
    else:
        # One term for each triple of bond indices.
        index = np.indices(bonds).reshape(3, -1)
        dependences = [
            np.arange(bonds[n - 1] * bonds[n])[:, None] == index[n - 1] * bonds[n] + index[n]
            for n in (1, 2, 0)
        ]
    return Paralind(
        tuple(map(as_matrix, cores)), tuple(backend.asarray_like(d, cores[0]) for d in dependences)
    )
