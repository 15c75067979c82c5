"""The driver of non-negative and weighted Tucker fits: their starts, stopping rule and results."""

import math
from functools import partial

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, get_namespace, take
from tenfold._data.scaling import DataScale
from tenfold._decomposition.tucker.nonnegative import (
    ConstrainedProblem,
    extrapolate_model,
    normalize_columns,
    run_sweep,
    update_core,
)
from tenfold._linalg.hosvd import canonicalize_truncation
from tenfold._linalg.maxvol import select_interpolation_rows
from tenfold._linalg.mode_products import compute_cross_gram
from tenfold._linalg.nnls import clip_negative
from tenfold._models.tucker import Tucker
from tenfold._solver.context import SolverContext

# The default `tol`: a run ends when this many more sweeps at the current rate would lower the error
# by less than this fraction.
_HORIZON, _DEFAULT_TOL = 50, 4e-3
# The rate is averaged over at least this many sweeps, or this fraction of the run.
_MIN_WINDOW, _WINDOW_FRACTION = 5, 0.2
# The momentum is age / (age + this). A smaller value crosses plateaus sooner and overshoots more.
_MOMENTUM_DELAY = 2.0
# A sweep that ends at this multiple of the least error is discarded. Momentum overshoots less.
_MAX_ERROR_GROWTH = 3.0
# A sweep resolves the squared error to about this many eps of the data's squared norm.
_RESOLUTION_EPS = 30.0
# A non-negative start adds this fraction of a column's mean to it, so that no entry starts at 0.
_START_OFFSET = 0.1


class ConstrainedTucker:
    """Runs sweeps in double precision, and returns models in the dtype of `template`."""

    def __init__(self, scale: DataScale, template: Array, context: SolverContext) -> None:
        self._scale, self._template, self._monitor = scale, template, context.monitor
        self._tol = _DEFAULT_TOL if context.tol is None else context.tol

    def run(
        self,
        problem: ConstrainedProblem,
        model: Tucker,
        *,
        is_search: bool = False,
        is_refinement: bool = False,
    ) -> Tucker:
        """Return the most accurate model of a run from `model`.

        A search leaves part of the monitor's limits to the refinement that follows it, which may
        end after its second sweep.
        """
        if not problem.squared_norm:
            return 0 * model
        monitor, best, previous, age = self._monitor, model, model, 0.0
        errors: list[float] = []
        resolution = _RESOLUTION_EPS * backend.get_eps(model.core)
        while (not is_search or monitor.check_search_limits()) and monitor.check_run_length(
            len(errors)
        ):
            model, previous = normalize_columns(model, previous)
            start = extrapolate_model(problem, model, previous, age / (age + _MOMENTUM_DELAY))
            previous, (model, squared_error) = model, run_sweep(problem, start)
            error = math.sqrt(abs(float(squared_error)) / problem.squared_norm)
            if errors and not error <= _MAX_ERROR_GROWTH * min(errors):
                if not age:
                    break
                # Where the rank exceeds the data's, free factors can lose their own rank.
                model = previous = canonicalize_model(problem, best)
                age = 0.0
                continue
            age = age / 2 if errors and error > errors[-1] else age + 1
            best = model if error <= min(errors, default=math.inf) else best
            errors.append(error)
            monitor.record(partial(self._to_result, problem, model), error=error)
            window = max(1 if is_refinement else _MIN_WINDOW, int(_WINDOW_FRACTION * len(errors)))
            rate = np.ptp(errors[-1 - window :]) / window if len(errors) > window else math.inf
            if _HORIZON * rate <= self._tol * error or error**2 <= resolution:
                break
        return best

    def _to_result(self, problem: ConstrainedProblem, model: Tucker) -> Tucker:
        model = self._scale.to_data_coordinates(canonicalize_model(problem, model))
        return model.to(dtype=self._template.dtype)


def create_start(problem: ConstrainedProblem, model: Tucker, *, is_spectral: bool) -> Tucker:
    """Return a model near `model` that meets the constraints.

    Of a column with entries of both signs, the larger part is kept.
    """
    xp, bases = get_namespace(model.core), dict(model.bases)
    is_feasible = True
    for group, basis in model.bases.items():
        if group[0] not in problem.nonnegative_modes:
            continue
        if is_spectral and basis.shape[0] == basis.shape[1]:
            bases[group], is_feasible = backend.create_identity(basis.shape[0], basis), False
        elif is_spectral or bool(xp.any(basis < 0)):
            if is_spectral:
                basis = _rotate_to_extreme_rows(basis)
            positive, negative = clip_negative(basis), clip_negative(-basis)
            is_positive = xp.sum(positive**2, axis=0) >= xp.sum(negative**2, axis=0)
            basis = xp.where(is_positive, positive, negative)
            bases[group], is_feasible = basis + _START_OFFSET * xp.mean(basis, axis=0), False
    if is_feasible and not (problem.has_nonnegative_core(model) and bool(xp.any(model.core < 0))):
        return model
    core = clip_negative(model.core) if is_feasible else xp.zeros_like(model.core)
    model = Tucker.from_validated_arrays(core, bases)
    return update_core(problem, model, problem.project(model.factors))[0]


def _rotate_to_extreme_rows(basis: Array) -> Array:
    """Return unit columns of the same span, each of which is zero in all extreme rows but one.

    Where each component dominates some row, these are the non-negative components themselves.
    """
    _, rotated = select_interpolation_rows(backend.to_host(basis))
    return backend.to_device_of(rotated / np.linalg.vector_norm(rotated, axis=0), basis)


def canonicalize_model(problem: ConstrainedProblem, model: Tucker) -> Tucker:
    """Return orthonormal factors, or under constraints unit columns sorted by core slice."""
    if not problem.nonnegative_modes:
        return Tucker.from_validated_arrays(*canonicalize_truncation(model.orthonormalize()))
    xp, (model,) = get_namespace(model.core), normalize_columns(model)
    core, bases = model.core, dict(model.bases)
    for group, basis in model.bases.items():
        gram = compute_cross_gram(core, core, group[0])
        order = xp.argsort(-xp.linalg.diagonal(gram))
        bases[group] = backend.to_contiguous(take(basis, order, 1))
        for mode in group:
            core = take(core, order, mode)
    return Tucker.from_validated_arrays(backend.to_contiguous(core), bases)
