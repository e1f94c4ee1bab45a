"""The casts, which unlike the other operators have overloads and gradients."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.layouts import PLAIN, AclFormat, format_of, tagged
from labkit.extras.virtual.launch import launch
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.tensor import common_device, on_host
from labkit.extras.virtual.torch_npu import npu


class _PassGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, cast: Callable[[Tensor], Tensor]) -> Tensor:
        return cast(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # autograd gives it the input's dtype


def get_npu_format(tensor: Tensor) -> AclFormat:
    common_device("get_npu_format", [tensor])
    return AclFormat(format_of(on_host(tensor)))


def npu_dtype_cast(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _PassGradient.apply(input, lambda x: launch("npu_dtype_cast", (x, *args), kwargs))


def npu_format_cast(input: Tensor, acl_format: int | Tensor, **kwargs: Any) -> Tensor:
    """To a format, or to that of another tensor."""
    wanted = get_npu_format(acl_format) if isinstance(acl_format, Tensor) else acl_format
    # As below CANN 9.1, the stricter case. 950's cast does not read the option.
    allowed = npu.config.allow_internal_format or machine.chip.family == "950"
    if wanted not in PLAIN and not allowed:
        warnings.warn(
            "npu_format_cast gives ND, as a device with CANN below 9.1 does. For a tiled format, "
            "first set torch.npu.config.allow_internal_format = True.",
            stacklevel=2,
        )
        wanted = AclFormat.ND
    return _PassGradient.apply(input, lambda x: launch("npu_format_cast", (x, wanted), kwargs))


def npu_format_cast_(input: Tensor, acl_format: int, **kwargs: Any) -> Tensor:
    tagged(on_host(input), get_npu_format(npu_format_cast(input, acl_format, **kwargs)))
    return input
