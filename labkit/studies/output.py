"""How does one output of the matmul come about, and which input channel spoils it?"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from matplotlib.axes import Axes

from labkit.ascend.formats.records import dtype_name
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, decades, from_zero, number
from labkit.explorer.drawing.spots import Opening, Spots
from labkit.explorer.drawing.style import BLUE, GREY, INK, ORANGE, RED
from labkit.explorer.result import Result, Table, measure, percent_text
from labkit.explorer.study import Study, control
from labkit.quant.custom import quantizers_of
from labkit.quant.quantizer import Operand, Quantizer
from labkit.quant.transforms import transforms_from
from labkit.quant.weights import in_pieces
from labkit.studies.core.focus import Cell, Factor, Focus
from labkit.studies.core.layer import fitted_transform, operands
from labkit.studies.core.matmul import INPUTS, MatmulRun, MatmulSettings, cost, run_layer
from labkit.studies.core.outliers import median_peak, times_text
from labkit.studies.core.tokens import MAX_INDEX, UNCHOSEN, checked_index, index_menu, index_scale

_LISTED = 8  # channels in the bars and in the listing; the CSV has them all


class Settings(MatmulSettings):
    token: int = control(
        UNCHOSEN, "Token", "The row of x, from 0; −1 takes the worst",
        between=(UNCHOSEN, MAX_INDEX), role="data", axis="Token (number)",
    )  # fmt: skip
    column: int = control(
        UNCHOSEN, "Column", "The output channel, a row of the weight, from 0; −1 takes the worst",
        between=(UNCHOSEN, MAX_INDEX), role="data", axis="Column (number)",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Steps(Table):
    step: list[str]
    value: list[float]
    meaning: list[str]


@dataclass(frozen=True, eq=False)
class Products(Table):
    """The K products of the sum, after any transform. An operand without codes has NaN."""

    channel: np.ndarray
    x: np.ndarray
    x_code: np.ndarray
    x_scale: np.ndarray
    x_quantized: np.ndarray
    weight: np.ndarray
    weight_code: np.ndarray
    weight_scale: np.ndarray
    weight_quantized: np.ndarray
    error: np.ndarray  # the product of the quantized values, less the exact one


@dataclass(frozen=True, eq=False, kw_only=True)
class Output(Result):
    exact: float = measure("The exact value")
    output: float = measure("The output")
    error: float = measure("The error")
    absolute_error: float = measure("The error's size", best="lowest")
    accumulator: float = measure("The accumulator's sum")
    scaled: float = measure("The value before the cast")
    token: int
    column: int
    channel: int  # that the headline names, which is one of the next two
    scale_channel: int  # whose peak set the scale that does most harm, or -1
    worst_channel: int  # with the largest part of the error
    scale_of: str  # the operand that has that scale: "x", "weight" or "none"
    steps: Steps
    products: Products


@dataclass(frozen=True)
class _Cause:
    operand: str
    channel: int
    words: str


def run(context: Context, settings: Settings) -> Output:
    """Follow one output from the exact products to the cast."""
    # No sample stands in for the output, and an export must pick the one that is on screen.
    context = replace(context, whole=False)
    focus, chosen_how = _focus(context, settings)
    ran = run_layer(context, settings, keep=focus)
    cell = focus.cell
    assert cell is not None
    x, weight, error = cell.x, cell.weight, cell.error
    parts = x.quantized * weight.quantized - x.values * weight.values
    columns = [*_columns(x), *_columns(weight), parts]
    products = Products(np.arange(len(parts)), *columns)
    worst = int(np.abs(parts).argmax())
    cause = _cause(context, settings, ran, cell) or _Cause("none", UNCHOSEN, "")
    # A weight's scale is seldom the cause where one large value of x multiplies its error.
    is_amplified = cause.operand == "weight" and 2 * parts[worst] ** 2 > np.square(parts).sum()
    channel = worst if is_amplified or cause.operand == "none" else cause.channel
    findings = _findings(cell, cause, parts)
    if is_amplified:
        findings.insert(
            0,
            f"Input channel {worst} does the damage: x is {number(x.values[worst], 4)} there, "
            "and multiplies the weight's error.",
        )
    caveats = [chosen_how, ran.note]
    if settings.rotate:
        caveats.append("Channels are counted after the rotation, which mixes them.")
    return Output(
        title=f"Token {cell.token}, column {cell.column} of the {settings.recipe} matmul "
        f"({ran.description})",
        summary=" ".join(filter(None, [*findings, *caveats])),
        origin=ran.origin,
        data=ran.found.data.label,
        refusal=ran.refusal,
        exact=cell.exact,
        output=cell.output,
        error=error,
        absolute_error=abs(error),
        accumulator=cell.accumulator,
        scaled=cell.scaled,
        token=cell.token,
        column=cell.column,
        channel=channel,
        scale_channel=cause.channel,
        worst_channel=worst,
        scale_of=cause.operand,
        steps=Steps(*map(list, zip(*_steps(ran, cell, channel), strict=True))),
        products=products,
        make_tensors=lambda: {name: torch.tensor(each) for name, each in products.columns.items()},
    )


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    data = operands(context, settings)
    return {"token": index_menu(data.tokens.total), "column": index_menu(data.channels.total)}


def _focus(context: Context, settings: Settings) -> tuple[Focus, str]:
    """Return the output that the settings ask for, and a sentence on what they left open."""
    data, token, column = operands(context, settings), settings.token, settings.column
    checked_index("token", token, data.tokens.total)
    checked_index("column", column, data.channels.total)
    if column != UNCHOSEN:
        if token != UNCHOSEN:
            return Focus(token, column), ""
        return Focus(None, column), "The token is this column's worst."
    if token != UNCHOSEN:
        return Focus(token, None), "The column is this token's worst."
    # A cache of its own keeps a preview from evicting the whole layer's weight.
    tokens = run_layer(replace(context.for_whole(), whole=False), settings).found.by_token
    among = " among the sampled ones" if not data.tokens.is_whole else ""
    words = f"The token has the lowest SQNR{among}, and the column is its worst."
    return Focus(int(tokens.index[tokens.sqnr_db.argmin()]), None), words


def _columns(factor: Factor) -> list[np.ndarray]:
    return [factor.values, factor.codes, factor.scales, factor.quantized]


def _cause(context: Context, settings: Settings, ran: MatmulRun, cell: Cell) -> _Cause | None:
    """Find the scale whose values add most to the error, and the channel whose peak set it.

    Parts of either sign may cancel in one output, so a scale is judged by the sum of their squares.
    """
    x, weight = cell.x, cell.weight
    sides: dict[Operand, tuple[Factor, np.ndarray]] = {
        "x": (x, (x.quantized - x.values) * weight.values),
        "weight": (weight, x.quantized * (weight.quantized - weight.values)),
    }
    name = max(sides, key=lambda name: np.square(sides[name][1]).sum())
    factor, parts = sides[name]
    own = settings.x_quantizer, settings.weight_quantizer
    quantizer = (quantizers_of(ran.config) if ran.config else own)[name == "weight"]
    if not isinstance(quantizer, Quantizer) or not parts.any():
        return None
    all_peaks, group = _peaks(context, settings, quantizer.for_tensor(name), name, cell)
    harm = np.add.reduceat(np.square(parts), np.arange(0, len(parts), group))
    start = group * int(harm.argmax())
    shared = slice(start, start + group)
    peaks, values = all_peaks[shared], factor.values[shared]
    channel = start + int(peaks.argmax())
    scale = "x's scale" if name == "x" else "the weight's scale"
    if len(harm) > 1:
        scale += f" for channels {start} to {start + len(peaks) - 1}"
    flushed = np.mean((factor.quantized[shared] == 0) & (values != 0))
    verb = "set" if quantizer.calibration == "min-max" else "is the largest under"
    words = (
        f"Input channel {channel} {verb} {scale}: its peak of {number(peaks.max(), 4)} is "
        f"{times_text(peaks.max() / median_peak(peaks))} the median channel's, and "
        f"{percent_text(float(flushed))} of the values here round to zero."
    )
    return _Cause(name, channel, words)


def _peaks(
    context: Context, settings: Settings, quantizer: Quantizer, name: Operand, cell: Cell
) -> tuple[np.ndarray, int]:
    """Return each channel's peak [K] in the rows that set this row's scales, and their width."""
    data = operands(context, settings).unsampled
    transform = fitted_transform(context, data, transforms_from(dict(settings)))
    rows, at, change = data.x, cell.token, transform.activations
    if name == "weight":
        rows, at, change = data.weight, cell.column, transform.weight
    tall, wide = quantizer.block(tuple(rows.shape))
    rows = data.seen if quantizer.static and name == "x" else rows[at // tall * tall :][:tall]
    peaks = torch.stack([change(piece.double()).abs().amax(0) for piece in in_pieces(rows)])
    return peaks.amax(0).numpy(), wide


def _findings(cell: Cell, cause: _Cause, parts: np.ndarray) -> list[str]:
    error, worst = cell.error, np.abs(parts).argmax()
    sentences = [
        cause.words,
        f"The output is {number(cell.output)} where {number(cell.exact)} is exact, an error of "
        f"{number(error, 3)}.",
    ]
    if parts.any():
        sentences.append(
            f"Quantizing the operands gives {number(parts.sum(), 3)} of it, and channel {worst} "
            f"has the largest part, {number(parts[worst], 3)}."
        )
    else:
        sentences.append("No operand is changed, so no channel has a part in it.")
    return sentences


def _steps(ran: MatmulRun, cell: Cell, channel: int) -> list[tuple[str, float, str]]:
    rows = [("Exact value", cell.exact, "in float64")]
    for name, factor in (("x's", cell.x), ("Weight's", cell.weight)):
        if not np.isnan(factor.scales[channel]):
            where = f"at channel {channel}" if np.ptp(factor.scales) else "for all K"
            rows.append((f"{name} scale", float(factor.scales[channel]), where))
        if factor.zero_points[channel]:
            rows.append((f"{name} zero point", float(factor.zero_points[channel]), "a code"))
    rows.append(("Accumulator", cell.accumulator, f"{ran.accumulator.name} sum"))
    if cell.folded_bias:
        rows.append(("Folded bias", cell.folded_bias, "added to the sum"))
    if cell.bias is not None:
        rows.append(("Bias", cell.bias, "as given"))
    return [
        *rows,
        ("Scaled", cell.scaled, "before the cast"),
        ("Output", cell.output, f"cast to {dtype_name(ran.dtype)}" if ran.dtype else "not cast"),
        ("Error", cell.error, "output − exact"),
    ]


def _listed(result: Output) -> np.ndarray:
    """Return the channels that the headline names, and then those of largest part."""
    ranked = np.argsort(-np.abs(result.products.error), kind="stable")[:_LISTED]
    listed = dict.fromkeys([result.channel, result.scale_channel, *ranked.tolist()])
    return np.array([at for at in listed if at != UNCHOSEN][:_LISTED])


def _spots(result: Output, channels: np.ndarray) -> Spots:
    table = result.products
    lines = {
        "Input channel": table.channel,
        "x": table.x,
        "x's code": table.x_code,
        "Weight": table.weight,
        "Weight's code": table.weight_code,
        "Part of the error": table.error,
    }
    return Spots(
        lambda: {name: each[channels] for name, each in lines.items() if not np.isnan(each[0])},
        lambda at: Opening("channels", {"channel": int(channels[at])}),
        "single out this channel",
    )


def steps(result: Output, axes: Axes) -> Frame:
    table = result.steps
    texts = (number(value, 10 if value % 1 == 0 else 7) for value in table.value)
    rows = list(zip(table.step, texts, table.meaning, strict=True))
    marks.listing(axes, rows, (0, 0.33, 0.63), [INK] * (len(rows) - 1) + [RED])
    return Frame("From the exact value to the output")


def codes(result: Output, axes: Axes) -> Frame:
    table, listed = result.products, _listed(result)
    columns = table.x, table.x_code, table.weight, table.weight_code
    rows = [["Channel", "x", "code", "Weight", "code"]]
    for at in listed:
        cells = ("none" if np.isnan(each[at]) else number(each[at], 5) for each in columns)
        rows.append([str(at), *cells])
    marks.listing(axes, rows, (0, 0.18, 0.42, 0.6, 0.86), [GREY, RED] + [INK] * len(listed))
    return Frame("Values and codes of those channels")


def damage(result: Output, axes: Axes) -> Frame:
    listed = _listed(result)
    parts = result.products.error[listed]
    names = [f"{at} (scale)" if at == result.scale_channel else str(at) for at in listed]
    notes, sizes = [number(part, 3) for part in parts], np.abs(parts)
    colours = [RED] + [BLUE] * (len(listed) - 1)
    y = marks.bars(axes, names, sizes, notes, colours, _spots(result, listed))
    x = Scale("Size of its part", from_zero(1.4 * sizes))  # with room for the notes
    return Frame("The largest parts of the error", x, replace(y, label="Input channel"))


def by_channel(result: Output, axes: Axes) -> Frame:
    table = result.products
    of_weight = result.scale_of == "weight" and result.channel == result.scale_channel
    values, quantized = (table.x, table.x_quantized)
    if of_weight:
        values, quantized = table.weight, table.weight_quantized
    limits = decades(np.abs(values), most=6)
    sizes = np.abs(values).clip(*limits)
    for shown, colour, label in ((quantized != 0, BLUE, "kept"), (quantized == 0, ORANGE, "zero")):
        if len(at := np.flatnonzero(shown)):
            marks.dots(axes, at, sizes[at], colour, label=label, spots=_spots(result, at))
    marks.ring(axes, result.channel, sizes[result.channel], f"channel {result.channel}")
    title = f"The weight's row {result.column}" if of_weight else f"x's token {result.token}"
    x = index_scale("input channel", len(values))
    return Frame(f"{title}, once quantized", x, Scale("Magnitude", limits, log=True))


PANELS = [[steps, damage], [by_channel, codes]]
STUDY = Study("output", Settings, run, PANELS, INPUTS, choices=choices, cost=cost)
