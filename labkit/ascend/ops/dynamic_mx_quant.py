"""npu_dynamic_mx_quant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, multiple_of, nd_only, need, one_of, rank_in
from labkit.ascend.dtypes import FLOAT4, FLOAT4_E2M1, FORMATS, DType, type_name
from labkit.ascend.formats.packing import round_up
from labkit.ascend.formats.records import E1M2, E2M1, Format, Rounding
from labkit.ascend.formats.scales import E8M0_LARGEST, E8M0_NAN, MANTISSA_BITS, MANTISSA_MASK
from labkit.ascend.operator import Evidence, Operator, Roles, Run, Stages
from labkit.ascend.tiling import by_rows
from labkit.ascend.vector import packed, to_codes

_ROUNDING: dict[str, Rounding] = {"rint": "even", "round": "away", "floor": "floor"}
_HALF_MANTISSA = 1 << (MANTISSA_BITS - 1)  # also the bits of the subnormal 2^-127
_BF16_MANTISSA_BITS = 7
_BF16_MANTISSA_MASK = 0x7F
# For scale_alg 2, the bfloat16 mantissa of each dst_type_max: 6 is 1.5 * 4, and 7 is 1.75 * 4.
# 0 stands for FP4's own 6. A peak with a larger mantissa gets the next scale up.
_TOP_MANTISSA = {0: 0x40, 6: 0x40, 7: 0x60}


@dataclass(frozen=True, eq=False)
class DynamicMxQuant(Operator):
    """Quantize blocks along `axis` to MX codes; return (codes, E8M0 scale bytes).

    The default is FP4 E2M1, two codes to a byte. A scale byte b means 2^(b - 127); block j sits
    at [j // 2] on `axis` and [j % 2] on an added last axis, and an odd count is padded with 0.
    scale_alg 0 takes the peak's exponent and may clip; 1 and 2 round the scale up. NaN or inf
    in a block gives byte 255 and codes 0.
    """

    input: Tensor
    _: KW_ONLY
    axis: int = -1
    round_mode: str = "rint"
    dst_type: DType = FLOAT4_E2M1
    block_size: int = 32
    scale_alg: int | None = 0
    dst_type_max: float = 0.0
    max_low_bound: float = 0.0

    name = "npu_dynamic_mx_quant"
    outputs = ("y", "mxscale")
    evidence = {"950": Evidence.KERNEL}  # ops-nn: quant/dynamic_mx_quant, the last-axis kernels
    roles = Roles(rows=("input",), scales=("mxscale",))

    @property
    def format(self) -> Format:
        return FORMATS[type_name(self.dst_type)]

    def check(self, chip: Chip) -> None:
        x, algorithm = self.input, self.scale_alg or 0
        nd_only(self.tensors())
        rank_in("input", x, 1, 7)
        dtype_in("input", x, *chip.floats, torch.float32)
        one_of("axis", self.axis, range(-x.dim(), x.dim()))
        one_of("dst_type", type_name(self.dst_type), ["float8_e4m3fn", "float8_e5m2", *FLOAT4])
        four_bits = self.format.bits == 4
        one_of("round_mode", self.round_mode, list(_ROUNDING) if four_bits else ["rint"])
        one_of("scale_alg", algorithm, {E2M1: [0, 2], E1M2: [0]}.get(self.format, [0, 1]))
        need(
            self.block_size in range(32, 1025, 32),
            f"block_size is {self.block_size}, but must be a multiple of 32 up to 1024.",
        )
        if algorithm == 2 or x.dtype == torch.float32:
            one_of("for float32 input or scale_alg=2, block_size", self.block_size, [32])
        if x.dtype == torch.float32:
            need(x.shape[self.axis] >= 32, "float32 input needs 32 values or more along axis.")
        if algorithm == 2:
            top = self.dst_type_max
            need(top == 0 or 6 <= top <= 12, f"dst_type_max is {top}, but must be 0 or in 6..12.")
        need(self.max_low_bound >= 0, "max_low_bound must be 0 or more.")
        if four_bits:
            multiple_of("for FP4 the last size of input", x.shape[-1], 2)

    def habits(self, chip: Chip) -> Habits:
        return Habits(rounding=_ROUNDING[self.round_mode])

    def code_formats(self) -> dict[str, Format]:
        return {"y": self.format}

    def model(self, run: Run) -> Stages:
        lines, size = self.input.movedim(self.axis, -1), self.block_size
        *outer, length = lines.shape
        if length % size:
            lines = pad(lines, (0, round_up(length, size) - length))
        blocks, multipliers = lines.reshape(-1, size), self._multipliers()

        def kernel(rows: slice) -> Stages:
            # The piece's one float32 buffer: filling it twice is cheaper than a second one.
            wide = blocks[rows].to(torch.float32, copy=True)
            # Magnitudes are ordered as their bits are, NaN last, and integers compare faster.
            peak = wide.abs_().view(torch.int32).amax(-1, keepdim=True).view(torch.float32)
            byte = self._scale_byte(peak)
            multiplier = multipliers.index_select(0, byte.flatten())[:, None]
            finite = bool(peak.amax() < torch.inf)
            if not finite:
                byte = byte.where(peak.isfinite(), E8M0_NAN)
                multiplier = multiplier.where(peak.isfinite(), torch.nan)
            ratio = run.habits.hold("product", wide.copy_(blocks[rows]).mul_(multiplier))
            in_range = finite and self.format.storage.is_floating_point and not run.habits.early
            traced = {"ratio": ratio.clone()} if "ratio" in run.keep else {}
            if in_range:
                ratio.clamp_(self.format.min, self.format.max)
            codes = to_codes(ratio, self.format, run.habits, in_range=in_range, overwrite=True)
            return traced | {"y": codes, "mxscale": byte.to(torch.uint8)}

        stages = by_rows(kernel, blocks.shape, run.keep)
        count = lines.shape[-1] // size
        scale = pad(stages.pop("mxscale").reshape(*outer, count), (0, count % 2))
        scale = scale.unflatten(-1, (-1, 2)).movedim(-2, self.axis % lines.dim()).contiguous()
        for name, stage in stages.items():
            stages[name] = stage.reshape(lines.shape)[..., :length].movedim(-1, self.axis)
        return stages | {"y": packed(stages["y"].contiguous(), self.format), "mxscale": scale}

    def _multipliers(self) -> Tensor:
        """What a block is multiplied by, for each scale byte."""
        byte = torch.arange(256, dtype=torch.int32)
        # 2^(127 - b) has the exponent field 254 - b, or is the subnormal 2^-127.
        multipliers = ((254 - byte) << MANTISSA_BITS).clamp_(min=_HALF_MANTISSA).view(torch.float32)
        if self.scale_alg != 1:
            multipliers[0] = 0.0
        return multipliers

    def _scale_byte(self, peak: Tensor) -> Tensor:
        """The int32 scale byte of each block with a finite peak."""
        if not self.scale_alg:
            exponent = peak.view(torch.int32) >> MANTISSA_BITS
            return (exponent - self.format.max_exponent).clamp_(min=0)
        if self.scale_alg == 2 and self.dst_type_max in _TOP_MANTISSA:
            rounded = peak.bfloat16().float() if self.input.dtype == torch.float16 else peak
            bits = rounded.view(torch.int32) >> 16  # cut to bfloat16
            exponent, mantissa = bits >> _BF16_MANTISSA_BITS, bits & _BF16_MANTISSA_MASK
            over = mantissa > _TOP_MANTISSA[int(self.dst_type_max)]
            return (exponent + over - self.format.max_exponent).clamp_(min=0)
        top = self.dst_type_max if self.scale_alg == 2 else self.format.max
        bits = (peak.clamp(min=self.max_low_bound) * (1 / top)).view(torch.int32)
        exponent, mantissa = bits >> MANTISSA_BITS, bits & MANTISSA_MASK
        over = (exponent > 0) & (exponent < E8M0_LARGEST) & (mantissa > 0)
        if self.scale_alg == 1:
            over |= (exponent == 0) & (mantissa > _HALF_MANTISSA)
        return (exponent + over).masked_fill_(peak == 0, 0)


OPERATOR = DynamicMxQuant
