"""A quantized Tucker core and its layout in the stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tenfold._backend import HostArray
from tenfold._codec.bits import BitReader, BitWriter
from tenfold._codec.contexts import Scan
from tenfold._codec.entropy import read_integers, write_integers
from tenfold._codec.integer_arrays import subtract_predecessors

# A step is stored as a multiple of 1 / STEP_DENOMINATOR units.
STEP_DENOMINATOR = 64
MAX_TILE_COUNT = 4096


class Support(NamedTuple):
    """The cells that are coded. The grid is cut into cubic tiles with sides of `tile_length`,
    and `extents` counts the tiles that are coded along the last axis."""

    extents: HostArray
    tile_length: int

    def create_scan(self, grid: Sequence[int], position_shape: Sequence[int]) -> Scan:
        """The scan of the smallest corner of `grid` that holds the support."""
        counts = *self.extents.shape, max(int(self.extents.max()), 1)
        corner = [min(n * self.tile_length, size) for n, size in zip(counts, grid, strict=True)]
        tiles = np.ix_(*(np.arange(size) // self.tile_length for size in corner[:-1]))
        extents = np.minimum(self.extents[tiles] * self.tile_length, corner[-1])
        return Scan(tuple(corner), np.ravel(extents), tuple(position_shape))

    def write(self, writer: BitWriter) -> None:
        writer.write_unsigned(self.tile_length - 1, 1)
        for size in self.extents.shape:
            writer.write_unsigned(size - 1, 1)
        residuals = subtract_predecessors(self.extents, range(self.extents.ndim)).ravel()
        order = round(np.abs(residuals[1:]).sum() / len(residuals)).bit_length()
        writer.write_unsigned(order)
        for residual in residuals.tolist():
            writer.write_signed(residual, order)

    @classmethod
    def read(cls, reader: BitReader, grid: Sequence[int]) -> "Support":
        tile_length, shape = reader.read_unsigned(1, 1 << 24) + 1, list[int]()
        for size in grid[:-1]:
            max_count = min(-(-size // tile_length), MAX_TILE_COUNT // math.prod(shape))
            shape.append(reader.read_unsigned(1, max_count - 1) + 1)
        order = reader.read_unsigned(0, 16)
        residuals = [reader.read_signed(order, 1 << 16) for _ in range(math.prod(shape))]
        extents = np.array(residuals).reshape(shape)
        for axis in range(len(shape)):
            extents = extents.cumsum(axis)
        return cls(np.asarray(np.maximum(extents, 0)), tile_length)


@dataclass(frozen=True, eq=False)
class QuantizedCore:
    support: Support
    scan: Scan
    step: float
    # In coding order: the entries in steps, and the parity of the trellis state at each.
    values: HostArray
    unions: HostArray

    def dequantize(self, dtype: Any) -> HostArray:
        """The corner of the core that holds the support."""
        return self.scan.scatter(np.multiply(self.values, self.step, dtype=dtype))

    def write(self, writer: BitWriter, lane_count: int) -> None:
        writer.write_unsigned(round(self.step * STEP_DENOMINATOR), 12)
        self.support.write(writer)
        # Halving rounds away from zero.
        indices = self.values + (self.values > 0)
        indices >>= 1
        write_integers(
            writer, self.scan, indices, lane_count, smooth_positions=True, unions=self.unions
        )

    @classmethod
    def read(
        cls, reader: BitReader, grid: Sequence[int], position_shape: Sequence[int]
    ) -> "QuantizedCore":
        step = reader.read_unsigned(12, 1 << 40) / STEP_DENOMINATOR
        support = Support.read(reader, grid)
        scan = support.create_scan(grid, position_shape)
        values, unions = read_integers(reader, scan, smooth_positions=True, use_trellis=True)
        signs = (values > 0).view(np.int8) - (values < 0).view(np.int8)
        values <<= 1
        values -= signs * unions
        return cls(support, scan, step, values, unions)
