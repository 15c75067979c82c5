"""Paths that only large or well-conditioned inputs take, against dense computations."""

import numpy as np
import pytest
from cp_oracles import create_random_cp
from oracles import (
    compute_full_tensor,
    compute_relative_error,
    draw_gaussian,
    make_random_ring,
    make_random_tucker,
    unfold_mode,
)

import tenfold

SHAPE = (5, 6, 4, 7)


def create_graded_train(dtype, gauge_ratio):
    """A sum of terms of falling size, with bond directions of very unequal scales."""
    terms = (make_random_ring(SHAPE, (1, 2, 2, 2), k, dtype) * 0.03**k for k in range(5))
    cores = list(sum(terms).cores)
    scales = np.geomspace(1, gauge_ratio, cores[1].shape[2])
    cores[1], cores[2] = cores[1] * scales, cores[2] / scales[:, None, None]
    return tenfold.TensorRing(cores)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("gauge_ratio", [1, 1e7])
def test_train_rounding_is_within_its_bounds_in_any_gauge(backend, dtype, gauge_ratio):
    train = backend.model(create_graded_train(dtype, gauge_ratio))
    x = compute_full_tensor(train)
    for rtol in (0.1, 1e-3, 1e-5, 1e-7):
        assert compute_relative_error(x, compute_full_tensor(train.round(rtol=rtol))) <= rtol
    assert train.round(rtol=0.1).rank == (1, 2, 2, 2)
    for rank in (2, 4, 8):
        unfoldings = (x.reshape(np.prod(SHAPE[:k]), -1) for k in (1, 2, 3))
        tails = np.concatenate([np.linalg.svdvals(matrix)[rank:] for matrix in unfoldings])
        error = np.linalg.norm(x - compute_full_tensor(train.round(rank)))
        assert error <= 1.001 * np.linalg.norm(tails)


def test_many_entries_of_a_train_are_grouped_by_index(backend):
    train = make_random_ring(SHAPE, (1, 5, 9, 7), dtype="complex128")
    indices = np.random.default_rng(0).integers((5, 5, 4, 7), size=(12_000, 4))
    values = backend.host(backend.model(train).entries(indices))
    np.testing.assert_allclose(values, compute_full_tensor(train)[*indices.T], rtol=1e-10)


@pytest.mark.parametrize("kind", ["tucker", "cp", "train"])
@pytest.mark.parametrize("exponent", [20, 160])
def test_norm_is_exact_when_scales_of_the_arrays_cancel(backend, kind, exponent):
    model = {
        "tucker": make_random_tucker(SHAPE, (2, 3, 2, 2)),
        "cp": create_random_cp(SHAPE, 3),
        "train": make_random_ring(SHAPE, (1, 2, 3, 2)),
    }[kind]
    scales = 10.0 ** (exponent * np.array([-1, 0.5, 0.5, 0]))
    scaled = backend.model(model)
    for mode, scale in enumerate(scales):
        scaled = scaled.multiply_mode(scale * np.eye(SHAPE[mode]), mode)
    expected = np.linalg.norm(compute_full_tensor(model))
    assert float(scaled.norm()) == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("fractions", [(0.1, 0.8, 0.0), (0.3,)], ids=["distinct", "common"])
def test_scores_of_large_incomplete_samples_are_least_squares(backend, fractions):
    rng, model = np.random.default_rng(0), create_random_cp((3, 60, 60), 3, dtype="complex128")
    is_missing = rng.random((len(fractions), 60, 60)) < np.array(fractions)[:, None, None]
    x = np.where(is_missing, np.nan, draw_gaussian(rng, model.shape, "complex128"))
    design = unfold_mode(tenfold.CP(model.weights, [np.eye(3), *model.factors[1:]]).to_dense(), 0)
    scores = backend.host(backend.model(model).transform(backend.array(x)))
    for sample, actual in zip(unfold_mode(x, 0), scores, strict=True):
        expected = np.linalg.lstsq(design.T[~np.isnan(sample)], sample[~np.isnan(sample)])[0]
        np.testing.assert_allclose(actual, expected, rtol=1e-9)
