"""Intervals from a few windows, against SciPy's figures and against known truth."""

import math

import numpy as np
import pytest

from labkit.extras.models.evaluation.intervals import (
    growth_needed,
    kl_interval,
    mean_interval,
    student_t,
)


@pytest.mark.parametrize(
    ("risk", "freedom", "wanted"),
    [
        (0.05, 1, 12.7062),
        (0.05, 5, 2.570582),
        (0.003, 2, 18.21631),
        (0.003, 63, 3.087495),
    ],  # scipy.stats.t.isf
)
def test_students_t_is_scipys(risk, freedom, wanted):
    assert student_t(risk, freedom) == pytest.approx(wanted, rel=1e-5)


def test_two_windows_give_scipys_paired_t_interval():
    # scipy.stats.ttest_rel([0.5, 0.9], [0.4, 0.6]).confidence_interval()
    assert mean_interval([0.1, 0.3], [7, 7]) == pytest.approx((-1.07062, 1.47062), rel=1e-5)


def test_skewed_unequal_windows_give_the_bootstrap_t_of_scipys_resamples():
    gaps, weights = [0.2, 0.1, 0.4, 0.3, 2.0, 0.25, 0.15, 0.7], [511] * 6 + [300, 40]
    # The lower end is Student's. The upper is from 100,000 resamples by scipy.stats.bootstrap.
    low, high = mean_interval(gaps, weights)
    assert low == pytest.approx(-0.12621, abs=1e-5) and high == pytest.approx(3.806, rel=0.05)


@pytest.mark.parametrize("values", [[0.1], [0.1, math.inf], [0.1, math.nan, 0.2]])
def test_one_window_or_an_overflow_gives_no_interval(values):
    weights = [5] * len(values)
    assert mean_interval(values, weights) is kl_interval(values, weights) is None
    assert growth_needed(values, weights, 0.05) is None


def test_equal_values_and_their_rounding_leave_the_interval_narrow():
    assert mean_interval([0.0] * 5, [9] * 5) == kl_interval([-1e-9, -1.01e-9], [9, 9]) == (0, 0)
    gaps = [(n + 1) / 511 - n / 511 for n in (400, 431, 470, 499)] + [3 / 511]
    assert mean_interval(gaps[:4], [511] * 4) is None
    assert len(set(gaps)) > 2 and mean_interval(gaps, [511] * 5)[1] < 10 / 511


def test_a_kls_interval_stays_above_zero():
    assert kl_interval([0.01, 0.05], [9, 9]) == pytest.approx((0, 0.03 + 12.706 * 0.02), 1e-4)


def test_exchanging_the_exports_mirrors_the_interval():
    gaps = np.array([0.2, 0.1, 0.4, 0.3, 2.0])
    low, high = mean_interval(gaps, [9] * 5)
    assert mean_interval(-gaps, [9] * 5) == pytest.approx((-high, -low))


def test_many_windows_are_pooled_and_give_the_normal_interval():
    values = np.random.default_rng(0).normal(size=50_000)
    low, high = mean_interval(values, [3] * len(values))
    assert (low + high) / 2 == pytest.approx(values.mean(), abs=1e-3)
    assert (high - low) / 2 == pytest.approx(1.96 / 50_000**0.5, rel=0.25)


def test_six_skewed_windows_hold_the_truth_where_a_percentile_bootstrap_gives_84_in_100():
    random = np.random.default_rng(0)
    texts = random.lognormal(-0.125, 0.5, (300, 6))
    intervals = [mean_interval(text, [511] * 5 + [150]) for text in texts]
    assert 0.92 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.99


def test_the_text_that_is_asked_for_is_that_of_a_power_analysis():
    gaps = [-0.5, 1.5] * 4  # a mean of 0.5, and a standard deviation of 1.069
    # By scipy.stats.nct, a t test sees such a gap four times in five from 38 windows on.
    assert 8 * growth_needed(gaps, [1] * 8, 0.05) == pytest.approx(38, rel=0.1)
    assert growth_needed([-1, 1] * 4, [1] * 8, 0.05) is None
