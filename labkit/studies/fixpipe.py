"""What happens to an int32 sum on its way out of the cube unit?"""

from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.data.tensors import read_dtype
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, number, round_up
from labkit.explorer.labels import CENTRE, Label, add_labels
from labkit.explorer.study import Result, Study, StudySettings, Table, control
from labkit.explorer.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, PURPLE, RED
from labkit.formats.records import INT8
from labkit.formats.rounding import encode
from labkit.formats.scales import word_scale
from labkit.metrics import differs
from labkit.ops.core.operator import Operator
from labkit.ops.pypto_matmul.operator import PyptoMatmul
from labkit.ops.quant_matmul.operator import QuantMatmul
from labkit.studies.core.data import TENSORS, ChipChoice, DataSettings, chip_control, layer_tensors
from labkit.studies.core.layer import check_output_size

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
    step: int = control(5, "Step", "1 accumulate, 2 bias, 3 ReLU, 4 scale, 5 cast", between=(1, 5))
    largest: int = control(
        127, "Codes up to", "Upstream's tests stop at 5", between=(1, 127), with_inputs=[0]
    )
    depth: int = control(
        1024, "K", "Products in each sum", between=(32, 4096), step=32, with_inputs=[0]
    )
    bias: int = control(
        0, "Bias", "An int32 added to every sum", between=(-500_000, 500_000), step=1000
    )
    relu: bool = control(False, "ReLU", "Applied before the scale")
    scale: float = control(0.0123, "Scale", "Its size, as a float32", between=(1e-5, 10), log=True)
    negative: bool = control(False, "Negative scale", "Makes results after ReLU non-positive")
    out: Literal["float16", "int8"] = control(
        "float16", "Output", "The type that leaves the fixpipe"
    )
    offset: int = control(
        0, "Offset", "Added after rounding", between=(-256, 255), when={"out": ["int8"]}
    )
    chip: ChipChoice = chip_control()


def run(context: Context, settings: Settings) -> Result:
    backend, out = context.backend(settings.chip), read_dtype(settings.out)
    key = settings.largest, settings.depth, context.whole
    a, b, label, preview = context.cached("codes", key, lambda: _codes(context, settings))
    scale = torch.full((len(b),), -settings.scale if settings.negative else settings.scale)
    offset = settings.offset * (out == torch.int8)
    words = backend.npu_trans_quant_param(scale, torch.full_like(scale, offset))
    bias = torch.full((len(b),), settings.bias, dtype=torch.int32)
    call: Operator = QuantMatmul(a, b.T, words, bias=bias, output_dtype=out)
    if settings.relu:  # only PyPTO offers it
        call = PyptoMatmul(a, b, out, b_trans=True, bias=bias[None], scale=words[None], relu=True)
    stages = backend.run(call, [*STEPS][:-1])
    sums, y, kept = stages["rectified"], stages["y"], word_scale(words)

    def finish(product: Tensor) -> Tensor:
        return product.half() if out == torch.float16 else encode(product.round() + offset, INT8)

    goldens = {
        "upstream": finish(sums.half().float() * scale),
        "full scale only": finish(sums.float() * scale),
    }
    wrong = {name: differs(golden, y) for name, golden in goldens.items()}
    limits = torch.finfo(out) if out.is_floating_point else torch.iinfo(out)
    numbers = {
        "step": settings.step,
        "word": f"0x{int(words[0]):016x}",
        "scale": float(scale[0]),
        "scale_19_bit": float(kept[0]),
        "saturated_share": float(((y == limits.min) | (y == limits.max)).float().mean()),
        "golden_wrong_share": float(wrong["upstream"].float().mean()),
        "golden_inf_share": float(sums.half().isinf().float().mean()),
    }
    picks = [int(stages["accumulator"].argmax()), int(stages["accumulator"].argmin())]
    examples = {
        f"{name}_sum": [float(stages[step].flatten()[at]) for step in STEPS]
        for name, at in zip(("largest", "smallest"), picks, strict=True)
    }
    tables = {
        "steps": {"step": list(STEPS.values()), **examples},
        "stage": _histogram(stages[[*STEPS][settings.step - 1]]),
        "golden": _by_size(sums, wrong),
    }
    return Result(
        f"The fixpipe, from int32 sums to {settings.out}",
        f"19 bits turn the scale {float(scale[0]):.7g} into {float(kept[0]):.7g}, and "
        f"{numbers['saturated_share']:.1%} of outputs saturate. Upstream's golden, which casts to "
        f"float16 before scaling, is wrong in {numbers['golden_wrong_share']:.1%} of outputs and "
        f"overflows in {numbers['golden_inf_share']:.1%}.",
        f"{backend.label}, through {call.name}" + "; steps 1 to 4 are modelled" * backend.measured,
        label,
        numbers,
        tables,
        preview,
    )


def _codes(context: Context, settings: Settings) -> tuple[Tensor, Tensor, str, str]:
    if not context.inputs:
        top, shape = settings.largest, (2, _ROWS, settings.depth)
        a, b = torch.from_numpy(np.random.RandomState(0).randint(-top, top + 1, shape).astype("i1"))
        return a, b, f"random int8 codes up to {top}, {_ROWS}x{settings.depth}x{_ROWS}", ""
    x, weight, label = layer_tensors(context, DataSettings())
    codes, limit = [], None if context.whole else _PREVIEW_ROWS
    for values in (x.values.float(), weight.values.float()):
        are_codes = values.equal(encode(values, INT8).float())
        codes.append(encode(values[:limit] * (1 if are_codes else 127 / values.abs().max()), INT8))
    check_output_size(len(codes[0]), len(codes[1]))
    cut = limit is not None and max(len(x.values), len(weight.values)) > limit
    return codes[0], codes[1], f"{label}, as int8", f"the first {limit} rows of each" * cut


def _histogram(stage: Tensor) -> Table:
    reach = 1.04 * round_up(float(stage.float().abs().max()))
    counts = stage.float().histc(52, -reach, reach).numpy()
    return {
        "from_value": np.linspace(-reach, reach, 53)[:-1],
        "percent": 100 * counts / stage.numel(),
    }


def _by_size(sums: Tensor, wrong: dict[str, Tensor]) -> Table:
    bits = torch.frexp(sums.float()).exponent.view(-1)
    counts = bits.bincount()
    shares = {
        name: 100 * bits.bincount(mask.view(-1).float()) / counts for name, mask in wrong.items()
    }
    table = {
        f"{name.replace(' ', '_')}_percent": s[counts > 0].numpy() for name, s in shares.items()
    }
    return {"magnitude_bits": counts.nonzero()[:, 0].numpy(), **table}


def packed_word(result: Result, axes: Axes) -> Frame:
    word = int(result.numbers["word"], 16)
    colours = {bit: colour for _, first, end, colour in _FIELDS for bit in range(first, end)}
    places = {bit: (31.5 - bit % 32, 1 + 2 * (bit // 32)) for bit in range(64)}
    digits = (
        Label(x, y, str(word >> bit & 1), colours.get(bit, GREY), CENTRE)
        for bit, (x, y) in places.items()
    )
    add_labels(axes, digits)
    numbered = [(bit, *places[bit]) for bit in range(0, 64, 8)]
    add_labels(axes, (Label(x, y + 0.4, str(bit), GREY, CENTRE) for bit, x, y in numbered), 7)
    for name, first, end, colour in _FIELDS:
        left, right, level = 32.15 - (end - 1) % 32 - 1, 31.85 - first % 32, 0.7 + 2 * (first // 32)
        axes.plot([left, right], [level, level], color=colour, lw=3, solid_capstyle="butt")
        place = {"sign": (left, "left"), "int8 flag": (right, "right")}.get(name)
        x, align = place or ((left + right) / 2, "center")
        axes.text(x, level - 0.15, name, color=INK, ha=align, va="top", size=8)
    axes.text(25.5, 0.55, "13 bits cleared", color=GREY, ha="center", va="top", size=8)
    return Frame(
        "The packed 64-bit word",
        Scale(limits=(0, 32), hidden=True),
        Scale(limits=(0, 3.8), hidden=True),
    )


def two_sums(result: Result, axes: Axes) -> Frame:
    table, now = result.tables["steps"], result.numbers["step"]
    rows = [("Step", "Largest sum", "Smallest sum")]
    for position, (step, high, low) in enumerate(zip(*table.values(), strict=True), start=1):
        rows.append((f"{position}. {step}", number(high, 9), number(low, 9)))
    colours = [GREY, *(RED if n == now else INK if n < now else PALE for n in range(1, 6))]
    marks.listing(axes, rows, (0, 0.4, 0.72), colours)
    return Frame("Two sums, step by step")


def stage_values(result: Result, axes: Axes) -> Frame:
    table, step = result.tables["stage"], result.numbers["step"]
    marks.histogram(axes, table["from_value"], table["percent"], 0.003)
    x = Scale("Value", (table["from_value"][0], -table["from_value"][0]))
    y = Scale("Outputs in bin (%)", (0.003, 120), log=True)
    return Frame(f"All outputs after step {step}: {[*STEPS.values()][step - 1]}", x, y)


def golden_errors(result: Result, axes: Axes) -> Frame:
    bits, upstream, full_scale = result.tables["golden"].values()
    axes.plot(bits, upstream, "o-", color=RED, ms=3, label="upstream's golden")
    axes.plot(bits, full_scale, "s--", color=BLUE, ms=3, label="with only its uncut scale")
    for edge, text in ((11, "float16 rounds"), (16, "overflows")):
        axes.plot([edge + 0.5] * 2, [0, 122], ":", color=GREY, lw=1)
        axes.text(
            edge + (0.2 if edge == 11 else 0.8),
            108,
            text,
            color=GREY,
            size=8,
            ha="right" if edge == 11 else "left",
        )
    x = Scale("Bits in the sum's magnitude", (0, 32), whole=True)
    return Frame("Where a golden goes wrong", x, Scale("Wrong outputs (%)", (-4, 124)))


PANELS = [[two_sums, stage_values], [packed_word, golden_errors]]
STUDY = Study("fixpipe", Settings, run, PANELS, TENSORS)
