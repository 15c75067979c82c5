"""A network as a JSON header and named tensors, and back."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tenfold._archive import FilePath, Header, translate_read_errors
from tenfold._models.registry import MODEL_TYPES
from tenfold.nn._dense_layers import promote_to_single, to_weight_tensor
from tenfold.nn._layer import FactorizedLayer, get_weight_parameter
from tenfold.nn._replacement import create_layer, replace_layers
from tenfold.nn._reshaping import Reshaping


def serialize_network(model: Module) -> tuple[Header, dict[str, Tensor]]:
    """The header, and each distinct tensor under its first name.

    The header's "state" maps the keys of the state dict to those names. Its "buffers" does so for
    the non-persistent buffers, which a model on the meta device cannot compute.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    state = model.state_dict(keep_vars=True)
    buffers = {n: b for n, b in model.named_buffers(remove_duplicate=False) if n not in state}
    first_names: dict[int, str] = {}
    tensors = {}
    for name, tensor in {**state, **buffers}.items():
        if not torch.is_tensor(tensor):
            raise TypeError(f"the model's state {name!r} is not a tensor, and would need pickle")
        tensors[first_names.setdefault(id(tensor), name)] = tensor.detach()
    layers = {
        name: {
            "kind": layer.model_type.kind,
            "groups": layer.structure,
            "reshaping": getattr(layer, "reshaping", None),
        }
        for name, layer in model.named_modules()
        if isinstance(layer, FactorizedLayer)
    }
    return {
        "kind": "network",
        "layers": layers,
        "state": {name: first_names[id(tensor)] for name, tensor in state.items()},
        "buffers": {name: first_names[id(tensor)] for name, tensor in buffers.items()},
        "versions": getattr(state, "_metadata", {}),
    }, tensors


def deserialize_network(
    header: Header,
    tensors: Mapping[str, Tensor],
    original: Module,
    source: FilePath,
    *,
    keep_stored_dtypes: bool = False,
) -> Any:
    """A copy of `original` with the stored layers and state; `source` is for error messages."""
    if not isinstance(original, Module):
        raise TypeError(f"original must be a torch.nn.Module, not {type(original).__name__}")
    with translate_read_errors(source):
        state = OrderedDict((name, tensors[member]) for name, member in header["state"].items())
        vars(state).update(_metadata=header["versions"])
        buffers = {name: tensors[member] for name, member in header.get("buffers", {}).items()}
        descriptions = dict(header["layers"])
    try:
        model = replace_layers(original, _restore_layers(descriptions, state, original))
        model = _materialize_tensors(model, {**state, **buffers}, keep_stored_dtypes)
        model.load_state_dict(state)
    except (AttributeError, RuntimeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{source} was not saved from a model like this original: {error}"
        ) from error
    return model


def _restore_layers(
    descriptions: Mapping[str, Any], state: Mapping[str, Tensor], original: Module
) -> dict[Module, FactorizedLayer]:
    replacements: dict[Module, FactorizedLayer] = {}
    by_stored_array: dict[tuple[int, ...], FactorizedLayer] = {}
    for name, description in descriptions.items():
        layer, prefix = original.get_submodule(name), f"{name}." if name else ""
        stored = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
        replacement = replacements[layer] = _restore_layer(layer, stored, **description)
        stored_ids = tuple(id(stored[array_name]) for array_name in replacement.array_names)
        replacement.tie_arrays(by_stored_array.setdefault(stored_ids, replacement))
    return replacements


def _restore_layer(
    layer: Any, stored: Mapping[str, Tensor], groups: Any, reshaping: Any, kind: str | None = None
) -> FactorizedLayer:
    """A layer of the stored structure, on the device of `layer`. Its values are loaded later."""
    # Files without "kind" have Tucker layers, and rings without groups.
    model_type = MODEL_TYPES[kind or ("ring" if groups is None else "tucker")]
    arrays = {name: promote_to_single(tensor) for name, tensor in stored.items()}
    model = model_type.from_parameters(arrays, tuple(map(tuple, groups or ())))
    if reshaping is not None:
        reshaping = Reshaping.from_size(to_weight_tensor(layer).shape, 0, False, *reshaping)
    replacement = create_layer(layer, model, reshaping, arrays.get("leading_rows"))
    for name in replacement.array_names:
        if stored[name].dtype == torch.int8:
            scale = stored[f"{name}_scale"].to(layer.weight.dtype, copy=True)
            multiplier = stored[f"{name}_multiplier"].clone()
            replacement.set_quantized_array(name, stored[name].clone(), scale, multiplier)
    return replacement.to(get_weight_parameter(layer).device)


def _materialize_tensors(
    model: Module, stored: Mapping[str, Tensor], keep_stored_dtypes: bool
) -> Module:
    """`model` with stored values, on the CPU, in place of its tensors on the meta device."""
    memo = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_meta:
            continue
        if name not in stored:
            raise ValueError(f"{name} is on the meta device, and the file has no value for it")
        values = stored[name].to((stored[name] if keep_stored_dtypes else tensor).dtype, copy=True)
        if isinstance(tensor, Parameter):
            if values.shape != tensor.shape:
                raise ValueError(f"{name} has shape {values.shape}, expected {tensor.shape}")
            values = Parameter(values, tensor.requires_grad)
        memo[id(tensor)] = values
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if torch.is_tensor(value) and value.is_meta and id(value) not in memo:
                raise ValueError(
                    f"attribute {name!r} of module {path!r} is on the meta device, and is neither "
                    "a parameter nor a buffer; construct the original on a real device"
                )
    return copy.deepcopy(model, memo) if memo else model
