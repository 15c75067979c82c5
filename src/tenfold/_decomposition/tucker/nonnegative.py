"""Tucker fits with non-negative factors or weighted entries, by block coordinate descent.

A sweep extrapolates the model, solves for each factor, and then improves the core. The core is
non-negative if every mode is.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, conj, get_namespace, permute, real, reshape, unfold
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.matrix import add_damping, compute_dot, compute_trace, solve_left
from tenfold._linalg.mode_products import compute_cross_gram, expand_core, multiply_modes
from tenfold._linalg.nnls import (
    clip_negative,
    compute_weighted_grams,
    run_hals,
    solve_normal_equations,
)
from tenfold._models.tucker import Tucker

# Passes over a non-negative factor's columns, and steps on the core, in one sweep. More solve each
# subproblem more exactly, and leave fewer sweeps for the same time.
_HALS_PASS_COUNT, _CORE_GRADIENT_STEP_COUNT, _CORE_CG_STEP_COUNT = 2, 8, 8
# A weighted core's normal matrix is formed up to this many unknowns; above, steps read the data.
_MAX_EXPLICIT_CORE_SIZE = 1024
# This fraction of a normal matrix's trace makes it definite.
_DAMPING = 1e-13
_TINY = 1e-100

# Multiplies the data by each factor's adjoint; None leaves a mode as it is.
type Projector = Callable[[Sequence[Array | None]], Array]
type Operator = Callable[[Array], Array]


@dataclass(frozen=True)
class ConstrainedProblem:
    """`project` acts on weights · x, and `squared_norm` is Σ weights · |x|²."""

    project: Projector
    squared_norm: float
    nonnegative_modes: frozenset[int]
    weights: Array | None = None

    def has_nonnegative_core(self, model: Tucker) -> bool:
        return len(self.nonnegative_modes) == model.ndim


def extrapolate_model(
    problem: ConstrainedProblem, model: Tucker, previous: Tucker, momentum: float
) -> Tucker:
    """Return model + momentum · (model − previous), array by array, within the constraints."""

    def extrapolate_array(array: Array, previous_array: Array, is_nonnegative: bool) -> Array:
        array = array + momentum * (array - previous_array)
        return clip_negative(array) if is_nonnegative else array

    bases = {
        group: extrapolate_array(
            basis, previous.bases[group], group[0] in problem.nonnegative_modes
        )
        for group, basis in model.bases.items()
    }
    core = extrapolate_array(model.core, previous.core, problem.has_nonnegative_core(model))
    return Tucker.from_validated_arrays(core, bases)


def run_sweep(problem: ConstrainedProblem, model: Tucker) -> tuple[Tucker, Array]:
    """Return the model after one update of each array, and its squared error as a 0-d array."""
    core, bases = model.core, dict(model.bases)
    grams = {mode: adjoint(basis) @ basis for group, basis in bases.items() for mode in group}
    projection, last_matrices = None, {}
    for group in bases:
        matrices, right_hand_sides = [], []
        for mode in group:
            others = list_per_mode(bases, core.ndim)
            others[mode] = None
            projection = problem.project(others)
            right_hand_sides.append(compute_cross_gram(projection, core, mode).mT[None, :, :])
            if problem.weights is None:
                scaled = multiply_modes(core, {k: g for k, g in grams.items() if k != mode})
                matrices.append(compute_cross_gram(scaled, core, mode).mT[None, :, :])
            else:
                design = unfold(expand_core(core, others), mode)
                matrices.append(compute_weighted_grams(design, unfold(problem.weights, mode)))
        bases[group] = _update_factor(
            reduce(add, matrices),
            reduce(add, right_hand_sides),
            bases[group],
            len(group),
            group[0] in problem.nonnegative_modes,
        )
        grams.update(dict.fromkeys(group, adjoint(bases[group]) @ bases[group]))
        projection = projection if len(group) == 1 else None
        last_matrices = {group[0]: adjoint(bases[group])}
    model = Tucker.from_validated_arrays(core, bases)
    if projection is None:
        return update_core(problem, model, problem.project(model.factors))
    return update_core(problem, model, multiply_modes(projection, last_matrices))


def _update_factor(
    matrix: Array,
    right_hand_side: Array,
    factor: Array,
    occurrence_count: int,
    is_nonnegative: bool,
) -> Array:
    xp, current = get_namespace(factor), factor.mT[None, :, :]
    # A proximal term keeps the values that the data does not determine.
    damping = _DAMPING * xp.mean(real(compute_trace(matrix))) + _TINY
    matrix = matrix + damping * backend.get_cached_identity(factor.shape[1], factor)
    right_hand_side = right_hand_side + damping * current
    if is_nonnegative:
        solution = run_hals(matrix, right_hand_side, current, _HALS_PASS_COUNT)
    else:
        solution = solve_normal_equations(matrix, right_hand_side)
    # A factor that occurs m times has up to m times the curvature of one occurrence.
    if occurrence_count > 1:
        solution = current + (solution - current) / occurrence_count
    return solution[0, :, :].mT


def update_core(
    problem: ConstrainedProblem, model: Tucker, projection: Array
) -> tuple[Tucker, Array]:
    """Return the model with a better core, and its squared error; `projection` is the data's."""
    grams = {k: adjoint(basis) @ basis for group, basis in model.bases.items() for k in group}
    apply_hessian = _create_hessian(problem, model, grams)
    if problem.has_nonnegative_core(model):
        core = _run_projected_gradient(apply_hessian, projection, model.core)
    else:
        identities = {k: backend.create_identity(gram.shape[0], gram) for k, gram in grams.items()}
        inverses = {
            k: solve_left(add_damping(g, _DAMPING), identities[k]) for k, g in grams.items()
        }
        step_count = 1 if problem.weights is None else _CORE_CG_STEP_COUNT
        core = _run_conjugate_gradient(
            apply_hessian, _create_kronecker(inverses), projection, model.core, step_count
        )
    squared_error = problem.squared_norm + real(
        compute_dot(core, apply_hessian(core) - 2 * projection)
    )
    return Tucker.from_validated_arrays(core, model.bases), squared_error


def _create_kronecker(matrices: Mapping[int, Array]) -> Operator:
    def apply_matrices(core: Array) -> Array:
        shape = core.shape
        # Each product moves its mode to the end, so that all are plain matrix products.
        for mode, size in enumerate(shape):
            core = reshape(core, (size, -1)).mT
            core = core @ matrices[mode].mT if mode in matrices else core
        return reshape(core, shape)

    return apply_matrices


def _create_hessian(
    problem: ConstrainedProblem, model: Tucker, grams: Mapping[int, Array]
) -> Operator:
    if problem.weights is None:
        return _create_kronecker(grams)
    weights, size = problem.weights, math.prod(model.rank)
    if size > _MAX_EXPLICIT_CORE_SIZE:
        adjoints = {mode: adjoint(model.get_factor(mode)) for mode in grams}
        return lambda core: multiply_modes(weights * expand_core(core, model.factors), adjoints)
    pairs = {
        mode: reshape(conj(factor)[:, :, None] * factor[:, None, :], (factor.shape[0], -1)).mT
        for mode, factor in enumerate(map(model.get_factor, range(model.ndim)))
    }
    hessian = multiply_modes(backend.cast(weights, backend.get_dtype_name(model.core)), pairs)
    hessian = reshape(hessian, [rank for rank in model.rank for _ in range(2)])
    axes = [*range(0, 2 * model.ndim, 2), *range(1, 2 * model.ndim, 2)]
    hessian = reshape(permute(hessian, axes), (size, size))
    return lambda core: reshape(hessian @ reshape(core, (-1,)), core.shape)


def _run_projected_gradient(apply_hessian: Operator, right_hand_side: Array, core: Array) -> Array:
    """Run accelerated projected gradient steps; the Hessian H must have no negative entry."""
    xp = get_namespace(core)
    # diag(H·1) − H is positive semidefinite, so these step sizes cannot overshoot.
    step_sizes = 1 / (apply_hessian(xp.ones_like(core)) + _TINY)
    point, zero = core, backend.create_zeros((), core)
    for step in range(_CORE_GRADIENT_STEP_COUNT):
        previous = core
        core = xp.maximum(point + step_sizes * (right_hand_side - apply_hessian(point)), zero)
        point = core + step / (step + 3) * (core - previous)
    return core


def _run_conjugate_gradient(
    apply_hessian: Operator,
    apply_preconditioner: Operator,
    right_hand_side: Array,
    core: Array,
    step_count: int,
) -> Array:
    residual = right_hand_side - apply_hessian(core)
    direction = apply_preconditioner(residual)
    alignment = real(compute_dot(residual, direction))
    for _ in range(step_count):
        image = apply_hessian(direction)
        step_size = alignment / (real(compute_dot(direction, image)) + _TINY)
        core, residual = core + step_size * direction, residual - step_size * image
        preconditioned, previous_alignment = apply_preconditioner(residual), alignment
        alignment = real(compute_dot(residual, preconditioned))
        direction = preconditioned + alignment / (previous_alignment + _TINY) * direction
    return core


def normalize_columns(model: Tucker, *followers: Tucker) -> list[Tucker]:
    """Return `model` with unit columns, and `followers` rescaled by the same factors."""
    xp = get_namespace(model.core)
    norms: dict[Group, Array] = {}
    core_scale = 1.0
    for group, basis in model.bases.items():
        norm = xp.linalg.vector_norm(basis, axis=0)
        norms[group] = xp.where(norm > 0, norm, xp.ones_like(norm))
        for mode in group:
            core_scale = core_scale * reshape(norms[group], [-1] + [1] * (model.ndim - mode - 1))
    return [
        Tucker.from_validated_arrays(
            item.core * core_scale, {group: item.bases[group] / norms[group] for group in norms}
        )
        for item in (model, *followers)
    ]
