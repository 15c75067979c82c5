"""Norms, Gram matrices and residuals of a large tensor.

None of them holds a temporary that is larger than a cache-sized block or its own result.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add

import numpy as np

from tenfold._backend import (
    Array,
    adjoint,
    cast,
    count_entries,
    get_adapter,
    get_block_size,
    get_dtype_name,
    get_memory_order,
    get_namespace,
    is_complex,
    is_host_array,
    is_on_accelerator,
    iter_slices,
    iter_unfolding_blocks,
    permute,
    real,
    reshape,
    to_contiguous,
    to_double,
    to_memory_order,
    unfold,
)
from tenfold._linalg.matrix import compute_dot
from tenfold._linalg.mode_products import expand_core, multiply_mode
from tenfold._linalg.rounding import compute_rounding_error_bound, is_rounding_negligible

# Sums are cut into runs of this length, which bounds their rounding error.
_RUN_LENGTH = 1 << 12
# A GPU shares any sum among more threads than this, each with a run of its own.
_MIN_GPU_THREAD_COUNT = 64
# Up to this many entries, copying a tensor costs less than finding its blocks.
_MAX_UNFOLDED_ENTRIES = 1 << 13


def _sum_arrays(parts: Iterator[Array]) -> Array:
    return reduce(add, parts)


def _sum_squares(x: Array) -> Array:
    """‖x‖² as a double-precision 0-d array."""
    xp = get_namespace(x)
    flat = reshape(to_memory_order(x), (-1,))
    count = flat.shape[0]
    if count <= _RUN_LENGTH or (
        count <= _MIN_GPU_THREAD_COUNT * _RUN_LENGTH and is_on_accelerator(x)
    ):
        return to_double(real(compute_dot(flat, flat)))
    covered_count = count - count % _RUN_LENGTH
    runs = reshape(flat[:covered_count], (-1, _RUN_LENGTH))
    squared_norm = xp.sum(to_double(real(get_adapter(x).compute_square_sums(runs))))
    return (
        squared_norm
        if covered_count == count
        else squared_norm + _sum_squares(flat[covered_count:])
    )


def compute_squared_norm(x: Array) -> float:
    """‖x‖², which is infinite or NaN if it overflows or x is not finite."""
    if is_host_array(x) and x.size <= 2 * _RUN_LENGTH:
        # This sets no floating-point flags, and saves most of the cost on a small array.
        return float(np.vdot(x, x).real)
    with np.errstate(over="ignore", invalid="ignore"):
        if count_entries(x) <= 4 * get_block_size(x):
            return float(_sum_squares(x))
        flat = reshape(to_memory_order(x), (-1,))
        return float(
            _sum_arrays(
                _sum_squares(flat[span])
                for span in iter_slices(flat.shape[0], 4 * get_block_size(x))
            )
        )


def _iter_narrow_blocks(x: Array, mode: int) -> Iterator[Array]:
    for block in iter_unfolding_blocks(x, mode):
        rows, columns = block.shape
        for span in iter_slices(columns, max(2 * get_block_size(x) // rows, rows)):
            yield block[:, span]


def compute_gram(x: Array, mode: int, transform: Callable[[Array], Array] | None = None) -> Array:
    """M Mᴴ for the mode's unfolding M, after applying `transform` to its columns."""
    if transform is None and count_entries(x) <= _MAX_UNFOLDED_ENTRIES:
        matrix = unfold(x, mode)
        return matrix @ adjoint(matrix)
    needs_copy = transform is not None or is_complex(x)
    blocks = _iter_narrow_blocks(x, mode) if needs_copy else iter_unfolding_blocks(x, mode)
    blocks = blocks if transform is None else map(transform, blocks)
    return _sum_arrays(map(_compute_block_gram, blocks))


def _compute_block_gram(block: Array) -> Array:
    if not is_complex(block) or is_on_accelerator(block):
        return block @ adjoint(block)
    # Only a real product with its own transpose is computed as symmetric, at half the cost.
    xp, size = get_namespace(block), block.shape[0]
    parts = xp.concat([xp.real(block), xp.imag(block)])
    gram = cast(parts @ parts.mT, get_dtype_name(block))
    return gram[:size, :size] + gram[size:, size:] + 1j * (gram[size:, :size] - gram[:size, size:])


def multiply_by_gram(x: Array, mode: int, basis: Array) -> Array:
    """M Mᴴ · basis for the mode's unfolding M, without forming M Mᴴ."""
    rows = adjoint(basis)
    return adjoint(
        _sum_arrays((rows @ block) @ adjoint(block) for block in _iter_narrow_blocks(x, mode))
    )


def compute_squared_residual(x: Array, core: Array, factors: Sequence[Array | None]) -> float:
    """‖x − [[core; factors]]‖² by subtracting entries, so that small values stay accurate."""
    order = get_memory_order(x)
    if order is not None:
        x, core, factors = permute(x, order), permute(core, order), [factors[k] for k in order]
    return float(_sum_squared_residual(x, to_contiguous(core), factors))


def _sum_squared_residual(x: Array, core: Array, factors: Sequence[Array | None]) -> Array:
    if count_entries(x) <= get_block_size(x):
        return _sum_squares(x - expand_core(core, factors))
    # Cut along the slowest mode that is longer than 1; a slice too large is cut again. Each block
    # reads the whole core unless that mode has no factor, which matters for a large core.
    modes = [k for k, length in enumerate(x.shape) if length > 1]
    is_core_large = count_entries(core) > get_block_size(x)
    mode = next((k for k in modes[:-1] if is_core_large and factors[k] is None), modes[0])
    factor, leading_slices = factors[mode], (slice(None),) * mode
    other_factors = [*factors[:mode], None, *factors[mode + 1 :]]

    def compute_block_residual(span: slice) -> Array:
        rows = (*leading_slices, span, ...)
        block_core = core[rows] if factor is None else multiply_mode(core, factor[span, :], mode)
        return _sum_squared_residual(x[rows], block_core, other_factors)

    return _sum_arrays(
        map(
            compute_block_residual,
            iter_slices(x.shape[mode], get_block_size(x) * x.shape[mode] // count_entries(x)),
        )
    )


def compute_projection_error(
    x: Array,
    squared_norm: float,
    core: Array,
    factors: Sequence[Array | None],
    max_rounding_error: float = 0.0,
) -> tuple[float, float]:
    """‖x − [[core; factors]]‖² and a bound on its rounding error, for x's projection `core`."""
    compute_residual = partial(compute_squared_residual, x, core, factors)
    return subtract_projection_norm(squared_norm, core, compute_residual, max_rounding_error)


def subtract_projection_norm(
    squared_norm: float,
    projection: Array,
    compute_residual: Callable[[], float],
    max_rounding_error: float,
) -> tuple[float, float]:
    """`squared_norm` − ‖projection‖², and a bound on the rounding error of that difference.

    Where the bound is neither negligible nor within `max_rounding_error`, `compute_residual`
    reads the data again.
    """
    difference = max(squared_norm - compute_squared_norm(projection), 0.0)
    bound = compute_rounding_error_bound(squared_norm, projection)
    if bound <= max_rounding_error or is_rounding_negligible(bound, difference):
        return difference, bound
    return compute_residual(), 0.0
