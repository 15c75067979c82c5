"""Fitting a ring to a Tucker core of the data, where long modes make that much cheaper."""

from collections.abc import Sequence
from typing import Self

from tenfold._backend import Array, Generator, adjoint
from tenfold._decomposition.ring.runner import SweepRunner
from tenfold._decomposition.ring.targets import DenseTarget, State
from tenfold._linalg.groups import Group
from tenfold._linalg.hosvd import compute_sf_hosvd
from tenfold._linalg.matrix import compute_eigh
from tenfold._linalg.reductions import compute_gram, compute_projection_error
from tenfold._models.ring import TensorRing
from tenfold._models.ring_ranks import compute_bond_products

# A mode is projected if at most this fraction of it remains; above, the saving is too small.
_MAX_KEPT_FRACTION = 0.7
# Core n spans at most R_n·R_n+1 directions of its mode. The projection keeps this many times as
# many, plus a constant: more directions lose less accuracy, and make each sweep slower.
_OVERSAMPLING_FACTOR, _OVERSAMPLING_COUNT = 1.1, 6


class ProjectedProblem:
    """`runner` sweeps on the core of a truncated target; sensitivity counts the full sizes."""

    def __init__(self, runner: SweepRunner, ranks: Sequence[int], generator: Generator) -> None:
        self.runner, target = runner, runner.target
        self._factors: list[Array | None] = [None] * len(ranks)
        group_ranks: dict[Group, int] = {
            (mode,): kept
            for mode, (rank, length) in enumerate(zip(ranks, target.shape, strict=True))
            if (kept := min(rank, target.entry_count // length)) <= _MAX_KEPT_FRACTION * length
        }
        if not (target.is_dense and group_ranks and runner.monitor.remaining_seconds):
            return
        truncation = compute_sf_hosvd(
            target.template, group_ranks, generator, use_loose_tolerance=True
        )
        self._factors = truncation.factors
        squared_norm = target.squared_norm - target.projection_squared_error
        squared_error, _ = compute_projection_error(
            target.template, squared_norm, truncation.core, self._factors
        )
        squared_error += target.projection_squared_error
        projected_target = DenseTarget(truncation.core, target.sizes, squared_error)
        self.runner = runner.replace_target(projected_target, self._expand_cores)

    @classmethod
    def from_bonds(cls, runner: SweepRunner, bonds: Sequence[int], generator: Generator) -> Self:
        products = compute_bond_products(bonds)
        ranks = [int(_OVERSAMPLING_FACTOR * product) + _OVERSAMPLING_COUNT for product in products]
        return cls(runner, ranks, generator)

    def estimate_min_squared_error(self, bonds: Sequence[int]) -> float:
        """An approximate lower bound on the squared error of any ring with these bonds."""
        target = self.runner.target
        tails = [
            float(compute_eigh(compute_gram(target.template, mode))[0][product:].sum())
            for mode, product in enumerate(compute_bond_products(bonds))
            if product < target.shape[mode] and target.is_dense
        ]
        return target.projection_squared_error + max(tails, default=0.0)

    def _expand_cores(self, cores: Sequence[Array]) -> tuple[Array, ...]:
        return TensorRing.from_validated_arrays(cores).multiply_modes(self._factors).cores

    def project_state(self, state: State) -> State:
        adjoints = [None if factor is None else adjoint(factor) for factor in self._factors]
        ring = TensorRing.from_validated_arrays(state.cores).multiply_modes(adjoints)
        return self.runner.target.create_state(ring.cores)

    def expand_state(self, state: State) -> State:
        """A state of the projected problem as one of the full problem, with the same metrics."""
        return state._replace(cores=self._expand_cores(state.cores))
