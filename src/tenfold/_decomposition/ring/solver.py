"""What dense and incomplete ring fits share: the start, the choice of method, and the result."""

from collections.abc import Sequence

from tenfold import _backend as backend
from tenfold._backend import Array, to_contiguous
from tenfold._data.scaling import DataScale
from tenfold._decomposition.format import Solution
from tenfold._decomposition.ring import annealing, sensitivity_control
from tenfold._decomposition.ring.initialization import resize_bonds
from tenfold._decomposition.ring.runner import BestState, SweepRunner
from tenfold._decomposition.ring.targets import State, Target
from tenfold._linalg.matrix import ldexp
from tenfold._linalg.rounding import compute_max_squared_error
from tenfold._models.ring import TensorRing
from tenfold._models.ring_balancing import balance_cores
from tenfold._models.ring_contraction import rotate_left
from tenfold._models.ring_ranks import compute_bond_products
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Status
from tenfold._utils.memory import check_memory_available

METHODS = ("auto", "als", "ssc", "ssm")
# The final balancing ends after this many sweeps, or one that lowers the sensitivity by less than
# this fraction. Each costs about as much as a sweep of the fit.
_BALANCING_SWEEP_COUNT, _BALANCING_TOL = 20, 5e-3
# Bytes that a sweep holds per entry of its largest normal matrix.
_SWEEP_BYTES_PER_ENTRY = 80
# A ring is corrected if rounding to its dtype raises the error by more than this fraction, plus
# this many eps; then this many sweeps remove the terms that cancel.
_MAX_ROUNDING_FRACTION, _MAX_ROUNDING_EPS, _ROUNDING_CORRECTION_SWEEP_COUNT = 0.001, 3.0, 3


class RingSolver:
    """Rings are fitted in double precision, since their normal equations are ill-conditioned.

    `scale` has the solver's coordinates, and `output_template` the dtype of the returned model.
    """

    def __init__(
        self,
        scale: DataScale,
        output_template: Array,
        context: SolverContext,
        method: str = "auto",
        max_sensitivity: float | None = None,
    ) -> None:
        self._scale, self._output_template, self._method = scale, output_template, method
        self._monitor, self._generator = context.monitor, context.generator
        self._max_sensitivity = max_sensitivity and scale.to_data_sensitivity(
            float(max_sensitivity), -1
        )
        default_tol = annealing.DEFAULT_TOL if method == "auto" else sensitivity_control.DEFAULT_TOL
        self._tol = default_tol if context.tol is None else context.tol

    def _create_runner(self, target: Target, is_search: bool = False) -> SweepRunner:
        def to_model(cores: Sequence[Array]) -> TensorRing:
            ring = self._scale.to_data_coordinates(_create_ring(cores))
            return ring.to(dtype=self._output_template.dtype)

        best = BestState()
        if self._max_sensitivity is not None and self._method != "ssc":
            best.max_sensitivity = self._max_sensitivity
        eps, to_sensitivity = (
            backend.get_eps(self._output_template),
            self._scale.to_data_sensitivity,
        )
        return SweepRunner(target, self._monitor, to_model, to_sensitivity, eps, is_search, best)

    def _check_memory(self, bonds: Sequence[int]) -> None:
        check_memory_available(
            f"fitting a ring of rank {tuple(bonds)}",
            _SWEEP_BYTES_PER_ENTRY * max(compute_bond_products(bonds)) ** 2,
            backend.is_on_accelerator(self._output_template),
        )

    def _is_too_slow(self, runner: SweepRunner, bonds: Sequence[int]) -> bool:
        """Whether the factorisations of one sweep alone exceed `max_time`. Sets the status."""
        flops = sum(2.0 * product**3 for product in compute_bond_products(bonds))
        if is_too_slow := runner.estimate_seconds(flops) > self._monitor.remaining_seconds:
            self._monitor.interrupt(Status.TIME_LIMIT)
        return is_too_slow

    def _convert_init(
        self, target: Target, init: TensorRing | None, bonds: Sequence[int]
    ) -> State | None:
        if init is None:
            return None
        cores = self._scale.to_solver_coordinates("init", init, target.template).cores
        if init.rank != tuple(bonds):
            cores = resize_bonds(cores, bonds, target.sizes, self._generator)
        state = target.create_state(cores)
        # A zero ring is a stationary point, which no sweep would leave.
        return state if state.squared_norm > 0 else None

    def _run_method(self, runner: SweepRunner, bonds: Sequence[int], init: State | None) -> State:
        if self._method == "auto":
            return self._enforce_bound(
                runner,
                annealing.anneal_from_restarts(runner, bonds, self._tol, self._generator)
                if init is None
                else annealing.refine_state(runner, init, self._tol),
            )
        state = init or runner.target.draw_random_state(bonds, self._generator)
        bound, tol = self._max_sensitivity, self._tol
        if self._method == "als":
            return sensitivity_control.run_until_plateau(runner, state, tol)
        if self._method == "ssc":
            return sensitivity_control.fit_with_correction(runner, state, bound, tol)
        return sensitivity_control.fit_with_bound(runner, state, bound, tol, init is None)

    def _enforce_bound(self, runner: SweepRunner, state: State) -> State:
        bound = self._max_sensitivity
        if bound is None:
            return state
        state = sensitivity_control.balance_state(runner, state, 100)
        if state.sensitivity <= bound:
            return state
        return sensitivity_control.fit_with_bound(runner, state, bound, self._tol, is_random=False)

    def _correct_ring(
        self, runner: SweepRunner, ring: TensorRing, rtol: float | None
    ) -> Solution[TensorRing]:
        target = runner.target
        cores = self._scale.to_solver_coordinates("ring", ring, target.template).cores
        if not target.squared_norm:
            return self._create_zero_solution(ring.rank)
        state = target.create_state(cores)
        initial_error = runner.compute_error(state)
        max_error = initial_error if rtol is None else rtol
        # The margin keeps the bound through rounding, in balancing and to the returned dtype.
        limit = compute_max_squared_error(max_error, target.squared_norm, self._output_template)
        corrected = sensitivity_control.minimize_sensitivity(runner, state, limit)
        solution = self._finalize_state(runner, corrected)
        if solution.error <= max_error:
            return solution
        if initial_error > max_error:
            raise ValueError(
                f"rtol={rtol!r} is below the ring's error of {initial_error:.4g}; "
                f"the least that sweeps reached at this rank is {solution.error:.4g}"
            )
        return self._finalize_state(runner, state)

    def _create_zero_solution(self, bonds: Sequence[int]) -> Solution[TensorRing]:
        shapes = zip(bonds, self._scale.shape, rotate_left(bonds, 1), strict=True)
        cores = [backend.create_zeros(shape, self._output_template) for shape in shapes]
        return Solution(_create_ring(cores), 0.0, DataScale(self._scale.shape, 0.0, 0))

    def _finalize_state(self, runner: SweepRunner, state: State) -> Solution[TensorRing]:
        """Balance the state, except after plain ALS, and correct it if its dtype cannot hold it."""
        target, cores = runner.target, state.cores
        if self._method != "als":
            sweep_count = _BALANCING_SWEEP_COUNT if self._monitor.remaining_seconds else 1
            cores = tuple(balance_cores(cores, target.sizes, sweep_count, _BALANCING_TOL))
        solution = self._create_solution(target, cores)
        max_error = (1 + _MAX_ROUNDING_FRACTION) * runner.compute_error(state)
        is_single = backend.is_single(self._output_template)
        if not is_single or solution.error <= max_error + _MAX_ROUNDING_EPS * runner.output_eps:
            return solution
        state = sensitivity_control.balance_state(runner, state)
        max_squared_error = state.squared_error + runner.output_eps**2 * target.squared_norm
        state = sensitivity_control.run_correction(
            runner, state, max_squared_error, _ROUNDING_CORRECTION_SWEEP_COUNT
        )
        corrected = self._create_solution(target, balance_cores(state.cores, target.sizes))
        return min(solution, corrected, key=lambda solution: solution.squared_error)

    def _create_solution(self, target: Target, cores: Sequence[Array]) -> Solution[TensorRing]:
        """The ring, with the error of its rounded cores when multiplied out in their own dtype."""
        ring = _create_ring(cores)
        # Only this part of the conversion to the data's coordinates changes any mantissa.
        exponent = self._scale.exponent % ring.ndim
        rounded = ring.scale_by_power_of_two(exponent).to(dtype=self._output_template.dtype)
        first, *others = rounded.cores
        squared_error = target.compute_squared_error([ldexp(first, -exponent), *others])
        # A sampled target counts its errors at the scale of the full tensor.
        weight = (self._scale.squared_norm + target.projection_squared_error) / target.squared_norm
        return Solution(ring, weight * squared_error - target.projection_squared_error, self._scale)


def _create_ring(cores: Sequence[Array]) -> TensorRing:
    return TensorRing.from_validated_arrays([to_contiguous(core) for core in cores])
