"""Validates the input of a fit, finds its missing entries, and decides whether to stream it."""

import math
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import (
    Array,
    HostArray,
    as_floating,
    check_tensor_shape,
    get_namespace,
    to_compact,
)
from tenfold._cf_conventions import create_decoder
from tenfold._data.cluster import get_active_client
from tenfold._data.dense import DenseData, create_scaled_data
from tenfold._data.observed import estimate_completion_bytes
from tenfold._data.source import TensorSource, is_stored, validate_mask, view_on_host
from tenfold._data.stream import Stream
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._utils.memory import parse_memory_limit

# The least multiple of the data's size that a fit in memory takes, the data included.
_MIN_MEMORY_FACTOR = 3


def prepare_input(
    x: Any, observed: Any, device: Any, memory: Any, progress: bool, memory_factor: float = 0
) -> DenseData | Stream:
    """The data in memory, or as a stream if it is too large for `memory` or meant for a cluster.

    A fit in memory takes `memory_factor` times the data's size, if that is above the minimum.
    """
    if isinstance(x, DenseData | Stream):
        return x
    if hasattr(x, "variable") and not is_stored(x) and create_decoder(x) is None:
        x = x.data
    is_lazy = is_stored(x)
    limit = parse_memory_limit(memory) if is_lazy or memory is not None else math.inf
    is_source = is_lazy or hasattr(x, "variable")
    if not is_source and (memory is None or not backend.is_array(x)):
        return prepare_dense_input(x, observed, device)
    source = x if isinstance(x, TensorSource) else TensorSource(view_on_host(x))
    load_bytes = max(_MIN_MEMORY_FACTOR, 0 if memory is None else memory_factor) * source.nbytes
    if load_bytes <= limit and not (is_lazy and get_active_client()):
        data = prepare_dense_input(source.read_all() if is_source else x, observed, device)
        if data.observed is None:
            return data
        load_bytes = estimate_completion_bytes(int(np.count_nonzero(data.observed)), data.shape)
        if load_bytes <= limit:
            return data
    template = np.zeros(0, source.dtype)
    template = backend.move_array(
        template if is_source else backend.to_device_of(template, x), device=device
    )
    source = source if observed is None else source.with_observed(observed)
    return Stream(
        source, int(limit), template, progress, load_bytes if load_bytes > limit else math.inf
    )


def prepare_dense_input(x: Any, observed: Any = None, device: Any = None) -> DenseData:
    mask = None
    if isinstance(x, np.ma.MaskedArray):
        mask, x = ~np.ma.getmaskarray(x), x.data
    x = backend.detach(as_floating("x", x))
    check_tensor_shape(x.shape)
    if observed is not None:
        observed_mask = validate_mask(observed, tuple(x.shape))
        mask = observed_mask if mask is None else mask & observed_mask
    x = to_compact(backend.move_array(x, device=device))
    if mask is not None and mask.all():
        mask = None
    squared_norm = compute_squared_norm(x) if mask is None else math.nan
    if not math.isfinite(squared_norm):
        x, mask = _zero_missing_entries(x, mask)
        squared_norm = compute_squared_norm(x)
    return create_scaled_data(x, squared_norm, mask)


def _zero_missing_entries(x: Array, mask: HostArray | None) -> tuple[Array, HostArray | None]:
    xp = get_namespace(x)
    is_number = ~backend.to_host(xp.isnan(x))
    mask = is_number if mask is None else mask & is_number
    if not mask.any():
        raise ValueError("x has no observed entry: all are NaN or masked")
    if mask.all():
        mask = None
    else:
        x = xp.where(backend.to_device_of(mask, x), x, backend.create_zeros((), x))
    if not backend.is_all_finite(x):
        index = np.argwhere(backend.to_host(xp.isinf(x)))[0]
        raise ValueError(
            f"x has an infinity at {tuple(index.tolist())}; "
            "set it to NaN, or mask it, to treat it as missing"
        )
    return x, mask
