"""Given the same input, where do the chips disagree, and does a device agree with its model?"""

import math
from typing import Literal

import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.errors import ContractError, LabError
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, round_up
from labkit.explorer.study import Result, Study, Table, control
from labkit.explorer.style import BLUE, GREY, INK, RED
from labkit.ops import make_call
from labkit.ops.core.chips import CHIPS
from labkit.ops.core.operator import Operator
from labkit.quant.sampling import row_peaks, sample_rows
from labkit.studies.core.data import TENSORS, TensorSettings, one_tensor

_LISTED, _EXPORTED = 8, 10_000


class Settings(TensorSettings):
    operator: Literal[
        "npu_dynamic_quant",
        "npu_dynamic_quant_asymmetric",
        "npu_dynamic_block_quant",
        "npu_quantize",
        "_npu_quantize_per_tensor",
    ] = control("npu_dynamic_quant", "Operator", "The static ones get a scale for each channel")
    dtype: Literal["float16", "bfloat16"] = control("float16", "Dtype", "310P has no bfloat16")
    against: Literal["auto", "310P", "A2", "A3", "950"] = control(
        "auto", "Against", "The model to compare with; auto is the device's chip, or A2"
    )


def run(context: Context, settings: Settings) -> Result:
    data, here = one_tensor(context, settings), context.backend("auto")
    budget, dtype = data.budget(context), getattr(torch, settings.dtype)
    sample = sample_rows(row_peaks(data.values), budget and max(8, budget // data.values.shape[1]))
    x, peaks = sample.take(data.values).to(dtype), row_peaks(data.values.T).to(dtype)
    if peaks.isinf().any():
        raise LabError(f"{data.name} overflows float16. Choose dtype bfloat16.")
    call = _call(settings.operator, x, (peaks / 127).clamp(min=2**-14))
    base = here.chip.name if settings.against == "auto" else settings.against
    golden = context.backend(base).run(call)["y"]
    backends = {f"{name} model": context.backend(name) for name in CHIPS}
    codes, refusals = {}, {}
    for name, backend in (backends | ({"device": here} if here.measured else {})).items():
        try:
            codes[name], refusals[name] = backend.run(call)["y"], ""
        except ContractError as error:
            refusals[name] = str(error)
    unequal = {name: found != golden for name, found in codes.items()}
    counts = {name: round(sample.sum(mask.sum(1))) for name, mask in unequal.items()}
    rows, columns = torch.stack(list(unequal.values())).any(0).nonzero()[:_EXPORTED].T
    differences: Table = {"row": sample.index[rows].tolist(), "column": columns.tolist()}
    differences["input"] = x[rows, columns].tolist()
    differences |= {name: found[rows, columns].tolist() for name, found in codes.items()}
    verdicts = [f"the {name} in {count:,}" for name, count in counts.items() if count]
    size = data.values.numel()
    return Result(
        f"{settings.operator} on each chip, with {settings.dtype} input",
        f"Of {size:,} codes, these differ from the {base} model: {', '.join(verdicts) or 'none'}."
        + (" The device equals it." if counts.get("device") == 0 else ""),
        "modelled on the CPU for each chip" + f"; the device is {here.label}" * here.measured,
        data.label,
        {"against": base, **{f"{name} mismatches": count for name, count in counts.items()}},
        {
            "chips": {
                "chip": list(refusals),
                "mismatches": [counts.get(name, math.nan) for name in refusals],
                "refusal": list(refusals.values()),
            },
            "differences": differences,
        },
        "" if sample.is_whole else f"{len(x):,} of {sample.total:,} rows",
    )


def _call(operator: str, x: Tensor, scale: Tensor) -> Operator:
    zero, y = (torch.zeros_like(tensor, dtype=torch.int8) for tensor in (scale, x))
    static = {
        "npu_quantize": (scale, None, torch.qint8, 1),
        "_npu_quantize_per_tensor": (scale, zero, y),
    }
    return make_call(operator, (x, *static.get(operator, ())), {})


def mismatch_counts(result: Result, axes: Axes) -> Frame:
    table = result.tables["chips"]
    counts = table["mismatches"]
    limits = (0, round_up(max(10, *(count for count in counts if not math.isnan(count)))))
    notes = ["refuses this call" if math.isnan(count) else f"{count:,}" for count in counts]
    colours = [RED if name == "device" else BLUE for name in table["chip"]]
    y = marks.bars(axes, table["chip"], counts, notes, colours, limits)
    x = Scale("Codes that differ", limits, whole=True)
    return Frame(f"Against the {result.numbers['against']} model", x, y)


def first_differences(result: Result, axes: Axes) -> Frame:
    table = result.tables["differences"]
    chips = [name.removesuffix(" model") for name in list(table)[3:]]
    lines = zip(*(column[:_LISTED] for column in table.values()), strict=True)
    rows = [(f"[{r}, {c}]", f"{value:.5g}", *map(str, codes)) for r, c, value, *codes in lines]
    starts = [0, 0.24, *(0.46 + 0.11 * place for place in range(len(chips)))]
    rows = [("Position", "Input", *chips), *(rows or [("All codes are equal.",)])]
    marks.listing(axes, rows, starts, [GREY] + [INK] * _LISTED)
    return Frame("The first codes that differ")


STUDY = Study("chips", Settings, run, [[mismatch_counts, first_differences]], TENSORS)
