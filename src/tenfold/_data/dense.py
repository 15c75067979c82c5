"""The data tensor of a fit: validated, in floating point, and at a safe scale."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray
from tenfold._data.scaling import DataScale
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.matrix import compute_exponent, ldexp
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._linalg.rounding import compute_max_squared_error, is_safe_scale
from tenfold._models.base import Model


@dataclass(frozen=True)
class DenseData(DataScale):
    """A dense tensor. Missing entries hold 0 in `x`.

    For streamed data, `x` is its core in the orthonormal factors `outer_bases`. Solvers then work
    on that core; `squared_norm` is the core's, and `shape` remains the data's own.
    """

    x: Array
    # Host mask of the observed entries, or None if that is all of them.
    observed: HostArray | None = None
    projection_squared_error: float = 0.0
    # How much larger `projection_squared_error` may be than its rounded value.
    projection_error_margin: float = 0.0
    outer_bases: Mapping[Group, Array] = field(default_factory=dict)

    def to_relative_error(self, squared_error: float) -> float:
        """The relative error on the data of a model that has `squared_error` on `x`."""
        offset = self.projection_squared_error
        scale = DataScale(self.shape, self.squared_norm + offset, 0)
        return scale.to_relative_error(max(squared_error, 0.0) + offset)

    def get_max_squared_error(self, rtol: float, template: Array | None = None) -> float:
        """The largest squared error on `x` at which a model keeps `rtol` in `template`'s dtype."""
        offset, template = self.projection_squared_error, self.x if template is None else template
        limit = compute_max_squared_error(rtol, self.squared_norm + offset, template)
        return max(limit - offset - self.projection_error_margin, 0.0)

    def can_share(self, group: Group) -> bool:
        factors = list_per_mode(self.outer_bases, len(self.shape))
        return len({id(factors[mode]) for mode in group}) == 1

    def to_data_coordinates(self, model: Model) -> Any:
        if self.outer_bases:
            model = model.multiply_modes(list_per_mode(self.outer_bases, len(self.shape)))
        return super().to_data_coordinates(model)

    def to_solver_coordinates(self, name: str, model: Model, template: Array) -> Any:
        dtype = backend.get_dtype_name(template)
        adjoints = {g: backend.cast(backend.adjoint(u), dtype) for g, u in self.outer_bases.items()}
        model = super().to_solver_coordinates(name, model, template)
        return model.multiply_modes(list_per_mode(adjoints, len(self.shape))) if adjoints else model

    def compute_relative_error(self, model: Model) -> float:
        """‖x − model‖ / ‖x‖ over the observed entries, for a model in the data's coordinates."""
        model = self.to_solver_coordinates("the model", model, self.x)
        if self.observed is None:
            return self.to_relative_error(model.compute_squared_residual(self.x))
        mask, xp = backend.to_device_of(self.observed, self.x), backend.get_namespace(self.x)
        residual = xp.where(mask, self.x - model.to_dense(), self.x)
        return self.to_relative_error(compute_squared_norm(residual))

    def normalize_scale(self) -> Self:
        """The same data in double precision, with entries near 1 in size."""
        shift = math.frexp(math.sqrt(self.squared_norm / math.prod(self.shape)))[1]
        if (x := backend.to_double(self.x)) is self.x:
            x = ldexp(x, -shift)
        else:
            # The conversion is a copy, so scaling it in place saves a second one.
            x *= 2.0**-shift
        return replace(
            self,
            x=x,
            squared_norm=compute_squared_norm(x),
            exponent=self.exponent + shift,
            projection_squared_error=math.ldexp(self.projection_squared_error, -2 * shift),
            projection_error_margin=math.ldexp(self.projection_error_margin, -2 * shift),
            outer_bases={group: backend.to_double(u) for group, u in self.outer_bases.items()},
        )


def create_scaled_data(
    x: Array, squared_norm: float, observed: HostArray | None = None
) -> DenseData:
    if is_safe_scale(squared_norm, x):
        return DenseData(tuple(x.shape), squared_norm, 0, x, observed)
    exponent = compute_exponent(x)
    x = ldexp(x, -exponent)
    return DenseData(tuple(x.shape), compute_squared_norm(x), exponent, x, observed)
