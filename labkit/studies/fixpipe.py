"""What happens to an int32 sum on its way out of the cube unit?"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.ascend.formats.records import INT8
from labkit.ascend.formats.rounding import encode, narrow
from labkit.ascend.formats.scales import word_scale
from labkit.ascend.operator import Operator
from labkit.ascend.ops.pypto_matmul import PyptoMatmul
from labkit.ascend.ops.quant_matmul import QuantMatmul
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, number
from labkit.explorer.drawing.labels import CENTRE, LEFT, RIGHT, Label, Labels, add_labels
from labkit.explorer.drawing.style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED, SMALL
from labkit.explorer.result import Result, Table, measure, percent_text
from labkit.explorer.study import Preset, Study, StudySettings, control
from labkit.files.tensors import read_dtype
from labkit.metrics import differs
from labkit.quant.scales import row_peaks, symmetric_multiplier
from labkit.studies.core.data import TENSORS, ChipChoice, DataSettings, chip_control, layer_tensors
from labkit.studies.core.layer import check_output_size
from labkit.studies.core.sampling import Sample, sample_rows

STEPS = {
    "accumulator": "accumulate",
    "biased": "add the bias",
    "rectified": "ReLU",
    "scaled": "19-bit scale",
    "y": "cast and saturate",
}
# (name, first bit, one past the last, colour)
_FIELDS = [
    ("mantissa", 13, 23, BLUE),
    ("exponent", 23, 31, GREEN),
    ("sign", 31, 32, PURPLE),
    ("offset", 37, 46, RED),
    ("int8 flag", 46, 47, ORANGE),
]
_ROWS, _PREVIEW_ROWS = 128, 256


class Settings(StudySettings):
    step: int = control(
        5, "Step", "1 accumulate, 2 bias, 3 ReLU, 4 scale, 5 cast",
        between=(1, 5), role="view", axis="Step (1 to 5)",
    )  # fmt: skip
    largest: int = control(
        127, "Codes up to", "Upstream's tests stop at 5",
        between=(1, 127), with_inputs=[0], role="data", axis="Largest magnitude (int8 codes)",
    )  # fmt: skip
    depth: int = control(
        1024, "K", "Products in each sum",
        between=(32, 4096), step=32, with_inputs=[0], role="data", axis="K (products in each sum)",
    )  # fmt: skip
    bias: int = control(
        0, "Bias", "An int32 added to every sum",
        between=(-500_000, 500_000), axis="Bias (units of the sum)",
    )  # fmt: skip
    relu: bool = control(False, "ReLU", "Applied before the scale")
    scale: float = control(
        0.0123, "Scale", "Its size, as a float32",
        between=(1e-5, 10), log=True, axis="Scale (output per unit of the sum)",
    )  # fmt: skip
    negative: bool = control(False, "Negative scale", "Makes results after ReLU non-positive")
    out: Literal["float16", "int8"] = control(
        "float16", "Output", "The type that leaves the fixpipe"
    )
    offset: int = control(
        0, "Offset", "Added after rounding",
        between=(-256, 255), when={"out": ["int8"]}, axis="Offset (int8 codes)",
    )  # fmt: skip
    chip: ChipChoice = chip_control()


@dataclass(frozen=True, eq=False)
class Steps(Table):
    step: list[str]
    largest_sum: list[float]
    smallest_sum: list[float]


@dataclass(frozen=True, eq=False)
class Stage(Table):
    from_value: np.ndarray
    percent: np.ndarray


@dataclass(frozen=True, eq=False)
class Goldens(Table):
    """Wrong outputs by the size of the sum, for goldens with one fault each and with all three."""

    magnitude_bits: np.ndarray
    cast_first_only_percent: np.ndarray
    full_scale_only_percent: np.ndarray
    no_saturation_only_percent: np.ndarray
    upstream_percent: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Fixpipe(Result):
    # Neither has a best value: a scale that turns every output into 0 brings both to none.
    golden_wrong_share: float = measure("Outputs wrong in upstream's golden", "%")
    saturated_share: float = measure("Outputs that saturate", "%")
    golden_inf_share: float = measure("Sums that overflow float16", "%")
    step: int
    word: str
    scale: float
    scale_19_bit: float
    steps: Steps
    stage: Stage
    golden: Goldens


@dataclass(frozen=True, eq=False)
class _Operands:
    a: Tensor  # [M, K] int8
    b: Tensor  # [N, K] int8
    tokens: Sample  # which of the whole's rows a holds
    channels: Sample  # likewise for b
    label: str

    @property
    def preview(self) -> str:
        parts = {"tokens": self.tokens, "channels": self.channels}
        return ", ".join(
            f"{len(s.index)} of {s.total:,} {name}" for name, s in parts.items() if not s.is_whole
        )

    def share(self, mask: Tensor) -> float:
        """Return the share of all outputs for which `mask` [M, N] holds."""
        count = self.tokens.sum(mask.float() @ self.channels.weight.float())
        return count / (self.tokens.total * self.channels.total)


def run(context: Context, settings: Settings) -> Fixpipe:
    """Trace int32 sums through the fixpipe, and count where faulty goldens differ."""
    backend, out = context.backend(settings.chip), read_dtype(settings.out)
    key = settings.largest, settings.depth, context.whole
    data = context.cached("codes", key, lambda: _operands(context, settings))
    a, b = data.a, data.b
    typed = -settings.scale if settings.negative else settings.scale
    scale = torch.full((len(b),), typed, dtype=torch.float32)
    offset = settings.offset if out == torch.int8 else 0
    words = backend.npu_trans_quant_param(scale, torch.full_like(scale, offset))
    bias = torch.full((len(b),), settings.bias, dtype=torch.int32)
    call: Operator = QuantMatmul(a, b.T, words, bias=bias, output_dtype=out)
    if settings.relu:  # only PyPTO offers it
        call = PyptoMatmul(a, b, out, b_trans=True, bias=bias[None], scale=words[None], relu=True)
    stages = backend.run(call, list(STEPS)[:-1])
    sums, y, kept = stages["rectified"], stages["y"], word_scale(words)

    def is_wrong(sums: Tensor, scale: Tensor, *, saturate: bool) -> Tensor:
        product = sums.float() * scale
        if out == torch.int8:
            return differs(encode(product.round() + offset, INT8), y)
        return differs(narrow(product, out, saturate=saturate), y)

    upstream = is_wrong(sums.half(), scale, saturate=False)
    bits = torch.frexp(sums.float()).exponent.view(-1)
    counts = bits.bincount()

    def by_size(wrong: Tensor) -> np.ndarray:
        return (100 * bits.bincount(wrong.view(-1).float()) / counts)[counts > 0].numpy()

    def traced(place: Tensor) -> list[float]:
        return [float(stages[step].flatten()[place]) for step in STEPS]

    limits = torch.finfo(out) if out.is_floating_point else torch.iinfo(out)
    saturated = data.share((y == limits.min) | (y == limits.max))
    origin = f"{backend.label}, through {call.name}"
    cut = f"turn the scale {typed:.12g} into {float(kept[0]):.7g}"
    if kept.equal(scale):
        cut = f"hold the scale {typed:.12g} exactly"
    outputs = "outputs, going by a sample," if data.preview else "outputs"
    return Fixpipe(
        title=f"The fixpipe, from int32 sums to {settings.out}",
        summary=f"19 bits {cut}, and {percent_text(saturated)} of {outputs} saturate. The golden "
        "of PyPTO's own tests casts to float16 first and keeps the whole scale: it is wrong in "
        f"{percent_text(data.share(upstream))} of outputs.",
        origin=f"{origin}; steps 1 to 4 are modelled" if backend.measured else origin,
        data=data.label,
        preview=data.preview,
        golden_wrong_share=data.share(upstream),
        saturated_share=saturated,
        golden_inf_share=data.share(sums.half().isinf()),
        make_tensors=lambda: (
            {"x_codes": a, "weight_codes": b, "scale": kept}
            | {step: stages[step] for step in STEPS}
        ),
        step=settings.step,
        word=f"0x{int(words[0]):016x}",
        scale=float(scale[0]),
        scale_19_bit=float(kept[0]),
        steps=Steps(
            step=list(STEPS.values()),
            largest_sum=traced(stages["accumulator"].argmax()),
            smallest_sum=traced(stages["accumulator"].argmin()),
        ),
        stage=_histogram(stages[list(STEPS)[settings.step - 1]], data),
        golden=Goldens(
            magnitude_bits=counts.nonzero()[:, 0].numpy(),
            cast_first_only_percent=by_size(is_wrong(sums.half(), kept, saturate=True)),
            full_scale_only_percent=by_size(is_wrong(sums, scale, saturate=True)),
            no_saturation_only_percent=by_size(is_wrong(sums, kept, saturate=False)),
            upstream_percent=by_size(upstream),
        ),
    )


def _operands(context: Context, settings: Settings) -> _Operands:
    if not context.inputs:
        top, shape = settings.largest, (2, _ROWS, settings.depth)
        drawn = np.random.RandomState(0).randint(-top, top + 1, shape)
        a, b = torch.from_numpy(drawn.astype(np.int8))
        label = f"random int8 codes up to {top}, {_ROWS}x{settings.depth}x{_ROWS}"
        tokens, channels = (sample_rows(row_peaks(codes), None) for codes in (a, b))
        return _Operands(a, b, tokens, channels, label)
    x, weight, label = layer_tensors(context, DataSettings())
    codes, samples = [], []
    for values in (x.values.float(), weight.values.float()):
        # The count keeps its remainder, so that a chip refuses the preview as it would the whole.
        count = None if context.whole else _PREVIEW_ROWS + len(values) % 32
        samples.append(sample_rows(row_peaks(values), count))
        are_codes = values.equal(encode(values, INT8).float())
        multiplier = 1 if are_codes else symmetric_multiplier(values.abs().max(), INT8)
        codes.append(encode(samples[-1].take(values) * multiplier, INT8))
    check_output_size(len(codes[0]), len(codes[1]))
    return _Operands(codes[0], codes[1], samples[0], samples[1], f"{label}, as int8")


def _histogram(stage: Tensor, data: _Operands) -> Stage:
    values = stage.float()
    reach = 1.06 * (float(values.abs().max()) or 1.0)
    weight = data.tokens.weight.outer(data.channels.weight).float() if data.preview else None
    counts, edges = torch.histogram(values, 52, range=(-reach, reach), weight=weight)
    return Stage(edges[:-1].double().numpy(), (100 * counts / counts.sum()).numpy())


def packed_word(result: Fixpipe, axes: Axes) -> Frame:
    def place(bit: int) -> tuple[float, float]:
        return 31.5 - bit % 32, 1 + 2 * (bit // 32)

    word = int(result.word, 16)
    colours = {bit: colour for _, first, end, colour in _FIELDS for bit in range(first, end)}
    labels = [Label(25.5, 0.35, "13 bits cleared", GREY, CENTRE)]
    for bit in range(64):
        x, y = place(bit)
        labels.append(Label(x, y, str(word >> bit & 1), colours.get(bit, GREY), CENTRE))
        if bit % 8 == 0:
            labels.append(Label(x, y + 0.42, str(bit), GREY, CENTRE))
    for name, first, end, colour in _FIELDS:
        (left, y), (right, _) = place(end - 1), place(first)
        marks.line(
            axes,
            [left - 0.35, right + 0.35],
            [y - 0.3] * 2,
            colour,
            lw=3,
            solid_capstyle="butt",
            spots=None,
        )
        anchors = {"sign": (left - 0.9, LEFT), "int8 flag": (right + 0.35, RIGHT)}
        x, anchor = anchors.get(name, ((left + right) / 2 + 0.5, CENTRE))
        labels.append(Label(x, y - 0.65, name, INK, anchor))
    add_labels(axes, Labels(labels, SMALL))
    x_scale, y_scale = Scale(limits=(0, 32), hidden=True), Scale(limits=(0, 3.8), hidden=True)
    return Frame("The packed 64-bit word", x_scale, y_scale)


def two_sums(result: Fixpipe, axes: Axes) -> Frame:
    table, rows, colours = result.steps, [("Step", "Largest sum", "Smallest sum")], [GREY]
    lines = zip(table.step, table.largest_sum, table.smallest_sum, strict=True)
    for position, (step, high, low) in enumerate(lines, start=1):
        rows.append((f"{position}. {step}", number(high, 9), number(low, 9)))
        colours.append(RED if position == result.step else INK)
    marks.listing(axes, rows, (0, 0.4, 0.72), colours)
    return Frame("Two sums, step by step")


def stage_values(result: Fixpipe, axes: Axes) -> Frame:
    starts = result.stage.from_value
    marks.histogram(axes, starts, result.stage.percent, 0.003)
    x, y = (
        Scale("Value", (starts[0], -starts[0])),
        Scale("Outputs in bin (%)", (0.003, 120), log=True),
    )
    return Frame(
        f"All outputs after step {result.step}: {result.steps.step[result.step - 1]}", x, y
    )


def golden_errors(result: Fixpipe, axes: Axes) -> Frame:
    table = result.golden
    faults = [
        ("casts first", table.cast_first_only_percent, RED, "o", "-"),
        ("uncut scale", table.full_scale_only_percent, BLUE, "s", "--"),
        ("no saturation", table.no_saturation_only_percent, GREEN, "^", ":"),
    ]
    for label, percent, colour, marker, style in faults:
        marks.line(
            axes, table.magnitude_bits, percent, colour, marker=marker, ls=style, ms=3, label=label
        )
    marks.rule(axes, [11.5, 16.5], GREY, ":")
    notes = [Label(11.2, 115, "float16 rounds", GREY, RIGHT), Label(16.8, 115, "overflows", GREY)]
    add_labels(axes, Labels(notes, SMALL))
    x = Scale(
        "Bits in the sum's magnitude", (-0.5, max(table.magnitude_bits.max() + 1, 23)), whole=True
    )
    return Frame("A golden with one fault each", x, Scale("Wrong outputs (%)", (-5, 126)))


PRESETS = [
    Preset(
        "ReLU",
        "The bias is added first, and then ReLU turns the smallest sum into 0.",
        {"step": 3, "relu": True, "bias": 100_000},
    ),
    Preset(
        "Upstream's inputs",
        "With codes up to 5 and a scale of 2, as in PyPTO's own tests, their golden is right "
        "everywhere. That is how its faults stay hidden.",
        {"largest": 5, "scale": 2},
    ),
    Preset(
        "Saturate",
        "A scale of 1 loses no bits, but most outputs pass float16's limit. The fixpipe gives "
        "65504, never inf.",
        {"scale": 1},
    ),
    Preset(
        "Offset",
        "For int8 output, the offset of 5 sits in nine bits of the word: 000000101.",
        {"out": "int8", "scale": 1e-4, "offset": 5},
    ),
]
PANELS = [[two_sums, stage_values], [packed_word, golden_errors]]
STUDY = Study("fixpipe", Settings, run, PANELS, TENSORS, presets=PRESETS)
