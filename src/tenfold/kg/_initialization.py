"""Initial models: random points of the manifold, and earlier models on a larger graph."""

from typing import Any

import numpy as np

from tenfold._backend import (
    Generator,
    HostArray,
    add_rows,
    asarray_like,
    copy_array,
    get_device,
    get_namespace,
    iter_slices,
    take,
)
from tenfold._models.tucker import Tucker
from tenfold.kg._learner import Task
from tenfold.kg._scoring import compute_query_vectors
from tenfold.kg._triples import add_reciprocal_triples
from tenfold.riemann import TuckerManifold

# A new vector gets noise of this size relative to the trained ones, so that no row is zero.
_NOISE_FRACTION = 0.1
# New entities are averages over at most this many trained ones; more are slower.
_MAX_CANDIDATES, _QUERIES_PER_BLOCK = 4096, 1024


def create_initial_point(
    task: Task, rank: tuple[int, int], norm: float, generator: Generator
) -> Tucker:
    """`task.init` on orthonormal factors, or a random point of this rank and norm."""
    if task.init is not None:
        return task.init.round(task.init.rank)
    manifold = TuckerManifold(task.shape, (rank[0], rank[1], rank[1]), task.shared)
    template = task.template
    point = manifold.random_point(
        generator, xp=get_namespace(template), device=get_device(template), dtype=template.dtype
    )
    return point * (norm / float(point.norm()))


def initialize_new_rows(
    model: Tucker,
    train: HostArray,
    is_new_entity: HostArray,
    is_new_relation: HostArray,
    generator: Generator,
) -> Tucker:
    """Fill the zero rows of new entities and relations.

    A new entity gets the expected tail vector, under the model's softmax, of the queries that it
    answers in `train`.
    """
    xp, bases = get_namespace(model.core), {}
    for group, factor in model.bases.items():
        new_rows = np.flatnonzero(np.tile(is_new_relation, 2) if group == (0,) else is_new_entity)
        noise = asarray_like(generator.standard_normal((len(new_rows), factor.shape[1])), factor)
        noise *= _NOISE_FRACTION * xp.sqrt(xp.mean(factor**2, axis=0))
        bases[group] = add_rows(copy_array(factor), new_rows, noise) if len(new_rows) else factor
    is_mixed = is_new_entity[train[:, 0]] != is_new_entity[train[:, 2]]
    has_new_relation: Any = is_new_relation[train[:, 1]]
    triples: Any = train[is_mixed & ~has_new_relation]
    triples = add_reciprocal_triples(triples, len(is_new_relation))
    has_new_tail: Any = is_new_entity[triples[:, 2]]
    heads, relations, tails = triples[has_new_tail].T
    candidates = generator.permutation(np.flatnonzero(~is_new_entity))[:_MAX_CANDIDATES]
    tail_factor = take(model.get_factor(2), candidates)
    weights = asarray_like(1 / np.bincount(tails)[tails, None], tail_factor)
    for span in iter_slices(len(tails), _QUERIES_PER_BLOCK):
        scores = compute_query_vectors(model, heads[span], relations[span]) @ tail_factor.mT
        terms = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
        terms *= weights[span, :] / xp.sum(terms, axis=1, keepdims=True)
        for group in bases.keys() - {(0,)}:
            means = terms @ take(model.bases[group], candidates)
            bases[group] = add_rows(bases[group], tails[span], means)
    return Tucker.from_validated_arrays(model.core, bases)
