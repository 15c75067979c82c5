"""A stream as a lazy array."""

import io
import itertools
import math
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import Lock
from typing import Any, BinaryIO

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.chunk import decode_chunk, is_masked_chunk
from tenfold._codec.container import StreamReader
from tenfold._codec.execution import ChunkRunner
from tenfold._data.memory_maps import copy_in_parts
from tenfold._utils.memory import check_memory_available, format_bytes

type StreamSource = bytes | bytearray | memoryview | str | os.PathLike[str] | BinaryIO

# Threads may share an open file, and each read is a seek followed by a read.
_FILE_LOCK = Lock()


def _parse_region(region: Any, shape: Sequence[int]) -> tuple[list[range], list[bool]]:
    """The indices along each mode, and whether the result keeps the mode."""
    keys = list(region) if isinstance(region, tuple) else [Ellipsis if region is None else region]
    ellipses = [index for index, key in enumerate(keys) if key is Ellipsis]
    if len(keys) - len(ellipses) > len(shape) or len(ellipses) > 1:
        raise ValueError(f"region has too many indices for shape {tuple(shape)}: {region!r}")
    start = ellipses[0] if ellipses else len(keys)
    keys[start : start + 1] = [slice(None)] * (len(shape) - len(keys) + len(ellipses))
    ranges = []
    for key, size in zip(keys, shape, strict=True):
        if isinstance(key, slice):
            ranges.append(range(size)[key])
            continue
        if isinstance(key, bool) or not isinstance(key, int | np.integer):
            raise TypeError(f"region must consist of integers and slices, not {key!r}")
        if not -size <= (index := operator.index(key)) < size:
            raise IndexError(f"region has the index {index} for a mode of size {size}")
        ranges.append(range(index % size, index % size + 1))
    return ranges, [isinstance(key, slice) for key in keys]


def _split_by_chunk(indices: range, length: int) -> Iterator[tuple[int, slice, slice]]:
    """For each chunk that `indices` touch: its index, the slice of it, and that of the result."""
    position = 0
    while position < len(indices):
        chunk, start = divmod(indices[position], length)
        chunk_indices = range(start, length if indices.step > 0 else -1, indices.step)
        chunk_indices = chunk_indices[: len(indices) - position]
        stop = chunk_indices.stop if chunk_indices.stop >= 0 else None
        yield (
            chunk,
            slice(start, stop, chunk_indices.step),
            slice(position, position + len(chunk_indices)),
        )
        position += len(chunk_indices)


class EncodedArray:
    """An encoded array that decodes only the chunks that an index touches.

    It takes integers, slices and an ellipsis as indices, and returns NumPy arrays.

    Parameters
    ----------
    source : bytes, path or binary file
        What `encode` returned or `encode_to` wrote. A file must be seekable.

    Attributes
    ----------
    shape, chunks : tuple of int
        The shapes of the array and of a chunk.
    dtype : numpy.dtype
    bound : tuple of (str, float)
        The kind of the bound, such as ``"atol"``, and its value to four digits.
    metadata : bytes
        What was given to `encode_to`.
    encoded_nbytes : int
        The size of the stream.

    Raises
    ------
    ValueError
        If the stream is truncated or altered. An altered chunk is found when it is read.
    """

    def __init__(self, source: StreamSource) -> None:
        if isinstance(source, bytes | bytearray | memoryview):
            source = io.BytesIO(source)
        elif isinstance(source, str | os.PathLike):
            source = os.path.abspath(source)
        elif not hasattr(source, "seek"):
            raise TypeError(
                f"data must be bytes, a path or a binary file, not {type(source).__name__}"
            )
        self._source = source
        with self._open_file() as file:
            self._reader = StreamReader(file)
        header = self._reader.header
        self.shape, self.dtype, self.chunks = header.shape, header.dtype, header.chunks
        self.bound, self.metadata = header.bound, header.metadata
        self.encoded_nbytes = self._reader.nbytes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the decoded array."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_masked(self) -> bool:
        """Whether the input was a masked array, as its first chunk records."""
        return bool(self.nbytes) and is_masked_chunk(self._read_chunk([0] * self.ndim)[0])

    def __repr__(self) -> str:
        kind, value = self.bound
        return f"EncodedArray(shape={self.shape}, dtype={self.dtype}, {kind}={value:g})"

    def __getitem__(self, region: Any) -> HostArray:
        return self.read_region(region, ChunkRunner())[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self[...], dtype)

    def _open_file(self) -> AbstractContextManager[BinaryIO]:
        source = self._source
        return open(source, "rb") if isinstance(source, str) else nullcontext(source)

    def _read_chunk(self, index: Sequence[int]) -> tuple[bytes, list[int]]:
        sizes = zip(index, self.chunks, self.shape, strict=True)
        shape = [min(length, size - position * length) for position, length, size in sizes]
        flat_index = int(np.ravel_multi_index(index, self._reader.header.chunk_grid))
        with _FILE_LOCK, self._open_file() as file:
            return self._reader.read_chunk(file, flat_index), shape

    def _allocate_result(self, shape: tuple[int, ...], runner: ChunkRunner) -> HostArray:
        nbytes = math.prod(shape) * self.dtype.itemsize
        if runner.memory_limit is not None and nbytes > runner.memory_limit:
            raise ValueError(
                f"memory is {format_bytes(runner.memory_limit)}, but the decoded array needs "
                f"{format_bytes(nbytes)}; give region= or out="
            )
        check_memory_available("the decoded array", nbytes)
        return np.empty(shape, self.dtype)

    def read_region(self, region: Any, runner: ChunkRunner, out: Any = None) -> Any:
        """Decode `region` into `out`, or into a new array."""
        ranges, is_kept = _parse_region(region, self.shape)
        shape = tuple(map(len, itertools.compress(ranges, is_kept)))
        result = self._allocate_result(shape, runner) if out is None else out
        if tuple(result.shape) != shape or result.dtype.name != self.dtype.name:
            raise ValueError(
                f"out must have shape {shape} and dtype {self.dtype}, "
                f"not {result.shape} and {result.dtype}"
            )
        if 0 in shape:
            return result
        parts = [
            tuple(zip(*part, strict=True))
            for part in itertools.product(*map(_split_by_chunk, ranges, self.chunks))
        ]
        blocks = runner.map_on_threads(
            lambda item: decode_chunk(item[0], item[1], self.dtype),
            (self._read_chunk(index) for index, _, _ in parts),
            len(parts),
            math.prod(self.chunks),
            "decoding",
            # The entropy decoder makes many short calls, which threads only slow down.
            max_thread_count=1,
        )
        for (_, chunk_indices, target), block in zip(parts, blocks, strict=True):
            block = block[chunk_indices]
            target = tuple(itertools.compress(target, is_kept))
            block = block.reshape([span.stop - span.start for span in target])
            if np.ma.isMaskedArray(block) and not np.ma.isMaskedArray(result):
                if out is None:
                    result = np.ma.MaskedArray(result, np.zeros(shape, bool))
                elif np.ma.is_masked(block):
                    raise ValueError("the array has masked entries, so out must be a masked array")
            if isinstance(result, np.memmap) and shape:
                copy_in_parts(block, result[target], result[target])
            else:
                result[target] = block
        return result
