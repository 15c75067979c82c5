"""Preconditioned Adagrad on the core and the factors."""

import math
from collections.abc import Mapping

from tenfold._backend import (
    Array,
    Generator,
    HostArray,
    copy_array,
    create_identity,
    create_zeros,
    draw_gaussian,
    get_namespace,
    is_all_finite,
    reshape,
    set_rows,
    take,
)
from tenfold._models.tucker import Tucker
from tenfold.kg._balancing import balance_factors, compute_direction_moment, compute_whitening
from tenfold.kg._defaults import (
    WARM_START_RATE_FACTOR,
    choose_epoch_count,
    choose_penalty,
    choose_ranks,
    create_sampler,
    estimate_epoch_flops,
    get_averaging_weight,
)
from tenfold.kg._learner import Learner, Steps, Task, build_tucker, select_prefix
from tenfold.kg._softmax_loss import Batch, compute_softmax_gradient

# Adagrad's first step per entry, for entities and for the rest. Larger is faster and noisier.
_ENTITY_LEARNING_RATE, _LEARNING_RATE = 0.13, 0.04
# The standard deviation of the initial entity vectors; a larger one persists as noise.
_INITIAL_STD = 0.05
# A few directions carry most of the entities' gradient, and whitening lets the others learn as
# fast. A shorter interval, in steps, tracks them better and costs more eigendecompositions.
_WHITENING_INTERVAL, _WHITENING_DECAY = 10, 0.8
# The penalty increases over this many epochs; at full strength it can hold a small model at zero.
_PENALTY_WARMUP_EPOCHS = 3
# Adagrad's first steps are its longest and are correlated, so the rates increase over this many.
_WARMUP_STEPS = 40


class AdagradLearner(Learner):
    def __init__(self, task: Task, generator: Generator) -> None:
        self._sampler, template = create_sampler(task), task.template
        self._table_names = ["factor1"] if task.shared else ["factor1", "factor2"]
        self._is_warm_start = task.init is not None
        if task.init is None:
            arrays = self._draw_arrays(task, generator)
        else:
            arrays = balance_factors(task.init, task.tail_index, generator).to_parameters()[0]
        entity_rank = arrays["core"].shape[1]
        self.penalty = choose_penalty(task, entity_rank)
        # The keys are those of the checkpoint. "squares" has one sum of squared gradients per row,
        # which takes half the memory of one per entry.
        self._state = {
            "now": arrays,
            "average": {name: copy_array(array) for name, array in arrays.items()},
            "squares": {n: create_zeros(a.shape[:1], template) + 1e-12 for n, a in arrays.items()},
            "moments": {name: create_identity(entity_rank, template) for name in self._table_names},
        }
        self._whitening: dict[str, Array] = {}
        self._plan_epochs()

    def _plan_epochs(self) -> None:
        self.epoch_flops = estimate_epoch_flops(self._sampler, self._state["now"]["core"].shape[1])
        self.epoch_count = choose_epoch_count(self._sampler, self.epoch_flops)

    def _draw_arrays(self, task: Task, generator: Generator) -> dict[str, Array]:
        (relation_count, entity_count, _), template = task.shape, task.template
        relation_rank, entity_rank = choose_ranks(task, self._sampler)
        arrays = {
            name: _INITIAL_STD * draw_gaussian(generator, (entity_count, entity_rank), template)
            for name in self._table_names
        }
        core = draw_gaussian(generator, (relation_rank, entity_rank, entity_rank), template)
        arrays["core"] = core / math.sqrt(entity_rank)
        if relation_rank < relation_count:
            factor = draw_gaussian(generator, (relation_count, relation_rank), template)
            arrays["factor0"] = factor / math.sqrt(relation_rank)
        return arrays

    def run_epoch(self, epoch: int, generator: Generator) -> Steps:
        penalty, rate_factor = self.penalty * min((epoch + 1) / _PENALTY_WARMUP_EPOCHS, 1.0), 1.0
        if self._is_warm_start:
            penalty, rate_factor = self.penalty, WARM_START_RATE_FACTOR
        try:
            for step, (entities, batch) in enumerate(self._sampler.iter_epoch(generator)):
                warmup_factor = min((step + 1) / _WARMUP_STEPS, 1.0) if epoch == 0 else 1.0
                loss = self._take_step(entities, batch, penalty, rate_factor * warmup_factor, step)
                yield loss, len(batch.tails)
        finally:
            weight = get_averaging_weight(epoch)
            self._state["average"] = {
                name: average + weight * (self._state["now"][name] - average)
                for name, average in self._state["average"].items()
            }

    def _take_step(
        self, entities: HostArray, batch: Batch, penalty: float, rate_factor: float, step: int
    ) -> Array:
        arrays, squares = self._state["now"], self._state["squares"]
        tables = [take(arrays[name], entities) for name in self._table_names]
        gradient = compute_softmax_gradient(
            arrays["core"], arrays.get("factor0"), tables, batch, penalty
        )
        for name, table, d_table in zip(self._table_names, tables, gradient.tables, strict=True):
            if step % _WHITENING_INTERVAL == 0:
                self._update_whitening(name, d_table)
            table, row_squares = _apply_adagrad(
                table,
                take(squares[name], entities),
                d_table @ self._whitening[name],
                rate_factor * _ENTITY_LEARNING_RATE,
            )
            arrays[name] = set_rows(arrays[name], entities, table)
            squares[name] = set_rows(squares[name], entities, row_squares)
        for name, derivative in (("core", gradient.core), ("factor0", gradient.relations)):
            if derivative is not None:
                arrays[name], squares[name] = _apply_adagrad(
                    arrays[name], squares[name], derivative, rate_factor * _LEARNING_RATE
                )
        return gradient.loss

    def _update_whitening(self, name: str, gradient: Array) -> None:
        moments, moment = self._state["moments"], compute_direction_moment(gradient)
        if is_all_finite(moment):
            moments[name] = _WHITENING_DECAY * moments[name] + (1 - _WHITENING_DECAY) * moment
        self._whitening[name] = compute_whitening(moments[name])

    def get_model(self) -> Tucker:
        return build_tucker(self._state["average"])

    def get_state(self) -> dict[str, Array]:
        return {f"{key}.{n}": a for key, arrays in self._state.items() for n, a in arrays.items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._state = {key: select_prefix(key, state) for key in self._state}
        # A checkpoint keeps its ranks, even if the defaults have changed.
        self._plan_epochs()


def _apply_adagrad(
    values: Array, squares: Array, gradient: Array, learning_rate: float
) -> tuple[Array, Array]:
    """The values and the rows' sums of squares after one step. All arguments may be overwritten."""
    xp, rows = get_namespace(values), reshape(gradient, (gradient.shape[0], -1))
    squares += xp.vecdot(rows, rows) / rows.shape[1]
    rows *= (learning_rate / xp.sqrt(squares))[:, None]
    values -= reshape(rows, values.shape)
    return values, squares
