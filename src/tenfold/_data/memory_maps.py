"""Reading and writing a memory map without keeping its pages in this process's memory."""

import mmap
from typing import Any

import numpy as np

from tenfold._backend import HostArray, iter_slices

# The pages around a region count as this process's memory, so a map is read in this many parts.
_MAPPED_PART_COUNT = 32


def find_memory_map(array: Any) -> Any:
    """The memory map that `array` is a view of, unless that has changes which the file lacks."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) and array.mode != "c" else None


def release_pages(array: Any) -> None:
    """Drop the pages that a memory map has touched, which would count as this process's."""
    memory_map = find_memory_map(array)
    if memory_map is not None and hasattr(mmap, "MADV_DONTNEED"):
        memory_map.base.madvise(mmap.MADV_DONTNEED)


def copy_in_parts(source: HostArray, target: HostArray, mapped: HostArray) -> None:
    """Copy between arrays of one shape, of which `mapped` is a view of a memory map."""
    axis = int(np.argmax(np.abs(mapped.strides) * (np.array(mapped.shape) > 1)))
    for span in iter_slices(mapped.shape[axis], -(-mapped.shape[axis] // _MAPPED_PART_COUNT)):
        target.swapaxes(0, axis)[span] = source.swapaxes(0, axis)[span]
        release_pages(mapped)


def read_mapped(block: HostArray) -> HostArray:
    """A copy in memory of a view of a memory map."""
    copy = np.empty(block.shape, block.dtype)
    copy_in_parts(block, copy, block)
    return copy
