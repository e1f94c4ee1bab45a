"""What does each fault look like, and does a diagnosis find it?"""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from labkit.diagnosis.cases import read_case
from labkit.diagnosis.causes import FAITHFUL, FIXES, variants
from labkit.diagnosis.compare import compare
from labkit.diagnosis.diagnose import examine
from labkit.diagnosis.search import distinct
from labkit.diagnosis.trial import Trial
from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.study import Result, Study, control
from labkit.formats.records import INT8
from labkit.metrics import differs
from labkit.ops.core.chips import CHIPS
from labkit.ops.core.operator import Operator
from labkit.ops.dynamic_quant import DynamicQuant
from labkit.ops.quant_matmul.operator import QuantMatmul
from labkit.ops.quantize import Quantize
from labkit.quant.weights import quantize_weight
from labkit.studies.core.comparison import PANELS, comparison_numbers, comparison_tables
from labkit.studies.core.data import TENSORS, DataSettings, layer_tensors

_ROWS = 48  # of x and of the weight: enough to show a pattern, and quick to search
_DYNAMIC = ("reciprocal", "other-chip", "nibble-order")
_MATMUL = (
    "scale-width",
    "early-fp16",
    "float-accumulator",
    "bias-missing",
    "bias-twice",
    "transposed",
    "region",
)

_FAULTS = ("none", *FIXES)


class Settings(DataSettings):
    fault: Literal[_FAULTS] = control(  # type: ignore[valid-type]
        "tie-rule", "Fault", "The fault to plant", with_inputs=[0, 2]
    )


def run(context: Context, settings: Settings) -> Result:
    if "case" in context.inputs:
        given = context.inputs["case"]
        trial = context.cached("case", None, lambda: read_case(given.value))
        title, data = f"A saved case of {trial.call.name}", given.label
        origin = (
            f"the golden is modelled on the CPU as Ascend {trial.chip.name}; the output is "
            "the case's"
        )
    else:
        x, weight, label = layer_tensors(context, settings)
        trial = _plant(
            settings.fault, _call(settings.fault, x.values[:_ROWS], weight.values[:_ROWS])
        )
        title, data = (
            f"A planted fault in {trial.call.name}: {settings.fault}",
            f"the first {_ROWS} rows of {label}",
        )
        origin = "modelled on the CPU as Ascend A2, with and without the fault"
    found, golden = examine(trial), FAITHFUL.compute(trial.call, trial.chip)
    # Show the first output that differs, with packed codes decoded.
    name = next(
        (n for n, t in trial.observed.items() if differs(t, golden[n]).any()),
        next(iter(trial.observed)),
    )
    pair = [trial.observed[name], golden[name]]
    if (fmt := trial.call.code_formats().get(name)) and fmt.bits == 4:
        pair = [
            trial.values(name, t).to(torch.int8 if fmt.is_integer else torch.half) for t in pair
        ]
    comparison, summary = compare(*pair), f"It matches: {found.summary.partition(': ')[2]}"
    if not found.matches:
        causes = " or ".join(" + ".join(finding.causes) for finding in found.findings)
        summary = f"Diagnosis: {causes}. {found.findings[0].evidence} {found.findings[0].fix}"
    numbers = {"matches": found.matches, "causes": " ".join(found.causes), "output": name}
    return Result(
        title,
        summary,
        origin,
        data,
        numbers | comparison_numbers(comparison),
        comparison_tables(comparison),
    )


def _call(fault: str, x: Tensor, weight: Tensor) -> Operator:
    """A call in which this fault can show."""
    if fault in _DYNAMIC:
        packs = fault == "nibble-order"
        return DynamicQuant(
            x[:, : x.shape[1] // 32 * 32].half(), dst_type=torch.quint4x2 if packs else None
        )
    # A power of two makes ties, and a small one makes the largest values clip.
    usual_peak = x.float().abs().amax(1).median().clamp(min=1e-6)
    step = torch.exp2((usual_peak / 512).log2().floor())[None]
    quantize = Quantize(x.float(), step, torch.tensor([3], dtype=torch.int32), torch.qint8)
    if fault not in _MATMUL:
        return quantize
    stored = quantize_weight(weight, INT8, torch.float32)
    codes = replace(quantize, zero_points=None).compute(CHIPS["A2"])["y"]
    bias = torch.linspace(-2000, 2000, len(weight)).int()
    return QuantMatmul(
        codes, stored.codes.T, step * stored.scale[:, 0], bias=bias, output_dtype=torch.float16
    )


def _plant(fault: str, call: Operator) -> Trial:
    chip = CHIPS["A2"]
    call.verify(chip)
    clean = Trial(call, chip, FAITHFUL.compute(call, chip))
    y = clean.observed["y"].clone()
    if fault == "region":
        y[2 * len(y) // 3 :, 2 * y.shape[1] // 3 :] = 0
    elif fault == "unexplained":
        y ^= (torch.rand(y.shape, generator=torch.Generator().manual_seed(0)) < 0.01).to(y.dtype)
    elif fault != "none":
        for variant in distinct(clean, [v for v in variants(call, chip) if v.causes == (fault,)]):
            trial = Trial(call, chip, variant.compute(call, chip))
            if any(
                mask.any()
                for mask in trial.misses(clean.observed, freedoms=trial.freedoms).values()
            ):
                return trial
        raise LabError(f"{fault} changes nothing on this data. Choose other data or another fault.")
    return Trial(call, chip, clean.observed | {"y": y})


STUDY = Study("faults", Settings, run, PANELS, TENSORS, ("case",))
