"""Compressed transformers models: calibration, the round trip, and transformers' own calls."""

import copy
import pickle

import pytest
import torch
from sample_networks import compute_relative_error, count_bytes, count_parameters
from torch.testing import assert_close

from tenfold import nn

transformers = pytest.importorskip("transformers")

TOKENS = {"vocab_size": 120, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TRANSFORMER = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2,
    "max_position_embeddings": 32,
}  # fmt: skip
T5 = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1}
BART = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64, "max_position_embeddings": 16, "scale_embedding": True,
}  # fmt: skip
CONFIGS = {
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16},
    "BertForMaskedLM": TRANSFORMER,
    "GemmaForCausalLM": TRANSFORMER | {"num_key_value_heads": 2, "head_dim": 16},
    "T5ForConditionalGeneration": T5,
    "T5Model": T5,
    "BartForConditionalGeneration": BART,
}


def create_model(class_name):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**CONFIGS[class_name], **TOKENS)).eval()


def compute_output(model):
    token_ids = torch.arange(3, 19, device=model.device).reshape(2, 8)
    inputs = {"decoder_input_ids": token_ids} if model.config.is_encoder_decoder else {}
    return model(token_ids, **inputs)[0].cpu()


@pytest.mark.parametrize("class_name", CONFIGS)
def test_calibrated_int8_model_round_trips_and_converts(class_name, tmp_path):
    model, mask = create_model(class_name), torch.arange(8) < torch.tensor([[8], [5]])
    batch = {"input_ids": torch.randint(3, 120, (2, 8)) * mask, "attention_mask": mask.long()}
    compressed, report = nn.compress(model, 2, bits=8, calibration=[batch], epochs=1)
    assert report.ratio >= 2
    assert report.int8_output_error < report.output_error
    nn.save_pretrained(compressed, tmp_path)
    loaded = nn.from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    assert count_bytes(loaded) == report.nbytes
    assert_close(compute_output(loaded), compute_output(compressed), atol=1e-4, rtol=1e-4)
    converted = nn.to_torch(compressed)
    assert b"tenfold" not in pickle.dumps(converted)
    assert_close(compute_output(converted), compute_output(compressed), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("class_name", CONFIGS)
def test_quantisation_alone_keeps_the_function(class_name):
    model = create_model(class_name)
    quantized = nn.compress(model, bits=8)[0]
    assert quantized.get_input_embeddings().core.dtype == torch.int8
    assert compute_relative_error(compute_output(quantized), compute_output(model)) < 0.04


def test_bfloat16_and_generation_settings_are_kept(tmp_path):
    model = create_model("GPT2LMHeadModel").bfloat16()
    model.generation_config.max_new_tokens = 3
    compressed = nn.compress(model, rank=8)[0]
    assert compressed.transformer.h[0].mlp.c_fc.weight.shape == (32, 128)
    nn.save_pretrained(compressed, tmp_path)
    with torch.device("meta"):
        template = create_model("GPT2LMHeadModel").bfloat16()
    prompt = torch.tensor([[5, 6]])
    for loaded in (nn.from_pretrained(tmp_path), nn.from_pretrained(tmp_path, template)):
        assert_close(loaded.to(prompt.device).state_dict(), compressed.state_dict(), atol=0, rtol=0)
        assert torch.equal(loaded.generate(prompt), compressed.generate(prompt))


def test_save_pretrained_method_writes_what_only_tenfold_loads(tmp_path):
    model = create_model("BertForMaskedLM")
    compressed = nn.compress(model, rank=4)[0]
    nn.save(tmp_path / "network.npz", compressed)
    variants = [compressed, compressed.bert, copy.deepcopy(compressed)]
    variants += [pickle.loads(pickle.dumps(compressed)), nn.load(tmp_path / "network.npz", model)]
    for index, variant in enumerate(variants):
        # The original's files must not be loaded in place of the compressed model's.
        model.save_pretrained(directory := tmp_path / str(index), max_shard_size="20KB")
        variant.save_pretrained(directory)
        with pytest.raises(ValueError, match=r"tenfold\.nn\.from_pretrained"):
            transformers.AutoModel.from_pretrained(directory)
        # The base model has no pooler, which its configuration does not record.
        template = model.bert if variant is compressed.bert else None
        loaded = nn.from_pretrained(directory, template)
        assert_close(compute_output(loaded), compute_output(variant), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_converted", [False, True])
def test_transformers_refuses_layers_that_were_replaced_by_hand(tmp_path, is_converted):
    model = create_model("BertForMaskedLM").bert
    attention = model.encoder.layer[0].attention.self
    attention.query = nn.compress(attention.query, rank=2)[0]
    (nn.to_torch(model) if is_converted else model).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_calls_that_replace_a_compressed_embedding_raise():
    compressed = nn.compress(create_model("GPT2LMHeadModel"), rank=4)[0]
    expected = compute_output(compressed)
    with pytest.raises(AttributeError, match="wte"):
        compressed.tie_weights()
    with pytest.raises(TypeError, match="LowRankEmbedding"):
        compressed.resize_token_embeddings(130)
    assert_close(compute_output(compressed), expected)


def test_invalid_directories_are_rejected(tmp_path):
    model = create_model("GPT2LMHeadModel")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not written by tenfold"):
        nn.from_pretrained(tmp_path)
    nn.save_pretrained(nn.compress(model, rank=2)[0], tmp_path)
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated or corrupt"):
        nn.from_pretrained(tmp_path)
    with pytest.raises(TypeError, match="PreTrainedModel"):
        nn.save_pretrained(torch.nn.Linear(2, 2), tmp_path)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("class_name", ["GPT2LMHeadModel", "BertForMaskedLM", "GemmaForCausalLM"])
def test_frequent_tokens_keep_dense_rows(class_name, bits, tmp_path):
    model, token_ids = create_model(class_name), torch.randint(3, 120, (4, 8))
    head = model.get_output_embeddings()
    # This makes the first 12 tokens nearly certain, whatever the input.
    head.bias = torch.nn.Parameter(torch.where(torch.arange(120) < 12, 0.0, -9.0))
    if class_name == "BertForMaskedLM":
        model.cls.predictions.bias = head.bias
    name = next(n for n, m in model.named_modules() if m is model.get_input_embeddings())
    options = {"include": name, "bits": bits, "calibration": token_ids}
    compressed, report = nn.compress(model, 1.1, **options)
    embedding = compressed.get_input_embeddings()
    assert report.ratio >= 1.1
    assert "rows are dense" in report[name].note
    assert compute_relative_error(embedding.weight[:12], head.weight[:12]) < 0.02
    assert_close(embedding(token_ids), embedding.weight[token_ids] * embedding.embed_scale)
    x = torch.randn(3, 32)
    assert_close(compressed.get_output_embeddings()(x), x @ embedding.weight.T + head.bias)
    nn.save(tmp_path / "network.npz", compressed)
    pickled = pickle.dumps(nn.to_torch(compressed))
    assert b"tenfold" not in pickled
    for other in (nn.load(tmp_path / "network.npz", model), pickle.loads(pickled)):
        assert_close(other(token_ids).logits, compressed(token_ids).logits, atol=1e-4, rtol=1e-4)
        assert count_parameters(other) < count_parameters(model)
