"""Graphs and queries from text files."""

import os
import re
from array import array
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenfold._backend import Seed
from tenfold.kg._columns import encode_truth_value, find_role_columns, resolve_columns
from tenfold.kg._encoding import EncodedTriples, encode_rows
from tenfold.kg._graph import Graph
from tenfold.kg._records import Records, read_records

_SPLIT_STEMS = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test", "testing"),
}
_SUFFIXES = re.compile(r"(\.(txt|tsv|csv|tab|nt))?(\.gz)?$")
# A header may follow this many records, such as a title and comments.
_MAX_PREAMBLE_LENGTH = 50
# A first row with unique names is suspect if at most one row in this many has a unique relation.
_ROWS_PER_RARE_RELATION = 20


class _Layout(NamedTuple):
    """The indices of the head, relation and tail fields, and the header if there is one."""

    columns: list[int]
    titles: list[str] | None = None


def read(
    path: str | os.PathLike[str],
    *,
    columns: str | None = None,
    header: bool | None = None,
    rng: Seed = 0,
) -> Graph:
    """Read a directory with train, valid and test files, or one file, which is split.

    Files are UTF-8, gzipped if they end in .gz. They hold N-Triples, or one triple per record with
    tabs, commas, semicolons, bars or spaces between the fields. Names are text, and may be quoted.

    Parameters
    ----------
    path : str or path-like
    columns : str, optional
        The order of head, relation and tail, such as "htr". By default a header's, or "hrt".
    header : bool, optional
        Whether each file begins with a header. By default, it does if its titles are usual ones.
    rng : int or numpy.random.Generator, default=0
        Seeds the split of a single file, as in `Graph.split`.

    Returns
    -------
    Graph
    """
    order, files, splits = _parse_column_order(columns), find_split_files(Path(path)), {}
    layout = _Layout(order or [0, 1, 2])
    for name, file in files.items():
        splits[name], layout = _read_file(file, order, header, layout, name == "train")
    if not len(splits["train"].ids):
        raise ValueError(f"{files['train']} holds no triple")
    return Graph.split(splits["train"], rng) if len(files) == 1 else Graph(**splits)


def _parse_column_order(columns: str | None) -> list[int] | None:
    if columns is None:
        return None
    words = re.findall(r"\w+", str(columns))
    titles = words if len(words) > 1 else list(str(columns))
    if len(titles) != 3 or None in find_role_columns(titles):
        raise ValueError(f"columns must put h, r and t in order, such as 'htr', not {columns!r}")
    return resolve_columns("columns", titles)


def find_split_files(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {"train": path}
    files = {}
    for split, stems in _SPLIT_STEMS.items():
        matching_paths = sorted(
            p for p in path.iterdir() if _SUFFIXES.sub("", p.name.lower()) in stems
        )
        if len(matching_paths) > 1:
            raise ValueError(
                f"{path} has two {split} files: {matching_paths[0].name}, {matching_paths[1].name}"
            )
        files.update({split: matching_paths[0]} if matching_paths else {})
    if "train" not in files:
        raise FileNotFoundError(f"{path} has no training file, such as train.txt or train.csv")
    return files


def _find_header(records: Records, header: bool | None) -> tuple[list[str] | None, Records]:
    """The titles, if any, and the records after them or after any leading comments."""
    leading = list(islice(records, _MAX_PREAMBLE_LENGTH))
    for index, (_, fields) in enumerate(leading):
        has_titles = header is not False and None not in find_role_columns(fields)
        is_record = len(fields) >= 3 and all(fields[1:3]) and not fields[0].startswith("# ")
        if has_titles or (is_record and header):
            return fields, chain(leading[index + 1 :], records)
        if is_record:
            break
    return None, _skip_comments(chain(leading, records))


def _skip_comments(records: Records) -> Records:
    """The records after any leading comments. A name in a triple may also begin with "#"."""

    def is_comment(record: tuple[int, list[str]]) -> bool:
        first_field, field_count = record[1][0], len(record[1])
        return first_field == "#" or (first_field.startswith("#") and field_count != 3)

    return dropwhile(is_comment, records)


def _read_file(
    path: Path, order: list[int] | None, header: bool | None, layout: _Layout, is_train: bool
) -> tuple[EncodedTriples, _Layout]:
    """A file without a header keeps `layout`, that of the previous file, if its fields fit."""
    records, delimiter = read_records(path)
    if delimiter is None:
        return encode_rows(fields for _, fields in records), layout
    titles, records = _find_header(records, header)
    first = list(islice(records, 1))
    if titles is not None:
        layout = _Layout(order or resolve_columns(str(path), titles), titles)
    elif first and layout.titles and len(first[0][1]) == 3 < len(layout.titles):
        layout = _Layout(np.argsort(np.argsort(layout.columns)).tolist())
    field_count, select_fields = max(len(layout.titles or ()), 3), itemgetter(*layout.columns)
    extra_columns = {n: array("b") for n in range(field_count) if n not in layout.columns}

    def iter_rows() -> Iterator[tuple[str, ...]]:
        for number, fields in chain(first, records):
            if fields == titles:
                continue
            padded = fields + [""] * (field_count - len(fields))
            if len(fields) > field_count or not all(row := select_fields(padded)):
                hint = "; further columns need a header" if len(fields) > field_count else ""
                raise ValueError(
                    f"{path}, line {number}: expected a head, a relation and a tail separated by "
                    f"{delimiter!r}, not {delimiter.join(fields)[:80]!r}{hint}"
                )
            for index, codes in extra_columns.items():
                codes.append(encode_truth_value(padded[index]))
            yield row

    encoded = encode_rows(iter_rows())
    if is_train and header is None and titles is None and first:
        _check_first_row(path, first[0][1], encoded)
    codes_by_title = {(layout.titles or [])[n]: codes for n, codes in extra_columns.items()}
    return encoded.drop_false_rows(str(path), codes_by_title), layout


def _check_first_row(path: Path, fields: list[str], encoded: EncodedTriples) -> None:
    """Refuse a first row that may be a header with unusual titles. Its ids are the lowest."""
    ids = encoded.ids
    if len(ids) < 2 or (ids[1:, 1] == 0).any() or (ids[1:, ::2] <= ids[0, 2]).any():
        return
    is_unusual = (np.bincount(ids[:, 1]) == 1).sum() <= len(ids) // _ROWS_PER_RARE_RELATION
    if is_unusual or find_role_columns(fields).count(None) == 1:
        raise ValueError(
            f"{path}: the first row, {tuple(fields)}, shares no name with any other and may be a "
            "header; say which with --header or --no-header (header=True or False)"
        )


def read_queries(path: Path) -> list[tuple[int, list[str | None]]]:
    """Line numbers with (head, relation, tail), where None stands for an empty field or "?"."""
    records = _skip_comments(read_records(path).records)
    first = list(islice(records, 1))
    if not first:
        raise ValueError(f"{path} holds no query")
    columns, field_count = find_role_columns(first[0][1]), len(first[0][1])
    if columns.count(None) > (field_count == 2):
        columns, field_count, records = [0, 1, 2], 3, chain(first, records)
    queries = []
    for number, fields in records:
        names = {n: field for n, field in enumerate(fields) if field not in ("", "?")}
        query = [None if column is None else names.get(column) for column in columns]
        if len(fields) > field_count or query.count(None) > 1:
            raise ValueError(
                f"{path}, line {number}: expected a head, a relation and a tail, of which one may "
                f"be ?, not {fields}"
            )
        queries.append((number, query))
    return queries
