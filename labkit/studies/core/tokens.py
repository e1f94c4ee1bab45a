"""Accuracy token by token. One huge token can give a fine SQNR while all the others are lost."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.errors import LabError
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted
from labkit.explorer.drawing.spots import Opening, Spots
from labkit.explorer.result import Measure, Result, Table, db_text, measure, percent_text
from labkit.studies.core.sampling import Sample, range_text

RUINED_DB = 6  # the error is then half the size of the signal: less than one bit is left
UNCHOSEN = -1  # in place of the number of a token or a channel
MAX_INDEX = 2**28  # of a token or a channel, as no input has more values


@dataclass(frozen=True, eq=False, kw_only=True)
class Accuracy(Result):
    sqnr_db: float = measure("SQNR", "dB", "highest")
    median_token_sqnr_db: float = measure("The median token's SQNR", "dB", "highest")
    ruined_share: float = measure("Ruined tokens", "%")
    line: str = "token"  # a weight has rows in their place

    @property
    def measures(self) -> dict[str, Measure]:
        return {
            name: replace(found, label=found.label.replace("token", self.line))
            for name, found in super().measures.items()
        }


@dataclass(frozen=True, eq=False)
class Lines(Table):
    index: np.ndarray
    sqnr_db: np.ndarray


@dataclass(frozen=True)
class Health:
    median_db: float
    ruined_share: float

    def sentence(self, noun: str = "token") -> str:
        """Put both figures in words."""
        ruined = f"no {noun} is"
        if self.ruined_share:
            ruined = f"{percent_text(self.ruined_share)} of {noun}s are"
        median = "is exact" if self.median_db == math.inf else f"has {db_text(self.median_db)}"
        return f"The median {noun} {median}, and {ruined} ruined (under {RUINED_DB} dB)."


def line_sqnr_db(signal: Tensor, noise: Tensor) -> Tensor:
    """Return the SQNR of each token or channel, from its signal and error energy [T]."""
    return (10 * (signal / noise).log10()).where(noise > 0, torch.inf)


def token_health(signal: Tensor, noise: Tensor, counts: Tensor | None = None) -> Health:
    """Find the median SQNR and the ruined share, from each token's signal and error energy [T].

    Each entry stands for `counts` [T] tokens. Tokens of zeros, such as padding, do not count.
    """
    live = (signal > 0) | (noise > 0)
    if not live.any():
        return Health(math.inf, 0.0)
    sqnr_db, order = line_sqnr_db(signal[live], noise[live]).sort()
    weights = torch.ones_like(sqnr_db) if counts is None else counts[live][order]
    total = weights.sum()
    middle = torch.searchsorted(weights.cumsum(0), total / 2)
    return Health(float(sqnr_db[middle]), float(weights[sqnr_db < RUINED_DB].sum() / total))


def health_sentence(sample: Sample, signal: Tensor, noise: Tensor, noun: str) -> str:
    """Say how the whole's tokens fare, claiming no more than the sampled ones' energies show."""
    health, live = token_health(signal, noise, sample.weight), (signal > 0) | (noise > 0)
    if sample.is_whole or not live.any():
        return health.sentence(noun)
    median = range_text(*sample.median_range(line_sqnr_db(signal, noise), live))
    ruined = f"none of the sampled {noun}s is"
    if health.ruined_share:
        ruined = f"about {percent_text(health.ruined_share)} of {noun}s are"
    return f"The median {noun}'s SQNR is {median}, and {ruined} ruined (under {RUINED_DB} dB)."


def checked_index(noun: str, index: int, count: int) -> int:
    """Return the number of one of `count` tokens or channels, or refuse it."""
    if index >= count:
        raise LabError(
            f"{noun} is {index}, but this layer's are 0..{count - 1}. Choose one, or -1."
        )
    return index


def index_menu(count: int) -> list[str]:
    """Return the ends of a slider that picks one of `count`, and a few numbers between."""
    spread = np.unique(np.linspace(0, count - 1, 5).round().astype(int))
    return [str(index) for index in (UNCHOSEN, *spread)]


def index_scale(noun: str, count: int) -> Scale:
    """Make an axis that numbers `count` tokens or channels."""
    return Scale(noun.capitalize(), (-0.03 * count - 0.5, 1.03 * count - 0.5), whole=True)


def draw_lines(axes: Axes, lines: Lines, count: int, noun: str, opens: str = "") -> Frame:
    """Plot the SQNR of some of `count` tokens or channels. Exact ones are drawn at the top.

    A click on one opens the study `output`, if `opens` names the setting that takes its number.
    """
    spots = Spots({noun.capitalize(): lines.index, "SQNR (dB)": lines.sqnr_db})
    if opens:
        spots = replace(
            spots,
            opens=lambda place: Opening("output", {opens: int(lines.index[place])}),
            hint="open its worst output",
        )
    limits = fitted(lines.sqnr_db, span=6, footroom=0.3)
    values, worst = lines.sqnr_db.clip(*limits), lines.sqnr_db.argmin()
    marks.dots(axes, lines.index, values, label=f"each {noun}", clip_on=False, spots=spots)
    marks.ring(axes, lines.index[worst], values[worst], "the worst")
    text = f"{lines.index[worst]}: {db_text(lines.sqnr_db[worst])}"
    marks.point_values(axes, [(lines.index[worst], values[worst], text)], below=True)
    return Frame(f"Error by {noun}", index_scale(noun, count), Scale("SQNR (dB)", limits))
