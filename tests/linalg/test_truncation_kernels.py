"""Mode products, sketches and truncations against their dense definitions."""

import itertools

import numpy as np
import pytest
from oracles import (
    add_noise,
    compute_full_tensor,
    compute_relative_error,
    draw_gaussian,
    make_random_tucker,
    unfold_mode,
)

import tenfold
from tenfold._linalg.hosvd import Truncation
from tenfold._linalg.mode_products import multiply_mode
from tenfold._linalg.randomized import apply_krylov_step
from tenfold._linalg.rank_table import RankTable
from tenfold._linalg.reductions import compute_gram, compute_squared_norm
from tenfold._linalg.sketches import sum_slice_groups

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_mode_product_and_gram_follow_any_memory_order(backend, mode, axes):
    x = draw_gaussian(RNG, (40, 50, 5), "complex128")
    matrix = draw_gaussian(RNG, (3, x.transpose(axes).shape[mode]), "complex128")
    view = (
        backend.xp.permute(backend.array(x), axes)
        if backend.name.startswith("torch")
        else backend.xp.permute_dims(backend.array(x), axes)
    )
    expected = unfold_mode(x.transpose(axes), mode)
    product = backend.host(multiply_mode(view, backend.array(matrix), mode))
    np.testing.assert_allclose(unfold_mode(product, mode), matrix @ expected)
    np.testing.assert_allclose(backend.host(compute_gram(view, mode)), expected @ expected.conj().T)


def test_long_single_precision_sums_stay_accurate(backend):
    x = backend.array(np.full((3, 500_000), 273.15, np.float32))
    value = float(np.float32(273.15))
    product = backend.host(multiply_mode(x, x[:2, :], 1), "float32")
    np.testing.assert_allclose(product, 500_000 * value**2, rtol=1e-5)
    assert compute_squared_norm(x) == pytest.approx(1_500_000 * value**2, rel=1e-5)


@pytest.mark.parametrize("mode", [0, 1])
def test_slice_sums_count_each_slice_once(backend, mode):
    for index in range(23):
        x = np.zeros((23, 23, 12))
        np.moveaxis(x, mode, 0)[index] = 1.0
        sums = unfold_mode(backend.host(sum_slice_groups(backend.array(x), mode, 4, RNG)), mode)
        (weight,) = np.unique(sums[index % 4])
        assert 0.5 <= weight**2 <= 1.5
        assert not np.delete(sums, index % 4, axis=0).any()


@pytest.mark.parametrize("mode", range(3))
def test_slice_sums_keep_the_norm_of_noise(backend, mode):
    x = np.random.default_rng(0).standard_normal((60, 70, 80))
    sums = sum_slice_groups(backend.array(x), mode, 10, np.random.default_rng(1))
    assert compute_squared_norm(sums) == pytest.approx(np.sum(x**2), rel=0.2)


@pytest.mark.parametrize("shape", [(90, 300), (300, 90)])
def test_krylov_step_nears_the_leading_subspace(backend, shape):
    left, _, right = np.linalg.svd(RNG.standard_normal(shape), full_matrices=False)
    values = 1 / np.arange(1, 91)
    matrix = left * values @ right
    start = np.linalg.qr(left[:, :5] + 0.02 * RNG.standard_normal((shape[0], 5)))[0]
    basis = backend.host(apply_krylov_step([(backend.array(matrix), 0)], backend.array(start)))
    np.testing.assert_allclose(basis.T @ basis, np.eye(5), atol=1e-12)
    assert np.linalg.norm(basis.T @ matrix) == pytest.approx(np.linalg.norm(values[:5]), rel=1e-4)


def test_large_fit_finds_a_feature_in_one_slice():
    x = add_noise(compute_full_tensor(make_random_tucker((90, 90, 90), (3, 3, 3))), 0.05)
    for mode in range(3):
        spiked = x.copy()
        np.moveaxis(spiked, mode, 0)[41] += 3 * x.std() * np.outer(*RNG.standard_normal((2, 90)))
        assert (
            compute_relative_error(spiked, compute_full_tensor(tenfold.tucker(spiked, 4).model))
            < 0.05
        )


def test_settled_one_pass_is_as_accurate_as_its_refinement():
    x = add_noise(compute_full_tensor(make_random_tucker((60, 60, 60), (40, 40, 40))), 0.05)
    fit = tenfold.tucker(x, 40)
    assert fit.iterations == 0
    assert (
        compute_relative_error(x, compute_full_tensor(fit.model))
        <= 1.0003 * tenfold.tucker(x, 40, tol=0, max_iter=3).error
    )
    for mode in range(3):
        assert (np.diff(np.linalg.norm(unfold_mode(fit.model.core, mode), axis=1)) <= 0).all()


@pytest.mark.parametrize("groups", [[(2,), (0,), (1,)], [(0, 2), (1,)], [(1,), (2,)]])
@pytest.mark.parametrize("fraction", [0.0, 0.01, 0.2])
def test_rank_table_selects_the_smallest_block_within_the_error(groups, fraction):
    decay = 0.5 ** np.arange(6)
    core = draw_gaussian(RNG, (6, 6, 6), "float64") * np.einsum("i,j,k", decay, decay, decay)
    limit, sizes = fraction * (core**2).sum(), {}
    for ranks in itertools.product(range(1, 7), repeat=len(groups)):
        stops = {mode: rank for group, rank in zip(groups, ranks, strict=True) for mode in group}
        block, residual = tuple(slice(stops.get(mode)) for mode in range(3)), core.copy()
        residual[block] = 0
        if (residual**2).sum() <= limit:
            sizes[ranks] = core[block].size + 6 * sum(ranks)
    table = RankTable(Truncation(core, dict.fromkeys(groups, np.eye(6))), core.shape, limit)
    assert sizes[tuple(table.select_smallest_ranks().values())] == min(sizes.values())
