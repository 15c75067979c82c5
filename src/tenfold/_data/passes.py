"""One pass over a source: the terms that each region contributes, and their sums."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray
from tenfold._data.missing_masks import MissingMasks
from tenfold._data.source import Region, format_region
from tenfold._linalg.matrix import compute_norm, ldexp
from tenfold._linalg.mode_products import (
    compute_leave_one_out_products,
    expand_core,
    multiply_mode,
)
from tenfold._linalg.reductions import compute_squared_norm, compute_squared_residual

# A Tucker tensor on the host, as its core and a factor or None per mode.
type HostTucker = tuple[HostArray, Sequence[Any]]
# For each merged mode, the indices that a region covers.
type Rows = Sequence[slice | HostArray]
# A name, and a norm or an array. An array's name ends with the modes that it has at full length.
type Term = tuple[Any, float | Array]

# Entries that estimate the mean of a region without missing entries; the mean only starts a fit.
_MEAN_SAMPLE_COUNT = 1021
# Below this squared norm, squares may have underflowed in float32.
_MIN_SAFE_SQUARED_NORM = 1e-20


class MissingEntriesError(Exception):
    """A pass that is meant for complete data has met a missing entry."""


@dataclass
class PartialSums:
    """Norms and arrays, accumulated in double precision over some regions."""

    norms: dict[Any, float] = field(default_factory=dict)
    arrays: dict[Any, HostArray] = field(default_factory=dict)
    masks: MissingMasks | None = None

    def __sizeof__(self) -> int:
        """Dask places tasks and accounts for memory by this size."""
        return sum(array.nbytes for array in self.arrays.values())

    def add_norm(self, name: Any, norm: float) -> None:
        self.norms[name] = math.hypot(self.norms.get(name, 0.0), norm)

    def add_array(self, name: Any, term: HostArray, rows: Rows, shape: Sequence[int]) -> None:
        if name not in self.arrays:
            lengths = [shape[k] if k in name[1:] else n for k, n in enumerate(term.shape)]
            # The sum takes the term's order in memory, in which a short mode is not the fastest.
            dtype = np.result_type(term.dtype, np.float64)
            self.arrays[name] = np.zeros_like(term, dtype, shape=lengths)
        index = tuple(rows[k] if k in name[1:] else slice(None) for k in range(term.ndim))
        self.arrays[name][index] += term

    def get_per_mode(self, label: str) -> dict[int, HostArray]:
        return {name[1]: array for name, array in self.arrays.items() if name[0] == label}


def add_partial_sums(*parts: PartialSums) -> PartialSums:
    """The sum of the parts, which stay unchanged: a cluster may use one of them again."""
    merged_sums = PartialSums()
    for part in parts:
        for name, norm in part.norms.items():
            merged_sums.add_norm(name, norm)
        for name, array in part.arrays.items():
            merged_sums.arrays[name] = merged_sums.arrays.get(name, 0) + array
        if part.masks is not None:
            merged_sums.masks = (
                part.masks if merged_sums.masks is None else merged_sums.masks.merge(part.masks)
            )
    return merged_sums


@dataclass(frozen=True)
class PassTask:
    """Applies `map_region(values, rows)` to regions, after merging each of `merged_modes`.

    The values are divided by 2^exponent and moved beside `template`. If `max_mask_bytes` is set,
    the pass also sums the data's statistics and records its missing entries.
    """

    map_region: Callable[[Array, Rows], Iterable[Term]]
    shape: tuple[int, ...]
    merged_modes: Sequence[Sequence[int]]
    template: Array
    exponent: int = 0
    max_mask_bytes: int | None = None
    allows_missing: bool = True

    @backend.use_full_precision()
    def process_regions(self, items: Iterable[tuple[Region, HostArray]]) -> PartialSums:
        sums = PartialSums()
        if self.max_mask_bytes is not None:
            sums.masks = MissingMasks(self.shape, self.max_mask_bytes)
        with np.errstate(over="ignore", invalid="ignore"):
            for region, values in items:
                self._add_region(sums, region, backend.to_compact(values))
                # The next read must not hold two regions at once.
                del values
        return sums

    def _add_region(self, sums: PartialSums, region: Region, values: HostArray) -> None:
        rows = [_merge_spans(region, self.shape, modes) for modes in self.merged_modes]
        shape = merge_shape(self.shape, self.merged_modes)

        def add_terms(host_values: HostArray, suffix: str = "") -> None:
            merged = host_values.reshape(merge_shape(values.shape, self.merged_modes))
            moved = ldexp(backend.to_device_of(merged, self.template), -self.exponent)
            for name, term in self.map_region(moved, rows):
                if isinstance(term, float):
                    sums.add_norm(name, term)
                else:
                    sums.add_array(
                        (name[0] + suffix, *name[1:]), backend.to_host(term), rows, shape
                    )

        if sums.masks is not None:
            norm, missing_mask = _compute_safe_norm(values), None
            if not math.isfinite(norm):
                if not self.allows_missing:
                    raise MissingEntriesError
                missing_mask = np.isnan(values)
                values = np.where(missing_mask, 0, values)
                if not math.isfinite(norm := _compute_safe_norm(values)):
                    raise ValueError(_describe_overflow(values, region))
                add_terms(missing_mask.astype(values.dtype), " of mask")
            sums.add_norm("data", norm)
            sums.masks.add_region(region, missing_mask)
            step = values.size // _MEAN_SAMPLE_COUNT + 1 if missing_mask is None else 1
            fraction = values.size / math.prod(self.shape)
            sums.add_array(
                ("mean",), np.asarray(values.ravel("K")[::step].mean() * fraction), (), ()
            )
        add_terms(values)


def merge_shape(shape: Sequence[int], merged_modes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple(math.prod(shape[mode] for mode in modes) for modes in merged_modes)


def _merge_spans(region: Region, shape: Sequence[int], modes: Sequence[int]) -> slice | HostArray:
    if len(modes) == 1:
        return region[modes[0]]
    grids = np.ix_(*(np.arange(region[k].start, region[k].stop) for k in modes))
    return np.ravel_multi_index(grids, [shape[k] for k in modes]).ravel()


def _describe_overflow(values: HostArray, region: Region) -> str:
    if np.isfinite(values).all():
        return f"the values in {format_region(region)} are too large for {values.dtype} to sum"
    offsets = np.unravel_index(np.argmax(np.isinf(values)), values.shape)
    index = tuple(int(offset) + span.start for offset, span in zip(offsets, region, strict=True))
    return f"x has an infinity at {index}; set it to NaN, or mask it, to treat it as missing"


def _compute_safe_norm(values: Array) -> float:
    squared_norm = compute_squared_norm(values)
    if _MIN_SAFE_SQUARED_NORM < squared_norm < math.inf or math.isnan(squared_norm):
        return math.sqrt(squared_norm)
    return float(compute_norm(values))


def _select_model(model: HostTucker, values: Array, rows: Rows) -> tuple[Array, list[Array]]:
    core, factors = model
    pairs = list(zip(factors, rows, strict=True))
    core = core[tuple(indices if u is None else slice(None) for u, indices in pairs)]
    local = [u if u is None else backend.asarray_like(u[indices], values) for u, indices in pairs]
    return backend.asarray_like(core, values), local


def _compute_observed_residual(model: HostTucker, values: Array, rows: Rows) -> Array:
    """values − model, with 0 at the missing entries."""
    estimates = expand_core(*_select_model(model, values, rows))
    return backend.get_adapter(values).subtract_observed(values, estimates)


def project_region(
    matrices: Mapping[int, HostArray], subtracted: HostTucker | None, values: Array, rows: Rows
) -> Iterator[Term]:
    """For each mode, the values (or their observed residual) times the other modes' matrices."""
    if subtracted is not None:
        values = _compute_observed_residual(subtracted, values, rows)
        yield "residual", _compute_safe_norm(values)
    local = {k: backend.asarray_like(matrix[:, rows[k]], values) for k, matrix in matrices.items()}
    # The two products with the whole region go along the modes that they shrink most.
    modes = sorted(local, key=lambda k: (local[k].shape[0] / local[k].shape[1], local[k].shape[0]))
    products = compute_leave_one_out_products(
        values, {k: local[k] for k in modes[:1] + modes[:0:-1]}
    )
    yield from ((("projection", mode), product) for mode, product in products.items())


def compress_region(matrix: HostArray, mode: int, values: Array, rows: Rows) -> Iterator[Term]:
    """The values times `matrix` along one mode. A fibre with a missing entry becomes NaN."""
    name = ("compressed", *(k for k in range(values.ndim) if k != mode))
    yield name, multiply_mode(values, backend.asarray_like(matrix[:, rows[mode]], values), mode)


def measure_region(
    models: Sequence[HostTucker], has_missing: bool, values: Array, rows: Rows
) -> Iterator[Term]:
    """The norm of each model's residual on the observed entries."""
    for index, model in enumerate(models):
        if has_missing:
            yield index, _compute_safe_norm(_compute_observed_residual(model, values, rows))
        else:
            yield (
                index,
                math.sqrt(compute_squared_residual(values, *_select_model(model, values, rows))),
            )
