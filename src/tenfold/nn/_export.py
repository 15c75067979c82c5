"""Converting factorised layers to modules of `torch.nn`."""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tenfold._backend import use_full_precision
from tenfold.nn._huggingface import remove_save_overrides
from tenfold.nn._layer import FactorizedLayer, get_weight_parameter
from tenfold.nn._replacement import replace_layers
from tenfold.nn._selection import has_hooks

# The attributes of a dense layer that a sequence of layers cannot provide. It does have an empty
# `weight`, which serves code that only checks the type, dtype or device.
_DENSE_ATTRIBUTE = (
    r"(weight(?! dtype| device| torch Tensor)|bias|(in|out)_(features|channels)|kernel_size|stride"
    r"|padding|dilation|groups|num_embeddings|embedding_dim|padding_idx)\b"
)


def to_torch(model: Module) -> Any:
    """A copy of `model` that computes the same function without tenfold.

    Each factorised layer becomes a `torch.nn.Sequential` of linear, embedding or convolutional
    layers, with floating-point weights. A Tucker operator becomes one dense layer, and so does a
    layer whose weight a parent's `forward` reads directly, as `torch.nn.MultiheadAttention` does.
    An embedding with dense leading rows, or its tied output layer, becomes an `fx.GraphModule`.

    Parameters
    ----------
    model : torch.nn.Module
        A result of `compress`, a model with factorised layers, or one such layer.

    Returns
    -------
    torch.nn.Module
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    dense_layers = set(_iter_directly_read_layers(model))
    replacements = {}
    tied_weights: dict[tuple[int, Any], Tensor] = {}
    with torch.inference_mode(False), torch.no_grad(), use_full_precision():
        for name, layer in model.named_modules():
            if not isinstance(layer, FactorizedLayer):
                continue
            if has_hooks(layer):
                raise ValueError(f"layer {name!r} has hooks, which cannot be converted")
            modules, source = layer.to_modules(layer in dense_layers), get_weight_parameter(layer)
            if layer.bias is not None:
                modules[-1].bias.requires_grad_(layer.bias.requires_grad)
            for module in (m for root in modules for m in root.modules() if hasattr(m, "weight")):
                weight = module.weight.requires_grad_(source.requires_grad)
                tied_weight = tied_weights.setdefault((id(source), weight.shape), weight)
                module.weight = tied_weight if torch.equal(tied_weight, weight) else weight
            replacements[layer] = _join_modules(modules).train(layer.training)
        return remove_save_overrides(replace_layers(model, replacements))


def _join_modules(modules: list[Module]) -> Module:
    joined = modules[0] if len(modules) == 1 else torch.nn.Sequential(*modules)
    if not hasattr(joined, "weight"):
        # As in a factorised layer's state, this makes a dense layer refuse to load the state.
        joined.register_buffer("weight", next(joined.parameters()).new_empty(0))
    return joined


def _iter_directly_read_layers(model: Module) -> Iterator[Module]:
    """The layers of which an ancestor's `forward` reads an attribute of a dense layer."""
    for ancestor in model.modules():
        names = _list_loaded_names(ancestor.__class__)
        direct_reads = {match[1] for match in re.finditer(rf"(\w+) (?={_DENSE_ATTRIBUTE})", names)}
        for path, layer in ancestor.named_modules(remove_duplicate=False) if direct_reads else ():
            # An element of a container is read through the container's name.
            components = [part for part in path.split(".") if not part.isdigit()]
            if components and components[-1] in direct_reads:
                yield layer


@cache
def _list_loaded_names(module_type: type) -> str:
    """The names that `forward`, and the methods that it calls, load, in the order of the code."""
    names: list[str] = []
    pending, visited = ["forward"], {"forward"}
    while pending:
        method_name = pending.pop()
        for base in module_type.__mro__:
            member: Any = vars(base).get(method_name)
            method = inspect.unwrap(getattr(member, "fget", member))
            names += _iter_loaded_names(method.__code__) if inspect.isfunction(method) else ()
        pending += sorted(set(names) - visited)
        visited.update(names)
    return " ".join(names)


def _iter_loaded_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_SUPER_ATTR"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _iter_loaded_names(instruction.argval)
