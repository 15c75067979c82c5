"""Riemannian SGD with momentum on the sampled softmax, in a frequency-weighted metric.

The iterate is a point of the manifold: the score tensor with each entity's slices multiplied by
the square root of a weight that grows with its frequency. Transport, retraction and averaging
therefore approximate frequent entities best. The penalty is the weighted nuclear norm described
in `_balancing`, a function of the tensor alone.

The gradient is preconditioned: it is J P Jᵀ ∇f, where J maps variations of the core and the
factors to the tangent space. P whitens each mode and divides a row by the root of its second
moment, which grows with the row's frequency.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tenfold._backend import (
    Array,
    Generator,
    HostArray,
    asarray_like,
    create_zeros,
    get_namespace,
    is_all_finite,
    scatter_add,
    take,
)
from tenfold._linalg.groups import Group
from tenfold._linalg.mode_products import compute_cross_gram, multiply_mode
from tenfold._models.tucker import Tucker
from tenfold.kg._balancing import (
    compute_direction_moment,
    compute_gauges,
    compute_whitening,
    draw_gauge_sample,
)
from tenfold.kg._defaults import (
    WARM_START_RATE_FACTOR,
    choose_penalty,
    choose_ranks,
    create_sampler,
    estimate_epoch_flops,
    get_averaging_weight,
)
from tenfold.kg._initialization import create_initial_point
from tenfold.kg._learner import Learner, Steps, Task, add_prefix, build_tucker, select_prefix
from tenfold.kg._softmax_loss import Batch, compute_softmax_gradient
from tenfold.riemann import SGD, TangentVector, TuckerManifold

# The root mean square change per step of an entity vector, and of a column of a relation's matrix
# through the relation factor and through the core. Larger is faster and noisier.
_ENTITY_STEP, _RELATION_STEP, _CORE_STEP = 0.55, 0.3, 0.09
# Steps increase over this many, and then fall as 1 / √(1 + step / _DECAY_STEPS).
_WARMUP_STEPS, _DECAY_STEPS = 5, 15
# Decay rates per step of the momentum and of the rows' second moments; higher averages more noise.
_MOMENTUM, _SECOND_MOMENT_DECAY = 0.75, 0.98
# An entity's weight is (frequency / mean + offset)^exponent; exponent 0 is the Frobenius metric.
_WEIGHT_OFFSET, _WEIGHT_EXPONENT = 0.2, 1.0
# The weighted root mean square of the initial scores; larger values persist as noise.
_INITIAL_RMS = 0.1
# The exponents with which the core's gradient is whitened in each mode; higher amplifies noise.
_CORE_WHITENING_EXPONENTS = (0.5, 0.25, 0.25)
# An epoch has this many steps or more. More cost more geometry, and fewer converge more slowly.
_MIN_STEPS_PER_EPOCH = 12
# A run gets about this many multiplications, within these numbers of epochs.
_RUN_FLOPS, _MIN_EPOCHS, _MAX_EPOCHS = 3e13, 6, 100


class _Variation(NamedTuple):
    """A change in some rows of a group's factor."""

    group: Group
    indices: HostArray
    rows: Array
    change: Array


class RiemannianLearner(Learner):
    def __init__(self, task: Task, generator: Generator) -> None:
        self._sampler, self._tail_index = create_sampler(task), task.tail_index
        self.penalty = choose_penalty(task)
        frequencies = self._sampler.frequencies
        weights = (frequencies / frequencies.mean() + _WEIGHT_OFFSET) ** _WEIGHT_EXPONENT
        self._row_scales = asarray_like(np.sqrt(weights.sum() / weights)[:, None], task.template)
        self._rate_factor = 1.0 if task.init is None else WARM_START_RATE_FACTOR
        if task.init is not None:
            task = task._replace(init=_scale_entities(task.init, 1 / self._row_scales))
        norm = _INITIAL_RMS * math.sqrt(task.shape[0])
        point = create_initial_point(task, choose_ranks(task, self._sampler), norm, generator)
        self._point = self._average = point
        self._momentum: dict[str, Any] = {}
        self._second_moments = {
            f"factor{group[0]}": create_zeros(factor.shape[:1], factor)
            for group, factor in point.bases.items()
        }
        self._step_count = 0

        # A batch is so large that its loss costs as much as the geometry of a step.
        relation_rank, entity_rank, _ = point.rank
        loss_flops = estimate_epoch_flops(self._sampler, entity_rank)
        factor_flops = task.shape[1] * entity_rank * (12 * entity_rank + 400)
        core_flops = 40 * math.prod(point.rank) * (relation_rank + 2 * entity_rank)
        step_flops = (len(point.bases) - 1) * factor_flops + core_flops
        steps_per_epoch = max(loss_flops / step_flops, _MIN_STEPS_PER_EPOCH)
        batch_size = math.ceil(len(self._sampler) / steps_per_epoch)
        self._sampler.batch_size = max(self._sampler.batch_size, batch_size)
        self.epoch_flops = loss_flops + step_flops * len(self._sampler) / self._sampler.batch_size
        self.epoch_count = int(np.clip(_RUN_FLOPS / self.epoch_flops, _MIN_EPOCHS, _MAX_EPOCHS))

    def run_epoch(self, epoch: int, generator: Generator) -> Steps:
        # An epoch that is cut short also enters the average.
        with suppress(GeneratorExit):
            for entities, batch in self._sampler.iter_epoch(generator):
                self._step_count = count = self._step_count + 1
                loss, gradient = self._compute_gradient(entities, batch, generator)
                rate = min(count / _WARMUP_STEPS, 1) / math.sqrt(1 + count / _DECAY_STEPS)
                optimizer = SGD(self._rate_factor * rate * (1 - _MOMENTUM), _MOMENTUM)
                self._point, self._momentum = optimizer.step(self._point, gradient, self._momentum)
                yield loss, len(batch.tails)
        weight = get_averaging_weight(epoch)
        average = (1 - weight) * self._average + weight * self._point
        self._average = average.round(self._point.rank)

    def _compute_gradient(
        self, entities: HostArray, batch: Batch, generator: Generator
    ) -> tuple[Array, TangentVector]:
        """The batch's loss, and the Riemannian gradient of that plus the penalty."""
        point, row_scales = self._point, take(self._row_scales, entities)
        sample = draw_gauge_sample(self._tail_index, point.rank[1], generator)
        gauges = compute_gauges(_scale_entities(point, self._row_scales), sample)
        relation_factor, groups = point.get_factor(0), [g for g in point.bases if g != (0,)]
        rows = [take(point.bases[group], entities) for group in groups]
        tables = [(row_scales * u) @ gauge.matrix for u, gauge in zip(rows, gauges, strict=True)]
        core = gauges[0].inverse @ point.core @ gauges[-1].inverse.mT
        derivatives = compute_softmax_gradient(core, relation_factor, tables, batch, self.penalty)
        if not is_all_finite(derivatives.loss, derivatives.core):
            raise FloatingPointError("the gradient is not finite")

        xp, relations = get_namespace(core), np.arange(point.shape[0])
        core_change = _CORE_STEP * math.sqrt(point.shape[0]) * _whiten_core(derivatives.core)
        core_change = gauges[0].matrix @ core_change @ gauges[-1].matrix.mT
        slice_gram = compute_cross_gram(core, core, 0) / point.rank[1]
        squared_norms = xp.vecdot(derivatives.relations @ slice_gram, derivatives.relations)
        scales = _RELATION_STEP * self._update_second_moments((0,), relations, squared_norms)
        variations = [_Variation((0,), relations, relation_factor, scales * derivatives.relations)]
        for group, u, gauge, d_table in zip(groups, rows, gauges, derivatives.tables, strict=True):
            whitened = d_table @ compute_whitening(compute_direction_moment(d_table))
            scales = self._update_second_moments(group, entities, xp.vecdot(whitened, whitened))
            change = whitened @ gauge.inverse
            change *= _ENTITY_STEP * scales / row_scales
            variations.append(_Variation(group, entities, u, change))
        return derivatives.loss, _map_to_tangent_space(point, core_change, variations)

    def _update_second_moments(self, group: Group, indices: HostArray, squares: Array) -> Array:
        """Add the rows' squared norms, and return their moments' inverse roots as a column."""
        name, decay = f"factor{group[0]}", _SECOND_MOMENT_DECAY
        moments = decay * self._second_moments[name]
        self._second_moments[name] = moments + scatter_add(squares, indices, moments.shape[0])
        bias_correction = (1 - decay) / (1 - decay**self._step_count)
        return (bias_correction * take(self._second_moments[name], indices) + 1e-20)[
            :, None
        ] ** -0.5

    def get_model(self) -> Tucker:
        return _scale_entities(self._average, self._row_scales)

    def get_state(self) -> dict[str, Array]:
        return (
            add_prefix("now", self._point.to_parameters()[0])
            | add_prefix("average", self._average.to_parameters()[0])
            | add_prefix("squares", self._second_moments)
            | add_prefix("optimizer", self._momentum)
            | {"step_count": asarray_like([self._step_count], self._row_scales)}
        )

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._point = build_tucker(select_prefix("now", state))
        self._average = build_tucker(select_prefix("average", state))
        self._second_moments = select_prefix("squares", state)
        self._momentum = select_prefix("optimizer", state)
        self._step_count = int(state["step_count"][0])


def _map_to_tangent_space(
    point: Tucker, core_change: Array, variations: list[_Variation]
) -> TangentVector:
    """The first-order change in the tensor when its core and its factors change.

    The part of a factor's change that lies in the factor's span moves to the core. The Riemannian
    gradient divides a factor's derivative by the core's Gram matrix, so the change is multiplied.
    """
    core, d_factors = point.core, [None] * 3
    for group, indices, rows, change in variations:
        overlap = rows.mT @ change
        core_change = core_change + sum(multiply_mode(core, overlap, mode) for mode in group)
        gram = sum(compute_cross_gram(core, core, mode) for mode in group)
        d_factors[group[0]] = scatter_add(change @ gram, indices, point.shape[group[0]])
    return TuckerManifold.of(point).gradient_from_derivatives(point, core_change, d_factors)


def _scale_entities(model: Tucker, row_scales: Array) -> Tucker:
    bases = {group: u if group == (0,) else row_scales * u for group, u in model.bases.items()}
    return Tucker.from_validated_arrays(model.core, bases)


def _whiten_core(gradient: Array) -> Array:
    """The gradient whitened in each mode in turn, with squared norm equal to the entity rank."""
    xp = get_namespace(gradient)
    for mode, exponent in enumerate(_CORE_WHITENING_EXPONENTS):
        whitening = compute_whitening(compute_cross_gram(gradient, gradient, mode), exponent)
        gradient = multiply_mode(gradient, whitening, mode)
    return gradient * (math.sqrt(gradient.shape[1]) / (xp.sqrt(xp.sum(gradient**2)) + 1e-20))
