"""Optimisers that take one step at a time.

Each has `init(point)` → state and `step(point, gradient, state)` → (point, state). A state is a
flat dict of numbers and arrays, so `np.savez`, `torch.save` and pickle can all store it. It
belongs to the point that was returned with it.
"""

import math
from collections.abc import Mapping
from typing import Any, Protocol

from tenfold import _backend as backend
from tenfold._models.tucker import Tucker
from tenfold._utils.validation import is_sequence, validate_number
from tenfold.riemann._line_search import search_armijo
from tenfold.riemann._objective import Objective
from tenfold.riemann._point import OrthonormalPoint
from tenfold.riemann._projection import transport_vector
from tenfold.riemann._retraction import retract_vector
from tenfold.riemann._tangent import TangentVector

type State = dict[str, Any]

# Preconditioned conjugate gradients use the Fletcher–Reeves weight for this many steps: it saves
# a vector transport per step, and converges more slowly only in long runs.
_FLETCHER_REEVES_STEPS = 10


class Optimiser(Protocol):
    """What `minimize` accepts as `method`. An optional `has_terminated(state)` ends a run."""

    def init(self, point: Tucker) -> State: ...

    def step(
        self, point: Tucker, gradient: TangentVector, state: Mapping[str, Any]
    ) -> tuple[Tucker, State]: ...


def _serialize_vector(name: str, vector: TangentVector) -> State:
    factors = {f"{name}.factor{group[0]}": u for group, u in vector.directions.items()}
    parameters = {f"{name}.parameter.{key}": array for key, array in vector.parameters.items()}
    return {f"{name}.core": vector.core, **factors, **parameters}


def _deserialize_vector(
    name: str, state: Mapping[str, Any], base: OrthonormalPoint
) -> TangentVector | None:
    if f"{name}.core" not in state:
        return None
    directions = {group: state[f"{name}.factor{group[0]}"] for group in base.bases}
    parameters = {key: state[f"{name}.parameter.{key}"] for key in base.parameters}
    return TangentVector(base, state[f"{name}.core"], directions, parameters)


def _validate_gradient(point: Tucker, gradient: TangentVector) -> tuple[OrthonormalPoint, float]:
    """The point of `gradient`, which must equal `point`, and the gradient's squared norm."""
    if not isinstance(gradient, TangentVector):
        raise TypeError(f"gradient must be a tangent vector, not {type(gradient).__name__}")
    gradient.check_tangent_at(OrthonormalPoint.from_tucker(point), "gradient")
    squared_norm = gradient.inner(gradient)
    if not math.isfinite(squared_norm):
        raise FloatingPointError("the gradient is not finite")
    return gradient.base, squared_norm


def _retract_finite_step(direction: TangentVector, step: float) -> OrthonormalPoint:
    step_norm = abs(step) * direction.norm()
    if not step_norm < (1e18 if backend.is_single(direction.core) else 1e150):
        raise FloatingPointError(f"a step of length {step_norm:g} would overflow")
    return retract_vector(direction, step)


class GradientDescent:
    """Steepest descent with an Armijo search on `loss`, which must stay the same between steps.

    `state["step"]` is 0 after a search that found no lower loss. If `loss` has a method
    `precondition(gradient)`, its result takes the place of the gradient.
    """

    def __init__(self, loss: Any) -> None:
        self._objective = loss if isinstance(loss, Objective) else Objective(loss)

    def init(self, point: Tucker) -> State:
        return {"step": 0.0}

    @backend.use_full_precision()
    def step(
        self, point: Tucker, gradient: TangentVector, state: Mapping[str, Any]
    ) -> tuple[Tucker, State]:
        preconditioned, squared_norm = self._precondition_gradient(point, gradient)
        return self._search_line(-preconditioned, -squared_norm, state)

    def _precondition_gradient(
        self, point: Tucker, gradient: TangentVector
    ) -> tuple[TangentVector, float]:
        """The preconditioned gradient, and its inner product with `gradient`."""
        squared_norm = _validate_gradient(point, gradient)[1]
        if not hasattr(self._objective.loss, "precondition"):
            return gradient, squared_norm
        preconditioned = self._objective.loss.precondition(gradient)
        return preconditioned, gradient.inner(preconditioned)

    def has_terminated(self, state: Mapping[str, Any]) -> bool:
        """Whether the step that returned `state` found no lower loss."""
        return not state["step"]

    def _search_line(
        self, direction: TangentVector, slope: float, state: Mapping[str, Any]
    ) -> tuple[Tucker, State]:
        if not slope < 0:
            return direction.point, {"step": 0.0}
        result = search_armijo(self._objective, direction, slope, float(state["step"]))
        if result.is_nonfinite:
            raise FloatingPointError("the loss is not finite anywhere along the step")
        return result.base.to_tucker(), {"step": result.step}


class ConjugateGradient(GradientDescent):
    """Polak–Ribière conjugate gradients with an Armijo search on `loss`."""

    @backend.use_full_precision()
    def step(
        self, point: Tucker, gradient: TangentVector, state: Mapping[str, Any]
    ) -> tuple[Tucker, State]:
        preconditioned, squared_norm = self._precondition_gradient(point, gradient)
        direction, next_state = -preconditioned, {"step": 0.0}
        previous = _deserialize_vector("direction", state, gradient.base)
        previous_gradient = _deserialize_vector("gradient", state, gradient.base)
        if previous is not None:
            change = min(squared_norm, float(state["squared_norm"]))
            if previous_gradient is not None:
                change = squared_norm - preconditioned.inner(previous_gradient)
            conjugate = direction + max(change / float(state["squared_norm"]), 0.0) * previous
            point, next_state = self._search_line(conjugate, gradient.inner(conjugate), state)
            direction = conjugate if next_state["step"] else direction
        if not next_state["step"]:
            point, next_state = self._search_line(direction, -squared_norm, state)
        if not next_state["step"]:
            return point, next_state
        next_base = OrthonormalPoint.from_tucker(point)
        vector_state = _serialize_vector("direction", transport_vector(direction, next_base))
        count = int(state.get("count", 0)) + 1
        if preconditioned is gradient or count > _FLETCHER_REEVES_STEPS:
            vector_state |= _serialize_vector("gradient", transport_vector(gradient, next_base))
        return point, {**next_state, **vector_state, "squared_norm": squared_norm, "count": count}


class SGD:
    """R-SGD: M ← gradient + momentum · M, and a step of −lr · M.

    With `normalize`, each gradient is scaled to norm 1 first. `lr` may be changed between steps.
    """

    def __init__(self, lr: float, momentum: float = 0.9, normalize: bool = False) -> None:
        self.lr = validate_number("lr", lr, zero=True)
        self.momentum = validate_number("momentum", momentum, zero=True, below=1)
        self.normalize = normalize

    def init(self, point: Tucker) -> State:
        return {}

    @backend.use_full_precision()
    def step(
        self, point: Tucker, gradient: TangentVector, state: Mapping[str, Any]
    ) -> tuple[Tucker, State]:
        base, squared_norm = _validate_gradient(point, gradient)
        velocity = (
            gradient / math.sqrt(squared_norm) if self.normalize and squared_norm else gradient
        )
        if (previous := _deserialize_vector("momentum", state, base)) is not None:
            velocity = velocity + self.momentum * previous
        next_base = _retract_finite_step(velocity, -self.lr)
        vector_state = (
            _serialize_vector("momentum", transport_vector(velocity, next_base))
            if self.momentum
            else {}
        )
        return next_base.to_tucker(), vector_state


class Adam:
    """R-Adam, whose second moment is the scalar ‖gradient‖².

    A step is therefore about `lr` long in the tensor's own norm. `lr` may be changed between steps.
    """

    def __init__(
        self, lr: float, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        self.lr = validate_number("lr", lr, zero=True)
        if not is_sequence(betas) or len(betas) != 2:
            raise ValueError(f"betas must be two numbers, not {betas!r}")
        self.betas = tuple(validate_number("each beta", beta, zero=True, below=1) for beta in betas)
        self.eps = validate_number("eps", eps)

    def init(self, point: Tucker) -> State:
        return {"count": 0, "second_moment": 0.0}

    @backend.use_full_precision()
    def step(
        self, point: Tucker, gradient: TangentVector, state: Mapping[str, Any]
    ) -> tuple[Tucker, State]:
        base, squared_norm = _validate_gradient(point, gradient)
        first, second = self.betas
        count = int(state["count"]) + 1
        mean = (1 - first) * gradient
        if (previous := _deserialize_vector("momentum", state, base)) is not None:
            mean = mean + first * previous
        moment = second * float(state["second_moment"]) + (1 - second) * squared_norm
        scale = (1 - first**count) * (math.sqrt(moment / (1 - second**count)) + self.eps)
        next_base = _retract_finite_step(mean, -self.lr / scale)
        vector_state = _serialize_vector("momentum", transport_vector(mean, next_base))
        return next_base.to_tucker(), {"count": count, "second_moment": moment, **vector_state}
