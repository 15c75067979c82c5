"""Which modes of a Tucker model would gain from one factor between them."""

import itertools
from collections.abc import Sequence

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import get_namespace
from tenfold._linalg.groups import Group
from tenfold._linalg.matrix import compute_norm, compute_svd
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import count_tucker_params, list_groups

# Sharing is tried if it is estimated to need at most this multiple of the parameters.
_MAX_PARAMS_RATIO = 1.08
# Each proposal costs one more fit.
_MAX_PROPOSAL_COUNT = 2


def propose_shared_groups(model: Tucker, error: float) -> list[tuple[Group, ...]]:
    """Choices of `shared` worth fitting, best first, estimated from an unshared fit."""
    normalized, _ = model.map_arrays(backend.to_double).normalize_exponents()
    spectra = [normalized.spectrum(mode) for mode in range(model.ndim)]
    # The normalized factors are multiples of orthonormal ones, in the order of their spectra.
    weighted = [
        factor / compute_norm(factor[:, 0]) * backend.cast(spectrum, backend.get_dtype_name(factor))
        for factor, spectrum in zip(normalized.to_tensorly()[1], spectra, strict=True)
    ]
    squared_error = error**2 * float(normalized.norm()) ** 2
    thresholds = [
        min(float(spectrum[-1]) ** 2, max(squared_error, 1e-13 * float(spectrum[0]) ** 2))
        for spectrum in spectra
    ]

    def estimate_rank(group: Group) -> int:
        """A shared factor needs each eigenvalue above those that its modes dropped."""
        min_rank = max(model.rank[mode] for mode in group)
        if len(group) == 1:
            return min_rank
        stacked = get_namespace(model.core).concat([weighted[mode] for mode in group], axis=1)
        eigenvalues = backend.to_host(compute_svd(stacked)[1]) ** 2
        return max(
            min_rank, int(np.count_nonzero(eigenvalues > sum(thresholds[mode] for mode in group)))
        )

    def estimate_params(groups: Sequence[Group]) -> int:
        return count_tucker_params({group: estimate_rank(group) for group in groups}, model.shape)

    groups, proposals = list_groups((), model.ndim), []
    while merges := [
        [*(g for g in groups if g not in pair), tuple(sorted(pair[0] + pair[1]))]
        for pair in itertools.combinations(groups, 2)
        if model.shape[pair[0][0]] == model.shape[pair[1][0]] > 1
    ]:
        groups = min(merges, key=estimate_params)
        proposals.append((estimate_params(groups), tuple(sorted(g for g in groups if len(g) > 1))))
    return [
        shared for size, shared in sorted(proposals) if size <= _MAX_PARAMS_RATIO * model.n_params
    ][:_MAX_PROPOSAL_COUNT]
