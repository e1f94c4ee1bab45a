"""Print how often a 95% interval holds the truth, for the tables of docs/extras/evaluation.md.

    python scripts/interval_coverage.py [COMPARISON.json]

With what `labkit evaluate A B C --against MODEL --json` printed for a long text, it also draws
texts from those real windows. The truth is then the mean over all of them.
"""

import json
import sys
from collections.abc import Callable
from itertools import combinations
from pathlib import Path

import numpy as np

from labkit.extras.models.evaluation.intervals import RISK, growth_needed, mean_interval, student_t

TRIALS = 1000
COUNTS = (2, 3, 4, 6, 8, 16, 64)
RANDOM = np.random.default_rng(0)

# Takes a count of windows. Gives rows of values, whose true means are 1, and the windows' weights.
Text = Callable[[int], tuple[np.ndarray, np.ndarray]]


def percentile(values: np.ndarray, weights: np.ndarray, risk: float = RISK) -> np.ndarray:
    """Return the plain bootstrap's interval."""
    drawn = RANDOM.integers(len(values), size=(1000, len(values)))
    means = (values * weights)[drawn].sum(1) / weights[drawn].sum(1)
    return np.quantile(means, [risk / 2, 1 - risk / 2])


def student(values: np.ndarray, weights: np.ndarray, risk: float = RISK) -> np.ndarray:
    """Return Student's interval, from the jackknife's standard error."""
    totals, freedom = values * weights, len(values) - 1
    error = ((totals.sum() - totals) / (weights.sum() - weights)).std() * freedom**0.5
    return totals.sum() / weights.sum() + np.array([-1, 1]) * student_t(risk, freedom) * error


def lognormal(sigma: float, count: int) -> np.ndarray:
    """Draw values whose mean is 1."""
    return RANDOM.lognormal(-(sigma**2) / 2, sigma, (1, count))


def long_text(count: int) -> np.ndarray:
    """Return the weights of whole windows, and of what is left over."""
    return np.append(np.full(count - 1, 511), RANDOM.integers(1, 512))


def short_texts(count: int) -> np.ndarray:
    """Return the weights of windows of very unequal lengths."""
    return RANDOM.lognormal(4.5, 1, count).clip(1, 511).astype(int)


def simulated() -> dict[str, Text]:
    """Return each kind of simulated text."""
    return {
        "Normal": lambda n: (1 + RANDOM.normal(size=(1, n)), long_text(n)),
        "Heavy tails": lambda n: (1 + RANDOM.standard_t(3, (1, n)), long_text(n)),
        "Skewed, unequal windows": lambda n: (lognormal(0.5, n), short_texts(n)),
        "Very skewed": lambda n: (lognormal(1, n), long_text(n)),
    }


def from_all_over(total: int, count: int) -> np.ndarray:
    """Draw the places of `count` windows among `total`."""
    drawn = RANDOM.choice(total, count)
    while len(set(drawn)) == 1:  # no real text is one window over and over
        drawn = RANDOM.choice(total, count)
    return drawn


def neighbours(total: int, count: int) -> np.ndarray:
    """Draw the places of windows that follow one another, as those of a text's start do."""
    return (RANDOM.integers(total) + np.arange(count)) % total


def real(
    rows: np.ndarray, weights: np.ndarray, draw: Callable[[int, int], np.ndarray] = from_all_over
) -> Text:
    """Return texts whose windows are drawn from real ones, scaled to a mean of 1."""
    scaled = rows / np.average(rows, 1, weights)[:, None]

    def text(count: int) -> tuple[np.ndarray, np.ndarray]:
        drawn = draw(len(weights), count)
        return scaled[:, drawn], weights[drawn]

    return text


def coverage(text: Text, count: int, at_once: bool, told: bool) -> str:
    """Return the percentages of labkit's, Student's and the percentile intervals that hold 1.

    With `at_once` every row's must. With `told`, count instead the rows that are told from zero.
    """
    held = []
    for _ in range(TRIALS):
        rows, weights = text(count)
        risk = [RISK / len(rows)] if at_once else []
        methods = mean_interval, student, percentile
        ends = np.array([[method(row, weights, *risk) for method in methods] for row in rows])
        holds = (ends[..., 0] <= 1) & (ends[..., 1] >= 1)
        if told:
            held.append((ends[..., 0] > 0).mean(0))
        else:
            held.append(holds.all(0) if at_once else holds.mean(0))
    return "**{:.0f}** / {:.0f} / {:.0f}".format(*100 * np.mean(held, 0))


def advice(text: Text, count: int) -> float:
    """Return how often a gap that was not told from zero is, on as much new text as was advised."""
    told = []
    while len(told) < TRIALS:
        rows, weights = text(count)
        risk = RISK / len(rows)
        for at, row in enumerate(rows):
            growth = growth_needed(row, weights, risk)
            if mean_interval(row, weights, risk)[0] <= 0 and growth and growth <= 100:
                longer, sizes = text(round(count * growth))
                told.append(mean_interval(longer[at], sizes, risk)[0] > 0)
    return float(np.mean(told))


def main() -> None:
    """Print the table, a row at a time."""

    def row(name: str, text: Text, at_once: bool = False, told: bool = False) -> None:
        cells = [coverage(text, count, at_once, told) for count in COUNTS]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print(f"| Windows | {' | '.join(map(str, COUNTS))} |\n{'|---' * (1 + len(COUNTS))}|")
    for name, text in simulated().items():
        row(name, text)
    for file in sys.argv[1:]:
        windows = [each["windows"] for each in json.loads(Path(file).read_text())["exports"]]
        kls = np.array([each["kl"] for each in windows])
        gaps = np.array([second - first for first, second in combinations(kls, 2)])
        weights = np.array(windows[0]["predictions"])
        row("Real, from all over: each KL", real(kls, weights))
        row("Real, from all over: all gaps at once", real(gaps, weights), at_once=True)
        row(
            "Real, from all over: gaps told from zero", real(gaps, weights), at_once=True, told=True
        )
        row("Neighbours: each KL", real(kls, weights, neighbours))
        row("Neighbours: all gaps at once", real(gaps, weights, neighbours), at_once=True)
        print(f"After 6 windows, the advised text tells {advice(real(gaps, weights), 6):.0%}.")


if __name__ == "__main__":
    main()
