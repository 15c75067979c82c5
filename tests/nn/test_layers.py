"""Each factorised layer against the dense one."""

import copy
import io
import math

import pytest
import torch
from torch.nn import Conv2d, Linear
from torch.testing import assert_close

from tenfold import riemann
from tenfold.nn import (
    CPConv,
    CPConv2d,
    RiemannianAdam,
    RiemannianSGD,
    RingConv,
    RingConv2d,
    TuckerConv,
    TuckerConv2d,
    TuckerLinear,
    compress,
    to_torch,
)

CONV_OPTIONS = [
    {},
    {"stride": (2, 1), "padding": (1, 2), "bias": False},
    {"padding": 2, "padding_mode": "reflect", "dilation": (1, 2)},
    {"padding": "same", "padding_mode": "circular", "kernel_size": (2, 3)},
    {"groups": 2, "padding": 1, "padding_mode": "replicate", "stride": 2},
    {"groups": 4, "padding": "valid"},
    {"kernel_size": 1, "stride": 2, "padding": 1},
]


def compute_both_paths(layer, x):
    """The layer's outputs through the rebuilt weight and through the factors."""
    for saving in (-math.inf, math.inf):
        layer.fixed_saving = saving
        yield layer(x)


@pytest.mark.parametrize("options", CONV_OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("layer_type", "rank"),
    [
        (TuckerConv2d, 99),
        (TuckerConv2d, (None, None, 99)),
        (TuckerConv2d, (99, None, None)),
        (RingConv2d, (2, 8, 4)),
    ],
)
def test_full_rank_convolution_equals_dense(options, layer_type, rank):
    dense = Conv2d(4, 8, **{"kernel_size": 3} | options, dtype=torch.float64)
    layer = layer_type.from_conv(dense, rank)
    for shape in ((2, 4, 9, 8), (4, 7, 7), (0, 4, 7, 7)):
        x = torch.randn(shape, dtype=torch.float64)
        for y in compute_both_paths(layer, x):
            assert_close(y, dense(x), atol=1e-7, rtol=0)


@pytest.mark.parametrize("axis_count", [1, 2, 3])
@pytest.mark.parametrize("layer_type", [TuckerConv, RingConv, CPConv])
@pytest.mark.parametrize(
    "options",
    [{"stride": 2, "padding": 1}, {"groups": 2, "padding": "same", "padding_mode": "reflect"}],
    ids=str,
)
def test_stages_equal_the_convolution_with_the_models_tensor(options, layer_type, axis_count):
    dense = getattr(torch.nn, f"Conv{axis_count}d")(6, 8, (4, 3, 2)[:axis_count], **options)
    layer = layer_type.from_conv(dense, 2, **({} if layer_type is TuckerConv else {"max_iter": 2}))
    dense.weight.data = layer.model.to_dense().detach().mT.reshape(dense.weight.shape)
    x = torch.randn(2, 6, *(7, 6, 5)[:axis_count])
    for y in (*compute_both_paths(layer, x), to_torch(layer)(x)):
        assert y.is_contiguous()
        assert_close(y, dense(x))
    for inputs in (x[0], x.movedim(1, -1).contiguous().movedim(-1, 1)):
        assert_close(layer(inputs), dense(inputs))


@pytest.mark.parametrize("side", [2, 9])
def test_batch_in_chunks_equals_the_dense_convolution(side, monkeypatch):
    monkeypatch.setattr("tenfold.nn._conv._CHUNK_BYTES", 2 * 4 * 10 * side**2)
    layer = CPConv2d.from_conv(Conv2d(6, 8, 3, padding=1), 10, max_iter=2)
    layer.fixed_saving, x = math.inf, torch.randn(5, 6, side, side)
    with torch.no_grad():
        assert_close(layer(x), torch.conv2d(x, layer.weight, layer.bias, padding=1))


def test_autocast_keeps_the_dtype_of_embeddings_and_weights():
    embedding, indices = compress(torch.nn.Embedding(30, 16), rank=3)[0], torch.arange(30)
    expected = embedding.weight
    with torch.autocast(indices.device.type, torch.bfloat16):
        assert_close(embedding(indices), expected)
        assert_close(embedding.weight, expected)


def test_autocast_does_not_change_fits_or_optimiser_steps():
    dense, weights = Linear(48, 48), []
    for is_enabled in (False, True):
        autocast = torch.autocast(dense.weight.device.type, torch.bfloat16, enabled=is_enabled)
        with autocast:
            layer = TuckerLinear.from_linear(dense, (4, 4, 2))
        layer.weight.sin().sum().backward()
        with autocast:
            RiemannianAdam(layer.parameters(), 0.1).step()
        weights.append(layer.weight)
    assert_close(*weights)


@pytest.mark.parametrize("sizes", [(48, 36), (13, 7), (64, 1), (1, 1), (22, 18)])
@pytest.mark.parametrize(
    "options", [{"rank": 9999}, {"rank": (999, 999)}, {"rank": (999, 999, None), "shared": (0, 1)}]
)
def test_full_rank_linear_layer_equals_dense(sizes, options):
    dense = Linear(*sizes, bias=sizes[0] % 2 == 0)
    layer = TuckerLinear.from_linear(dense, **options)
    for batch_shape in ((), (5,), (2, 3), (0,)):
        x = torch.randn(*batch_shape, sizes[0])
        for y in compute_both_paths(layer, x):
            assert_close(y, dense(x), atol=2e-5, rtol=0)


def test_integer_rank_selects_matrix_or_operator():
    dense = Linear(64, 64)
    for weight, order in (
        (torch.randn(64, 1) @ torch.randn(1, 64), 2),
        (torch.kron(torch.randn(4, 4), torch.kron(torch.randn(4, 4), torch.randn(4, 4))), 3),
    ):
        dense.weight.data = weight
        layer = TuckerLinear.from_linear(dense, 3)
        assert len(layer.rank) == order
        assert_close(layer.weight, weight, atol=1e-4, rtol=0)


def create_layers(dtype=torch.float32):
    linear, conv = Linear(48, 48, dtype=dtype), Conv2d(6, 6, 3, dtype=dtype)
    x, images = torch.randn(5, 48, dtype=dtype), torch.randn(2, 6, 8, 8, dtype=dtype)
    return [
        (TuckerLinear.from_linear(linear, (4, 4, 2), shared=True), x),
        (TuckerLinear.from_linear(linear, (3, None), in_shape=(1, 48), out_shape=(48, 1)), x),
        (TuckerConv2d.from_conv(conv, 3, shared=(0, 2)), images),
        (RingConv2d.from_conv(conv, 2, max_iter=20), images),
        (CPConv2d.from_conv(conv, 4, max_iter=20), images),
    ]


def test_cached_weight_follows_updates_through_data():
    for layer, x in create_layers():
        layer.fixed_saving = -math.inf
        with torch.inference_mode():
            layer(x)
        for parameter in layer.parameters():
            parameter.data.mul_(2)
        with torch.no_grad():
            cached_output = layer(x)
        assert_close(cached_output, layer(x))


def test_half_precision_autocast_export_and_compile():
    for layer, x in create_layers(torch.bfloat16):
        assert {
            tensor.dtype for tensor in (*layer.parameters(), *compute_both_paths(layer, x))
        } == {x.dtype}
    for layer, x in create_layers():
        expected = layer(x)
        with torch.autocast(x.device.type, torch.bfloat16):
            for y in compute_both_paths(layer, x):
                assert_close(y, expected.bfloat16(), atol=0.05, rtol=0.05)
        batch = ({0: torch.export.Dim("batch", max=999)},)
        for layer.saving_per_position in (-1, 1):
            assert_close(
                torch.export.export(layer, (x,), dynamic_shapes=batch).module()(x), expected
            )
            assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)
            torch.compiler.reset()


@pytest.mark.parametrize(
    ("create_optimiser", "manifold_optimiser", "create_reference"),
    [
        (
            lambda p: RiemannianSGD(p, 0.1, 0.9),
            riemann.SGD(0.1),
            lambda p: torch.optim.SGD(p, 0.1, 0.9),
        ),
        (lambda p: RiemannianAdam(p, 0.1), riemann.Adam(0.1), lambda p: torch.optim.Adam(p, 0.1)),
    ],
)
def test_steps_match_riemann_and_torch_optimisers(
    create_optimiser, manifold_optimiser, create_reference
):
    layer = copy.deepcopy(create_layers(torch.float64)[0][0])
    # Training in the ordinary way leaves factors that are not orthonormal.
    layer.factor0.data = layer.factor0.data @ (torch.eye(4) + 0.2 * torch.randn(4, 4)).double()
    target, bias = (
        torch.randn(layer.model.shape).double() / 9,
        layer.bias.detach().clone().requires_grad_(),
    )
    point = layer.model.map_arrays(lambda array: array.detach().clone())
    manifold, state = riemann.TuckerManifold.of(point), manifold_optimiser.init(point)
    optimisers = create_optimiser(layer.parameters()), create_reference([bias])

    def compute_loss(model):
        return (model.to_dense() - target).square().sum()

    for _ in range(3):
        (compute_loss(layer.model) + layer.bias.sin().sum() + bias.sin().sum()).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        point, state = manifold_optimiser.step(point, manifold.gradient(point, compute_loss), state)
    assert_close(layer.model.to_dense(), point.to_dense())
    assert_close(layer.bias, bias)


@pytest.mark.parametrize("optimiser_type", [RiemannianSGD, RiemannianAdam])
def test_schedulers_groups_and_saved_states(optimiser_type):
    def create_optimiser(layer):
        optimiser = optimiser_type(
            [{"params": layer.arrays, "lr": 0.05}, {"params": [layer.bias]}], lr=0.01
        )
        return optimiser, torch.optim.lr_scheduler.OneCycleLR(optimiser, [0.05, 0.01], 20)

    def train(layer, optimiser, scheduler):
        for _ in range(4):
            optimiser.zero_grad()
            optimiser.step(lambda: layer(x).square().mean().backward())
            scheduler.step()

    for layer, x in create_layers():
        before, first = layer(x).square().mean(), (layer, *create_optimiser(layer))
        second = (other := copy.deepcopy(layer), *create_optimiser(other))
        train(*first)
        torch.save([part.state_dict() for part in first], stream := io.BytesIO())
        for part, state in zip(second, torch.load(io.BytesIO(stream.getvalue())), strict=True):
            part.load_state_dict(state)
        train(*first)
        train(*second)
        assert_close(other(x), layer(x))
        assert layer(x).square().mean() < before
