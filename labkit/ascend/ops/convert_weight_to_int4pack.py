"""npu_convert_weight_to_int4pack: its contract and its model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.contract import dtype_in, multiple_of, need, rank_in
from labkit.ascend.formats.packing import pack_nibbles
from labkit.ascend.formats.records import E2M1, INT4, Format
from labkit.ascend.formats.rounding import decode, encode
from labkit.ascend.layouts import PLAIN, format_of, tagged
from labkit.ascend.operator import Evidence, Operator, Roles, Run, Stages
from labkit.ascend.tiling import by_rows
from labkit.errors import NotModelledError

_SIGN_EXPONENT_AND_ONE_BIT = -(2**22)


@dataclass(frozen=True, eq=False)
class ConvertWeightToInt4pack(Operator):
    """Pack the low four bits of int32 weight [K, N] into int32 [K, N/8], the first lowest.

    Nothing is clamped, so 8 becomes -8. An NZ weight stays NZ, and inner_k_tiles is unused.
    950 also takes [E, K, N], and packs float32 values of FP4 E2M1 into float32 words.
    """

    weight: Tensor
    inner_k_tiles: int = 0

    name = "npu_convert_weight_to_int4pack"
    # op-plugin: ConvertWeightToINT4PackKernelNpuOpApi.cpp, which packs on the host.
    evidence = {"A2": Evidence.KERNEL, "950": Evidence.KERNEL}
    roles = Roles(rows=("weight",))

    @property
    def gives_tiles(self) -> bool:
        return format_of(self.weight) not in PLAIN

    def check(self, chip: Chip) -> None:
        weight, newest = self.weight, chip.family == "950"
        rank_in("weight", weight, 2, 3)
        dtype_in("weight", weight, torch.int32, *([torch.float32] if newest else []))
        multiple_of("the last size of weight", weight.shape[-1], 8)
        need(weight.is_contiguous(), "weight is not contiguous. Pass weight.contiguous().")
        if weight.dim() == 3 and not newest:
            raise NotModelledError(
                "a 3-D weight",
                "On this chip torch_npu returns only the first "
                "matrix, without an error. Pack weight.flatten(0, 1), and reshape the result.",
            )

    def code_formats(self) -> dict[str, Format]:
        return {} if self.weight.is_floating_point() else {"y": INT4}

    def model(self, run: Run) -> Stages:
        weight = self.weight.flatten(0, -2)

        def kernel(rows: slice) -> Stages:
            part = weight[rows]
            codes = _fp4_codes(part) if part.is_floating_point() else part.to(torch.int8)
            return {"y": pack_nibbles(codes, torch.int32)}

        words = by_rows(kernel, weight.shape, run.keep)["y"].view(weight.dtype)
        return {"y": tagged(words.reshape(*self.weight.shape[:-1], -1), format_of(self.weight))}


def _fp4_codes(values: Tensor) -> Tensor:
    """The adapter looks up each value's top ten bits, and takes what it does not find to 0."""
    cut = (values.view(torch.int32) & _SIGN_EXPONENT_AND_ONE_BIT).view(torch.float32)
    codes = encode(cut, E2M1)
    return torch.where(decode(codes, E2M1) == cut, codes, 0)


OPERATOR = ConvertWeightToInt4pack
