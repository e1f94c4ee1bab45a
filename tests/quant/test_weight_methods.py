from typing import get_args

import pytest
import torch

from labkit import LabError
from labkit.ascend.formats.records import E4M3, INT4, INT8
from labkit.quant.quantizer import Quantizer
from labkit.quant.weights import WeightMethod, hessian_of, quantize_weight

METHODS = get_args(WeightMethod)


def by_rows(fmt, storage, size=None):
    blocks = {"granularity": "group", "group_size": size} if size else {"granularity": "channel"}
    return Quantizer("int" if fmt.is_integer else "e4m3", bits=fmt.bits, storage=storage, **blocks)


def layer(depth, tokens=1024):
    """A weight, and two sets of rows whose channels are correlated and of unequal size."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing, rows = (
        torch.randn(height, depth, generator=generator) for height in (12, depth, 2 * tokens)
    )
    mixing *= torch.logspace(0, -2, depth)[:, None]
    x = rows @ mixing * torch.randn(depth, generator=generator).exp()
    return weight, x[:tokens], x[tokens:]


def output_error(stored, weight, x):
    return float((x.double() @ (stored.values() - weight).T).square().sum())


def naive_gptq(weight, x, size, ordered):
    """int4 with bfloat16 scales, by solving least squares for the free columns at every step."""
    weight, hessian = weight.double(), x.double().T @ x.double()
    depth, energy = len(hessian), hessian.diagonal()
    hessian = hessian + 0.01 * energy.mean() * torch.eye(depth)
    order = sorted(range(depth), key=lambda k: -energy[k]) if ordered else list(range(depth))
    now, scaled_from = weight.clone(), weight
    codes, scales = torch.zeros_like(weight), {}
    for step, k in enumerate(order):
        if not ordered and step % 128 == 0:
            scaled_from = now.clone()
        group = k // size
        peak = scaled_from[:, group * size : (group + 1) * size].abs().amax(1)
        scale = scales.setdefault(group, (peak / 7).bfloat16().double())
        codes[:, k] = (now[:, k] / scale).round().clamp(-8, 7)
        now[:, k] = codes[:, k] * scale
        fixed, free = order[: step + 1], order[step + 1 :]
        pull = hessian[free][:, fixed] @ (weight - now)[:, fixed].T
        now[:, free] = weight[:, free] + torch.linalg.solve(hessian[free][:, free], pull).T
    return codes, torch.stack([scales[group] for group in sorted(scales)], dim=1)


def test_ssz_fits_the_scale_to_the_codes():
    # Min-max gives scale 1 and codes 7, 1, 1, -1. Least squares: (49 + 3 * 1.25) / (49 + 3).
    weight = torch.tensor([[7, 1.25, 1.25, -1.25, 14, 2, 4, -6]])
    stored = quantize_weight(weight, by_rows(INT4, "fp32", 4), method="ssz")
    assert stored.codes.tolist() == [[7, 1, 1, -1, 7, 1, 2, -3]]
    assert stored.scale.tolist() == [[pytest.approx(52.75 / 52), 2]]


def test_ssz_ends_where_no_refit_helps():
    weight, _, _ = layer(64)
    stored = quantize_weight(weight, by_rows(INT4, "fp32"), method="ssz")
    for row, codes, scale in zip(weight, stored.codes.float(), stored.scale, strict=True):
        assert codes.equal((row / scale).round().clamp(-8, 7))
        assert float(torch.linalg.lstsq(codes[:, None], row).solution) == pytest.approx(
            scale.item()
        )


@pytest.mark.parametrize("fmt", [INT4, INT8])
def test_ssz_makes_no_group_worse_with_its_scale_as_stored(fmt):
    weight, _, _ = layer(64)
    plain, searched = (
        quantize_weight(weight, by_rows(fmt, "bf16", 16), method=name)
        for name in ("min-max", "ssz")
    )
    before, after = ((w.values() - weight).view(-1, 16).square().sum(1) for w in (plain, searched))
    assert (after <= before).all()
    assert searched.scale.equal(searched.scale.bfloat16().float())


def test_gptq_passes_a_rounding_error_to_a_channel_that_moves_with_it():
    # The first two channels rise together, the second twice as far. Rounding 0.4 down leaves
    # about 0.2 for the second to add, or about 0.8 for the first if the second goes first.
    x = torch.tensor([[1.0, 2, 0], [0, 0, 1]])
    weight = torch.tensor([[0.4, 0.4, 7]])
    codes = {
        name: quantize_weight(
            weight, by_rows(INT4, "fp32"), method=name, hessian=hessian_of(x)
        ).codes
        for name in METHODS
    }
    assert codes["min-max"].tolist() == [[0, 0, 7]]
    assert codes["gptq"].tolist() == [[0, 1, 7]]
    assert codes["gptq-ordered"].tolist() == [[1, 0, 7]]


@pytest.mark.parametrize("method", ["gptq", "gptq-ordered"])
@pytest.mark.parametrize("size", [32, 48, 200])
def test_gptq_equals_least_squares_done_the_slow_way(method, size):
    weight, x, _ = layer(200)
    stored = quantize_weight(
        weight, by_rows(INT4, "bf16", size), method=method, hessian=hessian_of(x)
    )
    codes, scale = naive_gptq(weight, x, size, ordered=method == "gptq-ordered")
    assert stored.scale.double().equal(scale)
    assert stored.codes.double().equal(codes)


@pytest.mark.parametrize("fmt", [INT4, INT8])
@pytest.mark.parametrize("size", [None, 64])
def test_gptq_helps_on_rows_that_it_never_saw(fmt, size):
    weight, x, held_out = layer(160)
    errors = {}
    for name in METHODS:
        stored = quantize_weight(
            weight, by_rows(fmt, "fp16", size), method=name, hessian=hessian_of(x)
        )
        errors[name] = output_error(stored, weight, held_out)
    assert errors["gptq-ordered"] < errors["gptq"] < 0.7 * errors["min-max"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_degenerate_layer_is_stored_and_no_argument_changes(method, tokens):
    weight, x, _ = layer(150, tokens)
    weight[2], weight[:, 128:], x[:, 5] = 0, 0, 0
    hessian = hessian_of(x)
    weight_before, hessian_before = weight.clone(), hessian.clone()
    stored = quantize_weight(weight, by_rows(INT8, "fp16", 64), method=method, hessian=hessian)
    assert weight.equal(weight_before) and hessian.equal(hessian_before)
    assert stored.scale.min() > 0 and stored.scale.max() < 0.05  # peaks are about 2.5
    assert not stored.codes[2].any()
    error = (stored.values() - weight).abs()
    assert error.max() < 0.05
    assert (error[:, 5] <= stored.scale[:, 0] / 2).all()  # the dead channel is simply rounded


def test_a_hessian_is_a_float32_sum_over_rows():
    hessian = hessian_of(torch.tensor([[[300.0, 2]], [[0, 1]]], dtype=torch.float16))
    assert hessian.tolist() == [[90000, 600], [600, 5]]


@pytest.mark.parametrize(
    ("fmt", "method", "hessian", "message"),
    [
        (INT8, "awq", None, "Choose from min-max, ssz"),
        (E4M3, "ssz", None, "e4m3. Use method min-max"),
        (E4M3, "gptq", torch.eye(2), "e4m3. Use method min-max"),
        (INT4, "gptq", None, "needs calibration"),
        (INT4, "gptq", torch.eye(3), "K = 2"),
        (INT4, "gptq-ordered", torch.eye(2) / 0, "inf or NaN"),
        (INT4, "gptq", -torch.eye(2), "hessian_of"),
    ],
)
def test_a_method_that_cannot_run_names_the_fix(fmt, method, hessian, message):
    with pytest.raises(LabError, match=message):
        quantize_weight(torch.ones(2, 2), by_rows(fmt, "fp32"), method=method, hessian=hessian)
