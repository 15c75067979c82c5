"""Selects the Climate and Forecast (CF) attributes of an array, for xarray to decode.

xarray applies `_FillValue`, `missing_value`, `_Unsigned`, `scale_factor` and `add_offset`. It has
no support for `valid_range` and netCDF's default fill value, so these are masked on its result.
"""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tenfold._backend import HostArray, is_array
from tenfold._utils.optional import import_optional

MISSING_ATTRIBUTES = ("_FillValue", "missing_value")
SCALING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")
RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
# The NC_FILL constants of netcdf.h. The netCDF specification exempts 8-bit types.
NETCDF_DEFAULT_FILLS = {
    "float32": 9.969209968386869e36, "float64": 9.969209968386869e36,
    "int16": -32767, "int32": -2147483647, "int64": -9223372036854775806,
    "uint16": 65535, "uint32": 4294967295, "uint64": 18446744073709551614,
}  # fmt: skip
# An HDF5 fill value inside this open interval is data. Outside, it is a no-data sentinel.
_HDF5_DATA_INTERVAL = (-999, 1e19)
# An array is unscaled if its file holds this fraction of the distinct values in one of its slices.
# Less allows more assignments to single entries, and more coincidences after arithmetic.
_MIN_STORED_FRACTION = 0.9
# Up to this many distinct values outside the valid range are flags, and no result of arithmetic.
_MAX_FLAG_COUNT = 16


@dataclass(frozen=True)
class Decoder:
    """Maps stored values to physical values, with NaN at missing entries.

    `valid_min`, `valid_max` and `default_fill` are in physical units.
    """

    packing: Mapping[str, Any]
    valid_min: Any = -np.inf
    valid_max: Any = np.inf
    default_fill: Any = np.nan

    @property
    def has_limits(self) -> bool:
        return bool(self.valid_min > -np.inf or self.valid_max < np.inf)

    def __call__(self, raw: HostArray) -> HostArray:
        values = _decode_with_xarray(raw, self.packing)
        invalid = values == self.default_fill
        if self.has_limits:
            invalid |= (values < self.valid_min) | (values > self.valid_max)
        return np.where(invalid, np.nan, values) if invalid.any() else values


def _decode_with_xarray(raw: HostArray, packing: Mapping[str, Any]) -> HostArray:
    if not packing:
        return raw
    xarray = import_optional("xarray", "io")
    variable = xarray.Variable([f"mode{k}" for k in range(raw.ndim)], raw, packing)
    # xarray warns that it masks both values if `_FillValue` and `missing_value` differ.
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        return xarray.decode_cf(xarray.Dataset({"x": variable}))["x"].to_numpy()


def create_decoder(array: Any) -> Decoder | None:
    """Return the decoder of an xarray, h5py or Zarr array, or None if it needs none.

    An xarray object gets the same result whether or not xarray has decoded or loaded it.
    """
    attrs = read_attributes(array)
    encoding = getattr(array, "encoding", None)
    if encoding is None:
        return create_attribute_decoder(attrs, array.dtype) if attrs else None
    if "dtype" not in encoding and not attrs.keys() & {*MISSING_ATTRIBUTES, *SCALING_ATTRIBUTES}:
        # Arithmetic drops `encoding` but keeps `valid_range`, which then has other units.
        return None
    decoder = create_attribute_decoder(
        attrs, encoding.get("dtype", array.dtype), "original_shape" in encoding, encoding
    )
    if decoder and decoder.has_limits and _is_rescaled_in_place(array, decoder):
        return replace(decoder, valid_min=-np.inf, valid_max=np.inf)
    return decoder


def read_physical_values(array: Any) -> Any:
    """Return an xarray, h5py, Zarr or netCDF4 array decoded, and any other input as it is."""
    if is_array(array):
        return array
    if hasattr(array, "ncattrs"):
        # netCDF4 decodes and masks what is read by an index.
        return array[...]
    return decoder(np.asarray(array)) if (decoder := create_decoder(array)) else array


def _is_rescaled_in_place(array: Any, decoder: Decoder) -> bool:
    """Whether an operation such as `x *= k` has put a `DataArray` in other units than its range.

    Such an operation keeps all metadata, so one slice is compared with the source file.
    """
    is_in_memory = getattr(array, "_in_memory", False)
    if "source" not in array.encoding or not (is_in_memory or array.chunks):
        return False
    first_index, invalid_values = np.zeros(array.ndim, int), np.empty(0)
    if is_in_memory:
        values = _decode_with_xarray(array.to_numpy(), decoder.packing)
        is_invalid = (values < decoder.valid_min) | (values > decoder.valid_max)
        if not is_invalid.any():
            return False
        first_index = np.array(np.unravel_index(is_invalid.argmax(), array.shape))
        invalid_values = values[is_invalid]
    indices = dict(zip(array.dims[:-2], first_index.tolist(), strict=False))
    sample = array.isel(indices).to_numpy()
    try:
        stored = _read_source_slice(array, indices)
    except (OSError, KeyError, ValueError, TypeError) as error:
        if len(np.unique(invalid_values)) <= _MAX_FLAG_COUNT:
            return False
        raise ValueError(
            f"{len(invalid_values)} values of x are outside its valid range, {decoder.valid_min} "
            f"to {decoder.valid_max}, and its file does not show whether x was rescaled "
            f"({error!r}); pass x.drop_attrs() to keep them, or x.where(...) to leave them out"
        ) from None
    is_stored = np.isin(np.unique(sample[np.isfinite(sample)]), stored)
    return bool(np.count_nonzero(is_stored) < _MIN_STORED_FRACTION * len(is_stored))


def _read_source_slice(array: Any, indices: Mapping[str, int]) -> HostArray:
    """Return the values of the array's file that may have become `array.isel(indices)`."""
    is_decoded = not array.attrs.keys() & {*MISSING_ATTRIBUTES, *SCALING_ATTRIBUTES}
    xarray, coords = import_optional("xarray", "io"), array.isel(indices).coords
    with xarray.open_dataset(array.encoding["source"], mask_and_scale=is_decoded) as dataset:
        stored = dataset[array.name]
        labels = {d: coords[d].data for d in stored.indexes if d in coords and not coords[d].ndim}
        stored = stored.sel(labels)
        positions = {d: k for d, k in indices.items() if stored.sizes.get(d) == array.sizes[d]}
        return stored.isel(positions).to_numpy()


def read_attributes(array: Any, excluded: Collection[str] = ()) -> dict[str, Any]:
    """Return `array.attrs`, with the `_FillValue` that an HDF5 or Zarr array implies."""
    stored = getattr(array, "attrs", {})
    attrs = {name: stored[name] for name in stored if name not in excluded}
    fill = np.asarray(getattr(array, "fillvalue", None))
    if (
        fill.dtype.kind in "iuf"
        and not _HDF5_DATA_INTERVAL[0] < float(fill) < _HDF5_DATA_INTERVAL[1]
    ):
        attrs.setdefault("_FillValue", fill[()])
    zarr_format = (
        hasattr(array, "fill_value")
        and getattr(array, "metadata", None)
        and array.metadata.zarr_format
    )
    if zarr_format and isinstance(attrs.get("_FillValue"), str) and array.dtype.kind == "f":
        coder = import_optional("xarray.backends.zarr", "io").FillValueCoder
        attrs["_FillValue"] = array.dtype.type(coder.decode(attrs["_FillValue"], array.dtype))
    # xarray stores `_FillValue` as the `fill_value` of format 2. Zarr's default, 0, is data.
    if zarr_format == 2 and "_ARRAY_DIMENSIONS" in stored and array.fill_value:
        attrs.setdefault("_FillValue", array.fill_value)
    return attrs


def create_attribute_decoder(
    attrs: Mapping[str, Any], dtype: Any, is_netcdf: bool = False, applied: Mapping[str, Any] = {}
) -> Decoder | None:
    """Return the decoder for values stored as `dtype`, or None if they need none.

    `applied` holds the attributes that xarray has already decoded.
    """
    if np.dtype(dtype).kind not in "iuf":
        return None
    dtype = np.dtype(dtype).newbyteorder("=")
    packing = select_attributes(attrs, MISSING_ATTRIBUTES + SCALING_ATTRIBUTES)
    scaling = select_attributes({**applied, **attrs}, SCALING_ATTRIBUTES)
    limits = _get_physical_limits(attrs, dtype, scaling)
    has_fill = "_FillValue" in attrs or applied.get("_FillValue") is not None
    if is_netcdf and not has_fill and "_Unsigned" not in scaling and dtype.itemsize > 1:
        fill = np.array([NETCDF_DEFAULT_FILLS[dtype.name]], dtype)
        limits["default_fill"] = _decode_with_xarray(fill, scaling)[0]
    return Decoder(packing, **limits) if packing or limits else None


def select_attributes(attrs: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Return the valid attributes among `names`; HDF5 gives arrays of size 1, and bytes."""
    selected = {}
    for name in attrs.keys() & names:
        value = np.squeeze(attrs[name])
        if name == "_Unsigned":
            selected[name] = str(value.astype(str)).lower()
        elif value.dtype.kind in "iuf" and value.size:
            selected[name] = value[()]
    return selected


def _get_physical_limits(
    attrs: Mapping[str, Any], dtype: np.dtype[Any], scaling: Mapping[str, Any]
) -> dict[str, Any]:
    limits = select_attributes(attrs, RANGE_ATTRIBUTES)
    if np.shape(valid_range := limits.pop("valid_range", None)) == (2,):
        limits = {"valid_min": valid_range[0], "valid_max": valid_range[1]}
    physical = {}
    for name, limit in limits.items():
        if np.ndim(limit):
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.array([limit]).astype(dtype)
        if dtype.kind != "f" and limit.dtype.kind == "f":
            # A floating-point limit on integers is in physical units, as in NCEP's reanalyses.
            physical[name] = limit
        elif dtype.kind == "f" or stored[0] == limit or "_Unsigned" in scaling:
            is_reversed = scaling.get("scale_factor", 1) < 0
            key = "valid_max" if (name == "valid_max") != is_reversed else "valid_min"
            physical[key] = _decode_with_xarray(stored, scaling)[0]
    is_empty = physical.get("valid_min", -np.inf) > physical.get("valid_max", np.inf)
    return {} if is_empty else physical
