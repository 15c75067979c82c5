"""One training run: its epochs, their validation, and the best model so far."""

import math
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from tenfold._backend import Array, Generator, HostArray, is_all_finite
from tenfold._solver.monitor import Monitor
from tenfold._solver.result import Fit, Status
from tenfold.kg._adagrad_learner import AdagradLearner
from tenfold.kg._evaluate import RankingTask
from tenfold.kg._initialization import initialize_new_rows
from tenfold.kg._learner import Learner, Task, add_prefix, build_tucker, select_prefix
from tenfold.kg._model import LinkModel
from tenfold.kg._r_tucker_learner import RTuckerLearner
from tenfold.kg._riemannian_learner import RiemannianLearner
from tenfold.kg._rules import find_implied_facts, find_irreflexive_relations
from tenfold.kg._scheduler import PenaltyScheduler
from tenfold.kg._tail_index import TailIndex
from tenfold.kg._training_data import TrainingData
from tenfold.kg._triples import is_among

LEARNERS: dict[str, type[Learner]] = {
    "auto": AdagradLearner,
    "riemannian": RiemannianLearner,
    "r-tucker": RTuckerLearner,
}
# Validation ranks as many triples as this many scores allow, within these limits, and comes as
# often as keeps it to this fraction of the work. More of each selects the model more exactly.
_MAX_VALIDATION_SCORES, _MIN_VALIDATION_SIZE, _MAX_VALIDATION_SIZE = 4e8, 200, 2000
_VALIDATION_WORK_FRACTION = 0.12
# A stall lasts at least this many validations.
_MIN_STALLED_VALIDATIONS = 2
# An implied fact is trained this many times, so that it is learned even where its relation is not.
_IMPLIED_REPEATS = 5
# The fraction of the validation split that checks the implied facts, and not the run.
_RULE_CHECK_FRACTION = 0.25


class TrainingRun:
    """`options` are the validated arguments of `train` that identify the run."""

    def __init__(
        self,
        data: TrainingData,
        options: Mapping[str, Any],
        init: LinkModel | None,
        template: Array,
        monitor: Monitor,
        generator: Generator,
    ) -> None:
        self._data, self._monitor, self._seed = data, monitor, options["rng"]
        sizes = len(data.entity_ids), len(data.relation_ids)
        # A generator of its own keeps the training independent of the validation split.
        valid, implied = generator.spawn(1)[0].permutation(data.valid), data.train[:0]
        self._is_irreflexive = np.zeros(sizes[1], dtype=bool)
        self._notes = list(data.graph.notes)
        if options["rules"]:
            self._is_irreflexive = find_irreflexive_relations(data.train)
            implied, valid = self._select_implied_facts(valid)
        if not len(valid):
            self._notes.append("no triple could be held out for validation; the last epoch is kept")
        max_size = _MAX_VALIDATION_SCORES / (2 * sizes[0])
        valid = valid[: int(np.clip(max_size, _MIN_VALIDATION_SIZE, _MAX_VALIDATION_SIZE))]
        self._validation = RankingTask(valid, TailIndex([data.train, data.valid], *sizes))

        initial_model = None
        if init is not None:
            tucker, *is_new = data.convert_init(init, template)
            initial_model = initialize_new_rows(tucker, data.train, is_new[0], is_new[1], generator)
        task = Task(
            TailIndex([data.train, *[implied] * _IMPLIED_REPEATS], *sizes),
            np.tile(self._is_irreflexive, 2),
            ((1, 2),) if options["shared"] else (),
            template,
            options["relation_rank"] or None,
            options["entity_rank"] or None,
            options["penalty"],
            initial_model,
        )
        self._learner = learner = LEARNERS[options["method"]](task, generator)
        self._best = learner.get_model()
        flops = len(self._validation.queries) * sizes[0] * (self._best.rank[2] + 50)
        self._interval = max(
            math.ceil(flops / (_VALIDATION_WORK_FRACTION * learner.epoch_flops)), 1
        )
        self._scheduler = PenaltyScheduler(
            learner.penalty,
            max(learner.max_stalled_epochs, _MIN_STALLED_VALIDATIONS * self._interval),
            learner.max_penalty_trials if options["penalty"] is None else 0,
        )
        self._needs_validation = False
        # The duration of the last step and of the last validation, which `max_time` must allow for.
        self._step_seconds = self._validation_seconds = 0.0
        # `init` competes with the epochs, unless it lacks facts that the result must have learned.
        if init is not None and is_among(data.to_graph_ids(data.train), data.inherited).all():
            self._validate_model(0)

    def _select_implied_facts(self, valid: HostArray) -> tuple[HostArray, HostArray]:
        """The facts that the rules add, and the part of `valid` that took no part in the choice."""
        data = self._data
        implied = find_implied_facts(data.train, len(data.entity_ids), len(data.relation_ids))
        if not len(implied.triples):
            return implied.triples, valid
        checked, remaining = np.split(valid, [int(_RULE_CHECK_FRACTION * len(valid))])
        if not implied.is_refuted(checked):
            return implied.triples, remaining
        self._notes.append("implied facts are not trained: the validation split excludes them")
        return implied.triples[:0], remaining

    def should_continue(self) -> bool:
        monitor = self._monitor
        if self._scheduler.has_converged:
            return False
        if monitor.max_iter == math.inf and monitor.iterations >= self._learner.epoch_count:
            monitor.record_iteration_limit()
            return False
        return monitor.check_limits() and self._check_time()

    def _check_time(self) -> bool:
        """Whether another step and a validation fit in `max_time`. It sets the status if not."""
        has_time = self._monitor.remaining_seconds > self._step_seconds + self._validation_seconds
        if not has_time:
            self._monitor.interrupt(Status.TIME_LIMIT)
        return has_time

    def run_epoch(self) -> bool:
        """Train and record one epoch, and return whether it is complete and so resumable."""
        monitor, epoch, is_complete = self._monitor, self._monitor.iterations, True
        self._learner.penalty = self._scheduler.penalty
        loss_sum, term_count, start_time = 0.0, 0, time.perf_counter()
        try:
            generator = np.random.default_rng([self._seed, epoch])
            with closing(self._learner.run_epoch(epoch, generator)) as steps:
                for loss, count in steps:
                    loss_sum, term_count = loss_sum + loss, term_count + count
                    self._step_seconds = time.perf_counter() - start_time
                    start_time += self._step_seconds
                    if not (is_complete := self._check_time()):
                        break
        except FloatingPointError:
            loss_sum = math.nan
        if not (math.isfinite(loss_sum) and is_all_finite(*self._learner.get_model().arrays)):
            monitor.interrupt(Status.NONFINITE)
            self._needs_validation = False
            return False
        self._needs_validation, values = True, {"loss": float(loss_sum) / term_count}
        if self._scheduler.best_mrr < 0:
            self._best = self._learner.get_model()
        if is_complete and (epoch + 1) % self._interval == 0:
            values["validation"] = self._validate_model(epoch + 1)
        monitor.record(self._build_model, **values)
        return is_complete

    def _validate_model(self, epoch_count: int) -> float:
        """The current model's MRR, or NaN without validation triples."""
        model, start_time = self._learner.get_model(), time.perf_counter()
        self._needs_validation = False
        if not len(self._validation.queries):
            return math.nan
        mrr = float((1 / self._validation.compute_ranks(model, self._is_irreflexive)).mean())
        if self._scheduler.record_mrr(epoch_count, mrr):
            self._best = model
        self._validation_seconds = time.perf_counter() - start_time
        return mrr

    def _build_model(self) -> LinkModel:
        return self._data.build_model(self._best, self._is_irreflexive)

    def finalize_fit(self) -> Fit[LinkModel]:
        monitor, history = self._monitor, self._monitor.history
        # Out of time, a validation is run only if there is an earlier model to compare with.
        has_choice = self._scheduler.best_mrr >= 0 or monitor.status is not Status.TIME_LIMIT
        if monitor.iterations:
            column = history.setdefault("validation", [math.nan] * monitor.iterations)
            if self._needs_validation and has_choice:
                column[-1] = self._validate_model(monitor.iterations)
        # The learner's arrays are released before the model's are built.
        del self._learner
        loss = history["loss"][-1] if history else None
        return monitor.build_fit(self._build_model(), None, loss=loss, notes=tuple(self._notes))

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        progress = {
            "steering": self._scheduler.to_dict(),
            "history": self._monitor.history,
            "unjudged": self._needs_validation,
        }
        best_arrays = add_prefix("best", self._best.to_parameters()[0])
        return progress, self._learner.get_state() | best_arrays

    def set_state(self, progress: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self._learner.set_state(arrays)
        self._best = build_tucker(select_prefix("best", arrays))
        self._scheduler = PenaltyScheduler.from_dict(progress["steering"])
        self._needs_validation = progress["unjudged"]
        self._monitor.resume(progress["history"])

    def revalidate_best(self) -> None:
        """Score the best model again, after a restored run's validation sample has changed."""
        if self._scheduler.best_mrr >= 0 and len(self._validation.queries):
            ranks = self._validation.compute_ranks(self._best, self._is_irreflexive)
            self._scheduler.best_mrr = self._scheduler.reference_mrr = float((1 / ranks).mean())
