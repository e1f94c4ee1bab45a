"""Which calls of npu_quant_matmul take NZ layout. None needs it.

The adapter sends an NZ x2 to aclnnQuantMatmulWeightNz (ops-nn: aclnn_quant_matmul_v4.cpp), which
on 950 uses quant_matmul_checker.cpp.
"""

import torch

from labkit.formats.records import E2M1, E5M2, INT4
from labkit.ops.core.chips import Chip
from labkit.ops.core.contract import TO_ND, dtype_in, is_nz, nd_only, need
from labkit.ops.core.cube import is_transposed
from labkit.ops.quant_matmul.arguments import Arguments


def check(call: Arguments, chip: Chip) -> None:
    tiled_x1 = chip.family == "310P" and call.pertoken_scale is not None
    nd_only(call.tensors(), but=["x1", "x2"] if tiled_x1 else ["x2"])
    if not is_nz(call.x2):
        return
    if chip.family == "950":
        _check_on_950(call)
        return
    need(not any(call.group_sizes or ()), f"with group_sizes, x2 cannot be NZ. {TO_ND}")
    if call.form == "w4a8":
        dtype_in("scale", call.scale, torch.uint64, when="with an NZ int4 x2")
    elif call.left.format is INT4:
        # Any other int4 call goes to aclnnQuantMatmulV5, which wants ND.
        need(
            call.pertoken_scale is None and call.scale.dtype == torch.float32,
            f"an int4 x2 can be NZ only with a float32 scale and no pertoken_scale. {TO_ND}",
        )


def _check_on_950(call: Arguments) -> None:
    for fmt in (INT4, E5M2):
        used = fmt in (call.left.format, call.right.format)
        need(not used, f"with {fmt.name} operands, x2 cannot be NZ. {TO_ND}")
    shape = call.x2.shape
    need(1 not in shape[-2:], f"x2 is {list(shape)}, but NZ needs K and N above 1. {TO_ND}")
    two_float_scales = call.form in ("float8", "block") and call.pertoken_scale is not None
    if two_float_scales or call.left.format is E2M1:
        need(
            not is_transposed(call.x1),
            "x1 is a transposed view, which this form refuses beside an NZ x2. Call .contiguous().",
        )
