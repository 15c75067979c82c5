"""Quantization of models and of plain arrays."""

import numpy as np
import pytest

import tenfold
from tenfold._codec.quantization import quantize_array, quantize_model
from tenfold._codec.serialization import deserialize_model, serialize_model


def test_quantize_array_uses_the_whole_range_of_each_row():
    values = np.random.default_rng(0).standard_normal((3, 500)) * [[1e-3], [0], [1e4]]
    integers, scale = quantize_array(values, np.ones((3, 1)))
    assert (integers.dtype, np.abs(integers).max(axis=1).tolist()) == (np.int8, [127, 0, 127])
    assert (np.abs(integers * scale - values) <= 0.5001 * scale).all()


def test_quantize_array_adds_the_requested_noise():
    values, gains = np.random.default_rng(0).standard_normal((2, 20_000)), np.array([[1.0], [25.0]])
    integers, scale = quantize_array(values, gains, np.int16, noise=1e-3)
    np.testing.assert_allclose((gains * (integers * scale - values) ** 2).mean(1), 1e-3, rtol=0.03)


@pytest.mark.parametrize("fit", [tenfold.tucker, tenfold.tensor_train, tenfold.tensor_ring])
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("offset", [0, 288, 1e5])
def test_quantized_model_is_smaller_and_keeps_mean_and_error(fit, rank, offset):
    rng = np.random.default_rng(0)
    x = offset + np.linspace(0, 4, 240)[:, None, None] + rng.standard_normal((240, 100, 3))
    model = fit(x, rank, max_iter=5).model

    def measure_error(model):
        return np.linalg.norm(x - model.to_dense()) / np.linalg.norm(x)

    error, (header, exact_arrays) = measure_error(model), serialize_model(model)
    arrays = quantize_model(model, error, 1.03 * error, measure_error)
    quantized = deserialize_model(header, arrays)
    assert measure_error(quantized) <= 1.03 * error
    max_rmse = 1.03 * error * np.sqrt(np.mean(x**2))
    assert abs(quantized.to_dense().mean() - model.to_dense().mean()) <= 0.01 * max_rmse
    assert sum(a.nbytes for a in arrays.values()) < 0.7 * sum(
        a.nbytes for a in exact_arrays.values()
    )
