"""Saving and loading models."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tenfold._archive import FilePath, Header, read_archive, translate_read_errors, write_archive
from tenfold._backend import HostArray, Namespace
from tenfold._codec.serialization import deserialize_model, serialize_model
from tenfold._models.base import Model
from tenfold._solver.result import Fit
from tenfold._storage import link_model, table_model
from tenfold._storage.metadata import deserialize_labels, serialize_labels
from tenfold._tables.model import TableModel
from tenfold.kg import LinkModel


class FileKind(NamedTuple):
    """How files store one class. `summarize` gives the fields that `tenfold info` shows."""

    model_type: type
    serialize: Callable[[Any], tuple[Header, dict[str, HostArray]]]
    deserialize: Callable[[Header, Mapping[str, HostArray]], Any]
    summarize: Callable[[Any], dict[str, Any]]


def _serialize_tensor(model: Model) -> tuple[Header, dict[str, HostArray]]:
    header, arrays = serialize_model(model)
    source, extras = serialize_labels(model.labels, header["dtype"])
    return header | source, arrays | extras


def _deserialize_tensor(header: Header, arrays: Mapping[str, HostArray]) -> Model:
    model = deserialize_model(header, arrays)
    return model.with_labels(deserialize_labels(header, arrays))


# By the header's "kind". Every other kind is a key of `MODEL_TYPES`.
FILE_KINDS = {
    "links": FileKind(
        LinkModel,
        link_model.serialize_link_model,
        link_model.deserialize_link_model,
        link_model.summarize_link_model,
    ),
    "table": FileKind(
        TableModel,
        table_model.serialize_table_model,
        table_model.deserialize_table_model,
        table_model.summarize_table_model,
    ),
}
_TENSOR_KIND = FileKind(Model, _serialize_tensor, _deserialize_tensor, lambda m: m.get_summary())


def get_file_kind(model: Any) -> FileKind:
    for kind in (*FILE_KINDS.values(), _TENSOR_KIND):
        if isinstance(model, kind.model_type):
            return kind
    hint = "; pass fit.model" if isinstance(model, Fit) else ""
    raise TypeError(f"model must be a tenfold model, not {type(model).__name__}{hint}")


def save(path: FilePath, model: Any) -> None:
    """Write a model, bit for bit, with its labels and its mask of missing entries.

    Parameters
    ----------
    path : str or path-like
        The .npz file to write; no suffix is added. An earlier file there is unchanged unless the
        write succeeds.
    model : Tucker, TensorRing, CP, LinkModel or TableModel
        In any array library and on any device.
    """
    write_archive(path, *get_file_kind(model).serialize(model), deflate=False)


def load(path: FilePath, xp: Namespace | None = None, device: Any = None) -> Any:
    """Read a model file that `save` or the command wrote. No file can make this run code.

    Parameters
    ----------
    path : str or path-like
    xp : module, default=numpy
        The array library of the result.
    device : str or device, optional
        "cpu", "cuda", "cuda:N", or a device object of `xp`.

    Returns
    -------
    Tucker, TensorRing, CP, LinkModel or TableModel
        The class that was saved. Indexing and `to_dense` give estimates for the entries that the
        source lacked; `to_xarray` gives NaN for them.

    Raises
    ------
    ValueError
        If the file is corrupt, of another program, or from a newer version.
    """
    return deserialize_file(path, *read_archive(path)).to(xp, device)


def deserialize_file(path: FilePath, header: Header, arrays: Mapping[str, HostArray]) -> Any:
    if header.get("kind") == "network":
        raise ValueError(f"{path} holds a network; tenfold.nn.load() opens it")
    if header.get("kind") == "checkpoint":
        raise ValueError(f"{path} is the checkpoint of an unfinished run; resume that run")
    with translate_read_errors(path):
        return FILE_KINDS.get(header["kind"], _TENSOR_KIND).deserialize(header, arrays)
