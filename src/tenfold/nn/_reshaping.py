"""A matrix as a tensor whose mode k pairs a factor of its rows with a factor of its columns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tenfold._utils.validation import validate_shape


class Reshaping(NamedTuple):
    out_shape: tuple[int, ...]
    in_shape: tuple[int, ...]

    @classmethod
    def from_matrix_size(cls, rows: int, columns: int) -> "Reshaping":
        """The matrix itself, for which a Tucker model is a low-rank product."""
        return cls((rows, 1), (1, columns))

    @classmethod
    def from_size(
        cls,
        size: Sequence[int],
        order: int,
        shared: bool,
        out_shape: Any = None,
        in_shape: Any = None,
    ) -> "Reshaping":
        """The given shapes, checked, and a choice for each that is None."""
        requested_shapes = {"out_shape": out_shape, "in_shape": in_shape}
        order = next(
            (len(validate_shape(s)) for s in requested_shapes.values() if s is not None), order
        )
        shapes = []
        for (name, shape), length in zip(requested_shapes.items(), size, strict=True):
            shapes.append(
                _factorize_length(length, order, shared) if shape is None else validate_shape(shape)
            )
            if math.prod(shapes[-1]) != length or len(shapes[-1]) != order:
                raise ValueError(
                    f"{name} must be {order} sizes that multiply to {length}, not {shape!r}"
                )
        return cls(*shapes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(m * n for m, n in zip(self.out_shape, self.in_shape, strict=True))

    def to_tensor(self, matrix: Tensor) -> Tensor:
        order = len(self.in_shape)
        pairs = [axis for k in range(order) for axis in (k, order + k)]
        return matrix.reshape(*self.out_shape, *self.in_shape).permute(pairs).reshape(self.shape)

    def to_matrix(self, tensor: Tensor) -> Tensor:
        """The inverse of `to_tensor`. Any leading modes stay as they are."""
        order = len(self.in_shape)
        lead = tensor.shape[: tensor.ndim - order]
        sizes = [n for k in range(order) for n in (self.out_shape[k], self.in_shape[k])]
        axes = [0, *range(1, 2 * order, 2), *range(2, 2 * order + 1, 2)]
        rows = math.prod(self.out_shape)
        return (
            tensor.reshape(-1, *sizes).permute(axes).reshape(*lead, rows, math.prod(self.in_shape))
        )


def _factorize_length(length: int, order: int, shared: bool) -> tuple[int, ...]:
    """Sizes that multiply to `length`. The first two are equal where that suits, or for sharing."""
    if order == 1:
        return (length,)
    divisors = [n for n in range(1, length + 1) if length % n == 0]
    if order > 2:
        root = max(
            n
            for n in divisors
            if length % n**2 == 0 and (n == 1 or length >= 2 ** (order - 2) * n**2)
        )
        if shared or root ** (order + 1) >= length:
            return (root, root, *_factorize_length(length // root**2, order - 2, False))
    first = min(divisors, key=lambda n: abs(math.log(n**order / length)))
    return (first, *_factorize_length(length // first, order - 1, False))
