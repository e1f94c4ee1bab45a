"""Running exports: a tiny one written here, and the vendors' own where they are at hand."""

import copy
import json
import math

import pytest
import torch
import transformers

import labkit
from tests.support.exports import ascend
from tests.support.models import byte_tokenizer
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
    assert not found.suspects and "suspect the engine" in found.verdict
    assert "modelled" in repr(found)


def scaled(name, part, factor):
    return lambda parts: parts[name][part].mul_(factor)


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


def test_the_worst_suspect_comes_first(run):
    found = run(lambda p: (scaled(Q, "deq_scale", 2)(p), scaled(GATE, "weight_scale", 127)(p)))
    assert [suspect["name"] for suspect in found.to_dict()["suspects"]] == [GATE, Q]


def test_a_rotated_export_or_another_model_gets_one_statement(run):
    rotated, rotation = llama(), torch.linalg.qr(torch.randn(32, 32)).Q
    for name, weight in rotated.named_parameters():  # its norms are all ones
        if "o_proj" in name or "down_proj" in name:
            weight.copy_(rotation.T @ weight)
        elif weight.dim() == 2:
            weight.copy_(weight @ rotation)
    found = run(source=rotated)
    assert found.kl < 0.02 and not found.suspects and "rotated" in found.verdict
    found = run(against=llama(seed=1))
    assert not found.suspects and found.verdict.startswith("Undecided")
    assert "are not those of" in found.mismatch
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
