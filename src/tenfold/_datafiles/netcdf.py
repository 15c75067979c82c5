"""netCDF-3 and netCDF-4 files, through netCDF4-python."""

import posixpath
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._data.source import Region
from tenfold._datafiles.attributes import flatten_attributes
from tenfold._datafiles.blocks import BlockReader, LazyArray, count_bytes
from tenfold._datafiles.dataset import Dataset, Variable, convert_to_text, list_parent_groups
from tenfold._utils.optional import import_optional

# The netCDF C library is not thread-safe.
_LOCK = threading.RLock()
# Each variable keeps a chunk cache while its file is open: memory against reading a chunk again.
CHUNK_CACHE_BYTES = 1 << 20


@contextmanager
def open_netcdf(path: Path, key: str | None) -> Iterator[Dataset]:
    with _LOCK:
        file = import_optional("netCDF4", "io").Dataset(path, auto_complex=True)
    try:
        with _LOCK:
            file.set_auto_maskandscale(False)
            file.set_auto_chartostring(False)
            dataset = Dataset({})
            _read_group(file, dataset)
        if file.disk_format == "NETCDF3":
            _check_classic_size(path, dataset)
        yield dataset
    finally:
        with _LOCK:
            file.close()


def _check_classic_size(path: Path, dataset: Dataset) -> None:
    """Refuse a truncated netCDF-3 file, of which the C library reads the missing part as zeros.

    The fixed sizes are those of the header's fields in the classic format, the smallest.
    """

    def count_padded_bytes(value: Any) -> int:
        return -(-(len(value) if isinstance(value, str) else np.asarray(value).nbytes) // 4) * 4

    def count_attribute_bytes(attrs: Mapping[str, Any]) -> int:
        return sum(12 + count_padded_bytes(n) + count_padded_bytes(v) for n, v in attrs.items())

    dims = {dim for variable in dataset.variables.values() for dim in variable.dims or ()}
    size = 32 + sum(8 + count_padded_bytes(dim) for dim in dims)
    size += count_attribute_bytes(dataset.group_attrs[""])
    for name, variable in dataset.variables.items():
        size += 28 + count_padded_bytes(name) + 4 * len(variable.values.shape)
        size += count_attribute_bytes(variable.attrs) + count_bytes(variable.values)
    if path.stat().st_size < size:
        raise ValueError(f"it is truncated: its contents need {size:,} bytes")


def _read_group(group: Any, dataset: Dataset) -> None:
    dataset.group_attrs[group.path.lstrip("/")] = _read_attributes(group)
    for name, variable in group.variables.items():
        path = posixpath.join(group.path, name).lstrip("/")
        if type(variable.datatype).__name__ == "VLType" and variable.dtype is not str:
            dataset.unreadable[path] = "variable-length arrays are not supported"
        else:
            dataset.variables[path] = _wrap_variable(variable)
    for child in group.groups.values():
        _read_group(child, dataset)


def _read_attributes(node: Any) -> dict[str, Any]:
    return {name: node.getncattr(name) for name in node.ncattrs()}


def _wrap_variable(variable: Any) -> Variable:
    def read(region: Region) -> HostArray:
        with _LOCK:
            return np.asarray(variable[region or ...], dtype)

    dtype = np.dtype(object if variable.dtype is str else variable.dtype)
    if isinstance(chunks := variable.chunking(), list):
        variable.set_var_chunk_cache(CHUNK_CACHE_BYTES)
    encoding = {
        "is_netcdf": True,
        "unlimited_dims": [dim.name for dim in variable.get_dims() if dim.isunlimited()],
    }
    if enum := getattr(variable.datatype, "enum_dict", None):
        encoding["enum"] = {name: int(value) for name, value in enum.items()}
    values = LazyArray(
        variable.shape, dtype, read, tuple(chunks) if isinstance(chunks, list) else None
    )
    return Variable(values, variable.dimensions, _read_attributes(variable), encoding)


def write_netcdf(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    dims = dataset.get_dims()
    with import_optional("netCDF4", "io").Dataset(path, "w", auto_complex=True) as file:
        groups = {name: file.createGroup(name) if name else file for name in dataset.list_groups()}
        for name, attrs in dataset.group_attrs.items():
            groups[name].setncatts(_convert_attributes(attrs))
        # Outer groups come first, so that inner ones reuse their dimensions.
        sizes: dict[tuple[str, str], int] = {}
        for name in sorted(dataset.variables, key=lambda name: name.count("/")):
            variable, parents = dataset.variables[name], list_parent_groups(name)
            dim_names = []
            for dim, size in zip(dims[name], variable.values.shape, strict=True):
                is_unlimited = dim in variable.encoding.get("unlimited_dims", ())
                if sizes.get((parents[0], dim), size) != size:
                    dim = f"{dim}_{size}"
                if next((sizes[g, dim] for g in parents if (g, dim) in sizes), None) != size:
                    groups[parents[0]].createDimension(dim, None if is_unlimited else size)
                sizes[parents[0], dim] = size
                dim_names.append(dim)
            _write_variable(groups[parents[0]], name, dim_names, variable, reader)


def _write_variable(
    group: Any, path: str, dims: list[str], variable: Variable, reader: BlockReader
) -> None:
    name, attrs = posixpath.basename(path), _convert_attributes(variable.attrs)
    dtype = variable.values.dtype.newbyteorder("=") if variable.values.dtype.kind != "T" else None
    datatype: Any = dtype
    if dtype is None or dtype.kind in "OU" or (dtype.kind == "S" and dtype.itemsize > 1):
        datatype = str
    elif dtype.kind == "b":
        # xarray's convention for a type that netCDF lacks.
        datatype, attrs["dtype"] = np.dtype("i1"), "bool"
    elif dtype == np.float16:
        datatype = np.dtype("f4")
    elif dtype.names:
        datatype = group.createCompoundType(dtype, f"{name}_type")
    elif "enum" in variable.encoding:
        datatype = group.createEnumType(dtype, f"{name}_type", variable.encoding["enum"])
    if variable.encoding.get("may_have_nan") and dtype is not None and dtype.kind == "f":
        attrs.setdefault("_FillValue", np.nan)
    target = group.createVariable(name, datatype, dims, fill_value=attrs.pop("_FillValue", None))
    target.setncatts(attrs)
    target.set_var_chunk_cache(CHUNK_CACHE_BYTES)
    target.set_auto_maskandscale(False)
    target.set_auto_chartostring(False)
    for region, block in reader.iter_blocks(variable.values):
        if datatype is str:
            block = np.vectorize(convert_to_text, [object])(block)
        target[region or ...] = block


def _convert_attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    converted = flatten_attributes(attrs)
    for name, value in converted.items():
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "OSU":
                converted[name] = value if name == "_FillValue" else _convert_texts(value)
            else:
                promoted = {"bool": "i1", "float16": "f4"}.get(value.dtype.name, value.dtype)
                converted[name] = np.ravel(value).astype(promoted)
    return converted


def _convert_texts(value: Any) -> str | list[str]:
    texts = [convert_to_text(item) for item in np.ravel(value)]
    return texts if len(texts) > 1 else "".join(texts)
