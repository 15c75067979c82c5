"""Creating factorised layers for dense ones, and copying a model with them."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from tenfold.nn._conv import create_conv
from tenfold.nn._dense_layers import is_convolution, is_embedding
from tenfold.nn._embedding import LowRankEmbedding, TiedOutputLinear
from tenfold.nn._layer import FactorizedLayer
from tenfold.nn._linear import TuckerLinear
from tenfold.nn._reshaping import Reshaping


def count_parameters(model: Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def create_layer(
    layer: Any, model: Any, reshaping: Reshaping | None = None, leading_rows: Tensor | None = None
) -> FactorizedLayer:
    """The counterpart of `layer` whose weight is `model`, after any `leading_rows`."""
    if is_convolution(layer):
        return create_conv(model, layer)
    if is_embedding(layer):
        return LowRankEmbedding(model, layer, leading_rows)
    if leading_rows is not None:
        return TiedOutputLinear(model, layer, leading_rows)
    return TuckerLinear.from_model(layer, model, reshaping)


def create_tied_layers(
    layers: Sequence[Module], replacement: FactorizedLayer
) -> dict[Module, FactorizedLayer]:
    """Replacements for `layers`, which share one weight, given that of the first."""
    replacements = {layers[0]: replacement}
    for layer in layers[1:]:
        rows = replacement.get_array("leading_rows") if replacement.leading_row_count else None
        replacements[layer] = create_layer(layer, replacement.model, leading_rows=rows)
        replacements[layer].tie_arrays(replacement)
    return replacements


def replace_layers(model: Module, replacements: Mapping[Module, Module]) -> Any:
    """A copy of `model` with the new layers wherever the old ones occur. Tied biases stay tied."""
    memo: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    for old, new in replacements.items():
        if (bias := getattr(old, "bias", None)) is not None:
            owner = next(m for m in new.modules() if getattr(m, "bias", None) is not None)
            owner.bias = memo.setdefault(id(bias), owner.bias)
    return copy.deepcopy(model, memo)
