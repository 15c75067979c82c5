"""Which of a model's layers are factorised, which are quantised, and why others are not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch.nn import Module

from tenfold._utils.validation import is_sequence
from tenfold.nn._dense_layers import (
    has_finite_weight,
    is_convolution,
    is_embedding,
    is_supported_type,
    is_transposed,
)
from tenfold.nn._layer import FactorizedLayer, get_weight_parameter

type Patterns = str | Sequence[str] | None

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass
class LayerGroup:
    """One layer, or several that share their weight, by name."""

    layers: dict[str, Any]
    # Why the weight is not factorised; empty if it may be.
    note: str
    is_quantizable: bool
    rank: Any = None

    @property
    def modules(self) -> list[Any]:
        return list(self.layers.values())


def has_hooks(module: Module) -> bool:
    return any(getattr(module, hooks) for hooks in _HOOKS) or "forward" in vars(module)


def select_layers(
    model: Module, include: Patterns, exclude: Patterns, rank: Any
) -> list[LayerGroup]:
    """Every module that holds a matrix or a higher-order tensor, with the selection applied."""
    modules = dict(model.named_modules(remove_duplicate=False))

    def match_modules(option: str, patterns: Any) -> dict[Module, str]:
        return {modules[n]: p for n, p in _match_patterns(option, patterns, list(modules)).items()}

    ranks = dict.fromkeys(modules.values(), rank)
    if isinstance(rank, Mapping):
        ranks = {layer: rank[pattern] for layer, pattern in match_modules("rank", rank).items()}
    included = ranks if include is None else match_modules("include", include)
    excluded = match_modules("exclude", exclude or ())
    groups = _list_groups(model)
    for group in groups:
        selected = [layer for layer in group.modules if layer in included and layer in ranks]
        if any(layer in excluded for layer in group.modules):
            group.note, group.is_quantizable = "not selected", False
        elif not selected:
            group.note = "not selected"
        else:
            group.rank = ranks[selected[0]]
            needs_integer_rank = len(group.layers) > 1 or is_embedding(selected[0])
            if is_sequence(group.rank) and needs_integer_rank and not group.note:
                group.note = "an embedding or tied weight takes an integer rank"
        name, layer = next(iter(group.layers.items()))
        if group.is_quantizable and not has_finite_weight(layer):
            group.is_quantizable = False
            if not group.note:
                raise ValueError(f"the weight of {name} contains a NaN or an infinity")
    return groups


def _list_groups(model: Module) -> list[LayerGroup]:
    owners: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            if parameter.is_meta:
                raise ValueError(f"model must have weights, but {name!r} is on the meta device")
            owners[id(parameter)][name] = module
    groups = {}
    for name, module in model.named_modules():
        if not any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            continue
        layers, note = {name: module}, _get_unsupported_reason(module)
        if not note and len(tied := owners[id(get_weight_parameter(module))]) > 1:
            if all(_can_share_factors(module, other) for other in tied.values()):
                layers = tied
            else:
                note = "its weight is tied to a module that cannot share factors with it"
        group = LayerGroup(layers, note, not note)
        if not note and isinstance(module, FactorizedLayer):
            group = LayerGroup(layers, "it is compressed already", not module.quantized_names)
        groups[tuple(layers)] = group
    return list(groups.values())


def _get_unsupported_reason(module: Any) -> str:
    if not (is_supported_type(module) or isinstance(module, FactorizedLayer)):
        return f"{type(module).__name__} is not supported"
    if has_hooks(module):
        return "it has hooks"
    if not isinstance(module, FactorizedLayer) and not module.weight.is_floating_point():
        return f"its weight is {module.weight.dtype}"
    if is_embedding(module) and (getattr(module, "max_norm", None) or getattr(module, "sparse", 0)):
        return "it uses max_norm or sparse gradients"
    return ""


def _can_share_factors(layer: Any, other: Any) -> bool:
    if _get_unsupported_reason(other) or is_convolution(other) or is_transposed(other):
        return False
    return get_weight_parameter(other) is get_weight_parameter(layer)


def _match_patterns(option: str, patterns: Any, names: Sequence[str]) -> dict[str, str]:
    """For each name that a pattern matches, the first pattern that does."""
    matches: dict[str, str] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not matched:
            examples = ", ".join(names[1 :: max(len(names) // 4, 1)])
            raise ValueError(f"{option}: {pattern!r} matches no layer; names include {examples}")
        matches = dict.fromkeys(matched, pattern) | matches
    return matches
