"""Refining a Tucker truncation by higher-order orthogonal iteration (HOOI)."""

import math
from collections.abc import Sequence

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint
from tenfold._linalg.groups import Group, list_per_mode, project_groups
from tenfold._linalg.hosvd import Truncation, complete_basis
from tenfold._linalg.matrix import orthonormalize_columns
from tenfold._linalg.mode_products import (
    compute_leave_one_out_products,
    multiply_mode,
    multiply_modes,
)
from tenfold._linalg.randomized import apply_krylov_step, apply_power_step, compute_sketch_size
from tenfold._linalg.reductions import compute_squared_norm, compute_squared_residual
from tenfold._linalg.rounding import compute_rounding_error_bound
from tenfold._linalg.subspace import (
    GRAM_NOISE,
    TruncationRule,
    Unfoldings,
    find_leading_subspace,
    get_joint_shape,
    multiply_by_joint_gram,
)

# Sweeps end when the error is predicted to fall by less than this fraction of itself.
DEFAULT_TOL = 3e-4
# A rejected step on a shared factor is tried again with these weights on the present factor.
_DAMPINGS = (1.0, 3.0)
# Up to this size of the Gram matrix, its eigh costs no more than the calls of two power steps.
_MAX_EXACT_SIZE = 40
# Rounding moves the model by this many eps in a step, which looks like a decrease of the error.
_STEP_ROUNDING_EPS = 8.0
# Once a sweep's decrease is above this fraction of the previous one's, steps are lengthened by
# `_OVERRELAXATION`. Longer steps cross flat regions in fewer sweeps, and overshoot more often.
_SLOW_RATIO, _OVERRELAXATION = 0.4, 0.7


def estimate_remaining_decrease(decrease: float, previous_decrease: float) -> float:
    """Decreases fall geometrically, so those that remain sum to about decrease · ρ / (1 − ρ)."""
    ratio = min(decrease / previous_decrease, 0.95) if previous_decrease > 0 else 0.0
    return decrease * ratio / (1 - ratio)


class Hooi:
    """A truncation of x that sweeps improve.

    Where x is a projection of the data, `squared_norm` is the data's, and `squared_error`
    includes the projection's. `uses_krylov` spends more on each update, to need fewer sweeps.
    """

    def __init__(
        self,
        x: Array,
        squared_norm: float,
        start: Truncation,
        squared_error: float,
        tol: float,
        uses_krylov: bool = False,
    ) -> None:
        self._x, self._squared_norm, self._tol = x, squared_norm, tol
        self._eps, self.squared_error = backend.get_eps(x), squared_error
        self._overrelaxation = 0.0
        self._bases = dict(start.bases)
        # A square factor adds no error, so sweeps leave its mode at full size.
        self._square_bases = {g: u for g, u in start.bases.items() if u.shape[0] == u.shape[1]}
        self._core = multiply_modes(
            start.core, {k: u for g, u in self._square_bases.items() for k in g}
        )
        # Groups that shrink the tensor most come first, so that each half of a sweep has one.
        self.groups = sorted(
            (group for group in start.bases if group not in self._square_bases),
            key=lambda group: start.bases[group].shape[1] / start.bases[group].shape[0],
        )
        # With two modes each update is a subspace iteration, which power steps serve as well.
        self._uses_krylov = uses_krylov and sum(map(len, self.groups)) > 2
        self.decreases = dict.fromkeys(self.groups, math.inf)
        self.is_converged = not self.groups or self._is_at_rounding_level

    @property
    def truncation(self) -> Truncation:
        return Truncation(project_groups(self._core, self._square_bases), dict(self._bases))

    @property
    def _is_at_rounding_level(self) -> bool:
        return self.squared_error <= (_STEP_ROUNDING_EPS * self._eps) ** 2 * self._squared_norm

    def sweep(self) -> None:
        previous_decrease = sum(self.decreases.values())
        self.decreases = dict.fromkeys(self.groups, 0.0)
        self._update_groups(self._x, self.groups)
        decrease = sum(self.decreases.values())
        # These sweeps are cheap, and on flat spectra their decreases outlast the prediction.
        self._update_convergence(
            2 * max(decrease, estimate_remaining_decrease(decrease, previous_decrease))
        )
        if decrease > _SLOW_RATIO * previous_decrease:
            self._overrelaxation = _OVERRELAXATION

    def _update_convergence(self, remaining_decrease: float) -> None:
        noise = _STEP_ROUNDING_EPS * self._eps * math.sqrt(self.squared_error * self._squared_norm)
        self.is_converged = (
            remaining_decrease <= 2 * self._tol * self.squared_error + noise
            or self._is_at_rounding_level
        )

    def run(self, max_sweep_count: int) -> None:
        for _ in range(max_sweep_count):
            if self.is_converged:
                return
            self.sweep()

    def _update_groups(self, projection: Array, groups: Sequence[Group]) -> None:
        """Update `groups` in turn, given x projected on all others. Halves share that work."""
        if len(groups) == 1:
            self._update_group(projection, groups[0])
            return
        first, second = groups[: len(groups) // 2], groups[len(groups) // 2 :]
        self._update_groups(project_groups(projection, {g: self._bases[g] for g in second}), first)
        self._update_groups(project_groups(projection, {g: self._bases[g] for g in first}), second)

    def _update_group(self, projection: Array, group: Group) -> None:
        basis = self._bases[group]
        unfoldings = compute_shared_mode_products(projection, group, basis)
        shortfall = self._compute_shortfall(projection, group, basis, self._core)
        # An overrelaxed step, or one on a shared factor, is no maximiser and may overshoot.
        attempts = [(self._overrelaxation, 0.0)] * bool(self._overrelaxation) + [(0.0, 0.0)]
        attempts += [(0.0, damping) for damping in _DAMPINGS if len(group) > 1]
        for overrelaxation, damping in attempts:
            anchors = [(damping * multiply_mode(self._core, basis, k), k) for k in group if damping]
            candidate = self._improve_basis([*unfoldings, *anchors], basis, overrelaxation)
            core = project_groups(projection, {group: candidate})
            decrease = shortfall - self._compute_shortfall(projection, group, candidate, core)
            if decrease > 0:
                self._bases[group], self._core, self.decreases[group] = candidate, core, decrease
                self.squared_error = max(self.squared_error - decrease, 0.0)
            if decrease > (0.0 if overrelaxation else -0.1 * self._tol * self.squared_error):
                return

    def _compute_shortfall(
        self, projection: Array, group: Group, basis: Array, core: Array
    ) -> float:
        """The squared error of `basis` on `projection`, up to a constant."""
        bound = compute_rounding_error_bound(self._squared_norm, projection)
        if bound < max(self._tol, 1e-6) * self.squared_error:
            return -compute_squared_norm(core)
        factors = list_per_mode({group: basis}, projection.ndim)
        return compute_squared_residual(projection, core, factors)

    def _improve_basis(self, unfoldings: Unfoldings, basis: Array, overrelaxation: float) -> Array:
        row_count, rank = basis.shape
        gram_size = min(get_joint_shape(unfoldings))
        if gram_size <= rank:
            image = multiply_by_joint_gram(unfoldings, basis)
        elif gram_size <= _MAX_EXACT_SIZE or row_count <= compute_sketch_size(rank):
            image = complete_basis(
                find_leading_subspace(unfoldings, TruncationRule(rank)).basis, rank
            )
            if not overrelaxation:
                return image
        elif self._uses_krylov and self.squared_error > GRAM_NOISE * self._eps * self._squared_norm:
            return apply_krylov_step(unfoldings, basis)
        else:
            image = multiply_by_joint_gram(unfoldings, apply_power_step(unfoldings, basis))
        if overrelaxation:
            image = image + overrelaxation * (image - basis @ (adjoint(basis) @ image))
        return orthonormalize_columns(image)


def compute_shared_mode_products(x: Array, modes: Sequence[int], basis: Array) -> Unfoldings:
    """For each of `modes`, x projected on `basis` along the other ones."""
    if len(modes) == 1:
        return [(x, modes[0])]
    products = compute_leave_one_out_products(x, dict.fromkeys(modes, adjoint(basis)))
    return [(product, mode) for mode, product in products.items()]
