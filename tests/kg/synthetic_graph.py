"""Small graphs: one with structure that can be learned, and one without."""

import numpy as np


def generate_triples(person_count=60, seed=0):
    """People live in towns, and most pairs in one town like each other."""
    generator = np.random.default_rng(seed)
    towns = generator.integers(6, size=person_count)
    rows = [(f"person {n}", "lives in", f"town {town}") for n, town in enumerate(towns)]
    for a, b in zip(*np.nonzero(np.triu(towns[:, None] == towns, 1)), strict=True):
        if generator.random() < 0.9:
            rows += [(f"person {x}", "likes", f"person {y}") for x, y in ((a, b), (b, a))]
    return rows


def generate_random_triples(count=400, entity_count=40):
    ids = np.random.default_rng(0).integers((entity_count, 3, entity_count), size=(count, 3))
    return sorted({(f"e{h}", f"r{r}", f"e{t}") for h, r, t in ids})
