"""What the panels of `error` and `scales` hold, on worked cases and when work is done in pieces."""

import math

import numpy as np
import pytest
import torch

from labkit.explorer.drawing.canvas import Canvas
from tests.support.figures import words_of
from tests.support.studies import view

# At four bits its scale is 1. The errors are 0, -0.25, -0.25 and +0.4.
ROW = torch.tensor([[7.0, 0.25, 1.25, -2.4]])
ENERGY = 7**2 + 0.25**2 + 1.25**2 + 2.4**2


def test_each_error_lands_in_its_bin_and_on_its_place():
    result = view("error", x=ROW, bits=4).compute()
    bins = zip(result.errors.from_steps, result.errors.percent, strict=True)
    assert {start: share for start, share in bins if share} == {-0.25: 50, 0: 25, 0.375: 25}
    assert result.map.peaks.tolist() == [pytest.approx([0, 0.25, 0.25, 0.4])]


def test_the_clipping_panel_draws_the_actual_error_and_the_theory_under_their_names():
    axes = Canvas().draw(view("error", x=ROW, bits=4).sheet()).axes[3]
    at_clip_1 = {line.get_label(): line.get_ydata()[-1] for line in axes.lines}
    assert at_clip_1["actual"] == pytest.approx(10 * math.log10(ENERGY / 0.285))
    # Each value inside the grid adds 1/12, and the peak, which is its end, adds nothing.
    assert at_clip_1["noise theory"] == pytest.approx(10 * math.log10(ENERGY / (3 / 12)))


def test_the_spread_counts_scales_by_their_power_of_two():
    x = 7 * torch.tensor([[1.0], [8.0], [8.0], [8.0]])
    spread = view("scales", x=x, bits=4).compute().scales
    filled = spread.percent > 0
    assert spread.percent[filled].tolist() == [25, 75]
    assert spread.from_log2_scale[filled] == pytest.approx([0, 3], abs=0.11)


def test_the_storage_panel_gives_what_each_type_loses():
    # The exact scale is 1.5, with errors of 0 and 0.5. E8M0 makes it 2, with errors of 0.5 and 1.
    sheet = view("scales", x=torch.tensor([[10.5, 1.0]]), bits=4).sheet()
    assert f"{10 * math.log10(1.25 / 0.25):.3f}" in words_of(sheet).split()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("error", {"bits": 4, "clip": 0.3, "symmetric": False}),
        ("error", {"format": "e4m3", "rounding": "zero"}),
        ("scales", {"granularity": "block", "group_size": 32, "calibration": "percentile"}),
        ("scales", {"granularity": "group", "group_size": 64, "format": "e4m3"}),
    ],
)
def test_work_in_pieces_gives_the_numbers_of_work_in_one(monkeypatch, name, settings):
    random = torch.Generator().manual_seed(0)
    x = (torch.randn(101, 200, generator=random) * torch.rand(101, 1, generator=random)).half()
    expected = view(name, x=x, **settings).compute()
    monkeypatch.setattr("labkit.studies.core.data.WHOLE_VALUES", 1)
    monkeypatch.setattr(
        "labkit.studies.core.sampling._PIECE_VALUES", 2000 if name == "scales" else 300
    )
    monkeypatch.setattr("labkit.quant.distribution._MOST_SUMS", 3000)
    found = view(name, x=x, **settings).compute(whole=True)
    assert found.numbers == pytest.approx(expected.numbers) and found.origin == expected.origin
    for title, table in expected.tables.items():
        for column, values in table.items():
            wanted = np.asarray(values).tolist()
            if isinstance(wanted[0], float):
                wanted = pytest.approx(wanted, abs=1e-5)
            assert np.asarray(found.tables[title][column]).tolist() == wanted, (title, column)
