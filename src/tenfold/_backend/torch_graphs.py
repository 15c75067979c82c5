"""Recording a kernel as a CUDA graph under PyTorch."""

import gc
import threading
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from tenfold._backend.adapter import Array, Kernel, map_arrays

# All graphs of a device share the memory pool of its last graph. PyTorch would not reuse the pools
# of finished fits, so separate ones would accumulate until the device's memory ran out.
_LAST_GRAPHS: dict[torch.device, torch.cuda.CUDAGraph] = {}


def is_capture_safe() -> bool:
    """Whether this is the only thread that is not a daemon.

    Another thread's random draw or device synchronization can fail during a capture, and graphs
    that share a pool must not run at the same time.
    """
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    return threads == [threading.current_thread()]


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    # The default stream cannot be captured, and cuBLAS keeps a workspace for each stream.
    return torch.cuda.Stream(device)


def _list_arrays(value: Any) -> list[Array]:
    arrays: list[Array] = []
    map_arrays(arrays.append, value)
    return arrays


def record_graph(kernel: Kernel, arguments: tuple[Any, ...]) -> Kernel:
    """A function that replays `kernel` on arrays of the shapes of `arguments`."""
    inputs = map_arrays(torch.clone, arguments)
    buffers = _list_arrays(inputs)
    device = buffers[0].device
    graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream), ExitStack() as cleanup:
        if (last_graph := _LAST_GRAPHS.get(device)) is None:
            # This allocates the stream's workspaces, outside the graph's pool.
            kernel(*inputs)
        if gc.isenabled():
            # Collecting an earlier graph would invalidate the capture.
            gc.disable()
            cleanup.callback(gc.enable)
        graph.capture_begin(last_graph and last_graph.pool(), capture_error_mode="thread_local")
        cleanup.callback(graph.capture_end)
        outputs = kernel(*inputs)
    torch.cuda.current_stream(device).wait_stream(stream)
    _LAST_GRAPHS[device] = graph

    def replay_graph(*arguments: Any) -> Any:
        for buffer, array in zip(buffers, _list_arrays(arguments), strict=True):
            buffer.copy_(array)
        graph.replay()
        # The next replay of any graph in the pool may overwrite `outputs`.
        return map_arrays(torch.clone, outputs)

    return replay_graph
