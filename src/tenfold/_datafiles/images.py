"""Images other than TIFF, as (height, width) or (height, width, channels), frames first.

`Variable.encoding["image"]` says how the samples are to be displayed: "photometric" and "axes" as
in TIFF, "max_value" for white where that is not the dtype's maximum, and "icc_profile" in Base64.
"""

import base64
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._datafiles.blocks import BlockReader
from tenfold._datafiles.dataset import Dataset, Variable
from tenfold._utils.optional import import_optional

ORIENTATION_TAG = 274
# Pillow's settings of least loss. JPEG, and GIF with more than 256 colours, still lose some.
_PILLOW_OPTIONS = {"quality": 100, "subsampling": 0, "lossless": True, "exact": True}
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)" * 3 + rb"\s")
# The PNG signature and the IHDR chunk, after which an iCCP chunk may stand.
_PNG_HEADER_BYTES = 33


def round_to_pixels(values: HostArray, dtype: Any, max_value: int | None = None) -> HostArray:
    """Round and clip values to an integer or boolean dtype."""
    if np.dtype(dtype) == bool:
        return values > 0.5
    limits = np.iinfo(dtype)
    high: Any = max_value or limits.max
    if values.dtype.kind == "f" and int(values.dtype.type(high)) > high:
        high = np.nextafter(values.dtype.type(high), 0)
    return np.clip(np.rint(values), limits.min, high).astype(dtype)


def apply_orientation(values: HostArray, orientation: int, y_axis: int) -> HostArray:
    """Return the array as it is displayed, by the orientation code of TIFF and Exif."""
    if orientation in (5, 6, 7, 8):
        values = np.swapaxes(values, y_axis, y_axis + 1)
    flipped = {2: [1], 3: [0, 1], 4: [0], 6: [1], 7: [0, 1], 8: [0]}.get(orientation, [])
    return np.flip(values, tuple(y_axis + axis for axis in flipped))


def encode_profile(profile: bytes | None) -> dict[str, str]:
    return {"icc_profile": base64.b64encode(profile).decode()} if profile else {}


def decode_profile(image: Mapping[str, Any]) -> bytes | None:
    return base64.b64decode(image.get("icc_profile", "")) or None


def _create_dataset(pixels: HostArray, image: dict[str, Any]) -> Dataset:
    return Dataset.from_unnamed(Variable(pixels, encoding={"image": image}))


def _get_displayed_pixels(
    path: Path,
    dataset: Dataset,
    reader: BlockReader,
    dtypes: tuple[str, ...],
    is_scaled: bool = True,
) -> tuple[HostArray, dict[str, Any]]:
    """Return pixels that mean the same in a format of grey, RGB and alpha samples."""
    (variable,) = dataset.variables.values()
    values, image = reader.read_all(variable.values), variable.encoding.get("image", {})
    dtype, photometric = variable.encoding.get("dtype", values.dtype.name), image.get("photometric")
    if image.get("axes") == "SYX":
        values = np.moveaxis(values, 0, 2)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[:, :, 0]
    if dtype not in dtypes or values.ndim < 2 or values.shape[2:] not in ((), (2,), (3,), (4,)):
        raise ValueError(
            f"a {path.suffix} image holds {' or '.join(dtypes)} values of shape "
            f"(height, width) or (height, width, up to 4), not {dtype} of shape "
            f"{values.shape}; restore to .tiff or .npy"
        )
    is_cmyk_jpeg = photometric == "SEPARATED" and path.suffix.lower() in (".jpg", ".jpeg")
    if photometric not in (None, "MINISBLACK", "MINISWHITE", "RGB") and not is_cmyk_jpeg:
        name = "CMYK" if photometric == "SEPARATED" else photometric
        raise ValueError(f"a {path.suffix} image cannot hold {name} samples; restore to .tiff")
    if image.get("max_value") and is_scaled:
        raise ValueError(
            f"a {path.suffix} image cannot hold samples whose white is {image['max_value']}; "
            "restore to .pgm, .ppm, .tiff or .npy"
        )
    if np.isnan(values).any():
        raise ValueError(f"a {path.suffix} image cannot hold missing entries; pass --fill")
    pixels = round_to_pixels(values, dtype)
    if values.dtype.kind == "f":
        reader.on_warning(
            f"rounding to {dtype} adds up to 0.5 to each error; .npy keeps the floats"
        )
    if photometric == "MINISWHITE":
        pixels = image.get("max_value", np.iinfo(dtype).max) - pixels
    return np.ascontiguousarray(pixels), image


@contextmanager
def open_png(path: Path, key: str | None) -> Iterator[Dataset]:
    # Pillow would reduce a 16-bit colour image to 8 bits, so it reads only the metadata.
    pixels = import_optional("imagecodecs", "io").apng_decode(path.read_bytes())
    with import_optional("PIL.PngImagePlugin", "io").PngImageFile(path) as file:
        orientation = file.getexif().get(ORIENTATION_TAG, 1)
        pixels = apply_orientation(pixels, orientation, int(file.n_frames > 1))
        image = encode_profile(file.info.get("icc_profile"))
    yield _create_dataset(pixels, image)


def write_png(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    pixels, image = _get_displayed_pixels(path, dataset, reader, ("uint8", "uint16"))
    contents = bytearray(import_optional("imagecodecs", "io").png_encode(pixels))
    if profile := decode_profile(image):
        chunk = b"iCCP" + b"ICC profile\0\0" + zlib.compress(profile)
        framed_chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        contents[_PNG_HEADER_BYTES:_PNG_HEADER_BYTES] = framed_chunk
    path.write_bytes(contents)


@contextmanager
def open_netpbm(path: Path, key: str | None) -> Iterator[Dataset]:
    # Pillow would rescale the samples, and reduce 16-bit colour to 8 bits.
    if not (header := _NETPBM_HEADER.match(contents := path.read_bytes())):
        raise ValueError("it has no P2, P3, P5 or P6 header")
    magic, width, height, max_value = map(int, header.groups())
    dtype, body = np.dtype("u1" if max_value < 256 else "u2"), contents[header.end() :]
    if magic < 5:
        samples = np.array(re.sub(rb"#.*", b"", body).split()).astype(dtype)
    else:
        samples = np.frombuffer(body, dtype.newbyteorder(">"), len(body) // dtype.itemsize)
    shape = (height, width, 3) if magic % 3 == 0 else (height, width)
    if not 0 <= samples.size - np.prod(shape) < width:
        raise ValueError(f"it holds {samples.size} samples, expected one image of shape {shape}")
    image = {} if max_value == np.iinfo(dtype).max else {"max_value": max_value}
    yield _create_dataset(samples[: np.prod(shape)].astype(dtype).reshape(shape), image)


def write_netpbm(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    pixels, image = _get_displayed_pixels(path, dataset, reader, ("uint8", "uint16"), False)
    if pixels.shape[2:] not in ((), (3,)):
        raise ValueError(f"a {path.suffix} image has no alpha channel; restore to .png or .tiff")
    max_value = image.get("max_value", np.iinfo(pixels.dtype).max)
    header = f"P{pixels.ndim + 3}\n{pixels.shape[1]} {pixels.shape[0]}\n{max_value}\n"
    path.write_bytes(header.encode() + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes())


@contextmanager
def open_with_pillow(path: Path, key: str | None) -> Iterator[Dataset]:
    with import_optional("PIL.Image", "io").open(path) as file:
        mode = {"1": "L", "L": "L", "I;16": "I;16", "CMYK": "CMYK"}.get(file.mode, "RGB")
        mode = "RGBA" if file.has_transparency_data else mode
        image = encode_profile(file.info.get("icc_profile"))
        image |= {"photometric": "SEPARATED"} if mode == "CMYK" else {}
        frames = []
        # Further frames of a camera's JPEG are previews and depth maps, not an animation.
        for index in range(1 if file.format == "MPO" else getattr(file, "n_frames", 1)):
            file.seek(index)
            orientation = file.getexif().get(ORIENTATION_TAG, 1)
            frames.append(apply_orientation(np.asarray(file.convert(mode)), orientation, 0))
    yield _create_dataset(frames[0] if len(frames) == 1 else np.stack(frames), image)


def write_with_pillow(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    pixels, image = _get_displayed_pixels(path, dataset, reader, ("uint8",))
    is_cmyk = image.get("photometric") == "SEPARATED"
    if pixels.shape[2:] in ((2,), (4,)) and not is_cmyk and path.suffix.lower() != ".webp":
        raise ValueError(f"a {path.suffix} image has no alpha channel; restore to .png or .webp")
    pillow = import_optional("PIL.Image", "io")
    if is_cmyk:
        result = pillow.frombytes("CMYK", pixels.shape[1::-1], pixels.tobytes())
    else:
        result = pillow.fromarray(pixels)
    result.save(path, icc_profile=decode_profile(image), **_PILLOW_OPTIONS)
    if path.suffix.lower() in (".jpg", ".jpeg", ".gif"):
        with pillow.open(path) as file:
            errors = np.asarray(file.convert(result.mode)).astype(np.int16) - pixels
        if errors.any():
            reader.on_warning(
                f"{path.suffix} is a lossy format: it adds an RMSE of "
                f"{np.sqrt(np.square(errors, dtype=float).mean()):.3g} and errors of up to "
                f"{np.abs(errors).max()}, so the reported error does not hold for this file; "
                "restore to .png to keep it"
            )
