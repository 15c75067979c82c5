"""Bit-level fields. Every field is stored least significant bit first, with no alignment."""

import struct
from typing import NoReturn

import numpy as np

from tenfold._backend import HostArray, iter_slices

_MAX_UNSIGNED_BITS = 65
# Bits that are packed at once; joining all would take eight times the memory of the result.
_PACKED_BLOCK_SIZE = 1 << 20


def raise_corrupt(reason: str) -> NoReturn:
    raise ValueError(f"the encoded data is corrupt: {reason}")


def pack_fields(values: HostArray, widths: HostArray) -> HostArray:
    """Concatenate the low `widths[i]` bits of each `values[i]`; the result has one bit an entry."""
    widths = widths.astype(np.uint64)
    ends = np.cumsum(widths)
    bit_count = int(ends[-1]) if len(ends) else 0
    starts = ends - widths
    values = values.astype(np.uint64) & ((np.uint64(1) << widths) - np.uint64(1))
    indices, shifts = (starts >> 6).view(np.int64), starts & 63
    words = np.zeros(bit_count // 64 + 2, np.uint64)
    np.add.at(words, indices, values << shifts)
    np.add.at(words[1:], indices, values >> 1 >> (63 - shifts))
    return np.unpackbits(words.astype("<u8").view(np.uint8), count=bit_count, bitorder="little")


def unpack_fields(bits: HostArray, widths: HostArray) -> HostArray:
    """The inverse of `pack_fields`, as uint64."""
    widths = widths.astype(np.uint64)
    starts = np.cumsum(widths) - widths
    buffer = np.zeros(len(bits) // 64 * 8 + 16, np.uint8)
    buffer[: (len(bits) + 7) // 8] = np.packbits(bits, bitorder="little")
    words = buffer.view("<u8")
    indices, shifts = (starts >> 6).view(np.int64), starts & 63
    values = (words.take(indices) >> shifts) | (words[1:].take(indices) << 1 << (63 - shifts))
    return values & ((np.uint64(1) << widths) - np.uint64(1))


class BitWriter:
    def __init__(self) -> None:
        self.parts: list[HostArray] = [np.zeros(0, np.uint8)]

    @property
    def bit_count(self) -> int:
        return sum(map(len, self.parts))

    def write_bits(self, bits: HostArray) -> None:
        self.parts.append(bits)

    def write_bytes(self, data: bytes) -> None:
        self.write_bits(np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little"))

    def write_fixed(self, value: int, width: int) -> None:
        self.write_bits(np.array([int(value) >> bit & 1 for bit in range(width)], np.uint8))

    def write_unsigned(self, value: int, order: int = 0) -> None:
        """An exponential-Golomb code, which is short for values below 2**order."""
        shifted = int(value) + (1 << order)
        width = shifted.bit_length() - 1
        self.write_fixed(1 << (width - order), width - order + 1)
        self.write_fixed(shifted, width)

    def write_signed(self, value: int, order: int = 0) -> None:
        self.write_unsigned(2 * value if value >= 0 else -2 * value - 1, order)

    def write_float(self, value: float) -> None:
        self.write_bytes(struct.pack("<d", value))

    def extend(self, other: "BitWriter") -> None:
        self.parts += other.parts

    def to_bytes(self) -> bytes:
        """The bits so far, padded with zeros to a whole byte."""
        pieces, remaining_bits = [], self.parts[0]
        for part in self.parts:
            for block in iter_slices(len(part), _PACKED_BLOCK_SIZE):
                bits = np.concatenate([remaining_bits, part[block]])
                pieces.append(np.packbits(bits[: len(bits) & -8], bitorder="little").tobytes())
                remaining_bits = bits[len(bits) & -8 :]
        return b"".join([*pieces, np.packbits(remaining_bits, bitorder="little").tobytes()])


class BitReader:
    """Reads what `BitWriter` wrote, and raises ValueError at the end of the data."""

    def __init__(self, data: bytes) -> None:
        self._bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        self.position = 0

    @property
    def remaining_bit_count(self) -> int:
        return len(self._bits) - self.position

    def read_bits(self, count: int) -> HostArray:
        if count > self.remaining_bit_count:
            raise_corrupt("a field extends past the end of its record")
        self.position += count
        return self._bits[self.position - count : self.position]

    def read_bytes(self, count: int) -> bytes:
        return np.packbits(self.read_bits(8 * count), bitorder="little").tobytes()

    def read_fixed(self, width: int) -> int:
        return sum(bit << index for index, bit in enumerate(self.read_bits(width).tolist()))

    def read_unsigned(self, order: int = 0, maximum: int | None = None) -> int:
        width = order
        while not self.read_bits(1)[0]:
            if (width := width + 1) > _MAX_UNSIGNED_BITS:
                raise_corrupt("an integer field is too long")
        value = (1 << width) + self.read_fixed(width) - (1 << order)
        if maximum is not None and value > maximum:
            raise_corrupt(f"a field is {value}, above its maximum of {maximum}")
        return value

    def read_signed(self, order: int = 0, maximum: int | None = None) -> int:
        value = self.read_unsigned(order, None if maximum is None else 2 * maximum)
        return -(value + 1) // 2 if value & 1 else value // 2

    def read_float(self) -> float:
        return struct.unpack("<d", self.read_bytes(8))[0]
