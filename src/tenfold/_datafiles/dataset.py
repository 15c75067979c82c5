"""The contents of a data file in any format: variables in groups, with their attributes."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tenfold._cf_conventions import Decoder, create_attribute_decoder

# The name under which an array without one is written.
DEFAULT_NAME = "data"
# Names listed in a message before the rest are only counted.
_MAX_LISTED_NAMES = 40
# The CF attributes whose values name variables that describe the grid.
_GRID_ATTRIBUTES = (
    "coordinates", "bounds", "climatology", "grid_mapping", "formula_terms", "cell_measures",
    "geometry", "mesh", "node_coordinates", "node_count", "part_node_count", "interior_ring",
    "face_coordinates", "edge_coordinates", "face_node_connectivity", "edge_node_connectivity",
)  # fmt: skip
# The units by which CF identifies a latitude, a longitude or a time.
_COORDINATE_UNITS = re.compile(r"degrees?_?(north|east|N|E)$|\w+ since ")
REFERENCE_ATTRIBUTES = (*_GRID_ATTRIBUTES, "ancillary_variables")


@dataclass(frozen=True)
class Variable:
    """An array as it is stored, before any fill value, scale or offset is applied.

    `values` is a NumPy array or a `LazyArray`. `encoding` holds JSON-compatible details of the
    source format ("is_netcdf", "is_matlab", "unlimited_dims", "enum", "scales", "image",
    "itemsize") and of restored values ("bound", "dtype", "may_have_nan").
    """

    values: Any
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    encoding: dict[str, Any] = field(default_factory=dict)

    def create_decoder(self) -> Decoder | None:
        is_netcdf = self.encoding.get("is_netcdf", False)
        return create_attribute_decoder(self.attrs, self.values.dtype, is_netcdf)


@dataclass(frozen=True)
class Dataset:
    """Variables and group attributes by path, without a leading slash; the root group is ""."""

    variables: dict[str, Variable]
    group_attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Further paths of variables, as HDF5 has them, mapped to the path in `variables`.
    links: dict[str, str] = field(default_factory=dict)
    # Whether the file holds one array, which has no name.
    is_unnamed: bool = False
    # Objects that could not be read, mapped to the reason.
    unreadable: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_unnamed(cls, variable: Variable) -> "Dataset":
        return cls({DEFAULT_NAME: variable}, is_unnamed=True)

    def list_groups(self) -> list[str]:
        """Return the path of every group, parents first."""
        paths = [*self.variables, *(f"{group}/x" for group in self.group_attrs if group)]
        return sorted({"", *(group for path in paths for group in list_parent_groups(path))})

    def resolve_name(self, name: str, referrer: str) -> str | None:
        """Return the variable that `name` means in the group of `referrer`, or in one above it."""
        for group in list_parent_groups(referrer):
            path = posixpath.normpath(posixpath.join("/", group, name)).lstrip("/")
            if path in self.variables:
                return path
        return None

    def find_references(self, path: str, attributes: Iterable[str]) -> dict[str, str]:
        """Map the names in the given attributes of a variable to the paths that they mean."""
        attrs = self.variables[path].attrs
        names = [name for key in attributes for name in _split_names(key, attrs.get(key, ""))]
        return {name: resolved for name in names if (resolved := self.resolve_name(name, path))}

    def find_coordinates(self, path: str) -> dict[str, str]:
        """Map the names of a variable's coordinates to their paths."""
        variable = self.variables[path]
        names = [*(variable.dims or ()), *variable.encoding.get("scales", ())]
        resolved = {name: self.resolve_name(name, path) for name in names}
        resolved |= self.find_references(path, ["coordinates"])
        return {posixpath.basename(other): other for other in resolved.values() if other}

    def list_data_variables(self) -> list[str]:
        """Return the numeric variables that are not coordinates and do not describe the grid."""
        grid_paths = {
            self.resolve_name(name, f"{group}/x".lstrip("/"))
            for group, attrs in self.group_attrs.items()
            for name in _split_names("coordinates", attrs.get("coordinates", ""))
        }
        for path, variable in self.variables.items():
            references = self.find_references(path, _GRID_ATTRIBUTES) | self.find_coordinates(path)
            # Some writers list a variable among its own coordinates.
            is_index = variable.dims == (posixpath.basename(path),)
            grid_paths |= {other for other in references.values() if other != path or is_index}
        return [
            path
            for path, variable in self.variables.items()
            if path not in grid_paths
            and variable.values.dtype.kind in "biufc"
            and not _COORDINATE_UNITS.match(convert_to_text(variable.attrs.get("units", "")))
        ]

    def resolve_key(self, file_path: Path, key: str) -> str:
        path = self.links.get(key.lstrip("/"), key.lstrip("/"))
        if key in self.variables or path in self.variables:
            return key if key in self.variables else path
        if path in self.unreadable:
            raise ValueError(f"cannot read {key!r} in {file_path}: {self.unreadable[path]}")
        if self.is_unnamed:
            raise ValueError(f"{file_path} holds one array without a name, so {key!r} names none")
        listing = self._format_names(self.variables)
        raise ValueError(f"{file_path} has no array {key!r}; it holds {listing}")

    def choose_variable(self, file_path: Path, key: str | None) -> str:
        """Return the variable that `key` names, or else the only one of the highest class.

        The classes are data variables of order two or more, and those of order one.
        """
        if key is not None or self.is_unnamed:
            return self.resolve_key(file_path, key or next(iter(self.variables)))
        orders = {path: self._get_order(path) for path in self.list_data_variables()}
        paths = [p for p in orders if orders[p] >= 2] or [p for p in orders if orders[p] == 1]
        if len(paths) == 1:
            return paths[0]
        listing = self._format_names(paths or self.variables)
        if paths:
            raise ValueError(f"{file_path} holds several arrays; pick one with --key: {listing}")
        raise ValueError(f"{file_path} has no numeric data array; it holds {listing}")

    def _get_order(self, path: str) -> int:
        variable = self.variables[path]
        # MATLAB stores scalars and vectors as matrices too.
        min_size = 2 if variable.encoding.get("is_matlab") else 0
        return sum(size >= min_size for size in variable.values.shape)

    def _format_names(self, paths: Iterable[str]) -> str:
        names = [f"{path} {self.variables[path].values.shape}" for path in paths]
        suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" * (len(names) > _MAX_LISTED_NAMES)
        return (", ".join(names[:_MAX_LISTED_NAMES]) or "nothing") + suffix

    def get_dims(self) -> dict[str, tuple[str, ...]]:
        """Return the dimension names of each variable; a generated name has only one size."""
        generated: dict[tuple[int, int], str] = {}
        return {
            path: variable.dims
            or tuple(
                generated.setdefault((mode, size), f"mode{len(generated)}")
                for mode, size in enumerate(variable.values.shape)
            )
            for path, variable in self.variables.items()
        }


def list_parent_groups(path: str) -> list[str]:
    """Return the groups that contain `path`, from the innermost to the root."""
    return [str(parent).lstrip("/") for parent in PurePosixPath("/", path).parents]


def _split_names(attribute: str, value: Any) -> Iterator[str]:
    for word in " ".join(map(convert_to_text, np.ravel(value))).split():
        # "term:" is a keyword, except in `grid_mapping`, where it names a variable.
        if not word.endswith(":") or attribute == "grid_mapping":
            yield word.removesuffix(":")


def convert_to_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
