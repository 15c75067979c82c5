"""The `info` command."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from tenfold._archive import read_archive
from tenfold._cli.report import Report, count_stored_bytes, format_rows
from tenfold._cli.variable_report import create_variable_report, describe_variable
from tenfold._codec.bounds import Bound
from tenfold._codec.statistics import ErrorStatistics
from tenfold._datafiles.blocks import count_bytes
from tenfold._datafiles.dataset import DEFAULT_NAME, Variable
from tenfold._datafiles.zarr_store import count_chunk_bytes
from tenfold._storage.model_files import deserialize_file, get_file_kind
from tenfold._storage.reconstruction import count_missing_entries
from tenfold._storage.stream_files import is_stream_file, open_store, open_stream_file


def run_info(arguments: Namespace) -> Report:
    path = arguments.input
    if path.is_dir():
        with open_store(path) as dataset:
            rows = {
                name: _describe_stored(
                    variable, count_chunk_bytes(path if dataset.is_unnamed else path / name)
                )
                for name, variable in dataset.variables.items()
            }
        return _create_report(path, "zarr", rows)
    if not is_stream_file(path):
        return _describe_model_file(path)
    values, metadata = open_stream_file(path)
    variable = Variable(values, metadata.dims, encoding=metadata.encoding)
    row = _describe_stored(variable, count_stored_bytes(path))
    return _create_report(path, "tfz", {metadata.name or DEFAULT_NAME: row})


def _describe_stored(variable: Variable, nbytes: int) -> dict[str, Any]:
    values, bound = variable.values, variable.encoding.get("bound")
    sizes = ErrorStatistics(raw_nbytes=count_bytes(values), nbytes=nbytes)
    row = describe_variable(values, bound and Bound(*bound), sizes)
    return row | {"dims": variable.dims, "chunks": values.chunks}


def _create_report(path: Path, file_format: str, rows: dict[str, dict[str, Any]]) -> Report:
    fields = {"format": file_format, "file_bytes": count_stored_bytes(path)}
    return create_variable_report(rows, fields, f"{path}: {fields['file_bytes']:,} bytes")


def _describe_model_file(path: Path) -> Report:
    header, arrays = read_archive(path)
    model = deserialize_file(path, header, arrays)
    keys = ("error", "rmse", "max_error", "validation_error", "version")
    fields = get_file_kind(model).summarize(model) | {key: header.get(key) for key in keys}
    fields["file_bytes"] = count_stored_bytes(path)
    if source := header.get("source"):
        fields |= {"source_dtype": source["dtype"], "name": source["name"], "dims": model.dims}
        fields["missing"] = count_missing_entries(model)
    return Report(fields, format_rows(fields))
