"""torch_npu's dtype arguments, which are torch dtypes or numbers."""

import torch

from labkit.ascend.formats.records import (
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    HIF8,
    INT4,
    INT8,
    INT32,
    UINT8,
    Format,
    dtype_name,
)
from labkit.errors import ContractError

DType = torch.dtype | int

TORCH_INT8 = 1
NPU_INT4 = 285
HIFLOAT8 = 290
FLOAT8_E8M0 = 293
FLOAT4_E2M1 = 296
FLOAT4_E1M2 = 297

# Below 256, torch's ScalarType. Above, 256 plus CANN's number (torch_npu: custom_dtype/Init.h).
_NUMBERS = {
    0: "uint8",
    TORCH_INT8: "int8",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    12: "qint8",
    13: "quint8",
    14: "qint32",
    15: "bfloat16",
    16: "quint4x2",
    23: "float8_e5m2",
    24: "float8_e4m3fn",
    44: "float8_e8m0fnu",
    45: "float4_e2m1fn_x2",
    256: "float32",
    257: "float16",
    258: "int8",
    259: "int32",
    260: "uint8",
    283: "bfloat16",
    NPU_INT4: "int4",
    HIFLOAT8: "hifloat8",
    291: "float8_e5m2",
    292: "float8_e4m3fn",
    FLOAT8_E8M0: "float8_e8m0fnu",
    FLOAT4_E2M1: "float4_e2m1fn_x2",
    FLOAT4_E1M2: "float4_e1m2fn_x2",
}

FLOAT8 = {"float8_e4m3fn": E4M3, "float8_e5m2": E5M2, "hifloat8": HIF8}
FLOAT4 = {"float4_e2m1fn_x2": E2M1, "float4_e1m2fn_x2": E1M2}
FORMATS: dict[str, Format] = {
    "int8": INT8,
    "qint8": INT8,
    "uint8": UINT8,
    "quint8": UINT8,
    "int32": INT32,
    "qint32": INT32,
    "quint4x2": INT4,
    "int4": INT4,
    **FLOAT8,
    **FLOAT4,
}
# The argument that asks a quantizer for each format.
REQUESTS: dict[Format, DType] = {
    INT8: torch.int8,
    INT4: torch.quint4x2,
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    HIF8: HIFLOAT8,
    E2M1: FLOAT4_E2M1,
}


def type_name(dtype: DType) -> str:
    """Return the name that torch or torch_npu gives a dtype argument."""
    if isinstance(dtype, torch.dtype):
        return dtype_name(dtype)
    if dtype not in _NUMBERS:
        raise ContractError(
            f"{dtype} is no dtype number that it takes. Pass a torch dtype, or one such as "
            "npu.hifloat8 (290); the bare numbers on CANN's pages need 256 added."
        )
    return _NUMBERS[dtype]
