"""The manifold of Tucker tensors of fixed rank."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, Namespace, Seed, create_generator, draw_gaussian
from tenfold._linalg.matrix import compute_norm, orthonormalize_columns
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import (
    Rank,
    Shared,
    get_core_shape,
    validate_shared_groups,
    validate_tucker_ranks,
)
from tenfold._utils.validation import validate_shape
from tenfold.riemann import _projection
from tenfold.riemann._losses import Observations, validate_dense
from tenfold.riemann._objective import Objective, validate_derivatives
from tenfold.riemann._point import OrthonormalPoint
from tenfold.riemann._retraction import retract_vector
from tenfold.riemann._sampling import Entries
from tenfold.riemann._tangent import TangentVector


class TuckerManifold:
    """The tensors of one shape and Tucker rank whose `shared` modes use one factor.

    Points are `Tucker` models, whose factors need not be orthonormal. The metric is the real part
    of the Frobenius product. Apart from projecting a dense tensor, no operation forms the full
    tensor: each costs O(d·n·r² + d²·r^(d+1)) at most.

    Examples
    --------
    >>> manifold = TuckerManifold((30, 30, 8), (4, 4, 3), shared=(0, 1))
    >>> manifold.dimension
    167
    >>> point = manifold.random_point(rng=1)
    >>> manifold.retract(point, 0.1 * manifold.random_tangent(point)).rank
    (4, 4, 3)
    """

    def __init__(self, shape: Any, rank: Rank, shared: Shared = ()) -> None:
        self.shape = validate_shape(shape)
        self.shared = validate_shared_groups(shared, self.shape)
        self._ranks = validate_tucker_ranks(rank, self.shape, self.shared)
        self.rank = get_core_shape(self._ranks, self.shape)

    @classmethod
    def of(cls, point: Tucker) -> "TuckerManifold":
        """The manifold that a model lies on, given by the shape of its core."""
        if not isinstance(point, Tucker):
            raise TypeError(f"a point must be a Tucker, not {type(point).__name__}")
        pairs = zip(point.rank, point.factors, strict=True)
        return cls(point.shape, [None if u is None else rank for rank, u in pairs], point.shared)

    @property
    def dimension(self) -> int:
        """The number of free parameters; a complex point has twice as many real ones."""
        factors = sum(r * (self.shape[group[0]] - r) for group, r in self._ranks.items())
        return math.prod(self.rank) + factors

    def _check_point(self, point: Tucker) -> None:
        if not isinstance(point, Tucker):
            raise TypeError(f"point must be a Tucker, not {type(point).__name__}")
        if (point.shape, point.rank, point.bases.keys()) != (
            self.shape,
            self.rank,
            self._ranks.keys(),
        ):
            raise ValueError(
                f"point must lie on {self!r}, not be {point!r}; share() and round() bring it there"
            )

    def _validate_point(self, point: Tucker) -> OrthonormalPoint:
        self._check_point(point)
        return OrthonormalPoint.from_tucker(point)

    def _validate_vectors(self, point: Tucker, **vectors: TangentVector) -> OrthonormalPoint:
        base = self._validate_point(point)
        for name, vector in vectors.items():
            if not isinstance(vector, TangentVector):
                raise TypeError(f"{name} must be a tangent vector, not {type(vector).__name__}")
            vector.check_tangent_at(base, name)
        return base

    @backend.use_full_precision()
    def random_point(
        self, rng: Seed = 0, *, xp: Namespace | None = None, device: Any = None, dtype: Any = None
    ) -> Tucker:
        """A point with a Gaussian core and uniformly drawn orthonormal factors."""
        generator = create_generator(rng)
        template = Tucker.from_validated_arrays(np.zeros((1, 1)), {}).to(dtype=dtype).core
        template = backend.to_double(template)
        bases = {
            group: orthonormalize_columns(
                draw_gaussian(generator, (self.shape[group[0]], rank), template)
            )
            for group, rank in self._ranks.items()
        }
        point = Tucker.from_validated_arrays(
            draw_gaussian(generator, self.rank, template), bases
        ).to(xp, device, dtype)
        return OrthonormalPoint(point.core, point.bases).to_tucker()

    @backend.use_full_precision()
    def random_tangent(self, point: Tucker, rng: Seed = 0) -> TangentVector:
        """A tangent vector of norm 1."""
        base, generator = self._validate_point(point), create_generator(rng)
        # The gradient of a random linear function, weighted so that its parts have similar norms.
        weight = float(compute_norm(base.core))
        factors = [
            u if u is None else weight * draw_gaussian(generator, u.shape, u) for u in point.factors
        ]
        vector = _projection.compute_gradient(
            base, draw_gaussian(generator, self.rank, base.core), factors
        )
        return vector / vector.norm()

    def zero_tangent(self, point: Tucker) -> TangentVector:
        base = self._validate_point(point)
        return TangentVector(base, 0 * base.core, {g: 0 * u for g, u in base.bases.items()})

    @backend.use_full_precision()
    def project(self, point: Tucker, y: Any) -> TangentVector:
        """The tangent vector nearest to y.

        y is a dense array, a `Tucker`, a tangent vector at any point, or a sparse tensor given
        as `Entries(indices, values)` or as that pair.
        """
        base = self._validate_point(point)
        point = base.to_tucker()
        if isinstance(y, TangentVector):
            if y.base.bases.keys() == base.bases.keys() and y.point.shape == self.shape:
                return _projection.transport_vector(y, base)
            y = y.to_tucker()
        if isinstance(y, Tucker):
            if y.shape != self.shape:
                raise ValueError(f"y has shape {y.shape}, but the point has {self.shape}")
            backend.check_same_device("point and y", [point.core, y.core])
            if backend.is_complex(y.core) and not backend.is_complex(point.core):
                raise TypeError("y is complex, but the point is real")
            y = y.map_arrays(backend.detach).to(dtype=point.dtype)
            pullback = _projection.compute_tucker_pullback(y, base.core, point.factors)
        elif isinstance(y, tuple) and len(y) == 2:
            sampling, values = Observations(Entries(*y)).bind(point)
            pullback = sampling.compute_pullback(point, values)
        else:
            pullback = _projection.compute_dense_pullback(
                validate_dense("y", y, point), base.core, point.factors
            )
        if not backend.is_all_finite(pullback[0]):
            raise ValueError("y must be finite, but holds a NaN or an infinity")
        return _projection.compute_gradient(base, *pullback)

    @backend.use_full_precision()
    def inner(self, point: Tucker, u: TangentVector, v: TangentVector) -> float:
        """Re⟨u, v⟩ of the tensors that two tangent vectors represent."""
        self._validate_vectors(point, u=u, v=v)
        return u.inner(v)

    @backend.use_full_precision()
    def norm(self, point: Tucker, v: TangentVector) -> float:
        self._validate_vectors(point, v=v)
        return v.norm()

    @backend.use_full_precision()
    def retract(self, point: Tucker, v: TangentVector) -> Tucker:
        """The SF-HOSVD of point + v at the manifold's rank."""
        self._validate_vectors(point, v=v)
        return retract_vector(v).to_tucker()

    @backend.use_full_precision()
    def transport(self, point: Tucker, new_point: Tucker, v: TangentVector) -> TangentVector:
        """The projection of v, tangent at `point`, on the tangent space at `new_point`."""
        self._validate_vectors(point, v=v)
        return _projection.transport_vector(v, self._validate_point(new_point))

    def gradient(self, point: Tucker, loss: Any) -> TangentVector:
        """The Riemannian gradient of a loss that depends on the tensor alone.

        `loss` is a PyTorch function of a `Tucker`, or has `value_and_derivatives(point)`.
        """
        return self.value_and_gradient(point, loss)[1]

    @backend.use_full_precision()
    def value_and_gradient(self, point: Tucker, loss: Any) -> tuple[float, TangentVector]:
        return Objective(loss).compute_value_and_gradient(self._validate_point(point))

    @backend.use_full_precision()
    def gradient_from_derivatives(
        self, point: Tucker, core_derivative: Array, factor_derivatives: Sequence[Array | None]
    ) -> TangentVector:
        """The Riemannian gradient from a loss's derivatives in the core and the factors.

        Parameters
        ----------
        point : Tucker
            The point, whose factors must be orthonormal. They are used as given.
        core_derivative : array of shape `rank`
            The derivative in `point.core`.
        factor_derivatives : sequence of array or None
            The derivative in each mode's factor. Those of a shared group are summed, and None
            means zero.
        """
        self._check_point(point)
        base = OrthonormalPoint(point.core, point.bases)
        derivatives = validate_derivatives((0.0, core_derivative, factor_derivatives), base)
        return _projection.compute_gradient(base, derivatives.core, derivatives.factors)

    def __repr__(self) -> str:
        rank = tuple(
            self._ranks.get(next((g for g in self._ranks if k in g), ()))
            for k in range(len(self.shape))
        )
        return f"TuckerManifold(shape={self.shape}, rank={rank}, shared={self.shared})"
