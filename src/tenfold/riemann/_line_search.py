"""Armijo backtracking along a retraction."""

import math
from typing import NamedTuple

from tenfold import _backend as backend
from tenfold.riemann._objective import Objective
from tenfold.riemann._point import OrthonormalPoint
from tenfold.riemann._retraction import retract_vector
from tenfold.riemann._tangent import TangentVector

# Fraction of the predicted decrease that a step must achieve: trades progress for backtracking.
_SUFFICIENT_DECREASE = 1e-4
# Loss evaluations per search: trades the shortest step that is trial_value for time.
_MAX_TRIALS = 25


class LineSearchResult(NamedTuple):
    base: OrthonormalPoint
    step: float
    # Whether the search failed on a loss that was not finite, however short the step.
    is_nonfinite: bool = False


def search_armijo(
    objective: Objective, direction: TangentVector, slope: float, last_step: float
) -> LineSearchResult:
    """A step that lowers the loss enough, or 0. `slope` is the derivative along `direction`."""
    base = direction.base
    value = objective.compute_value(base)
    step, is_exact = _estimate_first_step(objective, direction, slope, last_step)
    best, best_value, trial_value = LineSearchResult(base, 0.0), value, math.nan
    for _ in range(_MAX_TRIALS):
        trial = retract_vector(direction, step)
        trial_value = objective.compute_value(trial)
        excess = trial_value - value - step * slope
        # The parabola through the two values and the slope has its minimum at this step.
        vertex = -slope * step**2 / (2 * excess) if excess > 0 else math.inf
        if -math.inf < trial_value < min(value + _SUFFICIENT_DECREASE * step * slope, best_value):
            if is_exact or best.step or 0.6 * step < vertex < 1.7 * step:
                return LineSearchResult(trial, step)
            best, best_value, step = (
                LineSearchResult(trial, step),
                trial_value,
                min(vertex, 10 * step),
            )
        elif best.step or (
            math.isfinite(trial_value) and -step * slope < backend.get_eps(base.core) * abs(value)
        ):
            break
        else:
            step = (
                min(max(vertex, 0.1 * step), 0.5 * step)
                if math.isfinite(trial_value)
                else 0.25 * step
            )
    return best._replace(is_nonfinite=not best.step and not math.isfinite(trial_value))


def _estimate_first_step(
    objective: Objective, direction: TangentVector, slope: float, last_step: float
) -> tuple[float, bool]:
    if hasattr(objective.loss, "curvature") and not direction.parameters:
        curvature = float(objective.loss.curvature(direction))
        if curvature > 0 and math.isfinite(-slope / curvature):
            return -slope / curvature, True
    if last_step:
        return last_step, False
    # Without a curvature or a previous step, the step norm is a tenth of the point's norm.
    return 0.1 * (float(direction.point.norm()) or 1.0) / direction.norm(), False
