"""Convolutions whose kernel, as (out, kernel positions, in), is a Tucker, ring or CP model."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import Module, functional

from tenfold._backend import Seed
from tenfold._decomposition.api import tensor_ring, tucker
from tenfold._decomposition.cp.api import cp
from tenfold._models.base import Model
from tenfold._models.ring_ranks import Bonds
from tenfold._models.tucker_ranks import Rank, Shared
from tenfold.nn._dense_layers import CONV_TYPES, compute_padding, to_weight_tensor, validate_layer
from tenfold.nn._layer import FactorizedLayer, assign_parameters
from tenfold.nn._weight_cache import is_capturing_graph

_OPTIONS = (
    "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups",
    "padding_mode",
)  # fmt: skip
_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
# Costs, in multiplications of a large convolution, of one more call, of an entry of an intermediate
# result, and of reading an entry of a kernel. The first two favour the dense kernel.
_CALL_COST, _INTERMEDIATE_COST, _READ_COST = 3_000_000, 50, 25
# CPU kernels compute output channels in blocks of this many, so fewer cost as much.
_CHANNEL_BLOCK = 16
# Groups whose channels fill no half block take a path that is this many times slower.
_UNALIGNED_SLOWDOWN = 5
# A CPU batch is split so that intermediates have about this size. Larger ones leave the cache and
# cause page faults; smaller ones cost more calls.
_CHUNK_BYTES = 2 << 20


class Stages(NamedTuple):
    """A pointwise (out, in) matrix or None, a spatial kernel, and another such matrix or None."""

    first: Tensor | None
    spatial: Tensor
    last: Tensor | None


class FactorizedConv(FactorizedLayer):
    """Three small convolutions in sequence, or one with the dense kernel where that is faster.

    Parameters
    ----------
    model : Tucker, TensorRing or CP
        The kernel, of shape (out_channels, prod(kernel_size), in_channels / groups).
    like : torch.nn.Conv1d, Conv2d or Conv3d
        The layer whose bias and options are kept.
    """

    dense_types: ClassVar[tuple[type, ...]] = CONV_TYPES
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Any
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str

    def __init__(self, model: Model, like: Any) -> None:
        shape = like.out_channels, math.prod(like.kernel_size), like.in_channels // like.groups
        if model.shape != shape:
            raise ValueError(f"model must have the kernel's shape {shape}, not {model.shape}")
        super().__init__(model, like.bias)
        for name in _OPTIONS:
            setattr(self, name, getattr(like, name))
        with torch.no_grad():
            self._estimate_costs(self._compute_stages(), math.prod(shape), model.n_params)
        self.copy_settings(like)

    def _estimate_costs(self, stages: Stages, dense_size: int, parameter_count: int) -> None:
        """Set what the stages save over the dense kernel, per output pixel and per call."""
        first, spatial, last = stages
        groups = (self.in_channels if first is None else len(first)) // spatial.shape[1]
        is_depthwise = groups == len(spatial) and spatial.shape[1] == 1
        self._spatial_groups = groups
        self._supports_channels_last = self.groups == 1 and (groups == 1 or is_depthwise)
        cost = spatial.numel() if is_depthwise else _count_padded_multiplications(spatial, groups)
        group_sizes = len(spatial) // groups, spatial.shape[1]
        is_unaligned = any(size % (_CHANNEL_BLOCK // 2) for size in group_sizes)
        if groups > self.groups and not is_depthwise and is_unaligned:
            cost *= _UNALIGNED_SLOWDOWN
        count, call_count = spatial.numel(), 0
        # The first stage runs on every input pixel.
        for matrix, repeats, channel_count in (
            (first, math.prod(self.stride), groups * spatial.shape[1]),
            (last, 1, len(spatial)),
        ):
            if matrix is not None:
                padded_count = _count_padded_multiplications(matrix, self.groups)
                cost += repeats * (padded_count + _INTERMEDIATE_COST * channel_count)
                count, call_count = count + repeats * matrix.numel(), call_count + 1
        self.saving_per_position = dense_size - cost
        self.fixed_saving = _READ_COST * (dense_size - parameter_count) - _CALL_COST * call_count
        self._multiplication_count = count if cost < dense_size else dense_size

    def count_multiplications(self) -> int:
        return self._multiplication_count

    def _compute_stages(self) -> Stages:
        raise NotImplementedError

    def _to_kernel(self, tensor: Tensor) -> Tensor:
        """A view of (out, kernel positions, in) as (out, in, *kernel_size)."""
        return torch.unflatten(tensor, 1, self.kernel_size).movedim(-1, 1)

    def _to_pointwise_kernel(self, matrix: Tensor) -> Tensor:
        return matrix.contiguous().view(*matrix.shape, *[1] * len(self.kernel_size))

    def _convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x, padding = functional.pad(x, compute_padding(self), self.padding_mode), 0
        convolve = _CONVOLUTIONS[len(self.kernel_size) - 1]
        return convolve(x, kernel, bias, self.stride, padding, self.dilation, groups)

    def forward(self, input: Tensor) -> Tensor:
        x, saving, is_eager = input, self.saving_per_position, not is_capturing_graph()
        if is_eager:
            # A captured graph serves every batch size, so it cannot choose by this one.
            pixel_count = x.numel() // (self.in_channels * math.prod(self.stride))
            saving = saving * pixel_count + self.fixed_saving
        if saving <= 0:
            return self._convolve(x, self._get_dense_weight(), self.bias, self.groups)
        first, spatial, last = stages = self._compute_stages()
        is_cpu_batch = is_eager and x.is_cpu and x.ndim == spatial.ndim and x.is_contiguous()
        if is_cpu_batch and self._supports_channels_last:
            return self._apply_in_chunks(x, stages)
        convolve = _CONVOLUTIONS[len(self.kernel_size) - 1]
        # Padding of any mode commutes with a pointwise convolution that has no bias.
        if first is not None:
            x = convolve(x, self._to_pointwise_kernel(first), groups=self.groups)
        spatial = spatial.clone(memory_format=torch.contiguous_format)
        if last is None:
            return self._convolve(x, spatial, self.bias, self._spatial_groups)
        x = self._convolve(x, spatial, None, self._spatial_groups)
        return convolve(x, self._to_pointwise_kernel(last), self.bias, groups=self.groups)

    def _apply_in_chunks(self, x: Tensor, stages: Stages) -> Tensor:
        """The stages on a few images at a time, unless autograd keeps the intermediates anyway."""
        first, spatial, _ = stages
        width = max(0 if first is None else len(first), len(spatial) / math.prod(self.stride))
        chunk_size = math.ceil(_CHUNK_BYTES / max(width * math.prod(x.shape[2:]) * x.itemsize, 1))
        # Chunks cost a copy of the output, which pays only if the intermediates are larger.
        is_wide = width * math.prod(self.stride) > self.out_channels
        if chunk_size >= len(x) or not is_wide or torch.is_grad_enabled():
            return self._apply_channels_last(x, stages)
        for start in range(0, len(x), chunk_size):
            chunk = self._apply_channels_last(x[start : start + chunk_size], stages)
            if start == 0:
                y = chunk.new_empty(len(x), *chunk.shape[1:])
            y[start : start + chunk_size] = chunk
        return y

    def _apply_channels_last(self, x: Tensor, stages: Stages) -> Tensor:
        """The stages with channels-last intermediates, which a CPU convolves without reordering.

        The pointwise stages are matrix products that transpose into and out of that layout.
        """
        first, spatial, last = stages
        # With few pixels, one product for the batch is worth a transposed copy of the input.
        is_small = math.prod(x.shape[2:]) < self.in_channels
        if first is not None:
            rows = x.flatten(2).mT
            if is_small:
                rows = functional.linear(rows.contiguous(), first)
            else:
                rows = torch.bmm(rows, first.T.expand(len(x), -1, -1))
            # In this order, a batch of one also gets the strides that mark it as channels-last.
            x = rows.view(len(x), *x.shape[2:], len(first)).movedim(-1, 1)
        if last is None:
            return self._convolve(x, spatial, self.bias, self._spatial_groups).contiguous()
        x = self._convolve(x, spatial, None, self._spatial_groups)
        operands = last.expand(len(x), -1, -1), x.flatten(2)
        if is_small:
            y = functional.linear(operands[1].mT.contiguous(), last, self.bias).mT.contiguous()
        elif self.bias is None:
            y = torch.bmm(*operands)
        else:
            y = torch.baddbmm(self.bias[:, None], *operands)
        return torch.unflatten(y, 2, x.shape[2:])

    def to_modules(self, dense: bool) -> list[Module]:
        first, spatial, last = Stages(None, self.weight, None) if dense else self._compute_stages()
        conv_type = CONV_TYPES[len(self.kernel_size) - 1]

        def create_module(kernel: Tensor, groups: int, is_last: bool, **options: Any) -> Module:
            sizes = groups * kernel.shape[1], len(kernel), tuple(kernel.shape[2:])
            module = conv_type(*sizes, groups=groups, device="meta", **options)
            return assign_parameters(module, kernel, self.bias if is_last else None)

        options = {n: getattr(self, n) for n in ("stride", "padding", "dilation", "padding_mode")}
        groups = self.groups if dense else self._spatial_groups
        modules = [create_module(spatial, groups, last is None, **options)]
        if first is not None:
            modules.insert(0, create_module(self._to_pointwise_kernel(first), self.groups, False))
        if last is not None:
            modules.append(create_module(self._to_pointwise_kernel(last), self.groups, True))
        return modules

    def extra_repr(self) -> str:
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in _OPTIONS)
        return f"{options}, rank={self.rank}, bias={self.bias is not None}"


def _count_padded_multiplications(kernel: Tensor, groups: int) -> int:
    block_count = groups * math.ceil(len(kernel) / groups / _CHANNEL_BLOCK)
    return _CHANNEL_BLOCK * block_count * math.prod(kernel.shape[1:])


def _repeat_rows(kernel: Tensor, count: int) -> Tensor:
    return kernel if count == 1 else kernel.repeat(count, *[1] * (kernel.ndim - 1))


class TuckerConv(FactorizedConv):
    """A convolution over 1 to 3 axes with a Tucker kernel: pointwise, spatial and pointwise."""

    @classmethod
    def from_conv(cls, layer: Any, rank: Rank, *, shared: Shared = (), rng: Seed = 0) -> Self:
        """Fit a dense layer, and keep all its options.

        Parameters
        ----------
        layer : torch.nn.Conv1d, Conv2d or Conv3d
        rank : int or tuple of int or None
            One rank for each of (out_channels, kernel positions, in_channels / groups).
        shared : tuple of int, default=()
            Modes with one factor.
        rng : int or numpy.random.Generator, default=0
        """
        validate_layer(layer, *cls.dense_types)
        return cls(tucker(to_weight_tensor(layer), rank, shared=shared, rng=rng).model, layer)

    def _compute_weight(self) -> Tensor:
        return self._to_kernel(self._expand_core(range(3))).contiguous()

    def _compute_stages(self) -> Stages:
        last, first = self._get_factor(0), self._get_factor(2)
        spatial = self._to_kernel(self._expand_core([1]))
        return Stages(
            None if first is None else _repeat_rows(first.T, self.groups),
            spatial if last is None else _repeat_rows(spatial, self.groups),
            last,
        )


class RingConv(FactorizedConv):
    """A convolution over 1 to 3 axes with a ring kernel: pointwise, grouped and pointwise."""

    @classmethod
    def from_conv(cls, layer: Any, rank: Bonds, **options: Any) -> Self:
        """Fit a dense layer at low sensitivity, and keep all its options.

        Parameters
        ----------
        layer : torch.nn.Conv1d, Conv2d or Conv3d
        rank : int or tuple of int
            The bond dimensions.
        **options
            Passed to `tenfold.tensor_ring`.
        """
        validate_layer(layer, *cls.dense_types)
        return cls(tensor_ring(to_weight_tensor(layer), rank, **options).model, layer)

    def _compute_weight(self) -> Tensor:
        output_core, spatial_core, input_core = [self.get_array(name) for name in self.array_names]
        subchain = torch.einsum("bsc,cia->bsia", spatial_core, input_core)
        return self._to_kernel(torch.einsum("aob,bsia->osi", output_core, subchain)).contiguous()

    def _compute_stages(self) -> Stages:
        output_core, spatial_core, input_core = [self.get_array(name) for name in self.array_names]
        return Stages(
            _repeat_rows(input_core.permute(2, 0, 1).flatten(0, 1), self.groups),
            _repeat_rows(self._to_kernel(spatial_core), self.groups * output_core.shape[0]),
            output_core.transpose(0, 1).flatten(1),
        )


class CPConv(FactorizedConv):
    """A convolution over 1 to 3 axes with a CP kernel: pointwise, depthwise and pointwise."""

    @classmethod
    def from_conv(cls, layer: Any, rank: int, **options: Any) -> Self:
        """Fit a dense layer at low sensitivity, and keep all its options.

        Parameters
        ----------
        layer : torch.nn.Conv1d, Conv2d or Conv3d
        rank : int
            The number of rank-one terms, which is the depthwise convolution's channel count.
        **options
            Passed to `tenfold.cp`.
        """
        validate_layer(layer, *cls.dense_types)
        return cls(cp(to_weight_tensor(layer), rank, **options).model, layer)

    def _compute_weight(self) -> Tensor:
        spatial = self._get_factor(1) * self.get_array("weights")
        rows = self.get_array("factor0")[:, None] * spatial
        return self._to_kernel(functional.linear(rows, self._get_factor(2))).contiguous()

    def _compute_stages(self) -> Stages:
        spatial = self._get_factor(1) * self.get_array("weights")
        return Stages(
            _repeat_rows(torch.t(self._get_factor(2)), self.groups),
            _repeat_rows(self._to_kernel(spatial.T.contiguous()[:, :, None]), self.groups),
            self._get_factor(0),
        )


class TuckerConv2d(TuckerConv):
    """A `torch.nn.Conv2d` with a Tucker kernel."""

    dense_types = (torch.nn.Conv2d,)


class RingConv2d(RingConv):
    """A `torch.nn.Conv2d` with a ring kernel."""

    dense_types = (torch.nn.Conv2d,)


class CPConv2d(CPConv):
    """A `torch.nn.Conv2d` with a CP kernel."""

    dense_types = (torch.nn.Conv2d,)


def create_conv(model: Model, like: Any) -> FactorizedConv:
    """The layer of the class that suits the kind of `model` and the axes of `like`."""
    classes = {
        "tucker": (TuckerConv, TuckerConv2d),
        "ring": (RingConv, RingConv2d),
        "cp": (CPConv, CPConv2d),
    }
    return classes[model.kind][len(like.kernel_size) == 2](model, like)
