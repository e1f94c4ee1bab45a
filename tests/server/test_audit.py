"""Hold the audit's verdict, and its bytes on a card, to the real server."""

import json
import shutil

import pytest

import labkit
from tests.server.exports import SCHEMES, UNEVEN
from tests.server.loading import load
from tests.support.faulty_exports import CASES
from tests.support.needs import reference

SAMPLES = """
    ascendv1_qwen3_m4 ascendv1_qwen3_moe_w4a8 ascendv1_qwen3_moe_w8a8 ascendv1_qwen3_quarot
    ascendv1_qwen3_smoothed_c8 ascendv1_w4a8_dynamic_bf16 ascendv1_w8a16_fp16
    ascendv1_w8a16_fp32_bias_asym ascendv1_w8a16_fp32_bias_asym_group ascendv1_w8a8_bf16_down_float
    ascendv1_w8a8_dynamic_bf16 ascendv1_w8a8_fp16 ascendv1_w8a8_fp16_bias
    ascendv1_w8a8_fp16_bias_overflow ascendv1_w8a8_mxfp8_bf16
    compressed_tensors_msmodelslim_static_bf16 compressed_tensors_w8a8_bf16
"""
# The server fills a model of another shape than the stored one, so the audit gives no bytes.
UNCOUNTED = {"narrower_config", "one_expert_in_float"}


def judged(folder, cards, ep=False, chip="A2", is_counted=True):
    """Return the server's Load, once the audit has agreed with it."""
    (server,) = load([folder], cards, ep, chip)
    report = labkit.audit(folder, chip=chip, tp=cards, ep=ep)
    assert report.loads == server.loaded, f"{report}\n{server.traceback}"
    if not is_counted:
        assert report.bytes_per_card is None
    elif server.loaded:
        held = sum(server.weights.values())
        assert report.bytes_per_card == pytest.approx(held, rel=0.02), str(server.weights)
    return server


def has_experts(folder):
    return "num_experts_per_tok" in json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("cards", [1, 2])
@pytest.mark.parametrize("name", SAMPLES.split())
def test_an_export_of_the_vendors_tools(name, cards, tmp_path):
    # The expected outputs are no part of the export, and the server would take them for weights.
    ignore = shutil.ignore_patterns("expected.safetensors")
    folder = shutil.copytree(reference(f"samples/{name}"), tmp_path / name, ignore=ignore)
    judged(folder, cards, chip="950" if "mxfp" in name else "A2")
    if cards > 1 and has_experts(folder):
        judged(folder, cards, ep=True)


@pytest.mark.parametrize("cards", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_an_export_from_the_table_of_faults(name, cards, tmp_path):
    case = CASES[name]
    folder = case.write(tmp_path)
    options = {"chip": case.chip, "is_counted": name not in UNCOUNTED}
    server = judged(folder, cards, **options)
    assert server.loaded == case.loads, server.traceback
    if cards > 1 and has_experts(folder):
        judged(folder, cards, ep=True, **options)


@pytest.mark.parametrize("name", SCHEMES)
def test_an_export_of_each_other_scheme(name, tmp_path):
    chip, write = SCHEMES[name]
    folder = write(tmp_path)
    server = judged(folder, 1, chip=chip)
    assert server.loaded, server.traceback
    judged(folder, 2, chip=chip)


@pytest.mark.parametrize("name", UNEVEN)
def test_sizes_that_two_cards_cut_badly(name, tmp_path):
    chip, write = UNEVEN[name]
    folder = write(tmp_path)
    assert judged(folder, 1, chip=chip).loaded
    judged(folder, 2, chip=chip)
    if has_experts(folder):
        judged(folder, 2, ep=True, chip=chip)
