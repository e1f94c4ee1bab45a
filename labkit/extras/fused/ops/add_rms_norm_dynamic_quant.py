"""npu_add_rms_norm_dynamic_quant: its contract and its model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, multiple_of, need, one_of, rank_in, shape_in
from labkit.ascend.dtypes import FLOAT8, FORMATS, DType, type_name
from labkit.ascend.formats.records import INT4, Format
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.tiling import by_rows
from labkit.ascend.vector import packed, quantize_by_peak, row_peak
from labkit.errors import NotModelledError
from labkit.extras.fused.norm import RMS_FREEDOM, ROUNDOFF, AddRmsNorm

# Another 1 / RMS changes how each later step rounds: four steps in a value, four in the peak and
# four in the scaling, in the kernel and again in the model.
_LATER_ERROR = 24 * ROUNDOFF


@dataclass(frozen=True, eq=False)
class AddRmsNormDynamicQuant(Operator):
    """Quantize each row of the RMS norm of x1 + x2; return (y1, y2, x1 + x2, scale1, scale2).

    Each y is the float32 norm times its smooth_scale, as int8, or as int4 packed in int32 for
    y_dtype=torch.quint4x2. y2 is made if output_mask[1] is set or, without a mask, if both smooth
    scales are given. Otherwise y2 and scale2 are scalars, unwritten on a device and 0 here.
    950 adds FP8 and HiFloat8 codes.
    """

    x1: Tensor
    x2: Tensor
    gamma: Tensor
    _: KW_ONLY
    smooth_scale1: Tensor | None = None
    smooth_scale2: Tensor | None = None
    beta: Tensor | None = None
    epsilon: float = 1e-6
    output_mask: Sequence[bool] | None = None
    y_dtype: DType | None = None

    name = "npu_add_rms_norm_dynamic_quant"
    outputs: ClassVar[tuple[str, ...]] = ("y", "y2", "x", "scale", "scale2")
    # ops-nn: norm/add_rms_norm_dynamic_quant, *_normal_kernel.h and arch35/*_regbase_common.h
    evidence = {"A2": Evidence.KERNEL, "950": Evidence.KERNEL}
    roles = Roles(rows=("x1", "x2"), scales=("scale", "scale2"), bias="beta")

    @property
    def format(self) -> Format:
        return FORMATS["int8" if self.y_dtype is None else type_name(self.y_dtype)]

    @property
    def norm(self) -> AddRmsNorm:
        return AddRmsNorm(self.x1, self.x2, self.gamma, self.beta, self.epsilon)

    @property
    def unwritten(self) -> tuple[str, ...]:
        twice = self.output_mask[1] if self.output_mask else self.smooth_scale2 is not None
        return () if twice else ("y2", "scale2")

    def check(self, chip: Chip) -> None:
        rank_in("x1", self.x1, 2, 8, no_rows=True)
        rank_in("gamma", self.gamma, 1, 1)
        dtype_in("x1", self.x1, *chip.floats)
        self.norm.check()
        if chip.family == "A2":
            need(self.epsilon > 0, f"epsilon is {self.epsilon}, but must be above 0.")
        for name in ("smooth_scale1", "smooth_scale2"):
            dtype_in(name, getattr(self, name), self.x1.dtype, when="like x1")
            shape_in(name, getattr(self, name), self.gamma.shape)
        if self.y_dtype is not None:
            extra = FLOAT8 if chip.family == "950" else ()
            one_of("y_dtype", type_name(self.y_dtype), ["int8", "quint4x2", "int4", *extra])
        if self.format is INT4:
            multiple_of("for int4 the last size of x1", self.x1.shape[-1], 8)
        self._check_mask()

    def _check_mask(self) -> None:
        if self.output_mask is None:
            alone = self.smooth_scale1 is None and self.smooth_scale2 is not None
            need(not alone, "smooth_scale2 needs smooth_scale1, or output_mask=[True, True].")
            return
        mask = list(self.output_mask)
        one_of("output_mask", mask, [[True, False], [True, True], [False, True]])
        for index, smooth in enumerate((self.smooth_scale1, self.smooth_scale2)):
            fits = mask[index] or smooth is None
            need(fits, f"smooth_scale{index + 1} is given, so output_mask[{index}] must be True.")
        if not mask[0]:
            raise NotModelledError(
                "y2 without y1", "Pass output_mask=[True, False] and smooth_scale1."
            )

    def habits(self, chip: Chip) -> Habits:
        if chip.family == "950":
            return Habits(rounding=self.format.rounding, step_rule="reciprocal")
        return Habits(scaling="multiplier", step_rule="inverse-multiplier")

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [RMS_FREEDOM]

    def code_formats(self) -> dict[str, Format]:
        return {name: self.format for name in ("y", "y2") if name not in self.unwritten}

    def model(self, run: Run) -> Stages:
        norm, habits = self.norm, run.habits

        def kernel(rows: slice) -> Stages:
            total, normed = norm.rows(rows, habits)
            stages = {"x": total, "normed": normed}
            stages["y"], stages["scale"] = self._quantize(normed, self.smooth_scale1, habits)
            if not self.unwritten:
                stages["y2"], stages["scale2"] = self._quantize(normed, self.smooth_scale2, habits)
            return stages

        stages = {
            name: stage.reshape(*self.x1.shape[:-1], *stage.shape[1:])
            for name, stage in by_rows(kernel, norm.shape, run.keep).items()
        }
        stages.setdefault("y2", stages["y"].new_zeros(()))
        stages.setdefault("scale2", torch.zeros((), dtype=torch.float32))
        return stages

    def _quantize(
        self, normed: Tensor, smooth: Tensor | None, habits: Habits
    ) -> tuple[Tensor, Tensor]:
        """Return the packed codes and the scale of each row."""
        values = normed if smooth is None else normed * smooth.float()
        peak = None
        margin: Tensor | float = 0.0
        if habits.ulp_error:
            push = habits.ulp_error * self._slack(normed, smooth)
            peak, values = row_peak(values), values + push
            margin = habits.ulp_error * row_peak(push) / self.format.max
        codes, scale, _ = quantize_by_peak(values, self.format, habits, peak=peak, keep_ratio=False)
        return packed(codes, self.format), (scale + margin)[:, 0]

    def _slack(self, normed: Tensor, smooth: Tensor | None) -> Tensor:
        """How far rounding may move each value. beta counts, since it may have cancelled."""
        size = normed.abs() if self.beta is None else normed.abs() + self.beta.abs()
        return _LATER_ERROR * (size if smooth is None else size * smooth.abs())


OPERATOR = AddRmsNormDynamicQuant
