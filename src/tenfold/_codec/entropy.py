"""Context-adaptive entropy coding of a sequence of integers in the order of a `Scan`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.bits import BitReader, BitWriter, pack_fields, raise_corrupt, unpack_fields
from tenfold._codec.contexts import GAIN_BITS, Batch, LevelPredictor, Scan
from tenfold._codec.probabilities import LEVEL_BITS, AdaptiveTables, compute_levels
from tenfold._codec.rans import PAYLOAD_BITS, PROBABILITY_BITS, SymbolDecoder, encode_symbols
from tenfold._codec.tokens import TOKEN_COUNT, count_raw_bits, join_integers, split_integers

_MAX_LANE_COUNT = 1 << 13
# A lane costs about 8 bits, and a step of all lanes about 20 µs. These are the limits on each.
_MIN_BITS_PER_LANE = 2000
_MIN_ENTRIES_PER_STEP, _SMALL_STEP_COUNT = 3500, 1500
# A chunk with fewer entries takes little time in any case, so size counts for more than speed.
SMALL_ENTRY_COUNT = 800_000


def choose_lane_count(symbol_count: int, bit_count: int, entry_count: int) -> int:
    """Lanes for `symbol_count` symbols of about `bit_count` bits, in a chunk of `entry_count`."""
    is_small = entry_count < SMALL_ENTRY_COUNT
    max_step_count = _SMALL_STEP_COUNT if is_small else entry_count // _MIN_ENTRIES_PER_STEP
    lane_count = max(bit_count // _MIN_BITS_PER_LANE, symbol_count // max_step_count, 1)
    return min(lane_count, _MAX_LANE_COUNT)


def _iter_segments(scan: Scan) -> Iterator[tuple[list[Batch], int]]:
    """Runs of batches that share their tables and weights, each with its count of symbols.

    They start short, to adapt quickly, and grow, to keep the cost of adapting small.
    """
    batches, count, earlier_count = [], 0, 0
    min_count = 64 + max(scan.symbol_count - (1 << 19), 0) // 64
    max_count = max(scan.symbol_count // 12, 1 << 15)
    for batch in scan.batches:
        batches.append(batch)
        count += len(batch.fibers) * scan.position_count
        if count >= min(min_count + earlier_count // 4, max_count):
            yield batches, count
            batches, count, earlier_count = [], 0, earlier_count + count
    if count:
        yield batches, count


class _SequenceCoder(ABC):
    """The loop over the context model, which the encoder and the decoder must run alike."""

    def __init__(self, scan: Scan, tables: AdaptiveTables, predictor: LevelPredictor) -> None:
        self._scan, self._tables, self._predictor = scan, tables, predictor

    @abstractmethod
    def _start_segment(self, frequencies: HostArray, symbol_count: int) -> None: ...

    @abstractmethod
    def _code_gains(self, predicted: HostArray, span: slice) -> HostArray:
        """For each cell, the ratio of its mean level to the predicted one, in fixed point."""

    @abstractmethod
    def _code_symbols(self, table_indices: HostArray, span: slice) -> tuple[HostArray, HostArray]:
        """The symbols in this range of the sequence, and their levels."""

    def _run_model(self) -> None:
        scan, tables, predictor = self._scan, self._tables, self._predictor
        # The first cells have too little history for their size, so the stream gives their gains.
        cell_size, position = scan.position_count, 0
        gain_limit = cell_size * (24 + cell_size // 8) if cell_size >= 32 else 0
        for batches, count in _iter_segments(scan):
            self._start_segment(tables.compute_frequencies(), count)
            parts = []
            for batch in batches:
                predicted = predictor.predict(batch)
                span = slice(position, position := position + len(predicted))
                if position <= min(gain_limit, max(scan.symbol_count // 4, 24 * cell_size)):
                    predicted = predictor.apply_gains(self._code_gains(predicted, span))
                symbols, levels = self._code_symbols(tables.select_tables(predicted), span)
                predictor.update(levels)
                parts.append(symbols)
            if position < scan.symbol_count:
                tables.update(np.concatenate(parts))
                predictor.fit_weights()


class _SequenceEncoder(_SequenceCoder):
    def run(self, columns: HostArray) -> tuple[HostArray, HostArray]:
        """For each token's flat index in a context, its interval of slots; and the gains."""
        self._columns, self._gains = columns, [np.zeros(0, np.int32)]
        self._intervals = np.empty(len(columns), np.int32)
        self._run_model()
        return self._intervals, np.concatenate(self._gains)

    def _start_segment(self, frequencies: HostArray, symbol_count: int) -> None:
        intervals = np.cumsum(frequencies, axis=1) - frequencies | frequencies << 16
        escapes = np.tile(intervals[0, -2:], self._tables.width // 2)
        intervals = np.where(frequencies > 0, intervals, escapes).ravel()
        # One gather fetches both.
        self._records = np.column_stack([intervals, self._tables.records >> 9]).astype(np.int32)

    def _code_gains(self, predicted: HostArray, span: slice) -> HostArray:
        levels = np.stack([self._records[:, 1].take(self._columns[span]), predicted])
        sums = levels.reshape(2, -1, self._scan.position_count).sum(axis=2) + (1 << LEVEL_BITS)
        gains = np.rint((sums[0] << GAIN_BITS) / np.maximum(sums[1], 1)).clip(1, 2 << GAIN_BITS)
        self._gains.append(gains.astype(np.int32))
        return self._gains[-1]

    def _code_symbols(self, table_indices: HostArray, span: slice) -> tuple[HostArray, HostArray]:
        table_indices *= self._tables.width
        table_indices += self._columns[span]
        records = self._records.take(table_indices, axis=0)
        self._intervals[span] = records[:, 0]
        return table_indices, records[:, 1].copy()


class _SequenceDecoder(_SequenceCoder):
    def run(self, decoder: SymbolDecoder, escaped: HostArray, gain_reader: BitReader) -> HostArray:
        """The low 16 bits of each symbol's record."""
        self._decoder, self._escaped, self._gain_reader = decoder, escaped, gain_reader
        self._records = np.empty(self._scan.symbol_count, np.uint16)
        self._run_model()
        return self._records

    def _start_segment(self, frequencies: HostArray, symbol_count: int) -> None:
        self._decoder.set_tables(frequencies, symbol_count)

    def _code_gains(self, predicted: HostArray, span: slice) -> HostArray:
        widths = np.full(len(predicted) // self._scan.position_count, GAIN_BITS + 1)
        bits = self._gain_reader.read_bits(int(widths.sum()))
        return unpack_fields(bits, widths).astype(np.int32) + 1

    def _code_symbols(self, table_indices: HostArray, span: slice) -> tuple[HostArray, HostArray]:
        symbols, token_count = self._decoder.decode(table_indices), self._tables.width - 2
        records = self._tables.records.take(symbols)
        tokens = records.astype(np.uint8)
        (indices,) = (tokens >= token_count).nonzero()
        if count := len(indices):
            replacements, self._escaped = self._escaped[:count], self._escaped[count:]
            if len(replacements) < count or replacements.max() >= token_count:
                raise_corrupt("an escaped token is missing or out of range")
            symbols[indices] += replacements.astype(np.intp) - tokens[indices]
            records[indices] = self._tables.records.take(symbols[indices])
        self._records[span] = records
        records >>= 9
        return symbols, records


def write_integers(
    writer: BitWriter,
    scan: Scan,
    values: HostArray,
    lane_count: int,
    *,
    smooth_positions: bool,
    unions: HostArray | None = None,
) -> None:
    """Write `values`, in coding order. `unions` is the parity of each one's trellis state."""
    if not scan.symbol_count:
        return
    tokens, raw_bits = split_integers(values)
    token_count = (int(tokens.max()) | 1) + 1
    tables = AdaptiveTables(token_count, unions is not None)
    first_levels = compute_levels(np.abs(values[: scan.position_count].astype(np.float64)))
    initial_level = -(-int(first_levels.mean()) >> LEVEL_BITS)
    predictor = LevelPredictor(scan, initial_level << LEVEL_BITS, smooth_positions)
    columns = tokens if unions is None else tokens + unions * np.uint16(tables.width)
    intervals, gains = _SequenceEncoder(scan, tables, predictor).run(columns)
    escaped = tokens[intervals.astype(np.uint16) >= (1 << PROBABILITY_BITS) - 2]
    writer.write_unsigned(token_count // 2 - 1, 3)
    writer.write_unsigned(initial_level, 2)
    writer.write_unsigned(len(escaped))
    writer.write_bytes(escaped.tobytes())
    payload_bits = np.zeros(lane_count * PAYLOAD_BITS, np.uint8)
    payload_bits[: len(raw_bits)] = raw_bits[: len(payload_bits)]
    writer.write_unsigned(lane_count - 1, 2)
    encode_symbols(
        writer, intervals, unpack_fields(payload_bits, np.full(lane_count, PAYLOAD_BITS))
    )
    writer.write_bits(pack_fields(gains - 1, np.full(len(gains), GAIN_BITS + 1)))
    writer.write_bits(raw_bits[len(payload_bits) :])


def read_integers(
    reader: BitReader, scan: Scan, *, smooth_positions: bool, use_trellis: bool = False
) -> tuple[HostArray, HostArray]:
    """The values and the unions that `write_integers` wrote."""
    if not scan.symbol_count:
        return np.zeros(0, np.int32), np.zeros(0, bool)
    token_count = 2 * reader.read_unsigned(3, TOKEN_COUNT // 2 - 1) + 2
    tables = AdaptiveTables(token_count, use_trellis)
    predictor = LevelPredictor(scan, reader.read_unsigned(2, 64) << LEVEL_BITS, smooth_positions)
    escaped = np.frombuffer(reader.read_bytes(reader.read_unsigned()), np.uint8)
    lane_count = reader.read_unsigned(2, _MAX_LANE_COUNT - 1) + 1
    # This bounds the time that a forged stream can take.
    if lane_count < choose_lane_count(scan.symbol_count, 0, 1 << 26):
        raise_corrupt(f"{lane_count} lanes are too few for {scan.symbol_count} symbols")
    decoder = SymbolDecoder(reader, lane_count, use_trellis)
    records = _SequenceDecoder(scan, tables, predictor).run(decoder, escaped, reader)
    tokens = records.astype(np.uint8)
    payload_bits = pack_fields(decoder.get_payloads(), np.full(lane_count, PAYLOAD_BITS))
    bit_count = count_raw_bits(tokens)
    other_bits = reader.read_bits(max(bit_count - len(payload_bits), 0))
    raw_bits = np.concatenate([payload_bits[:bit_count], other_bits])
    return join_integers(tokens, raw_bits), records & 256 > 0
