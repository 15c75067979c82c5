"""Writes that either finish or leave the previous file unchanged."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def is_special_file(path: Path) -> bool:
    """Whether `path` is a pipe, device or socket, which a rename would destroy."""
    return path.exists() and not path.is_file() and not path.is_dir()


def check_writable(path: Path) -> None:
    """Raise OSError if `path` is write-protected, or its directory is missing or protected."""
    directory = path.resolve().parent
    if not is_special_file(path) and not directory.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {path.parent}")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is write-protected")
    if not is_special_file(path) and not os.access(directory, os.W_OK):
        raise PermissionError(f"cannot write {path}: directory {directory} is write-protected")


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path of the same name; move it over `path` if the block succeeds.

    A symbolic link is followed. A pipe or device receives a copy of the finished file.
    """
    check_writable(path := Path(path))
    target, is_special = path.resolve(), is_special_file(path)
    parent = None if is_special else target.parent
    with tempfile.TemporaryDirectory(dir=parent, prefix=".tenfold-") as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        if temporary_path.is_dir():
            _replace_directory(temporary_path, target)
        elif target.is_dir():
            raise IsADirectoryError(f"cannot write {path}: it is a directory")
        elif is_special:
            with temporary_path.open("rb") as source, path.open("wb") as destination:
                shutil.copyfileobj(source, destination)
        else:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)


def _replace_directory(source: Path, target: Path) -> None:
    # No system call renames over a directory that is not empty.
    backup = source.with_name(source.name + ".previous")
    if target.exists():
        if not target.is_dir():
            raise NotADirectoryError(f"cannot write the directory {target}: it is a file")
        shutil.copymode(target, source)
        target.rename(backup)
    try:
        source.rename(target)
    except BaseException:
        if backup.exists():
            backup.rename(target)
        raise
