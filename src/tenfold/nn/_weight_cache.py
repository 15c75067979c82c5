"""A cache of one tensor that is computed from a layer's parameters."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class WeightCache:
    """Holds a result during inference on a CPU, with a copy of the values that produced it.

    The values are compared on every call, because an update through `.data` or a NumPy view
    does not increment a tensor's version counter.
    """

    def __init__(self) -> None:
        self._entry: tuple[list[bytearray], Tensor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCache, ()

    def get_or_compute(
        self, compute: Callable[[], Tensor], parameters: Sequence[Tensor], buffers: Sequence[Tensor]
    ) -> Tensor:
        """The result of `compute`, which must depend on `parameters` and `buffers` alone."""
        if is_capturing_graph() or not all(map(_is_constant, parameters)):
            return compute()
        values, entry = list(map(_view_bytes, (*parameters, *buffers))), self._entry
        if entry is None or entry[0] != values:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                entry = self._entry = list(map(bytearray, values)), compute()
        return entry[1]


def is_capturing_graph() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _is_constant(parameter: Tensor) -> bool:
    """Whether this is an ordinary CPU parameter for which no gradient is recorded."""
    is_differentiated = parameter.requires_grad and torch.is_grad_enabled()
    return type(parameter) is torch.nn.Parameter and parameter.is_cpu and not is_differentiated


def _view_bytes(source: Tensor) -> memoryview:
    # A bytearray compares with this by memcmp, in a fraction of the time of `torch.equal`.
    source = source.detach().contiguous()
    return (source.view(torch.int16) if source.dtype is torch.bfloat16 else source).numpy().data
