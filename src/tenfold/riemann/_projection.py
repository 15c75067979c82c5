"""Orthogonal projection on a tangent space.

Projecting Y is taking the Riemannian gradient of ⟨Y, ·⟩, so everything here goes through the
derivatives in the core and the factors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

from tenfold._backend import Array, adjoint, to_contiguous, to_host
from tenfold._linalg.mode_products import (
    apply_leave_one_out,
    compute_cross_gram,
    compute_leave_one_out_products,
    multiply_mode,
    multiply_modes,
)
from tenfold._models.tucker import Tucker
from tenfold.riemann._point import OrthonormalPoint
from tenfold.riemann._tangent import Dual, TangentVector

# Derivatives of a function of a Tucker tensor: in the core, and in each mode's factor.
Pullback = tuple[Array, list[Array | None]]


def compute_gradient(
    base: OrthonormalPoint, core: Array, factors: Sequence[Array | None]
) -> TangentVector:
    """The Riemannian gradient: Ġ = ∂G and U̇ = (I − U Uᴴ) · Σ ∂U · (Σ G_(k) G_(k)ᴴ)⁻¹."""
    if base.on_host is not None:
        on_host = [d if d is None else to_host(d) for d in factors]
        return compute_gradient(base.on_host, to_host(core), on_host).move_to(base)
    directions = {}
    for group, basis in base.bases.items():
        direction = reduce(add, (factors[mode] for mode in group if factors[mode] is not None))
        direction = direction @ base.inverse_grams[group]
        directions[group] = direction - basis @ (adjoint(basis) @ direction)
    return TangentVector(base, to_contiguous(core), directions)


def _pull_back(y: Array, core: Array, matrices: Mapping[int, Array]) -> Pullback:
    if not matrices:
        return y, [None] * y.ndim
    partials = compute_leave_one_out_products(y, matrices)
    factors = [
        compute_cross_gram(partials[k], core, k) if k in partials else None for k in range(y.ndim)
    ]
    mode = next(iter(partials))
    return multiply_mode(partials[mode], matrices[mode], mode), factors


def compute_dense_pullback(y: Array, core: Array, factors: Sequence[Array | None]) -> Pullback:
    """The derivatives of Re⟨y, [[core; factors]]⟩, which read y twice."""
    return _pull_back(y, core, {k: adjoint(u) for k, u in enumerate(factors) if u is not None})


def compute_tucker_pullback(y: Tucker, core: Array, factors: Sequence[Array | None]) -> Pullback:
    """The derivatives of Re⟨y, [[core; factors]]⟩ for a Tucker tensor y."""
    pairs = list(enumerate(zip(factors, y.factors, strict=True)))
    reduced_core = multiply_modes(
        y.core, {k: v for k, (u, v) in pairs if u is None and v is not None}
    )
    overlaps = {
        k: adjoint(u) if v is None else adjoint(u) @ v for k, (u, v) in pairs if u is not None
    }
    d_core, inner = _pull_back(reduced_core, core, overlaps)
    outer = zip(inner, y.factors, strict=True)
    return d_core, [d if d is None or v is None else v @ d for d, v in outer]


def transport_vector(vector: TangentVector, base: OrthonormalPoint) -> TangentVector:
    """The projection of a tangent vector on another tangent space, in products of rank r only."""
    source = vector.base
    if source.on_host is not None and base.on_host is not None:
        on_host = transport_vector(vector.move_to(source.on_host), base.on_host)
        return replace(on_host.move_to(base), parameters=vector.parameters)
    by_group = {
        group: (adjoint(basis) @ source.bases[group], adjoint(basis) @ vector.directions[group])
        for group, basis in base.bases.items()
    }
    overlaps = {mode: pair for group, pair in by_group.items() for mode in group}
    if not overlaps:
        return TangentVector(base, vector.core, {}, vector.parameters)
    start = Dual(source.core, vector.core)
    partials = apply_leave_one_out(
        start, list(overlaps), lambda dual, ks: dual.multiply_modes(overlaps, ks)
    )
    directions = {}
    for group, (overlap, direction_overlap) in by_group.items():
        # The factor's derivative is U·basis_weights + U̇·direction_weights.
        basis_weights, direction_weights = (
            reduce(add, (compute_cross_gram(partials[k][part], base.core, k) for k in group))
            @ base.inverse_grams[group]
            for part in (1, 0)
        )
        direction = source.bases[group] @ basis_weights
        direction += vector.directions[group] @ direction_weights
        direction -= base.bases[group] @ (
            overlap @ basis_weights + direction_overlap @ direction_weights
        )
        directions[group] = direction
    mode = next(iter(partials))
    core = partials[mode].multiply_modes(overlaps, [mode]).derivative
    return TangentVector(base, to_contiguous(core), directions, vector.parameters)
