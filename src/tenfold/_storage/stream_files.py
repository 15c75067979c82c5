"""Files of the codec's streams. A .tfz file is one stream, with metadata in its header."""

import io
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np

from tenfold._archive import read_archive_stream, translate_read_errors, write_archive_stream
from tenfold._backend import HostArray
from tenfold._codec.container import MAGIC
from tenfold._codec.encoded_array import EncodedArray
from tenfold._data.source import Region
from tenfold._datafiles import open_dataset, translate_library_errors
from tenfold._datafiles.blocks import LazyArray
from tenfold._datafiles.dataset import Dataset
from tenfold._datafiles.metadata import ArrayMetadata
from tenfold._storage.metadata import deserialize_metadata, serialize_metadata


def open_store(path: Path) -> AbstractContextManager[Dataset]:
    # This registers the Zarr codec where tenfold runs from a source tree, without entry points.
    import_module("tenfold.codecs")
    return open_dataset(path)


def is_stream_file(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(len(MAGIC))
    return head == MAGIC or (path.suffix.lower() == ".tfz" and not head.startswith(b"PK"))


def encode_metadata(metadata: ArrayMetadata) -> bytes:
    """Return an archive as in model files, or nothing for an array without metadata."""
    if not (metadata.name or metadata.dims or metadata.attrs or metadata.encoding):
        return b""
    write_archive_stream(stream := io.BytesIO(), *serialize_metadata(metadata), deflate=True)
    return stream.getvalue()


def open_stream_file(path: Path) -> tuple[LazyArray, ArrayMetadata]:
    """Return the values, with NaN at masked entries, and the metadata, with the bound."""
    guard = translate_library_errors(f"read {path}", ValueError)
    stream = guard(EncodedArray)(path)
    dtype = stream.dtype
    if stream.is_masked and dtype.kind != "f":
        dtype = np.dtype(np.float64)

    def read(region: Region) -> HostArray:
        block = stream[region].astype(dtype, copy=False)
        return np.ma.filled(block, np.nan) if np.ma.isMaskedArray(block) else block

    metadata = ArrayMetadata(stream.dtype.name)
    # `encode_to` accepts any bytes as metadata; only the command's are an archive.
    if stream.metadata.startswith(b"PK"):
        header, arrays = read_archive_stream(io.BytesIO(stream.metadata), path)
        with translate_read_errors(path):
            metadata = deserialize_metadata(header, arrays)
    metadata = replace(metadata, encoding=metadata.encoding | {"bound": stream.bound})
    return LazyArray(stream.shape, dtype, guard(read), stream.chunks), metadata
