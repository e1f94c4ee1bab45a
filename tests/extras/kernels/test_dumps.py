"""Replay of small dumps, written here in the layout that msprobe gives them."""

import json

import pytest
import torch

import labkit
from labkit.cli import main
from labkit.extras.kernels.diagnosis.dumps import read_json_start

QUANTIZER = "NPU.npu_dynamic_quant.0.forward"
GROUPED = "NPU.npu_grouped_matmul.0.forward"
MATMUL = "NPU.npu_quant_matmul.0.forward"


def write_dump(root, calls, task="tensor", step=0):
    """`calls` maps each entry's key to its (args, kwargs, outputs). Returns the dump.json."""
    folder = root / f"step{step}" / "proc1"
    (folder / "dump_tensor_data").mkdir(parents=True)

    def record(name, value):
        """As pytorch_processor.py of msprobe 26.2.0 does."""
        if name.endswith((".dtype", ".output_dtype")):
            return {"type": "torch.dtype", "value": str(value)}
        if isinstance(value, list):
            return [record(f"{name}.{i}", item) for i, item in enumerate(value)]
        if isinstance(value, torch.dtype):
            return {}
        if not isinstance(value, torch.Tensor):
            return None if value is None else {"type": type(value).__name__, "value": value}
        entry = {"type": "torch.Tensor", "dtype": str(value.dtype), "shape": list(value.shape)}
        is_nz, is_fp8 = hasattr(value, "nz"), value.dtype == torch.float8_e4m3fn
        entry["Max"] = None if is_nz or is_fp8 else value.max().item()
        if task == "tensor":
            entry["data_name"] = f"{name}.pt"
        if task == "tensor" and not is_nz:
            saved = value if is_fp8 else value.contiguous()
            torch.save(saved, folder / "dump_tensor_data" / f"{name}.pt")
        return entry

    data = {}
    for key, (args, kwargs, outputs) in calls.items():
        data[key] = {
            "input_args": record(f"{key}.input", args),
            "input_kwargs": {k: record(f"{key}.kwargs.{k}", arg) for k, arg in kwargs.items()},
            "output": record(f"{key}.output", outputs),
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
        QUANTIZER: ([x], {"dst_type": torch.int8}, [codes, token]),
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
    assert (code, found["matches"]) == (1, None) and note in " ".join(found["notes"])


def test_a_missing_weight_is_reported(tmp_path, capsys):
    file = write_dump(tmp_path, layer())
    (file.parent / "dump_tensor_data" / f"{MATMUL}.input.1.pt").unlink()
    (skipped,) = report(tmp_path, capsys)[1]["skipped"]
    assert skipped["name"] == MATMUL and "[4, 2] tensor is missing" in skipped["reason"]
    assert "NZ" not in skipped["reason"]


def test_a_dump_cut_short_gives_what_it_has(tmp_path, capsys):
    file = write_dump(tmp_path, layer())
    text = file.read_text()
    file.write_text(text[: text.index("pertoken_scale")])
    code, found = report(tmp_path, capsys)
    assert (code, found["matches"]) == (1, None)
    assert verdicts(found) == [(QUANTIZER, True)] and "cut short after 1" in found["notes"][0]


def test_an_nz_weight_and_every_other_call_left_out_are_named_and_no_match(tmp_path, capsys):
    calls, x = layer(), torch.ones(2, 2)
    calls[MATMUL][0][1].nz = True
    others = ["NPU._npu_paged_attention.0.forward", "NPU.npu_dynamic_quant.0.backward"]
    calls |= dict.fromkeys([*others, "Torch.quantile.0.forward"], ([x], {}, [x]))
    write_dump(tmp_path, calls)
    code, found = report(tmp_path, capsys)
    reasons = {row["name"]: row["reason"] for row in found["skipped"]}
    assert (code, found["matches"], list(reasons)) == (1, None, [MATMUL, *others])
    assert "VLLM_ASCEND_ENABLE_NZ=0" in reasons[MATMUL] and "not modelled" in reasons[others[0]]
    assert verdicts(found) == [(QUANTIZER, True)] and "left out: 1" in found["notes"][0]
    main(["diagnose", str(tmp_path)])
    assert capsys.readouterr().out.splitlines()[-1].startswith("Not shown to match")


def integers(*shape, top=8):
    seeded = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-top, top, shape, generator=seeded, dtype=torch.int8)


def nibbles(codes, dtype):
    """Packed along the last axis, lowest nibble first."""
    codes = codes.to(torch.uint8) & 15
    return (codes[..., ::2] | codes[..., 1::2] << 4).view(dtype)


def w4a4():
    x, weight = integers(3, 64), integers(64, 64)
    args = [nibbles(x, torch.int32), nibbles(weight, torch.int32).T, torch.full((64,), 0.5)]
    options = {"pertoken_scale": torch.ones(3), "output_dtype": torch.float16}
    return MATMUL, args, options, (x.float() @ weight.float().T / 2).half(), "A2"


def w4a16():
    x, weight = integers(3, 64, top=3).half(), integers(16, 64)
    args = [x, nibbles(weight, torch.int32).T, torch.ones(16).half()]
    key = "NPU.npu_weight_quant_batchmatmul.0.forward"
    return key, args, {}, (x.float() @ weight.float().T).half(), "A2"


def mx(bits):
    """Codes 0 to 4 of FP4 are 0 to 2 in halves. The scales are 1 for x, and 2 for the weight."""
    codes = [integers(rows, 128, top=4).abs() for rows in (3, 16)]
    x, weight = (
        nibbles(c, torch.uint8) if bits == 4 else (c / 2).to(torch.float8_e4m3fn) for c in codes
    )
    scale = torch.full((16, 2, 2), 128, dtype=torch.uint8).transpose(0, 1)
    options = {"pertoken_scale": torch.full((3, 2, 2), 127, dtype=torch.uint8)}
    options |= {"scale_dtype": torch.float8_e8m0fnu, "pertoken_scale_dtype": 293}
    options |= {"group_sizes": [1, 1, 32], "output_dtype": 5}
    if bits == 4:
        options |= {"x1_dtype": 296, "x2_dtype": 296}
    y = (codes[0].float() @ codes[1].float().T / 2).half()
    return MATMUL, [x, weight.T, scale], options, y, "950"


def default_dtype():
    x, weight = integers(3, 4, top=3), integers(4, 2, top=3)
    y = (x.float() @ weight.float()).to(torch.int8)
    return MATMUL, [x, weight, torch.ones(2)], {"output_dtype": None}, y, "A2"


def experts(rows):
    x, weight = integers(rows, 32), integers(2, 32, 16)
    y = torch.full((rows, 16), 99.0)  # old memory, in any row past the fifth
    y[:2], y[2:5] = x[:2].float() @ weight[0].float(), x[2:5].float() @ weight[1].float()
    options = {"x": [x], "weight": [weight], "scale": [torch.ones(2, 16).bfloat16()]}
    options |= {"per_token_scale": [torch.ones(rows)], "group_list": torch.tensor([2, 3])}
    options |= {"split_item": 2, "group_type": 0, "group_list_type": 1}
    return GROUPED, [], options | {"output_dtype": torch.bfloat16}, y.bfloat16(), "A2"


def quantize(dtype):
    codes = integers(2, 16)
    y = nibbles(codes, torch.int32) if dtype == torch.quint4x2 else codes
    args = [codes.half() * 2, torch.full((16,), 0.5).half(), None, dtype, -1, False]
    return "NPU.npu_quantize.0.forward", args, {}, y, "A2"


SERVED = {
    "w4a4": w4a4(),
    "w4a16": w4a16(),
    "mxfp4": mx(4),
    "mxfp8": mx(8),
    "no dtype": default_dtype(),
    "experts": experts(5),
    "idle rows": experts(6),
    "to int8": quantize(torch.qint8),
    "to int4": quantize(torch.quint4x2),
}


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("error", [0, 50])
def test_a_servers_call_matches_unless_a_value_is_wrong(tmp_path, capsys, name, error):
    key, args, options, y, chip = SERVED[name]
    y = y.clone()
    y[1, 1] += error
    write_dump(tmp_path, {key: (args, options, [[y]] if key == GROUPED else [y])})
    code, found = report(tmp_path, capsys, "--chip", chip)
    assert (code, found["skipped"], verdicts(found)) == (bool(error), [], [(key, not error)])


def test_bytes_of_an_unrecorded_type_are_not_guessed(tmp_path, capsys):
    key, args, options, y, chip = mx(4)
    write_dump(tmp_path, {key: (args, options | {"x1_dtype": torch.float8_e5m2}, [y])})
    code, found = report(tmp_path, capsys, "--chip", chip)
    assert code == 1 and "did not record its argument x1_dtype" in found["skipped"][0]["reason"]


def test_a_folder_of_cases_gives_a_line_for_each(tmp_path, capsys):
    args = torch.tensor([0.5, 1.5, 2.5, -2.5]), torch.ones(1), None, torch.qint8

    def save(name, codes):
        observed = torch.tensor(codes, dtype=torch.int8)
        return labkit.diagnose("npu_quantize", args, {}, observed).save(tmp_path / name)

    save("0001", [0, 2, 2, -2])
    assert report(tmp_path, capsys)[0] == 0
    (save("0003", [0, 2, 2, -2]) / "case.json").unlink()
    code, found = report(tmp_path, capsys)
    assert (code, found["matches"]) == (1, None)
    save("0002", [1, 2, 3, -3])
    assert main(["diagnose", str(tmp_path)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "matches  0001" and lines[1].startswith("DEPARTS  0002: tie-rule")
    assert lines[2].startswith("not replayed  0003: it has no case.json")


def test_json_that_was_cut_short_gives_its_start(tmp_path):
    def read(text):
        (tmp_path / "dump.json").write_text(text)
        return read_json_start(tmp_path / "dump.json")

    assert read('{"a": [1], "b": {}}') == ({"a": [1], "b": {}}, False)
    assert read('{"a": [1], "b": {"c": "tw') == ({"a": [1], "b": {}}, True)
    for broken in ('{"a": [1], oops "b": 2}', "[1, 2"):
        with pytest.raises(labkit.LabError, match="not valid JSON"):
            read(broken)
