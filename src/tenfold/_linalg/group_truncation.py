"""Truncating one group of modes, by whichever method reads the tensor least."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from tenfold._backend import Array, Generator, HostArray, count_entries, get_eps
from tenfold._linalg.groups import Group, list_per_mode, list_unfoldings, project_groups
from tenfold._linalg.mixed_precision import reduce_precision, restore_precision
from tenfold._linalg.randomized import (
    compute_sketch_size,
    find_dominant_range,
    is_sketch_cheaper,
)
from tenfold._linalg.reductions import compute_projection_error, compute_squared_norm
from tenfold._linalg.sketches import sketch_other_mode
from tenfold._linalg.subspace import (
    OVERSAMPLED_ERROR_DIVISOR,
    Subspace,
    TruncationRule,
    Unfoldings,
    compute_joint_squared_norm,
    find_leading_subspace,
    is_limit_resolved,
)

# The fraction of the squared error that subspace iteration may leave to be gained: for a final
# result, for the start of a refinement, and for a basis that is truncated to an error afterwards.
# Smaller values cost more iterations.
_FINAL_TOL, _START_TOL, _TRIAL_TOL = 5e-5, 1e-3, 1e-2
# A rank is isolated if the next eigenvalue is below these fractions of the last one kept, and of
# the sum of those discarded. Larger values oversample less often, and leave more error.
MAX_ISOLATED_RATIO, _MAX_NOISE_FRACTION = 0.1, 0.05
# Under an error limit, a later choice of ranks may keep directions down to this fraction of the
# last eigenvalue that the mode needs by itself. A smaller value tries wider bases more often.
_MIN_USEFUL_RATIO = 0.25
# Column counts tried in turn when the rank is unknown.
_TRIAL_COLUMN_COUNTS = (24, 64, 160, 400, 1000)
# A start from a sketch costs more than the iteration that it saves, if the tensor has fewer entries
# or the sketch is not this many times smaller.
_MIN_SKETCHED_ENTRIES, _MIN_START_REDUCTION = 1_000_000, 7
# A sketch's basis is not refined on the tensor if it takes at most this fraction of the limit.
_NEGLIGIBLE_ERROR_FRACTION = 0.01


class TruncationStep(NamedTuple):
    projection: Array
    basis: Array
    squared_error: float


def truncate_group(
    x: Array,
    group: Group,
    rule: TruncationRule,
    rng: Generator | None,
    return_oversampled: bool = False,
    use_loose_tolerance: bool = False,
    squared_norm: float | None = None,
) -> TruncationStep:
    """Project the modes of one group on their leading subspace.

    `squared_norm` is ‖x‖², if it is known. The result's `squared_error` bounds the squared error,
    and is meaningful only where the rule has a limit.
    """
    if rng is None:
        return _truncate_directly(x, group, rule)
    get_squared_norm = cache(lambda: squared_norm or compute_squared_norm(x))
    if rule.max_squared_error is not None:
        return _sketch_to_max_error(x, group, rule, rng, get_squared_norm)
    rank, is_loose = rule.rank, use_loose_tolerance or return_oversampled
    basis = _find_basis(x, group, rank, rng, return_oversampled, is_loose, get_squared_norm)
    step = TruncationStep(project_groups(x, {group: basis}), basis, 0.0)
    if return_oversampled or basis.shape[1] <= rank:
        return step
    return _restrict_step(
        step, group, find_leading_subspace(list_unfoldings(step.projection, group), rule)
    )


def _truncate_directly(x: Array, group: Group, rule: TruncationRule) -> TruncationStep:
    subspace = find_leading_subspace(list_unfoldings(x, group), rule)
    return TruncationStep(
        project_groups(x, {group: subspace.basis}), subspace.basis, subspace.squared_error
    )


def _restrict_step(step: TruncationStep, group: Group, inner: Subspace) -> TruncationStep:
    """The step, restricted to a subspace of its basis."""
    return TruncationStep(
        project_groups(step.projection, {group: inner.basis}),
        step.basis @ inner.basis,
        step.squared_error + inner.squared_error,
    )


def _find_start(sketch: Unfoldings, rank: int, column_count: int, rng: Generator) -> Subspace:
    squared_norm = compute_joint_squared_norm(sketch)
    return find_dominant_range(sketch, rank, column_count, squared_norm, _TRIAL_TOL, rng)


def _find_basis(
    x: Array,
    group: Group,
    rank: int,
    rng: Generator,
    is_oversampled: bool,
    is_loose: bool,
    get_squared_norm: Callable[[], float],
) -> Array:
    """Orthonormal columns that hold the leading `rank` directions, and perhaps further ones."""
    column_count, start = compute_sketch_size(rank), None
    unfoldings, iteration_count = list_unfoldings(x, group), 2 if is_loose else 4
    get_joint_norm = cache(lambda: len(group) * get_squared_norm())
    if is_oversampled and (sketch := sketch_other_mode(x, group, rank, rng)):
        unfoldings, get_joint_norm = sketch, cache(partial(compute_joint_squared_norm, sketch))
    elif (
        count_entries(x) >= _MIN_SKETCHED_ENTRIES
        and is_sketch_cheaper(unfoldings, column_count, iteration_count - 1)
        and (sketch := sketch_other_mode(x, group, rank, rng, _MIN_START_REDUCTION))
    ):
        start = _find_start(sketch, rank, column_count, rng)
        iteration_count -= 1
    unfoldings = reduce_precision(unfoldings, rank, get_joint_norm)
    if is_sketch_cheaper(unfoldings, column_count, iteration_count):
        squared_norm, tol = get_joint_norm(), _START_TOL if is_loose else _FINAL_TOL
        basis, eigenvalues = find_dominant_range(
            unfoldings, rank, column_count, squared_norm, tol, rng, start
        )
    else:
        rule = TruncationRule(column_count if is_oversampled else rank)
        basis, eigenvalues = find_leading_subspace(unfoldings, rule)
        squared_norm = float(eigenvalues.sum())
    if is_loose and is_rank_isolated(eigenvalues, rank, squared_norm):
        basis = basis[:, :rank]
    return restore_precision(basis, x)


def is_rank_isolated(eigenvalues: HostArray, rank: int, squared_norm: float) -> bool:
    """Whether the directions beyond `rank` are noise, so that oversampling would gain nothing."""
    if len(eigenvalues) <= rank:
        return False
    tail = squared_norm - eigenvalues[:rank].sum()
    has_gap = eigenvalues[rank] < MAX_ISOLATED_RATIO * eigenvalues[rank - 1]
    return bool(has_gap and eigenvalues[rank] < _MAX_NOISE_FRACTION * tail)


def _sketch_to_max_error(
    x: Array,
    group: Group,
    rule: TruncationRule,
    rng: Generator,
    get_squared_norm: Callable[[], float],
) -> TruncationStep:
    """Try wider and wider bases. A sketch rules out narrow ones, but only x accepts one."""
    assert rule.max_squared_error is not None
    unfoldings, limit = list_unfoldings(x, group), rule.max_squared_error
    negligible_error = _NEGLIGIBLE_ERROR_FRACTION * limit
    is_large = count_entries(x) >= _MIN_SKETCHED_ENTRIES
    # A limit that one Gram matrix cannot resolve makes the direct method three times as costly.
    is_strict = is_large and not is_limit_resolved(limit, get_squared_norm(), get_eps(x))
    for column_count in _TRIAL_COLUMN_COUNTS:
        if not is_sketch_cheaper(unfoldings, column_count, iterations=1 if is_strict else 3):
            break
        rank, squared_norm, start, step = column_count // 2, get_squared_norm(), None, None
        if is_large and (sketch := sketch_other_mode(x, group, rank, rng, _MIN_START_REDUCTION)):
            start = _find_start(sketch, rank, column_count, rng)
            sketch_error, projections = _project_sketch(sketch, start.basis, limit)
            # The errors of a group's modes overlap: their mean is a lower bound on the joint one.
            if _find_inner_subspace(projections, sketch_error / len(group), rule) is None:
                continue
            del sketch, projections
            if sketch_error <= negligible_error / 2:
                step = _project_and_measure(x, group, start.basis, squared_norm, limit)
        if step is None or step.squared_error > negligible_error:
            basis = find_dominant_range(
                unfoldings, rank, column_count, len(group) * squared_norm, _TRIAL_TOL, rng, start
            ).basis
            step = _project_and_measure(x, group, basis, squared_norm, limit)
        inner = _find_inner_subspace(
            list_unfoldings(step.projection, group), step.squared_error, rule
        )
        if inner is not None:
            return step if rule.oversample else _restrict_step(step, group, inner)
    return _truncate_directly(x, group, rule)


def _project_sketch(
    sketch: Unfoldings, basis: Array, max_squared_error: float
) -> tuple[float, Unfoldings]:
    """The squared error of `basis`, summed over the sketch's parts, and their projections."""
    squared_error, projections = 0.0, []
    for part, mode in sketch:
        squared_norm = compute_squared_norm(part)
        step = _project_and_measure(part, (mode,), basis, squared_norm, max_squared_error)
        squared_error += step.squared_error
        projections.append((step.projection, mode))
    return squared_error, projections


def _project_and_measure(
    x: Array, group: Group, basis: Array, squared_norm: float, max_squared_error: float
) -> TruncationStep:
    """The projection, with a bound on its squared error that is tight beside the limit."""
    projection, factors = project_groups(x, {group: basis}), list_per_mode({group: basis}, x.ndim)
    max_rounding_error = _NEGLIGIBLE_ERROR_FRACTION / 4 * max_squared_error
    errors = compute_projection_error(x, squared_norm, projection, factors, max_rounding_error)
    return TruncationStep(projection, basis, sum(errors))


def _find_inner_subspace(
    projections: Unfoldings, squared_error: float, rule: TruncationRule
) -> Subspace | None:
    """The fewest directions of a projection that keep the limit; None if it has too few columns.

    `squared_error` is that of the projection.
    """
    assert rule.max_squared_error is not None
    if squared_error >= rule.max_squared_error:
        return None
    inner_rule = TruncationRule(rule.rank, rule.max_squared_error - squared_error)
    subspace = find_leading_subspace(projections, inner_rule)
    (column_count, rank), eigenvalues = subspace.basis.shape, subspace.eigenvalues
    # The last columns of an iterated basis are inaccurate, so truncating among them keeps too many.
    if compute_sketch_size(rank) > column_count:
        return None
    # Once other modes take their part of the limit, this one needs more than `rank` directions.
    # The two modes of a matrix discard the same part of it.
    needs_more = (
        rule.oversample
        and projections[0][0].ndim > 2
        and column_count < rule.count_oversampled(rank)
        and squared_error > rule.max_squared_error / OVERSAMPLED_ERROR_DIVISOR
        and eigenvalues[-1] > _MIN_USEFUL_RATIO * eigenvalues[rank - 1]
    )
    return None if needs_more else subspace
