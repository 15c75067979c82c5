"""Einstein sums planned by opt-einsum and run as matrix products."""

import math
from functools import lru_cache
from typing import NamedTuple

import opt_einsum

from tenfold._backend import Array, permute, reshape

Shape = tuple[int, ...]


class _Product(NamedTuple):
    """One step: two operands permuted and reshaped so that `matmul` contracts them."""

    first: int
    second: int
    first_axes: Shape
    first_shape: Shape
    second_axes: Shape
    second_shape: Shape
    result_shape: Shape


def contract_arrays(equation: str, *operands: Array) -> Array:
    """Evaluate an Einstein sum such as "aib,bjc->aijc".

    No operand may repeat an index, and a summed index must stand in at least two operands.
    """
    steps, final_axes = _plan_contraction(
        equation, tuple(tuple(operand.shape) for operand in operands)
    )
    pending = list(operands)
    for step in steps:
        second, first = pending.pop(step.second), pending.pop(step.first)
        first = reshape(permute(first, step.first_axes), step.first_shape)
        second = reshape(permute(second, step.second_axes), step.second_shape)
        pending.append(reshape(first @ second, step.result_shape))
    return permute(pending[0], final_axes)


def get_ring_subscripts(order: int) -> tuple[str, list[str]]:
    """Subscripts for a tensor, and for each core of a ring with its shape."""
    modes, bonds = (
        [opt_einsum.get_symbol(k + shift) for k in range(order)] for shift in (0, order)
    )
    return "".join(modes), [bonds[k] + modes[k] + bonds[(k + 1) % order] for k in range(order)]


@lru_cache(maxsize=1024)
def _plan_contraction(equation: str, shapes: tuple[Shape, ...]) -> tuple[list[_Product], Shape]:
    inputs, output = equation.split("->")
    terms = inputs.split(",")
    sizes = {
        index: length
        for term, shape in zip(terms, shapes, strict=True)
        for index, length in zip(term, shape, strict=True)
    }
    path, _ = opt_einsum.contract_path(equation, *shapes, shapes=True)
    steps = []
    for step_operands in path:
        # A step may join more than two operands; each product is appended to the operands.
        operand_indices = sorted(step_operands)
        while len(operand_indices) > 1:
            second, first = operand_indices.pop(), operand_indices.pop()
            steps.append(_plan_product(terms, first, second, output, sizes))
            operand_indices.append(len(terms) - 1)
    return steps, tuple(terms[0].index(index) for index in output)


def _plan_product(
    terms: list[str], first: int, second: int, output: str, sizes: dict[str, int]
) -> _Product:
    """Plan the product of two terms, and replace them in `terms` by their result."""
    right, left = terms.pop(second), terms.pop(first)
    live_indices = output + "".join(terms)
    batch = [index for index in left if index in right and index in live_indices]
    summed = [index for index in left if index in right and index not in live_indices]
    rows = [index for index in left if index not in right]
    columns = [index for index in right if index not in left]
    terms.append("".join(batch + rows + columns))

    def merge_axes(*groups: list[str]) -> Shape:
        shape = tuple(math.prod(sizes[index] for index in group) for group in groups)
        return shape if batch else shape[1:]

    return _Product(
        first,
        second,
        tuple(left.index(index) for index in batch + rows + summed),
        merge_axes(batch, rows, summed),
        tuple(right.index(index) for index in batch + summed + columns),
        merge_axes(batch, summed, columns),
        tuple(sizes[index] for index in terms[-1]),
    )
