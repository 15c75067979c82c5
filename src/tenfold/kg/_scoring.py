"""The score of (h, r, t) is e_hᵀ W_r e_t, where W_r = Σ_k relation_factor[r, k] · core[k]."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from tenfold._backend import (
    Array,
    HostArray,
    asarray_like,
    get_block_size,
    get_namespace,
    iter_slices,
    reshape,
    scatter_add,
    set_flat_entries,
    take,
)
from tenfold._models.tucker import Tucker

# The score of (e, r, e) under an irreflexive relation r: far below any learned score.
SELF_LINK_SCORE = -100.0
# Scores in memory at once; more make fewer and larger products.
_SCORES_PER_BLOCK, _MIN_QUERIES_PER_BLOCK = 1 << 23, 16


class RelationBlocks(NamedTuple):
    """Rows in blocks of one size, each of one relation, so that one batched product serves all.

    `rows` has the rows' indices, and −1 where a relation's last block is not full.
    """

    relations: HostArray
    rows: HostArray

    @classmethod
    def from_relations(cls, relations: HostArray, max_block_size: int = 256) -> Self:
        """The blocks of rows that have these relations."""
        order = np.argsort(relations, kind="stable")
        return cls.from_counts(np.bincount(relations), order, max_block_size)

    @classmethod
    def from_counts(cls, counts: HostArray, order: HostArray, max_block_size: int) -> Self:
        """The blocks of the rows in `order`, which has `counts[r]` of each relation r in turn."""
        # At half the mean count, padding adds at most 50%.
        block_size = int(np.clip(counts[counts > 0].mean() / 2, 1, max_block_size))
        padding = -counts % block_size
        rows = np.insert(order, np.repeat(np.cumsum(counts), padding), -1)
        relations = np.repeat(np.arange(len(counts)), (counts + padding) // block_size)
        return cls(relations, rows.reshape(-1, block_size))

    @property
    def slots(self) -> HostArray:
        """For each row, its index in the flattened blocks."""
        filled = np.flatnonzero(self.rows.ravel() >= 0)
        return filled[np.argsort(self.rows.ravel()[filled])]


class RelationMaps:
    """The matrices W_r for blocks of rows. Without a relation factor they are the core's slices."""

    def __init__(self, core: Array, factor: Array | None, relations: HostArray) -> None:
        self._core, self._factor, self._relations = core, factor, relations
        self._unfolding = reshape(core, (core.shape[0], -1))
        self._distinct, self._inverse = np.unique(relations, return_inverse=True)
        if factor is None:
            matrices = take(self._unfolding, relations)
        else:
            matrices = take(take(factor, self._distinct) @ self._unfolding, self._inverse)
        self._matrices = reshape(matrices, (-1, *core.shape[1:]))

    def _to_blocks(self, rows: Array) -> Array:
        return reshape(rows, (len(self._relations), -1, rows.shape[1]))

    def apply_forward(self, rows: Array) -> Array:
        """Each row times its block's W."""
        return reshape(self._to_blocks(rows) @ self._matrices, (rows.shape[0], -1))

    def apply_transposed(self, rows: Array) -> Array:
        """Each row times its block's Wᵀ."""
        return reshape(self._to_blocks(rows) @ self._matrices.mT, (rows.shape[0], -1))

    def compute_derivatives(self, *pairs: tuple[Array, Array]) -> tuple[Array, Array | None]:
        """The derivatives in the core and the factor of Σ leftᵀ W right over all pairs' rows."""
        xp, core, factor = get_namespace(self._core), self._core, self._factor
        left, right = (
            xp.concat(list(map(self._to_blocks, side)), axis=1) for side in zip(*pairs, strict=True)
        )
        d_blocks = reshape(left.mT @ right, (len(self._relations), -1))
        if factor is None:
            return reshape(scatter_add(d_blocks, self._relations, core.shape[0]), core.shape), None
        d_matrices = scatter_add(d_blocks, self._inverse, len(self._distinct))
        d_core = take(factor, self._distinct).mT @ d_matrices
        d_factor = scatter_add(d_matrices @ self._unfolding.mT, self._distinct, factor.shape[0])
        return reshape(d_core, core.shape), d_factor


def mask_self_links(scores: Array, heads: HostArray, is_irreflexive: HostArray) -> Array:
    """Overwrite scores[i, heads[i]] with `SELF_LINK_SCORE` where `is_irreflexive[i]`."""
    rows = np.flatnonzero(is_irreflexive)
    return set_flat_entries(scores, rows * scores.shape[1] + heads[rows], SELF_LINK_SCORE)


def compute_query_vectors(model: Tucker, heads: HostArray, relations: HostArray) -> Array:
    """e_hᵀ W_r for each query. Its product with the tail factor gives all the query's scores."""
    relation_factor, head_factor, _ = model.factors
    blocks, parts = RelationBlocks.from_relations(relations), []
    max_block_count = 16 * get_block_size(model.core) // (model.rank[1] * model.rank[2])
    for span in iter_slices(len(blocks.rows), max_block_count):
        maps = RelationMaps(model.core, relation_factor, blocks.relations[span])
        parts.append(maps.apply_forward(take(head_factor, heads[blocks.rows[span].ravel()])))
    return take(get_namespace(model.core).concat(parts), blocks.slots)


def iter_scores(
    model: Tucker, queries: HostArray, is_irreflexive: HostArray
) -> Iterator[tuple[slice, Array]]:
    """Blocks of (head, relation, ...) queries, each with the scores of all tails.

    `is_irreflexive` has one entry for a relation and its reciprocal.
    """
    heads, relations, tails = queries[:, 0], queries[:, 1], model.get_factor(2)
    vectors = compute_query_vectors(model, heads, relations)
    is_masked = is_irreflexive[relations % len(is_irreflexive)]
    block_size = max(_SCORES_PER_BLOCK // tails.shape[0], _MIN_QUERIES_PER_BLOCK)
    for span in iter_slices(len(queries), block_size):
        yield span, mask_self_links(vectors[span, :] @ tails.mT, heads[span], is_masked[span])


def compute_triple_scores(model: Tucker, triples: HostArray) -> Array:
    vectors = compute_query_vectors(model, triples[:, 0], triples[:, 1])
    return get_namespace(vectors).vecdot(vectors, take(model.get_factor(2), triples[:, 2]))


def take_entries(scores: Array, rows: HostArray, columns: HostArray) -> Array:
    return take(reshape(scores, (-1,)), rows * scores.shape[1] + columns)


def reindex_tucker(model: Tucker, entity_rows: HostArray, relation_rows: HostArray) -> Tucker:
    """The model on these entities and relations (and their reciprocals); −1 gives a zero row."""

    def select_rows(factor: Array, rows: HostArray) -> Array:
        if np.array_equal(rows, np.arange(factor.shape[0])):
            return factor
        selected = take(factor, np.maximum(rows, 0))
        selected *= asarray_like(rows[:, None] >= 0, factor)
        return selected

    reciprocal_rows = np.where(relation_rows < 0, -1, relation_rows + model.shape[0] // 2)
    bases = {g: select_rows(u, entity_rows) for g, u in model.bases.items() if g != (0,)}
    relation_factor = select_rows(model.get_factor(0), np.append(relation_rows, reciprocal_rows))
    return Tucker.from_validated_arrays(model.core, {(0,): relation_factor} | bases)
