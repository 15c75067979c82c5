"""The options for factorising one weight, the error of each, and the layer that each gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tenfold._backend import Generator, HostArray
from tenfold._decomposition.api import tensor_ring, tucker
from tenfold._decomposition.cp.api import cp
from tenfold._linalg.groups import Group
from tenfold._linalg.hosvd import Truncation, canonicalize_truncation, compute_sf_hosvd
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.rank_table import RankTable, slice_truncation
from tenfold._models.cp import CP
from tenfold._models.ring import TensorRing
from tenfold._models.ring_ranks import compute_bond_products, count_ring_params
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import limit_to_attainable_ranks
from tenfold._solver.monitor import Monitor
from tenfold._utils.validation import is_sequence
from tenfold.nn._calibration import Metric
from tenfold.nn._dense_layers import (
    is_convolution,
    is_embedding,
    promote_to_single,
    to_weight_tensor,
)
from tenfold.nn._layer import FactorizedLayer
from tenfold.nn._linear import TuckerLinear
from tenfold.nn._replacement import create_layer
from tenfold.nn._reshaping import Reshaping

# A ring is tried up to this product of adjacent bonds; larger rings take too long to fit.
_MAX_BOND_PRODUCT = 128
# Sweeps of the ring and CP fits that compete for a kernel; more lower the error slowly.
_RING_SWEEP_COUNT, _CP_SWEEP_COUNT = 60, 70
# Sweeps of the CP fit in each round of allocation. The final fit does not continue from it, because
# a start without the annealed penalty ends at several times the sensitivity.
_PROBE_SWEEP_COUNT = 20
# A ring or CP kernel runs more slowly than a Tucker one, so its error must be lower by this factor.
_ERROR_MARGIN = 0.95
# With at most this many input channels, a pointwise first stage would widen the input at its full
# resolution, which is slower than the dense kernel. "auto" then takes neither a ring nor CP.
_MAX_NARROW_CHANNELS = 4
# Below this Tucker rank, a ring's closing bond is 2 and not 3, which would leave narrow bonds.
_MIN_RANK_FOR_BOND_3 = 24
# The largest rank of a Tucker operator's modes; higher ranks make the table of options slow.
_MAX_OPERATOR_RANK = 32
# The fractions of an embedding's rows that may stay dense, descending; each costs a decomposition.
_LEADING_ROW_FRACTIONS = (0.35, 0.25, 0.18, 0.125, 0.06, 0.03)
# Measurements within about this relative size are averaged; a larger range lowers noise, adds bias.
_MEASUREMENT_RANGE = 0.5
# A probe's gain counts as at least this, because an exact fit says nothing about lower ranks.
_MIN_FORMAT_GAIN = 0.03
# Relative squared errors are clipped to this range, in which log(1 − error) is usable.
_MIN_ERROR, _MAX_ERROR = 1e-9, 0.999


@dataclass(frozen=True)
class Option:
    """Tucker ranks of the weight or of its `reshaping`; None marks a mode without a factor."""

    params: int
    squared_error: float
    rank: tuple[int | None, ...]
    reshaping: Reshaping | None = None
    # The rows of an embedding that stay dense; the ranks are those of the rows after them.
    leading_row_count: int = 0


class Measurement(NamedTuple):
    """The effect of a probe with `params` parameters."""

    params: int
    # The weight's squared error, over that which the probe's option predicts.
    format_gain: float
    # The outputs' squared error, over the weight's relative squared error.
    rate: float


def count_min_params(layers: Sequence[Any]) -> int:
    """The fewest parameters among the options for the weight that `layers` share."""
    weight = to_weight_tensor(layers[0])
    counts = [weight.numel(), len(weight) + weight.numel() // len(weight)]
    if is_convolution(layers[0]):
        counts.append(1 + sum(weight.shape))
    elif _allows_operator(layers):
        counts.append(1 + sum(Reshaping.from_size(weight.shape, 3, False).shape))
    return min(counts)


def _allows_operator(layers: Sequence[Any]) -> bool:
    return len(layers) == 1 and not is_convolution(layers[0]) and not is_embedding(layers[0])


class Candidate:
    """The weight that `layers` share. Errors are in `metric`, and fits are for `layers[0]`."""

    def __init__(
        self, layers: Sequence[Any], metric: Metric, monitor: Monitor, generator: Generator
    ) -> None:
        self.layers, self.metric = layers, metric
        self._monitor, self._generator = monitor, generator
        self.weight = promote_to_single(to_weight_tensor(layers[0]).detach())
        self._has_spatial_mode = self.weight.ndim == 3 and self.weight.shape[1] > 1
        self._is_narrow = self._has_spatial_mode and self.weight.shape[2] <= _MAX_NARROW_CHANNELS
        self.measurements: list[Measurement] = []

    @cached_property
    def squared_norm(self) -> float:
        return self.metric.compute_squared_norm(self.weight) or 1.0

    def find_nearest_option(self, fraction: float) -> Option | None:
        """The option that keeps about `fraction` of the weight's parameters."""
        params = fraction * self.weight.numel()
        return min(self.options, key=lambda option: abs(option.params - params), default=None)

    def fit_probe(self, option: Option, format: str) -> FactorizedLayer:
        """A cheaper fit than `fit_option`, for measuring its effect on the model's outputs."""
        has_cp = self._get_cp_rank(option) and self._allows_format("cp", format)
        models = [self._fit_cp(self._get_cp_rank(option), _PROBE_SWEEP_COUNT)] if has_cp else []
        return self._select_layer(option, format, models)

    def record_measurement(
        self, option: Option, probe: FactorizedLayer, output_squared_error: float
    ) -> None:
        squared_error = self._compute_squared_error(to_weight_tensor(probe))
        is_measurable = min(squared_error, option.squared_error) >= _MIN_ERROR * self.squared_norm
        if is_measurable and 0 < output_squared_error < math.inf:
            format_gain = max(squared_error / option.squared_error, _MIN_FORMAT_GAIN)
            rate = output_squared_error * self.squared_norm / squared_error
            self.measurements.append(Measurement(option.params, format_gain, rate))

    def estimate_output_errors(self, default_rate: float) -> HostArray:
        """The outputs' squared error under each option, and then under the dense weight."""
        sizes, errors = np.reshape([(o.params, o.squared_error) for o in self.options], (-1, 2)).T
        params, gains, rates = np.array(self.measurements or [Measurement(1, 1.0, default_rate)]).T
        size_ratios = sizes[:, None] / params
        # CP's advantage over Tucker grows about exponentially with the parameters.
        log_factors = np.log(rates) + np.log(gains) * np.where(gains < 1, size_ratios, 1)
        weights = 1 / (np.log(size_ratios) ** 2 + _MEASUREMENT_RANGE**2) ** 2
        factors = np.exp((weights * log_factors).sum(1) / weights.sum(1))
        # The retained fractions multiply from layer to layer, so their logarithms add.
        return np.append(
            -np.log1p(-np.clip(errors / self.squared_norm, 0, _MAX_ERROR)) * factors, 0
        )

    def _whiten_weight(self) -> Tensor:
        return self.metric.whiten(self.weight).contiguous()

    @cached_property
    def _matrix_truncation(self) -> Truncation:
        """The singular value decomposition of the first unfolding, which serves every rank."""
        # The metric can spread the singular values beyond the range of single precision.
        core, bases = _order_slices(self._whiten_weight().double(), [0])
        dtype = self.weight.dtype
        return Truncation(core.to(dtype), {group: u.to(dtype) for group, u in bases.items()})

    @cached_property
    def options(self) -> list[Option]:
        """The options that no smaller one beats, smallest first."""
        options = _list_options(self._matrix_truncation, self.weight.shape)
        if self._has_spatial_mode:
            x = self._whiten_weight()
            for modes in ([2], [0, 2], [0, 1], [1, 2], [0, 1, 2]):
                options += _list_options(_order_slices(x, modes), x.shape)
        elif _allows_operator(self.layers):
            options += self._list_operator_options()
        elif self._allows_leading_rows():
            options += self._list_leading_row_options()
        params, errors = np.array([(option.params, option.squared_error) for option in options]).T
        front = _find_pareto_front(params, errors)
        return [options[index] for index in front if params[index] < self.weight.numel()]

    def _allows_leading_rows(self) -> bool:
        """Whether this is an embedding whose rows a tied output layer has weighted."""
        has_frequency_scaling = any(getattr(m, "scale_grad_by_freq", False) for m in self.layers)
        is_table = any(map(is_embedding, self.layers)) and len(self.weight) > 2 * self.weight.size(
            1
        )
        return is_table and 0 in self.metric.roots and not has_frequency_scaling

    @cached_property
    def _trailing_spectra(self) -> dict[int, tuple[Tensor, Tensor]]:
        """By the count of leading rows, the ascending eigenpairs of the others' whitened Gram."""
        x, spectra = self._whiten_weight(), {}
        gram, stop = x.new_zeros(x.size(1), x.size(1), dtype=torch.float64), len(x)
        for start in (math.ceil(fraction * len(x)) for fraction in _LEADING_ROW_FRACTIONS):
            rows, stop = x[start:stop].double(), start
            spectra[start] = torch.linalg.eigh(gram.addmm_(rows.T, rows))
        return spectra

    def _list_leading_row_options(self) -> list[Option]:
        (row_count, width), options = self.weight.shape, []
        for count, (eigenvalues, _) in self._trailing_spectra.items():
            errors = eigenvalues.clamp(min=0).cumsum(0).tolist()
            for rank in range(1, width):
                params = count * width + rank * (row_count - count + width)
                options.append(Option(params, errors[width - rank - 1], (rank, None), None, count))
        return options

    def _fit_trailing_rows(self, option: Option) -> FactorizedLayer:
        count, (rank, _) = option.leading_row_count, option.rank
        basis = self._trailing_spectra[count][1].flip(1)[:, :rank].to(self.weight.dtype)
        # Each row is projected in the columns' metric, whatever its own weight.
        columns = self.metric.select_mode(1)
        factor = self.weight[count:] @ columns.whiten(basis, transpose=True)
        factor, triangle = torch.linalg.qr(factor)
        core = triangle @ columns.unwhiten(basis, 0, 0).T
        model = Tucker.from_validated_arrays(core, {(0,): factor})
        return create_layer(self.layers[0], model, leading_rows=self.weight[:count])

    def _list_operator_options(self) -> list[Option]:
        reshaping = Reshaping.from_size(self.weight.shape, 3, False)
        x = reshaping.to_tensor(self.weight)
        ranks: dict[Group, int] = {
            (mode,): min(size, _MAX_OPERATOR_RANK) for mode, size in enumerate(x.shape)
        }
        truncation = canonicalize_truncation(
            compute_sf_hosvd(x, limit_to_attainable_ranks(ranks, x.shape), self._generator)
        )
        squared_norm, core_squared_norm = map(Metric({}).compute_squared_norm, (x, truncation.core))
        projection_error = max(squared_norm - core_squared_norm, 0.0)
        # An operator cannot follow the metric, so its error is spread over all directions.
        scale = self.squared_norm / (squared_norm or 1.0)
        return [
            Option(o.params, scale * (o.squared_error + projection_error), o.rank, reshaping)
            for o in _list_options(truncation, x.shape)
        ]

    def fit_at_rank(self, rank: Any, format: str) -> FactorizedLayer:
        layer = self.layers[0]
        if is_convolution(layer):
            fits: dict[str, Any] = {"ring": self._fit_ring, "cp": self._fit_cp}
            return create_layer(layer, fits.get(format, self._fit_tucker)(rank))
        if is_sequence(rank):
            return TuckerLinear.from_linear(layer, rank, rng=self._generator)
        return create_layer(layer, self._fit_tucker((rank, None)))

    def fit_option(self, option: Option, format: str) -> FactorizedLayer:
        """The layer of `format`, or the most accurate one for "auto", within the option's size."""
        models: list[Any] = []
        if self._get_cp_rank(option) and self._allows_format("cp", format):
            models.append(self._fit_cp(self._get_cp_rank(option), _CP_SWEEP_COUNT))
        bonds = self._select_bonds(option) if self._allows_format("ring", format) else None
        if bonds and (format == "ring" or max(compute_bond_products(bonds)) <= _MAX_BOND_PRODUCT):
            models.append(self._fit_ring(bonds, _RING_SWEEP_COUNT))
        return self._select_layer(option, format, models)

    def _allows_format(self, alternative: str, format: str) -> bool:
        is_automatic = format == "auto" and not self._is_narrow and self._monitor.check_limits()
        return self._has_spatial_mode and (format == alternative or is_automatic)

    def _select_layer(self, option: Option, format: str, models: list[Any]) -> FactorizedLayer:
        """The most accurate of `models`, unless "auto" finds the option's Tucker model as good."""
        layer = self.layers[0]
        if models:
            errors = [self._compute_squared_error(model.to_dense()) for model in models]
            if format != "auto" or min(errors) < _ERROR_MARGIN * option.squared_error:
                return create_layer(layer, models[int(np.argmin(errors))])
        if option.leading_row_count:
            return self._fit_trailing_rows(option)
        if option.reshaping is not None:
            out_shape, in_shape = option.reshaping
            return TuckerLinear.from_linear(
                layer, option.rank, (), in_shape, out_shape, rng=self._generator
            )
        if option.rank[0] and not any(option.rank[1:]):
            truncation = slice_truncation(self._matrix_truncation, {(0,): option.rank[0]})
            model = self._unwhiten_tucker(Tucker.from_validated_arrays(*truncation))
            return create_layer(layer, model)
        return create_layer(layer, self._fit_tucker(option.rank))

    def _get_cp_rank(self, option: Option) -> int:
        return option.params // (1 + sum(self.weight.shape))

    def _compute_squared_error(self, weight: Tensor) -> float:
        return self.metric.compute_squared_norm(weight - self.weight)

    def _fit_tucker(self, rank: Any) -> Tucker:
        return self._unwhiten_tucker(tucker(self._whiten_weight(), rank, rng=self._generator).model)

    def _unwhiten_tucker(self, model: Tucker) -> Tucker:
        core, bases = model.core, {}
        for mode, factor in enumerate(model.factors):
            if factor is None:
                core = self.metric.unwhiten(core, mode, mode)
            else:
                bases[(mode,)], triangle = torch.linalg.qr(self.metric.unwhiten(factor, mode, 0))
                core = multiply_mode(core.contiguous(), triangle, mode)
        return Tucker.from_validated_arrays(core, bases)  # type: ignore[arg-type]

    def _select_bonds(self, option: Option) -> tuple[int, ...] | None:
        """The largest bonds within the option's size, in the proportion of its channel ranks."""
        shape = self.weight.shape
        output_rank, input_rank = (
            option.rank[k] or min(shape[k], (option.rank[2 - k] or 1) * shape[1]) for k in (0, 2)
        )
        closing = 2 if min(output_rank, input_rank) < _MIN_RANK_FOR_BOND_3 else 3
        for scale in np.geomspace(3, 0.05, 200) / closing:
            bonds = closing, math.ceil(scale * output_rank), math.ceil(scale * input_rank)
            if count_ring_params(bonds, shape) <= option.params:
                return bonds
        return None

    def _get_fit_options(self, sweep_count: int | None) -> dict[str, Any]:
        max_time = self._monitor.remaining_seconds
        return {"max_iter": sweep_count, "max_time": max_time, "rng": self._generator}

    def _fit_ring(self, bonds: Any, sweep_count: int | None = None) -> TensorRing:
        model = tensor_ring(
            self._whiten_weight(), bonds, **self._get_fit_options(sweep_count)
        ).model
        cores = [self.metric.unwhiten(core, mode, 1) for mode, core in enumerate(model.cores)]
        return TensorRing.from_validated_arrays(cores).balance()

    def _fit_cp(self, rank: int, sweep_count: int | None = None) -> CP:
        model = cp(self._whiten_weight(), rank, **self._get_fit_options(sweep_count)).model
        factors = [
            self.metric.unwhiten(factor, mode, 0) for mode, factor in enumerate(model.factors)
        ]
        return CP(model.weights, factors).normalize()


def _order_slices(x: Tensor, modes: list[int]) -> Truncation:
    """`x` on bases of `modes` in which its slices have decreasing norms."""
    ranks: dict[Group, int] = {(mode,): x.shape[mode] for mode in modes}
    return compute_sf_hosvd(x, limit_to_attainable_ranks(ranks, x.shape))


def _list_options(truncation: Truncation, shape: Sequence[int]) -> list[Option]:
    """The best ranks at which to cut `truncation`, with the error that the cut adds."""
    table, options = RankTable(truncation, shape), []
    for flat_index in _find_pareto_front(table.param_counts.ravel(), table.squared_errors.ravel()):
        index = np.unravel_index(flat_index, table.squared_errors.shape)
        ranks = {group[0]: int(n) + 1 for group, n in zip(table.groups, index, strict=True)}
        rank = tuple(map(ranks.get, range(len(shape))))
        options.append(
            Option(int(table.param_counts[index]), float(table.squared_errors[index]), rank)
        )
    return options


def _find_pareto_front(params: HostArray, errors: HostArray) -> list[int]:
    """The indices of the points with a lower error than every smaller one, smallest first."""
    order = np.lexsort((errors, params))
    min_errors = np.minimum.accumulate(errors[order])
    return order[np.diff(min_errors, prepend=np.inf) < 0].tolist()
