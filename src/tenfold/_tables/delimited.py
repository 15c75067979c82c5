"""Reading and writing tables as delimited text."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tenfold._utils.atomic import write_atomically

_DELIMITERS = ",;\t|"
# Lines of titles and comments that may precede the header.
_MAX_PREAMBLE_LINES = 50
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# A comma that cannot separate thousands.
_DECIMAL_COMMA = re.compile(r"^[+-]?0,\d|,(\d{1,2}|\d{4,})$")
# A number with a thousands separator and then the other mark, which is the decimal one.
_BOTH_MARKS = re.compile(r"(?:,\d{3}(?=\.)|\.\d{3}(?=,))([.,])\d")


class TextTable(NamedTuple):
    """The cells under a file's header, with the line on which each row ends."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    line_numbers: list[int]

    def get_cells(self, name: str) -> list[str]:
        index = [_fold_name(cell) for cell in self.header].index(_fold_name(name))
        return [row[index].strip() for row in self.rows]

    def parse_numbers(self, name: str, decimal: str | None = None) -> list[float]:
        """The column's values. By default the decimal mark is a comma where that is certain."""
        cells = self.get_cells(name)
        decimal = decimal or next((m[1] for m in map(_BOTH_MARKS.search, cells) if m), None)
        separators = " \xa0\u202f'’" + {None: "", ".": ",", ",": "."}[decimal]
        if decimal is None:
            has_comma = any(map(_DECIMAL_COMMA.search, cells))
            decimal = "," if has_comma and not any("." in cell for cell in cells) else "."
        grouped = re.compile(rf"^[+\-−]?[1-9]\d{{0,2}}([{separators}]\d{{3}})+(?![\d{separators}])")
        # Swapping the marks makes an uncertain thousands separator an error, not a wrong number.
        translation = str.maketrans("−" + ",." * (decimal == ","), "-" + ".," * (decimal == ","))
        numbers = []
        for cell, line_number in zip(cells, self.line_numbers, strict=True):
            text = grouped.sub(lambda match: re.sub(r"[^\d+\-−]", "", match[0]), cell)
            text = text.translate(translation)
            if not _NUMBER.fullmatch(text) and cell.casefold() not in _MISSING_VALUES:
                raise ValueError(
                    f"{self.path}, line {line_number}: {name} is {cell!r}, not a number with the "
                    f"decimal mark {decimal!r}; remove units, or set --decimal"
                )
            numbers.append(math.nan if cell.casefold() in _MISSING_VALUES else float(text))
        if len(numbers) > 2 and _is_total_row(self.rows[-1], numbers):
            numbers[-1] = math.nan
        return numbers


def _is_total_row(row: Sequence[str], numbers: Sequence[float]) -> bool:
    """Whether the last `row` holds the sum of the other `numbers`, and a label or an empty cell."""
    column_sum = math.fsum(number for number in numbers[:-1] if not math.isnan(number))
    has_label = bool({"", "total", "sum", "grand total"} & set(map(_fold_name, row)))
    return has_label and math.isclose(numbers[-1], column_sum, rel_tol=1e-6)


def _fold_name(name: str) -> str:
    return name.strip().casefold()


def read_table(path: Path, names: Sequence[str], encoding: str = "utf-8-sig") -> TextTable:
    """Read the rows under the first line that has all of the columns `names`."""
    try:
        text = path.read_bytes().decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not text in the encoding {encoding} ({error}); "
            "save it as CSV in UTF-8, or set --encoding, such as cp1252 or utf-16"
        ) from None
    try:
        return _parse_table(path, io.StringIO(text.removeprefix("\ufeff"), newline=""), names)
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}") from None


def _parse_table(path: Path, stream: io.StringIO, names: Sequence[str]) -> TextTable:
    header, delimiter, header_line = _find_header(path, stream, names)
    folded_header = [_fold_name(cell) for cell in header]
    for name in names:
        if folded_header.count(_fold_name(name)) > 1:
            raise ValueError(f"{path} has more than one column {name!r}")
    table = TextTable(path, header, [], [])
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        line_number = header_line + reader.line_num
        if not "".join(row).strip() or row == header:
            continue
        if "".join(row[len(header) :]).strip() or any(map(str.strip, header[len(row) :])):
            raise ValueError(
                f"{path}, line {line_number}: expected {len(header)} cells as in the header, "
                f"found {len(row)}: {row}"
            )
        table.rows.append((row + [""] * len(header))[: len(header)])
        table.line_numbers.append(line_number)
    return table


def _find_header(
    path: Path, stream: io.StringIO, names: Sequence[str]
) -> tuple[list[str], str, int]:
    """The header's cells, its delimiter and its line number. `stream` is left after that line."""
    for line_number, line in enumerate(islice(stream, _MAX_PREAMBLE_LINES), start=1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if set(map(_fold_name, names)) <= set(map(_fold_name, cells)):
                return cells, delimiter, line_number
    stream.seek(0)
    raise ValueError(
        f"{path} has no header with the columns {', '.join(names)}, separated by commas, "
        f"semicolons, tabs or bars; its first line is {stream.readline().strip()[:100]!r}"
    )


def write_table(path: Path, rows: Iterable[Sequence[str | float]]) -> None:
    """Write CSV in UTF-8. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    with write_atomically(path) as target, target.open("w", encoding="utf-8", newline="") as file:
        # Quoting keeps a semicolon or tab in a cell from starting another cell.
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        writer.writerows([_escape_formula(cell) for cell in row] for row in rows)


def _escape_formula(cell: str | float) -> str | float:
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return "'" + cell if is_formula else cell
