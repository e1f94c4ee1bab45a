"""An operator call as JSON plus tensors, for cases, captures and child processes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.cube import stride_order
from labkit.ascend.formats.records import dtype_name
from labkit.ascend.layouts import ND, format_of, tagged
from labkit.ascend.operator import Operator, is_tensor_list
from labkit.ascend.ops import make_call
from labkit.files.calls import Argument, StoredCall
from labkit.files.tensors import read_dtype

Put = Callable[[str, Tensor], str]  # stores a contiguous tensor, and says where
Get = Callable[[str, torch.dtype, list[int]], Tensor]


def write_tensor(name: str, tensor: Tensor, put: Put) -> dict[str, Any]:
    """Tensors are stored in memory order, since operators tell a transposed view by its strides."""
    order = list(range(tensor.dim())) if tensor.is_contiguous() else stride_order(tensor)
    stored = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    entry = {
        "tensor": put(name, stored),
        "dtype": dtype_name(tensor.dtype),
        "shape": list(stored.shape),
        "permute": [order.index(axis) for axis in range(tensor.dim())],
    }
    return entry if format_of(tensor) == ND else entry | {"acl_format": format_of(tensor)}


def read_tensor(entry: Argument, get: Get) -> Tensor:
    tensor = get(str(entry.tensor), read_dtype(entry.dtype), entry.shape)
    if entry.acl_format is not None:
        tensor = tagged(tensor.clone(), entry.acl_format)  # a file's tensors share storage
    return tensor.permute(entry.permute)


def write_call(call: Operator, put: Put) -> dict[str, Any]:
    def write(name: str, value: Any) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return write_tensor(name, value, put)
        if is_tensor_list(value):
            return {"list": [write(f"{name}.{index}", item) for index, item in enumerate(value)]}
        return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else {"value": value}

    arguments = {name: write(name, value) for name, value in call.arguments().items()}
    return {"operator": call.name, "arguments": arguments}


def read_call(stored: StoredCall, get: Get) -> Operator:
    def read(entry: Argument) -> Any:
        if entry.tensor is not None:
            return read_tensor(entry, get)
        if entry.items is not None:
            return [read(item) for item in entry.items]
        return entry.value if entry.dtype is None else read_dtype(entry.dtype)

    arguments = {name: read(entry) for name, entry in stored.arguments.items()}
    if "self" in arguments:  # the name of `input` in versions 1 and 2
        arguments["input"] = arguments.pop("self")
    return make_call(stored.operator, (), arguments)
