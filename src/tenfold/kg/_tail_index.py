"""An index from queries (head, relation, ?) to their known tails."""

from collections.abc import Sequence

import numpy as np

from tenfold._backend import HostArray
from tenfold.kg._triples import encode_keys, expand_ranges, find_run_starts


class TailIndex:
    """Triples and their reciprocals (t, r + R, h), sorted by relation, head and tail.

    A triple is stored as its flat index in the (2R, N, N) tensor. Duplicates are kept.
    """

    def __init__(self, splits: Sequence[HostArray], entity_count: int, relation_count: int) -> None:
        self.shape = 2 * relation_count, entity_count, entity_count
        self.keys, stop = np.empty(2 * sum(map(len, splits)), dtype=np.int64), 0
        for heads, relations, tails in (triples.T for triples in splits):
            for columns in (relations, heads, tails), (relations + relation_count, tails, heads):
                start, stop = stop, stop + len(heads)
                self.keys[start:stop] = encode_keys(columns, self.shape)
        self.keys.sort()

    def __len__(self) -> int:
        return len(self.keys)

    def get_triples(self, positions: HostArray) -> HostArray:
        """The (head, relation, tail) rows at these positions of the index."""
        relations, heads, tails = np.unravel_index(self.keys[positions], self.shape)
        return np.stack([heads, relations, tails], axis=1)

    def find_query_starts(self) -> HostArray:
        """A mask of the first position of each distinct query."""
        return find_run_starts(self.keys // self.shape[2])

    def find_relation_starts(self) -> HostArray:
        """The first position of each of the 2R relations, followed by the length of the index."""
        return np.searchsorted(self.keys, np.arange(self.shape[0] + 1) * self.shape[1] ** 2)

    def locate_queries(self, heads: HostArray, relations: HostArray) -> tuple[HostArray, HostArray]:
        """Each query's first position and its number of triples."""
        first_keys = (relations.astype(np.int64) * self.shape[1] + heads) * self.shape[2]
        starts = np.searchsorted(self.keys, first_keys)
        return starts, np.searchsorted(self.keys, first_keys + self.shape[2]) - starts

    def find_tails(self, heads: HostArray, relations: HostArray) -> tuple[HostArray, HostArray]:
        """The distinct known tails of the queries, as (the query's index, the tail)."""
        queries, positions = expand_ranges(*self.locate_queries(heads, relations))
        tails = self.keys[positions] % self.shape[2]
        is_distinct = find_run_starts(queries) | find_run_starts(tails)
        return queries[is_distinct], tails[is_distinct]
