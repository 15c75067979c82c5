"""Train fits of complete data."""

import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import add_noise, assert_true_error, compute_full_tensor, compute_relative_error, rings

import tenfold
from tenfold import TensorRing


def compute_reference_train(x, bonds=None, rtol=0.0):
    cores, remainder, max_squared_error = (
        [],
        oracles.to_double(x)[None],
        rtol**2 * np.linalg.norm(x.ravel()) ** 2 / (x.ndim - 1),
    )
    for n in range(x.ndim - 1):
        u, s, vh = np.linalg.svd(
            remainder.reshape(len(remainder) * x.shape[n], -1), full_matrices=False
        )
        rank = (
            bonds[n]
            if bonds
            else max(1, np.count_nonzero(np.cumsum(s[::-1] ** 2) > max_squared_error))
        )
        cores.append(u[:, :rank].reshape(len(remainder), x.shape[n], -1))
        remainder = s[:rank, None] * vh[:rank]
    return TensorRing([*cores, remainder[:, :, None]])


@given(rings(), st.integers(1, 4), st.sampled_from("CF"))
def test_train_at_fixed_rank_equals_tt_svd(backend, ring, rank, order):
    x = add_noise(compute_full_tensor(ring), 0.1).astype(ring.dtype, order=order)
    fit = tenfold.tensor_train(backend.array(x), rank)
    expected = compute_reference_train(x, [rank] * x.ndim)
    assert assert_true_error(fit, x) <= compute_relative_error(
        x, compute_full_tensor(expected)
    ) + 100 * oracles.get_eps(x.dtype)
    assert fit.model.rank[0] == 1
    assert max(fit.model.rank) <= rank


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float64", 1e-2), ("float64", 1e-7), ("float64", 1e-12), ("float32", 2e-5)]
)
@pytest.mark.parametrize("shape", [(64, 64, 64), (4,) * 9])
def test_train_meets_rtol_with_no_more_params_than_tt_svd(backend, dtype, rtol, shape):
    x = oracles.make_grid_function(64).reshape(shape).astype(dtype)
    fit = tenfold.tensor_train(backend.array(x), rtol=rtol)
    assert assert_true_error(fit, x) <= rtol
    assert fit.model.n_params <= compute_reference_train(x, rtol=rtol).n_params


def test_rank_accepts_tensorly_convention():
    x = np.random.default_rng(0).standard_normal((5, 6, 7))
    assert (
        tenfold.tensor_train(x, [1, 2, 3, 1]).model.rank
        == tenfold.tensor_train(x, (2, 3)).model.rank
        == (1, 2, 3)
    )
    assert tenfold.tensor_train(x, 100).model.rank == (1, 5, 7)
    assert tenfold.tensor_ring(x, [2, 1, 3, 2], max_iter=3).model.rank == (2, 1, 3)
    with pytest.raises(ValueError, match="last equals the first"):
        tenfold.tensor_ring(x, [2, 1, 3, 3])
    with pytest.raises(ValueError, match="begin and end with 1"):
        tenfold.tensor_train(x, [2, 2, 3, 2])


@pytest.mark.parametrize(("shape", "rank"), [((3,) * 9, 14), ((4,) * 6, 9), ((9, 2, 7, 3, 8), 6)])
def test_max_params_is_no_worse_than_uniform_train(backend, shape, rank):
    x = np.random.default_rng(3).standard_normal(shape)
    uniform = compute_reference_train(x, [rank] * x.ndim)
    fit = tenfold.tensor_train(backend.array(x), max_params=uniform.n_params)
    assert fit.model.n_params <= uniform.n_params
    assert assert_true_error(fit, x) <= 1.0001 * compute_relative_error(
        x, compute_full_tensor(uniform)
    )


def test_init_is_refined_beyond_tt_svd(backend):
    x = np.random.default_rng(0).standard_normal((6, 5, 6, 5))
    start = tenfold.tensor_train(x, 3)
    fit = tenfold.tensor_train(backend.array(x), 3, init=start.model)
    assert fit.model.rank == (1, 3, 3, 3)
    assert assert_true_error(fit, x) < 0.995 * start.error
