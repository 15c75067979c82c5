"""The manifold's operations, against dense linear algebra on the parametrisation's Jacobian."""

import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    compute_full_tensor,
    compute_relative_error,
    expand_factors,
    layouts,
    unfold_mode,
)

import tenfold
from tenfold import Tucker, riemann
from tenfold.riemann._sampling import create_sampling

doubles = st.sampled_from(["float64", "complex128"])


def draw_point(backend, layout, seed, dtype):
    """A manifold and a point on it whose factors are not orthonormal."""
    manifold = riemann.TuckerManifold(*layout)
    rank = [None if given is None else r for given, r in zip(layout[1], manifold.rank, strict=True)]
    return manifold, backend.model(
        oracles.make_random_tucker(layout[0], rank, layout[2], seed, dtype)
    )


def compute_tangent_basis(point):
    """Orthonormal columns that span the Jacobian of (core, factors) → tensor."""
    core, factors = oracles.to_double(point.core), list(point.factors)
    columns = [expand_factors(unit.reshape(core.shape), factors) for unit in np.eye(core.size)]
    for factor in {id(u): u for u in factors if u is not None}.values():
        for unit in np.eye(factor.shape[0] * factor.shape[1]):
            changed = (
                [*factors[:k], unit.reshape(factor.shape), *factors[k + 1 :]]
                for k, u in enumerate(factors)
                if u is factor
            )
            columns.append(sum(expand_factors(core, variant) for variant in changed))
    vectors, values, _ = np.linalg.svd(
        np.stack([c.ravel() for c in columns], axis=1), full_matrices=False
    )
    return vectors[:, values > 1e-11 * values[0]]


def project_dense(point, y):
    basis = compute_tangent_basis(point)
    return (basis @ (basis.conj().T @ y.ravel())).reshape(y.shape)


@given(layouts(max_size=5), oracles.seeds, doubles)
def test_projection_of_every_kind_of_tensor(backend, layout, seed, dtype):
    manifold, point = draw_point(backend, layout, seed, dtype)
    rng = np.random.default_rng(seed + 1)
    y = oracles.draw_gaussian(rng, manifold.shape, dtype)
    other = oracles.make_random_tucker(
        manifold.shape, [None, *[2] * (y.ndim - 1)], seed=seed + 1, dtype=dtype
    )
    observed_mask = rng.random(y.shape) < 0.5
    observed_mask.flat[0] = True
    entries = backend.array(np.argwhere(observed_mask)), backend.array(y[observed_mask])
    assert manifold.dimension == compute_tangent_basis(point).shape[1]
    for given_y, full in (
        (backend.array(y), y),
        (backend.model(other), compute_full_tensor(other)),
        (entries, y * observed_mask),
    ):
        vector = manifold.project(point, given_y)
        assert (
            compute_relative_error(
                project_dense(point, full), backend.host(vector.to_dense(), dtype)
            )
            < 1e-7
        )


@pytest.mark.parametrize(("count", "kind"), [(150, "SparseSampling"), (20_000, "DenseSampling")])
@pytest.mark.parametrize("rank", [(3, 2, 3, 4), (3, None, 3, 2)])
def test_sparse_and_dense_sampling_match_the_projection(backend, count, kind, rank):
    manifold, point = draw_point(backend, ((14, 10, 14, 12), rank, [(0, 2)]), 0, "complex128")
    rng = np.random.default_rng(0)
    observed_mask = rng.random(manifold.shape) < count / np.prod(manifold.shape)
    y = oracles.draw_gaussian(rng, manifold.shape, "complex128")
    loss = riemann.LeastSquares(np.argwhere(observed_mask), y[observed_mask])
    gradient = manifold.gradient(point, loss)
    assert type(create_sampling(np.argwhere(observed_mask), point)).__name__ == kind
    expected = manifold.project(
        point, backend.array((compute_full_tensor(point) - y) * observed_mask)
    )
    assert compute_relative_error(expected.to_dense(), gradient.to_dense()) < 1e-11
    assert loss.curvature(gradient) == pytest.approx(
        np.linalg.norm(compute_full_tensor(gradient.to_tucker())[observed_mask]) ** 2
    )


@given(layouts(max_size=5), oracles.seeds, doubles)
def test_inner_product_and_transport(backend, layout, seed, dtype):
    manifold, point = draw_point(backend, layout, seed, dtype)
    other = draw_point(backend, layout, seed + 1, dtype)[1]
    u, v = manifold.random_tangent(point, 1), manifold.random_tangent(point, 2)
    full_u, full_v = compute_full_tensor(u.to_tucker()), compute_full_tensor(v.to_tucker())
    assert manifold.inner(point, u, v) == pytest.approx(np.vdot(full_u, full_v).real, abs=1e-9)
    assert (
        compute_relative_error(2 * full_u - full_v / 4, (np.float64(2) * u - v / 4).to_dense())
        < 1e-9
    )
    assert all(r <= 2 * limit for r, limit in zip(u.to_tucker().rank, manifold.rank, strict=True))
    moved = manifold.transport(point, other, u)
    assert (
        np.linalg.norm(
            (project_dense(other, full_u) - compute_full_tensor(moved.to_tucker())).ravel()
        )
        < 1e-7
    )


@given(layouts(max_size=7), oracles.seeds, oracles.dtypes)
def test_retraction_is_a_quasi_optimal_truncation(backend, layout, seed, dtype):
    manifold, point = draw_point(backend, layout, seed, dtype)
    vector = 0.3 * float(point.norm()) * manifold.random_tangent(point)
    moved, line = (
        manifold.retract(point, vector),
        compute_full_tensor(point) + compute_full_tensor(vector.to_tucker()),
    )
    tails = 0.0
    for group in {
        tuple(k for k, v in enumerate(moved.factors) if v is u)
        for u in moved.factors
        if u is not None
    }:
        values = np.linalg.svd(np.hstack([unfold_mode(line, k) for k in group]), compute_uv=False)
        tails += np.sum(values[moved.rank[group[0]] :] ** 2)
        u = backend.host(moved.factors[group[0]], dtype)
        np.testing.assert_allclose(
            u.conj().T @ u, np.eye(u.shape[1]), atol=100 * oracles.get_eps(dtype)
        )
    assert (moved.rank, moved.shared) == (manifold.rank, manifold.shared)
    assert compute_relative_error(line, compute_full_tensor(moved)) <= np.sqrt(
        tails
    ) / np.linalg.norm(line.ravel()) + 2e4 * oracles.get_eps(dtype)


@given(layouts(max_size=7), oracles.seeds, doubles)
def test_taylor_slopes(backend, layout, seed, dtype):
    manifold, point = draw_point(backend, layout, seed, dtype)
    target = oracles.draw_gaussian(np.random.default_rng(seed + 1), manifold.shape, dtype)
    assert riemann.check_retraction(point).slope > 1.9
    assert riemann.check_gradient(riemann.LeastSquares(target), point).ok


def test_check_gradient_detects_a_wrong_derivative(backend):
    class IncompleteLoss(riemann.LeastSquares):
        def value_and_derivatives(self, point):
            value, core, factors = super().value_and_derivatives(point)
            return value, core, [None, *factors[1:]]

    _, point = draw_point(backend, ((8, 8, 5), (3, 3, 2), [(0, 1)]), 0, "float64")
    assert riemann.check_gradient(IncompleteLoss(np.ones((8, 8, 5))), point).slope == pytest.approx(
        1, abs=0.1
    )


@given(layouts(max_size=5), oracles.seeds, doubles)
def test_autodiff_is_the_projected_euclidean_gradient(backend, torch, layout, seed, dtype):
    manifold, point = draw_point(backend, layout, seed, dtype)
    weights = backend.array(
        oracles.draw_gaussian(np.random.default_rng(seed), manifold.shape, dtype)
    )

    def compute_dense_loss(x):
        return torch.log1p((x - weights).abs() ** 2).sum()

    x = point.to_dense().requires_grad_()
    compute_dense_loss(x).backward()
    with torch.no_grad():
        gradient = manifold.gradient(point, lambda model: compute_dense_loss(model.to_dense()))
    assert (
        compute_relative_error(project_dense(point, backend.host(x.grad)), gradient.to_dense())
        < 1e-7
    )


def test_a_zero_step_keeps_an_ill_conditioned_point(backend):
    point = tenfold.tucker(backend.array(oracles.make_grid_function(30)), 12, shared=(1, 2)).model
    manifold = riemann.TuckerManifold.of(point)
    assert (
        compute_relative_error(
            compute_full_tensor(point),
            compute_full_tensor(manifold.retract(point, manifold.zero_tangent(point))),
        )
        < 1e-13
    )


def test_gradient_from_derivatives_matches_dense_projection(backend):
    manifold = riemann.TuckerManifold((5, 4, 5), 2, shared=(0, 2))
    point = manifold.random_point(xp=backend.xp, device=backend.device)
    target = np.random.default_rng(0).standard_normal(manifold.shape)
    _, core, factors, *_ = riemann.LeastSquares(target).value_and_derivatives(point)
    gradient = manifold.gradient_from_derivatives(point, core, factors)
    assert (
        compute_relative_error(
            project_dense(point, compute_full_tensor(point) - target), gradient.to_dense()
        )
        < 1e-9
    )


def test_nothing_forms_the_full_tensor():
    manifold = riemann.TuckerManifold((20_000,) * 6, 2, shared=[(0, 1), (2, 5)])
    point, target = manifold.random_point(), manifold.random_point(1)
    vector = manifold.project(point, target)
    moved = manifold.retract(point, vector)
    assert 0 < manifold.transport(point, moved, vector).norm() <= vector.norm() * (1 + 1e-9)


def test_manifold_rejects_invalid_arguments():
    manifold = riemann.TuckerManifold((5, 5), 2)
    point, other = manifold.random_point(0), manifold.random_point(1)
    vector = manifold.random_tangent(point)
    with pytest.raises(ValueError, match="transport"):
        manifold.retract(other, vector)
    with pytest.raises(ValueError, match="transport"):
        vector + manifold.random_tangent(other)
    with pytest.raises(ValueError, match="must lie on"):
        manifold.project(Tucker(np.ones((1, 1)), [np.ones((5, 1))] * 2), np.ones((5, 5)))
    with pytest.raises(TypeError, match="PyTorch"):
        manifold.gradient(point, lambda model: model.norm())
    with pytest.raises(ValueError, match="finite"):
        manifold.project(point, np.full((5, 5), np.nan))
