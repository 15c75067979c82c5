"""One array of a dataset with all that describes it, and the dataset that restores it."""

import posixpath
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._cf_conventions import (
    MISSING_ATTRIBUTES,
    NETCDF_DEFAULT_FILLS,
    RANGE_ATTRIBUTES,
    SCALING_ATTRIBUTES,
    create_attribute_decoder,
    select_attributes,
)
from tenfold._datafiles.blocks import BlockReader, count_bytes, map_values, read_all
from tenfold._datafiles.dataset import (
    DEFAULT_NAME,
    REFERENCE_ATTRIBUTES,
    Dataset,
    Variable,
    convert_to_text,
    list_parent_groups,
)
from tenfold._datafiles.images import round_to_pixels
from tenfold._utils.optional import import_optional

# Ancillary variables can be as large as the data. They are stored losslessly with a single array
# up to this size, which trades completeness against the size of the file.
MAX_ANCILLARY_BYTES = 1 << 20
# Bytes for a scan of a variable: peak memory against the overhead of a call.
_SCAN_MEMORY = 16 << 20


@dataclass(frozen=True)
class ArrayMetadata:
    """What a file says about an array besides its values.

    `dtype` is that of the stored values, and `attrs` are true of the physical values. `coords` and
    `references` hold the coordinates, and the other variables that attributes name, as stored.
    """

    dtype: str
    name: str | None = None
    # Whether restored values are rounded to `dtype`.
    is_image: bool = False
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    encoding: dict[str, Any] = field(default_factory=dict)
    coords: dict[str, Variable] = field(default_factory=dict)
    references: dict[str, Variable] = field(default_factory=dict)
    group_attrs: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def itemsize(self) -> int:
        return self.encoding.get("itemsize") or np.dtype(self.dtype).itemsize

    def restrict_values(self, values: HostArray) -> HostArray:
        """Round approximate values to pixels, or clip them to the valid range."""
        if self.is_image:
            max_value = self.encoding.get("image", {}).get("max_value")
            return round_to_pixels(values, self.dtype, max_value)
        decoder = create_attribute_decoder(self.attrs, values.dtype)
        if decoder is None or not decoder.has_limits:
            return values
        return np.clip(values, decoder.valid_min, decoder.valid_max)

    def create_dataset(self, values: Any) -> Dataset:
        """Return the dataset of `values`, which have NaN at missing entries, and this metadata."""
        path, attrs = self.name or DEFAULT_NAME, dict(self.attrs)
        if names := [n for n, c in self.coords.items() if c.dims != (n,)]:
            attrs.setdefault("coordinates", " ".join(names))
        variables = {
            posixpath.normpath(posixpath.join("/", path, "..", name)).lstrip("/"): _encode_times(
                variable
            )
            for name, variable in (self.coords | self.references).items()
        }
        encoding = self.encoding | {"dtype": self.dtype, "may_have_nan": True}
        variables[path] = Variable(values, self.dims, attrs, encoding)
        is_unnamed = self.name is None and len(variables) == 1
        return Dataset(variables, self.group_attrs, is_unnamed=is_unnamed)


def _encode_times(variable: Variable) -> Variable:
    """Return dates and durations as CF numbers, and any other variable as it is."""
    values = variable.values
    if values.dtype.kind not in "mM" and not hasattr(next(values.flat, None), "calendar"):
        return variable
    xarray = import_optional("xarray", "io")
    encoded = xarray.conventions.encode_cf_variable(xarray.Variable(variable.dims, values))
    return replace(variable, values=encoded.to_numpy(), attrs=variable.attrs | encoded.attrs)


def decode_variable(variable: Variable, dtype: Any = None) -> Variable:
    """Return the variable in physical values, with the attributes that remain true of them.

    Unless `dtype` is given, integers are read once, to keep their dtype if none is missing.
    """
    if (decoder := variable.create_decoder()) is None:
        return variable
    if dtype is not None:
        dtype = np.dtype(dtype)
    else:
        dtype = decoder(np.zeros(1, variable.values.dtype)).dtype
        blocks = BlockReader(_SCAN_MEMORY).iter_blocks(variable.values)
        if dtype.kind != "f" and any(decoder(block).dtype.kind == "f" for _, block in blocks):
            dtype = np.dtype(np.float64)
    removed = MISSING_ATTRIBUTES + SCALING_ATTRIBUTES
    attrs = {name: value for name, value in variable.attrs.items() if name not in removed}
    if select_attributes(variable.attrs, SCALING_ATTRIBUTES):
        attrs = {name: value for name, value in attrs.items() if name not in RANGE_ATTRIBUTES}
        limits = {"valid_min": decoder.valid_min, "valid_max": decoder.valid_max}
        attrs |= {name: dtype.type(v) for name, v in limits.items() if np.isfinite(v)}
    encoding = {name: value for name, value in variable.encoding.items() if name != "enum"}
    return Variable(map_values(variable.values, decoder, dtype), variable.dims, attrs, encoding)


def decode_values(variable: Variable, dtype: Any = None) -> Any:
    return decode_variable(variable, dtype).values


def decode_dataset(dataset: Dataset, name: str | None) -> Dataset:
    """Return the variable `name`, or else all variables, for a format that has no attributes."""
    names = [name] if name else list(dataset.variables)
    variables = {name: decode_variable(dataset.variables[name]) for name in names}
    texts = {name: load_variable(v) for name, v in variables.items() if v.values.dtype.kind in "OT"}
    return replace(dataset, variables=variables | texts, links={})


def list_missing_markers(variable: Variable) -> list[Any] | None:
    """Return the stored values that mark a missing entry.

    The result is None if stored values cannot stand in for physical ones: where no value marks an
    invalid entry as missing, or where unsigned integers are stored as signed ones.
    """
    dtype, decoder = variable.values.dtype, variable.create_decoder()
    if decoder is None:
        return []
    markers = [m for name in MISSING_ATTRIBUTES for m in np.ravel(decoder.packing.get(name, []))]
    if "_Unsigned" in decoder.packing or (decoder.has_limits and not markers):
        return None
    if not np.isnan(decoder.default_fill):
        markers.append(NETCDF_DEFAULT_FILLS[dtype.name])
    with np.errstate(over="ignore", invalid="ignore"):
        stored_markers = np.array([np.array(marker).astype(dtype) for marker in markers], dtype)
    return list(stored_markers) if np.isnan(decoder(stored_markers)).all() else None


def mask_values(variable: Variable) -> Any:
    """Return the stored values, with a mask on the missing entries that are not NaN."""
    if (decoder := variable.create_decoder()) is None:
        return variable.values

    def mask_block(block: HostArray) -> HostArray:
        mask = np.isnan(decoder(block)) & ~np.isnan(block)
        return np.ma.MaskedArray(block, mask) if mask.any() else block

    return map_values(variable.values, mask_block, variable.values.dtype)


def select_variable(dataset: Dataset, path: str) -> Dataset:
    """Return the dataset of one variable and of those that it refers to."""
    paths = {path, *find_related_variables(dataset, path).values()}
    groups = {group for other in paths for group in list_parent_groups(other)}
    variables = {name: variable for name, variable in dataset.variables.items() if name in paths}
    if dataset.is_unnamed:
        return dataset
    return Dataset(variables, {g: attrs for g, attrs in dataset.group_attrs.items() if g in groups})


def find_related_variables(dataset: Dataset, path: str) -> dict[str, str]:
    """Map the names of all variables that `path` refers to, directly or not, to their paths."""
    related: dict[str, str] = {}
    pending = [path]
    while pending:
        referrer = pending.pop()
        found = dataset.find_references(referrer, REFERENCE_ATTRIBUTES)
        for name, other in (dataset.find_coordinates(referrer) | found).items():
            if name not in related and other != path:
                related[name] = other
                pending.append(other)
    return related


def select_array(dataset: Dataset, path: str) -> tuple[Any, ArrayMetadata, list[str]]:
    """Return a variable's physical values, still unread, its metadata, and notes for the user."""
    stored = dataset.variables[path]
    attrs, ancillary = dict(stored.attrs), dataset.find_references(path, ["ancillary_variables"])
    sizes = {name: count_bytes(dataset.variables[p].values) for name, p in ancillary.items()}
    omitted = [name for name in ancillary if sizes[name] > MAX_ANCILLARY_BYTES]
    if omitted:
        del attrs["ancillary_variables"]
        if kept := [name for name in ancillary if name not in omitted]:
            attrs["ancillary_variables"] = " ".join(kept)
    dataset = replace(dataset, variables=dataset.variables | {path: replace(stored, attrs=attrs)})
    variable = decode_variable(dataset.variables[path])
    related = {
        name: load_variable(dataset.variables[other])
        for name, other in find_related_variables(dataset, path).items()
    }
    coords = {}
    for name in dataset.find_coordinates(path) if variable.dims else ():
        if name in related:
            coordinate = _join_characters(related[name], variable.dims or ())
            if set(coordinate.dims or ()) <= set(variable.dims or ()):
                coords[name] = coordinate
                del related[name]
    groups = list_parent_groups(path)
    metadata = ArrayMetadata(
        dtype=stored.values.dtype.name,
        name=None if dataset.is_unnamed else path,
        is_image="image" in variable.encoding and variable.values.dtype.kind in "biu",
        dims=variable.dims,
        attrs=variable.attrs,
        encoding=_select_encoding(variable),
        coords=coords,
        references=related,
        group_attrs={name: a for name, a in dataset.group_attrs.items() if name in groups and a},
    )
    notes = [f"the ancillary variable {name!r} is not stored; a .zarr keeps it" for name in omitted]
    return variable.values, metadata, notes


def _join_characters(variable: Variable, data_dims: tuple[str, ...]) -> Variable:
    """netCDF-3 stores strings as characters along a last dimension of their own."""
    values, dims = variable.values, variable.dims
    if values.dtype != "S1" or not dims or dims[-1] in data_dims:
        return variable
    strings = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
    attrs = dict(variable.attrs)
    strings = np.strings.decode(strings, attrs.pop("_Encoding", "utf-8"), "replace")
    return Variable(np.asarray(strings), dims[:-1], attrs)


def _select_encoding(variable: Variable) -> dict[str, Any]:
    """Return the details of the source format that hold for approximate values too."""
    keys = ("unlimited_dims", "scales", "image", "itemsize")
    return {key: variable.encoding[key] for key in keys if variable.encoding.get(key)}


def load_variable(variable: Variable) -> Variable:
    """Return the variable in memory, in a dtype that needs no pickle."""
    variable = Variable(
        np.asarray(read_all(variable.values)),
        variable.dims,
        variable.attrs,
        _select_encoding(variable),
    )
    if variable.values.dtype.kind in "OT":
        variable = _encode_times(variable)
    if variable.values.dtype.kind not in "OT":
        return variable
    texts = np.array(list(map(convert_to_text, variable.values.flat)), str)
    return replace(variable, values=texts.reshape(variable.values.shape))
