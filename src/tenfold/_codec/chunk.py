"""One chunk to bytes and back. Chunks share nothing, so any thread or process can take one."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tenfold._backend import Array, HostArray
from tenfold._codec.bits import BitReader, BitWriter, raise_corrupt
from tenfold._codec.bounds import Bound
from tenfold._codec.entropy import SMALL_ENTRY_COUNT
from tenfold._codec.prediction_method import (
    GridQuantizer,
    decode_lossless,
    decode_prediction,
    encode_lossless,
)
from tenfold._codec.special_values import (
    Label,
    SpecialValues,
    add_background,
    find_special_values,
    protect_fill_value,
    read_raw,
    write_raw,
)
from tenfold._codec.statistics import ErrorStatistics, measure_error, summarize_values
from tenfold._codec.task import SAFETY_MARGIN, CodingTask, Encoding
from tenfold._codec.transform_method import decode_transform, encode_transform

# Upper bounds on the memory that encoding or decoding takes, as benchmarks/codec.py measures:
# for each entry, and for tables and buffers, which are smaller for a small chunk.
WORKING_BYTES_PER_ENTRY, _TABLE_BYTES = 160, 6_000_000
# Contexts take time in proportion to the order, so further modes are merged.
_MAX_ORDER = 5
# Prediction is tried when this multiple of its estimated size is below the transform's size.
_TRIAL_FACTOR, _SMALL_TRIAL_FACTOR = 1.0, 0.6
# A background is set apart only if its outline takes less than this fraction of the size.
_MAX_BACKGROUND_COST = 0.85


class Method(IntEnum):
    TRANSFORM = 0
    PREDICTION = 1
    LOSSLESS = 2
    CONSTANT = 3
    RAW = 4


_METHOD_BITS, _PART_LENGTH_BYTES = 3, 4
_DECODERS: dict[int, Callable[[BitReader, Sequence[int], np.dtype[Any]], HostArray]] = {
    Method.TRANSFORM: decode_transform,
    Method.PREDICTION: decode_prediction,
    Method.LOSSLESS: decode_lossless,
    Method.CONSTANT: lambda reader, shape, dtype: np.full(shape, read_raw(reader, 1, dtype)[0]),
    Method.RAW: lambda reader, shape, dtype: read_raw(reader, math.prod(shape), dtype),
}


class EncodedChunk(NamedTuple):
    data: bytes
    statistics: ErrorStatistics


def estimate_working_bytes(entry_count: int) -> int:
    """The memory that one thread needs for a chunk."""
    entry_bytes = WORKING_BYTES_PER_ENTRY * entry_count
    return entry_bytes + min(_TABLE_BYTES, 2 * entry_bytes)


def _get_coding_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Without modes of size 1, and with the smallest adjacent pairs merged to `_MAX_ORDER`."""
    sizes = [size for size in shape if size > 1] or [1]
    while len(sizes) > _MAX_ORDER:
        index = int(np.argmin(np.multiply(sizes[:-1], sizes[1:])))
        sizes[index : index + 2] = [sizes[index] * sizes[index + 1]]
    return tuple(sizes)


def _store_raw(values: HostArray, decoded: HostArray) -> Encoding:
    writer = BitWriter()
    write_raw(writer, values)
    return Encoding(writer, decoded)


def _encode_constant(task: CodingTask) -> Encoding | None:
    """None unless one value meets the bound."""
    flat, value = task.values.ravel(), task.minimum
    if task.minimum < task.maximum:
        sample = flat[:: len(flat) // 1000 | 1]
        if not task.bound or (
            task.ignored is None and summarize_values(sample).std > 1.5 * task.bound
        ):
            return None
        center = float(task.minimum) / 2 + float(task.maximum) / 2
        if not task.is_pointwise:
            center = summarize_values(
                flat if task.ignored is None else task.values[~task.ignored]
            ).mean.real
        center = center if flat.dtype.kind == "f" else round(center)
        value = min(max(center, task.minimum.item()), task.maximum.item())
    elif (
        flat.dtype.kind == "f"
        and np.signbit(flat).any() != np.signbit(flat).all()
        and not task.bound
    ):
        return None
    constant = np.array([value], flat.dtype)
    decoded = np.broadcast_to(constant, task.values.shape)
    is_within = task.minimum == task.maximum or task.measure_error(decoded) <= task.bound
    return _store_raw(constant, decoded) if is_within else None


def _encode_regular(task: CodingTask) -> tuple[Method, Encoding]:
    """The smallest encoding among the methods that are likely to be."""
    if encoding := _encode_constant(task):
        return Method.CONSTANT, encoding
    encodings: dict[Method, Encoding] = {}
    if not task.needs_lossless:
        grid, is_small = GridQuantizer(task), task.values.size < SMALL_ENTRY_COUNT
        estimate = grid.estimate_bit_count() * (_SMALL_TRIAL_FACTOR if is_small else _TRIAL_FACTOR)
        if encoding := encode_transform(task, math.inf if is_small else estimate):
            encodings[Method.TRANSFORM] = encoding
        if (not encoding or estimate < encoding.writer.bit_count) and (encoding := grid.encode()):
            encodings[Method.PREDICTION] = encoding
    if not encodings:
        encodings[Method.LOSSLESS] = encode_lossless(task)
    method = min(encodings, key=lambda method: encodings[method].writer.bit_count)
    return method, encodings[method]


def _create_task(
    x: HostArray, special: SpecialValues | None, bound: Bound, template: Array | None
) -> CodingTask:
    is_pointwise = bound.kind == "atol"
    value = bound.value * (1 if is_pointwise else 1 - SAFETY_MARGIN)
    if special is None:
        return CodingTask(x, None, value, is_pointwise, x.min(), x.max(), template)
    ignored = special.labels != Label.REGULAR
    regular = x[~ignored]
    if not len(regular):
        return CodingTask(np.zeros_like(x), None, value, True, *np.zeros(2, x.dtype))
    if not is_pointwise:
        # Outliers are exact, and count in the mean.
        outlier_count = np.count_nonzero(special.labels >= Label.LOW_OUTLIER)
        value = min(value * math.sqrt(1 + outlier_count / len(regular)), np.finfo(float).max)
    sample = np.sort(regular[:: len(regular) // 1000 | 1])
    values = np.where(ignored, sample[len(sample) // 2], x)
    return CodingTask(values, ignored, value, is_pointwise, regular.min(), regular.max(), template)


def _write_special_values(special: SpecialValues | None) -> BitWriter:
    return BitWriter() if special is None else special.encoding


def _encode_values(
    x: HostArray, mask: HostArray | None, bound: Bound, template: Array | None
) -> tuple[SpecialValues | None, Method, Encoding]:
    """Encode x, and again with its background set apart if that may be smaller."""
    special = find_special_values(x, mask, bound.value)
    method, encoding = _encode_regular(_create_task(x, special, bound, template))
    if method <= Method.PREDICTION and (other := add_background(special, x)):
        size = _write_special_values(special).bit_count + encoding.writer.bit_count
        if other.encoding.bit_count < _MAX_BACKGROUND_COST * size:
            other_method, other_encoding = _encode_regular(_create_task(x, other, bound, template))
            if other.encoding.bit_count + other_encoding.writer.bit_count < size:
                return other, other_method, other_encoding
    return special, method, encoding


def encode_chunk(
    block: HostArray, bound: Bound, template: Array | None = None, measure: bool = True
) -> EncodedChunk:
    """Encode an array or a masked array within a bound of the kind `atol` or `rmse`.

    The transform is computed on the device of `template`. Without `measure`, the statistics
    hold only the sizes.
    """
    block = block.astype(block.dtype.newbyteorder("="), order="C", copy=False)
    if block.dtype.kind == "b":
        block, bound = block.astype(np.uint8), Bound("atol", 0.0)
    encode_block = _encode_complex if block.dtype.kind == "c" else _encode_real
    data, decoded = encode_block(block, bound, template)
    statistics = ErrorStatistics(raw_nbytes=block.nbytes)
    if measure:
        statistics = measure_error(block, decoded)
    return EncodedChunk(data, statistics + ErrorStatistics(nbytes=len(data)))


def _encode_complex(
    block: HostArray, bound: Bound, template: Array | None
) -> tuple[bytes, HostArray]:
    """The chunks of the real and the imaginary part, and the length of the first."""

    def count_valid_entries(values: HostArray) -> int:
        return int(np.count_nonzero(np.ma.filled(np.isfinite(values), False)))

    def encode_part(part: HostArray) -> tuple[bytes, HostArray]:
        # Each part has half of the squared error. An entry whose other part is not finite is in
        # this part's mean, but not in that of the complex errors.
        fraction = 0.5 * (1 - SAFETY_MARGIN)
        if bound.kind == "rmse":
            fraction *= count_valid_entries(block) / max(count_valid_entries(part), 1)
        return _encode_real(part, Bound(bound.kind, bound.value * math.sqrt(fraction)), template)

    (real_data, real), (imaginary_data, imaginary) = map(encode_part, (block.real, block.imag))
    length = len(real_data).to_bytes(_PART_LENGTH_BYTES, "little")
    return real_data + imaginary_data + length, _join_parts(real, imaginary)


def _join_parts(real: HostArray, imaginary: HostArray) -> HostArray:
    # Multiplying by 1j would turn an infinity into NaN.
    pairs = np.stack([np.ma.getdata(real), np.ma.getdata(imaginary)], axis=-1)
    values = pairs.view(f"c{2 * real.itemsize}")[..., 0]
    return np.ma.MaskedArray(values, real.mask) if isinstance(real, np.ma.MaskedArray) else values


def _encode_real(block: HostArray, bound: Bound, template: Array | None) -> tuple[bytes, HostArray]:
    """The chunk, and the values that it decodes to."""
    shape = _get_coding_shape(block.shape)
    x = np.ascontiguousarray(np.ma.getdata(block)).reshape(shape)
    mask = np.ma.getmaskarray(block).reshape(shape) if np.ma.isMaskedArray(block) else None
    special, method, (payload, decoded) = _encode_values(x, mask, bound, template)
    if isinstance(block, np.ma.MaskedArray):
        special = protect_fill_value(special, x, decoded, block.fill_value)
    labels = _write_special_values(special)
    if special is not None:
        decoded = special.restore(decoded)
    if labels.bit_count + payload.bit_count > 8 * x.nbytes and not np.ma.is_masked(block):
        method, (payload, decoded), labels = Method.RAW, _store_raw(x, x), BitWriter()
    elif payload.bit_count > 8 * x.nbytes:
        method, (payload, decoded) = Method.RAW, _store_raw(x, x)
    writer = BitWriter()
    writer.write_fixed(mask is not None, 1)
    writer.write_fixed(labels.bit_count > 0, 1)
    writer.write_fixed(method, _METHOD_BITS)
    writer.extend(labels)
    writer.extend(payload)
    return writer.to_bytes(), decoded


def is_masked_chunk(data: bytes) -> bool:
    """Whether `decode_chunk` returns a masked array."""
    return bool(BitReader(data[:1]).read_fixed(1))


def decode_chunk(data: bytes, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
    """The inverse of `encode_chunk`, in native byte order."""
    if dtype.kind == "b":
        return decode_chunk(data, shape, np.dtype(np.uint8)).astype(bool)
    if dtype.kind == "c":
        parts, length = data[:-_PART_LENGTH_BYTES], data[-_PART_LENGTH_BYTES:]
        split, part_dtype = int.from_bytes(length, "little"), np.finfo(dtype).dtype
        real = decode_chunk(parts[:split], shape, part_dtype)
        return _join_parts(real, decode_chunk(parts[split:], shape, part_dtype))
    reader, coding_shape, dtype = BitReader(data), _get_coding_shape(shape), dtype.newbyteorder("=")
    is_masked, has_labels = reader.read_fixed(1), reader.read_fixed(1)
    if (method := reader.read_fixed(_METHOD_BITS)) not in _DECODERS:
        raise_corrupt(f"there is no coding method {method}")
    special = SpecialValues.read(reader, coding_shape, dtype) if has_labels else None
    # Only fields that no encoder writes can overflow.
    with np.errstate(all="ignore"):
        x = _DECODERS[method](reader, coding_shape, dtype).reshape(coding_shape)
    if reader.remaining_bit_count >= 8:
        raise_corrupt("a chunk is longer than its fields")
    x = (x if special is None else special.restore(x)).reshape(shape)
    if not is_masked:
        return x
    mask = np.zeros(shape, bool) if special is None else special.labels == Label.MASKED
    return np.ma.MaskedArray(x, mask.reshape(shape))
