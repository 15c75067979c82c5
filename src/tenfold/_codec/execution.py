"""Running a function on every chunk, on threads or a Dask cluster, within limits."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tenfold._codec.chunk import estimate_working_bytes
from tenfold._utils.memory import format_bytes, parse_memory_limit
from tenfold._utils.validation import validate_number

# NumPy holds the interpreter lock between its calls, so further threads gain little. Each
# thread gets two cores, since its matrix products are threaded too.
_MAX_THREAD_COUNT, _CORES_PER_THREAD = 4, 2


class ChunkRunner:
    """Holds one call's limits. Its clock starts when it is created."""

    def __init__(
        self, memory: Any = None, max_time: float | None = None, progress: bool = False
    ) -> None:
        self.memory_limit = None if memory is None else parse_memory_limit(memory)
        if max_time is not None:
            max_time = validate_number("max_time", max_time, zero=True, infinite=True)
        self._max_time = None if max_time == float("inf") else max_time
        self._progress, self._start_time = progress, time.perf_counter()

    def count_threads(self, chunk_entries: int) -> int:
        """As many as the cores allow, and as have memory for a chunk each."""
        chunk_bytes = estimate_working_bytes(chunk_entries)
        limit = self.memory_limit or max(parse_memory_limit(None), chunk_bytes)
        if chunk_bytes > limit:
            raise ValueError(
                f"memory is {format_bytes(limit)}, but a chunk of {chunk_entries} entries needs "
                f"{format_bytes(chunk_bytes)}"
            )
        core_limit = max((os.cpu_count() or 1) // _CORES_PER_THREAD, 1)
        return min(core_limit, _MAX_THREAD_COUNT, limit // chunk_bytes)

    def map_on_threads[Result](
        self,
        function: Callable[[Any], Result],
        items: Iterable[Any],
        count: int,
        chunk_entries: int,
        label: str,
        max_thread_count: int = _MAX_THREAD_COUNT,
    ) -> Iterator[Result]:
        """Results in order. Only this thread advances `items`, as file libraries require."""
        thread_count = min(self.count_threads(chunk_entries), count, max_thread_count)
        if thread_count <= 1 and self._max_time is None:
            yield from self._show_progress(map(function, items), count, label)
            return
        pool = ThreadPoolExecutor(max(thread_count, 1))
        try:
            futures = (pool.submit(function, item) for item in items)
            yield from self.collect_results(futures, count, thread_count + 1, label)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def collect_results(
        self, futures: Iterator[Any], count: int, window: int, label: str
    ) -> Iterator[Any]:
        """The results of `futures`, of which at most `window` are created ahead of their turn."""
        return self._show_progress(self._wait_in_order(futures, count, window), count, label)

    def _wait_in_order(self, futures: Iterator[Any], count: int, window: int) -> Iterator[Any]:
        pending: deque[Any] = deque()
        pass_start_time = time.perf_counter()
        for done_count in range(count):
            while len(pending) < min(window, count - done_count):
                pending.append(next(futures))
            timeout = None
            if self._max_time is not None:
                timeout = self._start_time + self._max_time - time.perf_counter()
            try:
                if timeout is not None and timeout <= 0:
                    raise TimeoutError
                result = pending.popleft().result(timeout)
            except TimeoutError:
                if timeout is None:
                    raise
                now = time.perf_counter()
                remaining = (now - pass_start_time) * (count / max(done_count, 1) - 1)
                raise TimeoutError(
                    f"max_time={self._max_time:g} s passed after {done_count} of {count} chunks; "
                    f"this needs at least {now - self._start_time + remaining:.3g} s"
                ) from None
            yield result

    def _show_progress(self, results: Iterator[Any], count: int, label: str) -> Iterator[Any]:
        if not self._progress:
            return results
        from tqdm import tqdm

        return iter(tqdm(results, desc=label, total=count, unit="chunk", leave=False))
