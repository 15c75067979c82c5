"""Entries that are stored exactly and apart from the rest: masked, non-finite and extreme ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.bits import BitReader, BitWriter, raise_corrupt
from tenfold._codec.integer_arrays import read_differences, write_differences

_SAMPLE_SIZE = 4096
# An outlier is further from the bulk of the data than this many times the bulk's range.
_OUTLIER_DISTANCE = 64
# The fraction of the sample at each end that the bulk excludes.
_TAIL_FRACTION = 0.002
# Outliers cost their raw bytes, so they must be rare or all equal.
_MAX_OUTLIER_FRACTION = 0.005
# A background is this fraction of the entries, and follows itself this often.
_MIN_BACKGROUND_FRACTION, _MIN_BACKGROUND_COHERENCE = 0.08, 0.8


class Label(IntEnum):
    REGULAR = 0
    NAN = 1
    MASKED = 2
    POSITIVE_INFINITY = 3
    NEGATIVE_INFINITY = 4
    LOW_OUTLIER = 5
    HIGH_OUTLIER = 6
    BACKGROUND = 7
    # The lossy value would equal a masked array's fill value, and so pass for a missing one.
    NEAR_FILL_VALUE = 8


_NON_FINITE_VALUES = {
    Label.NAN: np.nan,
    Label.POSITIVE_INFINITY: np.inf,
    Label.NEGATIVE_INFINITY: -np.inf,
}
_OUTLIER_LABELS = Label.LOW_OUTLIER, Label.HIGH_OUTLIER, Label.BACKGROUND, Label.NEAR_FILL_VALUE


def write_raw(writer: BitWriter, values: HostArray) -> None:
    writer.write_bytes(values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes())


def read_raw(reader: BitReader, count: int, dtype: np.dtype[Any]) -> HostArray:
    data = reader.read_bytes(count * dtype.itemsize)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype)


@dataclass(frozen=True, eq=False)
class SpecialValues:
    labels: HostArray
    # For each of `_OUTLIER_LABELS`: its values in C order, or one value if all are equal.
    outliers: list[HostArray]

    def restore(self, decoded: HostArray) -> HostArray:
        """`decoded` with the special values in place. Masked entries become zero."""
        result = np.where(self.labels == Label.REGULAR, decoded, 0).astype(
            decoded.dtype, copy=False
        )
        if result.dtype.kind == "f":
            for label, value in _NON_FINITE_VALUES.items():
                np.copyto(result, value, where=self.labels == label)
        for label, values in zip(_OUTLIER_LABELS, self.outliers, strict=True):
            if len(values):
                result[self.labels == label] = values
        return result

    @cached_property
    def encoding(self) -> BitWriter:
        writer = BitWriter()
        # Only the labels in use are coded, as consecutive integers.
        is_used = np.array([label == Label.REGULAR or int(label) in self.labels for label in Label])
        writer.write_bits(is_used[1:].view(np.uint8))
        write_differences(writer, (np.cumsum(is_used) - 1).astype(np.int8)[self.labels])
        for values in self.outliers:
            writer.write_unsigned(len(values))
            write_raw(writer, values)
        return writer

    @classmethod
    def read(cls, reader: BitReader, shape: Sequence[int], dtype: np.dtype[Any]) -> "SpecialValues":
        used = np.flatnonzero([1, *reader.read_bits(len(Label) - 1)]).astype(np.int8)
        labels, outliers = used.take(read_differences(reader, shape), mode="clip"), []
        for label in _OUTLIER_LABELS:
            outliers.append(read_raw(reader, count := reader.read_unsigned(), dtype))
            if count > 1 and count != np.count_nonzero(labels == label):
                raise_corrupt("the number of outliers does not match their labels")
        return cls(labels, outliers)


def _find_outlier_limits(values: HostArray, bound: float) -> tuple[float, float]:
    """Limits around the bulk of the values, which excludes a frequent extreme such as −9999."""
    indices = np.random.default_rng(0).integers(0, len(values), _SAMPLE_SIZE)
    sample = np.sort(values if len(values) <= _SAMPLE_SIZE else values[indices])
    inner = sample[(sample > sample[0]) & (sample < sample[-1])]
    if len(inner) < 16:
        inner = sample
    tail = int(len(inner) * _TAIL_FRACTION)
    low, high = float(inner[tail]), float(inner[-1 - tail])
    distance = _OUTLIER_DISTANCE * max(high - low, _OUTLIER_DISTANCE * bound)
    return low - distance, high + distance


def find_special_values(x: HostArray, mask: HostArray | None, bound: float) -> SpecialValues | None:
    """None if every entry is regular."""
    labels = None
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        labels = np.isnan(x).view(np.int8)
        labels[x == np.inf], labels[x == -np.inf] = Label.POSITIVE_INFINITY, Label.NEGATIVE_INFINITY
    if mask is not None and mask.any():
        labels = np.where(mask, np.int8(Label.MASKED), 0 if labels is None else labels)
    regular = x.ravel() if labels is None else x[labels == Label.REGULAR]
    outliers = [regular[:0]] * len(_OUTLIER_LABELS)
    if len(regular):
        low, high = map(np.float64, _find_outlier_limits(regular, bound))
        tests = (np.less, low, regular.min()), (np.greater, high, regular.max())
        for index, (compare, limit, extreme) in enumerate(tests):
            if not compare(extreme, limit):
                continue
            is_outlier = compare(x, limit) & (labels is None or labels == Label.REGULAR)
            values = x[is_outlier]
            is_constant = (values == extreme).all()
            if is_constant or len(values) <= _MAX_OUTLIER_FRACTION * x.size:
                outliers[index] = values[:1] if is_constant else values
                labels = np.where(
                    is_outlier, np.int8(_OUTLIER_LABELS[index]), 0 if labels is None else labels
                )
    return None if labels is None else SpecialValues(labels, outliers)


def add_background(special: SpecialValues | None, x: HostArray) -> SpecialValues | None:
    """`special` with the most frequent regular value set apart, such as 0 over land.

    None if no value is frequent and fills whole regions.
    """
    flat, labels = x.ravel(), 0 if special is None else special.labels
    indices = np.random.default_rng(0).integers(0, max(len(flat) - 1, 1), _SAMPLE_SIZE)
    if special is not None:
        indices = indices[special.labels.ravel()[indices] == Label.REGULAR]
    values, counts = np.unique_counts(flat[indices])
    if len(values) < 3 or counts.max() < _MIN_BACKGROUND_FRACTION * len(indices):
        return None
    background = values[counts.argmax(), None]
    successors = flat[indices[flat[indices] == background] + 1]
    if np.mean(successors == background) < _MIN_BACKGROUND_COHERENCE:
        return None
    outliers = [flat[:0]] * len(_OUTLIER_LABELS) if special is None else list(special.outliers)
    outliers[_OUTLIER_LABELS.index(Label.BACKGROUND)] = background
    is_background = (x == background) & (labels == Label.REGULAR)
    return SpecialValues(np.where(is_background, np.int8(Label.BACKGROUND), labels), outliers)


def protect_fill_value(
    special: SpecialValues | None, x: HostArray, decoded: HostArray, fill_value: Any
) -> SpecialValues | None:
    """Also store the regular entries of x that would be decoded to `fill_value`."""
    collisions = (decoded == fill_value) & (x != fill_value)
    if special is not None:
        collisions &= special.labels == Label.REGULAR
    if not collisions.any():
        return special
    labels, outliers = (
        (0, [x.ravel()[:0]] * 3) if special is None else (special.labels, special.outliers[:3])
    )
    return SpecialValues(
        np.where(collisions, np.int8(Label.NEAR_FILL_VALUE), labels), [*outliers, x[collisions]]
    )
