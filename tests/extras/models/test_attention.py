"""Captured queries, keys and values give what each model's own output projection received."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import labkit
from tests.support.models import tiny_model

IDS = torch.randint(1, 256, (2, 24), generator=torch.Generator().manual_seed(0))
NAME = "model.layers.1.self_attn"
both_kinds = pytest.mark.parametrize("kind", ["sdpa", "eager"])


def assert_reproduces(operands, mixed):
    exact = labkit.explore("attention", **operands).tensors["exact"]
    torch.testing.assert_close(exact.transpose(0, 1).flatten(1).float(), mixed)


@both_kinds
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("qwen3", {}), ("gemma3_text", {"query_pre_attn_scalar": 40})],
)
def test_grouped_heads_after_the_rotary_embedding_and_with_the_models_scale(family, settings, kind):
    layers = labkit.capture(tiny_model(family, attn_implementation=kind, **settings), IDS[:1])
    assert list(layers.attention) == ["model.layers.0.self_attn", NAME] and not layers.not_plain
    shapes = {name: list(tensor.shape) for name, tensor in layers.attention[NAME].items()}
    assert shapes == {"query": [4, 24, 16], "key": [2, 24, 16], "value": [2, 24, 16]}
    assert_reproduces(layers.attention[NAME], layers[f"{NAME}.o_proj"]["x"])


@both_kinds
def test_a_fused_projection(kind):
    model = tiny_model("gpt2", attn_implementation=kind, scale_attn_by_inverse_layer_idx=True)
    layers, name = labkit.capture(model, IDS[:1]), "transformer.h.1.attn"
    assert_reproduces(layers.attention[name], layers[f"{name}.c_proj"]["x"])


@both_kinds
def test_a_batch_gives_its_first_sequence_without_padding_and_then_a_decoding_step(kind):
    model, mask = tiny_model(attn_implementation=kind), torch.ones_like(IDS)
    mask[0, :5] = 0
    layers = labkit.capture(model, IDS, attention_mask=mask)
    assert layers.attention[NAME]["key"].shape == (2, 19, 16)
    assert "first of 2 sequences" in layers.attention[NAME]["query"].labkit_label
    assert_reproduces(layers.attention[NAME], layers[f"{NAME}.o_proj"]["x"][:19])

    with torch.no_grad():
        cache = model(IDS[:, :-1], attention_mask=mask[:, :-1]).past_key_values
    step = labkit.capture(model, IDS[:, -1:], attention_mask=mask, past_key_values=cache)
    assert step.attention[NAME]["query"].shape == (4, 1, 16)
    assert_reproduces(step.attention[NAME], layers[f"{NAME}.o_proj"]["x"][18:19])


def test_past_max_rows_the_last_queries_stay_with_every_key():
    model = tiny_model()
    operands = labkit.capture(model, IDS[:1], max_rows=5).attention[NAME]
    assert operands["query"].labkit_label == f"{NAME} query, last 5 of 24 queries"
    assert_reproduces(operands, labkit.capture(model, IDS[:1])[f"{NAME}.o_proj"]["x"][-5:])


@both_kinds
def test_an_encoder_is_marked_as_not_causal(kind):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 256}
    config = transformers.BertConfig(**sizes, intermediate_size=32, attn_implementation=kind)
    layers, name = labkit.capture(transformers.BertModel(config), IDS[:1]), "encoder.layer.0"
    operands = layers.attention[f"{name}.attention.self"]
    assert operands["causal"] is False
    assert_reproduces(operands, layers[f"{name}.attention.output.dense"]["x"])


@both_kinds
def test_a_window_is_said_to_be_left_out_and_16_bit_rounding_is_not_taken_for_one(kind):
    windowed = tiny_model("mistral", sliding_window=8, attn_implementation=kind)
    layers = labkit.capture(windowed, IDS[:1])
    assert NAME in layers.not_plain and "own mask, bias or cap, not kept" in repr(layers)
    assert "without the model's own mask" in layers.attention[NAME]["query"].labkit_label
    assert not labkit.capture(tiny_model(attn_implementation=kind).bfloat16(), IDS[:1]).not_plain


class Own(nn.Linear):
    def forward(self, x):
        query, key, value = super().forward(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return scaled_dot_product_attention(query, key=key, value=value, is_causal=True, scale=2)


def test_a_users_own_module_and_names_that_are_missing():
    model, x = nn.Sequential(Own(8, 24)), IDS.reshape(1, 6, 8) / 256
    attention = labkit.capture(model, x).attention
    assert_reproduces(attention["0"], model(x)[0].detach().transpose(0, 1).flatten(1))
    with pytest.raises(labkit.LabError, match=r"No attention is named 'attn'. Try '0'"):
        attention["attn"]
    with pytest.raises(labkit.LabError, match="No attention was captured"):
        labkit.capture(nn.Linear(8, 8), x).attention["0"]
