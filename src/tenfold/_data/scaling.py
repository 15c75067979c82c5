"""The power-of-two scale at which a solver sees the data."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, get_namespace
from tenfold._models.base import Model


@dataclass(frozen=True)
class DataScale:
    """A solver sees the data divided by 2^exponent, which has the norm √`squared_norm`."""

    shape: tuple[int, ...]
    squared_norm: float
    exponent: int

    def to_relative_error(self, squared_error: float) -> float:
        return math.sqrt(max(squared_error, 0.0) / self.squared_norm) if self.squared_norm else 0.0

    def to_data_coordinates(self, model: Model) -> Any:
        return scale_model(model, self.exponent)

    def to_data_sensitivity(self, sensitivity: float, direction: int = 1) -> float:
        """Scaling a balanced model of order N by s scales its sensitivity by s^(2 − 2/N)."""
        power = direction * self.exponent * (2 - 2 / len(self.shape))
        return sensitivity * 2.0**power if power < 1023 else math.inf

    def to_solver_coordinates(self, name: str, model: Model, template: Array) -> Any:
        """The argument `name` at this scale, in the library, device and dtype of `template`."""
        if model.shape != self.shape:
            raise ValueError(f"{name} has shape {model.shape}, but the data has {self.shape}")
        if backend.is_complex(model.arrays[0]) and not backend.is_complex(template):
            raise TypeError(f"{name} is complex, but the data is real")
        model = model.map_arrays(backend.detach)
        model = model.to(get_namespace(template), backend.get_device(template))
        return scale_model(model.map_arrays(backend.to_double), -self.exponent).to(
            dtype=template.dtype
        )


def scale_model(model: Model, exponent: int) -> Any:
    """The model times 2^exponent."""
    if not exponent:
        return model
    with np.errstate(over="ignore"):
        model = model.scale_by_power_of_two(exponent)
    return model.check_finite("the data's norm is too large for its dtype; use smaller units")
