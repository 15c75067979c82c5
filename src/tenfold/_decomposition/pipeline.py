"""`run_fit`: the one path from a public call to its `Fit`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array
from tenfold._data.dense import DenseData
from tenfold._data.observed import ObservedEntries
from tenfold._data.prepare import prepare_dense_input, prepare_input
from tenfold._data.sparse import SparseData, prepare_sparse_input
from tenfold._data.stream import Stream
from tenfold._data.weighted import WeightedData, attach_weights, check_weighted_memory
from tenfold._decomposition.format import (
    FixedRank,
    Format,
    MaxError,
    MaxParams,
    MinSensitivity,
    SizeConstraint,
    Solution,
    ValidatedRank,
)
from tenfold._decomposition.imputation import ImputedData, iter_imputations
from tenfold._decomposition.streaming import ProjectedStream
from tenfold._linalg.rounding import compute_max_squared_error, compute_min_rtol, validate_rtol
from tenfold._models.labels import Labels
from tenfold._models.tucker_ranks import check_max_params
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Fit
from tenfold._utils.validation import check_exactly_one, validate_integer, validate_shape

type PreparedData = DenseData | Stream | ObservedEntries | SparseData | WeightedData

# After a miss, the solver's tolerance is multiplied by at most these factors in turn. Small steps
# keep the model small; large ones need fewer fits.
_RETRY_FACTORS = (0.98, 0.9, 0.6, 0.3, 0.0)

_SINGLE_PRECISION_NAMES = {"float64": "float32", "complex128": "complex64"}


class SizeRequest(NamedTuple):
    """The unvalidated arguments that size a model. `corrected_model` asks for `MinSensitivity`."""

    rank: Any = None
    rtol: Any = None
    max_params: Any = None
    init: Any = None
    corrected_model: Any = None


@backend.use_full_precision()
def run_fit(
    format: Format[Any],
    x: Any,
    request: SizeRequest,
    context: SolverContext,
    observed: Any = None,
    device: Any = None,
    *,
    weights: Any = None,
    indices_and_shape: tuple[Any, Any] | None = None,
) -> Fit[Any]:
    """Validate the input, choose where to compute, fit, and return in the input's library.

    `x` is a user's tensor or prepared data; with `indices_and_shape`, a list of values.
    """
    if request.init is not None:
        request = request._replace(init=format.validate_init(request.init))
        if request.rank is None:
            raise ValueError("init needs rank; rtol and max_params choose their own start")
    monitor, labels = context.monitor, Labels.from_array(x)
    if (template := backend.choose_result_template(x, device)) is not None:
        xp, result_device = backend.get_namespace(template), backend.get_device(template)
        dtype_names = {} if backend.supports_float64(template) else _SINGLE_PRECISION_NAMES
        monitor.convert_model = lambda model: model.to(
            xp, result_device, dtype_names.get(backend.format_dtype(model.dtype))
        )
        x, device = backend.move_input_to_host(x), None
    data: PreparedData
    if indices_and_shape is not None:
        shape = validate_shape(indices_and_shape[1])
        indices, values = backend.as_entries(indices_and_shape[0], x, shape)
        data = ObservedEntries.from_entries(
            indices, backend.move_array(values, None, device), shape
        )
    elif backend.is_sparse(x):
        data = prepare_sparse_input(x, observed, weights, device, context.memory)
    elif request.corrected_model is not None or weights is not None:
        check_weighted_memory(x, context.memory)
        data = prepare_dense_input(x, observed, device)
    else:
        # Under `rtol`, any format's model may be nearly as large as the data.
        factor = (format if request.rtol is None else Format).memory_factor
        data = prepare_input(x, observed, device, context.memory, monitor.shows_progress, factor)
    if isinstance(observed := getattr(data, "observed", None), np.ndarray):
        labels = labels.with_missing_mask(~observed)
    if isinstance(data, DenseData) and weights is not None:
        data = attach_weights(data, weights)
    size = _validate_size(format, data, request)
    with monitor.show_progress(format.name):
        fit = fit_prepared_data(format, data, size, context)
    if isinstance(data, Stream):
        labels = labels.with_missing_mask(data.state.missing_mask)
    return _map_models(fit, lambda model: monitor.convert_model(model).with_labels(labels))


def _map_models(fit: Fit[Any], function: Callable[[Any], Any]) -> Fit[Any]:
    """Apply `function` to the model of a fit and to those of its candidates."""
    if not fit.candidates:
        model = function(fit.model)
        return fit if model is fit.model else replace(fit, model=model)
    models = {
        id(model): function(model)
        for model in (fit.model, *(candidate.model for candidate in fit.candidates))
        if model is not None
    }
    candidates = tuple(item._replace(model=models.get(id(item.model))) for item in fit.candidates)
    return replace(fit, model=models[id(fit.model)], candidates=candidates)


def _get_template(data: PreparedData) -> Array:
    return data.values if isinstance(data, ObservedEntries) else data.x


def _validate_size(format: Format[Any], data: PreparedData, request: SizeRequest) -> SizeConstraint:
    rank, rtol, max_params, init, corrected_model = request
    format.get_shared_groups(data.shape)
    is_incomplete = isinstance(data, ObservedEntries) or data.observed is not None
    size: SizeConstraint = ValidatedRank()
    if corrected_model is not None:
        size = MinSensitivity(corrected_model, rtol and validate_rtol(rtol, _get_template(data)))
    elif not (is_incomplete and rank is None and rtol is None and max_params is None):
        check_exactly_one(rank=rank, rtol=rtol, max_params=max_params)
        if rank is not None:
            size = FixedRank(format.validate_rank(rank, data.shape), init)
        elif rtol is not None:
            size = MaxError(validate_rtol(rtol, _get_template(data)))
        else:
            size = MaxParams(validate_integer("max_params", max_params, minimum=None))
            check_max_params(size.max_params, format.count_min_params(data.shape), format.name)
    format.check_options(data, size)
    return size


def fit_prepared_data(
    format: Format[Any], data: PreparedData, size: SizeConstraint, context: SolverContext
) -> Fit[Any]:
    """Project or impute the data where needed, call the format, and verify `rtol`."""
    dtype = backend.get_dtype_name(_get_template(data))

    def build_fit(solve: Callable[..., Solution[Any]], data: Any, size: SizeConstraint) -> Fit[Any]:
        solution = solve(data, size, context)
        model = solution.scale.to_data_coordinates(solution.model)
        fit = context.monitor.build_fit(model, solution.error)
        fit = replace(fit, **solution.details) if solution.details else fit
        return _map_models(fit, lambda model: model.to(dtype=dtype))

    if isinstance(data, Stream):
        if format.is_streamed_directly(data.shape):
            return _fit_within_rtol(partial(build_fit, format.fit_streamed, data), size)
        if not format.allows_projection:
            raise MemoryError(f"this {format.name} fit cannot be streamed; raise `memory`")
        projected = ProjectedStream(data, format, size, context)
        while True:
            fit = _fit_within_rtol(
                lambda size: projected.measure_fit(
                    build_fit(format.fit_dense, projected.data, size)
                ),
                size,
                projected.get_dense_rtol,
            )
            if not projected.widen_if_limiting(fit):
                return fit
    if isinstance(data, ObservedEntries):
        return build_fit(format.fit_observed, data, size)
    if isinstance(data, SparseData | WeightedData):
        solve = format.fit_sparse if isinstance(data, SparseData) else format.fit_weighted
        return _fit_within_rtol(partial(build_fit, solve, data), size)
    if data.observed is None:
        fit_dense = partial(build_fit, format.fit_dense)
        return _fit_within_rtol(partial(_fit_at_sufficient_precision, fit_dense, data, size), size)
    if not isinstance(size, MaxError | MaxParams):
        return build_fit(format.fit_observed, ObservedEntries.from_dense_data(data), size)

    def fit_imputed(imputed: ImputedData, size: SizeConstraint) -> Fit[Any]:
        return imputed.measure_fit(build_fit(format.fit_dense, imputed.data, size))

    min_rtol = compute_min_rtol(data.x)
    for imputed in iter_imputations(
        data, format.get_shared_groups(data.shape) or (), size, context
    ):
        if format.has_nonnegative_entries(data.shape, data.x):
            imputed = imputed.clip_negative_estimates()
        fit = _fit_within_rtol(
            partial(fit_imputed, imputed), size, imputed.get_dense_rtol, min_rtol
        )
        if imputed.is_adequate(fit):
            break
    return fit


def _fit_at_sufficient_precision(
    fit_dense: Callable[[DenseData, SizeConstraint], Fit[Any]],
    data: DenseData,
    requested_size: SizeConstraint,
    size: SizeConstraint,
) -> Fit[Any]:
    """Fit single-precision data in double precision after a miss of `rtol`."""
    if size == requested_size or not backend.is_single(data.x) or data.outer_bases:
        return fit_dense(data, size)
    assert isinstance(size, MaxError)
    rtol = math.sqrt(compute_max_squared_error(size.rtol, 1.0, data.x))
    fit = fit_dense(data.normalize_scale(), MaxError(rtol))
    return replace(fit, error=data.compute_relative_error(fit.model))


def _fit_within_rtol(
    fit_size: Callable[[SizeConstraint], Fit[Any]],
    size: SizeConstraint,
    get_first_rtol: Callable[[float], float] = float,
    min_rtol: float = 0.0,
) -> Fit[Any]:
    """Under `MaxError`, repeat the fit at smaller tolerances until its error is within `rtol`."""
    if not isinstance(size, MaxError):
        return fit_size(size)
    target_rtol, min_error = get_first_rtol(size.rtol), 1.0
    for factor in (*_RETRY_FACTORS, 0.0):
        fit = fit_size(MaxError(max(target_rtol, min_rtol)))
        assert fit.error is not None
        if fit.error <= size.rtol:
            return fit
        min_error = min(min_error, fit.error)
        target_rtol *= min(factor, _RETRY_FACTORS[0] * size.rtol / fit.error)
    raise ValueError(f"rtol={size.rtol!r} cannot be reached; the least error is {min_error:.2g}")
