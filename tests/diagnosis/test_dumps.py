"""Replay of small dumps, written here in the layout that msprobe gives them."""

import json

import pytest
import torch

from labkit.cli import main

QUANTIZER = "NPU.npu_dynamic_quant.0.forward"
MATMUL = "NPU.npu_quant_matmul.0.forward"


def write_dump(root, calls, task="tensor", step=0):
    """`calls` maps each entry's key to its (args, kwargs, outputs). Returns the dump.json."""
    folder = root / f"step{step}" / "proc1"
    (folder / "dump_tensor_data").mkdir(parents=True)

    def record(name, value):
        if isinstance(value, torch.dtype):
            return {"type": "torch.dtype", "value": str(value)}
        if not isinstance(value, torch.Tensor):
            return value
        entry = {"type": "torch.Tensor", "dtype": str(value.dtype), "shape": list(value.shape)}
        if task == "tensor":
            entry["data_name"] = f"{name}.pt"
            torch.save(value.contiguous(), folder / "dump_tensor_data" / f"{name}.pt")
        return entry

    data = {}
    for key, (args, kwargs, outputs) in calls.items():
        data[key] = {
            "input_args": [record(f"{key}.input.{i}", arg) for i, arg in enumerate(args)],
            "input_kwargs": {k: record(f"{key}.kwargs.{k}", arg) for k, arg in kwargs.items()},
            "output": [record(f"{key}.output.{i}", out) for i, out in enumerate(outputs)],
        }
    head = {"task": task, "level": "mix", "framework": "pytorch", "dump_data_dir": "/elsewhere"}
    (folder / "dump.json").write_text(json.dumps(head | {"data": data}, indent=1))
    return folder / "dump.json"


def layer(codes=(127, 0, 2, -2), error=0):
    """A W8A8 layer's calls on one token, whose peak of 127 makes its scale 1."""
    x, token = torch.tensor([[127, 0.5, 1.5, -2.5]]).bfloat16(), torch.ones(1)
    codes = torch.tensor([codes], dtype=torch.int8)
    weight = torch.tensor([[1, 0], [2, 1], [0, 3], [4, -1]], dtype=torch.int8)
    scale = torch.tensor([0.5, 0.25]).bfloat16()
    y = (codes.float() @ weight.float() * scale + error).bfloat16()
    options = {"pertoken_scale": token, "bias": None, "output_dtype": torch.bfloat16}
    return {
        QUANTIZER: ([x], {"dst_type": {}}, [codes, token]),  # msprobe writes {} for this dtype
        MATMUL: ([codes, weight, scale], options, [y]),
        "Module.quant_proj.Linear.forward.0": ([x], {}, [y]),
    }


def report(path, capsys, *options):
    code = main(["diagnose", str(path), "--json", *options])
    return code, json.loads(capsys.readouterr().out)


def verdicts(found):
    return [(row["name"], row["matches"]) for row in found["replayed"]]


def test_a_right_dump_matches(tmp_path, capsys):
    write_dump(tmp_path, layer())
    code, found = report(tmp_path, capsys)
    assert (code, found["matches"], found["skipped"], found["notes"]) == (0, True, [], [])
    assert verdicts(found) == [(QUANTIZER, True), (MATMUL, True)]


def test_the_operator_that_departs_is_reported_and_not_the_one_that_it_feeds(tmp_path, capsys):
    file = write_dump(tmp_path, layer(codes=(127, 1, 2, -3)))
    code, found = report(file, capsys, "--save", str(tmp_path / "case"))
    assert (code, found["first_departure"], found["causes"][0]) == (1, QUANTIZER, "tie-rule")
    assert verdicts(found) == [(QUANTIZER, False), (MATMUL, True)]
    assert report(tmp_path / "case", capsys)[1]["causes"][0] == "tie-rule"


def test_steps_are_replayed_in_numeric_order(tmp_path, capsys):
    for step in (2, 10):
        write_dump(tmp_path, layer(error=7), step=step)
    assert report(tmp_path, capsys)[1]["first_departure"] == f"step2/proc1/{MATMUL}"


@pytest.mark.parametrize(
    ("task", "note"), [("tensor", "No quantized operator"), ("statistics", "statistics only")]
)
def test_dumps_with_nothing_to_replay_say_why(tmp_path, capsys, task, note):
    x = torch.ones(2, 2)
    write_dump(tmp_path, {"Functional.linear.0.forward": ([x, x, None], {}, [2 * x])}, task)
    code, found = report(tmp_path, capsys)
    assert (code, found["matches"]) == (0, None) and note in " ".join(found["notes"])


def test_a_missing_weight_is_reported(tmp_path, capsys):
    file = write_dump(tmp_path, layer())
    (file.parent / "dump_tensor_data" / f"{MATMUL}.input.1.pt").unlink()
    (skipped,) = report(tmp_path, capsys)[1]["skipped"]
    assert skipped["name"] == MATMUL and "[4, 2] tensor is missing" in skipped["reason"]


def test_a_dump_cut_short_gives_what_it_has(tmp_path, capsys):
    file = write_dump(tmp_path, layer())
    text = file.read_text()
    file.write_text(text[: text.index("pertoken_scale")])
    found = report(tmp_path, capsys)[1]
    assert verdicts(found) == [(QUANTIZER, True)] and "cut short after 1" in found["notes"][0]
