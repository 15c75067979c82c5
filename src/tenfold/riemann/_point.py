"""A point of the manifold on orthonormal factors, with what its tangent space needs."""

from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, get_namespace, to_contiguous
from tenfold._linalg.groups import Group
from tenfold._linalg.matrix import add_damping, solve_left
from tenfold._linalg.mode_products import compute_cross_gram
from tenfold._models.tucker import Tucker

# Largest entry of UᴴU − I, in eps, of an orthonormal factor: trades accuracy for QR calls.
_MAX_ORTHONORMALITY_ERROR = 64


class Parameter(NamedTuple):
    """An ordinary array that is optimised beside the tensor, and its weight in the metric."""

    value: Array
    weight: float


class OrthonormalPoint:
    """A core and orthonormal factors: the coordinates in which tangent vectors are expressed."""

    def __init__(
        self,
        core: Array,
        bases: Mapping[Group, Array],
        parameters: Mapping[str, Parameter] | None = None,
    ) -> None:
        self.core, self.bases = to_contiguous(core), dict(bases)
        self.parameters = dict(parameters or {})

    @property
    def parameter_values(self) -> dict[str, Array]:
        return {name: parameter.value for name, parameter in self.parameters.items()}

    @classmethod
    def from_tucker(cls, point: Tucker) -> "OrthonormalPoint":
        """Orthonormalise the factors of `point`, unless they are orthonormal already."""
        if (cached := point.manifold_cache) is not None:
            return cached
        point = point.map_arrays(backend.detach)
        xp = get_namespace(point.core)
        errors = [
            xp.max(xp.abs(adjoint(u) @ u - backend.get_cached_identity(u.shape[1], u)))
            for u in point.bases.values()
        ]
        if not errors or float(
            xp.max(xp.stack(errors))
        ) <= _MAX_ORTHONORMALITY_ERROR * backend.get_eps(point.core):
            return cls(point.core, point.bases)
        return cls(*point.orthonormalize())

    def to_tucker(self) -> Tucker:
        point = Tucker.from_validated_arrays(self.core, self.bases)
        object.__setattr__(point, "manifold_cache", self)
        return point

    @cached_property
    def on_host(self) -> "OrthonormalPoint | None":
        """The point in NumPy if its geometry is computed faster there, and otherwise None."""
        if not backend.should_compute_on_host(self.core, *self.bases.values(), briefly=True):
            return None
        return self.map_arrays(backend.to_host)

    def map_arrays(self, function: Callable[[Array], Array]) -> "OrthonormalPoint":
        return OrthonormalPoint(
            function(self.core), {g: function(u) for g, u in self.bases.items()}
        )

    def is_equal(self, other: "OrthonormalPoint") -> bool:
        if other is self:
            return True
        if other.core.shape != self.core.shape or other.bases.keys() != self.bases.keys():
            return False
        pairs = zip(
            [self.core, *self.bases.values()], [other.core, *other.bases.values()], strict=True
        )
        xp = get_namespace(self.core)
        return all(a is b or (a.shape == b.shape and bool(xp.all(a == b))) for a, b in pairs)

    @cached_property
    def grams(self) -> dict[Group, Array]:
        """Σ G_(k) G_(k)ᴴ over each group's modes: the metric on its factor's directions."""
        return self.compute_cross_grams(self.core)

    def compute_cross_grams(self, other: Array) -> dict[Group, Array]:
        """Σ other_(k) G_(k)ᴴ over each group's modes, for an array of the core's shape."""
        return {group: sum_group_grams(other, self.core, group) for group in self.bases}

    @cached_property
    def inverse_grams(self) -> dict[Group, Array]:
        # A Gram matrix is singular where the point's true rank is lower, as at a zero core.
        return {
            group: solve_left(
                add_damping(gram, 2 * backend.get_eps(gram)),
                backend.get_cached_identity(gram.shape[0], gram),
            )
            for group, gram in self.grams.items()
        }


def sum_group_grams(first: Array, second: Array, group: Group) -> Array:
    return reduce(add, (compute_cross_gram(first, second, mode) for mode in group))
