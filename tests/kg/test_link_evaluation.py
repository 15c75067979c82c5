"""Ranking metrics, and that no trained triple counts as held out."""

import json

import numpy as np
import pytest
from oracles import make_random_tucker
from synthetic_graph import generate_random_triples, generate_triples

import tenfold
from tenfold import kg
from tenfold.kg._splitting import replay_random_split

GRAPH = kg.Graph.split(generate_triples())
TRAIN, VALID, TEST = map(GRAPH.triples, ("train", "valid", "test"))
RANDOM_TRIPLES = generate_random_triples()


def iter_ranks_by_definition(model, graph):
    facts = {row for split in ("train", "valid", "test") for row in graph.triples(split)}
    for head, relation, tail in graph.triples("test"):
        for scores, target, to_triple in (
            (model.score_tails([head], [relation]), tail, lambda e, h=head, r=relation: (h, r, e)),
            (model.score_heads([relation], [tail]), head, lambda e, t=tail, r=relation: (e, r, t)),
        ):
            by_name = dict(zip(model.entities, scores[0], strict=True))
            others = np.array([s for name, s in by_name.items() if to_triple(name) not in facts])
            yield 1 + (others > by_name[target]).sum() + (others == by_name[target]).sum() / 2


@pytest.mark.parametrize("scale", [1, 0])
def test_metrics_follow_the_definition_with_ties(backend, scale):
    graph = kg.Graph(TRAIN, VALID, [*TEST, TRAIN[0], ("stranger", "likes", "person 1")])
    names = graph.entities[::-1]
    tucker = make_random_tucker((4, len(names), len(names)), (3, 2, 2), [(1, 2)])
    tucker = scale * tucker.map_arrays(np.rint)
    model = kg.LinkModel(tucker, names, graph.relations[::-1], irreflexive=["likes"])
    ranks = np.array(list(iter_ranks_by_definition(model, graph)))
    metrics = kg.evaluate(model.to(backend.xp, backend.device), graph)
    assert metrics["mrr"] == pytest.approx((1 / ranks).mean())
    assert metrics["hits@10"] == (ranks <= 10).mean()
    assert metrics["in_train"] == 1
    parts = metrics["relations"].values()
    assert sum(p["mrr"] * p["triples"] for p in parts) == pytest.approx((1 / ranks).sum() / 2)
    assert kg.evaluate(model, graph, max_triples=7)["triples"] == 7


def test_trained_triples_are_not_ranked_as_held_out(tmp_path):
    tenfold.save(tmp_path / "m.npz", kg.train(GRAPH, 2, 4, max_iter=2).model)
    model = tenfold.load(tmp_path / "m.npz")
    expected = kg.evaluate(model, GRAPH) | {"in_train": 9}
    assert kg.evaluate(model, kg.Graph(TRAIN[9:], VALID, TEST + TRAIN[:9])) == expected
    assert kg.evaluate(model, kg.Graph(TRAIN, VALID, TEST + TRAIN[:9])) == expected
    with pytest.raises(ValueError, match="was trained on all 9 test triples"):
        kg.evaluate(model, kg.Graph(TRAIN[9:], VALID, TRAIN[:9]))


def create_model_without_splits(directory, seed):
    """A graph split at random, and its model as loaded from a file that records no splits."""
    names = kg.Graph(RANDOM_TRIPLES)
    splits = {
        split: [(names.entities[h], names.relations[r], names.entities[t]) for h, r, t in ids]
        for split, ids in replay_random_split(names.train, seed).items()
    }
    graph, path = kg.Graph(**splits), directory / "m.npz"
    tenfold.save(path, kg.train(graph, max_iter=8).model)
    arrays = dict(np.load(path))
    header = json.loads(str(arrays["header"]))
    del header["splits"], arrays["trained_entities"], arrays["trained_relations"]
    np.savez(path, **arrays | {"header": np.array(json.dumps(header)), "facts": names.train})
    return graph, tenfold.load(path)


def test_model_without_recorded_splits_is_ranked_on_its_own_test_split(tmp_path):
    graph, model = create_model_without_splits(tmp_path, 0)
    resplit = kg.Graph.split(RANDOM_TRIPLES)
    trained_count = len(set(resplit.triples("test")) & set(graph.triples("train")))
    assert trained_count > 5
    assert kg.evaluate(model, resplit) == kg.evaluate(model, graph) | {"in_train": trained_count}
    with pytest.raises(ValueError, match="needs validation facts"):
        model.predict_proba(RANDOM_TRIPLES)


def test_model_whose_split_cannot_be_recovered_is_ranked_on_new_facts_only(tmp_path):
    _, model = create_model_without_splits(tmp_path, 5)
    with pytest.raises(ValueError, match="does not record its split"):
        kg.evaluate(model, kg.Graph.split(RANDOM_TRIPLES))
    larger = kg.Graph.split(generate_random_triples(600))
    new_count = len(set(larger.triples("test")) - set(RANDOM_TRIPLES))
    assert kg.evaluate(model, larger)["triples"] == new_count
