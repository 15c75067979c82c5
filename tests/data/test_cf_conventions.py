"""Decoding of CF attributes, compared with netCDF4-python's own decoder."""

import numpy as np
import pytest

import tenfold
from tenfold._data.source import TensorSource

netCDF4, xarray, zarr = map(pytest.importorskip, ["netCDF4", "xarray", "zarr"])

SHAPE = (4, 5, 6)
RAMP = np.arange(120).reshape(SHAPE)
CASES = {
    "fill": ("f4", {"_FillValue": np.float32(7)}),
    "two markers": ("f8", {"_FillValue": 7.0, "missing_value": 9.0}),
    "packed": ("i2", {"scale_factor": 0.01, "add_offset": 280.0, "_FillValue": np.int16(7)}),
    "packed range": ("i2", {"scale_factor": np.float32(0.1), "valid_range": np.int16([3, 99])}),
    "negative scale": ("i2", {"scale_factor": -0.5, "valid_min": np.int16(11)}),
    "maximum": ("f4", {"valid_max": np.float32(50)}),
    "unsigned": ("i1", {"_Unsigned": "true", "valid_range": np.uint8([2, 200]).view("i1")}),
    "default fill of float": ("f4", {}),
    "default fill of integer": ("i4", {}),
    "default fill of packed": ("i2", {"scale_factor": 0.5}),
}


def read_values(array):
    source = TensorSource(array)
    return source.read_all()


def write_variable(path, dtype, attrs):
    """Write all but the last slice, which keeps the fill value."""
    attrs = dict(attrs)
    with netCDF4.Dataset(path, "w") as file:
        for name, size in zip("tyx", SHAPE, strict=True):
            file.createDimension(name, size)
        fill_value = attrs.pop("_FillValue", None)
        variable = file.createVariable("v", dtype, tuple("tyx"), fill_value=fill_value)
        variable.setncatts(attrs)
        variable.set_auto_maskandscale(False)
        count = 4 if dtype == "i1" else 3
        variable[:count] = ((2 if dtype == "i1" else 1) * RAMP[:count]).astype(dtype)


@pytest.mark.filterwarnings("ignore:.*multiple fill values")
@pytest.mark.parametrize(("dtype", "attrs"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("mask_and_scale", [True, False])
def test_data_array_decodes_as_netcdf4_does(tmp_path, dtype, attrs, mask_and_scale):
    write_variable(path := tmp_path / "x.nc", dtype, attrs)
    with netCDF4.Dataset(path) as file:
        expected = file["v"][:].astype(float).filled(np.nan)
    assert np.isnan(expected).any()
    with xarray.open_dataset(path, mask_and_scale=mask_and_scale) as dataset:
        np.testing.assert_allclose(read_values(dataset.v), expected, rtol=1e-6)
        np.testing.assert_allclose(read_values(dataset.v.load()), expected, rtol=1e-6)


def test_floating_point_range_of_packed_integers_is_physical(tmp_path):
    attrs = {"scale_factor": 0.5, "add_offset": 300.0, "valid_range": [300.0, 310.0]}
    write_variable(tmp_path / "x.nc", "i2", attrs)
    values = read_values(xarray.load_dataset(tmp_path / "x.nc").v)
    np.testing.assert_array_equal(values, np.where(RAMP <= 20, 300 + RAMP / 2, np.nan))


def test_valid_range_is_ignored_after_arithmetic(tmp_path):
    write_variable(tmp_path / "x.nc", "f8", {"valid_min": 0.0, "_FillValue": np.nan})
    shifted = xarray.load_dataset(tmp_path / "x.nc").v[:3] - 50
    np.testing.assert_array_equal(read_values(shifted), RAMP[:3] - 50)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_fill_value_is_data(zarr_format):
    array = zarr.create_array({}, data=RAMP * 1.0, fill_value=1.0, zarr_format=zarr_format)
    np.testing.assert_array_equal(read_values(array), RAMP)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_fill_value_that_xarray_wrote_to_zarr_is_missing(zarr_format):
    expected, store = np.where(RAMP % 7, RAMP, np.nan), zarr.storage.MemoryStore()
    xarray.Dataset({"v": (tuple("tyx"), expected)}).to_zarr(
        store, encoding={"v": {"_FillValue": -5.0}}, zarr_format=zarr_format, consolidated=False
    )
    np.testing.assert_array_equal(read_values(zarr.open_array(store, path="v")), expected)


@pytest.mark.parametrize(("fill", "is_missing"), [(1.0, False), (-9999.0, True), (1e20, True)])
def test_hdf5_fill_value_is_missing_only_as_sentinel(tmp_path, fill, is_missing):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("v", SHAPE, "f4", fillvalue=fill)
        dataset[:3] = RAMP[:3]
        assert np.isnan(read_values(dataset)).sum() == 30 * is_missing


def test_fit_decodes_lazy_data_array(tmp_path):
    raw = np.full(SHAPE, 150, "i2")
    xarray.Dataset({"v": (tuple("tyx"), raw, {"scale_factor": 0.01})}).to_netcdf(tmp_path / "x.nc")
    with xarray.open_dataset(tmp_path / "x.nc", mask_and_scale=False) as dataset:
        np.testing.assert_allclose(tenfold.tucker(dataset.v, 1).model.to_dense(), 1.5)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("selection", [{}, {"t": slice(1, 3), "x": slice(2, None)}])
def test_valid_range_applies_until_the_values_are_rescaled(tmp_path, is_packed, chunks, selection):
    if chunks is not None:
        pytest.importorskip("dask")
    values = np.random.default_rng(0).integers(11_000, size=SHAPE)
    attrs = {"valid_range": np.int16([0, 10_000])} | ({"scale_factor": 0.5} if is_packed else {})
    variable = tuple("tyx"), values.astype("i2" if is_packed else "f4"), attrs
    xarray.Dataset({"v": variable}, {"t": np.arange(4.0)}).to_netcdf(tmp_path / "x.nc")
    with xarray.open_dataarray(tmp_path / "x.nc", chunks=chunks) as array:
        array = array.isel(selection) if chunks is not None else array.isel(selection).load()
        original = array.to_numpy().copy()
        expected = np.where(original > (5000 if is_packed else 10_000), np.nan, original)
        assert np.isnan(expected).any()
        np.testing.assert_array_equal(read_values(array), expected)
        array *= 2
        np.testing.assert_array_equal(read_values(array), 2 * original)


def test_values_outside_the_range_are_flags_or_an_error_without_the_file(tmp_path):
    write_variable(path := tmp_path / "x.nc", "f8", {"valid_max": 87.0, "_FillValue": np.nan})
    array = xarray.load_dataarray(path)[:3]
    path.unlink()
    assert np.isnan(read_values(array)).sum() == 2
    array *= 2
    with pytest.raises(ValueError, match="46 values of x are outside its valid range"):
        read_values(array)


def test_transform_and_encode_read_physical_values(tmp_path):
    write_variable(path := tmp_path / "x.nc", *CASES["packed"])
    decoded = xarray.load_dataarray(path).to_numpy()
    model = tenfold.tucker(RAMP + 1.0, 2).model
    raw = xarray.load_dataarray(path, mask_and_scale=False)
    with netCDF4.Dataset(path) as file:
        for array in (raw, file["v"]):
            np.testing.assert_allclose(model.transform(array), model.transform(decoded))
        restored = tenfold.decode(tenfold.encode(file["v"], atol=0.01))
    np.testing.assert_allclose(restored.filled(np.nan), decoded, rtol=0, atol=0.01)
