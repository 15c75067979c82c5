"""The mapping from entity and relation names to ids."""

import difflib
import numbers
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tenfold._backend import HostArray, is_array, to_host

# Suggestions come from this many names on each side in alphabetical order; more are slower.
_SUGGESTION_WINDOW = 25_000


def normalize_name(value: Any) -> str:
    """Text in Unicode normal form C without surrounding whitespace, or an integer's digits."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", str(value).strip())
    if not isinstance(value, int) and is_array(value) and value.ndim == 0:
        value = to_host(value).item()
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(int(value))
    raise TypeError(f"a name must be text or an integer, not {value!r}")


def normalize_spaces(value: Any) -> str:
    """`normalize_name`, with ordinary spaces for no-break ones. A graph's names have this form."""
    return normalize_name(value).replace("\xa0", " ")


class Vocabulary:
    def __init__(self, kind: str, names: Sequence[str]) -> None:
        self.kind, self.names = kind, tuple(names)

    @cached_property
    def _ids(self) -> dict[str, int]:
        # A stored model may have names with no-break spaces, beside their ordinary spellings.
        ids = {name: index for index, name in enumerate(self.names)}
        return {normalize_spaces(name): ids[name] for name in ids if "\xa0" in name} | ids

    def find_ids(self, names: Iterable[Any]) -> HostArray:
        """Each name's id, or −1."""
        ids = self._ids
        return np.array(
            [
                ids[name] if name in ids else ids.get(normalize_spaces(name), -1)
                for name in map(normalize_name, names)
            ],
            dtype=np.int64,
        )

    def get_ids(self, names: Any) -> HostArray:
        """The ids of a list of names, or of one name. An unknown name raises ValueError."""
        names = to_host(names).tolist() if is_array(names) else names
        names = [names] if isinstance(names, str | numbers.Integral) else list(names)
        ids = self.find_ids(names)
        if (ids < 0).any():
            name = normalize_name(names[int(np.argmax(ids < 0))])
            suggestions = ", ".join(map(repr, self._suggest_names(name)))
            hint = f"; did you mean {suggestions}?" if suggestions else ""
            raise ValueError(f"unknown {self.kind} {name!r}{hint}")
        return ids

    def extend_ids(self, names: Sequence[str]) -> tuple[HostArray, int]:
        """Each name's id, where unknown names get new ids after the others; and the total count."""
        ids = np.arange(len(names)) if names == self.names else self.find_ids(names)
        unknown = np.flatnonzero(ids < 0)
        ids[unknown] = len(self.names) + np.arange(len(unknown))
        return ids, len(self.names) + len(unknown)

    def _suggest_names(self, name: str) -> list[str]:
        originals, query = {known.casefold(): known for known in self.names}, name.casefold()
        superstrings = sorted((known for known in originals if query in known), key=len)[:2]
        ordered = sorted([*originals, query])
        ordered.pop(index := ordered.index(query))
        window = ordered[max(index - _SUGGESTION_WINDOW, 0) : index + _SUGGESTION_WINDOW]
        matches = dict.fromkeys([*superstrings, *difflib.get_close_matches(query, window)])
        return [originals[match] for match in matches][:3]
