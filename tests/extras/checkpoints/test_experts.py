"""Routed experts through the server's calls, against float64 sums of what their codes mean."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import gelu

import labkit
from labkit.errors import ContractError, NotModelledError
from labkit.extras.checkpoints.expert_contracts import check_experts
from labkit.extras.checkpoints.experts import Expert, load_experts, swiglu
from labkit.extras.checkpoints.folder import read_folder
from labkit.extras.checkpoints.report import Coverage
from labkit.quant.server_rules import Placement
from tests.support.faulty_exports import Export

COUNTS = torch.tensor([5, 0, 1, 30])
FUSED, V2 = "npu_grouped_matmul_swiglu_quant", "npu_grouped_matmul_swiglu_quant_v2"
MATMUL = "npu_grouped_matmul"
BLOCKS = [f"model.layers.{number}.mlp.experts" for number in range(2)]


def experts_of(recipe, chip, inner=64, **options):
    """Each has a size of its own, so that a row which meets the wrong one is far off."""
    shapes = [(inner, 128), (inner, 128), (128, inner)]
    weights = [[torch.randn(shape) * 2**n / 32 for shape in shapes] for n in range(len(COUNTS))]
    return [
        Expert([labkit.prepare(weight, recipe, chip=chip, **options).layer for weight in own])
        for own in weights
    ]


def loaded(experts, chip, activate=swiglu, dtype=torch.bfloat16):
    return load_experts(experts, labkit.backend(chip), Placement(chip, dtype), activate)


def geglu(both):
    gate, up = both.chunk(2, -1)
    return gelu(gate) * up


def clamped(both):
    gate, up = both.chunk(2, -1)
    return gate.clamp(max=2) * gate.clamp(max=2).sigmoid() * up.clamp(-2, 2)


def worst_row(experts, y, x, activate):
    meant = []
    for expert, rows in zip(experts, x.double().split(COUNTS.tolist()), strict=True):
        gate, up, down = (layer.weight.values() for layer in expert.layers)
        meant.append(activate(rows @ torch.cat([gate, up]).T) @ down.T)
    meant = torch.cat(meant)
    return float(((y - meant).norm(dim=1) / meant.norm(dim=1)).max())


# The bounds leave room for rounding the activations twice. A wrong expert is off by over 0.7.
@pytest.mark.parametrize(
    ("recipe", "chip", "options", "activate", "first", "bound"),
    [
        ("w8a8-dynamic", "A2", {}, swiglu, FUSED, 0.04),
        ("w8a8-dynamic", "A2", {}, geglu, MATMUL, 0.04),
        ("w8a8-dynamic", "A2", {}, clamped, MATMUL, 0.06),
        ("w4a8", "A2", {}, swiglu, V2, 0.04),
        ("w4a8", "A2", {}, geglu, MATMUL, 0.04),
        ("w4a16", "A2", {"group_size": 32}, swiglu, MATMUL, 0.02),
        ("w4a16", "950", {"group_size": 32}, swiglu, MATMUL, 0.02),
        ("fp8", "950", {}, swiglu, V2, 0.12),
        ("mxfp8", "950", {}, swiglu, V2, 0.16),
        ("mxfp8", "950", {}, geglu, MATMUL, 0.16),
        ("mxfp4", "950", {}, swiglu, V2, 0.45),
    ],
)
def test_each_row_meets_its_own_expert(recipe, chip, options, activate, first, bound, monkeypatch):
    experts, x, names = experts_of(recipe, chip, **options), torch.randn(36, 128), []
    mlp, kind = loaded(experts, chip, activate), type(labkit.backend(chip))
    run = kind.run
    monkeypatch.setattr(kind, "run", lambda self, call: names.append(call.name) or run(self, call))
    y = mlp(x, COUNTS)
    assert y.dtype == x.dtype and worst_row(experts, y, x, activate) < bound
    assert [name for name in names if "matmul" in name] == [first, MATMUL]


def test_310p_runs_a_plain_swiglu_in_float16_and_no_other():
    experts, x = experts_of("w8a8-dynamic", "310P"), torch.randn(36, 128)
    y = loaded(experts, "310P", dtype=torch.float16)(x, COUNTS)
    assert worst_row(experts, y, x, swiglu) < 0.04
    with pytest.raises(ContractError, match="plain SwiGLU"):
        loaded(experts, "310P", geglu, torch.float16)


def test_the_stored_scale_bias_is_what_the_server_adds():
    experts, x = experts_of("w4a8", "A2"), torch.randn(36, 128)
    zeroed = [replace(expert, scale_biases=[torch.zeros(64, 1), None, None]) for expert in experts]
    assert worst_row(experts, loaded(zeroed, "A2")(x, COUNTS), x, swiglu) > 0.1


@pytest.mark.parametrize(
    ("recipe", "chip", "options", "error"),
    [
        ("w8a16", "A2", {}, NotModelledError),
        ("w4a8", "950", {}, NotModelledError),
        ("w4a8", "A2", {"inner": 96}, ContractError),
        ("mxfp8", "950", {"inner": 96}, ContractError),
    ],
)
def test_there_is_no_chain_where_none_is_modelled_or_allowed(recipe, chip, options, error):
    experts = experts_of(recipe, chip, **options)
    with pytest.raises(error):
        loaded(experts, chip)


def test_experts_of_different_schemes_have_no_chain():
    with pytest.raises(NotModelledError):
        loaded(experts_of("w4a8", "A2")[:2] + experts_of("w8a8-dynamic", "A2")[2:], "A2")


def checked(folder, chip="A2", dtype=torch.bfloat16, **cards):
    coverage = Coverage()
    return list(check_experts(read_folder(folder), chip, dtype, coverage, **cards)), coverage


def test_a_card_with_too_thin_a_slice_of_int4_experts_is_refused(tmp_path):
    """The inner width is 128, and a W4A8 matmul takes K in multiples of 64."""
    Export("qwen3_moe").quantize(r"\.experts\.", "W4A8_DYNAMIC").write(tmp_path)
    for cards in ({}, {"tp": 2}, {"tp": 4, "ep": True}):
        found, coverage = checked(tmp_path, **cards)
        assert not found and "experts of 2 block(s)" in coverage.checked[0]
    found, _ = checked(tmp_path, tp=4)
    assert [finding.layer for finding in found] == BLOCKS
    assert "128 x 32" in found[0].message and "--enable-expert-parallel" in found[0].message


def test_int8_experts_in_float16_are_refused_and_unmodelled_ones_are_named(tmp_path):
    Export("qwen3_moe").write(tmp_path)
    found, _ = checked(tmp_path, dtype=torch.float16)
    assert [finding.layer for finding in found] == BLOCKS and "in bfloat16" in found[0].message
    found, coverage = checked(tmp_path, chip="950")
    assert not found and not coverage.checked and "not modelled" in coverage.not_checked[0]
