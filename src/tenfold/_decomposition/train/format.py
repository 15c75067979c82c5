"""The tensor-train format."""

from dataclasses import dataclass
from typing import Any

from tenfold._data.dense import DenseData
from tenfold._data.observed import ObservedEntries
from tenfold._data.stream import Stream
from tenfold._decomposition.format import (
    FixedRank,
    Format,
    MaxError,
    MaxParams,
    Shape,
    SizeConstraint,
    Solution,
)
from tenfold._decomposition.ring.completion import RingCompletion
from tenfold._decomposition.ring.format import RingFormat
from tenfold._decomposition.train.dense import DenseTrain
from tenfold._decomposition.train.streamed import StreamedTrain
from tenfold._linalg.groups import Group
from tenfold._models.ring import TensorRing
from tenfold._models.ring_ranks import validate_train_bonds
from tenfold._solver.context import SolverContext


@dataclass(frozen=True)
class TrainFormat(Format[TensorRing]):
    """A validated rank is the N − 1 inner bonds."""

    name = "train"
    model_type = TensorRing
    memory_factor = 3

    def validate_rank(self, rank: Any, shape: Shape) -> tuple[int, ...]:
        return validate_train_bonds(rank, shape)

    def count_min_params(self, shape: Shape) -> int:
        return sum(shape)

    def get_projection_ranks(self, rank: Any, shape: Shape) -> dict[Group, int]:
        return RingFormat().get_projection_ranks((1, *rank), shape)

    def validate_init(self, init: Any) -> Any:
        return super().validate_init(init).to_train()

    def is_streamed_directly(self, shape: Shape) -> bool:
        return len(shape) > 3

    def fit_dense(
        self, data: DenseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[TensorRing]:
        solver = DenseTrain(data, context.generator)
        if isinstance(size, MaxError):
            return solver.fit_to_rtol(size.rtol)
        if isinstance(size, MaxParams):
            return solver.fit_to_max_params(size.max_params, context.monitor)
        assert isinstance(size, FixedRank)
        if size.init is not None:
            return RingFormat().fit_dense(data, FixedRank((1, *size.rank), size.init), context)
        return solver.fit_to_rank(validate_train_bonds(size.rank, data.x.shape))

    def fit_streamed(
        self, stream: Stream, size: SizeConstraint, context: SolverContext
    ) -> Solution[TensorRing]:
        solver = StreamedTrain(stream, context)
        if isinstance(size, FixedRank):
            return solver.fit_to_rank(size.rank, size.init)
        if isinstance(size, MaxError):
            return solver.fit_to_rtol(size.rtol)
        assert isinstance(size, MaxParams)
        return solver.fit_to_max_params(size.max_params)

    def fit_observed(
        self, entries: ObservedEntries, size: SizeConstraint, context: SolverContext
    ) -> Solution[TensorRing]:
        solver = RingCompletion(entries, context)
        if isinstance(size, FixedRank):
            return solver.fit_to_rank((1, *size.rank), size.init)
        shape = entries.shape
        return solver.fit_validated_rank(lambda bond: (1, *validate_train_bonds(bond, shape)))
