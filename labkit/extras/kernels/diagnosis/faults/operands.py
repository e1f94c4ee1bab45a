"""Faults in what is summed, in what is added to the sum, and in what it is turned into."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.formats.records import INT8, dtype_name
from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.causes import (
    Variant,
    activations,
    edited,
    held,
    main_outputs,
    set_to,
)
from labkit.extras.kernels.diagnosis.faults.arithmetic import habit

_VALUE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int32)
_CODE_DTYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
# The vendor's names for the argument that chooses the dtype of y.
_DTYPE_ARGUMENTS = {
    "output_dtype": _VALUE_DTYPES,
    "out_dtype": _VALUE_DTYPES,
    "dst_dtype": _VALUE_DTYPES,
    "dst_type": _CODE_DTYPES,
    "dtype": _CODE_DTYPES,
}


def addends(call: Operator) -> Iterator[Variant]:
    roles = call.roles
    for name in filter(None, (roles.bias, *roles.offsets)):
        yield from edited(call, "bias-missing", "leaves out {}", name, torch.zeros_like)
        yield from edited(call, "bias-twice", "adds {} twice", name, lambda t: _widen(t) * 2)
    for name in roles.offsets:
        yield from edited(call, "offset-sign", "subtracts {}", name, lambda t: -_widen(t))


def narrow_sums(call: Operator) -> Iterator[Variant]:
    if _integer_bits(call, call.roles.weight):
        for dtype in (torch.int8, torch.int16):
            yield habit("narrow-accumulator", f"sums in {dtype_name(dtype)}", sum_dtype=dtype)


def unsigned(call: Operator) -> Iterator[Variant]:
    x, weight = activations(call), call.roles.weight
    left, right = _integer_bits(call, x), _integer_bits(call, weight)
    if left:
        yield habit("signedness", f"reads {x} as unsigned", unsigned=(left, 0))
    if right:
        yield habit("signedness", f"reads {weight} as unsigned", unsigned=(0, right))
    if left and right:
        yield habit("signedness", f"reads {x} and {weight} as unsigned", unsigned=(left, right))


def rectified(call: Operator, expected: Stages) -> Iterator[Variant]:
    x, fmt = activations(call), call.code_formats().get("y", INT8)
    if x is None:
        return
    if fmt.is_integer and fmt.bits != 4:
        edits = tuple((name, _relu) for name in main_outputs(call))
        yield Variant(("relu",), "applies a ReLU to its output", outputs=edits)
    if call.arguments().get("relu"):
        yield Variant(("relu",), "leaves out the ReLU", inputs=(("relu", lambda _: False),))
    elif call.roles.weight is not None:
        yield habit("relu", "applies a ReLU to its sums", relu=True)
    elif not expected["y"].is_floating_point() or expected["y"].itemsize == 1:
        yield from edited(call, "relu", "applies a ReLU to {}", x, _relu)


def output_dtypes(call: Operator, chip: Chip, expected: Stages) -> Iterator[Variant]:
    own = expected["y"].dtype
    # One-byte outputs are compared as the bytes that they are.
    as_own = (("y", lambda y: y.view(own) if y.itemsize == own.itemsize == 1 else y),)
    for name in [name for name in _DTYPE_ARGUMENTS if name in call.arguments()]:
        for dtype in _DTYPE_ARGUMENTS[name]:
            try:
                replace(call, **{name: dtype}).verify(chip)
            except LabError:
                continue
            if dtype != own:
                story = f"is called with {name}={dtype}, where this call gives {dtype_name(own)},"
                edit = set_to(name, dtype)
                yield Variant(("output-dtype",), story, inputs=(edit,), outputs=as_own)


def _integer_bits(call: Operator, name: str | None) -> int:
    """The width of an argument's integer codes, or 0 if it holds none."""
    if fmt := call.code_formats().get(name or ""):
        return fmt.bits if fmt.is_integer else 0
    return 8 if any(tensor.dtype == torch.int8 for tensor in held(call, name)) else 0


def _relu(tensor: Tensor) -> Tensor:
    is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
    return tensor if is_float8 else tensor.clamp(min=0)


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.int()
