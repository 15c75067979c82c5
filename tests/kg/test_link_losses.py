"""The derivatives that are written by formula, against autograd on the definitions."""

import numpy as np
import pytest
from oracles import make_random_tucker

import tenfold
from tenfold import riemann
from tenfold.kg._balancing import compute_gauges
from tenfold.kg._batches import BatchSampler
from tenfold.kg._logistic_loss import LogisticLoss
from tenfold.kg._riemannian_learner import _map_to_tangent_space, _Variation
from tenfold.kg._softmax_loss import compute_softmax_gradient
from tenfold.kg._tail_index import TailIndex

N, R = 30, 3
TRIPLES = np.unique(np.random.default_rng(0).integers((N, R, N), size=(300, 3)), axis=0)
INDEX = TailIndex([TRIPLES], N, R)
IS_IRREFLEXIVE = np.array([True, False, False] * 2)


def compute_softmax_by_definition(torch, core, factor, tables, batch, penalty):
    block_size = batch.in_batch_weights.shape[1]
    loss = squared_norms = 0
    for row, tail, weight in zip(batch.rows, batch.tails, batch.weights, strict=True):
        block, head = row // block_size, batch.heads[row]
        relation = batch.relations[block]
        matrix = core[relation] if factor is None else torch.tensordot(factor[relation], core, 1)
        query = tables[0][head] @ matrix
        counts = np.zeros(len(tables[0]))
        counts[batch.shared_negatives] = batch.shared_weights[block]
        for other in set(range(block * block_size, (block + 1) * block_size)) - {row}:
            counts[batch.in_batch_negatives[other]] += batch.in_batch_weights.ravel()[other]
        counts[head] = not batch.is_irreflexive[block]
        counts[tail] = 1
        scores = tables[-1] @ query
        loss += weight * ((scores.exp() @ scores.new_tensor(counts)).log() - scores[tail])
        image = matrix @ tables[-1][batch.in_batch_negatives[row]]
        vectors = tables[0][head], tables[-1][tail], query, image
        squared_norms += sum(vector.square().sum() for vector in vectors)
    return loss, loss + penalty * squared_norms


@pytest.mark.parametrize("sample_count", [8, N])
@pytest.mark.parametrize(("table_count", "rank"), [(1, 4), (2, 2 * R)])
def test_softmax_derivatives_match_autograd(backend, torch, sample_count, table_count, rank):
    generator, has_factor = np.random.default_rng(1), rank < 2 * R
    sampler = BatchSampler(INDEX, IS_IRREFLEXIVE, 128, sample_count, 2.0)
    entities, batch = next(sampler.iter_epoch(generator))
    shapes = [(rank, 5, 5), *[(len(entities), 5)] * table_count, *[(2 * R, rank)] * has_factor]
    core, *rest = arrays = [backend.array(generator.normal(0, 0.5, shape)) for shape in shapes]
    arguments = core, rest[-1] if has_factor else None, rest[:table_count], batch, 0.1
    gradient = compute_softmax_gradient(*arguments)
    for array in arrays:
        array.requires_grad_()
    loss, objective = compute_softmax_by_definition(torch, *arguments)
    actual = [gradient.loss, gradient.core, *gradient.tables, gradient.relations]
    expected = [loss, *torch.autograd.grad(objective, arrays)]
    torch.testing.assert_close(actual[: len(expected)], expected)


def test_importance_weights_are_unbiased():
    sampler, generator = BatchSampler(INDEX, IS_IRREFLEXIVE, 512, 8), np.random.default_rng(0)
    batches = [batch for _ in range(200) for _, batch in sampler.iter_epoch(generator)]
    totals = [b.shared_weights.sum(axis=1) + b.in_batch_weights[:, 1:].sum(axis=1) for b in batches]
    assert np.concatenate(totals).mean() == pytest.approx(N, rel=0.02)


def test_epoch_has_every_triple_and_its_reciprocal_once():
    rows = []
    sampler = BatchSampler(INDEX, IS_IRREFLEXIVE, 128, 8)
    for entities, batch in sampler.iter_epoch(np.random.default_rng(0)):
        relations = batch.relations[batch.rows // batch.in_batch_weights.shape[1]]
        rows += zip(
            entities[batch.heads[batch.rows]], relations, entities[batch.tails], strict=True
        )
    expected = [row for h, r, t in TRIPLES for row in ((h, r, t), (t, r + R, h))]
    assert sorted(rows) == sorted(expected)


@pytest.mark.parametrize("shared", [[(1, 2)], []])
def test_logistic_derivatives_match_autograd(backend, torch, shared):
    point = backend.model(0.1 * make_random_tucker((2 * R, N, N), (3, 4, 4), shared)).round()
    queries = np.flatnonzero(INDEX.find_query_starts())[::3]
    heads, relations, _ = INDEX.get_triples(queries).T
    adjacency = np.zeros((2 * R, N, N))
    adjacency[TRIPLES[:, 1], TRIPLES[:, 0], TRIPLES[:, 2]] = 1
    adjacency[R:] = adjacency[:R].mT
    targets = backend.array(0.9 * adjacency[relations, heads] + 0.1 / N)

    def compute_loss(model: tenfold.Tucker):
        entropy = torch.nn.functional.binary_cross_entropy_with_logits
        return entropy(model.to_dense()[relations, heads], targets) + 0.01 * model.norm()

    manifold = riemann.TuckerManifold.of(point)
    value, gradient = manifold.value_and_gradient(point, LogisticLoss(INDEX, queries, 0.01, 999))
    expected_value, expected_gradient = manifold.value_and_gradient(point, compute_loss)
    assert value == pytest.approx(expected_value)
    assert (gradient - expected_gradient).norm() < 1e-10 * expected_gradient.norm()


@pytest.mark.parametrize("shared", [[(1, 2)], []])
def test_penalty_in_the_balanced_gauge_is_a_nuclear_norm_of_the_tensor(shared):
    model = make_random_tucker((2 * R, N, N), (3, 4, 4), shared)
    triples = INDEX.get_triples(np.arange(len(INDEX)))
    (heads, relations, tails), gauges = triples.T, compute_gauges(model, triples)
    head_vectors = model.factors[1][heads] @ gauges[0].matrix
    tail_vectors = model.factors[2][tails] @ gauges[-1].matrix
    core = gauges[0].inverse @ model.core @ gauges[-1].inverse.T
    matrices = np.tensordot(model.factors[0][relations], core, 1)
    images = np.vecmat(head_vectors, matrices), np.matvec(matrices, tail_vectors)
    penalty = sum(np.sum(rows**2) for rows in (head_vectors, tail_vectors, *images))

    dense = model.to_dense()
    tail_scores, head_scores = dense[relations, heads, :], dense[relations, :, tails]
    head_counts, tail_counts = np.bincount(heads, minlength=N), np.bincount(tails, minlength=N)
    blocks = [tail_scores * tail_counts**0.5, head_scores * head_counts**0.5]
    if shared:
        blocks = [np.concatenate([tail_scores, head_scores]) * (head_counts + tail_counts) ** 0.5]
    assert penalty == pytest.approx(2 * sum(np.linalg.norm(b, "nuc") for b in blocks), rel=1e-4)


@pytest.mark.parametrize("shared", [[(1, 2)], []])
def test_tangent_vector_of_variations_matches_finite_differences(shared):
    point = make_random_tucker((2 * R, N, N), (3, 4, 4), shared).round()
    (arrays, groups), generator = point.to_parameters(), np.random.default_rng(0)
    changes = {name: generator.standard_normal(array.shape) for name, array in arrays.items()}
    variations = [
        _Variation(group, np.arange(len(factor)), factor, changes[f"factor{group[0]}"])
        for group, factor in point.bases.items()
    ]
    after, before = (
        tenfold.Tucker.from_parameters(
            {n: a + step * changes[n] for n, a in arrays.items()}, groups
        )
        for step in (1e-5, -1e-5)
    )
    actual = _map_to_tangent_space(point, changes["core"], variations).to_dense()
    expected = (after.to_dense() - before.to_dense()) / 2e-5
    assert np.linalg.norm(actual - expected) < 1e-6 * np.linalg.norm(expected)
