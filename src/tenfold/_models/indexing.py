"""NumPy's indexing rules, reduced to a list of slices or of indices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tenfold._backend import Array, HostArray, permute, reshape, to_host


@dataclass(frozen=True)
class Selection:
    """A part of a tensor."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    # The key with one item per mode (or None for a new axis).
    key: tuple[Any, ...]

    @property
    def _items(self) -> list[Any]:
        return [item for item in self.key if item is not None and item is not Ellipsis]

    @property
    def _array_modes(self) -> list[int]:
        return [k for k, item in enumerate(self._items) if np.size(item) > 1]

    @property
    def is_outer_product(self) -> bool:
        """Whether the part is a product of one list of slices per mode."""
        return len(self._array_modes) <= 1

    @property
    def rows(self) -> list[HostArray | None]:
        """For an outer product: the slices from each mode, or None for all of them in order."""
        rows: list[HostArray | None] = []
        for item, size in zip(self._items, self.sizes, strict=True):
            if not isinstance(item, slice):
                rows.append(np.ravel(item).astype(np.int64) % size)
            else:
                bounds = item.indices(size)
                rows.append(None if bounds == (0, size, 1) else np.arange(*bounds))
        return rows

    def list_indices(self) -> HostArray:
        """The (m, order) indices of the part's entries, in C order."""
        grids = np.indices(self.sizes, sparse=True)
        columns = [np.broadcast_to(grid, self.sizes)[self.key].ravel() for grid in grids]
        return np.stack(columns, axis=1).astype(np.int64, copy=False)

    def arrange_values(self, values: Array) -> Array:
        """The outer product, or the list of entries, in the shape that NumPy would give."""
        if self.is_outer_product and self._array_modes and self._arrays_are_separated():
            (mode,) = self._array_modes
            values = permute(values, [mode, *(k for k in range(values.ndim) if k != mode)])
        values = reshape(values, self.shape)
        return values if self.shape else values[()]

    def _arrays_are_separated(self) -> bool:
        # NumPy puts the indexed axis first when a slice stands between array or integer indices.
        positions = [k for k, item in enumerate(self.key) if isinstance(item, np.ndarray | int)]
        return positions[-1] - positions[0] >= len(positions)


def parse_index(key: Any, sizes: tuple[int, ...]) -> Selection:
    items = [_convert_index_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    # Indexing an array of zero-byte entries applies NumPy's own checks and gives the shape.
    shape = np.empty(sizes, dtype=np.dtype([]))[tuple(items)].shape
    flat: list[Any] = []
    for item in items:
        is_mask = isinstance(item, np.ndarray) and item.dtype == bool
        flat.extend(np.nonzero(item) if is_mask else [item])
    full_slices = [slice(None)] * (
        len(sizes) - sum(i is not None and i is not Ellipsis for i in flat)
    )
    ellipsis_index = next((k for k, item in enumerate(flat) if item is Ellipsis), len(flat))
    # An ellipsis that stands for no mode stays, since it still separates array indices.
    flat[ellipsis_index : ellipsis_index + bool(full_slices)] = full_slices
    return Selection(shape, sizes, tuple(flat))


def _convert_index_item(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    array = to_host(item)
    if array.ndim == 0 and array.dtype.kind not in "iu":
        raise IndexError(f"an index must be an integer, a slice or an array, not {item!r}")
    if array.ndim == 0:
        return int(array)
    return array.astype(np.int64) if array.size == 0 and array.dtype != bool else array
