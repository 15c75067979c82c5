"""Choosing a ring's bonds for an error or a size, by growing and trimming a warm start."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tenfold._backend import Generator
from tenfold._decomposition.ring.annealing import (
    FINAL_STRENGTH,
    create_schedule,
    run_penalty_schedule,
)
from tenfold._decomposition.ring.descent import get_max_batch_size
from tenfold._decomposition.ring.initialization import compute_svd_cores, resize_bonds
from tenfold._decomposition.ring.runner import BestState, SweepRunner
from tenfold._decomposition.ring.targets import State
from tenfold._models.ring import pad_core
from tenfold._models.ring_contraction import rotate_left
from tenfold._models.ring_ranks import compute_bond_products, count_ring_params

type Bonds = tuple[int, ...]

# The largest R_n·R_n+1 that the search tries; a sweep costs its cube.
MAX_BOND_PRODUCT = 900
# A growth step raises a bond by this fraction. Larger steps are fewer, and overshoot more.
_GROWTH_FRACTION = 0.35
# Penalty strengths for a ring after growth, after an exchange, from a random start, and at its
# final bonds. Longer schedules compare bonds more reliably, and fewer of them are affordable.
_GROWTH_SCHEDULE = create_schedule(0.03, 0.02, 4)
_EXCHANGE_SCHEDULE = create_schedule(0.2, 0.01, 14)
_RANDOM_START_SCHEDULE = create_schedule(1.0, 0.01, 40)
_FINAL_SCHEDULE = create_schedule(0.02, FINAL_STRENGTH, 40)
# At the end, this many smaller rings whose trials came within this factor of the error get a long
# schedule, if they fit in one batch. More find smaller rings, and are affordable less often.
_RETRY_COUNT, _MAX_RETRIED_ERROR_RATIO = 5, 2.5
_RETRY_SCHEDULE = create_schedule(1.0, FINAL_STRENGTH, 120)
# The expected ratio of the error after growth to the error after the final schedule.
_GROWTH_ERROR_RATIO = 1.04
# On white noise, a parameter removes the squared error of up to this many entries. Removing most of
# such a residual takes about one parameter per entry, so a search that is this factor above its
# squared error is abandoned, once it has used this many multiplications.
_MAX_NOISE_GAIN, _MIN_ABANDONED_ERROR_RATIO, _MIN_ABANDONED_FLOPS = 4.0, 10.0, 3e9
# Rounds of local search over the proportions of the bonds.
_EXCHANGE_ROUND_COUNT = 4
# The call overhead of a core's update, in multiplications.
_UPDATE_OVERHEAD_FLOPS = 3e6


def _replace_bond(bonds: Bonds, n: int, bond: int) -> Bonds:
    return (*bonds[:n], bond, *bonds[n + 1 :])


class BondSearch:
    """Moves a ring between choices of bonds, under a penalty that keeps its sensitivity low.

    `max_flops` limits the multiplications spent on optional trials.
    """

    def __init__(self, runner: SweepRunner, generator: Generator, max_flops: float) -> None:
        self._runner, self._target, self._generator = runner, runner.target, generator
        self._remaining_flops = self._max_flops = max_flops
        # −Δlog error² / Δlog size, averaged over the growth steps.
        self._error_slope = 1.0
        self._min_squared_errors: dict[Bonds, float] = {}

    def find_within_error(self, max_squared_error: float, params_limit: int) -> State | None:
        """The smallest ring found within `max_squared_error`, if below `params_limit`."""
        state = self._search_within_error(max_squared_error, params_limit)
        if state is not None and self._runner.is_solved(state):
            return state
        params_limit = self._count_params(state.bonds) if state else params_limit
        return self._retry_near_misses(max_squared_error, params_limit) or state

    def _search_within_error(self, max_squared_error: float, params_limit: int) -> State | None:
        growth_squared_error = _GROWTH_ERROR_RATIO**2 * max_squared_error
        state = self._grow_bonds(
            lambda state: state.squared_error <= growth_squared_error,
            int(1.5 * params_limit),
            _MIN_ABANDONED_ERROR_RATIO * max_squared_error,
        )
        if state.squared_error > 2 * growth_squared_error:
            return None
        size_ratio = (state.squared_error / growth_squared_error) ** (1 / self._error_slope)
        size = int(self._count_params(state.bonds) * max(size_ratio, 0.75))
        state = self._exchange_bonds(state, size, is_size_fixed=False)
        (state,) = self._run_trials(state, [state.bonds], _FINAL_SCHEDULE)
        while state.squared_error > max_squared_error:
            larger = self._adjust_one_bond(state, state.squared_error / max_squared_error, +1)
            if larger is None or self._count_params(state.bonds) >= params_limit:
                return None
            state = larger
        while smaller := self._adjust_one_bond(
            state, state.squared_error / max_squared_error, -1, max_squared_error
        ):
            state = smaller
        return state if self._count_params(state.bonds) < params_limit else None

    def _retry_near_misses(self, max_squared_error: float, params_limit: int) -> State | None:
        """The smallest success among the closest failed bonds, from random starts in one batch.

        Short trials misjudge smooth data, on which sweeps converge slowly.
        """
        errors = self._min_squared_errors
        options = [
            bonds
            for bonds in sorted(errors, key=errors.__getitem__)
            if self._count_params(bonds) < params_limit
            and errors[bonds] <= _MAX_RETRIED_ERROR_RATIO**2 * max_squared_error
        ][:_RETRY_COUNT]
        if not options or not self._check_trial_limits():
            return None
        if get_max_batch_size(self._runner, _get_padded_bonds(options)) < _RETRY_COUNT:
            return None
        trials = self._run_trials(None, options, _RETRY_SCHEDULE)
        successes = (trial for trial in trials if trial.squared_error <= max_squared_error)
        return min(successes, key=lambda trial: self._count_params(trial.bonds), default=None)

    def find_within_params(self, max_params: int) -> State:
        """The most accurate ring found with at most `max_params` parameters."""
        state = self._grow_bonds(self._runner.is_solved, max_params)
        if self._runner.is_solved(state):
            return state
        return self._exchange_bonds(state, max_params, is_size_fixed=True)

    def _check_trial_limits(self) -> bool:
        return self._remaining_flops > 0 and self._runner.check_limits()

    def _count_params(self, bonds: Sequence[int]) -> int:
        return count_ring_params(bonds, self._target.sizes)

    def _is_admissible(self, bonds: Bonds, max_params: float = math.inf) -> bool:
        """Whether the ring is affordable, and no bond exceeds the rank of its two cores."""
        shape, order = self._target.shape, len(bonds)
        return (
            self._count_params(bonds) <= max_params
            and max(compute_bond_products(bonds)) <= MAX_BOND_PRODUCT
            and all(
                1 <= bonds[n] <= min(bonds[n - 1] * shape[n - 1], shape[n] * bonds[(n + 1) % order])
                for n in range(order)
            )
        )

    def _run_trials(
        self, state: State | None, options: Sequence[Bonds], strengths: Sequence[float]
    ) -> Iterator[State]:
        """`state`, or a random one, after `strengths` at each of `options`, until a limit.

        Zero padding changes neither a ring nor its sensitivity, and sweeps keep it zero. So small
        rings of different bonds run as one batch.
        """
        # A padded ring may exceed the parameter limit, so it must not become the best state.
        target, runner = self._target, replace(self._runner, best=BestState())
        batch_size = get_max_batch_size(self._runner, _get_padded_bonds(options))
        for index, batch in enumerate(itertools.batched(options, batch_size)):
            if index and not self._runner.check_limits():
                return
            shapes = [
                list(zip(bonds, rotate_left(bonds, 1), strict=True))
                for bonds in (*batch, _get_padded_bonds(batch))
            ]
            states = []
            for bonds in batch:
                self._remaining_flops -= len(strengths) * (
                    target.count_sweep_flops(bonds) + _UPDATE_OVERHEAD_FLOPS * len(bonds)
                )
                start = state or target.draw_random_state(bonds, self._generator)
                if bonds != start.bonds:
                    cores = resize_bonds(start.cores, bonds, target.sizes, self._generator)
                    start = target.create_state(cores)
                states.append(_pad_state(start, shapes[-1]))
            states = run_penalty_schedule(runner, states, strengths)
            for trial in map(_crop_state, states, shapes):
                self._runner.update_best_state(trial)
                previous_error = self._min_squared_errors.get(trial.bonds, math.inf)
                self._min_squared_errors[trial.bonds] = min(trial.squared_error, previous_error)
                yield trial

    def _compute_error_slope(self, state: State, previous: State) -> float:
        """−Δlog error² / Δlog size."""
        growth = math.log(self._count_params(state.bonds) / self._count_params(previous.bonds))
        return math.log(previous.squared_error / max(state.squared_error, 1e-300)) / growth

    def _is_fitting_noise(self, state: State, previous: State) -> bool:
        """Whether the parameters added since `previous` gained no more than they would on noise."""
        added_count = self._count_params(state.bonds) - self._count_params(previous.bonds)
        decrease = 1 - state.squared_error / previous.squared_error
        return decrease * math.prod(self._target.sizes) < _MAX_NOISE_GAIN * added_count

    def _grow_bonds(
        self,
        is_sufficient: Callable[[State], bool],
        max_params: int,
        abandoned_squared_error: float = math.inf,
    ) -> State:
        """Growth ends early if only noise is left, and more than `abandoned_squared_error`."""
        ones = (1,) * len(self._target.shape)
        state = self._target.create_state(
            compute_svd_cores(self._target.template, ones, self._generator)
        )
        while not is_sufficient(state) and self._check_trial_limits():
            bonds = state.bonds
            options = [
                self._limit_bond(bonds, n, bond + math.ceil(_GROWTH_FRACTION * bond), max_params)
                for n, bond in enumerate(bonds)
            ]
            if not (options := [option for option in options if option != bonds]):
                break
            trials = list(self._run_trials(state, options, _GROWTH_SCHEDULE))
            slopes = {trial.bonds: self._compute_error_slope(trial, state) for trial in trials}
            best, *others = sorted(trials, key=lambda trial: -slopes[trial.bonds])
            # A long ring would need too many steps of one bond, so several bonds grow at once.
            chosen = best.bonds
            for trial in others[: len(bonds) // 2 - 1]:
                combined = tuple(map(max, chosen, trial.bonds))
                is_competitive = slopes[trial.bonds] > 0.5 * slopes[best.bonds]
                if is_competitive and not is_sufficient(best):
                    chosen = combined if self._is_admissible(combined, max_params) else chosen
            previous, (state,) = state, self._run_trials(best, [chosen], _GROWTH_SCHEDULE)
            slope = self._compute_error_slope(state, previous)
            self._error_slope = max(0.5 * (self._error_slope + slope), 0.02)
            if (
                self._remaining_flops < self._max_flops - _MIN_ABANDONED_FLOPS
                and state.squared_error > abandoned_squared_error
                and self._is_fitting_noise(state, previous)
            ):
                break
        return state

    def _limit_bond(self, bonds: Bonds, n: int, requested_bond: int, max_params: int) -> Bonds:
        """`bonds` with the largest admissible bond n up to `requested_bond`, or unchanged."""
        options = (_replace_bond(bonds, n, bond) for bond in range(requested_bond, 0, -1))
        return next(
            (option for option in options if self._is_admissible(option, max_params)), bonds
        )

    def _find_uniform_bonds(self, max_params: int) -> Bonds:
        bonds, previous = (1,) * len(self._target.shape), None
        while bonds != previous:
            previous = bonds
            for n in range(len(bonds)):
                bonds = self._limit_bond(bonds, n, bonds[n] + 1, max_params)
        return bonds

    def _iter_exchanges(self, bonds: Bonds, size: int) -> Iterator[Bonds]:
        """Bonds of about `size` parameters: one changes, and an adjacent one compensates."""
        order = len(bonds)
        for n, bond in enumerate(bonds):
            # The larger adjacent bond can be adjusted more finely.
            adjacent = max((n - 1) % order, (n + 1) % order, key=bonds.__getitem__)
            for step in (0, max(1, bond // 4), -max(1, bond // 4)):
                changed = _replace_bond(bonds, n, bond + step)
                option = self._limit_bond(changed, adjacent, 3 * bonds[adjacent], size)
                if self._is_admissible(option, size):
                    yield option

    def _exchange_bonds(self, state: State, size: int, is_size_fixed: bool) -> State:
        """The best proportions of the bonds at about `size` parameters, by local search."""

        def compute_cost(state: State) -> float:
            size_cost = self._error_slope * math.log(self._count_params(state.bonds))
            return math.log(max(state.squared_error, 1e-300)) + (not is_size_fixed) * size_cost

        def should_continue() -> bool:
            return not self._runner.is_solved(state) and self._check_trial_limits()

        (state,) = self._run_trials(state, [state.bonds], _EXCHANGE_SCHEDULE)
        # Growth is greedy, and can end far from any path back to uniform bonds.
        uniform_bonds = self._find_uniform_bonds(size)
        visited = {state.bonds, uniform_bonds}
        if uniform_bonds != state.bonds and should_continue():
            trials = self._run_trials(None, [uniform_bonds], _RANDOM_START_SCHEDULE)
            state = min(state, *trials, key=compute_cost)
        for _ in range(_EXCHANGE_ROUND_COUNT):
            center, exchanges = state, dict.fromkeys(self._iter_exchanges(state.bonds, size))
            options = [option for option in exchanges if option not in visited]
            visited.update(options)
            if options and should_continue():
                for trial in self._run_trials(center, options, _EXCHANGE_SCHEDULE):
                    state = min(state, trial, key=compute_cost)
                    if not should_continue():
                        break
            if state is center:
                break
        return state

    def _adjust_one_bond(
        self, state: State, error_ratio: float, direction: int, max_squared_error: float = math.inf
    ) -> State | None:
        """The ring with one bond changed so that error² is divided by about `error_ratio`."""
        bonds, size = state.bonds, self._count_params(state.bonds)
        expected_size = size * max(error_ratio ** (1 / self._error_slope), 0.7)
        options = []
        for n, bond in enumerate(bonds):
            step_size = self._count_params(_replace_bond(bonds, n, bond + 1)) - size
            step_count = max(1, min(int(abs(expected_size - size) / step_size), bond // 3))
            option = _replace_bond(bonds, n, bond + direction * step_count)
            # A ring far below the expected size cannot succeed, unless this one is much too large.
            is_too_small = self._count_params(option) < 0.93 * expected_size and error_ratio > 0.5
            if self._is_admissible(option) and not (direction < 0 and is_too_small):
                options.append(option)
        options.sort(key=lambda option: abs(self._count_params(option) - expected_size))
        for option in options:
            if not (self._check_trial_limits() if direction < 0 else self._runner.check_limits()):
                break
            (trial,) = self._run_trials(state, [option], _FINAL_SCHEDULE)
            if trial.squared_error <= max_squared_error:
                return trial
        return None


def _get_padded_bonds(options: Sequence[Bonds]) -> Bonds:
    return tuple(map(max, zip(*options, strict=True)))


def _pad_state(state: State, core_bonds: Sequence[tuple[int, int]]) -> State:
    if state.bonds == tuple(left for left, _ in core_bonds):
        return state
    pairs = zip(state.cores, core_bonds, strict=True)
    return state._replace(cores=tuple(pad_core(core, *bonds) for core, bonds in pairs))


def _crop_state(state: State, core_bonds: Sequence[tuple[int, int]]) -> State:
    pairs = zip(state.cores, core_bonds, strict=True)
    return state._replace(cores=tuple(core[:left, :, :right] for core, (left, right) in pairs))
