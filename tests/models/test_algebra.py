"""Sums, scaling, sharing and rounding in the compressed form."""

import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    assert_close,
    compute_full_tensor,
    compute_relative_error,
    make_random_ring,
    make_random_tucker,
    models,
    rings,
    tuckers,
)

import tenfold
from tenfold import TensorRing, Tucker


@given(models(), st.data())
def test_linear_combinations(backend, first, data):
    second = data.draw((tuckers if isinstance(first, Tucker) else rings)(first.shape))
    a, b = backend.model(first), backend.model(second)
    result = sum([np.float64(2) * a, -b / 4]) - a * 0.5j
    expected = (2 - 0.5j) * compute_full_tensor(first) - compute_full_tensor(second) / 4
    limit = 1e-5 * (oracles.compute_term_bound(first) + oracles.compute_term_bound(second))
    assert np.abs(backend.host(result.to_dense()) - expected).max() <= limit
    backend.host((np.float64(2) * a).to_dense(), first.dtype)


def test_sums_keep_common_sharing_and_open_ends():
    first, second = (
        make_random_tucker((5, 5, 5), (2, 2, 2), shared, seed)
        for seed, shared in enumerate([[(0, 1, 2)], [(0, 2)]])
    )
    assert (first + second).shared == ((0, 2),)
    assert (
        compute_relative_error(
            compute_full_tensor(first) + compute_full_tensor(second),
            compute_full_tensor(first + second),
        )
        < 1e-14
    )
    train = make_random_ring((4, 5, 6), (1, 2, 3))
    assert (train + train).rank == (1, 4, 6)
    with pytest.raises(TypeError, match="to_tucker"):
        make_random_ring((5, 5, 5), 2) + first
    with pytest.raises(ValueError, match="shapes differ"):
        train + make_random_ring((4, 5, 7), 1)
    with pytest.raises(ValueError, match="finite"):
        train * np.nan


@pytest.mark.parametrize("dtype", oracles.DTYPES)
def test_rounding_a_doubled_model_restores_its_rank(backend, dtype):
    for build in (
        lambda: make_random_tucker((9, 8, 9), (3, 4, 3), [(0, 2)], dtype=dtype),
        lambda: make_random_ring((5, 6, 7, 5), (1, 3, 4, 2), dtype=dtype),
        lambda: make_random_ring((8, 8, 8), (2, 3, 2), dtype=dtype),
    ):
        doubled = backend.model(build()) + backend.model(build())
        for rounded in (doubled.round(), doubled.round(rtol=1e-4), doubled.round(build().rank)):
            assert rounded.rank == build().rank
            assert compute_relative_error(
                2 * compute_full_tensor(build()), backend.host(rounded.to_dense(), dtype)
            ) < 100 * oracles.get_eps(dtype)


@given(models(), st.sampled_from([0.5, 0.2, 0.01]))
def test_rounding_keeps_rtol_and_never_grows(backend, model, rtol):
    rounded = backend.model(model).round(rtol=rtol)
    assert compute_relative_error(compute_full_tensor(model), compute_full_tensor(rounded)) <= rtol
    assert all(new <= old for new, old in zip(rounded.rank, model.rank, strict=True))


def test_tucker_rounding_is_the_hosvd_of_the_dense_tensor(backend):
    model = make_random_tucker((12, 12, 7), (6, 6, 5), [(0, 1)])
    rounded = backend.model(model).round((3, 3, 2))
    expected = tenfold.tucker(compute_full_tensor(model), (3, 3, 2), shared=(0, 1), method="hosvd")
    assert rounded.factors[0] is rounded.factors[1]
    assert compute_relative_error(
        compute_full_tensor(model), compute_full_tensor(rounded)
    ) == pytest.approx(expected.error, rel=0.05)
    np.testing.assert_allclose(
        backend.host(rounded.factors[0]).T @ backend.host(rounded.factors[0]), np.eye(3), atol=1e-13
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda s: make_random_tucker((6, 7, 8), (3, 3, 3), seed=s),
        lambda s: make_random_ring((6, 7, 8), 2, s),
    ],
)
def test_norm_of_a_tiny_difference(backend, build):
    model, change = backend.model(build(0)), backend.model(build(1))
    assert float((model + 1e-11 * change - model).norm()) == pytest.approx(
        1e-11 * float(change.norm()), rel=1e-2
    )


@pytest.mark.parametrize("modes", [(0, 1), (3, 1), (0, 1, 2, 3), [(0, 3), (1, 2)]])
def test_sharing_is_exact(backend, modes):
    model = make_random_tucker((5, 5, 5, 5), (2, None, 2, 1), [(0, 2)], dtype="complex128")
    shared = backend.model(model).share(modes)
    assert_close(shared.to_dense(), compute_full_tensor(model), model)
    for group in modes if isinstance(modes, list) else [modes]:
        assert len({id(shared.factors[mode]) for mode in group}) == 1


@pytest.mark.parametrize(
    ("build", "error", "expected_message"),
    [
        (lambda: Tucker(np.ones(3), [None]), ValueError, "two or more"),
        (lambda: Tucker(np.ones((2, 2)), [None]), ValueError, "one per mode"),
        (lambda: Tucker(np.ones((2, 2)), [np.ones((4, 3)), None]), ValueError, r"factors\[0\]"),
        (lambda: Tucker(np.full((2, 2), np.nan), [None, None]), ValueError, "finite"),
        (
            lambda: Tucker(np.ones((2, 2)), [np.eye(2), np.ones((2, 2))], (0, 1)),
            ValueError,
            "different factors",
        ),
        (lambda: Tucker(np.ones((2, 2)), [None, None], (0, 1)), ValueError, "need a factor"),
        (lambda: Tucker([["a"]], [None, None]), TypeError, "numbers"),
        (lambda: TensorRing([np.ones((1, 2, 1))]), ValueError, "two or more"),
        (lambda: TensorRing([np.ones((1, 2, 2)), np.ones((3, 2, 1))]), ValueError, "bond of 2"),
        (lambda: TensorRing([np.ones((1, 2, 1)), np.ones((2, 1))]), ValueError, r"cores\[1\]"),
        (lambda: TensorRing([np.full((1, 2, 1), np.inf)] * 2), ValueError, "finite"),
        (lambda: make_random_ring((3, 3), 2).round(1, rtol=0.1), ValueError, "not both"),
    ],
)
def test_construction_is_checked(build, error, expected_message):
    with pytest.raises(error, match=expected_message):
        build()
