"""PyPTO's enumerations, and the torch dtype that holds each of its data types."""

from enum import Enum

import torch

from labkit.errors import NotModelledError
from labkit.extras.virtual.machine import RefusalError

ON_A_DEVICE = "PyPTO may accept it: run this kernel on a device."

DataType = Enum(
    "DataType",
    "DT_INT4 DT_INT8 DT_INT16 DT_INT32 DT_INT64 DT_UINT8 DT_UINT16 DT_UINT32 DT_UINT64 DT_BOOL "
    "DT_FP16 DT_BF16 DT_FP32 DT_DOUBLE DT_FP8 DT_HF4 DT_HF8 DT_FP8E4M3 DT_FP8E5M2 DT_FP8E8M0 "
    "DT_FP4_E2M1 DT_FP4_E2M1X2 DT_FP4_E1M2 DT_FP4_E1M2X2",
)
CastMode = Enum(
    "CastMode", "CAST_NONE CAST_RINT CAST_ROUND CAST_FLOOR CAST_CEIL CAST_TRUNC CAST_ODD"
)
ReLuType = Enum("ReLuType", "NO_RELU RELU")
RunMode = Enum("RunMode", "NPU SIM", start=0)
SaturationMode = Enum("SaturationMode", "ON OFF")
StatusType = Enum("StatusType", "DYN DYNAMIC STATIC")
TileOpFormat = Enum("TileOpFormat", "TILEOP_ND TILEOP_NZ")
TransMode = Enum("TransMode", "CAST_NONE CAST_RINT CAST_ROUND")

_STORAGE = {
    DataType.DT_INT8: torch.int8,
    DataType.DT_INT16: torch.int16,
    DataType.DT_INT32: torch.int32,
    DataType.DT_INT64: torch.int64,
    DataType.DT_UINT8: torch.uint8,
    DataType.DT_UINT64: torch.uint64,
    DataType.DT_FP16: torch.float16,
    DataType.DT_BF16: torch.bfloat16,
    DataType.DT_FP32: torch.float32,
    DataType.DT_FP8E4M3: torch.float8_e4m3fn,
    DataType.DT_FP8E5M2: torch.float8_e5m2,
    DataType.DT_FP8E8M0: torch.float8_e8m0fnu,
    DataType.DT_FP4_E2M1: torch.uint8,  # within a kernel, one code to a byte
}


def require(condition: object, message: str) -> None:
    """Refuse what PyPTO would refuse, unless the condition holds."""
    if not condition:
        raise RefusalError(message)


def torch_dtype(dtype: DataType) -> torch.dtype:
    """Return the torch dtype that holds values of a PyPTO type."""
    require(isinstance(dtype, DataType), f"{dtype!r} is no PyPTO type. Pass one like DT_FP16.")
    if dtype not in _STORAGE:
        raise NotModelledError(f"pypto.{dtype.name}", ON_A_DEVICE)
    return _STORAGE[dtype]


def data_type(dtype: torch.dtype) -> DataType:
    """Return the type that PyPTO gives a torch tensor whose parameter declares none."""
    for own, storage in _STORAGE.items():
        if storage == dtype:
            return own
    raise NotModelledError(f"A {dtype} tensor in a PyPTO kernel", ON_A_DEVICE)
