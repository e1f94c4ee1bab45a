"""The survey, on tiny random models. The oracle is plain fake quantization in transformers."""

import contextlib
import copy
import json
import math
import string
from dataclasses import replace

import pytest
import torch
import transformers
import yaml
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import labkit
from labkit.extras.fused.ops.grouped_matmul import GroupedMatmul
from labkit.extras.models.plan import Plan, Step
from labkit.extras.models.score import Score
from labkit.extras.models.sensitivity import _nats
from labkit.extras.models.survey_result import as_survey
from labkit.quant.layer_config import LayerConfig
from labkit.quant.loaded_linear import LoadedLinear
from labkit.quant.transforms import TRANSFORMS
from labkit.quant.transforms.base import LayerTransform
from labkit.quant.transforms.smoothing import scale_channels
from tests.support.models import byte_tokenizer, saved, tiny_model

# No token repeats, since the estimate takes the errors of different tokens to be unrelated.
TEXT = string.printable[:94]
TOKENIZER = byte_tokenizer()
IDS = TOKENIZER(TEXT, return_tensors="pt").input_ids
WORST, WORST_GROUP = "model.layers.1.self_attn.v_proj", "model.layers.1.self_attn.qkv_proj"
QKV = [f"model.layers.1.self_attn.{letter}_proj" for letter in "kqv"]


def planted(name=WORST, norm="model.layers.1.input_layernorm"):
    """A huge weight on a channel that is always zero spoils one layer's scales and nothing else."""
    model = tiny_model()
    model.get_submodule(norm).weight.data[0] = 0
    model.get_submodule(name).weight.data[:, 0] = 10
    return model


def run(model, **options):
    options = {"calibration": TEXT, "tokenizer": TOKENIZER, "chip": "A2"} | options
    return labkit.survey(model, TEXT, **options)


@pytest.fixture(scope="module")
def found():
    return run(planted(), dtype="float16")


def by_row(tensor):
    step = tensor.abs().amax(-1, keepdim=True) / 127
    return (tensor / step).round() * step


def faked(model, names):
    model = copy.deepcopy(model)
    for name in names:
        layer = model.get_submodule(name)
        layer.weight.data = by_row(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: by_row(inputs[0]))
    return model


@torch.no_grad()
def kl_of(model, quantized):
    p, q = (each(IDS).logits[0, :-1].double().log_softmax(-1) for each in (model, quantized))
    return float((p.exp() * (p - q)).sum(-1).mean())


@torch.no_grad()
def input_of(model, name):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        model(IDS)
    return seen[0].flatten(0, -2)


def sqnr_of(exact, rough):
    return 10 * math.log10(exact.square().sum().item() / (rough - exact).square().sum().item())


def test_perplexity_and_kl_are_those_of_fake_quantization(found):
    model = planted()
    assert len(found.sqnr_db) == 14 and found.tokens == len(TEXT) and found.quantized_share == 1
    loss = model(IDS, labels=IDS).loss.item()
    assert found.perplexity["float"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert found.kl == pytest.approx(kl_of(model, faked(model, found.sqnr_db)), rel=0.1)
    assert "modelled" in found.origin and "modelled" in repr(found)


def test_each_groups_harm_is_near_its_kl_when_quantized_alone():
    """Planted in an MLP: attention adds up a v_proj's errors, which the estimate misses."""
    model = planted("model.layers.0.mlp.up_proj", "model.layers.0.post_attention_layernorm")
    found = run(model, dtype="float16")
    true = {harm.name: kl_of(model, faked(model, harm.layers)) for harm in found.ranking}
    assert len(true) == 8 and found.ranking[0].name == "model.layers.0.mlp.gate_up_proj"
    assert {harm.name: harm.kl for harm in found.ranking} == pytest.approx(true, rel=0.5)
    assert found.estimated_kl == pytest.approx(found.calibration_kl, rel=0.25)


def test_a_noisy_layer_that_nothing_listens_to_ranks_last():
    model = planted()
    model.model.layers[1].self_attn.o_proj.weight.data *= 1e-3
    found = run(model)
    assert next(iter(found.sqnr_db)) == WORST
    assert WORST_GROUP in [harm.name for harm in found.ranking[-2:]]


def test_the_curve_and_exclude_follow_the_ranking(found):
    (_, before), (count, after), *_, last = [(p.layers_in_float, p.kl) for p in found.curve]
    assert count == 3 and after < before / 5 and before == found.kl and last == (14, 0)
    assert yaml.safe_load(found.exclude_yaml(1)) == {"exclude": QKV}
    # q has 64 x 64 weights, and k and v half of that each. They go from one byte to two.
    assert found.curve[1].size_bytes - found.curve[0].size_bytes == 8192
    assert found.curve[-1].size_bytes == 2 * planted().num_parameters()
    spared = run(planted(), dtype="float16", exclude="*.1.*.v_proj")
    assert set(found.sqnr_db) - set(spared.sqnr_db) == set(QKV)
    assert spared.kl == after and spared.quantized_share == pytest.approx(1 / 2 + 1 / 3)
    listed = yaml.safe_load(spared.exclude_yaml(1))["exclude"]
    assert set(listed) == {*QKV, *spared.ranking[0].layers}
    assert run(planted(), dtype="float16", exclude=listed).kl == spared.curve[1].kl


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "*.qproj"}, "names no layer"),
        ({"exclude": "*"}, "every layer"),
        ({"calibration": "my texts.jsonl"}, "looks like a file name"),
        ({"calibration": "a"}, "under 2 tokens"),
        ({"tokens": 100.5}, "must be whole"),
        ({"calibration_tokens": 0}, "must be whole"),
        ({"window": 129}, "at most 128"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(labkit.LabError, match=message):
        run(tiny_model(), **options)


def test_a_folder_that_is_no_model_names_what_it_needs(tmp_path):
    with pytest.raises(labkit.LabError, match=r"needs config\.json"):
        labkit.survey(tmp_path)


def test_each_line_of_a_jsonl_file_is_a_text_of_its_own(tmp_path):
    texts, file = ["first text", "and the second"], tmp_path / "texts.jsonl"
    file.write_text("\n".join(json.dumps({"inputs_pretokenized": text}) for text in texts))
    found = run(tiny_model(num_hidden_layers=1), calibration=file)
    assert [TOKENIZER.decode(ids) for ids in found.inputs.calibration] == texts


def test_gpt2s_conv1d_layers_are_quantized():
    model = tiny_model("gpt2", num_hidden_layers=1)
    found = run(model, recipe="w8a8-static", smooth=0.5, rotate=True, window=50)
    assert len(found.sqnr_db) == 4 and min(found.sqnr_db.values()) > 30
    assert "rotate is not exportable" in repr(found)


def test_a_callers_inference_mode_does_not_stop_the_backward_pass(found):
    with torch.inference_mode():
        assert run(planted(), dtype="float16").ranking == found.ranking


def test_a_layer_that_is_never_called_does_not_count_as_quantized():
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].spare = torch.nn.Linear(64, 64)
    assert run(model, tokens=16).quantized_share == 6 / 7


def test_a_float16_model_runs_in_float16_and_an_unservable_recipe_says_so():
    found = run(tiny_model(num_hidden_layers=1).half(), recipe="w4a16")
    assert found.settings["dtype"] == "float16" and 15 < min(found.sqnr_db.values()) < 22
    assert "no W4A16 method for dense layers on A2" in repr(found)


def test_a_zero_point_gains_a_bit_on_inputs_of_one_sign():
    model = tiny_model("opt", num_hidden_layers=1, ffn_dim=64, init_std=0.1)
    name = "model.decoder.layers.0.fc2"
    layer, x = model.get_submodule(name), input_of(model, name)  # after a ReLU
    for asymmetric, steps in ((False, 127), (True, 255)):
        step = x.max() / steps
        rough = ((x / step).round() * step) @ by_row(layer.weight).T
        found = run(model, recipe="w8a8-static", asymmetric=asymmetric, dtype="float16")
        assert found.sqnr_db[name] == pytest.approx(sqnr_of(layer(x), rough), abs=0.5)


def test_q_k_and_v_share_the_smoothing_that_their_joint_peaks_give():
    model = tiny_model()
    found, x = run(model, smooth=0.5, exclude=["*.0.*", "*mlp*"]), input_of(model, WORST)

    def smoothed(name):
        layer = found.layer(name)
        assert layer["smooth"] == 0.5
        factors = (layer["calibration"].abs().amax(0) / layer["weight_peak"]).sqrt()
        return {"x": layer["x"] / factors, "weight": layer["weight"] * factors}

    k, q, v = map(smoothed, QKV)
    assert q["x"].equal(k["x"]) and q["x"].equal(v["x"])
    # At 0.5 the peaks of x and of the weights meet. v's rows have taken o_proj's factors.
    factors = x.abs().amax(0) / q["x"].abs().amax(0)
    torch.testing.assert_close(q["weight"], model.get_submodule(QKV[1]).weight * factors)
    of_o = "model.layers.1.self_attn.o_proj"
    by_head = (input_of(model, of_o) / smoothed(of_o)["x"])[0].reshape(2, 2, 16)
    torch.testing.assert_close(by_head[:, 0], by_head[:, 1])
    joint = torch.cat([q["weight"], k["weight"], v["weight"] / by_head[:, 0].reshape(-1, 1)])
    torch.testing.assert_close(joint.abs().amax(0), q["x"].abs().amax(0))


def test_the_int8_kv_cache_costs_what_rounding_keys_and_values_costs():
    model, steps = tiny_model(), {}

    def attention(module, query, key, value, *args, **kwargs):
        if module.layer_idx not in steps:  # the first pass calibrates
            steps[module.layer_idx] = [s.abs().amax(2, keepdim=True) / 127 for s in (key, value)]
        else:
            pairs = zip((key, value), steps[module.layer_idx], strict=True)
            key, value = ((states / step).round().clamp(-128, 127) * step for states, step in pairs)
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    transformers.AttentionInterface.register("rounded_cache", attention)
    rounded = tiny_model(attn_implementation="rounded_cache")
    rounded(IDS)
    found, true = run(model, kv_cache=True, exclude="*", dtype="float16"), kl_of(model, rounded)
    assert found.kl == pytest.approx(true, rel=0.15) and found.quantized_share == 0
    assert 0.5 < found.kv_cache_kl / true < 2


def test_routed_experts_run_as_grouped_matmuls(monkeypatch):
    model, calls, original = tiny_model("qwen3_moe", num_hidden_layers=1), [], GroupedMatmul.model
    monkeypatch.setattr(
        GroupedMatmul, "model", lambda call, run: calls.append(call) or original(call, run)
    )
    found = run(model, exclude="*self_attn*")
    calls = [call for call in calls if call.group_list.any()]  # the others only try a contract
    assert {(call.form, len(call.weight[0])) for call in calls} == {("w8a8", 4)}
    assert "separate matmuls" not in repr(found)
    assert max(len(call.x[0]) for call in calls) == 2 * len(TEXT)
    # Four experts of three 64 x 64 layers, beside as many weights as three in attention.
    assert found.quantized_share == 12 / 15 and found.routing_changes == 0
    rough = copy.deepcopy(model)
    experts = rough.model.layers[0].mlp.experts

    def forward(x, top_k_index, top_k_weights):
        both = torch.einsum("tk,tenk->ten", by_row(x), by_row(experts.gate_up_proj)[top_k_index])
        gate, up = both.chunk(2, -1)
        inner = by_row(experts.act_fn(gate) * up) * top_k_weights[..., None]
        return torch.einsum("tek,tenk->tn", inner, by_row(experts.down_proj)[top_k_index])

    experts.forward = forward
    assert found.kl == pytest.approx(kl_of(model, rough), rel=0.15)


def test_unreached_experts_and_changed_routes_are_counted():
    model = tiny_model("qwen3_moe", num_hidden_layers=1, num_experts=8)
    model.model.layers[0].self_attn.v_proj.weight.data[:, 0] = 10
    model.model.layers[0].input_layernorm.weight.data[0] = 0
    found = run(model, calibration="ab", dtype="float16")
    attention = [name for name in found.sqnr_db if "self_attn" in name]
    exact, rough = (
        each(IDS, output_router_logits=True).router_logits[0].topk(2).indices.sort().values
        for each in (model, faked(model, attention))
    )
    changed = (exact != rough).any(1).float().mean().item()
    assert changed > 0.1 and found.routing_changes == pytest.approx(changed, abs=0.03)
    short = TOKENIZER("ab", return_tensors="pt").input_ids
    reached = model(short, output_router_logits=True).router_logits[0].topk(2).indices
    idle = [f"model.layers.0.mlp.experts.{n}" for n in range(8) if n not in reached]
    assert found.unreached_experts == idle and f"never reached {len(idle)}" in repr(found)


def test_static_experts_say_that_they_were_not_grouped():
    found = run(tiny_model("mixtral", num_hidden_layers=1), recipe="w8a8-static")
    assert "separate matmuls" in repr(found) and "routed experts" in found.unservable


def test_a_static_shared_expert_cannot_be_served_beside_dynamic_ones():
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    model = tiny_model(
        "qwen2_moe", num_hidden_layers=1, num_experts=2, num_experts_per_tok=1, **sizes
    )
    steps = (
        Step(LayerConfig("w8a8-static"), ("*shared_expert*",)),
        Step(LayerConfig("w8a8-dynamic")),
    )
    assert "beside W8A8_DYNAMIC" in run(model, plan=Plan(steps)).unservable


def test_a_saved_survey_opens_a_layer_with_its_own_numbers(tmp_path):
    model = planted()
    folder = saved(model, tmp_path / "model")
    found = run(folder, recipe="w8a8-static", calibration=TEXT[::-2], smooth=0.5)
    found.save(tmp_path / "survey.json")
    name = "model.layers.1.mlp.down_proj"
    values = as_survey(tmp_path / "survey.json").layer(name)
    x, weight = values.pop("x"), values.pop("weight")
    exact = model.get_submodule(name)(input_of(model, name))
    layer = labkit.prepare(weight, **values)
    assert sqnr_of(exact, layer(x)) == pytest.approx(found.sqnr_db[name], abs=0.05)
    saved(tiny_model(initializer_range=0.2), folder)
    with pytest.raises(labkit.LabError, match="has changed"):
        as_survey(tmp_path / "survey.json").layer(name)


@pytest.mark.parametrize("calls", [40, 10**6], ids=["interrupted", "finished"])
def test_a_loaded_model_is_never_changed(calls, monkeypatch):
    model = tiny_model("qwen3_moe", num_hidden_layers=1).train()
    left, original = [calls], LoadedLinear.__call__
    before, modules = copy.deepcopy(model.state_dict()), list(model.modules())

    def counted(layer, x):
        left[0] -= 1
        if not left[0]:
            raise KeyboardInterrupt
        return original(layer, x)

    monkeypatch.setattr(LoadedLinear, "__call__", counted)
    with pytest.raises(KeyboardInterrupt) if calls == 40 else contextlib.nullcontext():
        run(model, smooth=0.5, kv_cache=True, tokens=16)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert list(model.modules()) == modules and all(module.training for module in modules)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not any(module._forward_hooks or "forward" in vars(module) for module in modules)


@pytest.mark.parametrize("lines", [1, 3000], ids=["one text", "many"])
@pytest.mark.parametrize("length", [6000, 600_000])
def test_calibration_takes_windows_from_all_of_a_long_text(length, lines):
    text, size = "".join(letter * (length // 4) for letter in "abcd"), length // lines
    texts = [text[at : at + size] for at in range(0, length, size)]
    found = run(tiny_model(num_hidden_layers=1), calibration=texts, calibration_tokens=64)
    seen = TOKENIZER.decode([token for ids in found.inputs.calibration for token in ids])
    assert len(seen) == 64 and set(seen) == set("abcd")


def test_a_large_vocabulary_is_scored_in_pieces(found, monkeypatch):
    monkeypatch.setattr("labkit.extras.models.model._LOGITS_AT_ONCE", 10 * 256)
    model, rows = planted(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    pieced = run(model, dtype="float16")
    assert max(rows) == 11 and pieced.kl == pytest.approx(found.kl, rel=1e-4)
    assert pieced.perplexity == pytest.approx(found.perplexity, rel=1e-5)
    assert pieced.estimated_kl == pytest.approx(found.estimated_kl, rel=0.5)


def test_nan_in_the_head_is_blamed_on_the_float_model():
    model = tiny_model(num_hidden_layers=1)
    model.lm_head.weight.data[3, 3] = math.nan
    with pytest.raises(labkit.LabError, match="float model gives NaN"):
        run(model)


def test_a_killed_survey_has_no_temporary_files_to_leave(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model, listed = tiny_model(num_hidden_layers=1), []
    model.lm_head.register_forward_hook(lambda *_: listed.append(list(tmp_path.iterdir())))
    run(model)
    assert listed and not any(listed)


def test_a_dynamic_recipe_is_not_called_asymmetric():
    found = run(tiny_model(num_hidden_layers=1), asymmetric=True)
    assert not found.layer("model.layers.0.mlp.up_proj")["asymmetric"]
    assert "asymmetric" not in repr(labkit.explore("survey", survey=found))


def test_smoothing_takes_magnitudes_but_for_a_weight_behind_another_linear_layer():
    """The exception is iter_smooth's, which takes that weight's maximum with its sign."""
    model = tiny_model(num_hidden_layers=1)
    mlp, names = model.model.layers[0].mlp, "model.layers.0.mlp.{}_proj"
    mlp.gate_proj.weight.data[0] = mlp.down_proj.weight.data[0] = -2
    found = run(model, smooth=0.5)

    def factors(projection):
        layer = found.layer(names.format(projection))
        return (layer["calibration"].abs().amax(0) / layer["weight_peak"]).sqrt()

    x, inner = (input_of(model, names.format(projection)) for projection in ("gate", "down"))
    of_down = (inner.abs().amax(0) / mlp.down_proj.weight.amax(0)).sqrt()
    joint = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight / of_down[:, None]])
    torch.testing.assert_close(factors("down"), of_down)
    torch.testing.assert_close(factors("gate"), (x.abs().amax(0) / joint.abs().amax(0)).sqrt())


def test_a_plan_without_its_calibration_file_is_refused_unless_a_text_is_given(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    plan, data = Plan((Step(LayerConfig("w8a8-dynamic")),), calibration=(TEXT,)).save(
        tmp_path / "p.yaml"
    )
    data.unlink()
    with pytest.raises(labkit.LabError, match=r"were not found.*--calibration"):
        run(model, plan=plan, calibration=None)
    assert run(model, plan=plan).inputs.calibration == IDS.tolist()


def test_version_2_which_no_release_wrote_is_refused(found):
    with pytest.raises(labkit.LabError, match=r"version 2.*again"):
        as_survey(found.to_dict() | {"format_version": 2})


def test_a_large_error_counts_for_less_than_its_square():
    # Tokens' terms (g . e)^2 / 2 of 0.005 and 150 count as 6 ln(1 + term / 6): 0.005 and 19.55.
    small, large = torch.tensor([[0.1], [-0.1]]), torch.tensor([[300**0.5], [300**0.5]])
    assert _nats(small) == pytest.approx(0.005, rel=1e-3)
    assert _nats(large) == pytest.approx(19.55, abs=0.01)
    assert _nats(torch.cat([large, large], 1)) == pytest.approx(39.1, abs=0.01)


def test_a_new_transform_is_surveyed_stored_and_kept_from_the_exporter(monkeypatch, tmp_path):
    class Levelling(LayerTransform):
        keyword, noun, participle, help = "level", "levelling", "levelled", "Level x's channels"
        needs_peaks = True

        def fit(self, x_peak, weight_peak):
            return scale_channels(x_peak)

    monkeypatch.setattr("labkit.quant.transforms.TRANSFORMS", (*TRANSFORMS, Levelling))
    model, name = tiny_model(num_hidden_layers=1), "model.layers.0.mlp.up_proj"
    model.model.layers[0].post_attention_layernorm.weight.data[0] = 100
    found = run(model, level=True, dtype="float16")
    x, weight = input_of(model, name), model.get_submodule(name).weight
    peak = x.abs().amax(0)
    rough = by_row(x / peak) @ by_row(weight * peak).T
    assert found.sqnr_db[name] == pytest.approx(sqnr_of(x @ weight.T, rough), abs=0.1)
    assert "level is not exportable" in repr(found) and found.layer(name)["level"]
    found.save(tmp_path / "survey.json")
    plan = as_survey(tmp_path / "survey.json").inputs.plan
    assert plan.transforms == (Levelling(),)
    with pytest.raises(labkit.LabError, match="level is not exportable"):
        replace(plan, calibration=("a text",)).save(tmp_path / "plan.yaml")


def test_query_heads_that_share_a_value_head_get_the_mean_of_their_factors():
    model, name = tiny_model(num_hidden_layers=1), "model.layers.0.self_attn.o_proj"
    layer, peak = run(model, smooth=0.5).layer(name), input_of(model, name).abs().amax(0)
    own = (peak / model.get_submodule(name).weight.amax(0)).sqrt().reshape(2, 2, 16)
    shared = (peak / layer["weight_peak"]).sqrt().reshape(2, 2, 16)
    torch.testing.assert_close(shared[:, 0], (own[:, 0] + own[:, 1]) / 2)


def test_the_kl_weighs_each_token_by_its_chance_in_the_float_model():
    exact, quantized = (torch.tensor([chances] * 2).log() for chances in ([0.5, 0.5], [0.9, 0.1]))
    score = Score()
    score.add(exact, quantized, torch.tensor([[0, 1]]))
    # 0.5 ln(0.5 / 0.9) + 0.5 ln(0.5 / 0.1). The other way round it is 0.3681.
    assert score.kl == pytest.approx(0.5108, abs=1e-4)
    assert score.perplexity == pytest.approx({"float": 2, "quantized": 10})
