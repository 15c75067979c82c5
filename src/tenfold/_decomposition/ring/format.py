"""The tensor-ring format."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tenfold._data.dense import DenseData
from tenfold._data.observed import ObservedEntries
from tenfold._decomposition.format import (
    FixedRank,
    Format,
    MaxError,
    MaxParams,
    MinSensitivity,
    Shape,
    SizeConstraint,
    SkippedCandidateError,
    Solution,
)
from tenfold._decomposition.ring.bond_search import MAX_BOND_PRODUCT
from tenfold._decomposition.ring.completion import RingCompletion
from tenfold._decomposition.ring.dense import DEFAULT_SEARCH_FLOPS, DenseRing, get_search_ranks
from tenfold._decomposition.ring.solver import METHODS
from tenfold._linalg.groups import Group
from tenfold._models.ring import TensorRing
from tenfold._models.ring_ranks import compute_bond_products, validate_ring_bonds
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import limit_to_attainable_ranks
from tenfold._solver.context import SolverContext
from tenfold._solver.result import Fit
from tenfold._utils.validation import validate_choice, validate_number

# In `compress`, a bond search gets its full budget up to this many entries. Above, it gets this
# many multiplications per entry, which take about as long as a few Tucker fits.
_MAX_ENTRIES_AT_FULL_BUDGET = 1 << 19
_FLOPS_PER_ENTRY = 4000
# A bond search takes about this many sweeps.
_SEARCH_SWEEP_COUNT = 400


@dataclass(frozen=True)
class RingFormat(Format[TensorRing]):
    """The last three fields are set for a candidate of `compress`."""

    name = "ring"
    model_type = TensorRing

    method: str = "auto"
    max_sensitivity: float | None = None
    reference_tucker: Tucker | None = None
    # Under `MaxError`, only a ring with fewer parameters is returned.
    params_limit: int | None = None
    search_flops: float = DEFAULT_SEARCH_FLOPS

    def validate_rank(self, rank: Any, shape: Shape) -> tuple[int, ...]:
        return validate_ring_bonds(rank, len(shape))

    def count_min_params(self, shape: Shape) -> int:
        return sum(shape)

    def get_projection_ranks(self, rank: Any, shape: Shape) -> dict[Group, int]:
        ranks: dict[Group, int] = {(k,): r for k, r in enumerate(compute_bond_products(rank))}
        return limit_to_attainable_ranks(ranks, shape)

    def check_options(self, data: Any, size: SizeConstraint) -> None:
        method, limit = validate_choice("method", self.method, METHODS), self.max_sensitivity
        if not isinstance(size, FixedRank) and (method != "auto" or limit is not None):
            option_text = f"method={method!r}" if method != "auto" else "max_sensitivity"
            raise ValueError(
                f"{option_text} needs rank; bonds are chosen under the default's own control"
            )
        if limit is not None and method == "als":
            raise ValueError("method='als' takes no max_sensitivity; use 'auto', 'ssc' or 'ssm'")
        if limit is not None:
            validate_number("max_sensitivity", limit)

    def fit_dense(
        self, data: DenseData, size: SizeConstraint, context: SolverContext
    ) -> Solution[TensorRing]:
        solver = DenseRing(data, context, self.method, self.max_sensitivity)
        if isinstance(size, FixedRank):
            return solver.fit_to_rank(size.rank, size.init)
        if isinstance(size, MinSensitivity):
            return solver.correct_ring(size.model, size.rtol)
        if isinstance(size, MaxParams):
            return solver.fit_to_max_params(
                size.max_params, self.reference_tucker, self.search_flops
            )
        assert isinstance(size, MaxError)
        solution = solver.fit_to_rtol(
            size.rtol, self.reference_tucker, self.params_limit, self.search_flops
        )
        if solution is None:
            raise SkippedCandidateError("the search found none smaller")
        return solution

    def fit_observed(
        self, entries: ObservedEntries, size: SizeConstraint, context: SolverContext
    ) -> Solution[TensorRing]:
        solver = RingCompletion(entries, context, self.method, self.max_sensitivity)
        if isinstance(size, FixedRank):
            return solver.fit_to_rank(size.rank, size.init)
        if isinstance(size, MinSensitivity):
            return solver.correct_ring(size.model, size.rtol)
        return solver.fit_validated_rank(lambda bond: (bond,) * len(entries.shape))

    def propose_candidates(
        self, data: DenseData, size: SizeConstraint, fits: Mapping[str, Fit[Any]]
    ) -> Iterator[tuple[str, Format[Any] | str]]:
        entry_count, flops = math.prod(data.shape), DEFAULT_SEARCH_FLOPS
        if entry_count > _MAX_ENTRIES_AT_FULL_BUDGET:
            flops = min(flops, _FLOPS_PER_ENTRY * entry_count)
        reference, reason = fits["tucker"].model if "tucker" in fits else None, ""
        if reference is not None:
            rank = max(reference.rank)
            cost = (
                _SEARCH_SWEEP_COUNT * rank * (math.prod(get_search_ranks(reference)) + 2 * rank**2)
            )
            if len(data.shape) == 2:
                reason = "for a matrix it is no better than a train"
            elif cost > flops or rank > MAX_BOND_PRODUCT:
                reason = "its search would take too long"
        min_params = min((fit.model.n_params for fit in fits.values()), default=None)
        yield self.name, reason or RingFormat("auto", None, reference, min_params, flops)
