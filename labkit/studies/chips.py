"""Given the same input, where do the chips disagree, and does a device agree with its model?"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.ascend.chips import CHIPS
from labkit.ascend.formats.records import INT8
from labkit.ascend.operator import Operator
from labkit.ascend.ops import make_call
from labkit.errors import ContractError, LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.style import BLUE, GREY, INK, RED
from labkit.explorer.result import Result, Table, measure
from labkit.explorer.study import Preset, Study, control
from labkit.quant.quantizer import Quantizer
from labkit.quant.scales import row_peaks, symmetric_scale
from labkit.studies.core.data import TENSORS, TensorSettings, one_tensor
from labkit.studies.core.layer import operands
from labkit.studies.core.sampling import Sample, rows_within, sample_rows

_QUANTIZERS = (
    "npu_dynamic_quant",
    "npu_dynamic_quant_asymmetric",
    "npu_dynamic_block_quant",
    "npu_quantize",
    "_npu_quantize_per_tensor",
)
_LISTED, _EXPORTED = 8, 10_000
_SMALLEST_SCALE = torch.finfo(torch.float16).tiny


class Settings(TensorSettings):
    operator: Literal[(*_QUANTIZERS, "npu_quant_matmul")] = control(  # type: ignore[valid-type]
        "npu_dynamic_quant",
        "Operator",
        "A static quantizer gets a scale for each channel; the matmul gets int8 x and weight",
    )
    tensor: Literal["x", "weight"] = control(
        "x", "Tensor", "The activations or the weight",
        when={"operator": _QUANTIZERS}, with_inputs=[0, 2], role="data",
    )  # fmt: skip
    dtype: Literal["float16", "bfloat16"] = control("float16", "Dtype", "310P has no bfloat16")
    against: Literal["auto", "310P", "A2", "A3", "950"] = control(
        "auto", "Against", "The model to compare with; auto is the device's chip, or A2",
        role="view",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Counts(Table):
    chip: list[str]
    mismatches: list[float]  # NaN where it refuses
    refusal: list[str]


@dataclass(frozen=True, eq=False)
class Differences(Table):
    row: list[int]
    column: list[int]
    input: list[float]
    codes: dict[str, list[float]]  # by chip


@dataclass(frozen=True, eq=False, kw_only=True)
class Chips(Result):
    most_mismatches: int = measure("Values that differ, on the farthest chip", best="lowest")
    against: str
    compared: str  # "codes" or "outputs"
    each: dict[str, int]
    chips: Counts
    differences: Differences


@dataclass(frozen=True, eq=False)
class _Work:
    """One call for every chip to run, on the whole data or a sample of it."""

    call: Operator
    noun: str  # what its outputs are
    exact: Tensor  # what each output stands for: the value to quantize, or the float product
    rows: Sample
    columns: Sample
    label: str
    preview: str


def run(context: Context, settings: Settings) -> Chips:
    """Run one call on each chip's model and on any device, and count the outputs that differ."""
    prepare = _quantizing if settings.operator in _QUANTIZERS else _multiplying
    work, here = prepare(context, settings), context.backend("auto")
    call, x = work.call, work.exact
    base = here.chip.name if settings.against == "auto" else settings.against
    golden = context.backend(base).run(call)["y"]
    backends = {f"{name} model": context.backend(name) for name in CHIPS}
    if here.measured:
        backends["device"] = here
    codes, refusals = {}, {}
    for name, backend in backends.items():
        try:
            codes[name], refusals[name] = backend.run(call)["y"], ""
        except ContractError as error:
            refusals[name] = str(error)
    unequal = {name: found != golden for name, found in codes.items()}
    counts = {name: int(mask.sum()) for name, mask in unequal.items()}
    unequal_anywhere = torch.stack(list(unequal.values())).any(0)
    rows, columns = unequal_anywhere.nonzero()[:_EXPORTED].T
    differing = [f"the {name} in {count:,}" for name, count in counts.items() if count]
    sampled = f" sampled from {work.rows.total * work.columns.total:,}" if work.preview else ""
    sentences = [
        f"Of {x.numel():,} {work.noun}{sampled}, these differ from the {base} model: "
        f"{', '.join(differing) or 'none'}."
    ]
    if counts.get("device") == 0:
        sentences.append("The device equals it in all of them.")
    refused = [f"The {name} refuses: {why}" for name, why in refusals.items() if why]
    origin = f"modelled on the CPU for each chip, in {settings.dtype}"
    return Chips(
        title=f"{settings.operator} on each chip, in {settings.dtype}",
        summary=" ".join(sentences + refused),
        origin=f"{origin}; the device is {here.label}" if here.measured else origin,
        data=work.label,
        preview=work.preview,
        compared=work.noun,
        refusal=" ".join(refused),
        most_mismatches=max(counts.values()),
        make_tensors=lambda: {"exact": x, **codes},
        against=base,
        each={f"{name} mismatches": count for name, count in counts.items()},
        chips=Counts(
            chip=list(refusals),
            mismatches=[counts.get(name, math.nan) for name in refusals],
            refusal=list(refusals.values()),
        ),
        differences=Differences(
            row=work.rows.index[rows].tolist(),
            column=work.columns.index[columns].tolist(),
            input=x[rows, columns].tolist(),
            codes={name: found[rows, columns].tolist() for name, found in codes.items()},
        ),
    )


def _quantizing(context: Context, settings: Settings) -> _Work:
    data, dtype = one_tensor(context, settings), getattr(torch, settings.dtype)
    budget, width = data.budget(context), data.values.shape[1]
    rows = sample_rows(row_peaks(data.values), rows_within(budget, width))
    x, peaks = rows.take(data.values).to(dtype), row_peaks(data.values.T).to(dtype)
    if peaks.isinf().any():
        raise LabError(f"{data.name} overflows float16. Choose dtype bfloat16.")
    call = _call(settings.operator, x, symmetric_scale(peaks, INT8).clamp(min=_SMALLEST_SCALE))
    preview = "" if rows.is_whole else f"{len(x):,} of {rows.total:,} rows"
    return _Work(call, "codes", x, rows, sample_rows(peaks.float(), None), data.label, preview)


def _multiplying(context: Context, settings: Settings) -> _Work:
    """Give every chip the same codes, with one scale for x and one for each output channel."""
    data, dtype = operands(context, settings), getattr(torch, settings.dtype)
    x = Quantizer(granularity="tensor").encode(data.x)
    weight = Quantizer(granularity="channel").encode(data.weight, tensor="weight")
    scale = (x.scale * weight.scale).flatten()
    if dtype == torch.float16:  # the fixpipe takes it in a 64-bit word
        scale = scale.view(torch.int32).long()
    arguments = x.codes, weight.codes.T, scale
    call = make_call("npu_quant_matmul", arguments, {"output_dtype": dtype})
    exact = data.x.float() @ data.weight.float().T
    return _Work(call, "outputs", exact, data.tokens, data.channels, data.label, data.preview)


def _call(operator: str, x: Tensor, scale: Tensor) -> Operator:
    zero, y = (torch.zeros_like(tensor, dtype=torch.int8) for tensor in (scale, x))
    static = {
        "npu_quantize": (scale, None, torch.qint8, 1),
        "_npu_quantize_per_tensor": (scale, zero, y),
    }
    return make_call(operator, (x, *static.get(operator, ())), {})


def mismatch_counts(result: Chips, axes: Axes) -> Frame:
    counts, chips = result.chips.mismatches, result.chips.chip
    notes = ["refuses; see above" if math.isnan(count) else f"{count:,}" for count in counts]
    y = marks.bars(
        axes, chips, counts, notes, [RED if name == "device" else BLUE for name in chips]
    )
    x = Scale(f"{result.compared.capitalize()} that differ", from_zero(counts, 5), whole=True)
    return Frame(f"Against the {result.against} model", x, y)


def first_differences(result: Chips, axes: Axes) -> Frame:
    table = result.differences
    chips = [name.removesuffix(" model") for name in table.codes]
    rows = [
        (
            f"[{table.row[at]}, {table.column[at]}]",
            f"{table.input[at]:.5g}",
            *(f"{codes[at]:.4g}" for codes in table.codes.values()),
        )
        for at in range(min(len(table.row), _LISTED))
    ]
    starts = [0, 0.25, *(0.46 + 0.115 * place for place in range(len(chips)))]
    rows = [
        ("Position", "Input" if result.compared == "codes" else "Exact", *chips),
        *(rows or [(f"All {result.compared} are equal.",)]),
    ]
    marks.listing(axes, rows, starts, [GREY] + [INK] * _LISTED)
    return Frame(f"The first {result.compared} that differ")


PRESETS = [
    Preset("Dynamic", "A2 and A3 agree. The others differ by one code, in under 1% of the values."),
    Preset("bfloat16", "310P has no bfloat16, and says so.", {"dtype": "bfloat16"}),
]
STUDY = Study(
    "chips", Settings, run, [[mismatch_counts, first_differences]], TENSORS, presets=PRESETS
)
