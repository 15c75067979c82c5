"""The meaning of a table's columns: head, relation, tail, and truth values."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tenfold._backend import HostArray

_ROLE_TITLES = (
    {"h", "s", "head", "subject", "subj", "source", "src", "from", "lhs", "entity1", "e1", "node1"},
    {"r", "p", "relation", "predicate", "pred", "rel", "relationship", "property", "type", "edge"},
    {"t", "o", "tail", "object", "obj", "target", "dst", "to", "rhs", "entity2", "e2", "node2"},
)
_TITLE_SUFFIX = re.compile(r"(.)(id|idx|index|name|entity|node|label|type)$")
_LABEL_TITLES = {"label", "truth", "true", "istrue", "correct", "iscorrect", "class", "y", "exists"}
_INDEX_TITLES = {"", "id", "index", "row", "unnamed0"}
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d+)?")
_TRUE, _FALSE, _OTHER = 1, 0, -1
_TRUTH_CODES = {
    **dict.fromkeys(("true", "t", "yes", "y", "pos", "positive"), _TRUE),
    **dict.fromkeys(("false", "f", "no", "n", "neg", "negative"), _FALSE),
}


def _normalize_title(title: Any) -> str:
    return re.sub(r"[\W_]", "", str(title).casefold())


def find_role_columns(titles: Sequence[Any]) -> list[int | None]:
    """The indices of the head, relation and tail columns; None where no title or several match."""
    exact_words = list(map(_normalize_title, titles))
    stems = [_TITLE_SUFFIX.sub(r"\1", word) for word in exact_words]
    matches = [
        [n for n, word in enumerate(exact_words) if word in role_titles and word != "type"]
        or [n for n, stem in enumerate(stems) if stem in role_titles]
        for role_titles in _ROLE_TITLES
    ]
    if not matches[1] and matches[0] and matches[2] and len(titles) == 3:
        # An edge list calls its relation a label.
        matches[1] = [n for n, word in enumerate(exact_words) if word == "label"]
    return [indices[0] if len(indices) == 1 else None for indices in matches]


def resolve_columns(source: str, titles: Sequence[Any]) -> list[int]:
    """Like `find_role_columns`; the roles that no title names take the other columns in order."""
    columns = find_role_columns(titles)
    others = [n for n in range(len(titles)) if n not in columns]
    if len(titles) > 3:
        others = [n for n in others if _normalize_title(titles[n]) not in _INDEX_TITLES]
    if None in columns and len(others) != columns.count(None):
        raise ValueError(
            f"{source} has the columns {list(titles)}; "
            "title three of them 'head', 'relation' and 'tail'"
        )
    return [others.pop(0) if column is None else column for column in columns]


def encode_truth_value(value: Any) -> int:
    """The code of a word such as "true", or of the number 1, 0 or −1 in any notation."""
    text = str(value).strip().casefold().replace("−", "-")
    if _NUMBER.fullmatch(text):
        return {1.0: _TRUE, 0.0: _FALSE, -1.0: _FALSE}.get(float(text.replace(",", ".")), _OTHER)
    return _TRUTH_CODES.get(text, _OTHER)


def find_true_rows(
    source: str, row_count: int, extra_columns: Mapping[str, Any]
) -> tuple[HostArray, list[str]]:
    """A mask of the rows that no label calls false, and notes on the extra columns.

    `extra_columns` maps a title to the column's codes from `encode_truth_value`.
    """
    is_true, notes = np.ones(row_count, dtype=bool), []
    for title, column in extra_columns.items():
        codes, word = np.asarray(column), _normalize_title(title)
        if word in _INDEX_TITLES:
            continue
        false_count, has_other = (codes == _FALSE).sum(), (codes == _OTHER).any()
        if word in _LABEL_TITLES and not has_other:
            is_true &= codes == _TRUE
            if false_count:
                notes.append(f"{source}: {false_count} rows with a false {title!r} are skipped")
        elif word in _LABEL_TITLES:
            raise ValueError(
                f"{source}: column {title!r} has no truth value in data row "
                f"{np.argmax(codes == _OTHER) + 1}; use 1 or 0 in every row, or remove the column"
            )
        elif false_count and not has_other:
            raise ValueError(
                f"{source}: column {title!r} holds truth values, which may mark false triples; "
                "title it 'label' to skip the rows where it is false, or remove it"
            )
        else:
            notes.append(f"{source}: column {title!r} is ignored")
    return is_true, notes
