"""The chunks of a Zarr array as streams."""

from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.bounds import Bound
from tenfold._codec.encoded_array import EncodedArray
from tenfold._codec.encoder import StreamEncoder
from tenfold._codec.execution import ChunkRunner


def encode_zarr_chunk(block: HostArray, bound: Bound, fill_value: Any) -> bytes:
    """A stream of one Zarr chunk, in which entries that equal `fill_value` are masked.

    Zarr pads the chunks at an array's edge with `fill_value`, which must not dilute the RMSE, so
    trailing slices that hold nothing else are left out.
    """
    values = np.ma.getdata(block)
    is_fill = np.isnan(values) if np.isnan(fill_value) else values == fill_value
    if fill_value == 0:
        is_fill &= np.signbit(values.real) == np.signbit(np.real(fill_value))
    mask = np.atleast_1d(is_fill | np.ma.getmaskarray(block))
    modes = set(range(mask.ndim))
    used = [np.flatnonzero(~mask.all(axis=tuple(modes - {mode}))) for mode in sorted(modes)]
    x = np.ma.MaskedArray(np.atleast_1d(values), mask, fill_value=fill_value)
    x = x[tuple(slice(indices.max(initial=0) + 1) for indices in used)]
    return b"".join(StreamEncoder(x, bound, ChunkRunner(), measure=False).iter_parts())


def decode_zarr_chunk(
    data: bytes, shape: tuple[int, ...], dtype: Any, fill_value: Any
) -> HostArray:
    stream, result = EncodedArray(data), np.full(shape or (1,), fill_value, dtype)
    is_inside = stream.ndim == result.ndim and np.less_equal(stream.shape, result.shape).all()
    if not is_inside or stream.dtype.name != result.dtype.name:
        raise ValueError(
            f"a chunk holds {stream.dtype} of shape {stream.shape}, "
            f"expected {dtype} of shape {shape}"
        )
    result[tuple(map(slice, stream.shape))] = np.ma.filled(stream[...], fill_value)
    return result.reshape(shape)
