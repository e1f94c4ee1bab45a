"""The operators: a module each, holding its signature, contract, CPU model and evidence."""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from labkit.ascend.operator import Operator
from labkit.discovery import modules_in
from labkit.errors import LabError


@cache
def operators() -> dict[str, type[Operator]]:
    """Every operator in this package, by the name that users call."""
    modules = modules_in("ascend/ops", "extras/*/ops").values()
    found = [importlib.import_module(module).OPERATOR for module in modules]
    return {operator.name: operator for operator in found}


def make_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operator:
    """Bind arguments to an operator's signature."""
    if name not in operators():
        raise LabError(f"Unknown operator {name!r}. Choose from {', '.join(operators())}.")
    operator = operators()[name]
    try:
        operator.signature().bind(*args, **kwargs)
    except TypeError as error:
        raise LabError(f"{name}: {error}. It takes {operator.signature()}.") from None
    call = operator(*args, **kwargs)
    for argument, tensor in call.tensors().items():
        if isinstance(tensor, torch.Tensor):  # `verify` names anything else in a list
            _check_dense(f"{name}: {argument}", tensor)
    return call


def _check_dense(what: str, tensor: torch.Tensor) -> None:
    if tensor.is_nested:
        raise LabError(f"{what} is a nested tensor. Pass one of its parts, or pad it.")
    if tensor.layout != torch.strided:
        raise LabError(f"{what} has the layout {tensor.layout}. Convert it with .to_dense().")
    if tensor.is_meta:
        raise LabError(f"{what} is on the meta device, so it has no values. Load it first.")
