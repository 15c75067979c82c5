"""Rows of a tall matrix that interpolate all its other rows stably."""

import numpy as np

from tenfold._backend import HostArray

# Rows are exchanged while a coefficient is above this: a lower limit takes more exchanges, and
# amplifies errors less.
_MAX_COEFFICIENT = 1.1


def select_interpolation_rows(basis: HostArray) -> tuple[HostArray, HostArray]:
    """Rows I of nearly maximal volume, and the coefficients basis · basis[I]⁻¹.

    `basis` has shape (n, r) and full column rank. Each pivot costs O(n·r).
    """
    transposed, rank = basis.T.copy(), basis.shape[1]
    rows = np.zeros(rank, dtype=np.intp)

    def pivot_on(column: int, row: int) -> None:
        rows[column], scaled = row, transposed[column] / transposed[column, row]
        transposed[...] -= transposed[:, row, None] * scaled
        transposed[column] = scaled

    for column in range(rank):
        pivot_on(column, int(np.abs(transposed[column]).argmax()))
    for _ in range(4 * rank):
        column, row = divmod(int(np.abs(transposed).argmax()), len(basis))
        if abs(transposed[column, row]) <= _MAX_COEFFICIENT:
            break
        pivot_on(column, row)
    return rows, transposed.T
