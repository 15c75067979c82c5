"""R-TuckER's loss: each query scored against all entities, under binary cross-entropy."""

import numpy as np

from tenfold._backend import (
    Array,
    HostArray,
    add_rows,
    exponentiate_buffer,
    get_block_size,
    get_namespace,
    iter_slices,
    scatter_add,
    take,
)
from tenfold._linalg.matrix import compute_dot, compute_norm
from tenfold._models.tucker import Tucker
from tenfold.kg._scoring import RelationBlocks, RelationMaps
from tenfold.kg._tail_index import TailIndex
from tenfold.riemann import Derivatives

_LABEL_SMOOTHING = 0.1


class LogisticLoss:
    """The mean cross-entropy over a batch of queries and all tails, plus penalty · ‖tensor‖.

    Targets are 0.9 y + 0.1 / N. The point must have orthonormal factors. Logarithms cost more
    than the derivatives do, so the value is that of the first `value_count` queries.
    `queries` are positions in `tail_index`.
    """

    def __init__(
        self, tail_index: TailIndex, queries: HostArray, penalty: float, value_count: int
    ) -> None:
        self._heads, self._relations, _ = tail_index.get_triples(queries).T
        self._rows, self._tails = tail_index.find_tails(self._heads, self._relations)
        self._penalty, self._value_count = penalty, min(value_count, len(queries))

    def value_and_derivatives(self, point: Tucker) -> Derivatives:
        xp, (relation_factor, head_factor, _) = get_namespace(point.core), point.factors
        tails, query_count, entity_count = point.get_factor(2), len(self._heads), point.shape[2]
        blocks = RelationBlocks.from_relations(self._relations)
        slots, padded_heads = blocks.slots, self._heads[blocks.rows.ravel()]
        maps = RelationMaps(point.core, relation_factor, blocks.relations)
        heads = take(head_factor, padded_heads)
        queries = take(maps.apply_forward(heads), slots)

        # The targets are a constant plus a sparse part, and neither is formed.
        uniform_target, scale = _LABEL_SMOOTHING / entity_count, 1 / (query_count * entity_count)
        true_sums = scatter_add(take(tails, self._tails), self._rows, query_count)
        target_sums = (1 - _LABEL_SMOOTHING) * true_sums + uniform_target * xp.sum(tails, axis=0)
        d_queries, d_spans, negated, scaled = -target_sums, [], -queries, scale * queries
        for span in iter_slices(entity_count, 2 * get_block_size(queries) // query_count):
            probabilities = exponentiate_buffer(tails[span, :] @ negated.mT)
            probabilities += 1
            probabilities **= -1
            d_queries += probabilities.mT @ tails[span, :]
            d_spans.append(probabilities @ scaled)
        d_tails = xp.concat(d_spans)
        d_tails -= uniform_target * xp.sum(scaled, axis=0)
        d_tails = add_rows(d_tails, self._tails, (_LABEL_SMOOTHING - 1) * take(scaled, self._rows))

        d_padded = scatter_add(scale * d_queries, slots, len(padded_heads))
        d_core, d_relations = maps.compute_derivatives((heads, d_padded))
        d_heads = d_tails if point.shared else xp.zeros_like(head_factor)
        d_heads = add_rows(d_heads, padded_heads, maps.apply_transposed(d_padded))
        norm = float(compute_norm(point.core))
        return Derivatives(
            self._compute_value(queries, tails, target_sums) + self._penalty * norm,
            d_core + self._penalty / (norm or np.inf) * point.core,
            [d_relations, d_heads, None if point.shared else d_tails],
        )

    def _compute_value(self, queries: Array, tails: Array, target_sums: Array) -> float:
        xp, span = get_namespace(queries), slice(self._value_count)
        scores = queries[span, :] @ tails.mT
        softplus = xp.clip(scores, min=0.0) + xp.log1p(xp.exp(-xp.abs(scores)))
        loss_sum = xp.sum(softplus) - compute_dot(queries[span, :], target_sums[span, :])
        return float(loss_sum) / (self._value_count * tails.shape[0])
