"""The stream around the chunks: header, chunk grid, record lengths and checksums.

docs/stream-format.md is the specification.
"""

import itertools
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any, BinaryIO

import numpy as np

from tenfold._backend import iter_slices
from tenfold._codec.bits import BitReader, BitWriter, raise_corrupt
from tenfold._codec.bounds import BOUND_KINDS, Bound
from tenfold._data.source import Region

MAGIC = b"TFZ"
VERSION = 1
MAX_CHUNK_ENTRIES = 1 << 24
DTYPE_CODES = ("f4", "f8", "f2", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1", "c8", "c16")
_MAX_ORDER = 64
_MAX_FIELD_BYTES = 2200
_CHECKSUM_BYTES, _LENGTH_BYTES = 4, 4
# The header records the bound for display, rounded to this many digits so that it still holds.
_BOUND_DIGITS = 4


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    bound: Bound
    metadata: bytes = b""

    @property
    def chunk_grid(self) -> tuple[int, ...]:
        return tuple(
            -(-size // length) for size, length in zip(self.shape, self.chunks, strict=True)
        )

    @property
    def chunk_count(self) -> int:
        return math.prod(self.chunk_grid)

    @property
    def overhead_nbytes(self) -> int:
        """The size of the stream apart from its chunks."""
        count = 0 if self.chunk_count == 1 else self.chunk_count
        return len(self.to_bytes()) + _CHECKSUM_BYTES + count * (_LENGTH_BYTES + _CHECKSUM_BYTES)

    def list_regions(self) -> list[Region]:
        """The region of each chunk, in the order of the stream."""
        return list(itertools.product(*map(iter_slices, self.shape, self.chunks)))

    def to_bytes(self) -> bytes:
        writer = BitWriter()
        writer.write_fixed(DTYPE_CODES.index(self.dtype.str[1:]), 4)
        writer.write_fixed(self.dtype.str[0] == ">", 1)
        writer.write_unsigned(len(self.shape) - 1, 1)
        for size, length in zip(self.shape, self.chunks, strict=True):
            writer.write_unsigned(size, 7)
            writer.write_unsigned(0 if length == size else length)
        rounding = ROUND_FLOOR if self.bound.kind in ("psnr", "ratio") else ROUND_CEILING
        value = Decimal(repr(self.bound.value)).normalize(Context(_BOUND_DIGITS, rounding))
        _, digits, exponent = value.as_tuple()
        writer.write_fixed(BOUND_KINDS.index(self.bound.kind), 3)
        writer.write_unsigned(int("".join(map(str, digits))), 7)
        writer.write_signed(int(exponent), 2)
        writer.write_unsigned(len(self.metadata))
        return MAGIC + bytes([VERSION]) + writer.to_bytes() + self.metadata


def _append_checksum(data: bytes, seed: int) -> bytes:
    return data + zlib.crc32(data, seed).to_bytes(_CHECKSUM_BYTES, "little")


def _remove_checksum(record: bytes, seed: int, description: str) -> bytes:
    data = record[:-_CHECKSUM_BYTES]
    if zlib.crc32(data, seed).to_bytes(_CHECKSUM_BYTES, "little") != record[-_CHECKSUM_BYTES:]:
        raise_corrupt(f"the checksum of {description} does not match; it is truncated or altered")
    return data


def iter_stream_parts(header: Header, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The stream, in parts that each need only one chunk."""
    head = header.to_bytes()
    if header.chunk_count == 1:
        yield _append_checksum(head + b"".join(chunks), 0)
        return
    yield _append_checksum(head, 0)
    # The seed ties each record to its header and its index.
    for seed, data in enumerate(chunks, zlib.crc32(head) + 1):
        yield _append_checksum(len(data).to_bytes(_LENGTH_BYTES, "little") + data, seed)


class StreamReader:
    """Checks a stream's header and framing, and reads its chunks by index.

    The stream extends from the file's present position to its end.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._start = file.tell()
        self.nbytes = file.seek(0, os.SEEK_END) - self._start
        self.header, self._header_size = self._read_header(file)
        if self.header.chunk_count == 1:
            self._offsets, self._seed = [0, self.nbytes], 0
            self.read_chunk(file, 0)
            return
        head = self._read_range(file, 0, self._header_size + _CHECKSUM_BYTES)
        self._seed = zlib.crc32(_remove_checksum(head, 0, "the header")) + 1
        self._offsets = [len(head)]
        for _ in range(self.header.chunk_count):
            start = self._offsets[-1]
            length = int.from_bytes(self._read_range(file, start, start + _LENGTH_BYTES), "little")
            self._offsets.append(start + _LENGTH_BYTES + length + _CHECKSUM_BYTES)
        if self._offsets[-1] != self.nbytes:
            raise_corrupt(f"it has {self.nbytes} bytes, but its chunks end at {self._offsets[-1]}")

    def _read_range(self, file: BinaryIO, start: int, stop: int) -> bytes:
        if stop > self.nbytes:
            raise_corrupt(f"it is truncated: it has {self.nbytes} bytes, and needs at least {stop}")
        file.seek(self._start + start)
        return file.read(stop - start)

    def _read_header(self, file: BinaryIO) -> tuple[Header, int]:
        reader = BitReader(head := self._read_range(file, 0, min(self.nbytes, _MAX_FIELD_BYTES)))
        if not head.startswith(MAGIC):
            raise ValueError(
                f"the data is not a tenfold stream: it starts with {head[:3]!r}, not {MAGIC!r}"
            )
        if (version := reader.read_bytes(len(MAGIC) + 1)[-1]) != VERSION:
            raise ValueError(
                f"the stream has format version {version}, and this release reads version "
                f"{VERSION}; it is corrupt, or needs a newer tenfold"
            )
        code, is_big_endian = reader.read_fixed(4), reader.read_fixed(1)
        shape, chunks = [], []
        for _ in range(reader.read_unsigned(1, _MAX_ORDER - 1) + 1):
            shape.append(reader.read_unsigned(7, np.iinfo(np.int64).max))
            chunks.append(reader.read_unsigned(0, max(shape[-1], 1)) or max(shape[-1], 1))
        kind, mantissa, exponent = (
            reader.read_fixed(3),
            reader.read_unsigned(7),
            reader.read_signed(2),
        )
        if code >= len(DTYPE_CODES) or kind >= len(BOUND_KINDS):
            raise_corrupt("the header names an unknown dtype or bound")
        if math.prod(chunks) > MAX_CHUNK_ENTRIES:
            raise_corrupt(f"a chunk of shape {tuple(chunks)} exceeds {MAX_CHUNK_ENTRIES} entries")
        metadata_size, start = reader.read_unsigned(), -(-reader.position // 8)
        header = Header(
            tuple(shape),
            np.dtype(np.dtype("<>"[is_big_endian] + DTYPE_CODES[code]).str),
            tuple(chunks),
            Bound(BOUND_KINDS[kind], float(f"{mantissa}e{exponent}")),
            self._read_range(file, start, start + metadata_size),
        )
        return header, start + metadata_size

    def read_chunk(self, file: BinaryIO, index: int) -> bytes:
        record = self._read_range(file, *self._offsets[index : index + 2])
        data = _remove_checksum(record, self._seed + index, f"chunk {index}")
        return data[self._header_size if self.header.chunk_count == 1 else _LENGTH_BYTES :]


def split_shape(
    shape: Sequence[int], max_entries: int, storage_chunks: Sequence[int] | None = None
) -> tuple[int, ...]:
    """A chunk shape with at most `max_entries`, whose sides are as equal as they can be.

    A side that cuts a chunk of the input's storage makes that chunk be read again, so such a
    side counts as `_STORAGE_BIAS` times shorter.
    """
    sides, counts = [max(size, 1) for size in shape], [1] * len(shape)
    stored = storage_chunks or [1] * len(shape)
    while math.prod(sides) > max_entries:
        weights = [
            (side > 1) * side / (1 if side > size else _STORAGE_BIAS)
            for side, size in zip(sides, stored, strict=True)
        ]
        mode = weights.index(max(weights))
        counts[mode] = max(counts[mode] + 1, counts[mode] * 65 // 64)
        sides[mode] = max(-(-shape[mode] // counts[mode]), 1)
    return tuple(sides)


_STORAGE_BIAS = 8
