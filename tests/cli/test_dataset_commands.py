"""compress, restore and info of whole datasets in Zarr stores."""

from pathlib import Path

import numpy as np
import pytest

netCDF4, xarray, zarr = map(pytest.importorskip, ["netCDF4", "xarray", "zarr"])

DIMS = ("time", "y", "x")
AXES = np.meshgrid(*(np.linspace(0, 3, size) for size in (9, 13, 17)), indexing="ij")
NOISE = np.random.default_rng(0).standard_normal(AXES[0].shape)
X = (np.sin(AXES[0] + 2 * AXES[1]) * np.cos(AXES[2]) + 0.05 * NOISE).astype(np.float32)
LAND = np.broadcast_to(X[0] > 0.6, X.shape)


def add_variable(group, name, dims, values, **attrs):
    fill_value = attrs.pop("_FillValue", None)
    datatype = str if values.dtype == object else values.dtype
    variable = group.createVariable(name, datatype, dims, fill_value=fill_value)
    variable.setncatts(attrs)
    variable.set_auto_maskandscale(False)
    variable[...] = values


def create_file(path):
    file = netCDF4.Dataset(path, "w")
    for name, size in zip((*DIMS, "side"), (None, 13, 17, 2), strict=True):
        file.createDimension(name, size)
    return file


def write_climate_file(path):
    with create_file(path) as file:
        file.setncatts({"title": "Träume", "version": np.int16(3), "authors": ["a", "b"]})
        add_variable(
            file, "time", ["time"], np.arange(9.0), units="days since 2000-01-01", bounds="edges"
        )
        add_variable(file, "edges", ["time", "side"], np.arange(18).reshape(9, 2) / 2.1)
        add_variable(file, "lat", ["y", "x"], X[1])
        add_variable(file, "crs", [], np.int32(0), grid_mapping_name="latitude_longitude")
        add_variable(file, "height", [], np.float64(2.01))
        add_variable(file, "name", ["side"], np.array(["Zoë", ""], object))
        add_variable(file, "code", ["y", "side"], np.full((13, 2), b"c"))
        add_variable(file, "flag", DIMS, LAND.astype("i1"), _FillValue=np.int8(-1))
        attrs = {"coordinates": "lat", "grid_mapping": "crs", "_FillValue": np.float32(1e20)}
        add_variable(file, "tas", DIMS, np.where(LAND, np.float32(1e20), 280 + X), **attrs)
        packing = {"scale_factor": np.float32(1e-3), "add_offset": np.float32(5)}
        add_variable(file, "pr", DIMS, (1000 * X).astype("i2"), **packing)
        (group := file.createGroup("ocean/deep")).depth = 4000.0
        group.createDimension("level", 9)
        add_variable(group, "salt", ["level", "y", "x"], X.astype("f8"), valid_min=-9.0)


def describe_group(group, bounds, path=""):
    """Return what must stay equal in a netCDF group, and the variables that have a bound."""
    exact = {
        path: (
            repr(group.__dict__),
            [
                (d.name, len(d), d.isunlimited())
                for d in sorted(group.dimensions.values(), key=lambda d: d.name)
            ],
        )
    }
    lossy = {}
    for name, variable in group.variables.items():
        attrs = sorted((key, repr(value)) for key, value in variable.__dict__.items())
        exact[path + name] = variable.dtype, variable.dimensions, attrs
        if path + name in bounds:
            lossy[path + name] = variable[...].astype(float).filled(np.nan)
        else:
            exact[f"{path}{name} values"] = np.asarray(variable[...]).tolist()
    for name, child in group.groups.items():
        child_exact, child_lossy = describe_group(child, bounds, f"{path}{name}/")
        exact, lossy = exact | child_exact, lossy | child_lossy
    return exact, lossy


@pytest.mark.parametrize("options", ["", "--memory 800kB"])
def test_netcdf_file_is_restored_whole(command, options):
    write_climate_file("x.nc")
    bounds = {"tas": 0.1, "pr": 0.02, "ocean/deep/salt": 0.1}
    rows = command(f"compress x.nc -o x.zarr --atol 0.1 --atol pr=0.02 {options}")["variables"]
    assert {name: row["bound"]["atol"] for name, row in rows.items() if row["bound"]} == bounds
    command("restore x.zarr -o y.nc")
    with netCDF4.Dataset("x.nc") as source, netCDF4.Dataset("y.nc") as output:
        (expected, originals), (actual, restored) = (
            describe_group(f, bounds) for f in (source, output)
        )
    assert actual == expected
    for name, atol in bounds.items():
        np.testing.assert_allclose(restored[name], originals[name], rtol=0, atol=atol)
        errors = restored[name] - originals[name]
        assert rows[name]["max_error"] == pytest.approx(np.nanmax(np.abs(errors)), rel=1e-3)
        assert rows[name]["rmse"] == pytest.approx(np.sqrt(np.nanmean(errors**2)), rel=1e-3)
    described = command("info x.zarr")["variables"]
    for key in ("bound", "bytes", "shape"):
        assert [row[key] for row in described.values()] == [row[key] for row in rows.values()]


def test_xarray_opens_store(command):
    write_climate_file("x.nc")
    assert "lossless" in command("compress x.nc -o x.zarr --atol 0.1", text=True)
    with xarray.open_datatree("x.nc") as expected, xarray.open_datatree("x.zarr") as actual:
        for node in expected.subtree:
            dataset = actual[node.path].to_dataset()
            xarray.testing.assert_allclose(dataset, node.to_dataset(), rtol=0, atol=0.1)
            assert dataset.attrs == node.attrs
        assert actual.tas.attrs == expected.tas.attrs


@pytest.mark.parametrize("name", ["tas", "pr"])
@pytest.mark.parametrize(
    ("kind", "value"), [("rmse", 0.03), ("psnr", 40), ("rtol", 1e-4), ("ratio", 4)]
)
def test_bound_holds_for_whole_variable_across_chunks(command, name, kind, value):
    write_climate_file("x.nc")
    command(f"compress x.nc -o x.zarr --key {name} --{kind} {value} --memory 800kB")
    x, y = (xarray.load_dataset(path)[name].astype(float) for path in ("x.nc", "x.zarr"))
    array = zarr.open_array("x.zarr", path=name)
    assert array.nchunks > 1
    rmse = float(((x - y) ** 2).mean() ** 0.5)
    chunk_bytes = sum(p.stat().st_size for p in Path("x.zarr", name, "c").rglob("*") if p.is_file())
    achieved = {
        "rmse": rmse / value,
        "psnr": rmse / float(x.max() - x.min()) * 10 ** (value / 20),
        "rtol": rmse / float((x**2).mean() ** 0.5) / value,
        "ratio": value * chunk_bytes / array.nbytes,
    }
    assert 0.1 < achieved[kind] <= 1


INTEGERS = np.rint(50 * X).astype("i2")
CONVENTIONS = {
    "fill value inside the range": (INTEGERS, {"_FillValue": np.int16(0)}),
    "range without a fill value": (INTEGERS, {"valid_range": np.int16([-30, 40])}),
    "range and fill value": (INTEGERS, {"valid_max": np.int16(40), "_FillValue": np.int16(99)}),
    "default fill value": (np.where(LAND, np.int16(-32767), INTEGERS), {}),
    "missing_value": (np.where(LAND, -99, 50 * X), {"missing_value": np.float32(-99)}),
    "unsigned": ((INTEGERS + 128).astype("u1").view("i1"), {"_Unsigned": "true"}),
}


@pytest.mark.parametrize(("values", "attrs"), CONVENTIONS.values(), ids=CONVENTIONS)
@pytest.mark.parametrize("suffix", ["zarr", "tfz"])
def test_same_entries_are_missing_after_restoring(command, values, attrs, suffix):
    with create_file("x.nc") as file:
        add_variable(file, "v", DIMS, values, **attrs)
    command(f"compress x.nc -o x.{suffix} --atol v=3")
    command(f"restore x.{suffix} -o y.nc")
    with netCDF4.Dataset("x.nc") as source, netCDF4.Dataset("y.nc") as output:
        expected, actual = source["v"][:].astype(float), output["v"][:].astype(float)
    np.testing.assert_array_equal(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected))
    assert 0 < np.abs(actual - expected).max() <= 3


def test_large_variables_without_bound_are_bit_exact(command):
    rng = np.random.default_rng(0)
    (lat := np.add.outer(np.linspace(0, 1, 150), np.linspace(0, 9, 150)))[3, :3] = [
        np.nan,
        -0.0,
        1e9,
    ]
    variables = {
        "lat": (("y", "x"), lat, {"units": "degrees_north", "valid_max": 90.0}),
        "counts": (("y", "x"), rng.integers(-(2**62), 2**62, lat.shape)),
    }
    xarray.Dataset(variables).to_netcdf("x.nc")
    assert "lossless" in command("compress x.nc -o x.zarr --atol 1")["notes"][0]
    for name, (_, values, *_) in variables.items():
        assert zarr.open_array("x.zarr", path=name)[...].tobytes() == values.tobytes()


def test_hdf5_file_is_restored_whole(command):
    h5py = pytest.importorskip("h5py")
    exact = {
        "run/counts": INTEGERS.astype(">i4"),
        "run/depth": np.linspace(0, 1, 9),
        "table": np.array([(1, 2.5)], [("id", "i4"), ("mass", "f8")]),
        "labels": np.array([b"one", b"three"]),
        "valid": LAND[0],
        "phase": X[0] * 1j,
        "empty": np.zeros((0, 3)),
        "step": np.float64(0.123),
    }
    with h5py.File("x.h5", "w") as file:
        file.update(exact | {"run/cube": X, "title": "Träume", "link": h5py.SoftLink("/run/cube")})
        file["run/depth"].make_scale("depth")
        file["run/cube"].dims[0].attach_scale(file["run/depth"])
        file["run/cube"].attrs.update(gain=np.float32([1, 2]), kind=np.bytes_("raw"))
        file.create_group("notes").attrs["text"] = "none"
    command("compress x.h5 -o x.zarr --atol 0.1")
    np.testing.assert_allclose(xarray.open_zarr("x.zarr", group="run").cube, X, rtol=0, atol=0.1)
    command("restore x.zarr -o y.h5")
    with h5py.File("y.h5") as file:
        for name, values in exact.items():
            np.testing.assert_array_equal(file[name][()], values)
        np.testing.assert_allclose(file["link"], X, rtol=0, atol=0.1)
        assert file["run/cube"].dims[0][0] == file["run/depth"]
        assert (file["title"].asstr()[()], file["notes"].attrs["text"]) == ("Träume", "none")
        attrs = file["run/cube"].attrs
        assert (attrs["gain"].dtype, attrs["kind"]) == (np.float32, b"raw")


def test_unsupported_object_is_refused_by_name(command):
    h5py = pytest.importorskip("h5py")
    with h5py.File("x.h5", "w") as file:
        file["v"] = X
        file.create_dataset("pointers", data=[file["v"].ref], dtype=h5py.ref_dtype)
    assert "'pointers'" in command("compress x.h5 -o x.zarr --atol 0.1", fails=True)
    assert (
        "'pointers'" in command("compress x.h5 -o x.zarr --atol 0.1 --skip-unsupported")["notes"][0]
    )


def test_store_is_restored_to_plain_arrays(command):
    np.savez("x.npz", a=X, b=INTEGERS, text=["Zoë"])
    command("compress x.npz -o x.zarr --atol 0.1")
    command("restore x.zarr -o y.npz")
    np.testing.assert_allclose(np.load("y.npz")["a"], X, rtol=0, atol=0.1)
    assert np.load("y.npz")["text"].tolist() == ["Zoë"]
    assert "--key" in command("restore x.zarr -o y.npy", fails=True)
    command("restore x.zarr -o y.npy --key b")
    np.testing.assert_array_equal(np.load("y.npy"), INTEGERS, strict=True)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--atol tass=1", "no array 'tass'"),
        ("--atol name=1", "array of numbers"),
        ("--atol tas=1 --rmse tas=1", "give one bound"),
        ("--rtol 0.05", "standard deviation"),
        ("--atol 1 --max-time 0", "passed"),
        ("--atol 1 --key tas", "would delete"),
    ],
)
def test_failure_leaves_earlier_store(command, options, expected_message):
    write_climate_file("x.nc")
    zarr.open_group("x.zarr", mode="w").create_array("pr", data=X)
    contents = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert expected_message in command(f"compress x.nc -o x.zarr {options}", fails=True)
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == contents


@pytest.mark.parametrize("chunk", ["tas/c/0/0/0", "lat/c/0/0"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_altered_or_absent_chunk_is_refused(command, chunk, is_deleted):
    write_climate_file("x.nc")
    command("compress x.nc -o x.zarr --atol 0.1 --key tas")
    (contents := bytearray((path := Path("x.zarr", chunk)).read_bytes()))[-9] ^= 1
    path.unlink() if is_deleted else path.write_bytes(contents)
    assert f"cannot read '{chunk[:3]}'" in command("restore x.zarr -o y.nc", fails=True)
    assert not Path("y.nc").exists()


def test_name_that_is_no_zarr_path_is_refused(command):
    np.savez("x.npz", **{"../outside": X})
    assert "not a valid name" in command("compress x.npz -o x.zarr --atol 0.1", fails=True)
    assert list(Path().iterdir()) == [Path("x.npz")]


def test_cluster_writes_the_same_chunks(command):
    distributed = pytest.importorskip("distributed")
    write_climate_file("x.nc")
    line = "compress x.nc --atol 0.1 --memory 800kB --key tas"
    command(f"{line} -o local.zarr")
    options = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": None,
        "processes": False,
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        command(f"{line} -o cluster.zarr --scheduler {cluster.scheduler_address}")
        assert cluster.workers[0].state.executed_count > 1
    xarray.testing.assert_identical(*map(xarray.load_dataset, ["local.zarr", "cluster.zarr"]))
