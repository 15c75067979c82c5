"""Triples from rows, arrays and data frames, as ids into lists of names."""

from array import array
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from tenfold._backend import HostArray, is_array, to_host
from tenfold.kg._columns import encode_truth_value, find_true_rows, resolve_columns
from tenfold.kg._triples import ID_DTYPE


class EncodedTriples(NamedTuple):
    """The names are as given, so two may normalize to one; some may be unused."""

    entities: list[Any]
    relations: list[Any]
    ids: HostArray
    notes: tuple[str, ...] = ()

    def drop_false_rows(self, source: str, extra_columns: Mapping[str, Any]) -> "EncodedTriples":
        if not extra_columns:
            return self
        is_true, notes = find_true_rows(source, len(self.ids), extra_columns)
        return self._replace(ids=self.ids[is_true], notes=(*self.notes, *notes))


def encode_triples(source: str, rows: Any, *, use_labels: bool = True) -> EncodedTriples:
    """Encode any input that `Graph` accepts. `source` names it in messages."""
    if isinstance(rows, EncodedTriples):
        return rows
    titles = getattr(rows, "columns", getattr(getattr(rows, "dtype", None), "names", None))
    if titles is not None:
        return _encode_frame(source, rows, list(titles), use_labels)
    if is_array(rows):
        rows = to_host(rows)
        if rows.shape[1:] == (3,):
            return _encode_columns(list(rows.T))
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise TypeError(
            f"{source} must be (head, relation, tail) rows, not {rows!r}; kg.read() reads a file"
        )
    return encode_rows(_validate_row(source, index, row) for index, row in enumerate(rows))


def _encode_frame(source: str, frame: Any, titles: list[Any], use_labels: bool) -> EncodedTriples:
    if len(set(titles)) < len(titles):
        raise ValueError(f"{source} has duplicate column titles: {titles}")
    selected = [titles[n] for n in resolve_columns(source, titles)]
    encoded = _encode_columns([np.asarray(frame[title]) for title in selected])
    extra_columns = {
        str(title): list(map(encode_truth_value, frame[title]))
        for title in titles
        if use_labels and title not in selected
    }
    return encoded.drop_false_rows(source, extra_columns)


def _validate_row(source: str, index: int, row: Any) -> Any:
    if isinstance(row, tuple | list) and len(row) == 3:
        return row
    if isinstance(row, Mapping) and len(row) == 3:
        values = list(row.values())
        return [values[n] for n in resolve_columns(f"{source}[{index}]", list(row))]
    if isinstance(row, str | bytes | Set) or not hasattr(row, "__len__") or len(row) != 3:
        raise ValueError(f"{source}[{index}] must be (head, relation, tail), not {row!r}")
    return to_host(row).tolist() if is_array(row) else row


def encode_rows(rows: Iterable[Any]) -> EncodedTriples:
    """Encode rows of three names in one pass, holding each distinct name once."""
    entities: dict[Any, int] = {}
    relations: dict[Any, int] = {}
    ids = array("i")
    for head, relation, tail in rows:
        ids.append(entities.setdefault(head, len(entities)))
        ids.append(relations.setdefault(relation, len(relations)))
        ids.append(entities.setdefault(tail, len(entities)))
    return EncodedTriples(list(entities), list(relations), np.asarray(ids, ID_DTYPE).reshape(-1, 3))


def _encode_columns(columns: list[HostArray]) -> EncodedTriples:
    if any(column.dtype.kind not in "iu" for column in columns):
        return encode_rows(zip(*(column.tolist() for column in columns), strict=True))
    entities: dict[Any, int] = {}
    relations: dict[Any, int] = {}
    ids = np.empty((len(columns[0]), 3), ID_DTYPE)
    for index, vocabulary_names in enumerate((entities, relations, entities)):
        names, inverse = np.unique(columns[index], return_inverse=True)
        name_ids = [
            vocabulary_names.setdefault(name, len(vocabulary_names)) for name in names.tolist()
        ]
        ids[:, index] = np.array(name_ids, ID_DTYPE)[inverse]
    return EncodedTriples(list(entities), list(relations), ids)
