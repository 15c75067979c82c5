"""One way to evaluate and differentiate every kind of loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._models.tucker import Tucker
from tenfold.riemann._point import OrthonormalPoint
from tenfold.riemann._projection import compute_gradient
from tenfold.riemann._tangent import TangentVector


class Derivatives(NamedTuple):
    """What a loss's `value_and_derivatives(point)` returns; a plain triple is also accepted.

    Attributes
    ----------
    value
        The loss.
    core
        Its derivative in the core.
    factors
        Its derivative in each mode's factor, as if no factor were shared; those of a group are
        then summed. None means zero. Complex derivatives are ∂/∂Re + i·∂/∂Im.
    """

    value: float
    core: Array
    factors: Sequence[Array | None]


class Loss(Protocol):
    """A loss with its own derivatives, which runs in every array library.

    Three further methods are optional. `__call__(point)` returns the value alone.
    `curvature(vector)` returns the second derivative along a tangent vector, and sets the first
    step of a line search. `precondition(gradient)` applies a positive definite approximation of
    the inverse Hessian.
    """

    def value_and_derivatives(self, point: Tucker) -> Derivatives: ...


class Objective:
    """A loss with a cache of its last value, which a line search reuses."""

    def __init__(self, loss: Any) -> None:
        if not (callable(loss) or hasattr(loss, "value_and_derivatives")):
            raise TypeError(
                "loss must be a function of a Tucker, or have value_and_derivatives(point), "
                f"not {type(loss).__name__}"
            )
        self.loss = loss
        self._cache: tuple[OrthonormalPoint | None, float] = None, math.nan

    def compute_value(self, base: OrthonormalPoint) -> float:
        if self._cache[0] is not base:
            point, parameters = base.to_tucker(), base.parameter_values
            with np.errstate(over="ignore", invalid="ignore"):
                result = (
                    self.loss(point, **parameters)
                    if callable(self.loss)
                    else self.loss.value_and_derivatives(point, **parameters)[0]
                )
            self._cache = base, float(backend.detach(result))
        return self._cache[1]

    def compute_value_and_gradient(self, base: OrthonormalPoint) -> tuple[float, TangentVector]:
        with np.errstate(over="ignore", invalid="ignore"):
            has_formula = hasattr(self.loss, "value_and_derivatives")
            differentiate = self._evaluate_formula if has_formula else self._differentiate_loss
            (value, core, factors), derivatives = differentiate(base)
            self._cache = base, value
            parameters = {k: derivatives[k] / p.weight for k, p in base.parameters.items()}
            return value, replace(compute_gradient(base, core, factors), parameters=parameters)

    def _evaluate_formula(self, base: OrthonormalPoint) -> tuple[Derivatives, dict[str, Array]]:
        values = base.parameter_values
        result = self.loss.value_and_derivatives(base.to_tucker(), **values)
        if not values:
            return validate_derivatives(result, base), {}
        if len(result) != 4 or not isinstance(result[3], Mapping) or set(result[3]) != set(values):
            raise TypeError(
                "with parameters, value_and_derivatives must return a fourth item: "
                f"a dict of the derivatives in {sorted(values)}"
            )
        derivatives = {
            name: _validate_derivative(name, convert_array(name, result[3][name], base.core), value)
            for name, value in values.items()
        }
        return validate_derivatives(result[:3], base), derivatives

    def _differentiate_loss(self, base: OrthonormalPoint) -> tuple[Derivatives, dict[str, Array]]:
        if not backend.can_differentiate(base.core):
            raise TypeError(
                "a plain function as loss needs a point in PyTorch or JAX, as in "
                "point.to(xp=torch); elsewhere give it value_and_derivatives(point), "
                "or use a built-in loss"
            )

        def evaluate_loss(arrays: Sequence[Array]) -> Any:
            bases = dict(zip(base.bases, arrays[1:], strict=False))
            parameters = dict(zip(base.parameters, arrays[1 + len(bases) :], strict=True))
            return self.loss(Tucker.from_validated_arrays(arrays[0], bases), **parameters)

        arrays = [base.core, *base.bases.values(), *base.parameter_values.values()]
        value, (core, *others) = backend.compute_value_and_gradients(evaluate_loss, arrays)
        by_mode = {group[0]: d for group, d in zip(base.bases, others, strict=False)}
        derivatives = Derivatives(value, core, [by_mode.get(mode) for mode in range(core.ndim)])
        return derivatives, dict(zip(base.parameters, others[len(by_mode) :], strict=True))


def convert_array(name: str, values: Any, template: Array) -> Array:
    """`values` in the library, device and precision of `template`; real values stay real."""
    values = backend.detach(backend.as_floating(name, values))
    values = backend.move_array(
        values, backend.get_namespace(template), backend.get_device(template)
    )
    dtype = backend.get_dtype_name(
        template if backend.is_complex(values) else backend.real(template)
    )
    if backend.is_complex(values) and not backend.is_complex(template):
        raise TypeError(f"{name} is complex, but the point is real")
    return backend.cast(values, dtype)


def _validate_derivative(name: str, derivative: Array, array: Array) -> Array:
    if tuple(derivative.shape) != tuple(array.shape):
        raise ValueError(
            f"the derivative in {name} must have shape {tuple(array.shape)}, "
            f"not {tuple(derivative.shape)}"
        )
    return backend.cast(backend.detach(derivative), backend.get_dtype_name(array))


def validate_derivatives(result: Any, base: OrthonormalPoint) -> Derivatives:
    order = base.core.ndim
    if not isinstance(result, Sequence) or len(result) != 3 or len(result[2]) != order:
        raise TypeError(
            "value_and_derivatives must return (value, derivative in the core, "
            f"a list of {order} derivatives in the factors)"
        )
    value, core, factors = result[0], result[1], list(result[2])
    for group, basis in base.bases.items():
        if all(factors[mode] is None for mode in group):
            factors[group[0]] = 0 * basis
        for mode in group:
            if factors[mode] is not None:
                factors[mode] = _validate_derivative(f"factor {mode}", factors[mode], basis)
    core = _validate_derivative("the core", core, base.core)
    return Derivatives(float(backend.detach(value)), core, factors)
