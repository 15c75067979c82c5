"""The update of one core. Every method is X = F (H + μQ)⁻¹, with its own choice of μ."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._linalg.matrix import compute_real_dot, compute_trace, solve_definite
from tenfold._models.ring_contraction import TransferProducts, as_normal_matrix
from tenfold._solver.regularization_path import RegularizationPath

# The least weight of ‖X − current X‖², as a fraction of tr H. It makes a singular H solvable
# without moving the solution; a larger weight amplifies rounding less, and converges more slowly.
MIN_DAMPING = 1e-14


@dataclass
class NormalEquations:
    """One core's problem, with the core as a matrix X of shape (..., I, R_n·R_n+1):

    error² = ‖Y‖² − 2 Re⟨X, F⟩ + tr(X H Xᴴ)      sensitivity = size · tr H + tr(X Q Xᴴ)

    `subchain` holds the products of all other cores.
    """

    x: Array
    f: Array
    subchain: TransferProducts
    size: int

    @cached_property
    def h(self) -> Array:
        return as_normal_matrix(self.subchain.transfer)

    @cached_property
    def q(self) -> Array:
        heads, tails = self.subchain.noise_factors
        return as_normal_matrix(heads @ tails)

    def compute_penalized_matrix(self, weight: Array) -> Array:
        """H + weight · Q."""
        heads, tails = self.subchain.noise_factors
        return as_normal_matrix(self.subchain.transfer + (weight * heads) @ tails)


type Update = Callable[[NormalEquations], Array]


def solve_damped(equations: NormalEquations, matrix: Array, damping: Array) -> Array:
    """F · matrix⁻¹, with a proximal term of weight `damping` · tr(matrix). Reads no value."""
    proximal_weight = damping * compute_trace(matrix)[..., None, None] + 1e-200
    identity = backend.get_cached_identity(matrix.shape[-1], matrix)
    left_sides = equations.f + proximal_weight * equations.x
    return solve_definite((matrix + proximal_weight * identity).mT, left_sides.mT).mT


class SensitivityCorrection:
    """The update to the least sensitive cores that raise error² by at most `max_increase`.

    The first core that may raise the error uses all of `max_increase`, so the first
    `skipped_core_count` cores are updated at constant error.
    """

    def __init__(self, max_increase: float, skipped_core_count: int = 0) -> None:
        self._max_increase, self._skipped_core_count = max_increase, skipped_core_count

    def __call__(self, equations: NormalEquations) -> Array:
        path = RegularizationPath(equations.h, equations.q, equations.f, equations.x)
        increase = self._max_increase if self._skipped_core_count <= 0 else 0.0
        weight = path.find_weight_within_error(increase)
        self._max_increase += path.current_excess - float(path.compute_excess(weight))
        self._skipped_core_count -= 1
        return path.solve(weight)


def solve_within_sensitivity(equations: NormalEquations, max_sensitivity: float) -> Array:
    """The most accurate core that keeps the ring's sensitivity at most `max_sensitivity`."""
    max_penalty = max_sensitivity - equations.size * float(backend.real(compute_trace(equations.h)))
    unconstrained = solve_damped(equations, equations.h, MIN_DAMPING)
    if compute_real_dot(unconstrained, unconstrained @ equations.q) <= max_penalty:
        return unconstrained
    path = RegularizationPath(equations.h, equations.q, equations.f, equations.x)
    return path.solve(path.find_weight_within_penalty(max_penalty))
