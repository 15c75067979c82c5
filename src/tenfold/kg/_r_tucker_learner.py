"""R-TuckER: Riemannian SGD with momentum and a normalized gradient, on the paper's schedules."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tenfold._backend import Array, Generator, iter_slices
from tenfold._models.tucker import Tucker
from tenfold.kg._initialization import create_initial_point
from tenfold.kg._learner import Learner, Steps, Task, build_tucker
from tenfold.kg._logistic_loss import LogisticLoss
from tenfold.riemann import SGD, TuckerManifold

# The paper's values. The step length decays every epoch, and the penalty falls to 1e-5 of its
# initial value over 350 epochs.
BATCH_SIZE, _EPOCH_COUNT, _MOMENTUM = 512, 1450, 0.8
_STEP_LENGTH, _STEP_DECAY = 2000.0, 0.9981
_PENALTY, _PENALTY_DECAY, _PENALTY_EPOCHS = 1e-4, 1e-5, 350
# Those values are for tensors of about this many entries. A step is a length in the tensor's own
# norm, so it scales with the square root of the size, and the penalty with its inverse.
_REFERENCE_SIZE = 6e10
# The reported loss is that of this many queries per batch; more are less noisy and slower.
_VALUE_COUNT = 8


class RTuckerLearner(Learner):
    max_stalled_epochs, max_penalty_trials = 250, 0

    def __init__(self, task: Task, generator: Generator) -> None:
        self._tail_index = task.tail_index
        self._queries = np.flatnonzero(task.tail_index.find_query_starts())
        self._scale = math.sqrt(math.prod(task.shape) / _REFERENCE_SIZE)
        self.penalty = _PENALTY / self._scale if task.penalty is None else task.penalty
        # The paper takes (10, 200) for 11 relations and (200, 40) for 237.
        relation_rank = task.relation_rank or min(task.shape[0] // 2, 200)
        entity_rank = task.entity_rank or (
            200 if relation_rank < 20 and task.shape[1] > 5000 else 40
        )
        # A random point has the norm of one step, so the first steps dominate it.
        self._point = create_initial_point(
            task, (relation_rank, entity_rank), self._scale * _STEP_LENGTH, generator
        )
        self._momentum: dict[str, Any] = {}
        self.epoch_count = _EPOCH_COUNT
        self.epoch_flops = len(self._queries) * task.shape[1] * (3 * entity_rank + 100)

    def run_epoch(self, epoch: int, generator: Generator) -> Steps:
        optimizer = SGD(self._scale * _STEP_LENGTH * _STEP_DECAY**epoch, _MOMENTUM, normalize=True)
        penalty = self.penalty * _PENALTY_DECAY ** min(epoch / _PENALTY_EPOCHS, 1)
        order, manifold = generator.permutation(self._queries), TuckerManifold.of(self._point)
        for span in iter_slices(len(order), BATCH_SIZE):
            loss = LogisticLoss(self._tail_index, order[span], penalty, _VALUE_COUNT)
            value, gradient = manifold.value_and_gradient(self._point, loss)
            self._point, self._momentum = optimizer.step(self._point, gradient, self._momentum)
            yield value, 1

    def get_model(self) -> Tucker:
        return self._point

    def get_state(self) -> dict[str, Array]:
        return self._point.to_parameters()[0] | self._momentum

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._point = build_tucker(state)
        self._momentum = {key: state[key] for key in state if key.startswith("momentum")}
