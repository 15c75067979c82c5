"""Coding by transform: a basis for each mode, a quantized Tucker core, and integer corrections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenfold._backend import HostArray, to_device_of, use_full_precision
from tenfold._codec.bases import MAX_BLOCK_LENGTH, Basis, transform_pyramid
from tenfold._codec.basis_selection import transform_adaptively
from tenfold._codec.bits import BitReader, BitWriter, raise_corrupt
from tenfold._codec.contexts import Scan
from tenfold._codec.core import QuantizedCore
from tenfold._codec.entropy import SMALL_ENTRY_COUNT, read_integers, write_integers
from tenfold._codec.infill import fill_smoothly
from tenfold._codec.integer_arrays import read_array, write_array
from tenfold._codec.quantizer import MULTIPLIER, CoreQuantizer, ErrorModel
from tenfold._codec.task import SAFETY_MARGIN, CodingTask, Encoding
from tenfold._codec.value_range import ValueRange, convert_bound_to_units

# Another BLAS may reconstruct an entry differently, by up to this many eps times the range.
_ROUNDING_FACTOR = 32
# The largest fraction of the bound that this margin may take.
_MAX_MARGIN_FRACTION = 0.01
# The step of corrections is stored as a multiple of 1 / _CORRECTION_DENOMINATOR units.
_CORRECTION_DENOMINATOR = 256
# The noise level at which bases are compared, in steps.
_NOISE_LEVEL = 0.6
# Candidates for the core's step, as multiples of a pointwise bound.
_POINTWISE_STEPS = np.geomspace(1.45, 3.2, 12)
# The size of a stream is at least about this multiple of the core's ideal size, by `is_pointwise`.
_MIN_SIZE_FACTORS = {False: 1.2, True: 1.7}
# The fraction of the squared error that may stay unused; it grows with each attempt.
_TOLERANCE, _SMALL_TOLERANCE, _MAX_ATTEMPTS = 0.018, 0.003, 8


def _sort_modes(bases: Sequence[Basis]) -> list[int]:
    """The order of the modes in the grid of cells; fibers run along the most frequencies."""
    return sorted(range(len(bases)), key=lambda mode: bases[mode].frequency_count)


def _transform_means(cells: HostArray, bases: Sequence[Basis], inverse: bool) -> None:
    """Transform, in place and across blocks, the cells with frequency 0 in every lapped mode."""
    index = tuple(slice(1 if bases[mode].block_count > 1 else None) for mode in _sort_modes(bases))
    cells[index] = transform_pyramid(cells[index], range(len(bases), cells.ndim), inverse)


def _group_cells(core: HostArray, bases: Sequence[Basis]) -> HostArray:
    """The core with the frequency of each mode first, and the block of each mode last."""
    split = core.reshape([n for basis in bases for n in (basis.frequency_count, basis.block_count)])
    axes = [2 * mode for mode in _sort_modes(bases)] + list(range(1, split.ndim, 2))
    cells = np.ascontiguousarray(split.transpose(axes))
    _transform_means(cells, bases, inverse=False)
    return cells


def _expand_core(core: QuantizedCore, bases: Sequence[Basis], dtype: Any) -> HostArray:
    order, cells = len(bases), core.dequantize(dtype)
    _transform_means(cells, bases, inverse=True)
    frequency_axes = np.argsort(_sort_modes(bases)).tolist()
    split = cells.transpose(
        [k for mode in range(order) for k in (frequency_axes[mode], order + mode)]
    )
    x = np.ascontiguousarray(split).reshape(np.multiply(split.shape[::2], split.shape[1::2]))
    del cells, split
    for mode in sorted(range(order), key=lambda mode: bases[mode].length / x.shape[mode]):
        x = bases[mode].synthesize(x, mode)
    return np.ascontiguousarray(x)


def _create_factor_scan(rank: int, length: int) -> Scan:
    return Scan((rank,), np.array([rank]), (length,))


def _write_bases(writer: BitWriter, bases: Sequence[Basis]) -> None:
    for mode, basis in enumerate(bases):
        writer.write_unsigned(basis.block_count - 1)
        if basis.block_count > 1:
            continue
        vectors = basis.reflections
        writer.write_unsigned(0 if vectors is None else len(vectors))
        if vectors is not None:
            writer.write_unsigned(mode - bases.index(basis))
            if bases.index(basis) == mode:
                scan, lane_count = _create_factor_scan(*vectors.shape), vectors.size // 300 + 1
                write_integers(writer, scan, vectors.ravel(), lane_count, smooth_positions=True)


def _read_bases(reader: BitReader, shape: Sequence[int]) -> list[Basis]:
    bases: list[Basis] = []
    for mode, length in enumerate(shape):
        basis = Basis(length, reader.read_unsigned(0, length - 1) + 1)
        if basis.frequency_count > MAX_BLOCK_LENGTH:
            raise_corrupt(f"a block of cosines is longer than {MAX_BLOCK_LENGTH}")
        if basis.block_count == 1 and (rank := reader.read_unsigned(0, length - 1)):
            if distance := reader.read_unsigned(0, mode):
                basis = bases[-distance]
                if basis.length != length:
                    raise_corrupt("modes of different lengths share a factor")
            else:
                scan = _create_factor_scan(rank, length)
                values, _ = read_integers(reader, scan, smooth_positions=True)
                basis = Basis(length, 1, values.reshape(rank, length))
        bases.append(basis)
    if math.prod(b.frequency_count * b.block_count for b in bases) > 4 * math.prod(shape):
        raise_corrupt("the core has over four times as many entries as the chunk")
    return bases


def _choose_pointwise_step(model: ErrorModel, bound: float, entry_count: int) -> float:
    """The step that minimizes the bits of the core and of corrections for Gaussian errors."""
    steps = bound * _POINTWISE_STEPS
    errors = model.predict_squared_errors(steps) / entry_count
    # The quantizer trades squared error for bits at a known slope.
    saved_bits = np.cumsum(np.gradient(errors) / (0.85 * MULTIPLIER * steps**2))
    edges = (2 * np.arange(12) + 1) * bound / np.sqrt(2 * errors[:, None] + 1e-9)
    tails = np.reshape([math.erfc(edge) for edge in edges.flat], edges.shape)
    masses = np.maximum(-np.diff(tails, prepend=1), 1e-30)
    correction_bits = tails[:, 0] - (masses * np.log2(masses)).sum(axis=1)
    return float(steps[np.argmin(correction_bits - saved_bits)])


@dataclass(frozen=True)
class _Coordinates:
    """The core represents the values in units, minus `origin`, and is expanded in `dtype`."""

    value_range: ValueRange
    origin: int
    dtype: Any

    def clip(self, y: HostArray) -> HostArray:
        return y.clip(-self.origin, self.value_range.span - self.origin, out=y)

    def to_values(self, y: HostArray) -> HostArray:
        """This overwrites y."""
        return self.value_range.from_units(y, self.origin)

    def apply_corrections(self, y: HostArray, corrections: HostArray, step: float) -> HostArray:
        y += np.multiply(corrections, step, dtype=y.dtype)
        return self.to_values(y)

    def write(self, writer: BitWriter) -> None:
        self.value_range.write(writer)
        writer.write_unsigned(self.origin, 10)
        writer.write_fixed(self.dtype == np.float64, 1)

    @classmethod
    def read(cls, reader: BitReader, dtype: np.dtype[Any]) -> "_Coordinates":
        value_range, origin = ValueRange.read(reader, dtype), reader.read_unsigned(10)
        return cls(value_range, origin, np.float64 if reader.read_fixed(1) else np.float32)


class _TransformEncoder:
    """`margin`, in units, is how far another decoder's expansion may be from this one's."""

    def __init__(self, task: CodingTask, value_range: ValueRange, dtype: Any, margin: float):
        self._task, self._margin = task, margin
        self._bound = convert_bound_to_units(task.bound)
        flat = task.values.ravel()
        sample = value_range.to_units(flat[:: len(flat) // 10_000 | 1], np.float64)
        origin = min(max(round(sample.mean()), 0), math.floor(value_range.span))
        self._coordinates = _Coordinates(value_range, origin, dtype)
        self._units = value_range.to_units(task.values, dtype, origin)
        self._integer_spacing = self._bound / task.bound if value_range.is_integer else 0.0
        if task.is_pointwise and value_range.is_integer:
            # Rounding brings an error below the next half back within the bound.
            self._bound = (math.floor(task.bound) + 0.5) * self._integer_spacing
        rounding_variance = min(self._integer_spacing**2 / 12, self._bound**2 / 2)
        self._squared_error = (self._bound**2 - rounding_variance) * flat.size

    def _choose_step(self, model: ErrorModel) -> float:
        if self._task.is_pointwise:
            return _choose_pointwise_step(model, self._bound, self._units.size)
        return model.find_step(self._squared_error)

    def encode(self, max_bit_count: float) -> Encoding | None:
        task = self._task
        x = self._units if task.ignored is None else fill_smoothly(self._units, task.ignored)
        with use_full_precision():
            self._bases, core = transform_adaptively(
                x if task.template is None else to_device_of(x, task.template),
                lambda core: _NOISE_LEVEL * self._choose_step(ErrorModel(core)),
            )
        core = _group_cells(core, self._bases)
        step = self._choose_step(model := ErrorModel(core))
        ideal_bit_count = model.estimate_bit_count(_NOISE_LEVEL * step)
        if ideal_bit_count * _MIN_SIZE_FACTORS[task.is_pointwise] > max_bit_count:
            return None
        quantizer = CoreQuantizer(core, len(self._bases), model, step)
        if task.is_pointwise:
            quantizer.quantize(step)
            return self._add_corrections(quantizer)
        return self._meet_rmse(quantizer)

    def _write_core(self, core: QuantizedCore, lane_count: int) -> BitWriter:
        writer = BitWriter()
        self._coordinates.write(writer)
        _write_bases(writer, self._bases)
        core.write(writer, lane_count)
        writer.write_fixed(self._task.is_pointwise, 1)
        return writer

    def _add_corrections(self, quantizer: CoreQuantizer) -> Encoding | None:
        task, coordinates, core = self._task, self._coordinates, quantizer.get_core()
        slack = self._margin + self._bound * SAFETY_MARGIN
        if not self._integer_spacing:
            slack += self._bound * (task.precision / task.bound) / 2
        numerator = math.floor(2 * (self._bound - slack) * _CORRECTION_DENOMINATOR)
        step = numerator / _CORRECTION_DENOMINATOR
        y = coordinates.clip(_expand_core(core, self._bases, coordinates.dtype))
        errors = np.subtract(self._units, y, out=self._units)
        errors *= 1 / step
        if task.ignored is not None:
            errors *= ~task.ignored
        corrections = np.rint(errors, out=errors).astype(np.int16)
        decoded = coordinates.apply_corrections(y, corrections, step)
        if task.measure_error(decoded) > task.bound:
            return None
        writer = self._write_core(core, quantizer.lane_count)
        writer.write_unsigned(numerator, 13)
        write_array(writer, corrections)
        return Encoding(writer, decoded)

    def _bound_rmse(self, y: HostArray) -> tuple[HostArray, float]:
        """The decoded values for y, and an upper bound on the RMSE of any other decoder's."""
        task, coordinates = self._task, self._coordinates
        if not coordinates.value_range.is_integer and task.precision < task.bound / 500:
            # The margin is for the worst entry; the root mean square is far smaller.
            slack = self._margin / self._bound / 8 + task.precision / task.bound / 2
            decoded = coordinates.to_values(y)
            return decoded, task.measure_error(decoded) + task.bound * slack
        # An entry near a tie may round either way, so count the side that is further off.
        shifted = np.sign(y - self._units)
        shifted *= self._margin / 2
        shifted += y
        return coordinates.to_values(y), task.measure_error(coordinates.to_values(shifted))

    def _meet_rmse(self, quantizer: CoreQuantizer) -> Encoding | None:
        """Clipping, rounding and ignored entries make the true error differ from the core's."""
        target = self._squared_error * (0.9995 - self._margin / self._bound / 4)
        tolerance = _SMALL_TOLERANCE if self._units.size < SMALL_ENTRY_COUNT else _TOLERANCE
        # Rounding to integers makes a small error grow faster than in proportion.
        power = 0.3 if self._bound < self._integer_spacing / 3 else 1.0
        for attempt in range(_MAX_ATTEMPTS):
            quantizer.meet_squared_error(target, tolerance / 2)
            core = quantizer.get_core()
            decoded, rmse = self._bound_rmse(
                _expand_core(core, self._bases, self._coordinates.dtype)
            )
            fraction = (rmse / self._task.bound) ** 2
            if fraction <= 1 and (fraction > 1 - tolerance * 3**attempt or attempt >= 3):
                return Encoding(self._write_core(core, quantizer.lane_count), decoded)
            target = quantizer.squared_error * min(max(fraction, 0.1), 10) ** -power
            target *= 1 - 0.0002 * 3**attempt
        return None


def encode_transform(task: CodingTask, max_bit_count: float = math.inf) -> Encoding | None:
    """None if the bound is too near the precision of the arithmetic or could not be met, and if
    the result is sure to exceed `max_bit_count`."""
    is_rounded = task.values.dtype.kind != "f" or (
        task.is_pointwise and task.bound % 1 < 0.5 and task.is_integer
    )
    value_range = ValueRange.from_extremes(task.minimum, task.maximum, task.bound, is_rounded)
    offset = 0 if is_rounded else abs(value_range.low)
    for dtype in np.float32, np.float64:
        margin = float(np.finfo(dtype).eps) * (_ROUNDING_FACTOR * value_range.span + offset)
        if margin < _MAX_MARGIN_FRACTION * convert_bound_to_units(task.bound):
            return _TransformEncoder(task, value_range, dtype, margin).encode(max_bit_count)
    return None


def decode_transform(reader: BitReader, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
    coordinates, bases = _Coordinates.read(reader, dtype), _read_bases(reader, shape)
    grid = [bases[mode].frequency_count for mode in _sort_modes(bases)]
    core = QuantizedCore.read(reader, grid, [basis.block_count for basis in bases])
    y = _expand_core(core, bases, coordinates.dtype)
    if not reader.read_fixed(1):
        return coordinates.to_values(y)
    step = reader.read_unsigned(13) / _CORRECTION_DENOMINATOR
    return coordinates.apply_corrections(coordinates.clip(y), read_array(reader, shape), step)
