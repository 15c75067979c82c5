"""What a table model stores besides its Tucker tensor."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tenfold._archive import Header
from tenfold._backend import HostArray, as_indices
from tenfold._codec.serialization import deserialize_model, serialize_model
from tenfold._tables.model import TableModel


def serialize_table_model(model: TableModel) -> tuple[Header, dict[str, HostArray]]:
    header, arrays = serialize_model(model.tucker)
    header |= {"kind": "table", "value": model.value, "value_range": model.value_range}
    keys = np.frombuffer(json.dumps(list(model.keys.items())).encode(), np.uint8)
    observed = model.observed_indices.astype(np.min_scalar_type(model.observed_indices.max()))
    return header, arrays | {"keys": keys, "observed": observed}


def deserialize_table_model(header: Header, arrays: Mapping[str, HostArray]) -> TableModel:
    tucker = deserialize_model(header | {"kind": "tucker"}, arrays)
    keys = dict(json.loads(arrays["keys"].tobytes()))
    counts = [len(column) for column in keys.values()]
    if [count + 1 for count in counts] + [1] * (len(keys) == 1) != list(tucker.shape):
        raise ValueError(f"its key counts {counts} do not match its shape {tucker.shape}")
    minimum, maximum = map(float, header["value_range"])
    observed = as_indices(arrays["observed"], counts)
    return TableModel(tucker, keys, header["value"], (minimum, maximum), observed)


def summarize_table_model(model: TableModel) -> dict[str, Any]:
    counts = {name: len(keys) for name, keys in model.keys.items()}
    return model.tucker.get_summary() | {"format": "table", "keys": counts, "value": model.value}
