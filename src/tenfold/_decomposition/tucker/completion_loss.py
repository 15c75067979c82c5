"""Penalised least squares on observed entries, with a preconditioner for uneven sampling."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, adjoint, get_namespace
from tenfold._data.holdout import Holdout
from tenfold._data.observed import ObservedEntries
from tenfold._decomposition.tucker.shrinkage import (
    Penalty,
    PointSpectra,
    Prior,
    apply_group_matrices,
)
from tenfold._linalg.groups import Group
from tenfold._linalg.matrix import compute_real_dot
from tenfold._models.tucker import Tucker
from tenfold.riemann import Derivatives, OrthonormalPoint, Sampling, TangentVector, create_sampling

# A row whose step exceeds this multiple of a typical row's also moves the core: trades the
# convergence of sparse slices for that of evenly sampled data.
_MAX_TANGENT_SCALE = 2.0


class Evaluation(NamedTuple):
    residual: Array
    spectra: PointSpectra


class EntryEvaluator:
    """Evaluates points at the observed entries, with a cache of the last point."""

    def __init__(self, entries: ObservedEntries) -> None:
        self.entries = entries
        self._sampling: tuple[tuple[int, ...], Sampling] | None = None
        self._evaluation: Evaluation | None = None

    def get_sampling(self, point: Tucker) -> Sampling:
        if self._sampling is None or self._sampling[0] != point.rank:
            self._sampling = (
                point.rank,
                create_sampling(self.entries.indices, point, self.entries.has_repeats),
            )
        return self._sampling[1]

    def evaluate_point(self, point: Tucker) -> Evaluation:
        base = OrthonormalPoint.from_tucker(point)
        if self._evaluation is None or self._evaluation.spectra.base is not base:
            residual = self.get_sampling(point).compute_values(point) - self.entries.values
            self._evaluation = Evaluation(residual, PointSpectra(base))
        return self._evaluation


class SliceDensities(NamedTuple):
    """The data term's curvature in each row of each factor, as a column, and in the core."""

    rows: dict[Group, HostArray]
    core: float


def compute_slice_densities(holdout: Holdout, point: Tucker) -> SliceDensities:
    """The observed fraction of each slice, with entries weighted by the other modes' leverage."""
    columns, weights = holdout.entries.indices.T, holdout.host_weights
    leverages = {}
    for group, basis in point.bases.items():
        squared_norms = backend.to_host(get_namespace(basis).vecdot(basis, basis)).real
        leverages[group] = 0.9 * squared_norms / squared_norms.mean() + 0.1
        for mode in group:
            weights = weights * leverages[group][columns[mode]]
    size, rows = float(math.prod(point.shape)), {}
    for group, leverage in leverages.items():
        sums = sum(np.bincount(columns[mode], weights, len(leverage)) for mode in group)
        rows[group] = (sums / leverage * (len(leverage) / (len(group) * size)))[:, None]
    return SliceDensities(rows, float(weights.sum()) / size)


@dataclass(frozen=True)
class CompletionLoss:
    """½ Σ weight · |point − value|² over the training entries, plus the `Penalty`.

    With `core_only`, the preconditioner keeps the factors fixed.
    """

    evaluator: EntryEvaluator
    holdout: Holdout
    densities: SliceDensities
    prior: Prior
    noise_variance: float
    core_only: bool = False

    @cached_property
    def _penalties(self) -> dict[OrthonormalPoint, Penalty]:
        return {}

    def get_penalty(self, point: Tucker) -> Penalty:
        base = OrthonormalPoint.from_tucker(point)
        if base not in self._penalties:
            spectra = self.evaluator.evaluate_point(point).spectra
            fraction = self.holdout.entries.observed_fraction
            self._penalties[base] = Penalty(spectra, self.prior, self.noise_variance, fraction)
        return self._penalties[base]

    def __call__(self, point: Tucker) -> float:
        residual = self.evaluator.evaluate_point(point).residual
        data_term = compute_real_dot(residual, self.holdout.weights * residual) / 2
        return data_term + self.get_penalty(point).value

    def value_and_derivatives(self, point: Tucker) -> Derivatives:
        residual, penalty = self.evaluator.evaluate_point(point).residual, self.get_penalty(point)
        weighted = self.holdout.weights * residual
        d_core, d_factors = self.evaluator.get_sampling(point).compute_pullback(point, weighted)
        for term, matrix in zip(penalty.terms, penalty.factor_matrices, strict=True):
            derivative = term.operator.apply_adjoint(term.spectrum.rows @ matrix)
            d_factors[term.group[0]] = d_factors[term.group[0]] + derivative
        value = compute_real_dot(residual, weighted) / 2 + penalty.value
        return Derivatives(value, d_core + penalty.core_derivative, d_factors)

    def curvature(self, vector: TangentVector) -> float:
        """The second derivative along `vector`, with the penalty replaced by its majoriser."""
        point = vector.point
        penalty = self.get_penalty(point)
        values = self.evaluator.get_sampling(point).compute_tangent_values(vector)
        pairs = [
            (values, self.holdout.weights * values),
            (vector.core, apply_group_matrices(penalty.core_matrices, vector.core)),
            *((u, u @ penalty.cross_matrices[g]) for g, u in vector.directions.items()),
        ]
        for term, matrix in zip(penalty.terms, penalty.factor_matrices, strict=True):
            rows = term.operator.apply(vector.directions[term.group])
            pairs.append((rows, rows @ matrix))
        return sum(compute_real_dot(*pair) for pair in pairs)

    def precondition(self, gradient: TangentVector) -> TangentVector:
        """Divide by the Hessian's diagonal, in the eigenvectors of each group's Gram matrix."""
        point, base = gradient.point, gradient.base
        penalty, xp = self.get_penalty(point), get_namespace(base.core)
        core_diagonal = np.array(self.densities.core)
        for group, matrix in penalty.core_matrices.items():
            diagonal = backend.to_host(xp.linalg.diagonal(matrix)).real
            for mode in group:
                core_diagonal = core_diagonal + diagonal.reshape(-1, *[1] * (point.ndim - 1 - mode))
        core = gradient.core / backend.asarray_like(core_diagonal, base.core)
        if self.core_only:
            return TangentVector(base, core, {g: 0 * u for g, u in base.bases.items()})
        hessians = dict(penalty.cross_matrices)
        for term, matrix in zip(penalty.terms, penalty.factor_matrices, strict=True):
            hessians[term.group] = hessians[term.group] + matrix
        roots = self.evaluator.evaluate_point(point).spectra.roots
        directions, core_gradients = {}, None
        for group, basis in base.bases.items():
            _, root, dual_root = roots[group]
            diagonal = xp.vecdot(dual_root, hessians[group] @ dual_root, axis=-2)
            weights = np.maximum(backend.to_host(diagonal).real, 1e-12 * self.densities.core)
            scales = 1 / (self.densities.rows[group] + weights)
            tangent_scales = np.minimum(
                scales, _MAX_TANGENT_SCALE / (self.densities.core + weights)
            )
            rows = gradient.directions[group] @ root
            step = (rows * backend.asarray_like(tangent_scales, rows)) @ adjoint(dual_root)
            direction = step - basis @ (adjoint(basis) @ step)
            if (scales > tangent_scales).any():
                # A sparse slice needs a long step in its own row, which is partly in the core.
                core_gradients = core_gradients or base.compute_cross_grams(gradient.core)
                rows = rows + basis @ (core_gradients[group] @ dual_root)
                step = (
                    rows * backend.asarray_like(scales - tangent_scales, rows) @ adjoint(dual_root)
                )
                overlap = adjoint(basis) @ step
                direction = direction + step - basis @ overlap
                core = core + apply_group_matrices({group: overlap}, base.core)
            directions[group] = direction
        return TangentVector(base, backend.to_contiguous(core), directions)
