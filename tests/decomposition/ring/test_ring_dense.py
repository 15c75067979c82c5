"""Ring fits of complete data."""

import time
import tracemalloc

import numpy as np
import oracles
import pytest
from oracles import (
    add_noise,
    assert_true_error,
    compute_full_tensor,
    compute_relative_error,
    make_image,
    make_random_ring,
    make_random_tucker,
)

import tenfold
from tenfold import Status, TensorRing
from tenfold._decomposition.ring.targets import DenseTarget


def run_reference_sweep(x, cores):
    cores = [oracles.to_double(core) for core in cores]
    for n, core in enumerate(cores):
        remainder = oracles.merge_chain(cores[n + 1 :] + cores[:n])
        z = np.moveaxis(remainder, [-1, 0], [-2, -1]).reshape(-1, core.shape[0] * core.shape[2])
        y = x.transpose([*range(n, x.ndim), *range(n)]).reshape(x.shape[n], -1)
        cores[n] = (
            np.linalg.lstsq(z, y.T)[0]
            .T.reshape(-1, core.shape[0], core.shape[2])
            .transpose(1, 0, 2)
        )
    return TensorRing(cores)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    ("shape", "bonds"),
    [
        ((7, 8), (2, 2)),
        ((6, 7, 8), (2, 3, 2)),
        ((12, 3, 3), (1, 2, 3)),
        ((4, 3, 5, 4, 3), (2, 3, 2, 1, 2)),
        ((30, 160, 160), (5, 5, 4)),
    ],
)
def test_sweep_equals_least_squares_updates(backend, shape, bonds, dtype):
    x, start = (
        oracles.draw_gaussian(np.random.default_rng(1), shape, dtype),
        make_random_ring(shape, bonds, dtype=dtype),
    )
    fit = tenfold.tensor_ring(backend.array(x), bonds, method="als", init=start, max_iter=1)
    expected = run_reference_sweep(x, start.cores)
    assert (
        compute_relative_error(compute_full_tensor(expected), compute_full_tensor(fit.model)) < 1e-8
    )
    assert fit.history["error"] == pytest.approx(
        [compute_relative_error(x, compute_full_tensor(expected))]
    )
    assert fit.history["sensitivity"] == pytest.approx([oracles.compute_sensitivity(fit.model)])
    assert (fit.status, fit.iterations) == (Status.MAX_ITER, 1)


def test_sweep_forms_no_subchain():
    x = np.random.default_rng(0).standard_normal((36,) * 4)
    tracemalloc.start()
    tenfold.tensor_ring(x, 12, method="als", max_iter=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 36**3 * 12**2 * 8 / 2


@pytest.mark.parametrize(
    ("shape", "bonds", "dtype"),
    [
        ((7, 7, 7), 3, "float64"),
        ((4, 4, 4), 2, "float64"),
        ((6, 6, 6), 2, "complex128"),
        ((7, 7, 7), 3, "float32"),
        ((5, 5, 5, 5), 2, "float64"),
        ((40, 30, 35), (2, 3, 2), "float64"),
        ((3,) * 8, 2, "float64"),
        ((9, 8), 2, "complex64"),
    ],
)
def test_default_solves_exact_rings(backend, shape, bonds, dtype):
    for seed in range(6 if backend.name == "numpy" else 1):
        x = compute_full_tensor(make_random_ring(shape, bonds, seed, dtype)).astype(dtype)
        fit = tenfold.tensor_ring(backend.array(x), bonds)
        assert assert_true_error(fit, x) < 1e-6
        assert fit.status is Status.CONVERGED
        backend.host(fit.model.cores[0], dtype)


@pytest.mark.parametrize("method", ["ssc", "ssm"])
def test_sensitivity_control_escapes_local_minimum_of_als(backend, method):
    x = compute_full_tensor(make_random_ring((7, 7, 7), 3, seed=1))
    assert tenfold.tensor_ring(x, 3, method="als", max_iter=1000).error > 0.01
    assert assert_true_error(tenfold.tensor_ring(backend.array(x), 3, method=method), x) < 1e-6


def test_default_improves_on_long_als_for_image(backend):
    x = make_image()
    als_fit = tenfold.tensor_ring(x, 4, method="als", max_iter=500)
    fit = tenfold.tensor_ring(backend.array(x), 4)
    assert assert_true_error(fit, x) <= als_fit.error
    assert fit.model.sensitivity() < als_fit.model.sensitivity() / 5


@pytest.mark.parametrize("method", ["auto", "ssm"])
@pytest.mark.parametrize("scale", [1.0, 1e6])
def test_max_sensitivity_holds(backend, method, scale):
    x = scale * add_noise(compute_full_tensor(make_random_ring((6, 7, 6), 3)), 0.2)
    bound = 0.3 * tenfold.tensor_ring(x, 3).model.sensitivity()
    fit = tenfold.tensor_ring(
        backend.array(x), 3, method=method, max_sensitivity=bound, max_iter=400
    )
    assert 0.9 * bound < oracles.compute_sensitivity(fit.model) <= bound * (1 + 1e-9)
    assert assert_true_error(fit, x) < 0.7


def test_high_max_sensitivity_triggers_no_correction():
    x = add_noise(compute_full_tensor(make_random_ring((6, 6, 6), 3)), 0.3)
    fit = tenfold.tensor_ring(x, 3, method="ssc", max_sensitivity=1e30, max_iter=300)
    assert (np.diff(fit.history["error"]) <= 1e-12).all()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_correction_lowers_sensitivity_within_error(backend, dtype):
    x = make_image().astype(dtype)
    als_fit = tenfold.tensor_ring(x, 3, method="als", max_iter=400)
    corrected = tenfold.correct_sensitivity(backend.array(x), list(als_fit.model.cores))
    assert assert_true_error(corrected, x) <= als_fit.error * (1 + 1e-6)
    assert corrected.model.sensitivity() < 0.9 * als_fit.model.balance().sensitivity()
    relaxed = tenfold.correct_sensitivity(backend.array(x), als_fit.model, rtol=1.2 * als_fit.error)
    assert assert_true_error(relaxed, x) <= 1.2 * als_fit.error
    assert relaxed.model.sensitivity() < 0.9 * corrected.model.sensitivity()
    with pytest.raises(ValueError, match="least that sweeps reached"):
        tenfold.correct_sensitivity(x, als_fit.model, rtol=als_fit.error / 10)


def test_correction_keeps_exact_ring_exact(backend):
    ring = make_random_ring((5, 6, 7), 2)
    assert (
        assert_true_error(
            tenfold.correct_sensitivity(backend.array(compute_full_tensor(ring)), ring),
            compute_full_tensor(ring),
        )
        < 1e-13
    )


@pytest.mark.parametrize("method", ["auto", "als", "ssc", "ssm"])
def test_fit_accepts_singular_normal_equations(backend, method):
    x = make_image(12, 10)
    fit = tenfold.tensor_ring(backend.array(x), (6, 6, 6), method=method, max_iter=60)
    assert assert_true_error(fit, x) < 0.05


@pytest.mark.parametrize(
    ("shape", "bonds"), [((10, 10, 10), (3, 3, 3)), ((6, 6, 6, 6), (2, 2, 2, 2))]
)
def test_rtol_finds_bonds_of_exact_ring(backend, shape, bonds):
    x = compute_full_tensor(make_random_ring(shape, bonds))
    fit = tenfold.tensor_ring(backend.array(x), rtol=1e-6)
    assert fit.model.rank == bonds
    assert assert_true_error(fit, x) <= 1e-6


def test_ring_fit_reduces_sensitivity_within_rtol():
    x = make_image()
    fit = tenfold.tensor_ring(x, rtol=0.04)
    refitted = tenfold.tensor_ring(x, fit.model.rank, init=fit.model)
    assert 0.0395 < assert_true_error(fit, x) <= 0.04
    assert fit.model.sensitivity() < refitted.model.sensitivity()
    assert fit.model.n_params <= tenfold.tensor_train(x, rtol=0.04).model.n_params


def test_max_params_is_no_worse_than_uniform_ring():
    x = make_image()
    uniform = tenfold.tensor_ring(x, 3)
    fit = tenfold.tensor_ring(x, max_params=uniform.model.n_params)
    assert fit.model.n_params <= uniform.model.n_params
    assert assert_true_error(fit, x) <= 1.005 * uniform.error


@pytest.mark.parametrize("seed", range(4))
def test_als_error_never_increases_with_redundant_bonds(seed):
    generator, shape, bonds = np.random.default_rng(seed), (5, 2, 3, 2, 5), (2, 3, 5, 11, 14)
    core_shapes = zip(bonds, shape, [*bonds[1:], bonds[0]], strict=True)
    x = compute_full_tensor(TensorRing([generator.random(lengths) for lengths in core_shapes]))
    fit = tenfold.tensor_ring(x, bonds, method="als", rng=seed, max_iter=40)
    errors = np.array(fit.history["error"])
    assert (errors[1:] <= 1.001 * errors[:-1]).all()
    assert assert_true_error(fit, x) <= min(1.001 * errors.min() + 1e-12, 1e-2)


@pytest.mark.parametrize("method", ["auto", "als", "ssc", "ssm"])
@pytest.mark.parametrize("max_iter", [0, 1, 7, 45, 130])
def test_interrupted_fit_returns_best_state(method, max_iter):
    x = 5 + add_noise(compute_full_tensor(make_random_ring((7, 6, 7), 3)), 0.1)
    bound = {"max_sensitivity": 1e12} if method == "ssm" else {}
    fit = tenfold.tensor_ring(x, 3, method=method, max_iter=max_iter, **bound)
    assert assert_true_error(fit, x) <= 1.00001 * min([0.9999, *fit.history["error"]])


@pytest.mark.parametrize("method", ["auto", "als", "ssc"])
@pytest.mark.parametrize("shape", [(3, 2, 5, 2, 3, 2), (6, 7, 5)])
def test_single_precision_ring_is_accurate_in_its_own_dtype(shape, method):
    x = np.full(shape, 1013.25, np.float32)
    fit = tenfold.tensor_ring(x, 3, method=method)
    error = compute_relative_error(x, fit.model.to_dense())
    assert error < 2e-6
    assert fit.error == pytest.approx(error, rel=0.01, abs=1e-9)


@pytest.mark.parametrize("size", [{"rank": 45}, {"max_params": 30_000}, {"rtol": 0.5}])
def test_expired_max_time_starts_no_further_work(size, monkeypatch):
    x = np.random.default_rng(0).standard_normal((4,) * 8 if "rank" not in size else (50,) * 3)
    # Each reading of the clock advances it, so that the test does not depend on the machine.
    readings = iter(np.arange(0, 100, 0.02))
    monkeypatch.setattr(time, "perf_counter", lambda: next(readings))
    fit = tenfold.tensor_ring(x, max_time=0.1, **size)
    assert (fit.status, fit.iterations) == (Status.TIME_LIMIT, 0)
    assert assert_true_error(fit, x) <= size.get("rtol", 1)


def test_limited_fit_ends_on_the_unprojected_data():
    x = add_noise(compute_full_tensor(make_random_tucker((120,) * 3, (30,) * 3)), 0.3)
    fit = tenfold.tensor_ring(x, 3, max_iter=60)
    assert fit.status is tenfold.Status.MAX_ITER
    assert fit.error <= 1.002 * tenfold.tensor_ring(x, 3).error


@pytest.mark.parametrize("max_iter", [1, 5, 20])
def test_interrupted_ring_is_no_worse_than_a_constant(max_iter):
    x = 1e5 + np.random.default_rng(0).standard_normal((24, 20, 3))
    assert tenfold.tensor_ring(x, 3, max_iter=max_iter).error <= 1.001 * x.std() / x.mean()


def test_bond_search_is_abandoned_on_noise():
    x = np.random.default_rng(0).standard_normal((30, 30, 30))
    fit = tenfold.tensor_ring(x, rtol=0.01)
    assert assert_true_error(fit, x) <= 0.01
    # A search that runs to its limit takes over 500 sweeps.
    assert fit.iterations < 300


def test_large_data_gets_several_runs_on_its_projection_and_few_sweeps(monkeypatch):
    factors = np.random.default_rng(0).standard_normal((3, 300, 20)).astype("float32")
    x = add_noise(np.einsum("ia,ja,ka->ijk", *factors, optimize=True), 0.2)
    single_run = tenfold.tensor_ring(x, 5, max_iter=200)
    shapes, sweep = [], DenseTarget.sweep

    def record_sweep(target, *arguments):
        shapes.append(target.shape)
        return sweep(target, *arguments)

    monkeypatch.setattr(DenseTarget, "sweep", record_sweep)
    fit = tenfold.tensor_ring(x, 5)
    assert 1 <= shapes.count(x.shape) <= 4
    assert fit.iterations > 2 * single_run.iterations
    assert fit.error <= 1.001 * single_run.error
