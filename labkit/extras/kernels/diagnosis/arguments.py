"""Make a call from named tensors and a line of text. The text is parsed, and never run."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import fields
from types import UnionType
from typing import Any, get_args

import torch
from torch import Tensor

from labkit.ascend.dtypes import FLOAT4_E1M2, FLOAT4_E2M1, FLOAT8_E8M0, HIFLOAT8
from labkit.ascend.operator import Operator
from labkit.errors import LabError
from labkit.files.tensors import read_dtype

MAX_CHARACTERS = 2000
_NPU_DTYPES = {
    "hifloat8": HIFLOAT8,
    "float8_e8m0fnu": FLOAT8_E8M0,
    "float4_e2m1fn_x2": FLOAT4_E2M1,
    "float4_e1m2fn_x2": FLOAT4_E1M2,
}
_TENSORS = {Tensor, Sequence[Tensor]}


def tensor_arguments(operator: type[Operator]) -> dict[str, bool]:
    """Each argument that may be a tensor or a list of them, and whether it must be given."""
    return {
        name: type(None) not in kinds
        for name, kinds in _kinds(operator).items()
        if kinds & _TENSORS
    }


def other_arguments(operator: type[Operator]) -> dict[str, Any]:
    """Each argument that may be typed, with its default, or inspect.Parameter.empty."""
    parameters = operator.signature().parameters
    return {
        name: parameters[name].default
        for name, kinds in _kinds(operator).items()
        if kinds - _TENSORS - {type(None)}
    }


def arguments_text(operator: type[Operator]) -> str:
    listed = [
        f"{name} (required)" if default is inspect.Parameter.empty else f"{name}={default!r}"
        for name, default in other_arguments(operator).items()
    ]
    return f"For {operator.name}, Arguments takes {', '.join(listed) or 'nothing'}."


def read_arguments(operator: type[Operator], text: str) -> dict[str, Any]:
    """From text such as "output_dtype=float16, group_sizes=[1, 1, 32]"."""
    if len(text) > MAX_CHARACTERS:
        raise LabError(f"Arguments has {len(text):,} characters. The limit is {MAX_CHARACTERS:,}.")
    refusal = LabError(
        f"Arguments is {text!r}, but must be name=value pairs with commas between. A value is a "
        f"number, a dtype, a word, True, False, None or a list. {arguments_text(operator)}"
    )
    try:
        call = ast.parse(f"call({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise refusal from None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise refusal
    found: dict[str, Any] = {}
    for keyword in call.keywords:
        name = keyword.arg or "**"
        if name not in other_arguments(operator):
            place = " A tensor goes in its slot." if name in tensor_arguments(operator) else ""
            raise LabError(f"Arguments cannot hold {name}.{place} {arguments_text(operator)}")
        if name in found:
            raise LabError(f"Arguments holds {name} twice. Remove one.")
        try:
            value = _literal(keyword.value)
        except (ValueError, TypeError, RecursionError):
            raise refusal from None
        if isinstance(value, str) and torch.dtype in _kinds(operator)[name]:
            value = _NPU_DTYPES.get(value) or read_dtype(value)
        found[name] = value
    return found


def assemble(
    operator: type[Operator], tensors: Mapping[str, Tensor], typed: Mapping[str, Any]
) -> Operator:
    """The call, not yet verified. A tensor that is not given is None."""
    arguments: dict[str, Any] = dict.fromkeys(tensor_arguments(operator))
    for name, tensor in tensors.items():
        if name in typed:
            raise LabError(f"{name} is both in its slot and in Arguments. Remove one.")
        arguments[name] = tensor if Tensor in _kinds(operator)[name] else [tensor]
    return operator(**arguments | dict(typed))


def _kinds(operator: type[Operator]) -> dict[str, set[Any]]:
    return {
        field.name: set(get_args(field.type) if isinstance(field.type, UnionType) else [field.type])
        for field in fields(operator)
    }


def _literal(node: ast.expr) -> Any:
    """A bare word, or the last of torch.float16, is text."""
    if isinstance(node, ast.Name):
        return {"true": True, "false": False, "none": None}.get(node.id, node.id)
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return node.attr
    return ast.literal_eval(node)
