"""The sequential HOSVD, with an estimate of how much refining it could gain."""

import math
from collections.abc import Mapping

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray
from tenfold._linalg.groups import Group, list_unfoldings, project_groups
from tenfold._linalg.hosvd import Truncation, compute_column_phases, sort_groups_for_truncation
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace

# Fewer discarded eigenvalues than this cannot show that they are those of white noise.
_MIN_NOISE_EIGENVALUE_COUNT = 4


def compute_one_pass(x: Array, ranks: Mapping[Group, int]) -> tuple[Truncation, float]:
    """The truncation by exact factorisations, and the decrease that sweeps are expected to give."""
    bases, remaining_decrease, entry_count = {}, 0.0, backend.count_entries(x)
    for group in sort_groups_for_truncation(x, ranks):
        subspace = find_leading_subspace(list_unfoldings(x, group), TruncationRule(ranks[group]))
        bases[group], x = subspace.basis, project_groups(x, {group: subspace.basis})
        # A shared factor maximises another function than the fit's.
        decrease = _estimate_decrease(subspace.eigenvalues, subspace.basis.shape[1])
        remaining_decrease += decrease if len(group) == 1 else math.inf
    # The Gram matrices change in proportion to the fraction of the tensor that is discarded.
    fraction = 1 - backend.count_entries(x) / entry_count
    truncation = Truncation(x, {group: bases[group] for group in ranks})
    return truncation, fraction * remaining_decrease if fraction else 0.0


def _estimate_decrease(eigenvalues: HostArray, rank: int) -> float:
    """The second-order decrease Σ δ² / gap from projecting the other modes.

    That projection changes the Gram matrix. A multiple of the identity, as white noise gives, does
    not turn its eigenvectors, so δ is the largest discarded eigenvalue above their mean.
    """
    kept, discarded = eigenvalues[:rank], eigenvalues[rank:]
    if not len(discarded) or not discarded[0]:
        return 0.0
    noise_level = discarded.mean() if len(discarded) >= _MIN_NOISE_EIGENVALUE_COUNT else 0.0
    gaps = kept - discarded[0]
    perturbation = float(discarded[0] - noise_level)
    return perturbation**2 * float((1 / gaps).sum()) if gaps[-1] > 0 else math.inf


def sort_truncation(truncation: Truncation) -> Truncation:
    """`canonicalize_truncation` for a core whose slices are orthogonal already."""
    core, bases = truncation.core, dict(truncation.bases)
    xp = backend.get_namespace(core)
    squares = xp.abs(core) ** 2
    for (mode,), basis in truncation.bases.items():
        others = tuple(other for other in range(core.ndim) if other != mode)
        order = np.argsort(-backend.to_host(xp.sum(squares, axis=others)), kind="stable")
        if (np.diff(order) < 0).any():
            core, basis = backend.take(core, order, mode), backend.take(basis, order, 1)
        phases = compute_column_phases(basis)
        bases[(mode,)] = backend.to_contiguous(basis * phases)
        core = core * backend.reshape(
            backend.conj(phases), [-1 if k == mode else 1 for k in range(core.ndim)]
        )
    return Truncation(backend.to_contiguous(core), bases)
