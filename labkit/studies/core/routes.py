"""Run a study's Quantizer through the chip's operator, and say so where the chip has none."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.dtypes import REQUESTS
from labkit.ascend.formats.records import HIF8, INT4
from labkit.ascend.formats.rounding import code_values
from labkit.ascend.formats.scales import e8m0_value, store_scale
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops.dynamic_block_quant import DynamicBlockQuant
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.ops.quantize import Quantize
from labkit.errors import ContractError
from labkit.explorer.context import Context
from labkit.explorer.study import control
from labkit.quant.quantizer import Quantizer, Scaling
from labkit.quant.scales import onto_grid
from labkit.studies.core.data import TensorSettings

_WIDEST_BLOCK = 256  # that npu_dynamic_block_quant takes


class FormatSettings(TensorSettings):
    format: Literal["int", "e4m3", "e5m2", "hif8", "fp4", "nf4"] = control(
        "int", "Format", "Integers, two FP8 types, HiFloat8 or FP4"
    )
    bits: int = control(
        8, "Bits", "Width of each code",
        between=(2, 8), when={"format": ["int"]}, axis="Code width (bits)",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class RoundTrip:
    values: Tensor  # [B, size] float32: what the codes give back
    scale: Tensor  # [B] or [1]
    operator: str | None  # None for plain arithmetic


def backend_for(context: Context, quantizer: Quantizer, chip: str) -> Backend:
    """Return the chip's back end. With none named or present, model one that has the format."""
    return context.backend(chip, "A2" if quantizer.number_format.is_integer else "950")


def with_scales(backend: Backend, quantizer: Quantizer, x: Tensor, scaling: Scaling) -> RoundTrip:
    """Quantize float32 blocks [B, size] with given scales, by npu_quantize if it takes them."""
    fmt, step, zero_point = quantizer.number_format, scaling.step, scaling.zero_point
    if fmt not in REQUESTS or quantizer.rounding_rule != fmt.rounding:
        return RoundTrip(quantizer.round_trip(x, scaling), scaling.scale, None)
    habits = quantizer.habits
    if fmt is INT4:  # only the multiply mode has int4
        habits = replace(habits, scaling="reciprocal")
    if habits.scaling == "reciprocal":
        multiplier = store_scale(step.reciprocal(), habits.scale_type)
        call = Quantize(x, multiplier, zero_point, REQUESTS[fmt], axis=-2, div_mode=False)
    else:
        whole = None if zero_point is None else zero_point.int()
        call = Quantize(x, step, whole, REQUESTS[fmt], axis=0)
    if stages := _attempt(backend, call):
        return RoundTrip(scaling.real(code_values(stages["y"], fmt)), scaling.scale, call.name)
    on_grid = onto_grid(scaling.in_steps(x, habits), fmt)
    return RoundTrip(scaling.real(on_grid), scaling.scale, None)


def dynamically(
    backend: Backend, quantizer: Quantizer, x: Tensor, dtype: torch.dtype
) -> RoundTrip | None:
    """Quantize blocks [B, size] that came as `dtype`, if an operator finds such scales itself."""
    fmt, granularity = quantizer.number_format, quantizer.granularity
    if fmt not in REQUESTS:
        return None
    min_max = quantizer.calibration == "min-max" and quantizer.storage == "fp32"
    plain = min_max and dtype.itemsize == 2
    call: Operator
    if granularity == "mx":
        call = DynamicMxQuant(x.to(dtype), dst_type=REQUESTS[fmt])
    elif plain and granularity == "token":
        call = DynamicQuant(x.to(dtype), dst_type=REQUESTS[fmt])
    elif plain and granularity == "group" and x.shape[1] <= _WIDEST_BLOCK:
        mode = "round" if fmt is HIF8 else "rint"
        call = DynamicBlockQuant(
            x.to(dtype), dst_type=REQUESTS[fmt], round_mode=mode, col_block_size=x.shape[1]
        )
    else:
        return None
    if not (stages := _attempt(backend, call)):
        return None
    scale = e8m0_value(stages["mxscale"][:, 0, 0]) if "mxscale" in stages else stages["scale"]
    scale = scale.reshape(-1)
    return RoundTrip(code_values(stages["y"], fmt).mul_(scale[:, None]), scale, call.name)


def refusal(chip: str, backend: Backend, operator: str | None) -> str:
    """Say why the user's chip cannot do this. With no chip named or present, any setting counts."""
    if operator or (chip == "auto" and not backend.measured):
        return ""
    return f"No operator of {backend.chip.name} offers this setting."


def origin(backend: Backend, operator: str | None, on_a_device: str) -> str:
    """Say where a result comes from. `on_a_device` names the modelled parts of a measured one."""
    if operator is None:
        return (
            f"modelled in plain arithmetic: no operator of {backend.chip.name} offers this setting"
        )
    text = f"{backend.label}, through {operator}"
    return f"{text}; {on_a_device}" if backend.measured else text


def _attempt(backend: Backend, call: Operator) -> Stages | None:
    try:
        return backend.run(call)
    except ContractError:
        return None
