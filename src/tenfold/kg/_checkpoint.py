"""A training run's state between two epochs, on disk."""

import hashlib
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._archive import FilePath, Header, read_archive, translate_read_errors, write_archive
from tenfold._backend import Array, HostArray, asarray_like, to_host

# Writes are at least this many seconds apart, and this many times the duration of one. Longer
# intervals cost less time, and lose more work when a run is killed.
_MIN_INTERVAL_SECONDS, _INTERVAL_FACTOR = 1.0, 30


def compute_digest(arrays: Iterable[HostArray]) -> str:
    """SHA-256 of the arrays, with integers as int64."""
    digest = hashlib.sha256()
    for index, array in enumerate(arrays):
        digest.update(b"|" * (index > 0))
        digest.update(np.ascontiguousarray(array, np.int64 if array.dtype.kind == "i" else None))
    return digest.hexdigest()


class Checkpoint:
    """A file that belongs to one run, which its `options` identify."""

    def __init__(self, path: FilePath, resume: bool) -> None:
        self._path, self._next_write_time = Path(path), 0.0
        self._contents: tuple[Header, dict[str, HostArray]] | None = None
        if not self._path.resolve().parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: no directory {self._path.parent}")
        if self._path.exists():
            contents = read_archive(path)
            if contents[0].get("kind") != "checkpoint":
                raise ValueError(f"{path} is not a checkpoint; choose another name")
            self._contents = contents if resume else None

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._next_write_time

    @property
    def has_unrecorded_split(self) -> bool:
        """Whether the run to resume predates the split by hash."""
        with translate_read_errors(self._path):
            return self._contents is not None and self._contents[0]["run"].get("random_split", True)

    def read(
        self, options: Mapping[str, Any], template: Array
    ) -> tuple[dict[str, Any], dict[str, Array]] | None:
        """The progress and the arrays of the run to resume, if there is one."""
        if self._contents is None:
            return None
        (header, arrays), self._contents = self._contents, None
        with translate_read_errors(self._path):
            stored, progress = header["run"], header["progress"]
            changed = [name for name, value in options.items() if stored.get(name, value) != value]
        if changed:
            raise ValueError(
                f"{self._path} is from a run with another {' and '.join(changed)}; "
                "repeat that run's options, or delete it"
            )
        return progress, {name: asarray_like(array, template) for name, array in arrays.items()}

    def write(
        self, options: Mapping[str, Any], progress: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> None:
        start_time = time.perf_counter()
        header = {"kind": "checkpoint", "run": options, "progress": progress}
        host_arrays = {name: to_host(array) for name, array in arrays.items()}
        write_archive(self._path, header, host_arrays, deflate=False)
        now = time.perf_counter()
        interval = max(_MIN_INTERVAL_SECONDS, _INTERVAL_FACTOR * (now - start_time))
        self._next_write_time = now + interval
