"""Ring fits of a tensor whose entries are all observed."""

import copy
import math
import operator
import time
from collections.abc import Callable, Sequence

from tenfold._data.dense import DenseData
from tenfold._decomposition.format import MaxError, MaxParams, Solution
from tenfold._decomposition.ring.annealing import (
    anneal_from_restarts,
    refine_state,
    run_until_converged,
)
from tenfold._decomposition.ring.bond_search import MAX_BOND_PRODUCT, BondSearch
from tenfold._decomposition.ring.initialization import compute_svd_cores
from tenfold._decomposition.ring.projected import ProjectedProblem
from tenfold._decomposition.ring.runner import SOLVED_ERROR
from tenfold._decomposition.ring.sensitivity_control import minimize_sensitivity, shrink_state
from tenfold._decomposition.ring.solver import RingSolver
from tenfold._decomposition.ring.targets import DenseTarget, State
from tenfold._decomposition.train.dense import DenseTrain
from tenfold._decomposition.tucker.format import TuckerFormat
from tenfold._models.ring import TensorRing
from tenfold._models.ring_balancing import balance_cores
from tenfold._models.ring_contraction import rotate_left
from tenfold._models.ring_ranks import (
    compute_bond_products,
    count_ring_params,
    validate_train_bonds,
)
from tenfold._models.tucker import Tucker
from tenfold._solver.context import SolverContext
from tenfold._solver.monitor import Monitor
from tenfold._solver.result import Status

# The multiplications that a bond search may spend on trials: a few seconds on a CPU.
DEFAULT_SEARCH_FLOPS = 1.5e11
# A ring with more than this many times the best train's squared error is not refined.
_MAX_REFINED_ERROR_RATIO = 1.5
# Under `max_params`, uniform bonds are also fitted if the search could afford this many sweeps.
_UNIFORM_SWEEP_COUNT = 500


def get_search_ranks(reference: Tucker) -> list[int]:
    """The ranks of each mode that a ring may need, from a Tucker model of about its accuracy."""
    pairs = zip(reference.shape, reference.rank, strict=True)
    return [min(size, 2 * rank + 4) for size, rank in pairs]


class DenseRing(RingSolver):
    """`reference` is a Tucker fit to the same constraint, which sizes a bond search."""

    def __init__(
        self,
        data: DenseData,
        context: SolverContext,
        method: str = "auto",
        max_sensitivity: float | None = None,
    ) -> None:
        self._data = normalized = data.normalize_scale()
        super().__init__(normalized, data.x, context, method, max_sensitivity)
        self._target = DenseTarget(normalized.x, data.shape, normalized.projection_squared_error)
        self._runner = self._create_runner(self._target)

    def fit_to_rank(self, bonds: Sequence[int], init: TensorRing | None) -> Solution[TensorRing]:
        runner, target = self._runner, self._target
        if not self._data.squared_norm:
            return self._create_zero_solution(bonds)
        if init is None and self._method == "auto" and self._max_sensitivity is None:
            # Bonds that can hold any tensor of this shape would only make sweeps slow.
            for start in range(len(bonds)):
                full = validate_train_bonds(target.entry_count, rotate_left(target.shape, start))
                if all(map(operator.le, full, rotate_left(bonds, start)[1:])):
                    solver = DenseTrain(self._data, self._generator, start)
                    return self._finalize_train(solver.fit_to_rank(full))
        self._check_memory(bonds)
        if init is None and self._max_sensitivity is None and self._is_too_slow(runner, bonds):
            train_bonds = validate_train_bonds(bonds[1:], target.shape)
            return self._finalize_train(
                DenseTrain(self._data, self._generator).fit_to_rank(train_bonds)
            )
        state = self._run_method(runner, bonds, self._convert_init(target, init, bonds))
        state = runner.best.select_state(state)
        is_annealing_unfinished = (
            self._method == "auto" and self._monitor.status is not Status.CONVERGED
        )
        if (is_annealing_unfinished or state.squared_error >= target.squared_norm) and (
            init is None or self._monitor.iterations
        ):
            # A random start, or a ring under a strong penalty, can be worse than one of rank 1.
            cores = compute_svd_cores(target.template, [1] * len(bonds), self._generator)
            fallback = shrink_state(runner, target.create_state(cores), runner.best.max_sensitivity)
            state = min(state, fallback, key=lambda state: state.squared_error)
        return self._finalize_state(runner, state)

    def fit_to_rtol(
        self, rtol: float, reference: Tucker | None, params_limit: int | None, search_flops: float
    ) -> Solution[TensorRing] | None:
        """The smallest ring found. With `params_limit`, None unless it has fewer parameters."""
        data, train = self._data, None
        if not data.squared_norm:
            return self._create_zero_solution([1] * len(data.shape))
        core_limit = data.get_max_squared_error(rtol, self._output_template)
        max_squared_error = core_limit + data.projection_squared_error
        if params_limit is None:
            # A ring that is open at one bond always meets `rtol`, and is the size to improve on.
            train_rtol = data.to_relative_error(core_limit) or rtol
            trains = self._fit_trains(lambda solver: solver.fit_to_rtol(train_rtol))
            train = min(trains, key=lambda train: (train.error > rtol, self._count_params(train)))
            params_limit = self._count_params(train)
        # Sweeps cannot distinguish smaller errors, so there the train is the result.
        can_sweep = rtol >= SOLVED_ERROR and self._runner.check_limits()
        if can_sweep and len(data.shape) > 2:
            projection = self._project_for_search(reference, MaxError(rtol))
            search = BondSearch(projection.runner, self._generator, search_flops)
            if state := search.find_within_error(max_squared_error, params_limit):
                unreduced = projection.expand_state(state)
                return self._reduce_sensitivity(projection, state, unreduced, rtol)
        if train is None:
            return None
        bonds = train.model.rank
        if not can_sweep or max(compute_bond_products(bonds)) > MAX_BOND_PRODUCT:
            return self._finalize_train(train)
        projection = ProjectedProblem.from_bonds(self._runner, bonds, self._generator)
        state = self._target.create_state(train.model.cores)
        return self._reduce_sensitivity(projection, projection.project_state(state), state, rtol)

    def fit_to_max_params(
        self, max_params: int, reference: Tucker | None, search_flops: float
    ) -> Solution[TensorRing]:
        data, runner = self._data, self._runner
        if not data.squared_norm:
            return self._create_zero_solution([1] * len(data.shape))
        initial_generator = copy.deepcopy(self._generator)
        trains = self._fit_trains(
            lambda solver: solver.fit_to_max_params(max_params, self._monitor)
        )
        train = min(trains, key=lambda train: train.squared_error)
        if len(data.shape) == 2 or train.error < SOLVED_ERROR or not runner.check_limits():
            return self._finalize_train(train)
        train_squared_error = train.squared_error + data.projection_squared_error
        projection = self._project_for_search(reference, MaxParams(max_params + 1))
        search = BondSearch(projection.runner, self._generator, search_flops)
        search_state = search.find_within_params(max_params)
        state = projection.expand_state(search_state)
        if state.squared_error <= _MAX_REFINED_ERROR_RATIO * train_squared_error:
            state = projection.expand_state(
                refine_state(projection.runner, search_state, self._tol)
            )
            state = run_until_converged(runner, state, [], self._tol)
        bonds = [math.isqrt(max_params // sum(data.shape))] * len(data.shape)
        is_affordable = _UNIFORM_SWEEP_COUNT * self._target.count_sweep_flops(bonds) < search_flops
        if is_affordable and bonds[0] > 1 and not runner.is_solved(state) and runner.check_limits():
            # The same fit as under `rank`: a ring that has grown can be in a worse local minimum.
            anneal_from_restarts(runner, bonds, self._tol, initial_generator)
        state = runner.best.select_state(state)
        if state.squared_error >= train_squared_error:
            return self._finalize_train(train)
        return self._finalize_state(runner, state)

    def correct_ring(self, ring: TensorRing, rtol: float | None) -> Solution[TensorRing]:
        return self._correct_ring(self._runner, ring, rtol)

    def _count_params(self, solution: Solution[TensorRing]) -> int:
        # The model of streamed data is still projected, so its own count is too low.
        return count_ring_params(solution.model.rank, self._data.shape)

    def _fit_trains(
        self, fit_train: Callable[[DenseTrain], Solution[TensorRing]]
    ) -> list[Solution[TensorRing]]:
        """A train that is open at each bond in turn, for as many bonds as `max_time` allows."""
        order, trains = len(self._data.shape), []
        for start in range(order if order > 2 else 1):
            start_time = time.perf_counter()
            trains.append(fit_train(DenseTrain(self._data, self._generator, start)))
            if time.perf_counter() - start_time > self._monitor.remaining_seconds:
                self._monitor.interrupt(Status.TIME_LIMIT)
                break
        return trains

    def _project_for_search(
        self, reference: Tucker | None, size: MaxError | MaxParams
    ) -> ProjectedProblem:
        if reference is None:
            monitor = Monitor(max_time=self._monitor.remaining_seconds / 4)
            context = SolverContext(monitor, self._generator)
            reference = TuckerFormat().fit_dense(self._data, size, context).model
        return ProjectedProblem(self._runner, get_search_ranks(reference), self._generator)

    def _reduce_sensitivity(
        self, projection: ProjectedProblem, state: State, fallback: State, rtol: float
    ) -> Solution[TensorRing]:
        """Lower the sensitivity of a projected `state` within `rtol`; an exact fit stays exact."""
        limit = self._data.get_max_squared_error(rtol, self._output_template)
        if not projection.runner.is_solved(state):
            limit += self._data.projection_squared_error
            state = minimize_sensitivity(projection.runner, state, limit)
        solution = self._finalize_state(self._runner, projection.expand_state(state))
        return solution if solution.error <= rtol else self._finalize_state(self._runner, fallback)

    def _finalize_train(self, train: Solution[TensorRing]) -> Solution[TensorRing]:
        """The train as a ring, balanced unless the rounding in that would show in its error."""
        cores = list(train.model.cores)
        if train.error > SOLVED_ERROR:
            sweep_count = 100 if self._monitor.status is Status.CONVERGED else 1
            cores = balance_cores(cores, self._data.shape, sweep_count)
        return self._create_solution(self._target, cores)
