"""Fits of tensors that are large enough for sketches and single-precision iteration."""

import numpy as np
import pytest
from oracles import (
    add_noise,
    compute_full_tensor,
    compute_relative_error,
    draw_gaussian,
    expand_factors,
    make_random_tucker,
)

import tenfold
from tenfold._linalg.hosvd import compute_sf_hosvd


def make_matrix(shape, singular_values, dtype):
    generator = np.random.default_rng(0)
    left, right = (
        np.linalg.qr(draw_gaussian(generator, (size, len(singular_values)), dtype))[0]
        for size in shape
    )
    return left * singular_values.astype(left.real.dtype) @ right.T


def measure_error(x, fit):
    return compute_relative_error(x, compute_full_tensor(fit.model))


@pytest.mark.parametrize("fit_function", [tenfold.tucker, tenfold.tensor_train])
@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
@pytest.mark.parametrize("floor", [0.01, 0.002])
def test_matrix_fit_is_near_the_optimum_where_the_spectrum_flattens(
    backend, fit_function, dtype, floor
):
    values = np.hypot(np.arange(1.0, 701) ** -1.5, floor * np.linspace(1, 0, 700))
    x = make_matrix((800, 700), values, dtype)
    fit = fit_function(backend.array(x), 30)
    assert measure_error(x, fit) <= 1.0003 * np.linalg.norm(values[30:]) / np.linalg.norm(values)


@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
def test_factors_of_noisy_double_data_have_double_precision(backend, scale):
    x = scale * add_noise(compute_full_tensor(make_random_tucker((200, 50, 60), (6, 6, 6))), 0.3)
    core, bases = compute_sf_hosvd(backend.array(x), {(0,): 6}, np.random.default_rng(0))
    basis, matrix = backend.host(bases[0,]), x.reshape(200, -1)
    np.testing.assert_allclose(basis.T @ basis, np.eye(6), atol=1e-14)
    assert compute_relative_error(basis.T @ matrix, backend.host(core).reshape(6, -1)) < 1e-14
    eigenvalues = np.linalg.eigvalsh(matrix @ matrix.T)
    squared_error = np.linalg.norm(matrix - basis @ (basis.T @ matrix)) ** 2
    assert squared_error == pytest.approx(eigenvalues[:-6].sum(), rel=5e-5)


def test_small_error_is_not_limited_by_single_precision():
    x = add_noise(compute_full_tensor(make_random_tucker((200, 50, 60), (6, 6, 6))), 1e-11)
    assert measure_error(x, tenfold.tensor_train(x, 6)) < 1e-11


@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize("fit_function", [tenfold.tucker, tenfold.tensor_train])
def test_rtol_fit_finds_a_rank_that_the_sketch_understates(fit_function, mode):
    # Summing the slices of the other mode leaves fewer than 17 independent fibres.
    matrix = make_matrix((400, 120), np.ones(17), "float64")
    x = np.moveaxis(np.multiply.outer(matrix, np.linspace(1, 2, 100)), 2, mode)
    fit = fit_function(x, rtol=1e-6)
    assert measure_error(x, fit) <= 1e-6
    assert max(fit.model.rank) == 17


def test_rtol_fit_of_a_smooth_function_has_the_ranks_of_direct_factorizations(backend):
    axes = np.ix_(*(np.arange(1, size + 1) / size for size in (300, 100, 90)))
    x = 1 / (axes[0] + 2 * axes[1] + 3 * axes[2])
    for rtol in 1e-4, 1e-10:
        fit = tenfold.tucker(backend.array(x), rtol=rtol)
        sizes = {(mode,): size for mode, size in enumerate(x.shape)}
        direct = compute_sf_hosvd(x, sizes, None, rtol**2 * np.sum(x**2))
        assert measure_error(x, fit) <= rtol
        assert fit.model.n_params <= direct.core.size + sum(u.size for u in direct.factors)


def test_rtol_ranks_are_not_limited_by_the_first_basis():
    generator, shape = np.random.default_rng(0), (330, 100, 100)
    decays = [
        np.linalg.qr(draw_gaussian(generator, (n, 100)))[0] / np.arange(1, 101) for n in shape
    ]
    x = expand_factors(draw_gaussian(generator, (100,) * 3), decays)
    reference = tenfold.tucker(x, 28)
    assert tenfold.tucker(x, rtol=reference.error).model.n_params <= 1.02 * reference.model.n_params


def test_train_near_the_noise_level_keeps_no_noise():
    x = add_noise(compute_full_tensor(make_random_tucker((200,) * 3, (20,) * 3)), 0.1)
    reference = tenfold.tensor_train(x, 20)
    assert tenfold.tensor_train(x, rtol=1.003 * reference.error).model.rank == (1, 20, 20)


@pytest.mark.parametrize("fit_function", [tenfold.tucker, tenfold.tensor_train])
@pytest.mark.parametrize("step", [1, 8])
def test_boxes_of_equal_slices_are_fitted_exactly(backend, fit_function, step):
    x = np.zeros((400, 80, 80))
    for index in range(8):
        rows = slice(9 * index, 9 * index + step + 1, step)
        x[40 * index : 40 * index + 9, rows, rows] = 1 + index
    for seed in range(3):
        assert measure_error(x, fit_function(backend.array(x), 8, rng=seed)) < 1e-13


@pytest.mark.parametrize(("noise", "memory_ratio"), [(0.0, 0.4), (0.3, 2.9)])
def test_streamed_fit_finds_a_rank_above_the_size_of_its_sketch(noise, memory_ratio):
    x = np.zeros((400, 130, 130))
    x[100 + np.arange(20), np.arange(20)] = 1
    x = add_noise(x, noise)
    max_error = 1.001 * tenfold.tucker(x, 20).error + 1e-13
    for seed in range(4):
        assert tenfold.tucker(x, 20, memory=memory_ratio * x.nbytes, rng=seed).error <= max_error


@pytest.mark.parametrize("rank", [7, 13])
def test_streamed_max_params_finds_very_uneven_ranks(rank):
    x = np.repeat(make_matrix((119, 67), np.ones(rank), "float64")[:, None, :], 319, axis=1)
    max_params = rank * (rank + 119 + 67) + 319
    fit = tenfold.tucker(x, max_params=max_params, memory=x.nbytes)
    assert measure_error(x, fit) < 1e-13
    assert fit.error < 1e-13


def make_noisy_matrix_slices(shape, rank, noise):
    """A matrix of this rank, repeated along the last mode."""
    matrix = make_matrix(shape[:2], np.linspace(1, 0.5, rank), "float64")
    return add_noise(np.repeat(matrix[:, :, None], shape[2], axis=2), noise)


def test_streamed_rtol_fit_keeps_no_noise_after_a_sketch_of_low_rank():
    x = make_noisy_matrix_slices((111, 297, 60), 25, 0.1)
    for seed in range(4):
        fit = tenfold.tucker(x, rtol=0.104, memory=2.9 * x.nbytes, rng=seed)
        assert fit.model.rank == (25, 25, 1)


def test_streamed_max_params_raises_two_ranks_that_limit_each_other():
    x = make_noisy_matrix_slices((32, 49, 29 * 42), 25, 0).reshape(32, 49, 29, 42)
    max_params = 25 * (25 + 32 + 49) + 29 + 42
    assert measure_error(x, tenfold.tucker(x, max_params=max_params, memory=0.6 * x.nbytes)) < 1e-13


def test_streamed_matrix_fit_goes_on_while_passes_gain_much():
    values = np.concatenate([np.linspace(1, 0.5, 22), np.full(100, 0.02)])
    x = make_matrix((1500, 1000), values, "float64")
    optimum = np.linalg.norm(values[10:]) / np.linalg.norm(values)
    assert tenfold.tucker(x, 10, memory=0.9 * x.nbytes).error <= 1.02 * optimum


def test_train_under_max_params_finds_very_uneven_bonds():
    x = make_noisy_matrix_slices((67, 166, 177), 25, 0)
    fit = tenfold.tensor_train(x, max_params=25 * (67 + 166) + 177)
    assert fit.model.rank == (1, 25, 1)


def test_train_under_max_params_uses_what_the_last_truncation_frees():
    x = compute_full_tensor(make_random_tucker((67, 43, 30, 22), (25, 2, 2, 22), seed=2))
    reference = tenfold.tensor_train(x, (25, 40, 22))
    fit = tenfold.tensor_train(x, max_params=reference.model.n_params)
    assert fit.error <= 1.001 * reference.error
