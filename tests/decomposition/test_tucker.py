"""Tucker fits of complete data."""

import math
import tracemalloc

import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    add_noise,
    assert_true_error,
    compute_full_tensor,
    compute_relative_error,
    layouts,
    make_grid_function,
    make_random_tucker,
    unfold_mode,
)

import tenfold
from tenfold import Status


def textbook_hooi(x, rank, sweeps=40):
    factors = [
        np.linalg.svd(unfold_mode(x, k), full_matrices=False)[0][:, :r] for k, r in enumerate(rank)
    ]
    for _ in range(sweeps):
        for mode, r in enumerate(rank):
            partial = oracles.expand_factors(
                x, [None if k == mode else u.conj().T for k, u in enumerate(factors)]
            )
            factors[mode] = np.linalg.svd(unfold_mode(partial, mode), full_matrices=False)[0][:, :r]
    return compute_relative_error(x, oracles.expand_factors(x, [u @ u.conj().T for u in factors]))


def power_law(shape, seed=0, dtype="float64"):
    rng = np.random.default_rng(seed)
    mixings = [np.linalg.qr(rng.standard_normal((n, n)))[0] / np.arange(1, n + 1) for n in shape]
    return oracles.expand_factors(oracles.draw_gaussian(rng, shape, dtype), mixings).astype(dtype)


def assert_canonical(model, backend, dtype):
    core = backend.host(model.core, dtype)
    for mode, factor in enumerate(model.factors):
        if factor is not None:
            group = [k for k in range(model.ndim) if model.factors[k] is factor]
            u, tolerance = backend.host(factor, dtype), 100 * oracles.get_eps(dtype)
            np.testing.assert_allclose(u.conj().T @ u, np.eye(u.shape[1]), atol=tolerance)
            assert (u.real.max(axis=0) >= np.abs(u).max(axis=0) - tolerance).all()
            energies = sum((np.abs(unfold_mode(core, k)) ** 2).sum(axis=1) for k in group)
            assert (np.diff(energies) <= tolerance * energies[0]).all(), mode


@given(layouts(max_size=9), oracles.seeds, oracles.dtypes, st.sampled_from(["auto", "hosvd"]))
def test_exact_rank_is_recovered(backend, layout, seed, dtype, method):
    shape, rank, shared = layout
    x = compute_full_tensor(make_random_tucker(shape, rank, shared, seed, dtype)).astype(dtype)
    fit = tenfold.tucker(backend.array(x), rank, shared=shared, method=method)
    assert assert_true_error(fit, x) < 60 * oracles.get_eps(dtype)
    assert fit.model.shared == tuple(shared)
    assert [u is None for u in fit.model.factors] == [r is None for r in rank]
    assert_canonical(fit.model, backend, dtype)


@given(layouts(max_size=8), oracles.seeds, oracles.dtypes)
def test_hosvd_meets_its_bound_and_refinement_is_monotone(backend, layout, seed, dtype):
    shape, rank, shared = layout
    x = oracles.draw_gaussian(np.random.default_rng(seed), shape, dtype)
    first, refined = (
        tenfold.tucker(backend.array(x), rank, shared=shared, method=m) for m in ("hosvd", "auto")
    )
    tails = 0.0
    for group in [*shared, *((k,) for k in range(len(shape)) if all(k not in g for g in shared))]:
        values = np.linalg.svd(np.hstack([unfold_mode(x, k) for k in group]), compute_uv=False)
        tails += np.sum(values[first.model.rank[group[0]] :] ** 2)
    slack = 60 * oracles.get_eps(dtype)
    assert assert_true_error(first, x) <= math.sqrt(tails) / np.linalg.norm(x.ravel()) + slack
    assert assert_true_error(refined, x) <= first.error + slack
    assert_canonical(refined.model, backend, dtype)


@pytest.mark.parametrize(
    ("build", "rank"),
    [
        (lambda: power_law((90, 80, 70)), (8, 10, 6)),
        (lambda: power_law((90, 80, 70), dtype="complex64"), (8, 10, 6)),
        (lambda: np.asfortranarray(power_law((500, 400, 3))), (30, 30, 2)),
        (lambda: power_law((30, 25, 30, 20)), (4, 4, 5, 3)),
        (lambda: power_law((900, 600)), (12, 12)),
        (
            lambda: add_noise(
                compute_full_tensor(make_random_tucker((100, 90, 80), (7, 7, 7))), 0.5
            ),
            (5, 5, 5),
        ),
        (lambda: make_grid_function(80), (13, 13, 13)),
        (lambda: make_grid_function(80).astype("float32"), (5, 5, 5)),
    ],
)
def test_large_fits_are_as_good_as_converged_hooi(backend, build, rank):
    x = build()
    fit = tenfold.tucker(backend.array(x), rank)
    assert assert_true_error(fit, x) <= 1.001 * textbook_hooi(oracles.to_double(x), rank, 6)
    assert_canonical(fit.model, backend, x.dtype)


def test_sketches_do_not_miss_a_feature_of_one_slice(backend):
    x = np.zeros((90, 90, 90))
    x[:80, :80, :80] = compute_full_tensor(make_random_tucker((80,) * 3, (3,) * 3))
    x[85, 87, 89] = 100
    assert assert_true_error(tenfold.tucker(backend.array(x), 4), x) < 1e-13


@pytest.mark.parametrize("shared", [(0, 1, 2), (2, 0)])
def test_large_shared_fit_is_stationary(backend, shared):
    x = power_law((75, 75, 75))
    fit = tenfold.tucker(backend.array(x), 9, shared=shared)
    polished = tenfold.riemann.minimize(
        tenfold.riemann.LeastSquares(x), fit.model.to(xp=np), max_iter=30
    )
    assert assert_true_error(fit, x) <= 1.002 * compute_relative_error(
        x, compute_full_tensor(polished.model)
    )


@pytest.mark.parametrize("shared", [(), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [
        ("float64", 1e-3),
        ("float64", 1e-8),
        ("float64", 1e-12),
        ("float32", 2e-5),
        ("float32", 1e-3),
    ],
)
@pytest.mark.parametrize("method", ["auto", "hosvd"])
def test_rtol_is_kept_to_the_dtypes_limit(backend, shared, dtype, rtol, method):
    x = make_grid_function(64).astype(dtype)
    fit = tenfold.tucker(backend.array(x), rtol=rtol, shared=shared, method=method)
    assert assert_true_error(fit, x) <= rtol
    assert max(fit.model.rank) <= 2 - 1.4 * math.log10(rtol)


@pytest.mark.parametrize("rtol", [1e-4, 1e-12])
def test_rtol_on_long_modes(backend, rtol):
    x = np.add.outer(np.arange(1.0, 1201), np.arange(1.0, 901)) ** -1
    fit = tenfold.tucker(backend.array(x), rtol=rtol)
    tails = np.sqrt(np.cumsum(np.linalg.svd(x, compute_uv=False)[::-1] ** 2)) / np.linalg.norm(x)
    assert assert_true_error(fit, x) <= rtol
    assert fit.model.rank == (np.count_nonzero(tails > rtol),) * 2


def test_rtol_just_above_the_noise_finds_the_true_rank(backend):
    x = add_noise(compute_full_tensor(make_random_tucker((40, 50, 60), (3, 4, 5))), 0.05)
    assert tenfold.tucker(backend.array(x), rtol=0.051).model.rank == (3, 4, 5)


def test_max_params_is_at_least_as_accurate_as_any_uniform_rank(backend):
    x = (
        power_law((30, 20, 25))
        + 0.3 * compute_full_tensor(make_random_tucker((30, 20, 25), (1, 8, 8))) / 500
    )
    fit = tenfold.tucker(backend.array(x), max_params=900)
    assert fit.model.n_params <= 900
    assert assert_true_error(fit, x) <= 1.0005 * tenfold.tucker(x, 7).error


def test_ranks_are_limited_to_attainable_values(backend):
    x = backend.array(np.random.default_rng(0).standard_normal((20, 20, 5)))
    assert tenfold.tucker(x, (4, 3, 6)).model.rank == (4, 3, 5)
    assert tenfold.tucker(x, (15, 2, 3)).model.rank == (6, 2, 3)
    assert tenfold.tucker(x, (1, 1, 4), shared=(0, 1)).model.rank == (1, 1, 1)
    assert tenfold.tucker(x, (12, None, 1)).model.rank == (12, 20, 1)


def test_init_is_where_the_fit_starts(backend):
    x = power_law((14, 14, 12))
    converged = tenfold.tucker(backend.array(x), 4, shared=(0, 1), tol=1e-9)
    again = tenfold.tucker(
        backend.array(x), 4, shared=(0, 1), init=converged.model.to(xp=np), max_iter=0
    )
    assert again.error == pytest.approx(converged.error, rel=1e-9)
    for shared, rank in (((), (5, None, 3)), ((0, 1), 6)):
        cold = tenfold.tucker(
            backend.array(x), rank, shared=shared, init=make_random_tucker(x.shape, (2, 3, None))
        )
        assert assert_true_error(cold, x) <= 1.02 * tenfold.tucker(x, rank, shared=shared).error
    assert again.status is Status.MAX_ITER


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (
            lambda: add_noise(compute_full_tensor(make_random_tucker((160,) * 3, (8,) * 3)), 0.1),
            {"rank": 8},
        ),
        (lambda: np.asfortranarray(make_grid_function(160)), {"rank": 12, "shared": (0, 1, 2)}),
        (lambda: make_grid_function(160).transpose(1, 2, 0), {"rtol": 1e-10}),
        (lambda: make_grid_function(200).astype("float32"), {"rtol": 2e-5}),
    ],
)
def test_memory_stays_under_half_the_input(build, options):
    x = build()
    tracemalloc.start()
    tenfold.tucker(x, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


def test_fit_of_a_very_wide_unfolding(backend):
    x = np.outer([1.0, 2, 3], np.random.default_rng(0).standard_normal(1_000_000))
    assert tenfold.tucker(backend.array(x), 1).error < 1e-13
    assert tenfold.tucker(backend.array(x), 2).iterations < 5


def test_single_precision_sweeps_stop_at_their_own_noise(backend):
    x = make_grid_function(120).astype("float32")
    fit = tenfold.tucker(backend.array(x), 8)
    assert fit.iterations < 5
    assert assert_true_error(fit, x) < 1.02 * tenfold.tucker(make_grid_function(120), 8).error


@pytest.mark.parametrize("rng", range(3))
def test_single_precision_factors_are_orthonormal_where_rounding_shows(backend, rng):
    fit = tenfold.tucker(backend.array(make_grid_function(100).astype("float32")), 8, rng=rng)
    for factor in fit.model.to(xp=np).factors:
        gram = factor.T.astype(float) @ factor.astype(float)
        assert np.abs(gram - np.eye(8)).max() < np.finfo("float32").eps


def test_the_error_of_constant_data_with_one_outlier():
    """Equal terms round the same way, so one long sum is off by thousands of eps."""
    x = np.full((200, 200, 200), 0.1)
    x[3, 4, 5] += 4e-4
    fit = tenfold.tucker(x, 1)
    true = np.linalg.norm(x - fit.model.to_dense()) / np.linalg.norm(x)
    assert fit.error == pytest.approx(true, rel=0.01)


@pytest.mark.parametrize("rtol", [0.3, 1e-6])
@pytest.mark.parametrize("shape", [(36, 40, 32), (50, 44, 48)])
def test_barely_compressible_data_keeps_rtol_in_one_pass(backend, shape, rtol):
    x = np.random.default_rng(0).standard_normal(shape) * np.linspace(1, 2, shape[-1])
    fit = tenfold.tucker(backend.array(x), rtol=rtol)
    error = compute_relative_error(x, compute_full_tensor(fit.model))
    assert error <= rtol
    assert fit.error == pytest.approx(error, rel=1e-6, abs=1e-14)
    assert (fit.iterations, fit.model.n_params < x.size) == (0, rtol > 0.1)
