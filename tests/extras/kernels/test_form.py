"""The form that diagnoses a user's files."""

import numpy as np
import pytest
import torch

import labkit
from labkit.ascend.ops import operators
from labkit.cli import main
from labkit.explorer.view import View
from labkit.studies import study_named
from tests.support.page import Page


def fill(page, name, array, folder):
    """Give a slot a raw .bin."""
    array.tofile(folder / f"{name}.bin")
    shape = "x".join(map(str, array.shape))
    page.load(name, path=folder / f"{name}.bin", dtype=array.dtype, shape=shape)


def result(**values):
    return View(study_named("diagnose"), **values).compute()


def test_raw_files_and_a_transposed_weight_give_the_cause_and_replay(tmp_path):
    random = np.random.default_rng(0)
    x, weight = (random.integers(-9, 9, (rows, 64), np.int8) for rows in (8, 24))
    bias = random.integers(-99, 99, 24, np.int32)
    page = Page(form := labkit.explore("diagnose"))
    assert "Give x1, x2, scale, observed" in page.state["status"]
    page.move("arguments", "output_dtype=torch.float16")
    y = (x.astype(int) @ weight.T / 4).astype(np.float16)
    files = {"x1": x, "x2": weight, "scale": np.full(24, 0.25, np.float32), "bias": bias}
    for name, array in (files | {"observed": y}).items():
        fill(page, name, array, tmp_path)
    assert "press Transpose under x2" in page.errors["slot:observed"] and not page.state["current"]
    page.press("transpose", "x2")
    assert form.numbers["causes"].split()[0] == "bias-missing" and page.state["current"]
    assert form.numbers["mismatches"] == 8 * np.count_nonzero(bias)
    form.export(tmp_path / "a.png")
    assert main(["run", str(tmp_path / "a.json"), "--out", str(tmp_path / "b.png")]) == 0
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()

    page.move("arguments", "output_dtype=<b>")
    assert "<b>" in page.errors["control:arguments"] and not page.state["current"]
    page.move("arguments", "output_dtype=fp16")
    page.press("clear", "bias")
    assert form.numbers["matches"] and page.state["current"]
    page.load("x1", shape="8x65")
    assert "needs 520" in page.errors["slot:x1"] and not page.state["current"]
    form.close()


def test_a_second_raw_file_keeps_dtype_and_shape_and_no_old_diagnosis_comes_back():
    x = torch.tensor([[127, 3.0, -5, 0]]).half()
    page = Page(form := labkit.explore("diagnose", operator="npu_dynamic_quant", input=x))
    page.upload("observed", "a.bin", bytes([127, 3, 251, 0]), dtype="int8", shape="1x4")
    assert form.numbers["mismatches"] == 0
    page.upload("observed", "b.bin", bytes([127, 3, 251, 9]))
    assert form.numbers["mismatches"] == 1 and page.holds["observed"] == "b.bin (int8 1x4)"
    page.upload("observed", "too-long.bin", bytes(7))
    page.move("chip", "950")
    assert "too-long.bin" in page.errors["slot:observed"] and not page.state["current"]
    assert (page.fields("observed")["dtype"], page.fields("observed")["shape"]) == ("int8", "1x4")


def test_the_slots_follow_the_operator():
    page = Page(labkit.explore("diagnose"))
    for name in operators():
        page.move("operator", name)
        assert page.state["status"].startswith("Give ") and not page.errors, name
    page.move("operator", "npu_dynamic_quant")
    assert list(page.holds) == ["input", "smooth_scales", "group_index", "observed", "observed_2"]


def test_a_later_output_is_compared_or_named_as_left_out():
    x, codes = torch.tensor([[127, 3.0, -5, 0]]).half(), torch.tensor([[127, 3, -5, 0]]).char()
    values = {"operator": "npu_dynamic_quant", "input": x, "observed": codes}
    alone = result(**values, bias=x)
    assert alone.matches and "not compared: scale" in alone.summary
    assert "Not used by this operator: bias" in alone.summary
    both = result(**values, observed_2=torch.tensor([3.0]))
    assert (both.matches, both.output, both.mismatches) == (False, "scale", 1)


def test_a_packed_weight_stored_as_n_by_k_is_transposed(tmp_path):
    # Along K, x is sixteen 1s, and the weight has rows of 2s and of -1s by turns.
    weight = torch.tensor([[0x22222222] * 2, [-1] * 2] * 4, dtype=torch.int32)
    form = labkit.explore(
        "diagnose",
        arguments="output_dtype=float16",
        x1=torch.full((2, 2), 0x11111111, dtype=torch.int32),
        scale=torch.ones(8),
        observed=torch.tensor([[32, -16] * 4] * 2).half(),
    )
    fill(Page(form), "x2", weight.numpy(), tmp_path)
    Page(form).press("transpose", "x2")
    assert form.numbers["matches"] and "transposed view" in repr(form)
    form.close()


def test_stacked_experts_fill_a_list():
    x, weight = torch.ones(3, 2).half(), torch.tensor([1, 2]).reshape(2, 1, 1).expand(2, 2, 4)
    found = result(
        operator="npu_grouped_matmul",
        arguments="split_item=2, group_type=0",
        group_list=torch.tensor([1, 3]),
        x=x,
        weight=weight.half(),
        observed=torch.tensor([[2], [4], [4]]).expand(3, 4).half(),
    )
    assert found.matches


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("axis=open('made', 'w')", "name=value pairs"),
        ("axis=1)(axis=2", "name=value pairs"),
        ("float16", "name=value pairs"),
        ("axes=1", "cannot hold axes.*axis=1"),
        ("scales=1", "goes in its slot"),
        ("axis=1, axis=2", "twice"),
        ("dtype=int9", "Unknown dtype 'int9'"),
        ("axis=0", "Give dtype in Arguments"),
        ("dtype=qint8, axis=first", "axis is of type str"),
        ("axis=" + "1" * 2000, "limit is 2,000"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_arguments_are_named_and_never_run(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.ones(2, 2)
    with pytest.raises(labkit.LabError, match=message):
        result(operator="npu_quantize", arguments=text, input=x, scales=x[0], observed=x)
    assert not list(tmp_path.iterdir())
