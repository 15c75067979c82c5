"""The interface between the training loop and a training method."""

from abc import ABC, abstractmethod
from collections import abc
from typing import Any, ClassVar, NamedTuple

from tenfold._backend import Array, Generator, HostArray
from tenfold._linalg.groups import Group
from tenfold._models.tucker import Tucker
from tenfold.kg._tail_index import TailIndex

type Steps = abc.Generator[tuple[Any, int], None, None]


class Task(NamedTuple):
    """The training queries of a (2R, N, N) tensor; `template` gives library, device and dtype."""

    tail_index: TailIndex
    # For each of the 2R relations: whether (e, r, e) is excluded from the candidates.
    is_irreflexive: HostArray
    shared: tuple[Group, ...]
    template: Array
    # The arguments of `train`, or None where the method chooses.
    relation_rank: int | None = None
    entity_rank: int | None = None
    penalty: float | None = None
    init: Tucker | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.tail_index.shape


class Learner(ABC):
    """A training method."""

    # A run has stalled after this many epochs without progress, and may then change the penalty
    # this many times without success. More of either finds late gains and takes longer.
    max_stalled_epochs: ClassVar[int] = 6
    max_penalty_trials: ClassVar[int] = 2
    penalty: float
    # The default limit on epochs, and an estimate of the multiplications in one.
    epoch_count: int
    epoch_flops: float

    @abstractmethod
    def __init__(self, task: Task, generator: Generator) -> None: ...

    @abstractmethod
    def run_epoch(self, epoch: int, generator: Generator) -> Steps:
        """Take the epoch's steps, and yield each step's summed loss and its number of terms."""

    @abstractmethod
    def get_model(self) -> Tucker:
        """The current model, which later steps do not modify."""

    @abstractmethod
    def get_state(self) -> dict[str, Array]: ...

    @abstractmethod
    def set_state(self, state: abc.Mapping[str, Array]) -> None: ...


def build_tucker(arrays: abc.Mapping[str, Array]) -> Tucker:
    """The inverse of `to_parameters` for a link tensor: the array names imply the sharing."""
    groups = [(0,), (1,), (2,)] if "factor2" in arrays else [(0,), (1, 2)]
    structure = tuple(group for group in groups if f"factor{group[0]}" in arrays)
    return Tucker.from_parameters(arrays, structure, validate=False)


def add_prefix(prefix: str, arrays: abc.Mapping[str, Array]) -> dict[str, Array]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, state: abc.Mapping[str, Array]) -> dict[str, Array]:
    """The inverse of `add_prefix`."""
    start = f"{prefix}."
    return {key.removeprefix(start): state[key] for key in state if key.startswith(start)}
