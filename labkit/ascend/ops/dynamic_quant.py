"""npu_dynamic_quant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, multiple_of, nd_only, need, one_of, rank_in, shape_in
from labkit.ascend.dtypes import FLOAT8, FORMATS, DType, type_name
from labkit.ascend.formats.packing import round_up
from labkit.ascend.formats.records import INT4, Format
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.tiling import by_rows
from labkit.ascend.vector import division_freedom, packed, quantize_by_peak, top_value

_BUFFER_BYTES = 191 * 1024


@dataclass(frozen=True, eq=False)
class DynamicQuant(Operator):
    """Quantize each row of a 16-bit input [..., K]; return (codes, float32 scale [...]).

    Codes are int8, or int4 packed as int32 [..., K/8] for dst_type=torch.quint4x2. Rows are
    first multiplied by smooth_scales. A2 multiplies by 127 / peak, 950 divides by the scale,
    and 310P works in float16 and rounds ties away. A row of zeros gives scale 0 and codes 0.
    950 adds FP8 and HiFloat8 codes, and the modes "pertensor" and "perchannel".
    """

    input: Tensor
    _: KW_ONLY
    smooth_scales: Tensor | None = None
    group_index: Tensor | None = None
    dst_type: DType | None = None
    quant_mode: str = "pertoken"
    dst_type_max: float = 0.0

    name = "npu_dynamic_quant"
    outputs: ClassVar[tuple[str, ...]] = ("y", "scale")
    # ops-nn: quant/dynamic_quant
    evidence = {"310P": Evidence.KERNEL, "A2": Evidence.PRINTED, "950": Evidence.KERNEL}
    roles = Roles(rows=("input",), scales=("scale", "smooth_scales"), groups="group_index")

    @property
    def format(self) -> Format:
        return FORMATS["int8" if self.dst_type is None else type_name(self.dst_type)]

    @property
    def top(self) -> float:
        return top_value(self.format, self.dst_type_max)

    @property
    def lines(self) -> Tensor:
        """The input with the axis that shares a scale last."""
        return self.input.mT if self.quant_mode == "perchannel" else self.input

    def check(self, chip: Chip) -> None:
        x, newest = self.input, chip.family == "950"
        nd_only(self.tensors())
        rank_in("input", x, 2, 8, no_rows=self.quant_mode == "pertoken")
        dtype_in("input", x, *chip.floats)
        if self.dst_type is not None:
            extra = {"310P": [], "A2": ["quint4x2"], "950": ["quint4x2", *FLOAT8]}[chip.family]
            one_of("dst_type", type_name(self.dst_type), ["int8", *extra])
        modes = ["pertoken", "pertensor", "perchannel"] if newest else ["pertoken"]
        one_of("quant_mode", self.quant_mode, modes)
        limit = 32768 if newest else 0
        need(0 <= self.dst_type_max <= limit, f"dst_type_max must lie in 0..{limit}.")
        if self.format is INT4:
            multiple_of("for int4 the last size of input", x.shape[-1], 8)
        if chip.family == "310P":
            multiple_of("the last size of input", x.shape[-1], 32)
        else:
            self._check_smoothing()

    def _check_smoothing(self) -> None:
        width, ends = self.lines.shape[-1], self.group_index
        dtype_in("smooth_scales", self.smooth_scales, self.input.dtype, when="like input")
        if ends is None:
            shape_in("smooth_scales", self.smooth_scales, [width])
            return
        need(self.smooth_scales is not None, "group_index needs smooth_scales [groups, K].")
        one_of("with group_index, quant_mode", self.quant_mode, ["pertoken", "pertensor"])
        dtype_in("group_index", ends, torch.int32)
        rank_in("group_index", ends, 1, 1)
        need(len(ends) <= 1024, f"group_index has {len(ends)} groups, over the limit of 1024.")
        shape_in("smooth_scales", self.smooth_scales, [len(ends), width])

    def check_values(self) -> None:
        if self.group_index is None:
            return
        rows, stops = self.input.shape[:-1].numel(), self.group_index.tolist()
        need(
            stops == sorted(stops) and stops[0] >= 0 and stops[-1] == rows,
            f"group_index must hold rising row ends, the last of them {rows}.",
        )

    def habits(self, chip: Chip) -> Habits:
        if chip.family == "950":
            return Habits(rounding=self.format.rounding, step_rule="reciprocal")
        if chip.family == "310P":
            return Habits(
                rounding="away",
                saturates=True,
                scaling="multiplier",
                step_rule="reciprocal",
                scale_type="fp16",
                early=("product",),
            )
        usual = self.group_index is None and self._row_fits_buffer()
        return Habits(
            scaling="multiplier", step_rule="reciprocal" if usual else "inverse-multiplier"
        )

    def _row_fits_buffer(self) -> bool:
        """A2's choice of kernel (dynamic_quant_tiling.cpp), assuming a 192 KiB buffer."""
        width = self.input.shape[-1]
        smoothed = self.smooth_scales is not None
        bytes_per_value = 19 if smoothed else 13
        widest_multi_row = 12800 if smoothed else 16320
        if bytes_per_value * round_up(width, 16) < _BUFFER_BYTES:
            return True
        return width % 8 == 0 and width <= widest_multi_row

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [division_freedom(chip)] if chip.family == "950" else []

    def code_formats(self) -> dict[str, Format]:
        return {"y": self.format}

    def model(self, run: Run) -> Stages:
        shape = self.lines.shape
        x = self.lines.reshape(-1, shape[-1])
        smooth = None if run.chip.family == "310P" else self.smooth_scales

        def values(rows: slice) -> Tensor:
            if smooth is None:
                return x[rows]
            if self.group_index is None:
                return x[rows].float() * smooth.float()
            numbers = torch.arange(rows.start, rows.stop, dtype=torch.int32)
            groups = torch.searchsorted(self.group_index, numbers, right=True)
            return x[rows].float() * smooth[groups].float()

        def extremes(rows: slice) -> Stages:
            wide = values(rows).float()
            return {"low": wide.amin(-1), "high": wide.amax(-1)}

        shared = None
        if self.quant_mode == "pertensor":
            each = by_rows(extremes, x.shape, ("low", "high"))
            shared = torch.stack([each["low"].amin(), each["high"].amax()])

        def kernel(rows: slice) -> Stages:
            return self.quantize_rows(values(rows), run, shared)

        stages = by_rows(kernel, x.shape, run.keep)
        for name, stage in stages.items():
            if name in ("scale", "offset"):
                stages[name] = stage.reshape(shape[:-1]) if shared is None else stage[0].clone()
            elif self.quant_mode == "perchannel":
                stages[name] = stage.reshape(shape).mT.contiguous()
            else:
                stages[name] = stage.reshape(shape)
        return stages | {"y": packed(stages["y"], self.format)}

    def quantize_rows(self, values: Tensor, run: Run, shared: Tensor | None) -> Stages:
        """Quantize rows [M, K], each by its own range or all by the `shared` low and high [2]."""
        peak = None if shared is None else shared.abs().amax()
        codes, scale, ratio = quantize_by_peak(
            values, self.format, run.habits, peak=peak, top=self.top, keep_ratio="ratio" in run.keep
        )
        return {"ratio": ratio, "y": codes, "scale": scale.expand(len(values), 1)}


OPERATOR = DynamicQuant
