"""One sweep over the cores of a ring, sharing contractions between adjacent cores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from operator import add
from typing import NamedTuple

from tenfold import _backend as backend
from tenfold._backend import (
    Array,
    Generator,
    adjoint,
    get_block_size,
    get_namespace,
    iter_slices,
    reshape,
    to_contiguous,
)
from tenfold._decomposition.ring.initialization import (
    compute_gaussian_sensitivity,
    draw_random_cores,
)
from tenfold._decomposition.ring.updates import NormalEquations, Update
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.ring import TensorRing
from tenfold._models.ring_contraction import (
    CoreTree,
    TransferProducts,
    as_complement,
    as_core,
    as_matrix,
    merge_cores,
)
from tenfold._models.ring_ranks import compute_bond_products

# Below this fraction of ‖Y‖², a sweep's squared error has too few correct digits and is
# recomputed from the residual, which costs half a sweep.
_MIN_RELIABLE_SQUARED_ERROR = 1e-8
# Terms cancel in a ring with more than this many times a Gaussian ring's sensitivity, and that
# fraction grows with this power of the excess.
_MAX_BENIGN_SENSITIVITY, _CANCELLATION_EXPONENT = 10.0, 1.5
# An entry of merged cores is formed, copied and contracted for this many multiplications.
_MERGED_ENTRY_FLOPS = 60


class State(NamedTuple):
    """A ring with its metrics, on the host."""

    cores: tuple[Array, ...]
    squared_error: float
    squared_norm: float
    sensitivity: float

    @property
    def bonds(self) -> tuple[int, ...]:
        return tuple(core.shape[0] for core in self.cores)


def get_squared_error(state: State) -> float:
    return state.squared_error


class Target(ABC):
    """The data that a ring is fitted to.

    Where the target is the core of a larger tensor, `sizes` are that tensor's mode sizes, which
    sensitivity counts, and `projection_squared_error` is part of every squared error.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    # An array in the target's library, device and dtype.
    template: Array
    entry_count: int
    squared_norm: float
    projection_squared_error = 0.0
    # The cost of an entry in a sweep, relative to one of a dense tensor.
    entry_cost = 1
    # Whether `sweep` minimises exactly over each core, takes a batch of rings, and reads no value
    # from the device.
    is_dense = False

    @abstractmethod
    def compute_squared_error(self, cores: Sequence[Array]) -> float:
        """‖Y − ring‖², from the residual."""

    @abstractmethod
    def sweep(self, cores: Sequence[Array], update: Update) -> tuple[Array, ...]:
        """Update every core once. Returns the metrics, then the cores.

        The metrics have shape (3, ...), in the order of `State`'s fields.
        """

    def bind_kernel[Result](
        self, kernel: Callable[..., Result], bonds: Sequence[int], batch_size: int
    ) -> Callable[..., Result]:
        """`kernel` with this target as its first argument, for sweeps on rings of these bonds."""
        return partial(kernel, self)

    def count_sweep_flops(self, bonds: Sequence[int]) -> float:
        """The multiplications of one sweep."""
        products = compute_bond_products(bonds)
        core_flops = sum(k * k * (2 * k + 3 * n) for k, n in zip(products, self.shape, strict=True))
        return core_flops + 2.0 * self.entry_cost * self.entry_count * max(products)

    def is_error_reliable(self, state: State) -> bool:
        """Whether the squared error from `sweep` is well above its rounding error."""
        fraction = (state.squared_error - self.projection_squared_error) / self.squared_norm
        if not fraction >= _MIN_RELIABLE_SQUARED_ERROR:
            return False
        unit = compute_gaussian_sensitivity(self.squared_norm, self.sizes, state.bonds)
        max_ratio = (fraction / _MIN_RELIABLE_SQUARED_ERROR) ** (1 / _CANCELLATION_EXPONENT)
        return state.sensitivity <= _MAX_BENIGN_SENSITIVITY * unit * max_ratio

    def create_state(self, cores: Sequence[Array], squared_error: float | None = None) -> State:
        first, second = CoreTree(cores, self.sizes).halves
        norms = get_namespace(cores[0]).stack(first.products.compute_ring_norms(second.products))
        if squared_error is None:
            squared_error = self.compute_squared_error(cores)
        return State(tuple(cores), squared_error, *backend.to_host(norms).tolist())

    def draw_random_state(self, bonds: Sequence[int], generator: Generator) -> State:
        return self.create_state(
            draw_random_cores(self.shape, bonds, self.squared_norm, self.template, generator)
        )


class DenseTarget(Target):
    """A tensor Y whose entries are all observed."""

    is_dense = True

    def __init__(
        self, y: Array, sizes: Sequence[int] | None = None, projection_squared_error: float = 0.0
    ) -> None:
        self.template, self._kernels = to_contiguous(y), backend.KernelCache(y)
        self.shape, self.sizes = tuple(y.shape), tuple(sizes or y.shape)
        self.entry_count = math.prod(self.shape)
        self.projection_squared_error = projection_squared_error
        self.squared_norm = compute_squared_norm(self.template) + projection_squared_error

    def compute_squared_error(self, cores: Sequence[Array]) -> float:
        ring = TensorRing.from_validated_arrays(cores)
        return self.projection_squared_error + ring.compute_squared_residual(self.template)

    def bind_kernel[Result](
        self, kernel: Callable[..., Result], bonds: Sequence[int], batch_size: int
    ) -> Callable[..., Result]:
        row_count = math.prod(self.shape[: _find_cheapest_split(self.shape, tuple(bonds))])
        width = max(compute_bond_products(bonds))
        length = row_count + self.entry_count // row_count + len(bonds) * width
        return self._kernels.wrap_kernel(kernel, partial(kernel, self), batch_size * width * length)

    def sweep(self, cores: Sequence[Array], update: Update) -> tuple[Array, ...]:
        """Y is read twice, whatever the order."""
        xp = get_namespace(self.template)
        middle = _find_cheapest_split(self.shape, tuple([core.shape[-3] for core in cores]))
        matrix = reshape(self.template, (math.prod(self.shape[:middle]), -1))
        first = CoreTree(cores[:middle], self.sizes[:middle])
        second = CoreTree(cores[middle:], self.sizes[middle:])
        f = _compute_right_hand_side(matrix, second)
        first, _ = _update_cores(f, first, second.products, update)
        f = _compute_right_hand_side(matrix.mT, first)
        second, equations = _update_cores(f, second, first.products, update)
        last = second.cores[-1]
        last_products = TransferProducts.from_core(last, equations.size)
        squared_norm, sensitivity = equations.subchain.compute_ring_norms(last_products)
        inner = backend.real(xp.sum(backend.conj(as_matrix(last)) * equations.f, axis=(-2, -1)))
        squared_error = self.squared_norm - 2 * inner + squared_norm
        return xp.stack([squared_error, squared_norm, sensitivity]), *first.cores, *second.cores


@lru_cache(maxsize=1024)
def _find_cheapest_split(shape: tuple[int, ...], bonds: tuple[int, ...]) -> int:
    """The number of leading modes in the unfolding that makes a sweep cheapest."""

    def count_flops(middle: int) -> int:
        rows, columns = math.prod(shape[:middle]), math.prod(shape[middle:])
        merged_length = rows * (middle > 1) + columns * (middle < len(shape) - 1)
        return bonds[middle] * (rows * columns + _MERGED_ENTRY_FLOPS * merged_length)

    return min(range(1, len(shape)), key=count_flops)


def _iter_complement_blocks(tree: CoreTree) -> Iterator[tuple[slice, Array]]:
    """The rows of the merged cores' Z, in blocks if the whole matrix would be large."""
    cores = tree.cores
    row_count = math.prod([core.shape[-2] for core in cores])
    column_count = cores[0].shape[-3] * cores[-1].shape[-1]
    block_size = get_block_size(cores[0])
    if len(cores) == 1 or row_count * column_count <= 2 * block_size:
        yield slice(0, row_count), as_complement(tree.merged)
        return
    outer, inner = (half.merged for half in tree.halves)
    stride = inner.shape[-2]
    for span in iter_slices(outer.shape[-2], block_size // (stride * column_count)):
        rows = slice(span.start * stride, span.stop * stride)
        yield rows, as_complement(merge_cores(outer[..., span, :], inner))


def _compute_right_hand_side(matrix: Array, other: CoreTree) -> Array:
    """F, shaped as a core, for the merged cores whose indices are the rows of `matrix`."""
    blocks = _iter_complement_blocks(other)
    f = reduce(add, (adjoint(z) @ matrix[:, columns].mT for columns, z in blocks))
    left, right = other.cores[-1].shape[-1], other.cores[0].shape[-3]
    return reshape(f, (*f.shape[:-2], left, right, -1)).mT


def _update_cores(
    f: Array, tree: CoreTree, subchain: TransferProducts, update: Update
) -> tuple[CoreTree, NormalEquations]:
    """The updated cores of `tree`, and the equations of its last core.

    `f` is F for the merged cores, and `subchain` holds the products of the rest of the ring.
    """
    *batch, left, _, right = f.shape
    if len(tree.cores) == 1:
        equations = NormalEquations(as_matrix(tree.cores[0]), as_matrix(f), subchain, tree.sizes[0])
        return CoreTree([as_core(update(equations), left)], tree.sizes), equations
    first, second = tree.halves
    bond, length, _ = second.merged.shape[-3:]
    f = reshape(f, (*batch, -1, length * right))
    first_f = f @ adjoint(reshape(second.merged, (*batch, bond, -1)))
    first_f = reshape(first_f, (*batch, left, -1, bond))
    first, _ = _update_cores(first_f, first, second.products.concatenate(subchain), update)
    second_f = adjoint(reshape(first.merged, (*batch, -1, bond))) @ f
    second_f = reshape(second_f, (*batch, bond, length, right))
    second, last = _update_cores(second_f, second, subchain.concatenate(first.products), update)
    return CoreTree.from_halves(first, second), last
