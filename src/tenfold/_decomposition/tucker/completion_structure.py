"""Structure that the prior of completion can use: ordered modes, and informative sampling."""

import math

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, HostArray
from tenfold._data.holdout import Holdout
from tenfold._linalg.groups import Group
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import list_groups
from tenfold.riemann import OrthonormalPoint

# Correlation of neighbouring slices, in standard errors, from which smoothness is tried: trades
# runs on unordered modes for weakly ordered ones.
_MIN_Z_SCORE = 2.0
# Ratio of the variance of the slices' entry counts to their mean, which is at most 1 under uniform
# sampling, from which sampling features are tried.
_MIN_DISPERSION = 3.0
# Most sampling features of a mode, and fewest slices per feature: they trade information for
# unpenalised parameters.
_MAX_FEATURE_COUNT, _SLICES_PER_FEATURE = 16, 40
# Subspace iterations for the sampling features: trades time for their accuracy.
_ITERATION_COUNT = 6


def count_training_entries(holdout: Holdout, group: Group) -> HostArray:
    """The number of training entries in the slices of each row of the group's factor."""
    columns, size = holdout.entries.indices.T, holdout.entries.shape[group[0]]
    return np.sum([np.bincount(columns[k], holdout.host_weights > 0, size) for k in group], axis=0)


def compute_sampling_features(holdout: Holdout, generator: Generator) -> dict[Group, Array]:
    """Orthonormal features of the slices that describe which entries were observed.

    Which items a user has rated predicts the ratings. The features are a constant, the logarithm
    of the entry count, and the leading eigenvectors of the normalised co-occurrence matrix.
    """
    entries = holdout.entries
    counts = {
        group: count_training_entries(holdout, group)
        for group in list_groups((), len(entries.shape))
    }
    groups = [
        group
        for group, count in counts.items()
        if len(count) >= 2 * _SLICES_PER_FEATURE and count.var() > _MIN_DISPERSION * count.mean()
    ]
    if not groups or holdout.has_gaps:
        return {}
    columns = entries.indices[holdout.host_weights > 0].T
    scales = [1 / np.sqrt(count + 5.0) for count in entries.slice_counts]

    def propagate(vectors: HostArray, source: int, target: int) -> HostArray:
        rows = (vectors * scales[source]).take(columns[source], axis=1)
        return backend.scatter_add(rows, columns[target], len(scales[target]), 1) * scales[target]

    features = {}
    for group in groups:
        mode, size = group[0], len(counts[group])
        others = [k for k in range(len(columns)) if k != mode]
        vectors = generator.standard_normal(
            (min(size // _SLICES_PER_FEATURE, _MAX_FEATURE_COUNT), size)
        )
        for _ in range(_ITERATION_COUNT):
            image = sum(propagate(propagate(vectors, mode, k), k, mode) for k in others)
            vectors = np.linalg.qr(np.transpose(image))[0].T
        # The leading eigenvector is a function of the counts.
        raw = np.vstack([np.ones(size), np.log1p(counts[group]), vectors[1:] * scales[mode]])
        features[group] = backend.asarray_like(np.linalg.qr(raw.T)[0], entries.values)
    return features


def find_ordered_groups(point: Tucker, holdout: Holdout) -> tuple[Group, ...]:
    """The groups along which consecutive observed slices of `point` are positively correlated."""
    base, groups = OrthonormalPoint.from_tucker(point), []
    for group, basis in base.bases.items():
        rows = backend.to_host(basis)[np.flatnonzero(count_training_entries(holdout, group))]
        rows = rows - rows.mean(axis=0)
        weighted = rows @ backend.to_host(base.grams[group])
        lag_product, product = np.vdot(rows[1:], weighted[:-1]), np.vdot(rows, weighted)
        if lag_product.real > max(_MIN_Z_SCORE / math.sqrt(len(rows)), 0.2) * product.real:
            groups.append(group)
    return tuple(groups)


def interpolate_empty_slices(point: Tucker, holdout: Holdout, groups: tuple[Group, ...]) -> Tucker:
    """`point` with the slices of `groups` that have no training entry interpolated linearly."""
    bases = dict(point.bases)
    for group in groups:
        rows, size = np.flatnonzero(count_training_entries(holdout, group)), bases[group].shape[0]
        if len(rows) < size:
            columns = backend.to_host(bases[group])[rows].T
            interpolated = np.stack([np.interp(range(size), rows, c) for c in columns], axis=1)
            bases[group] = backend.asarray_like(interpolated, point.core)
    if all(bases[group] is point.bases[group] for group in groups):
        return point
    return OrthonormalPoint.from_tucker(Tucker.from_validated_arrays(point.core, bases)).to_tucker()
