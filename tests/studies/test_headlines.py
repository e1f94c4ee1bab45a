"""What the studies say, against worked values."""

import math

import pytest
import torch

import labkit
from labkit.explorer.view import View
from labkit.extras.kernels.simulation import Simulation, Task
from labkit.studies import study_named
from tests.support.figures import drawn_words, misplaced_words, words_of


def view(name, **values):
    return View(study_named(name), **values)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("error", {}), ("scales", {"granularity": "tensor"}), ("matmul", {"weight": torch.eye(32)})],
)
def test_a_loud_token_does_not_hide_the_rest(name, settings):
    # The step is 1, so the three quiet tokens vanish. The padding does not count.
    x = torch.tensor([127, 0.25, 0.25, 0.25, 0])[:, None].repeat(1, 32)
    result = view(name, x=x, **settings).compute()
    assert result.sqnr_db > 40 and (result.median_token_sqnr_db, result.ruined_share) == (0, 0.75)
    assert "median token has 0.0 dB, and 75.0% of tokens are ruined" in result.summary


@pytest.mark.parametrize(("granularity", "shape"), [("channel", (130, 1)), ("group", (1, 32))])
def test_the_median_token_under_scales_that_cut_across_tokens(granularity, shape):
    x = torch.randn(130, 96) * torch.rand(130, 1)
    scale = (
        torch.kron(torch.nn.functional.max_pool2d(x.abs()[None], shape)[0], torch.ones(shape)) / 7
    )
    each = 10 * (x.square().sum(1) / ((x / scale).round() * scale - x).square().sum(1)).log10()
    result = view("scales", x=x, bits=4, granularity=granularity, group_size=32).compute()
    assert result.median_token_sqnr_db == pytest.approx(float(each.median()), abs=1e-3)
    assert result.ruined_share == pytest.approx(float((each < 6).float().mean()))


def test_an_outlier_channel_is_named_and_marked_and_the_remedies_are_worked():
    x, weight = torch.ones(8, 64), torch.ones(16, 64)
    x[:, 37] = 50
    found = view("channels", x=x, weight=weight, smooth=0.5)
    result = found.compute()
    assert (result.outlier_channels, result.outlier_tokens) == ("37", "")
    assert "37" in [text for text, _ in drawn_words(found.sheet())[0]]
    assert (result.channel_ratio, result.weight_ratio) == pytest.approx((50**0.5, 50**0.5))
    # A lone value is spread evenly by a Hadamard matrix: 50 / sqrt(64) in each channel.
    rotated = view("channels", x=x * (x > 1), rotate=True).compute()
    assert rotated.channels.peak_after == pytest.approx([6.25] * 64)
    assert "needs the weight" in rotated.summary


def test_one_bad_value_is_listed_at_its_exact_place(tmp_path):
    golden = torch.ones(128, 256).half()
    observed = golden.clone()
    observed[5, 7] = 3
    explorer = labkit.explore("compare", observed=observed, golden=golden)
    table = explorer._view.compute().tables
    assert [column[0] for column in table["worst"].values()] == ["[5, 7]", 3, 1, 1536]
    at = table["map"]["largest_distance"].argmax()
    assert (table["map"]["row"][at], table["map"]["column"][at]) == (5, 7)
    assert "[5, 7]" in words_of(explorer._session.sheet)
    explorer.set(observed=torch.tensor([2, math.nan]), golden=torch.tensor([2.0, 0]))
    assert "inf dB" not in repr(explorer) and misplaced_words(explorer._session.sheet) == []


def test_a_saved_case_is_drawn_at_the_calls_own_rows(tmp_path):
    x = torch.randn(128, 32) * 20 + 40
    observed = x.round().clamp(-128, 127).char()
    observed[48:64] = 0
    arguments = (x, torch.ones(1), None, torch.qint8)
    result = view(
        "faults", case=labkit.diagnose("npu_quantize", arguments, {}, observed).save(tmp_path)
    ).compute()
    cells = result.map.columns
    assert set(cells["row"][cells["largest_distance"] > 0]) == set(range(48, 64))
    assert "rows 48..63" in result.summary and all(
        48 <= eval(p)[0] < 64 for p in result.worst.place
    )


def test_each_line_of_the_fixpipe_has_one_cause():
    # 1 has no bits to cut, and float16 holds every sum up to 2^11.
    table = view("fixpipe", scale=1).compute().golden
    assert not table.full_scale_only_percent.any() and not table.cast_first_only_percent.any()
    assert set(table.no_saturation_only_percent[table.magnitude_bits > 16]) == {100}
    table = view("fixpipe", scale=2**-6).compute().golden
    assert not table.no_saturation_only_percent.any()
    assert not table.cast_first_only_percent[table.magnitude_bits <= 11].any()
    assert set(table.cast_first_only_percent[table.magnitude_bits > 16]) == {100}


def test_profile_bars_carry_their_time_and_a_long_name(tmp_path):
    name = "aclnnQuantMatmulV5_QuantBatchMatmulV3_QuantBatchMatmulV3"
    (tmp_path / "k.csv").write_text(f"Type,Duration(us)\n{name},1234.5\nAdd,10\n")
    sheet = view("profile", path=tmp_path / "k.csv").sheet()
    words = [text for text, _ in drawn_words(sheet)[0]]
    assert name in words and "1,234.5 µs (99%), 1×" in words and misplaced_words(sheet) == []


def test_a_simulation_keeps_the_shapes_that_were_run(monkeypatch):
    monkeypatch.setattr("labkit.extras.kernels.studies.simulation.missing_tool", lambda: None)
    monkeypatch.setattr(
        "labkit.extras.kernels.studies.simulation.simulate",
        lambda call: Simulation(1, [Task("AIC_0", 0, 1)]),
    )
    explorer = labkit.explore("simulation", m=32)
    explorer.set(m=96)
    assert {"32x128x128", "96x128x128"} <= set(eval(explorer.code)._view.compute().tiles.tile)
