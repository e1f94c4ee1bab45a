"""npu_trans_quant_param: its contract and its model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, nd_only, need, one_of, rank_in, shape_in
from labkit.ascend.formats.rounding import round_whole
from labkit.ascend.formats.scales import pack_word, store_scale
from labkit.ascend.operator import Evidence, Operator, Roles, Run, Stages
from labkit.ascend.tiling import by_rows


@dataclass(frozen=True, eq=False)
class TransQuantParam(Operator):
    """Pack float32 scales and offsets into the int64 words that the fixpipe reads.

    Bits 13..31 keep the scale's top 19 bits (round_mode 0 truncates, 1 rounds to even), bits
    37..45 the offset rounded and clamped to 9 bits, and bit 46 is set.
    """

    scale: Tensor
    offset: Tensor | None = None
    round_mode: int | None = 0

    name = "npu_trans_quant_param"
    # ops-nn: quant/trans_quant_param_v2
    evidence = {"310P": Evidence.KERNEL, "A2": Evidence.KERNEL, "950": Evidence.KERNEL}
    roles = Roles(scales=("scale",), offsets=("offset",))

    def check(self, chip: Chip) -> None:
        scale, offset = self.scale, self.offset
        one_of("round_mode", self.round_mode or 0, [0, 1])
        dtype_in("scale", scale, torch.float32)
        dtype_in("offset", offset, torch.float32)
        nd_only(self.tensors())
        rank_in("scale", scale, 1, 2)
        # aclnn_trans_quant_param_v2.cpp
        need(
            chip.family == "950" or scale.dim() == 1 or len(scale) == 1,
            f"scale has shape {list(scale.shape)}, but several rows need 950. "
            "Flatten it, and reshape the result.",
        )
        if offset is None:
            return
        rank_in("offset", offset, 1, 2)
        if scale.dim() == 2:
            need(len(scale) == 1, "with an offset, a 2-D scale must have one row.")
            shape_in("offset", offset, [1], scale.shape[1:], scale.shape)
        else:
            shape_in("offset", offset, [1], [offset.numel() if len(scale) == 1 else len(scale)])

    def habits(self, chip: Chip) -> Habits:
        return Habits(scale_type="19-bit-rounded" if self.round_mode else "19-bit")

    def model(self, run: Run) -> Stages:
        offset = None if self.offset is None else round_whole(self.offset, run.habits.rounding)

        def kernel(rows: slice) -> Stages:
            kept = store_scale(self.scale[rows], run.habits.scale_type)
            return {"y": pack_word(kept, offset)}

        # Only scales by group, which take no offset, can be large.
        if offset is None:
            return by_rows(kernel, self.scale.shape, run.keep)
        return kernel(slice(None))


OPERATOR = TransQuantParam
