"""Tangent vectors, and products of them that never build the rank-2r core."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add, sub
from typing import Any, NamedTuple

from tenfold import _backend as backend
from tenfold._backend import Array, get_namespace, to_contiguous
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.matrix import compute_dot, compute_real_dot
from tenfold._linalg.mode_products import multiply_mode
from tenfold._models.tucker import Tucker
from tenfold.riemann._point import OrthonormalPoint


class Dual(NamedTuple):
    """A tensor with its derivative along a curve."""

    value: Array
    derivative: Array

    def multiply_modes(
        self, matrices: Mapping[int, tuple[Array, Array]], modes: Sequence[int]
    ) -> "Dual":
        """Mode products with (matrix, its derivative) pairs, by the product rule."""
        value, derivative = self
        for mode in modes:
            matrix, matrix_derivative = matrices[mode]
            derivative = multiply_mode(derivative, matrix, mode) + multiply_mode(
                value, matrix_derivative, mode
            )
            value = multiply_mode(value, matrix, mode)
        return Dual(value, derivative)


@dataclass(frozen=True, eq=False, repr=False)
class TangentVector:
    """[[Ġ; U_0, …]] + Σ_k [[G; U_0, …, U̇_k, …]] at a point [[G; U_0, …]], with U_kᴴ U̇_k = 0.

    Vectors at one point add and scale. `core` is Ġ, and `factors` has one U̇ per mode. `base` holds
    G and the U_k, and `directions` holds one U̇ per group of modes. `parameters` holds the
    components along the ordinary parameters of `minimize`.
    """

    base: OrthonormalPoint
    core: Array
    directions: dict[Group, Array]
    parameters: dict[str, Array] = field(default_factory=dict)

    __array_ufunc__ = None

    @property
    def point(self) -> Tucker:
        """The point that the vector is attached to, on the vector's own orthonormal factors."""
        return self.base.to_tucker()

    @property
    def factors(self) -> tuple[Array | None, ...]:
        return tuple(list_per_mode(self.directions, self.core.ndim))

    def get_factor_pairs(self) -> dict[int, tuple[Array, Array]]:
        """(U, U̇) for each mode that has a factor."""
        return {k: (self.base.bases[g], u) for g, u in self.directions.items() for k in g}

    def move_to(self, base: OrthonormalPoint) -> "TangentVector":
        """The tensor's part at `base`, which is a copy of its own point in another library."""
        core, *directions = (
            backend.to_device_of(backend.to_host(array), base.core)
            for array in (self.core, *self.directions.values())
        )
        return TangentVector(base, core, dict(zip(self.directions, directions, strict=True)))

    def check_tangent_at(self, base: OrthonormalPoint, name: str = "the vector") -> None:
        if not self.base.is_equal(base):
            raise ValueError(f"{name} is tangent at another point; transport() it first")

    def _combine_vectors(
        self, other: Any, operation: Callable[[Array, Array], Array]
    ) -> "TangentVector":
        if not isinstance(other, TangentVector):
            raise TypeError(f"a tangent vector adds to another, not to {type(other).__name__}")
        other.check_tangent_at(self.base, "the second vector")
        directions = {g: operation(u, other.directions[g]) for g, u in self.directions.items()}
        parameters = {k: operation(v, other.parameters[k]) for k, v in self.parameters.items()}
        return TangentVector(self.base, operation(self.core, other.core), directions, parameters)

    def __add__(self, other: "TangentVector") -> "TangentVector":
        return self._combine_vectors(other, add)

    def __sub__(self, other: "TangentVector") -> "TangentVector":
        return self._combine_vectors(other, sub)

    def __mul__(self, scalar: float) -> "TangentVector":
        if not isinstance(scalar, numbers.Real) and getattr(scalar, "ndim", None) != 0:
            raise TypeError(f"a tangent vector scales by a real number, not by {scalar!r}")
        scalar = float(scalar)
        directions = {group: scalar * u for group, u in self.directions.items()}
        parameters = {name: scalar * array for name, array in self.parameters.items()}
        return TangentVector(self.base, scalar * self.core, directions, parameters)

    __rmul__ = __mul__

    def __truediv__(self, scalar: float) -> "TangentVector":
        return self * (1 / scalar)

    def __neg__(self) -> "TangentVector":
        return self * -1.0

    @backend.use_full_precision()
    def inner(self, other: "TangentVector") -> float:
        """Re⟨self, other⟩, for a vector `other` at the same point."""
        parameter_product = sum(
            self.base.parameters[name].weight * compute_real_dot(array, other.parameters[name])
            for name, array in self.parameters.items()
        )
        if (host := self.base.on_host) is not None:
            return self.move_to(host).inner(other.move_to(host)) + parameter_product
        product = compute_dot(self.core, other.core)
        for group, gram in self.base.grams.items():
            product = product + compute_dot(
                backend.adjoint(other.directions[group]) @ self.directions[group], gram
            )
        return float(backend.real(product)) + parameter_product

    @backend.use_full_precision()
    def norm(self) -> float:
        """The Frobenius norm of the tensor that the vector represents."""
        return max(self.inner(self), 0.0) ** 0.5

    @backend.use_full_precision()
    def to_tucker(self) -> Tucker:
        """The vector as a Tucker tensor of twice the point's rank, with the same sharing."""
        xp = get_namespace(self.core)
        bases, blocks = {}, {}
        for group, basis in self.base.bases.items():
            rank = basis.shape[1]
            bases[group] = xp.concat([basis, self.directions[group]], axis=1)
            identity = backend.create_identity(2 * rank, basis)
            blocks.update(dict.fromkeys(group, (identity[:, :rank], identity[:, rank:])))
        core = Dual(self.base.core, self.core).multiply_modes(blocks, list(blocks)).derivative
        return Tucker.from_validated_arrays(to_contiguous(core), bases)

    def to_dense(self) -> Array:
        return self.to_tucker().to_dense()

    def __repr__(self) -> str:
        return f"TangentVector(at={self.point!r})"
