"""What does each fault look like, and does a diagnosis find it?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from labkit.ascend.chips import CHIPS
from labkit.ascend.operator import Operator
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.ops.quant_matmul import QuantMatmul
from labkit.ascend.ops.quantize import Quantize
from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.study import Preset, Study, control
from labkit.extras.fused.ops.dequant_swiglu_quant import DequantSwigluQuant
from labkit.extras.fused.ops.grouped_matmul import GroupedMatmul
from labkit.extras.kernels.diagnosis.cases import read_case
from labkit.extras.kernels.diagnosis.causes import FAITHFUL, FIXES
from labkit.extras.kernels.diagnosis.diagnose import examine
from labkit.extras.kernels.diagnosis.search import distinct, variants
from labkit.extras.kernels.diagnosis.trial import Trial
from labkit.extras.kernels.panels import (
    PANELS,
    Diagnosed,
    comparison_fields,
    first_difference,
    headline,
)
from labkit.quant.quantizer import Quantizer
from labkit.quant.weights import quantize_weight
from labkit.studies.core.data import TENSORS, DataSettings, layer_tensors

_ROWS = 48  # of x and of the weight: enough to show a pattern, and quick to search
_DYNAMIC = ("reciprocal", "other-chip", "nibble-order", "int4-offset")
_SWIGLU = ("swiglu-halves", "swiglu-clamp")
_MICROSCALING = ("block-exponent", "scale-padding")
_MATMUL = (
    "scale-width",
    "early-fp16",
    "float-accumulator",
    "bias-missing",
    "bias-twice",
    "transposed",
    "region",
    "output-dtype",
    "scale-missing",
    "scale-twice",
    "scale-axis",
    "narrow-accumulator",
    "signedness",
    "relu",
    "k-tile",
    "k-off-by-one",
    "k-overwrite",
    "scale-index",
    "layout",
    "group-list",
)

_FAULTS = ("none", *FIXES)


class Settings(DataSettings):
    fault: Literal[_FAULTS] = control(  # type: ignore[valid-type]
        "tie-rule", "Fault", "The fault to plant", with_inputs=[0, 2], role="data"
    )


def _case(context: Context) -> Trial:
    return context.cached("case", None, lambda: read_case(context.inputs["case"].value))


def contents(context: Context, settings: Settings) -> Iterator[Tensor | str]:
    trial = _case(context)
    for value in (*trial.call.arguments().values(), *trial.observed.values(), trial.chip.name):
        yield value if isinstance(value, Tensor) else repr(value)


def run(context: Context, settings: Settings) -> Diagnosed:
    if "case" in context.inputs:
        if len(context.inputs) > 1:
            raise LabError("A case holds its own tensors. Remove the case, or x and weight.")
        trial = _case(context)
        title, data = f"A saved case of {trial.call.name}", context.inputs["case"].label
        if trial.rows is not None:
            data += f", which keeps {len(trial.rows):,} rows of the call, with all that fail"
        origin = f"the golden is modelled on the CPU as Ascend {trial.chip.name}; the output is "
        origin += trial.observed_is
    else:
        x, weight, label = layer_tensors(context, settings)
        trial = _plant(
            settings.fault, _call(settings.fault, x.values[:_ROWS], weight.values[:_ROWS])
        )
        title = f"A planted fault in {trial.call.name}: {settings.fault}"
        data = f"the first {_ROWS} rows of {label}"
        origin = f"modelled on the CPU as Ascend {trial.chip.name}, with and without the fault"
    found, golden = examine(trial), FAITHFUL.compute(trial.call, trial.chip)
    name, comparison = first_difference(trial, golden)
    return Diagnosed(
        title=title,
        summary=f"{headline(found)} {comparison.warning}".strip(),
        origin=origin,
        data=data,
        causes=" ".join(found.causes),
        matches=bool(found.matches),
        output=name,
        **comparison_fields(comparison, trial.rows),
    )


def _call(fault: str, x: Tensor, weight: Tensor) -> Operator:
    """A call in which this fault can show."""
    if fault in _MICROSCALING:
        # Three blocks of 32, since only an odd count of scales is padded.
        return DynamicMxQuant(x[:, :96].bfloat16(), dst_type=torch.float8_e4m3fn)
    if fault in _DYNAMIC:
        packs = fault in ("nibble-order", "int4-offset")
        return DynamicQuant(
            x[:, : x.shape[1] // 32 * 32].half(), dst_type=torch.quint4x2 if packs else None
        )
    if fault in _SWIGLU:
        # The clamp is at the median magnitude, so that it acts on any data.
        wide = x[:, : x.shape[1] // 64 * 64].bfloat16()
        return DequantSwigluQuant(
            wide,
            group_index=torch.tensor([len(x)]),
            quant_mode=1,
            swiglu_mode=1,
            clamp_limit=max(float(x.abs().median()), 1e-6),
        )
    # A power of two makes ties, and a small one makes the largest values clip.
    usual_peak = x.float().abs().amax(1).median().clamp(min=1e-6)
    step = torch.exp2((usual_peak / 512).log2().floor())[None]
    quantize = Quantize(x.float(), step, torch.tensor([3], dtype=torch.int32), torch.qint8)
    if fault not in _MATMUL:
        return quantize
    stored = quantize_weight(weight, Quantizer(granularity="channel"))
    codes = replace(quantize, zero_points=None).compute(CHIPS["A2"])["y"]
    if fault == "group-list":
        return _grouped(codes, stored.codes.T, step * stored.scale[:, 0])
    bias = torch.linspace(-2000, 2000, len(weight)).int()
    return QuantMatmul(
        codes, stored.codes.T, step * stored.scale[:, 0], bias=bias, output_dtype=torch.float16
    )


def _grouped(x: Tensor, weight: Tensor, scale: Tensor) -> Operator:
    """Three experts, which hold the weight's channels in three orders."""
    return GroupedMatmul(
        [x],
        [weight.roll(expert, 1) for expert in range(3)],
        scale=[scale.roll(expert) for expert in range(3)],
        group_list=torch.tensor([len(x) // 4, len(x) // 2, len(x)]),
        split_item=2,
        group_type=0,
        output_dtype=torch.float16,
    )


def _plant(fault: str, call: Operator) -> Trial:
    chip = CHIPS["950" if fault in _MICROSCALING else "A2"]
    call.verify(chip)
    clean = Trial(call, chip, FAITHFUL.compute(call, chip))
    y = clean.observed["y"].clone()
    if fault == "region":
        y[2 * len(y) // 3 :, 2 * y.shape[1] // 3 :] = 0
    elif fault == "unexplained":
        y ^= (torch.rand(y.shape, generator=torch.Generator().manual_seed(0)) < 0.01).to(y.dtype)
    elif fault != "none":
        chosen = [v for v in variants(call, chip, clean.observed, {}) if v.causes == (fault,)]
        for variant in distinct(clean, chosen):
            trial = Trial(call, chip, variant.compute(call, chip))
            if any(
                mask.any()
                for mask in trial.misses(clean.observed, freedoms=trial.freedoms).values()
            ):
                return trial
        raise LabError(f"{fault} changes nothing on this data. Choose other data or another fault.")
    return Trial(call, chip, clean.observed | {"y": y})


PRESETS = [
    Preset(
        "Ties",
        "A wrong tie rule moves codes by one, and CANN's rule for quantizers lets that pass.",
        {"fault": "tie-rule"},
    ),
    Preset(
        "Wraparound",
        "Only large values overflow, so the fault draws stripes along the outlier channels.",
        {"fault": "wraparound"},
    ),
    Preset(
        "A tail tile",
        "No change of arithmetic gives this, but every mismatch lies in one corner.",
        {"fault": "region"},
    ),
    Preset("Noise", "For random noise, the diagnosis names no cause.", {"fault": "unexplained"}),
]
STUDY = Study(
    "faults", Settings, run, PANELS, TENSORS, ("case",), presets=PRESETS, contents=contents
)
