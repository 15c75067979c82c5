"""Filtered ranking metrics."""

from typing import Any

import numpy as np

from tenfold._backend import HostArray, count_per_row, to_host, use_full_precision
from tenfold._models.tucker import Tucker
from tenfold._utils.validation import validate_choice, validate_integer
from tenfold.kg._graph import SPLITS, Graph
from tenfold.kg._model import LinkModel
from tenfold.kg._provenance import get_model_splits
from tenfold.kg._scoring import iter_scores, reindex_tucker, take_entries
from tenfold.kg._tail_index import TailIndex
from tenfold.kg._triples import add_reciprocal_triples, is_among, is_covered, map_ids, sort_distinct
from tenfold.kg._vocabulary import Vocabulary


class RankingTask:
    """Held-out triples and their reciprocals, with the true tails that their ranks filter out."""

    def __init__(self, triples: HostArray, filter_index: TailIndex) -> None:
        self.queries = add_reciprocal_triples(triples, filter_index.shape[0] // 2)
        self._rows, self._tails = filter_index.find_tails(self.queries[:, 0], self.queries[:, 1])

    def compute_ranks(self, model: Tucker, is_irreflexive: HostArray) -> HostArray:
        """Each query's rank among the tails not known to be true. Ties take their mean rank."""
        ranks = []
        for span, scores in iter_scores(model, self.queries, is_irreflexive):
            query_count, entity_count = scores.shape
            targets = take_entries(scores, np.arange(query_count), self.queries[span, 2])[:, None]
            # Counting the lower scores makes a NaN rank last.
            lower_counts = (count_per_row(scores < targets) + count_per_row(scores <= targets)) / 2
            filter_span = slice(*np.searchsorted(self._rows, (span.start, span.stop)))
            rows = self._rows[filter_span] - span.start
            known_scores = to_host(take_entries(scores, rows, self._tails[filter_span]))
            row_targets = to_host(targets)[rows, 0]
            # The target is among the known tails, so this also removes its tie with itself.
            is_lower = (1.0 * (known_scores < row_targets) + (known_scores <= row_targets)) / 2
            filtered_counts = np.bincount(rows, 1 - is_lower, query_count)
            ranks.append(1 + entity_count - lower_counts - filtered_counts)
        return np.concatenate(ranks)


def _compute_metrics(ranks: HostArray) -> dict[str, Any]:
    hits = {f"hits@{k}": float((ranks <= k).mean()) for k in (1, 3, 10)}
    return {"mrr": float((1 / ranks).mean()), **hits, "triples": ranks.size // 2}


@use_full_precision()
def evaluate(
    model: LinkModel, graph: Graph, split: str = "test", *, max_triples: int | None = None
) -> dict[str, Any]:
    """Rank each triple's tail and head among all entities, leaving out those true in any split.

    Ties take their mean rank. The model and the graph are matched by name, and a name that the
    model was not trained on scores 0. A held-out triple that it was trained on is not ranked.

    Parameters
    ----------
    model : LinkModel
    graph : Graph
    split : {"test", "valid", "train"}, default="test"
    max_triples : int, optional
        Rank a fixed random sample of this size if the split is larger.

    Returns
    -------
    dict
        "mrr", "hits@1", "hits@3", "hits@10" and "triples", the number ranked; the same for each
        relation under "relations"; "unseen", the ranked triples with a name that the model was
        not trained on; and "in_train", the split's triples that are training facts of the model
        or of the graph.
    """
    if not isinstance(model, LinkModel) or not isinstance(graph, Graph):
        raise TypeError(
            "evaluate takes a LinkModel, such as fit.model, and a Graph, "
            f"not {type(model).__name__} and {type(graph).__name__}"
        )
    if max_triples is not None:
        max_triples = validate_integer("max_triples", max_triples)
    if not len(getattr(graph, validate_choice("split", split, SPLITS))):
        raise ValueError(f"the graph's {split} split is empty")
    entity_map, entity_count = Vocabulary("entity", model.entities).extend_ids(graph.entities)
    relation_map, relation_count = Vocabulary("relation", model.relations).extend_ids(
        graph.relations
    )
    splits = {name: map_ids(getattr(graph, name), entity_map, relation_map) for name in SPLITS}
    triples, trained_count = splits[split], len(splits[split])
    if split != "train":
        triples, trained_count = _select_untrained(model, graph, splits, split)
    if max_triples is not None:
        triples = np.random.default_rng(0).permutation(triples)[:max_triples]

    entity_rows, relation_rows = (
        np.pad(np.arange(len(mask)), (0, count - len(mask)), constant_values=-1)
        for mask, count in zip(model.trained, (entity_count, relation_count), strict=True)
    )
    is_seen = is_covered(
        triples,
        model.trained[0][entity_rows] & (entity_rows >= 0),
        model.trained[1][relation_rows] & (relation_rows >= 0),
    )
    if not is_seen.any():
        raise ValueError(f"every {split} triple names something that the model was not trained on")
    relation_names = dict(zip(relation_map.tolist(), graph.relations, strict=True))
    irreflexive = set(model.irreflexive)
    is_irreflexive = np.array([relation_names.get(r) in irreflexive for r in range(relation_count)])
    task = RankingTask(triples, TailIndex(list(splits.values()), entity_count, relation_count))
    tucker = reindex_tucker(model.tucker, entity_rows, relation_rows)
    ranks = task.compute_ranks(tucker, is_irreflexive).reshape(2, -1)

    order = np.argsort(triples[:, 1], kind="stable")
    relations, starts = np.unique(triples[order, 1], return_index=True)
    relation_ranks = zip(relations.tolist(), np.split(ranks[:, order], starts[1:], 1), strict=True)
    return _compute_metrics(ranks) | {
        "unseen": int((~is_seen).sum()),
        "in_train": trained_count,
        "relations": {relation_names[r]: _compute_metrics(part) for r, part in relation_ranks},
    }


def _select_untrained(
    model: LinkModel, graph: Graph, splits: dict[str, HostArray], split: str
) -> tuple[HostArray, int]:
    """The triples to rank for a held-out split, and how many of the split's are training facts."""
    triples, model_splits = splits[split], get_model_splits(model, graph)
    is_trained = is_among(triples, model_splits["train"])
    trained_count = int((is_trained | is_among(triples, splits["train"])).sum())
    selected = triples[~is_trained]
    if "test" in model_splits:
        # The model's split was replayed. It has few triples in common with the graph's.
        replayed = model_splits[split]
        replayed = replayed[is_among(replayed, np.concatenate(list(splits.values())))]
        selected = sort_distinct(
            np.concatenate([replayed, triples[~is_among(triples, model.facts)]])
        )
    if not len(selected):
        verb = "was" if model.split_sizes else "does not record its split, and may have been"
        raise ValueError(
            f"the model {verb} trained on all {len(triples)} {split} triples; "
            "evaluate it on the splits that it was trained with, or train it again"
        )
    return selected, trained_count
