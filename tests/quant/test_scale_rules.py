import pytest
import torch

from labkit.ascend.formats.records import E2M1, E4M3, INT4, INT8, UINT8
from labkit.quant.scales import affine_scale, mx_scale, static_scale, stored_scale, symmetric_scale
from labkit.quant.transforms.base import channel_stats


def test_a_peak_lands_on_the_top_code():
    peak = torch.tensor([14.0, 0.0])
    assert symmetric_scale(peak, INT4).tolist() == [2, 0]
    assert symmetric_scale(peak, E4M3).tolist() == [1 / 32, 0]
    assert symmetric_scale(peak, INT8, top=28).tolist() == [0.5, 0]


@pytest.mark.parametrize(
    ("low", "high", "fmt", "expected"),
    [
        (-10.0, 500.0, INT8, (2, -123)),
        (-10.0, 500.0, UINT8, (2, 5)),
        (3.0, 30.0, INT4, (2, -8)),  # widened down to zero
        (-30.0, -3.0, INT4, (2, 7)),
        (0.0, 0.0, INT8, (0, 0)),
    ],
)
def test_an_affine_scale_uses_every_code(low, high, fmt, expected):
    assert affine_scale(torch.tensor(low), torch.tensor(high), fmt) == expected


def test_an_mx_scale_is_the_peaks_power_of_two_less_the_formats():
    peak = torch.tensor([4.0, 7.9, 8.0])
    assert mx_scale(peak, E2M1).tolist() == [1, 1, 2]  # its largest value is 1.5 * 2^2
    assert mx_scale(peak, E4M3).tolist() == [2**-6, 2**-6, 2**-5]  # 1.75 * 2^8


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([-254.0, 1.0], {}, (2, 0)),
        ([-254.0, 1.0], {"clip": 0.25}, (0.5, 0)),
        ([-10.0, 500.0], {"asymmetric": True, "clip": 0.5}, (1, -123)),
        ([0.0, 0.0], {"asymmetric": True}, (1, 0)),
        ([1e-9, 0.0], {}, (2**-14, 0)),  # float16's smallest normal number
        ([127.01, 0.0], {}, (1, 0)),  # float16 has nothing between 1 and 1.001
    ],
)
def test_a_static_scale_is_held_in_the_models_dtype(x, options, expected):
    scale, offset = static_scale(channel_stats(torch.tensor([x])), torch.float16, **options)
    assert (scale.tolist(), offset.tolist()) == ([expected[0]], [expected[1]])


def test_a_stored_scale_is_never_zero_or_infinite():
    scale = torch.tensor([0.0, 1.0001, 1e9])
    assert stored_scale(scale, torch.float16).tolist() == [2**-24, 1, 65504]
