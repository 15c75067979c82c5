"""The tensor ring, of which a tensor train is the open case."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, as_family, reshape, take, to_contiguous
from tenfold._linalg.einsum import contract_arrays, get_ring_subscripts
from tenfold._linalg.matrix import compute_svd, ldexp
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.rounding import compute_min_rtol, validate_rtol
from tenfold._linalg.tt_svd import orthogonalize_left
from tenfold._models.base import Model
from tenfold._models.padding import join_diagonally, pad_mode
from tenfold._models.parameters import Structure, preserve_labels, with_full_precision
from tenfold._models.reading import EntryReader
from tenfold._models.ring_balancing import (
    balance_cores,
    compute_core_noise_gains,
    compute_sensitivity_terms,
)
from tenfold._models.ring_contraction import (
    CoreTree,
    as_complement,
    as_matrix,
    merge_cores,
    rotate_left,
)
from tenfold._models.ring_conversion import (
    Paralind,
    convert_ring_to_paralind,
    convert_ring_to_train,
    create_unit_cores,
)
from tenfold._models.ring_entries import compute_ring_entries
from tenfold._models.ring_norms import compute_ring_inner, compute_ring_norm
from tenfold._models.ring_ranks import (
    Bonds,
    count_ring_params,
    validate_ring_bonds,
    validate_train_bonds,
)
from tenfold._models.ring_rounding import round_ring
from tenfold._models.tucker import Tucker
from tenfold._utils.validation import is_sequence, validate_mode


class TensorRing(Model):
    """The tensor whose entry (i_0, …, i_N−1) is tr(G_0[:, i_0, :] ⋯ G_N−1[:, i_N−1, :]).

    Parameters
    ----------
    cores : sequence of array
        Two or more arrays. Core n has shape (R_n, I_n, R_n+1), and R_N is R_0. A tensor train
        is a ring whose R_0 is 1.

    Examples
    --------
    >>> import numpy as np
    >>> TensorRing([np.ones((2, 5, 3)), np.ones((3, 6, 4)), np.ones((4, 7, 2))])
    TensorRing(shape=(5, 6, 7), rank=(2, 3, 4), dtype=float64, n_params=158)
    """

    kind = "ring"
    cores: tuple[Array, ...]

    def __init__(self, cores: Sequence[Any]) -> None:
        if isinstance(cores, Model) or not is_sequence(cores):
            raise TypeError(f"cores must be a list of arrays, not {type(cores).__name__}")
        listed = [cores[n] for n in range(len(cores))]
        if len(listed) < 2:
            raise ValueError(f"cores must be two or more, not {len(listed)}")
        listed = as_family("cores", listed)
        _check_bonds(listed)
        if not backend.is_all_finite(*listed):
            raise ValueError("cores must be finite, but hold a NaN or an infinity")
        vars(self)["cores"] = tuple(listed)

    @classmethod
    def from_validated_arrays(cls, cores: Sequence[Array]) -> Self:
        model = cls.__new__(cls)
        vars(model)["cores"] = tuple(cores)
        return model

    @classmethod
    def from_tensorly(cls, ring: Any) -> Self:
        """The model of a TensorLy `TRTensor` or `TTTensor`."""
        return cls(ring)

    def to_tensorly(self) -> list[Array]:
        """The list of cores that TensorLy's functions, `TRTensor` and `TTTensor` accept."""
        return list(self.cores)

    def _compute_shape(self) -> tuple[int, ...]:
        return tuple(core.shape[1] for core in self.cores)

    @property
    def rank(self) -> tuple[int, ...]:
        """The bonds (R_0, …, R_N−1)."""
        return tuple(core.shape[0] for core in self.cores)

    def to_parameters(self) -> tuple[dict[str, Array], Structure]:
        return {f"core{n}": core for n, core in enumerate(self.cores)}, ()

    @classmethod
    def from_parameters(
        cls, arrays: Mapping[str, Array], structure: Structure, *, validate: bool = True
    ) -> Self:
        names = itertools.takewhile(arrays.__contains__, map("core{}".format, itertools.count()))
        return (cls if validate else cls.from_validated_arrays)([arrays[name] for name in names])

    def multiply_modes(self, matrices: Sequence[Array | None]) -> Self:
        pairs = zip(self.cores, matrices, strict=True)
        return self.from_validated_arrays(
            [core if m is None else to_contiguous(multiply_mode(core, m, 1)) for core, m in pairs]
        )

    def compute_noise_gains(self) -> dict[str, Array]:
        return dict(zip(self.to_parameters()[0], compute_core_noise_gains(self.cores), strict=True))

    def get_summary(self) -> dict[str, Any]:
        return super().get_summary() | ({"format": "train"} if self.rank[0] == 1 else {})

    def _scale(self, scalar: Any) -> Self:
        return self.from_validated_arrays([self.cores[0] * scalar, *self.cores[1:]])

    def scale_by_power_of_two(self, exponent: int) -> Self:
        # The scale is spread evenly, so that the ring stays balanced.
        quotient, remainder = divmod(exponent, self.ndim)
        fraction = 2.0 ** (remainder / self.ndim)
        return self.map_arrays(lambda core: to_contiguous(ldexp(core, quotient) * fraction))

    def select_slices(self, rows: Sequence[Array | None]) -> Self:
        pairs = zip(self.cores, rows, strict=True)
        return self.from_validated_arrays(
            [core if indices is None else take(core, indices, 1) for core, indices in pairs]
        )

    def _compute_dense(self) -> Array:
        first, second = CoreTree(self.cores, self.shape).halves
        return reshape(as_matrix(first.merged) @ as_complement(second.merged).mT, self.shape)

    def _count_entry_workspace(self) -> int:
        # A train's entries are rows, of which four copies exist at once.
        return 4 * max(self.rank) if self.rank[0] == 1 else max(self.rank) ** 2

    def _create_entry_reader(self) -> EntryReader:
        return partial(compute_ring_entries, list(map(to_contiguous, self.cores)))

    def compute_inner(self, other: Any) -> Array:
        if isinstance(other, Tucker):
            adjoints = [None if factor is None else adjoint(factor) for factor in other.factors]
            return self.multiply_modes(adjoints).inner(other.core)
        if not isinstance(other, TensorRing):
            return NotImplemented
        return compute_ring_inner(self.cores, other.cores)

    def _compute_dense_inner(self, x: Array) -> Array:
        modes, terms = get_ring_subscripts(self.ndim)
        return contract_arrays(f"{modes},{','.join(terms)}->", x, *map(backend.conj, self.cores))

    @with_full_precision
    def norm(self) -> Array:
        """The Frobenius norm as a 0-d array, accurate even for a difference of near equals."""
        model, exponent = self.rescale_if_needed()
        return ldexp(compute_ring_norm(model.cores), exponent)

    @with_full_precision
    @backend.run_on_host_if_needed
    def spectrum(self, mode: int) -> Array:
        """The singular values of a mode's unfolding, largest first."""
        mode = validate_mode("mode", mode, self.ndim)
        model, exponent = self.map_arrays(backend.detach).normalize_exponents()
        last = orthogonalize_left(convert_ring_to_train(rotate_left(model.cores, mode + 1)))[-1]
        return ldexp(compute_svd(last[:, :, 0])[1], exponent)

    @backend.run_on_host_if_needed
    def sensitivity(self) -> float:
        """The expected squared change of the tensor per unit variance of noise in the cores.

        This is Σ_n I_n ‖the chain of all cores but n‖².
        """
        cores = [backend.to_double(backend.detach(core)) for core in self.cores]
        with np.errstate(over="ignore", invalid="ignore"):
            value = float(compute_sensitivity_terms(cores, self.shape).sum())
        return math.inf if math.isnan(value) else value

    @preserve_labels
    @backend.run_on_host_if_needed
    def balance(self) -> Self:
        """The same tensor at the least sensitivity that a matrix on each bond can give."""
        model, exponent = self.map_arrays(
            lambda c: backend.to_double(backend.detach(c))
        ).normalize_exponents()
        result = self.from_validated_arrays(
            balance_cores(model.cores, self.shape)
        ).scale_by_power_of_two(exponent)
        return result.to(dtype=self.dtype)

    def _create_ones(self) -> Self:
        return self.map_arrays(
            lambda core: backend.asarray_like(np.ones((1, core.shape[1], 1)), core)
        )

    def _multiply_entries(self, other: Self) -> Self:
        """Each slice of a core is the Kronecker product of the two models' slices."""
        bonds = [left * right for left, right in zip(self.rank, other.rank, strict=True)]
        self.check_memory(f"a product of rank {tuple(bonds)}", count_ring_params(bonds, self.shape))
        return self.from_validated_arrays(
            [
                reshape(left[:, None, :, :, None] * right[None, :, :, None, :], (bond, size, -1))
                for left, right, bond, size in zip(
                    self.cores, other.cores, bonds, self.shape, strict=True
                )
            ]
        )

    def drop_modes(self, modes: Sequence[int]) -> Self:
        # A dropped core joins the kept core before it; leading ones join the first kept core.
        runs: list[list[Array]] = [[]]
        for mode, core in enumerate(self.cores):
            if mode not in modes and any(earlier not in modes for earlier in range(mode)):
                runs.append([])
            runs[-1].append(core)
        return self.from_validated_arrays([reduce(merge_cores, run) for run in runs])

    def _add(self, other: Self) -> Self:
        # Both terms use the one closing bond, so a sum of trains is a train.
        closing_bond = max(self.rank[0], other.rank[0])
        left, right = list(self.cores), list(other.cores)
        for cores in (left, right):
            count = closing_bond - cores[0].shape[0]
            cores[0], cores[-1] = pad_mode(cores[0], 0, count), pad_mode(cores[-1], 2, count)
        modes = [(2,), *[(0, 2)] * (self.ndim - 2), (0,)]
        return self.from_validated_arrays(list(map(join_diagonally, left, right, modes)))

    @preserve_labels
    @backend.run_on_host_if_needed
    def round(self, rank: Bonds | None = None, *, rtol: float | None = None) -> Self:
        """Cut the bonds to `rank`, or as far as the relative error `rtol` allows.

        With neither, only directions at the level of rounding errors go. A train comes out
        within √(N−1) of the best at its ranks. For a closed ring `rtol` holds and no bond grows,
        but the bonds need not be the smallest possible.
        """
        if rank is not None and rtol is not None:
            raise ValueError(f"give rank or rtol, not both: rank={rank!r}, rtol={rtol!r}")
        bonds = self.rank
        if rank is None:
            first = self.cores[0]
            rtol = validate_rtol(compute_min_rtol(first) if rtol is None else rtol, first)
        elif self.rank[0] == 1 and not _names_closing_bond(rank, self.ndim):
            bonds = (1, *validate_train_bonds(rank, self.shape))
        else:
            bonds = validate_ring_bonds(rank, self.ndim)
        model, exponent = self.map_arrays(backend.detach).normalize_exponents()
        rounded = self.from_validated_arrays(round_ring(model.cores, bonds, rtol))
        return rounded.scale_by_power_of_two(exponent)

    @preserve_labels
    def to_tucker(self) -> Tucker:
        """The same tensor with the matrix-multiplication core; factor n is core n unfolded."""
        core = self.from_validated_arrays(create_unit_cores(self.cores)).to_dense()
        return Tucker.from_validated_arrays(
            core, {(n,): as_matrix(item) for n, item in enumerate(self.cores)}
        )

    @preserve_labels
    def to_train(self) -> Self:
        """The same tensor as a train, whose bond n is R_0·R_n."""
        return (
            self
            if self.rank[0] == 1
            else self.from_validated_arrays(convert_ring_to_train(self.cores))
        )

    def to_paralind(self) -> Paralind:
        """An order-3 ring as a CP model with dependent loadings.

        It has R_0·R_1·R_2 terms, or Strassen's seven at rank (2, 2, 2).
        """
        if self.ndim != 3:
            raise ValueError(f"to_paralind needs a ring of order 3, not {self.ndim}")
        return convert_ring_to_paralind(self.cores)


def pad_core(core: Array, left: int, right: int) -> Array:
    """A core inside larger bonds, followed by zeros."""
    padded = pad_mode(core, 2, right - core.shape[2])
    return to_contiguous(pad_mode(padded, 0, left - core.shape[0]))


def _names_closing_bond(rank: Any, order: int) -> bool:
    return is_sequence(rank) and len(rank) >= order


def _check_bonds(cores: Sequence[Array]) -> None:
    for n, core in enumerate(cores):
        if core.ndim != 3 or 0 in core.shape:
            raise ValueError(
                f"cores[{n}] must have shape (R_n, I_n, R_n+1), none empty, not {tuple(core.shape)}"
            )
    for n, core in enumerate(cores):
        if cores[n - 1].shape[2] != core.shape[0]:
            raise ValueError(
                f"cores[{(n - 1) % len(cores)}] ends in a bond of {cores[n - 1].shape[2]}, "
                f"but cores[{n}] begins with one of {core.shape[0]}"
            )
