"""Initial rings, and the change of a ring's bonds."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, count_entries, draw_gaussian, permute, reshape
from tenfold._linalg.hosvd import compute_sf_hosvd
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._linalg.tt_svd import compute_tt_svd, round_chain
from tenfold._models.ring import pad_core
from tenfold._models.ring_balancing import balance_cores
from tenfold._models.ring_contraction import as_core, rotate_left
from tenfold._models.ring_ranks import validate_train_bonds

# The size of the noise in new bond directions, relative to a core's entries. Larger noise is
# amplified in fewer sweeps, and raises the error more.
_PADDING_NOISE = 0.05


@lru_cache(maxsize=64)
def compute_gaussian_sensitivity(
    squared_norm: float, sizes: tuple[int, ...], bonds: tuple[int, ...]
) -> float:
    """The expected sensitivity of a ring with Gaussian cores and this squared norm."""
    return len(sizes) * squared_norm / _compute_core_variance(squared_norm, sizes, bonds)


def _compute_core_variance(
    squared_norm: float, sizes: Sequence[int], bonds: Sequence[int]
) -> float:
    return math.exp((math.log(squared_norm) - sum(map(math.log, [*sizes, *bonds]))) / len(sizes))


def draw_random_cores(
    shape: Sequence[int],
    bonds: Sequence[int],
    squared_norm: float,
    template: Array,
    generator: Generator,
) -> list[Array]:
    """Gaussian cores whose ring has the expected squared norm `squared_norm`."""
    deviation = math.sqrt(_compute_core_variance(squared_norm, shape, bonds))
    core_shapes = zip(bonds, shape, rotate_left(bonds, 1), strict=True)
    return [deviation * draw_gaussian(generator, lengths, template) for lengths in core_shapes]


def compute_svd_cores(y: Array, bonds: Sequence[int], generator: Generator) -> list[Array]:
    """A ring within `bonds` by successive SVDs: optimal at order 2, and TT-SVD for a train."""
    start = list(bonds).index(min(bonds))
    y, bonds = permute(y, rotate_left(range(y.ndim), start)), rotate_left(bonds, start)
    closing_bond = bonds[0] if y.ndim == 2 or bonds[0] * bonds[1] <= y.shape[0] else 1
    remainder, bases = compute_sf_hosvd(y, {(0,): closing_bond * bonds[1]}, generator)
    rank = remainder.shape[0]
    second_bond = math.ceil(rank / closing_bond)
    # The first mode's directions are distributed over two bonds, and padded with zeros.
    padding = backend.asarray_like(np.eye(rank, closing_bond * second_bond), y)
    first = as_core(bases[(0,)] @ padding, closing_bond)
    remainder = reshape(padding.mT @ reshape(remainder, (rank, -1)), (closing_bond, -1))
    # The closing bond is merged with the last mode.
    lengths = [second_bond * y.shape[1], *y.shape[2:]]
    lengths[-1] *= closing_bond
    others = [reshape(remainder.mT, lengths)]
    if y.ndim > 2:
        others = compute_tt_svd(others[0], validate_train_bonds(bonds[2:], lengths), generator)
    others[0] = reshape(others[0], (second_bond, y.shape[1], -1))
    others[-1] = reshape(others[-1], (-1, y.shape[-1], closing_bond))
    return rotate_left([first, *others], -start)


def resize_bonds(
    cores: Sequence[Array], bonds: Sequence[int], sizes: Sequence[int], generator: Generator
) -> list[Array]:
    """Nearly the same ring at other bonds: the weakest directions are cut, or noise is added."""
    cores = balance_cores(cores, sizes, max_sweep_count=2)
    for n, bond in enumerate(bonds):
        if bond < cores[n].shape[0]:
            cores[n - 1], cores[n] = round_chain([cores[n - 1], cores[n]], [bond], None)
            cores = balance_cores(cores, sizes, max_sweep_count=1)
    for n, core in enumerate(cores):
        left, right = bonds[n], bonds[(n + 1) % len(bonds)]
        if (left, right) != (core.shape[0], core.shape[2]):
            noise = draw_gaussian(generator, (left, core.shape[1], right), core)
            noise = noise - pad_core(noise[: core.shape[0], :, : core.shape[2]], left, right)
            deviation = _PADDING_NOISE * math.sqrt(compute_squared_norm(core) / count_entries(core))
            cores[n] = pad_core(core, left, right) + deviation * noise
    return cores
