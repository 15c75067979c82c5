"""Which facts a model was trained on."""

import numpy as np

from tenfold._backend import HostArray, to_host
from tenfold.kg._graph import Graph
from tenfold.kg._model import LinkModel
from tenfold.kg._scoring import compute_triple_scores
from tenfold.kg._splitting import replay_random_split
from tenfold.kg._triples import is_among, map_known_ids
from tenfold.kg._vocabulary import Vocabulary

# A replayed split is accepted at this z-score. A higher one refuses more models with a right
# split, and a lower one accepts more with a wrong one.
_MIN_Z_SCORE = 3.3
# The test scores this many facts of each part at most.
_MAX_TEST_SIZE = 20_000


def get_model_splits(model: LinkModel, graph: Graph) -> dict[str, HostArray]:
    """The model's facts that must count as "train", and those known as "valid" or "test".

    A model that does not record its splits is taken to have the given splits of `graph`. If
    `graph` was split from one set of triples, the model's own split is replayed, and accepted if
    its scores confirm it. Otherwise all its facts count as trained.
    """
    facts = model.facts
    if model.split_sizes is not None:
        train, valid, _ = np.split(facts, np.cumsum(model.split_sizes))
        return {"train": train, "valid": valid}
    if graph.split_rng is None:
        entity_map = Vocabulary("entity", model.entities).find_ids(graph.entities)
        relation_map = Vocabulary("relation", model.relations).find_ids(graph.relations)
        held_out = map_known_ids(
            np.concatenate([graph.valid, graph.test]), entity_map, relation_map
        )
        train = map_known_ids(graph.train, entity_map, relation_map)
        return {"train": facts[is_among(facts, train) | ~is_among(facts, held_out)]}
    splits = replay_random_split(facts, graph.split_rng)
    held_out = np.concatenate([splits["valid"], splits["test"]])
    return splits if _are_scored_differently(model, splits["train"], held_out) else {"train": facts}


def _are_scored_differently(model: LinkModel, train: HostArray, held_out: HostArray) -> bool:
    """A rank test of location and of spread, within relations, between two shuffled samples."""
    if not len(held_out):
        return False
    train, held_out = train[:_MAX_TEST_SIZE], held_out[:_MAX_TEST_SIZE]
    triples = np.concatenate([train, held_out])
    relations, counts = triples[:, 1], np.bincount(triples[:, 1])
    order = np.lexsort((to_host(compute_triple_scores(model.tucker, triples)), relations))
    ranks = np.argsort(order) - (np.cumsum(counts) - counts)[relations]
    quantiles = (ranks + 0.5) / counts[relations]
    scale = np.sqrt(1 / len(train) + 1 / len(held_out))
    return any(
        abs(values[: len(train)].mean() - values[len(train) :].mean())
        > _MIN_Z_SCORE * scale * values.std()
        for values in (quantiles, abs(quantiles - 0.5))
    )
