"""From a peak to a scale and codes, on worked cases."""

import pytest
import torch

from labkit.ascend.chips import Habits
from labkit.ascend.formats.records import HIF8, INT4, INT8
from labkit.ascend.formats.rounding import decode, encode
from labkit.ascend.formats.scales import to_e8m0
from labkit.ascend.tiling import by_tiles, once_per_band
from labkit.ascend.vector import quantize_by_peak


@pytest.mark.parametrize(
    "scaling", ["divide", "reciprocal", "multiplier", "peak-reciprocal", "unit"]
)
@pytest.mark.parametrize("keep_ratio", [True, False])
def test_every_route_takes_the_peak_to_the_top_and_leaves_its_input(scaling, keep_ratio):
    rows = [[-14.0, 2.5, 7.5], [0.0, 0.0, 0.0]]
    x = torch.tensor(rows)
    codes, scale, _ = quantize_by_peak(x, INT4, Habits(scaling=scaling), keep_ratio=keep_ratio)
    assert codes.tolist() == [[-7, 1, 4], [0, 0, 0]]
    assert scale.tolist() == [[2.0], [0.0]]
    assert x.tolist() == rows


def test_values_beyond_a_given_peak_clip():
    x = torch.tensor([[300.0, -300.0, 1.25]]).half()
    found = quantize_by_peak(x, INT8, Habits(), peak=torch.tensor(127.0))
    assert found.codes.tolist() == [[127, -128, 1]]
    assert found.ratio.tolist() == [[300.0, -300.0, 1.25]]


@pytest.mark.parametrize(("caps", "last_scale"), [(True, 0.5), (False, torch.inf)])
def test_a_floor_on_the_multiplier_caps_the_scale(caps, last_scale):
    x, habits = torch.tensor([[254.0, 3.0], [torch.inf, 0.0]]), Habits(caps_infinite_scale=caps)
    codes, scale, _ = quantize_by_peak(x, INT8, habits, min_multiplier=2.0)
    assert scale.tolist() == [[0.5], [last_scale]]
    assert codes[0].tolist() == [127, 6]


def test_a_nan_whose_top_bits_read_as_inf_still_gives_zero():
    x = torch.tensor([0x7F800001, 0x7F800000], dtype=torch.int32).view(torch.float32)
    assert decode(encode(x, HIF8), HIF8).tolist() == [0.0, 32768.0]


def test_an_e8m0_byte_is_the_exponent_plus_127():
    scale = torch.tensor([1.0, 1.99, 0.25, 2.0**127, 2.0**-127, 0.0, torch.nan])
    assert to_e8m0(scale).tolist() == [127, 127, 125, 254, 0, 0, 255]


def test_tiles_side_by_side_read_their_rows_once():
    x, reads = torch.arange(8.0).reshape(2, 4, 1), []

    def read(index):
        reads.append(index)
        return x[index[:-1]]

    rows = once_per_band(read)
    y = by_tiles(lambda index: {"y": rows(index)}, (2, 4, 3), {"y"}, (2, 1))["y"]
    assert y.equal(x.expand(2, 4, 3)) and len(reads) == 4
