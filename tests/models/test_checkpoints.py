"""The vendors' sample exports, and faults planted in the example checkpoint."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import labkit
from labkit.cli import main
from labkit.data.readers.safetensors import Entry
from tests.support.needs import reference

Q, DOWN, OUT = (
    "model.layers.15.self_attn.q_proj",
    "model.layers.11.mlp.down_proj",
    "model.layers.5.self_attn.o_proj",
)
SAMPLE_LAYER, OVERFLOW = "model.layers.0.self_attn.q_proj", "ascendv1_w8a8_fp16_bias_overflow"
# The expected key, and the relative L2 distance allowed: static exports round their deq_scale.
SAMPLES = {
    "ascendv1_w8a8_fp16": ("output_float32", 5e-4),
    "ascendv1_w8a8_fp16_bias": ("output_float32", 5e-4),
    OVERFLOW: ("output_float32", 5e-4),
    "ascendv1_w8a8_bf16_down_float": ("output_float32", 4e-3),
    "ascendv1_w8a8_dynamic_bf16": ("output_per_token_float32", 1e-6),
    "ascendv1_w4a8_dynamic_bf16": ("output_per_token_float32", 1e-6),
    "ascendv1_w8a16_fp16": ("output_float32", 1e-6),
    "ascendv1_w8a16_fp32_bias_asym": ("output_float32", 1e-6),
    "ascendv1_w8a16_fp32_bias_asym_group": ("output_float32", 1e-6),
    "ascendv1_w8a8_mxfp8_bf16": ("output_float32", 1e-6),
    "compressed_tensors_msmodelslim_static_bf16": ("output_float32", 1e-6),
    "compressed_tensors_w8a8_bf16": ("output", 1e-2),  # computed in bfloat16
}


def errors(folder, **options):
    return [finding for finding in labkit.audit(folder, **options) if finding.severity == "error"]


def test_the_table_covers_every_sample():
    assert {
        file.parent.name for file in reference("samples").glob("*/expected.safetensors")
    } == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_reproduce_their_exporters_output_and_only_the_faulty_one_fails(name):
    folder, (key, allowed) = reference(f"samples/{name}"), SAMPLES[name]
    expected, first = load_file(folder / "expected.safetensors"), int(name == OVERFLOW)
    layer = labkit.open_checkpoint(folder).layer(SAMPLE_LAYER)
    y, theirs = layer(expected["input"].float())[:, first:], expected[key].float()[:, first:]
    assert (y - theirs).norm() < allowed * theirs.norm()
    assert [(e.layer, "overflowed" in e.message) for e in errors(folder)] == [
        (SAMPLE_LAYER, True)
    ] * first
    numbers = labkit.explore("checkpoint", folder=folder, layer=SAMPLE_LAYER).numbers
    assert (numbers["largest_cause"] == "offset's sign") == ("asym" in name)
    assert numbers["sqnr_db"] > 25 or "asym" in name or name == OVERFLOW


@pytest.fixture
def edit(tmp_path):
    """edit(tensors, tags, config) changes the example; None removes a key."""
    folder = labkit.example_checkpoint(tmp_path / "模型")

    def change(tensors=(), tags=(), config=()):
        file = folder / "quant_model_weights.safetensors"
        stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
        stored |= {name: make(stored.get(name)) for name, make in dict(tensors).items()}
        save_file({name: tensor for name, tensor in stored.items() if tensor is not None}, file)
        for name, new in (("quant_model_description.json", tags), ("config.json", config)):
            merged = json.loads((folder / name).read_text()) | dict(new)
            (folder / name).write_text(
                json.dumps({k: v for k, v in merged.items() if v is not None})
            )
        return folder

    return change


K = Q.replace("q_proj", "k_proj")


@pytest.mark.parametrize(
    ("changes", "layer", "cause"),
    [
        ({"tags": {f"{DOWN}.weight": None}}, DOWN, "does not list it"),
        (
            {"tensors": {f"{DOWN}.input_scale": lambda _: torch.ones(1)}},
            DOWN,
            "Nothing uses its input_scale",
        ),
        ({"tensors": {f"{Q}.deq_scale": lambda _: None}}, Q, "no shard holds it"),
        ({"tensors": {f"{Q}.deq_scale": lambda t: t[:-1]}}, Q, "should hold 576"),
        ({"tensors": {f"{Q}.input_scale": torch.zeros_like}}, Q, "zero, negative or non-finite"),
        (
            {"tensors": {f"{DOWN}.weight_scale": lambda t: t / 0}},
            DOWN,
            "zero, negative or non-finite",
        ),
        ({"tensors": {f"{Q}.quant_bias": lambda t: t + 9}}, Q, "quant_bias is wrong"),
        ({"config": {"dtype": "float16"}}, Q, "serving in float16 loads it as int64"),
        ({"config": {"hidden_size": 576, "intermediate_size": 1024}}, DOWN, "implies [576, 1024]"),
        (
            {
                "tensors": {f"{K}.weight": lambda _: torch.ones(4, 4)},
                "tags": {f"{K}.weight": "FLOAT"},
            },
            K,
            "mixed tags",
        ),
    ],
)
def test_planted_faults_name_the_layer_and_the_cause(edit, changes, layer, cause):
    assert errors(edit()) == []
    assert [cause in e.message for e in errors(edit(**changes)) if e.layer == layer] == [True]


def test_what_a_chip_refuses_is_an_error(edit):
    assert "310P has no bfloat16" in {e.layer: e.message for e in errors(edit(), chip="310P")}[DOWN]


def test_a_missing_shard_exits_with_1_and_spares_the_other_layers(edit, capsys):
    folder = edit()
    shards = dict.fromkeys(
        load_file(folder / "quant_model_weights.safetensors"), "quant_model_weights.safetensors"
    )
    index = {"weight_map": shards | {"lm_head.weight": "lost.safetensors"}}
    (folder / "quant_model_weights.safetensors.index.json").write_text(json.dumps(index))
    assert main(["audit", str(folder), "--json"]) == 1
    first = json.loads(capsys.readouterr().out)["findings"][0]
    assert (first["severity"], first["layer"]) == ("error", "lost.safetensors")
    assert labkit.open_checkpoint(folder).layer(Q).shape == (576, 576)


def test_only_the_layer_asked_for_is_read(edit, monkeypatch):
    folder, read, load = edit(), [], Entry.load
    monkeypatch.setattr(
        Entry, "load", lambda entry: read.append(Path(entry.name).stem) or load(entry)
    )
    checkpoint = labkit.open_checkpoint(folder)
    assert list(checkpoint.layers) == [OUT, DOWN, Q] and read == []
    checkpoint.layer(DOWN)
    assert set(read) == {DOWN}


def test_int4_is_packed_along_n(edit):
    tensors = {
        "p.weight": lambda _: torch.tensor([[-127, 126]]).char(),
        "p.weight_scale": lambda _: torch.ones(2, 1),
    }
    layer = labkit.open_checkpoint(edit(tensors, dict.fromkeys(tensors, "W4A8_DYNAMIC"))).layer("p")
    assert layer(torch.eye(2) * 127).T.div(127).tolist() == [[1, -2], [-8, 7]]


def test_the_server_adds_the_offset_that_the_file_subtracts(edit):
    values = {
        "weight": torch.tensor([[10]]).char(),
        "weight_scale": torch.ones(1, 1),
        "weight_offset": torch.full((1, 1), 3.0),
    }
    tensors = {f"p.{part}": lambda _, t=tensor: t for part, tensor in values.items()}
    layer = labkit.open_checkpoint(edit(tensors, dict.fromkeys(tensors, "W8A16"))).layer("p")
    assert (layer([[1.0]]).item(), layer.served([[1.0]], chip="A2").item()) == (7, 13)


@pytest.mark.parametrize(
    ("dtype", "term"), [("bfloat16", "16-bit reciprocal"), ("float16", "19-bit scale")]
)
def test_the_explorer_names_what_serving_changes(tmp_path, dtype, term):
    explorer = labkit.explore(
        "checkpoint", folder=labkit.example_checkpoint(tmp_path, dtype), layer=Q
    )
    causes = explorer._view.compute().causes
    assert causes.percent_of_output[causes.cause.index(term)] > 0
