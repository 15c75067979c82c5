"""Pickling an array that a file holds as the file's absolute path, never as its contents."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._data.memory_maps import find_memory_map
from tenfold._utils.optional import import_optional


class _FileReference:
    """Unpickles as `open_array(path, *arguments)`."""

    def __init__(self, open_array: Callable[..., Any], path: Any, *arguments: Any) -> None:
        self._call = open_array, (os.path.abspath(path), *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def reference_by_path(array: Any) -> Any:
    """An object that unpickles as `array`."""
    if (memory_map := find_memory_map(array)) is not None and memory_map.filename:
        extent = memory_map.offset, memory_map.nbytes, array.ctypes.data - memory_map.ctypes.data
        layout = array.shape, array.dtype, array.strides
        return _FileReference(_open_memory_map, memory_map.filename, *extent, *layout)
    if type(array).__module__.startswith("h5py"):
        array.file.flush()
        return _FileReference(_open_hdf5_dataset, array.file.filename, array.name)
    if type(array).__module__.startswith("zarr") and type(array.store).__name__ == "LocalStore":
        return _FileReference(_open_zarr_array, array.store.root / array.path)
    return array


def _open_zarr_array(path: str) -> Any:
    return import_optional("zarr", "io").open_array(path, mode="r")


def _open_memory_map(
    path: str, offset: int, length: int, start: int, shape: Any, dtype: Any, strides: Any
) -> HostArray:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r", offset, length), start, strides)


def _open_hdf5_dataset(path: str, name: str) -> Any:
    h5py = import_optional("h5py", "io")
    try:
        # The client may hold the file's lock, and a worker's own would outlast the fit.
        return h5py.File(path, locking=False)[name]
    except OSError:
        # HDF5 refuses that where this very process has the file open with a lock.
        return h5py.File(path)[name]
