"""The array that is being encoded: in memory, on a device, on disk or in Dask."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray
from tenfold._codec.container import DTYPE_CODES
from tenfold._codec.execution import ChunkRunner
from tenfold._data.cluster import get_active_client
from tenfold._data.memory_maps import read_mapped
from tenfold._data.source import Region, format_region, is_stored

# Chunks that are submitted to a cluster ahead of their turn, for each of its threads.
_TASKS_PER_THREAD = 3


def validate_dtype(dtype: Any) -> np.dtype[Any]:
    name = backend.format_dtype(dtype)
    names = {np.dtype(code).name for code in DTYPE_CODES}
    if (dtype.name if isinstance(dtype, np.dtype) else name) not in names:
        raise TypeError(
            f"x must hold booleans, integers, or real or complex floats up to 64 bits, not {name}"
        )
    return dtype if isinstance(dtype, np.dtype) else np.dtype(name)


class ChunkSource:
    """Reads regions in the array's own dtype."""

    def __init__(self, x: Any) -> None:
        stored_chunks = getattr(x, "encoding", {}).get("chunksizes")
        if hasattr(x, "variable") and (x.chunks or not is_stored(x)):
            # An xarray object that wraps a Dask array or one in memory.
            x = x.data
        self._is_lazy = is_stored(x) or backend.is_dask_array(x)
        self._array = x if self._is_lazy or backend.is_array(x) else np.asarray(x)
        dtype = self._array.dtype
        if hasattr(x, "ncattrs") and x.size:
            # A netCDF4 variable has the dtype of its packed values, and unpacks what is read.
            dtype = x[(slice(1),) * x.ndim].dtype
        # NumPy has no bfloat16, and float32 holds each of its values.
        self._is_widened = backend.format_dtype(dtype) == "bfloat16"
        self.dtype = validate_dtype(np.dtype(np.float32) if self._is_widened else dtype)
        self.itemsize = 2 if self._is_widened else self.dtype.itemsize
        if any(size != size for size in self._array.shape):
            raise ValueError("x has chunks of unknown size; call compute_chunk_sizes() on it")
        self.shape = tuple(map(int, self._array.shape))
        if not self.shape:
            raise ValueError("x must have at least one dimension, not shape ()")
        stored_chunks = (
            getattr(x, "chunksize", None) or getattr(x, "chunks", stored_chunks) or stored_chunks
        )
        self.storage_chunks: Sequence[int] | None = stored_chunks
        self.template: Array | None = None
        if not self._is_lazy and not isinstance(self._array, np.ndarray):
            self._array = backend.detach(x)
            if not backend.should_compute_on_host(x):
                self.template = self._array

    def read_region(self, region: Region) -> HostArray:
        """The region as a NumPy array or a masked array."""
        block: Any = self._array[region]
        if backend.is_dask_array(block):
            block = block.compute(scheduler="synchronous")
        elif isinstance(block, np.memmap):
            block = read_mapped(block)
        block = backend.to_host(backend.cast(block, "float32") if self._is_widened else block)
        shape = tuple(span.stop - span.start for span in region)
        if block.shape != shape or block.dtype.name != self.dtype.name:
            raise ValueError(
                f"x{format_region(region)} has shape {block.shape} and dtype {block.dtype}, "
                f"expected {shape} and {self.dtype}"
            )
        return block

    def map_regions[Result](
        self,
        function: Callable[[HostArray], Result],
        regions: Sequence[Region],
        runner: ChunkRunner,
        label: str,
    ) -> Iterator[Result]:
        """`function` of each region's block, in order. A cluster takes arrays not in memory."""
        client = get_active_client() if self._is_lazy and len(regions) > 1 else None
        if client is None:
            entry_count = math.prod(span.stop - span.start for span in regions[0]) if regions else 1
            items = map(self.read_region, regions)
            return runner.map_on_threads(function, items, len(regions), entry_count, label)
        if backend.is_dask_array(self._array):
            import dask

            task = dask.delayed(function)
            futures = (client.compute(task(self._array[region])) for region in regions)
        else:
            # Only this process reads, so a worker needs no access to the file.
            blocks = (
                client.scatter([self.read_region(region)], hash=False)[0] for region in regions
            )
            futures = (client.submit(function, block) for block in blocks)
        window = _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        return runner.collect_results(futures, len(regions), window, label)
