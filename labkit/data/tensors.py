"""Take tensors, dtypes and shapes in the forms that people give them."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.formats.records import dtype_name

MAX_TENSOR_BYTES = 2**34
_ALIASES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "hif8": "uint8",
    "hifloat8": "uint8",
}


def as_tensor(value: Any, name: str) -> Tensor:
    """A dense CPU tensor from a tensor, a NumPy array or nested lists. It may share memory."""
    if isinstance(value, Tensor):
        if value.is_meta:
            raise LabError(f"{name} is on the meta device and holds no values. Load them first.")
        tensor = value.detach().cpu()
        if tensor.is_quantized:
            return tensor.dequantize()
        return tensor if tensor.layout == torch.strided else tensor.to_dense()
    try:
        array = np.asarray(value)
        # ml_dtypes' bfloat16 and float8 have torch's names, but torch cannot convert them.
        if array.dtype.name.startswith(("bfloat16", "float8")):
            raw = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
            return raw.view(read_dtype(array.dtype.name))
        return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError):
        raise LabError(
            f"{name} is a {type(value).__name__} that is not a rectangular array of numbers. "
            "Pass a torch tensor or a NumPy array."
        ) from None


def read_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    text = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    found = vars(torch).get(_ALIASES.get(text, text))
    if not isinstance(found, torch.dtype):
        raise LabError(f"Unknown dtype {dtype!r}. Use a name such as float16, bfloat16 or int8.")
    return found


def read_shape(shape: Any) -> tuple[int, ...]:
    """From sizes, or text such as "512x4096" or "[512, 4096]". One size may be -1."""
    refusal = LabError(f"shape is {shape!r}, but must be whole sizes such as 512x4096.")
    try:
        parts = re.split(r"[\s,x×*]+", shape.strip("[]() ,")) if isinstance(shape, str) else shape
        sizes = tuple(int(str(size)) for size in np.atleast_1d(parts))
    except (TypeError, ValueError):
        raise refusal from None
    if min(sizes, default=0) < -1 or sizes.count(-1) > 1:
        raise refusal
    return sizes


def fit_shape(shape: Sequence[int], count: int) -> tuple[int, ...] | None:
    """The shape with any -1 filled in, or None if it does not hold `count` values."""
    known = math.prod(size for size in shape if size != -1)
    filled = tuple(count // max(known, 1) if size == -1 else size for size in shape)
    return filled if math.prod(filled) == count else None


def check_size(shape: Sequence[int], itemsize: int, source: object) -> int:
    """The bytes that a tensor takes, refused if past the limit."""
    size = math.prod(shape) * itemsize
    if min(shape, default=0) < 0 or size > MAX_TENSOR_BYTES:
        raise LabError(
            f"{source} claims a tensor of shape {list(shape)}, {size:,} bytes. The limit is "
            f"{MAX_TENSOR_BYTES >> 30} GiB: the header is damaged, or the tensor needs splitting."
        )
    return size


def from_bytes(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Row-major little-endian bytes as a tensor."""
    if not data:
        return torch.empty(tuple(shape), dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(tuple(shape))


def describe(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {'x'.join(map(str, tensor.shape)) or 'scalar'}"
