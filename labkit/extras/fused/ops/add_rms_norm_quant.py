"""npu_add_rms_norm_quant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor, bfloat16, float16, float32, int32

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, need, one_of, rank_in, shape_in
from labkit.ascend.dtypes import FLOAT8, FORMATS, DType, type_name
from labkit.ascend.formats.records import Format, dtype_name
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.tiling import by_rows
from labkit.ascend.vector import shift, to_codes, to_steps
from labkit.errors import NotModelledError
from labkit.extras.fused.norm import RMS_FREEDOM, AddRmsNorm

# For each dtype of x1, those of the scales, and for each of these, those of the zero points.
# They are the kernels listed in op_host/config.
_DTYPES: dict[str, dict[torch.dtype, dict[torch.dtype, list[torch.dtype]]]] = {
    "310P": {float16: {float32: [int32]}},
    "A2": {float16: {float32: [int32]}, bfloat16: {bfloat16: [bfloat16], float32: [int32]}},
    "950": {
        float16: {float16: [float16], float32: [float32, int32]},
        bfloat16: {bfloat16: [bfloat16], float32: [float32, int32]},
        float32: {float32: [float32]},
    },
}
_FEWEST_CORES, _MOST_CORES = 40, 48  # vector cores, across the models of A2 and A3


@dataclass(frozen=True, eq=False)
class AddRmsNormQuant(Operator):
    """Quantize the RMS norm of x1 + x2 with given scales; return (y1, y2, x1 + x2).

    Codes are round(norm / scales + zero_points), or norm * scales without div_mode. Scales and
    zero points have gamma's shape. Without scales2, a device leaves y2 unwritten and the model
    gives zeros. 310P and A2 hold a float16 norm in float16. 950 adds FP8 and HiFloat8 codes.
    """

    x1: Tensor
    x2: Tensor
    gamma: Tensor
    scales1: Tensor
    zero_points1: Tensor | None
    beta: Tensor | None = None
    scales2: Tensor | None = None
    zero_points2: Tensor | None = None
    _: KW_ONLY
    axis: int = -1
    epsilon: float = 1e-06
    div_mode: bool = True
    dst_type: DType | None = None

    name = "npu_add_rms_norm_quant"
    outputs: ClassVar[tuple[str, ...]] = ("y", "y2", "x")
    # ops-nn: norm/add_rms_norm_quant, add_rms_norm_quant.h and arch35/*_regbase_common.h
    evidence = {"310P": Evidence.KERNEL, "A2": Evidence.KERNEL, "950": Evidence.KERNEL}
    roles = Roles(
        rows=("x1", "x2"),
        scales=("scales1", "scales2"),
        offsets=("zero_points1", "zero_points2"),
        bias="beta",
    )

    @property
    def format(self) -> Format:
        return FORMATS["int8" if self.dst_type is None else type_name(self.dst_type)]

    @property
    def norm(self) -> AddRmsNorm:
        return AddRmsNorm(self.x1, self.x2, self.gamma, self.beta, self.epsilon)

    @property
    def unwritten(self) -> tuple[str, ...]:
        return ("y2",) if self.scales2 is None else ()

    def check(self, chip: Chip) -> None:
        newest = chip.family == "950"
        one_of("axis", self.axis, [-1])
        if self.dst_type is not None:
            one_of("dst_type", type_name(self.dst_type), ["int8", *(FLOAT8 if newest else ())])
        rank_in("x1", self.x1, 1, 8, no_rows=True)
        rank_in("gamma", self.gamma, 1, self.x1.dim())
        self._check_dtypes(chip)
        if not newest and self._is_per_tensor():
            raise NotModelledError("one scale for the whole tensor", "Repeat it to gamma's shape.")
        self.norm.check()
        width = self.gamma.numel()
        # 950 compares only the count and the last size.
        alike = self.scales1.numel() == width and self.scales1.shape[-1:] == self.gamma.shape[-1:]
        if not (newest and alike):
            shape_in("scales1", self.scales1, self.gamma.shape)
        for name in ("zero_points1", "scales2", "zero_points2"):
            shape_in(name, getattr(self, name), self.scales1.shape)
        if chip.family == "310P":
            need(width >= 32, f"gamma has {width} values, but needs at least 32.")
        if newest and self.scales2 is None and self.zero_points2 is not None:
            raise NotModelledError("zero_points2 alone", "Pass scales2 of ones.")

    def _check_dtypes(self, chip: Chip) -> None:
        dtype_in("x1", self.x1, *_DTYPES[chip.family])
        allowed = _DTYPES[chip.family][self.x1.dtype]
        # Before 950, aclnn_add_rms_norm_quant_v2.cpp widens float16 scales1 and int8 zero_points1.
        widens = chip.family != "950"
        scale = self.scales1.dtype
        if widens and scale == float16:
            scale = float32
        else:
            dtype_in("scales1", self.scales1, *allowed, when=f"for {dtype_name(self.x1.dtype)} x1")
        dtype_in("scales2", self.scales2, scale, when="beside this scales1")
        when = f"with {dtype_name(self.scales1.dtype)} scales1"
        narrow = [torch.int8] if widens and scale == float32 else []
        dtype_in("zero_points1", self.zero_points1, *allowed[scale], *narrow, when=when)
        dtype_in("zero_points2", self.zero_points2, *allowed[scale], when=when)

    def _is_per_tensor(self) -> bool:
        """Whether it goes to the kernel for one scale (CheckSupportV2)."""
        if self.scales1.shape != (1,) or self.gamma.shape == (1,):
            return False
        complete = self.beta is not None and self.zero_points1 is not None
        return complete and self.div_mode and self.scales2 is None

    def habits(self, chip: Chip) -> Habits:
        early: tuple[str, ...] = ()
        if chip.family != "950" and self.x1.dtype == float16:
            early = ("sum", "normed")
        elif chip.family == "A2" and self._rounds_bfloat16_sum(_MOST_CORES):
            early = ("sum",)
        return Habits(
            rounding=self.format.rounding,
            saturates=chip.saturates,
            scaling="divide" if self.div_mode else "inverted",
            early=early,
            early_dtype=self.x1.dtype,
        )

    def _rounds_bfloat16_sum(self, cores: int) -> bool:
        """A2's kernels all norm the rounded sum, but for the many-row one without beta.

        The limits are those of add_rms_norm_quant_tiling.cpp, assuming a 192 KiB buffer.
        """
        rows, width = self.norm.shape
        widest = 8192
        if self.scales2 is not None:
            zero_points = (self.zero_points1 is not None) + (self.zero_points2 is not None)
            widest = (191 * 1024 - 256) // (30 + 4 * zero_points) // 32 * 32
        return self.beta is not None or rows <= cores or width > widest

    def freedoms(self, chip: Chip) -> list[Freedom]:
        found = [RMS_FREEDOM]
        by_cores = self._rounds_bfloat16_sum(_FEWEST_CORES) != self._rounds_bfloat16_sum(
            _MOST_CORES
        )
        if chip.family == "A2" and self.x1.dtype == bfloat16 and by_cores:
            unrounded = tuple({**edge, "early": ()} for edge in RMS_FREEDOM.changes)
            found.append(Freedom("the count of cores decides if the sum is rounded", unrounded))
        return found

    def code_formats(self) -> dict[str, Format]:
        return {"y": self.format, "y2": self.format}

    def model(self, run: Run) -> Stages:
        norm, habits = self.norm, run.habits

        def quantize(normed: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
            ratio = to_steps(normed, scales.flatten().float(), habits)
            if zero_points is not None:
                ratio = shift(ratio, zero_points.flatten().float(), habits)
            return to_codes(ratio, self.format, habits)

        def kernel(rows: slice) -> Stages:
            total, normed = norm.rows(rows, habits)
            first = quantize(normed, self.scales1, self.zero_points1)
            if self.scales2 is None:
                second = torch.zeros_like(first)
            else:
                second = quantize(normed, self.scales2, self.zero_points2)
            return {"x": total, "normed": normed, "y": first, "y2": second}

        stages = by_rows(kernel, norm.shape, run.keep)
        return {name: stage.reshape(self.x1.shape) for name, stage in stages.items()}


OPERATOR = AddRmsNormQuant
