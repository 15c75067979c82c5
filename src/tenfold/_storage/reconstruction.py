"""A model file as a dataset whose values are computed one region at a time."""

import math
from pathlib import Path

import numpy as np

from tenfold._archive import read_archive
from tenfold._backend import HostArray
from tenfold._data.source import Region
from tenfold._datafiles.blocks import LazyArray
from tenfold._datafiles.dataset import DEFAULT_NAME, Dataset
from tenfold._models.base import Model
from tenfold._storage.metadata import deserialize_metadata
from tenfold._storage.model_files import deserialize_file


def count_missing_entries(model: Model) -> int:
    if (mask := model.labels.missing_mask) is None:
        return 0
    return int(np.count_nonzero(mask)) * (math.prod(model.shape) // mask.size)


def open_model_dataset(path: Path, fill: bool) -> tuple[Dataset, str, Model]:
    """Return the dataset, the name of the model's variable in it, and the model.

    With `fill`, entries that the source lacked get the model's estimates in place of NaN.
    """
    header, arrays = read_archive(path)
    contents = deserialize_file(path, header, arrays)
    if not isinstance(model := getattr(contents, "tucker", contents), Model):
        raise ValueError(f"{path} holds a {type(model).__name__}, which has no tensor to restore")
    metadata = deserialize_metadata(header, arrays)
    mask = None if fill else model.labels.missing_mask

    def read(region: Region) -> HostArray:
        values = metadata.restrict_values(model[region])
        if mask is None:
            return values
        return np.where(np.broadcast_to(mask, model.shape)[region], np.nan, values)

    values = LazyArray(
        model.shape, np.dtype(metadata.dtype if metadata.is_image else model.dtype), read
    )
    return metadata.create_dataset(values), metadata.name or DEFAULT_NAME, model
