"""Running exports: a tiny one written here, and the vendors' own where they are at hand."""

import copy
import json
import math

import pytest
import torch
import transformers

import labkit
from labkit.cli import main
from labkit.extras.checkpoints.faults import of_tensor
from labkit.extras.models.score import Score
from tests.support.exports import ascend, export_of
from tests.support.faulty_exports import MODELS, Export
from tests.support.models import byte_tokenizer, saved, tiny_model
from tests.support.needs import reference

TEXT = "the quick brown fox jumps over the lazy dog. "
FIRST, LAST = "model.layers.0", "model.layers.1"
Q, K, V, OUT = (f"{FIRST}.self_attn.{letter}_proj" for letter in "qkvo")
GATE, UP, DOWN = (f"{LAST}.mlp.{kind}_proj" for kind in ("gate", "up", "down"))
NORM = f"{FIRST}.input_layernorm"


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


def llama(seed=0, hidden=32):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=256,
        initializer_range=0.15,
    )
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def smoothed(model):
    """The same function, with factors from 1 to 8 moved between neighbours."""
    model = copy.deepcopy(model)
    for block in model.model.layers:
        a, m = block.self_attn, block.mlp
        for first, readers in [
            (block.input_layernorm, [a.q_proj, a.k_proj, a.v_proj]),
            (block.post_attention_layernorm, [m.gate_proj, m.up_proj]),
            (a.v_proj, [a.o_proj]),
            (m.up_proj, [m.down_proj]),
        ]:
            factors = 8 ** torch.rand(len(first.weight))
            first.weight.t().div_(factors)
            if first is a.v_proj:
                factors = factors.view(2, 1, 8).expand(2, 2, 8).flatten()
            for reader in readers:
                reader.weight.mul_(factors)
    return model


def layers_of(model, tokenizer):
    """Static attention with an int8 cache, and a per-token MLP, as msModelSlim stores them."""
    seen, layers = {}, {}
    modules = {name: m for name, m in model.named_modules() if hasattr(m, "weight")}
    hooks = [
        module.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
        for name, module in modules.items()
    ]
    model(tokenizer(TEXT, return_tensors="pt").input_ids)
    for hook in hooks:
        hook.remove()
    for name, module in modules.items():
        if not name.endswith("_proj"):
            layers[name] = "FLOAT", {"weight": module.weight.clone()}
            continue
        scale = module.weight.abs().amax(1, keepdim=True) / 127
        parts = {"weight": (module.weight / scale).round().char()}
        if ".mlp." in name:
            layers[name] = "W8A8_DYNAMIC", parts | {"weight_scale": scale}
            continue
        step = seen[name][0].abs().max().reshape(1) / 127
        parts |= {"input_scale": step, "input_offset": step * 0, "deq_scale": step * scale[:, 0]}
        parts["quant_bias"] = torch.zeros(len(scale), dtype=torch.int32)
        if name.endswith(("k_proj", "v_proj")):
            parts["kv_cache_scale"] = seen[name][1][0].abs().amax(0) / 80  # room for the rotation
        layers[name] = "W8A8", parts
    return layers


@pytest.fixture
def run(tmp_path, tokenizer):
    def run(damage=lambda parts: None, source=None, **options):
        source = source or smoothed(llama())
        layers = layers_of(source, tokenizer)
        damage({name: parts for name, (_, parts) in layers.items()})
        config = source.config.to_dict() | {"dtype": "bfloat16"}
        ascend(tmp_path, layers, config, {"kv_cache_type": "C8"})
        usual = {"against": llama(), "text": TEXT, "tokenizer": tokenizer, "chip": "A2"}
        return labkit.evaluate(tmp_path, **usual | options)

    return run


def test_a_sound_smoothed_export_follows_transformers_and_points_to_the_engine(run, tokenizer):
    found, model = run(prompt="the"), llama()
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    perplexity = model(ids, labels=ids).loss.exp().item()
    assert found.perplexity["float"] == pytest.approx(perplexity, rel=1e-5)
    assert found.perplexity["quantized"] == pytest.approx(perplexity, rel=0.03)
    assert 0 < found.kl < 0.02 and found.quantized_share == 1
    greedy = model.generate(ids[:, :3], max_new_tokens=4, do_sample=False)
    assert found.generated.split() == tokenizer.decode(greedy[0, 3:]).split()
    assert not found.suspects and "suspect the engine" in found.verdict and not found.faulty
    assert "modelled" in repr(found)


def shifted(parts, source, norms="layernorm"):
    """Move the output of each block's norms by up to 1, and undo that in their readers' biases."""
    for name, norm in source.named_modules():
        if not name.endswith(norms):
            continue
        shift = parts[name]["bias"] = (torch.rand(32) * 2 - 1) * norm.weight
        is_first = name.endswith("input_layernorm")
        attention = [f"self_attn.{letter}_proj" for letter in "qkv"]
        for reader in attention if is_first else ["mlp.gate_proj", "mlp.up_proj"]:
            reader = f"{name.rpartition('.')[0]}.{reader}"
            layer = parts[reader]
            layer["bias"] = -source.get_submodule(reader).weight @ shift
            if is_first:
                room = 1 + shift.abs().max() / 127 / layer["input_scale"]  # or it would clip
                recalibrated(reader, room)(parts)
                layer["quant_bias"] = (layer["bias"] / layer["deq_scale"]).round().int()


def test_a_shift_that_quant_bias_undoes_raises_no_suspect(run):
    source = smoothed(llama())
    found = run(lambda parts: shifted(parts, source, "input_layernorm"), source)
    assert found.kl < 0.02 and not found.suspects and not found.faulty


def test_the_biases_of_per_token_layers_are_dropped_as_by_the_server(run):
    source = smoothed(llama())
    found = run(lambda parts: shifted(parts, source), source)
    dropped = {f"{b}.mlp.{kind}_proj" for b in (FIRST, LAST) for kind in ("gate", "up")}
    assert {suspect.name for suspect in found.suspects} == dropped
    assert all("drops its bias" in suspect.message for suspect in found.suspects)
    assert found.kl > 0.1 and found.kl_as_meant < 0.02


def test_a_shift_that_a_layer_does_not_undo_is_a_suspect(run):
    source = smoothed(llama())
    found = run(lambda parts: (shifted(parts, source), parts[GATE].pop("bias")), source)
    (message,) = [suspect.message for suspect in found.suspects if suspect.name == GATE]
    assert "bias" in message and "drops" not in message


def test_a_float_layers_dropped_bias_changes_nothing(tmp_path, tokenizer):
    export, found = Export().quantize("up_proj|gate_proj", "FLOAT"), []
    for bias in (torch.zeros(256), torch.ones(256)):
        export.add(f"{UP}.bias", bias).write(tmp_path)
        found.append(labkit.evaluate(tmp_path, text=TEXT, tokenizer=tokenizer))
    assert found[0].perplexity == found[1].perplexity
    assert [[suspect.name for suspect in each.suspects] for each in found] == [[], [UP]]


def test_msmodelslims_export_with_norm_biases_is_sound_only_as_it_was_meant():
    found = labkit.evaluate(
        reference("samples/ascendv1_qwen3_m4"),
        reference("samples/float_qwen3_fp32"),
        text=reference("wikitext-2/test.txt"),
        tokens=2048,
        window=256,
    )
    # A separate float32 decoder gives 0.00026 per token, and 0.0006 with static scales.
    assert 0.0002 < found.kl_as_meant < 0.0006
    assert found.kl > 0.1 and "drops its bias" in found.suspects[0].message


def test_fused_static_layers_run_with_the_input_scale_that_is_loaded_last(run):
    """Each is sound alone. With v's scale, q's and k's outputs are halved."""
    found = run(recalibrated(V, 2))
    halved = run(
        lambda parts: (
            [recalibrated(name, 2)(parts) for name in (Q, K, V)],
            [scaled(name, "deq_scale", 0.5)(parts) for name in (Q, K)],
        )
    )
    assert found.kl == halved.kl > 0.05 and found.kl_as_meant < 0.02
    assert {suspect.name for suspect in found.suspects} == {Q, K}
    assert "ran with v_proj's" in found.suspects[0].message


@pytest.mark.parametrize("is_missing", [True, False])
def test_a_routers_missing_or_wrong_correction_bias_is_a_suspect(tmp_path, tokenizer, is_missing):
    name = f"{LAST}.mlp.gate.e_score_correction_bias"
    source = tiny_model("deepseek_v3", **MODELS["deepseek_v3"]).bfloat16()
    export, options = Export("deepseek_v3"), {"text": "the fox", "tokenizer": tokenizer}
    if is_missing:
        export.remove("e_score")
    else:
        source.get_buffer(name).copy_(torch.tensor([0.5, 0, -0.5, 0]))
    found = labkit.evaluate(export.write(tmp_path), None if is_missing else source, **options)
    assert [suspect.name for suspect in found.suspects] == [name]
    assert ("missing" in found.suspects[0].message) == is_missing


def scaled(name, part, factor):
    return lambda parts: parts[name][part].mul_(factor)


def recalibrated(name, factor):
    """A wrong range, from which the exporter derives a deq_scale that fits it."""
    return lambda parts: [parts[name][part].mul_(factor) for part in ("input_scale", "deq_scale")]


def reversed_columns(name):
    return lambda parts: parts[name].update(weight=parts[name]["weight"].flip(1))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (UP, scaled(UP, "weight_scale", 127), "weight_scale is about 127 times too large"),
        (DOWN, scaled(DOWN, "weight_scale", 127), "weight_scale is about 127 times too large"),
        (V, scaled(V, "deq_scale", 127), "deq_scale is about 127 times too large"),
        (Q, scaled(Q, "input_scale", 127), "input_scale is about 127 times too large"),
        (K, scaled(K, "kv_cache_scale", 127), "kv_cache_scale is about"),
        (Q, recalibrated(Q, 1 / 30), "input_scale is about 30 times too small"),
        (OUT, recalibrated(OUT, 1 / 6), "input_scale is about 6.0 times too small"),
        (Q, recalibrated(Q, 30), "input_scale is about 30 times too large"),
        (K, scaled(K, "kv_cache_scale", 1 / 6), "times too small"),
        (V, scaled(V, "kv_cache_scale", 1 / 6), "3.8 times too small"),  # of 127 / 80 / 6
        (V, scaled(V, "kv_cache_scale", 6), "9.5 times too large"),
        (NORM, scaled(NORM, "weight", 4), "about 4.0 times too large"),
        (V, reversed_columns(V), "columns are reversed"),
        (OUT, lambda parts: parts[OUT]["quant_bias"][3:4].fill_(2**20), "1 of 32 outputs"),
        (UP, lambda parts: parts[UP]["weight_scale"][5].mul_(127), "1 of 64 rows, the first at 5"),
        (OUT, lambda parts: parts[OUT]["deq_scale"][5:6].mul_(127), "1 of 32 rows"),
        (GATE, lambda parts: parts[GATE].update(parts[UP]), f"holds the weight of {UP}"),
    ],
)
def test_a_planted_fault_is_the_only_suspect(run, name, damage, words):
    found = run(damage)
    assert [suspect.name for suspect in found.suspects] == [name]
    assert words in found.suspects[0].message
    assert found.verdict.startswith("Suspect the checkpoint") and name in found.verdict
    assert found.faulty


@pytest.mark.parametrize(("factor", "start"), [(0.45, "Undecided"), (0.3, "Suspect")])
def test_a_kl_that_no_layer_explains_does_not_clear_the_checkpoint(run, factor, start):
    found = run(lambda parts: [recalibrated(name, factor)(parts) for name in (Q, K, V, OUT)])
    assert not found.suspects and "grows most in model.layers." in found.verdict, found.kl
    assert ("calibrate again" in found.verdict) == (start == "Suspect")
    assert ("no damaged layer" in found.verdict) == ("plan's own" in found.verdict) != found.faulty
    assert found.rotated is False
    assert found.verdict.startswith(start) and found.faulty == (start == "Suspect"), found.kl


def test_a_cache_that_ran_in_float_does_not_clear_the_checkpoint(run):
    found = run(lambda parts: [parts[name].pop("kv_cache_scale") for name in (K, V)])
    assert found.verdict.startswith("Undecided") and "ran in float" in found.verdict


@pytest.mark.parametrize("name", ["lm_head", "model.embed_tokens", NORM, DOWN])
def test_nan_in_the_float_model_is_blamed_on_it(run, name):
    broken = llama()
    broken.get_submodule(name).weight[-1] = math.nan
    with pytest.raises(labkit.LabError, match=f"float model .* NaN or inf in {name}"):
        run(against=broken)
    assert run(lambda parts: parts[NORM]["weight"].fill_(math.nan)).faulty


def suspects_of(model, against, folder, **options):
    folder = export_of(model, folder, **options)
    found = labkit.evaluate(folder, against, text=TEXT, tokenizer=byte_tokenizer(), chip="A2")
    return {suspect.name: suspect.message for suspect in found.suspects}


LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 2,
}
PHI_VALUES = torch.arange(96, 128).view(2, 1, 16).expand(2, 2, 16).flatten()
LATENT_VALUES = torch.arange(96).view(4, 24)[:, 8:].flatten()


@pytest.mark.parametrize(
    ("family", "settings", "first", "second", "rows"),
    [
        ("phi3", {}, "self_attn.qkv_proj", "self_attn.o_proj", PHI_VALUES),
        ("phi3", {}, "mlp.gate_up_proj", "mlp.down_proj", torch.arange(64, 128)),
        ("deepseek_v3", LATENT, "self_attn.kv_b_proj", "self_attn.o_proj", LATENT_VALUES),
    ],
)
def test_smoothing_is_followed_through_a_fused_layer(
    tmp_path, family, settings, first, second, rows
):
    exact = tiny_model(family, **settings).requires_grad_(False)
    model, (first, second) = copy.deepcopy(exact), (f"{FIRST}.{end}" for end in (first, second))
    weight, reader = (model.get_submodule(name).weight for name in (first, second))
    factors = torch.ones(len(weight)).scatter(0, rows, 8 ** torch.rand(len(weight))[rows])
    weight /= factors[:, None]
    reader *= factors[rows]
    ids = torch.arange(9)[None]
    torch.testing.assert_close(model(ids).logits, exact(ids).logits, atol=1e-4, rtol=0)
    assert suspects_of(model, exact, tmp_path) == {}
    for name, damaged in {first: weight, second: reader}.items():
        damaged *= 4
        wanted = {name: "Its weight_scale is about 4.0 times too large."}
        assert suspects_of(model, exact, tmp_path) == wanted
        damaged /= 4


def test_smoothing_is_followed_through_other_families_norms(tmp_path):
    exact = tiny_model("gpt_neox").requires_grad_(False)
    model, factors = copy.deepcopy(exact), 8 ** torch.rand(64)
    block = model.gpt_neox.layers[0]
    for norm, reader in [
        (block.input_layernorm, block.attention.query_key_value),
        (block.post_attention_layernorm, block.mlp.dense_h_to_4h),
    ]:
        norm.weight /= factors
        reader.weight *= factors
    assert suspects_of(model, exact, tmp_path) == {}


@pytest.mark.parametrize("factor", [1, 0.6, 1.5])
def test_coarse_codes_do_not_hide_a_wrong_scale(tmp_path, factor):
    exact = llama()
    exact.get_submodule(GATE).weight[:, 0] = 2  # so most weights lie within one step of zero
    model = copy.deepcopy(exact)
    model.get_submodule(GATE).weight.mul_(factor)
    assert list(suspects_of(model, exact, tmp_path, top=3)) == ([] if factor == 1 else [GATE])


def test_a_large_vocabulary_is_scored_in_pieces(run, monkeypatch):
    whole, sizes, add = run(), [], Score.add
    monkeypatch.setattr("labkit.extras.models.model._LOGITS_AT_ONCE", 8 * 256)
    monkeypatch.setattr(Score, "add", lambda s, *args: (sizes.append(len(args[0])), add(s, *args)))
    pieces = run()
    assert max(sizes) == 9 and pieces.kl == pytest.approx(whole.kl, rel=1e-3)
    assert pieces.perplexity == pytest.approx(whole.perplexity, rel=1e-5)


def test_the_command_exits_with_1_on_audit_errors_and_prints_no_folder_or_text(tmp_path, capsys):
    source = saved(llama(), tmp_path / "private" / "float")
    folder, text = export_of(llama(), tmp_path / "private" / "export"), tmp_path / "text.txt"
    text.write_text("private " + TEXT)
    command = ["evaluate", str(folder), "--against", str(source), "--text", str(text), "--json"]
    assert main(command) == 0
    capsys.readouterr()
    assert main([*command, "--dtype", "float16"]) == 1
    printed = capsys.readouterr().out
    found = json.loads(printed)
    assert (found["checkpoint"], found["against"], found["suspects"]) == ("export", "float", [])
    assert "private" not in printed


def test_torchs_defaults_change_nothing(tmp_path, tokenizer):
    exact = llama()
    folder = export_of(exact, tmp_path)
    usual = labkit.evaluate(folder, exact, text=TEXT, tokenizer=tokenizer)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            assert labkit.evaluate(folder, exact, text=TEXT, tokenizer=tokenizer) == usual
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_worst_suspect_comes_first(run):
    found = run(lambda p: (scaled(Q, "deq_scale", 2)(p), scaled(GATE, "weight_scale", 127)(p)))
    assert [suspect["name"] for suspect in found.to_dict()["suspects"]] == [GATE, Q]


def test_another_model_gets_one_statement(run):
    found = run(against=llama(seed=1))
    assert not found.suspects and found.verdict.startswith("Undecided")
    assert "are not those of" in found.mismatch and found.rotated is None
    with pytest.raises(labkit.LabError, match="not the model that was exported"):
        run(against=llama(hidden=64))


def test_without_the_float_model_the_stored_kv_scales_and_the_audit_still_count(run):
    sound = run(against=None)
    record = json.loads(json.dumps(sound.to_dict()))
    assert (record["kl"], record["perplexity"]["float"], record["suspects"]) == (None, None, [])
    coarse = run(scaled(V, "kv_cache_scale", 127), against=None)
    assert not math.isclose(*(r.perplexity["quantized"] for r in (sound, coarse)), rel_tol=0.01)
    refused = run(against=None, dtype="float16")
    assert "audit finds" in refused.verdict and "could not serve" in " ".join(refused.notes)


def test_a_missing_tokenizer_is_the_float_models_and_a_missing_tensor_is_named(
    run, tokenizer, tmp_path_factory
):
    with pytest.raises(labkit.LabError, match="has no tokenizer"):
        run(against=None, tokenizer=None)
    folder = tmp_path_factory.mktemp("float")
    llama().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    assert run(against=folder, tokenizer=None).tokens == len(TEXT)
    with pytest.raises(labkit.LabError, match=f"lacks {NORM}.weight"):
        run(lambda parts: parts[NORM].clear())


@pytest.mark.parametrize(
    ("export", "source", "perplexities", "kl"),
    [
        ("smoothed_c8", "fp32", (296.86, 296.09), 0.00058),
        ("moe_w4a8", "moe_bf16", (295.92, 292.21), 0.0101),
    ],
)
def test_msmodelslims_exports_match_a_plain_float32_decoder(export, source, perplexities, kl):
    found = labkit.evaluate(
        reference(f"samples/ascendv1_qwen3_{export}"),
        reference(f"samples/float_qwen3_{source}"),
        text=reference("wikitext-2/test.txt"),
        tokens=2048,
        window=256,
        chip="A2",
    )
    assert tuple(found.perplexity.values()) == pytest.approx(perplexities, rel=0.002)
    assert found.kl == pytest.approx(kl, rel=0.15)
    assert not found.suspects and not any("separate" in note for note in found.notes)


def test_the_size_and_the_weight_only_share_are_those_of_the_files(tmp_path, tokenizer):
    model = llama()
    layers = layers_of(model, tokenizer)
    parts = layers[DOWN][1]
    layers[DOWN] = "W8A16", parts | {"weight_offset": parts["weight_scale"] * 0}
    ascend(tmp_path, layers, model.config.to_dict(), {"kv_cache_type": "C8"})
    found = labkit.evaluate(tmp_path, text=["the quick", "brown fox"], tokenizer=tokenizer)
    assert found.size_bytes == sum(t.nbytes for _, own in layers.values() for t in own.values())
    assert found.weight_only_share == 64 / (2 * (32 + 16 + 16 + 32 + 3 * 64))
    assert found.window == 18 and "windows of up to 18 tokens" in found.notes[0]


def test_an_int8_cache_that_attention_would_not_read_is_refused(tokenizer, tmp_path):
    model = tiny_model("gemma2").requires_grad_(False)  # its attention is never SDPA
    config = model.config.to_dict() | {"dtype": "bfloat16"}
    folder = ascend(tmp_path, layers_of(model, tokenizer), config, {"kv_cache_type": "C8"})
    with pytest.raises(labkit.LabError, match="scaled_dot_product_attention"):
        labkit.evaluate(folder, text=TEXT, tokenizer=tokenizer)


def test_a_tensor_that_should_be_zero_gets_no_percentage():
    assert (
        of_tensor(torch.ones(4), torch.zeros(4)).message
        == "The float model's is all zeros, and this is not."
    )
    assert of_tensor(torch.full((4,), torch.nan), torch.ones(4)).message == "It holds NaN or inf."
