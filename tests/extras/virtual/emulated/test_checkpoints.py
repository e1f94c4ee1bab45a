"""On a host with an NPU, a checkpoint is judged for that host's chip."""

import pytest
import torch

import labkit
from tests.support.exports import ascend, errors, export_of, int8_parts
from tests.support.models import byte_tokenizer, tiny_model


def test_the_audit_judges_for_the_hosts_chip(tmp_path):
    parts = int8_parts(weight_offset=torch.zeros(16, 1))
    weight_only = ascend(tmp_path / "plain", {"p": ("W8A16", parts)}, {"dtype": "float16"})
    codes, scales = torch.ones(32, 64).to(torch.float8_e4m3fn), torch.full((32, 2), 127).byte()
    mx = ascend(tmp_path / "mx", {"p": ("W8A8_MXFP8", {"weight": codes, "weight_scale": scales})})
    assert errors(weight_only) == []
    assert "no W8A8_MXFP8 method for dense layers on A2" in errors(mx)[0].message
    labkit.emulate("310P")
    assert "no W8A16 method for dense layers on 310P" in errors(weight_only)[0].message
    assert errors(weight_only, chip="A2") == []


def test_an_export_is_evaluated_for_the_hosts_chip(tmp_path):
    model = tiny_model()
    folder, options = export_of(model, tmp_path), {"tokens": 32, "tokenizer": byte_tokenizer()}
    labkit.emulate("950")
    found = labkit.evaluate(folder, model, **options)
    assert "950" in found.origin and not found.faulty
    labkit.emulate("310P")
    with pytest.raises(labkit.LabError, match="310P has no bfloat16"):
        labkit.evaluate(folder, model, **options)
    assert labkit.evaluate(folder, model, dtype="float16", **options).audit_errors == []
    assert errors(folder, chip="A2", dtype="float16")
