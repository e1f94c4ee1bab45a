"""Every code, midpoint and neighbour of the narrow formats, against outside oracles."""

import en_dtypes
import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import RoundMode, formats
from hypothesis import given
from hypothesis import strategies as st

from labkit.ascend.formats.packing import pack_nibbles, unpack_nibbles
from labkit.ascend.formats.records import E1M2, E2M1, E4M3, E5M2, HIF8, INT4, signed_int
from labkit.ascend.formats.rounding import decode, encode, grid, narrow
from labkit.ascend.formats.scales import store_scale

ORACLES = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    E2M1: ml_dtypes.float4_e2m1fn,
    HIF8: en_dtypes.hifloat8,
    E1M2: en_dtypes.float4_e1m2,
}
GFLOAT = {
    E4M3: formats.format_info_ocp_e4m3,
    E5M2: formats.format_info_ocp_e5m2,
    E2M1: formats.format_info_ocp_e2m1,
}
MODES = {
    "even": RoundMode.TiesToEven,
    "away": RoundMode.TiesToAway,
    "zero": RoundMode.TowardZero,
    "floor": RoundMode.TowardNegative,
}


def name(fmt):
    return fmt.name


def hard_values(fmt):
    points = torch.cat([grid(fmt), (grid(fmt)[1:] + grid(fmt)[:-1]) / 2]).float()
    every_half = torch.arange(2**16).short().view(torch.float16).float()
    beside = [points.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    return torch.cat([points, *beside, every_half[every_half.isfinite()]])


@pytest.mark.parametrize("fmt", ORACLES, ids=name)
def test_every_code_has_the_oracles_value(fmt):
    codes = np.arange(2**fmt.bits, dtype=np.uint8)
    ours = decode(torch.from_numpy(codes), fmt).numpy()
    np.testing.assert_array_equal(ours, codes.view(ORACLES[fmt]).astype(np.float32))


@pytest.mark.parametrize("fmt", [E4M3, E5M2, E2M1, HIF8], ids=name)
def test_codes_equal_the_oracles_cast_once_clamped(fmt):
    x = hard_values(fmt)
    theirs = x.clamp(fmt.min, fmt.max).numpy().astype(ORACLES[fmt]).view(np.uint8)
    np.testing.assert_array_equal(encode(x, fmt).view(torch.uint8).numpy(), theirs)


@pytest.mark.parametrize("fmt", GFLOAT, ids=name)
@pytest.mark.parametrize("rule", MODES)
def test_every_rounding_rule_equals_gfloat(fmt, rule):
    x = hard_values(fmt)
    theirs = gfloat.round_ndarray(GFLOAT[fmt], x.double().numpy(), MODES[rule], sat=True)
    np.testing.assert_array_equal(decode(encode(x, fmt, rule), fmt).numpy(), theirs)


@pytest.mark.parametrize("rule", MODES)
def test_casts_to_16_bits_equal_gfloat(rule):
    x = torch.cat([torch.randn(5000) * 100, torch.arange(2048, 2200.0), -torch.arange(256, 300.0)])
    for dtype, info in (
        (torch.half, formats.format_info_binary16),
        (torch.bfloat16, formats.format_info_bfloat16),
    ):
        theirs = gfloat.round_ndarray(info, x.double().numpy(), MODES[rule])
        np.testing.assert_array_equal(narrow(x, dtype, rule).double().numpy(), theirs)


@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_round_like_python_and_saturate(bits):
    x, top = hard_values(signed_int(bits)), 2 ** (bits - 1)
    assert encode(x, signed_int(bits)).tolist() == [
        min(max(round(v), -top), top - 1) for v in x.tolist()
    ]


@pytest.mark.parametrize("fmt", [*ORACLES, INT4], ids=name)
def test_inf_saturates_and_nan_gives_zero(fmt):
    x = torch.tensor([torch.inf, -torch.inf, torch.nan])
    assert decode(encode(x, fmt), fmt).tolist() == [fmt.max, fmt.min, 0]


def test_int4_packs_the_earlier_code_into_the_lower_nibble():
    codes = torch.tensor([[1, -8, -2, 7, 0, 0, 0, 3]], dtype=torch.int8)
    assert pack_nibbles(codes, torch.int32).tolist() == [[0x30007E81]]


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=9))
def test_unpacking_equals_shifts_on_python_integers(words):
    expected = [((word >> 4 * i & 15) ^ 8) - 8 for word in words for i in range(8)]
    assert unpack_nibbles(torch.tensor(words, dtype=torch.int32), INT4).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "kept"),
    [("19-bit", 1 + 2**-10), ("19-bit-rounded", 1 + 2**-9), ("bf16", 1), ("e8m0", 2)],
)
def test_what_is_left_of_a_stored_scale(kind, kept):
    assert store_scale(torch.tensor([1 + 2**-10 + 2**-11]), kind).item() == kept
