"""npu_anti_quant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.contract import dtype_in, nd_only, need, one_of, rank_in, shape_in
from labkit.ascend.dtypes import FORMATS, DType, type_name
from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import E4M3, E5M2, HIF8, INT4, INT8, Format, dtype_name
from labkit.ascend.formats.rounding import decode
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.tiling import by_rows
from labkit.ascend.vector import factor, to_float

_SOURCES = {
    torch.int8: INT8,
    torch.int32: INT4,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.uint8: HIF8,
}
_OFFERED = {"310P": [torch.int8], "A2": [torch.int8, torch.int32], "950": list(_SOURCES)}


@dataclass(frozen=True, eq=False)
class AntiQuant(Operator):
    """Turn codes back into float16 (the default) or bfloat16: (x + offset) * scale.

    The offset is added, so pass minus the zero point. int32 is read as eight int4 codes, and
    uint8 as HiFloat8. Arithmetic is float32, with one final rounding to even.
    """

    x: Tensor
    scale: Tensor
    _: KW_ONLY
    offset: Tensor | None = None
    dst_dtype: DType | None = None
    src_dtype: DType | None = None

    name = "npu_anti_quant"
    # ops-nn: quant/ascend_anti_quant_v2 has a kernel for 950 only.
    evidence = {"310P": Evidence.VENDOR_TEST, "A2": Evidence.VENDOR_TEST, "950": Evidence.KERNEL}
    roles = Roles(rows=("x",), scales=("scale",), offsets=("offset",))

    @property
    def format(self) -> Format:
        return _SOURCES[self.x.dtype]

    @property
    def width(self) -> int:
        return self.x.shape[-1] * (8 if self.format is INT4 else 1)

    @property
    def out_name(self) -> str:
        return "float16" if self.dst_dtype is None else type_name(self.dst_dtype)

    def check(self, chip: Chip) -> None:
        nd_only(self.tensors())
        rank_in("x", self.x, 1, 8, no_rows=True)
        dtype_in("x", self.x, *_OFFERED[chip.family])
        one_of("dst_dtype", self.out_name, [dtype_name(dtype) for dtype in chip.floats])
        if self.src_dtype is not None:
            named = type_name(self.src_dtype)
            need(
                FORMATS.get(named) is self.format or (named, self.format) == ("int32", INT4),
                f"src_dtype is {named}, but x is read as {self.format.name}. Leave it out.",
            )
        scales = [torch.float32]
        if chip.family != "310P" and self.format.is_integer:
            scales.append(torch.bfloat16)
        dtype_in("scale", self.scale, *scales)
        shape_in("scale", self.scale, [1], [self.width])
        dtype_in("offset", self.offset, self.scale.dtype, when="like scale")
        shape_in("offset", self.offset, self.scale.shape)

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [Freedom("a global mode decides whether overflow saturates", ({"saturates": True},))]

    def code_formats(self) -> dict[str, Format]:
        return {"x": self.format}

    def model(self, run: Run) -> Stages:
        x, habits = self.x.reshape(-1, self.x.shape[-1]), run.habits
        scale = factor(self.scale.float(), habits)

        def kernel(rows: slice) -> Stages:
            codes = unpack_nibbles(x[rows], INT4) if self.format is INT4 else x[rows]
            values = decode(habits.read(0, codes), self.format)
            if self.offset is not None:
                values = habits.hold("sum", values + self.offset.float())
            scaled = values * scale
            return {"scaled": scaled, "y": to_float(scaled, getattr(torch, self.out_name), habits)}

        stages = by_rows(kernel, (len(x), self.width), run.keep)
        return {k: v.reshape(*self.x.shape[:-1], self.width) for k, v in stages.items()}


OPERATOR = AntiQuant
