"""Train fits of a tensor whose entries are all observed."""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, Generator, HostArray, adjoint, permute, reshape, to_contiguous
from tenfold._data.dense import DenseData
from tenfold._decomposition.format import Solution
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.reductions import compute_squared_norm, subtract_projection_norm
from tenfold._linalg.rounding import CANCELLATION_EPS, ROUNDING_SAFETY_FACTOR
from tenfold._linalg.tt_svd import compute_bond_spectra, compute_tt_svd, round_chain
from tenfold._models.ring import TensorRing
from tenfold._models.ring_contraction import rotate_left
from tenfold._models.ring_ranks import count_ring_params, validate_train_bonds
from tenfold._solver.monitor import Monitor
from tenfold._solver.result import Status

# Under `max_params`, bonds are chosen below this many times the uniform bond, plus as many, and
# again below a higher limit if they reach it. A higher one makes the first TT-SVD slower.
_MAX_BOND_FACTOR = 4
# Adapting the bonds takes up to about this many times as long as the uniform train.
_ADAPTED_TIME_RATIO = 10
# A difference of squared norms is used if the error limit exceeds its rounding this many times.
_MIN_ROUNDING_RATIO = 1e4
# A train above this size, and this fraction of the tensor's, is truncated once: another round costs
# as much as its TT-SVD, and saves about 1%.
_MAX_RETRUNCATED_PARAMS, _MAX_RETRUNCATED_FRACTION = 50_000, 0.03


class DenseTrain:
    """TT-SVD of the data with its modes taken in cyclic order from `start`.

    The results are rings of the data's own shape, open at the bond before mode `start`.
    """

    def __init__(self, data: DenseData, generator: Generator, start: int = 0) -> None:
        self._data, self._generator, self._start = data, generator, start
        self._x = permute(data.x, rotate_left(range(data.x.ndim), start))
        # These differ where x is the core of streamed data; parameters count by the sizes.
        self._shape, self._sizes = tuple(self._x.shape), rotate_left(data.shape, start)

    def fit_to_rank(self, bonds: Sequence[int]) -> Solution[TensorRing]:
        return self._create_solution(self._compute_cores(bonds))

    def fit_to_rtol(self, rtol: float) -> Solution[TensorRing]:
        bonds = validate_train_bonds(max(self._shape) ** len(self._shape), self._shape)
        max_squared_error = self._data.get_max_squared_error(rtol)
        cores = self._compute_cores(bonds, max_squared_error)
        squared_error, rounding_error = self._compute_squared_error(cores, 1e-3 * max_squared_error)
        max_squared_error -= squared_error + ROUNDING_SAFETY_FACTOR * rounding_error
        truncated = truncate_chain(cores, self._sizes, max_squared_error, None)
        return self._create_solution(
            cores if truncated is cores else self._refit_last_core(truncated)
        )

    def fit_to_max_params(self, max_params: int, monitor: Monitor) -> Solution[TensorRing]:
        """The best of a near-uniform train and, if time remains, one with adapted bonds."""
        shape, sizes = self._shape, self._sizes
        extra_params = max_params - sum(sizes)
        limits = [1 + extra_params // (sizes[n] + sizes[n + 1]) for n in range(len(sizes) - 1)]
        uniform_bonds = _find_uniform_bonds(validate_train_bonds(limits, shape), sizes, max_params)
        start_seconds = monitor.seconds
        uniform = self.fit_to_rank(uniform_bonds)
        if _ADAPTED_TIME_RATIO * (monitor.seconds - start_seconds) > monitor.remaining_seconds:
            monitor.interrupt(Status.TIME_LIMIT)
            return uniform
        max_bond = _MAX_BOND_FACTOR * (max(uniform_bonds) + 1)
        max_bonds = validate_train_bonds(limits, shape)
        while True:
            caps = validate_train_bonds([min(max_bond, limit) for limit in limits], shape)
            truncated = truncate_chain(self._compute_cores(caps), sizes, None, max_params)
            bonds = validate_train_bonds([core.shape[0] for core in truncated[1:]], shape)
            if caps == max_bonds or max(bonds) < max_bond or not monitor.check_limits():
                break
            max_bond *= _MAX_BOND_FACTOR
        truncated = self._refit_last_core(truncated)
        solutions = self._create_solution(truncated), self.fit_to_rank(bonds), uniform
        return min(solutions, key=lambda solution: solution.squared_error)

    def _compute_cores(
        self, bonds: Sequence[int], max_squared_error: float | None = None
    ) -> list[Array]:
        """The TT-SVD; under `max_squared_error` it is oversampled, for a later truncation."""
        is_oversampled, squared_norm = max_squared_error is not None, self._data.squared_norm
        return compute_tt_svd(
            self._x, bonds, self._generator, max_squared_error, is_oversampled, squared_norm
        )

    def _refit_last_core(self, cores: Sequence[Array]) -> list[Array]:
        """Left-orthogonal cores with the last one refitted, so that the train projects x."""
        x = self._x
        for core in cores[:-1]:
            x = multiply_mode(x, adjoint(reshape(core, (-1, core.shape[2]))), 0)
            x = reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
        return [*cores[:-1], reshape(to_contiguous(x), cores[-1].shape)]

    def _compute_squared_error(
        self, cores: Sequence[Array], max_rounding_error: float = 0.0
    ) -> tuple[float, float]:
        """The squared error of a train that projects x, and a bound on its rounding error."""
        return subtract_projection_norm(
            self._data.squared_norm,
            cores[-1],
            lambda: TensorRing.from_validated_arrays(cores).compute_squared_residual(self._x),
            max_rounding_error,
        )

    def _create_solution(self, cores: Sequence[Array]) -> Solution[TensorRing]:
        ring = TensorRing.from_validated_arrays(rotate_left(cores, -self._start))
        return Solution(ring, self._compute_squared_error(cores)[0], self._data)


def truncate_chain(
    cores: list[Array],
    sizes: Sequence[int],
    max_squared_error: float | None,
    max_params: int | None,
) -> list[Array]:
    """Truncate a left-orthogonal train within `max_squared_error`, or to `max_params`.

    The bonds' tails overlap, so their sum overstates the error. Rounding gives the true error,
    and another round uses the rest of `max_squared_error`.
    """
    rounding_error = CANCELLATION_EPS * backend.get_eps(cores[0]) * compute_squared_norm(cores[-1])
    while True:
        bonds = _choose_bonds(compute_bond_spectra(cores), sizes, max_squared_error, max_params)
        if bonds == [core.shape[0] for core in cores[1:]]:
            return cores
        truncated = round_chain(cores, bonds, None)
        if max_squared_error is None:
            assert max_params is not None
            # Greedy choices overlook that one small bond also limits all the others.
            limits = [core.shape[0] for core in cores[1:]]
            uniform = round_chain(cores, _find_uniform_bonds(limits, sizes, max_params), None)
            margin = compute_squared_norm(uniform[-1]) - compute_squared_norm(truncated[-1])
            return uniform if margin > rounding_error else truncated
        is_large = sum(map(backend.count_entries, truncated)) > max(
            _MAX_RETRUNCATED_PARAMS, _MAX_RETRUNCATED_FRACTION * math.prod(sizes)
        )
        if is_large or max_squared_error <= _MIN_ROUNDING_RATIO * rounding_error:
            return truncated
        increase = compute_squared_norm(cores[-1]) - compute_squared_norm(truncated[-1])
        cores, max_squared_error = truncated, max_squared_error - increase - rounding_error


def _find_uniform_bonds(
    limits: Sequence[int], sizes: Sequence[int], max_params: int
) -> tuple[int, ...]:
    """The largest uniform bonds within `limits` and `max_params`, some of them raised by 1."""

    def limit_bonds(bonds: Iterable[int]) -> tuple[int, ...]:
        return validate_train_bonds(list(map(min, bonds, limits)), sizes)

    def count_params(bonds: Sequence[int]) -> int:
        return count_ring_params((1, *bonds), sizes)

    ranks = range(1, max(limits) + 1)
    rank = bisect(ranks, max_params, key=lambda rank: count_params(limit_bonds(repeat(rank))))
    bonds = limit_bonds(repeat(rank))
    for n in range(len(bonds)):
        raised = limit_bonds((*bonds[:n], bonds[n] + 1, *bonds[n + 1 :]))
        bonds = raised if count_params(raised) <= max_params else bonds
    return bonds


def _choose_bonds(
    spectra: Sequence[HostArray],
    sizes: Sequence[int],
    max_squared_error: float | None,
    max_params: int | None,
) -> list[int]:
    """Greedily drop the squared singular value that is least per parameter saved."""
    bonds = [1, *map(len, spectra), 1]

    def count_slice_params(n: int) -> int:
        return bonds[n] * sizes[n] + sizes[n + 1] * bonds[n + 2]

    remaining_squared_error = np.inf if max_squared_error is None else max_squared_error
    while max_params is None or count_ring_params(bonds[:-1], sizes) > max_params:
        costs = [
            spectrum[bonds[n + 1] - 1] / count_slice_params(n)
            if bonds[n + 1] > 1 and spectrum[bonds[n + 1] - 1] <= remaining_squared_error
            else np.inf
            for n, spectrum in enumerate(spectra)
        ]
        n = int(np.argmin(costs))
        if costs[n] == np.inf:
            break
        bonds[n + 1] -= 1
        remaining_squared_error -= float(spectra[n][bonds[n + 1]])
    # The last step may have freed more than was needed, which other bonds can take back.
    while max_params is not None:
        spare_count = max_params - count_ring_params(bonds[:-1], sizes)
        gains = {
            n: spectrum[bonds[n + 1]] / count_slice_params(n)
            for n, spectrum in enumerate(spectra)
            if bonds[n + 1] < len(spectrum) and count_slice_params(n) <= spare_count
        }
        if not gains:
            break
        bonds[1 + max(gains, key=gains.__getitem__)] += 1
    return bonds[1:-1]
