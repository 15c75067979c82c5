"""compress, restore and info of model files, and demo."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracles import (
    add_noise,
    compute_full_tensor,
    compute_relative_error,
    make_grid_function,
    make_image,
    make_random_tucker,
)

import tenfold

X = add_noise(compute_full_tensor(make_random_tucker((24, 24, 10), (3, 3, 2))), 0.02)


@pytest.mark.parametrize(
    "options",
    [
        "--rtol 0.05",
        "--rtol 0.05 --exact",
        "--rank 3,3,2",
        "--rank 6,6,none --shared 0,1",
        "--max-params 300",
        "--format ring --rank 3",
        "--format ring --rtol 0.05",
        "--format train --rank 3",
        "--format cp --rank 6",
    ],
)
def test_report_describes_restored_values(command, options):
    np.save("x.npy", X)
    report = command(f"compress x.npy -o m.npz {options}")
    command("restore m.npz -o y.npy")
    errors = np.load("y.npy") - X
    rmse = np.sqrt(np.mean(errors**2))
    actual = [report[key] for key in ("error", "rmse", "max_error", "normalized_rmse")]
    expected = compute_relative_error(X, X + errors), rmse, np.abs(errors).max(), rmse / X.std()
    assert actual == pytest.approx(expected)
    assert report["error"] <= 0.05
    assert report["file_bytes"] == Path("m.npz").stat().st_size < report["input_bytes"] / 5
    described = command("info m.npz")
    assert all(described[key] == report[key] for key in ("rank", "n_params", "error", "format"))
    assert f"{report['n_params']}" in command("info m.npz", text=True)


@pytest.mark.parametrize(
    ("x", "rtol"),
    [
        (make_grid_function(30), 1e-11),
        (make_grid_function(30).astype("float32"), 2e-5),
        (1e-200 * X, 0.05),
        ((1e25 * X).astype("float32"), 0.05),
        (X * np.exp(1j * np.arange(10)), 0.03),
        (np.zeros((4, 5, 6)), 0.1),
        (X > 0, 0.5),
    ],
)
def test_rtol_holds_for_stored_model(command, x, rtol):
    np.save("x.npy", x)
    command(f"compress x.npy -o m.npz --rtol {rtol}")
    assert compute_relative_error(x, compute_full_tensor(tenfold.load("m.npz"))) <= rtol


def test_8_bit_data_gives_smaller_file_of_int8(command):
    np.save("x.npy", x := make_image(96, 96))
    assert command("compress x.npy -o m.npz --rtol 0.03")["file_bytes"] < x.nbytes / 4
    with np.load("m.npz") as archive:
        assert any(archive[name].dtype == np.int8 for name in archive.files)


def test_loose_rtol_keeps_mean_and_trend_of_offset_data(command):
    rng = np.random.default_rng(0)
    x = 285 + np.linspace(0, 5, 240)[:, None, None] + rng.standard_normal((240, 30, 40))
    np.save("x.npy", x.astype(np.float32))
    exact, quantized = (
        command(f"compress x.npy -o m.npz --rtol 0.05 {f}") for f in ("--exact", "")
    )
    assert quantized["error"] <= 1.03 * exact["error"]
    series = tenfold.load("m.npz").to_dense().mean(axis=(1, 2), dtype=float)
    assert series.mean() == pytest.approx(x.mean(), abs=0.011)
    assert series[-30:].mean() - series[:30].mean() == pytest.approx(4.4, abs=0.3)


@pytest.mark.parametrize("mask_shape", [(61, 43, 39), (1, 43, 39)])
def test_streamed_data_keeps_its_missing_entries(command, mask_shape):
    x = compute_full_tensor(make_random_tucker((61, 43, 39), (1, 1, 1)))
    np.save("x.npy", x := np.where(np.random.default_rng(0).random(mask_shape) < 0.1, np.nan, x))
    report = command("compress x.npy -o m.npz --rank 1 --memory 1MB")
    command("restore m.npz -o y.npy")
    np.testing.assert_array_equal(np.isnan(np.load("y.npy")), np.isnan(x))
    assert report["max_error"] == pytest.approx(np.nanmax(np.abs(np.load("y.npy") - x)))


@pytest.mark.parametrize("options", ["", "--rank 3,3,2", "--rtol 0.05", "--format ring --rank 3"])
def test_missing_entries_are_restored_unless_filled(command, options):
    missing_mask = np.random.default_rng(0).random(X.shape) < 0.3
    np.save("x.npy", np.where(missing_mask, np.nan, X))
    assert command(f"compress x.npy -o m.npz {options}")["validation_error"] < 0.06
    assert command("restore m.npz -o y.npy")["missing"] == missing_mask.sum()
    np.testing.assert_array_equal(np.isnan(np.load("y.npy")), missing_mask)
    command("restore m.npz -o y.npy --fill")
    assert compute_relative_error(X[missing_mask], np.load("y.npy")[missing_mask]) < 0.08


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("compress x.npy -o x.npy --rank 2", "write over"),
        ("compress x.npy -o link.npy --rank 2", "write over"),
        ("restore m.npz -o m.npz", "write over"),
        ("compress x.npy -o m.npz", "--rtol"),
        ("compress x.npy -o m.npz --rank 2 --rtol 0.1", "not allowed"),
        ("compress x.npy -o m.npz --rank two", "40,40,10"),
        ("compress x.npy -o m.npz --rank 2,2", "one per mode"),
        ("compress x.npy -o m.npz --rtol 1e-17", "smallest that can"),
        ("compress x.npy -o m.npz --max-params 3", "max_params >= 35"),
        ("compress x.npy -o m.npz --rank 2 --shared 0,2", "equal sizes"),
        ("compress x.npy -o m.npz --rank 2 --device tpu", "device must be"),
        ("compress x.npy -o no/m.npz --rank 2", "no directory"),
        ("compres x.npy -o m.npz --rank 2", "maybe you meant 'compress'"),
        ("compress x.npy -o m.npz --format tuker", "maybe you meant 'tucker'"),
        ("compress absent.npy -o m.npz --rank 2", "does not exist"),
        ("compress truncated.npy -o m.npz --rank 2", "truncated.npy"),
        ("compress m.npz -o n.npz --rank 2", "model already"),
        ("compress two.npz -o m.npz --rank 2", "a (24, 24, 10), b (24, 10)"),
        ("compress two.npz -o m.npz --rank 2 --key c", "no array 'c'"),
        ("restore m.npz -o y.doc", "must end in"),
        ("info x.npy", "not a tenfold model"),
        ("squeeze", "invalid choice"),
    ],
)
def test_invalid_input_gives_one_line_and_changes_nothing(command, line, expected_message):
    np.save("x.npy", X)
    np.savez("two.npz", a=X, b=X[0])
    Path("link.npy").symlink_to("x.npy")
    Path("truncated.npy").write_bytes(Path("x.npy").read_bytes()[:1000])
    tenfold.save("m.npz", make_random_tucker((4, 4), (2, 2)))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert expected_message in command(line, fails=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_restore_beyond_disk_space_reports_size(command):
    tenfold.save("m.npz", make_random_tucker((100_000,) * 3, (1, 1, 1)))
    assert "8 PB" in command("restore m.npz -o y.npy", fails=True)


def test_demo_shows_shared_factors_and_stable_rings(command):
    report = command("demo")
    unshared, _, shared = report["sharing"]
    assert shared["n_params"] < 0.7 * unshared["n_params"]
    assert report["solved"]["als"] < report["solved"]["auto"] == len(report["rings"])


def test_closed_standard_output_is_ignored(tmp_path):
    tenfold.save(tmp_path / "m.npz", make_random_tucker((4, 4), (2, 2)))
    line = [sys.executable, "-m", "tenfold", "info", tmp_path / "m.npz"]
    process = subprocess.run(
        line, stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1), check=True
    )
    assert not process.stderr


def test_python_m_runs_the_command():
    process = subprocess.run(
        [sys.executable, "-m", "tenfold", "--version"], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["tenfold", tenfold.__version__]


@pytest.mark.parametrize("name", ["arrays.npz", "array.npy"])
@pytest.mark.parametrize(
    "line", ["compress x.npy --rank 2", "table fit x.csv --keys k --value v", "kg train x.csv"]
)
def test_model_is_not_written_over_a_data_file(command, line, name):
    np.save("x.npy", X)
    np.save("array.npy", X)
    np.savez("arrays.npz", first=X, second=X)
    Path("x.csv").write_text("k,r,v\na,b,1\n")
    contents = Path(name).read_bytes()
    assert "would delete" in command(f"{line} -o {name}", fails=True)
    assert Path(name).read_bytes() == contents
