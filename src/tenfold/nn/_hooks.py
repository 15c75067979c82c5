"""Temporary forward hooks on a model's layers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module

from tenfold.nn._batches import compute_outputs
from tenfold.nn._dense_layers import move_channels_last


@contextmanager
def register_temporary_hooks(
    layers: Iterable[Module], callback: Callable[[Any, Tensor, Tensor], Any]
) -> Iterator[None]:
    """Call `callback(layer, input, output)` after each layer; a result replaces the output."""

    def run_callback(layer: Module, arguments: Any, keywords: Any, output: Tensor) -> Any:
        return callback(layer, (*arguments, *keywords.values())[0], output)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(run_callback, with_kwargs=True))
        yield


def count_output_positions(model: Module, layers: Iterable[Module], batch: Any) -> Counter[Module]:
    """The rows, tokens or pixels that each layer outputs for `batch`."""
    counts: Counter[Module] = Counter()

    def record_call(layer: Module, _: Tensor, y: Tensor) -> None:
        counts[layer] += y.numel() // move_channels_last(layer, y).size(-1)

    with register_temporary_hooks(layers, record_call):
        compute_outputs(model, batch)
    return counts
