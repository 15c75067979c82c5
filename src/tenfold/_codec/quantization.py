"""Quantization of a model's arrays to small integers, within a limit on the added error.

Rounding an entry to a step Δ adds gain · Δ²/12 to the squared error, where its gain is the squared
norm of what it multiplies. The error is least for the bits spent when every entry adds the same,
so weak columns get coarse steps and few bits, and deflate then drops the bits that they leave
unused. A ring's gains sum to its sensitivity, which is why stable rings store so well.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.serialization import deserialize_model, serialize_model
from tenfold._models.base import Model

_INTEGER_DTYPES = (np.int8, np.int16, np.int32)
# The fraction of the added error that an integer dtype's limited range may cause. More lets
# narrower dtypes be used, but distributes the error less evenly.
_RANGE_FRACTION = 0.5
# Fractions of the permitted squared error to aim at in turn: attempts against unused error.
_TARGET_FRACTIONS = (0.97, 0.85, 0.6, 0.3, 0.05, 0.005)
# The largest shift of the tensor's mean, as a fraction of the model's root mean square error.
_MAX_MEAN_SHIFT = 0.01
# Bytes that a separate array of scales costs in the archive.
_MEMBER_BYTES = 220
# Significant bits of a stored scale: its deflated size against the precision of the step.
_SCALE_BITS = 5
_BISECTION_STEPS = 12


def _compute_peaks(values: HostArray, gains: HostArray) -> HostArray:
    """Return the largest magnitude in each group of entries that shares a gain."""
    axes = tuple(axis for axis, length in enumerate(gains.shape) if length == 1)
    extremes = values.max(axes, keepdims=True), -values.min(axes, keepdims=True)
    return np.maximum(*extremes).astype(np.float64)


def _compute_steps(peaks: HostArray, gains: HostArray, dtype: Any, noise: float) -> HostArray:
    """Return steps at which each entry adds `noise`, or more where `dtype`'s range demands it."""
    with np.errstate(divide="ignore", invalid="ignore"):
        steps = np.nan_to_num(np.sqrt(12 * noise / gains), nan=0.0)
    # A step beyond an entry's own size would erase it, which the error model does not cover.
    return np.maximum(peaks / np.iinfo(dtype).max, np.minimum(steps, peaks / 2))


def quantize_array(
    values: HostArray,
    gains: HostArray,
    dtype: Any = np.int8,
    noise: float = 0.0,
    scale_bits: int = 22,
) -> tuple[HostArray, HostArray]:
    """Return integers of `dtype` and a scale whose product approximates the real `values`.

    `gains` has the order of `values` and broadcasts against it; the scale has its shape, and
    `scale_bits` significant bits. Each entry adds about `noise` to the squared error; 0 gives the
    finest step that fits `dtype`.
    """
    steps = _compute_steps(_compute_peaks(values, gains), gains, dtype, noise)
    fractions, exponents = np.frexp(np.where(steps > 0, steps, 1.0))
    scale = np.ldexp(np.ceil(np.ldexp(fractions, scale_bits)), exponents - scale_bits)
    quotients = values / scale
    if 1e-30 < scale.min() <= scale.max() < 1e30:
        scale = scale.astype(np.float32)
    return np.rint(quotients, out=quotients).astype(dtype), scale


@dataclass
class QuantizedArray:
    """One array of a model, and the index of the integer dtype that is chosen for it."""

    values: HostArray
    gains: HostArray
    dtype_index: int = 0

    def __post_init__(self) -> None:
        if self.gains.shape == self.values.shape:
            # One scale per slice lets the few strong slices of a core have a range of their own.
            self.gains = self.gains.mean(tuple(range(1, self.gains.ndim)), keepdims=True)
        if np.iscomplexobj(self.values):
            self.values, self.gains = (
                np.stack([self.values.real, self.values.imag]),
                self.gains[None],
            )
        self.peaks = _compute_peaks(self.values, self.gains)

    @property
    def is_float(self) -> bool:
        """Whether no integer dtype saves bytes, so that the array is stored as it is."""
        if self.dtype_index == len(_INTEGER_DTYPES):
            return True
        integer_bytes = self.values.size * np.dtype(_INTEGER_DTYPES[self.dtype_index]).itemsize
        return integer_bytes + 8 * self.peaks.size + _MEMBER_BYTES >= self.values.nbytes

    def estimate_squared_error(self, noise: float) -> float:
        if self.is_float:
            return 0.0
        steps = _compute_steps(self.peaks, self.gains, _INTEGER_DTYPES[self.dtype_index], noise)
        return float((self.gains * steps**2).mean()) * self.values.size / 12

    def quantize(self, name: str, noise: float) -> dict[str, HostArray]:
        dtype = _INTEGER_DTYPES[self.dtype_index]
        integers, scale = quantize_array(self.values, self.gains, dtype, noise, _SCALE_BITS)
        # In Fortran order a column's entries, which are alike in size, are adjacent for deflate.
        integers = np.asfortranarray(integers) if integers.ndim == 2 else integers
        return {name: integers, f"{name}_scale": scale}


def quantize_model(
    model: Model, error: float, max_error: float, measure_error: Callable[[Model], float]
) -> dict[str, HostArray]:
    """Return the model's arrays in the smallest form that keeps its mean and `max_error`.

    `model` is in NumPy, with the relative error `error`. `measure_error` verifies each attempt.
    """
    header, exact_arrays = serialize_model(model)
    model_float64 = model.to(dtype=np.result_type(model.dtype, np.float64))
    norm = float(model_float64.norm())
    if not 1e-100 < norm < 1e100 or max_error <= error:
        return exact_arrays
    gains, mean = model_float64.compute_noise_gains(), _compute_mean(model_float64)
    max_shift = _MAX_MEAN_SHIFT * max_error * norm / math.sqrt(math.prod(model.shape))
    max_squared_error = (max_error**2 - error**2) / max(1 - error**2, 1e-3)
    for fraction in _TARGET_FRACTIONS:
        parts = {n: QuantizedArray(a, gains[n] / norm**2) for n, a in exact_arrays.items()}
        noise = _distribute_error(list(parts.values()), fraction * max_squared_error)
        arrays = dict(exact_arrays)
        for name, part in parts.items():
            arrays |= {} if part.is_float else part.quantize(name, noise)
        quantized_mean = _compute_mean(deserialize_model(header, arrays))
        if abs(quantized_mean - mean) > max_shift:
            # The nearly equal entries of a mean's factor round alike, which rescales the tensor.
            if not abs(quantized_mean - mean) < abs(mean) / 2:
                continue
            name = next(iter(parts))
            name = name if parts[name].is_float else f"{name}_scale"
            arrays[name] = arrays[name] * np.float64((mean / quantized_mean).real)
        quantized = deserialize_model(header, arrays)
        keeps_mean = abs(_compute_mean(quantized) - mean) <= max_shift
        if keeps_mean and measure_error(quantized) <= max_error:
            return arrays
    return exact_arrays


def _compute_mean(model: Model) -> complex:
    model = model.to(dtype=np.result_type(model.dtype, np.float64))
    weights = [np.full((1, size), 1 / size, model.dtype) for size in model.shape]
    return complex(model.multiply_modes(weights).to_dense().item())


def _distribute_error(parts: list[QuantizedArray], squared_error: float) -> float:
    """Widen dtypes until their ranges permit `squared_error`; return the noise that reaches it."""

    def estimate_total(noise: float) -> float:
        return sum(part.estimate_squared_error(noise) for part in parts)

    while estimate_total(0.0) > _RANGE_FRACTION * squared_error:
        max(parts, key=lambda p: p.estimate_squared_error(0.0) / p.values.size).dtype_index += 1
    low, high = 0.0, 2 * squared_error / sum(part.values.size for part in parts)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if estimate_total(middle) <= squared_error else (low, middle)
    return low
