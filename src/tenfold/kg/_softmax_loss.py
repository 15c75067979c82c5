"""A sampled softmax over tails, with the duality-induced regularizer (DURA).

DURA (Zhang, Cai and Wang 2020) adds, for each triple, the squared norms of its two entity vectors
and of their images under the relation. It is the model's sensitivity, weighted by the data.
"""

from typing import NamedTuple

import numpy as np

from tenfold._backend import (
    Array,
    HostArray,
    asarray_like,
    exponentiate_buffer,
    get_block_size,
    get_namespace,
    iter_slices,
    reshape,
    scatter_add,
    set_flat_entries,
    take,
)
from tenfold.kg._scoring import RelationMaps
from tenfold.kg._triples import search_sorted

# Score differences are clipped to this, so that sums of their exponentials are finite in float32.
_MAX_EXPONENT = 45.0


class Batch(NamedTuple):
    """Rows in blocks of one relation. A row is a head with a few true tails, or none as padding.

    Entities are indices into a table of the entities that occur in the batch.
    """

    # For each block: its relation, and whether that never links an entity to itself.
    relations: HostArray
    is_irreflexive: HostArray
    # For each row: its head, and one of its tails. That tail represents the row in the penalty on
    # images, and is a negative sample for the other rows of the block.
    heads: HostArray
    in_batch_negatives: HostArray
    # For each triple: its row, its tail and its weight in the loss.
    rows: HostArray
    tails: HostArray
    weights: HostArray
    # Sorted negative samples that all blocks use.
    shared_negatives: HostArray
    # For each block: the importance weights of both kinds of negative sample.
    in_batch_weights: HostArray
    shared_weights: HostArray


class Gradient(NamedTuple):
    loss: Array
    core: Array
    relations: Array | None
    # One entry for a table that heads and tails share; otherwise one for each.
    tables: list[Array]


class _Normalizers(NamedTuple):
    """Each triple's Z, and the derivatives of Σ weight · log Z through the negative samples."""

    values: Array
    # For each row: Σ weight / Z over its triples.
    row_scales: Array
    d_queries: Array
    d_in_batch: Array
    d_shared: Array


def compute_softmax_gradient(
    core: Array, relation_factor: Array | None, tables: list[Array], batch: Batch, penalty: float
) -> Gradient:
    """The summed loss of a batch, and the derivatives of that plus `penalty` · DURA.

    A triple's loss is log Z − score. Z is an importance-sampling estimate of the sum of exp(score)
    over all tails, in which the true tail's term is exact. So is the head's own, which is large
    under a symmetric relation and would rarely be sampled; an irreflexive relation omits it.
    """
    xp, row_count, table_size = get_namespace(core), len(batch.heads), tables[0].shape[0]
    block_size = batch.in_batch_weights.shape[1]
    maps = RelationMaps(core, relation_factor, batch.relations)
    heads, tails = take(tables[0], batch.heads), take(tables[-1], batch.tails)
    in_batch = take(tables[-1], batch.in_batch_negatives)
    shared = take(tables[-1], batch.shared_negatives)
    queries = maps.apply_forward(heads)
    triple_queries = take(queries, batch.rows)

    # Scores are relative to a true tail's, which keeps exp in range without a pass for a maximum.
    shift = xp.vecdot(queries, in_batch)
    scores = xp.vecdot(triple_queries, tails) - take(shift, batch.rows)
    scores = xp.clip(scores, -_MAX_EXPONENT, _MAX_EXPONENT)
    target_terms, weights = xp.exp(scores), asarray_like(batch.weights, core)
    corrections = target_terms * asarray_like(1 - _compute_target_weights(batch, table_size), core)
    heads_as_tails = heads if len(tables) == 1 else take(tables[1], batch.heads)
    self_terms = exponentiate_buffer(xp.vecdot(queries, heads_as_tails) - shift, _MAX_EXPONENT)
    self_terms *= asarray_like(np.repeat(~batch.is_irreflexive, block_size), core)
    exact_terms = corrections + take(self_terms, batch.rows)
    normalizers = _compute_normalizers(
        batch, queries, shift, in_batch, shared, exact_terms, target_terms, weights
    )
    d_scores = (weights * (corrections / normalizers.values - 1))[:, None]

    row_decay = 2 * penalty * np.bincount(batch.rows, minlength=row_count)
    image_decay = asarray_like(row_decay, core)[:, None]
    d_queries = normalizers.d_queries + scatter_add(d_scores * tails, batch.rows, row_count)
    d_queries += image_decay * queries
    d_images = image_decay * maps.apply_transposed(in_batch)
    tail_terms = [
        (batch.tails, d_scores * triple_queries),
        (batch.in_batch_negatives, maps.apply_forward(d_images) + normalizers.d_in_batch),
        (batch.shared_negatives, normalizers.d_shared),
    ]
    if not batch.is_irreflexive.all():
        d_self_scores = normalizers.row_scales * self_terms[:, None]
        d_queries += d_self_scores * heads_as_tails
        tail_terms.append((batch.heads, d_self_scores * queries))
    head_terms = [(batch.heads, maps.apply_transposed(d_queries))]
    head_decay = np.bincount(batch.heads, row_decay, table_size)
    tail_decay = 2 * penalty * np.bincount(batch.tails, minlength=table_size)
    roles = [(head_terms, head_decay), (tail_terms, tail_decay)]
    if len(tables) == 1:
        roles = [(head_terms + tail_terms, head_decay + tail_decay)]
    return Gradient(
        xp.sum(weights * (xp.log(normalizers.values) - scores)),
        *maps.compute_derivatives((heads, d_queries), (d_images, in_batch)),
        [_sum_table_gradient(table, *role) for table, role in zip(tables, roles, strict=True)],
    )


def _compute_target_weights(batch: Batch, table_size: int) -> HostArray:
    """The importance weight with which each triple's tail is among its row's negative samples."""
    block_count, block_size = batch.in_batch_weights.shape
    row_blocks = np.arange(block_count * block_size) // block_size
    row_weights, rows, tails = batch.in_batch_weights.ravel(), batch.rows, batch.tails
    keys = row_blocks * table_size + batch.in_batch_negatives
    totals = np.bincount(keys, row_weights, block_count * table_size).reshape(block_count, -1)
    totals[:, batch.shared_negatives] += batch.shared_weights
    own_weights = (batch.in_batch_negatives[rows] == tails) * row_weights[rows]
    self_weights = ~batch.is_irreflexive[row_blocks[rows]]
    sample_weights = totals[row_blocks[rows], tails] - own_weights
    return np.where(batch.heads[rows] == tails, self_weights, sample_weights)


def _compute_normalizers(
    batch: Batch,
    queries: Array,
    shift: Array,
    in_batch: Array,
    shared: Array,
    exact_terms: Array,
    lower_bounds: Array,
    weights: Array,
) -> _Normalizers:
    xp, (block_count, block_size) = get_namespace(queries), batch.in_batch_weights.shape

    def to_blocks(rows: Array) -> Array:
        return reshape(rows, (-1, block_size, rows.shape[-1]))

    def to_rows(blocks: Array) -> Array:
        return reshape(blocks, (-1, blocks.shape[-1]))

    # With one more column, a product subtracts the shift and the next one sums the exponentials.
    shifted = xp.concat([queries, -shift[:, None]], axis=1)
    shared, in_batch = (xp.concat([e, xp.ones_like(e[:, :1])], axis=1) for e in (shared, in_batch))
    # A row's negative samples exclude its own tail and its head.
    negatives = batch.in_batch_negatives.reshape(block_count, 1, block_size)
    is_head = batch.heads.reshape(block_count, block_size, 1) == negatives
    block_terms = exponentiate_buffer(to_blocks(shifted) @ to_blocks(in_batch).mT, _MAX_EXPONENT)
    masked_entries = np.flatnonzero(is_head | np.eye(block_size, dtype=bool))
    block_terms = set_flat_entries(block_terms, masked_entries, 0.0)
    block_terms *= asarray_like(batch.in_batch_weights, queries)[:, None, :]
    block_sums = to_rows(block_terms @ to_blocks(in_batch))
    head_columns, is_head_sampled = search_sorted(batch.heads, batch.shared_negatives)
    shared_weights, sample_count = asarray_like(batch.shared_weights, queries), shared.shape[0]

    d_shared: Array = 0
    parts = []
    # A span's exponentials serve three products while they are still in the cache.
    span_size = 2 * get_block_size(queries) // (block_size * sample_count)
    for blocks in iter_slices(block_count, span_size):
        span = slice(blocks.start * block_size, blocks.stop * block_size)
        triples = slice(*np.searchsorted(batch.rows, (span.start, span.stop)).tolist())
        rows, masked_rows = batch.rows[triples] - span.start, np.flatnonzero(is_head_sampled[span])
        terms = exponentiate_buffer(shifted[span, :] @ shared.mT, _MAX_EXPONENT)
        masked_entries = masked_rows * sample_count + head_columns[span][masked_rows]
        terms = to_blocks(set_flat_entries(terms, masked_entries, 0.0))
        terms *= shared_weights[blocks, None, :]
        sums = to_rows(terms) @ shared + block_sums[span, :]
        values = xp.maximum(take(sums[:, -1], rows) + exact_terms[triples], lower_bounds[triples])
        row_scales = scatter_add(weights[triples] / values, rows, span.stop - span.start)[:, None]
        d_shared = d_shared + to_rows(terms).mT @ (row_scales * queries[span, :])
        parts.append((values, row_scales, row_scales * sums[:, :-1]))
    values, row_scales, d_queries = (xp.concat(column) for column in zip(*parts, strict=True))
    d_in_batch = to_rows(block_terms.mT @ to_blocks(row_scales * queries))
    return _Normalizers(values, row_scales, d_queries, d_in_batch, d_shared)


def _sum_table_gradient(
    table: Array, terms: list[tuple[HostArray, Array]], row_decay: HostArray
) -> Array:
    indices, rows = zip(*terms, strict=True)
    xp = get_namespace(table)
    gradient = scatter_add(xp.concat(rows), np.concatenate(indices), table.shape[0])
    gradient += asarray_like(row_decay, table)[:, None] * table
    return gradient
