"""Measuring a model before and after compression for its report."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from tenfold.nn._dense_layers import (
    is_embedding,
    is_supported_type,
    promote_to_single,
    to_weight_tensor,
)
from tenfold.nn._hooks import count_output_positions
from tenfold.nn._layer import FactorizedLayer
from tenfold.nn._quantization import count_quantized_bytes
from tenfold.nn._report import LayerReport
from tenfold.nn._selection import LayerGroup


def _count_bytes(values: Iterable[Any]) -> int:
    """The size of the distinct tensors among `values`."""
    return sum({id(value): value.nbytes for value in values if torch.is_tensor(value)}.values())


def count_state_bytes(model: Module) -> int:
    return _count_bytes(model.state_dict(keep_vars=True).values())


def count_int8_bytes(model: Module, groups: Sequence[LayerGroup]) -> int:
    """The size of `model` once the weights of its quantisable layers are quantised."""
    byte_count = count_state_bytes(model)
    for layer in (group.modules[0] for group in groups if group.is_quantizable):
        arrays = layer.arrays if isinstance(layer, FactorizedLayer) else [to_weight_tensor(layer)]
        for array in (array for array in arrays if array.ndim > 1):
            byte_count += count_quantized_bytes(array.shape, array.itemsize) - array.nbytes
    return byte_count


def iter_layer_reports(
    model: Module,
    groups: Sequence[LayerGroup],
    replacements: Mapping[Module, FactorizedLayer],
    batches: Sequence[Any],
) -> Iterator[LayerReport]:
    layers = [layer for group in groups for layer in group.modules if _is_countable(layer)]
    position_counts = (
        count_output_positions(model, layers, batches[0]) if batches else Counter(layers)
    )
    for group in groups:
        first_name, first = next(iter(group.layers.items()))
        result = replacements.get(first, first)
        is_factorized = isinstance(result, FactorizedLayer) and result.format != "dense"
        error = _compute_weight_error(first, result) if result is not first else 0.0
        sensitivity = result.model.sensitivity() if is_factorized else None
        row_count = getattr(result, "leading_row_count", 0)
        leading_note = f"the first {row_count:,} rows are dense" if row_count else ""
        for name, layer in group.layers.items():
            notes = [
                group.note,
                leading_note,
                f"tied to {first_name}" if layer is not first else "",
            ]
            before = _measure_layer(layer, position_counts[layer])
            after = _measure_layer(replacements.get(layer, layer), position_counts[layer])
            yield LayerReport(
                name=name,
                format=result.format if is_factorized else "dense",
                rank=result.rank if is_factorized else None,
                original_params=before[0],
                n_params=after[0],
                error=error,
                sensitivity=sensitivity,
                note="; ".join(filter(None, notes)),
                original_bytes=before[1],
                nbytes=after[1],
                original_multiplications=before[2],
                multiplications=after[2],
            )


def _is_countable(layer: Module) -> bool:
    return is_supported_type(layer) or isinstance(layer, FactorizedLayer)


def _measure_layer(layer: Any, position_count: int) -> tuple[int, int, int]:
    """The parameters, bytes and multiplications of a layer, without its children."""
    parameters, multiplication_count = list(layer.parameters(recurse=False)), 0
    if isinstance(layer, FactorizedLayer):
        multiplication_count = layer.count_multiplications()
    elif is_supported_type(layer) and not is_embedding(layer):
        multiplication_count = layer.weight.numel()
    return (
        sum(map(torch.numel, parameters)),
        _count_bytes([*parameters, *layer.buffers(recurse=False)]),
        multiplication_count * position_count,
    )


def _compute_weight_error(layer: Any, replacement: FactorizedLayer) -> float:
    weight = promote_to_single(layer.weight)
    # The copy keeps the dense weight out of the layer's cache.
    difference = copy.deepcopy(replacement).weight - weight
    error, norm = (torch.linalg.vector_norm(t, dtype=torch.float64) for t in (difference, weight))
    return float(error / (norm or 1.0))
