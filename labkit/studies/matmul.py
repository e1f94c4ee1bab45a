"""How far is a quantized matmul from the float64 product, and which step is to blame?"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes

from labkit.ascend.formats.records import dtype_name
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.style import ORANGE, RED
from labkit.explorer.result import Table, exported_as, measure
from labkit.explorer.study import Preset, Remedy, Study
from labkit.studies.core.budget import Terms, draw_budget
from labkit.studies.core.layer import (
    SUM_BINS,
    operands,
)
from labkit.studies.core.matmul import INPUTS, MatmulRun, cost, layer_stages, run_layer
from labkit.studies.core.matmul import MatmulSettings as Settings
from labkit.studies.core.remedies import Changes, LayerOutcome, find_remedies
from labkit.studies.core.tokens import Accuracy, Lines, draw_lines

_USUAL_TRIALS = 45  # in a search for remedies
# Up to these sizes, the remedies that a preview suggests are then run on the whole layer.
_CONFIRMED_OUTPUTS, _CONFIRMED_PRODUCTS = 2**22, 2**32


@dataclass(frozen=True, eq=False)
class Sums(Table):
    magnitude_bits: np.ndarray
    percent: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmul(Accuracy):
    largest_cause: str = measure("Largest cause")
    bits_per_weight: float = measure("Bits per weight")
    servable: bool = measure("Servable by vllm-ascend")
    shares: dict[str, float]
    accumulator: str
    headroom_bits: float
    tokens: int
    channels: int
    budget: Terms
    by_token: Lines = exported_as("tokens")
    by_channel: Lines = exported_as("channels")
    sums: Sums = exported_as("accumulator")


def remedies(context: Context, settings: Settings) -> list[Remedy]:
    """Try other settings on the same data, and return those that gain and can be served."""
    tried = itertools.count()

    def attempt(where: Context, changes: Changes) -> LayerOutcome:
        context.progress(min(next(tried) / _USUAL_TRIALS, 1))
        chosen = settings.changed(changes)
        ran = run_layer(where, chosen)
        found, dtype = ran.found, dtype_name(ran.dtype or torch.float64)
        chip = where.backend(chosen.chip, ran.home_chip).chip.name
        return LayerOutcome(
            found.sqnr_db,
            found.health,
            ran.refusal,
            dtype,
            chip,
            is_sampled=bool(found.data.preview),
        )

    # Each has a cache of its own, so that the trials evict nothing that a slider needs.
    sampled, whole = replace(context.for_whole(), whole=context.whole), context.for_whole()
    data = operands(context, settings)
    outputs, depth = data.tokens.total * data.channels.total, data.x.shape[1]
    confirm = None
    if data.preview and outputs <= _CONFIRMED_OUTPUTS and outputs * depth <= _CONFIRMED_PRODUCTS:
        confirm = partial(attempt, whole.quiet())
    return find_remedies(dict(settings), depth, partial(attempt, sampled.quiet()), confirm)


def twins(context: Context, settings: Settings) -> dict[str, dict[str, str]]:
    """Hide the dtype "own", which only a custom matmul tells from "auto"."""
    return {} if settings.recipe == "custom" else {"dtype": {"own": "auto"}}


def run(context: Context, settings: Settings) -> Matmul:
    """Run the recipe on the layer, and split its error by cause."""
    ran = run_layer(context, settings)
    found, data = ran.found, ran.found.data
    totals, shares = found.totals, found.shares
    by_bits = totals.sums_by_bits.numpy()
    return Matmul(
        title=f"Error of the {settings.recipe} matmul ({ran.description})",
        summary=_summary(ran),
        origin=ran.origin,
        refusal=ran.refusal,
        data=data.label,
        preview=data.preview,
        sqnr_db=found.sqnr_db,
        median_token_sqnr_db=found.health.median_db,
        ruined_share=found.health.ruined_share,
        largest_cause=found.largest_cause,
        bits_per_weight=found.bits_per_weight,
        servable=ran.config is not None and not ran.refusal,
        shares={f"{name.replace(' ', '_')}_share": share for name, share in shares.items()},
        accumulator=ran.accumulator.name,
        headroom_bits=ran.accumulator.limit_bits - math.log2(totals.largest_sum),
        tokens=data.tokens.total,
        channels=data.channels.total,
        budget=Terms(
            term=list(shares),
            share=list(shares.values()),
            sqnr_db=[found.sqnr_with_db(energy) for energy in totals.energies.values()],
        ),
        by_token=found.by_token,
        by_channel=found.by_channel,
        sums=Sums(np.arange(SUM_BINS), 100 * by_bits / by_bits.sum()),
        make_tensors=lambda: layer_stages(context, settings),
    )


def _summary(ran: MatmulRun) -> str:
    found = ran.found
    term = found.largest_term
    if term == "none":
        lines = ["The sampled outputs are exact." if found.data.preview else "The output is exact."]
    else:
        share = f"{'about ' if found.data.preview else ''}{found.shares[term]:.0%} of the error"
        cause = f"{'the ' if term == 'accumulator' else ''}{term}, with {share}"
        if term in found.floors:
            cause = f"the scale floor: {found.floors[term]}, so {term} has {share}"
        lines = [f"{found.headline()} The largest cause is {cause}."]
    if ran.note:
        lines.append(ran.note)
    if found.unservable:
        lines.append(f"The server could not serve this layer: {found.unservable}")
    return "\n".join(lines)


def budget(result: Matmul, axes: Axes) -> Frame:
    return draw_budget(axes, result.budget)


def headroom(result: Matmul, axes: Axes) -> Frame:
    sums = result.sums
    marks.histogram(axes, sums.magnitude_bits - 1, sums.percent, label="sums")
    name, spare = result.accumulator, result.headroom_bits
    if name == "float16":
        marks.rule(axes, 16, RED, "--", "float16's limit")
    elif name in ("int32", "float32", "exact"):  # the cast of the sums may still overflow
        marks.rule(axes, 16, ORANGE, ":", "float16's limit")
    if name.startswith("int"):
        marks.rule(axes, int(name.removeprefix("int")) - 1, RED, "--", f"{name}'s limit")
    words = [f"{abs(spare):.1f} bits", "to spare" if spare >= 0 else "too few"]
    if result.preview:
        words.insert(0, "at most" if spare >= 0 else "at least")
    marks.corner_note(axes, ["no limit"] if name == "exact" else words, 0.77)
    x = Scale("log₂ of the sum's magnitude", (-1, SUM_BINS - 1), whole=True)
    y = Scale("Outputs (%)", from_zero(sums.percent))
    return Frame(f"Headroom of the {result.accumulator} accumulator", x, y)


def by_token(result: Matmul, axes: Axes) -> Frame:
    return draw_lines(axes, result.by_token, result.tokens, "token", opens="token")


def by_channel(result: Matmul, axes: Axes) -> Frame:
    return draw_lines(axes, result.by_channel, result.channels, "output channel", opens="column")


PRESETS = [
    Preset(
        "Smooth",
        "Smoothing at 0.5 moves range from x into the weight, and gains 11 dB.",
        {"smooth": 0.5},
        against={"smooth": 0},
    ),
    Preset(
        "Too smooth",
        "At 1, weight rounding takes over, and the layer is worse than at 0.7.",
        {"smooth": 1},
        against={"smooth": 0.7},
    ),
    Preset(
        "Rotate",
        "Rotation spreads each outlier over many channels, and gains 13 dB.",
        {"rotate": True},
        against={"rotate": False},
    ),
    Preset("Clip hard", "With 20% of the range kept, clipping is the largest term.", {"clip": 0.2}),
    Preset(
        "One loud token",
        "The SQNR is over 30 dB, yet all tokens but one are ruined: it sets the static scale.",
        {"data": "outlier-tokens"},
    ),
    Preset(
        "Per token",
        "A scale for each token rescues them all: the median token gains over 30 dB.",
        {"data": "outlier-tokens", "recipe": "w8a8-dynamic"},
        against={"recipe": "w8a8-static"},
    ),
    Preset(
        "GPTQ",
        "On this layer at four bits, GPTQ gains over 3 dB on tokens that it has not seen.",
        {"recipe": "w4a16", "group_size": 64, "method": "gptq-ordered"},
        against={"method": "min-max"},
    ),
    Preset(
        "bfloat16",
        "The output cast is about 18 dB coarser in bfloat16, but still under 1% of the error.",
        {"dtype": "bfloat16"},
        against={"dtype": "float16"},
    ),
    Preset(
        "Longer tiles",
        "A float16 accumulator that is rounded every 128 products, not every 16, gains 7 dB.",
        {"recipe": "custom", "accumulator": "float16", "k_tile": 128},
        against={"k_tile": 16},
    ),
    Preset(
        "Wrap round",
        "Sums of int8 codes overflow 16 bits. Wrapping then costs over 10 dB more than saturating.",
        {"recipe": "w8a8-dynamic", "accumulator": "int", "accumulator_bits": 16},
        against={"overflow": "saturate"},
    ),
]
PANELS = [[budget, headroom], [by_token, by_channel]]
STUDY = Study(
    "matmul",
    Settings,
    run,
    PANELS,
    INPUTS,
    presets=PRESETS,
    remedies=remedies,
    cost=cost,
    twins=twins,
)
