"""Choosing each mode's basis by its estimated cost in bits, on a sample of the mode's fibers.

Samples are in units of the noise level, where a coefficient c costs about log2(1 + c²) / 2 bits,
counting the error that it leaves.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tenfold._backend import Array, HostArray, asarray_like, reshape_to_3d, to_contiguous, to_host
from tenfold._codec.bases import MAX_BLOCK_LENGTH, Basis, compute_reflection_normal
from tenfold._codec.entropy import SMALL_ENTRY_COUNT
from tenfold._linalg.matrix import compute_eigh
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.reductions import compute_gram

# Entries on which candidates are compared; more choose a little better and take longer.
_TEST_SIZE, _MAX_PIECE_LENGTH = 1 << 15, 1 << 12
# Fibers that a factor is fitted to, for each of its rows.
_TRAINING_RATIO = 16
# Candidates for a lapped basis, of which a large chunk tries every other; and the one that a mode
# has until its turn.
_BLOCK_LENGTHS, _INITIAL_BLOCK_LENGTH = (256, 181, 128, 91, 64, 45, 32, 23, 16, 11, 8, 6, 4), 16
# Divided by the squared block length: the part of a short block's gain that contexts miss.
_SHORT_BLOCK_PENALTY = 0.25
# The relative cost of the zeros that stand for the top frequency of shorter blocks.
_PADDING_PENALTY = 0.4
# Scales a factor's precision: more costs bits in the factor, less in the core.
_FACTOR_PRECISION = 0.7
# A factor's entry q takes about this many times log2(1 + 12 q²) bits.
_FACTOR_BIT_RATIO = 0.62
# The search over ranks ends after this many in a row that do not pay.
_MAX_FAILED_RANKS = 2


class FiberSample(NamedTuple):
    """Fibers as rows, each with the number of the tensor's fibers that it stands for."""

    fibers: HostArray
    weights: HostArray

    def estimate_bits(self, coefficients: HostArray) -> float:
        squares = np.square(coefficients, dtype=np.float32)
        squares += 1
        return float(np.einsum("ij->i", np.log2(squares, out=squares)) @ self.weights) / 2


class FiberSampler:
    """Draws stratified samples in which a fiber is as likely as it is costly."""

    def __init__(self, core: HostArray, mode: int, noise: float) -> None:
        self._blocks, self._noise = reshape_to_3d(core, mode), noise
        squared_norms = np.einsum("ijk,ijk->ik", self._blocks, self._blocks).ravel()
        self._importance = np.log(1.0001 + squared_norms / (core.shape[mode] * noise**2))
        self._cumulative = np.cumsum(self._importance, dtype=np.float64)

    def draw_sample(self, count: int) -> FiberSample:
        if count >= len(self._importance):
            indices, weights = np.arange(len(self._importance)), np.ones(len(self._importance))
        else:
            spacing = self._cumulative[-1] / count
            points = (np.arange(count) + np.random.default_rng(0).random(count)) * spacing
            indices, repeats = np.unique(
                self._cumulative[:-1].searchsorted(points), return_counts=True
            )
            sizes = self._importance[indices]
            weights = np.where(sizes >= spacing, 1, repeats * spacing / sizes)
        left, right = np.divmod(indices, self._blocks.shape[2])
        return FiberSample(self._blocks[left, :, right] / self._noise, weights.astype(np.float32))


def _compute_columns(training: FiberSample) -> HostArray:
    """The HOSVD factor, as rows, of fibers scaled so that it minimizes bits and not error."""
    spectra, weights = training
    scales = weights * np.einsum("ij->i", 1 / (1 + spectra * spectra))
    gram = compute_gram(spectra * np.sqrt(scales)[:, None], 1)
    return compute_eigh(gram.astype(np.float64))[1].T


def _fit_factor(training: FiberSample, test: FiberSample) -> tuple[HostArray, float]:
    """For samples of DCT spectra: the Householder vectors of the cheapest factor, and its cost."""
    columns, length = _compute_columns(training), test.fibers.shape[1]
    # An error in a column moves its energy into the later ones; this is the cost's curvature.
    squares = np.square(test.fibers @ columns.T.astype(test.fibers.dtype))
    sensitivities = np.cumsum((1 / (1 + squares))[:, :0:-1], axis=1)[:, ::-1]
    curvatures = test.weights @ (squares[:, :-1] * sensitivities) / np.arange(length - 1, 0, -1)
    norms = np.minimum(np.sqrt(curvatures / 12) * _FACTOR_PRECISION, 2.0**24).tolist()
    # The test fibers are reflected along with the columns that remain.
    rows, vectors = np.concatenate([columns, test.fibers]), np.zeros((length - 1, length))
    best_rank, best_cost, rank, failure_count = 0, test.estimate_bits(test.fibers), 0, 0
    while rank < length - 1 and failure_count < _MAX_FAILED_RANKS:
        start, rank = rank, min(rank + 1 + rank // 2, length - 1)
        normals = np.zeros((rank - start, length))
        for index in range(start, rank):
            column = rows[index, index:] * math.copysign(norms[index], rows[index, index])
            vectors[index, index:] = np.trunc(column + np.copysign(0.4, column))
            normal = normals[index - start] = compute_reflection_normal(vectors[index], index)
            later = rows[index + 1 : rank]
            later -= (later @ (2 * normal))[:, None] * normal
        triangle = np.tril(normals @ normals.T) - np.eye(len(normals)) / 2
        rows[rank:] -= (rows[rank:] @ normals.T) @ (np.linalg.inv(triangle).T @ normals)
        factor_bits = _FACTOR_BIT_RATIO * np.log2(1 + 12 * vectors[:rank] ** 2).sum()
        cost = test.estimate_bits(rows[length:]) + factor_bits + 4 * rank + 40
        failure_count = 0 if cost < best_cost else failure_count + 1
        if cost < best_cost:
            best_rank, best_cost = rank, cost
    return vectors[:best_rank].astype(np.int32), best_cost


def _select_basis(
    sampler: FiberSampler, current: Basis, others: Sequence[Basis], block_lengths: Sequence[int]
) -> Basis:
    length, costs = current.length, dict[Basis, float]()
    test = sampler.draw_sample(max(_TEST_SIZE // length, 12))
    fibers = current.synthesize(test.fibers, 1)
    # Very long fibers are compared on evenly spaced pieces.
    piece_length = min(length, _MAX_PIECE_LENGTH)
    piece_count = max(
        min(4 * _TEST_SIZE // (len(fibers) * piece_length), length // piece_length), 1
    )
    starts = np.linspace(0, length - piece_length, piece_count, dtype=int)
    pieces = np.concatenate([fibers[:, start : start + piece_length] for start in starts], axis=1)
    for count, size in sorted({round(length / size): size for size in block_lengths}.items()):
        if count < 2:
            continue
        basis, trial = Basis(length, count), Basis(pieces.shape[1], round(pieces.shape[1] / size))
        padding = basis.frequency_count * count / length - 1
        penalty = _SHORT_BLOCK_PENALTY / size**2 + _PADDING_PENALTY * padding
        cost = test.estimate_bits(trial.analyze(pieces, 1)) * (1 + penalty)
        if costs and cost > 1.04 * min(costs.values()):
            break
        costs[basis] = cost
    for basis in others:
        # Another mode's factor is in the stream already.
        if basis.length == length and basis.reflections is not None:
            costs[basis] = test.estimate_bits(basis.analyze(fibers, 1))
    if length <= MAX_BLOCK_LENGTH:
        to_spectra = (current.matrix @ Basis(length).matrix.T).astype(fibers.dtype)
        training = sampler.draw_sample(_TRAINING_RATIO * length + 512)
        samples = (
            FiberSample(fibers @ to_spectra, weights) for fibers, weights in (training, test)
        )
        reflections, cost = _fit_factor(*samples)
        costs[Basis(length, 1, reflections if len(reflections) else None)] = cost
    return min(costs, key=costs.__getitem__)


def transform_adaptively(
    x: Array, find_noise: Callable[[HostArray], float]
) -> tuple[list[Basis], HostArray]:
    """A basis for each mode, and the core of x in them, on the host.

    `find_noise` gives the noise level for a core. The mode products run on the device of x.
    """
    is_small = math.prod(x.shape) < SMALL_ENTRY_COUNT
    sweep_count = 2 if is_small and x.ndim > 1 else 1
    block_lengths = _BLOCK_LENGTHS[:: 1 if is_small else 2]
    bases = [Basis(n, round(n / _INITIAL_BLOCK_LENGTH) if n > 32 else 1) for n in x.shape]
    for mode, basis in enumerate(bases):
        x = to_contiguous(basis.analyze(x, mode))
    noise = find_noise(to_host(x))
    for mode in [*range(x.ndim)] * sweep_count:
        current, others = bases[mode], bases[:mode] + bases[mode + 1 :]
        best = bases[mode] = _select_basis(
            FiberSampler(to_host(x), mode, noise), current, others, block_lengths
        )
        if best.block_count == current.block_count and best.reflections is current.reflections:
            continue
        if best.length <= MAX_BLOCK_LENGTH:
            x = multiply_mode(x, asarray_like(best.matrix @ current.matrix.T, x), mode)
        else:
            x = best.analyze(current.synthesize(x, mode), mode)
        x = to_contiguous(x)
    return bases, to_host(x)
