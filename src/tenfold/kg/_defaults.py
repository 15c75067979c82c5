"""Hyperparameters of the sampled-softmax methods, chosen from the graph."""

import math

import numpy as np

from tenfold.kg._batches import BatchSampler
from tenfold.kg._learner import Task

# Larger ranks are more accurate under the penalty, so the entity rank is the largest of these that
# keeps an epoch's multiplications and the table's entries within the two limits.
_ENTITY_RANKS = (32, 48, 64, 96, 128, 192, 256)
_MAX_EPOCH_FLOPS, _MAX_TABLE_ENTRIES = 3e11, 7e7
# The relation rank is this many times √(2R); more separates relations and shares less among them.
_RELATION_RANK_FACTOR = 4.5
# The penalty is _PENALTY / degree^_PENALTY_EXPONENT: an entity with few facts overfits sooner.
_PENALTY, _PENALTY_EXPONENT, _MAX_PENALTY = 0.29, 0.7, 0.11
# Above this entity rank, the penalty on the factors grows with the square root of the rank.
_PENALTY_RANK = 128
# Frequent tails weigh up to this much more at this degree and below; in denser graphs that hurts.
_FREQUENCY_WEIGHT, _SPARSE_DEGREE = 9.0, 4.5
# Rows per batch; more make an epoch faster and less effective.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 256, 2048
# Shared negative samples per batch, doubled from this many entities; more are exacter and slower.
_SAMPLE_COUNT, _LARGE_ENTITY_COUNT = 256, 20_000
# A run gets about this many multiplications, within these numbers of epochs. A small graph gets
# more epochs, up to this many steps.
_RUN_FLOPS, _MIN_EPOCHS, _EPOCHS, _MAX_EPOCHS, _SMALL_GRAPH_STEPS = 8.5e12, 6, 50, 200, 2000
# The model is an average over this many epochs or this fraction of them, whichever is more.
# A longer average has less noise and lags further behind.
_AVERAGED_EPOCHS, _AVERAGED_FRACTION = 1.5, 0.15
# Steps from `init` are this much shorter: longer ones learn new facts sooner and erase old ones.
WARM_START_RATE_FACTOR = 0.3


def _get_mean_degree(task: Task) -> float:
    return len(task.tail_index) / task.shape[1]


def create_sampler(task: Task) -> BatchSampler:
    batch_size = int(np.clip(len(task.tail_index) // 32, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
    sample_count = _SAMPLE_COUNT * (1 if task.shape[1] < _LARGE_ENTITY_COUNT else 2)
    frequency_weight = _FREQUENCY_WEIGHT * min(_SPARSE_DEGREE / _get_mean_degree(task), 1.0) ** 2
    return BatchSampler(
        task.tail_index, task.is_irreflexive, batch_size, sample_count, frequency_weight
    )


def estimate_epoch_flops(sampler: BatchSampler, entity_rank: int) -> float:
    """The multiplications for the loss, with an elementwise pass counted as several."""
    sample_flops = sampler.sample_count * (3 * entity_rank + 100)
    return len(sampler) * (8 * entity_rank**2 + 400 * entity_rank + sample_flops)


def choose_ranks(task: Task, sampler: BatchSampler) -> tuple[int, int]:
    relation_count, entity_count, _ = task.shape
    affordable_ranks = (
        rank
        for rank in _ENTITY_RANKS
        if rank <= max(64, 3 * math.sqrt(entity_count))
        and estimate_epoch_flops(sampler, rank) <= _MAX_EPOCH_FLOPS
        and rank * entity_count <= _MAX_TABLE_ENTRIES
    )
    entity_rank = task.entity_rank or max(affordable_ranks, default=_ENTITY_RANKS[0])
    relation_rank = task.relation_rank or math.ceil(_RELATION_RANK_FACTOR * relation_count**0.5)
    return min(relation_rank, relation_count), min(entity_rank, 2 * entity_count)


def choose_penalty(task: Task, entity_rank: int = _PENALTY_RANK) -> float:
    rank_factor = math.sqrt(max(entity_rank / _PENALTY_RANK, 1))
    default_penalty = rank_factor * _PENALTY * _get_mean_degree(task) ** -_PENALTY_EXPONENT
    return min(default_penalty, _MAX_PENALTY) if task.penalty is None else task.penalty


def choose_epoch_count(sampler: BatchSampler, epoch_flops: float) -> int:
    step_limit = _SMALL_GRAPH_STEPS * sampler.batch_size / len(sampler)
    max_epochs = np.clip(step_limit, _EPOCHS, _MAX_EPOCHS)
    return int(np.clip(_RUN_FLOPS / epoch_flops, _MIN_EPOCHS, max_epochs))


def get_averaging_weight(epoch: int) -> float:
    """The weight of this epoch's iterate in the running average."""
    return 1 / max(_AVERAGED_EPOCHS if epoch else 1, _AVERAGED_FRACTION * epoch)
