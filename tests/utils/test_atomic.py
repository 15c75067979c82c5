"""Atomic writes to paths that are not plain new files."""

import os
import stat

import pytest

from tenfold._utils.atomic import write_atomically


def test_pipe_receives_the_file_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    descriptor = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with write_atomically(pipe) as temporary_path:
        temporary_path.write_bytes(b"contents")
    assert os.read(descriptor, 100) == b"contents"
    os.close(descriptor)
    assert stat.S_ISFIFO(pipe.stat().st_mode)


def test_symbolic_link_and_permissions_are_kept(tmp_path):
    (target := tmp_path / "target").touch(0o640)
    (link := tmp_path / "link").symlink_to(target)
    with write_atomically(link) as temporary_path:
        temporary_path.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o640)


def test_directory_does_not_replace_file(tmp_path):
    (target := tmp_path / "x.zarr").write_text("old")
    with pytest.raises(NotADirectoryError), write_atomically(target) as temporary_path:
        temporary_path.mkdir()
    assert target.read_text() == "old"
