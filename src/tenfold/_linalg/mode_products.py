"""Products of a tensor with matrices along its modes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add

from tenfold._backend import (
    MIN_BATCHED_TRAILING_SIZE,
    Array,
    adjoint,
    cast,
    count_entries,
    get_block_size,
    get_dtype_name,
    get_memory_order,
    get_namespace,
    invert_permutation,
    is_on_accelerator,
    is_single,
    iter_slices,
    iter_unfolding_blocks,
    permute,
    reshape,
    to_double,
    unfold,
)

# Single-precision sums up to this length stay within a few eps even if their roundings are
# correlated, as on nearly constant data. Longer ones are split, which costs more calls.
_MAX_SINGLE_SUM_LENGTH = 1 << 10
# On a GPU, converting this many entries to double precision costs less than those calls.
_MAX_CAST_ENTRIES = 1 << 22


def multiply_matrices(left: Array, right: Array) -> Array:
    """left @ right, with a long single-precision sum accumulated in double precision."""
    length = left.shape[-1]
    if length <= 4 * _MAX_SINGLE_SUM_LENGTH or not is_single(left):
        return left @ right
    if is_on_accelerator(left) and count_entries(left) + count_entries(right) <= _MAX_CAST_ENTRIES:
        return cast(to_double(left) @ to_double(right), get_dtype_name(left))
    parts = (
        to_double(left[..., span] @ right[..., span, :])
        for span in iter_slices(length, _MAX_SINGLE_SUM_LENGTH)
    )
    return cast(reduce(add, parts), get_dtype_name(left))


def multiply_mode(x: Array, matrix: Array, mode: int) -> Array:
    """x ×_mode matrix, for a matrix of shape (k, n). The result may be a permuted view."""
    order = get_memory_order(x)
    if order is not None:
        return permute(
            _multiply_c_ordered(permute(x, order), matrix, order.index(mode)),
            invert_permutation(order),
        )
    return _multiply_c_ordered(x, matrix, mode)


def _multiply_c_ordered(x: Array, matrix: Array, mode: int) -> Array:
    before, after = x.shape[:mode], x.shape[mode + 1 :]
    left, right = math.prod(before), math.prod(after)
    row_count, length = matrix.shape
    shape = (*before, row_count, *after)
    if left == 1:
        return reshape(multiply_matrices(matrix, reshape(x, (length, right))), shape)
    if right == 1 and (row_count >= length or left * length < get_block_size(x)):
        return reshape(multiply_matrices(reshape(x, (left, length)), matrix.mT), shape)
    blocks = reshape(x, (left, length, right))
    if right > 1 and (
        right >= MIN_BATCHED_TRAILING_SIZE or left < MIN_BATCHED_TRAILING_SIZE or row_count > length
    ):
        return reshape(multiply_matrices(matrix, blocks), shape)
    # BLAS is fastest when the short side of the result comes first.
    parts = [multiply_matrices(matrix, block) for block in iter_unfolding_blocks(blocks, 1)]
    leading = parts[0] if len(parts) == 1 else get_namespace(x).concat(parts, axis=1)
    axes = [*range(1, mode + 1), 0, *range(mode + 1, x.ndim)]
    return permute(reshape(leading, (row_count, *before, *after)), axes)


def multiply_modes(x: Array, matrices: Mapping[int, Array]) -> Array:
    """Multiply several modes, in the order that needs the fewest operations."""

    def compute_growth(mode: int) -> float:
        row_count, length = matrices[mode].shape
        return 1 / max(length, 1) - 1 / max(row_count, 1)

    for mode in sorted(matrices, key=compute_growth) if len(matrices) > 1 else matrices:
        x = multiply_mode(x, matrices[mode], mode)
    return x


def apply_leave_one_out[Value](
    value: Value, modes: Sequence[int], multiply: Callable[[Value, Sequence[int]], Value]
) -> dict[int, Value]:
    """For each mode, `value` multiplied along all the others. Halves share their products."""
    if len(modes) <= 1:
        return dict.fromkeys(modes, value)
    first, second = modes[: len(modes) // 2], modes[len(modes) // 2 :]
    return {
        **apply_leave_one_out(multiply(value, second), first, multiply),
        **apply_leave_one_out(multiply(value, first), second, multiply),
    }


def compute_leave_one_out_products(x: Array, matrices: Mapping[int, Array]) -> dict[int, Array]:
    """For each mode of `matrices`, x multiplied by the matrices of the other modes."""

    def multiply(x: Array, modes: Sequence[int]) -> Array:
        return multiply_modes(x, {mode: matrices[mode] for mode in modes})

    return apply_leave_one_out(x, list(matrices), multiply)


def compute_cross_gram(first: Array, second: Array, mode: int) -> Array:
    """first_(mode) · second_(mode)ᴴ, for tensors that agree in all other modes."""
    return unfold(first, mode) @ adjoint(unfold(second, mode))


def expand_core(core: Array, factors: Sequence[Array | None]) -> Array:
    """[[core; U_0, …, U_d−1]], where None leaves a mode as it is."""
    return multiply_modes(
        core, {k: factor for k, factor in enumerate(factors) if factor is not None}
    )


def project_on_factors(x: Array, factors: Sequence[Array | None]) -> Array:
    """[[x; U_0ᴴ, …, U_d−1ᴴ]]: the core of x in orthonormal factors."""
    return expand_core(x, [None if factor is None else adjoint(factor) for factor in factors])
