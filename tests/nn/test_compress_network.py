"""nn.compress on small networks."""

import copy
import re

import pytest
import torch
from sample_networks import (
    LanguageModel,
    compute_relative_error,
    count_bytes,
    count_parameters,
    create_convnet,
    create_image_batches,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tenfold.nn import CPConv2d, compress


@pytest.mark.parametrize("format", ["auto", "tucker", "ring", "cp"])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_ratio_is_met_and_original_is_unchanged(format, is_calibrated):
    model = create_convnet()
    state = copy.deepcopy(model.state_dict())
    batches = create_image_batches(3) if is_calibrated else None
    compressed, report = compress(model, 4, format=format, calibration=batches, epochs=1)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert 4 <= count_parameters(model) / count_parameters(compressed) == report.ratio < 4.5
    assert (report.original_bytes, report.nbytes) == (count_bytes(model), count_bytes(compressed))
    assert compressed.training
    assert all(p.requires_grad and p.grad is None for p in compressed.parameters())
    assert_close(compressed[1].state_dict(), model[1].state_dict())
    for row in report:
        dense, layer = model.get_submodule(row.name), compressed.get_submodule(row.name)
        assert row.error == pytest.approx(
            compute_relative_error(layer.weight, dense.weight), abs=1e-5
        )
        assert row.n_params == count_parameters(layer) <= row.original_params
        assert row.name in str(report)


def test_calibration_and_tuning_lower_the_output_error():
    # One draw's gain ranges from a fifth to three quarters, and each device draws its own.
    errors = torch.zeros(3)
    for _ in range(4):
        model, (test_batch, *batches) = create_convnet().eval(), create_image_batches(17)
        variants = {}, {"calibration": batches, "epochs": 0}, {"calibration": iter(batches)}
        for index, options in enumerate(variants):
            compressed = compress(model, 5, format="tucker", **options)[0]
            errors[index] += (compressed(test_batch) - model(test_batch)).norm().item()
    assert errors[2] < errors[1] < 0.6 * errors[0]


def test_parameters_go_where_they_lower_the_error_most():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[0].weight.data = torch.randn(64, 2) @ torch.randn(2, 64)
    _, report = compress(model, 1.7)
    assert report["0"].error < 1e-5
    assert report["1"].format == "dense"


def test_layer_that_runs_on_more_positions_keeps_fewer_parameters(monkeypatch):
    model = nn.Sequential(nn.Conv1d(64, 64, 1), nn.AvgPool1d(64), nn.Conv1d(64, 64, 1))
    for layer in model[::2]:
        layer.weight.data *= 0.92 ** torch.arange(64)[:, None, None]
    options = {"calibration": torch.randn(64, 64, 64), "epochs": 0}
    report = compress(model, 2, **options)[1]
    monkeypatch.setattr("tenfold.nn._allocation._MULTIPLICATION_PRICE", 0.0)
    assert report["0"].n_params < compress(model, 2, **options)[1]["0"].n_params


def test_layer_that_barely_affects_the_output_keeps_fewer_parameters():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.strong, self.weak = nn.Linear(48, 48), nn.Linear(48, 48)

        def forward(self, x):
            return self.strong(x) + 0.01 * self.weak(x)

    report = compress(Sum(), 1.7, calibration=torch.randn(256, 48), epochs=0)[1]
    assert report["strong"].format == "dense"


def test_auto_format_selects_cp_for_a_cp_kernel():
    layer = nn.Conv2d(16, 16, 3)
    factors = [torch.randn(size, 12) for size in (16, 16, 9)]
    layer.weight.data = torch.einsum("or,ir,sr->ois", *factors).reshape(16, 16, 3, 3)
    compressed, report = compress(layer, 3.5)
    assert isinstance(compressed, CPConv2d)
    assert report[""].error < 0.25 * compress(layer, 3.5, format="tucker")[1][""].error


@pytest.mark.parametrize(("conv_type", "size"), [(nn.Conv1d, (20,)), (nn.Conv3d, (5, 6, 7))])
def test_calibration_of_1d_and_3d_convolutions(conv_type, size):
    options = {"padding": 2, "dilation": 2, "padding_mode": "circular"}
    model = nn.Sequential(conv_type(12, 16, 3, **options), nn.ReLU(), conv_type(16, 8, 3, stride=2))
    test_batch, *batches = (torch.randn(24, *size, 2) @ torch.randn(2, 12)).movedim(-1, 1).split(8)
    errors = []
    for calibration in (None, batches):
        compressed, report = compress(model, 3, format="tucker", calibration=calibration, epochs=0)
        assert report.ratio >= 3
        errors.append(compute_relative_error(compressed(test_batch), model(test_batch)))
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("create_batch", [lambda t: (t, 2.0), lambda t: {"tokens": t}])
def test_tied_weights_stay_tied_and_direct_reads_work(create_batch):
    model, tokens = LanguageModel().eval(), torch.randint(50, (4, 7))
    compressed, report = compress(model, rank=8, calibration=[create_batch(tokens)])
    assert compressed.head.factor0 is compressed.embedding.factor0
    assert compressed.head.core is compressed.embedding.core
    assert compressed.first is compressed.second
    assert report["head"].note == "tied to embedding"
    assert "not supported" in report["block.self_attn"].note
    assert report["block.self_attn.out_proj"].format == report["embedding"].format == "low-rank"
    assert_close(compressed.embedding(tokens), compressed.head.weight[tokens])
    with torch.no_grad():
        fused_output = compressed(tokens)["logits"]
    assert_close(fused_output, compressed(tokens)["logits"], atol=1e-4, rtol=1e-4)


def test_excluding_one_tied_layer_keeps_both():
    compressed, report = compress(LanguageModel(), rank=4, bits=8, exclude="head")
    assert compressed.head.weight is compressed.embedding.weight
    assert report["embedding"].note == "not selected"


def test_embedding_with_max_norm_is_kept():
    assert "max_norm" in compress(nn.Embedding(99, 32, max_norm=1.0), rank=2)[1][""].note


def test_ranks_and_patterns():
    model = create_convnet()
    _, report = compress(model, rank={"3": 2, "[78]": 2, "0": 99}, format="ring", exclude="7")
    assert {row.name: row.format for row in report if not row.note} == {"3": "ring"}
    assert report["8"].note == report["0"].note == "it would not shrink"
    assert [row.name for row in compress(model, 1.5, include=["7"])[1] if not row.note] == ["7"]
    with pytest.raises(ValueError, match="'nine' matches no layer"):
        compress(model, 2, include="nine")


@pytest.mark.parametrize(
    ("create_model", "expected_message"),
    [
        (create_convnet, "138 in biases"),
        (LanguageModel, "3,072 in 'block.self_attn': MultiheadAttention is not supported"),
        (lambda: nn.Linear(64, 64), "64 in biases"),
    ],
)
def test_unreachable_ratio_names_its_limits_and_a_reachable_one(create_model, expected_message):
    model = create_model()
    with pytest.raises(ValueError, match=expected_message) as raised:
        compress(model, 1e4)
    max_ratio = float(re.search(r"largest that can is ([\d.]+)$", str(raised.value))[1])
    assert max_ratio <= compress(model, max_ratio)[1].ratio < 1.02 * max_ratio


def test_multiplications_match_the_flop_counter():
    model = nn.Sequential(
        nn.Conv2d(64, 64, 3, stride=2, padding=1), nn.Flatten(2), nn.Linear(1024, 512)
    )
    x = torch.randn(2, 64, 64, 64)
    compressed, report = compress(model, rank=4, calibration=x, epochs=0)
    counts = {model: report.original_multiplications, compressed: report.multiplications}
    for network, count in counts.items():
        with FlopCounterMode(display=False) as counter:
            network(x)
        # The counter includes the product of the core and the spatial factor, once per call.
        assert 2 * count == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert report.multiplications < report.original_multiplications / 10


def test_autocast_does_not_change_the_result():
    model, batches = create_convnet().eval(), create_image_batches(2)
    options = {"calibration": batches, "format": "tucker", "epochs": 0}
    expected = compress(model, 3, **options)[0]
    with torch.autocast(batches[0].device.type, torch.bfloat16):
        actual = compress(model, 3, **options)[0]
    assert_close(actual.state_dict(), expected.state_dict())


def test_max_time_zero_skips_the_search_and_meets_the_ratio():
    model, calls = create_convnet(), []
    model.register_forward_hook(lambda *_: calls.append(None))
    assert compress(model, 4, calibration=create_image_batches(16), max_time=0)[1].ratio >= 4
    assert 0 < len(calls) < 10


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "exactly one"),
        ({"ratio": 2, "rank": 2}, "exactly one"),
        ({"bits": 4}, "bits must be 8"),
    ],
)
def test_invalid_arguments_are_rejected(options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        compress(nn.Linear(8, 8), **options)


@pytest.mark.parametrize("batch_size", [4, 24])
def test_a_classifier_that_fits_the_calibration_at_low_rank_is_measured_on_other_inputs(batch_size):
    """The classifier's 24 calibration rows have rank 24; the layer before it sees 9,600 rows."""
    torch.manual_seed(0)
    convolution, classifier = nn.Conv1d(256, 256, 1), nn.Linear(256, 256)
    with torch.no_grad():
        convolution.weight.copy_((torch.randn(256, 256) * 0.9 ** torch.arange(256))[..., None])
        convolution.weight.add_(0.02 * torch.randn(256, 256, 1))
    model = nn.Sequential(
        convolution,
        nn.Hardtanh(-0.3, 0.3),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        classifier,
    )
    batches = torch.randn(24, 256, 400).split(batch_size)
    compressed, _ = compress(model, 1.4, calibration=batches, epochs=0)
    assert type(compressed[-1]) is nn.Linear
