"""From data to a small model file that keeps an error bound."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tenfold._archive import Header, write_archive_stream
from tenfold._backend import HostArray
from tenfold._codec.quantization import quantize_model
from tenfold._codec.serialization import deserialize_model, serialize_model
from tenfold._codec.statistics import ErrorStatistics, measure_error
from tenfold._data.dense import DenseData
from tenfold._data.source import TensorSource
from tenfold._data.stream import Stream
from tenfold._datafiles.blocks import get_block_shape, iter_regions
from tenfold._datafiles.metadata import ArrayMetadata
from tenfold._decomposition.api import tucker
from tenfold._linalg.rounding import compute_min_rtol, validate_rtol
from tenfold._models.base import Model
from tenfold._solver.result import Fit
from tenfold._storage.metadata import PackedMask, pack_mask, serialize_metadata
from tenfold._utils.memory import format_bytes

# Under `rtol`, quantization multiplies the fit's error by at most this: file size against accuracy.
_MAX_ERROR_GROWTH = 1.03
# The same where the tighter fit would start on noise, or where the data is not probed for that.
_MAX_ERROR_GROWTH_AT_NOISE = 1.005
# The same without `rtol`, where the user has chosen the size and wants that model's accuracy.
_MAX_ERROR_GROWTH_AT_RANK = 1.0002
# A fit is on noise if this many times the parameters cannot pay for `_MAX_ERROR_GROWTH`.
_NOISE_PARAMETER_RATIO = 1.25
# Candidates with up to this many times the best one's parameters may make a smaller file.
_CANDIDATE_PARAMETER_RATIO = 2.0
# Fits at falling tolerances before `rtol` is declared unreachable.
_MAX_FIT_COUNT = 12
# Bytes that measuring the error needs per entry of a region, and the most entries in one.
_MEASUREMENT_BYTES_PER_ENTRY, _MAX_REGION_ENTRIES = 100, 1 << 20


@dataclass(frozen=True)
class EncodedModel:
    """A file's contents. `fit` holds the model as stored, and the error of its restored values."""

    fit: Fit[Any]
    header: Header
    arrays: dict[str, HostArray]
    statistics: ErrorStatistics


@dataclass(frozen=True)
class ModelEncoder:
    """Fits `data`, which was prepared from `source`, with `fit_data(rtol)`.

    With `is_exact`, the fitted floats are stored as they are.
    """

    source: TensorSource
    data: DenseData | Stream
    metadata: ArrayMetadata
    fit_data: Callable[[float | None], Fit[Any]]
    memory: int
    is_exact: bool

    def encode(self, rtol: float | None) -> EncodedModel:
        """Return a file whose error is within `rtol`, before and after rounding to pixels."""
        if rtol is None:
            return self._encode_fit(self.fit_data(None), math.inf, _MAX_ERROR_GROWTH_AT_RANK)
        rtol, min_rtol = validate_rtol(rtol, self.data.x), compute_min_rtol(self.data.x)
        target = max(self._subtract_pixel_rounding(rtol), min_rtol)
        growth = 1.0 if self.is_exact else self._choose_error_growth(target)
        for _ in range(_MAX_FIT_COUNT):
            fit = self.fit_data(max(target / growth, min_rtol))
            encoded = self._encode_fit(fit, target, _MAX_ERROR_GROWTH)
            if (error := encoded.statistics.relative_error) <= rtol:
                return encoded
            target *= max(0.995 * (rtol / error) ** 2, 0.6)
        raise ValueError(f"rtol={rtol!r} cannot be reached; the last error was {error:.2g}")

    def _subtract_pixel_rounding(self, rtol: float) -> float:
        """Rounding to integers adds 1/12 to each squared error, unless the errors are small."""
        if not self.metadata.is_image or not isinstance(self.data, DenseData):
            return rtol
        variance = self.data.to_relative_error(math.prod(self.data.shape) / 12) ** 2
        return math.sqrt(max(rtol**2 - variance, rtol**2 / 2))

    def _choose_error_growth(self, rtol: float) -> float:
        """Return what to leave for quantization, by how steeply a Tucker model grows at `rtol`."""
        data, tight_rtol = self.data, rtol / _MAX_ERROR_GROWTH
        if isinstance(data, Stream) or data.observed is not None:
            return _MAX_ERROR_GROWTH_AT_NOISE
        probe = tucker(data, rtol=rtol, max_iter=0)
        if (probe.error or 0.0) > tight_rtol:
            # A slightly larger model is cheap to find, where one within `tight_rtol` may be huge.
            max_params = int(_NOISE_PARAMETER_RATIO * probe.model.n_params)
            probe = tucker(data, max_params=max_params, max_iter=0)
        is_on_noise = (probe.error or 0.0) > tight_rtol
        return _MAX_ERROR_GROWTH_AT_NOISE if is_on_noise else _MAX_ERROR_GROWTH

    def _encode_fit(self, fit: Fit[Any], rtol: float, growth: float) -> EncodedModel:
        assert fit.error is not None
        max_error = 0.0 if self.is_exact else min(rtol, growth * fit.error)
        max_params = _CANDIDATE_PARAMETER_RATIO * fit.model.n_params
        options = [self._quantize_model(fit.model, fit.error, max_error)] + [
            self._quantize_model(candidate.model, candidate.error, max_error)
            for candidate in (fit.candidates if rtol < math.inf else ())
            if candidate.error is not None
            and candidate.model is not fit.model
            and candidate.error < max_error
            and candidate.model.n_params <= max_params
        ]
        header, arrays = options[0] if len(options) == 1 else min(options, key=_count_file_bytes)
        model = deserialize_model(header, arrays)
        if arrays is not options[0][1]:
            # The history is that of the fit with the fewest parameters, which is not stored.
            fit = replace(fit, iterations=0, history={"error": [], "seconds": []})
        statistics = self._measure_restored_error(model)
        mask = pack_mask(fit.model.labels.missing_mask)
        if mask is None and statistics.data.count < math.prod(model.shape):
            mask = self._read_missing_mask()
        source, extras = serialize_metadata(self.metadata, mask)
        header |= {
            "error": statistics.relative_error,
            "validation_error": fit.validation_error,
            "rmse": statistics.rmse,
            "max_error": statistics.max_error,
        }
        fit = replace(fit, model=model, error=statistics.relative_error)
        return EncodedModel(fit, header | source, arrays | extras, statistics)

    def _quantize_model(
        self, model: Model, error: float, max_error: float
    ) -> tuple[Header, dict[str, HostArray]]:
        model = model.to(np)

        def measure_model_error(quantized: Model) -> float:
            if isinstance(self.data, DenseData):
                return self.data.compute_relative_error(quantized)
            # This saves a pass over the data: the residual is nearly orthogonal to the change.
            exact = model.to(dtype=np.result_type(model.dtype, np.float64))
            return math.hypot(error, (quantized - exact).norm() / exact.norm())

        arrays = quantize_model(model, error, max_error, measure_model_error)
        return serialize_model(model)[0], arrays

    def _measure_restored_error(self, model: Model) -> ErrorStatistics:
        max_entries = self.memory // _MEASUREMENT_BYTES_PER_ENTRY
        regions = self.source.split_into_regions(min(max_entries, _MAX_REGION_ENTRIES), max_entries)
        parts = (
            measure_error(values, self.metadata.restrict_values(model[region]))
            for region, values in self.source.iter_regions(regions)
        )
        return sum(parts, ErrorStatistics())

    def _read_missing_mask(self) -> PackedMask:
        """Read a mask that the streamed fit could not hold as one byte per entry."""
        shape, max_entries = self.source.shape, self.memory // _MEASUREMENT_BYTES_PER_ENTRY
        if (nbytes := math.ceil(math.prod(shape) / 8)) > self.memory / 2:
            raise MemoryError(
                f"the mask of missing entries needs --memory {format_bytes(2.01 * nbytes)}; "
                "a .tfz or .zarr output needs less"
            )
        bits, start = np.zeros(nbytes, np.uint8), 0
        regions = iter_regions(shape, get_block_shape(np.broadcast_to(0, shape), max_entries))
        for _, values in self.source.iter_regions(regions):
            packed = np.packbits(np.append(np.zeros(start % 8, bool), np.isnan(values)))
            bits[start // 8 :][: len(packed)] |= packed
            start += values.size
        return PackedMask(shape, bits)


def _count_file_bytes(contents: tuple[Header, dict[str, HostArray]]) -> int:
    write_archive_stream(stream := io.BytesIO(), *contents, deflate=True)
    return stream.tell()
