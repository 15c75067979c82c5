"""Probabilities of triples: a logistic regression on held-out facts and corrupted ones."""

from collections.abc import Callable

import numpy as np

from tenfold._backend import HostArray, get_namespace, to_host
from tenfold._models.tucker import Tucker
from tenfold.kg._scoring import iter_scores, take_entries
from tenfold.kg._tail_index import TailIndex
from tenfold.kg._triples import add_reciprocal_triples, is_among

# The regression uses as many held-out facts as this many scores allow, within these limits.
# More give exacter probabilities, and delay the first call.
_MAX_SCORE_COUNT, _MIN_FACTS, _MAX_FACTS = 2e8, 100, 2000
# A query counts as having this many more known tails. Less trusts their absence more.
_PRIOR_TAIL_COUNT = 0.1
# Log-probabilities are clipped here, so that one outlier cannot dominate the regression.
_MIN_LOG_PROBABILITY = -30.0
# The ridge penalty keeps the weights finite on separable data.
_RIDGE, _NEWTON_STEPS = 1.0, 30


def compute_features(
    model: Tucker, is_irreflexive: HostArray, index: TailIndex, triples: HostArray
) -> HostArray:
    """Four columns: log P(t | h, r), log P(h | r, t), and the log counts of both queries' tails.

    A softmax loss leaves each query's scores an arbitrary offset, which these do not have.
    """
    xp, queries = get_namespace(model.core), add_reciprocal_triples(triples, len(is_irreflexive))
    parts = []
    for span, scores in iter_scores(model, queries, is_irreflexive):
        scores -= xp.max(scores, axis=1, keepdims=True)
        targets = take_entries(scores, np.arange(scores.shape[0]), queries[span, 2])
        parts.append(to_host(targets - xp.log(xp.sum(xp.exp(scores), axis=1))))
    log_probabilities = np.maximum(np.concatenate(parts), _MIN_LOG_PROBABILITY)
    log_counts = np.log(index.locate_queries(queries[:, 0], queries[:, 1])[1] + _PRIOR_TAIL_COUNT)
    return np.concatenate([log_probabilities, log_counts]).reshape(4, -1).T


def fit_calibration(
    get_features: Callable[[HostArray], HostArray],
    held_out: HostArray,
    facts: HostArray,
    entities: HostArray,
) -> tuple[HostArray, float]:
    """The weights and the intercept of the log-odds, at equal numbers of true and false triples.

    A false triple is a held-out one with a random head or tail from `entities`, and not in `facts`.
    """
    generator = np.random.default_rng(0)
    count = int(np.clip(_MAX_SCORE_COUNT / (4 * len(entities)), _MIN_FACTS, _MAX_FACTS))
    positives = generator.permutation(held_out)[:count]
    negatives = np.resize(positives, (count, 3))
    negatives[np.arange(count), 2 * generator.integers(2, size=count)] = generator.choice(
        entities, count
    )
    negatives = negatives[~is_among(negatives, facts)]
    counts = np.array([len(positives), len(negatives)])
    features = get_features(np.concatenate([positives, negatives]))
    mean = features.mean(axis=0)
    design = np.column_stack([features - mean, np.ones(len(features))])
    # Platt's targets stay short of 0 and 1 by what the number of facts can support.
    targets = np.repeat([counts[0] + 1, 1], counts) / (counts[0] + 2)
    row_weights = np.repeat(counts[0] / np.maximum(counts, 1), counts)
    weights = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        probabilities = compute_sigmoid(design @ weights)
        gradient = design.T @ (row_weights * (probabilities - targets)) + _RIDGE * weights
        # The floor on the curvature bounds the step where the probabilities saturate.
        curvatures = row_weights * np.maximum(probabilities * (1 - probabilities), 0.01)
        hessian = (design.T * curvatures) @ design + _RIDGE * np.eye(len(weights))
        weights -= np.linalg.solve(hessian, gradient)
    return weights[:-1], weights[-1] - mean @ weights[:-1]


def compute_sigmoid(log_odds: HostArray) -> HostArray:
    return np.exp(-np.logaddexp(0, -log_odds))
