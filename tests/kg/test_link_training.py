"""Training link models: methods, rules, limits, checkpoints and `init`."""

import json
import time

import numpy as np
import pytest
from synthetic_graph import generate_random_triples, generate_triples

from tenfold import Status, kg
from tenfold.kg import _run
from tenfold.kg._rules import find_implied_facts
from tenfold.kg._training_data import TrainingData

GRAPH = kg.Graph.split(generate_triples())
TRAIN, VALID, TEST = map(GRAPH.triples, ("train", "valid", "test"))
METHODS = ["auto", "riemannian", "r-tucker"]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("method", "epochs"), [("auto", 12), ("riemannian", 8), ("r-tucker", 150)])
def test_methods_learn(backend, method, epochs, shared):
    placement = {"xp": backend.xp, "device": backend.device}
    fit = kg.train(GRAPH, 4, 12, method, shared=shared, max_iter=epochs, **placement)
    backend.host(fit.model.score_tails(["person 1"], ["likes"]), "float32")
    assert fit.model.tucker.shared == (((1, 2),) if shared else ())
    assert kg.evaluate(fit.model, GRAPH)["hits@3"] > 0.8
    assert len(fit.history["validation"]) == fit.iterations


@pytest.mark.parametrize("method", METHODS)
def test_backends_give_the_loss_of_numpy(any_backend, method):
    graph, options = kg.Graph(TRAIN[:60], VALID), {"method": method, "max_iter": 2}
    fit = kg.train(graph, 2, 4, **options, xp=any_backend.xp, device=any_backend.device)
    assert fit.loss == pytest.approx(kg.train(graph, 2, 4, **options).loss, rel=0.01)


def test_training_ignores_autocast(backend, torch):
    options = {"max_iter": 2, "xp": torch, "device": backend.device}
    with torch.autocast(backend.device.partition(":")[0], dtype=torch.bfloat16):
        fit = kg.train(GRAPH, 4, 8, **options)
    assert fit.loss == pytest.approx(kg.train(GRAPH, 4, 8, **options).loss, rel=1e-4)


def test_training_ignores_the_test_split():
    graph = kg.Graph(TRAIN, VALID, [("aaa", "abhors", "person 1"), *TEST[:3]])
    model, other = (kg.train(g, 4, 8, max_iter=3).model for g in (GRAPH, graph))
    # The arrays are compared, because products of other sizes may round differently.
    np.testing.assert_array_equal(other.tucker.core, model.tucker.core)
    np.testing.assert_array_equal(*(m.entity_embeddings(model.entities) for m in (model, other)))
    for candidate in (model, other):
        metrics = kg.evaluate(candidate, graph)
        assert (metrics["triples"], metrics["unseen"]) == (4, 1)
    with pytest.raises(ValueError, match="no training fact"):
        other.predict_tails("aaa", "likes")


def test_defaults_converge():
    assert kg.train(GRAPH).status is Status.CONVERGED


@pytest.mark.parametrize("method", ["auto", "riemannian"])
def test_graph_without_validation_triples_trains_and_says_so(method):
    fit = kg.train(kg.Graph([("a", "r", "b"), ("b", "r", "c")]), method=method, max_iter=40)
    assert fit.model.predict_tails("a", "r", 1, include_known=True)[0].name == "b"
    assert "the test split is empty" in fit.notes
    assert "no triple could be held out" in fit.notes[-1]


def test_max_time_allows_for_the_last_step_and_validation(monkeypatch):
    clock = [0.0]

    def advance_clock(function, seconds):
        def call(*arguments):
            clock[0] += seconds
            return function(*arguments)

        return call

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for owner, name, seconds in (
        (_run.AdagradLearner, "_take_step", 1),
        (_run.RankingTask, "compute_ranks", 7),
    ):
        monkeypatch.setattr(owner, name, advance_clock(getattr(owner, name), seconds))
    for max_time in (0, 2.5, 30.5, 41.5):
        clock[0] = 0.0
        assert kg.train(GRAPH, 2, 4, max_time=max_time).status is Status.TIME_LIMIT
        assert max_time - 8 < clock[0] <= max_time


def test_result_is_the_epoch_that_validates_best():
    graph = kg.Graph.split(generate_random_triples())
    graph = kg.Graph(graph.triples("train"), graph.triples("valid"))
    fit = kg.train(graph, 3, 8, max_iter=12)
    assert np.nanargmax(fit.history["validation"]) < fit.iterations - 1
    mrr = kg.evaluate(fit.model, graph, "valid")["mrr"]
    assert mrr == pytest.approx(np.nanmax(fit.history["validation"]))


def test_implied_facts_are_the_missing_reversals_of_a_symmetric_relation():
    implied = find_implied_facts(GRAPH.train, len(GRAPH.entities), len(GRAPH.relations))
    known, likes = set(map(tuple, GRAPH.train.tolist())), GRAPH.relations.index("likes")
    expected = {(t, r, h) for h, r, t in known if r == likes} - known
    assert len(expected) > 20
    assert set(map(tuple, implied.triples.tolist())) == expected


def test_rules_do_not_depend_on_the_size_of_the_validation_split():
    graphs = [kg.Graph(TRAIN, VALID[:size]) for size in (1, 5, len(VALID))]
    assert len({kg.train(graph, 4, 8, max_iter=1).loss for graph in graphs}) == 1


def test_validation_split_without_implied_facts_refutes_the_rules():
    rows = generate_triples(120)
    pairs = [row for row in rows if row[1] == "likes" and row[0] < row[2]]
    valid = [row for pair in pairs[::12] for row in (pair, pair[::-1])]
    train = sorted(set(rows) - set(valid) - set(pairs[1::12]))
    assert "implied facts are not" in kg.train(kg.Graph(train, valid), max_iter=0).notes[-1]
    assert "implied" not in kg.train(kg.Graph(train, pairs[1::12]), max_iter=0).notes[-1]


@pytest.mark.parametrize("method", METHODS)
def test_rules_option_applies_to_every_method(method):
    with_rules, without_rules = (
        kg.train(GRAPH, 2, 4, method, rules=rules, max_iter=1) for rules in (True, False)
    )
    assert with_rules.model.irreflexive == GRAPH.relations
    assert without_rules.model.irreflexive == ()
    assert with_rules.loss != without_rules.loss


@pytest.mark.parametrize("method", METHODS)
def test_resumed_run_equals_the_unbroken_one(tmp_path, method):
    options = {"entity_rank": 8, "method": method, "checkpoint": tmp_path / "run"}
    unbroken, fits = kg.train(GRAPH, entity_rank=8, method=method, max_iter=7), []
    kg.train(GRAPH, **options, max_iter=3)
    resumed = kg.train(GRAPH, **options, max_iter=7, resume=True, callback=fits.append)
    assert (fits[0].iterations, fits[0].status) == (4, Status.RUNNING)
    assert resumed.history["loss"] == unbroken.history["loss"]
    np.testing.assert_array_equal(*(f.model.tucker.to_dense() for f in (resumed, unbroken)))
    with pytest.raises(ValueError, match="another rules"):
        kg.train(GRAPH, **options, rules=False, resume=True)


def test_checkpoint_of_a_random_split_resumes_on_that_split(tmp_path, monkeypatch):
    path = tmp_path / "run.npz"
    with monkeypatch.context() as patch:
        create_data = TrainingData.from_unrecorded_split
        patch.setattr(TrainingData, "from_graph", lambda graph, _, rng: create_data(graph, rng))
        first = kg.train(GRAPH, 4, 8, max_iter=2, checkpoint=path)
    arrays = dict(np.load(path))
    header = json.loads(str(arrays["header"]))
    for key in ("rules", "init", "random_split"):
        del header["run"][key]
    np.savez(path, **arrays | {"header": np.array(json.dumps(header))})
    for max_iter in (3, 4):
        fit = kg.train(GRAPH, 4, 8, max_iter=max_iter, checkpoint=path, resume=True)
        assert fit.history["loss"][:2] == first.history["loss"]
    assert len(fit.model.facts) == len(generate_triples())
    assert kg.evaluate(fit.model, GRAPH)["in_train"] > len(TEST) / 2


@pytest.mark.parametrize("method", METHODS)
def test_init_continues_on_new_facts_entities_and_relations(method):
    rows, new_people = generate_triples(), {"person 5", "person 17"}
    old_graph = kg.Graph.split([row for row in rows if new_people.isdisjoint(row)])
    graph = kg.Graph.split(
        [*rows, ("town 0", "borders", "town 1"), ("town 1", "borders", "town 2")]
    )
    init = kg.train(old_graph, 4, 12, max_iter=12).model
    core = init.tucker.core.copy()
    model = kg.train(graph, method=method, init=init, max_iter=1).model
    from_random = kg.train(graph, 4, 12, method, max_iter=1).model
    assert kg.evaluate(model, graph)["mrr"] > 0.8 > kg.evaluate(from_random, graph)["mrr"]
    friend = model.predict_tails("person 5", "likes", 1, include_known=True)[0].name
    towns = {head: tail for head, relation, tail in rows if relation == "lives in"}
    assert towns[friend] == towns["person 5"]
    assert np.abs(model.relation_embeddings("borders")).max() > 0
    np.testing.assert_array_equal(init.tucker.core, core)


def test_result_is_no_worse_than_init_on_the_same_facts():
    graph = kg.Graph(TRAIN, VALID)
    init = kg.train(graph, 4, 12, rules=False, max_iter=12).model
    model = kg.train(graph, init=init, rules=False, penalty=100, max_iter=4).model
    assert kg.evaluate(model, graph, "valid")["mrr"] >= kg.evaluate(init, graph, "valid")["mrr"]


def test_facts_that_init_was_trained_on_are_not_held_out():
    init = kg.train(kg.Graph(TRAIN + TEST[:5], VALID), 2, 4, max_iter=1).model
    metrics = kg.evaluate(kg.train(GRAPH, init=init, max_iter=1).model, GRAPH)
    assert (metrics["in_train"], metrics["triples"]) == (5, len(TEST) - 5)


def test_incompatible_init_is_refused():
    init = kg.train(GRAPH, 2, 4, max_iter=0)
    for options, message in [
        ({"entity_rank": 3}, "entity_rank=3 is below"),
        ({"shared": False}, "shared=False differs"),
        ({"graph": kg.Graph([("a", "r", "b")])}, "none of the graph's"),
    ]:
        with pytest.raises(ValueError, match=message):
            kg.train(**{"graph": GRAPH} | options, init=init.model)
    with pytest.raises(TypeError, match=r"fit\.model"):
        kg.train(GRAPH, init=init)
