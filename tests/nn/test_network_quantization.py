"""nn.compress with bits=8."""

import pytest
import torch
from sample_networks import (
    LanguageModel,
    compute_relative_error,
    count_bytes,
    create_convnet,
    create_image_batches,
)
from torch import nn

from tenfold.nn import CPConv2d, RingConv2d, TuckerConv2d, compress
from tenfold.nn._calibration import Metric
from tenfold.nn._curvature import compute_array_metrics, merge_bond_axes


@pytest.mark.parametrize("format", ["tucker", "ring", "cp"])
def test_integers_are_close_to_the_float_factors(format):
    model, (x,) = create_convnet().eval(), create_image_batches(1)
    options = {"rank": {"3": 3, "7": 8}, "format": format}
    floats = compress(model, **options)[0]
    integers, report = compress(model, bits=8, **options)
    assert {p.dtype for p in integers.parameters() if p.ndim > 1} == {torch.int8}
    assert report["5"].format == "dense"
    assert report.nbytes == count_bytes(integers) < 0.35 * count_bytes(floats)
    for row in report:
        weights = (network.get_submodule(row.name).weight for network in (integers, floats))
        assert 0 < compute_relative_error(*weights) < 0.02
    assert compute_relative_error(integers(x), floats(x)) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_report_predicts_int8_alone(dtype):
    model, tokens = LanguageModel().to(dtype).eval(), torch.randint(50, (4, 7))
    quantized, int8_report = compress(model, bits=8, calibration=tokens)
    report = compress(model, rank=4, bits=8, calibration=tokens, epochs=0)[1]
    logits = quantized(tokens)["logits"]
    error = compute_relative_error(logits, model(tokens)["logits"])
    assert logits.dtype == dtype
    assert quantized.head.core is quantized.embedding.core
    assert report.int8_bytes == count_bytes(quantized) > report.nbytes
    assert int8_report.output_error == pytest.approx(error, rel=0.3)
    assert error < 0.03
    assert report.int8_output_error == pytest.approx(error, rel=0.5)


def test_sensitive_columns_get_finer_steps():
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(512, 64)
    # The column's weights are as large as the others, so only its input marks it as sensitive.
    x[:, 0] *= 100
    layer.weight.data[:, 0] *= torch.randn(64).square().square() / 100
    layer.weight.data[0, 0] = layer.weight.abs().max()
    errors = [
        compute_relative_error(compress(layer, bits=8, calibration=batch)[0](x), layer(x))
        for batch in (None, x)
    ]
    assert errors[1] < 0.5 * errors[0]


def test_rounding_errors_cancel_on_correlated_inputs():
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(2048, 4) @ torch.randn(4, 64)
    errors = [
        compute_relative_error(compress(layer, bits=8, calibration=batch)[0](x), layer(x))
        for batch in (None, x)
    ]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("layer_type", [TuckerConv2d, RingConv2d, CPConv2d])
def test_array_metrics_equal_the_change_of_the_whitened_weight(layer_type):
    options = {} if layer_type is TuckerConv2d else {"max_iter": 3}
    rank = 4 if layer_type is CPConv2d else (2, 3, 4)
    layer = layer_type.from_conv(nn.Conv2d(5, 6, 3).double(), rank, **options).requires_grad_(False)
    sizes = enumerate(layer.model.shape)
    metric = Metric({mode: torch.rand(size, size).double().triu() for mode, size in sizes})
    for name, array_metric in compute_array_metrics(layer, metric, 0.0).items():
        array, weight = getattr(layer, name), layer.model.to_dense()
        change = torch.randn_like(array)
        array.add_(change)
        expected = metric.compute_squared_norm(layer.model.to_dense() - weight)
        array.sub_(change)
        actual = array_metric.compute_squared_norm(merge_bond_axes(layer, change))
        assert actual == pytest.approx(expected, rel=1e-6)


def test_factorised_layers_are_quantised_once_and_not_changed():
    ring = RingConv2d.from_conv(nn.Conv2d(8, 8, 3), 2, max_iter=5)
    quantized = compress(ring, bits=8)[0]
    assert (ring.core0.dtype, quantized.core0.dtype) == (torch.float32, torch.int8)
    assert compute_relative_error(quantized.weight, ring.weight) < 0.02
    assert torch.equal(compress(quantized, bits=8)[0].weight, quantized.weight)


def test_cached_weight_follows_the_scales():
    layer = compress(nn.Linear(40, 40), rank=3, bits=8)[0]
    expected = 2 * layer.weight
    layer.core_scale.data.mul_(2)
    assert torch.equal(layer.weight, expected)


def test_zero_weights_stay_zero():
    layer = nn.Linear(40, 40)
    nn.init.zeros_(layer.weight)
    for options in ({}, {"ratio": 2}):
        assert not compress(layer, bits=8, **options)[0].weight.any()
