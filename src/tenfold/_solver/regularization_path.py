"""The solutions X(μ) = F (H + μQ)⁻¹ of a least-squares problem with a quadratic penalty.

X has shape (I, K), and H and Q are Hermitian positive semidefinite, of shape (K, K):

    error²(X) = constant − 2 Re⟨X, F⟩ + tr(X H Xᴴ)        penalty(X) = tr(X Q Xᴴ)

This is the update of one ring core or CP factor, whose sensitivity is penalty(X) plus a constant.
"""

from collections.abc import Callable

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, adjoint, get_namespace
from tenfold._linalg.matrix import compute_eigh

# Eigenvalues of Q, and of H whitened by Q, are raised to these multiples of eps times their sum
# and their maximum. Larger floors bias the solution; smaller ones amplify rounding errors.
_PENALTY_FLOOR_EPS, _NORMAL_FLOOR_EPS = 450.0, 4.5
# The search for μ refines a logarithmic grid this many times; each round adds 5 bits.
_GRID_ROUND_COUNT = 3
_GRID = np.linspace(0.0, 1.0, 33)


class RegularizationPath:
    """X(μ) for every μ ≥ 0, from one joint diagonalisation of H and Q.

    `penalty_matrix` is Q, or a vector that holds its diagonal. `current` is the X to be replaced,
    and `current_excess` is error²(current) − error²(X(0)).
    """

    def __init__(
        self, normal_matrix: Array, penalty_matrix: Array, right_hand_side: Array, current: Array
    ) -> None:
        xp = get_namespace(current)
        whitening = _compute_whitening(penalty_matrix, current)
        eigenvalues, rotation = compute_eigh(adjoint(whitening) @ normal_matrix @ whitening)
        floor = _NORMAL_FLOOR_EPS * backend.get_eps(current) * eigenvalues[0] + 1e-300
        self._eigenvalues = np.maximum(eigenvalues, floor)
        self._basis = whitening @ rotation
        self._coefficients = right_hand_side @ self._basis
        gradient = (right_hand_side - current @ normal_matrix) @ self._basis
        squared_norms = xp.sum(xp.abs(xp.stack([self._coefficients, gradient])) ** 2, axis=1)
        self._squared_norms, gradient_squared_norms = backend.to_host(squared_norms)
        self.current_excess = float((gradient_squared_norms / self._eigenvalues).sum())

    def solve(self, weight: float) -> Array:
        """X(μ) at μ = `weight`."""
        divisors = backend.asarray_like(self._eigenvalues + weight, self._coefficients)
        return (self._coefficients / divisors) @ adjoint(self._basis)

    def compute_excess(self, weights: HostArray | float) -> HostArray:
        """error²(X(μ)) − error²(X(0)), as a sum of positive terms, so accurate when small."""
        column = np.asarray(weights)[..., None]
        shrinkage = column / (self._eigenvalues + column)
        return shrinkage**2 @ (self._squared_norms / self._eigenvalues)

    def compute_penalty(self, weights: HostArray | float) -> HostArray:
        """penalty(X(μ)) for each μ in `weights`."""
        return (self._eigenvalues + np.asarray(weights)[..., None]) ** -2.0 @ self._squared_norms

    def find_weight_within_error(self, max_increase: float) -> float:
        """The largest μ for which error²(X(μ)) ≤ error²(current) + `max_increase`."""
        max_excess = self.current_excess + max_increase
        return self._bracket_weight(lambda weights: self.compute_excess(weights) <= max_excess)[0]

    def find_weight_within_penalty(self, max_penalty: float) -> float:
        """The smallest μ for which penalty(X(μ)) ≤ `max_penalty`."""
        return self._bracket_weight(lambda weights: self.compute_penalty(weights) > max_penalty)[1]

    def _bracket_weight(self, is_too_low: Callable[[HostArray], HostArray]) -> tuple[float, float]:
        """Two close values of μ between which `is_too_low` becomes false."""
        low, high = 1e-18 * self._eigenvalues[0] + 1e-150, 1e6 * self._eigenvalues[0] + 1e-149
        for _ in range(_GRID_ROUND_COUNT):
            grid = low * (high / low) ** _GRID
            count = int(np.count_nonzero(is_too_low(grid)))
            if count in (0, len(grid)):
                endpoint = float(grid[min(count, len(grid) - 1)])
                return endpoint, endpoint
            low, high = grid[count - 1], grid[count]
        return float(low), float(high)


def _compute_whitening(penalty_matrix: Array, template: Array) -> Array:
    """A matrix W with Wᴴ Q W = I."""
    if penalty_matrix.ndim == 1:
        eigenvalues = backend.to_host(penalty_matrix).real.astype(np.float64)
        eigenvectors = backend.get_cached_identity(len(eigenvalues), template)
    else:
        eigenvalues, eigenvectors = compute_eigh(penalty_matrix)
    floor = _PENALTY_FLOOR_EPS * backend.get_eps(template) * eigenvalues.sum() + 1e-300
    return eigenvectors / backend.asarray_like(np.sqrt(eigenvalues + floor), eigenvectors)
