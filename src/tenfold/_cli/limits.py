"""The limits on memory and time, and the progress bar, of commands that stream data."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from tenfold._cli.report import is_interactive
from tenfold._utils.memory import parse_memory_limit
from tenfold._utils.validation import validate_number

# Bytes of `--memory` that are left to the interpreter, the libraries and their caches.
_RESERVED_BYTES = 250_000_000
# A limit up to this size cannot include the interpreter, so it applies to arrays alone.
_MIN_SHARED_LIMIT = 16_000_000


def get_working_memory(arguments: Namespace) -> int:
    """Return the bytes of `--memory` that arrays may take."""
    memory = parse_memory_limit(arguments.memory)
    return max(memory - _RESERVED_BYTES, memory // 2, min(memory, _MIN_SHARED_LIMIT))


def compute_required_limit(working_bytes: int) -> int:
    """The inverse of `get_working_memory`."""
    is_small = working_bytes <= _MIN_SHARED_LIMIT
    return working_bytes + (0 if is_small else min(working_bytes, _RESERVED_BYTES))


@contextmanager
def track_progress(total_bytes: int, max_time: float | None) -> Iterator[Callable[[int], Any]]:
    """Yield a function that advances a progress bar by bytes, and enforces `max_time`."""
    start_time = time.monotonic()
    if max_time is not None:
        validate_number("--max-time", max_time, zero=True, infinite=True)
    processed_bytes = 0

    def advance(byte_count: int) -> None:
        nonlocal processed_bytes
        processed_bytes += byte_count
        bar.update(byte_count)
        elapsed = time.monotonic() - start_time
        if max_time is not None and elapsed > max_time and processed_bytes < total_bytes:
            estimate = elapsed * total_bytes / max(processed_bytes, 1)
            raise TimeoutError(f"--max-time {max_time:g} passed; this needs about {estimate:.3g} s")

    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False}
    with tqdm(total=total_bytes, disable=not is_interactive(), **options) as bar:
        yield advance
