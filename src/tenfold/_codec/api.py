"""The public functions of the codec."""

import os
from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np

from tenfold._backend import Array, Namespace, get_dtype_name, move_array
from tenfold._codec.bounds import Bound
from tenfold._codec.encoded_array import EncodedArray, StreamSource
from tenfold._codec.encoder import StreamEncoder
from tenfold._codec.execution import ChunkRunner
from tenfold._codec.statistics import ErrorStatistics
from tenfold._utils.atomic import write_atomically


def encode(
    x: Any,
    *,
    atol: float | None = None,
    rmse: float | None = None,
    psnr: float | None = None,
    rtol: float | None = None,
    ratio: float | None = None,
    chunks: tuple[int, ...] | None = None,
    memory: int | str | None = None,
    max_time: float | None = None,
    progress: bool = False,
) -> bytes:
    """Compress an array to bytes, within exactly one bound on what `decode` returns.

    NaN, infinities and masked entries come back where they were, and count in no error. Decoded
    values stay within the minimum and maximum of `x`. A bound of 0, or one below the precision
    of the dtype, gives a lossless result.

    Parameters
    ----------
    x : array
        Integers, or real or complex floating-point numbers, of any order from 1. Booleans are
        stored losslessly, and bfloat16 decodes to float32. It may be a masked array, an array on a
        device, or anything with `shape`, `dtype` and slicing, such as a memory map, an HDF5
        dataset or a Dask array; these are read one chunk at a time.
    atol : float, optional
        The largest absolute error of any entry.
    rmse : float, optional
        The largest root mean square error.
    psnr : float, optional
        The smallest peak signal-to-noise ratio, in decibels, relative to max(x) − min(x).
    rtol : float, optional
        The largest ‖x − y‖ / ‖x‖. It is refused if a constant would meet it.
    ratio : float, optional
        The smallest ratio of the bytes of `x` to those of the result. The error is the least
        that a search finds, which encodes the array several times.
    chunks : tuple of int, optional
        The shape of the chunks, which are coded independently. The default has up to 4.5
        million entries.
    memory : int or str, optional
        A limit on working memory, in bytes or as text such as ``"1GB"``, apart from `x` and the
        result. A limit below about 1 GB makes the default chunks smaller.
    max_time : float, optional
        Seconds after which TimeoutError is raised.
    progress : bool, default=False
        Whether to show a progress bar.

    Returns
    -------
    bytes

    See Also
    --------
    encode_to : Write to a file, one chunk at a time.

    References
    ----------
    Ballester-Ripoll, Lindstrom and Pajarola, "TTHRESH: Tensor compression for multidimensional
    visual data", 2020. Marcellin and Fischer, "Trellis coded quantization of memoryless and
    Gauss-Markov sources", 1990.
    """
    bound = Bound.from_arguments(atol=atol, rmse=rmse, psnr=psnr, rtol=rtol, ratio=ratio)
    runner = ChunkRunner(memory, max_time, progress)
    return b"".join(StreamEncoder(x, bound, runner, chunks, measure=False).iter_parts())


def encode_to(
    x: Any,
    file: str | os.PathLike[str] | BinaryIO,
    *,
    atol: float | None = None,
    rmse: float | None = None,
    psnr: float | None = None,
    rtol: float | None = None,
    ratio: float | None = None,
    chunks: tuple[int, ...] | None = None,
    metadata: bytes = b"",
    memory: int | str | None = None,
    max_time: float | None = None,
    progress: bool = False,
) -> ErrorStatistics:
    """Write the bytes of `encode` to a file, holding only a few chunks in memory.

    Parameters
    ----------
    x, atol, rmse, psnr, rtol, ratio, chunks, memory, max_time, progress
        As for `encode`.
    file : path or binary file
        A path is replaced only when the stream is complete. An open file need not be seekable.
    metadata : bytes, default=b""
        Stored unchanged in the header, and returned by `EncodedArray.metadata`.

    Returns
    -------
    ErrorStatistics
        With the attributes `nbytes`, `ratio`, `rmse`, `max_error`, `psnr` and `relative_error`.
    """
    bound = Bound.from_arguments(atol=atol, rmse=rmse, psnr=psnr, rtol=rtol, ratio=ratio)
    if not isinstance(metadata, bytes):
        raise TypeError(f"metadata must be bytes, not {type(metadata).__name__}")
    if not isinstance(file, str | os.PathLike) and not hasattr(file, "write"):
        raise TypeError(f"file must be a path or a binary file, not {type(file).__name__}")
    encoder = StreamEncoder(x, bound, ChunkRunner(memory, max_time, progress), chunks, metadata)
    with ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            file = stack.enter_context(stack.enter_context(write_atomically(file)).open("wb"))
        for part in encoder.iter_parts():
            file.write(part)
    return encoder.statistics


def decode(
    data: StreamSource,
    *,
    region: Any = None,
    xp: Namespace | None = None,
    device: Any = None,
    out: Any = None,
    memory: int | str | None = None,
    max_time: float | None = None,
    progress: bool = False,
) -> Array:
    """Decompress an array, or a region of it, to its original dtype.

    Parameters
    ----------
    data : bytes, path or binary file
        What `encode` returned or `encode_to` wrote.
    region : int, slice or tuple of them, optional
        An index as in ``x[region]``. Only the chunks that it touches are read.
    xp : module, optional
        The array library of the result. The default is NumPy.
    device : optional
        The device of the result.
    out : array, optional
        A NumPy array, memory map or dataset of the result's shape and dtype, which is filled
        one chunk at a time and returned.
    memory, max_time, progress
        As for `encode`. Without `out`, a result larger than `memory` is refused.

    Returns
    -------
    array
        A masked array if the input was one.

    Raises
    ------
    ValueError
        If the data is truncated, altered or not a stream.
    """
    is_moved = xp is not None or device is not None
    if is_moved and out is not None:
        raise ValueError("give either out, or xp and device, not both")
    runner = ChunkRunner(memory, max_time, progress)
    result = EncodedArray(data).read_region(region, runner, out)
    if not is_moved or (xp is np and device is None):
        return result
    if np.ma.is_masked(result):
        raise ValueError("the array has masked entries, which only NumPy holds; omit xp and device")
    native = np.ma.getdata(result).astype(result.dtype.newbyteorder("="), copy=False)
    moved = move_array(native, xp, device)
    if get_dtype_name(moved) != native.dtype.name:
        raise TypeError(f"xp and device do not support {native.dtype}, the dtype of the array")
    return moved
