"""The penalty of Tucker completion: a learned Gaussian prior on the slices of each mode.

For an unfolding X and an operator D on its rows, let s be the eigenvalues of (D X)ᴴ (D X). D
subtracts the mean row, so that slices shrink toward the mean slice, which holds the mean and the
other modes' biases. On an ordered mode, D also takes differences of neighbouring rows.

Each eigenvalue costs (σ²/2) · min over v of [s/v + N log(1 + v/q)]. This is the negative log
marginal likelihood of N coordinates with prior variance v, observed with variance q = σ²/p at the
observed fraction p. It acts as the nuclear norm, with the spectral norm of the noise as its
weight, where s < N q, and as a log-determinant above. It depends on the tensor alone.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, adjoint, count_entries, get_namespace
from tenfold._linalg.groups import Group
from tenfold._linalg.matrix import compute_eigh
from tenfold._linalg.mode_products import multiply_mode
from tenfold.riemann import OrthonormalPoint


@dataclass(frozen=True, eq=False)
class RowOperator:
    """D: differences of `order` 1 or 2, or for `order` 0 the residual of a regression.

    The regression is on orthonormal `features`, and by default on a constant. Differences are
    scaled to keep the norm of white noise.
    """

    order: int = 0
    features: Array | None = None

    def apply(self, rows: Array) -> Array:
        if self.features is not None:
            return rows - self.features @ (adjoint(self.features) @ rows)
        if self.order == 0:
            return rows - get_namespace(rows).sum(rows, axis=0) / rows.shape[0]
        for _ in range(self.order):
            rows = rows[1:, :] - rows[:-1, :]
        return rows / math.sqrt(math.comb(2 * self.order, self.order))

    def apply_adjoint(self, rows: Array) -> Array:
        """Dᴴ · rows, for rows in the range of D."""
        if self.order == 0:
            return rows
        padding = backend.create_zeros((self.order, rows.shape[1]), rows)
        padded = get_namespace(rows).concat([padding, rows, padding], axis=0)
        return (-1) ** self.order * self.apply(padded)


_OPERATORS = tuple(RowOperator(order) for order in range(3))


class Prior(NamedTuple):
    """The hyperparameters that held-out entries select.

    `strength` multiplies the noise variance. `smoothness` weights the penalty on the differences
    of order `difference_order` along `ordered_groups`. `regressions` replace the mean row.
    `eigenvalue_offset` is added to each s, as a fraction of N q: it trades the suppression of noise
    directions for the conditioning of the loss near 0.
    """

    strength: float = 1.0
    smoothness: float = 0.0
    ordered_groups: tuple[Group, ...] = ()
    difference_order: int = 1
    eigenvalue_offset: float = 1e-4
    regressions: Mapping[Group, RowOperator] = MappingProxyType({})


class Spectrum(NamedTuple):
    """The eigenvalues of (D X)ᴴ (D X), with D U and the eigenvectors Q as C Q and C⁻ᴴ Q."""

    eigenvalues: HostArray
    rows: Array
    scaled_vectors: Array
    dual_vectors: Array


class GramRoot(NamedTuple):
    """C and C⁻ᴴ, with orthogonal columns, for a group's Gram matrix C Cᴴ of the core."""

    eigenvalues: HostArray
    root: Array
    dual_root: Array


class PointSpectra:
    """The eigendecompositions at one point, which all penalties share."""

    def __init__(self, base: OrthonormalPoint) -> None:
        self.base = base
        self._spectra: dict[tuple[Group, RowOperator], Spectrum] = {}

    @cached_property
    def roots(self) -> dict[Group, GramRoot]:
        roots = {}
        for group, gram in self.base.grams.items():
            eigenvalues, vectors = compute_eigh(gram)
            damping = 2 * backend.get_eps(gram) * eigenvalues.sum() + 1e-100
            scales = backend.asarray_like(np.sqrt(eigenvalues + damping), vectors)
            roots[group] = GramRoot(eigenvalues, vectors * scales, vectors / scales)
        return roots

    def get_spectrum(self, group: Group, operator: RowOperator) -> Spectrum:
        if (group, operator) not in self._spectra:
            _, root, dual_root = self.roots[group]
            rows = operator.apply(self.base.bases[group])
            eigenvalues, vectors = compute_eigh(adjoint(root) @ (adjoint(rows) @ rows) @ root)
            spectrum = Spectrum(eigenvalues, rows, root @ vectors, dual_root @ vectors)
            self._spectra[group, operator] = spectrum
        return self._spectra[group, operator]


def count_direction_params(base: OrthonormalPoint, group: Group) -> float:
    """N: the entries of one factor column, and this group's part of one slice of the core."""
    length, rank = base.bases[group].shape
    return length + len(group) * count_entries(base.core) / (rank * base.core.ndim)


class PenaltyTerm(NamedTuple):
    """One operator on one group, with twice the penalty's derivative in each eigenvalue."""

    group: Group
    operator: RowOperator
    spectrum: Spectrum
    weights: HostArray


class Penalty:
    """The penalty at one point, and the matrices of its quadratic majoriser there."""

    def __init__(
        self, spectra: PointSpectra, prior: Prior, noise_variance: float, observed_fraction: float
    ) -> None:
        self.base, self.value = spectra.base, 0.0
        self.terms: list[PenaltyTerm] = []
        variance = max(prior.strength * noise_variance, 1e-60)
        operators = []
        for group in self.base.bases:
            smoothness = prior.smoothness if group in prior.ordered_groups else 0.0
            operators.append(
                (group, prior.regressions.get(group, _OPERATORS[0]), 1 / (1 + smoothness))
            )
            if smoothness:
                operators.append(
                    (group, _OPERATORS[prior.difference_order], smoothness / (1 + smoothness))
                )
        for group, operator, multiplier in operators:
            spectrum, count = (
                spectra.get_spectrum(group, operator),
                count_direction_params(self.base, group),
            )
            # In units of N q and of q, the optimal v solves v² = s (v + 1).
            threshold = count * variance / observed_fraction
            s = spectrum.eigenvalues / threshold + prior.eigenvalue_offset
            v = (s + np.sqrt(s) * np.sqrt(s + 4)) / 2
            self.value += multiplier * variance * count / 2 * float((s / v + np.log1p(v)).sum())
            weights = multiplier * observed_fraction / v
            self.terms.append(PenaltyTerm(group, operator, spectrum, weights))

    @cached_property
    def factor_matrices(self) -> list[Array]:
        """For each term, the Y for which its derivative in the factor is Dᴴ D U Y."""
        return [_weight_vectors(t.spectrum.scaled_vectors, t.weights) for t in self.terms]

    @cached_property
    def core_matrices(self) -> dict[Group, Array]:
        """For each group, the Z for which its derivative in the core is Σ_k G ×_k Z."""
        matrices: dict[Group, Array] = {}
        for group, _, spectrum, weights in self.terms:
            matrix = _weight_vectors(spectrum.dual_vectors, weights * spectrum.eigenvalues)
            matrices[group] = matrix + matrices.get(group, 0.0)
        return matrices

    @cached_property
    def core_derivative(self) -> Array:
        return apply_group_matrices(self.core_matrices, self.base.core)

    @cached_property
    def cross_matrices(self) -> dict[Group, Array]:
        """For each group, the Hessian of the other modes' terms in a row of its factor."""
        grams = self.base.compute_cross_grams(self.core_derivative)
        return {g: grams[g] - z @ self.base.grams[g] for g, z in self.core_matrices.items()}


def apply_group_matrices(matrices: Mapping[Group, Array], core: Array) -> Array:
    """Σ core ×_k matrix, over each group and its modes k."""
    products = (multiply_mode(core, matrix, k) for group, matrix in matrices.items() for k in group)
    return sum(products, 0 * core)


def _weight_vectors(vectors: Array, weights: HostArray) -> Array:
    return (vectors * backend.asarray_like(weights, vectors)) @ adjoint(vectors)
