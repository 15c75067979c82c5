"""The files that users keep their arrays in. Each format is read by the library made for it."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple
from weakref import finalize

from tenfold._datafiles import arrays, hdf5, images, netcdf, tiff, zarr_store
from tenfold._datafiles.blocks import BlockReader, LazyArray, count_bytes, read_all
from tenfold._datafiles.dataset import DEFAULT_NAME, Dataset, Variable
from tenfold._datafiles.metadata import ArrayMetadata, decode_values, select_array
from tenfold._utils.atomic import is_special_file, write_atomically
from tenfold._utils.memory import format_bytes

# Copies of an array that exist while a format that cannot stream writes it.
_COPY_COUNT = 3


class Capacity(Enum):
    """What a file of a format can hold."""

    ARRAY = "one array"
    ARRAYS = "named arrays"
    DATASET = "named arrays with dimensions and attributes"


class FileFormat(NamedTuple):
    # `open` also gets the requested key, so that it can avoid loading other arrays.
    open: Callable[[Path, str | None], AbstractContextManager[Dataset]]
    write: Callable[[Path, Dataset, BlockReader], None]
    capacity: Capacity = Capacity.ARRAY
    # Whether `write` holds one block at a time.
    streams: bool = False


_FORMATS = {
    suffix: file_format
    for suffixes, file_format in {
        ".npy": FileFormat(arrays.open_npy, arrays.write_npy, streams=True),
        ".npz": FileFormat(arrays.open_npz, arrays.write_npz, Capacity.ARRAYS, True),
        ".mat": FileFormat(arrays.open_mat, arrays.write_mat, Capacity.ARRAYS),
        ".safetensors": FileFormat(
            arrays.open_safetensors, arrays.write_safetensors, Capacity.ARRAYS
        ),
        ".h5 .hdf5 .hdf .he5 .nxs": FileFormat(
            hdf5.open_hdf5, hdf5.write_hdf5, Capacity.DATASET, True
        ),
        ".nc .nc4 .nc3 .cdf": FileFormat(
            netcdf.open_netcdf, netcdf.write_netcdf, Capacity.DATASET, True
        ),
        ".zarr": FileFormat(zarr_store.open_zarr, zarr_store.write_zarr, Capacity.DATASET, True),
        ".tif .tiff": FileFormat(tiff.open_tiff, tiff.write_tiff),
        ".png": FileFormat(images.open_png, images.write_png),
        ".pgm .ppm": FileFormat(images.open_netpbm, images.write_netpbm),
        ".jpg .jpeg .bmp .gif .webp": FileFormat(images.open_with_pillow, images.write_with_pillow),
    }.items()
    for suffix in suffixes.split()
}


def get_file_format(path: Path) -> FileFormat:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"{path} must end in one of {' '.join(_FORMATS)}")
    return _FORMATS[path.suffix.lower()]


@contextmanager
def translate_library_errors(action: str, error_type: type[Exception]) -> Iterator[None]:
    """Every library has its own exceptions for a corrupt file or a failed write."""
    try:
        yield
    except (ImportError, MemoryError, TimeoutError, BrokenPipeError):
        raise
    except Exception as error:
        raise error_type(f"cannot {action}: {error}") from error


@contextmanager
def open_dataset(path: Path, key: str | None = None) -> Iterator[Dataset]:
    """Open a data file; its values can be read until the block ends."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    file_format = get_file_format(path)
    with ExitStack() as stack:
        with translate_library_errors(f"read {path} as a {path.suffix} file", ValueError):
            dataset = stack.enter_context(file_format.open(path, key))
        variables = {n: _guard_reads(v, f"{n!r} in {path}") for n, v in dataset.variables.items()}
        yield replace(dataset, variables=variables)


def _guard_reads(variable: Variable, description: str) -> Variable:
    if not isinstance(variable.values, LazyArray):
        return variable
    read = translate_library_errors(f"read {description}", OSError)(variable.values.read)
    return replace(variable, values=replace(variable.values, read=read))


@dataclass(frozen=True, eq=False)
class FileArray(LazyArray):
    """Another process unpickles it by opening the file, so its values are never sent."""

    arguments: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_array, self.arguments


def _reopen_array(path: Path, key: str, dtype: Any) -> FileArray:
    stack = ExitStack()
    values = decode_values(stack.enter_context(open_dataset(path, key)).variables[key], dtype)
    finalize(array := FileArray(**vars(values), arguments=(path, key, dtype)), stack.close)
    return array


def check_loadable(values: Any, memory: int, path: Path) -> None:
    if getattr(values, "loads_all", False) and (size := count_bytes(values)) > memory:
        raise MemoryError(
            f"an array in a {path.suffix} file is read whole, and {format_bytes(size)} exceeds "
            f"the {format_bytes(memory)} that --memory leaves for it; raise it, or use .npy"
        )


def open_array(
    path: Path, dataset: Dataset, key: str | None, memory: int
) -> tuple[Any, ArrayMetadata, list[str]]:
    """Return the picklable physical values of one array in `path`, its metadata, and notes."""
    name = dataset.choose_variable(path, key)
    check_loadable(stored := dataset.variables[name].values, memory, path)
    values, metadata, notes = select_array(dataset, name)
    if isinstance(stored, LazyArray) and not stored.loads_all:
        values = FileArray(**vars(values), arguments=(path.resolve(), name, values.dtype))
    elif isinstance(values, LazyArray):
        values = read_all(values)
    return values, metadata, notes


def list_array_names(path: Path, include_unnamed: bool = True) -> list[str]:
    """Return the arrays in an existing file; none if it is empty, corrupt or no data file."""
    try:
        with open_dataset(path) as dataset:
            is_listed = include_unnamed or not dataset.is_unnamed
            return [*dataset.variables, *dataset.unreadable] if is_listed else []
    except ValueError:
        return []


def check_replaceable(path: Path, dataset: Dataset) -> None:
    """Refuse to replace a container that holds anything which `dataset` does not write again."""
    if not path.exists() or is_special_file(path):
        return
    if path.is_dir() and (entries := zarr_store.list_foreign_entries(path)):
        raise FileExistsError(
            f"cannot write {path}: the directory holds other files, such as {entries[0]}"
        )
    if get_file_format(path).capacity is Capacity.ARRAY:
        return
    names = list_array_names(path, include_unnamed=False)
    written = {DEFAULT_NAME} if dataset.is_unnamed else {*dataset.variables}
    written |= set(map(arrays.create_matlab_name, written))
    if lost := [name for name in names if name not in written]:
        raise FileExistsError(
            f"writing {path} would delete {len(lost)} other array(s) in it, such as {lost[0]!r}; "
            "choose another name, or delete it first"
        )


def write_dataset(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    """Write a dataset that is within the capacity of the format of `path`, atomically."""
    file_format = get_file_format(path)
    size = sum(count_bytes(variable.values) for variable in dataset.variables.values())
    free_bytes = shutil.disk_usage(path.absolute().parent).free
    if size > free_bytes and not is_special_file(path):
        raise OSError(
            f"{path} would take {format_bytes(size)}, "
            f"and its disk has {format_bytes(free_bytes)} free"
        )
    if not file_format.streams and _COPY_COUNT * size > reader.memory:
        raise MemoryError(
            f"a {path.suffix} file of {format_bytes(size)} is too large for "
            f"{format_bytes(reader.memory)} of memory; "
            "restore to .npy, .h5, .nc or .zarr, or raise --memory"
        )
    check_replaceable(path, dataset)
    with (
        write_atomically(path) as temporary_path,
        translate_library_errors(f"write {path}", OSError),
    ):
        file_format.write(temporary_path, dataset, reader)
