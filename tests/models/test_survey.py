"""The survey, on tiny random models that need no download."""

import json

import pytest
import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

import labkit
from labkit.cli import main
from labkit.linear.recipes import RECIPES, Options
from labkit.linear.serving import LoadedLinear
from labkit.models.calibration import quantize_layers
from labkit.models.layers import linear_layers

TEXT, WORST = "the quick brown fox jumps over the lazy dog. " * 3, "model.layers.1.self_attn.v_proj"


@pytest.fixture
def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise)


@pytest.fixture
def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    # A huge weight on a channel that is always zero spoils this layer's scales and nothing else.
    model.model.layers[1].input_layernorm.weight.data[0] = 0
    model.get_submodule(WORST).weight.data[:, 0] = 5
    return model


def run(model, tokenizer, **options):
    return labkit.survey(
        model, TEXT, calibration=TEXT[::-1], tokenizer=tokenizer, chip="A2", **options
    )


def test_the_planted_layer_is_worst_and_leaving_it_in_float_helps(llama, tokenizer):
    found = run(llama, tokenizer)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    assert found.perplexity["float"] == pytest.approx(
        llama(ids, labels=ids).loss.exp().item(), rel=1e-5
    )
    assert len(found.sqnr_db) == 14 and next(iter(found.sqnr_db)) == WORST
    (_, before), (count, after) = found.fallback[:2]
    assert count == 3 and after < before / 10 and before == pytest.approx(found.kl)
    fused = [f"model.layers.1.self_attn.{letter}_proj" for letter in "kqv"]
    assert yaml.safe_load(found.exclude_yaml(1)) == {"exclude": fused}


def test_gpt2s_conv1d_layers_are_quantized(tokenizer):
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2)
    )
    found = run(model, tokenizer, recipe="w8a8-static", smooth=0.5, rotate=True, window=50)
    assert len(found.sqnr_db) == 4 and min(found.sqnr_db.values()) > 30


def test_an_interrupt_leaves_the_model_as_it_was(llama, tokenizer, monkeypatch):
    ids, calls, original = torch.arange(9)[None], iter(range(20)), LoadedLinear.__call__
    before = llama(ids).logits

    def interrupted(layer, x):
        if next(calls, None) is None:  # by now the layers are swapped
            raise KeyboardInterrupt
        return original(layer, x)

    monkeypatch.setattr(LoadedLinear, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(llama, tokenizer)
    assert llama.training and llama(ids).logits.equal(before)
    assert not any(module._forward_hooks or "forward" in vars(module) for module in llama.modules())


def test_choosing_a_layer_opens_it_in_the_matmul_explorer(llama, tokenizer):
    found = run(llama, tokenizer)
    explorer = labkit.explore("survey", survey=found)
    explorer._controls.by_name["layer"].value = WORST
    (matmul,) = explorer._linked.children
    assert matmul.numbers["largest_cause"] == "weight rounding"
    assert matmul.numbers["sqnr_db"] == pytest.approx(found.sqnr_db[WORST], abs=0.5)
    explorer.set(exclude=1)
    assert explorer._linked.children == (matmul,)
    explorer.close()
    assert matmul.comm is None


def test_the_command_reads_a_folder_and_its_export_replays(llama, tokenizer, tmp_path, capsys):
    for part in (llama, tokenizer):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-16")
    options = [
        "--text",
        str(tmp_path / "text.txt"),
        "--tokens",
        "64",
        "--window",
        "32",
        "--exclude",
        "1",
    ]
    assert (
        main(
            [
                "survey",
                str(tmp_path / "model"),
                *options,
                "--out",
                str(tmp_path / "a.png"),
                "--json",
            ]
        )
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    assert (found["layers"][0]["name"], found["tokens"]) == (WORST, 64)
    assert main(["run", str(tmp_path / "a.json"), "--out", str(tmp_path / "b.png")]) == 0
    assert all(
        (tmp_path / f"a.{s}").read_bytes() == (tmp_path / f"b.{s}").read_bytes()
        for s in ("png", "yaml")
    )


def test_a_folder_that_is_no_model_names_what_it_needs(tmp_path):
    with pytest.raises(labkit.LabError, match=r"needs config\.json"):
        labkit.survey(tmp_path)


def test_fused_layers_share_their_factors_and_an_unservable_recipe_says_so(llama, tokenizer):
    modules, options = linear_layers(llama), Options(torch.bfloat16)
    with torch.no_grad():
        layers = quantize_layers(
            llama,
            modules,
            [torch.arange(32)[None]],
            RECIPES["w8a8-dynamic"],
            labkit.backend("A2"),
            options,
            0.5,
            False,
        )
    q, k, v, out = (layers[f"model.layers.0.self_attn.{p}_proj"].transform.factors for p in "qkvo")
    assert q.equal(k) and q.equal(v) and not q.equal(out)
    found = labkit.survey(llama, TEXT, tokenizer=tokenizer, tokens=16, recipe="w4a8", chip="A2")
    assert "no W4A8_DYNAMIC method for dense layers on A2" in repr(found)
