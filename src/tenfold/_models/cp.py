"""The canonical polyadic (CP) model: a sum of rank-1 tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from operator import mul
from typing import Any, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, conj, get_namespace, real, reshape, take
from tenfold._linalg.groups import Group, list_per_mode
from tenfold._linalg.khatri_rao import compute_khatri_rao, find_balanced_split, iter_mttkrp
from tenfold._linalg.matrix import (
    compute_eigh,
    compute_householder_basis,
    compute_norm,
    compute_svd,
    ldexp,
)
from tenfold._models.base import Model
from tenfold._models.cancellation import is_accurate_sum
from tenfold._models.parameters import Structure, preserve_labels, with_full_precision
from tenfold._models.reading import EntryReader
from tenfold._models.transform import FactorModel
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import Shared, list_groups, split_groups, validate_shared_groups
from tenfold._utils.validation import is_sequence, validate_mode

# Above this rank, a spectrum comes from Gram matrices, at cost R³ and half the digits, not R⁴.
_MAX_ORTHOGONALIZED_RANK = 64


class CP(FactorModel):
    """The tensor Σ_r weights[r] · A_0[:, r] ⊗ … ⊗ A_N−1[:, r], also known as PARAFAC.

    The arrays are kept as given. A fitted model has unit columns and is sorted by weight, and
    `normalize` brings any other into that form.

    Parameters
    ----------
    weights : array of shape (rank,), or None
        One weight per component; None stands for ones.
    factors : sequence of array
        One (size, rank) matrix per mode, for two or more modes.
    shared : sequence of int, or sequence of those, default=()
        One group of modes, or several. The modes of a group must be given the same factor.

    References
    ----------
    T. G. Kolda and B. W. Bader, "Tensor decompositions and applications", SIAM Review, 2009.

    Examples
    --------
    >>> import numpy as np
    >>> a = np.ones((50, 2))
    >>> CP([3.0, 1.0], [a, a, np.ones((7, 2))], shared=(0, 1))
    CP(shape=(50, 50, 7), rank=2, shared=((0, 1),), dtype=float64, n_params=116)
    """

    kind = "cp"
    weights: Array
    bases: dict[Group, Array]

    def __init__(self, weights: Any, factors: Sequence[Any], shared: Shared = ()) -> None:
        if isinstance(factors, Model) or not is_sequence(factors):
            raise TypeError(f"factors must be a list of matrices, not {type(factors).__name__}")
        arrays = [factors[mode] for mode in range(len(factors))]
        if len(arrays) < 2:
            raise ValueError(f"factors must be two or more, one per mode, not {len(arrays)}")
        arrays = backend.as_family("factors", arrays)
        shape = _validate_factor_shapes(arrays)
        rank = arrays[0].shape[1]
        if weights is None or isinstance(weights, list | tuple):
            values = np.ones(rank) if weights is None else backend.as_floating("weights", weights)
            weights = backend.asarray_like(values.real, arrays[0])
            if np.iscomplexobj(values):
                weights = backend.to_device_of(values, weights)
        weights, *arrays = backend.as_family("weights and factors", [weights, *arrays])
        if tuple(weights.shape) != (rank,):
            raise ValueError(
                f"weights must have shape ({rank},), one per column of the factors, "
                f"not {tuple(weights.shape)}"
            )
        if not backend.is_all_finite(weights, *arrays):
            raise ValueError("weights and factors must be finite, but hold a NaN or an infinity")
        groups, xp = (
            list_groups(validate_shared_groups(shared, shape), len(shape)),
            get_namespace(weights),
        )
        for first, *others in groups:
            if not all(bool(xp.all(arrays[mode] == arrays[first])) for mode in others):
                raise ValueError(f"shared modes {(first, *others)} were given different factors")
        vars(self).update(weights=weights, bases={group: arrays[group[0]] for group in groups})

    @classmethod
    def from_validated_arrays(cls, weights: Array, bases: Mapping[Group, Array]) -> Self:
        """A model of arrays that are known to be valid.

        :meta private:
        """
        model = cls.__new__(cls)
        vars(model).update(weights=weights, bases=dict(sorted(bases.items())))
        return model

    @classmethod
    def from_parameters(
        cls, arrays: Mapping[str, Array], structure: Structure, *, validate: bool = True
    ) -> Self:
        bases = {tuple(group): arrays[f"factor{group[0]}"] for group in structure}
        if not validate:
            return cls.from_validated_arrays(arrays["weights"], bases)
        modes = sorted(mode for group in structure for mode in group)
        if modes != list(range(len(modes))):
            raise ValueError(f"groups {structure} must name each mode once")
        return cls(arrays["weights"], list_per_mode(bases, len(modes)), list(bases))

    def to_parameters(self) -> tuple[dict[str, Array], Structure]:
        factors = {f"factor{group[0]}": factor for group, factor in self.bases.items()}
        return {"weights": self.weights} | factors, tuple(self.bases)

    @classmethod
    def from_tensorly(cls, cp: Any) -> Self:
        """The model of a TensorLy `CPTensor`, or of any (weights, factors) pair."""
        weights, factors = cp
        return cls(weights, factors)

    def to_tensorly(self) -> tuple[Array, list[Array]]:
        """The (weights, factors) pair that TensorLy's functions and `CPTensor` accept."""
        return self.weights, list(self.factors)

    @cached_property
    def factors(self) -> tuple[Array, ...]:
        """One (size, rank) matrix per mode: the same object for modes that share."""
        return tuple(list_per_mode(self.bases, sum(map(len, self.bases))))

    @property
    def shared(self) -> tuple[Group, ...]:
        """The groups of modes that share a factor."""
        return tuple(group for group in self.bases if len(group) > 1)

    def _compute_shape(self) -> tuple[int, ...]:
        return tuple(factor.shape[0] for factor in self.factors)

    @property
    def rank(self) -> int:
        """The number of components."""
        return int(self.weights.shape[0])

    def _list_operands(self) -> list[Array]:
        return [self.weights, *self.factors]

    def _get_format_summary(self) -> dict[str, Any]:
        return {"shared": self.shared, "sensitivity": self.sensitivity()}

    @preserve_labels
    def normalize(self) -> Self:
        """The same tensor with unit columns, sorted by decreasing magnitude of weight.

        The largest entry of each column is positive. The remaining sign or phase goes to the first
        factor that has negative or complex entries and can absorb it, or else stays in the weight.
        """
        model, exponent = self.map_arrays(backend.detach).normalize_exponents()
        xp, weights, bases = get_namespace(self.weights), model.weights, {}
        for group, factor in model.bases.items():
            norms = xp.linalg.vector_norm(factor, axis=0)
            # A zero column becomes a constant one, at weight 0.
            factor = xp.where(norms > 0, factor, xp.ones_like(factor))
            peaks = xp.take_along_axis(factor, xp.argmax(xp.abs(factor), axis=0)[None, :], axis=0)
            phases = _compute_phases(peaks[0, :])
            bases[group] = factor / (phases * xp.linalg.vector_norm(factor, axis=0))
            weights = reduce(mul, [phases * norms] * len(group), weights)
        for group, factor in model.bases.items():
            if backend.is_complex(factor):
                can_absorb_phase = len(group) == 1
            else:
                can_absorb_phase = len(group) % 2 == 1 and bool(xp.any(factor < 0))
            if can_absorb_phase:
                bases[group] = bases[group] * _compute_phases(weights)
                weights = xp.astype(xp.abs(weights), weights.dtype)
                break
        order = xp.argsort(-xp.abs(weights))
        bases = {g: backend.to_contiguous(take(factor, order, 1)) for g, factor in bases.items()}
        with np.errstate(over="ignore"):
            model = self.from_validated_arrays(ldexp(take(weights, order), exponent), bases)
        return model.check_finite("a component's norm is too large for the model's dtype")

    @with_full_precision
    def sensitivity(self) -> float:
        """The expected squared change of the tensor per unit variance of noise in the factors.

        Each weight is spread over its columns so that this is least. It is then
        N (Π_n I_n)^(1/N) Σ_r ‖component r‖^(2 − 2/N), and is large where components cancel.
        """
        model, exponent = self.map_arrays(backend.detach).normalize_exponents()
        squared_norms = reduce(mul, _list_squared_norms(model))
        power = 1 - 1 / self.ndim
        value = np.sum(backend.to_host(squared_norms).astype(float) ** power)
        with np.errstate(over="ignore"):
            value = value and value * np.exp2(2 * power * exponent)
        return float(value * compute_sensitivity_coefficient(self.shape, self.shared))

    def compute_noise_gains(self) -> dict[str, Array]:
        squared_norms = _list_squared_norms(self)
        gains = {"weights": reduce(mul, squared_norms[1:])}
        for (mode, *others), factor in self.bases.items():
            other_squared_norms = reduce(mul, squared_norms[: mode + 1] + squared_norms[mode + 2 :])
            # The occurrences of a shared factor are correlated along the column itself.
            occurrences = (len(others) + 1) * (1 + len(others) / factor.shape[0])
            gains[f"factor{mode}"] = occurrences * other_squared_norms[None, :]
        return gains

    @with_full_precision
    def norm(self) -> Array:
        """The Frobenius norm as a 0-d array, accurate even for a difference of near equals."""
        (model, exponent), xp = self.rescale_if_needed(), get_namespace(self.weights)
        gram = real(_compute_gram(model, model, range(self.ndim)))
        if is_accurate_sum(squared_norm := xp.sum(gram), xp.sum(xp.abs(gram))):
            return ldexp(xp.sqrt(squared_norm), exponent)
        compressed = _compress_modes(model, range(self.ndim))
        return ldexp(compute_norm(xp.sum(compressed, axis=1)), exponent)

    @with_full_precision
    def spectrum(self, mode: int) -> Array:
        """The singular values of a mode's unfolding, largest first."""
        mode = validate_mode("mode", mode, self.ndim)
        model, exponent = self.map_arrays(backend.detach).normalize_exponents()
        others = [other for other in range(self.ndim) if other != mode]
        if self.rank <= _MAX_ORTHOGONALIZED_RANK:
            compressed = _compress_modes(model, others)
        else:
            eigenvalues, vectors = compute_eigh(_compute_gram(model, model, others))
            compressed = adjoint(vectors * backend.asarray_like(np.sqrt(eigenvalues), vectors))
        return ldexp(compute_svd(model.factors[mode] @ compressed.mT)[1], exponent)

    def _compute_design(self, mode: int) -> Array:
        others = [factor.mT for other, factor in enumerate(self.factors) if other != mode]
        return compute_khatri_rao([self.weights[:, None], *others])

    @preserve_labels
    def to_tucker(self) -> Tucker:
        """The same tensor as a Tucker model, whose core holds the weights on its diagonal.

        A factor with fewer rows than columns is absorbed into the core.
        """
        identity = backend.create_identity(self.rank, self.weights)
        bases, inner = {}, {}
        for group, factor in self.bases.items():
            is_wide = factor.shape[0] < self.rank
            bases[group] = backend.create_identity(factor.shape[0], factor) if is_wide else factor
            inner[group] = factor if is_wide else identity
        return Tucker.from_validated_arrays(
            self.from_validated_arrays(self.weights, inner).to_dense(), bases
        )

    def multiply_modes(self, matrices: Sequence[Array | None]) -> Self:
        bases = {}
        for group in split_groups(list(self.bases), list(map(id, matrices))):
            matrix, factor = matrices[group[0]], self.factors[group[0]]
            bases[group] = factor if matrix is None else matrix @ factor
        return self.from_validated_arrays(self.weights, bases)

    def scale_by_power_of_two(self, exponent: int) -> Self:
        return self.from_validated_arrays(ldexp(self.weights, exponent), self.bases)

    def select_slices(self, rows: Sequence[Array | None]) -> Self:
        bases: dict[Group, Array] = {
            (mode,): factor if indices is None else take(factor, indices)
            for mode, (factor, indices) in enumerate(zip(self.factors, rows, strict=True))
        }
        return self.from_validated_arrays(self.weights, bases)

    def _scale(self, scalar: Any) -> Self:
        return self.from_validated_arrays(self.weights * scalar, self.bases)

    def _list_common_groups(self, other: "CP") -> list[Group]:
        if self.bases.keys() == other.bases.keys():
            return list(self.bases)
        groups = {group: group for group in other.bases}
        return split_groups(list(self.bases), list_per_mode(groups, self.ndim))

    def _add(self, other: Self) -> Self:
        xp = get_namespace(self.weights)
        bases = {
            group: xp.concat([self.factors[group[0]], other.factors[group[0]]], axis=1)
            for group in self._list_common_groups(other)
        }
        return self.from_validated_arrays(xp.concat([self.weights, other.weights]), bases)

    def _multiply_entries(self, other: Self) -> Self:
        rank = self.rank * other.rank
        self.check_memory(f"a product of rank {rank}", rank * sum(self.shape))
        bases = {
            group: compute_khatri_rao([self.factors[group[0]], other.factors[group[0]]])
            for group in self._list_common_groups(other)
        }
        return self.from_validated_arrays(compute_khatri_rao([self.weights, other.weights]), bases)

    def _create_ones(self) -> Self:
        return self.map_arrays(lambda array: get_namespace(array).ones_like(array[..., :1]))

    def drop_modes(self, modes: Sequence[int]) -> Self:
        kept = [mode for mode in range(self.ndim) if mode not in modes]
        weights = reduce(mul, (self.factors[mode][0, :] for mode in modes), self.weights)
        groups = {g: tuple(kept.index(mode) for mode in g if mode in kept) for g in self.bases}
        return self.from_validated_arrays(
            weights, {groups[g]: factor for g, factor in self.bases.items() if groups[g]}
        )

    def _compute_dense(self) -> Array:
        split, transposed = find_balanced_split(self.shape), [a.mT for a in self.factors]
        width = max(math.prod(self.shape[:split]), math.prod(self.shape[split:]))
        # Blocks of components keep the Khatri–Rao products no larger than the result.
        step = max(backend.get_block_size(self.weights), math.prod(self.shape)) // width
        matrix = None
        for block in backend.iter_slices(self.rank, step):
            parts = [factor[block, :] for factor in transposed]
            left = compute_khatri_rao([self.weights[block, None], *parts[:split]])
            product = left.mT @ compute_khatri_rao(parts[split:])
            matrix = product if matrix is None else matrix + product
        return reshape(matrix, self.shape)

    def _count_entry_workspace(self) -> int:
        return self.rank

    def _create_entry_reader(self) -> EntryReader:
        factors = list(map(backend.to_contiguous, self.factors))
        return lambda columns: reduce(mul, map(take, factors, columns)) @ self.weights

    def compute_inner(self, other: Any) -> Array:
        if isinstance(other, CP):
            return get_namespace(self.weights).sum(_compute_gram(self, other, range(self.ndim)))
        if isinstance(other, Tucker):
            adjoints = [None if factor is None else adjoint(factor) for factor in other.factors]
            return self.multiply_modes(adjoints).inner(other.core)
        slices = (
            adjoint(factor) @ reshape(backend.permute(core, (1, 0, 2)), (core.shape[1], -1))
            for factor, core in zip(self.factors, other.cores, strict=True)
        )
        bonds = (core.shape[0] for core in other.cores)
        chains = [reshape(s, (self.rank, b, -1)) for s, b in zip(slices, bonds, strict=True)]
        xp = get_namespace(self.weights)
        traces = xp.sum(xp.linalg.diagonal(reduce(xp.matmul, chains)), axis=1)
        return conj(self.weights) @ traces

    def _compute_dense_inner(self, x: Array) -> Array:
        factors = [adjoint(factor)[None, :, :] for factor in self.factors]
        product = next(iter_mttkrp(x, factors)) * factors[0]
        return get_namespace(x).sum(conj(self.weights)[:, None] * product)


def compute_sensitivity_coefficient(shape: Sequence[int], shared: Sequence[Group]) -> float:
    """Return c in: sensitivity = c · Σ_r ‖component r‖^(2 − 2/N)."""
    # A factor that occurs m times acts like m factors of size I + m − 1.
    logarithm = sum(
        len(group) * math.log(shape[group[0]] + len(group) - 1)
        for group in list_groups(shared, len(shape))
    )
    return len(shape) * math.exp(logarithm / len(shape))


def _list_squared_norms(model: CP) -> list[Array]:
    xp = get_namespace(model.weights)
    return [xp.abs(model.weights) ** 2, *(real(xp.vecdot(a.mT, a.mT)) for a in model.factors)]


def _compress_modes(model: CP, modes: Iterable[int]) -> Array:
    """A matrix of at most `rank` rows with the Gram matrix of the modes' weighted components.

    Autograd sees each orthonormal basis as a constant, which leaves a norm's gradient exact.
    """
    compressed = model.weights[None, :]
    for factor in map(_compress_rows, (model.factors[mode] for mode in modes)):
        entry_count = compressed.shape[0] * backend.count_entries(factor)
        model.check_memory(f"orthogonalizing {model.rank} components", 2 * entry_count)
        compressed = _compress_rows(reshape(compressed[:, None, :] * factor, (-1, model.rank)))
    return compressed


def _compute_gram(model: CP, other: CP, modes: Iterable[int]) -> Array:
    grams = (adjoint(model.factors[mode]) @ other.factors[mode] for mode in modes)
    return reduce(mul, grams, conj(model.weights)[:, None] * other.weights)


def _compute_phases(values: Array) -> Array:
    xp = get_namespace(values)
    nonzero = xp.where(values == 0, xp.ones_like(values), values)
    return nonzero / xp.abs(nonzero)


def _compress_rows(matrix: Array) -> Array:
    if matrix.shape[0] <= matrix.shape[1]:
        return matrix
    return adjoint(compute_householder_basis(backend.detach(matrix))) @ matrix


def _validate_factor_shapes(factors: Sequence[Array]) -> list[int]:
    for mode, factor in enumerate(factors):
        if factor.ndim != 2 or 0 in factor.shape or factor.shape[1] != factors[0].shape[1]:
            rank = factors[0].shape[1] if mode else "rank"
            raise ValueError(
                f"factors[{mode}] must have shape (size, {rank}), not {tuple(factor.shape)}"
            )
    return [factor.shape[0] for factor in factors]
