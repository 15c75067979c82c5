"""Arrays inside larger ones of zeros, built by concatenation since some arrays are immutable."""

from collections.abc import Sequence

from tenfold._backend import Array, create_zeros, get_namespace


def pad_mode(x: Array, mode: int, count: int, *, before: bool = False) -> Array:
    """x with `count` slices of zeros after or before those of one mode."""
    if not count:
        return x
    zeros = create_zeros((*x.shape[:mode], count, *x.shape[mode + 1 :]), x)
    return get_namespace(x).concat([zeros, x] if before else [x, zeros], axis=mode)


def join_diagonally(first: Array, second: Array, modes: Sequence[int]) -> Array:
    """The block-diagonal array in `modes`, or the sum if there are none."""
    if not modes:
        return first + second
    outer_mode, *inner_modes = sorted(modes)
    for mode in reversed(inner_modes):
        first, second = (
            pad_mode(first, mode, second.shape[mode]),
            pad_mode(second, mode, first.shape[mode], before=True),
        )
    return get_namespace(first).concat([first, second], axis=outer_mode)
