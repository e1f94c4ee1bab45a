"""Naming a damaged layer in a rotated export: ones rotated here at random, and msModelSlim's."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import labkit
from labkit.extras.models.evaluation import rotated_source
from tests.extras.models.test_evaluate import FIRST, LAST, LATENT, TEXT
from tests.support.exports import export_of
from tests.support.models import byte_tokenizer, tiny_model
from tests.support.needs import reference

V, OUT = f"{FIRST}.self_attn.v_proj", f"{LAST}.self_attn.o_proj"
long = pytest.mark.long


def source(family="llama", **settings):
    model = tiny_model(family, **settings).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.copy_(4 ** torch.rand(len(weight)) / 2)
        elif name.endswith("bias"):
            weight.normal_(std=0.1)
    return model


def turn(size):
    return torch.linalg.qr(torch.randn(size, size)).Q


def turn_input(norm, readers, rotation):
    """Fold the norm and rotate, then smooth with factors from 1 to 4."""
    factors = 4 ** torch.rand(len(rotation))
    for reader in readers:
        reader.weight.copy_((reader.weight * norm.weight) @ rotation * factors)
    norm.weight.copy_(1 / factors)


def turn_output(layer, rotation):
    layer.weight.copy_(rotation.T @ layer.weight)
    if layer.bias is not None:
        layer.bias.copy_(rotation.T @ layer.bias)


def rotated(exact):
    """Return the same function on other axes, with its head untied."""
    model = copy.deepcopy(exact)
    model.config.tie_word_embeddings = False
    hidden, values, queries, keys = turn(64), turn(16), turn(32), turn(32)
    head = (exact.lm_head.weight * model.model.norm.weight) @ hidden
    model.lm_head.weight = torch.nn.Parameter(head, requires_grad=False)
    model.model.norm.weight.fill_(1)
    model.model.embed_tokens.weight.copy_(exact.model.embed_tokens.weight @ hidden)
    for block in model.model.layers:
        a, m = block.self_attn, block.mlp
        turn_input(block.post_attention_layernorm, [m.gate_proj, m.up_proj], hidden)
        turn_output(m.down_proj, hidden)
        turn_output(a.o_proj, hidden)
        smoothed = values * 4 ** torch.rand(16)
        a.o_proj.weight.copy_(a.o_proj.weight @ torch.block_diag(*[smoothed.inverse().T] * 4))
        if hasattr(a, "v_proj"):
            turn_input(block.input_layernorm, [a.q_proj, a.k_proj, a.v_proj], hidden)
            turn_output(a.v_proj, torch.block_diag(smoothed, smoothed))
            continue
        turn_input(block.input_layernorm, [a.q_a_proj, a.kv_a_proj_with_mqa], hidden)
        turn_output(a.q_a_proj, queries)
        turn_input(a.q_a_layernorm, [a.q_b_proj], queries)
        turn_output(a.kv_a_proj_with_mqa, torch.block_diag(keys, torch.eye(16)))
        turn_input(a.kv_a_layernorm, [a.kv_b_proj], keys)
        turn_output(a.kv_b_proj, torch.block_diag(*[torch.eye(8), smoothed] * 4))
    ids = torch.arange(9)[None]
    torch.testing.assert_close(model(ids).logits, exact(ids).logits, atol=1e-3, rtol=0)
    return model


def evaluated(model, exact, folder):
    options = {"text": TEXT, "tokenizer": byte_tokenizer(), "chip": "A2"}
    return labkit.evaluate(export_of(model, folder), exact, **options)


def in_pairs(weight):
    """Swap rows in pairs. That is a rotation too, so only the other layers can tell."""
    return weight[torch.arange(len(weight)) ^ 1]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        pytest.param("deepseek_v3", LATENT, marks=long),
    ],
)
def test_a_sound_rotated_export_is_compared_and_has_no_suspect(tmp_path, family, settings):
    exact = source(family, **settings)
    found = evaluated(rotated(exact), exact, tmp_path)
    assert (found.suspects, found.mismatch) == ([], "")
    assert "is rotated" in found.notes[0] and max(found.drift.values()) < 0.1
    assert found.rotated is True


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (V, in_pairs, "swapped in pairs"),
        ("model.embed_tokens", lambda weight: weight.flip(1), "differs"),
        pytest.param(OUT, torch.neg, "signs are flipped", marks=long),
        pytest.param("lm_head", lambda weight: weight * 4, "4.0 times too large", marks=long),
        pytest.param(f"{FIRST}.mlp.down_proj", lambda w: w.flip(0), "reversed", marks=long),
        pytest.param(f"{FIRST}.self_attn.q_a_proj", in_pairs, "swapped in pairs", marks=long),
        pytest.param(f"{LAST}.self_attn.kv_b_proj", lambda w: w.flip(1), "reversed", marks=long),
    ],
)
def test_a_damaged_tensor_is_outvoted_and_named(tmp_path, name, damage, words):
    is_latent = name.endswith(("_a_proj", "_b_proj"))
    exact = source("deepseek_v3", **LATENT) if is_latent else source()
    model = rotated(exact)
    weight = model.get_submodule(name).weight
    weight.copy_(damage(weight))
    (suspect,) = evaluated(model, exact, tmp_path).suspects
    assert suspect.name == name and words in suspect.message


@long
def test_a_scaled_norm_with_one_reader_is_named(tmp_path):
    exact, name = source("deepseek_v3", **LATENT), f"{FIRST}.self_attn.q_a_layernorm"
    model = copy.deepcopy(exact)
    model.get_submodule(name).weight.mul_(4)
    assert [each.name for each in evaluated(model, exact, tmp_path).suspects] == [name]


@long
def test_a_rotation_that_changes_the_float_model_names_no_layer(tmp_path, monkeypatch):
    exact = source()
    sound = evaluated(model := rotated(exact), exact, tmp_path)
    monkeypatch.setattr(rotated_source, "_WRITERS", (".down_proj",))
    found = evaluated(model, exact, tmp_path)
    assert not found.suspects and "not known for llama" in found.mismatch
    assert found.kl == sound.kl


@long
@pytest.mark.parametrize(
    ("name", "part", "factor"),
    [(V, "weight", -1), (OUT, "input_scale", 30), (f"{LAST}.mlp.up_proj", "weight_scale", 4)],
)
def test_msmodelslims_rotation_is_found_without_its_file(tmp_path, name, part, factor):
    export, exact = (
        reference(f"samples/{n}") for n in ("ascendv1_qwen3_quarot", "float_qwen3_fp32")
    )
    folder = shutil.copytree(export, tmp_path / "export", ignore=shutil.ignore_patterns("optional"))
    sound = labkit.evaluate(folder, exact, tokens=256)
    assert not sound.suspects and "suspect the engine" in sound.verdict
    file = "quant_model_weights.safetensors"
    tensors = load_file(export / file)
    (folder / file).unlink()
    save_file(tensors | {f"{name}.{part}": tensors[f"{name}.{part}"] * factor}, folder / file)
    assert [each.name for each in labkit.evaluate(folder, exact, tokens=256).suspects] == [name]
