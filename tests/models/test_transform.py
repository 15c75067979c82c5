"""Scores of new samples, against least squares on the explicit design matrix."""

import numpy as np
import pytest
from cp_oracles import create_random_cp
from oracles import draw_gaussian, make_random_tucker, unfold_mode

import tenfold

SHAPE = (6, 7, 5)


def create_model(kind, dtype="float64"):
    if kind == "cp":
        return create_random_cp(SHAPE, 3, dtype=dtype)
    return make_random_tucker(SHAPE, (2, 3, None), dtype=dtype)


def compute_design(model):
    factors = [model.factors[0], np.eye(3), model.factors[2]]
    return unfold_mode(type(model)(model.arrays[0], factors).to_dense(), 1).T


@pytest.mark.parametrize("kind", ["cp", "tucker"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_scores_are_the_least_squares_solution(backend, kind, dtype):
    model, x = create_model(kind, dtype), draw_gaussian(np.random.default_rng(0), (6, 4, 5), dtype)
    incomplete = np.where(np.random.default_rng(1).random(x.shape) < 0.6, x, np.nan)
    for samples in (x, incomplete):
        scores = backend.host(backend.model(model).transform(backend.array(samples), 1), dtype)
        for score, row in zip(scores, unfold_mode(samples, 1), strict=True):
            mask = ~np.isnan(row)
            expected = np.linalg.lstsq(compute_design(model)[mask], row[mask])[0]
            np.testing.assert_allclose(score, expected, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("kind", ["cp", "tucker"])
def test_the_model_itself_gives_its_factor(kind):
    model = create_model(kind) * 1e200
    np.testing.assert_allclose(model.transform(model.to_dense()), model.factors[0])


def test_nonnegative_scores_match_scipy(backend):
    optimize = pytest.importorskip("scipy.optimize")
    model = create_random_cp(SHAPE, 3, nonnegative=True)
    x = draw_gaussian(np.random.default_rng(0), (6, 40, 5))
    scores = backend.model(model).transform(backend.array(x), 1, nonnegative=True)
    expected = [optimize.nnls(compute_design(model), row)[0] for row in unfold_mode(x, 1)]
    np.testing.assert_allclose(backend.host(scores), expected, atol=1e-12)


def test_masks_are_missing_and_an_empty_sample_has_no_score():
    model = create_model("cp")
    x, observed = model.to_dense(), np.random.default_rng(0).random(SHAPE) < 0.7
    observed[2] = False
    x[~observed] = np.inf
    expected = np.where(np.arange(6)[:, None] == 2, np.nan, model.factors[0])
    np.testing.assert_allclose(model.transform(x, observed=observed), expected)
    np.testing.assert_allclose(model.transform(np.ma.array(x, mask=~observed)), expected)


def test_labelled_samples_are_matched_by_dimension_name():
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(create_random_cp((5, 5, 5), 2).to_dense(), dims=("a", "sample", "b"))
    model = tenfold.cp(x, 2).model
    scores = model.transform(x.transpose("sample", "b", "a"), "sample")
    np.testing.assert_allclose(scores, model.factors[1], atol=1e-9)


@pytest.mark.parametrize("shape", [(7, 5), (3, 5, 7), (0, 7, 5)])
def test_samples_of_the_wrong_shape_are_named(shape):
    with pytest.raises(ValueError, match=r"x_new must have shape \(samples, 7, 5\) for mode=0"):
        create_model("cp").transform(np.ones(shape))
