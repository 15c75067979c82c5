"""Validating calibration batches, and running a model on them."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

# Tokens that an encoder-decoder generates for each input; more cover later positions, at more cost.
_GENERATED_TOKEN_COUNT = 32
_DECODER_INPUTS = frozenset({"decoder_input_ids", "decoder_inputs_embeds", "labels"})


def validate_batches(calibration: Any) -> list[Any]:
    if isinstance(calibration, Tensor | Mapping):
        return [calibration]
    if not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be a list of batches, not {type(calibration).__name__}")
    batches = list(calibration)
    if not batches:
        raise ValueError("calibration contains no batch")
    for index, batch in enumerate(batches):
        if not isinstance(batch, Tensor | tuple | list | Mapping):
            raise TypeError(
                f"calibration[{index}] must be a tensor, a tuple or a dict, "
                f"not {type(batch).__name__}"
            )
    return batches


def _is_encoder_decoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def add_decoder_inputs(model: Any, batch: Any) -> Any:
    """`batch`, with decoder inputs if it is for a transformers encoder-decoder and has none.

    They are the model's own greedy output, or the shifted input if it cannot generate.
    """
    if not _is_encoder_decoder(model):
        return batch
    config, names = model.config, list(inspect.signature(model.forward).parameters)
    if not isinstance(batch, Mapping):
        batch = dict(zip(names, [batch] if torch.is_tensor(batch) else batch, strict=False))
    inputs = {
        name: _copy_to_model(model, value) for name, value in batch.items() if value is not None
    }
    if "decoder_input_ids" not in names or _DECODER_INPUTS & inputs.keys():
        return batch
    pad_id, start_id = (
        getattr(config, n, None) for n in ("pad_token_id", "decoder_start_token_id")
    )
    start_id = (pad_id or 0) if start_id is None else start_id
    if not model.can_generate():
        if "input_ids" not in inputs:
            raise ValueError(
                f"calibration needs decoder_input_ids: {type(model).__name__} cannot generate"
            )
        token_ids = functional.pad(inputs["input_ids"][:, :-1], (1, 0), value=start_id)
        return {**batch, "decoder_input_ids": token_ids}
    limits = (getattr(config, n, None) for n in ("max_target_positions", "max_position_embeddings"))
    token_count = min([_GENERATED_TOKEN_COUNT, *(limit // 2 for limit in limits if limit)])
    if model.generation_config.decoder_start_token_id is None:
        inputs["decoder_start_token_id"] = start_id
    options = {"do_sample": False, "num_beams": 1, "min_length": 0, "return_dict_in_generate": True}
    token_ids = model.generate(**inputs, **options, max_new_tokens=token_count).sequences
    mask = (token_ids != (-1 if pad_id is None else pad_id)).long()
    # The start token may equal the padding token.
    mask[:, 0] = 1
    return {**batch, "decoder_input_ids": token_ids, "decoder_attention_mask": mask}


def _copy_to_model(model: Module, value: Any) -> Any:
    # A copy, because a model may change its input in place.
    return value.to(next(model.parameters()).device, copy=True) if torch.is_tensor(value) else value


def compute_outputs(model: Any, batch: Any) -> list[Tensor]:
    """The floating-point tensors by which the model's results on `batch` are compared."""
    mask = None
    if isinstance(batch, Mapping):
        result = model(**{name: _copy_to_model(model, value) for name, value in batch.items()})
        mask = batch.get(
            "decoder_attention_mask" if _is_encoder_decoder(model) else "attention_mask"
        )
    else:
        arguments = [batch] if torch.is_tensor(batch) else batch
        result = model(*(_copy_to_model(model, value) for value in arguments))
    has_logits = isinstance(result, Mapping) and "logits" in result
    if has_logits and getattr(model, "get_output_embeddings", lambda: None)() is not None:
        return [_compute_root_probabilities(result["logits"], mask)]
    outputs = list(_iter_tensors(result))
    if not outputs:
        raise ValueError("calibration needs a model that returns floating-point tensors")
    return outputs


def _compute_root_probabilities(logits: Tensor, mask: Tensor | None) -> Tensor:
    """√softmax at the tokens that are not padding.

    The squared distance between these is half the Kullback–Leibler divergence, to second order.
    That between logits is dominated by a common offset and by tokens that are never predicted.
    """
    if mask is not None and mask.shape == logits.shape[:-1] and not mask.all():
        logits = logits[mask.to(logits.device, torch.bool)]
    return logits.float().log_softmax(-1).mul(0.5).exp_()


def _iter_tensors(value: Any) -> Iterator[Tensor]:
    if torch.is_tensor(value):
        yield from [value] if value.is_floating_point() else []
    elif isinstance(value, Mapping | tuple | list):
        for element in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_tensors(element)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _iter_tensors(vars(value))


def compute_relative_squared_error(actual: list[Tensor], expected: list[Tensor]) -> Any:
    """‖actual − expected‖² / ‖expected‖², without pairs whose shapes differ through routing."""
    pairs = zip(actual, expected, strict=False)
    tensors = [(a.float(), b.float()) for a, b in pairs if a.shape == b.shape]
    squared_norm = sum(b.square().sum() for _, b in tensors)
    squared_error = sum(functional.mse_loss(a, b, reduction="sum") for a, b in tensors)
    return squared_error / (squared_norm + 1e-30)


def compute_mean_squared_error(
    model: Module, batches: Iterable[Any], expected: Iterable[list[Tensor]]
) -> float:
    """The mean over `batches` of the relative squared error of the model's outputs."""
    errors = [
        float(compute_relative_squared_error(compute_outputs(model, batch), outputs))
        for batch, outputs in zip(batches, expected, strict=True)
    ]
    return sum(errors) / len(errors)
