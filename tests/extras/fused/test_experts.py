"""Routed experts in one call, against float64 sums of what each expert's codes mean."""

from dataclasses import replace

import pytest
import torch

import labkit
from labkit.extras.fused.experts import grouped
from labkit.quant.weights import quantize_weight

COUNTS = torch.tensor([5, 0, 1, 30])
ROUNDING = 2**-7  # twice to bfloat16, at worst


def experts_of(recipe, chip, shape=(32, 128), **options):
    """Each has a size of its own, so that a row which meets the wrong one is far off."""
    weights = [torch.randn(shape) * 2**number for number in range(len(COUNTS))]
    spread = [torch.randn(8, shape[1]) * torch.rand(shape[1]) for _ in weights]
    return [
        labkit.prepare(weight, recipe, chip=chip, calibration=seen, **options)
        for weight, seen in zip(weights, spread, strict=True)
    ]


def worst_row(experts, x):
    parts = zip(experts, x.split(COUNTS.tolist()), strict=True)
    meant = torch.cat(
        [
            expert.layer.meant(expert.transform.activations(rows).to(expert.dtype))
            for expert, rows in parts
            if len(rows)
        ]
    )
    y = grouped(experts)(x, COUNTS)
    assert y.dtype == x.dtype
    return float(((y - meant).norm(dim=1) / meant.norm(dim=1)).max())


@pytest.mark.parametrize(
    ("recipe", "chip", "options"),
    [
        ("w8a8-dynamic", "A2", {}),
        ("w8a8-dynamic", "A2", {"dtype": "float16"}),
        ("w8a8-dynamic", "A2", {"smooth": 0.5, "rotate": True}),
        ("w8a8-dynamic", "950", {}),
        ("w4a8", "A2", {}),
        ("w8a16", "A2", {}),
        ("w4a16", "A2", {}),
        ("w4a16", "A2", {"group_size": 32}),
    ],
)
def test_each_row_meets_its_own_expert(recipe, chip, options):
    assert worst_row(experts_of(recipe, chip, **options), torch.randn(36, 128)) < ROUNDING


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "mxfp4"])
def test_narrow_floats_on_values_that_their_codes_hold(recipe):
    """On others, the exporter and the chip break ties differently."""
    values = torch.tensor([-4, -2, -1, 0, 1, 2, 4.0])[torch.randint(7, (36, 4, 32))]
    x = (values * 2.0 ** torch.randint(-2, 3, (36, 4, 1))).flatten(1)
    assert worst_row(experts_of(recipe, "950"), x) < ROUNDING


def test_w4a8_with_scales_by_group():
    experts = []
    for expert in experts_of("w4a8", "A2"):
        real = torch.randn(32, 128) * torch.tensor([1, 5]).repeat_interleave(64)
        weight = quantize_weight(real, labkit.Quantizer(bits=4, granularity="group", group_size=64))
        experts.append(replace(expert, layer=replace(expert.layer, weight=weight)))
    assert worst_row(experts, torch.randn(36, 128)) < ROUNDING


@pytest.mark.parametrize(
    ("recipe", "chip", "options"),
    [
        ("w8a8-static", "A2", {}),
        ("w8a8-dynamic", "310P", {}),
        ("w8a8-dynamic", "A2", {"bias": torch.ones(32)}),
        ("w4a8", "A2", {"shape": (32, 96)}),
        ("w4a8", "950", {}),
        ("hif8", "950", {}),
    ],
)
def test_there_is_no_call_where_none_is_modelled_or_allowed(recipe, chip, options):
    assert grouped(experts_of(recipe, chip, **options)) is None


def test_experts_of_different_schemes_have_no_call():
    assert grouped(experts_of("w8a16", "A2")[:2] + experts_of("w8a8-dynamic", "A2")[2:]) is None
