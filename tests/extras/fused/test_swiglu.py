"""Worked cases of the SwiGLU operators. Past a gate of 17, float32's sigmoid is exactly 1."""

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

import labkit
from labkit.ascend.chips import chip_named
from labkit.ascend.layouts import NZ, tagged
from labkit.ascend.ops import make_call
from labkit.errors import ContractError, NotModelledError
from labkit.extras.kernels.diagnosis.trial import Trial, count
from tests.support.kernels.core import KERNELS, nibbles, words
from tests.support.kernels.swiglu import V1, V2, tiles

E4M3, E8M0, FP4 = torch.float8_e4m3fn, 293, 296
MX = {"dequant_mode": 2, "quant_mode": 2, "weight_scale_dtype": E8M0, "x_scale_dtype": E8M0}


def nz(weight):
    return tagged(weight.clone(), NZ)


def random_codes(*shape, top=128):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randint(-top, top, shape, dtype=torch.int8, generator=generator)


def w8a8(**changes):
    arguments = {"x": random_codes(4, 32), "weight": nz(random_codes(2, 32, 64))}
    arguments |= {"group_list": torch.tensor([1, 4]), "x_scale": torch.ones(4)}
    return arguments | {"weight_scale": torch.full((2, 64), 1e-4)} | changes


def listed(arguments):
    return arguments | {name: [arguments[name]] for name in ("weight", "weight_scale")}


def test_each_group_has_its_scales_and_spare_rows_are_zero(a2):
    x = torch.zeros(3, 64, dtype=torch.int32)
    x[:, :32], x[:, 32:35] = 32, torch.tensor([254, 5, -7])
    y, scale = a2.npu_dequant_swiglu_quant(
        x,
        weight_scale=torch.tensor([[1.0], [2.0]]).expand(2, 64),
        group_index=torch.tensor([1, 1]),
        activate_left=True,
        quant_mode=1,
    )
    assert y[:, :3].tolist() == [[127, 2, -4], [127, 2, -4], [0, 0, 0]]
    assert scale.tolist() == [64, 256, 0]


@pytest.mark.parametrize(
    ("mode", "left", "first"),
    [(0, True, 20 * 3), (0, False, 0), (1, False, 18 * (2 + 1)), (2, True, 18 * (3 + 1))],
)
def test_the_modes_choose_and_clamp_the_halves(a2, mode, left, first):
    x = torch.zeros(1, 64, dtype=torch.bfloat16)
    x[0, :2], x[0, 32] = torch.tensor([20, 2]), 3 if left else -30
    one = torch.ones(1)
    y, _ = a2.npu_dequant_swiglu_quant(
        x,
        quant_scale=one,
        quant_offset=one * 0,
        group_index=one.long(),
        activate_left=left,
        swiglu_mode=mode,
        clamp_limit=18,
    )
    assert y[0, 0] == first


def test_950_sees_swiglu_mode_only_beside_a_newer_argument(on):
    x, call = torch.tensor([[20.0, 5.0]]).half(), on("950").npu_dequant_swiglu_quant
    options = {"activate_left": True, "swiglu_mode": 1}
    assert call(x, **options)[0].item() == 20 * 5
    assert call(x, round_mode=0, **options)[0].item() == 7 * (5 + 1)


def test_only_the_first_version_rounds_through_float16(a2):
    weight = torch.zeros(1, 16, 32, dtype=torch.int8)
    weight[0, 0, :18] = 1
    scale = torch.full((1, 32), 32.0)
    scale[0, 16:18] = torch.tensor([127, 100.51])  # float16 has 100.5, a tie
    x, one = torch.ones(1, 16, dtype=torch.int8), torch.ones(1)
    first = a2.npu_grouped_matmul_swiglu_quant(x, nz(weight), one.long(), scale, one)
    second = a2.npu_grouped_matmul_swiglu_quant_v2(x, [nz(weight)], [scale], one, one.long())
    assert (first[0][0, :2].tolist(), second[0][0, :2].tolist()) == ([127, 100], [127, 101])
    assert (first[1].item(), second[1].item(), first[2].shape) == (32, 32, ())


def test_a_cast_weight_its_view_and_tiles_laid_by_hand_agree(a2):
    def codes(weight):
        return a2.npu_grouped_matmul_swiglu_quant(**w8a8(weight=weight))[0]

    plain, shape = random_codes(2, 32, 64), (2, 2, 2, 16, 32)
    expected = codes(nz(plain))
    assert codes(nz(plain).view(shape)).equal(expected)
    assert codes(torch.from_numpy(tiles(plain.numpy()))).equal(expected)
    assert not codes(plain.view(shape)).equal(expected), "a bare reshape lays out no tiles"


def test_int4_rows_follow_the_float_formula(a2):
    x, weight = random_codes(4, 64, top=8), random_codes(1, 64, 64, top=8)
    scale, smooth = np.full((1, 64), 2**-6, np.float32), torch.linspace(0.5, 2, 32)[None]
    packed = [torch.from_numpy(nibbles(codes.numpy())) for codes in (x, weight)]
    y, step = a2.npu_grouped_matmul_swiglu_quant_v2(
        packed[0],
        [packed[1]],
        [torch.from_numpy(words(scale))],
        torch.full((4,), 0.5),
        torch.tensor([4]),
        smooth_scale=smooth,
    )
    gate, linear = (x.double() @ weight[0].double() / 128).chunk(2, 1)
    assert (y - silu(gate) * linear * smooth / step[:, None]).abs().max() < 0.54
    assert y.abs().amax(1).tolist() == [127] * 4


@pytest.mark.parametrize(("held", "peak"), [(torch.float32, 32 * 257), (torch.bfloat16, 32 * 256)])
def test_950_holds_the_values_in_dequant_dtype(on, held, peak):
    x, weight, one = torch.ones(1, 1).to(E4M3), torch.ones(1, 1, 2).to(E4M3), torch.ones(1)
    y, scale = on("950").npu_grouped_matmul_swiglu_quant_v2(
        x,
        [weight],
        [torch.tensor([[32.0, 257]])],
        one,
        one.long(),
        dequant_dtype=held,
        quant_dtype=E4M3,
    )
    assert (y.item(), scale.item()) == (448, pytest.approx(peak / 448))


@pytest.mark.parametrize("four_bits", [False, True])
def test_mx_scales_apply_by_block(on, four_bits):
    # Both operands are ones. Each sum is 32 * 1 + 32 * 2 = 96, and 96 * 96 = 288 * 2^5.
    x, weight, kinds = torch.ones(1, 64).to(E4M3), torch.ones(1, 64, 128).to(E4M3), {}
    if four_bits:
        x, weight = (torch.full(s, 0x22, dtype=torch.uint8) for s in ((1, 32), (1, 64, 64)))
        kinds = {"x_dtype": FP4, "weight_dtype": FP4}
    x_scale = torch.tensor([[[127, 128]]], dtype=torch.uint8)
    scale = torch.full((1, 1, 128, 2), 127, dtype=torch.uint8)
    scale[0, 0, 96:] = 130
    y, byte = on("950").npu_grouped_matmul_swiglu_quant_v2(
        x, [weight], [scale], x_scale, torch.tensor([1]), quant_dtype=E4M3, **MX, **kinds
    )
    assert y.float().tolist() == [[288] * 64]
    assert byte.view(torch.uint8).tolist() == [[[127 + 5, 127 + 8]]]


@pytest.mark.parametrize("name", ["grouped_swiglu", "grouped_swiglu_v2"])
def test_an_exp_within_its_bound_is_right_and_a_wider_error_is_not(name):
    case, chip = KERNELS[name][0](np.random.default_rng(0)), chip_named("A2")
    call = make_call(case.operator, case.args, case.kwargs)
    expected = call.compute(chip)

    def misses(y, scale):
        trial = Trial(call, chip, {"y": y, "scale": scale})
        return count(trial.misses(expected, freedoms=trial.freedoms))

    y, scale, *_ = case.outputs("inexact-exp")
    assert not scale.equal(expected["scale"])
    assert (misses(y, scale), misses(y, scale * (1 + 2**-18))) == (0, len(scale))


def test_another_order_of_a_float_sum_is_right():
    x, weight = (random_codes(*s).div(37).to(E4M3) for s in ((16, 512), (1, 512, 64)))
    gate, linear = (x.double() @ weight[0].double() * 0.01).chunk(2, 1)
    values = silu(gate) * linear
    scale = values.abs().amax(1) / 448
    observed = (values / scale[:, None]).to(E4M3), scale.float()
    args = x, [weight], [torch.full((1, 64), 0.01)], torch.ones(16), torch.tensor([16])
    assert labkit.diagnose(V2, args, {"quant_dtype": E4M3}, observed, "950").matches


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": random_codes(2, 32, 64)}, "npu_format_cast"),
        ({"weight": random_codes(2, 2, 1, 32, 32)}, r"must be \[2, 2, 2, 16, 32\]"),
        ({"weight": nz(random_codes(2, 64, 32))}, r"call for \[2, 32, 64\]"),
        ({"group_list": torch.tensor([3, 1])}, "running totals"),
        ({"x_scale": torch.ones(4, 1)}, "x_scale has shape"),
        ({"weight_scale": torch.ones(2, 10304)}, "limit of 10240"),
    ],
)
def test_both_versions_refuse(a2, changes, message):
    for name, arguments in ((V1, w8a8(**changes)), (V2, listed(w8a8(**changes)))):
        with pytest.raises(ContractError, match=message):
            getattr(a2, name)(**arguments)


@pytest.mark.parametrize(
    ("width", "options", "error", "message"),
    [
        (64, {"weight_scale": None}, ContractError, "needs weight_scale"),
        (32, {"group_index": torch.tensor([2])}, ContractError, "multiple of 64"),
        (10560, {"group_index": torch.tensor([2])}, ContractError, "limit of 10496"),
        (64, {"group_index": torch.tensor([3])}, ContractError, "at most the 2 rows"),
        (64, {"clamp_limit": 0.0}, ContractError, "positive"),
        (64, {"swiglu_mode": 1}, NotModelledError, "never read"),
    ],
)
def test_dequant_swiglu_quant_refuses(a2, width, options, error, message):
    x, usual = torch.ones(2, width, dtype=torch.int32), {"weight_scale": torch.ones(width)}
    with pytest.raises(error, match=message):
        a2.npu_dequant_swiglu_quant(x, quant_mode=1, **usual | options)
