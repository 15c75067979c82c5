"""Losses with derivatives by formula, which therefore run in every array library."""

import math
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, as_entries, as_floating, get_namespace, to_contiguous
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.tucker import Tucker
from tenfold._utils.validation import validate_number
from tenfold.riemann._objective import Derivatives, convert_array
from tenfold.riemann._point import OrthonormalPoint
from tenfold.riemann._projection import compute_dense_pullback, compute_tucker_pullback
from tenfold.riemann._sampling import Entries, Sampling, create_sampling
from tenfold.riemann._tangent import TangentVector

# Inverse variance of the prior on logistic scores: trades overfitting for a bias toward 0.
_DEFAULT_PRECISION = 0.5


def convert_like_point(name: str, values: Array, point: Tucker) -> Array:
    """A user's values in the library, device and dtype of the point."""
    return backend.cast(convert_array(name, values, point.core), backend.get_dtype_name(point.core))


def validate_dense(name: str, x: Any, point: Tucker) -> Array:
    x = as_floating(name, x)
    if tuple(x.shape) != point.shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but the point has {point.shape}")
    return convert_like_point(name, x, point)


class Observations:
    """Entries with caches of their sampling map and of the last point's predictions."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._bound: tuple[Any, Sampling, Array] | None = None
        self._last: tuple[Any, Array] | None = None

    def bind(self, point: Tucker) -> tuple[Sampling, Array]:
        """The sampling map and the values, in the library, device and dtype of `point`."""
        key = (
            point.shape,
            point.rank,
            type(point.core),
            backend.get_dtype_name(point.core),
            str(point.device),
        )
        bound = self._bound
        if bound is None or bound[0] != key:
            indices, values = as_entries(*self._entries, point.shape)
            self._bound = bound = (
                key,
                create_sampling(indices, point),
                convert_like_point("values", values, point),
            )
        return bound[1:]

    def predict_values(self, point: Tucker) -> Array:
        # A line search ends on the point whose gradient is computed next.
        base, last = point.manifold_cache, self._last
        if base is None or last is None or last[0] is not base:
            self._last = last = base, self.bind(point)[0].compute_values(point)
        return last[1]


class LeastSquares:
    """½ ‖point − data‖², over a dense tensor or over a list of entries.

    Call it as `LeastSquares(x)`, where a NaN or a mask leaves an entry out, or as
    `LeastSquares(indices, values)`.
    """

    def __init__(self, data: Any, values: Any = None) -> None:
        self._dense, self._observations = None, None
        if values is not None:
            data = Entries(data, values)
        if not isinstance(data, Entries):
            data = _split_missing_entries(data)
        if isinstance(data, Entries):
            self._observations = Observations(data)
        else:
            self._dense = data

    def residual(self, point: Tucker) -> Array:
        """point − data, as a tensor or as one value per distinct entry in C order."""
        if self._observations is None:
            return point.to_dense() - validate_dense("the data", self._dense, point)
        return self._observations.predict_values(point) - self._observations.bind(point)[1]

    @backend.use_full_precision()
    def __call__(self, point: Tucker) -> float:
        return compute_squared_norm(backend.detach(self.residual(point))) / 2

    @backend.use_full_precision()
    def value_and_derivatives(self, point: Tucker) -> Derivatives:
        residual = self.residual(point)
        if self._observations is None:
            pullback = compute_dense_pullback(residual, point.core, point.factors)
        else:
            pullback = self._observations.bind(point)[0].compute_pullback(point, residual)
        return Derivatives(compute_squared_norm(backend.detach(residual)) / 2, *pullback)

    def curvature(self, vector: TangentVector) -> float:
        """The second derivative along the tangent line, for an exact line search."""
        if self._observations is None:
            return vector.norm() ** 2
        return compute_squared_norm(
            self._observations.bind(vector.point)[0].compute_tangent_values(vector)
        )


def _split_missing_entries(data: Any) -> Any:
    masked = np.ma.getmask(data) if isinstance(data, np.ma.MaskedArray) else False
    x = to_contiguous(backend.detach(as_floating("the data", data)))
    if not np.any(masked) and backend.is_all_finite(x):
        return x
    observed_mask = ~(masked | np.isnan(backend.to_host(x)))
    return Entries(np.argwhere(observed_mask), backend.to_host(x)[observed_mask])


class Logistic:
    """Σ log(1 + exp(s)) − y·s over entries with scores s and labels y, plus a Gaussian prior.

    With labels of 0 and 1, the likelihood alone typically has no minimiser: some scores grow
    without bound, and predictions end up worse than chance. The prior adds
    precision · dimension · mean(score²) / 2, with the mean taken over the whole tensor.

    Parameters
    ----------
    indices : array of shape (m, order)
        The indices of the labelled entries.
    labels : array of shape (m,)
        Values in [0, 1].
    precision : float, optional
        The inverse variance of the prior on a score; 0 gives the likelihood alone. By default 0.5
        times the fraction of the labels that are exactly 0 or 1.
    """

    def __init__(self, indices: Any, labels: Any, precision: float | None = None) -> None:
        on_host = backend.to_host(as_floating("labels", labels))
        if np.iscomplexobj(on_host) or ((on_host < 0) | (on_host > 1)).any():
            raise ValueError("labels must lie between 0 and 1; map labels of ±1 with (y + 1) / 2")
        self._observations = Observations(Entries(indices, labels))
        if precision is None:
            precision = _DEFAULT_PRECISION * np.isin(on_host, (0, 1)).sum() / max(on_host.size, 1)
        self._precision = validate_number("precision", precision, zero=True)

    def _get_ridge_weight(self, point: Tucker) -> float:
        ranks = [(u.shape[0], u.shape[1]) for u in point.bases.values()]
        dimension = math.prod(point.rank) + sum(rank * (size - rank) for size, rank in ranks)
        return self._precision * dimension / math.prod(point.shape)

    def _compute_scores(self, point: Tucker) -> Array:
        if backend.is_complex(point.core):
            raise TypeError("the logistic loss needs a real point")
        return self._observations.predict_values(point)

    def _compute_probabilities(self, point: Tucker) -> Array:
        return 0.5 + 0.5 * get_namespace(point.core).tanh(0.5 * self._compute_scores(point))

    @backend.use_full_precision()
    def __call__(self, point: Tucker) -> float:
        xp, scores = get_namespace(point.core), backend.detach(self._compute_scores(point))
        terms = (
            xp.logaddexp(xp.zeros_like(scores), scores) - self._observations.bind(point)[1] * scores
        )
        squared_norm = compute_squared_norm(OrthonormalPoint.from_tucker(point).core)
        penalty = self._get_ridge_weight(point) * squared_norm / 2
        return float(xp.sum(backend.to_double(terms))) + penalty

    @backend.use_full_precision()
    def value_and_derivatives(self, point: Tucker) -> Derivatives:
        sampling, labels = self._observations.bind(point)
        residual = self._compute_probabilities(point) - labels
        core, factors = sampling.compute_pullback(point, residual)
        prior_core, prior_factors = compute_tucker_pullback(point, point.core, point.factors)
        weight, pairs = self._get_ridge_weight(point), zip(factors, prior_factors, strict=True)
        factors = [None if a is None or b is None else a + weight * b for a, b in pairs]
        return Derivatives(self(point), core + weight * prior_core, factors)

    def curvature(self, vector: TangentVector) -> float:
        """The second derivative along the tangent line, which gives line searches a Newton step."""
        point = vector.point
        probabilities = self._compute_probabilities(point)
        slopes = self._observations.bind(point)[0].compute_tangent_values(vector)
        data_term = get_namespace(slopes).sum(probabilities * (1 - probabilities) * slopes**2)
        return float(data_term) + self._get_ridge_weight(point) * vector.inner(vector)
