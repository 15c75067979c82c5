"""Leaving a local minimum by exchanging a redundant component for one from the residual.

Where components have nearly disjoint supports, two of them often share one term of the data while
another term has none. No sweep moves a component there, and a restart repeats the fault elsewhere.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import mul

import numpy as np

from tenfold._backend import (
    Array,
    Generator,
    HostArray,
    conj,
    create_zeros,
    get_namespace,
    reshape,
    to_host,
)
from tenfold._decomposition.cp.als import Problem, State, compute_gram, create_state, run_sweep
from tenfold._decomposition.cp.initialization import draw_random_factors
from tenfold._decomposition.cp.runner import Schedule, SweepRunner, compute_exact_threshold
from tenfold._decomposition.cp.targets import MappedFactors, NormalEquations, Target
from tenfold._linalg.nnls import multiply_normal_matrix
from tenfold._solver.monitor import Monitor
from tenfold._solver.result import Status

# Rank-1 fits of the residual from at most this many random starts, for this many sweeps. More find
# a weaker term, and each sweep costs about as much as one of a single start of the whole model.
_MAX_CANDIDATE_COUNT, _CANDIDATE_SWEEP_COUNT = 6, 4
# A term of the residual must be this many times as large as one that a fit of noise would find.
_MIN_NOISE_RATIO = 3.0
# An exchange is abandoned unless it has lowered the error after this many sweeps.
_TRIAL_SWEEP_COUNT = 8
# This value on the unit diagonal of a Gram matrix makes it invertible where components coincide.
_RIDGE = 1e-10


class _ResidualTarget:
    """A target less one start's model, for a batch of rank-1 fits; it serves `run_sweep` alone."""

    can_subtract = False

    def __init__(self, target: Target, factors: Sequence[Array]) -> None:
        self._target, self._factors = target, factors
        self.shape, self.template, self.eps = target.shape, target.template, target.eps

    def iter_equations(
        self, factors: Sequence[Array], first_mode: int = 0
    ) -> Iterator[NormalEquations]:
        xp, fixed, rank = get_namespace(self.template), self._factors, self._factors[0].shape[1]
        joint = MappedFactors(
            factors, lambda mode, z: xp.concat([fixed[mode], z[None, :, 0, :]], axis=1)
        )
        equations = self._target.iter_equations(joint, first_mode)
        for mode, (products, slice_grams) in enumerate(equations, first_mode):
            if slice_grams is None:
                others = (k for k in range(len(fixed)) if k != mode)
                coupling = reduce(
                    mul, (conj(factors[k][None, :, 0, :]) @ fixed[k].mT for k in others)
                )
            else:
                coupling = slice_grams[:, :, rank:, :rank]
                diagonal = xp.linalg.diagonal(slice_grams)[0, :, rank:]
                slice_grams = diagonal.mT[:, :, None, None]
            residual = products[:, rank:, :] - multiply_normal_matrix(coupling, fixed[mode])
            yield NormalEquations(reshape(residual, factors[mode].shape), slice_grams)


def exchange_components(
    runner: SweepRunner,
    problem: Problem,
    state: State,
    schedule: Schedule,
    noise_fraction: float,
    generator: Generator,
) -> State:
    """Return one start's `state` after as many exchanges as lower its error.

    A component that is fitted to noise explains about `noise_fraction` of the squared error.
    """
    xp, rank = get_namespace(state.age), state.squared_weights.shape[1]
    goal = max(schedule.target_squared_error, compute_exact_threshold(problem))
    schedule = replace(schedule, initial_strengths=None)
    for _ in range(rank if rank > 1 else 0):
        squared_error = float(state.squared_error[0])
        if not squared_error > goal or runner.monitor.status is not Status.CONVERGED:
            break
        losses = _estimate_removal_losses(state.factors)
        index = int(losses.argmin())
        min_fraction = max(_MIN_NOISE_RATIO * noise_fraction, 2 * schedule.tol)
        min_gain = max(losses[index], min_fraction * squared_error)
        if min_gain > squared_error:
            break
        term, gain = _fit_residual(problem, state, generator, runner.monitor)
        if not gain > min_gain:
            break
        factors = [
            xp.concat([z[:, :index, :], new, z[:, index + 1 :, :]], axis=1)
            for z, new in zip(state.factors, term, strict=True)
        ]
        trial = create_state(problem, factors)
        trial = runner.run(problem, trial, replace(schedule, max_sweep_count=_TRIAL_SWEEP_COUNT))
        if not float(trial.squared_error[0]) < squared_error:
            break
        state = runner.run(problem, trial, schedule)
    return state


def _estimate_removal_losses(factors: Sequence[Array]) -> HostArray:
    """Return the rise of the squared error without each component, once one factor is refitted."""
    grams = to_host(get_namespace(factors[0]).concat(list(map(compute_gram, factors))))
    norms = np.sqrt(np.linalg.diagonal(grams).real)
    divisors = np.where(norms > 0, norms, 1.0)
    cosines = grams / divisors[:, :, None] / divisors[:, None, :]
    matrices = [np.delete(cosines, mode, axis=0).prod(axis=0) for mode in range(len(factors))]
    inverses = np.linalg.inv(matrices + _RIDGE * np.eye(norms.shape[1]))
    return norms.prod(axis=0) ** 2 / np.linalg.diagonal(inverses).real.max(axis=0)


def _fit_residual(
    problem: Problem, state: State, generator: Generator, monitor: Monitor
) -> tuple[list[Array], float]:
    """Return the best rank-1 term found in the residual, and the squared error that it explains."""
    residual: Target = _ResidualTarget(problem.target, state.factors)  # type: ignore[assignment]
    problem = replace(problem, target=residual, observed_count=None)
    count = min(_MAX_CANDIDATE_COUNT, state.squared_weights.shape[1])
    zeros = create_zeros((count,), state.age)
    terms = draw_random_factors(problem, 1, count, generator)
    for _ in range(_CANDIDATE_SWEEP_COUNT):
        if not monitor.remaining_seconds:
            return terms, 0.0
        result = run_sweep(problem, create_state(problem, terms, zeros), zeros, 0.5, False)
        terms = list(result.factors)
    gains = np.nan_to_num(to_host(result.squared_weights)[:, 0])
    best = int(gains.argmax())
    return [z[best : best + 1, :, :] for z in terms], float(gains[best])
