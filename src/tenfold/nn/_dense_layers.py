"""The dense layer types that can be replaced, and the tensor that each one's weight is."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

# Indexed by the number of spatial axes, less one.
CONV_TYPES = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_TORCH_TYPES = (torch.nn.Linear, NonDynamicallyQuantizableLinear, torch.nn.Embedding, *CONV_TYPES)


def is_convolution(layer: Any) -> bool:
    return hasattr(layer, "kernel_size")


def is_embedding(layer: Any) -> bool:
    return hasattr(layer, "num_embeddings")


def is_transposed(layer: Any) -> bool:
    """Whether the weight is (in, out), as in transformers' `Conv1D`, which is a linear layer."""
    return getattr(layer, "is_transposed", False) or _is_transformers_conv1d(layer)


def get_output_scale(embedding: Any) -> float:
    """The constant by which BART, Gemma and similar models multiply their embeddings."""
    # Gemma also has it as a buffer, which has no value on the meta device.
    return float(getattr(embedding, "scalar_embed_scale", getattr(embedding, "embed_scale", 1.0)))


def is_supported_type(layer: Any) -> bool:
    # A subclass may compute something else, so only these exact classes are replaced.
    return (
        type(layer) in _TORCH_TYPES or _is_transformers_conv1d(layer) or _is_scaled_embedding(layer)
    )


def _is_transformers_conv1d(layer: Any) -> bool:
    return (type(layer).__module__, type(layer).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def _is_scaled_embedding(layer: Any) -> bool:
    module, name = type(layer).__module__, type(layer).__name__
    return module.startswith("transformers.") and name.endswith("ScaledWordEmbedding")


def promote_to_single(tensor: Tensor) -> Tensor:
    """`tensor` in at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def to_weight_tensor(layer: Any) -> Tensor:
    """A view of the layer's weight as (out, in), or as (out, kernel positions, in)."""
    if is_convolution(layer):
        return layer.weight.flatten(2).mT
    return layer.weight.T if is_transposed(layer) else layer.weight


def move_channels_last(layer: Any, values: Tensor) -> Tensor:
    """A view of the layer's input or output whose last axis is the channels."""
    return values.movedim(-1 - len(getattr(layer, "kernel_size", ())), -1)


def compute_padding(layer: Any) -> list[int]:
    """A convolution's padding in the order that `functional.pad` takes."""
    if isinstance(layer.padding, str):
        pairs = zip(layer.kernel_size, layer.dilation, strict=True)
        totals = [step * (size - 1) * (layer.padding == "same") for size, step in pairs]
    else:
        totals = [2 * side for side in layer.padding]
    return [side for total in totals[::-1] for side in (total // 2, total - total // 2)]


def has_finite_weight(layer: Any) -> bool:
    return bool(torch.isfinite(layer.weight).all())


def validate_layer(layer: Any, *layer_types: type) -> None:
    is_linear = torch.nn.Linear in layer_types and _is_transformers_conv1d(layer)
    if not (isinstance(layer, layer_types) or is_linear):
        names = " or ".join(f"torch.nn.{layer_type.__name__}" for layer_type in layer_types)
        raise TypeError(f"layer must be a {names}, not {type(layer).__name__}")
    if not has_finite_weight(layer):
        raise ValueError("layer.weight contains a NaN or an infinity")
