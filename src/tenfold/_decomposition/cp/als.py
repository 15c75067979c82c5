"""The CP sweep: penalized alternating least squares (ALS) with momentum, over a batch of starts.

These functions are kernels: they read nothing back to the host and assign to no array.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import NamedTuple

from tenfold._backend import (
    Array,
    conj,
    get_cached_identity,
    get_eps,
    get_namespace,
    real,
    reshape,
    take,
    to_device_of,
)
from tenfold._decomposition.cp.targets import NormalEquations, Target
from tenfold._linalg.matrix import solve_definite
from tenfold._linalg.nnls import (
    clip_negative,
    multiply_normal_matrix,
    run_hals,
    solve_normal_equations,
)

# The momentum is age / (age + this). A smaller value crosses plateaus sooner and overshoots more.
_MOMENTUM_DELAY = 2.0
# An unconstrained update exceeds the least-squares step by this fraction, times the momentum.
# Above 0.3, the two accelerations together overshoot.
_OVERRELAXATION = 0.17
# The penalty on a vanishing component is at most this multiple of its curvature, so it can recover.
_MAX_SHRINKAGE = 10.0
# This many eps on the diagonal make a singular Gram matrix solvable, and limit an exact fit.
_RIDGE_EPS = 8.0
# Where components coincide, a Gram matrix's rounding errors reach 20 eps per component and can
# cancel a pivot. This many eps per component outweigh them.
_SAFE_RIDGE_EPS = 64.0
# More passes solve a non-negative subproblem more exactly; each costs five calls per component.
_HALS_PASS_COUNT = 2
# A component's prior variance is at least this fraction of its squared mean. With less, a nearly
# constant component could never leave the constant.
_MIN_RELATIVE_VARIANCE = 0.01
# The prior adds at most this fraction of an average slice's curvature. With more, a poor start
# collapses onto its mean.
_MAX_PRIOR_CURVATURE = 0.05
_TINY = 1e-30


@dataclass(frozen=True)
class Problem:
    """A target and its constraints. Modes of a group are adjacent, and the last is unshared."""

    target: Target
    groups: tuple[tuple[int, ...], ...]
    nonnegative_modes: frozenset[int] = frozenset()
    # If given, rows of the factors are shrunk toward their mean, as for this many noisy entries.
    observed_count: int | None = None
    # Whether the ridge suffices for any Gram matrix, which makes an exact fit less accurate.
    has_safe_ridge: bool = False


class State(NamedTuple):
    """Every array has a leading batch axis. The last factor carries the components' weights."""

    factors: tuple[Array, ...]
    previous_factors: tuple[Array, ...]
    # Sweeps since the momentum was reset.
    age: Array
    squared_error: Array
    squared_weights: Array


def create_state(
    problem: Problem, factors: Sequence[Array], squared_error: Array | None = None
) -> State:
    """Return a state without momentum; `squared_error` is computed unless it is given."""
    template, xp = problem.target.template, get_namespace(problem.target.template)
    # The factors may come from a search on the host.
    factors = [to_device_of(factor, template) for factor in factors]
    if squared_error is None:
        squared_error = compute_squared_errors(problem.target, factors)
    squared_error = to_device_of(squared_error, template)
    squared_weights = reduce(mul, (real(xp.vecdot(factor, factor)) for factor in factors))
    age = xp.zeros_like(squared_error)
    return State(tuple(factors), tuple(factors), age, squared_error, squared_weights)


def compute_squared_errors(target: Target, factors: Sequence[Array]) -> Array:
    """Return each start's squared error, by subtracting entries where the target allows it."""
    if target.can_subtract:
        return target.compute_squared_errors(factors)
    gram = reduce(mul, map(compute_gram, factors[1:]))
    return _expand_squared_error(next(target.iter_equations(factors)), gram, factors[0])


def select_starts(state: State, indices: Array) -> State:
    """Return the batch elements at `indices`."""
    factors, previous_factors, *statistics = state
    return State(
        tuple(take(factor, indices) for factor in factors),
        tuple(take(factor, indices) for factor in previous_factors),
        *(take(statistic, indices) for statistic in statistics),
    )


def normalize_state(state: State) -> State:
    """Move the column norms of all factors into the last one, which keeps their scales bounded."""
    xp = get_namespace(state.age)
    norms = [xp.sqrt(real(xp.vecdot(z, z)))[..., None] for z in state.factors[:-1]]
    divisors = [xp.where(norm > _TINY, norm, xp.ones_like(norm)) for norm in norms]
    divisors.append(1 / reduce(mul, divisors))
    factors, previous_factors = (
        tuple(factor / divisor for factor, divisor in zip(arrays, divisors, strict=True))
        for arrays in (state.factors, state.previous_factors)
    )
    return state._replace(factors=factors, previous_factors=previous_factors)


def compute_gram(factor: Array) -> Array:
    """Return the (batch, rank, rank) inner products of a factor's components."""
    return conj(factor) @ factor.mT


def run_sweep(
    problem: Problem, state: State, penalty: Array, exponent: float, subtract_entries: bool
) -> State:
    """Update each factor once, to lower error² + penalty · Σ_r (weight_r²)^exponent.

    With the other factors fixed, the penalty is majorized by a diagonal quadratic Q, so an update
    is Z = (H + μQ)⁻¹ F. `penalty` has one value per start. `subtract_entries` measures the error
    from the residual, at the cost of another pass, for errors too small for the Gram matrices.
    """
    xp, target = get_namespace(state.age), problem.target
    momentum = (state.age / (state.age + _MOMENTUM_DELAY))[:, None, None]
    relaxation = 1 + _OVERRELAXATION * momentum
    factors = _extrapolate_factors(problem, state, momentum)
    # No update reads the first mode's Gram matrix before it is replaced.
    grams = [None, *map(compute_gram, factors[1:])]
    slope = exponent * penalty[:, None]
    shrinkage = slope / (state.squared_weights ** (1 - exponent) + (slope / _MAX_SHRINKAGE + _TINY))
    identity = get_cached_identity(shrinkage.shape[1], shrinkage)
    ridge_eps = _SAFE_RIDGE_EPS * identity.shape[0] if problem.has_safe_ridge else _RIDGE_EPS
    relative_ridge = identity * (shrinkage + ridge_eps * target.eps)[:, None, :]
    absolute_ridge = identity * _TINY
    equation_iterator = target.iter_equations(factors)
    for group in problem.groups:
        mode = group[0]
        equations = _average_equations([next(equation_iterator) for _ in group])
        right_hand_side, slice_grams = equations
        gram: Array = reduce(mul, grams[:mode] + grams[mode + 1 :])
        ridge = gram * relative_ridge + absolute_ridge
        if problem.observed_count and target.shape[mode] > 1:
            mean, precision = _estimate_prior(
                factors[mode], gram, state.squared_error / problem.observed_count
            )
            ridge, right_hand_side = (
                ridge + identity * precision,
                right_hand_side + precision * mean,
            )
        matrix = gram + ridge if slice_grams is None else slice_grams + ridge[:, None, :, :]
        if mode in problem.nonnegative_modes:
            factor = run_hals(matrix, right_hand_side, factors[mode], _HALS_PASS_COUNT)
        elif slice_grams is None:
            factor = solve_definite(matrix, right_hand_side)
        else:
            factor = solve_normal_equations(matrix, right_hand_side)
        if len(group) > 1:
            # A factor that occurs m times has up to m times the curvature of one occurrence.
            factor = factors[mode] + (factor - factors[mode]) / len(group)
            # The dimension tree holds products with the group's previous factor.
            equation_iterator = target.iter_equations(factors, group[-1] + 1)
        elif mode not in problem.nonnegative_modes and group is not problem.groups[-1]:
            factor = factors[mode] + relaxation * (factor - factors[mode])
        factors[mode : group[-1] + 1] = [factor] * len(group)
        if group is not problem.groups[-1]:
            grams[mode : group[-1] + 1] = [compute_gram(factor)] * len(group)
    if subtract_entries and target.can_subtract:
        squared_error = target.compute_squared_errors(factors)
    else:
        squared_error = _expand_squared_error(equations, gram, factor)
    squared_weights = real(xp.linalg.diagonal(gram)) * real(xp.vecdot(factor, factor))
    penalty_change = xp.sum(squared_weights**exponent - state.squared_weights**exponent, axis=1)
    has_increased = squared_error + penalty * penalty_change > state.squared_error
    age = xp.where(has_increased, state.age / 2, state.age + 1)
    return State(tuple(factors), state.factors, age, squared_error, squared_weights)


def _extrapolate_factors(problem: Problem, state: State, momentum: Array) -> list[Array]:
    factors = []
    for group in problem.groups:
        factor = state.factors[group[0]]
        factor = factor + momentum * (factor - state.previous_factors[group[0]])
        is_nonnegative = group[0] in problem.nonnegative_modes
        factors += [clip_negative(factor) if is_nonnegative else factor] * len(group)
    return factors


def _estimate_prior(factor: Array, gram: Array, noise_variance: Array) -> tuple[Array, Array]:
    """Return each component's mean over the slices, and the noise variance over its variance."""
    xp = get_namespace(factor)
    mean = xp.mean(factor, axis=2, keepdims=True)
    variance = xp.mean(xp.abs(factor - mean) ** 2, axis=2, keepdims=True)
    variance = variance + _MIN_RELATIVE_VARIANCE * xp.abs(mean) ** 2 + _TINY
    max_precision = _MAX_PRIOR_CURVATURE * real(xp.linalg.diagonal(gram))[..., None]
    return mean, xp.minimum(noise_variance[:, None, None] / variance, max_precision)


def _average_equations(equations: Sequence[NormalEquations]) -> NormalEquations:
    if len(equations) == 1:
        return equations[0]
    right_hand_sides, slice_grams = zip(*equations, strict=True)
    return NormalEquations(
        reduce(add, right_hand_sides) / len(equations),
        None if slice_grams[0] is None else reduce(add, slice_grams) / len(equations),
    )


def _expand_squared_error(equations: NormalEquations, gram: Array, factor: Array) -> Array:
    """Return 1 − 2 Re⟨Z, F⟩ + ⟨Z, H Z⟩, whose rounding error is of the order of eps."""
    xp, shape = get_namespace(factor), (factor.shape[0], -1)
    matrix = gram if equations.slice_grams is None else equations.slice_grams
    difference = multiply_normal_matrix(matrix, factor) - 2 * equations.right_hand_side
    expansion = 1 + real(xp.vecdot(reshape(factor, shape), reshape(difference, shape)))
    # A value that rounds to 0 must not pass for an exact fit.
    return xp.abs(expansion) + get_eps(factor)
