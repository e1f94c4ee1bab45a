"""A sweep stars only a choice that can run, and a pinned pair credits only what it compared."""

import math
import statistics

import pytest
import torch

import labkit
from labkit.explorer.drawing.canvas import Canvas
from labkit.studies import study_named, study_names
from tests.support.figures import drawn_words, misplaced_words, words_of
from tests.support.studies import inputs_of, small_layer, values_of, view

WITH_SETTINGS = [name for name in study_names() if study_named(name).settings.model_fields]


def marked(sheet, marker):
    """The points that carry this marker, in each panel."""
    return [
        [
            tuple(point)
            for line in axes.lines
            if line.get_marker() == marker
            for point in line.get_xydata().tolist()
        ]
        for axes in Canvas().draw(sheet).axes
    ]


def runnable(found, setting, values):
    """Each value's result, computed alone, if nothing refuses it."""
    start, results = getattr(found.settings, setting), {}
    for value in values:
        found.update(**{setting: value})
        try:
            result = found.compute()
        except labkit.LabError:
            continue
        said = {name: result.numbers.get(name, True) for name in ("fits", "servable")}
        if not result.refusal and all(said.values()):
            results[found.settings.checked(setting, value)] = result
    found.update(**{setting: start})
    return results


@pytest.mark.parametrize("name", WITH_SETTINGS)
def test_the_starred_point_runs_and_none_that_runs_beats_it(name, tmp_path, monkeypatch):
    given = inputs_of(name, tmp_path, monkeypatch)
    if "weight" in study_named(name).tensors and not given:
        given = small_layer()
    found, swept = view(name, **given), 0
    if "chip" in found.relevant:
        found.update(chip="A2")
    for setting in found.relevant:
        values = values_of(found, setting)
        values = values[:: 1 + len(values) // 6]
        results = runnable(found, setting, values)
        if not results:
            continue
        found.sweep({setting: values})
        sheet, swept = found.sheet(), swept + 1
        found.sweep(None)
        ranked = [(key, each.best) for key, each in sheet.measures.items() if each.best]
        if found.study.role_of(setting) != "choice" or not ranked:
            assert f"best_point_{setting}" not in sheet.numbers and not any(marked(sheet, "*"))
            continue
        key, best = ranked[0]
        scores = [result.numbers[key] for result in results.values()]
        starred = results[sheet.numbers[f"best_point_{setting}"]].numbers[key]
        assert starred == (max if best == "highest" else min)(scores), setting
        assert len(marked(sheet, "x")[0]) == len(values) - len(results), setting
    assert swept


@pytest.mark.parametrize("name", WITH_SETTINGS)
def test_each_slider_has_a_quantity_and_a_unit_for_its_axis(name):
    fields = study_named(name).settings.described()
    assert [key for key, field in fields.items() if "minimum" in field and not field["axis"]] == []


def test_tiles_that_the_chip_refuses_are_crossed_and_never_starred():
    # int8 tiles come in rows of 32. 128 x 128 bytes fill a quarter of L0A, and their sums half L0C.
    sheet = view("tiles", {"n": [16, 32, 112, 128]}).sheet()
    assert marked(sheet, "*") == [[(32, 25)]] and marked(sheet, "x") == [[(16, 25), (112, 50)]]
    assert sheet.tables[0][1]["best"] == [False, True, False, False]
    assert "2 of 4 points are refused" in sheet.summary and "nL0 (elements)" in words_of(sheet)
    none = view("tiles", {"n": [16, 112]}).sheet()
    assert marked(none, "*") == [[]] and "best_point_n" not in none.numbers


def test_a_format_that_the_named_chip_lacks_is_not_starred():
    over, heavy = {"format": ["int", "e4m3"]}, {"data": "heavy-tailed", "tail": 2}
    for chip, best in (("auto", "e4m3"), ("950", "e4m3"), ("A2", "int")):
        assert view("error", over, chip=chip, **heavy).sheet().numbers["best_point_format"] == best


def test_a_chip_that_refuses_does_not_count_as_agreeing():
    sheet = view("chips", {"dtype": ["float16", "bfloat16"]}).sheet()
    assert sheet.numbers["best_point_dtype"] == "float16" and "310P model refuses" in sheet.summary


def test_channels_shows_both_sides_of_smoothing_and_stars_neither():
    sheet = view("channels", {"smooth": [0, 0.5, 1]}).sheet()
    assert marked(sheet, "*") == [[], []] and misplaced_words(sheet) == []
    assert sheet.numbers["channel_ratio_min"] == pytest.approx(1)
    assert "The weight's largest channel" in sheet.summary


@pytest.mark.parametrize("bits", [None, [4, 8]])
def test_seeds_give_a_mean_and_a_spread(bits):
    each = [view("error", data="outliers", seed=seed).compute().sqnr_db for seed in range(4)]
    over = {"seed": range(4)} | ({"bits": bits} if bits else {})
    sheet, at = view("error", over, data="outliers").sheet(), " at bits=8" if bits else ""
    mean, deviation = statistics.mean(each), statistics.stdev(each)
    assert sheet.numbers[f"sqnr_db_mean{at}"] == pytest.approx(mean)
    assert sheet.numbers[f"sqnr_db_std{at}"] == pytest.approx(deviation)
    assert f"{mean:.1f} dB ± {deviation:.2g} dB{at}" in sheet.summary
    assert marked(sheet, "*") == [[], []] and not any(sheet.tables[0][1]["best"])
    assert misplaced_words(sheet) == []


def test_the_mildest_data_is_not_recommended():
    sheet = view("error", {"outlier_size": [1, 10, 100]}, data="outliers").sheet()
    words = [text for text, _ in drawn_words(sheet)[0]]
    assert {"Outlier size (times the other channels)", "SQNR (dB)"} <= set(words)
    assert marked(sheet, "*") == [[], []] and "mean ± standard deviation" in sheet.summary


def test_a_pair_whose_data_differ_credits_no_setting():
    found = view("error", x=[[14, 0.25, 2.5, 0]])
    found.pin()
    found.update(x=[[14, 0.25, 2.5, 0]], clip=0.5)
    assert found.sheet().title == "A (pinned) against B: Clip 1 → 0.5"
    found.update(x=[[14, 9, 2.5, 0]])  # which has the same label
    assert found.sheet().title == "A (pinned) against B: the data differ"
    assert "cannot be credited to Clip 1 → 0.5" in found.sheet().summary
    found = view("error", data="normal")
    found.pin()
    found.update(seed=1, bits=4)
    assert found.sheet().title == "A (pinned) against B: the data differ (Seed 0 → 1)"


def test_a_pin_stays_beside_a_sweep(tmp_path):
    # At four bits, clip 1 leaves errors of 0.25 and 0.5, and clip 0.5 also cuts 14 to 7.
    found = view("error", x=[[14, 0.25, 2.5, 0]], bits=4, clip=0.5)
    found.pin()
    found.sweep({"clip": [0.5, 1]})
    sheet = found.sheet()
    assert sheet.title == "A (pinned) against B: B is swept over clip"
    assert f"(+{10 * math.log10(49.3125 / 0.3125):.1f} dB)" in sheet.summary
    assert [len(row) for row in sheet.rows] == [2, 2, 1, 1] and misplaced_words(sheet) == []
    found.pin()
    for over in ({"clip": [0.2, 0.5, 1]}, {"seed": [0, 1]}, None):
        found.sweep(over)
        sheet = found.sheet()
        assert len({len(column) for column in sheet.overview.values()}) == 1
        assert misplaced_words(sheet) == []


def test_each_side_rings_only_the_outliers_that_it_has():
    x = torch.ones(8, 64)
    x[:, 37] = 16  # smoothing at 0.5 leaves 4 times the median, which is no outlier
    found = view("channels", x=x, weight=torch.ones(16, 64))
    found.pin()
    found.update(smooth=0.5)
    pinned, now = Canvas().draw(found.sheet()).axes[:2]
    assert "largest outliers" in pinned.get_legend_handles_labels()[1]
    assert "largest outliers" not in now.get_legend_handles_labels()[1]
    assert "Channel 37" not in found.sheet().summary.splitlines()[-1]


def test_the_error_map_rings_only_an_error_that_stands_out():
    assert "circle" not in words_of(view("error").sheet())
    assert "circle" in words_of(view("error", clip=0.5).sheet())
