"""Arrays that are read one region at a time, and copies of them in bounded memory."""

import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tenfold._backend import HostArray, iter_slices
from tenfold._data.memory_maps import read_mapped
from tenfold._data.source import Region

# Bytes of one block that is copied: peak memory against the overhead of a call.
_MAX_BLOCK_BYTES = 32 << 20
# Copies of a block that exist while it is decoded, converted and written.
_BLOCK_COPY_COUNT = 8


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array whose regions come from `read`. `chunks` is the shape that it reads most cheaply."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Region], Any]
    chunks: tuple[int, ...] | None = None
    # Whether reading any region loads the whole array into memory.
    loads_all: bool = False

    def __getitem__(self, region: Region) -> HostArray:
        return np.asanyarray(self.read(region))


def create_array_loader(load: Callable[[str], HostArray]) -> Callable[..., LazyArray]:
    """Return a factory of arrays that `load(name)` reads whole; only the last stays in memory."""
    cached_load, lock = lru_cache(maxsize=1)(load), threading.Lock()

    def create_array(name: str, shape: Sequence[int], dtype: Any) -> LazyArray:
        def read(region: Region) -> HostArray:
            with lock:
                return cached_load(name)[region]

        return LazyArray(tuple(shape), np.dtype(dtype), read, loads_all=True)

    return create_array


def map_values(values: Any, function: Callable[[HostArray], HostArray], dtype: Any) -> LazyArray:
    """Return a lazy view of `function` applied to each region of `values`."""
    return LazyArray(
        tuple(values.shape),
        np.dtype(dtype),
        lambda region: function(read_region(values, region)).astype(dtype, copy=False),
        getattr(values, "chunks", None),
        getattr(values, "loads_all", False),
    )


def count_bytes(values: Any) -> int:
    return math.prod(values.shape) * values.dtype.itemsize


def read_all(values: Any) -> HostArray:
    return read_region(values, tuple(slice(0, size) for size in values.shape))


def read_region(values: Any, region: Region) -> HostArray:
    if not isinstance(values, np.memmap) or not values.shape:
        return np.asanyarray(values[region])
    return read_mapped(values[region])


def iter_regions(shape: Sequence[int], block_shape: Sequence[int]) -> Iterator[Region]:
    """Yield the cells of a regular grid in C order."""
    return itertools.product(*map(iter_slices, shape, block_shape))


def get_block_shape(values: Any, max_entries: int) -> tuple[int, ...]:
    """Return a shape of whole chunks, at least one, that is extended from the last mode."""
    chunks = getattr(values, "chunks", None) or [1] * len(values.shape)
    sides = [max(min(pair), 1) for pair in zip(values.shape, chunks, strict=True)]
    for mode in reversed(range(len(sides))):
        chunk_count = max(max_entries // math.prod(sides), 1)
        sides[mode] = max(min(chunk_count * sides[mode], values.shape[mode]), 1)
    return tuple(sides)


def map_in_order[T](
    executor: Executor, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]], limit: int
) -> Iterator[T]:
    """Yield `function(*task)` for each task, with at most `limit` tasks submitted at a time."""
    pending: deque[Future[T]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(function, *task))
            if len(pending) >= limit:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@dataclass(frozen=True)
class BlockReader:
    """Reads arrays in blocks within `memory` bytes, for a writer.

    `on_progress` gets the bytes of each block, and `on_warning` the writer's messages.
    `max_entries` further limits a block that is costly to compute.
    """

    memory: int
    thread_count: int = 1
    on_progress: Callable[[int], Any] = int
    on_warning: Callable[[str], Any] = str
    max_entries: int = sys.maxsize

    def get_block_shape(self, values: Any) -> tuple[int, ...]:
        block_bytes = min(self.memory // (_BLOCK_COPY_COUNT * self.thread_count), _MAX_BLOCK_BYTES)
        return get_block_shape(
            values, min(block_bytes // max(values.dtype.itemsize, 1), self.max_entries)
        )

    def iter_blocks(self, values: Any) -> Iterator[tuple[Region, HostArray]]:
        regions = list(iter_regions(values.shape, self.get_block_shape(values)))
        tasks = ((values, region) for region in regions)
        with ThreadPoolExecutor(self.thread_count) as executor:
            blocks = map_in_order(executor, read_region, tasks, self.thread_count)
            for region, block in zip(regions, blocks, strict=True):
                yield region, block
                self.on_progress(block.nbytes)

    def copy_values(self, values: Any, target: Any) -> None:
        for region, block in self.iter_blocks(values):
            target[region] = block

    def read_all(self, values: Any) -> HostArray:
        self.copy_values(values, result := np.empty(values.shape, values.dtype))
        return result
