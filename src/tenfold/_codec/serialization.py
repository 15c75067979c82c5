"""A model as a header and named arrays, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._archive import Header
from tenfold._backend import HostArray
from tenfold._models.base import Model
from tenfold._models.registry import MODEL_TYPES


def serialize_model(model: Model) -> tuple[Header, dict[str, HostArray]]:
    arrays, groups = model.to_parameters()
    dtype = backend.format_dtype(model.dtype)
    header = {"dtype": dtype, "shape": model.shape, "kind": model.kind, "groups": groups}
    return header, {name: backend.to_host(array) for name, array in arrays.items()}


def deserialize_model(header: Header, arrays: Mapping[str, HostArray]) -> Any:
    """Return the model in NumPy. Entries of `arrays` that are not its parameters are ignored."""
    if header["dtype"] not in backend.FLOAT_DTYPES:
        raise ValueError(f"its dtype is {header['dtype']!r}")
    if header["kind"] not in MODEL_TYPES:
        raise ValueError(f"it holds a model of the unknown kind {header['kind']!r}")
    dtype, parameters = np.dtype(header["dtype"]), {}
    with np.errstate(over="ignore", invalid="ignore"):
        for name, array in arrays.items():
            if array.dtype.kind == "i" and f"{name}_scale" in arrays:
                array = array * np.broadcast_to(arrays[f"{name}_scale"].astype(float), array.shape)
                # A complex array has its two parts along an extra first axis.
                array = array[0] + 1j * array[1] if dtype.kind == "c" else array
            if array.dtype.kind in ("f", dtype.kind):
                parameters[name] = array.astype(dtype, copy=False)
    groups = tuple(map(tuple, header.get("groups", ())))
    model = MODEL_TYPES[header["kind"]].from_parameters(parameters, groups)
    if list(model.shape) != list(header["shape"]):
        raise ValueError(f"its arrays give shape {model.shape}, not {tuple(header['shape'])}")
    return model
