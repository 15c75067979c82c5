"""One array of a netCDF, HDF5 or Zarr file, through a model file and back."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import tenfold
from tenfold._datafiles import open_array, open_dataset

netCDF4, xarray, zarr = map(pytest.importorskip, ["netCDF4", "xarray", "zarr"])

X = np.einsum("ir,jr,kr->ijk", *(np.random.default_rng(n).random((n, 2)) for n in (9, 8, 7)))
DIMS = ("time", "lat", "site")


def run_round_trip(command, source, output, options="--rank 3"):
    command(f"compress {source} -o m.npz {options}")
    return command(f"restore m.npz -o {output}")


def create_labelled_array():
    (values := 280 + X)[:, 3, :4] = np.nan
    days = np.datetime64("2020-01-01", "ns") + np.arange(9) * np.timedelta64(1, "D")
    coords = {"time": days, "lat": ("lat", np.arange(8.0), {"units": "°N"}), "site": [*"abcdefg"]}
    coords |= {"height": 2.0, "depth": (("lat", "site"), X[0])}
    return xarray.DataArray(values, coords, DIMS, "heat", {"units": "K"})


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
@pytest.mark.parametrize("source_format", ["NETCDF4", "NETCDF3_CLASSIC", "zarr 2", "zarr 3"])
@pytest.mark.parametrize("output", ["y.nc", "y.zarr"])
def test_packing_missing_entries_and_labels_are_restored(command, source_format, output):
    expected = create_labelled_array().to_dataset().assign_attrs(title="Träume")
    packing = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 280, "_FillValue": -32768}
    if source_format.startswith("zarr"):
        zarr_format = int(source_format[-1])
        expected.to_zarr(source := "x.zarr", encoding={"heat": packing}, zarr_format=zarr_format)
    else:
        expected.to_netcdf(source := "x.nc", format=source_format, encoding={"heat": packing})
    run_round_trip(command, source, output, "--rtol 1e-5 --format tucker")
    actual = xarray.load_dataset(output)
    xarray.testing.assert_allclose(actual, expected, atol=0.02)
    assert (actual.attrs, actual.heat.attrs) == (expected.attrs, {"units": "K"})
    assert actual.lat.attrs == {"units": "°N"}
    xarray.testing.assert_allclose(tenfold.load("m.npz").to_xarray(), expected.heat, atol=0.02)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_save_load_and_restore_keep_labels(command, calendar):
    days = xarray.date_range("2020-01-01", periods=9, calendar=calendar)
    x = create_labelled_array().assign_coords(time=days, site=np.array([*"abcdefg"], object))
    model = tenfold.tucker(x, 3).model
    tenfold.save("m.npz", model)
    xarray.testing.assert_identical(tenfold.load("m.npz").to_xarray(), model.to_xarray())
    assert command("restore m.npz -o y.nc")["missing"] == 36
    xarray.testing.assert_allclose(xarray.load_dataarray("y.nc"), model.to_xarray())


def test_library_and_command_give_the_same_model(command):
    (raw := np.rint(1000 * X).astype("i2"))[0, :2] = 32000
    attrs = {"scale_factor": 0.01, "valid_range": np.int16([0, 3000])}
    xarray.Dataset({"v": (DIMS, raw, attrs)}).to_netcdf("x.nc")
    assert run_round_trip(command, "x.nc", "y.npy", "--rank 2 --exact")["missing"] == 14
    with xarray.open_dataset("x.nc") as dataset:
        actual = tenfold.tucker(dataset.v, 2).model.to_xarray()
    np.testing.assert_allclose(actual, np.load("y.npy"))


@pytest.mark.parametrize("scale", [None, 0.001])
def test_restored_values_stay_in_valid_range(command, scale):
    rain = np.maximum(X - X.mean(), 0)
    attrs = (
        {"valid_min": 0.0} if scale is None else {"valid_min": np.int16(0), "scale_factor": scale}
    )
    raw = rain if scale is None else np.rint(rain / scale).astype("i2")
    xarray.Dataset({"v": (DIMS, raw, attrs)}).to_netcdf("x.nc")
    run_round_trip(command, "x.nc", "y.nc")
    assert tenfold.load("m.npz").to_dense().min() < 0
    with netCDF4.Dataset("y.nc") as file:
        assert file["v"].valid_min == 0
        assert not np.ma.is_masked(file["v"][:])


def test_variables_that_attributes_name_are_restored(command):
    attrs = {"grid_mapping": "crs: lat site", "cell_measures": "area: cell_area"}
    variables = {
        "v": (DIMS, X, attrs | {"ancillary_variables": "flag"}),
        "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        "cell_area": (DIMS[1:], X[0]),
        "flag": (DIMS, (X > 0.5).astype("i1")),
        "time_bounds": (("time", "side"), np.arange(18.0).reshape(9, 2)),
    }
    expected = xarray.Dataset(variables, {"time": ("time", range(9), {"bounds": "time_bounds"})})
    expected.assign(unrelated=("site", X[0, 0])).to_netcdf("x.nc", unlimited_dims=["time"])
    run_round_trip(command, "x.nc", "y.nc", "--key v --rank 2")
    actual = xarray.load_dataset("y.nc")
    xarray.testing.assert_identical(actual.drop_vars("v"), expected.drop_vars("v"))
    assert (actual.v.attrs, actual.encoding["unlimited_dims"]) == (expected.v.attrs, {"time"})


def test_truncated_classic_netcdf_is_refused(command):
    xarray.Dataset({"v": (DIMS, X)}).to_netcdf("x.nc", format="NETCDF3_CLASSIC")
    Path("x.nc").write_bytes(Path("x.nc").read_bytes()[:-8])
    assert "truncated" in command("compress x.nc -o m.npz --rank 2", fails=True)


def test_pickled_array_reads_the_same_file_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (expected := create_labelled_array()).to_netcdf("x.nc", encoding={"heat": {"_FillValue": -1}})
    with open_dataset(Path("x.nc")) as dataset:
        pickled = pickle.dumps(open_array(Path("x.nc"), dataset, None, 10**6)[0])
    monkeypatch.chdir("/")
    assert len(pickled) < expected.nbytes / 4
    np.testing.assert_array_equal(pickle.loads(pickled)[:, 2:5, :], expected[:, 2:5])


def test_zarr_pyramid_is_read_by_level(command):
    group = zarr.open_group("x.zarr", mode="w")
    for level in range(2):
        group.create_array(str(level), data=X[:, :: level + 1], dimension_names=[*"zyx"])
    run_round_trip(command, "x.zarr", "y.npy", "--key 1 --rank 2")
    np.testing.assert_allclose(np.load("y.npy"), X[:, ::2])


@pytest.mark.parametrize("other", ["b", "notes.txt", "a/notes.txt"])
def test_restore_keeps_other_contents_of_zarr_store(command, other):
    group = zarr.open_group("x.zarr", mode="w")
    group.create_array("a", data=X)
    group.create_array("b", data=X) if other == "b" else Path("x.zarr", other).write_text("text")
    command("compress x.zarr -o m.npz --key a --rank 2")
    assert other in command("restore m.npz -o x.zarr", fails=True)
    assert Path("x.zarr", other).exists()


def test_hdf5_groups_scales_attributes_and_unwritten_entries(command):
    h5py = pytest.importorskip("h5py")
    with h5py.File("x.h5", "w") as file:
        cube = file.create_dataset("run/cube", X.shape, "f8", fillvalue=-999.0)
        cube[:, :, :-1], cube[1:, :, -1] = X[:, :, :-1], X[1:, :, -1]
        cube.attrs.update(gain=np.float32(2.5), units=h5py.Empty("S1"), kind=np.bytes_("raw"))
        file["run"].attrs["operator"] = "Zoë"
        file["run/depth"] = np.arange(9)
        file["run/depth"].make_scale("depth")
        cube.dims[0].attach_scale(file["run/depth"])
    assert run_round_trip(command, "x.h5", "y.h5", "--rank 2")["missing"] == 8
    np.testing.assert_allclose(tenfold.load("m.npz").to_dense(), X, atol=1e-5)
    with h5py.File("y.h5") as file:
        attrs = file["run/cube"].attrs
        assert (attrs["gain"].dtype, attrs["kind"]) == (np.float32, b"raw")
        assert file["run"].attrs["operator"] == "Zoë"
        np.testing.assert_array_equal(file["run/cube"].dims[0][0], np.arange(9))


@pytest.mark.parametrize("key", ["", "--key entry/data", "--key /alias"])
def test_hdf5_links_are_followed(command, key):
    h5py = pytest.importorskip("h5py")
    with h5py.File("frames.h5", "w") as file:
        file["v"] = X
    with h5py.File("x.h5", "w") as file:
        file["entry/data"] = h5py.ExternalLink("frames.h5", "/v")
        file["alias"], file["entry/root"] = h5py.SoftLink("/entry/data"), h5py.SoftLink("/")
        file["broken"] = h5py.SoftLink("/absent")
    run_round_trip(command, "x.h5", "y.npy", f"{key} --rank 2")
    np.testing.assert_allclose(np.load("y.npy"), X)
