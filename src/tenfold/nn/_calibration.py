"""How much a change to each layer's weight changes the model's outputs.

To first order, with inputs and output gradients taken as independent, a change ΔW has the squared
error ‖ΔW ×₀ G^½ ×₁ S^½ ×₂ A^½‖². A is the second moment of the layer's input channels, S that of
the kernel's positions, and G that of the output gradients. Fitting the weight in those coordinates
is therefore an ordinary fit.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from tenfold._backend import Generator, draw_gaussian
from tenfold._solver.monitor import Monitor
from tenfold.nn._batches import compute_outputs
from tenfold.nn._dense_layers import (
    compute_padding,
    is_convolution,
    is_embedding,
    move_channels_last,
    promote_to_single,
)
from tenfold.nn._hooks import register_temporary_hooks
from tenfold.nn._splits import CalibrationSplit

# The identity is added to G, S and A with these weights; more protects unobserved directions.
_OUTPUT_SHRINKAGE, _SPATIAL_SHRINKAGE, _INPUT_SHRINKAGE = 0.1, 0.05, 0.01
# A moment from few rows is mostly noise: the weight rises by this factor times size / row count.
_SAMPLING_SHRINKAGE, _MAX_SHRINKAGE = 2.0, 4.0
# A diagonal moment shrinks toward its mean in this many blocks, since tokens with near indices are
# about equally frequent. More blocks follow the calibration's own tokens more closely.
_TOKEN_BLOCK_COUNT = 32
# Relative damping that keeps a moment positive definite despite rounding in single precision.
_ROUNDING_DAMPING = 1e-3
# Rows sampled from a batch, per channel and at least; more reduce noise and cost more time.
_ROWS_PER_CHANNEL, _MIN_SAMPLED_ROWS = 4, 1024
# Calibration ends once three quarters of the moments have this many rows per channel.
_SAMPLES_PER_CHANNEL = 128
# Above this size only a moment's diagonal is kept, because the matrix takes too much memory.
_MAX_FULL_MOMENT_SIZE = 12_288
# The kernel positions' moment is taken from this many inputs and channels of each batch.
_PATCH_INPUT_COUNT, _PATCH_CHANNEL_COUNT = 4, 32


class Metric:
    """For each mode, an upper triangular root of its moment, or a vector for a diagonal one.

    A mode without a root has the identity.
    """

    def __init__(self, roots: Mapping[int, Tensor]) -> None:
        self.roots = dict(roots)

    def whiten(self, weight: Tensor, *, transpose: bool = False) -> Tensor:
        for mode, root in self.roots.items():
            fibres, root = weight.movedim(mode, -1), root.to(weight.dtype)
            fibres = fibres * root if root.ndim == 1 else fibres @ (root if transpose else root.T)
            weight = fibres.movedim(-1, mode)
        return weight

    def unwhiten(self, array: Tensor, mode: int, axis: int) -> Tensor:
        """Convert an array of a model of the whitened weight, whose `axis` runs over `mode`."""
        if mode not in self.roots:
            return array
        fibres, root = array.movedim(axis, -1), self.roots[mode].to(array.dtype)
        if root.ndim == 1:
            return (fibres / root).movedim(-1, axis)
        rows = torch.linalg.solve_triangular(root.T, fibres.flatten(0, -2), upper=False, left=False)
        return rows.reshape(fibres.shape).movedim(-1, axis)

    def select_mode(self, mode: int) -> "Metric":
        """The metric of a factor, whose first axis runs over `mode`."""
        return Metric({0: self.roots[mode]} if mode in self.roots else {})

    def compute_scales(self, mode: int) -> Tensor | float:
        """The square root of the diagonal of the mode's moment."""
        if (root := self.roots.get(mode)) is None:
            return 1.0
        return root if root.ndim == 1 else torch.linalg.vector_norm(root, dim=0)

    def slice_rows(self, rows: slice) -> "Metric":
        """The metric of some rows of an embedding, for which mode 0 is diagonal."""
        return Metric({k: root[rows] if k == 0 else root for k, root in self.roots.items()})

    def invert(self) -> "Metric":
        """The metric whose `whiten` undoes this one's."""

        def invert_root(root: Tensor) -> Tensor:
            identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
            return torch.linalg.solve_triangular(root, identity, upper=True)

        return Metric({k: 1 / r if r.ndim == 1 else invert_root(r) for k, r in self.roots.items()})

    def compute_squared_norm(self, weight: Tensor) -> float:
        return float(torch.linalg.vector_norm(self.whiten(weight), dtype=torch.float64)) ** 2


class _Moment(NamedTuple):
    """Σ rowᵀ row over `row_count` rows, or its diagonal, estimated from `sample_count` of them."""

    values: Tensor
    row_count: int
    sample_count: int

    def add(self, other: "_Moment") -> "_Moment":
        return _Moment(*(left + right for left, right in zip(self, other, strict=True)))

    @property
    def diagonal(self) -> Tensor:
        return self.values if self.values.ndim == 1 else self.values.diagonal()

    def compute_root(self, shrinkage: float) -> Tensor:
        diagonal = self.diagonal.double()
        shrinkage += _SAMPLING_SHRINKAGE * len(diagonal) / self.sample_count
        shrinkage = min(shrinkage, _MAX_SHRINKAGE)
        if self.values.ndim == 1:
            diagonal = diagonal / diagonal.mean()
            blocks = diagonal.tensor_split(min(_TOKEN_BLOCK_COUNT, len(diagonal)))
            means = torch.cat([block.mean().expand(len(block)) for block in blocks])
            return (diagonal + shrinkage * (means + _OUTPUT_SHRINKAGE)).sqrt().to(self.values.dtype)
        # In transformers a few channels dominate the mean, which would hide all the others.
        scale = torch.maximum(diagonal.median(), _ROUNDING_DAMPING * diagonal.mean())
        matrix = self.values.double() / scale
        matrix.diagonal().mul_(1 + _ROUNDING_DAMPING).add_(shrinkage)
        return torch.linalg.cholesky(matrix).T.to(self.values.dtype)


type _Moments = dict[int, _Moment]


def _estimate_moment(rows: Tensor, generator: Generator, is_diagonal: bool = False) -> _Moment:
    """The moment over the last axis of `rows`."""
    rows = rows[None]
    row_count, size = math.prod(rows.shape[:-1]), rows.shape[-1]
    sample_count = min(row_count, max(_ROWS_PER_CHANNEL * size, _MIN_SAMPLED_ROWS))
    if sample_count < row_count:
        indices = generator.choice(row_count, sample_count, replace=False)
        rows = rows[
            torch.unravel_index(torch.as_tensor(indices, device=rows.device), rows.shape[:-1])
        ]
    sample = promote_to_single(rows.flatten(0, -2))
    is_diagonal = is_diagonal or size > _MAX_FULL_MOMENT_SIZE
    values = sample.square().sum(0) if is_diagonal else sample.T @ sample
    return _Moment(values.mul_(row_count / max(sample_count, 1)), row_count, sample_count)


def _estimate_input_moments(layer: Any, x: Tensor, generator: Generator) -> _Moments:
    if is_embedding(layer):
        return {}
    if not is_convolution(layer):
        return {1: _estimate_moment(x, generator)}
    axis_count = len(layer.kernel_size)
    x = x if x.ndim == axis_count + 2 else x[None]
    patches = x[:_PATCH_INPUT_COUNT, :: max(x.shape[1] // _PATCH_CHANNEL_COUNT, 1)]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    patches = functional.pad(promote_to_single(patches), compute_padding(layer), mode)
    geometry = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, 2):
        patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    channels = move_channels_last(layer, x).unflatten(-1, (layer.groups, -1))
    return {
        1: _estimate_moment(patches.flatten(-axis_count), generator),
        2: _estimate_moment(channels, generator),
    }


def record_calls[T](
    model: Module,
    layers: Iterable[Module],
    batch: Any,
    generator: Generator,
    summarize_call: Callable[[Any, Tensor, Tensor], T],
) -> list[tuple[Any, T, Tensor]]:
    """(layer, summary of its input and output, output gradient) for each call that the outputs use.

    The gradients are those of a random projection of the outputs, so their squares estimate JᵀJ.
    """
    calls, layer_outputs = [], []

    def record_call(layer: Any, x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            calls.append((layer, summarize_call(layer, x, y)))
        layer_outputs.append(y if y.requires_grad else y.detach().requires_grad_())
        # The next operation may work in place.
        return layer_outputs[-1].clone()

    with torch.enable_grad(), register_temporary_hooks(layers, record_call):
        outputs = [output for output in compute_outputs(model, batch) if output.requires_grad]
    if not outputs or not calls:
        return []
    directions = [draw_gaussian(generator, y.shape, y.float()).to(y.dtype) for y in outputs]
    # Autograd's own CUDA thread warns if its first operation is a matrix product.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(outputs, layer_outputs, directions, allow_unused=True)
    return [(*call, g) for call, g in zip(calls, gradients, strict=True) if g is not None]


def _merge_moments(left: _Moments, right: _Moments) -> _Moments:
    return left | {k: left[k].add(moment) if k in left else moment for k, moment in right.items()}


def _move_scale_to_columns(moments: _Moments) -> _Moments:
    """Scale a linear layer's input moment like an embedding's, so that tied layers can be added."""
    if 0 not in moments:
        return moments
    scale = moments[0].diagonal.sum() / max(moments[0].row_count, 1)
    return moments | {1: moments[1]._replace(values=moments[1].values * scale)}


def _compute_lower_quartile(values: list[float]) -> float:
    return sorted(values)[len(values) // 4] if values else 0.0


def estimate_layer_metrics(
    model: Module,
    groups: Sequence[Sequence[Module]],
    split: CalibrationSplit,
    monitor: Monitor,
    generator: Generator,
) -> dict[Module, Metric]:
    """A metric, up to a scale, for the first of each group of layers that share a weight.

    It is the identity where the batches do not reach the layers. Lookups do not weight the rows of
    an embedding, because calibration sees few of its tokens or positions.
    """
    sums: dict[Module, _Moments] = {layer: {} for layers in groups for layer in layers}
    over_tokens = {layer for layers in groups if any(map(is_embedding, layers)) for layer in layers}

    def summarize_call(layer: Any, x: Tensor, _: Tensor) -> _Moments:
        is_batched = x.ndim > 1 + len(getattr(layer, "kernel_size", ()))
        return _estimate_input_moments(
            layer, split.select_inputs(x) if is_batched else x, generator
        )

    for batch in split.batches if groups else ():
        for layer, moments, gradient in record_calls(model, sums, batch, generator, summarize_call):
            mode = 1 if is_embedding(layer) else 0
            is_diagonal = mode == 0 and layer in over_tokens
            gradient = move_channels_last(layer, gradient)
            moments[mode] = _estimate_moment(gradient, generator, is_diagonal)
            sums[layer] = _merge_moments(sums[layer], moments)
        densities = [m.sample_count / len(m.values) for s in sums.values() for m in s.values()]
        if not monitor.check_limits() or _compute_lower_quartile(densities) >= _SAMPLES_PER_CHANNEL:
            break
    metrics = {}
    for layers in groups:
        parts = [sums.pop(layer) for layer in layers]
        moments = reduce(
            _merge_moments, parts if len(parts) == 1 else map(_move_scale_to_columns, parts)
        )
        if not all(moment.values.isfinite().all() for moment in moments.values()):
            raise ValueError("the model gives a NaN or an infinity on the calibration batches")
        if not all(moment.diagonal.sum() > 0 for moment in moments.values()):
            moments = {}
        shrinkages = [_OUTPUT_SHRINKAGE, *[_SPATIAL_SHRINKAGE] * (2 in moments), _INPUT_SHRINKAGE]
        metrics[layers[0]] = Metric({k: m.compute_root(shrinkages[k]) for k, m in moments.items()})
    return metrics
