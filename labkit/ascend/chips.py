"""The chips, and the habits in which one kernel's arithmetic differs from another's."""

import re
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from labkit.ascend.formats.records import Rounding
from labkit.ascend.formats.rounding import narrow
from labkit.ascend.formats.scales import ScaleType
from labkit.errors import LabError

Family = Literal["310P", "A2", "950"]


@dataclass(frozen=True)
class Chip:
    name: str
    family: Family  # whose kernels it runs
    device_names: str  # a pattern for torch.npu.get_device_name
    saturates: bool = False  # float overflow on the vector unit gives the largest finite value
    token_scale_first: bool = False  # take the small-M kernel of the per-token matmul

    @property
    def floats(self) -> tuple[torch.dtype, ...]:
        """The 16-bit float types that it has."""
        return (torch.float16,) if self.family == "310P" else (torch.float16, torch.bfloat16)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip(name="310P", family="310P", device_names=r"Ascend310P.*", saturates=True),
        # A plain "Ascend910B", with no digit after it, is a first-generation chip.
        Chip(name="A2", family="A2", device_names=r"Ascend910B\d.*"),
        Chip(name="A3", family="A2", device_names=r"Ascend910_93.*"),
        Chip(name="950", family="950", device_names=r"Ascend950.*"),
    )
}


def chip_named(name: str) -> Chip:
    """Return the chip of a name such as "A2", in either case."""
    if str(name).upper() not in CHIPS:
        raise LabError(f"Unknown chip {name!r}. Choose from {', '.join(CHIPS)}.")
    return CHIPS[str(name).upper()]


def chip_of_device(device_name: str) -> Chip:
    """Return the chip of a name from torch.npu.get_device_name."""
    for chip in CHIPS.values():
        if re.fullmatch(chip.device_names, device_name):
            return chip
    raise LabError(f"labkit has no contract for {device_name}. It knows {', '.join(CHIPS)}.")


@dataclass(frozen=True)
class Habits:
    """The choices a kernel makes. Each operator states its own; a diagnosis changes them."""

    rounding: Rounding = "even"  # of the last conversion
    narrow_range: bool = False  # stop at -127, not -128
    late_offset: bool = False  # add the zero point after rounding
    wraps: bool = False  # integer overflow wraps around
    saturates: bool = False  # float overflow gives the largest finite value

    # With step s, peak a and largest code Q: v/s, v*(1/s), v*(Q/a), v*((1/a)*Q), or wrongly v*s.
    # "unit" is (v/a)*Q.
    scaling: Literal[
        "divide", "reciprocal", "multiplier", "peak-reciprocal", "inverted", "unit"
    ] = "divide"
    # The step that a dynamic quantizer returns: a/Q, a*(1/Q), or 1/(Q/a).
    step_rule: Literal["divide", "reciprocal", "inverse-multiplier"] = "divide"
    scale_type: ScaleType = "fp32"  # what the factor is held in when it is applied
    caps_infinite_scale: bool = True  # a floor on the multiplier holds even for an infinite peak

    early: tuple[str, ...] = ()  # which of "sum", "product", "shifted", "normed" are in 16 bits
    early_dtype: torch.dtype = torch.float16
    accumulator: Literal["wide", "float32", "float32-serial", "float16-serial"] = "wide"
    sum_dtype: torch.dtype = torch.int32  # an integer sum wraps around in it
    unsigned: tuple[int, int] = (0, 0)  # if not 0, x's or the weight's codes are so many plain bits
    relu: bool = False  # the fixpipe rectifies, unasked
    token_scale_first: bool = False  # (p*s)*v, not (v*s)*p
    # Which columns a SwiGLU activates. "other-layout" confuses halves with odd and even columns.
    gate: Literal["as-called", "swapped", "other-layout"] = "as-called"
    clamps: tuple[str, ...] = ("gate", "linear")  # the halves that a clamped SwiGLU does clamp
    rounds_weights: bool = True  # weight-only matmul: dequantize to 16 bits first

    # Each pushes a result to one edge (-1 or +1) of what the vendor leaves open.
    ulp_error: int = 0  # an inexact quotient or fixpipe product
    tie_error: int = 0  # a fixpipe value at or just beside a half
    sum_error: int = 0  # a float sum in an unknown order

    @property
    def scales_in_float32(self) -> bool:
        """Whether scaling is right to float32's last bits, so no value passes its peak's code."""
        rounded = self.early or self.scale_type != "fp32" or self.ulp_error
        return not rounded and self.scaling != "inverted"

    def read(self, operand: int, codes: Tensor) -> Tensor:
        """Return the integer codes of x (0) or of the weight (1), as this kernel takes them."""
        bits = self.unsigned[operand]
        return codes.short() % 2**bits if bits else codes

    def hold(self, stage: str, value: Tensor) -> Tensor:
        """Round a float32 value to 16 bits and back, if this kernel holds that stage so."""
        if stage not in self.early:
            return value
        return narrow(value, self.early_dtype, saturate=self.saturates).float()
