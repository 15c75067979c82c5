"""Changes of basis in the entity space: the gauge that minimizes the penalty, and whitening.

Replacing E by E A and each W_r by A⁻¹ W_r A⁻ᵀ keeps the tensor. It turns the DURA penalty into
tr(Aᵀ C A) + tr(A⁻¹ S A⁻ᵀ), where C and S are the Gram matrices of the triples' entity vectors and
of their images. The minimum over A is 2 tr((C^½ S C^½)^½), a data-weighted nuclear norm that
depends on the tensor alone. At the minimizer, DURA's derivatives are those of that norm.
"""

import math
from typing import NamedTuple

from tenfold._backend import (
    Array,
    Generator,
    HostArray,
    asarray_like,
    get_namespace,
    take,
    to_contiguous,
)
from tenfold._linalg.matrix import compute_eigh
from tenfold._models.tucker import Tucker
from tenfold.kg._scoring import compute_query_vectors
from tenfold.kg._tail_index import TailIndex

# C and S are estimated from this many triples per entity dimension; more are slower.
_SAMPLES_PER_DIMENSION = 32
# Fractions of the mean eigenvalue that are added to each. Less is more exact and amplifies noise.
_GAUGE_DAMPING, _WHITENING_DAMPING = 1e-4, 0.01


class Gauge(NamedTuple):
    matrix: Array
    inverse: Array


def _compute_powers(gram: Array, damping: float, *exponents: float) -> list[Array]:
    values, vectors = compute_eigh(gram)
    values = values + damping * values.mean() + 1e-30
    return [(vectors * asarray_like(values**power, vectors)) @ vectors.mT for power in exponents]


def compute_whitening(gram: Array, exponent: float = 0.5) -> Array:
    """gram^−exponent, damped."""
    return _compute_powers(gram, _WHITENING_DAMPING, -exponent)[0]


def compute_direction_moment(rows: Array) -> Array:
    """The second moment of the rows' directions, scaled to a mean eigenvalue of 1."""
    xp = get_namespace(rows)
    unit_rows = rows / (xp.sqrt(xp.vecdot(rows, rows))[:, None] + 1e-20)
    return unit_rows.mT @ unit_rows * (rows.shape[1] / rows.shape[0])


def draw_gauge_sample(tail_index: TailIndex, entity_rank: int, generator: Generator) -> HostArray:
    positions = generator.integers(len(tail_index), size=_SAMPLES_PER_DIMENSION * entity_rank)
    return tail_index.get_triples(positions)


def compute_gauges(model: Tucker, triples: HostArray) -> list[Gauge]:
    """The minimizing A of the shared entity factor, or those of the head and the tail factor."""
    heads, relations, tails = triples.T
    head_factor, tail_factor = model.get_factor(1), model.get_factor(2)
    transposed = Tucker.from_validated_arrays(
        to_contiguous(model.core.mT),
        {(0,): model.get_factor(0), (1,): tail_factor, (2,): head_factor},
    )
    roles = [
        (take(head_factor, heads), compute_query_vectors(transposed, tails, relations)),
        (take(tail_factor, tails), compute_query_vectors(model, heads, relations)),
    ]
    grams = [[rows.mT @ rows / len(triples) for rows in role] for role in roles]
    if model.shared:
        grams = [[first + second for first, second in zip(*grams, strict=True)]]
    gauges = []
    for vector_gram, image_gram in grams:
        root, inverse_root = _compute_powers(vector_gram, _GAUGE_DAMPING, 0.5, -0.5)
        scale, inverse = _compute_powers(root @ image_gram @ root, _GAUGE_DAMPING, 0.25, -0.25)
        gauges.append(Gauge(inverse_root @ scale, inverse @ root))
    return gauges


def balance_factors(model: Tucker, tail_index: TailIndex, generator: Generator) -> Tucker:
    """The same tensor in new arrays: in the minimizing gauge, with relation vectors of norm ≈ 1."""
    gauges = compute_gauges(model, draw_gauge_sample(tail_index, model.rank[1], generator))
    relation_factor = model.get_factor(0)
    squared_norm = float(get_namespace(model.core).sum(relation_factor**2))
    scale = math.sqrt(squared_norm / model.shape[0]) or 1.0
    groups = [group for group in model.bases if group != (0,)]
    bases = {g: model.bases[g] @ gauge.matrix for g, gauge in zip(groups, gauges, strict=True)}
    core = scale * (gauges[0].inverse @ model.core @ gauges[-1].inverse.mT)
    return Tucker.from_validated_arrays(core, {(0,): relation_factor / scale} | bases)
