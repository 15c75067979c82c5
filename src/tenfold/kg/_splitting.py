"""Two ways to hold triples out: by a hash of their names, and at random."""

import copy
import hashlib
from collections.abc import Sequence

import numpy as np

from tenfold._backend import HostArray, Seed, create_generator, iter_slices
from tenfold.kg._triples import sort_distinct

# Each held-out split gets this fraction; a larger one measures better and leaves less to train on.
_HELD_OUT_FRACTION = 0.05
# Below this many triples a hash holds none out: a split would be expected to get less than one.
_MIN_SPLIT_SIZE = 20
# A random split has at most this many triples.
_MAX_RANDOM_SPLIT_SIZE = 20_000
_HASH_BLOCK_SIZE = 1 << 16


def assign_splits(
    triples: HostArray, entities: Sequence[str], relations: Sequence[str], rng: Seed
) -> HostArray:
    """0, 1 or 2 (train, valid, test) for each triple: a function of its three names and `rng`."""
    generator, splits = create_generator(rng), np.zeros(len(triples), dtype=np.int8)
    if len(sort_distinct(triples[:_HASH_BLOCK_SIZE])) < _MIN_SPLIT_SIZE:
        return splits
    salt = f"{generator.integers(2**62) if generator is rng else rng}:"
    entity_hashes, relation_hashes = _hash_names(entities, salt), _hash_names(relations, salt)
    for span in iter_slices(len(triples), _HASH_BLOCK_SIZE):
        heads, relation_ids, tails = triples[span].T
        hashes = _mix_bits(_mix_bits(entity_hashes[heads]) ^ relation_hashes[relation_ids])
        buckets = _mix_bits(hashes ^ entity_hashes[tails]) // round(_HELD_OUT_FRACTION * 2**64)
        splits[span] = np.where(buckets < 2, buckets + 1, 0)
    return splits


def _hash_names(names: Sequence[str], salt: str) -> HostArray:
    encoded = ((salt + name).encode(errors="surrogatepass") for name in names)
    digests = b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in encoded)
    return np.frombuffer(digests, "<u8")


def _mix_bits(values: HostArray) -> HostArray:
    """The finalizer of SplitMix64."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def hold_out_randomly(
    triples: HostArray, split_count: int, rng: Seed
) -> tuple[HostArray, HostArray]:
    """The triples to keep, which include every name, and others for `split_count` splits."""
    shuffled = triples[create_generator(rng).permutation(len(triples))]
    is_free = np.ones(len(triples), dtype=bool)
    for ids in shuffled[:, ::2], shuffled[:, 1:2]:
        first_rows = np.full(ids.max() + 1, len(triples))
        for column in ids.T:
            np.minimum.at(first_rows, column, np.arange(len(triples)))
        is_free[first_rows[first_rows < len(triples)]] = False
    count = split_count * min(round(_HELD_OUT_FRACTION * len(triples)), _MAX_RANDOM_SPLIT_SIZE)
    rows = create_generator(rng).permutation(np.flatnonzero(is_free))[:count]
    return np.delete(shuffled, rows, axis=0), shuffled[rows]


def replay_random_split(facts: HostArray, rng: Seed) -> dict[str, HostArray]:
    """The splits of a single file in stored models and checkpoints that do not record theirs.

    `facts` must be sorted, with ids in the alphabetical order of the names.
    """
    train, held_out = hold_out_randomly(facts, 2, copy.deepcopy(rng))
    return {"train": train, "valid": held_out[::2], "test": held_out[1::2]}
