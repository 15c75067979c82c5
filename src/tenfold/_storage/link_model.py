"""What a link model stores besides its Tucker tensor."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tenfold._archive import Header
from tenfold._backend import HostArray
from tenfold._codec.serialization import deserialize_model, serialize_model
from tenfold.kg import LinkModel

_MASK_NAMES = ("trained_entities", "trained_relations")


def serialize_link_model(model: LinkModel) -> tuple[Header, dict[str, HostArray]]:
    header, arrays = serialize_model(model.tucker)
    # An array of text would pad every name to the length of the longest.
    names = json.dumps(
        {"entities": model.entities, "relations": model.relations, "irreflexive": model.irreflexive}
    ).encode()
    facts = model.facts.astype(np.min_scalar_type(model.facts.max(initial=0)))
    extras = {"names": np.frombuffer(names, np.uint8), "facts": facts}
    extras |= dict(zip(_MASK_NAMES, model.trained, strict=True))
    counts = {"trained": [int(mask.sum()) for mask in model.trained], "splits": model.split_sizes}
    return header | {"kind": "links"} | counts, arrays | extras


def summarize_link_model(model: LinkModel) -> dict[str, Any]:
    counts = {"entities": len(model.entities), "relations": len(model.relations)}
    return model.tucker.get_summary() | {"format": "links"} | counts


def deserialize_link_model(header: Header, arrays: Mapping[str, HostArray]) -> LinkModel:
    tucker = deserialize_model(header | {"kind": "tucker"}, arrays)
    names = json.loads(arrays["names"].tobytes())
    # Without masks, the trained names are the first ones.
    counts = zip(_MASK_NAMES, header["trained"], strict=True)
    entities, relations = (arrays.get(name, int(count)) for name, count in counts)
    split_sizes = header.get("splits")
    return LinkModel(
        tucker,
        names["entities"],
        names["relations"],
        arrays["facts"],
        names["irreflexive"],
        (entities, relations),
        split_sizes and (int(split_sizes[0]), int(split_sizes[1])),
    )
