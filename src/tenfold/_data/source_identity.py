"""The proof that a worker reads the same data as the client.

A missing Zarr chunk or a file of the same name reads without an error, so a worker compares the
size and timestamps of every file that the source names with the client's. If these differ, as
between copies, it compares the checksum of each region instead. It always compares a few entries.
"""

import hashlib
import io
import os
import pickle
import socket
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from tenfold._backend import HostArray
from tenfold._data.memory_maps import release_pages
from tenfold._data.source import Region, TensorSource, format_region
from tenfold._utils.optional import import_optional

_ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")
# Each probe is a corner of a region, this long in each mode. Only one chunk is read for it.
_PROBE_SIDE = 4
# A function's values may differ by this fraction between the mathematical libraries of two hosts.
_PROBE_RTOL = 1e-5
# The fits whose files this process has compared with the client's.
_VERIFIED_TOKENS: set[str] = set()


class FileMetadataError(OSError):
    """A worker's files may be copies of the client's, so only checksums can compare them."""


@dataclass(frozen=True)
class PickledSource:
    """A source with the client's evidence of its contents."""

    payload: bytes
    token: str
    paths: tuple[str, ...]
    # None if a file has changed since the client may have opened it.
    file_digest: bytes | None
    probes: Sequence[tuple[Region, HostArray]]

    @classmethod
    def from_source(cls, source: TensorSource, regions: Sequence[Region]) -> "PickledSource":
        names: set[str] = set()

        def record_name(_: Any, value: Any) -> None:
            if isinstance(value, str | os.PathLike):
                names.add(os.fspath(value))

        # The pickler visits every object, and so finds paths inside any library's wrappers.
        base = import_optional("cloudpickle", "dask").Pickler
        type("PathRecorder", (base,), {"persistent_id": record_name})(buffer := io.BytesIO()).dump(
            source
        )
        paths = tuple(sorted(filter(_is_data_path, names)))
        start_time = psutil.Process().create_time()
        is_settled = all(os.path.isdir(p) or os.path.getctime(p) < start_time for p in paths)
        probes = []
        # Data that only the workers can reach has no other version to be compared with.
        with suppress(OSError):
            for region in {regions[0], regions[len(regions) // 2], regions[-1]}:
                corner = tuple(slice(s.start, min(s.start + _PROBE_SIDE, s.stop)) for s in region)
                probes.append((corner, np.array(source.read_region(corner))))
        digest = _compute_file_digest(paths) if is_settled else None
        return cls(buffer.getvalue(), uuid.uuid4().hex, paths, digest, probes)

    def iter_verified_regions(
        self, regions: Sequence[Region], checksums: Sequence[int] | None
    ) -> Iterator[tuple[Region, HostArray]]:
        """On a worker: each region with its values, or OSError if they are not the client's."""
        try:
            source: TensorSource = pickle.loads(self.payload)
        except (OSError, ValueError, KeyError) as error:
            raise self._create_error(f"opening it fails with {error!r}") from error
        if self.token not in _VERIFIED_TOKENS:
            for region, expected in self.probes:
                tolerance = _PROBE_RTOL * np.abs(expected[np.isfinite(expected)]).max(initial=0)
                actual = source.read_region(region)
                if not np.allclose(actual, expected, 0, tolerance, equal_nan=True):
                    raise self._create_error(f"the values in {format_region(region)} differ")
            if checksums is None and _compute_file_digest(self.paths) != self.file_digest:
                raise FileMetadataError
            _VERIFIED_TOKENS.add(self.token)
        for index, region in enumerate(regions):
            values = source.read_region(region)
            if checksums is not None and compute_checksum(values) != checksums[index]:
                raise self._create_error(f"the values in {format_region(region)} differ")
            yield region, values
            del values
            release_pages(source.array)

    def _create_error(self, reason: str) -> OSError:
        return OSError(
            f"a Dask worker on {socket.gethostname()} in {os.getcwd()} does not see the client's "
            f"data: {reason}. Every worker needs the same files at the same absolute path"
            + (f" ({', '.join(self.paths[:3])})" if self.paths else "")
        )


def compute_checksum(values: HostArray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)


def _is_data_path(name: str) -> bool:
    return os.path.isfile(name) or any(
        os.path.isfile(os.path.join(name, entry)) for entry in _ZARR_METADATA_NAMES if name
    )


def _compute_file_digest(paths: Sequence[str]) -> bytes:
    """A copy of a file never has the original's change time."""
    digest = hashlib.sha256()
    for path in paths:
        walk = os.walk(path, followlinks=True)
        nested = (os.path.join(directory, name) for directory, _, names in walk for name in names)
        for file in filter(os.path.isfile, [path, *sorted(nested)]):
            status = os.stat(file)
            digest.update(
                f"{file!a}{status.st_size, status.st_mtime_ns, status.st_ctime_ns}".encode()
            )
    return digest.digest()
