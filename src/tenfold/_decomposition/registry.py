"""The formats by name. Importing this module loads no solver, so `--help` stays fast."""

import inspect
from pkgutil import resolve_name
from typing import Any

from tenfold._utils.validation import validate_choice

# `compress` tries the formats in this order.
FORMATS = {
    "tucker": "tenfold._decomposition.tucker.format:TuckerFormat",
    "train": "tenfold._decomposition.train.format:TrainFormat",
    "ring": "tenfold._decomposition.ring.format:RingFormat",
    "cp": "tenfold._decomposition.cp.format:CPFormat",
}


def create_format(name: Any, **options: Any) -> Any:
    """The `Format` called `name`, with those `options` that are neither None nor ()."""
    format_type = resolve_name(FORMATS[validate_choice("format", name, FORMATS)])
    options = {key: value for key, value in options.items() if repr(value) not in ("None", "()")}
    if unknown := options.keys() - inspect.signature(format_type).parameters.keys():
        raise ValueError(f"format={name!r} takes no {', '.join(sorted(unknown))}")
    return format_type(**options)
