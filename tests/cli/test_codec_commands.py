"""compress, restore and info of .tfz files."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tenfold._codec.api import decode, encode

AXES = np.meshgrid(*(np.linspace(0, 3, size) for size in (10, 20, 24)), indexing="ij")
NOISE = np.random.default_rng(0).standard_normal(AXES[0].shape)
X = (np.sin(AXES[0] + 2 * AXES[1]) * np.cos(AXES[2]) + 0.01 * NOISE).astype(np.float32)


@pytest.mark.parametrize(
    ("kind", "value"), [("atol", 0.02), ("rmse", 0.01), ("psnr", 50), ("rtol", 0.05), ("ratio", 12)]
)
def test_stream_is_that_of_encode_and_report_is_true(command, kind, value):
    np.save("x.npy", X)
    report = command(f"compress x.npy -o x.tfz --{kind} {value}")
    assert Path("x.tfz").read_bytes() == encode(X, **{kind: value})
    command("restore x.tfz -o y.npy")
    assert np.load("y.npy").dtype == X.dtype
    errors = np.load("y.npy") - X.astype(float)
    rmse = np.sqrt(np.mean(errors**2))
    expected = {
        "rmse": rmse,
        "max_error": np.abs(errors).max(),
        "psnr": 20 * np.log10(np.ptp(X) / rmse),
        "normalized_rmse": rmse / X.std(),
        "ratio": X.nbytes / Path("x.tfz").stat().st_size,
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    info = command("info x.tfz")
    assert (info["bound"], info["shape"], info["ratio"]) == (
        {kind: value},
        [10, 20, 24],
        report["ratio"],
    )
    assert f"{kind} {value}" in command("info x.tfz", text=True)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X.astype(">f8"),
        X[0, 0],
        (100 * X).astype(np.int16),
        np.where(X > 0.5, np.nan, np.where(X < -0.9, -np.inf, X)),
    ],
    ids=["Fortran order", "big-endian", "vector", "integers", "NaN and infinity"],
)
def test_array_is_restored_within_atol(command, x):
    np.save("x.npy", x)
    command("compress x.npy -o x.tfz --atol 0.1")
    command("restore x.tfz -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), x, rtol=0, atol=0.1, strict=True)


def test_masked_integers_are_restored_as_nan(command):
    x = np.ma.masked_greater((100 * X).astype(np.int16), 50)
    Path("x.tfz").write_bytes(encode(x, atol=0))
    command("restore x.tfz -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), x.astype(float).filled(np.nan))


def test_stream_keeps_labels_and_land_mask(command):
    xarray = pytest.importorskip("xarray")
    coords = {"time": ("time", np.arange(10), {"units": "days since 2020-01-01"})}
    heat = xarray.DataArray(np.where(X[0] > 0.5, np.nan, X), coords, ("time", "y", "x"))
    dataset = xarray.Dataset({"heat": heat.assign_attrs(units="K"), "rain": heat}, attrs={"run": 3})
    dataset.to_netcdf("x.nc", encoding={"heat": {"_FillValue": 1e20}})
    assert "--key" in command("compress x.nc -o x.tfz --atol 0.1", fails=True)
    command("compress x.nc -o x.tfz --atol heat=0.1")
    command("restore x.tfz -o y.nc")
    expected, actual = xarray.load_dataset("x.nc")[["heat"]], xarray.load_dataset("y.nc")
    xarray.testing.assert_allclose(actual, expected, rtol=0, atol=0.1)
    assert (actual.attrs, actual.heat.attrs) == ({"run": 3}, {"units": "K"})


def test_stream_keeps_form_of_tiff(command):
    tifffile = pytest.importorskip("tifffile")
    pixels = (100 * X[:4] + 120).astype(np.uint8)
    tifffile.imwrite("x.tif", pixels, photometric="separated", planarconfig="separate")
    command("compress x.tif -o x.tfz --atol 2")
    command("restore x.tfz -o y.tif")
    with tifffile.TiffFile("y.tif") as file:
        assert file.pages[0].photometric.name == "SEPARATED"
        assert np.abs(file.asarray() - pixels.astype(int)).max() <= 2


def test_file_larger_than_memory_limit(command):
    (x := np.ones((60, 100, 100)))[-10:, -20:, -24:] = X
    np.save("x.npy", x)
    command("compress x.npy -o x.tfz --atol 0.01 --memory 4MB")
    message = command("restore x.tfz -o y.npy --memory 100kB", fails=True)
    command(f"restore x.tfz -o y.npy --memory '{message.split('--memory ')[1].strip()}'")
    tracemalloc.start()
    command("restore x.tfz -o y.npy --memory 4MB")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4e6 < x.nbytes
    np.testing.assert_allclose(np.load("y.npy"), x, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    "x", [X, X[0, 0], np.full((6, 6), np.nan)], ids=["volume", "vector", "NaN"]
)
def test_plot_shows_slice_and_its_error(command, x):
    matplotlib = pytest.importorskip("matplotlib")
    np.savez("x.npz", **{r"$\bad{": x})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        command("compress x.npz -o x.tfz --atol 0.05 --plot error.svg")
    errors = np.nan_to_num(decode(Path("x.tfz").read_bytes()) - x.astype(float))
    max_error = np.abs(errors[4] if x.ndim == 3 else errors).max()
    assert f"error, up to {max_error:.3g}" in Path("error.svg").read_text()
    assert r"$\bad{" in Path("error.svg").read_text()


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("compress x.npy -o x.tfz", "--atol 0.05"),
        ("compress x.npy -o x.tfz --atol 1 --rmse 1", "give one bound"),
        ("compress x.npy -o x.tfz --atol=-1", "at least 0"),
        ("compress x.npy -o x.tfz --atol small", "NAME=NUMBER"),
        ("compress x.npy -o x.tfz --atol a=1 --atol b=1", ".zarr"),
        ("compress x.npy -o x.tfz --atol a=1", "without a name"),
        ("compress x.npy -o x.tfz --atol 1 --rank 3", "applies to a model file"),
        ("compress x.npy -o x.tfz --atol 0.01 --max-time 0", "max_time"),
        ("compress x.npy -o x.tfz --ratio 1e9", "cannot be reached"),
        ("compress x.npy -o m.npz --atol 1", ".tfz or .zarr"),
        ("restore x.tfz -o y.npy --fill", "needs a model file"),
        ("restore truncated.tfz -o y.npy", "truncated.tfz"),
        ("info truncated.tfz", "truncated.tfz"),
        ("info absent.tfz", "absent.tfz"),
    ],
)
def test_invalid_input_gives_one_line_and_changes_nothing(command, line, expected_message):
    np.save("x.npy", X)
    Path("x.tfz").write_bytes(encode(X[0, 0], atol=0.1))
    Path("truncated.tfz").write_bytes(Path("x.tfz").read_bytes()[:-1])
    contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert expected_message in command(line, fails=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents
