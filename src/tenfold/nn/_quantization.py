"""Storing a layer's arrays as 8-bit integers.

An array becomes integers times a scale for each row and a multiplier for each column. Rounding an
entry to a step Δ adds gain · Δ²/12 to the squared error of the model's outputs, so the multipliers
give finer steps to the columns of higher gain, and the scales then fit each row into the range.
The slices along one axis are rounded in sequence, each compensating for the errors of those before
it, which lowers a slice's gain from its metric's diagonal entry to the Cholesky pivot.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tenfold._backend import to_host
from tenfold._codec.quantization import quantize_array
from tenfold._models.tucker import Tucker
from tenfold.nn._calibration import Metric
from tenfold.nn._curvature import (
    compute_array_metrics,
    merge_bond_axes,
    restrict_metric,
    split_bond_axes,
)
from tenfold.nn._dense_layers import promote_to_single, to_weight_tensor
from tenfold.nn._layer import MULTIPLIER_DIVISOR, FactorizedLayer
from tenfold.nn._replacement import create_layer

# Candidate multipliers are peak^a · gain^(−b) for these (a, b); more candidates cost more passes.
_MULTIPLIER_EXPONENTS = ((0.0, 0.0), (1.0, 0.0), (0.5, 0.125), (0.5, 0.25), (0.0, 0.25))
# Shorter rows share one scale, because one each would add too many bytes.
_MIN_ROW_SIZE = 32
# Significant bits of a scale: the most that bfloat16 stores exactly.
_SCALE_BITS = 8
# Less damping of the Gram matrices compensates more, but pushes more integers out of range.
_DAMPING = 1e-3
_MAX_INTEGER = 127


def count_quantized_bytes(shape: Sequence[int], scale_itemsize: int) -> int:
    """The size of an array of this shape once it is quantised."""
    return math.prod(shape) + _count_scales(shape) * scale_itemsize + shape[-1]


def _count_scales(shape: Sequence[int]) -> int:
    return shape[0] if math.prod(shape[1:]) >= _MIN_ROW_SIZE else 1


def quantize_layer(layer: Any, metric: Metric) -> FactorizedLayer:
    """A copy of a dense or factorised layer with int8 arrays."""
    if isinstance(layer, FactorizedLayer):
        result = copy.deepcopy(layer)
    else:
        weight = promote_to_single(to_weight_tensor(layer))
        result = create_layer(layer, Tucker.from_validated_arrays(weight, {}))
    metrics = compute_array_metrics(result, restrict_metric(result, metric), _DAMPING)
    for name, array_metric in metrics.items():
        array = result.get_array(name).detach()
        values = merge_bond_axes(result, promote_to_single(array))
        axis, gains = _select_feedback_axis(array_metric, values)
        integers, scale, multipliers = _quantize_tensor(
            array, split_bond_axes(result, gains, array.shape)
        )
        if axis is not None:
            steps = scale.to(values.dtype) * multipliers / MULTIPLIER_DIVISOR
            steps = merge_bond_axes(result, steps.expand(array.shape))
            rounded = _round_with_feedback(values, steps, array_metric.roots[axis], axis)
            integers = split_bond_axes(result, rounded, array.shape)
        result.set_quantized_array(name, integers.contiguous(), scale, multipliers)
    return result


def _select_feedback_axis(metric: Metric, values: Tensor) -> tuple[int | None, Tensor]:
    """The axis along which feedback lowers the error most, if any, and each entry's gain."""
    norms = {
        axis: root if root.ndim == 1 else torch.linalg.vector_norm(root, dim=0)
        for axis, root in metric.roots.items()
    }
    pivots = {axis: root.diagonal() for axis, root in metric.roots.items() if root.ndim == 2}
    axis = min(pivots, key=lambda k: float((pivots[k] / norms[k]).square().mean()), default=None)
    roots = norms if axis is None else norms | {axis: pivots[axis]}
    normalized = Metric({k: root / root.max() for k, root in roots.items()})
    return axis, normalized.whiten(torch.ones_like(values)).square_()


def _round_with_feedback(values: Tensor, steps: Tensor, root: Tensor, axis: int) -> Tensor:
    """The multiples of `steps`, as int8, that Babai's nearest-plane rounding gives under `root`."""
    shape = values.movedim(axis, 0).shape
    exact, step_rows = (
        to_host(tensor.movedim(axis, 0).flatten(1).contiguous()) for tensor in (values, steps)
    )
    coefficients = to_host((root / root.diagonal()[:, None]).contiguous())
    # Each row holds its target until it is rounded, and its error afterwards.
    rows, integers = exact.copy(), np.empty(exact.shape, np.int8)

    def round_rows(start: int, stop: int) -> None:
        if stop - start == 1:
            quotients = np.rint(rows[start] / step_rows[start])
            integers[start] = quotients.clip(-_MAX_INTEGER, _MAX_INTEGER)
            rows[start] = integers[start] * step_rows[start] - exact[start]
            return
        middle = (start + stop) // 2
        round_rows(middle, stop)
        rows[start:middle] -= coefficients[start:middle, middle:stop] @ rows[middle:stop]
        round_rows(start, middle)

    round_rows(0, len(rows))
    return torch.as_tensor(integers, device=values.device).view(shape).movedim(0, axis)


def _quantize_tensor(array: Tensor, gains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The integers, scales and multipliers of least predicted error."""
    values = promote_to_single(array.detach())
    blocks = (_count_scales(array.shape), -1, array.shape[-1])
    peaks, gains = values.abs().reshape(blocks).amax(1), gains.reshape(blocks).sum(1)
    row_gains, column_gains = gains.sum(1).double(), gains.sum(0).double()

    def compute_multipliers(peak_exponent: float, gain_exponent: float) -> Tensor:
        floor = 1e-12 * column_gains.max() + 1e-300
        steps = peaks.amax(0).double() ** peak_exponent / (column_gains + floor) ** gain_exponent
        return (255 * steps / (steps.max() + 1e-300)).round().clamp(1, 255).to(values.dtype)

    def predict_error(multipliers: Tensor) -> float:
        row_steps = (peaks / multipliers).amax(1).double()
        return float((row_gains @ row_steps**2) * (column_gains @ multipliers.double() ** 2))

    candidates = (compute_multipliers(*exponents) for exponents in _MULTIPLIER_EXPONENTS)
    multipliers = min(candidates, key=predict_error)
    row_shape = (-1,) + (1,) * (array.ndim - 1)
    integers, scale = quantize_array(
        to_host(values * (MULTIPLIER_DIVISOR / multipliers)),
        to_host(row_gains).reshape(row_shape),
        np.int8,
        scale_bits=_SCALE_BITS,
    )
    return (
        torch.as_tensor(integers, device=array.device),
        torch.as_tensor(scale, device=array.device, dtype=array.dtype),
        multipliers.to(torch.uint8),
    )
