"""The two rules that `rules=True` derives from the training split.

Where most (a, r, b) come with (a, s, b) or (b, s, a), a missing one is more probably unrecorded
than false, so it is trained as a fact. Where a relation almost never links an entity to itself,
that link is excluded: a low-rank matrix cannot fit a diagonal.
"""

from typing import NamedTuple

import numpy as np

from tenfold._backend import HostArray
from tenfold.kg._triples import (
    add_reciprocal_triples,
    encode_keys,
    expand_ranges,
    find_run_starts,
    is_among,
    sort_distinct,
)

# A rule must hold for this fraction of its premises, and for this many. Lower limits add more
# facts, and more false ones.
_MIN_CONFIDENCE, _MIN_SUPPORT = 0.7, 10
# Pairs of entities with more relations than this between them are rare, and costly to count.
_MAX_LINKS_PER_PAIR = 16
# Held-out triples refute the rules if less than this fraction of the expected number are implied.
_MIN_HIT_FRACTION = 0.2
# A relation is irreflexive if less than this fraction of its facts link an entity to itself.
_MAX_SELF_LINK_FRACTION = 0.01


class ImpliedFacts(NamedTuple):
    triples: HostArray
    # For each relation: the largest fraction of its training facts that one rule implies.
    coverage: HostArray

    def is_refuted(self, held_out: HostArray) -> bool:
        """Whether these triples come from a split from which implied facts were removed."""
        expected_count = self.coverage[held_out[:, 1]].sum()
        hit_count = is_among(held_out, self.triples).sum()
        return bool(_MIN_SUPPORT <= expected_count > hit_count / _MIN_HIT_FRACTION)


def find_irreflexive_relations(train: HostArray) -> HostArray:
    counts = np.bincount(train[:, 1])
    self_link_counts = np.bincount(train[train[:, 0] == train[:, 2], 1], minlength=len(counts))
    return self_link_counts < _MAX_SELF_LINK_FRACTION * counts


def find_implied_facts(train: HostArray, entity_count: int, relation_count: int) -> ImpliedFacts:
    """The new triples that follow by a rule r(a, b) ⇒ s(a, b) or r(b, a) ⇒ s(a, b)."""
    premises, conclusions, support = _count_cooccurrences(train, entity_count, relation_count)
    sizes = np.tile(np.bincount(train[:, 1], minlength=relation_count), 2)
    is_rule = (support >= _MIN_SUPPORT) & (support >= _MIN_CONFIDENCE * sizes[premises])
    premises, conclusions, support = premises[is_rule], conclusions[is_rule], support[is_rule]
    coverage = np.zeros(relation_count)
    np.maximum.at(coverage, conclusions, support / sizes[conclusions])
    parts = [train[:0]]
    for premise in np.unique(premises):
        facts = train[train[:, 1] == premise % relation_count]
        facts = facts if premise < relation_count else facts[:, ::-1]
        for conclusion in conclusions[premises == premise]:
            parts.append(facts.copy())
            parts[-1][:, 1] = conclusion
    facts = sort_distinct(np.concatenate(parts))
    return ImpliedFacts(facts[~is_among(facts, train)], coverage)


def _count_cooccurrences(
    train: HostArray, entity_count: int, relation_count: int
) -> tuple[HostArray, HostArray, HostArray]:
    """Each (premise, conclusion) that links the same pair of entities, and how many pairs do."""
    heads, _, tails = train.T
    pairs = encode_keys([np.minimum(heads, tails), np.maximum(heads, tails)], [entity_count] * 2)
    order = np.argsort(pairs)
    is_start = find_run_starts(pairs[order])
    # Only pairs with several links matter, and most have one.
    repeated = train[order[~(is_start & np.roll(is_start, -1))]]
    links = add_reciprocal_triples(repeated, relation_count)
    pairs = links[:, 0] * entity_count + links[:, 2]
    order = np.argsort(pairs)
    relations, starts = links[order, 1], np.flatnonzero(find_run_starts(pairs[order]))
    counts = np.diff(starts, append=len(links))
    starts, counts = starts[counts <= _MAX_LINKS_PER_PAIR], counts[counts <= _MAX_LINKS_PER_PAIR]
    groups, firsts = expand_ranges(starts, counts)
    owners, seconds = expand_ranges(starts[groups], counts[groups])
    premises, conclusions = relations[firsts[owners]], relations[seconds]
    is_useful = (premises != conclusions) & (conclusions < relation_count)
    keys = premises[is_useful] * relation_count + conclusions[is_useful]
    keys, support = np.unique(keys, return_counts=True)
    return keys // relation_count, keys % relation_count, support
