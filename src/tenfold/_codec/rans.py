"""Interleaved range asymmetric numeral systems (rANS), vectorized over lanes.

Symbol i belongs to lane i % lane_count. All lanes share one sequence of 16-bit words.
"""

import numpy as np

from tenfold._backend import HostArray, iter_slices
from tenfold._codec.bits import BitReader, BitWriter, pack_fields, raise_corrupt, unpack_fields
from tenfold._codec.trellis import NEXT_STATE, STATE_COUNT

PROBABILITY_BITS = 14
# A lane's state is in [2**24, 2**40). Its initial value carries 24 bits of other data.
PAYLOAD_BITS = 24
_WORD_BITS = 16
_EXPONENT_BITS = 4
# Below this many symbols, a binary search is faster than filling a table of all slots.
_MIN_SYMBOLS_FOR_SLOT_TABLE = 20_000

# The decoder stores trellis state s as 2 * s, plus the slot offset of the odd states' table.
_TRELLIS_CODES = 2 * np.arange(STATE_COUNT) + ((np.arange(STATE_COUNT) & 1) << PROBABILITY_BITS)
_NEXT_TRELLIS_CODE = np.zeros(_TRELLIS_CODES.max() + 2, np.int64)
_NEXT_TRELLIS_CODE[_TRELLIS_CODES[:, None] + np.arange(2)] = _TRELLIS_CODES[NEXT_STATE]


def encode_symbols(writer: BitWriter, intervals: HostArray, payloads: HostArray) -> None:
    """Write symbols, each given as first slot + 2**16 · frequency, in one lane for each payload."""
    all_states = payloads.astype(np.int64) + (1 << PAYLOAD_BITS)
    lane_count, words = len(payloads), [np.zeros(0, np.int64)]
    block_size = lane_count * max((1 << 14) // lane_count, 1)
    for block in reversed(list(iter_slices(len(intervals), block_size))):
        packed = intervals[block].astype(np.int64)
        starts, sizes = packed & 0xFFFF, packed >> 16
        limits = sizes << (PAYLOAD_BITS + _WORD_BITS - PROBABILITY_BITS)
        complements = (1 << PROBABILITY_BITS) - sizes
        for step in reversed(list(iter_slices(len(sizes), lane_count))):
            states = all_states[: step.stop - step.start]
            (full,) = (states >= limits[step]).nonzero()
            words.append(overflow := states[full])
            states[full] = overflow >> _WORD_SHIFT
            # Double precision divides these integers exactly, and faster.
            increments = (states / sizes[step]).astype(np.int64)
            increments *= complements[step]
            increments += starts[step]
            states += increments
    stream = np.concatenate(words[::-1]).astype("<u2")
    widths = np.frexp(all_states)[1] - 1
    writer.write_unsigned(len(stream), 6)
    writer.write_bits(pack_fields(widths - PAYLOAD_BITS, np.full(lane_count, _EXPONENT_BITS)))
    writer.write_bits(pack_fields(all_states, widths))
    writer.write_bytes(stream.tobytes())


class SymbolDecoder:
    """Decodes what `encode_symbols` wrote. With `use_trellis`, each lane's trellis state selects
    the first or second of a pair of tables, and advances by the parity of each symbol."""

    def __init__(self, reader: BitReader, lane_count: int, use_trellis: bool) -> None:
        word_count = reader.read_unsigned(6)
        exponents = reader.read_bits(lane_count * _EXPONENT_BITS)
        widths = unpack_fields(exponents, np.full(lane_count, _EXPONENT_BITS)) + PAYLOAD_BITS
        mantissas = unpack_fields(reader.read_bits(int(widths.sum())), widths)
        self._states = (mantissas + (1 << widths)).astype(np.int64)
        self._words = np.frombuffer(reader.read_bytes(2 * word_count), "<u2").astype(np.int64)
        self._trellis_codes = np.zeros(lane_count, np.int64) if use_trellis else None
        self._lane = self._word_index = 0

    def set_tables(self, frequencies: HostArray, symbol_count: int) -> None:
        """Use these tables, one to a row, for about the next `symbol_count` symbols."""
        self._frequencies = frequencies.ravel()
        ends = np.cumsum(self._frequencies)
        self._starts = ends - self._frequencies
        self._find_symbols = (ends - 1).searchsorted
        if symbol_count >= _MIN_SYMBOLS_FOR_SLOT_TABLE:
            self._find_symbols = (
                np.arange(len(ends), dtype=np.uint16).repeat(self._frequencies).take
            )

    def decode(self, tables: HostArray) -> HostArray:
        """For each table's index, the next symbol as a flat index into the frequencies."""
        offsets = tables.astype(np.int64) << PROBABILITY_BITS
        symbols = np.empty(len(tables), np.int64)
        lane_count, position = len(self._states), 0
        while position < len(tables):
            count = min(lane_count - self._lane, len(tables) - position)
            lanes, step = slice(self._lane, self._lane + count), slice(position, position + count)
            self._decode_step(lanes, offsets[step], symbols[step])
            self._lane, position = lanes.stop % lane_count, step.stop
        return symbols

    def _decode_step(self, lanes: slice, slots: HostArray, symbols: HostArray) -> None:
        states = self._states[lanes]
        slots += states & _SLOT_MASK
        if self._trellis_codes is None:
            symbols[:] = self._find_symbols(slots)
        else:
            codes = self._trellis_codes[lanes]
            slots += codes & _SLOT_COUNT
            symbols[:] = self._find_symbols(slots)
            codes[:] = _NEXT_TRELLIS_CODE.take(codes + (symbols & _ONE))
        states >>= _SLOT_SHIFT
        states *= self._frequencies.take(symbols)
        states += slots
        states -= self._starts.take(symbols)
        (empty,) = (states < _MIN_STATE).nonzero()
        if count := len(empty):
            words = self._words[self._word_index : self._word_index + count]
            if len(words) < count:
                raise_corrupt("the entropy-coded words end early")
            states[empty] = states[empty] << _WORD_SHIFT | words
            self._word_index += count

    def get_payloads(self) -> HostArray:
        """After the last symbol, the data that each lane's initial state carried."""
        if self._word_index < len(self._words) or (self._states >> PAYLOAD_BITS != 1).any():
            raise_corrupt("the entropy decoder did not return to its initial state")
        return self._states - (1 << PAYLOAD_BITS)


# NumPy converts a Python integer on every call, which 0-d arrays avoid.
_ONE, _SLOT_SHIFT, _SLOT_COUNT, _SLOT_MASK, _WORD_SHIFT, _MIN_STATE = (
    np.array(value, np.int64)
    for value in (
        1,
        PROBABILITY_BITS,
        1 << PROBABILITY_BITS,
        (1 << PROBABILITY_BITS) - 1,
        _WORD_BITS,
        1 << PAYLOAD_BITS,
    )
)
