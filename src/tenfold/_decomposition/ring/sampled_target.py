"""Ring sweeps on the observed entries of a tensor."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, conj, get_block_size, iter_slices, reshape, take
from tenfold._data.observed import ObservedEntries
from tenfold._decomposition.ring.targets import Target
from tenfold._decomposition.ring.updates import NormalEquations, Update
from tenfold._linalg.einsum import contract_arrays, get_ring_subscripts
from tenfold._linalg.entries import scatter_to_dense
from tenfold._linalg.matrix import compute_real_dot
from tenfold._linalg.reductions import compute_squared_norm
from tenfold._models.ring import TensorRing
from tenfold._models.ring_contraction import (
    TransferProducts,
    as_core,
    as_matrix,
    multiply_slices,
    rotate_left,
)

# From this fraction of observed entries, forming the full tensor is faster than gathering.
_MIN_DENSE_FRACTION = 0.02


class SampledTarget(Target):
    """Observed entries, with errors scaled so that they estimate those of the full tensor.

    Entries with `weights` 0 are held out; the other weights are 1. The dense H approximates each
    slice's own. The resulting step is shortened, if need be, to the exact minimum along its line,
    so every update of the dense solver applies.
    """

    entry_cost = 12

    def __init__(self, entries: ObservedEntries, weights: Array | None = None) -> None:
        self.shape = self.sizes = entries.shape
        self.template, self.entry_count = entries.values, entries.count
        self.indices, self._weights = entries.indices, weights
        self.training_count = round(
            entries.count if weights is None else compute_squared_norm(weights)
        )
        self.training_fraction = self.training_count / math.prod(entries.shape)
        squared_norm = compute_squared_norm(self.mask_entries(entries.values))
        self.squared_norm = squared_norm / self.training_fraction
        self.columns = [
            backend.to_device_of(np.ascontiguousarray(column), entries.values)
            for column in self.indices.T
        ]
        self._flat_indices = None
        if entries.count >= _MIN_DENSE_FRACTION * math.prod(entries.shape):
            flat_indices = np.ravel_multi_index(tuple(self.indices.T), entries.shape)
            self._flat_indices = backend.to_device_of(flat_indices, entries.values)

    def mask_entries(self, values: Array) -> Array:
        """`values` with 0 at the held-out entries."""
        return values if self._weights is None else self._weights * values

    def compute_values(self, cores: Sequence[Array]) -> Array:
        """The ring at every observed entry."""
        ring = TensorRing.from_validated_arrays(cores)
        if self._flat_indices is None:
            return ring.gather_entries(self.indices)
        return take(reshape(ring.to_dense(), (-1,)), self._flat_indices)

    def compute_residual(self, cores: Sequence[Array]) -> Array:
        """data − ring at every observed entry, held-out ones included."""
        return self.template - self.compute_values(cores)

    def compute_squared_error(self, cores: Sequence[Array]) -> float:
        residual = self.mask_entries(self.compute_residual(cores))
        return compute_squared_norm(residual) / self.training_fraction

    def sweep(self, cores: Sequence[Array], update: Update) -> tuple[Array, ...]:
        cores, fraction = list(cores), self.training_fraction
        products = list(map(TransferProducts.from_core, cores, self.sizes))
        residual = self.mask_entries(self.compute_residual(cores))
        for n, core in enumerate(cores):
            x = as_matrix(core)
            subchain = reduce(TransferProducts.concatenate, rotate_left(products, n)[1:])
            equations = NormalEquations(x, x, subchain, self.sizes[n])
            gradient = self.contract_residual(residual, cores, n) / fraction
            equations.f = x @ equations.h + gradient
            direction = update(equations) - x
            cores[n] = as_core(direction, core.shape[0])
            change = self.mask_entries(self.compute_values(cores))
            # The update is optimal for the approximate H, which fixes the slope along its line.
            assumed = compute_real_dot(direction, direction @ equations.h)
            actual = compute_squared_norm(change) / fraction
            penalty = _compute_penalty_curvature(equations, direction, gradient)
            step = min(1.0, (assumed + penalty) / (actual + penalty)) if actual else 1.0
            cores[n] = as_core(x + step * direction, core.shape[0])
            residual = residual - step * change
            products[n] = TransferProducts.from_core(cores[n], self.sizes[n])
        squared_norm, sensitivity = subchain.compute_ring_norms(products[-1])
        squared_error = backend.asarray_like(compute_squared_norm(residual) / fraction, sensitivity)
        return backend.get_namespace(x).stack([squared_error, squared_norm, sensitivity]), *cores

    def contract_residual(self, residual: Array, cores: Sequence[Array], n: int) -> Array:
        """`residual` contracted with the conjugates of all cores but n, as a matrix X."""
        others = [conj(core) for core in rotate_left(cores, n)[1:]]
        if self._flat_indices is not None:
            modes, terms = get_ring_subscripts(len(cores))
            output, *inputs = rotate_left(terms, n)
            y = scatter_to_dense(residual, self._flat_indices, math.prod(self.shape))
            equation = f"{modes},{','.join(inputs)}->{output}"
            return as_matrix(contract_arrays(equation, reshape(y, self.shape), *others))
        column, *other_columns = rotate_left(self.columns, n)
        block_length = get_block_size(residual) // max(core.shape[0] for core in cores) ** 2

        def contract_block(span: slice) -> Array:
            z = multiply_slices(others, [indices[span] for indices in other_columns])
            z = reshape(backend.permute(z, (2, 1, 0)), (-1, z.shape[0]))
            return backend.scatter_add(z * residual[span], column[span], self.shape[n], axis=1)

        spans = iter_slices(self.entry_count, max(block_length, self.shape[n]))
        return reduce(add, map(contract_block, spans)).mT


def _compute_penalty_curvature(
    equations: NormalEquations, direction: Array, gradient: Array
) -> float:
    """μ · tr(D Q Dᴴ) along the direction D, with the μ that is implied by the update."""
    updated = equations.x + direction
    penalty = compute_real_dot(updated, updated @ equations.q)
    slope = max(compute_real_dot(updated, gradient - direction @ equations.h), 0.0)
    weight = slope / penalty if penalty > 0 else 0.0
    return weight * compute_real_dot(direction, direction @ equations.q)
