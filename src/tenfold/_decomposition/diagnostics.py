"""Measures of whether a model's components can be interpreted. They run on the host."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tenfold._backend import HostArray
from tenfold._linalg.mode_products import multiply_modes
from tenfold._models.cp import CP
from tenfold._models.tucker import Tucker


def compute_core_consistency(model: CP, residual: HostArray) -> float | None:
    """Return 1 − ‖G − I‖² / rank, for the least-squares Tucker core G on the model's factors.

    `residual` is data − model, and 0 at missing entries. The result is None where the rank exceeds
    a mode's size, since G is then not unique.
    """
    if model.rank > min(model.shape):
        return None
    scales = np.abs(model.weights) ** (1 / model.ndim)
    inverses = {k: np.linalg.pinv(factor * scales) for k, factor in enumerate(model.factors)}
    vanished_count = np.count_nonzero(scales == 0)
    squared_distance = np.sum(np.abs(multiply_modes(residual, inverses)) ** 2) + vanished_count
    return float(1 - squared_distance / model.rank)


def compute_agreement(models: Sequence[Any]) -> float:
    """Return the similarity of the least reproducible component, averaged over pairs of models."""
    similarities = [
        _match_components(left, right) if isinstance(left, CP) else _match_subspaces(left, right)
        for left, right in combinations(models, 2)
    ]
    return float(np.mean(similarities))


def _match_components(left: CP, right: CP) -> float:
    """Return the least product of cosines in a greedy matching of unit components."""
    pairs = zip(left.factors, right.factors, strict=True)
    congruences = np.prod([np.abs(a.conj().T @ b) for a, b in pairs], axis=0)
    while len(congruences) > 1:
        row, column = np.unravel_index(congruences.argmax(), congruences.shape)
        congruences = np.delete(np.delete(congruences, row, 0), column, 1)
    return float(congruences[0, 0])


def _match_subspaces(left: Tucker, right: Tucker) -> float:
    """Return the cosine of the largest principal angle between orthonormal factors."""
    overlaps = (basis.conj().T @ right.bases[group] for group, basis in left.bases.items())
    return float(min(np.linalg.svdvals(overlap)[-1] for overlap in overlaps))
