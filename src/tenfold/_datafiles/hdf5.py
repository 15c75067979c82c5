"""HDF5 files, through h5py."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._cf_conventions import read_attributes
from tenfold._datafiles.attributes import flatten_attributes
from tenfold._datafiles.blocks import BlockReader, LazyArray, map_values
from tenfold._datafiles.dataset import Dataset, Variable
from tenfold._datafiles.netcdf import CHUNK_CACHE_BYTES, open_netcdf
from tenfold._utils.optional import import_optional

# Attributes that the dimension scale interface writes itself.
_SCALE_ATTRIBUTES = {"DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}
_NETCDF_ATTRIBUTES = {"_Netcdf4Dimid", "_Netcdf4Coordinates", "_nc3_strict"}


@contextmanager
def open_hdf5(path: Path, key: str | None) -> Iterator[Dataset]:
    with import_optional("h5py", "io").File(path, rdcc_nbytes=CHUNK_CACHE_BYTES) as file:
        if "_NCProperties" not in file.attrs:
            yield _read_file(file)
            return
    with open_netcdf(path, key) as dataset:
        yield dataset


def _read_file(file: Any) -> Dataset:
    dataset, paths = Dataset({}), dict[Any, str]()
    # Hard links come first, so that an object gets the path under which it is stored.
    pending = [("", file)]
    deferred: list[tuple[str, Any]] = []
    h5py = import_optional("h5py", "io")
    while pending or deferred:
        path, node = (pending or deferred).pop(0)
        if node is None:
            dataset.unreadable[path] = "it is a link to an object that does not exist"
        elif node in paths:
            dataset.links[path] = paths[node]
        elif isinstance(node, h5py.Group):
            paths[node], dataset.group_attrs[path] = path, _read_attributes(node)
            for name, child in node.items():
                is_hard = isinstance(node.get(name, getlink=True), h5py.HardLink)
                (pending if is_hard else deferred).append((posixpath.join(path, name), child))
        elif isinstance(node, h5py.Dataset):
            if node.dtype.hasobject and not h5py.check_string_dtype(node.dtype):
                dataset.unreadable[path] = "references and variable-length arrays are not supported"
            else:
                paths[node] = path
    nodes = {path: node for node, path in paths.items() if path not in dataset.group_attrs}
    scale_dims = {
        scale.name: dim.label or posixpath.basename(dim[0].name)
        for node in nodes.values()
        if node.shape
        for dim in node.dims
        for scale in dim.values()
    }
    dataset.variables.update({p: _wrap_dataset(node, scale_dims) for p, node in nodes.items()})
    return dataset


def _read_attributes(node: Any) -> dict[str, Any]:
    h5py = import_optional("h5py", "io")
    excluded = _SCALE_ATTRIBUTES | _NETCDF_ATTRIBUTES
    if getattr(node, "is_scale", False):
        excluded |= {"CLASS", "NAME"}
    return {
        name: np.empty(0, value.dtype) if isinstance(value, h5py.Empty) else value
        for name, value in read_attributes(node, excluded).items()
    }


def _wrap_dataset(node: Any, scale_dims: dict[str, str]) -> Variable:
    h5py = import_optional("h5py", "io")
    if node.shape is None:
        return Variable(np.empty(0, node.dtype), None, _read_attributes(node))
    source = node.asstr(errors="replace") if node.dtype.hasobject else node
    dtype = np.dtype(node.dtype.descr if node.dtype.names else node.dtype.str)
    values = LazyArray(
        node.shape, dtype, lambda region: np.asarray(source[region], dtype), node.chunks
    )
    names = [dim.label or (scale_dims[dim[0].name] if len(dim) else "") for dim in node.dims]
    if node.name in scale_dims and node.ndim == 1:
        names = [scale_dims[node.name]]
    dims = tuple(name or f"mode{k}_{node.shape[k]}" for k, name in enumerate(names))
    encoding = {
        "scales": [scale.name for dim in node.dims for scale in dim.values()],
        "enum": h5py.check_enum_dtype(node.dtype),
    }
    encoding = {name: value for name, value in encoding.items() if value}
    return Variable(values, dims if any(names) else None, _read_attributes(node), encoding)


def write_hdf5(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    h5py = import_optional("h5py", "io")
    # On a file object, a failed write raises one OSError; HDF5's own driver can crash on it.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        for name, attrs in dataset.group_attrs.items():
            file.require_group(name or "/").attrs.update(flatten_attributes(attrs))
        for name, variable in dataset.variables.items():
            values, dtype = variable.values, variable.values.dtype
            if dtype.kind in "OTU":
                values, dtype = map_values(values, np.asarray, object), h5py.string_dtype()
            elif "enum" in variable.encoding:
                dtype = h5py.enum_dtype(variable.encoding["enum"], dtype)
            target = file.create_dataset(name, values.shape, dtype)
            reader.copy_values(values, target)
            target.attrs.update(flatten_attributes(variable.attrs))
        for name in dataset.variables:
            _attach_scales(file, dataset, name)
        for name, target in dataset.links.items():
            file[name] = h5py.SoftLink(f"/{target}")


def _attach_scales(file: Any, dataset: Dataset, path: str) -> None:
    coordinates = dataset.find_coordinates(path)
    if path in coordinates.values():
        return
    for dim, dim_name in zip(file[path].dims, dataset.variables[path].dims or (), strict=False):
        dim.label = dim_name
        for name, scale_path in coordinates.items():
            # HDF5 lets no scale have scales of its own.
            is_allowed = not file[path].is_scale and "DIMENSION_LIST" not in file[scale_path].attrs
            if dataset.variables[scale_path].dims == (dim_name,) and is_allowed:
                file[scale_path].make_scale(name)
                dim.attach_scale(file[scale_path])
