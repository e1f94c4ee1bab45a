import math

import pytest
import torch

import labkit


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


def test_a_transposed_golden_gets_a_hint():
    with pytest.raises(labkit.LabError, match="Transpose one"):
        labkit.compare(torch.ones(2, 3), torch.ones(3, 2))
