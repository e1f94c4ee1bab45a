"""Each thing to try, clicked in order as a reader would, shows what its claim says."""

import numpy as np
import pytest

import labkit
from labkit.studies import study_named, study_names
from tests.support.figures import misplaced_words
from tests.support.page import Page


def gains(now, pinned, decibels):
    return round(now.sqnr_db - pinned.sqnr_db) == decibels


def all_but_one_ruined(result):
    return result.ruined_share == 255 / 256


def storage_loss(result, choice):
    table = result.storage
    return table.sqnr_db[table.choice.index("fp32")] - table.sqnr_db[table.choice.index(choice)]


def alone_db(result, term):
    return result.budget.sqnr_db[result.budget.term.index(term)]


def grows_in_the_weight(result):
    x, weight = result.channels, result.weight
    return (x.peak_after < x.peak)[x.outlier].all() and (weight.peak_after > weight.peak)[
        x.outlier
    ].all()


def in_stripes(result):
    columns = (result.map.peaks > 0).sum(0)
    return np.sort(columns)[-4:].sum() > columns.sum() / 2


def passes(result, rule):
    return result.verdicts.passed[result.verdicts.rule.index(rule)]


def differ_by_one(result):
    codes = np.array(list(result.differences.codes.values()))
    return (codes.max(0) - codes.min(0) == 1).all()


def where(table, column):
    return {name for name, value in zip(table.recipe, column, strict=True) if value}


def one_channel_leads(result):
    leaders = result.tensors["key_quantized"][0].abs().argmax(1)
    return leaders.bincount().max() > len(leaders) / 2


def mostly_zero(result):
    codes = result.tensors["probability_codes"][0].numpy()
    return (codes[np.tril_indices(len(codes))] == 0).mean() > 0.5


# Each check gets the result and the pinned one.
CHECKS = {
    "error": {
        "Clip": lambda r, p: gains(r, p, 8) and round(r.clipped_share, 2) == 0.02,
        "FP4": lambda r, p: r.flushed_share < p.flushed_share and r.sqnr_db > p.sqnr_db,
        "Two bits": lambda r, p: round(r.sqnr_db - r.theory_db) == 11 and r.flushed_share > 0.9,
        "Truncate": lambda r, p: gains(r, p, -6),
        "One loud token": lambda r, p: r.sqnr_db > 25 and all_but_one_ruined(r),
        "Heavy tails": lambda r, p: gains(r, p, 22),
        "No tails": lambda r, p: gains(r, p, -8),
    },
    "scales": {
        "Per channel": lambda r, p: 19 < r.sqnr_db - p.sqnr_db < 21,
        "Per token": lambda r, p: all_but_one_ruined(p) and r.ruined_share == 0,
        "Percentile": lambda r, p: gains(r, p, -42),
        "Smaller groups": lambda r, p: (
            gains(r, p, 1) and 0.2 < r.bits_per_value - p.bits_per_value < 0.3
        ),
        "Least squares": lambda r, p: gains(r, p, 1) and r.bits_per_value == p.bits_per_value,
        "Storage": lambda r, p: (
            storage_loss(r, "bf16") <= 0 < storage_loss(r, "bf16 read-back") < 0.5
            and 0 < storage_loss(r, "bf16 reciprocal") < 0.5
            and storage_loss(r, "e8m0") > 4
        ),
    },
    "channels": {
        "Smooth": lambda r, p: grows_in_the_weight(r),
        "Rotate": lambda r, p: r.outlier_channels and r.channel_ratio < 5,
        "An outlier token": lambda r, p: (
            r.tokens.peak[0] > 1000 * np.median(r.tokens.peak)
            and r.tokens.peak_after[0] > 100 * np.median(r.tokens.peak_after)
        ),
    },
    "matmul": {
        "Smooth": lambda r, p: gains(r, p, 11),
        "Too smooth": lambda r, p: r.largest_cause == "weight rounding" and r.sqnr_db < p.sqnr_db,
        "Rotate": lambda r, p: gains(r, p, 13),
        "Clip hard": lambda r, p: r.largest_cause == "activation clipping",
        "One loud token": lambda r, p: r.sqnr_db > 30 and all_but_one_ruined(r),
        "Per token": lambda r, p: (
            r.ruined_share == 0 and r.median_token_sqnr_db > p.median_token_sqnr_db + 30
        ),
        "GPTQ": lambda r, p: r.sqnr_db > p.sqnr_db + 3,
        "bfloat16": lambda r, p: (
            round(alone_db(p, "output cast") - alone_db(r, "output cast")) == 18
            and r.shares["output_cast_share"] < 0.01
        ),
        "Longer tiles": lambda r, p: gains(r, p, 7),
        "Wrap round": lambda r, p: r.headroom_bits < 0 and r.sqnr_db < p.sqnr_db - 10,
    },
    "recipes": {
        "950": lambda r, p: where(r.recipes, r.recipes.refusal) == {"w4a8"},
        "Smooth": lambda r, p: (
            gains(r, p, 11)
            and round(r.each["w8a8-dynamic_sqnr_db"] - p.each["w8a8-dynamic_sqnr_db"]) == 10
        ),
        "float16": lambda r, p: (
            r.refusal
            and "w8a8-dynamic" in where(r.recipes, r.recipes.unservable)
            and not labkit.prepare([[1.0]], "w8a8-dynamic", chip="A2").unservable
        ),
        "SSZ": lambda r, p: gains(r, p, 2),
        "SSZ misleads": lambda r, p: gains(r, p, -20),
        "One loud token": lambda r, p: (
            where(r.recipes, r.recipes.ruined_share) == {"w8a8-static"}
            and r.each["w8a8-static_sqnr_db"] > 30
        ),
    },
    "fixpipe": {
        "ReLU": lambda r, p: r.steps.smallest_sum[1:3] == [r.steps.smallest_sum[0] + 100_000, 0],
        "Upstream's inputs": lambda r, p: r.golden_wrong_share == 0,
        "Saturate": lambda r, p: (
            r.scale_19_bit == 1 and r.saturated_share > 0.5 and r.steps.largest_sum[-1] == 65504
        ),
        "Offset": lambda r, p: f"{int(r.word, 16):064b}"[18:27] == "000000101",
    },
    "tiles": {
        "Too wide": lambda r, p: r.each["L0C_share"] == 2 and not r.fits,
        "Full": lambda r, p: r.fits and r.each["L0B_share"] == r.each["L0C_share"] == 1,
    },
    "chips": {
        "Dynamic": lambda r, p: (
            r.each["A3 model mismatches"] == 0
            and 0 < r.each["950 model mismatches"] <= r.most_mismatches < 0.01 * 256 * 576
            and differ_by_one(r)
        ),
        "bfloat16": lambda r, p: (
            "310P model refuses" in r.summary and "must be float16" in r.summary
        ),
    },
    "faults": {
        "Ties": lambda r, p: r.largest_distance == 1 and passes(r, "CANN, quantizers"),
        "Wraparound": lambda r, p: r.causes == "wraparound" and in_stripes(r),
        "A tail tile": lambda r, p: (
            r.causes == "region" and not r.map.peaks[:32].any() and not r.map.peaks[:, :32].any()
        ),
        "Noise": lambda r, p: r.causes == "unexplained",
    },
    "attention": {
        "Keys per channel": lambda r, p: gains(r, p, 8) and one_channel_leads(r),
        "FP8 attention": lambda r, p: gains(r, p, -8) and sum(r.budget.share[:2]) > 0.9,
        "Small probabilities": lambda r, p: gains(r, p, 3) and mostly_zero(p),
    },
    "checkpoint": {
        "Asymmetric W8A16": lambda r, p: r.largest_cause == "offset's sign" and r.sqnr_db < 6,
        "Static W8A8": lambda r, p: r.largest_cause == "16-bit reciprocal",
        "Dynamic W8A8": lambda r, p: r.largest_cause == "output cast" and r.sqnr_db > 50,
    },
}


def chosen(page):
    return [preset["name"] for preset in page.state["presets"] if preset["chosen"]]


@pytest.mark.parametrize("name", [name for name in study_names() if study_named(name).presets])
def test_each_claim_holds(name, tmp_path):
    inputs = {"folder": labkit.example_checkpoint(tmp_path)} if name == "checkpoint" else {}
    explorer = labkit.explore(name, **inputs)
    view, page = explorer._view, Page(explorer)
    assert [preset["name"] for preset in page.state["presets"]] == list(CHECKS[name])
    for label, check in CHECKS[name].items():
        page.ask("preset", name=label)
        assert chosen(page) == [label] and page.state["current"] and not page.state["status"], label
        assert check(view.compute(), view.pinned and view.pinned.compute()), label
        assert misplaced_words(explorer._session.sheet) == [], label


def test_a_claim_goes_with_its_settings_and_with_the_users_own_data():
    explorer = labkit.explore("error", seed=5, symmetric=False)
    page = Page(explorer)
    page.ask("preset", name="Two bits")
    assert explorer.code == "labkit.explore('error', tensor='weight', bits=2)"
    page.move("bits", 3)
    assert chosen(page) == []
    explorer.set(x=[[1.0, 2.0]])
    assert page.state["presets"] == []
