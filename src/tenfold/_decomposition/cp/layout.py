"""The order in which a sweep sees the modes, and conversions to and from `CP`."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tenfold._backend import Array, HostArray, get_namespace, permute, to_contiguous
from tenfold._decomposition.cp.als import Problem
from tenfold._decomposition.cp.targets import Target
from tenfold._linalg.groups import Group
from tenfold._models.cp import CP


class ModeLayout:
    """Puts the modes of each group next to each other, and otherwise keeps `memory_order`.

    A sweep needs an unshared last mode to carry the weights and their signs. If the last mode is
    shared, a mode of size 1 is appended for them.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        nonnegative_modes: frozenset[int],
        memory_order: Sequence[int] | None = None,
    ) -> None:
        key = list(memory_order).index if memory_order else int
        self._groups = sorted(groups, key=lambda group: min(map(key, group)))
        self._order = [mode for group in self._groups for mode in sorted(group, key=key)]
        self._has_weight_mode = len(self._groups[-1]) > 1
        self._nonnegative_modes = nonnegative_modes
        self.shared = tuple(group for group in groups if len(group) > 1)

    def arrange_tensor(self, x: Array) -> Array:
        """Return `x` in this layout and in C order."""
        x = to_contiguous(permute(x, self._order))
        return x[..., None] if self._has_weight_mode else x

    def arrange_entries(
        self, indices: HostArray, shape: Sequence[int]
    ) -> tuple[HostArray, tuple[int, ...]]:
        """Return (m, order) indices and their tensor's shape in this layout."""
        columns = [indices[:, mode] for mode in self._order]
        columns += [np.zeros_like(columns[0])] * self._has_weight_mode
        sizes = [shape[mode] for mode in self._order] + [1] * self._has_weight_mode
        return np.stack(columns).T, tuple(sizes)

    def create_problem(self, target: Target) -> Problem:
        """Return the problem of a target that is in this layout."""
        lengths = [len(group) for group in self._groups] + [1] * self._has_weight_mode
        pairs = zip(accumulate(lengths), lengths, strict=True)
        groups = tuple(tuple(range(stop - length, stop)) for stop, length in pairs)
        modes = [k for k, mode in enumerate(self._order) if mode in self._nonnegative_modes]
        if len(modes) == len(self._order):
            modes = list(range(len(target.shape)))
        return Problem(target, groups, frozenset(modes))

    def to_model(self, factors: Sequence[Array], norm: float) -> CP:
        """Return `norm` times the model of the first start in `factors`."""
        weights = factors[-1][0, :, 0]
        if not self._has_weight_mode:
            weights = get_namespace(weights).ones_like(weights)
        bases = {g: factors[self._order.index(g[0])][0, :, :].mT for g in self._groups}
        return CP.from_validated_arrays(weights * norm, bases)

    def to_factors(self, model: CP, norm: float) -> list[Array]:
        """Return `model` / `norm` as one start; each group takes the factor of its first mode."""
        matrices = [model.factors[group[0]] for group in self._groups for _ in group]
        factors = [matrix.mT[None, :, :] for matrix in matrices]
        weights = model.weights[None, :, None] / norm
        return (
            [*factors, weights] if self._has_weight_mode else [*factors[:-1], factors[-1] * weights]
        )
