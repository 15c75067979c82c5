"""Conversion of attributes between JSON and the types of HDF5 and netCDF."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tenfold._datafiles.dataset import convert_to_text


def serialize_attributes(attrs: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each attribute as a JSON "value", with its "dtype" if it had one."""
    return {str(name): _serialize_value(value) for name, value in attrs.items()}


def _serialize_value(value: Any) -> dict[str, Any]:
    if not isinstance(value, bytes | np.ndarray | np.generic):
        return {"value": json.loads(json.dumps(value, default=_convert_to_json))}
    array = np.asarray(value)
    if array.dtype.kind in "biufc":
        numbers = array.astype(str) if array.dtype.kind == "c" else array
        return {"dtype": array.dtype.name, "value": numbers.tolist()}
    text = _convert_to_texts(array.tolist())
    is_ascii_bytes = array.dtype.kind == "S" and str(text).isascii()
    return {"dtype": "S", "value": text} if is_ascii_bytes else {"value": text}


def _convert_to_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _convert_to_texts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_to_texts(item) for item in value]
    return convert_to_text(value)


def deserialize_attributes(items: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: np.array(item["value"], item["dtype"])[()] if "dtype" in item else item["value"]
        for name, item in items.items()
    }


def flatten_attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Return attributes that HDF5 and netCDF can hold; Zarr's nested ones become JSON text."""
    return {
        name: json.dumps(value) if _is_nested(value) else value for name, value in attrs.items()
    }


def _is_nested(value: Any) -> bool:
    if isinstance(value, list):
        types = set(map(type, value))
        return not (types <= {str} or types <= {int, float})
    return value is None or isinstance(value, dict | bool)
