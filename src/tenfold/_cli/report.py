"""Printing results to standard output, and messages and progress to standard error."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Report(NamedTuple):
    fields: dict[str, Any]
    lines: list[str]


def _escape_text(text: str) -> str:
    """Return one line in which a name from a file cannot act on the terminal."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def is_interactive() -> bool:
    """Whether to draw progress bars. A stream is None if the caller has closed its descriptor."""
    return sys.stderr is not None and sys.stderr.isatty()


def print_diagnostic(message: str) -> None:
    if sys.stderr is not None:
        print(f"tenfold: {_escape_text(message)}", file=sys.stderr)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_diagnostic(f"note: {note}")


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        text = json.dumps(_replace_nonfinite(report.fields))
    else:
        text = "\n".join(map(_escape_text, report.lines))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _replace_nonfinite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: _replace_nonfinite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_rows(rows: dict[str, Any]) -> list[str]:
    """Return an aligned line for each row that has a value."""
    texts = {name: _format_value(v) for name, v in rows.items() if v is not None and v != ()}
    return [f"{name:{max(map(len, texts))}}  {text}" for name, text in texts.items()]


def format_table(rows: dict[str, dict[str, Any]], columns: Sequence[str]) -> list[str]:
    """Return a header and a line for each variable; None is an empty cell."""
    table = [["variable", *columns]] + [
        [name, *("" if row.get(c) is None else _format_value(row[c]) for c in columns)]
        for name, row in rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def count_stored_bytes(path: Path) -> int:
    """Return the size of a file, or of all files in a directory."""
    paths = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in paths if file.is_file())


def format_file_size(file_bytes: int, input_bytes: int, raw_bytes: int) -> str:
    def format_fraction(total: int) -> str:
        percent = 100 * file_bytes / max(total, 1)
        return f"{percent:.3g}%" if percent < 100 else f"{percent:.0f}%"

    text = f"{file_bytes:,} bytes, {format_fraction(input_bytes)} of the input's {input_bytes:,}"
    if abs(raw_bytes - input_bytes) > 0.05 * input_bytes:
        text += f" and {format_fraction(raw_bytes)} of the raw values' {raw_bytes:,}"
    return text
