"""The operators: a module each, holding its signature, contract, CPU model and evidence.

The module `dynamic_quant` holds `npu_dynamic_quant` as its OPERATOR, and is imported on first use.
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from labkit.ascend.operator import Operator
from labkit.discovery import modules_in
from labkit.errors import LabError

_IN_THE_LAB, _IN_EXTRAS = "ascend/ops", "extras/*/ops"
# The modules whose operator is not "npu_" and the module's name.
_OTHER_NAMES = {
    "atb_linear": "atb_linear",
    "pypto_matmul": "pypto_matmul",
    "quantize_per_tensor": "_npu_quantize_per_tensor",
}


def operator_modules() -> dict[str, str]:
    """Return each operator's module by the name that users call, and import none."""
    found = modules_in(_IN_THE_LAB, _IN_EXTRAS)
    return {_OTHER_NAMES.get(own, f"npu_{own}"): module for own, module in found.items()}


def operator_named(name: str) -> type[Operator]:
    """Import and return the operator that users call by this name."""
    modules = operator_modules()
    if name not in modules:
        choices = f"Choose from {', '.join(modules)}."
        raise LabError(f"Unknown operator {name!r}. {missing_extras() or choices}")
    return importlib.import_module(modules[name]).OPERATOR


def operators() -> dict[str, type[Operator]]:
    """Import every operator, and return them by name."""
    return {name: operator_named(name) for name in operator_modules()}


def missing_extras() -> str | None:
    """Say how to get the extras' operators, if this copy of labkit lacks them."""
    if modules_in(_IN_EXTRAS):
        return None
    return (
        "The MoE and fused-norm operators are in labkit/extras/fused, which this copy lacks. "
        "If you need one of those, reinstall labkit whole."
    )


def make_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operator:
    """Bind arguments to the named operator's signature, and return the call."""
    operator = operator_named(name)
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
