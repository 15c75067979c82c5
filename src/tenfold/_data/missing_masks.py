"""The missing entries of streamed data, recorded region by region within a memory limit."""

import copy
import math
from typing import Self

import numpy as np

from tenfold._backend import HostArray
from tenfold._data.source import Region
from tenfold._models.labels import compact_mask


class MissingMasks:
    """Counts the missing entries of each slice, and keeps their mask if it fits in `max_bytes`."""

    def __init__(self, shape: tuple[int, ...], max_bytes: int) -> None:
        self._shape, self._max_bytes = shape, max_bytes
        self.slice_counts = [np.zeros(length, np.int64) for length in shape]
        # The regions of each distinct compact mask, by its shape and bytes; None over the limit.
        self.regions: dict[tuple[tuple[int, ...], bytes], list[Region]] | None = {}

    @property
    def count(self) -> int:
        return int(self.slice_counts[0].sum())

    @property
    def empty_slices(self) -> dict[int, tuple[int, ...]]:
        """For each mode that has any, the slices with no observed entry."""
        entry_count = math.prod(self._shape)
        slices = (np.flatnonzero(c == entry_count // len(c)).tolist() for c in self.slice_counts)
        return {mode: tuple(indices) for mode, indices in enumerate(slices) if indices}

    def add_region(self, region: Region, mask: HostArray | None) -> None:
        compact = np.zeros((1,) * len(region), bool) if mask is None else compact_mask(mask)
        for mode, span in enumerate(region if mask is not None else ()):
            counts = compact.sum(axis=tuple(k for k in range(compact.ndim) if k != mode))
            repeats = math.prod(s.stop - s.start for s in region) // (span.stop - span.start)
            self.slice_counts[mode][span] += counts * (repeats * len(counts) // compact.size)
        self._record((compact.shape, compact.tobytes()), [region])

    def _record(self, key: tuple[tuple[int, ...], bytes], regions: list[Region]) -> None:
        if self.regions is not None:
            is_new = key not in self.regions
            self.regions.setdefault(key, []).extend(regions)
            if is_new and sum(len(content) for _, content in self.regions) > self._max_bytes:
                self.regions = None

    def merge(self, other: Self) -> Self:
        merged = copy.deepcopy(self)
        for counts, other_counts in zip(merged.slice_counts, other.slice_counts, strict=True):
            counts += other_counts
        if other.regions is None:
            merged.regions = None
        for key, regions in (other.regions or {}).items():
            MissingMasks._record(merged, key, regions)
        return merged

    def assemble(self) -> HostArray | None:
        """The mask, with length 1 in modes that it repeats along; None if empty or too large."""
        if self.regions is None or not self.count:
            return None
        shape = [1 if self._repeats_along(k) else n for k, n in enumerate(self._shape)]
        if math.prod(shape) > self._max_bytes:
            return None
        mask = np.zeros(shape, bool)
        for (compact_shape, content), regions in self.regions.items():
            for region in regions:
                index = tuple(
                    s if n > 1 else slice(None) for s, n in zip(region, shape, strict=True)
                )
                mask[index] = np.frombuffer(content, bool).reshape(compact_shape)
        return mask

    def _repeats_along(self, mode: int) -> bool:
        # Regions form a grid, so those that differ in `mode` alone must have one mask.
        keys: dict[Region, object] = {}
        return all(
            key[0][mode] == 1 and keys.setdefault(region[:mode] + region[mode + 1 :], key) is key
            for key, regions in (self.regions or {}).items()
            for region in regions
        )
