"""The form that diagnoses a user's files."""

import numpy as np
import pytest
import torch

import labkit
from labkit.cli import main
from labkit.explorer.view import View
from labkit.ops import operators
from labkit.studies import study_named


def fill(form, name, array, folder):
    """Give a slot a raw .bin."""
    array.tofile(folder / f"{name}.bin")
    slot = form._slots.by_name[name]
    slot.path.value = str(folder / f"{name}.bin")
    slot.options["dtype"].value = str(array.dtype)
    slot.options["shape"].value = "x".join(map(str, array.shape))
    slot.load.click()
    return slot


def shown(form):
    slots = form._slots._box.children
    return [slot._name for slot in slots if slot.layout.display != "none"]


def has_picture(form):
    return form._display.picture.layout.display != "none"


def result(**values):
    return View(study_named("diagnose"), **values).compute()


def test_raw_files_and_a_transposed_weight_give_the_cause_and_replay(tmp_path):
    random = np.random.default_rng(0)
    x, weight = (random.integers(-9, 9, (rows, 64), np.int8) for rows in (8, 24))
    bias = random.integers(-99, 99, 24, np.int32)
    form = labkit.explore("diagnose")
    status, arguments = form._display.status, form._controls.by_name["arguments"]
    assert "Give x1, x2, scale, observed" in status.value and "output_dtype" in status.value
    arguments.value = "output_dtype=torch.float16"
    y = (x.astype(int) @ weight.T / 4).astype(np.float16)
    files = {"x1": x, "x2": weight, "scale": np.full(24, 0.25, np.float32), "bias": bias}
    slots = {name: fill(form, name, a, tmp_path) for name, a in (files | {"observed": y}).items()}
    assert "press Transpose under x2" in status.value and not has_picture(form)
    slots["x2"].transpose.click()
    assert form.numbers["causes"].split()[0] == "bias-missing" and has_picture(form)
    assert form.numbers["mismatches"] == 8 * np.count_nonzero(bias)
    form.export(tmp_path / "a.png")
    assert main(["run", str(tmp_path / "a.json"), "--out", str(tmp_path / "b.png")]) == 0
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()

    arguments.value = "output_dtype=<b>"
    assert "&lt;b&gt;" in status.value and not has_picture(form)
    arguments.value = "output_dtype=fp16"
    slots["bias"].clear.click()
    assert form.numbers["matches"] and has_picture(form)
    slots["x1"].options["shape"].value = "8x65"
    slots["x1"].load.click()
    assert "needs 520" in status.value and not has_picture(form)
    form.close()


def test_the_slots_follow_the_operator():
    form = labkit.explore("diagnose")
    for name in operators():
        form._controls.by_name["operator"].value = name
        assert form._display.status.value.startswith("<div>Give "), name
    form.set(operator="npu_dynamic_quant")
    assert shown(form) == ["input", "smooth_scales", "group_index", "observed", "observed_2"]
    made = list(form._slots.by_name.values())
    form.close()
    assert all(slot.comm is None for slot in made)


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
    fill(form, "x2", weight.numpy(), tmp_path).transpose.click()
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
        result(operator="npu_quantize", arguments=text, self=x, scales=x[0], observed=x)
    assert not list(tmp_path.iterdir())
