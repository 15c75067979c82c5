"""Operations on (m, 3) arrays of (head, relation, tail) ids, on the host."""

import math
from collections.abc import Sequence

import numpy as np

from tenfold._backend import HostArray

# Half the memory of int64. Products of ids must be computed in int64.
ID_DTYPE = np.int32


def encode_keys(columns: Sequence[HostArray], sizes: Sequence[int]) -> HostArray:
    """One int64 per row of `columns`, which sorts as the rows do."""
    if math.prod(sizes) >= 2**63:
        raise ValueError(f"the graph is too large: a tensor of shape {sizes} exceeds 2^63 entries")
    return np.asarray(np.ravel_multi_index(tuple(columns), tuple(sizes)), dtype=np.int64)


def _get_sizes(*arrays: HostArray) -> list[int]:
    return [max(int(array[:, k].max(initial=0)) for array in arrays) + 1 for k in range(3)]


def find_run_starts(sorted_values: HostArray) -> HostArray:
    """A mask of the entries that differ from their predecessor."""
    is_start = np.ones(len(sorted_values), dtype=bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_start[1:])
    return is_start


def sort_distinct(triples: HostArray) -> HostArray:
    """The distinct triples in lexicographic order."""
    sizes = _get_sizes(triples)
    keys = encode_keys(list(triples.T), sizes)
    keys.sort()
    keys = keys[find_run_starts(keys)]
    result = np.empty((len(keys), 3), ID_DTYPE)
    for column in (2, 1, 0):
        np.divmod(keys, sizes[column], out=(keys, result[:, column]), casting="unsafe")
    return result


def is_among(triples: HostArray, others: HostArray) -> HostArray:
    """For each triple, whether it is a row of `others`."""
    if not len(triples) or not len(others):
        return np.zeros(len(triples), dtype=bool)
    sizes = _get_sizes(triples, others)
    # np.isin hashes both sides, which on millions of keys is many times slower than this sort.
    other_keys = encode_keys(list(others.T), sizes)
    other_keys.sort()
    return search_sorted(encode_keys(list(triples.T), sizes), other_keys)[1]


def map_ids(triples: HostArray, entity_map: HostArray, relation_map: HostArray) -> HostArray:
    """The triples with each id replaced by its entry in a map; `triples` if nothing changes."""
    if is_identity_map(entity_map) and is_identity_map(relation_map):
        return triples
    result = np.empty(triples.shape, ID_DTYPE)
    for column, id_map in enumerate((entity_map, relation_map, entity_map)):
        result[:, column] = id_map.astype(ID_DTYPE)[triples[:, column]]
    return result


def map_known_ids(triples: HostArray, entity_map: HostArray, relation_map: HostArray) -> HostArray:
    """Like `map_ids`, without the triples that have an id which maps to −1."""
    is_known = is_covered(triples, entity_map >= 0, relation_map >= 0)
    return map_ids(triples if is_known.all() else triples[is_known], entity_map, relation_map)


def is_identity_map(id_map: HostArray) -> bool:
    """Whether every id that has a value, which −1 is not, maps to itself."""
    return bool(((id_map == np.arange(len(id_map))) | (id_map < 0)).all())


def invert_map(id_map: HostArray, size: int) -> HostArray:
    """The inverse of an injective map into range(size), with −1 where it has no value."""
    inverse = np.full(size, -1)
    inverse[id_map] = np.arange(len(id_map))
    return inverse


def find_used_ids(
    triples: HostArray, entity_count: int, relation_count: int
) -> tuple[HostArray, HostArray]:
    """Masks of the entities and of the relations that occur in the triples."""
    entities, relations = np.zeros(entity_count, dtype=bool), np.zeros(relation_count, dtype=bool)
    entities[triples[:, 0]] = relations[triples[:, 1]] = entities[triples[:, 2]] = True
    return entities, relations


def is_covered(triples: HostArray, entity_mask: HostArray, relation_mask: HostArray) -> HostArray:
    """For each triple, whether the masks are true at all three of its ids."""
    return entity_mask[triples[:, 0]] & relation_mask[triples[:, 1]] & entity_mask[triples[:, 2]]


def add_reciprocal_triples(triples: HostArray, relation_count: int) -> HostArray:
    """The triples followed by their reciprocals (t, r + R, h), in int64."""
    return np.concatenate([triples, triples[:, ::-1] + np.array([0, relation_count, 0])])


def expand_ranges(starts: HostArray, counts: HostArray) -> tuple[HostArray, HostArray]:
    """The concatenated ranges: for each element, the index of its range and its value."""
    owners = np.repeat(np.arange(len(starts)), counts)
    return owners, np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]


def search_sorted(keys: HostArray, sorted_keys: HostArray) -> tuple[HostArray, HostArray]:
    """For each key, a valid index into non-empty `sorted_keys`, and whether the key is there."""
    indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return indices, sorted_keys[indices] == keys
