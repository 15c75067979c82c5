"""The data of a CP fit, as the normal equations of one mode after another.

A target presents its data at unit norm and mean weight 1. Factors have shape (batch, rank, size).
Equations are computed lazily from a list whose yielded modes the sweep replaces.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple, Protocol

import numpy as np

from tenfold._backend import (
    Array,
    HostArray,
    KernelCache,
    adjoint,
    cast,
    conj,
    count_entries,
    get_dtype_name,
    get_eps,
    get_namespace,
    permute,
    real,
    reshape,
    take,
    to_contiguous,
    to_device_of,
    to_double,
)
from tenfold._linalg.khatri_rao import compute_squared_residuals, find_balanced_split, iter_mttkrp
from tenfold._linalg.matrix import compute_real_dot
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._linalg.sparse_products import SparseProjector

# A sweep's cost is counted in multiply-adds of a large matrix product. Reading a dense entry from
# memory costs as much as this many, and gathering one factor value as much as this many.
_READ_COST, _GATHER_COST = 8, 16


class NormalEquations(NamedTuple):
    """One mode's right-hand side and, if entries have weights, one Gram matrix per slice."""

    right_hand_side: Array
    slice_grams: Array | None = None


class Target(Protocol):
    """The interface through which a sweep reads data."""

    shape: tuple[int, ...]
    # An array with the namespace, device and dtype of the factors.
    template: Array
    # The data was divided by this value.
    norm: float
    # The relative rounding error of the equations.
    eps: float
    # Whether `compute_squared_errors` is available.
    can_subtract: bool
    # None where the equations move values between host and device.
    kernels: KernelCache | None

    def iter_equations(
        self, factors: Sequence[Array], first_mode: int = 0
    ) -> Iterator[NormalEquations]: ...

    def compute_squared_errors(self, factors: Sequence[Array]) -> Array:
        """Return the squared errors by subtracting entries."""

    def estimate_sweep_cost(self, rank: int) -> float: ...

    def count_workspace(self, rank: int) -> int:
        """Return about the number of values that one start's equations hold at once."""


class MappedFactors(Sequence[Array]):
    """A view that applies `function(mode, factor)` on access, so that it sees replacements."""

    def __init__(self, factors: Sequence[Array], function: Callable[[int, Array], Array]) -> None:
        self._factors, self._function = factors, function

    def __len__(self) -> int:
        return len(self._factors)

    def __getitem__(self, key: int | slice) -> Array:
        if isinstance(key, slice):
            return [self[mode] for mode in range(len(self))[key]]
        return self._function(key, self._factors[key])


class DenseTarget:
    """A complete tensor in C order, which is neither copied nor cast.

    If `x` is the core of a projection, `projection_squared_error` is the discarded squared norm.
    """

    can_subtract = True

    def __init__(self, x: Array, squared_norm: float, projection_squared_error: float = 0) -> None:
        self.x, self.shape, self.eps = x, tuple(x.shape), get_eps(x)
        self.template = to_double(reshape(x, (-1,))[:1])
        self.kernels: KernelCache | None = KernelCache(x)
        self.norm = math.sqrt(squared_norm + projection_squared_error)
        self.projection_squared_error = projection_squared_error
        self._dtype, self._factor_dtype = get_dtype_name(x), get_dtype_name(self.template)

    def iter_equations(
        self, factors: Sequence[Array], first_mode: int = 0
    ) -> Iterator[NormalEquations]:
        if self._dtype != "float64":
            factors = MappedFactors(factors, lambda _, factor: cast(conj(factor), self._dtype))
        for product in iter_mttkrp(self.x, factors, first_mode):
            yield NormalEquations(cast(product, self._factor_dtype) / self.norm)

    def compute_squared_errors(self, factors: Sequence[Array]) -> Array:
        scaled = [cast(factor, self._dtype) for factor in (*factors[:-1], factors[-1] * self.norm)]
        squared_errors = to_double(compute_squared_residuals(self.x, scaled))
        return (squared_errors + self.projection_squared_error) / self.norm**2

    def estimate_sweep_cost(self, rank: int) -> float:
        return 2 * count_entries(self.x) * (rank + _READ_COST)

    def count_workspace(self, rank: int) -> int:
        return rank * _count_matricized_lengths(self.shape)


class ExpandedTarget:
    """A Tucker approximation of the data, for factors that must keep the data's coordinates."""

    can_subtract = False

    def __init__(self, core: DenseTarget, bases: Sequence[Array | None]) -> None:
        self._core, self._bases = core, bases
        self.kernels: KernelCache | None = KernelCache(core.x)
        self.template, self.norm, self.eps = core.template, core.norm, core.eps
        self.shape = tuple(
            size if basis is None else basis.shape[0]
            for size, basis in zip(core.shape, bases, strict=True)
        )

    def _project_factor(self, mode: int, factor: Array) -> Array:
        return factor if self._bases[mode] is None else factor @ conj(self._bases[mode])

    def iter_equations(
        self, factors: Sequence[Array], first_mode: int = 0
    ) -> Iterator[NormalEquations]:
        equations = self._core.iter_equations(
            MappedFactors(factors, self._project_factor), first_mode
        )
        for basis, (product, _) in zip(self._bases[first_mode:], equations, strict=True):
            yield NormalEquations(product if basis is None else product @ basis.mT)

    def compute_squared_errors(self, factors: Sequence[Array]) -> Array:
        raise NotImplementedError

    def estimate_sweep_cost(self, rank: int) -> float:
        return self._core.estimate_sweep_cost(rank)

    def count_workspace(self, rank: int) -> int:
        return self._core.count_workspace(rank)


class WeightedTarget:
    """A dense tensor with a weight for each entry; a missing entry has weight 0."""

    can_subtract = True
    kernels: KernelCache | None = None

    def __init__(self, x: Array, weights: Array) -> None:
        x, weights = to_contiguous(to_double(x)), to_contiguous(to_double(weights))
        weights = weights / get_namespace(weights).mean(weights)
        weighted_x = weights * x
        self.shape, self.template, self.eps = tuple(x.shape), x, get_eps(x)
        self.norm = math.sqrt(compute_real_dot(x, weighted_x))
        self._x, self._weighted_x, self._weights = x, weighted_x, weights

    def iter_equations(
        self, factors: Sequence[Array], first_mode: int = 0
    ) -> Iterator[NormalEquations]:
        # A slice's Gram matrix is the MTTKRP of the weights with products of pairs of components.
        batch_size, rank, _ = factors[0].shape
        first, second, pair_of_entry = self._index_pairs(rank)
        pairs = MappedFactors(factors, lambda _, z: conj(take(z, first, 1)) * take(z, second, 1))
        grams = iter_mttkrp(cast(self._weights, get_dtype_name(self._x)), pairs, first_mode)
        products = iter_mttkrp(
            self._weighted_x, MappedFactors(factors, lambda _, z: conj(z)), first_mode
        )
        for product, gram in zip(products, grams, strict=True):
            slice_grams = reshape(take(gram, pair_of_entry, 1).mT, (batch_size, -1, rank, rank))
            yield NormalEquations(product / self.norm, slice_grams)

    def _index_pairs(self, rank: int) -> list[Array]:
        """Return both components of each pair, and the pair of each Gram matrix entry."""
        first, second = np.indices((rank, rank)).reshape(2, -1)
        if self._x.dtype == self._weights.dtype:
            # A real Gram matrix is determined by its upper triangle.
            first, second = np.minimum(first, second), np.maximum(first, second)
        keys, pair_of_entry = np.unique(first * rank + second, return_inverse=True)
        return [to_device_of(index, self._x) for index in (*np.divmod(keys, rank), pair_of_entry)]

    def compute_squared_errors(self, factors: Sequence[Array]) -> Array:
        scaled = [*factors[:-1], factors[-1] * self.norm]
        return compute_squared_residuals(self._x, scaled, self._weights) / self.norm**2

    def estimate_sweep_cost(self, rank: int) -> float:
        return 2 * count_entries(self._x) * (rank * (rank + 3) / 2 + 2 * _READ_COST)

    def count_workspace(self, rank: int) -> int:
        return rank**2 * (_count_matricized_lengths(self.shape) + 4 * max(self.shape))


class CoordinateTarget:
    """A list of distinct entries. The others are zeros if `is_sparse`, and otherwise missing."""

    kernels: KernelCache | None = None

    def __init__(
        self, indices: HostArray, values: Array, shape: Sequence[int], *, is_sparse: bool
    ) -> None:
        values = to_double(values)
        self.shape, self.template, self.eps = tuple(shape), values, get_eps(values)
        self.is_sparse, self._count = is_sparse, len(indices)
        self.can_subtract = not is_sparse
        self._weight = 1.0 if is_sparse else math.prod(shape) / self._count
        self.norm = math.sqrt(self._weight * compute_squared_norm(values))
        self.projector = SparseProjector(indices, values / self.norm, shape)

    def iter_equations(
        self, factors: Sequence[Array], first_mode: int = 0
    ) -> Iterator[NormalEquations]:
        xp, (batch_size, rank, _) = get_namespace(self.template), factors[0].shape
        width = batch_size * rank

        def reduce_segments(values: Array, rows: list[Array]) -> Array:
            design = reduce(mul, rows)
            products = (values @ design)[:, 0, :]
            if self.is_sparse:
                return products
            design = permute(reshape(design, (*design.shape[:2], batch_size, rank)), (0, 2, 3, 1))
            grams = reshape(design @ adjoint(design), (-1, width * rank))
            return xp.concat([products, grams], axis=1)

        for segments in map(self.projector.get_segments, range(first_mode, len(factors))):
            tables = [adjoint(reshape(factor, (width, -1))) for factor in factors]
            sums = segments.sum_over_slices(tables, width, reduce_segments) * self._weight
            right_hand_side = reshape(sums[:width, :], (batch_size, rank, -1))
            if self.is_sparse:
                yield NormalEquations(right_hand_side)
            else:
                grams = reshape(sums[width:, :], (batch_size, rank, rank, -1))
                yield NormalEquations(right_hand_side, permute(grams, (0, 3, 1, 2)))

    def compute_squared_errors(self, factors: Sequence[Array]) -> Array:
        xp, (batch_size, rank, _) = get_namespace(self.template), factors[0].shape
        tables = [reshape(factor, (batch_size * rank, -1)).mT for factor in factors]
        block_sums = []
        for slices, values, rows in self.projector.get_segments(0).iter_blocks(
            tables, batch_size * rank
        ):
            terms = reduce(mul, rows) * take(tables[0], slices)[:, None, :]
            estimates = xp.sum(reshape(terms, (-1, batch_size, rank)), axis=2)
            residual = estimates - reshape(values, (-1, 1))
            block_sums.append(real(xp.vecdot(residual.mT, residual.mT)))
        return xp.sum(xp.stack(block_sums), axis=0) * self._weight

    def estimate_sweep_cost(self, rank: int) -> float:
        order = len(self.shape)
        gram_cost = 0 if self.is_sparse else 4 * rank
        return self._count * order * rank * (order * _GATHER_COST + gram_cost)

    def count_workspace(self, rank: int) -> int:
        return 8 * max(self.shape) * (rank if self.is_sparse else rank**2)


def _count_matricized_lengths(shape: Sequence[int]) -> int:
    split = find_balanced_split(shape)
    return math.prod(shape[:split]) + math.prod(shape[split:])
