"""nn.save, nn.load and nn.to_torch."""

import pickle

import pytest
import torch
from sample_networks import (
    LanguageModel,
    count_bytes,
    count_parameters,
    create_convnet,
    create_image_batches,
)
from torch import nn
from torch.testing import assert_close

import tenfold
from tenfold.nn import compress, load, save, to_torch


@pytest.mark.parametrize("format", ["ring", "cp"])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, 8)]
)
def test_saved_network_loads_exactly(tmp_path, dtype, bits, format):
    model, path = create_convnet().to(dtype), tmp_path / "network.npz"
    compressed = compress(model, rank={"3": 2, "7": (3, 3, 2)}, format=format, bits=bits)[0]
    save(path, compressed)
    loaded = load(path, create_convnet().to(dtype))
    assert_close(loaded.state_dict(), compressed.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="not saved from a model like"):
        load(path, LanguageModel())
    with pytest.raises(ValueError, match=r"nn\.load"):
        tenfold.load(path)


def test_bfloat16_is_stored_in_two_bytes(tmp_path):
    compressed = compress(nn.Linear(256, 256).bfloat16(), rank=64)[0]
    save(path := tmp_path / "network.npz", compressed)
    assert path.stat().st_size < 1.1 * count_bytes(compressed)


@pytest.mark.parametrize("options", [{"rank": 8}, {"rank": 8, "bits": 8}, {"rank": {"first": 2}}])
def test_load_into_meta_model_restores_ties_and_buffers(tmp_path, options):
    compressed, tokens = compress(LanguageModel().eval(), **options)[0], torch.randint(50, (2, 5))
    save(tmp_path / "network.npz", compressed)
    with torch.device("meta"):
        template = LanguageModel().eval()
    loaded = load(tmp_path / "network.npz", template)
    assert count_bytes(loaded) == count_bytes(compressed)
    assert all(parameter.is_meta for parameter in template.parameters())
    assert_close(loaded.to(tokens.device)(tokens), compressed(tokens))


def test_meta_attribute_outside_the_state_is_rejected(tmp_path):
    save(tmp_path / "network.npz", nn.Linear(4, 4))
    template = nn.Linear(4, 4, device="meta")
    template.mask = torch.ones(4, device="meta")
    with pytest.raises(ValueError, match=r"'mask'.*meta device"):
        load(tmp_path / "network.npz", template)


def test_dense_and_factorised_layers_reject_each_others_state():
    dense = nn.Linear(32, 32)
    factorized = compress(dense, rank=2)[0]
    for target, source in ((dense, factorized), (factorized, dense), (dense, to_torch(factorized))):
        with pytest.raises(RuntimeError, match="weight"):
            target.load_state_dict(source.state_dict(), strict=False)
    factorized.load_state_dict(dict(factorized.named_parameters()))


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("format", ["tucker", "ring", "cp"])
def test_to_torch_keeps_the_function_of_a_convnet(format, bits):
    rank = {"[37]": 2, "5": (3, None, None) if format == "tucker" else 2}
    compressed = compress(create_convnet().eval(), rank=rank, format=format, bits=bits)[0]
    converted, (x,) = to_torch(compressed), create_image_batches(1)
    assert b"tenfold" not in pickle.dumps(converted)
    assert count_parameters(converted) < 1.3 * count_parameters(compressed)
    assert not any(module.training for module in converted.modules())
    assert_close(converted(x), compressed(x))


def test_to_torch_keeps_ties_and_direct_reads():
    compressed = compress(LanguageModel().eval(), rank={"first": (2, 2, 2), "*": 4})[0]
    converted, tokens = to_torch(compressed), torch.randint(50, (2, 5))
    assert b"tenfold" not in pickle.dumps(converted)
    assert converted.embedding[0].weight is converted.head[1].weight
    assert converted.first is converted.second
    for is_grad_enabled in (False, True):
        with torch.set_grad_enabled(is_grad_enabled):
            assert_close(converted(tokens), compressed(tokens), atol=1e-4, rtol=1e-4)
