"""Run a study's Quantizer through the chip's operator, and say so where the chip has none."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, WithJsonSchema
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.dtypes import REQUESTS
from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import HIF8, INT4, MOST_BITS, read_format
from labkit.ascend.formats.rounding import code_values, encode
from labkit.ascend.formats.scales import e8m0_value, store_scale
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops.dynamic_block_quant import DynamicBlockQuant
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.ops.quantize import Quantize
from labkit.errors import ContractError
from labkit.explorer.context import Context
from labkit.explorer.study import control
from labkit.quant.quantizer import Quantizer, RoundingChoice, Scaling, untiled
from labkit.quant.scales import onto_grid
from labkit.studies.core.data import Matrix, TensorSettings

_WIDEST_BLOCK = 256  # that npu_dynamic_block_quant takes
_MENU = ["int", "e4m3", "e5m2", "hif8", "fp4", "nf4", "custom"]


def _format_text(given: Any) -> str:
    """Check a format, and return it as text, which a control and a record can hold."""
    found = read_format(given)
    if isinstance(found, str):
        return found
    return " ".join(repr(level).removesuffix(".0") for level in found)


def _menu_text(given: Any) -> str:
    return given if isinstance(given, str) and given == "custom" else _format_text(given)


# From Python it also takes the formats that its menu does not list.
_FormatMenu = Annotated[
    str, BeforeValidator(_menu_text), WithJsonSchema({"type": "string", "enum": _MENU})
]


class FormatSettings(TensorSettings):
    format: _FormatMenu = control(
        "int", "Format", "Integers, two FP8 types, HiFloat8, FP4, NF4, or a format of your own"
    )
    custom_format: Annotated[str, BeforeValidator(_format_text)] = control(
        "e3m4", "Your format", "Any eXmY, such as e2m5, or a list of levels, such as -1 0 1",
        when={"format": ["custom"]},
    )  # fmt: skip
    bits: int = control(
        8, "Bits", "Width of each code",
        between=(2, MOST_BITS), when={"format": ["int"]}, axis="Code width (bits)",
    )  # fmt: skip
    rounding: RoundingChoice = control(
        "chip",
        "Rounding",
        "even, away and up differ on ties; zero and floor truncate; stochastic draws by the seed",
    )

    def relevant(self, input_count: int) -> dict[str, Any]:
        """Return the settings that have an effect. The seed also decides stochastic rounding."""
        seed = {"seed": self.seed} if self.rounding == "stochastic" else {}
        return super().relevant(input_count) | seed

    def code_settings(self) -> dict[str, Any]:
        """Return the Quantizer's settings that say what codes there are, and how one is picked."""
        name = self.custom_format if self.format == "custom" else self.format
        found: dict[str, Any] = {"format": name, "rounding": self.rounding}
        if self.format == "int":
            found["bits"] = self.bits
        if self.rounding == "stochastic":
            found["seed"] = self.seed
        return found


@dataclass(frozen=True, eq=False)
class RoundTrip:
    values: Tensor  # [B, size] float32: what the codes give back
    scale: Tensor  # [B] or [1]
    operator: str | None  # None for plain arithmetic


def backend_for(context: Context, quantizer: Quantizer, chip: str) -> Backend:
    """Return the chip's back end. With none named or present, model one that has the format."""
    return context.backend(chip, "A2" if quantizer.number_format.is_integer else "950")


def with_scales(
    backend: Backend, quantizer: Quantizer, x: Tensor, scaling: Scaling, draws: Tensor | None
) -> RoundTrip:
    """Quantize float32 blocks [B, size] with given scales, by npu_quantize if it takes them.

    A stochastic quantizer needs its `draws` [B, size].
    """
    fmt, step, zero_point = quantizer.number_format, scaling.step, scaling.zero_point
    # npu_quantize could apply the MX rule's scales, but that is not MX.
    if not _is_a_cast(quantizer) or quantizer.granularity == "mx":
        return RoundTrip(quantizer.round_trip(x, scaling, draws), scaling.scale, None)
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
    if not _is_a_cast(quantizer):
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


def whole_tensors(backend: Backend, quantizer: Quantizer, data: Matrix) -> dict[str, Tensor]:
    """Quantize all of a matrix by the figure's route, and return its codes, scales and error."""
    x, zero_point, draws = data.values, None, None
    block = quantizer.block(x.shape)
    # One scale is applied to rows, so that an operator takes or refuses it as in the figure.
    cut = quantizer.changed(granularity="token") if quantizer.granularity == "tensor" else quantizer
    values = cut.blocks(x).values.contiguous()
    if quantizer.is_stochastic:
        draws = cut.blocks(quantizer.draws(torch.arange(x.numel()).view(x.shape), data.name)).values
    if not (copy := dynamically(backend, quantizer, values, x.dtype)):
        scaling = quantizer.stored(*quantizer.calibrate_rows(x))
        copy, zero_point = (
            with_scales(backend, quantizer, values, scaling, draws),
            scaling.zero_point,
        )
    on_grid = copy.values / copy.scale[:, None] + (0 if zero_point is None else zero_point[:, None])
    output = untiled(copy.values, x.shape, cut.block(x.shape))
    found = {
        "codes": untiled(encode(on_grid, quantizer.number_format), x.shape, cut.block(x.shape)),
        "scale": copy.scale.reshape(-1, ceil_div(x.shape[1], block[1])),
        "output": output,
        "error": output - x,
    }
    if zero_point is not None:
        found["zero_point"] = zero_point.reshape(found["scale"].shape)
    return found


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


def _is_a_cast(quantizer: Quantizer) -> bool:
    """Say whether some chip casts to this format by this rounding rule."""
    fmt = quantizer.number_format
    usual = quantizer.rounding_rule == fmt.rounding and not quantizer.is_stochastic
    return usual and fmt in REQUESTS


def _attempt(backend: Backend, call: Operator) -> Stages | None:
    try:
        return backend.run(call)
    except ContractError:
        return None
