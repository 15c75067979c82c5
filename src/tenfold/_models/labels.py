"""What a model keeps of its source besides the values: names, coordinates and missing entries."""

import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tenfold._backend import HostArray
from tenfold._cf_conventions import MISSING_ATTRIBUTES, RANGE_ATTRIBUTES, SCALING_ATTRIBUTES
from tenfold._utils.optional import import_optional
from tenfold._utils.validation import validate_mode

# These describe how a file stores values, and do not apply to a model's decoded ones.
_STORAGE_ATTRIBUTES = MISSING_ATTRIBUTES + SCALING_ATTRIBUTES + RANGE_ATTRIBUTES
# The coordinate of a stacked dimension has this attribute, which names the levels of its index.
_LEVELS_ATTRIBUTE = "stacked_levels"


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: HostArray
    attrs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Labels:
    """`missing_mask` broadcasts against the tensor, with length 1 where it does not vary."""

    dims: tuple[str, ...] | None = None
    coords: Mapping[str, Coordinate] = field(default_factory=dict)
    name: str | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    missing_mask: HostArray | None = None

    @classmethod
    def from_array(cls, x: Any) -> "Labels":
        """The labels of an xarray `DataArray`; none for any other input."""
        if not hasattr(x, "coords") or not hasattr(x, "variable"):
            return NO_LABELS
        coords = {
            name: Coordinate(coordinate.dims, _read_values(coordinate), dict(coordinate.attrs))
            for name, coordinate in x.coords.items()
        }
        for dim, index in x.indexes.items():
            if dim in x.dims and index.nlevels > 1:
                levels = {_LEVELS_ATTRIBUTE: list(index.names)}
                coords[dim] = Coordinate((dim,), np.arange(len(index)), levels)
        attrs = {key: value for key, value in x.attrs.items() if key not in _STORAGE_ATTRIBUTES}
        return cls(x.dims, coords, x.name, attrs)

    def with_missing_mask(self, mask: HostArray | None) -> Self:
        if mask is None or not mask.any():
            return replace(self, missing_mask=None)
        return replace(self, missing_mask=compact_mask(mask))

    def find_mode(self, name: str, value: Any, order: int) -> int:
        """The mode that the argument `name` gives by number or by dimension name."""
        if not isinstance(value, str):
            return validate_mode(name, value, order)
        if value not in (self.dims or ()):
            raise ValueError(f"{name}={value!r} is not among the model's dims, {self.dims}")
        return (self.dims or ()).index(value)

    def drop_coords(self, modes: Collection[int]) -> Self:
        """The labels without the coordinates that vary along `modes`."""
        names = {name for mode, name in enumerate(self.dims or ()) if mode in modes}
        return replace(
            self, coords={k: c for k, c in self.coords.items() if not names & set(c.dims)}
        )

    def _find_reordering(self, dim: str, values: HostArray) -> HostArray | None:
        """The indices that put `values` in the order of a coordinate, if they permute it."""
        own = self.coords[dim].values if dim in self.coords else np.empty(0)
        values = _convert_like(values, own)
        if own.shape != values.shape or np.array_equal(own, values):
            return None
        positions = {value: index for index, value in enumerate(values.tolist())}
        if len(positions) < len(own) or positions.keys() != set(own.tolist()):
            return None
        return np.array([positions[value] for value in own.tolist()])

    def align_array(self, x: Any, sample_mode: int | None = None) -> Any:
        """A `DataArray` with its dims and coordinates in this order; any other input as it is."""
        if not self.dims or not hasattr(x, "coords"):
            return x
        if set(x.dims) == set(self.dims):
            x = x.transpose(*self.dims)
        for mode, dim in enumerate(self.dims):
            if mode != sample_mode and dim in x.dims and dim in x.coords:
                indices = self._find_reordering(dim, _read_values(x[dim]))
                x = x if indices is None else x.isel({dim: indices})
        return x

    def check_aligned(self, other: "Labels") -> None:
        """Raise ValueError if entries at equal indices have permuted labels."""
        if other is self or not self.dims or not other.dims:
            return
        for dim in (dim for dim in self.dims if dim in other.dims):
            if self.dims.index(dim) != other.dims.index(dim):
                raise ValueError(
                    f"the models order their dims differently: {self.dims}, {other.dims}"
                )
            values = other.coords[dim].values if dim in other.coords else None
            if values is not None and self._find_reordering(dim, values) is not None:
                raise ValueError(
                    f"the models order the coordinate {dim!r} differently; "
                    f"apply sortby({dim!r}) to both arrays before fitting them"
                )

    def merge(self, other: "Labels") -> "Labels":
        """The labels of an elementwise result: those that do not conflict, and both masks."""
        if other is NO_LABELS or other is self:
            return self
        masks = [mask for mask in (self.missing_mask, other.missing_mask) if mask is not None]
        merged = other if self.dims is None else self
        if self.dims and other.dims:
            coords = {
                name: coordinate
                for name, coordinate in {**other.coords, **self.coords}.items()
                if np.array_equal(coordinate.values, other.coords.get(name, coordinate).values)
            }
            name = self.name if self.name == other.name else None
            merged = Labels(self.dims, coords, name) if self.dims == other.dims else Labels()
        return merged.with_missing_mask(masks[0] | masks[-1] if masks else None)

    def build_data_array(self, values: HostArray) -> Any:
        """An xarray `DataArray`; coordinates in CF time units become dates."""
        xarray = import_optional("xarray", "io")
        coords = xarray.decode_cf(
            xarray.Dataset(coords={k: tuple(c) for k, c in self.coords.items()})
        )
        array = xarray.DataArray(values, coords.coords, self.dims, self.name, dict(self.attrs))
        for dim, coordinate in self.coords.items():
            if _LEVELS_ATTRIBUTE in coordinate.attrs:
                array = array.drop_vars(dim).set_xindex(coordinate.attrs[_LEVELS_ATTRIBUTE])
        return array


NO_LABELS = Labels()


def _read_values(coordinate: Any) -> HostArray:
    """A coordinate's values; Python numbers and dates get a NumPy dtype, which files can hold."""
    values = np.array(coordinate.values)
    types = set(map(type, values.flat)) if values.dtype == object else set()
    if types == {datetime.date}:
        return values.astype("datetime64[s]")
    return np.array(values.tolist()) if types and types <= {int, float} else values


def _convert_like(values: HostArray, template: HostArray) -> HostArray:
    """Dates in the unit of `template`, and numbers in its precision."""
    is_same_kind = values.dtype.kind == template.dtype.kind and values.dtype.kind in "fmM"
    return values.astype(template.dtype) if is_same_kind else values


def compact_mask(mask: HostArray) -> HostArray:
    """`mask` with length 1 in each mode along which it does not vary."""
    for mode in range(mask.ndim):
        first_slice = mask.take([0], axis=mode)
        mask = first_slice if (mask == first_slice).all() else mask
    return mask
