"""Faults planted in checkpoints of a few layers, and how the report shows them."""

import json

import pytest
import torch
from safetensors.torch import save_file

import labkit
from labkit.cli import main
from labkit.files.readers import safetensors
from tests.support.exports import (
    PER_TOKEN,
    ascend,
    compressed,
    errors,
    int8_parts,
    named,
    write,
)

NAN, FP8, HALF = float("nan"), torch.float8_e4m3fn, {"dtype": "float16"}
K_PROJ, EXPERT = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.experts.0.up_proj"
DYNAMIC, FLOAT = ("W8A8_DYNAMIC", int8_parts()), ("FLOAT", {"weight": torch.ones(16, 32)})
C8 = {"kv_cache_type": "C8"}


def full(value, *shape):
    return torch.full(shape or (16, 1), float(value))


def static(**changes):
    return {
        "weight": torch.ones(16, 32).char(),
        "input_scale": torch.ones(1),
        "input_offset": torch.zeros(1),
        "deq_scale": torch.ones(16),
        "quant_bias": torch.zeros(16).int(),
    } | changes


def w8a16(**changes):
    parts = int8_parts(**changes)
    return {"weight_offset": torch.zeros_like(parts["weight_scale"])} | parts


def w4a8(**changes):
    """Each byte 0x11 holds two codes of 1, so 8 times a row's sum is 256."""
    return int8_parts(weight=full(0x11, 8, 32).char(), **changes)


def cached(value, size=16):
    return int8_parts(kv_cache_scale=full(value, size))


WORDS = torch.ones(16).view(torch.int32).long()
MX_NAN = {"weight": full(NAN, 16, 32).to(FP8), "weight_scale": full(127).byte()}
# layer, tag, tensors, config, settings in the description, and words of the one error
FAULTS = [
    ("p", "W8A16", w8a16(bias=torch.ones(16)), {}, {}, "bias is bfloat16"),
    ("p", "W8A16", w8a16(weight_scale=full(1, 16, 2)), {}, {}, "per channel"),
    ("p", "W8A16", w8a16(weight_offset=full(3)), {}, {}, "the operator adds it"),
    ("p", "W8A16", w8a16(weight_scale=full(1e6)), HALF, {}, "overflows float16"),
    ("p", "W8A16", w8a16(weight_scale=full(1e-9)), HALF, {}, "too small for float16"),
    ("p", "W8A8_DYNAMIC", int8_parts(), HALF, {}, "cannot be served"),
    ("p", "W8A8_DYNAMIC", int8_parts(weight_offset=full(3)), {}, {}, "ignores"),
    ("p", "W8A8_DYNAMIC", int8_parts(weight_scale=full(0)), {}, {}, "16 zero value"),
    ("p", "W8A8_DYNAMIC", int8_parts(input_scale=torch.ones(1)), {}, {}, "Nothing uses"),
    ("p", "W8A8_DYNAMC", int8_parts(), {}, {}, "nearest is W8A8_DYNAMIC"),
    ("p", "W8A8_MIX", static(), HALF, {}, "loads it as int64"),
    ("p", "W8A8", static(deq_scale=WORDS), {"dtype": "float32"}, {}, "Serve in float16"),
    ("p", "W8A8", static(), HALF, {}, "loads it as int64"),
    ("p", "W8A8", static(deq_scale=torch.ones(15)), {}, {}, "should hold 16"),
    ("p", "W8A8", static(quant_bias=full(9, 16).int()), {}, {}, "quant_bias is wrong"),
    ("p", "W8A8", static(), {}, {"p.bias": "FLOAT"}, "no shard holds it"),
    ("p", "W4A4_DYNAMIC", int8_parts(weight=full(8, 16, 32).char()), {}, {}, "span 8..8"),
    ("p", "W8A8_MXFP8", MX_NAN, {}, {}, "NaN"),
    ("p", "FLOAT", {"weight": torch.ones(4, 4).char()}, {}, {}, "codes would load as values"),
    ("model.norm", "FLOAT", {"weight": torch.tensor([1, NAN])}, {}, {}, "NaN"),
    ("lm_head", "FLOAT", {"weight": full(1e6)}, HALF, {}, "overflows float16"),
    (K_PROJ, "W8A8_DYNAMIC", cached(0), {}, C8, "kv_cache_scale has 16 zero"),
    (K_PROJ, "W8A8_DYNAMIC", cached(NAN), {}, C8, "is nan"),
    (K_PROJ, "W8A8_DYNAMIC", cached(1), {}, {}, "no kv_cache_type"),
    (K_PROJ, "W8A8_DYNAMIC", cached(1, 5), {}, C8, "5 values, for 16 channels"),
    ("attn.fa_k", "FAKQuant", {"scale": full(NAN)}, {}, {"fa_quant_type": "FAKQuant"}, "is nan"),
    ("attn.fa_k", "FAKQuant", {"scale": full(1)}, {}, {}, "no fa_quant_type"),
    (EXPERT, "W4A8_DYNAMIC", w4a8(), {}, {}, "lacks scale_bias"),
    (EXPERT, "W4A8_DYNAMIC", w4a8(scale_bias=full(32)), {}, {}, "not 8 times"),
    (EXPERT, "W4A8_DYNAMIC", w4a8(scale_bias=full(NAN)), {}, {}, "scale_bias holds NaN"),
    (EXPERT, "W8A8_DYNAMIC", int8_parts(weight_scale=full(1, 16, 2)), {}, {}, "per channel"),
    (EXPERT, "W8A8", static(), {}, {}, "no W8A8 method for routed experts"),
]


@pytest.mark.parametrize(("layer", "tag", "parts", "config", "settings", "words"), FAULTS)
def test_a_fault_gives_one_error_that_names_it(
    tmp_path, layer, tag, parts, config, settings, words
):
    (error,) = errors(ascend(tmp_path, {layer: (tag, parts)}, config, settings))
    assert error.layer == layer and words in error.message


@pytest.mark.parametrize(
    "config", [{"dtype": "float32"}, {"dtype": "bfloat16", "text_config": HALF}]
)
def test_sound_layers_give_no_finding(tmp_path, config):
    layers = {
        K_PROJ: ("W8A8_DYNAMIC", cached(0.1)),
        EXPERT: ("W4A8_DYNAMIC", w4a8(scale_bias=full(256))),
        "p": ("W8A8", static()),
    }
    report = labkit.audit(ascend(tmp_path, layers, config, C8))
    assert report == []


@pytest.mark.parametrize(
    ("tag", "dtype", "words"),
    [("W8A16", "float16", "no W8A16 method"), ("W8A8_DYNAMIC", None, "310P has no bfloat16")],
)
def test_what_310p_lacks_is_an_error(tmp_path, tag, dtype, words):
    folder = ascend(tmp_path, {"p": (tag, w8a16())})
    assert errors(folder, dtype=dtype) == []
    assert [words in error.message for error in errors(folder, chip="310P", dtype=dtype)] == [True]


@pytest.mark.parametrize(
    "pair",
    [
        ("q_proj", "k_proj"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("w1", "w3"),
        ("experts.0.up_proj", "experts.1.down_proj"),
    ],
)
def test_fused_layers_must_share_a_tag(tmp_path, pair):
    folder = ascend(tmp_path, {f"m.{pair[0]}": DYNAMIC, f"m.{pair[1]}": FLOAT})
    assert ["mixed tags" in error.message for error in errors(folder)] == [True]


def test_shared_experts_must_suit_the_routed_ones(tmp_path):
    shared = "model.layers.0.mlp.shared_experts.up_proj"
    (error,) = errors(ascend(tmp_path, {EXPERT: DYNAMIC, shared: ("W8A8", static())}))
    assert error.layer == shared and "beside W8A8_DYNAMIC" in error.message


@pytest.mark.parametrize("target", ["Linear", "MoE"])
def test_a_float_router_need_not_be_ignored(tmp_path, target):
    tensors = named(EXPERT, int8_parts()) | {"model.layers.0.mlp.gate.weight": torch.ones(4, 32)}
    folder = compressed(tmp_path, tensors, {}, PER_TOKEN, [target])
    assert labkit.open_checkpoint(folder).layers == {EXPERT: "W8A8 dynamic"}
    assert labkit.audit(folder) == []


def test_any_other_float_layer_must_be_ignored(tmp_path):
    tensors = {f"{K_PROJ}.weight": torch.ones(4, 32)}
    assert "lacks weight_scale" in errors(compressed(tmp_path, tensors, {}, PER_TOKEN))[0].message
    assert errors(compressed(tmp_path, tensors, {}, PER_TOKEN, ignore=["re:.*k_proj"])) == []


def test_tags_are_read_from_the_config_or_beside_any_shard(tmp_path):
    tensors = named("p", int8_parts())
    tags = dict.fromkeys(tensors, "W8A8_DYNAMIC")
    inside = write(tmp_path / "inside", tensors, {"quantization_config": tags})
    beside = write(tmp_path / "beside", tensors, {})
    (beside / "quant_model_description.json").write_text(json.dumps(tags))
    for folder in (inside, beside):
        assert labkit.open_checkpoint(folder).layers == {"p": "W8A8_DYNAMIC"}
        assert labkit.audit(folder) == []


def test_what_is_not_read_is_named(tmp_path):
    for method in ("gptq", "awq"):
        with pytest.raises(labkit.LabError, match=f"{method}, which labkit does not read"):
            labkit.audit(write(tmp_path, {}, {"quantization_config": {"quant_method": method}}))
    with pytest.raises(labkit.LabError, match="table by layer, which labkit does not read"):
        labkit.audit(compressed(tmp_path, {}, {"num_bits": {"q_proj": 8}}))
    report = labkit.audit(ascend(tmp_path, {"p": ("W4A4_FLATQUANT_DYNAMIC", int8_parts())}))
    assert [finding.severity for finding in report] == ["warning"]
    assert "1 W4A4_FLATQUANT_DYNAMIC layer(s), not decoded" in " ".join(report.not_checked)


def test_a_shared_fault_is_shown_once_and_kept_for_each_layer(tmp_path, capsys):
    layers = {f"<b>{n}": ("W8A16", w8a16(weight_scale=full(-1 - n))) for n in range(3)}
    folder = ascend(tmp_path, layers)
    html = labkit.audit(folder)._repr_html_()
    assert html.count("Calibrate again") == 1 and ">3</td>" in html and "&lt;b&gt;0" in html
    assert main(["audit", str(folder)]) == 1
    text = capsys.readouterr().out
    assert text.count("Calibrate again") == 1 and "<b>0, <b>1, <b>2: " in text
    assert "no model_type" in text.partition("Not checked:")[2]
    assert main(["audit", str(folder), "--json"]) == 1
    document = json.loads(capsys.readouterr().out)
    assert [finding["layer"] for finding in document["findings"]] == list(layers)
    assert "the values of 9 tensor(s), for bfloat16" in document["checked"]


def test_a_missing_shard_is_an_error_that_spares_the_other_layers(tmp_path):
    folder = ascend(tmp_path / "模型", {"p": DYNAMIC})
    (folder / "quant_model_weights.safetensors").rename(folder / "first.safetensors")
    shards = dict.fromkeys(named("p", int8_parts()), "first.safetensors")
    index = {"weight_map": shards | {"lm_head.weight": "lost.safetensors"}}
    (folder / "quant_model_weights.safetensors.index.json").write_text(json.dumps(index))
    assert [error.layer for error in errors(folder)] == ["lost.safetensors"]
    assert labkit.open_checkpoint(folder).layer("p").shape == (16, 32)


def test_a_single_file_wins_over_a_stale_index_and_its_shards(tmp_path):
    compressed(tmp_path, named("p", int8_parts(weight_scale=full(2))), {}, PER_TOKEN)
    stale = named("p", int8_parts(weight_scale=full(0)))
    save_file(stale, tmp_path / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(stale, "model-00001-of-00001.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert labkit.open_checkpoint(tmp_path).layer("p").tensors["weight_scale"][0] == 2
    (finding,) = labkit.audit(tmp_path)
    assert (finding.effect, finding.layer) == ("numbers", "model.safetensors.index.json")


def test_layers_that_need_different_chips_are_an_error(tmp_path):
    layers = {"sparse": ("W8A8S", static(deq_scale=WORDS)), "plain": ("W8A16", w8a16())}
    for name, layer in layers.items():
        assert errors(ascend(tmp_path / name, {name: layer}, HALF)) == []
    (error,) = errors(ascend(tmp_path / "both", layers, HALF))
    assert "No chip serves" in error.message and "A2, and others 310P" in error.message


def test_the_report_says_why_the_hosts_npu_did_not_choose_the_chip(tmp_path, monkeypatch):
    def broken():
        raise labkit.LabError("libhccl.so is missing")

    monkeypatch.setattr("labkit.ascend.backends.NpuBackend", broken)
    assert "libhccl.so is missing" in repr(labkit.audit(ascend(tmp_path, {"p": DYNAMIC})))


def test_different_bad_scales_each_get_a_line(tmp_path):
    values = {"first": 0, "second": NAN, "third": -1}
    layers = {name: ("W8A16", w8a16(weight_scale=full(v))) for name, v in values.items()}
    text = repr(labkit.audit(ascend(tmp_path, layers)))
    for name, kind in zip(values, ("zero", "NaN", "negative"), strict=True):
        assert f"error (wrong numbers): {name}: weight_scale has 16 {kind} value(s)" in text


@pytest.mark.parametrize(
    ("file", "content"),
    [("config.json", '{"dtype": 5}'), ("quant_model_weights.safetensors", "cut")],
)
def test_a_report_names_files_without_their_folders(tmp_path, file, content):
    folder = ascend(tmp_path / "private", {"p": DYNAMIC})
    (folder / file).write_text(content)
    report = labkit.audit(folder)
    assert file in report.errors[0].message and "private" not in json.dumps(report.to_dict())


def test_a_shard_is_not_opened_for_each_tensor_and_a_layer_is_read_alone(tmp_path, monkeypatch):
    folder = ascend(tmp_path, {"p10": DYNAMIC, "p9": DYNAMIC})
    opened, read, safe_open, view = [], [], safetensors.safe_open, safetensors.Shards.view
    monkeypatch.setattr(safetensors, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    monkeypatch.setattr(safetensors.Shards, "view", lambda s, e: read.append(e.name) or view(s, e))
    labkit.audit(folder)
    assert (len(opened), len(read)) == (2, 4)  # once for the header, and once for the data
    read.clear()
    checkpoint = labkit.open_checkpoint(folder)
    assert list(checkpoint.layers) == ["p9", "p10"] and read == []
    checkpoint.layer("p9")
    assert sorted(read) == ["p9.weight", "p9.weight_scale"]


def test_the_explorer_first_says_that_a_layer_cannot_be_served(tmp_path):
    folder = ascend(tmp_path, {"p": ("W8A16", w8a16(bias=torch.ones(16)))})
    result = labkit.explore("checkpoint", folder=folder)._view.compute()
    assert result.summary.startswith("vllm-ascend could not serve this layer")
    assert "bias is bfloat16" in result.summary and result.sqnr_db > 40


@pytest.mark.parametrize("stored", [-(2**20), -(2**31)])  # with the second, the sums wrap round
def test_the_explorer_blames_a_wrong_quant_bias(tmp_path, stored):
    parts = static(bias=torch.zeros(16), quant_bias=full(stored, 16).int())
    folder = ascend(tmp_path, {"p": ("W8A8", parts)})
    explorer = labkit.explore("checkpoint", folder=folder, x=-torch.ones(4, 32))
    assert explorer.numbers["largest_cause"] == "quant_bias"


@pytest.mark.parametrize(
    ("dtype", "term"), [("bfloat16", "16-bit reciprocal"), ("float16", "19-bit scale")]
)
def test_the_explorer_names_what_serving_changes(tmp_path, dtype, term):
    folder, layer = labkit.example_checkpoint(tmp_path, dtype), "model.layers.15.self_attn.q_proj"
    causes = labkit.explore("checkpoint", folder=folder, layer=layer)._view.compute().causes
    assert causes.percent_of_output[causes.cause.index(term)] > 0
