"""The arguments of npu_quant_matmul, and the form of the operator that they select."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from labkit.errors import ContractError, NotModelledError
from labkit.formats.records import INT4, INT8, dtype_name
from labkit.formats.scales import is_word
from labkit.ops.core.cube import Matrix
from labkit.ops.core.dtypes import FLOAT4, FLOAT8, TORCH_INT8, DType, type_name
from labkit.ops.core.operator import Operator

Form = Literal["integer", "w4a8", "float8", "block", "mx"]
_OPERANDS = {"int8": INT8, "int32": INT4, **FLOAT8, **FLOAT4}
_OUTPUTS = ("int8", "int32", "float16", "bfloat16", "float32")


@dataclass(frozen=True, eq=False)
class Arguments(Operator):
    x1: Tensor
    x2: Tensor
    scale: Tensor
    _: KW_ONLY
    offset: Tensor | None = None
    pertoken_scale: Tensor | None = None
    bias: Tensor | None = None
    output_dtype: DType | None = None
    x1_dtype: DType | None = None
    x2_dtype: DType | None = None
    pertoken_scale_dtype: DType | None = None
    scale_dtype: DType | None = None
    group_sizes: list[int] | tuple[int, ...] | None = None
    y_scale: Tensor | None = None

    @property
    def left(self) -> Matrix:
        return operand("x1", self.x1, self.x1_dtype)

    @property
    def right(self) -> Matrix:
        return operand("x2", self.x2, self.x2_dtype)

    @property
    def out(self) -> torch.dtype:
        name = "int8" if self.output_dtype is None else type_name(self.output_dtype)
        if name not in _OUTPUTS:
            raise ContractError(f"output_dtype is {name}, but must be {' or '.join(_OUTPUTS)}.")
        return getattr(torch, name)

    @property
    def form(self) -> Form:
        plain = self.x1_dtype in (None, torch.int8, TORCH_INT8)
        if plain and self.x1.dtype in (torch.int8, torch.int32):
            return "w4a8" if (self.left.format, self.right.format) == (INT8, INT4) else "integer"
        if is_e8m0(self.scale, self.scale_dtype):
            return "mx"
        grouped = self.pertoken_scale is not None and self.pertoken_scale.dim() > 1
        return "block" if grouped else "float8"

    @property
    def merges_scales(self) -> bool:
        """Two per-tensor scales of an FP8 call are multiplied, then used as one 19-bit scale."""
        single = self.pertoken_scale is not None and self.pertoken_scale.numel() == 1
        return self.form == "float8" and single and self.scale.numel() == 1 and self.bias is None

    @property
    def uses_fixpipe(self) -> bool:
        if self.form == "w4a8" or self.merges_scales:
            return True
        if self.pertoken_scale is not None:
            return False
        return self.out != torch.bfloat16 or is_word(self.scale) or self.form == "float8"


def is_e8m0(scale: Tensor, declared: DType | None) -> bool:
    return type_name(scale.dtype if declared is None else declared) == "float8_e8m0fnu"


def operand(name: str, tensor: Tensor, declared: DType | None) -> Matrix:
    kind = type_name(tensor.dtype if declared is None else declared)
    if kind == "int4":
        raise NotModelledError(f"{name}_dtype=int4 (two to a byte, not eight to an int32)")
    if kind not in _OPERANDS:
        raise ContractError(
            f"{name} is {kind}, but must be int8, int4 packed in int32, or on 950 an FP8 type. "
            f"Quantize it first; for HiFloat8 or FP4 bytes, also pass {name}_dtype."
        )
    if declared is not None and tensor.itemsize != (4 if kind == "int32" else 1):
        raise ContractError(f"{name} is {dtype_name(tensor.dtype)}, which cannot hold {kind}.")
    fmt = _OPERANDS[kind]
    return Matrix(tensor.view(torch.int8) if fmt is INT8 else tensor, fmt)
