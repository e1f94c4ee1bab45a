"""A sweep's cases are curves, its seeds a band, and any number can be its y."""

import statistics

import pytest

import labkit
from labkit.cli import main
from labkit.explorer.drawing.canvas import Canvas
from tests.support.figures import drawn_words, misplaced_words
from tests.support.page import Page
from tests.support.studies import small_layer, view

SMALL = {"data": "normal", "m": 8, "n": 16}
INT6 = labkit.Quantizer("int", bits=6)
CASES = {"int8": {"recipe": "w8a8-dynamic"}, "_$int6$": {"x_quantizer": INT6}}
Y = "median_token_sqnr_db"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sweep():
    return labkit.sweep("matmul", {"k": [64, 256, 1024]}, cases=CASES, seeds=3, y=Y, **SMALL)


def test_the_table_the_curves_and_the_bands_are_those_of_single_runs(sweep):
    alone = [
        view("matmul", k=256, seed=seed, x_quantizer=INT6, **SMALL).compute().numbers[Y]
        for seed in range(3)
    ]
    table, sheet = sweep.table, sweep._session.sheet
    assert list(table.columns[:3]) == ["case", "k", "seed"] and len(table) == 2 * 3 * 3
    assert list(table[(table.case == "_$int6$") & (table.k == 256)][Y]) == alone
    (axes,) = Canvas().draw(sheet).axes
    mean, deviation = statistics.mean(alone), statistics.stdev(alone)
    first, second = axes.lines
    assert second.get_ydata()[1] == pytest.approx(mean)
    band = sorted(y for x, y in axes.patches[1].get_xy() if x == 256)
    assert band == pytest.approx([mean - deviation, mean + deviation])
    assert first.get_marker() != second.get_marker() and first.get_ls() != second.get_ls()
    words = {text.strip() for text, _ in drawn_words(sheet)[0]}
    assert axes.get_xscale() == "log" and {"64", "256", "1024", "int8", "_$int6$"} <= words
    assert misplaced_words(sheet) == []


def test_the_code_the_record_and_a_pin_keep_cases_seeds_and_y(sweep, tmp_path):
    assert eval(sweep.code).table.equals(sweep.table)
    sweep.pin()
    sweep.set(m=4)
    sweep.export("a.png")
    assert main(["run", "a.json", "--out", "b.png"]) == 0
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_the_command_takes_seeds_and_y(capsys):
    flags = "error --set data=normal --seeds 2 --y peak"
    assert main(["run", *flags.split(), "--sweep", "bits=4,8"]) == 0
    assert "peak, as mean ± standard deviation over the seeds" in capsys.readouterr().out
    assert main(["run", *flags.split()]) == 2


def test_a_click_opens_that_case_at_that_value(sweep):
    wanted = sweep.table.query("case == '_$int6$' and k == 256 and seed == 0")[Y].item()
    Page(sweep).click("_$int6$", "256")
    assert (sweep.settings["x_quantizer"], sweep.numbers[Y]) == (INT6, wanted)


def test_seeds_move_stochastic_rounding_and_are_refused_where_nothing_is_random():
    over, layer = {"x_quantizer.bits": [4]}, small_layer()
    with pytest.raises(labkit.LabError, match="Nothing here is random"):
        labkit.sweep("matmul", over, seeds=3, x_quantizer=INT6, **layer)
    random = INT6.changed(rounding="stochastic", seed=7)
    table = labkit.sweep("matmul", over, seeds=3, x_quantizer=random, **layer).table
    assert list(table.seed) == [7, 8, 9] and table.sqnr_db.nunique() == 3


def test_a_case_from_the_screen_outlives_later_moves():
    found = view("matmul", k=64, x_quantizer=INT6, accumulator="bfloat16", **SMALL)
    wanted = found.compute().sqnr_db
    found.sweep(None, {"mine": found.as_case()})
    found.update(recipe="w8a16")
    found.sweep({"k": [64]}, found.cases)
    assert found.sheet().points["sqnr_db"] == [wanted] == list(eval(found.code).table.sqnr_db)


def test_each_case_is_put_in_words_and_a_pin_sees_that_one_changed():
    found, over = view("matmul", x_quantizer=INT6, **SMALL), {"k": [64]}
    found.sweep(over, {"mine": {}, "theirs": {"recipe": "w8a16"}})
    assert "mine: recipe=custom, x_quantizer(format=int, bits=6," in found.sheet().summary
    found.pin()
    found.sweep(over, {"mine": {"x_quantizer.bits": 5}, "theirs": {"recipe": "w8a16"}})
    assert found.sheet().title == "A (pinned) against B: the cases differ"


def test_a_shorthand_keeps_its_meaning_in_a_sweep():
    both = {"x_quantizer": INT6, "weight_quantizer": INT6, "k": 64, **SMALL}
    table = labkit.sweep("matmul", {"accumulator": ["int10", "int32"]}, **both).table
    assert table.sqnr_db[0] < 10 < table.sqnr_db[1]  # 64 products of 6-bit codes pass 511


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"seeds": 10**9}, "up to 1,000 points"),
        ({"seeds": 0}, "how many to run"),
        ({"seeds": 2, "over": {"seed": [0, 1]}}, "swept too"),
        ({"cases": {str(name): {} for name in range(13)}}, "up to 12 curves"),
        ({"cases": {"a": {"bit": 4}}}, "In the case a: error has no 'bit'"),
        ({"cases": {"a\nb": {}}}, "one line"),
        ({"cases": ["a"]}, "each name its settings"),
        ({"y": "sqnr"}, "Did you mean sqnr_db"),
    ],
)
def test_a_bad_sweep_is_refused(keywords, message):
    with pytest.raises(labkit.LabError, match=message):
        labkit.sweep("error", **{"over": {"bits": [4, 8]}, "data": "normal"} | keywords)
