"""The report on the variables of a .tfz file or a Zarr store."""

from argparse import Namespace
from typing import Any

from tenfold._cli.report import (
    Report,
    count_stored_bytes,
    format_file_size,
    format_table,
    print_notes,
)
from tenfold._codec.bounds import Bound
from tenfold._codec.statistics import ErrorStatistics

_COLUMNS = ("shape", "dtype", "bound", "bytes", "ratio")
_ERROR_COLUMNS = ("rmse", "max_error", "psnr", "normalized_rmse")


def describe_variable(
    values: Any, bound: Bound | None, statistics: ErrorStatistics, is_measured: bool = False
) -> dict[str, Any]:
    """Return a row of the report. A variable without a bound is lossless."""
    row = {
        "shape": values.shape,
        "dtype": "string" if values.dtype.kind in "OTU" else values.dtype.name,
        "bound": dict([bound]) if bound and bound.value else None,
        "raw_bytes": statistics.raw_nbytes,
        "bytes": statistics.nbytes,
        "ratio": statistics.ratio if statistics.nbytes else None,
    }
    if not is_measured:
        return row
    std = statistics.data.std
    return row | {
        "rmse": statistics.rmse,
        "max_error": statistics.max_error,
        "psnr": statistics.psnr,
        "error": statistics.relative_error,
        "normalized_rmse": statistics.rmse / std if std else None,
    }


def create_variable_report(
    rows: dict[str, dict[str, Any]], fields: dict[str, Any], footer: str
) -> Report:
    """The fields of a single variable also stand at the top level of the JSON report."""
    table = {}
    for name, row in rows.items():
        bounds = [f"{kind} {value:g}" for kind, value in (row["bound"] or {}).items()]
        table[name] = {key: row.get(key) for key in _COLUMNS + _ERROR_COLUMNS * bool(bounds)} | {
            "shape": "x".join(map(str, row["shape"])) or "scalar",
            "bound": "".join(bounds) or "lossless",
            "bytes": f"{row['bytes']:,}",
        }
    columns = [
        c for c in _COLUMNS + _ERROR_COLUMNS if any(r.get(c) is not None for r in table.values())
    ]
    raw_bytes = sum(row["raw_bytes"] for row in rows.values())
    totals = {"raw_bytes": raw_bytes, "ratio": raw_bytes / max(fields["file_bytes"], 1)}
    single = next(iter(rows.values())) if len(rows) == 1 else {}
    return Report(
        single | totals | fields | {"variables": rows}, [*format_table(table, columns), footer]
    )


def create_compression_report(
    arguments: Namespace, rows: dict[str, dict[str, Any]], file_bytes: int, notes: list[str]
) -> Report:
    print_notes(notes)
    sizes = {
        "file_bytes": file_bytes,
        "input_bytes": count_stored_bytes(arguments.input),
        "raw_bytes": sum(row["raw_bytes"] for row in rows.values()),
    }
    fields = {"output": str(arguments.output), **sizes, "notes": notes}
    return create_variable_report(rows, fields, f"{arguments.output}: {format_file_size(**sizes)}")
