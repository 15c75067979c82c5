"""TIFF files, with the metadata of ImageJ, OME and GeoTIFF, through tifffile."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._datafiles.attributes import deserialize_attributes, serialize_attributes
from tenfold._datafiles.blocks import BlockReader
from tenfold._datafiles.dataset import Dataset, Variable
from tenfold._datafiles.images import (
    ORIENTATION_TAG,
    apply_orientation,
    decode_profile,
    encode_profile,
)
from tenfold._utils.optional import import_optional

# GeoTIFF's six tags, GDAL's metadata, rational polynomial coefficients, Artist and Copyright.
_COPIED_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 42112, 50844, 315, 33432)
_NODATA_TAG = 42113
# ImageJ keys that tifffile derives from the array itself.
_IMAGEJ_LAYOUT_KEYS = {"ImageJ", "images", "channels", "slices", "frames", "hyperstack"}
_OME_PREFIXES = ("PhysicalSize", "TimeIncrement")
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)


@contextmanager
def open_tiff(path: Path, key: str | None) -> Iterator[Dataset]:
    with import_optional("tifffile", "io").TiffFile(path) as file:
        indices = range(len(file.series))
        variables = {str(k): _read_series(file, k) for k in indices if key == str(k)}
        variables = variables or {str(k): _read_series(file, k) for k in indices}
    first, *others = variables.values()
    layouts = {(variable.values.shape, variable.values.dtype) for variable in variables.values()}
    # Pages that were written one at a time come as one series each.
    if others and key is None and len(layouts) == 1:
        image = first.encoding["image"] | {"axes": "I" + first.encoding["image"]["axes"]}
        values = np.stack([variable.values for variable in variables.values()])
        variables = {"0": Variable(values, None, first.attrs, {"image": image})}
    yield Dataset(variables, is_unnamed=len(variables) == 1)


def _read_series(file: Any, index: int) -> Variable:
    series = file.series[index]
    values, page, axes = series.asarray(), series.keyframe, series.axes
    image: dict[str, Any] = {"photometric": getattr(page.photometric, "name", "MINISBLACK")}
    if image["photometric"] == "YCBCR" and page.compression in _JPEG_COMPRESSIONS:
        # The JPEG decoder has converted the samples.
        image["photometric"] = "RGB"
    if image["photometric"] == "PALETTE" and file.is_imagej:
        # ImageJ's palette is a display table over measured intensities.
        image |= {"photometric": "MINISBLACK", "colormap": page.colormap.tolist()}
    elif image["photometric"] == "PALETTE":
        values, axes = _apply_palette(values, page.colormap), axes + "S"
        image["photometric"] = "RGB"
    elif values.dtype.kind == "u" and np.max(page.bitspersample) < 8 * values.dtype.itemsize:
        image["max_value"] = 2 ** int(np.max(page.bitspersample)) - 1
    resolution = list(page.resolution)
    if "YX" in axes:
        orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
        values = apply_orientation(values, orientation, axes.index("YX"))
        resolution = resolution[:: -1 if orientation > 4 else 1]
    image |= encode_profile(page.iccprofile) | {
        "axes": axes,
        "extrasamples": list(map(int, page.extrasamples)),
        "resolution": [*resolution, int(page.resolutionunit)],
        "tags": [
            [tag.code, int(tag.dtype), np.asarray(tag.value).tolist()]
            for tag in page.tags
            if tag.code in _COPIED_TAGS
        ],
    }
    if file.is_ome:
        image["ome"] = _read_ome_metadata(file.ome_metadata, index)
    elif file.is_imagej:
        image["imagej"] = _read_imagej_metadata(file.imagej_metadata)
    has_nodata = _NODATA_TAG in page.tags and (values == page.nodata).any()
    attrs = {"_FillValue": values.dtype.type(page.nodata)} if has_nodata else {}
    return Variable(values, None, attrs, {"image": image})


def _apply_palette(indices: HostArray, colormap: HostArray) -> HostArray:
    return (colormap.T >> (8 if colormap.max() > 255 else 0)).astype(np.uint8)[indices]


def _read_imagej_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    items = {name: v for name, v in metadata.items() if name not in _IMAGEJ_LAYOUT_KEYS}
    for name in items.keys() & {"LUTs", "Overlays", "ROI"}:
        parts = items[name] if isinstance(items[name], list) else [items[name]]
        items[name] = [np.frombuffer(part, np.uint8).tolist() for part in parts]
    return serialize_attributes(items)


def _read_ome_metadata(xml: str, index: int) -> dict[str, Any]:
    """Return the name, voxel size and channel names of one image of an OME-XML document."""
    images = np.ravel(import_optional("tifffile", "io").xml2dict(xml)["OME"].get("Image", []))
    if index >= len(images):
        return {}
    pixels = images[index]["Pixels"]
    metadata = {name: value for name, value in pixels.items() if name.startswith(_OME_PREFIXES)}
    names = [channel.get("Name") for channel in np.ravel(pixels.get("Channel", []))]
    if names and None not in names:
        metadata["Channel"] = {"Name": list(map(str, names))}
    return metadata | {"Name": str(images[index].get("Name", "Image0"))}


def write_tiff(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    (variable,) = dataset.variables.values()
    values, image = reader.read_all(variable.values), variable.encoding.get("image", {})
    is_colour = values.ndim > 2 and values.shape[-1] in (3, 4) and values.dtype.kind in "uf"
    axes = image.get("axes")
    options: dict[str, Any] = {
        "photometric": image.get("photometric", "RGB" if is_colour else "MINISBLACK"),
        "iccprofile": decode_profile(image),
        "metadata": {"axes": axes} if axes else {},
        "extratags": [
            (code, dtype, np.size(value), value, True)
            for code, dtype, value in image.get("tags", ())
        ],
    }
    if axes and "S" in axes:
        options["planarconfig"] = "contig" if axes.endswith("S") else "separate"
        options["extrasamples"] = image["extrasamples"] or None
    if options["photometric"] == "YCBCR":
        options["subsampling"] = (1, 1)
    if "resolution" in image:
        *options["resolution"], options["resolutionunit"] = image["resolution"]
    if "colormap" in image and values.dtype == np.uint8:
        options |= {"colormap": np.array(image["colormap"], np.uint16), "photometric": None}
    if (max_value := image.get("max_value")) and values.dtype.kind == "u":
        # TIFF can express white as 2^bits − 1 only.
        options["bitspersample"] = None if max_value & (max_value + 1) else max_value.bit_length()
    if "ome" in image:
        options |= {"ome": True, "metadata": options["metadata"] | image["ome"]}
    elif "imagej" in image and values.dtype.char in "BHhf":
        metadata = deserialize_attributes(image["imagej"])
        for name in metadata.keys() & {"LUTs", "Overlays", "ROI"}:
            parts = [bytes(part) for part in metadata[name]]
            luts = (np.frombuffer(part, np.uint8).reshape(3, -1) for part in parts)
            metadata[name] = list(luts) if name == "LUTs" else parts
        # tifffile names the frames of a plain ImageJ stack "I", and writes only "TZCYXS".
        options |= {"imagej": True, "metadata": metadata | {"axes": axes.replace("I", "Z")}}
    if values.dtype.kind == "f" and np.isnan(values).any():
        options["extratags"].append((_NODATA_TAG, "s", 0, "nan", True))
    import_optional("tifffile", "io").imwrite(path, values, **options)
