"""A knowledge graph in three splits."""

import copy
import re
from collections.abc import Iterable
from itertools import chain, compress
from typing import Any, Self

import numpy as np

from tenfold._backend import HostArray, Seed
from tenfold._utils.validation import validate_choice
from tenfold.kg._encoding import encode_triples
from tenfold.kg._splitting import assign_splits
from tenfold.kg._triples import find_used_ids, is_among, is_covered, map_ids, sort_distinct
from tenfold.kg._vocabulary import normalize_spaces

SPLITS = ("train", "valid", "test")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")


class Graph:
    """Facts as (head, relation, tail) rows of names, in three splits.

    Repeated triples count once, and the order of the rows does not matter.

    Parameters
    ----------
    train : iterable of rows, array of shape (m, 3), or data frame
        Names are text or integers. An array may be of any supported library. The columns of a
        pandas or Polars frame are matched by title, and its rows with a false "label" are skipped.
    valid, test : the same, optional

    Attributes
    ----------
    entities, relations : tuple of str
        The names: those in the training split in sorted order, then the others. If all are
        integers, they are in numerical order. If they were given as integer ids that fill at least
        half of 0, …, max, every id in that range is listed, so that an id is its own index.
    train, valid, test : ndarray of shape (m, 3)
        Indices into those two tuples.
    notes : tuple of str
        Repeated triples, empty held-out splits, held-out triples that are also in training, and
        those with a name that training lacks.
    split_rng : int, numpy.random.Generator or None
        The `rng` of `Graph.split`, or None if the splits were given.

    Examples
    --------
    >>> Graph([("Oslo", "in", "Norway"), ("Bergen", "in", "Norway")])
    Graph(entities=3, relations=1, train=2, valid=0, test=0)
    """

    def __init__(self, train: Iterable[Any], valid: Any = None, test: Any = None) -> None:
        splits = [
            encode_triples(name, () if rows is None else rows)
            for name, rows in zip(SPLITS, (train, valid, test), strict=True)
        ]
        if not len(splits[0].ids):
            raise ValueError("train holds no triple")
        entity_masks, relation_masks = zip(
            *(find_used_ids(s.ids, len(s.entities), len(s.relations)) for s in splits), strict=True
        )
        self.entities, entity_maps = _assign_ids([s.entities for s in splits], entity_masks)
        self.relations, relation_maps = _assign_ids([s.relations for s in splits], relation_masks)
        self.train, self.valid, self.test = (
            sort_distinct(map_ids(split.ids, *maps))
            for split, *maps in zip(splits, entity_maps, relation_maps, strict=True)
        )
        self.split_rng: Seed | None = None
        is_trained = find_used_ids(self.train, len(self.entities), len(self.relations))
        notes = [note for split in splits for note in split.notes]
        for name, split in zip(SPLITS, splits, strict=True):
            triples = getattr(self, name)
            counts = {"are repeats, and count once": len(split.ids) - len(triples)}
            if name != "train":
                counts["also stand in train"] = is_among(triples, self.train).sum()
                counts["name something that train lacks"] = (
                    ~is_covered(triples, *is_trained)
                ).sum()
            notes += [f"{count} {name} triples {text}" for text, count in counts.items() if count]
            notes += [f"the {name} split is empty"] * (not len(triples))
        self.notes = tuple(notes)

    @classmethod
    def split(cls, triples: Iterable[Any], rng: Seed = 0) -> Self:
        """Hold out about 5% of the triples for validation and 5% for testing.

        A triple's split is a hash of its three names, so it stays the same when others are added
        or removed. Fewer than 20 triples are all used for training.

        Parameters
        ----------
        triples : iterable of rows, array of shape (m, 3), or data frame
        rng : int or numpy.random.Generator, default=0
            Seeds the hash.
        """
        encoded, split_rng = encode_triples("triples", triples), copy.deepcopy(rng)
        names = (list(map(normalize_spaces, raw)) for raw in (encoded.entities, encoded.relations))
        splits = assign_splits(encoded.ids, next(names), next(names), rng)
        held_out = (encoded._replace(ids=encoded.ids[splits == n], notes=()) for n in (1, 2))
        graph = cls(encoded._replace(ids=encoded.ids[splits == 0]), *held_out)
        graph.split_rng = split_rng
        return graph

    def triples(self, split: str) -> list[tuple[str, str, str]]:
        """The rows of "train", "valid" or "test", by name."""
        rows = getattr(self, validate_choice("split", split, SPLITS)).tolist()
        return [(self.entities[h], self.relations[r], self.entities[t]) for h, r, t in rows]

    def __repr__(self) -> str:
        sizes = (f"{n}={len(getattr(self, n))}" for n in ("entities", "relations", *SPLITS))
        return f"Graph({', '.join(sizes)})"


def _assign_ids(
    raw_names: list[list[Any]], is_used: Iterable[HostArray]
) -> tuple[tuple[str, ...], list[HostArray]]:
    """The ordered names, and for each split the map from its indices to their ids."""
    # The splits of `Graph.split` have one list of names, which is normalized once.
    distinct_lists = {id(raw): raw for raw in raw_names}
    names = {key: list(map(normalize_spaces, raw)) for key, raw in distinct_lists.items()}
    pairs = zip(raw_names, is_used, strict=True)
    used_names = (sorted(compress(names[id(raw)], mask.tolist())) for raw, mask in pairs)
    ordered = list(dict.fromkeys(chain.from_iterable(used_names)))
    if "" in ordered:
        raise ValueError("a head, relation or tail has an empty name")
    if all(map(_INTEGER.fullmatch, ordered)):
        ordered.sort(key=int)
        has_few_gaps = int(ordered[0]) >= 0 and len(ordered) <= int(ordered[-1]) < 2 * len(ordered)
        if has_few_gaps and not any(isinstance(n, str) for n in chain.from_iterable(raw_names)):
            ordered = list(map(str, range(int(ordered[-1]) + 1)))
    ids = {name: index for index, name in enumerate(ordered)}
    maps = {key: np.array([ids.get(n, -1) for n in names[key]], np.int64) for key in names}
    return tuple(ordered), [maps[id(raw)] for raw in raw_names]
