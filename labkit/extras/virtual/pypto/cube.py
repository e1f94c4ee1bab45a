"""pypto.matmul and pypto.scaled_mm, as calls of the operator pypto_matmul on the valid parts."""

from typing import Any

import torch

from labkit.ascend.contract import product_shape
from labkit.ascend.formats.packing import pack_nibbles
from labkit.ascend.formats.scales import E8M0_ONE
from labkit.ascend.layouts import NZ, NZ_ROW_BYTES, NZ_ROWS, tagged
from labkit.errors import NotModelledError
from labkit.extras.virtual.pypto.enums import (
    ON_A_DEVICE,
    DataType,
    ReLuType,
    TileOpFormat,
    TransMode,
    require,
    torch_dtype,
)
from labkit.extras.virtual.pypto.scope import current
from labkit.extras.virtual.pypto.tensors import Tensor, common_valid, holding
from labkit.extras.virtual.tensor import DeviceTensor, launch, on_host

_EXTRAS = ("bias_tensor", "scale", "scale_tensor", "relu_type", "trans_mode")


def matmul(
    input: Tensor,
    mat2: Tensor,
    out_dtype: DataType,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: dict[str, Any] | None = None,
) -> Tensor:
    """Multiply on the cube unit. `extend_params` has the fixpipe's bias, ReLU and scale."""
    return _multiply(input, mat2, out_dtype, a_trans, b_trans, c_matrix_nz, extend_params or {})


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    out_dtype: DataType,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    scale_a_trans: bool = False,
    scale_b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: dict[str, Any] | None = None,
) -> Tensor:
    """Multiply FP8 or FP4 operands that have an E8M0 scale for every 32 values along K."""
    for scale in (scale_a, scale_b):
        is_right = scale.dim == 3 and scale.dtype is DataType.DT_FP8E8M0
        require(is_right, f"scaled_mm got the scale {scale}, but needs 3 axes of DT_FP8E8M0.")
    by_row = _line_scales(scale_a, scale_a_trans, mat_a, a_trans)
    by_column = _line_scales(scale_b, not scale_b_trans, mat_b, not b_trans)
    scales = {"scale_a": by_row, "scale_b": by_column.transpose(0, 1)}
    extras = extend_params or {}
    return _multiply(mat_a, mat_b, out_dtype, a_trans, b_trans, c_matrix_nz, extras, **scales)


def _line_scales(
    scale: Tensor, scale_has_k_first: bool, operand: Tensor, operand_has_k_first: bool
) -> torch.Tensor:
    """Return the scales as [lines, K / 64, 2], with ones for the lines that are NZ padding."""
    pairs = scale.values.view(torch.uint8)
    codes = operand.values.view(torch.uint8)
    pairs = pairs.transpose(0, 1) if scale_has_k_first else pairs
    unscaled = (codes.mT if operand_has_k_first else codes)[..., len(pairs) :, :]
    if operand.format is TileOpFormat.TILEOP_NZ and not unscaled.any():
        ones = pairs.new_full((unscaled.shape[-2], *pairs.shape[1:]), E8M0_ONE)
        pairs = torch.cat([pairs, ones])
    return pairs.view(torch.float8_e8m0fnu)


def _multiply(
    a: Tensor,
    b: Tensor,
    out_dtype: DataType,
    a_trans: bool,
    b_trans: bool,
    c_matrix_nz: bool,
    extras: dict[str, Any],
    **block_scales: torch.Tensor,
) -> Tensor:
    scope = current("matmul")
    assert scope.device is not None
    require(scope.cube_tiles, "A matmul needs tiles. Call pypto.set_cube_tile_shapes first.")
    require(not c_matrix_nz, "c_matrix_nz is True, but PyPTO gives only ND outputs.")
    require(2 <= a.dim == b.dim <= 4, f"{a} and {b} must both have 2, 3 or 4 axes.")
    _check_extras(extras, out_dtype, split_k=scope.split_k)
    shape = product_shape(_declared(a, a_trans), _declared(b, b_trans))
    given = {"a": a, "b": b, "bias": extras.get("bias_tensor"), "scale": extras.get("scale_tensor")}
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    valid = dict(zip(tensors, common_valid(list(tensors.values()), (-4, -3)), strict=True))
    left, right = valid["a"].mT if a_trans else valid["a"], valid["b"].mT if b_trans else valid["b"]
    size = (
        *torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]),
        left.shape[-2],
        right.shape[-1],
    )
    if 0 in size:  # the tile lies wholly past the edge
        return holding(torch.empty(size, dtype=torch_dtype(out_dtype)), shape, out_dtype)
    stored = {name: _stored(tensor, valid[name]) for name, tensor in tensors.items()}
    stored |= {name: scales.contiguous() for name, scales in block_scales.items()}
    arguments = {
        "out_dtype": torch_dtype(out_dtype),
        "a_trans": a_trans,
        "b_trans": b_trans,
        "scale": extras.get("scale") or None,
        "relu": extras.get("relu_type") is ReLuType.RELU,
        "tiles": scope.cube_tiles,
    }
    arguments |= {name: DeviceTensor(values, scope.device) for name, values in stored.items()}
    return holding(on_host(launch("pypto_matmul", (), arguments)), shape, out_dtype)


def _declared(operand: Tensor, transposed: bool) -> list[int]:
    *batch, rows, columns = operand.shape
    return [*batch, columns, rows] if transposed else operand.shape


def _check_extras(extras: dict[str, Any], out_dtype: DataType, *, split_k: bool) -> None:
    for name in extras:
        require(name in _EXTRAS, f"extend_params has {name!r}, but takes {', '.join(_EXTRAS)}.")
    relu = extras.get("relu_type", ReLuType.NO_RELU)
    require(isinstance(relu, ReLuType), f"relu_type is {relu!r}, but must be a pypto.ReLuType.")
    if extras.get("trans_mode", TransMode.CAST_NONE) is not TransMode.CAST_NONE:
        raise NotModelledError("A matmul in TF32 (trans_mode)", ON_A_DEVICE)
    if extras.get("scale") and extras.get("scale_tensor") is not None:
        raise NotModelledError("A matmul with both scale and scale_tensor", "Pass one of them.")
    if split_k:
        has_tensors = any(isinstance(value, Tensor) for value in extras.values())
        require(
            out_dtype in (DataType.DT_FP32, DataType.DT_INT32)
            and not (has_tensors or extras.get("scale") or relu is ReLuType.RELU),
            "enable_split_k needs a DT_FP32 or DT_INT32 output, and no bias, scale or ReLU.",
        )


def _stored(tensor: Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the values as the operator takes them: FP4 packed, and NZ tagged."""
    require(tensor.dtype is not DataType.DT_UINT8, "A matmul takes no DT_UINT8. Is it DT_FP4_E2M1?")
    values = values.clone(memory_format=torch.contiguous_format)
    row_bytes = tensor.shape[-1] * values.itemsize
    if tensor.dtype is DataType.DT_FP4_E2M1:
        require(values.shape[-1] % 2 == 0, f"{tensor} needs an even valid size on its last axis.")
        values, row_bytes = pack_nibbles(values, torch.uint8), row_bytes // 2
    if tensor.format is TileOpFormat.TILEOP_ND:
        return values
    require(
        tensor.shape[-2] % NZ_ROWS == 0 and row_bytes % NZ_ROW_BYTES == 0,
        f"{tensor} is in NZ layout, so it needs a multiple of 16 rows, of whole 32 bytes each.",
    )
    return tagged(values, NZ)
