"""Imputation of missing entries, so that the dense solvers can fit `rtol` and `max_params`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, get_namespace
from tenfold._data.dense import DenseData
from tenfold._data.interpolation import StaticInterpolation
from tenfold._data.missing_pattern import find_static_mask
from tenfold._data.observed import ObservedEntries, create_report
from tenfold._decomposition.format import MaxError, MaxParams
from tenfold._decomposition.tucker.completion_search import TuckerCompletion
from tenfold._linalg.groups import Group
from tenfold._linalg.nnls import clip_negative
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.base import Model
from tenfold._models.tucker_ranks import list_groups
from tenfold._solver.context import SolverContext
from tenfold._solver.monitor import Monitor
from tenfold._solver.result import Fit

# Interpolation serves while its error is below this fraction of the data's spread, and this
# multiple of the fit's error. Both trade the time of completion for the model's size.
_MAX_SPREAD_FRACTION, _MAX_ERROR_RATIO = 0.7, 100.0
# An interpolation that the model fits this much worse than the data has cost it rank.
_MAX_RESIDUAL_RATIO = 1.5
# Completion ends at this fraction of `rtol`, or this multiple of `max_params`: they trade its time
# for accuracy that the returned model could not keep.
_RTOL_FRACTION, _PARAMS_MULTIPLE = 0.3, 4
# Most steps of that completion: trades time for accuracy where it converges slowly.
_MAX_STEP_COUNT = 500


@dataclass(frozen=True)
class ImputedData:
    """`source` with estimates at its missing entries. Errors are measured on the observed ones.

    `validation_error` is the held-out error of the estimates, and `fitted_error` their method's
    error on the observed entries.
    """

    source: DenseData
    x: Array
    validation_error: float | None
    fitted_error: float

    @cached_property
    def data(self) -> DenseData:
        squared_norm = compute_squared_norm(self.x)
        return replace(self.source, x=self.x, squared_norm=squared_norm, observed=None)

    @property
    def _mask(self) -> HostArray:
        assert self.source.observed is not None
        return self.source.observed

    @cached_property
    def _missing_indices(self) -> HostArray:
        return np.flatnonzero(~self._mask)

    def clip_negative_estimates(self) -> Self:
        is_observed = backend.to_device_of(self._mask, self.x)
        x = get_namespace(self.x).where(is_observed, self.x, clip_negative(self.x))
        return replace(self, x=x)

    def _measure_model(self, model: Model) -> tuple[float, float]:
        """The error on the observed entries, and the relative difference from the estimates."""
        source, missing_count = self.source, len(self._missing_indices)
        residual = self.x - source.to_solver_coordinates("the model", model, self.x).to_dense()
        residual = backend.reshape(residual, (-1,))
        difference = compute_squared_norm(backend.take(residual, self._missing_indices))
        observed_residual = backend.set_flat_entries(residual, self._missing_indices, 0.0)
        count_ratio = (self._mask.size - missing_count) / missing_count
        return (
            source.to_relative_error(compute_squared_norm(observed_residual)),
            source.to_relative_error(difference * count_ratio),
        )

    def measure_fit(self, fit: Fit[Any]) -> Fit[Any]:
        """`fit` with its errors on the observed entries, and its own `validation_error`."""
        error, difference = self._measure_model(fit.model)
        # The model's difference from the estimates is independent of their own error.
        validation_error = self.validation_error
        if validation_error is not None:
            validation_error = math.hypot(validation_error, difference)
        modes = range(self._mask.ndim)
        is_observed = [self._mask.any(axis=tuple(set(modes) - {k})) for k in modes]
        report = create_report(is_observed, error, validation_error)
        report["notes"] = (*fit.notes, *report["notes"])
        candidates = tuple(
            candidate._replace(error=self._measure_model(candidate.model)[0])
            if candidate.model is not None
            else candidate
            for candidate in fit.candidates
        )
        return replace(fit, error=error, candidates=candidates, **report)

    def is_adequate(self, fit: Fit[Any]) -> bool:
        """Whether more accurate estimates would not give a better model than the measured `fit`."""
        error, estimate_error = fit.error or 0.0, self.validation_error or 0.0
        squared_difference = (fit.validation_error or 0.0) ** 2 - estimate_error**2
        is_compatible = squared_difference <= (_MAX_RESIDUAL_RATIO * error) ** 2
        return is_compatible and estimate_error <= _MAX_ERROR_RATIO * error

    def get_dense_rtol(self, rtol: float) -> float:
        """The tolerance on the imputed data that is expected to give `rtol` on the observed."""
        observed_fraction = self.source.squared_norm / (self.data.squared_norm or 1.0)
        # Estimates carry no noise, so only the error beyond `fitted_error` extends to them.
        noise = min(self.fitted_error, rtol)
        return math.sqrt(rtol**2 - (1 - observed_fraction) * noise**2)


def iter_imputations(
    data: DenseData, shared: Sequence[Group], size: MaxError | MaxParams, context: SolverContext
) -> Iterator[ImputedData]:
    """Imputations from the cheapest up: interpolation across a static mask, and completion."""
    assert data.observed is not None
    missing_mask = ~data.observed
    static = find_static_mask(missing_mask)
    if static is not None and (missing_mask == static[1]).all():
        interpolation = StaticInterpolation(data.x, *static)
        error, spread_fraction = interpolation.estimate_errors(context.generator)
        max_error = _MAX_ERROR_RATIO * size.rtol if isinstance(size, MaxError) else math.inf
        if spread_fraction <= _MAX_SPREAD_FRACTION and error <= max_error:
            yield ImputedData(data, interpolation.fill_tensor(), error, math.inf)
            if not context.monitor.check_search_limits():
                return
    search_context = replace(
        context, monitor=Monitor(_MAX_STEP_COUNT, context.monitor.remaining_seconds / 2)
    )
    completion = TuckerCompletion(ObservedEntries.from_dense_data(data), search_context)
    solution = completion.fit_validated_rank(
        list_groups(shared, len(data.shape)),
        _RTOL_FRACTION * size.rtol if isinstance(size, MaxError) else 0.0,
        _PARAMS_MULTIPLE * size.max_params if isinstance(size, MaxParams) else math.inf,
    )
    model = solution.scale.to_data_coordinates(solution.model)
    estimates = data.to_solver_coordinates("the completion", model, data.x).to_dense()
    x = get_namespace(data.x).where(backend.to_device_of(data.observed, data.x), data.x, estimates)
    yield ImputedData(data, x, solution.details["validation_error"], solution.error)
