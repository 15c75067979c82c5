"""The public `cross`: sweeps until fresh random entries confirm the model."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, Seed
from tenfold._cross.sampler import Sampler
from tenfold._cross.skeleton import SweepSettings
from tenfold._cross.train import TrainCross
from tenfold._cross.tucker import TuckerCross
from tenfold._linalg.matrix import compute_norm
from tenfold._linalg.rounding import compute_min_rtol, validate_rtol
from tenfold._models.tucker_ranks import Shared, list_groups, validate_shared_groups
from tenfold._solver.context import SolverContext, create_solver_context
from tenfold._solver.monitor import Callback
from tenfold._solver.result import Fit
from tenfold._utils.validation import (
    is_sequence,
    validate_choice,
    validate_integer,
    validate_number,
)

# Random entries for each estimate of the error: more make it more certain.
_MAX_VALIDATION_COUNT, _MIN_VALIDATION_COUNT = 1000, 20
# Each truncation may cost this fraction of `rtol`, divided by √order, since interpolation amplifies
# errors. Less gives higher ranks and fewer sweeps. A sweep that misses `rtol` multiplies it again.
_TOL_FRACTION, _TOL_REDUCTION = 0.03, 0.1
# Rounding takes this fraction of the error that is left; more gives smaller models, and leaves less
# room for the estimate to be too low. For that reason early sweeps must reach half of `rtol`.
_ROUNDING_FRACTION, _EARLY_SWEEP_COUNT = 0.7, 3
# The first sweep's limit on ranks, which doubles with each sweep.
_FIRST_MAX_RANK = 48
# The run ends after this many sweeps in a row that do not lower the error to this fraction.
_MAX_STALLED_SWEEPS, _PROGRESS_RATIO = 3, 0.7
# After such a sweep, the next one also reads the fibres through this many of the worst validation
# entries. More find more features that random fibres miss, at more evaluations.
_MISSED_ENTRY_COUNT = 4


@backend.use_full_precision()
def cross(
    function: Callable[..., Any],
    grids: Sequence[Any],
    *,
    rtol: float = 1e-6,
    format: str = "train",
    shared: Shared = (),
    max_rank: int | None = None,
    max_evaluations: int = 20_000_000,
    max_iter: int | None = None,
    max_time: float | None = None,
    rng: Seed = 0,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[Any]:
    """Approximate a function on a grid from a small part of its values.

    The ranks adapt to `rtol`. No point is evaluated twice. Sampling cannot see a feature that
    covers very few points, such as a narrow spike.

    Parameters
    ----------
    function : callable
        Takes one vector of coordinates per mode, all of one length, and returns a vector of the
        values at those points.
    grids : sequence of array_like
        The coordinates along each mode, as two or more vectors. The function's arguments and the
        model are in their library and on their device.
    rtol : float, default=1e-6
        The relative error to reach, as estimated on random entries.
    format : {"train", "tucker"}, default="train"
        A train suits any number of modes; a Tucker model, up to about four.
    shared : sequence of int, or sequence of those, default=()
        For "tucker": the groups of modes that use one factor.
    max_rank : int, optional
        An upper bound on every rank.
    max_evaluations : int, default=20_000_000
        The largest number of points to evaluate, those for validation included.
    max_iter, max_time, rng, callback, progress
        As in `tucker`. An iteration is one sweep over the modes, and the first always runs.

    Returns
    -------
    Fit
        `validation_error` is the estimate, `n_evaluations` the number of points, and `error` None.
        `status` is CONVERGED only if the estimate is within `rtol` and the model has no more
        parameters than the grid has points; otherwise `notes` says why.

    References
    ----------
    I. Oseledets and E. Tyrtyshnikov, "TT-cross approximation for multidimensional arrays", Linear
    Algebra Appl., 2010.

    Examples
    --------
    >>> import numpy as np
    >>> fit = cross(lambda *x: np.sin(sum(x)), [np.linspace(0, 1, 50)] * 6, rtol=1e-10)
    >>> fit.model.rank, fit.n_evaluations < 10_000
    ((1, 2, 2, 2, 2, 2), True)
    """
    context = create_solver_context(None, max_iter, max_time, None, rng, callback, progress)
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    validate_number("rtol", rtol, below=1)
    sampler = Sampler(function, _validate_grids(grids))
    groups = validate_shared_groups(shared, sampler.shape)
    solver: TrainCross | TuckerCross = TrainCross(sampler.shape)
    if validate_choice("format", format, ("train", "tucker")) == "tucker":
        solver = TuckerCross(sampler.shape, list_groups(groups, len(sampler.shape)))
    elif groups:
        raise ValueError(f"shared={shared!r} needs format='tucker'")
    min_evaluations = solver.count_max_evaluations(1) + 2 * _MIN_VALIDATION_COUNT
    max_evaluations = validate_integer("max_evaluations", max_evaluations, min_evaluations)
    max_rank = max_evaluations if max_rank is None else validate_integer("max_rank", max_rank)
    with context.monitor.show_progress("cross"):
        return _run_sweeps(solver, sampler, rtol, max_rank, max_evaluations, context)


def _validate_grids(grids: Any) -> list[Array]:
    vectors = (
        [g if backend.is_array(g) else np.asarray(g) for g in grids] if is_sequence(grids) else []
    )
    if len(vectors) < 2 or any(vector.ndim != 1 or not vector.shape[0] for vector in vectors):
        raise ValueError("grids must be two or more vectors of coordinates, one for each mode")
    backend.check_same_device("grids", vectors)
    for vector in vectors:
        backend.as_floating("grids", vector)
    return [backend.detach(vector) for vector in vectors]


def _run_sweeps(
    solver: TrainCross | TuckerCross,
    sampler: Sampler,
    rtol: float,
    max_rank: int,
    max_evaluations: int,
    context: SolverContext,
) -> Fit[Any]:
    monitor, order = context.monitor, len(sampler.shape)
    spare_count = max_evaluations - solver.count_max_evaluations(1)
    validation_count = min(max(spare_count // 20, _MIN_VALIDATION_COUNT), _MAX_VALIDATION_COUNT)
    settings = SweepSettings(sampler, context.generator, _TOL_FRACTION * rtol / order**0.5, 1, 0.0)
    sampler.read_entries(settings.draw_indices(range(order), 2))
    settings = replace(settings, eps=backend.get_eps(sampler.template))
    validate_rtol(rtol, sampler.template)

    def convert_model(model: Any) -> Any:
        template = sampler.template
        return model.to(
            backend.get_namespace(template), backend.get_device(template), template.dtype
        )

    best, best_error, previous, stalled_count = None, math.inf, None, 0
    note = f"the error stopped falling before it reached rtol={rtol:g}"
    while best is None or (stalled_count < _MAX_STALLED_SWEEPS and monitor.check_limits()):
        remaining_count = max_evaluations - sampler.evaluation_count - validation_count
        ranks = range(1, min(max_rank, _FIRST_MAX_RANK << monitor.iterations) + 1)
        rank_limit = len(ranks)
        if math.prod(sampler.shape) > max_evaluations:
            rank_limit = bisect_right(ranks, remaining_count, key=solver.count_max_evaluations)
        if best is not None and rank_limit < max(best.rank):
            note = f"max_evaluations={max_evaluations} is too small to reach rtol={rtol:g}"
            break
        model = solver.sweep(replace(settings, max_rank=rank_limit))
        indices = settings.draw_indices(range(order), validation_count)
        expected = sampler.read_entries(indices)
        error = _estimate_error(model, indices, expected)
        monitor.record(lambda model=model: convert_model(model), validation=error)  # type: ignore[misc]
        # Errors near a singularity escape uniform samples, but differ from one sweep to the next.
        target = rtol / 2 if monitor.iterations <= _EARLY_SWEEP_COUNT else rtol
        is_confirmed = error <= target and (
            not solver.needs_confirmation
            or (previous is not None and (model - previous).norm() <= 10 * rtol * model.norm())
        )
        stalled_count = 0 if error < _PROGRESS_RATIO * best_error else stalled_count + 1
        if is_confirmed or best is None or error < best_error:
            best, best_error = model, error
        if is_confirmed and (
            result := _round_within(model, rtol, error, indices, expected, sampler.template)
        ):
            (best, best_error), note = result, ""
            break
        previous = model
        if error > target:
            settings = replace(settings, tol=_TOL_REDUCTION * settings.tol)
        missed_entries = _find_missed_entries(model, indices, expected) if stalled_count else None
        settings = replace(settings, missed_entries=missed_entries)
    if not note and best.n_params > math.prod(sampler.shape):
        note = "the function is not of low rank: its model is larger than the grid"
    if note:
        monitor.record_iteration_limit()
    notes = (note,) if note and monitor.check_limits() else ()
    count = sampler.evaluation_count
    return monitor.build_fit(
        convert_model(best), None, validation_error=best_error, n_evaluations=count, notes=notes
    )


def _round_within(
    model: Any, rtol: float, error: float, indices: HostArray, expected: HostArray, template: Array
) -> tuple[Any, float] | None:
    """The model at lower ranks if that keeps `rtol` in the result's dtype, and its error."""
    rounding_rtol = _ROUNDING_FRACTION * (rtol - 2 * error)
    candidates = [model]
    if rounding_rtol >= compute_min_rtol(expected):
        candidates.insert(0, model.round(rtol=rounding_rtol))
    for candidate in candidates:
        converted = candidate.to(dtype=backend.get_dtype_name(template))
        if (converted_error := _estimate_error(converted, indices, expected)) <= rtol:
            return converted, converted_error
    return None


def _find_missed_entries(model: Any, indices: HostArray, expected: HostArray) -> HostArray:
    """The distinct columns of `indices` at which the model has the largest errors."""
    indices, columns = np.unique(indices, axis=1, return_index=True)
    errors = np.abs(model.gather_entries(indices.T) - expected[columns])
    return indices[:, np.argsort(-errors)[:_MISSED_ENTRY_COUNT]]


def _estimate_error(model: Any, indices: HostArray, expected: HostArray) -> float:
    residual_norm = float(compute_norm(model.gather_entries(indices.T) - expected))
    return residual_norm and residual_norm / (float(compute_norm(expected)) or residual_norm)
