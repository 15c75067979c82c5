"""Tensors that are read one region at a time: on disk, in Dask, or computed on demand."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, as_floating, iter_slices
from tenfold._cf_conventions import create_decoder
from tenfold._data.file_references import reference_by_path
from tenfold._data.memory_maps import release_pages

type Region = tuple[slice, ...]


def is_stored(x: Any) -> bool:
    """Whether x has a shape, a dtype and slicing, but need not be in memory."""
    if isinstance(x, np.memmap | TensorSource):
        return True
    if hasattr(x, "todense") or backend.is_array(x) or getattr(x, "_in_memory", False):
        return False
    return all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__"))


class _AcceleratorView:
    """An accelerator's array, of which slicing copies only the selected part to the host."""

    # The name by which xarray says the same.
    _in_memory = True

    def __init__(self, array: Array) -> None:
        self._array, self.shape = array, tuple(array.shape)
        backend.check_tensor_shape(self.shape)
        self.dtype = self[(slice(0, 1),) * len(self.shape)].dtype

    def __getitem__(self, region: Region) -> HostArray:
        return backend.move_input_to_host(self._array[region])


def view_on_host(x: Any) -> Any:
    """`x` in a form that `TensorSource` can read, without a whole copy from an accelerator."""
    return _AcceleratorView(x) if backend.is_on_accelerator(x) else backend.move_input_to_host(x)


class TensorSource:
    """Reads regions of an array in its own order and chunks, and can be sent to another process."""

    def __init__(self, array: Any, decoder: Callable[[HostArray], HostArray] | None = None) -> None:
        self._decode = decoder or create_decoder(array) or np.asarray
        if hasattr(array, "variable") and (array.chunks or not is_stored(array)):
            # An xarray object that wraps a Dask array or one in memory.
            array = array.data
        self.array = array
        if any(size != size for size in array.shape):
            raise ValueError("x has chunks of unknown size; call compute_chunk_sizes() on it")
        self.shape = tuple(map(int, array.shape))
        backend.check_tensor_shape(self.shape)
        self.dtype = as_floating("x", self._decode(np.zeros(1, array.dtype))).dtype
        order = backend.get_memory_order(array) if backend.is_host_array(array) else None
        self._order = order or list(range(len(self.shape)))
        self.observed: Any = None

    def with_observed(self, observed: Any) -> Self:
        """The source with NaN wherever `observed`, an array or a stored array, is false."""
        source = copy.copy(self)
        source.observed = observed if is_stored(observed) else backend.to_host(observed)
        check_mask_shape(source.observed, self.shape)
        return source

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        """The size of the largest chunk as it is stored, which its library decodes whole."""
        return math.prod(self._get_chunk_sides()) * np.dtype(self.array.dtype).itemsize

    def _get_chunk_sides(self) -> list[int]:
        return [
            min(length, ends[1] if isinstance(ends, range) else int(max(np.diff(ends))))
            for length, ends in zip(self.shape, self._get_chunk_edges(), strict=True)
        ]

    def _get_chunk_edges(self) -> list[Sequence[int]]:
        """For each mode, the indices at which its chunks begin and end."""
        encoding = getattr(self.array, "encoding", {})
        chunks = getattr(self.array, "chunks", None) or encoding.get("chunksizes")
        chunks = chunks or encoding.get("chunks") or [1] * len(self.shape)
        return [
            [0, *itertools.accumulate(sizes)]
            if isinstance(sizes, tuple)
            else range(0, length + sizes, sizes)
            for sizes, length in zip(chunks, self.shape, strict=True)
        ]

    def split_into_regions(self, entry_count: int, max_chunk_entries: int) -> list[Region]:
        """Regions of whole chunks, in storage order, with about `entry_count` entries each.

        Only a chunk with more than `max_chunk_entries` is split.
        """
        edges, sides = self._get_chunk_edges(), self._get_chunk_sides()
        if math.prod(sides) > max_chunk_entries:
            edges, sides = [range(length + 1) for length in self.shape], [1] * len(sides)
        spans = {}
        for mode in reversed(self._order):
            chunk_count = max(int(entry_count // math.prod(sides)), 1)
            ends = [edges[mode][s.stop] for s in iter_slices(len(edges[mode]) - 1, chunk_count)]
            ends[-1] = self.shape[mode]
            spans[mode] = [slice(a, b) for a, b in itertools.pairwise([0, *ends]) if a < b]
            sides[mode] = min(chunk_count * sides[mode], self.shape[mode])
        return [
            tuple(region[self._order.index(mode)] for mode in range(len(sides)))
            for region in itertools.product(*(spans[mode] for mode in self._order))
        ]

    def read_region(self, region: Region) -> HostArray:
        """The region in floating point, with NaN at its missing entries."""
        try:
            raw = self.array[region]
            if backend.is_dask_array(raw):
                raw = raw.compute(scheduler="synchronous")
            values = self.decode_region(raw, region)
        except (MemoryError, ImportError):
            raise
        except Exception as error:
            # Every library has its own exceptions for a chunk that is corrupt or unreachable.
            raise OSError(f"cannot read {format_region(region)} of the data: {error}") from error
        return self.apply_observed(values, region)

    def iter_regions(
        self, regions: Iterable[Region], advance: Callable[[int], Any] = int
    ) -> Iterator[tuple[Region, HostArray]]:
        for region in regions:
            yield region, self.read_region(region)
            release_pages(self.array)
            advance(1)

    def apply_observed(self, values: HostArray, region: Region) -> HostArray:
        if self.observed is None:
            return values
        return np.where(validate_mask(self.observed[region], values.shape), values, np.nan)

    def decode_region(self, raw: Any, region: Region) -> HostArray:
        if isinstance(raw, np.ma.MaskedArray):
            raw = np.where(np.ma.getmaskarray(raw), np.nan, as_floating("x", raw.data))
        values = self._decode(np.asarray(backend.to_host(raw)))
        if values.shape != (shape := tuple(span.stop - span.start for span in region)):
            raise ValueError(f"the result has shape {values.shape}, expected {shape}")
        return as_floating("x", values).astype(self.dtype, copy=False)

    def read_all(self) -> HostArray:
        region = tuple(slice(0, length) for length in self.shape)
        if backend.is_dask_array(self.array):
            return self.apply_observed(self.decode_region(self.array.compute(), region), region)
        return self.read_region(region)

    def __copy__(self) -> Self:
        source = object.__new__(type(self))
        vars(source).update(vars(self))
        return source

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            name: reference_by_path(getattr(self, name)) for name in ("array", "observed")
        }


def check_mask_shape(observed: Any, shape: tuple[int, ...]) -> None:
    if tuple(observed.shape) != shape:
        raise ValueError(f"observed must have the data's shape {shape}, not {observed.shape}")


def validate_mask(observed: Any, shape: tuple[int, ...]) -> HostArray:
    mask = backend.to_host(observed)
    check_mask_shape(mask, shape)
    if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise ValueError("observed must hold True and False, or 1 and 0; it takes no weights")
    return mask.astype(bool, copy=False)


def format_region(region: Region) -> str:
    return f"[{', '.join(f'{span.start}:{span.stop}' for span in region)}]"
