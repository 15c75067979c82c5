"""Checks of a gradient and of the retraction, by how fast a Taylor remainder shrinks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Seed
from tenfold._models.tucker import Tucker
from tenfold.riemann._manifold import TuckerManifold
from tenfold.riemann._objective import Objective
from tenfold.riemann._retraction import retract_vector
from tenfold.riemann._tangent import TangentVector

# Remainders within this many eps of the values they came from are rounding, and are not fitted.
_ROUNDING_LEVEL = 300


class Slope(NamedTuple):
    """log(remainder) against log(step): 2 or more if the check passes, and 1 if it fails."""

    slope: float
    steps: list[float]
    remainders: list[float]

    @property
    def ok(self) -> bool:
        return self.slope > 1.7


@backend.use_full_precision()
def check_gradient(loss: Any, point: Tucker, rng: Seed = 0) -> Slope:
    """Measure abs(f(R(t·v)) − f(point) − t·⟨gradient, v⟩) along a random tangent vector v."""
    direction, objective = _draw_direction(point, rng), Objective(loss)
    value, gradient = objective.compute_value_and_gradient(direction.base)
    rate = gradient.inner(direction)

    def compute_remainder(step: float) -> float:
        return abs(objective.compute_value(retract_vector(direction, step)) - value - step * rate)

    return _fit_slope(compute_remainder, point, abs(value) + gradient.norm() * direction.norm())


@backend.use_full_precision()
def check_retraction(point: Tucker, rng: Seed = 0) -> Slope:
    """Measure ‖R(t·v) − (point + t·v)‖ along a random tangent vector v."""
    direction = _draw_direction(point, rng)

    def compute_remainder(step: float) -> float:
        line = direction.point + step * direction.to_tucker()
        return float((retract_vector(direction, step).to_tucker() - line).norm())

    return _fit_slope(compute_remainder, point, direction.norm())


def _draw_direction(point: Tucker, rng: Seed) -> TangentVector:
    unit = TuckerManifold.of(point).random_tangent(point, rng)
    return (float(unit.point.norm()) or 1.0) * unit


def _fit_slope(compute_remainder: Callable[[float], float], point: Tucker, scale: float) -> Slope:
    steps = np.geomspace(1e-7, 0.1, 13)
    remainders = np.array([compute_remainder(float(step)) for step in steps])
    # The shortest steps that rise above rounding show the leading order.
    resolved = np.flatnonzero(remainders > _ROUNDING_LEVEL * backend.get_eps(point.core) * scale)[
        :4
    ]
    slope = np.inf
    if len(resolved) > 1:
        slope = np.polyfit(np.log(steps[resolved]), np.log(remainders[resolved]), 1)[0]
    return Slope(
        float(slope) if np.isfinite(remainders).all() else np.nan,
        steps.tolist(),
        remainders.tolist(),
    )
