"""What a file stores about the data that it came from: metadata and the mask of missing entries."""

import math
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tenfold._archive import Header
from tenfold._backend import HostArray
from tenfold._cf_conventions import RANGE_ATTRIBUTES
from tenfold._datafiles.attributes import deserialize_attributes, serialize_attributes
from tenfold._datafiles.dataset import Variable
from tenfold._datafiles.metadata import ArrayMetadata, load_variable
from tenfold._models.labels import NO_LABELS, Coordinate, Labels


class PackedMask(NamedTuple):
    """One bit per entry, in C order, set where it is missing. `shape` broadcasts to the data."""

    shape: tuple[int, ...]
    bits: HostArray


def pack_mask(mask: HostArray | None) -> PackedMask | None:
    return None if mask is None else PackedMask(mask.shape, np.packbits(mask, axis=None))


def serialize_metadata(
    metadata: ArrayMetadata, missing_mask: PackedMask | None = None
) -> tuple[Header, dict[str, HostArray]]:
    """Return the header key "source" and its arrays."""
    group_attrs = {name: serialize_attributes(a) for name, a in metadata.group_attrs.items()}
    source = {
        "name": metadata.name,
        "dtype": metadata.dtype,
        "picture": metadata.is_image,
        "dims": metadata.dims,
        "attrs": serialize_attributes(metadata.attrs),
        "file_attrs": group_attrs.pop("", {}),
        "coords": _serialize_variables(metadata.coords),
    }
    optional = {
        "references": _serialize_variables(metadata.references),
        "group_attrs": group_attrs,
        "encoding": metadata.encoding,
        "holes_shape": None if missing_mask is None else missing_mask.shape,
    }
    arrays = {f"coord{k}": v.values for k, v in enumerate(metadata.coords.values())}
    arrays |= {f"reference{k}": v.values for k, v in enumerate(metadata.references.values())}
    if missing_mask is not None:
        arrays["holes"] = missing_mask.bits
    return {"source": source | {key: value for key, value in optional.items() if value}}, arrays


def _serialize_variables(variables: Mapping[str, Variable]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dims": v.dims, "attrs": serialize_attributes(v.attrs)}
        | ({"encoding": v.encoding} if v.encoding else {})
        for name, v in variables.items()
    ]


def deserialize_metadata(header: Header, arrays: Mapping[str, HostArray]) -> ArrayMetadata:
    if (source := header.get("source")) is None:
        return ArrayMetadata(header["dtype"])

    def deserialize_variables(key: str, prefix: str) -> dict[str, Variable]:
        return {
            item["name"]: Variable(
                arrays[f"{prefix}{k}"],
                None if item["dims"] is None else tuple(item["dims"]),
                deserialize_attributes(item["attrs"]),
                item.get("encoding", {}),
            )
            for k, item in enumerate(source.get(key, ()))
        }

    group_attrs = {"": source["file_attrs"], **source.get("group_attrs", {})}
    return ArrayMetadata(
        str(np.dtype(source["dtype"])),
        source["name"],
        source["picture"],
        source["dims"] and tuple(source["dims"]),
        deserialize_attributes(source["attrs"]),
        source.get("encoding", {}),
        deserialize_variables("coords", "coord"),
        deserialize_variables("references", "reference"),
        {name: deserialize_attributes(attrs) for name, attrs in group_attrs.items()},
    )


def deserialize_missing_mask(header: Header, arrays: Mapping[str, HostArray]) -> HostArray | None:
    if "holes" not in arrays:
        return None
    shape = tuple(header["source"].get("holes_shape", header["shape"]))
    if np.broadcast_shapes(shape, header["shape"]) != tuple(header["shape"]):
        raise ValueError(f"holes_shape={shape} does not broadcast to shape={header['shape']}")
    if arrays["holes"].shape != (expected_shape := (math.ceil(math.prod(shape) / 8),)):
        raise ValueError(
            f"array 'holes' has shape {arrays['holes'].shape}, "
            f"expected {expected_shape} for shape={shape}"
        )
    return np.unpackbits(arrays["holes"], count=math.prod(shape)).reshape(shape).view(bool)


def deserialize_labels(header: Header, arrays: Mapping[str, HostArray]) -> Labels:
    if "source" not in header:
        return NO_LABELS
    metadata = deserialize_metadata(header, arrays)
    coords = {n: Coordinate(c.dims or (), c.values, c.attrs) for n, c in metadata.coords.items()}
    # A model is not clipped to the valid range, and xarray lists the coordinates itself.
    attrs = {n: v for n, v in metadata.attrs.items() if n not in (*RANGE_ATTRIBUTES, "coordinates")}
    name = metadata.name and posixpath.basename(metadata.name)
    labels = Labels(metadata.dims, coords, name, attrs)
    return labels.with_missing_mask(deserialize_missing_mask(header, arrays))


def serialize_labels(labels: Labels, dtype: str) -> tuple[Header, dict[str, HostArray]]:
    if labels.dims is None and labels.name is None and labels.missing_mask is None:
        return {}, {}
    coords = {
        str(name): load_variable(Variable(values, tuple(map(str, dims)), attrs))
        for name, (dims, values, attrs) in labels.coords.items()
    }
    metadata = ArrayMetadata(
        dtype,
        name=None if labels.name is None else str(labels.name),
        dims=labels.dims and tuple(map(str, labels.dims)),
        attrs=dict(labels.attrs),
        coords=coords,
    )
    return serialize_metadata(metadata, pack_mask(labels.missing_mask))
