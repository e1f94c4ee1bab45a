"""A Qwen3 written with torch_npu's operators gives the logits of transformers' own.

This shows that the operators fit together as a server calls them, and nothing about a chip.
"""

import copy

import pytest
import torch
import torch_npu
from torch import nn

HEADS, KEY_HEADS, HEAD_SIZE, TOKENS = 4, 2, 32, 24


@pytest.fixture(scope="module")
def plain():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        head_dim=HEAD_SIZE,
        initializer_range=0.08,  # so that the blocks outweigh the embedding
    )
    model = Qwen3ForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        weight.copy_(weight.half())  # the same weights in both precisions
    return model


@pytest.fixture(scope="module")
def tokens():
    return torch.randint(256, (2, TOKENS), generator=torch.Generator().manual_seed(1))


def float_linear(x, weight):
    return nn.functional.linear(x, weight)


def w8a8_linear(x, weight):
    weight_codes, weight_scale = torch_npu.npu_dynamic_quant(weight)
    codes, scale = torch_npu.npu_dynamic_quant(x.flatten(0, -2))
    y = torch_npu.npu_quant_matmul(
        codes, weight_codes.T, weight_scale, pertoken_scale=scale, output_dtype=x.dtype
    )
    return y.unflatten(0, x.shape[:-1])


def training_attention(query, key, value, **options):
    return torch_npu.npu_fusion_attention(query, key, value, HEADS, **options)[0]


def inference_attention(query, key, value, **options):
    heads = {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    return torch_npu.npu_fused_infer_attention_score(query, key, value, **heads, **options)[0]


def npu_logits(plain, tokens, linear, attend):
    model, epsilon = copy.deepcopy(plain).half().npu(), plain.config.rms_norm_eps
    x = model.model.embed_tokens(tokens.npu())
    angles = torch.arange(TOKENS)[:, None] * torch.tensor(
        [plain.config.rope_parameters["rope_theta"] ** (-i / 16) for i in range(16)] * 2
    )
    cos, sin = (part[None, :, None].half().npu() for part in (angles.cos(), angles.sin()))
    hidden = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
    causal = {"atten_mask": hidden, "sparse_mode": 3, "scale": HEAD_SIZE**-0.5}

    def heads(y, layer):
        return linear(y, layer.weight).unflatten(-1, (-1, HEAD_SIZE))

    def placed(y, norm):
        return torch_npu.npu_rotary_mul(
            torch_npu.npu_rms_norm(y, norm.weight, epsilon)[0], cos, sin
        )

    y = torch.zeros_like(x)
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        y, _, x = torch_npu.npu_add_rms_norm(y, x, block.input_layernorm.weight, epsilon)
        query = placed(heads(y, attention.q_proj), attention.q_norm)
        key = placed(heads(y, attention.k_proj), attention.k_norm)
        y = attend(query, key, heads(y, attention.v_proj), input_layout="BSND", **causal)
        y = linear(y.flatten(-2), attention.o_proj.weight)
        y, _, x = torch_npu.npu_add_rms_norm(y, x, block.post_attention_layernorm.weight, epsilon)
        y = linear(y, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        y = linear(torch_npu.npu_swiglu(y), mlp.down_proj.weight)
    y, _, _ = torch_npu.npu_add_rms_norm(y, x, model.model.norm.weight, epsilon)
    return model.lm_head(y).float().cpu()


def rounded_to_int8(x):
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step


def with_rounded_layers(plain):
    """Return transformers' model, with each row of the blocks' weights and inputs in int8."""
    model = copy.deepcopy(plain)
    for layer in model.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(rounded_to_int8(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: rounded_to_int8(*inputs))
    return model


def error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("attend", [training_attention, inference_attention])
def test_the_float_operators_lose_no_more_than_float16_does(plain, tokens, attend):
    expected = plain(tokens).logits
    float16_error = error(copy.deepcopy(plain).half()(tokens).logits, expected)
    got = error(npu_logits(plain, tokens, float_linear, attend), expected)
    assert got < 1.2 * float16_error < 0.005


@pytest.mark.parametrize("attend", [training_attention, inference_attention])
def test_w8a8_layers_lose_what_rounding_to_int8_does(plain, tokens, attend, launched):
    expected = plain(tokens).logits
    int8_error = error(with_rounded_layers(plain)(tokens).logits, expected)
    with torch.inference_mode():
        got = error(npu_logits(plain, tokens, w8a8_linear, attend), expected)
    assert got == pytest.approx(int8_error, rel=0.1) and int8_error < 0.05
    assert sum(call.name == "npu_quant_matmul" for call in launched) == 12


def test_device_map_auto_spreads_the_model_over_the_npus(plain, tokens, tmp_path):
    pytest.importorskip("accelerate")
    plain.save_pretrained(tmp_path)
    room = {0: 1_400_000, 1: 2_000_000}  # bytes, for weights of 1.45 MB
    spread = type(plain).from_pretrained(tmp_path, device_map="auto", max_memory=room)
    assert {str(weight.device) for weight in spread.parameters()} == {"npu:0", "npu:1"}
    logits = spread(tokens.npu()).logits.cpu()
    torch.testing.assert_close(logits, plain(tokens).logits, rtol=0, atol=1e-4)
