"""A Tucker model that is indexed by a table's keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import HostArray, Namespace
from tenfold._models.tucker import Tucker
from tenfold._tables.columns import Key, format_key, get_column, map_keys, normalize_key
from tenfold._utils.validation import validate_choice, validate_integer


class Recommendation(NamedTuple):
    key: Key
    value: float


@dataclass(frozen=True, eq=False, repr=False)
class TableModel:
    """Predicts a table's value from its keys. `complete_table` creates it.

    Attributes
    ----------
    tucker : Tucker
        One mode per key column. The last slice of each mode stands for every unseen key.
    keys : mapping of str to sequence
        For each key column, the key of each slice.
    value : str
        The name of the value column.
    value_range : tuple of float
        The minimum and maximum of the training values, to which predictions are clipped.
    observed_indices : array of shape (m, len(keys))
        The distinct combinations of keys in the training rows.
    """

    tucker: Tucker
    keys: Mapping[str, Sequence[Key]]
    value: str
    value_range: tuple[float, float]
    observed_indices: HostArray

    @cached_property
    def _key_indices(self) -> dict[str, dict[str, int]]:
        return {
            name: {format_key(key): index for index, key in enumerate(keys)}
            for name, keys in self.keys.items()
        }

    def _get_index(self, name: str, key: Key) -> int:
        return self._key_indices[name].get(format_key(key), len(self.keys[name]))

    def find_indices(self, frame: Any) -> HostArray:
        """The (row count, len(keys)) indices of `frame`'s rows in `tucker`."""
        columns = [
            map_keys(get_column(frame, name), partial(self._get_index, name)) for name in self.keys
        ]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise ValueError(f"the key columns must have one length, not {sorted(lengths)}")
        return np.stack(columns, axis=1)

    def _compute_scores(self, indices: HostArray) -> HostArray:
        # A table with one key has a second mode of size 1.
        indices = np.pad(indices, ((0, 0), (0, self.tucker.ndim - len(self.keys))))
        return backend.to_host(self.tucker.gather_entries(indices))

    def predict(self, frame: Any) -> HostArray:
        """Predict one value per row.

        Parameters
        ----------
        frame : pandas.DataFrame, polars.DataFrame or mapping of str to sequence
            Holds the key columns. An unseen key is treated as a typical rare key of its column.

        Returns
        -------
        numpy.ndarray of shape (row count,)
        """
        return np.clip(self._compute_scores(self.find_indices(frame)), *self.value_range)

    def recommend(
        self, given: Mapping[str, Any], along: str, top: int = 10, *, include_known: bool = False
    ) -> list[Recommendation]:
        """List the keys of one column with the highest predicted values.

        Parameters
        ----------
        given : mapping of str to key
            A key for other columns. A column that is left out counts as an unseen key.
        along : str
            The column whose keys are ranked.
        top : int, default=10
            The most keys to return.
        include_known : bool, default=False
            Whether to list keys that occur with `given` in the training rows.

        Returns
        -------
        list of (key, value)
            Highest value first.
        """
        names, top = list(self.keys), validate_integer("top", top)
        mode = names.index(validate_choice("along", along, tuple(names)))
        other_names = [name for name in names if name != along]
        if not isinstance(given, Mapping) or not set(given) <= set(other_names):
            raise ValueError(
                f"given must map some of {other_names} to a key each, not be {given!r}"
            )
        query = np.array([len(keys) for keys in self.keys.values()])
        modes = [names.index(name) for name in given]
        query[modes] = [self._get_index(name, normalize_key(key)) for name, key in given.items()]
        candidates = np.flatnonzero([key != "" for key in self.keys[along]])
        if given and not include_known:
            is_match = (self.observed_indices[:, modes] == query[modes]).all(axis=1)
            candidates = np.setdiff1d(candidates, self.observed_indices[is_match, mode])
        indices = np.tile(query, (len(candidates), 1))
        indices[:, mode] = candidates
        scores = self._compute_scores(indices)
        order = np.argsort(-scores, kind="stable")[:top]
        pairs = zip(candidates[order], np.clip(scores[order], *self.value_range), strict=True)
        return [Recommendation(self.keys[along][index], float(value)) for index, value in pairs]

    def to(self, xp: Namespace | None = None, device: Any = None) -> Self:
        """The model with `tucker` in another array library or on another device."""
        return replace(self, tucker=self.tucker.to(xp, device))

    def __repr__(self) -> str:
        counts = {name: len(keys) for name, keys in self.keys.items()}
        return f"TableModel(keys={counts}, value={self.value!r}, rank={self.tucker.rank})"
