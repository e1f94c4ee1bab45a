"""The vendors' sample exports."""

import pytest
from safetensors.torch import load_file

import labkit
from tests.support.exports import errors
from tests.support.needs import reference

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
# Words of the error, for those that the server cannot serve as meant.
FAULTY = {
    OVERFLOW: "overflowed",
    "ascendv1_w8a16_fp32_bias_asym": "the operator adds it",
    "ascendv1_w8a16_fp32_bias_asym_group": "Export it per channel",
    "compressed_tensors_msmodelslim_static_bf16": "no asymmetric W8A8 method",
}
QWEN = ["ascendv1_qwen3_smoothed_c8", "ascendv1_qwen3_moe_w8a8", "ascendv1_qwen3_moe_w4a8"]


def test_the_table_covers_every_sample():
    assert {
        file.parent.name for file in reference("samples").glob("*/expected.safetensors")
    } == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_reproduce_their_exporters_output(name):
    folder, (key, allowed) = reference(f"samples/{name}"), SAMPLES[name]
    expected, first = load_file(folder / "expected.safetensors"), int(name == OVERFLOW)
    layer = labkit.open_checkpoint(folder).layer(SAMPLE_LAYER)
    y, theirs = layer(expected["input"].float())[:, first:], expected[key].float()[:, first:]
    assert (y - theirs).norm() < allowed * theirs.norm()
    numbers = labkit.explore("checkpoint", folder=folder, layer=SAMPLE_LAYER).numbers
    assert (numbers["largest_cause"] == "offset's sign") == ("asym" in name)
    assert (numbers["largest_cause"] == "quant_bias") == (name == OVERFLOW)
    assert numbers["sqnr_db"] > 25 or "asym" in name or name == OVERFLOW


@pytest.mark.parametrize("name", [*SAMPLES, *QWEN])
def test_only_what_cannot_be_served_has_errors(name):
    # The expected outputs are no part of the export, but the server would load that file too.
    everything = errors(reference(f"samples/{name}"))
    found = [error for error in everything if error.layer != "expected.safetensors"]
    if name in FAULTY:
        assert any(e.layer == SAMPLE_LAYER and FAULTY[name] in e.message for e in found)
    else:
        assert found == []
