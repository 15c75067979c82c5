"""Tuning the new layers together, so that each compensates for the errors of earlier ones.

Adam runs in coordinates in which each array's metric is the identity. On the arrays themselves,
the curvature along the inputs' mean would limit it to steps that are too small in other directions.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tenfold._solver.monitor import Monitor
from tenfold.nn._batches import (
    compute_mean_squared_error,
    compute_outputs,
    compute_relative_squared_error,
)
from tenfold.nn._calibration import Metric
from tenfold.nn._curvature import (
    compute_array_metrics,
    merge_bond_axes,
    restrict_metric,
    split_bond_axes,
)
from tenfold.nn._dense_layers import move_channels_last, promote_to_single, to_weight_tensor
from tenfold.nn._hooks import register_temporary_hooks
from tenfold.nn._layer import FactorizedLayer
from tenfold.nn._replacement import count_parameters

# A step moves a weight by this fraction of its error, over the root of the number of steps. Larger
# steps go further, and leave more of the gradients' noise.
_STEP_SIZE = 0.1
# The weight of the outputs' error beside the layers' mean. Its gradient is the noisier of the two,
# and in a deep network a larger weight makes the steps diverge.
_OUTPUT_LOSS_WEIGHT = 0.15
# Less damping of the arrays' Gram matrices gives longer steps along which components cancel.
_DAMPING = 0.01
# The rate rises over this fraction of the steps; a shorter warm-up risks an unstable start.
_WARMUP_FRACTION = 0.1


def create_validator(original: Module, batches: Sequence[Any]) -> Callable[[Module], float]:
    """A function that gives the relative error of a model's outputs against `original`'s."""
    expected = [compute_outputs(original, batch) for batch in batches]
    return lambda model: math.sqrt(compute_mean_squared_error(model, batches, expected))


def _compute_activations(
    model: Module, channel_scales: Mapping[Module, Tensor | float], batch: Any
) -> list[list[Tensor]]:
    """The model's outputs, and then each layer's scaled output in each of its calls."""
    outputs: dict[Module, list[Tensor]] = {layer: [] for layer in channel_scales}

    def record_output(layer: Module, _: Tensor, y: Tensor) -> None:
        outputs[layer].append(move_channels_last(layer, y) * channel_scales[layer])

    with register_temporary_hooks(channel_scales, record_output):
        return [compute_outputs(model, batch), *outputs.values()]


def distil_layers(
    original: Module,
    compressed_model: Module,
    replacements: Mapping[Module, FactorizedLayer],
    metrics: Mapping[Module, Metric],
    step_batches: Sequence[Any],
    validate: Callable[[Module], float],
    monitor: Monitor,
) -> None:
    """Tune the values of `replacements` toward `original`, with one step for each batch.

    The tuning is undone unless it lowers the error that `validate` gives.
    """
    if not step_batches or not replacements or not monitor.check_limits():
        return

    # A channel's size says little about its effect, since a normalisation may follow.
    scales = {layer: metrics.get(layer, Metric({})).compute_scales(0) for layer in replacements}
    replacement_scales = {replacements[layer]: values for layer, values in scales.items()}

    def compute_loss(batch: Any) -> Tensor:
        with torch.no_grad():
            targets = _compute_activations(original, scales, batch)
        activations = _compute_activations(compressed_model, replacement_scales, batch)
        output_loss, *layer_losses = map(compute_relative_squared_error, activations, targets)
        return _OUTPUT_LOSS_WEIGHT * output_loss + sum(layer_losses) / len(layer_losses)

    initial_error = validate(compressed_model)
    # Of layers that share their arrays, only the first has a metric.
    arrays = [
        array
        for layer, replacement in replacements.items()
        if layer in metrics
        for array in _iter_tuned_arrays(layer, replacement, metrics[layer])
    ]
    initial_values = [array.parameter.detach().clone() for array in arrays]
    _run_adam(arrays, compute_loss, step_batches, monitor)
    if not validate(compressed_model) < initial_error:
        for array, values in zip(arrays, initial_values, strict=True):
            array.parameter.copy_(values)


class _TunedArray:
    """A parameter, with the buffer in which Adam leaves each step in whitened coordinates."""

    def __init__(
        self, layer: FactorizedLayer, name: str, metric: Metric, step_scale: float
    ) -> None:
        self.parameter, self.step_scale = getattr(layer, name).requires_grad_(), step_scale
        self._layer, self._inverse = layer, metric.invert()
        # Half-precision parameters would round small steps away, so they accumulate in a copy.
        self._values = promote_to_single(self.parameter.detach())
        self.step = torch.zeros_like(merge_bond_axes(layer, self._values)).contiguous()

    def set_gradient(self, gradient: Tensor) -> None:
        gradient = merge_bond_axes(self._layer, promote_to_single(gradient))
        self.step.zero_().grad = self._inverse.whiten(gradient, transpose=True).contiguous()

    def apply_step(self) -> None:
        step = split_bond_axes(self._layer, self._inverse.whiten(self.step), self._values.shape)
        self.parameter.copy_(self._values.add_(step))


def _iter_tuned_arrays(
    layer: Module, replacement: FactorizedLayer, metric: Metric
) -> Iterator[_TunedArray]:
    metric = restrict_metric(replacement, metric)
    residual = promote_to_single(to_weight_tensor(layer)) - to_weight_tensor(replacement)
    step_scale = math.sqrt(metric.compute_squared_norm(residual) / count_parameters(replacement))
    for name, array_metric in compute_array_metrics(replacement, metric, _DAMPING).items():
        yield _TunedArray(replacement, name, array_metric, step_scale)


def _run_adam(
    arrays: Sequence[_TunedArray],
    compute_loss: Callable[[Any], Tensor],
    batches: Sequence[Any],
    monitor: Monitor,
) -> None:
    parameters, step_count = [array.parameter for array in arrays], len(batches)
    groups = [{"params": [array.step]} for array in arrays]
    optimiser = torch.optim.Adam(groups, betas=(0.8, 0.99), eps=1e-16, fused=True)
    for index, batch in enumerate(batches):
        if not monitor.check_limits():
            break
        with torch.enable_grad():
            loss = compute_loss(batch)
        if not loss.requires_grad:
            continue
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        fraction = min((index + 1) / (_WARMUP_FRACTION * step_count), 1 - index / step_count)
        for array, gradient, group in zip(arrays, gradients, optimiser.param_groups, strict=True):
            array.set_gradient(gradient)
            group["lr"] = fraction * _STEP_SIZE * array.step_scale / math.sqrt(step_count)
        optimiser.step()
        for array in arrays:
            array.apply_step()
        monitor.record(lambda: None, loss=float(loss.detach()))
