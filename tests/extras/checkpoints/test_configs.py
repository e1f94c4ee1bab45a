"""Other people's JSON: a fault is named by its key, and only a LabError gets out."""

import contextlib
import copy
import json
import random

import pytest
import torch

import labkit
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.dumps import replay_all
from labkit.extras.kernels.simulation import Task, read_tasks
from labkit.extras.models.loading import open_model
from tests.extras.kernels.test_dumps import MATMUL, QUANTIZER, SERVED, layer, write_dump
from tests.support.exports import PER_TOKEN, ascend, compressed, errors, int8_parts, named, write

CONFIG, DESCRIPTION = "config.json", "quant_model_description.json"
LAYER = "model.layers.0.mlp.up_proj"
GROUP = ("quantization_config", "config_groups", "group_0")
DELETE = object()
VALUES = [DELETE, None, True, False, 0, -1, 3, 2**70, 1.5, float("nan"), "", "8", "false", "re:("]
VALUES += ["x" * 300, [], [None], ["a"], [0, 2**62, 4], [[1]], {}, {"a": 1}]


def changed(document, path, value):
    document = parent = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    if value is DELETE:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return document


def change(file, path, value):
    file.write_text(json.dumps(changed(json.loads(file.read_text()), path, value)))


def paths(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (key,)
            yield from ((key, *rest) for rest in paths(node[key]))


def mutations(file, count):
    """Rewrites the file, each time with one value replaced or deleted."""
    good, seeded = json.loads(file.read_text()), random.Random(0)
    every = [(path, value) for path in paths(good) for value in VALUES]
    for path, value in seeded.sample(every, min(count, len(every))):
        file.write_text(json.dumps(changed(good, path, value)))
        yield path, value


def tagged(folder):
    nested = {"num_hidden_layers": 1, "num_nextn_predict_layers": 0, "dtype": "bfloat16"}
    config = {"tie_word_embeddings": False, "text_config": nested}
    settings = {"kv_cache_type": None, "fa_quant_type": "", "metadata": {"any": ["thing"]}}
    return ascend(folder, {LAYER: ("W8A8_DYNAMIC", int8_parts())}, config, settings)


def grouped(folder):
    weights = {"group_size": None, "actorder": None}
    return compressed(folder, named(LAYER, int8_parts()), weights, PER_TOKEN, ignore=["re:head"])


def blocks(folder):
    weight = torch.ones(16, 32).to(torch.float8_e4m3fn)
    tensors = named(LAYER, {"weight": weight, "weight_scale_inv": torch.ones(1, 1)})
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return write(folder, tensors, {"model_type": "", "quantization_config": declared})


@pytest.mark.parametrize(
    ("make", "file", "path", "value"),
    [
        (tagged, CONFIG, ("text_config", "num_hidden_layers"), True),
        (tagged, CONFIG, ("tie_word_embeddings",), "false"),
        (tagged, CONFIG, ("model_type",), ["llama"]),
        (tagged, CONFIG, ("dtype",), 16),
        (tagged, DESCRIPTION, (f"{LAYER}.weight",), None),
        (tagged, DESCRIPTION, ("kv_cache_type",), ["C8"]),
        (blocks, CONFIG, ("quantization_config", "weight_block_size"), 128),
    ],
)
def test_a_wrong_type_is_a_finding_that_names_its_key(tmp_path, make, file, path, value):
    change(make(tmp_path) / file, path, value)
    (error,) = errors(tmp_path)
    assert error.layer == file and ".".join(path) in error.message
    with pytest.raises(LabError, match=".".join(path)):
        labkit.open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"), [("num_bits", True), ("num_bits", {"p": 4}), ("dynamic", "sometimes")]
)
def test_a_fault_in_a_config_group_names_its_key(tmp_path, key, value):
    change(grouped(tmp_path) / CONFIG, (*GROUP, "weights", key), value)
    with pytest.raises(LabError, match=f"config_groups.group_0.weights.{key}"):
        labkit.audit(tmp_path)


def test_false_in_quotes_does_not_make_activations_dynamic(tmp_path):
    compressed(tmp_path, named(LAYER, int8_parts()), inputs={"dynamic": "false"})
    assert labkit.open_checkpoint(tmp_path).layers == {LAYER: "W8A8 static"}


def test_a_copy_of_the_description_is_not_read_in_its_place(tmp_path):
    (tagged(tmp_path) / "quant_model_description (1).json").write_text("{}")
    assert labkit.open_checkpoint(tmp_path).layers == {LAYER: "W8A8_DYNAMIC"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": ["llama"]}, "at model_type"),
        ({"text_config": {"quantization_config": {"quant_method": "gptq"}}}, "already quantized"),
    ],
)
def test_a_float_models_config_is_checked_too(tmp_path, config, words):
    with pytest.raises(LabError, match=words):
        open_model(write(tmp_path, {}, config))


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("input_args", 0, "shape", 1), False, "input_args.0 has a fault at shape.1"),
        (("output", 1, "data_name"), 7, "output.1 has a fault at data_name"),
        (("input_kwargs", "dst_type"), {"type": "int", "value": True}, "dst_type has a fault"),
        (("input_kwargs",), [], "at input_kwargs"),
        ((), "text", "at its top level"),
    ],
)
def test_a_bad_entry_names_its_key_and_stops_no_other(tmp_path, path, value, words):
    change(write_dump(tmp_path, layer()), ("data", QUANTIZER, *path), value)
    report = replay_all(tmp_path, None)
    assert words in report.skipped[QUANTIZER] and report.replayed[MATMUL].matches


def test_a_trace_gives_the_tasks_of_the_ai_cores_or_names_its_fault(tmp_path):
    events = [{"name": "process_name", "ph": "M"}]
    for tid, core in enumerate(["AIC_0", "Fake Core"]):
        events.append({"ph": "X", "tid": tid, "ts": 1, "dur": 2.5})
        events.append({"name": "thread_name", "ph": "M", "tid": tid, "args": {"name": core}})
    file = tmp_path / "trace.json"
    file.write_text(json.dumps({"traceEvents": events}))
    assert read_tasks(file) == [Task("AIC_0", 1, 2.5)]
    change(file, ("traceEvents", 1, "tid"), 9)
    with pytest.raises(LabError, match="tid 9"):
        read_tasks(file)
    change(file, ("traceEvents", 1, "dur"), DELETE)
    with pytest.raises(LabError, match=r"traceEvents\.1 .* at dur"):
        read_tasks(file)


@pytest.mark.parametrize(
    ("make", "file"), [(tagged, CONFIG), (tagged, DESCRIPTION), (grouped, CONFIG), (blocks, CONFIG)]
)
def test_fuzzed_checkpoints_raise_only_lab_errors(tmp_path, make, file):
    outcomes = set()
    for _ in mutations(make(tmp_path) / file, 60):
        ran = False
        with contextlib.suppress(LabError):
            str(labkit.audit(tmp_path))
            ran = labkit.open_checkpoint(tmp_path).layer(LAYER)(torch.ones(32)).shape == (16,)
        outcomes.add(ran)
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["mxfp4", "experts", "to int4"])
def test_a_fuzzed_entry_stops_no_other(tmp_path, name):
    key, args, options, y, chip = SERVED[name]
    calls = {key: (args, options, [y]), QUANTIZER: layer()[QUANTIZER]}
    for path, value in mutations(write_dump(tmp_path, calls), 60):
        report = replay_all(tmp_path, chip)
        if path[:2] == ("data", key):
            assert report.replayed[QUANTIZER].matches, (path, value)
