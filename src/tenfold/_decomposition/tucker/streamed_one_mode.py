"""Projects streamed data along one mode only, where the result fits in memory.

Each pass is then one product with the data, in place of two, and the solver is free in every other
mode. The first pass sketches, the second projects, and later ones alternate between two modes.
"""

import itertools
import math
from collections.abc import Sequence

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, adjoint
from tenfold._data.passes import MissingEntriesError
from tenfold._data.stream import Stream
from tenfold._decomposition.tucker.streamed_factors import Projection, Ranks
from tenfold._linalg.group_truncation import is_rank_isolated, truncate_group
from tenfold._linalg.hosvd import Truncation
from tenfold._linalg.randomized import compute_sketch_size, find_dominant_range
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._linalg.rounding import (
    ROUNDING_SAFETY_FACTOR,
    compute_max_squared_error,
    compute_rounding_error_bound,
    is_rounding_negligible,
)
from tenfold._linalg.subspace import TruncationRule

# The solver may take this multiple of the projection's size. Those that take more also sweep over
# it many times, and are faster on a core that is small in every mode.
MAX_SOLVER_MEMORY_FACTOR = 8
# Random projections of one mode in the first pass. Fewer cost no less, and miss more.
_SKETCH_SIZE = 12
# The sketch needs this many columns for each one of the factor that it determines.
_MIN_COLUMNS_PER_WIDTH = 8
# Subspace iteration may leave this fraction of the squared error; the solver regains most of it.
_SUBSPACE_TOL = 1e-3
# The fraction of the allowed squared error that the projected mode may take.
_ERROR_FRACTION = 0.9
# A third pass is made if the sketch is expected to cost more than this fraction of the squared
# error, at a given rank and under `rtol`.
_RANK_TOL, _RTOL_TOL = 3e-4, 1e-2
# A projection with this many times the sketch's squared error shows that the sketch's rank was too
# low, as where the data is constant along a mode. Two more projections then follow, as they do
# after one that exceeds `rtol`, up to this count in all.
_MAX_ERROR_RATIO, _MAX_PROJECTION_COUNT = 2.0, 5


def project_one_mode(
    stream: Stream, modes: Sequence[int], ranks: Ranks, rtol: float | None, generator: Generator
) -> Projection | None:
    """The projection along one of `modes`; None if it is too large or entries are missing."""
    shape, entry_count = stream.shape, math.prod(stream.shape)
    max_fraction = min(stream.memory / (MAX_SOLVER_MEMORY_FACTOR * stream.source.nbytes), 0.5)
    widths = {k: _SKETCH_SIZE if rtol else compute_sketch_size(ranks[k,]) for k in modes}
    # Among equals, a mode that regions do not split needs no sum over them.
    modes = sorted(modes, key=lambda k: (widths[k] / shape[k], -stream.region_shape[k]))[:2]
    if len(modes) < 2 or max(widths[modes[1]], _SKETCH_SIZE) > max_fraction * shape[modes[1]]:
        return None
    first, second = modes
    column_count = entry_count // (shape[first] * shape[second]) * _SKETCH_SIZE
    if column_count < _MIN_COLUMNS_PER_WIDTH * widths[first]:
        return None
    template = backend.to_host(stream.x)
    matrix = backend.draw_gaussian(generator, (_SKETCH_SIZE, shape[second]), template)
    try:
        values = stream.sketch_mode(matrix / _SKETCH_SIZE**0.5, second)
    except MissingEntriesError:
        return None
    squared_norm = stream.state.squared_norm
    limit = compute_max_squared_error(rtol, squared_norm, stream.x) if rtol else math.inf
    bound = compute_rounding_error_bound(squared_norm, stream.x)
    projection_count = 2
    for index, mode in enumerate(itertools.cycle(modes)):
        if rtol:
            rule = TruncationRule(shape[mode], _ERROR_FRACTION * limit, True)
            basis, expected_error = truncate_group(values, (mode,), rule, generator)[1:]
        else:
            basis, expected_error = _find_basis(values, mode, ranks[mode,], generator)
        del values
        if basis.shape[1] > max_fraction * shape[mode]:
            return None
        values = stream.compress_mode(adjoint(basis), mode)
        squared_error = max(squared_norm - compute_squared_norm(values), 0.0)
        # A factor from m noisy columns has about width / m more squared error than the best.
        excess = basis.shape[1] / column_count * squared_error
        max_error = min(_MAX_ERROR_RATIO * expected_error, limit) if index == 0 else limit
        if squared_error > max_error + bound:
            projection_count = min(index + 3, _MAX_PROJECTION_COUNT)
        elif index == 0 and excess <= (_RTOL_TOL * limit if rtol else _RANK_TOL * squared_error):
            projection_count = 1 if rtol or squared_error > bound else 2
        if index + 1 == projection_count:
            break
    projected, margin = Truncation(values, {(mode,): basis}), ROUNDING_SAFETY_FACTOR * bound
    if not is_rounding_negligible(bound, limit / 2 if rtol else squared_error):
        (squared_error,), margin = (
            stream.compute_squared_residuals([(values, projected.factors)]),
            0,
        )
    return Projection(projected, squared_error, margin) if squared_error + margin <= limit else None


def _find_basis(values: Array, mode: int, rank: int, generator: Generator) -> tuple[Array, float]:
    """The mode's factor, oversampled if that may help, and the squared error at `rank`."""
    squared_norm, width = compute_squared_norm(values), compute_sketch_size(rank)
    basis, eigenvalues = find_dominant_range(
        [(values, mode)], rank, width, squared_norm, _SUBSPACE_TOL, generator
    )
    if is_rank_isolated(eigenvalues, rank, squared_norm):
        basis = basis[:, :rank]
    return basis, max(squared_norm - float(eigenvalues[:rank].sum()), 0.0)
