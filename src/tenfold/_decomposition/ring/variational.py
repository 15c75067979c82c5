"""Variational Bayes for a ring with missing entries.

Each slice of a core, a row x_i of the matrix X, is a Gaussian latent variable. The rows of a core
follow the autoregression x_i − m = ρ (x_i−1 − m) + e_i with e_i ~ N(0, Σ), where Σ = A ⊗ B has one
factor for each bond. m, ρ, Σ and the noise variance are estimated by expectation-maximisation. So a
slice with few entries stays near the mean slice, or near its neighbours in an ordered mode, and the
directions of a bond that only fit noise decay to zero.
"""

from collections.abc import Sequence
from functools import reduce
from operator import matmul
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, HostArray, adjoint, get_namespace, reshape, take
from tenfold._decomposition.ring.sampled_target import SampledTarget
from tenfold._linalg.matrix import add_damping, compute_real_dot, solve_left
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.ring_contraction import (
    as_core,
    as_matrix,
    as_normal_matrix,
    as_transfer_matrix,
    multiply_slices,
    rotate_left,
)
from tenfold._models.ring_ranks import compute_bond_products

# A slice's normal matrix is exact in up to this many entries per unknown, and approximate in the
# rest. More converge in fewer sweeps, each of which costs more.
_EXACT_ENTRIES_PER_UNKNOWN = 3
# The alternating updates that fit Σ. Each costs two small inverses.
_KRONECKER_ROUND_COUNT = 2
# A slice with fewer than this fraction of the median slice's entries may be underdetermined.
_SPARSE_SLICE_FRACTION = 0.25
# The least noise variance, relative to the data's. It keeps the prior in effect on exact data,
# and limits the accuracy there.
_MIN_NOISE_VARIANCE = 1e-11
# Added to a matrix before it is inverted, as a fraction of its trace.
_DAMPING = 1e-15
# Fewer pairs of adjacent slices cannot estimate ρ. Its limit keeps the prior's variance finite.
_MIN_PAIR_COUNT, _MAX_CORRELATION = 8, 0.999


class Posterior(NamedTuple):
    """The posterior means of the cores, with what a sweep needs of their covariances.

    For each core, `covariances` has the rows' covariances averaged in two ways: weighted by their
    entry counts, and uniformly over the rows that have entries. It is None before the first sweep.
    """

    cores: tuple[Array, ...]
    covariances: tuple[Array | None, ...]
    noise_variance: float


class _Prior(NamedTuple):
    """Given its neighbours, row i has the mean `means[i]` and the precision `scales[i]` · Σ⁻¹."""

    means: Array
    scales: Array
    precision: Array


class _Slices:
    """The training entries of each slice of one mode, in random order."""

    def __init__(self, column: HostArray, rows: HostArray, length: int, template: Array) -> None:
        self.host_counts = np.bincount(column[rows], minlength=length)
        self._rows = rows[np.argsort(column[rows], kind="stable")]
        self._starts = np.cumsum(self.host_counts) - self.host_counts
        self.counts = backend.asarray_like(self.host_counts[:, None], template)
        is_observed = self.host_counts[:, None] > 0
        self.observed_count = int(is_observed.sum())
        self.uniform_weights = backend.asarray_like(is_observed / self.observed_count, template)
        is_pair = is_observed[1:] & is_observed[:-1]
        self.pair_weights = None
        if is_pair.sum() >= _MIN_PAIR_COUNT:
            self.pair_weights = backend.asarray_like(is_pair / is_pair.sum(), template)

    def reset_sparse_rows(self, core: Array) -> Array:
        """The core with its mean slice in place of those that their few entries do not determine.

        Their values from another solver are arbitrary, and would distort the first prior.
        """
        x, counts = as_matrix(core), self.host_counts[:, None]
        min_count = min(2 * x.shape[1], _SPARSE_SLICE_FRACTION * np.median(counts[counts > 0]))
        mask = backend.asarray_like(counts >= min_count, x)
        mean = mask.mT @ x / int(np.count_nonzero(counts >= min_count))
        return as_core(mean + mask * (x - mean), core.shape[0])

    def get_sample(self, span: slice, max_count: int) -> tuple[HostArray, HostArray]:
        """Up to `max_count` entries of each slice in `span`, padded, and the mask of real ones."""
        counts = self.host_counts[span, None]
        offsets = np.arange(max(min(int(counts.max()), max_count), 1))
        is_entry = offsets < counts
        return self._rows[(self._starts[span, None] + offsets) * is_entry], is_entry


class VariationalSweeper:
    """Coordinate ascent on the evidence lower bound, for the training entries of `target`."""

    def __init__(self, target: SampledTarget, generator: Generator) -> None:
        self._target, template = target, target.template
        ones = backend.create_zeros(template.shape, template) + 1
        rows = generator.permutation(np.flatnonzero(backend.to_host(target.mask_entries(ones))))
        self._slices = [
            _Slices(column, rows, length, template)
            for column, length in zip(target.indices.T, target.shape, strict=True)
        ]
        mean_square = target.squared_norm * target.training_fraction / target.training_count
        self._min_noise_variance = _MIN_NOISE_VARIANCE * mean_square

    def create_posterior(self, cores: Sequence[Array]) -> Posterior:
        target = self._target
        squared_error = target.compute_squared_error(cores) * target.training_fraction
        variance = max(squared_error / target.training_count, self._min_noise_variance)
        return Posterior(tuple(cores), (None,) * len(cores), variance)

    def count_sweep_flops(self, posterior: Posterior) -> float:
        """The multiplications that form and invert the normal matrices of all slices."""
        products = compute_bond_products([core.shape[0] for core in posterior.cores])
        return sum(
            k
            * k
            * (min(self._target.training_count, _EXACT_ENTRIES_PER_UNKNOWN * k * n) + 4 * k * n)
            for k, n in zip(products, self._target.shape, strict=True)
        )

    def sweep(self, posterior: Posterior) -> tuple[Posterior, Array]:
        """The posterior after one update of every core, and its residual at all entries."""
        target, variance = self._target, posterior.noise_variance
        cores, covariances = list(posterior.cores), list(posterior.covariances)
        if covariances[0] is None:
            cores = [
                slices.reset_sparse_rows(core)
                for slices, core in zip(self._slices, cores, strict=True)
            ]
        transfers = list(map(self._compute_transfers, self._slices, cores, covariances))
        residual, degrees_of_freedom = target.compute_residual(cores), 0.0
        for n, (core, slices) in enumerate(zip(tuple(cores), self._slices, strict=True)):
            # Per entry: the other cores' Gram matrix, and its increase by their uncertainty.
            grams = as_normal_matrix(reduce(matmul, rotate_left(transfers, n)[1:]))
            gram, uncertainty = grams[0, ...], grams[1, ...] - grams[0, ...]
            x = as_matrix(core)
            prior = _estimate_prior(core, covariances[n], grams[1, ...], slices, variance)
            gradient = target.contract_residual(target.mask_entries(residual), cores, n)
            gradient = gradient - slices.counts * (x @ uncertainty)
            gradient = gradient - prior.scales * ((x - prior.means) @ prior.precision)
            direction, inverses = self._solve_rows(cores, n, gradient, gram, uncertainty, prior)
            cores[n] = as_core(direction, core.shape[0])
            change = target.compute_values(cores)
            penalty_gradient = slices.counts * (direction @ uncertainty)
            penalty_gradient = penalty_gradient + prior.scales * (direction @ prior.precision)
            steps = self._compute_steps(n, direction, gradient, penalty_gradient, change)
            cores[n] = as_core(x + steps[:, None] * direction, core.shape[0])
            residual = residual - take(steps, target.columns[n]) * change
            covariances[n] = variance * inverses
            transfers[n] = self._compute_transfers(slices, cores[n], covariances[n])
            prior_dof = compute_real_dot(inverses[1, ...], prior.precision)
            prior_dof *= compute_real_dot(slices.uniform_weights, prior.scales)
            degrees_of_freedom += slices.observed_count * (x.shape[1] - prior_dof)
            degrees_of_freedom -= target.training_count * compute_real_dot(
                inverses[0, ...], uncertainty
            )
        squared_error = compute_squared_norm(target.mask_entries(residual))
        variance = (squared_error + variance * max(degrees_of_freedom, 0.0)) / target.training_count
        variance = max(variance, self._min_noise_variance)
        return Posterior(tuple(cores), tuple(covariances), variance), residual

    def _compute_transfers(self, slices: _Slices, core: Array, covariances: Array | None) -> Array:
        """The mean transfer matrix per entry, stacked: of the posterior mean, and expected."""
        x = as_matrix(core)
        gram = adjoint(x) @ (slices.counts * x) / self._target.training_count
        expected = gram if covariances is None else gram + covariances[0, ...]
        return as_transfer_matrix(get_namespace(x).stack([gram, expected]), core.shape[0])

    def _solve_rows(
        self,
        cores: Sequence[Array],
        n: int,
        gradient: Array,
        gram: Array,
        uncertainty: Array,
        prior: _Prior,
    ) -> tuple[Array, Array]:
        """Each row's Newton direction, and the two averages of its inverse normal matrix."""
        target, slices, xp = self._target, self._slices[n], get_namespace(gram)
        length, unknown_count = gradient.shape
        max_count = min(_EXACT_ENTRIES_PER_UNKNOWN * unknown_count, int(slices.host_counts.max()))
        others, other_modes = rotate_left(cores, n)[1:], rotate_left(range(len(cores)), n)[1:]
        row_size = max(max_count * max(core.shape[0] for core in cores) ** 2, unknown_count**2)
        weights = xp.stack([slices.counts / target.training_count, slices.uniform_weights])[..., 0]
        directions, averages = [], 0.0
        for span in backend.iter_slices(length, backend.get_block_size(gram) // row_size):
            rows, is_entry = slices.get_sample(span, max_count)
            columns = [
                backend.to_device_of(target.indices[rows.ravel(), k], gram) for k in other_modes
            ]
            z = reshape(multiply_slices(others, columns).mT, (*rows.shape, unknown_count))
            z = backend.conj(z) * backend.asarray_like(is_entry[..., None], z)
            counts = slices.counts[span, :, None]
            remaining = counts - backend.asarray_like(is_entry.sum(axis=1)[:, None, None], z)
            matrices = adjoint(z) @ z + remaining * gram + counts * uncertainty
            inverses = _invert_damped(matrices + prior.scales[span, :, None] * prior.precision)
            directions.append((gradient[span, None, :] @ inverses)[:, 0, :])
            averages = averages + weights[:, span] @ reshape(inverses, (len(rows), -1))
        return xp.concat(directions), reshape(averages, (2, unknown_count, unknown_count))

    def _compute_steps(
        self, n: int, direction: Array, gradient: Array, penalty_gradient: Array, change: Array
    ) -> Array:
        """The exact minimiser along each row's direction; `change` is its effect on the entries."""
        target, xp = self._target, get_namespace(direction)
        squares = backend.real(target.mask_entries(backend.conj(change) * change))
        curvatures = backend.scatter_add(squares, target.columns[n], target.shape[n])
        curvatures = curvatures + backend.real(xp.vecdot(direction, penalty_gradient))
        return backend.real(xp.vecdot(direction, gradient)) / (xp.abs(curvatures) + 1e-300)


def _invert_damped(matrix: Array) -> Array:
    identity = backend.get_cached_identity(matrix.shape[-1], matrix)
    return solve_left(add_damping(matrix, _DAMPING), identity)


def _estimate_prior(
    core: Array, covariances: Array | None, gram: Array, slices: _Slices, noise_variance: float
) -> _Prior:
    """The prior of the core's rows, with its precision multiplied by `noise_variance`."""
    x, weights, xp = as_matrix(core), slices.uniform_weights, get_namespace(core)
    mean = weights.mT @ x
    # A single slice has no deviation from the mean, so its prior is centred on zero.
    mean = mean if slices.observed_count > 1 else 0 * mean
    deviations, row_covariance = x - mean, 0 * gram if covariances is None else covariances[1, ...]
    covariance = adjoint(deviations) @ (weights * deviations) + row_covariance
    correlation = 0.0
    if (pair_weights := slices.pair_weights) is not None:
        lagged = adjoint(deviations[1:, :]) @ (pair_weights * deviations[:-1, :])
        ratio = compute_real_dot(lagged, gram) / (compute_real_dot(covariance, gram) + 1e-300)
        correlation = min(max(ratio, 0.0), _MAX_CORRELATION)
    if correlation:
        innovations = deviations[1:, :] - correlation * deviations[:-1, :]
        covariance = adjoint(innovations) @ (pair_weights * innovations)
        covariance = covariance + (1 + correlation**2) * row_covariance
    precision = noise_variance * _invert_damped(
        _fit_kronecker_product(covariance, gram, core.shape[0])
    )
    zero = 0 * mean
    neighbors = xp.concat([zero, deviations[:-1, :]]) + xp.concat([deviations[1:, :], zero])
    host_scales = np.ones((x.shape[0], 1))
    host_scales[1:-1] += correlation**2
    scales = backend.asarray_like(host_scales, x)
    return _Prior(mean + correlation * neighbors / scales, scales, precision)


def _fit_kronecker_product(covariance: Array, gram: Array, left_bond: int) -> Array:
    """The maximum-likelihood A ⊗ B over the two bonds, by alternating from the metric `gram`."""
    right_bond = gram.shape[0] // left_bond
    # In this arrangement, a partial trace against a matrix is a product with its vectorisation.
    blocks = as_transfer_matrix(covariance, left_bond)
    identity = reshape(backend.get_cached_identity(left_bond, gram), (1, -1))
    metric = reshape(identity @ as_transfer_matrix(gram, left_bond), (right_bond, right_bond))
    for _ in range(_KRONECKER_ROUND_COUNT):
        left = reshape(blocks @ reshape(metric.mT, (-1, 1)), (left_bond, left_bond))
        right = (
            reshape(reshape(_invert_damped(left).mT, (1, -1)) @ blocks, metric.shape) / left_bond
        )
        metric = _invert_damped(right)
    return reshape(left[:, None, :, None] * right[None, :, None, :], gram.shape)
