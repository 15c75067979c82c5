"""One target of a CP fit, from a size constraint to a `Solution`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray
from tenfold._data.scaling import DataScale
from tenfold._decomposition.cp.als import State, compute_squared_errors, create_state
from tenfold._decomposition.cp.layout import ModeLayout
from tenfold._decomposition.cp.rank_search import compute_max_rank, search_rank
from tenfold._decomposition.cp.runner import SweepRunner
from tenfold._decomposition.cp.sensitivity_control import bound_sensitivity, reduce_sensitivity
from tenfold._decomposition.cp.solver import CPSolver
from tenfold._decomposition.cp.targets import Target
from tenfold._decomposition.format import Solution
from tenfold._linalg.matrix import compute_max_magnitude
from tenfold._linalg.nnls import clip_negative
from tenfold._linalg.rounding import compute_max_squared_error
from tenfold._models.cp import CP, compute_sensitivity_coefficient
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Status

# A sweep's own squared error is reported if it is this many times its rounding error, which saves
# a pass over the data.
_MIN_ERROR_RESOLUTION = 1e5


class CPFitter:
    """Fits one target, and converts between its states and models in the coordinates of `scale`.

    `template` has the dtype in which the model is returned.
    """

    def __init__(
        self,
        target: Target,
        layout: ModeLayout,
        scale: DataScale,
        template: Array,
        context: SolverContext,
        start_count: int | None,
    ) -> None:
        self._layout, self._scale, self._template = layout, scale, template
        self._target, self._monitor = target, context.monitor
        self.problem = layout.create_problem(target)
        runner = SweepRunner(context.monitor, self._record_sweep)
        self.solver = CPSolver(runner, context.generator, context.tol, start_count)
        self._exponent = 1 - 1 / len(scale.shape)
        # The sensitivity in the data's units, divided by a state's size.
        self._sensitivity_unit = scale.to_data_sensitivity(
            compute_sensitivity_coefficient(scale.shape, layout.shared)
            * target.norm ** (2 * self._exponent)
        )

    def _record_sweep(
        self,
        get_factors: Callable[[], Sequence[Array]],
        squared_error: float,
        squared_weights: HostArray,
    ) -> None:
        def build_model() -> CP:
            model = self._scale.to_data_coordinates(self.to_model(get_factors()))
            return model.to(dtype=self._template.dtype)

        sensitivity = self._sensitivity_unit * float((squared_weights**self._exponent).sum())
        self._monitor.record(build_model, error=math.sqrt(squared_error), sensitivity=sensitivity)

    def to_model(self, factors: Sequence[Array]) -> CP:
        """Return the normalized model of one start, in the coordinates of `scale`."""
        factors = [backend.to_device_of(factor, self._target.template) for factor in factors]
        return self._layout.to_model(factors, self._target.norm).normalize()

    def to_start(self, model: CP) -> list[Array]:
        """Return a model in the coordinates of `scale` as a start that meets the constraints."""
        factors = self._layout.to_factors(model.normalize(), self._target.norm)
        constrained = self.problem.nonnegative_modes
        if constrained:
            # Normalization leaves each component's sign in one mode; move it to a free one.
            xp = backend.get_namespace(factors[0])
            free = [g[0] for g in self.problem.groups if len(g) == 1 and g[0] not in constrained]
            for mode in constrained:
                sums = xp.sum(factors[mode], axis=2, keepdims=True)
                signs = 1 - 2 * xp.astype(sums < 0, sums.dtype)
                factors[mode] = clip_negative(factors[mode] * signs)
                if free:
                    factors[free[0]] = factors[free[0]] * signs
        return factors

    def convert_model(self, name: str, model: CP) -> list[Array]:
        """Return the user's argument `name` as a start."""
        return self.to_start(self._scale.to_solver_coordinates(name, model, self._target.template))

    def fit_rank(self, rank: int, start: Sequence[Array] | None = None) -> State:
        """Return the best state found at `rank`, or at the largest rank that can be of use."""
        if start is not None and not compute_max_magnitude(start[-1]):
            # A zero model is a stationary point, which no sweep would leave.
            start = None
        return self.solver.solve(self.problem, min(rank, compute_max_rank(self.problem)), start)

    def fit_rtol(self, rtol: float, max_rank: int | None = None) -> State:
        """Return the state of the least rank found within `rtol`, or the most accurate one."""
        max_squared_error = compute_max_squared_error(rtol, 1.0, self._template)
        return search_rank(self.solver, self.problem, max_squared_error, max_rank)

    def bound_sensitivity(self, state: State, max_sensitivity: float | None) -> State:
        """Return the state, brought under `max_sensitivity` if that is given."""
        if max_sensitivity is None:
            return state
        max_size = max_sensitivity / self._sensitivity_unit if self._sensitivity_unit else math.inf
        problem = replace(self.problem, observed_count=None)
        return bound_sensitivity(self.solver, problem, state, self._exponent, max_size)

    def correct_model(self, model: CP, rtol: float | None) -> State:
        """Return the least sensitive state found within `rtol`, or within the model's error."""
        state = create_state(self.problem, self.convert_model("the model", model))
        error = math.sqrt(float(state.squared_error[0]))
        limit = error**2 if rtol is None else compute_max_squared_error(rtol, 1.0, self._template)
        state = reduce_sensitivity(self.solver, self.problem, state, self._exponent, limit)
        min_error = math.sqrt(float(state.squared_error[0]))
        if rtol is not None and min_error > rtol:
            raise ValueError(
                f"rtol={rtol!r} is below the model's error of {error:.4g}; "
                f"the least that sweeps reached at this rank is {min_error:.4g}"
            )
        return state

    def create_solution(self, state: State, *, remeasure: bool = False) -> Solution[CP]:
        """Return the model in the returned dtype, with the error of that model."""
        model = self.to_model(state.factors).to(dtype=self._template.dtype)
        squared_error = float(state.squared_error[0])
        magnitude = 1 + float(np.sum(backend.to_host(state.squared_weights)))
        rounding_error = backend.get_eps(self._template) * magnitude
        is_resolved = squared_error > _MIN_ERROR_RESOLUTION * rounding_error
        if remeasure or not is_resolved or self._monitor.status is not Status.CONVERGED:
            factors = self._layout.to_factors(
                model.map_arrays(backend.to_double), self._target.norm
            )
            squared_error = float(compute_squared_errors(self._target, factors)[0])
        offset = getattr(self._scale, "projection_squared_error", 0.0)
        squared_error = squared_error * (self._scale.squared_norm + offset) - offset
        return Solution(model, squared_error, self._scale)
