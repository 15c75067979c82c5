"""Sensitivity, balancing, and a ring's other forms."""

import numpy as np
import oracles
import pytest
from hypothesis import given
from oracles import (
    assert_close,
    compute_full_tensor,
    compute_relative_error,
    make_random_ring,
    rings,
)

from tenfold import TensorRing, Tucker


@given(rings())
def test_sensitivity_follows_its_definition(backend, ring):
    assert backend.model(ring).sensitivity() == pytest.approx(
        oracles.compute_sensitivity(ring), rel=1e-9
    )


def test_sensitivity_is_the_response_to_noise():
    ring, rng, sigma = make_random_ring((4, 5, 3, 4), (2, 3, 2, 2)), np.random.default_rng(1), 1e-5
    shaken = (
        TensorRing([c + sigma * rng.standard_normal(c.shape) for c in ring.cores])
        for _ in range(1500)
    )
    response = (
        np.mean([np.sum((item.to_dense() - compute_full_tensor(ring)) ** 2) for item in shaken])
        / sigma**2
    )
    assert ring.sensitivity() == pytest.approx(response, rel=0.03)


@given(rings())
def test_balancing_keeps_the_tensor_and_lowers_sensitivity(backend, ring):
    balanced = backend.model(ring).balance()
    assert_close(
        backend.host(balanced.to_dense(), ring.dtype), compute_full_tensor(ring), ring, slack=3000
    )
    assert balanced.sensitivity() <= ring.sensitivity() * (1 + 1e-5)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_balancing_undoes_a_matrix_on_each_bond(backend, dtype):
    ring, rng = make_random_ring((6, 7, 5, 6), (2, 3, 4, 2), dtype=dtype), np.random.default_rng(2)
    gauges = [
        oracles.draw_gaussian(rng, (r, r), dtype) * np.geomspace(1, 300, r) for r in ring.rank
    ]
    cores = [
        np.einsum("ab,bic,cd->aid", np.linalg.inv(gauges[n]), c, gauges[(n + 1) % 4])
        for n, c in enumerate(ring.cores)
    ]
    skewed = backend.model(TensorRing(cores))
    assert skewed.sensitivity() > 1000 * ring.sensitivity()
    assert skewed.balance().sensitivity() == pytest.approx(ring.balance().sensitivity(), rel=1e-3)


def test_balancing_a_zero_ring(backend):
    ring = backend.model(TensorRing([np.zeros((2, 3, 2)), np.ones((2, 3, 2)), np.ones((2, 3, 2))]))
    assert not backend.host(ring.balance().to_dense()).any()


@given(rings())
def test_tucker_and_train_forms_are_exact(backend, ring):
    moved = backend.model(ring)
    assert_close(
        backend.host(moved.to_tucker().to_dense(), ring.dtype), compute_full_tensor(ring), ring
    )
    assert_close(
        backend.host(moved.to_train().to_dense(), ring.dtype), compute_full_tensor(ring), ring
    )
    assert moved.to_train().rank[0] == 1
    assert set(np.unique(backend.host(moved.to_tucker().core))) <= {0, 1}


@pytest.mark.parametrize(("bonds", "terms"), [((2, 2, 2), 7), ((2, 3, 4), 24), ((1, 3, 2), 6)])
def test_paralind_form_is_exact(backend, bonds, terms):
    ring = make_random_ring((4, 5, 6), bonds, dtype="complex128")
    loadings, dependences = backend.model(ring).to_paralind()
    factors = [
        backend.host(a) @ backend.host(u) for a, u in zip(loadings, dependences, strict=True)
    ]
    assert factors[0].shape[1] == terms
    assert_close(np.einsum("ir,jr,kr->ijk", *factors), compute_full_tensor(ring), ring)
    with pytest.raises(ValueError, match="order 3"):
        make_random_ring((3,) * 4, 2).to_paralind()


def test_exchange_with_tensorly():
    tl = pytest.importorskip("tensorly")
    tucker = oracles.make_random_tucker((5, 4, 5), (2, None, 2), [(0, 2)])
    train, ring = make_random_ring((4, 5, 6), (1, 2, 3)), make_random_ring((4, 5, 6), (2, 3, 2))
    for model, kind in (
        (tucker, tl.tucker_tensor.TuckerTensor),
        (train, tl.tt_tensor.TTTensor),
        (ring, tl.tr_tensor.TRTensor),
    ):
        theirs = kind(model.to_tensorly())
        assert compute_relative_error(compute_full_tensor(model), theirs.to_tensor()) < 1e-14
        back = (Tucker if model is tucker else TensorRing).from_tensorly(theirs)
        assert compute_relative_error(compute_full_tensor(model), back.to_dense()) < 1e-14
