"""torch_atb on the virtual NPU: the Linear operation."""

import sys
import warnings
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from labkit.errors import NoSuchModelError, NotModelledError
from labkit.extras.virtual.machine import RefusalError, machine
from labkit.extras.virtual.tensor import launch


class AclDataType(Enum):
    ACL_DT_UNDEFINED = -1
    ACL_FLOAT = 0
    ACL_FLOAT16 = 1
    ACL_INT8 = 2
    ACL_INT32 = 3
    ACL_BF16 = 27


_OUTPUTS = {AclDataType.ACL_FLOAT16: torch.float16, AclDataType.ACL_BF16: torch.bfloat16}


@dataclass(slots=True)
class LinearParam:
    class QuantMode(Enum):
        QUANT_UNDEFINED = 0
        PER_CHANNEL = 1
        PER_TOKEN = 2

    transpose_a: bool = False
    transpose_b: bool = True
    has_bias: bool = True
    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED
    en_accum: bool = False
    quant_mode: QuantMode = QuantMode.QUANT_UNDEFINED


class Operation:
    _queued_at = -1  # the count of synchronizations at the last launch

    def __init__(self, param: LinearParam) -> None:
        if param.en_accum:
            raise NotModelledError("ATB's Linear with en_accum")
        quantized = param.out_data_type is not AclDataType.ACL_DT_UNDEFINED
        if quantized and param.out_data_type not in _OUTPUTS:
            raise RefusalError("out_data_type must be ACL_FLOAT16 or ACL_BF16, or left undefined.")
        wanted = {
            "x": True,
            "weight": True,
            "bias": param.has_bias,
            "deq_scale": quantized,
            "pertoken_scale": param.quant_mode is LinearParam.QuantMode.PER_TOKEN,
        }
        self._names = [name for name, taken in wanted.items() if taken]
        self._transpose_a = param.transpose_a
        self._options = {
            "deq_scale": None,
            "out_dtype": _OUTPUTS.get(param.out_data_type),
            "transpose_b": param.transpose_b,
        }

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        if len(inputs) != len(self._names):
            raise RefusalError(
                f"This Linear takes [{', '.join(self._names)}], but got {len(inputs)} tensors. "
                "Check has_bias, out_data_type and quant_mode."
            )
        tensors = dict(zip(self._names, inputs, strict=True))
        if self._transpose_a:
            tensors["x"] = tensors["x"].mT
        y = launch("atb_linear", (), self._options | tensors)
        self._queued_at = machine.synchronized
        return [y]

    def __del__(self) -> None:
        # The queued launch holds a raw pointer to it (torch_atb/operation_wrapper.cpp).
        if not sys.is_finalizing() and self._queued_at == machine.synchronized:
            warnings.warn(
                "A torch_atb.Operation was freed before its stream had synchronized. On a device "
                "this is likely to crash with a segmentation fault. Keep it in a variable until "
                "after torch.npu.synchronize().",
                RuntimeWarning,
                stacklevel=2,
            )


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"torch_atb.{name}")
