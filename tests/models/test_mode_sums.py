"""Sums, means, mode products and elementwise arithmetic, against their dense definitions."""

import itertools
import warnings

import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, compute_full_tensor, make_random_ring, make_random_tucker

import tenfold
from tenfold._models.labels import Labels

SHAPE = (6, 5, 5, 4)
MODELS = {
    "tucker": make_random_tucker(SHAPE, (3, 2, 2, None), [(1, 2)]),
    "ring": make_random_ring(SHAPE, (2, 3, 2, 2)),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
AXES = [axes for count in range(1, 5) for axes in itertools.combinations(range(4), count)]


def to_values(backend, result):
    """A dense host copy, with NaN at a model's missing entries."""
    if not hasattr(result, "labels"):
        return backend.host(result)
    mask = result.labels.missing_mask
    return np.where(False if mask is None else mask, np.nan, backend.host(result.to_dense()))


@every_model
@pytest.mark.parametrize("mask_shape", [None, (1, 5, 5, 1), (6, 1, 1, 4), SHAPE])
def test_sum_and_mean_leave_out_missing_entries(backend, model, mask_shape):
    x = compute_full_tensor(model)
    mask = mask_shape and np.random.default_rng(0).random(mask_shape) < 0.6
    labelled = backend.model(model).with_labels(Labels().with_missing_mask(mask))
    incomplete = x if mask is None else np.where(mask, np.nan, x)
    for axes in AXES:
        with warnings.catch_warnings(action="ignore"):
            expected_mean = np.nanmean(incomplete, axes)
        expected_sum = np.nansum(incomplete, axes) + 0 * expected_mean
        np.testing.assert_allclose(
            to_values(backend, labelled.mean(axes)), expected_mean, atol=1e-9
        )
        np.testing.assert_allclose(to_values(backend, labelled.sum(axes)), expected_sum, atol=1e-9)
        filled = to_values(backend, labelled.sum(axes, fill=True))
        np.testing.assert_allclose(filled, x.sum(axes), atol=1e-9)


@given(st.data(), oracles.models())
def test_arithmetic_matches_dense(backend, data, model):
    x, moved = compute_full_tensor(model), backend.model(model)
    strategy = oracles.tuckers if isinstance(model, tenfold.Tucker) else oracles.rings
    other = data.draw(strategy(model.shape)).to(dtype=np.result_type(model.dtype, np.complex64))
    product = moved * backend.model(other)
    assert_close(compute_full_tensor(product), x * compute_full_tensor(other), product)
    assert_close(compute_full_tensor(2.5 - moved), 2.5 - x, 2.5 - model)
    mode = data.draw(st.integers(0, model.ndim - 1))
    matrix = np.random.default_rng(0).standard_normal((3, model.shape[mode]))
    result = moved.multiply_mode(matrix, mode)
    assert result.dtype == moved.dtype
    assert_close(
        compute_full_tensor(result),
        np.moveaxis(np.tensordot(matrix, x, (1, mode)), 0, mode),
        result,
    )


def test_sharing_is_kept_where_it_holds():
    model = make_random_tucker((8, 8, 8, 5), (2, 2, 2, 3), [(0, 1, 2)])
    assert (model * model).shared == (model + 1).shared == ((0, 1, 2),)
    assert model.mean(1).shared == ((0, 1),)
    assert model.multiply_mode(np.eye(8), 0).shared == ((1, 2),)


def test_operations_never_form_a_huge_tensor():
    train = tenfold.TensorRing([np.full((1, 50, 1), 2.0)] * 100)
    assert (train * train + 1).mean() == pytest.approx(4.0**100)
    assert train.mean(range(1, 100)).shape == (50,)
    assert make_random_tucker((10**5,) * 3, (2, 2, 2)).sum(0).shape == (10**5, 10**5)


@pytest.mark.parametrize("fit", [tenfold.tucker, tenfold.tensor_train, tenfold.compress])
def test_labels_follow_a_fit_through_the_algebra(fit):
    xarray = pytest.importorskip("xarray")
    values = compute_full_tensor(make_random_tucker((8, 7, 6), (2, 2, 2)))
    values[:, :2, 0] = np.nan
    coords = {"time": np.arange(8).astype("datetime64[D]"), "y": np.linspace(0, 1, 7)}
    source = xarray.DataArray(
        values, coords, ("time", "y", "x"), "t", {"units": "K", "valid_min": -1e9}
    )
    model = fit(source, rtol=1e-6).model
    assert model.dims == source.dims
    np.testing.assert_array_equal(model.coords["y"], coords["y"])
    for actual, expected in [
        (model.to(dtype="float32").round(rtol=1e-5), source),
        (model * model - 273.15, source * source - 273.15),
        (model.mean("time"), source.mean("time")),
        (model.sum("y"), source.sum("y")),
    ]:
        xarray.testing.assert_allclose(actual.to_xarray(), expected, atol=1e-2)
    np.testing.assert_allclose(model.mean(("y", "x")), source.mean(("y", "x")), atol=1e-4)
    assert model.to_xarray().attrs == {"units": "K"}
    assert model.to_xarray(fill=True).notnull().all()
    differences = model.multiply_mode(np.diff(np.eye(7), axis=0), "y").to_xarray()
    np.testing.assert_allclose(differences, np.diff(values, axis=1), atol=1e-3)
    assert set(differences.coords) == {"time"}


@every_model
def test_invalid_arguments_are_named(model):
    assert (model.dims, model.coords) == (None, None)
    for call, expected_message in [
        (lambda: model.sum("time"), "not among the model's dims"),
        (lambda: model.mean((0, -4)), "twice"),
        (lambda: model.multiply_mode(np.ones((2, 3)), 0), r"shape \(k, 6\)"),
        (lambda: model.multiply_mode(np.full((2, 6), np.nan), 0), "finite"),
        (lambda: model + np.inf, "finite"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            call()
    left, right = (model.with_labels(Labels(tuple(dims))) for dims in ("abcd", "acbd"))
    with pytest.raises(ValueError, match="order their dims differently"):
        left + right
