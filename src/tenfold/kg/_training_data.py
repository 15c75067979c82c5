"""The triples of a training run, on ids that all have a training fact."""

from typing import NamedTuple, Self

import numpy as np

from tenfold._backend import Array, Generator, HostArray, asarray_like, to_host
from tenfold._models.tucker import Tucker
from tenfold.kg._graph import Graph
from tenfold.kg._model import LinkModel
from tenfold.kg._provenance import get_model_splits
from tenfold.kg._scoring import reindex_tucker
from tenfold.kg._splitting import hold_out_randomly, replay_random_split
from tenfold.kg._triples import (
    find_used_ids,
    invert_map,
    is_among,
    map_ids,
    map_known_ids,
    sort_distinct,
)
from tenfold.kg._vocabulary import Vocabulary


class WarmStart(NamedTuple):
    """An earlier model on a run's ids. New entities and relations have zero rows."""

    tucker: Tucker
    is_new_entity: HostArray
    is_new_relation: HostArray


class TrainingData(NamedTuple):
    """`entity_ids` and `relation_ids` map the ids of `train` and `valid` to those of the graph."""

    graph: Graph
    entity_ids: HostArray
    relation_ids: HostArray
    train: HostArray
    valid: HostArray
    # What `init` was trained on, in the graph's ids.
    inherited: HostArray

    @classmethod
    def from_graph(cls, graph: Graph, init: LinkModel | None, generator: Generator) -> Self:
        masks = find_used_ids(graph.train, len(graph.entities), len(graph.relations))
        ids = [np.flatnonzero(mask) for mask in masks]
        inherited = candidates = graph.train[:0]
        if init is not None:
            splits = get_model_splits(init, graph)
            entity_map = Vocabulary("entity", graph.entities).find_ids(init.entities)
            relation_map = Vocabulary("relation", graph.relations).find_ids(init.relations)
            inherited, candidates = (
                map_known_ids(splits.get(name, inherited), entity_map, relation_map)
                for name in ("train", "valid")
            )
        data = cls(graph, ids[0], ids[1], graph.train, graph.valid, inherited)
        return data.finalize_splits(candidates, generator)

    @classmethod
    def from_unrecorded_split(cls, graph: Graph, generator: Generator) -> Self:
        """The data of older checkpoints: alphabetical ids, and a single file split at random."""
        train, valid, is_single_file = graph.train, graph.valid, graph.split_rng is not None
        if is_single_file:
            train = np.concatenate([graph.train, graph.valid, graph.test])
        masks = find_used_ids(train, len(graph.entities), len(graph.relations))
        entity_ids, relation_ids = (
            np.array(sorted(np.flatnonzero(mask), key=names.__getitem__))
            for mask, names in zip(masks, (graph.entities, graph.relations), strict=True)
        )
        data = cls(graph, entity_ids, relation_ids, train, valid, train[:0])
        if graph.split_rng is not None:
            splits = replay_random_split(data.to_run_ids(train), graph.split_rng)
            train, valid = data.to_graph_ids(splits["train"]), data.to_graph_ids(splits["valid"])
            data = data._replace(train=train, valid=valid)
        return data.finalize_splits(train[:0], generator)

    def finalize_splits(self, candidates: HostArray, generator: Generator) -> Self:
        """Move the splits from the graph's ids to the run's, and keep trained facts out of `valid`.

        An empty `valid` is taken from `train`: the `candidates` in it, or else random triples.
        """
        train, valid, inherited = map(self.to_run_ids, (self.train, self.valid, self.inherited))
        valid = valid[~is_among(valid, train) & ~is_among(valid, inherited)]
        if not len(valid):
            is_held_out = is_among(train, self.to_run_ids(candidates))
            kept, valid = train[~is_held_out], train[is_held_out]
            masks = find_used_ids(kept, len(self.entity_ids), len(self.relation_ids))
            if not len(valid) or not all(mask.all() for mask in masks):
                kept, valid = hold_out_randomly(train, 1, generator)
            is_inherited = is_among(valid, inherited)
            train, valid = np.concatenate([kept, valid[is_inherited]]), valid[~is_inherited]
        return self._replace(train=train, valid=valid)

    def to_run_ids(self, triples: HostArray) -> HostArray:
        """The sorted triples whose names all have a training fact."""
        mapped = map_known_ids(triples, *self._invert_ids())
        return mapped if mapped is self.graph.train else sort_distinct(mapped)

    def to_graph_ids(self, triples: HostArray) -> HostArray:
        return map_ids(triples, self.entity_ids, self.relation_ids)

    def _invert_ids(self) -> tuple[HostArray, HostArray]:
        return (
            invert_map(self.entity_ids, len(self.graph.entities)),
            invert_map(self.relation_ids, len(self.graph.relations)),
        )

    def convert_init(self, init: LinkModel, template: Array) -> WarmStart:
        rows = []
        for model_names, is_trained, names, ids in zip(
            (init.entities, init.relations),
            init.trained,
            (self.graph.entities, self.graph.relations),
            (self.entity_ids, self.relation_ids),
            strict=True,
        ):
            model_ids = Vocabulary("name", model_names).find_ids(names)[ids]
            rows.append(np.where(is_trained[model_ids], model_ids, -1))
        if any((model_ids < 0).all() for model_ids in rows):
            raise ValueError("init was trained on none of the graph's entities or relations")
        tucker = init.tucker.map_arrays(lambda array: asarray_like(to_host(array), template))
        return WarmStart(reindex_tucker(tucker, rows[0], rows[1]), rows[0] < 0, rows[1] < 0)

    def build_model(self, tucker: Tucker, is_irreflexive: HostArray) -> LinkModel:
        graph, rows = self.graph, self._invert_ids()
        train, valid = self.to_graph_ids(self.train), self.to_graph_ids(self.valid)
        if len(self.inherited):
            train = sort_distinct(np.concatenate([train, self.inherited]))
        # Only a replayed split can leave out a fact of `graph.train`.
        others = [
            graph.valid,
            graph.test,
            graph.train[: None if graph.split_rng is not None else 0],
        ]
        others = [part[~is_among(part, train) & ~is_among(part, valid)] for part in others]
        return LinkModel(
            reindex_tucker(tucker, *rows),
            graph.entities,
            graph.relations,
            np.concatenate([train, valid, sort_distinct(np.concatenate(others))]),
            [graph.relations[relation] for relation in self.relation_ids[is_irreflexive]],
            (rows[0] >= 0, rows[1] >= 0),
            (len(train), len(valid)),
        )
