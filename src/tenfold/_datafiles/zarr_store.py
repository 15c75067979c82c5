"""Zarr stores. They are written in format 3, with the conventions that xarray reads."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._cf_conventions import read_attributes
from tenfold._datafiles.attributes import deserialize_attributes, serialize_attributes
from tenfold._datafiles.blocks import BlockReader, LazyArray
from tenfold._datafiles.dataset import Dataset, Variable
from tenfold._utils.optional import import_optional

# This root attribute holds what Zarr cannot express, such as the dtypes of attributes. xarray
# hides a group's attributes whose names start with "_nc".
_ENCODING_KEY = "_nc_encoding"
# The level of lossless compression: size against time.
_ZSTD_LEVEL = 3
_METADATA_FILES = {"zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata"}


@contextmanager
def ignore_zarr_warnings() -> Iterator[None]:
    """Silence Zarr's notices on foreign files, and on features that only it and xarray specify."""
    errors = import_optional("zarr.errors", "io")
    with warnings.catch_warnings():
        for category in (errors.ZarrUserWarning, errors.UnstableSpecificationWarning):
            warnings.simplefilter("ignore", category)
        yield


def list_nodes(path: Path) -> dict[str, Any]:
    """Return every Zarr array and group in a store, by path; the root is ""."""
    zarr = import_optional("zarr", "io")
    with ignore_zarr_warnings():
        root = zarr.open(path.resolve(), mode="r")
        if isinstance(root, zarr.Array):
            return {"": root}
        root = zarr.open_group(path.resolve(), mode="r", use_consolidated=False)
        return {"": root, **dict(sorted(root.members(max_depth=None)))}


@contextmanager
def open_zarr(path: Path, key: str | None) -> Iterator[Dataset]:
    nodes = list_nodes(path)
    if hasattr(nodes[""], "shape"):
        yield Dataset.from_unnamed(_wrap_array(nodes[""], {}))
        return
    store_encoding = nodes[""].attrs.get(_ENCODING_KEY, {})
    encodings, dataset = (
        store_encoding.get("nodes", {}),
        Dataset({}, {}, store_encoding.get("links", {})),
    )
    # The encodings are in the source's order of variables.
    for name in dict.fromkeys([*(name for name in encodings if name in nodes), *nodes]):
        node, encoding = nodes[name], encodings.get(name, {})
        if hasattr(node, "shape"):
            dataset.variables[name] = _wrap_array(node, encoding)
        else:
            dataset.group_attrs[name] = _read_attributes(node, encoding)
    yield dataset


def _read_attributes(node: Any, encoding: Mapping[str, Any]) -> dict[str, Any]:
    attrs = read_attributes(node, {"_ARRAY_DIMENSIONS", _ENCODING_KEY})
    dtypes = encoding.get("attribute_dtypes", {})
    items = {name: {"value": attrs[name], "dtype": dtypes[name]} for name in attrs.keys() & dtypes}
    return attrs | deserialize_attributes(items)


def _wrap_array(array: Any, encoding: Mapping[str, Any]) -> Variable:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    has_dims = dims and all(dims) and encoding.get("has_dims", True)
    if encoding:
        # Every chunk was written, so an absent one is lost, and must not read as the fill value.
        array = array.with_config({"read_missing_chunks": False})
    chunks = tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)
    values = LazyArray(
        array.shape, array.dtype, lambda region: np.asarray(array[region], array.dtype), chunks
    )
    source_encoding = dict(encoding.get("source", {}))
    codec = array.serializer.to_dict() if array.serializer else {}
    if codec.get("name") == "tenfold":
        # The command records the bound in physical units; the codec's is in stored units.
        source_encoding.setdefault("bound", *codec["configuration"].items())
    else:
        source_encoding.pop("bound", None)
    attrs = _read_attributes(array, encoding)
    return Variable(values, tuple(dims) if has_dims else None, attrs, source_encoding)


def _convert_to_json(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item["value"] for name, item in serialize_attributes(attrs).items()}


def _describe_dtypes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    items = serialize_attributes(attrs)
    dtypes = {name: item["dtype"] for name, item in items.items() if "dtype" in item}
    return {"attribute_dtypes": dtypes} if dtypes else {}


@contextmanager
def create_store(path: Path, dataset: Dataset) -> Iterator[dict[str, Variable]]:
    """Create the groups of `dataset`, and complete the store's metadata after the block.

    The block may replace a variable in the yielded dictionary by the form that it has stored.
    """
    zarr, variables = import_optional("zarr", "io"), dict(dataset.variables)
    with ignore_zarr_warnings(), zarr.config.set({"json_indent": None}):
        for name in dataset.list_groups():
            attributes = _convert_to_json(dataset.group_attrs.get(name, {}))
            zarr.create_group(path, path=name, attributes=attributes)
        yield variables
        encodings = {name: _describe_dtypes(attrs) for name, attrs in dataset.group_attrs.items()}
        for name, variable in variables.items():
            encodings[name] = _describe_dtypes(variable.attrs) | {"source": variable.encoding}
            encodings[name] |= {} if variable.dims else {"has_dims": False}
        zarr.open_group(path).attrs[_ENCODING_KEY] = {"nodes": encodings, "links": dataset.links}
        zarr.consolidate_metadata(path)


def remove_unsupported(dataset: Dataset) -> Dataset:
    """Move the variables that Zarr cannot hold to `unreadable`."""
    reasons = dict(dataset.unreadable)
    for name, variable in dataset.variables.items():
        fields = (variable.values.dtype.fields or {}).values()
        if "\\" in name or {"", ".", "..", *_METADATA_FILES} & set(name.split("/")):
            reasons[name] = "it is not a valid name for a Zarr array"
        elif any(field[0].shape for field in fields):
            reasons[name] = "Zarr has no compound type with array fields"
    variables = {name: v for name, v in dataset.variables.items() if name not in reasons}
    return replace(dataset, variables=variables, unreadable=reasons)


def count_chunk_bytes(array_path: Path) -> int:
    files = (p for p in array_path.rglob("*") if p.is_file() and p.name not in _METADATA_FILES)
    return sum(file.stat().st_size for file in files)


def create_array(
    path: Path, name: str, variable: Variable, dims: tuple[str, ...] | None, **options: Any
) -> Any:
    """Create the Zarr array of a variable. `options` go to `zarr.create_array`."""
    attrs, dtype = dict(variable.attrs), variable.values.dtype
    dtype = np.dtypes.StringDType() if dtype.kind in "OTU" else dtype.newbyteorder("=")
    if "_FillValue" in attrs and dtype.kind in "iuf":
        fill = np.ravel(attrs["_FillValue"]).astype(dtype)[0]
        coder = import_optional("xarray.backends.zarr", "io").FillValueCoder
        attrs["_FillValue"] = coder.encode(fill, dtype)
        options.setdefault("fill_value", fill)
    return import_optional("zarr", "io").create_array(
        path,
        name=name,
        shape=variable.values.shape,
        dtype=dtype,
        dimension_names=dims,
        attributes=_convert_to_json(attrs),
        **options,
    )


def write_array(
    path: Path, name: str, variable: Variable, dims: tuple[str, ...] | None, reader: BlockReader
) -> None:
    """Write a variable losslessly, with a standard compressor and a checksum."""
    codecs = import_optional("zarr.codecs", "io")
    compressor = codecs.ZstdCodec(level=_ZSTD_LEVEL)
    if variable.values.dtype.kind in "iufc":
        compressor = codecs.BloscCodec(cname="zstd", clevel=_ZSTD_LEVEL, shuffle="shuffle")
    options = {
        "chunks": reader.get_block_shape(variable.values),
        "compressors": [compressor, codecs.Crc32cCodec()],
        "config": {"write_empty_chunks": True},
    }
    reader.copy_values(variable.values, create_array(path, name, variable, dims, **options))


def write_zarr(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    if dataset.is_unnamed:
        (variable,) = dataset.variables.values()
        write_array(path, "", variable, variable.dims, reader)
        return
    with create_store(path, dataset):
        for name, dims in dataset.get_dims().items():
            write_array(path, name, dataset.variables[name], dims, reader)


def list_foreign_entries(path: Path) -> list[str]:
    """Return the files and directories in `path` that are not part of a Zarr array or group."""
    if not any((path / name).exists() for name in _METADATA_FILES):
        return sorted(entry.name for entry in path.iterdir())
    nodes, entries = list_nodes(path), []
    for name, node in nodes.items():
        for entry in (path / name).iterdir():
            relative_path = entry.relative_to(path).as_posix()
            is_chunk = hasattr(node, "shape") and not entry.name.strip("c.0123456789")
            if not (is_chunk or entry.name in _METADATA_FILES or relative_path in nodes):
                entries.append(relative_path)
    return sorted(entries)
