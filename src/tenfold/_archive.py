"""A JSON header and named arrays in one .npz file."""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._utils.atomic import write_atomically
from tenfold._utils.memory import check_memory_available

type FilePath = str | os.PathLike[str]
type Header = dict[str, Any]

FORMAT = "tenfold"
VERSION = 1
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# Deflate cannot expand its input more than this many times.
_MAX_EXPANSION = 1032
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError, OSError)


def write_archive_stream(
    stream: IO[bytes], header: Header, arrays: Mapping[str, HostArray], deflate: bool
) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, **header}, separators=(",", ":"))
    save = np.savez_compressed if deflate else np.savez
    save(stream, header=np.array(text), **arrays)  # type: ignore[arg-type]


def write_archive(
    path: FilePath, header: Header, arrays: Mapping[str, HostArray], deflate: bool
) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        write_archive_stream(stream, header, arrays, deflate)


def read_archive(path: FilePath) -> tuple[Header, dict[str, HostArray]]:
    with open(path, "rb") as stream:
        return read_archive_stream(stream, path)


def read_archive_stream(stream: IO[bytes], path: FilePath) -> tuple[Header, dict[str, HostArray]]:
    """Read a seekable stream; `path` names it in messages."""
    if not (head := stream.read(3)).startswith(b"PK"):
        hint = "; tenfold.decode() reads it" if head == b"TFZ" else ""
        raise ValueError(f"{path} is not a tenfold model file: it is not an .npz archive{hint}")
    try:
        with zipfile.ZipFile(stream) as archive:
            return _read_members(archive, stream.seek(0, os.SEEK_END), path)
    except _ZIP_ERRORS as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}") from error


@contextmanager
def translate_read_errors(path: FilePath) -> Iterator[None]:
    """Report inconsistent contents as a corrupt file."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is corrupt: it lacks {error}") from error
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise ValueError(f"{path} is corrupt: {error}") from error


def _read_members(
    archive: zipfile.ZipFile, file_size: int, path: FilePath
) -> tuple[Header, dict[str, HostArray]]:
    members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
    if "header" not in members:
        raise ValueError(f"{path} is not a tenfold model file: it has no header")
    # zipfile's other decompressors raise errors of their own, and can expand more than deflate.
    if any(info.compress_type not in _COMPRESSION_METHODS for info in members.values()):
        raise zipfile.BadZipFile("some of its arrays are neither stored nor deflated")
    declared_size = sum(info.file_size for info in members.values())
    if declared_size > _MAX_EXPANSION * file_size:
        raise zipfile.BadZipFile(f"its {file_size} bytes cannot hold the {declared_size} declared")
    check_memory_available(f"the contents of {path}", declared_size)
    header = _parse_header(_read_array(archive, members.pop("header")), path)
    return header, {name: _read_array(archive, info) for name, info in members.items()}


def read_array_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape and dtype of the .npy file that begins at the stream's position."""
    npy = np.lib.format
    is_version_1 = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)[::2]


def _read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> HostArray:
    """Read one member, once its declared shape is known to match its size."""
    with archive.open(info) as member:
        try:
            shape, dtype = read_array_header(member)
            data_size = info.file_size - member.tell()
            if math.prod(shape) * dtype.itemsize != data_size and not dtype.hasobject:
                raise ValueError(f"shape {shape} does not match its {info.file_size} bytes")
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)
        except (ValueError, SyntaxError) as error:
            raise zipfile.BadZipFile(f"{info.filename}: {error}") from error


def _parse_header(text: HostArray, path: FilePath) -> Header:
    try:
        header = json.loads(str(text))
    except ValueError:
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(f"{path} is not a tenfold model file: its header is another program's")
    version = header.get("version")
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{path} is corrupt: its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer tenfold; "
            f"this one reads up to version {VERSION}, so upgrade it"
        )
    return header
