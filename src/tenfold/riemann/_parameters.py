"""Ordinary parameters beside the tensor, and their weights in the product metric."""

import math
from collections.abc import Mapping
from typing import Any

from tenfold import _backend as backend
from tenfold._backend import Array, count_entries
from tenfold._linalg.matrix import compute_norm
from tenfold.riemann._objective import Objective, convert_array
from tenfold.riemann._point import OrthonormalPoint, Parameter

# Relative size of the finite difference that estimates a curvature: trades rounding for locality.
_PROBE_FRACTION = 0.1
# A measured weight that differs from that of a bias by more than this factor is rounding error.
_WEIGHT_MARGIN = 1e12


def attach_parameters(
    objective: Objective, base: OrthonormalPoint, parameters: Mapping[str, Any]
) -> OrthonormalPoint:
    """`base` with `parameters`, each weighted by its curvature relative to the core's.

    One step length then suits all of them: an intercept moves every entry, and so has a far
    larger curvature than any unit change of the tensor.
    """
    if not isinstance(parameters, Mapping) or not all(isinstance(k, str) for k in parameters):
        raise TypeError(f"parameters must map names to initial values, not be {parameters!r}")
    values = {k: convert_array(f"parameters[{k!r}]", v, base.core) for k, v in parameters.items()}
    if not values:
        return OrthonormalPoint(base.core, base.bases)
    for name, value in values.items():
        if not backend.is_all_finite(value):
            raise ValueError(f"parameters[{name!r}] must be finite, but holds a NaN or an infinity")

    def compute_derivatives(arrays: list[Array]) -> list[Array]:
        unit_weights = {k: Parameter(v, 1.0) for k, v in zip(values, arrays[1:], strict=True)}
        point = OrthonormalPoint(arrays[0], base.bases, unit_weights)
        gradient = objective.compute_value_and_gradient(point)[1]
        return [gradient.core, *gradient.parameters.values()]

    arrays = [base.core, *values.values()]
    curvatures = []
    for index, derivative in enumerate(compute_derivatives(arrays)):
        step = _PROBE_FRACTION * (float(compute_norm(arrays[index])) or 1.0)
        displaced = arrays[index] - derivative * (step / (float(compute_norm(derivative)) or 1.0))
        change = compute_derivatives([*arrays[:index], displaced, *arrays[index + 1 :]])[index]
        curvatures.append(float(compute_norm(change - derivative)) / step)
    weighted = {}
    for (name, value), curvature in zip(values.items(), curvatures[1:], strict=True):
        # Where the loss is locally linear, the weight is that of a bias added to the tensor.
        weight = math.prod(base.to_tucker().shape) / count_entries(value)
        if (
            weight / _WEIGHT_MARGIN
            < curvature / (curvatures[0] or math.inf)
            < weight * _WEIGHT_MARGIN
        ):
            weight = curvature / curvatures[0]
        weighted[name] = Parameter(value, weight)
    return OrthonormalPoint(base.core, base.bases, weighted)
