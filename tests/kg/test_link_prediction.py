"""Scores, predictions and probabilities, in Python and from the command."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from synthetic_graph import generate_triples

import tenfold
from tenfold import kg

ROWS = generate_triples()
GRAPH = kg.Graph.split(ROWS)
TRAIN, TEST = map(GRAPH.triples, ("train", "test"))


@pytest.fixture(scope="module")
def model():
    return kg.train(GRAPH, max_iter=20).model


def test_entities_are_predicted_by_name(model):
    head, relation, tail = next(row for row in TRAIN if row[1] == "lives in")
    assert model.predict_tails(head, relation, 1, include_known=True)[0].name == tail
    predictions = model.predict_tails(head, relation, top=999)
    assert {name for name, _ in predictions} == set(model.entities) - {head, tail}
    assert model.predict_tails(head, relation, top=5) == predictions[:5]
    scores = model.score([(head, relation, name) for name, _ in predictions])
    np.testing.assert_allclose(scores, [score for _, score in predictions], atol=1e-5)
    assert head not in dict(model.predict_heads(relation, tail, top=999))
    assert model.entity_embeddings([head, tail]).shape == (2, model.tucker.rank[1])
    with pytest.raises(ValueError, match="did you mean 'lives in'"):
        model.predict_tails(head, "Lives_in")


def test_relations_of_held_out_triples_are_predicted(model):
    for head, relation, tail in TEST:
        assert model.predict_relations(head, tail, 1, include_known=True)[0].name == relation
        assert relation not in dict(model.predict_relations(head, tail))
    assert model.predict_relations("person 1", "person 1") == []


def test_probabilities_are_calibrated_on_the_test_split():
    # Entities link within their cluster or the next one, so that scores separate only in part.
    generator = np.random.default_rng(0)
    heads, relations, members, noise = generator.integers((200, 2, 20, 4), size=(6000, 4)).T
    tails = (heads // 20 + relations + generator.integers(10, size=6000) * (noise == 0)) % 10 * 20
    graph = kg.Graph.split(np.stack([heads, relations, tails + members], axis=1))
    model = kg.train(graph, 4, 12, max_iter=8).model
    positives, negatives = graph.test, graph.test.copy()
    negatives[:, 2] = generator.integers(200, size=len(negatives))
    probabilities = model.predict_proba(np.concatenate([positives, negatives]))
    labels = np.repeat([1, 0], len(positives))
    assert np.mean((probabilities - labels) ** 2) < 0.2
    for is_in_bin in (probabilities < 0.5, probabilities >= 0.5):
        assert probabilities[is_in_bin].mean() == pytest.approx(labels[is_in_bin].mean(), abs=0.07)
    odds = probabilities[:5] / (1 - probabilities[:5]) / 9
    rare = model.predict_proba(positives[:5], base_rate=0.1)
    np.testing.assert_allclose(rare, odds / (1 + odds), rtol=1e-4)


def test_predictions_stay_on_the_backend(model, any_backend):
    moved = model.to(any_backend.xp, any_backend.device)
    probabilities = any_backend.host(moved.predict_proba(TEST), "float32")
    np.testing.assert_allclose(probabilities, model.predict_proba(TEST), atol=1e-3)


@pytest.mark.parametrize("first_id", [0, 1])
def test_integer_ids_index_the_score_columns(backend, first_id):
    ids = np.array([(n, n % 3, (7 * n + k) % 66) for n in range(66) for k in range(4)])
    ids[:, ::2] += first_id
    is_held_out = (ids[:, ::2] == 17).any(axis=1)
    graph = kg.Graph(backend.array(ids[~is_held_out]), test=backend.array(ids[is_held_out]))
    model = kg.train(graph, 2, 4, max_iter=1).model
    triples = [(5, 2, tail) for tail in range(66 + first_id)]
    scores = model.score_tails(backend.array([5]), backend.array(2))[0]
    np.testing.assert_allclose(scores, model.score(backend.array(triples)), atol=1e-5)
    assert scores[17] == 0
    assert "17" not in dict(model.predict_tails(backend.array(5), 2, top=99))


def test_saved_model_gives_the_same_predictions(model, tmp_path):
    tenfold.save(tmp_path / "m.npz", model)
    loaded, query = tenfold.load(tmp_path / "m.npz"), ("person 1", "likes", 99)
    assert loaded.predict_tails(*query) == model.predict_tails(*query)
    np.testing.assert_array_equal(loaded.predict_proba(TEST), model.predict_proba(TEST))


def write_graph():
    Path("facts.tsv").write_text("".join("\t".join(row) + "\n" for row in ROWS))


def test_commands_train_evaluate_and_predict(command):
    write_graph()
    assert command("kg train facts.tsv -o m.npz --max-iter 20")["valid"]["mrr"] > 0.8
    assert command("kg evaluate m.npz facts.tsv")["triples"] == len(TEST)
    assert "likes" in command("kg evaluate m.npz facts.tsv", text=True)
    query = "kg predict m.npz --relation 'lives in' --head 'person 3'"
    (best,) = command(f"{query} --top 1 --include-known")["predictions"]
    assert ("person 3", "lives in", best["name"]) in ROWS
    score = command(f"{query} --tail '{best['name']}'")["score"]
    assert score == pytest.approx(best["score"], abs=1e-5)
    assert command("info m.npz")["entities"] == len(GRAPH.entities)
    assert "facts.tsv" in command("kg train facts.tsv -o facts.tsv", fails=True)
    assert sorted(path.name for path in Path().iterdir()) == ["facts.tsv", "m.npz"]
    options = "--method riemannian --no-rules --max-iter 1"
    assert command(f"kg train facts.tsv -o n.npz --init m.npz {options}")["valid"]["mrr"] > 0.5
    assert tenfold.load("n.npz").irreflexive == ()


def test_command_answers_a_file_of_queries(command, model):
    tenfold.save("m.npz", model)
    Path("q.csv").write_text("person 1,likes,?\n,likes,person 1\nperson 1,?,town 0\n")
    Path("r.csv").write_text("# Queries\nrelation,head\nlikes,person 1\n")
    Path("s.csv").write_text("person 1,likes,person 2\nperson 1,Likes,\n")
    expected = [
        model.predict_tails("person 1", "likes"),
        model.predict_heads("likes", "person 1"),
        model.predict_relations("person 1", "town 0"),
    ]
    answers = command("kg predict m.npz --queries q.csv")["queries"]
    assert [[tuple(p.values()) for p in answer["predictions"]] for answer in answers] == expected
    assert command("kg predict m.npz --queries r.csv")["queries"] == answers[:1]
    assert "? | likes | person 1" in command("kg predict m.npz --queries q.csv", text=True)
    assert "line 2: unknown relation" in command("kg predict m.npz --queries s.csv", fails=True)


def test_killed_command_resumes(command):
    write_graph()
    line = "kg train facts.tsv --method r-tucker --entity-rank 8 --max-iter 120 -o"
    command(f"{line} unbroken.npz")
    with subprocess.Popen([sys.executable, "-m", "tenfold", *line.split(), "m.npz"]) as process:
        while not Path("m.npz.checkpoint").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "--resume" in command(f"{line} m.npz", fails=True)
    command(f"{line} m.npz --resume")
    models = (tenfold.load(name) for name in ("unbroken.npz", "m.npz"))
    np.testing.assert_array_equal(*(model.tucker.to_dense() for model in models))


def test_stored_names_with_no_break_spaces_stay_distinct():
    tucker = tenfold.Tucker(np.ones((1, 1, 1)), [np.ones((2, 1)), *[np.c_[[1.0, 2, 3]]] * 2])
    model = kg.LinkModel(tucker, ["a\xa0b", "a b", "c\xa0d"], ["r s"])
    scores = model.score_tails(["a\xa0b", "a b", "c d"], ["r\xa0s"] * 3)
    np.testing.assert_allclose(scores[:, 0], [1, 2, 3])
