import math

import pytest
import torch

import labkit
from labkit.explorer.view import View
from labkit.studies import study_named


def passed(found):
    return {verdict.rule for verdict in found.verdicts if verdict.passed}


def test_sqnr_cosine_and_codes():
    found = labkit.compare(torch.tensor([4, 3]).char(), torch.tensor([3, 4]).char())
    assert (found.sqnr_db, found.cosine) == pytest.approx((10 * math.log10(25 / 2), 24 / 25))
    assert (found.unit, found.steps.tolist()) == ("codes", [1, 1])
    assert passed(found) == {"CANN, quantizers"}


def test_ulps_count_across_zero_and_nan_equals_nan():
    observed = torch.tensor([1 + 2**-9, 2**-24, -0.0, math.nan, math.nan]).half()
    golden = torch.tensor([1, -(2**-24), 0, math.nan, 1]).half()
    assert labkit.compare(observed, golden).steps.tolist() == [2, 2, 0, 0, math.inf]


@pytest.mark.parametrize(("wrong", "passes"), [(10, True), (11, False)])
def test_assert_rtol_equal_lets_one_in_a_thousand_be_anything(wrong, passes):
    golden = torch.ones(10_000).half()
    observed = golden.clone()
    observed[:wrong] = 2
    found = labkit.compare(observed, golden)
    assert ("torch_npu assertRtolEqual" in passed(found)) == passes
    assert ("assertRtolEqual" in found.warning) == passes


def test_one_bfloat16_step_fails_assert_rtol_equal_but_is_not_called_wrong():
    found = labkit.compare(torch.tensor([1 + 2**-7, 1]).bfloat16(), torch.ones(2).bfloat16())
    assert passed(found) == {"CANN mixed tolerance", "msprobe Cosine"} and not found.warning


@pytest.mark.parametrize(("times", "levels"), [(1.1, "012"), (1.4, "01"), (1.9, "0"), (3, "")])
def test_canns_ratio_levels(times, levels):
    golden = torch.ones(8, dtype=torch.float64)
    found = labkit.compare(golden.float() + 0.01 * times, golden, baseline=golden.float() + 0.01)
    assert {rule[-1] for rule in passed(found) if "ratios" in rule} == set(levels)


@pytest.mark.parametrize(
    ("observed", "golden"), [(math.nan, 0), (0, math.nan), (math.inf, 0), (math.inf, -math.inf)]
)
def test_a_nan_or_inf_on_one_side_leaves_no_sqnr_or_cosine(observed, golden):
    found = labkit.compare(torch.tensor([2.0, observed]), torch.tensor([2.0, golden]))
    assert math.isnan(found.sqnr_db) and math.isnan(found.cosine)
    assert found.summary == (
        "1 of 2 values differ; 4 of 4 pass rules fail. "
        "No SQNR or cosine: they disagree on NaN or inf at 1 place."
    )


@pytest.mark.parametrize(
    ("observed", "golden", "words"),
    [
        ([1, 2], [1, 2], "All 2 values are equal; none of 7 pass rules fail."),
        ([100, 0], [100.01, 0], "rounded to float16; 1 of 7 pass rules fail. SQNR 80.0 dB"),
        ([1, math.inf], [1, 1e5], "(the golden overflows float16 at 1 place)"),
        ([1, 65504], [1, 1e5], "differ (the golden overflows float16 at 1 place)"),
        ([1, math.inf], [1, math.inf], "1 of 7 pass rules fail. Both hold the same NaN or inf"),
        ([1, 2], [0, 0], "No SQNR or cosine: the golden is all zeros."),
        ([0, 0], [1, 2], "The observed values are all zeros."),
    ],
)
def test_the_summary_agrees_with_the_verdicts(observed, golden, words):
    found = labkit.compare(torch.tensor(observed).half(), torch.tensor(golden).float())
    assert words in found.summary and len(found.summary) <= 220


def test_the_worst_have_exact_places_in_the_observed_shape():
    observed = torch.zeros(128, 1, 256, dtype=torch.int8)
    observed[5, 0, 7], observed[100, 0, 3], observed[9] = -9, 20, 1
    worst = labkit.compare(observed, torch.zeros(128, 256)).worst
    assert [tuple(vars(m).values()) for m in worst[:2]] == [
        ((100, 0, 3), 20, 0, 20),
        ((5, 0, 7), -9, 0, 9),
    ]
    assert len(worst) == 20 and labkit.compare(observed, observed).worst == []
    assert labkit.compare(torch.tensor(1), torch.tensor(3)).worst[0].index == ()


def test_a_transposed_golden_gets_a_hint():
    with pytest.raises(labkit.LabError, match="Transpose one"):
        labkit.compare(torch.ones(2, 3), torch.ones(3, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
@pytest.mark.parametrize("special", [(1, 1), (math.inf, math.inf), (math.nan, 1)])
def test_small_pieces_give_the_same_answer(monkeypatch, dtype, special):
    golden = torch.randn(30, 3, 2, generator=torch.Generator().manual_seed(0)).mul(20).round()
    observed = golden.clone()
    observed.view(-1)[::13] += torch.arange(1, 15)
    observed[-1, -1, -1], golden[-1, -1, -1] = special
    observed, golden = observed.to(dtype).permute(2, 1, 0), golden.permute(2, 1, 0)
    whole = labkit.compare(observed, golden, baseline=golden + 0.5)
    monkeypatch.setattr("labkit.metrics.PIECE", 16)
    split = labkit.compare(observed, golden, baseline=golden + 0.5)
    assert (repr(split), repr(split.worst)) == (repr(whole), repr(whole.worst))
    assert split.steps.equal(whole.steps) and split.mismatches >= 14
    assert (split.sqnr_db, split.cosine) == pytest.approx(
        (whole.sqnr_db, whole.cosine), nan_ok=True
    )


def test_the_lowest_int64_is_not_equal_to_zero():
    assert labkit.compare(torch.tensor([-(2**63)]), torch.tensor([0])).steps.tolist() == [2**63]


@pytest.mark.parametrize(
    ("dtype", "huge"), [(torch.float16, 6e4), (torch.float32, 1e30), (torch.float64, 1e200)]
)
@pytest.mark.parametrize("sides", ["both", "observed", "golden"])
def test_one_huge_value_does_not_hide_the_wrong_values_that_a_rule_passes(dtype, huge, sides):
    golden = torch.ones(40_000, dtype=dtype)
    observed = golden.clone()
    observed[1:4] = 2
    for name, tensor in {"observed": observed, "golden": golden}.items():
        if sides in ("both", name):
            tensor[0] = huge
    shown = View(study_named("compare"), observed=observed, golden=golden).compute()
    assert f"Warning: {3 + (sides != 'both')} wrong value(s) still pass: torch_npu" in shown.summary
    assert len(shown.summary) < 260


# The limits below are those of opbase's ops_precision_standard.
def mixed_passes(observed, golden):
    return "CANN mixed tolerance" in passed(labkit.compare(observed, golden))


@pytest.mark.parametrize(
    ("dtype", "t"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7), (torch.float32, 2**-13)]
)
@pytest.mark.parametrize(("golden", "allowed"), [(0, 1), (1, 2), (-3, 4)])
def test_canns_mixed_tolerance_ends_at_t_times_one_plus_the_golden(dtype, t, golden, allowed):
    golden = torch.full((100,), golden, dtype=dtype)
    at_the_limit = golden + allowed * t
    assert mixed_passes(at_the_limit, golden)
    assert not mixed_passes(at_the_limit.nextafter(golden + 1), golden)


@pytest.mark.parametrize(
    ("dtype", "golden", "errors", "passes"),
    [
        (torch.float16, 0, [0.09], True),  # 99 of 100 are within
        (torch.float16, 0, [0.09, 0.09], False),
        (torch.float16, 0, [0.11], False),  # the cap is 0.1
        (torch.float32, 0, [0.009], True),  # or 0.01
        (torch.float32, 0, [0.011], False),
        (torch.float16, 1024, [32], True),  # or 32 ulp, each of which is 1 here
        (torch.float16, 1024, [33], False),
    ],
)
def test_canns_mixed_tolerance_excuses_one_in_a_hundred_up_to_a_cap(dtype, golden, errors, passes):
    golden = torch.full((100,), golden, dtype=dtype)
    observed = golden.clone()
    observed[: len(errors)] += torch.tensor(errors)
    assert mixed_passes(observed, golden) == passes


@pytest.mark.parametrize(
    ("dtype", "small", "allowed"),
    [
        (torch.float16, 2**-11, 2**-16),
        (torch.bfloat16, 2**-8, 2**-16),
        (torch.float32, 2**-14, 2**-30),
    ],
)
def test_canns_ratios_judge_small_goldens_by_their_absolute_error(dtype, small, allowed):
    def detail(golden, error, places=3):
        goldens = torch.full((8,), golden, dtype=torch.float64)
        observed = goldens.clone()
        observed[:places] += error
        found = labkit.compare(observed.to(dtype), goldens)
        return next(verdict.detail for verdict in found.verdicts if "L0" in verdict.rule)

    assert detail(0, allowed) != "small values"
    assert detail(0, 1.25 * allowed) == "small values"
    assert detail(0, 1.25 * allowed, places=2) != "small values"  # twice max(0, 1) may miss
    assert detail(0.75 * small, small) == "small values"
    assert detail(small, small) != "small values"


@pytest.mark.parametrize(
    ("times", "levels"), [(1.9, "012"), (2.1, "01"), (4.9, "01"), (5.1, "0"), (9.9, "0"), (11, "")]
)
def test_canns_ratio_levels_for_the_one_largest_error(times, levels):
    golden = torch.ones(1000, dtype=torch.float64)
    baseline = golden.float() + 0.01
    observed = baseline.clone()
    observed[0] = 1 + 0.01 * times
    found = labkit.compare(observed, golden, baseline=baseline)
    assert {rule[-1] for rule in passed(found) if "ratios" in rule} == set(levels)
