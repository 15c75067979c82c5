"""The Tucker model with shared factors."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import (
    Array,
    adjoint,
    as_family,
    get_namespace,
    permute,
    reshape,
    take,
    to_contiguous,
)
from tenfold._linalg.entries import compute_entry_values, contract_all_modes, gather_factor_rows
from tenfold._linalg.groups import Group, list_per_mode, list_unfoldings
from tenfold._linalg.hosvd import (
    Truncation,
    canonicalize_truncation,
    compute_sf_hosvd,
    pad_truncation,
)
from tenfold._linalg.matrix import (
    compute_dot,
    compute_norm,
    compute_svd,
    ldexp,
    orthonormalize_columns,
)
from tenfold._linalg.mode_products import (
    compute_cross_gram,
    expand_core,
    multiply_matrices,
    multiply_modes,
    project_on_factors,
)
from tenfold._linalg.rank_table import RankTable, slice_truncation
from tenfold._linalg.reductions import compute_squared_norm, compute_squared_residual
from tenfold._linalg.rounding import compute_max_squared_error, compute_min_rtol, validate_rtol
from tenfold._linalg.subspace import concat_unfoldings
from tenfold._models.cancellation import is_accurate_sum
from tenfold._models.parameters import Structure, preserve_labels, with_full_precision
from tenfold._models.reading import EntryReader
from tenfold._models.transform import FactorModel
from tenfold._models.tucker_algebra import add_tuckers, merge_groups, multiply_tuckers
from tenfold._models.tucker_ranks import (
    Rank,
    Shared,
    limit_to_attainable_ranks,
    list_groups,
    split_groups,
    validate_shared_groups,
    validate_tucker_ranks,
)
from tenfold._utils.validation import validate_mode


class Tucker(FactorModel):
    """The tensor [[core; U_0, …, U_d−1]], in which several modes may use one factor.

    Parameters
    ----------
    core : array
        An array of order two or more.
    factors : sequence of array or None
        One (size, rank) matrix per mode, or None for a mode that the core holds in full.
    shared : sequence of int, or sequence of those, default=()
        One group of modes, or several. The modes of a group must be given the same factor.

    References
    ----------
    L. R. Tucker, "Some mathematical notes on three-mode factor analysis", Psychometrika, 1966.

    Examples
    --------
    >>> import numpy as np
    >>> u = np.ones((50, 2))
    >>> Tucker(np.ones((2, 2, 3)), [u, u, None], shared=(0, 1))
    Tucker(shape=(50, 50, 3), rank=(2, 2, 3), shared=((0, 1),), dtype=float64, n_params=112)
    """

    kind = "tucker"
    core: Array
    bases: dict[Group, Array]
    # The `OrthonormalPoint` of a model that `riemann` made itself.
    manifold_cache: Any = None

    def __init__(self, core: Any, factors: Sequence[Any], shared: Shared = ()) -> None:
        if not isinstance(factors, Sequence):
            raise TypeError(f"factors must be a list of matrices, not {type(factors).__name__}")
        distinct_factors = {id(factor): factor for factor in factors if factor is not None}
        core, *converted = as_family("core and factors", [core, *distinct_factors.values()])
        by_identity = dict(zip(distinct_factors, converted, strict=True))
        factors = [by_identity.get(id(factor)) for factor in factors]
        shape = _validate_factor_shapes(core, factors)
        if not backend.is_all_finite(core, *converted):
            raise ValueError("core and factors must be finite, but hold a NaN or an infinity")
        bases = {}
        for group in list_groups(validate_shared_groups(shared, shape), core.ndim):
            _check_shared_factor(group, factors)
            if factors[group[0]] is not None:
                bases[group] = factors[group[0]]
        vars(self).update(core=core, bases=bases)

    @classmethod
    def from_validated_arrays(cls, core: Array, bases: Mapping[Group, Array]) -> Self:
        model = cls.__new__(cls)
        vars(model).update(core=core, bases=dict(sorted(bases.items())))
        return model

    @classmethod
    def from_parameters(
        cls, arrays: Mapping[str, Array], structure: Structure, *, validate: bool = True
    ) -> Self:
        core = arrays["core"]
        bases = {tuple(group): arrays[f"factor{group[0]}"] for group in structure}
        if validate:
            return cls(core, list_per_mode(bases, core.ndim), list(bases))
        return cls.from_validated_arrays(core, bases)

    def to_parameters(self) -> tuple[dict[str, Array], Structure]:
        factors = {f"factor{group[0]}": factor for group, factor in self.bases.items()}
        return {"core": self.core} | factors, tuple(self.bases)

    @classmethod
    def from_tensorly(cls, tucker: Any) -> Self:
        """The model of a TensorLy `TuckerTensor`, or of any (core, factors) pair."""
        core, factors = tucker
        return cls(core, list(factors))

    def to_tensorly(self) -> tuple[Array, list[Array]]:
        """The (core, factors) pair that TensorLy's functions and `TuckerTensor` accept."""
        return self.core, [self.get_factor(mode) for mode in range(self.ndim)]

    @cached_property
    def factors(self) -> tuple[Array | None, ...]:
        """One factor per mode: the same object for modes that share, None for a full mode."""
        return tuple(list_per_mode(self.bases, self.core.ndim))

    @property
    def shared(self) -> tuple[Group, ...]:
        """The groups of modes that share a factor."""
        return tuple(group for group in self.bases if len(group) > 1)

    def _compute_shape(self) -> tuple[int, ...]:
        pairs = zip(self.core.shape, self.factors, strict=True)
        return tuple(rank if factor is None else factor.shape[0] for rank, factor in pairs)

    @property
    def rank(self) -> tuple[int, ...]:
        """The shape of the core."""
        return tuple(self.core.shape)

    def _list_operands(self) -> list[Array]:
        return [self.core, *(factor for factor in self.factors if factor is not None)]

    def _get_format_summary(self) -> dict[str, Any]:
        return {"shared": self.shared}

    def to_tucker(self) -> Self:
        """The model itself."""
        return self

    def get_factor(self, mode: int) -> Array:
        factor = self.factors[mode]
        return backend.create_identity(self.rank[mode], self.core) if factor is None else factor

    def multiply_modes(self, matrices: Sequence[Array | None]) -> Self:
        bases = {}
        for group in split_groups(list_groups(self.shared, self.ndim), list(map(id, matrices))):
            matrix, factor = matrices[group[0]], self.factors[group[0]]
            if matrix is not None and factor is not None:
                bases[group] = matrix @ factor
            elif matrix is not None or factor is not None:
                bases[group] = factor if matrix is None else matrix
        return self.from_validated_arrays(self.core, bases)

    def scale_by_power_of_two(self, exponent: int) -> Self:
        return self.from_validated_arrays(ldexp(self.core, exponent), self.bases)

    def compute_squared_residual(self, x: Array) -> float:
        return compute_squared_residual(x, self.core, self.factors)

    def compute_noise_gains(self) -> dict[str, Array]:
        """A core entry multiplies one column per mode; a factor entry, a slice of the rest.

        :meta private:
        """
        xp, core = get_namespace(self.core), self.core
        grams = {k: adjoint(u) @ u for group, u in self.bases.items() for k in group}
        gains = {"core": xp.ones_like(backend.real(core[(slice(0, 1),) * self.ndim]))}
        for mode, gram in grams.items():
            shape = [-1 if k == mode else 1 for k in range(self.ndim)]
            gains["core"] = gains["core"] * reshape(backend.real(xp.linalg.diagonal(gram)), shape)
            others = multiply_modes(core, {k: grams[k] for k in grams if k != mode})
            slices = backend.real(xp.linalg.diagonal(compute_cross_gram(others, core, mode)))
            name = f"factor{self.get_group(mode)[0]}"
            gains[name] = slices[None, :] + gains.get(name, 0.0)
        return gains

    def _scale(self, scalar: Any) -> Self:
        return self.from_validated_arrays(self.core * scalar, self.bases)

    def select_slices(self, rows: Sequence[Array | None]) -> Self:
        core = self.core
        bases: dict[Group, Array] = {}
        for mode, (factor, indices) in enumerate(zip(self.factors, rows, strict=True)):
            if factor is not None:
                bases[(mode,)] = factor if indices is None else take(factor, indices)
            elif indices is not None:
                core = take(core, indices, mode)
        return self.from_validated_arrays(core, bases)

    def _compute_design(self, mode: int) -> Array:
        others = [None if other == mode else factor for other, factor in enumerate(self.factors)]
        return backend.unfold(expand_core(self.core, others), mode)

    def _compute_dense(self) -> Array:
        if not self.bases:
            return self.core * 1
        return to_contiguous(expand_core(self.core, self.factors))

    def _count_entry_workspace(self) -> int:
        ranks = [self.rank[mode] for group in self.bases for mode in group]
        if len(ranks) < self.ndim:
            return math.prod(ranks)
        return max(math.prod(ranks) // ranks[0], *ranks)

    def _create_entry_reader(self) -> EntryReader:
        factors = self.factors
        uncompressed_modes = [mode for mode in range(self.ndim) if factors[mode] is None]
        compressed_modes = [mode for mode in range(self.ndim) if factors[mode] is not None]
        if uncompressed_modes:
            slice_count = math.prod(self.rank[mode] for mode in uncompressed_modes)
            permuted = permute(self.core, uncompressed_modes + compressed_modes)
            slices = to_contiguous(reshape(permuted, (slice_count, -1)))

        def read_entries(columns: Sequence[Array]) -> Array:
            rows = [gather_factor_rows(factors[mode], columns[mode]) for mode in compressed_modes]
            if not uncompressed_modes:
                return compute_entry_values(self.core, rows)
            flat_indices = columns[uncompressed_modes[0]]
            for mode in uncompressed_modes[1:]:
                flat_indices = flat_indices * self.rank[mode] + columns[mode]
            return contract_all_modes(take(slices, flat_indices).mT, rows)

        return read_entries

    def compute_inner(self, other: Any) -> Array:
        if not isinstance(other, Tucker):
            return NotImplemented
        return compute_dot(self.core, other.project_on(self.factors))

    def project_on(self, factors: Sequence[Array | None]) -> Array:
        """[[self; V_0ᴴ, …]] for other factors V.

        :meta private:
        """
        overlaps: dict[tuple[int, int], Array] = {}
        matrices = {}
        for mode, (left_factor, right_factor) in enumerate(zip(self.factors, factors, strict=True)):
            key = id(left_factor), id(right_factor)
            if right_factor is not None and key not in overlaps:
                overlaps[key] = (
                    adjoint(right_factor)
                    if left_factor is None
                    else adjoint(right_factor) @ left_factor
                )
            if (matrix := overlaps.get(key, left_factor)) is not None:
                matrices[mode] = matrix
        return multiply_modes(self.core, matrices)

    def _compute_dense_inner(self, x: Array) -> Array:
        return compute_dot(self.core, project_on_factors(x, self.factors))

    def orthonormalize(self) -> Truncation:
        """The same tensor on orthonormal factors.

        Autograd sees those as constants. The tensor lies in their span, so the gradient of its
        norm is still exact, and finite where a QR factorisation's would not be.

        :meta private:
        """
        bases = {g: orthonormalize_columns(backend.detach(u)) for g, u in self.bases.items()}
        return Truncation(self.project_on(list_per_mode(bases, self.ndim)), bases)

    @with_full_precision
    def norm(self) -> Array:
        """The Frobenius norm as a 0-d array, accurate even for a difference of near equals."""
        (model, exponent), xp = self.rescale_if_needed(), get_namespace(self.core)
        grams = list_per_mode(
            {g: multiply_matrices(adjoint(u), u) for g, u in model.bases.items()}, self.ndim
        )
        squared_norm = backend.real(compute_dot(model.core, expand_core(model.core, grams)))
        magnitude = backend.real(compute_dot(model.core, model.core))
        for gram in grams:
            magnitude = magnitude if gram is None else magnitude * xp.max(xp.abs(gram))
        if is_accurate_sum(squared_norm, magnitude):
            return ldexp(xp.sqrt(squared_norm), exponent)
        return ldexp(compute_norm(model.orthonormalize().core), exponent)

    @with_full_precision
    @backend.run_on_host_if_needed
    def spectrum(self, mode: int | Sequence[int]) -> Array:
        """The singular values of a mode's unfolding, largest first.

        For several modes that share a factor, those of their unfoldings side by side.
        """
        listed = list(mode) if isinstance(mode, Sequence) else [mode]
        modes = tuple(validate_mode("mode", mode_index, self.ndim) for mode_index in listed)
        if len(modes) != 1 and not any(modes and set(modes) <= set(g) for g in self.shared):
            raise ValueError(f"mode must be one mode, or modes that share a factor, not {mode!r}")
        model, exponent = self.map_arrays(backend.detach).normalize_exponents()
        matrix = concat_unfoldings(list_unfoldings(model.orthonormalize().core, modes))
        return ldexp(compute_svd(matrix)[1], exponent)

    @preserve_labels
    def share(self, modes: Shared) -> Self:
        """The same tensor with `modes` on one factor, whose rank is at most the sum of theirs."""
        model = self
        for requested in validate_shared_groups(modes, self.shape, "modes"):
            overlapping = [
                g for g in list_groups(model.shared, self.ndim) if set(g) & set(requested)
            ]
            if len(overlapping) > 1:
                model = self.from_validated_arrays(*merge_groups(model, overlapping))
        return model

    def _create_ones(self) -> Self:
        bases = {
            group: backend.asarray_like(np.ones((self.shape[group[0]], 1)), self.core)
            for group in list_groups(self.shared, self.ndim)
        }
        core = backend.asarray_like(np.ones((1,) * self.ndim), self.core)
        return self.from_validated_arrays(core, bases)

    def _add(self, other: Self) -> Self:
        return self.from_validated_arrays(*add_tuckers(self, other))

    def _multiply_entries(self, other: Self) -> Self:
        return self.from_validated_arrays(*multiply_tuckers(self, other))

    def drop_modes(self, modes: Sequence[int]) -> Self:
        kept_modes = [mode for mode in range(self.ndim) if mode not in modes]
        core = expand_core(
            self.core, [u if k in modes else None for k, u in enumerate(self.factors)]
        )
        bases = {
            kept_group: factor
            for group, factor in self.bases.items()
            if (kept_group := tuple(kept_modes.index(k) for k in group if k in kept_modes))
        }
        return self.from_validated_arrays(reshape(core, [core.shape[k] for k in kept_modes]), bases)

    def get_group(self, mode: int) -> Group:
        return next((group for group in self.bases if mode in group), (mode,))

    @preserve_labels
    @backend.run_on_host_if_needed
    def round(self, rank: Rank | None = None, *, rtol: float | None = None) -> Self:
        """Truncate by SF-HOSVD without forming the tensor, at cost O(d·n·r² + d·r^(d+1)).

        `rank` caps the ranks, and `rtol` picks the fewest parameters within that relative error.
        With neither, only directions at the level of rounding errors go. Sharing is kept.
        """
        if rank is not None and rtol is not None:
            raise ValueError(f"give rank or rtol, not both: rank={rank!r}, rtol={rtol!r}")
        if rank is None:
            rtol = validate_rtol(compute_min_rtol(self.core) if rtol is None else rtol, self.core)
        else:
            ranks = validate_tucker_ranks(rank, self.shape, self.shared)
        model, exponent = self.map_arrays(backend.detach).normalize_exponents()
        core, outer = model.orthonormalize()
        if rtol is None:
            inner = compute_sf_hosvd(core, limit_to_attainable_ranks(ranks, core.shape))
        else:
            inner = _round_to_rtol(Truncation(core, outer), rtol, self.shape)
        core, bases = canonicalize_truncation(inner.compose_with(outer))
        with np.errstate(over="ignore"):
            rounded = self.from_validated_arrays(ldexp(core, exponent), bases)
        return rounded.check_finite("the tensor's norm is too large for its dtype")

    def truncate_to_ranks(self, ranks: Mapping[Group, int]) -> Truncation:
        """The SF-HOSVD at exactly these ranks, padded where the tensor has fewer directions.

        :meta private:
        """
        core, outer = self.orthonormalize()
        return pad_truncation(compute_sf_hosvd(core, ranks).compose_with(outer), ranks)


def _round_to_rtol(truncation: Truncation, rtol: float, shape: Sequence[int]) -> Truncation:
    if not truncation.bases:
        return truncation
    max_squared_error = compute_max_squared_error(
        rtol, compute_squared_norm(truncation.core), truncation.core
    )
    ordered = compute_sf_hosvd(truncation.core, truncation.ranks, max_squared_error=0.0)
    ranks = RankTable(ordered, shape, max_squared_error).select_smallest_ranks()
    return slice_truncation(ordered, ranks)


def _validate_factor_shapes(core: Array, factors: Sequence[Array | None]) -> list[int]:
    if core.ndim < 2 or 0 in core.shape:
        raise ValueError(f"core must have two or more modes, none empty, not {tuple(core.shape)}")
    if len(factors) != core.ndim:
        raise ValueError(
            f"factors must be {core.ndim}, one per mode of the core, not {len(factors)}"
        )
    for mode, (rank, factor) in enumerate(zip(core.shape, factors, strict=True)):
        if factor is not None and (
            factor.ndim != 2 or factor.shape[1] != rank or 0 in factor.shape
        ):
            raise ValueError(
                f"factors[{mode}] must have shape (size, {rank}) to match the core, "
                f"not {tuple(factor.shape)}"
            )
    return [r if u is None else u.shape[0] for r, u in zip(core.shape, factors, strict=True)]


def _check_shared_factor(group: Group, factors: Sequence[Array | None]) -> None:
    first = factors[group[0]]
    for other in (factors[mode] for mode in group[1:]):
        if first is None or other is None:
            raise ValueError(f"shared modes {group} need a factor, not None")
        if other is not first and (
            other.shape != first.shape or not bool(get_namespace(first).all(other == first))
        ):
            raise ValueError(
                f"shared modes {group} were given different factors; "
                "build the model unshared and call share() to merge them"
            )
