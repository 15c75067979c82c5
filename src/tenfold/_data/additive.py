"""The baseline of completion: a global mean plus one regularised bias per slice."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray
from tenfold._data.observed import ObservedEntries
from tenfold._models.tucker import Tucker
from tenfold._solver.monitor import Monitor

# Backfitting ends when a sweep changes the predictions by this fraction of the squared residual:
# trades time for accuracy where modes are confounded.
_TOLERANCE = 1e-4
_MAX_SWEEP_COUNT = 50
# Bounds of a ridge weight, in observations. The upper one is equivalent to having no biases.
_MIN_RIDGE, _MAX_RIDGE = 1e-6, 1e9


@dataclass(frozen=True)
class AdditiveModel:
    """The tensor with entries mean + Σ_k biases[k][i_k], held on the host."""

    mean: complex
    biases: tuple[HostArray, ...]

    def predict(self, indices: HostArray) -> HostArray:
        """The values at an (m, order) array of `indices`."""
        terms = (bias[column] for bias, column in zip(self.biases, indices.T, strict=True))
        return reduce(np.add, terms) + self.mean

    def to_tucker(self, template: Array) -> Tucker:
        """The same tensor at rank 2, in the library, device and dtype of `template`."""
        order = len(self.biases)
        core = np.zeros((2,) * order, dtype=self.biases[0].dtype)
        core[(0,) * order] = self.mean
        core[tuple(np.eye(order, dtype=int))] = 1
        factors = (np.stack([np.ones_like(bias), bias], axis=1) for bias in self.biases)
        bases = {(k,): backend.asarray_like(factor, template) for k, factor in enumerate(factors)}
        return Tucker.from_validated_arrays(
            backend.asarray_like(core, template), dict(bases.items())
        )


def fit_additive_model(
    entries: ObservedEntries, weights: HostArray | None = None, monitor: Monitor | None = None
) -> AdditiveModel:
    """Fit by backfitting, with each mode's ridge weight set by its marginal likelihood.

    The biases of a mode have a Gaussian prior, whose variance follows MacKay's fixed-point update.
    An entry with weight 0 is ignored, and a slice without entries gets the bias 0. The sweeps end
    early when `monitor` has no time left.
    """
    residual = backend.to_host(backend.to_double(entries.values)).copy()
    weights = np.ones(entries.count) if weights is None else weights
    columns, entry_count = list(entries.indices.T), np.count_nonzero(weights)
    counts = [np.bincount(c, weights, n) for c, n in zip(columns, entries.shape, strict=True)]
    mean = weights @ residual / weights.sum()
    residual -= mean
    biases = [np.zeros(size, dtype=residual.dtype) for size in entries.shape]
    ridges, degrees_of_freedom = np.ones(len(biases)), np.zeros(len(biases))
    for _ in range(_MAX_SWEEP_COUNT):
        squared_change = 0.0
        for mode, (column, count) in enumerate(zip(columns, counts, strict=True)):
            sums = (
                backend.scatter_add(weights * residual, column, len(count)) + count * biases[mode]
            )
            precisions = count + ridges[mode]
            degrees_of_freedom[mode] = (count / precisions).sum()
            # The mean is solved jointly with the biases, which otherwise converge slowly.
            mean_change = (sums / precisions).sum() / degrees_of_freedom[mode]
            bias = (sums - count * mean_change) / precisions
            change = bias - biases[mode] + mean_change
            residual -= change[column]
            mean, biases[mode] = mean + mean_change, bias
            squared_change += count @ abs(change) ** 2
        squared_error = np.vdot(residual, weights * residual).real
        is_out_of_time = monitor is not None and not monitor.remaining_seconds
        if is_out_of_time or squared_change <= _TOLERANCE * squared_error:
            break
        variance = squared_error / max(entry_count - degrees_of_freedom.sum(), 1)
        squared_norms = np.array([np.vdot(bias, bias).real for bias in biases])
        ridges = variance * degrees_of_freedom / np.maximum(squared_norms, 1e-100)
        ridges = np.clip(ridges, _MIN_RIDGE, _MAX_RIDGE)
    return AdditiveModel(mean.item(), tuple(biases))
