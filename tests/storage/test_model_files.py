"""Saving and loading, and corrupt or foreign files."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import compute_full_tensor, make_random_ring, make_random_tucker, models

import tenfold

FIXTURES = Path(__file__).with_name("version1")
TUCKER = make_random_tucker((6, 5, 6), (2, None, 2), [(0, 2)])


def rewrite_archive(path, header=(), **arrays):
    with np.load(path) as archive:
        contents = dict(archive)
    contents["header"] = json.dumps(json.loads(str(contents["header"])) | dict(header))
    np.savez(path, **{k: v for k, v in (contents | arrays).items() if v is not None})


@given(model=models())
def test_model_is_loaded_bit_for_bit(backend, tmp_path, model):
    tenfold.save(tmp_path / "model", backend.model(model))
    loaded = tenfold.load(tmp_path / "model", xp=backend.xp, device=backend.device)
    assert repr(loaded) == repr(model)
    backend.host(loaded.to_dense(), model.dtype)
    np.testing.assert_array_equal(compute_full_tensor(loaded), compute_full_tensor(model))


def test_numpy_alone_opens_the_file(tmp_path):
    tenfold.save(tmp_path / "m.npz", TUCKER)
    with np.load(tmp_path / "m.npz", allow_pickle=False) as archive:
        header = json.loads(str(archive["header"]))
        assert (header["kind"], header["version"]) == ("tucker", 1)
        assert sorted(archive.files) == ["core", "factor0", "header"]


@pytest.mark.parametrize("name", ["tucker", "ring", "command"])
def test_version_1_files_open(name):
    expected = np.load(FIXTURES / "expected.npz")[name]
    np.testing.assert_allclose(
        compute_full_tensor(tenfold.load(FIXTURES / f"{name}.npz")), expected, rtol=1e-6
    )


def test_a_version_1_link_model_opens():
    model = tenfold.load(FIXTURES / "links.npz")
    scores = model.score_tails(["Zoë", "person 1"], ["lives in", "likes"])
    np.testing.assert_allclose(scores, np.load(FIXTURES / "expected.npz")["links"], atol=1e-5)
    assert (len(model.facts), model.irreflexive) == (31, ("likes", "lives in"))


def test_a_version_1_network_opens(backend, torch):
    nn = torch.nn
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3), nn.Flatten()
    model = tenfold.nn.load(FIXTURES / "network.npz", nn.Sequential(*layers, nn.Linear(16, 16)))
    result = model.eval()(torch.linspace(-1, 1, 72).reshape(1, 2, 6, 6)).detach()
    np.testing.assert_allclose(result, np.load(FIXTURES / "expected.npz")["network"], atol=1e-5)


@pytest.mark.parametrize(
    ("header", "arrays", "expected_message"),
    [
        ({"version": 99}, {}, "newer tenfold"),
        ({"format": "other"}, {}, "not a tenfold model"),
        ({"kind": "tree"}, {}, "unknown kind"),
        ({"shape": [6, 5, 7]}, {}, "corrupt"),
        ({"groups": [[0, 9]]}, {}, "corrupt"),
        ({}, {"core": None}, "lacks 'core'"),
        ({}, {"core": np.full((2, 5, 2), np.nan)}, "NaN"),
        ({}, {"core": np.array([print], dtype=object)}, "corrupt"),
    ],
)
def test_invalid_contents_are_named(tmp_path, header, arrays, expected_message):
    tenfold.save(path := tmp_path / "m.npz", TUCKER)
    rewrite_archive(path, header, **arrays)
    with pytest.raises(ValueError, match=expected_message):
        tenfold.load(path)


def test_foreign_files_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(3))
    np.save(tmp_path / "b.npy", np.ones(3))
    (tmp_path / "c").touch()
    for name in ("a.npz", "b.npy", "c"):
        with pytest.raises(ValueError, match="not a tenfold model"):
            tenfold.load(tmp_path / name)


@pytest.mark.parametrize("name", ["tucker", "ring", "command"])
@given(data=st.data())
def test_corruption_is_refused_or_harmless(tmp_path, name, data):
    contents = (FIXTURES / f"{name}.npz").read_bytes()
    index = data.draw(st.integers(0, len(contents) - 1))
    patch = data.draw(st.binary(min_size=1, max_size=4))
    expected = compute_full_tensor(tenfold.load(FIXTURES / f"{name}.npz"))
    for corrupt_contents in (
        contents[:index],
        contents[:index] + patch + contents[index + len(patch) :],
    ):
        (path := tmp_path / "m.npz").write_bytes(corrupt_contents)
        try:
            outcome = compute_full_tensor(tenfold.load(path))
        except ValueError as error:
            outcome = str(error)
        assert "m.npz" in outcome if isinstance(outcome, str) else (outcome == expected).all()


def test_oversized_header_is_refused_before_allocation(tmp_path):
    tenfold.save(path := tmp_path / "m.npz", TUCKER)
    rewrite_archive(path, core=None)
    declaration = {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 3}
    np.lib.format.write_array_header_1_0(member := io.BytesIO(), declaration)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("core.npy", member.getvalue())
    with pytest.raises(ValueError, match="does not match"):
        tenfold.load(path)


@pytest.mark.parametrize("method", ["BZIP2", "LZMA", "ZSTANDARD"])
def test_other_compression_than_deflate_is_refused(tmp_path, method):
    path = tmp_path / "m.npz"
    with (
        zipfile.ZipFile(FIXTURES / "tucker.npz") as old,
        zipfile.ZipFile(path, "w", getattr(zipfile, f"ZIP_{method}")) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(ValueError, match=r"m\.npz .* neither stored nor deflated"):
        tenfold.load(path)


def test_a_failed_write_keeps_the_previous_file(tmp_path, monkeypatch):
    tenfold.save(path := tmp_path / "m.npz", TUCKER)
    before = path.read_bytes()

    def raise_disk_full(stream, **arrays):
        stream.write(b"PK half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        tenfold.save(path, make_random_ring((3, 3, 3), 2))
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_killed_write_keeps_the_previous_file(tmp_path):
    tenfold.save(path := tmp_path / "m.npz", TUCKER)
    before = path.read_bytes()
    program = (
        "import os, sys, numpy, tenfold\n"
        "model = 2 * tenfold.load(sys.argv[1])\n"
        "numpy.lib.format.write_array = lambda *a, **k: os._exit(9)\n"
        "tenfold.save(sys.argv[1], model)"
    )
    assert subprocess.run([sys.executable, "-c", program, path], check=False).returncode == 9
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("line", "output", "writer"),
    [
        ("compress x.npy --rank 1 -o", "old.npz", "numpy.lib.format.write_array"),
        ("compress x.npy --rank 1 -o new.npz --plot", "old.png", "PIL.ImageFile._save"),
        ("restore m.npz -o", "old.npy", "numpy.memmap.flush"),
        ("restore m.npz -o", "old.h5", "h5py.Dataset.__setitem__"),
        ("restore m.npz -o", "old.zarr", "zarr.Array.__setitem__"),
    ],
)
def test_a_killed_command_keeps_the_previous_output(command, line, output, writer):
    pytest.importorskip(writer.partition(".")[0])
    np.save("x.npy", compute_full_tensor(TUCKER))
    tenfold.save("m.npz", TUCKER)
    command(f"{line} {output}")

    def read_outputs():
        paths = [Path(output), *Path(output).rglob("*")]
        return {
            path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths if path.is_file()
        }

    before = read_outputs()
    program = (
        "import os, sys, unittest.mock, tenfold._cli\n"
        "unittest.mock.patch(sys.argv[1], lambda *a, **k: os._exit(9)).start()\n"
        "tenfold._cli.main(sys.argv[2:])"
    )
    arguments = [sys.executable, "-c", program, writer, *line.split(), output]
    assert subprocess.run(arguments, check=False).returncode == 9
    assert read_outputs() == before


def test_saving_a_fit_names_the_expected_argument(tmp_path):
    with pytest.raises(TypeError, match=r"fit\.model"):
        tenfold.save(tmp_path / "m.npz", tenfold.tucker(np.ones((3, 3)), 1))
