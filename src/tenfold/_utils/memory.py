"""Limits on memory, and refusing a result that cannot fit before any is spent on it."""

import re
from pathlib import Path
from typing import Any

import psutil

from tenfold._utils.validation import validate_number

# A smaller limit is more likely a number without its unit.
_MIN_MEMORY_LIMIT = 100_000
# Smaller allocations skip the system call that reads the installed memory.
_MIN_CHECKED_BYTES = 1 << 28


def parse_memory_limit(memory: Any) -> int:
    """Bytes, from a number or text such as "1GB" or "512 MiB". None takes half of what is free."""
    if memory is None:
        return _get_available_bytes() // 2
    if isinstance(memory, str):
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i)?)?b?", memory.strip().lower())
        if match is None:
            raise ValueError(f"memory must be bytes, or a size such as '1GB', not {memory!r}")
        count, prefix, binary = match.groups()
        memory = float(count) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    if (limit := int(validate_number("memory", memory))) < _MIN_MEMORY_LIMIT:
        raise ValueError(
            f"memory must be at least 100kB, not {limit} bytes; give a unit, as in 8GB"
        )
    return limit


def _get_available_bytes() -> int:
    # In a container, the system's figures are those of the whole machine.
    paths = (
        Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")
    )
    limits = [path.read_text().strip() for path in paths if path.exists()]
    return min([psutil.virtual_memory().available, *map(int, filter(str.isdigit, limits))])


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


def check_unstreamed_size(description: str, byte_count: int, memory: Any) -> None:
    """Raise MemoryError if `memory` is given and too small for data that cannot be streamed."""
    if memory is not None and byte_count > parse_memory_limit(memory):
        raise MemoryError(
            f"memory={memory!r} is too small: {description} cannot be streamed, "
            f"and its fit needs about {format_bytes(byte_count)}"
        )


def check_memory_available(description: str, nbytes: int, on_accelerator: bool = False) -> None:
    """Raise MemoryError if `nbytes` exceed the host's memory. A GPU reports its own shortage."""
    is_checked = nbytes >= _MIN_CHECKED_BYTES and not on_accelerator
    if is_checked and nbytes > (installed := psutil.virtual_memory().total):
        raise MemoryError(
            f"{description} would take {format_bytes(nbytes)}, "
            f"and this machine has {format_bytes(installed)} of memory"
        )
