"""Views of a tensor that follow its order in memory, so that nothing large is copied."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tenfold._backend.adapter import Array, get_adapter, get_namespace
from tenfold._backend.transfer import is_on_accelerator

# Entries in a block: larger blocks make fewer calls, smaller ones stay in the processor's cache.
# A GPU is saturated only by far larger ones.
_BLOCK_SIZE, _GPU_BLOCK_SIZE = 1 << 18, 1 << 24
# With fewer trailing entries than this, a batch of thin products loses to one transposed copy.
MIN_BATCHED_TRAILING_SIZE = 12


def get_block_size(x: Array) -> int:
    return _GPU_BLOCK_SIZE if is_on_accelerator(x) else _BLOCK_SIZE


def reshape(x: Array, shape: Sequence[int]) -> Array:
    # The method skips two layers of wrappers, which dominate the cost on small arrays.
    return x.reshape(shape) if hasattr(x, "reshape") else get_namespace(x).reshape(x, tuple(shape))


def permute(x: Array, axes: Sequence[int]) -> Array:
    if isinstance(x, np.ndarray):
        return x.transpose(axes)
    return get_namespace(x).permute_dims(x, tuple(axes))


def count_entries(x: Array) -> int:
    return math.prod(x.shape)


def to_contiguous(x: Array) -> Array:
    """`x` in C order, copied only if it is not so already."""
    return get_adapter(x).to_contiguous(x)


def copy_array(x: Array) -> Array:
    return get_adapter(x).copy(x)


def get_memory_order(x: Array) -> list[int] | None:
    """The modes from slowest to fastest in memory, or None if that is C order or unknown."""
    if isinstance(x, np.ndarray) and x.flags.c_contiguous:
        return None
    if (strides := get_adapter(x).get_strides(x)) is None:
        return None
    order = sorted(range(x.ndim), key=lambda mode: -abs(strides[mode]))
    return None if order == list(range(x.ndim)) else order


def invert_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def to_memory_order(x: Array) -> Array:
    order = get_memory_order(x)
    return x if order is None else permute(x, order)


def to_compact(x: Array) -> Array:
    """`x` without gaps in memory, in whatever order of modes it already has."""
    order = get_memory_order(x)
    return (
        to_contiguous(x)
        if order is None
        else permute(to_contiguous(permute(x, order)), invert_permutation(order))
    )


def reshape_to_3d(x: Array, mode: int) -> Array:
    """`x` as (left, n, right): the modes slower and faster in memory than `mode`, merged."""
    order = get_memory_order(x)
    if order is not None:
        x, mode = permute(x, order), order.index(mode)
    return reshape(x, (math.prod(x.shape[:mode]), x.shape[mode], math.prod(x.shape[mode + 1 :])))


def unfold(x: Array, mode: int) -> Array:
    """The mode's fibres as columns, with the other modes in C order."""
    if mode == 0:
        return reshape(x, (x.shape[0], -1))
    if mode == x.ndim - 1:
        return reshape(x, (-1, x.shape[mode])).mT
    others = [other for other in range(x.ndim) if other != mode]
    return reshape(permute(x, [mode, *others]), (x.shape[mode], -1))


def iter_slices(length: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def iter_unfolding_blocks(x: Array, mode: int) -> Iterator[Array]:
    """The mode's unfolding as consecutive blocks of columns, in the order memory has them."""
    blocks = reshape_to_3d(x, mode)
    left, length, right = blocks.shape
    if right == 1:
        yield blocks[:, :, 0].mT
    elif left == 1 or 8 * length * right >= get_block_size(x):
        for index in range(left):
            yield blocks[index, :, :]
    else:
        for span in iter_slices(left, get_block_size(x) // (length * right)):
            # A copy is fast only when its innermost run is long.
            if right < MIN_BATCHED_TRAILING_SIZE:
                yield reshape(permute(blocks[span, :, :], (0, 2, 1)), (-1, length)).mT
            else:
                yield reshape(permute(blocks[span, :, :], (1, 0, 2)), (length, -1))
