"""Compressing a whole network."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from tenfold._backend import Seed, create_generator, use_full_precision
from tenfold._solver.monitor import Monitor
from tenfold._utils.validation import validate_choice, validate_integer, validate_number
from tenfold.nn._allocation import compute_max_params, fit_to_budget
from tenfold.nn._batches import add_decoder_inputs, validate_batches
from tenfold.nn._calibration import Metric, estimate_layer_metrics
from tenfold.nn._candidates import Candidate
from tenfold.nn._dense_layers import is_embedding
from tenfold.nn._distil import create_validator, distil_layers
from tenfold.nn._huggingface import add_save_overrides
from tenfold.nn._layer import FactorizedLayer
from tenfold.nn._quantization import quantize_layer
from tenfold.nn._replacement import count_parameters, create_tied_layers, replace_layers
from tenfold.nn._report import Report
from tenfold.nn._selection import LayerGroup, Patterns, select_layers
from tenfold.nn._splits import split_calibration
from tenfold.nn._summary import count_int8_bytes, count_state_bytes, iter_layer_reports

type Replacements = dict[Module, FactorizedLayer]


def compress(
    model: Module,
    ratio: float | None = None,
    *,
    rank: Any = None,
    bits: int | None = None,
    format: str = "auto",
    include: Patterns = None,
    exclude: Patterns = None,
    calibration: Any = None,
    epochs: int = 2,
    max_time: float | None = None,
    rng: Seed = 0,
    progress: bool = False,
) -> tuple[Any, Report]:
    """Factorise and quantise the linear, embedding and convolutional layers of a network.

    Parameters
    ----------
    model : torch.nn.Module
        It is not changed.
    ratio : float, optional
        The whole model's parameters, before over after. They go to the layers where they lower
        the error most, and fewer go to layers that run on many pixels.
    rank : int, tuple of int or dict, optional
        In place of `ratio`: one rank for all layers, or a dict from patterns to ranks. For a
        linear layer an integer gives a low-rank product, and a tuple a Tucker operator.
    bits : {8}, optional
        Store the weights of all supported layers as integers, whether factorised or not. Without
        `ratio` and `rank`, the model is only quantised.
    format : {"auto", "tucker", "ring", "cp"}, default="auto"
        For convolutions. "auto" takes the most accurate under `ratio`, and Tucker under `rank`.
    include : str or sequence of str, optional
        Patterns, such as "encoder.*.query", of the layers to factorise. The name of a module
        selects all layers in it.
    exclude : str or sequence of str, optional
        Patterns of the layers that are neither factorised nor quantised.
    calibration : iterable of batches, optional
        Unlabelled inputs: each batch a tensor, a tuple of arguments or a dict of them. The layers
        are then fitted to the model's outputs on these, and tuned together.
    epochs : int, default=2
        The passes of that tuning over the batches.
    max_time : float, optional
        The seconds after which calibration, the search among formats and tuning stop. One
        factorisation of each layer always runs.
    rng : int or numpy.random.Generator, default=0
    progress : bool, default=False
        Whether to show a progress bar.

    Returns
    -------
    compressed_model : torch.nn.Module
    report : Report

    Examples
    --------
    >>> network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 2))
    >>> compressed_model, report = compress(network, ratio=2, calibration=[torch.randn(32, 64)])
    >>> report.ratio >= 2
    True
    """
    _validate_arguments(model, ratio, rank, bits, format)
    epochs, generator = validate_integer("epochs", epochs, 0), create_generator(rng)
    monitor = Monitor(max_time=max_time, progress=progress)
    batches = [] if calibration is None else validate_batches(calibration)

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        use_full_precision(),
        monitor.show_progress("compress"),
    ):
        original = copy.deepcopy(model).eval().requires_grad_(False)
        groups = select_layers(original, include, exclude, rank)
        max_params = None if ratio is None else compute_max_params(original, groups, ratio)
        is_factorizing = ratio is not None or rank is not None
        selected = [group for group in groups if is_factorizing and not group.note]
        quantized = [group for group in groups if bits and group.is_quantizable]

        batches = [add_decoder_inputs(original, batch) for batch in batches]
        # Some steps use only the first batches, and the data may be sorted.
        shuffled = [batches[index] for index in generator.permutation(len(batches)).tolist()]
        measured = [group.modules for group in (quantized if bits else selected)]
        splits = split_calibration(shuffled, allocates_ranks=max_params is not None)
        metrics = estimate_layer_metrics(original, measured, splits.estimation, monitor, generator)
        candidates = [
            Candidate(g.modules, metrics[g.modules[0]], monitor, generator) for g in selected
        ]
        if max_params is None:
            pairs = zip(candidates, selected, strict=True)
            layers: Sequence[Any] = [c.fit_at_rank(group.rank, format) for c, group in pairs]
        else:
            layers = fit_to_budget(
                original, candidates, max_params, format, splits.held_out, monitor, generator
            )
        del candidates
        replacements = _collect_replacements(selected, layers, is_rank_given=rank is not None)

        output_error = int8_output_error = None
        if batches:
            validate = create_validator(original, splits.validation)
            orders = [generator.permutation(len(splits.training)) for _ in range(epochs)]
            distil_layers(
                original,
                replace_layers(original, replacements),
                _select_tuned_layers(selected, replacements),
                metrics,
                [splits.training[index] for order in orders for index in order],
                validate,
                monitor,
            )
        replacements |= _quantize_groups(quantized, replacements, metrics)
        if batches:
            output_error = validate(replace_layers(original, replacements))
        if batches and bits:
            int8_layers = _quantize_groups(quantized, {}, metrics) if selected else replacements
            int8_output_error = validate(replace_layers(original, int8_layers))

        layer_reports = tuple(iter_layer_reports(original, groups, replacements, batches))
        compressed_model = _replace_in_model(model, groups, replacements)
        return compressed_model, Report(
            layers=layer_reports,
            original_params=count_parameters(model),
            n_params=count_parameters(compressed_model),
            output_error=output_error,
            original_bytes=count_state_bytes(model),
            nbytes=count_state_bytes(compressed_model),
            int8_bytes=count_int8_bytes(original, groups),
            int8_output_error=int8_output_error,
        )


def _validate_arguments(model: Any, ratio: Any, rank: Any, bits: Any, format: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if bits is not None and validate_integer("bits", bits, None) != 8:
        raise ValueError(f"bits must be 8 or None, not {bits!r}")
    if (ratio is not None and rank is not None) or (ratio is None and rank is None and not bits):
        raise ValueError(
            f"give exactly one of ratio and rank, or bits alone, not {ratio!r} and {rank!r}"
        )
    if ratio is not None and validate_number("ratio", ratio) < 1:
        raise ValueError(f"ratio is parameters before over after, so at least 1, not {ratio!r}")
    validate_choice("format", format, ("auto", "tucker", "ring", "cp"))


def _collect_replacements(
    groups: Sequence[LayerGroup], layers: Sequence[FactorizedLayer | None], is_rank_given: bool
) -> Replacements:
    """The fitted layers that are smaller than the dense ones. The other groups get a note."""
    replacements: Replacements = {}
    for group, layer in zip(groups, layers, strict=True):
        if layer is not None and count_parameters(layer) < count_parameters(group.modules[0]):
            replacements |= create_tied_layers(group.modules, layer)
        elif is_rank_given:
            group.note = "it would not shrink"
        else:
            group.note = "factorising other layers adds less error"
    return replacements


def _select_tuned_layers(groups: Sequence[LayerGroup], replacements: Replacements) -> Replacements:
    # Calibration sees few of an embedding's rows, so tuning would overfit it.
    tuned = [group.modules for group in groups if not any(map(is_embedding, group.modules))]
    return {
        layer: replacements[layer] for layers in tuned for layer in layers if layer in replacements
    }


def _quantize_groups(
    groups: Sequence[LayerGroup],
    replacements: Replacements,
    metrics: Mapping[Module, Metric],
) -> Replacements:
    """Quantised copies of the groups' replacements, or of their layers where they have none."""
    quantized: Replacements = {}
    for group in groups:
        layers = [replacements.get(layer, layer) for layer in group.modules]
        first = quantize_layer(layers[0], metrics[group.modules[0]])
        quantized |= zip(group.modules, create_tied_layers(layers, first).values(), strict=True)
    return quantized


def _replace_in_model(
    model: Module, groups: Sequence[LayerGroup], replacements: Replacements
) -> Any:
    """A copy of `model` with the replacements that were made for its frozen copy."""
    by_layer = {
        model.get_submodule(name): replacements[layer].copy_settings(model.get_submodule(name))
        for group in groups
        for name, layer in group.layers.items()
        if layer in replacements
    }
    return add_save_overrides(replace_layers(model, by_layer))
