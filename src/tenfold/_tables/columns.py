"""The key and value columns of a pandas or Polars frame, or of a mapping of sequences."""

import datetime
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenfold._backend import HostArray

type Key = str | int | float

# pandas writes integers as "7.0" if one is missing, and Polars times as "…T12:00:00.000000".
_ALTERNATIVE_SPELLINGS = re.compile(
    r"(?P<integer>-?(0|[1-9]\d*))\.0|(?P<date>\d{4}-\d\d-\d\d)[T ](?P<time>\d\d:\d\d:\d\d)(\.0+)?"
)


def get_column(frame: Any, name: str) -> list[Any]:
    """The cells of the column or index level `name` as Python objects."""
    if not hasattr(frame, "columns") and not hasattr(frame, "keys"):
        raise TypeError(
            f"frame must be a pandas or Polars DataFrame or a dict of columns, "
            f"not {type(frame).__name__}"
        )
    names = list(getattr(frame, "columns", frame))
    if name not in names and name in getattr(getattr(frame, "index", None), "names", ()):
        return frame.index.get_level_values(name).to_list()
    if names.count(name) != 1:
        raise ValueError(f"frame must have one column {name!r}; its columns are {names}")
    column = frame[name]
    if isinstance(column, str) or not hasattr(column, "__len__"):
        raise TypeError(f"column {name!r} must be a sequence with one cell per row, not {column!r}")
    if isinstance(column, np.ndarray) and column.dtype.kind not in "mM":
        return column.tolist()
    return column.to_list() if hasattr(column, "to_list") else list(column)


def is_missing(cell: Any) -> bool:
    # NaN and NaT differ from themselves, and comparing pandas.NA gives pandas.NA.
    differs = cell != cell
    return cell is None or not isinstance(differs, bool | np.bool_) or bool(differs)


def normalize_key(cell: Any) -> Key:
    """The cell as text or a number that JSON can store. A missing key is the empty text."""
    if type(cell) in (str, int):
        return cell
    if is_missing(cell):
        return ""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, bool) or not isinstance(cell, numbers.Real) or math.isinf(cell):
        return str(cell)
    # A column of integers with a missing cell arrives as floats.
    return int(cell) if cell == int(cell) else float(cell)  # type: ignore[call-overload]


def format_key(key: Key) -> str:
    """The text by which keys are matched, with one spelling for each integer and each time."""
    if not isinstance(key, str):
        return str(key)
    text = unicodedata.normalize("NFC", key).replace("\xa0", " ").strip()
    if match := _ALTERNATIVE_SPELLINGS.fullmatch(text):
        return match["integer"] or f"{match['date']} {match['time']}".removesuffix(" 00:00:00")
    return text


def map_keys(cells: Sequence[Any], get_index: Callable[[Key], int]) -> HostArray:
    """Each cell's index, with one call of `get_index` for each distinct cell."""
    indices = {cell: get_index(normalize_key(cell)) for cell in dict.fromkeys(cells)}
    return np.fromiter(map(indices.__getitem__, cells), np.int64, len(cells))


def factorize_keys(cells: Sequence[Any]) -> tuple[list[Key], HostArray]:
    """The distinct keys in sorted order, and each cell's index. Keys with equal text are equal."""
    distinct = {format_key(key): key for key in map(normalize_key, dict.fromkeys(cells))}
    keys = sorted(distinct.values(), key=_get_sort_key)
    indices = {format_key(key): index for index, key in enumerate(keys)}
    return keys, map_keys(cells, lambda key: indices[format_key(key)])


def _get_sort_key(key: Key) -> tuple[float, str]:
    """Numbers sort by value, also as text, so that an ordered key can be smoothed."""
    try:
        number = float(key)
    except ValueError:
        number = math.inf
    return math.inf if math.isnan(number) else number, str(key)


def convert_values(name: str, cells: Sequence[Any]) -> HostArray:
    """The cells as float64, with NaN where one is missing."""
    try:
        values = np.fromiter(cells, float, len(cells))
    except (TypeError, ValueError):
        values = np.array([_convert_value(name, row, cell) for row, cell in enumerate(cells)])
    if np.isinf(values).any():
        raise ValueError(f"column {name!r} is infinite in row {np.isinf(values).argmax()}")
    return values


def _convert_value(name: str, row: int, cell: Any) -> float:
    try:
        return math.nan if is_missing(cell) else float(cell)
    except (TypeError, ValueError):
        raise ValueError(f"column {name!r} must hold numbers, but row {row} is {cell!r}") from None
