"""The records of a text file: delimited fields, or N-Triples."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

type Lines = Iterator[tuple[int, str]]
type Records = Iterator[tuple[int, list[str]]]

# In order of preference: a later one is more likely to occur inside a name.
_DELIMITERS = "\t;|, "
# The delimiter is chosen on this many lines.
_SAMPLE_SIZE = 200
_INVALID_TEXT = re.compile("[\0\udc80-\udcff]")
_IRI, _BLANK_NODE = r"<[^<>\s]*>", r"_:[^\s<>\"]*[^\s<>\".]"
_LITERAL = rf'"(?:[^"\\]|\\.)*"(?:\^\^{_IRI}|@[a-zA-Z]+(?:-[a-zA-Z0-9]+)*)?'
_STATEMENT = re.compile(
    rf"\s*({_IRI}|{_BLANK_NODE})\s*({_IRI})\s*({_IRI}|{_BLANK_NODE}|{_LITERAL})\s*\.\s*(?:#.*)?",
    re.ASCII | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[tbnrf\"'\\])")
_ESCAPED_CHARACTERS = dict(zip("tbnrf\"'\\", "\t\b\n\r\f\"'\\", strict=True))
_STRING_DATATYPE = "^^<http://www.w3.org/2001/XMLSchema#string>"


class TextTable(NamedTuple):
    """Line numbers with their non-empty records. `delimiter` is None for N-Triples."""

    records: Records
    delimiter: str | None


def read_records(path: Path) -> TextTable:
    lines = _iter_lines(path)
    sample = list(islice(lines, _SAMPLE_SIZE))
    content = [(n, line) for n, line in sample if line.strip()[:1] not in ("", "#")] or sample
    has_statement = any(_STATEMENT.fullmatch(line) for _, line in content[:1])
    if has_statement or path.name.lower().endswith((".nt", ".nt.gz")):
        return TextTable(_iter_statements(path, chain(sample, lines)), None)
    # Excel reads this first line as the delimiter.
    if sample and (declared := re.fullmatch(r'"?sep=([\t;|, ])"?\n?', sample[0][1])):
        delimiter, sample = declared[1], sample[1:]
    else:
        delimiter = _choose_delimiter(path, content)
    is_single_quoted = all(re.fullmatch(r"'.*'\W+'.*'\W+'.*'\s*", line) for _, line in content)
    quote = "'" if is_single_quoted else '"'
    return TextTable(_iter_fields(path, chain(sample, lines), delimiter, quote), delimiter)


def _iter_lines(path: Path) -> Lines:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
            for number, line in enumerate(stream, start=1):
                if ("\0" in line or not line.isascii()) and _INVALID_TEXT.search(line):
                    raise ValueError(f"{path}, line {number}: not UTF-8 text; save it as UTF-8")
                # Concatenated files keep their byte order marks.
                yield number, line.lstrip("\ufeff")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or not a gzip file: {error}") from error


def _choose_delimiter(path: Path, sample: list[tuple[int, str]]) -> str:
    """The delimiter that gives the most records of one length, of at least three fields."""

    def compute_score(delimiter: str) -> tuple[int, int]:
        lengths = []
        with suppress(ValueError):
            for _, fields in _iter_fields(path, iter(sample), delimiter, '"'):
                lengths.append(len(fields))
        counts = Counter(length for length in lengths if length >= 3)
        return max(counts.values(), default=0), sum(length > 1 for length in lengths)

    # Names rarely hold a tab and often hold a space, whatever the numbers of fields suggest.
    unquoted = [re.sub(r'"[^"\t]*"', "x", line).strip() for _, line in sample]
    if 2 * sum("\t" in line for line in unquoted) > len(sample):
        return "\t"
    has_punctuation = any(all(d in line for line in unquoted) for d in _DELIMITERS[:-1])
    return max(_DELIMITERS[:-1] if has_punctuation else _DELIMITERS, key=compute_score)


def _iter_fields(path: Path, lines: Lines, delimiter: str, quote: str) -> Records:
    dialect: dict[str, Any] = {"delimiter": delimiter, "quotechar": quote, "skipinitialspace": True}
    # Lines that were read for a quoted field which did not end.
    pending: list[tuple[int, str]] = []

    def iter_continuation(first_line: str) -> Iterator[str]:
        """The further lines of a quoted field that holds a line break."""
        for entry in lines:
            pending.append(entry)
            # Tab-separated files rarely escape quotes, so a whole record is no continuation.
            if delimiter == "\t" and min(first_line.count("\t"), entry[1].count("\t")) >= 2:
                return
            yield entry[1]

    while entry := pending.pop(0) if pending else next(lines, None):
        number, line = entry
        if quote not in line:
            fields = line.split(delimiter)
        else:
            pending_count = len(pending)
            texts = chain([line], () if pending else iter_continuation(line))
            try:
                trimmed = (re.sub(rf"{quote} +$", quote, text) for text in texts)
                fields = next(csv.reader(trimmed, strict=True, **dialect))
                del pending[pending_count:]
            except csv.Error as error:
                if delimiter != "\t":
                    message = f"{path}, line {number}: cannot read {line.strip()[:80]!r}: {error}"
                    raise ValueError(message) from None
                fields = []
            if delimiter == "\t" and len(fields) < 3:
                fields = line.split("\t")
        fields = [field.strip() for field in fields if field or delimiter != " "]
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            yield number, fields


def _iter_statements(path: Path, lines: Lines) -> Records:
    for number, line in lines:
        if match := _STATEMENT.fullmatch(line):
            yield number, [_decode_term(term) for term in match.groups()]
        elif line.strip()[:1] not in ("", "#"):
            raise ValueError(
                f"{path}, line {number}: expected an N-Triples statement, "
                f"<subject> <predicate> <object> and a full stop, not {line.strip()[:80]!r}"
            )


def _decode_term(term: str) -> str:
    """An IRI without its angle brackets, a blank node's label, or a literal with its quotes."""
    if term[0] == "<":
        term = term[1:-1]
    elif term[0] == '"':
        text, _, suffix = term.removesuffix(_STRING_DATATYPE).rpartition('"')
        term = f'{text}"{suffix.lower() if suffix.startswith("@") else suffix}'
    if "\\" not in term:
        return term
    return _ESCAPE.sub(lambda m: _ESCAPED_CHARACTERS.get(m[1]) or chr(int(m[1][1:], 16)), term)
