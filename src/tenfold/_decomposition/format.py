"""The interface between `run_fit` and the solvers of one format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tenfold._backend import Array
from tenfold._data.dense import DenseData
from tenfold._data.observed import ObservedEntries
from tenfold._data.scaling import DataScale
from tenfold._data.sparse import SparseData
from tenfold._data.stream import Stream
from tenfold._data.weighted import WeightedData
from tenfold._linalg.groups import Group
from tenfold._models.base import Model
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Fit
from tenfold._utils.validation import is_sequence

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class FixedRank:
    """`rank` comes from `Format.validate_rank`; `init` is in the data's coordinates."""

    rank: Any
    init: Any = None


@dataclass(frozen=True)
class MaxError:
    """`run_fit` verifies the result, and calls again with a smaller `rtol`, down to 0."""

    rtol: float


@dataclass(frozen=True)
class MaxParams:
    max_params: int


@dataclass(frozen=True)
class ValidatedRank:
    """Held-out entries choose the rank."""


@dataclass(frozen=True)
class MinSensitivity:
    """Lower the sensitivity of `model` within `rtol`, or within its present error if None."""

    model: Any
    rtol: float | None


type SizeConstraint = FixedRank | MaxError | MaxParams | ValidatedRank | MinSensitivity


@dataclass(frozen=True)
class Solution[ModelT: Model]:
    """A model and its absolute squared error, both in the coordinates of `scale`.

    `scale` is usually the `DenseData` that was fitted. `details` are further fields of the `Fit`.
    """

    model: ModelT
    squared_error: float
    scale: DataScale
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def error(self) -> float:
        return self.scale.to_relative_error(self.squared_error)


class SkippedCandidateError(Exception):
    """A candidate of `compress` has no model to offer; the message is its note."""


class Format[ModelT: Model](ABC):
    """A frozen dataclass whose fields are the format's own options, such as `shared`."""

    name: ClassVar[str]
    model_type: ClassVar[type[Model]]
    # The multiple of the data's size that `fit_dense` takes; under a lower `memory` it is streamed.
    memory_factor: ClassVar[float] = 10

    @property
    def allows_projection(self) -> bool:
        """Whether the format's constraints survive an orthogonal projection of the data."""
        return True

    def has_nonnegative_entries(self, shape: Shape, template: Array) -> bool:
        """Whether the format's constraints leave its models no negative entry."""
        return False

    @abstractmethod
    def validate_rank(self, rank: Any, shape: Shape) -> Any: ...

    @abstractmethod
    def count_min_params(self, shape: Shape) -> int: ...

    @abstractmethod
    def get_projection_ranks(self, rank: Any, shape: Shape) -> dict[Group, int]:
        """The Tucker ranks that hold any model of the validated `rank`."""

    @abstractmethod
    def fit_dense(
        self, data: DenseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[ModelT]: ...

    @abstractmethod
    def fit_observed(
        self, entries: ObservedEntries, size: SizeConstraint, context: SolverContext
    ) -> Solution[ModelT]:
        """`size` is never `MaxError` or `MaxParams`: those go to `fit_dense` on imputed data."""

    def fit_sparse(
        self, data: SparseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[ModelT]:
        raise TypeError(
            "x is a sparse array, which only cp() and tucker() take; if its absent entries are "
            "missing and not zeros, pass the others to complete()"
        )

    def fit_weighted(
        self, data: WeightedData, size: SizeConstraint, context: SolverContext
    ) -> Solution[ModelT]:
        raise TypeError(f"a {self.name} fit takes no weights")

    def fit_streamed(
        self, stream: Stream, size: SizeConstraint, context: SolverContext
    ) -> Solution[ModelT]:
        """Called in place of the projection where `is_streamed_directly` holds."""
        raise NotImplementedError

    def is_streamed_directly(self, shape: Shape) -> bool:
        return False

    def get_shared_groups(self, shape: Shape) -> tuple[Group, ...] | None:
        """The groups of modes that share a factor, or None if the solver chooses them."""
        return ()

    def validate_init(self, init: Any) -> Any:
        if not isinstance(init, self.model_type):
            expected = self.model_type.__name__
            raise TypeError(f"init must be a {expected} or None, not {type(init).__name__}")
        return init

    def check_options(self, data: Any, size: SizeConstraint) -> None:  # noqa: B027
        """Raise ValueError if the format's options do not apply to this data and size."""

    def propose_candidates(
        self, data: DenseData, size: SizeConstraint, fits: Mapping[str, Fit[Any]]
    ) -> Iterator[tuple[str, "Format[Any] | str"]]:
        """For `compress`: a name, with a format to fit or the reason to skip it.

        `fits` holds the candidates fitted so far, and is updated between two items.
        """
        yield self.name, self


def validate_factor_init[ModelT: Model](
    init: Any, model_type: type[ModelT], build_model: Callable[[], ModelT]
) -> ModelT:
    """`init` if it is a model; `build_model` converts a list of factors or TensorLy's model."""
    if isinstance(init, model_type):
        return init
    name = model_type.__name__
    if isinstance(init, Model) or not is_sequence(init):
        raise TypeError(
            f"init must be a {name} model, a list of factors, a TensorLy {name}Tensor or None, "
            f"not {type(init).__name__}"
        )
    try:
        return build_model()
    except (TypeError, ValueError) as error:
        raise type(error)(f"init is not a {name} model: {error}") from None
