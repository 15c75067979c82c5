"""Batches for the softmax loss, at a cost that does not depend on the number of entities."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tenfold._backend import Generator, HostArray
from tenfold.kg._scoring import RelationBlocks
from tenfold.kg._softmax_loss import Batch
from tenfold.kg._tail_index import TailIndex
from tenfold.kg._triples import expand_ranges, find_run_starts, search_sorted

# Larger blocks have more in-batch negative samples, and leave a batch fewer relations.
_MAX_BLOCK_SIZE, _MIN_BLOCKS_PER_BATCH = 128, 16
# Shared negative samples are drawn by this power of the frequency; a lower one favors rare tails.
_SAMPLING_EXPONENT = 0.75


class BatchSampler:
    """Draws batches of up to `batch_size` rows, with `sample_count` shared negative samples.

    A row is a query with one or two of its tails, which share the cost of its scores. The most
    frequent tail weighs 1 + `frequency_weight` times as much in the loss as the rarest.
    """

    def __init__(
        self,
        tail_index: TailIndex,
        is_irreflexive: HostArray,
        batch_size: int,
        sample_count: int,
        frequency_weight: float = 0.0,
    ) -> None:
        self._index, self._is_irreflexive, self.batch_size = tail_index, is_irreflexive, batch_size
        self.sample_count = min(sample_count, tail_index.shape[2])
        self._row_starts = _find_row_starts(tail_index)
        relation_starts = tail_index.find_relation_starts()
        self._relation_row_starts = np.searchsorted(
            self._row_starts, relation_starts.astype(self._row_starts.dtype)
        )
        self._relation_row_counts = np.diff(self._relation_row_starts)
        self._index_pairs(relation_starts)
        powers = self.frequencies**_SAMPLING_EXPONENT
        self._probabilities = powers / powers.sum()
        self._cumulative_probabilities = np.cumsum(self._probabilities)
        weights = 1 + frequency_weight * self.frequencies / self.frequencies.max()
        self._tail_weights = weights / np.average(weights, weights=self.frequencies)

    def _index_pairs(self, relation_starts: HostArray) -> None:
        """Count the rows of each (tail, relation) pair, where a row of two tails counts half.

        The pairs are sorted by tail, since a search among all is slow once they exceed the cache.
        """
        relation_count, _, entity_count = self._index.shape
        # A key is (tail, relation, whether the row has one tail), in the smallest dtype.
        dtype = np.min_scalar_type(2 * relation_count * (entity_count + 1))
        keys = np.empty(len(self._index), dtype)
        np.remainder(self._index.keys, entity_count, out=keys, casting="unsafe")
        keys *= 2 * relation_count
        keys += np.repeat(2 * np.arange(relation_count, dtype=dtype), np.diff(relation_starts))
        has_one_tail: Any = np.diff(self._row_starts) == 1
        single_tail_rows: Any = self._row_starts[:-1][has_one_tail]
        keys[single_tail_rows] += 1
        keys.sort()
        half_counts = (keys & 1).astype(np.min_scalar_type(2 * len(keys)))
        half_counts += 1
        keys >>= 1
        tail_keys = np.arange(entity_count + 1, dtype=dtype) * relation_count
        self.frequencies = np.diff(np.searchsorted(keys, tail_keys))
        is_first = find_run_starts(keys)
        self._pair_keys = keys = keys[is_first]
        self._pair_starts = np.searchsorted(keys, tail_keys)
        half_counts = np.cumsum(half_counts, out=half_counts)[np.roll(is_first, -1)]
        half_counts[1:] -= half_counts[:-1].copy()
        self._pair_half_counts = half_counts

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def iter_epoch(self, generator: Generator) -> Iterator[tuple[HostArray, Batch]]:
        """Every triple once. Yields the entities that occur in a batch, and the batch."""
        blocks = self._shuffle_rows(generator)
        order = generator.permutation(len(blocks.rows))
        for indices in np.array_split(order, math.ceil(blocks.rows.size / self.batch_size)):
            yield self._build_batch(blocks.relations[indices], blocks.rows[indices], generator)

    def _shuffle_rows(self, generator: Generator) -> RelationBlocks:
        rows = np.arange(len(self), dtype=self._row_starts.dtype)
        for relation_rows in np.split(rows, self._relation_row_starts[1:-1]):
            generator.shuffle(relation_rows)
        max_block_size = min(_MAX_BLOCK_SIZE, self.batch_size // _MIN_BLOCKS_PER_BATCH)
        return RelationBlocks.from_counts(self._relation_row_counts, rows, max_block_size)

    def _build_batch(
        self, relations: HostArray, block_rows: HostArray, generator: Generator
    ) -> tuple[HostArray, Batch]:
        # Padding repeats its block's first row, without tails.
        is_filled = block_rows >= 0
        rows = np.where(is_filled, block_rows, block_rows[:, :1]).ravel()
        starts = self._row_starts[rows]
        counts = self._row_starts[rows + 1] - starts
        triple_rows, positions = expand_ranges(starts, counts * is_filled.ravel())
        tails = self._index.keys[positions] % self._index.shape[2]
        heads, _, in_batch = self._index.get_triples(starts + generator.integers(counts)).T
        shared, *importance_weights = self._draw_negatives(
            relations, is_filled, in_batch.reshape(is_filled.shape), generator
        )
        groups = [heads, in_batch, tails, shared]
        entities, inverse = np.unique(np.concatenate(groups), return_inverse=True)
        heads, in_batch, local_tails, shared = np.split(inverse, np.cumsum([*map(len, groups[:3])]))
        return entities, Batch(
            *(relations, self._is_irreflexive[relations], heads, in_batch),
            *(triple_rows, local_tails, self._tail_weights[tails], shared, *importance_weights),
        )

    def _draw_negatives(
        self, relations: HostArray, is_filled: HostArray, in_batch: HostArray, generator: Generator
    ) -> tuple[HostArray, HostArray, HostArray]:
        """The shared negative samples, and the importance weights of the in-batch ones and theirs.

        A weight is the inverse of the number of times that a row expects to see that entity.
        """
        (relation_count, _, entity_count), count = self._index.shape, self.sample_count
        if count == entity_count:
            return np.arange(count), 0.0 * is_filled, np.ones((len(relations), count))
        # One draw from each of `count` equal strata has less variance than independent draws.
        quantiles = (np.arange(count) + generator.random(count)) / count
        samples = np.searchsorted(self._cumulative_probabilities, quantiles)
        shared, multiplicities = np.unique(
            np.minimum(samples, entity_count - 1), return_counts=True
        )

        columns, pairs = expand_ranges(
            self._pair_starts[shared], self._pair_starts[shared + 1] - self._pair_starts[shared]
        )
        # Relations that are not in the batch all map to an extra last row.
        table_rows = np.full(relation_count, len(relations))
        table_rows[relations] = np.arange(len(relations))
        table = np.zeros((len(relations) + 1, len(shared)))
        pair_rows = table_rows[self._pair_keys[pairs] % relation_count]
        table[pair_rows, columns] = self._pair_half_counts[pairs]
        keys = (in_batch * relation_count + relations[:, None]).astype(self._pair_keys.dtype)
        in_batch_half_counts = self._pair_half_counts[search_sorted(keys, self._pair_keys)[0]]

        other_rows = is_filled.sum(axis=1, keepdims=True) - 1
        rate = other_rows / (2 * self._relation_row_counts[relations, None])
        in_batch_counts = rate * in_batch_half_counts + count * self._probabilities[in_batch]
        shared_counts = rate * table[table_rows[relations]] + count * self._probabilities[shared]
        return shared, is_filled / in_batch_counts, multiplicities / shared_counts


def _find_row_starts(tail_index: TailIndex) -> HostArray:
    """Every second position of each query, followed by the length of the index."""
    is_query_start = np.append(tail_index.find_query_starts(), True)
    positions = np.arange(len(is_query_start), dtype=np.min_scalar_type(-2 * len(is_query_start)))
    offsets = positions * is_query_start
    np.maximum.accumulate(offsets, out=offsets)
    offsets -= positions
    offsets &= 1
    return positions[offsets == 0]
