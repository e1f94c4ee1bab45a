"""Splitting an export among cards. The cases are worked by hand, on headers without files."""

import json
from pathlib import Path

import pytest
import torch

import labkit
from labkit.cli import main
from labkit.errors import LabError
from labkit.extras.checkpoints.cards import check_cards, split
from labkit.extras.checkpoints.folder import (
    Config,
    Description,
    Folder,
    ModelSettings,
    Quantization,
)
from labkit.extras.checkpoints.report import Coverage
from labkit.files.readers.safetensors import Entry
from tests.support.exports import ascend, int8_parts

BLOCK = "model.layers.0"
DOWN, EXPERT = f"{BLOCK}.mlp.down_proj", f"{BLOCK}.mlp.experts.0.down_proj"


def export(layers, model_type="", **config):
    """layers is {name: (tag, *shape)}, with the shape before any packing."""
    headers, tags = {}, {}
    for layer, (tag, *shape) in layers.items():
        if tag == "W4A8_DYNAMIC":
            shape[0] //= 2
        elif tag in ("W4A8_MXFP", "W4A4_MXFP4"):
            shape[1] //= 2
        name, dtype = f"{layer}.weight", "F32" if tag == "FLOAT" else "I8"
        headers[layer], tags[name] = {"weight": Entry(Path(), name, dtype, tuple(shape))}, tag
    settings = Config(config, model_type, ModelSettings(**config), Quantization(), {})
    return Folder(Path(), settings, "msmodelslim", Description(None, tags), None, headers, {}, {})


def on(folder, tp, ep=False, dtype=torch.bfloat16, coverage=None):
    return split(folder, "A2", dtype, tp, ep, coverage or Coverage())


def messages(folder, tp, ep=False):
    return sorted({finding.message for finding in on(folder, tp, ep).findings})


def mlp(name, tag, hidden, width):
    wide = {f"{name}.{end}": (tag, width, hidden) for end in ("gate_proj", "up_proj")}
    return wide | {f"{name}.down_proj": (tag, hidden, width)}


def experts(count, tag, hidden, width, block=BLOCK):
    each = (mlp(f"{block}.mlp.experts.{n}", tag, hidden, width) for n in range(count))
    return {name: layer for expert in each for name, layer in expert.items()}


def qwen3_32b(tag):
    layers = dict.fromkeys(["model.embed_tokens", "lm_head"], ("FLOAT", 151936, 5120))
    layers["model.norm"] = "FLOAT", 5120
    for block in (f"model.layers.{n}" for n in range(64)):
        layers |= mlp(f"{block}.mlp", tag, 5120, 25600) | {
            f"{block}.self_attn.q_proj": (tag, 8192, 5120),
            f"{block}.self_attn.k_proj": (tag, 1024, 5120),
            f"{block}.self_attn.v_proj": (tag, 1024, 5120),
            f"{block}.self_attn.o_proj": (tag, 5120, 8192),
            f"{block}.self_attn.q_norm": ("FLOAT", 128),
            f"{block}.self_attn.k_norm": ("FLOAT", 128),
            f"{block}.input_layernorm": ("FLOAT", 5120),
            f"{block}.post_attention_layernorm": ("FLOAT", 5120),
        }
    return export(layers, num_attention_heads=64, num_key_value_heads=8, num_hidden_layers=64)


def test_qwen3_32b_in_float_is_twice_its_published_parameters():
    assert on(qwen3_32b("FLOAT"), 1).bytes_per_card == 2 * 32_762_123_264


def test_qwen3_32b_on_16_cards_has_a_whole_kv_head_on_each():
    codes = 5120 * (512 + 128 + 128 + 512 + 3 * 1600)
    scales = 8 * (512 + 128 + 128 + 5120 + 2 * 1600 + 5120)
    norms = 2 * (2 * 128 + 2 * 5120)
    ends = 2 * 5120 * (2 * 151936 // 16 + 1)
    assert on(qwen3_32b("W8A8_DYNAMIC"), 16).bytes_per_card == 64 * (codes + scales + norms) + ends


def test_heads_that_do_not_divide_are_the_only_finding_and_name_the_counts_that_work():
    result = on(qwen3_32b("W8A8_DYNAMIC"), 6)
    assert result.bytes_per_card is None
    fix = "Serve it on 1, 2, 4, 8, 16, 32 or 64 cards."
    assert [finding.message for finding in result.findings] == [
        f"Its 64 attention heads do not divide among 6 cards. {fix}",
        f"Its 8 KV heads neither divide among 6 cards nor can be copied evenly to them. {fix}",
    ]


@pytest.mark.parametrize(
    ("count", "tp", "ep", "expected"),
    [
        (1024, 1, False, []),
        (1025, 1, False, [("error (fails to run)", "A card holds 1,025 experts")]),
        (2048, 2, False, [("error (fails to run)", "on 2 or more cards with --enable-expert")]),
        (2048, 2, True, [("warning", "dispatches tokens")]),
        (2050, 2, True, [("error (fails to run)", "on 3 or more cards")]),
    ],
)
def test_the_operators_take_1024_experts(count, tp, ep, expected):
    findings = on(export(experts(count, "W8A8_DYNAMIC", 64, 64)), tp, ep).findings
    for finding, (label, words) in zip(findings, expected, strict=True):
        assert finding.label == label and words in finding.message


def test_a_block_of_deepseek_v3_on_16_cards():
    tag, attention = "W8A8_DYNAMIC", f"{BLOCK}.self_attn"
    layers = experts(256, tag, 7168, 2048) | mlp(f"{BLOCK}.mlp.shared_experts", tag, 7168, 2048)
    layers |= {
        f"{attention}.q_a_proj": (tag, 1536, 7168),
        f"{attention}.kv_a_proj_with_mqa": (tag, 576, 7168),
        f"{attention}.q_b_proj": (tag, 24576, 1536),
        f"{attention}.kv_b_proj": ("FLOAT", 32768, 512),
        f"{attention}.o_proj": (tag, 7168, 16384),
        f"{BLOCK}.mlp.gate": ("FLOAT", 256, 7168),
        "model.layers.1.eh_proj": ("FLOAT", 7168, 14336),
    }
    folder = export(layers, num_attention_heads=128, num_hidden_layers=1)
    # The prolog's three layers and kv_b_proj are each held twice.
    latent = 2 * (2112 * 7168 + 1536 * 1536) + 8 * (2112 + 1536) + 2 * 2 * 2048 * 512
    rest = latent + 7168 * (1024 + 8) + 2 * 256 * 7168 + 3 * 128 * 7168 + 8 * (256 + 7168)
    whole = 16 * (3 * 2048 * 7168 + 8 * 4096 + 4 * 7168)
    sliced = 256 * (3 * 128 * 7168 + 8 * 256 + 4 * 7168)
    coverage = Coverage()
    assert on(folder, 16, True, coverage=coverage).bytes_per_card == rest + whole
    assert on(folder, 16).bytes_per_card == rest + sliced
    assert "KV cache, activations" in coverage.not_checked[0]
    assert "1 draft layer(s)" in coverage.not_checked[1]


@pytest.mark.parametrize(("tied", "copies"), [(True, 1), (False, 2)])
@pytest.mark.parametrize(("tp", "rows"), [(1, 128), (2, 64), (3, 64)])
def test_the_vocabulary_is_padded_and_a_tied_head_is_held_once(tied, copies, tp, rows):
    layers = dict.fromkeys(["model.embed_tokens", "lm_head"], ("FLOAT", 100, 8))
    folder = export(layers, tie_word_embeddings=tied)
    assert on(folder, tp).bytes_per_card == copies * rows * 8 * 2


@pytest.mark.parametrize(("dtype", "per_row"), [(torch.bfloat16, 14), (torch.float16, 18)])
def test_fused_static_layers_share_their_input_scales(dtype, per_row):
    folder = export(mlp(f"{BLOCK}.mlp", "W8A8", 64, 256))
    expected = 3 * 128 * 64 + per_row * (256 + 64) + 6 * (64 + 128)
    assert on(folder, 2, dtype=dtype).bytes_per_card == expected


def test_mx_blocks_that_are_cut_are_padded():
    # 48 columns on a card become 64, with two scales.
    assert on(export({DOWN: ("W8A8_MXFP8", 10, 96)}), 2).bytes_per_card == 10 * (64 + 2)


def test_linear_attention_goes_by_its_own_heads_and_keeps_its_filters_twice():
    layers = {f"{BLOCK}.linear_attn.conv1d": ("FLOAT", 256, 1, 4), "mtp.fc": ("FLOAT", 64, 128)}
    folder = export(layers, text_config={"num_attention_heads": 8, "linear_num_key_heads": 2})
    assert on(folder, 2).bytes_per_card == 2 * 128 * 4 * 2
    assert messages(folder, 4) == [
        "Its 2 key heads of linear attention do not divide among 4 cards. Serve it on 1 or 2 cards."
    ]


@pytest.mark.parametrize(
    ("layer", "tag", "columns", "tp", "cause", "counts"),
    [
        (DOWN, "W8A8", 10, 4, "10 input channels do not divide", "1, 2, 5 or 10"),
        (DOWN, "W4A4_DYNAMIC", 24, 2, "leave 12 on each card", "1 or 3"),
        (DOWN, "W4A8_MXFP", 192, 2, "a multiple of 64", "1 or 3"),
        (DOWN, "W4A8_DYNAMIC", 24, 3, "16 columns of scale_bias", "1, 2, 4 or 8"),
        (DOWN, "W8A8_MXFP8", 96, 4, "more MX blocks", "1, 2, 3, 6, 12, 24 or 48"),
        (EXPERT, "W8A8_MXFP8", 768, 8, "leave 96 on each card", "1, 2, 3, 4, 6 or 12"),
        (EXPERT, "W4A4_MXFP4", 96, 2, "a multiple of 32", "1 or 3"),
        (EXPERT, "W4A8_DYNAMIC", 2048, 32, "16 columns of scale_bias", "1, 2, 4, 8 or 16"),
        (EXPERT, "W4A8_DYNAMIC", 24, 4, "a multiple of 4", "1 or 2"),
    ],
)
def test_what_does_not_divide(layer, tag, columns, tp, cause, counts):
    (finding,) = on(export({layer: (tag, 64, columns)}), tp).findings
    assert (finding.severity, finding.layer) == ("error", layer)
    assert cause in finding.message
    assert f"Serve it on {counts} cards" in finding.message


@pytest.mark.parametrize(("tp", "effect"), [(3, "numbers"), (24, "load")])
def test_int4_experts_load_on_some_counts_that_do_not_suit_their_scale_bias(tp, effect):
    (finding,) = on(export({EXPERT: ("W4A8_DYNAMIC", 64, 96)}), tp).findings
    assert finding.effect == effect


def test_950_keeps_the_prolog_twice_at_any_width():
    folder = export({f"{BLOCK}.self_attn.q_a_proj": ("FLOAT", 4, 8)})
    assert on(folder, 2).bytes_per_card == 64
    assert split(folder, "950", torch.bfloat16, 2, False, Coverage()).bytes_per_card == 128


@pytest.mark.parametrize(("tag", "indexer", "copies"), [("FLOAT", 64, 0), ("W8A16", 48, 32)])
def test_sparse_attention_copies_its_prolog_only_beside_a_quantized_indexer(tag, indexer, copies):
    layers = {
        f"{BLOCK}.self_attn.q_a_proj": ("W8A8_DYNAMIC", 4, 8),
        f"{BLOCK}.self_attn.kv_b_proj": ("FLOAT", 4, 8),
        f"{BLOCK}.self_attn.indexer.wq_b": (tag, 4, 8),
    }
    assert on(export(layers), 2).bytes_per_card == 4 * (8 + 8) + 2 * 8 * 2 + indexer + copies


def test_expert_parallelism_is_the_fix_for_experts_that_cannot_be_cut():
    folder = export(experts(8, "W8A8_MXFP8", 64, 768))
    (message,) = messages(folder, 8)
    assert "--enable-expert-parallel" in message
    assert "W8A8_DYNAMIC" in message
    assert on(folder, 8, True).findings == []


def test_uneven_experts_load_and_the_fullest_card_is_counted():
    result = on(export(experts(4, "FLOAT", 8, 16)), 3, True)
    assert [finding.severity for finding in result.findings] == ["warning"]
    assert result.bytes_per_card == 2 * 3 * 8 * 16 * 2


def test_only_some_families_need_an_expert_for_each_card():
    layers = experts(2, "FLOAT", 8, 16)
    assert messages(export(layers, "mixtral"), 4) == []
    assert "2 experts are too few for 4 cards" in messages(export(layers, "qwen3_moe"), 4)[0]


def test_a_dense_model_is_refused_expert_parallelism():
    assert "no routed experts" in messages(export({DOWN: ("FLOAT", 8, 8)}), 1, True)[0]


def test_a_layer_of_unknown_role_is_counted_whole_and_named():
    coverage = Coverage()
    assert on(export({"audio.dense": ("FLOAT", 8, 8)}), 2, coverage=coverage).bytes_per_card == 128
    assert "audio.dense" in coverage.not_checked[-1]


@pytest.mark.parametrize("tp", [0, -2, 2.0, "2", True, None, 1025])
def test_a_bad_count_of_cards_is_refused(tp):
    with pytest.raises(LabError, match="a whole number from 1 to 1024"):
        check_cards(tp, False)


def test_ep_is_a_flag_and_not_a_count():
    with pytest.raises(LabError, match="True or False"):
        check_cards(8, 8)


def test_the_command_takes_the_cards(tmp_path, capsys):
    folder = ascend(tmp_path, {DOWN: ("W8A8_DYNAMIC", int8_parts(16, 32))})
    main(["audit", str(folder), "--tp", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["bytes_per_card"] == 16 * (16 + 8)
    assert main(["audit", str(folder), "--ep"]) == 1
    assert "no routed experts" in capsys.readouterr().out
    assert labkit.audit(folder, tp=3).bytes_per_card is None
