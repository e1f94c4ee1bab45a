"""npu_format_cast: its contract and its model."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.contract import need, one_of
from labkit.ascend.dtypes import DType, type_name
from labkit.ascend.layouts import PLAIN, AclFormat, format_of, tagged
from labkit.ascend.operator import Evidence, Operator, Roles, Run, Stages


@dataclass(frozen=True, eq=False)
class FormatCast(Operator):
    """The same values in another memory format, such as FRACTAL_NZ (29).

    The model moves no data. It tags the result, and the matmuls' contracts check the tag.
    """

    input: Tensor
    acl_format: int
    _: KW_ONLY
    customize_dtype: DType | None = None
    input_dtype: DType | None = None

    name = "npu_format_cast"
    # torch_npu: csrc/aten/common/FormatCastKernelNpu.cpp
    evidence = dict.fromkeys(("310P", "A2", "950"), Evidence.VENDOR_TEST)
    roles = Roles(rows=("input",))

    def check(self, chip: Chip) -> None:
        one_of("acl_format", self.acl_format, [int(code) for code in AclFormat if code >= 0])
        given = [type_name(d) for d in (self.customize_dtype, self.input_dtype) if d is not None]
        need(not given or chip.family != "310P", "leave out customize_dtype and input_dtype.")

    @property
    def result_format(self) -> int:
        """What get_npu_format gives afterwards, which is not always what was asked for."""
        rank, tiled = self.input.dim(), format_of(self.input) not in PLAIN
        if self.acl_format == AclFormat.FRACTAL_NZ and rank < 2:
            return AclFormat.ND
        if self.acl_format == AclFormat.ND and rank == 4 and tiled:
            return AclFormat.NCHW
        return self.acl_format

    @property
    def gives_tiles(self) -> bool:
        return self.result_format not in PLAIN

    def model(self, run: Run) -> Stages:
        copy = self.input.clone(memory_format=torch.contiguous_format)
        return {"y": tagged(copy, int(self.result_format))}


OPERATOR = FormatCast
