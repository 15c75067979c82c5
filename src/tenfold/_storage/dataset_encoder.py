"""A whole dataset in a Zarr store: variables with a bound go through the codec."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._codec.bounds import Bound
from tenfold._codec.container import DTYPE_CODES, Header, iter_stream_parts
from tenfold._codec.encoder import StreamEncoder
from tenfold._codec.execution import ChunkRunner
from tenfold._codec.statistics import ErrorStatistics, Summary
from tenfold._datafiles import zarr_store
from tenfold._datafiles.blocks import BlockReader, count_bytes, iter_regions
from tenfold._datafiles.dataset import Dataset, Variable
from tenfold._datafiles.metadata import (
    decode_values,
    decode_variable,
    list_missing_markers,
    mask_values,
)
from tenfold.codecs import ZarrCodec

# From this size, a variable without a bound takes the codec's lossless mode: about half the bytes
# of a standard compressor on curvilinear grids, against its time and fixed costs.
_MIN_CODEC_BYTES = 1 << 16
# Unpacking rounds a product and a sum, for the original value and for the decoded one.
_UNPACKING_ROUNDING_COUNT = 4
# The most bytes that a chunk's own header adds to those which the codec's ratio accounts for.
_CHUNK_HEADER_BYTES, _CHUNK_HEADER_BYTES_PER_MODE = 16, 4


@dataclass(frozen=True)
class DatasetEncoder:
    """Writes `dataset` to the new directory `path`."""

    dataset: Dataset
    path: Path
    runner: ChunkRunner
    reader: BlockReader

    @cached_property
    def _dims(self) -> dict[str, tuple[str, ...]]:
        return self.dataset.get_dims()

    def encode(self, bounds: Mapping[str, Bound]) -> dict[str, ErrorStatistics]:
        """Return the statistics of each variable, in physical units."""
        statistics = {}
        with zarr_store.create_store(self.path, self.dataset) as stored_variables:
            for name, variable in self.dataset.variables.items():
                if name in bounds and bounds[name].value:
                    stored, result = self._encode_within_bound(name, bounds[name])
                    encoding = stored.encoding | {"bound": bounds[name]}
                    stored_variables[name] = replace(stored, encoding=encoding)
                else:
                    result = self._encode_losslessly(name)
                nbytes = zarr_store.count_chunk_bytes(self.path / name)
                statistics[name] = replace(
                    result, raw_nbytes=count_bytes(variable.values), nbytes=nbytes
                )
        return statistics

    def _encode_losslessly(self, name: str) -> ErrorStatistics:
        variable = self.dataset.variables[name]
        is_large = count_bytes(variable.values) >= _MIN_CODEC_BYTES
        dtype = variable.values.dtype
        if is_large and dtype.kind in "fiu" and dtype.str[1:] in DTYPE_CODES:
            return self._write_chunks(name, variable, variable.values, Bound("atol", 0.0))
        zarr_store.write_array(self.path, name, variable, self._dims[name], self.reader)
        return ErrorStatistics()

    def _encode_within_bound(self, name: str, bound: Bound) -> tuple[Variable, ErrorStatistics]:
        """Encode the stored values, so that the dtype and every attribute stay as they are.

        Where that could change which entries are missing, encode the physical values.
        """
        variable = self.dataset.variables[name]
        if (markers := list_missing_markers(variable)) is not None:
            statistics, stored = self._encode_stored_values(name, bound, markers)
            if not any(stored.minimum <= marker <= stored.maximum for marker in markers):
                return variable, statistics
            shutil.rmtree(self.path / name)
        physical = decode_variable(variable)
        values = physical.values
        if bound.kind == "ratio":
            bound = Bound("ratio", bound.value * count_bytes(values) / count_bytes(variable.values))
        statistics = self._write_chunks(name, physical, values, bound)
        encoding = {"may_have_nan": statistics.data.count < math.prod(values.shape)}
        return replace(physical, encoding=physical.encoding | encoding), statistics

    def _encode_stored_values(
        self, name: str, bound: Bound, markers: Sequence[Any]
    ) -> tuple[ErrorStatistics, Summary]:
        """Return the statistics in physical units, and the summary of the stored values."""
        values = mask_values(variable := self.dataset.variables[name])
        packing = decoder.packing if (decoder := variable.create_decoder()) else {}
        scale, offset = (
            abs(float(packing.get("scale_factor", 1))),
            float(packing.get("add_offset", 0)),
        )
        if (scale, offset) == (1, 0):
            statistics = self._write_chunks(name, variable, values, bound, markers)
            return statistics, statistics.data
        physical_values = decode_values(variable)
        data = sum(StreamEncoder(physical_values, bound, self.runner).summarize_chunks(), Summary())
        if bound.kind != "ratio":
            magnitude = max(-data.minimum, data.maximum, 0.0) + abs(offset)
            rounding_error = magnitude * float(np.finfo(physical_values.dtype).eps) / 2
            kind, value = bound.to_absolute(data)
            value = max(value - _UNPACKING_ROUNDING_COUNT * rounding_error, 0.0)
            bound = Bound(kind, value / (scale or 1.0))
        stored = self._write_chunks(name, variable, values, bound, markers)
        return ErrorStatistics(data, scale * stored.rmse, scale * stored.max_error), stored.data

    def _write_chunks(
        self, name: str, variable: Variable, values: Any, bound: Bound, markers: Sequence[Any] = ()
    ) -> ErrorStatistics:
        """Write each chunk as the stream that `ZarrCodec` decodes; masked entries get a marker.

        Assigning through Zarr would apply `psnr`, `rtol` and `ratio` to each chunk on its own.
        """
        header = StreamEncoder(values, bound, self.runner).header
        # A ratio counts the metadata, so this reserves the bytes of the chunks' own headers.
        header_bytes = _CHUNK_HEADER_BYTES + _CHUNK_HEADER_BYTES_PER_MODE * len(header.shape)
        padding = bytes(header_bytes * header.chunk_count)
        encoder = StreamEncoder(values, bound, self.runner, header.chunks, padding)
        array = zarr_store.create_array(
            self.path,
            name,
            variable,
            self._dims[name],
            chunks=header.chunks,
            fill_value=markers[0] if markers else np.nan if values.dtype.kind == "f" else 0,
            serializer=ZarrCodec(**{bound.kind: bound.value}),
            compressors=None,
        )
        statistics, regions = ErrorStatistics(), iter_regions(header.shape, header.chunks)
        for region, chunk in zip(regions, encoder.iter_chunks(), strict=True):
            shape = tuple(span.stop - span.start for span in region)
            index = tuple(s.start // size for s, size in zip(region, header.chunks, strict=True))
            chunk_path = self.path / name / array.metadata.encode_chunk_key(index)
            chunk_path.parent.mkdir(parents=True, exist_ok=True)
            chunk_header = Header(shape, header.dtype, shape, bound)
            chunk_path.write_bytes(b"".join(iter_stream_parts(chunk_header, [chunk.data])))
            statistics += chunk.statistics
            self.reader.on_progress(chunk.statistics.raw_nbytes)
        return statistics
