"""Checks that operators build their contracts from. Each names what came and what may."""

from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from labkit.ascend.formats.records import dtype_name
from labkit.ascend.layouts import NZ, format_of
from labkit.errors import ContractError

MAX_WIDTH = 65535
_W4A8_MAX_K = 18432
TO_ND = "Convert it with npu_format_cast(tensor, 2)."


def need(condition: object, message: str) -> None:
    """Raise a ContractError with the message, unless the condition holds."""
    if not condition:
        raise ContractError(message)


def dtype_in(name: str, tensor: Tensor | None, *allowed: torch.dtype, when: str = "") -> None:
    """Check the dtype of a tensor, if it is given. `when` says why only these are allowed."""
    if tensor is not None and tensor.dtype not in allowed:
        names = " or ".join(dtype_name(dtype) for dtype in dict.fromkeys(allowed))
        wanted = f"{names} {when}" if when else names
        raise ContractError(
            f"{name} is {dtype_name(tensor.dtype)}, but must be {wanted}. Convert it first."
        )


def shape_in(name: str, tensor: Tensor | None, *allowed: Sequence[int]) -> None:
    """Check the shape of a tensor, if it is given."""
    shapes = dict.fromkeys(tuple(shape) for shape in allowed)
    if tensor is not None and tuple(tensor.shape) not in shapes:
        names = " or ".join(str(list(shape)) for shape in shapes)
        raise ContractError(f"{name} has shape {list(tensor.shape)}, but must be {names}.")


def rank_in(name: str, tensor: Tensor, low: int, high: int, *, no_rows: bool = False) -> None:
    """Check the rank, and that the tensor is not empty; `no_rows` lets it have zero rows."""
    shape = list(tensor.shape)
    wanted = low if low == high else f"{low} to {high}"
    need(low <= len(shape) <= high, f"{name} has shape {shape}, but needs {wanted} dimensions.")
    empty = 0 in (shape[-1:] if no_rows else shape)
    need(not empty, f"{name} is empty (shape {shape}). Pass at least one value.")


def one_of(name: str, value: object, allowed: Collection[object]) -> None:
    """Check that an argument has one of the allowed values."""
    need(value in allowed, f"{name} is {value!r}, but must be {' or '.join(map(repr, allowed))}.")


def multiple_of(what: str, size: int, step: int) -> None:
    """Check that a size is a multiple of `step`."""
    need(size % step == 0, f"{what} is {size}, but must be a multiple of {step}. Pad it.")


def grouped_w4a8_depth(k: int) -> None:
    """Check K for the W4A8 form of npu_grouped_matmul, which also serves dense layers."""
    multiple_of("K", k, 64)
    need(k <= _W4A8_MAX_K, f"K is {k}, over W4A8's limit of {_W4A8_MAX_K}. Split the matmul.")


def absent(when: str, **arguments: object) -> None:
    """Check that each argument is None. `when` ends the message."""
    for name, value in arguments.items():
        need(value is None, f"{name} must be None {when}.")


def is_nz(tensor: Tensor) -> bool:
    """Return whether the tensor is in the cube unit's NZ layout."""
    return format_of(tensor) == NZ


def nd_only(tensors: Mapping[str, Tensor], *, but: Collection[str] = ()) -> None:
    """Refuse NZ layout, except in the arguments that `but` names."""
    for name, tensor in tensors.items():
        need(name in but or not is_nz(tensor), f"{name} is in NZ layout, but must be ND. {TO_ND}")


def within_width(what: str, size: int) -> None:
    """Check a matmul's size against the widest that the chip takes."""
    need(size <= MAX_WIDTH, f"{what} is {size}, over the limit of {MAX_WIDTH}. Split the matmul.")


def product_shape(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of [..., M, K] @ [..., K, N]."""
    shapes = f"The operands are {list(left)} as [..., M, K] and {list(right)} as [..., K, N]"
    need(left[-1] == right[-2], f"{shapes}, so their K differ. Is the weight transposed?")
    # Batch axes line up from the last one.
    pairs = list(zip_longest(reversed(left[:-2]), reversed(right[:-2]), fillvalue=1))
    need(all(a == b or 1 in (a, b) for a, b in pairs), f"{shapes}; the batches do not broadcast.")
    return (*map(max, reversed(pairs)), left[-2], right[-1])
