"""The codec of `tenfold.encode` as a Zarr version 3 serializer."""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

from tenfold._codec.bounds import Bound
from tenfold._codec.source import validate_dtype
from tenfold._codec.zarr_chunks import decode_zarr_chunk, encode_zarr_chunk
from tenfold._utils.optional import import_optional

import_optional("zarr", "io")

from zarr.abc.codec import ArrayBytesCodec  # noqa: E402
from zarr.registry import register_codec  # noqa: E402

__all__ = ["ZarrCodec"]

_CODEC_NAME = "tenfold"


@dataclass(frozen=True, kw_only=True)
class ZarrCodec(ArrayBytesCodec):
    """Error-bounded compression of each chunk of a Zarr array.

    Give it as ``serializer=``, with ``compressors=None``. Zarr finds it by an entry point, so
    reading needs no import. Entries that equal the array's fill value are kept exactly, and count
    in no error. Write whole chunks: to write a part of one, Zarr decodes the rest and encodes it
    again, which adds to its error.

    Parameters
    ----------
    atol, rmse, psnr, rtol, ratio : float, optional
        Exactly one bound, as for `tenfold.encode`. It holds for each chunk on its own, and
        therefore for the whole array.
    """

    is_fixed_size = False

    atol: float | None = None
    rmse: float | None = None
    psnr: float | None = None
    rtol: float | None = None
    ratio: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, *self._get_bound())

    def _get_bound(self) -> Bound:
        return Bound.from_arguments(**vars(self))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data["configuration"])

    def to_dict(self) -> dict[str, Any]:
        return {"name": _CODEC_NAME, "configuration": dict([self._get_bound()])}

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        validate_dtype(dtype.to_native_dtype())

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError("the size of an encoded chunk depends on its values")

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        arguments = chunk_data.as_numpy_array(), self._get_bound(), chunk_spec.fill_value
        data = await asyncio.to_thread(encode_zarr_chunk, *arguments)
        return chunk_spec.prototype.buffer.from_bytes(data)

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        layout = chunk_spec.shape, chunk_spec.dtype.to_native_dtype(), chunk_spec.fill_value
        values = await asyncio.to_thread(decode_zarr_chunk, chunk_data.to_bytes(), *layout)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(values)


register_codec(_CODEC_NAME, ZarrCodec)
