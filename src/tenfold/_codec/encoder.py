"""From an array and a bound to the encoded chunks of a stream."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tenfold._codec.bounds import Bound, distribute_rmse
from tenfold._codec.chunk import (
    WORKING_BYTES_PER_ENTRY,
    EncodedChunk,
    encode_chunk,
    estimate_working_bytes,
)
from tenfold._codec.container import MAX_CHUNK_ENTRIES, Header, iter_stream_parts, split_shape
from tenfold._codec.execution import ChunkRunner
from tenfold._codec.source import ChunkSource
from tenfold._codec.statistics import ErrorStatistics, Summary, summarize_values
from tenfold._utils.memory import parse_memory_limit
from tenfold._utils.validation import is_sequence, validate_integer

# Larger chunks compress a little better; smaller ones take less memory and finer regions.
_DEFAULT_CHUNK_ENTRIES = 4_500_000
# The search for a ratio ends when the size is this fraction of the limit, or after so many passes.
_MIN_SIZE_FRACTION, _MAX_SEARCH_PASSES = 0.985, 14


def choose_chunk_shape(
    shape: Sequence[int], memory: Any = None, storage_chunks: Sequence[int] | None = None
) -> tuple[int, ...]:
    """The default chunk shape, with which two threads stay within `memory`."""
    max_entries = _DEFAULT_CHUNK_ENTRIES
    if memory is not None:
        limit = parse_memory_limit(memory) // 2
        max_entries = bisect.bisect(range(1, max_entries + 1), limit, key=estimate_working_bytes)
    return split_shape(shape, max_entries, storage_chunks)


def validate_chunks(chunks: Any, shape: Sequence[int]) -> tuple[int, ...]:
    if not is_sequence(chunks) or len(chunks) != len(shape):
        raise ValueError(f"chunks must give {len(shape)} sizes, one for each mode, not {chunks!r}")
    sizes = (validate_integer("each size in chunks", size) for size in chunks)
    result = tuple(min(size, max(length, 1)) for size, length in zip(sizes, shape, strict=True))
    if math.prod(result) > MAX_CHUNK_ENTRIES:
        raise ValueError(f"chunks must have at most {MAX_CHUNK_ENTRIES} entries, not {result}")
    return result


class StreamEncoder:
    """Encodes one array. `statistics` covers the parts that `iter_parts` has yielded."""

    def __init__(
        self,
        x: Any,
        bound: Bound,
        runner: ChunkRunner,
        chunks: Any = None,
        metadata: bytes = b"",
        measure: bool = True,
    ) -> None:
        source = self._source = ChunkSource(x)
        if chunks is None:
            chunks = choose_chunk_shape(source.shape, runner.memory_limit, source.storage_chunks)
        chunks = validate_chunks(chunks, source.shape)
        self.header = Header(source.shape, source.dtype, chunks, bound, metadata)
        self._regions = self.header.list_regions()
        self._runner, self._measure = runner, measure or bound.kind == "ratio"
        self.statistics = ErrorStatistics(nbytes=self.header.overhead_nbytes)

    def _map_chunks[Result](
        self, function: Callable[[Any], Result], label: str
    ) -> Iterator[Result]:
        return self._source.map_regions(function, self._regions, self._runner, label)

    def summarize_chunks(self) -> list[Summary]:
        return list(self._map_chunks(summarize_values, "reading"))

    def _encode_chunks(self, bound: Bound) -> Iterator[EncodedChunk]:
        template, measure = self._source.template, self._measure
        function = partial(encode_chunk, bound=bound, template=template, measure=measure)
        return self._map_chunks(function, "encoding")

    def iter_chunks(self) -> Iterable[EncodedChunk]:
        """The chunks in the order of the stream; together they meet the bound."""
        bound = self.header.bound
        if bound.kind == "ratio":
            return self._meet_ratio(bound.value)
        if bound.kind != "atol" and (bound.kind != "rmse" or len(self._regions) > 1):
            summaries = self.summarize_chunks()
            rmse = bound.to_absolute(sum(summaries, Summary())).value
            bound = Bound("rmse", distribute_rmse(rmse, summaries))
        return self._encode_chunks(bound)

    def _meet_ratio(self, ratio: float) -> Iterable[EncodedChunk]:
        """Search for the smallest RMSE, common to all chunks, that meets the ratio."""
        source, overhead = self._source, self.header.overhead_nbytes
        entry_count = math.prod(source.shape)
        raw_nbytes = entry_count * source.itemsize
        max_nbytes = math.floor(raw_nbytes / ratio)
        data = sum(self.summarize_chunks(), Summary())
        # A result is kept for reuse if it is small beside the memory of the work on one chunk.
        is_kept = max_nbytes <= WORKING_BYTES_PER_ENTRY * math.prod(self.header.chunks) / 8
        kept: list[EncodedChunk] = []
        search = _SizeSearch(max_nbytes, max(data.count, 1), data.std)
        while (rmse := search.propose_rmse()) is not None:
            chunks, merged_statistics = [], ErrorStatistics(nbytes=overhead)
            for chunk in self._encode_chunks(Bound("rmse", rmse)):
                merged_statistics += chunk.statistics
                if is_kept and merged_statistics.nbytes <= max_nbytes:
                    chunks.append(chunk)
            if search.record(rmse, merged_statistics):
                kept = chunks
        if search.best_rmse is None:
            raise ValueError(
                f"ratio={ratio:g} cannot be reached: the smallest stream has {search.min_nbytes} "
                f"bytes, a ratio of {math.floor(100 * raw_nbytes / search.min_nbytes) / 100:g}"
            )
        return kept if is_kept else self._encode_chunks(Bound("rmse", search.best_rmse))

    def iter_parts(self) -> Iterator[bytes]:
        source = self._source

        def record_chunk(chunk: EncodedChunk) -> bytes:
            raw_nbytes = chunk.statistics.raw_nbytes // source.dtype.itemsize * source.itemsize
            self.statistics += replace(chunk.statistics, raw_nbytes=raw_nbytes)
            return chunk.data

        return iter_stream_parts(self.header, map(record_chunk, self.iter_chunks()))


class _SizeSearch:
    """A safeguarded secant search on log(size) as a function of log2(RMSE / deviation)."""

    # From the lower limit on, every chunk is lossless; from the upper limit on, a constant.
    _LOSSLESS, _CONSTANT = -64.0, 16.0

    def __init__(self, max_nbytes: int, entry_count: int, std: float) -> None:
        self._max_nbytes, self._entry_count, self._std = max_nbytes, entry_count, std or 1.0
        self._target = max(max_nbytes * (1 + _MIN_SIZE_FRACTION) / 2, 1)
        self._points: list[tuple[float, int]] = []
        self._low, self._high = -math.inf, math.inf
        self._level, self._is_done, self._best_error = 0.0, False, math.inf
        self.best_rmse: float | None = None

    @property
    def min_nbytes(self) -> int:
        return min(size for _, size in self._points)

    def propose_rmse(self) -> float | None:
        """The next bound to try, or None at the end."""
        is_exhausted = len(self._points) >= _MAX_SEARCH_PASSES or self._high - self._low < 0.002
        if self._is_done or self._low >= self._CONSTANT or self._high <= self._LOSSLESS:
            return None
        if is_exhausted and self.best_rmse is not None:
            return None
        level = self._CONSTANT if is_exhausted else self._extrapolate()
        if not self._low < level < self._high:
            level = (max(self._low, self._high - 8) + min(self._high, self._low + 8)) / 2
        self._level = min(max(level, self._LOSSLESS), self._CONSTANT)
        return 0.0 if self._level == self._LOSSLESS else min(self._std * 2**self._level, 1.7e308)

    def _extrapolate(self) -> float:
        if not self._points:
            return -4 - 8 * self._target / self._entry_count
        level, size = self._points[-1]
        # Halving the error costs at most one bit an entry, and at most about triples the size.
        slope = -min(self._entry_count / 8 / size, 1.2)
        if len(self._points) > 1:
            previous_level, previous_size = self._points[-2]
            slope = min(math.log(size / previous_size) / (level - previous_level), slope / 8)
        return level + math.log(self._target / size) / slope

    def record(self, rmse: float, result: ErrorStatistics) -> bool:
        """Take the result of the proposed bound, and tell whether it is the best so far."""
        self._points.append((self._level, result.nbytes))
        if result.nbytes > self._max_nbytes:
            self._low = self._level
            return False
        self._high = self._level
        self._is_done = (
            not result.max_error or result.nbytes >= _MIN_SIZE_FRACTION * self._max_nbytes
        )
        is_best = result.rmse <= self._best_error
        if is_best:
            self._best_error, self.best_rmse = result.rmse, rmse
        return is_best
