"""Formats of plain arrays, written here by their own libraries, and what all formats share."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tenfold

X = np.einsum("ir,jr,kr->ijk", *(np.random.default_rng(n).random((n, 2)) for n in (9, 8, 7)))
LIBRARIES = {
    "npy": "numpy", "npz": "numpy", "mat": "scipy", "safetensors": "safetensors", "h5": "h5py",
    "nc": "netCDF4", "zarr": "zarr", "tiff": "tifffile",
}  # fmt: skip


@pytest.fixture(params=LIBRARIES)
def suffix(request):
    pytest.importorskip(LIBRARIES[request.param])
    return request.param


def compress_and_load(command, source, options="--rtol 1e-6 --format tucker"):
    command(f"compress {source} -o m.npz {options}")
    return tenfold.load("m.npz").to_dense()


def test_compress_reads_what_restore_writes(command, suffix):
    np.save("x.npy", X)
    compress_and_load(command, "x.npy")
    for _ in range(2):
        command(f"restore m.npz -o y.{suffix}")
    np.testing.assert_allclose(compress_and_load(command, f"y.{suffix}"), X, atol=1e-6)


def test_unreadable_file_is_named(command, suffix):
    Path(f"x.{suffix}").write_bytes(b"not this kind of file" * 20)
    message = command(f"compress x.{suffix} -o m.npz --rank 1", fails=True)
    assert f"cannot read x.{suffix}" in message


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "h5", "nc"], indirect=True)
def test_failed_write_gives_one_line_and_no_file(tmp_path, suffix):
    factors = np.random.default_rng(0).random((3, 60, 3))
    tenfold.save(tmp_path / "m.npz", tenfold.Tucker(factors[:, :3], list(factors)))
    process = subprocess.run(
        [sys.executable, "-m", "tenfold", "restore", "m.npz", "-o", f"y.{suffix}"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000)),
    )
    assert (process.returncode, process.stderr.count("\n")) == (2, 1), process.stderr
    assert f"cannot write y.{suffix}" in process.stderr
    assert os.listdir(tmp_path) == ["m.npz"]


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "nc", "zarr"], indirect=True)
def test_restore_streams_within_memory_limit(command, suffix):
    factors = np.random.default_rng(0).random((3, 30, 2))
    tenfold.save("big.npz", model := tenfold.Tucker(factors[:2, :2], list(factors)))
    command(f"restore big.npz -o y.{suffix} --memory 200kB")
    np.testing.assert_allclose(compress_and_load(command, f"y.{suffix}"), model.to_dense())


def test_restore_keeps_other_arrays_of_container(command):
    np.savez("x.npz", a=X, b=2 * X)
    compress_and_load(command, "x.npz", "--key a --rank 2")
    assert "such as 'b'" in command("restore m.npz -o x.npz", fails=True)
    assert np.load("x.npz").files == ["a", "b"]


def test_array_that_is_read_whole_respects_memory_limit(command):
    np.savez("x.npz", np.ones((200, 200)))
    assert "320 kB exceeds" in command(
        "compress x.npz -o m.npz --rank 1 --memory 200kB", fails=True
    )


def test_matlab_version_5(command):
    contents = {"cube": X, "rate": 3.0, "axis": np.arange(9), "title": "text"}
    pytest.importorskip("scipy.io").savemat("x.mat", contents)
    np.testing.assert_allclose(compress_and_load(command, "x.mat"), X)


def test_matlab_version_7_3(command):
    pytest.importorskip("scipy.io")
    pairs = np.rec.fromarrays([X.T, 2 * X.T], names="real,imag")
    with pytest.importorskip("h5py").File("x.mat", "w", userblock_size=512) as file:
        file.create_dataset("cube", data=pairs).attrs["MATLAB_class"] = np.bytes_("double")
    with open("x.mat", "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    np.testing.assert_allclose(compress_and_load(command, "x.mat"), (1 + 2j) * X)


def test_safetensors_keys_and_bfloat16(command):
    weights = X.astype(pytest.importorskip("ml_dtypes").bfloat16, order="C")
    tensors = {"a.weight": weights, "b.weight": X[0].copy()}
    pytest.importorskip("safetensors.numpy").save_file(tensors, "w.safetensors")
    assert "a.weight (9, 8, 7)" in command("compress w.safetensors -o m.npz --rank 2", fails=True)
    report = command("compress w.safetensors -o m.npz --key a.weight --rank 9")
    assert report["raw_bytes"] == weights.nbytes
    np.testing.assert_allclose(tenfold.load("m.npz").to_dense(), weights.astype("f4"), atol=1e-5)
