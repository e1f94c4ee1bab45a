"""Why does my output differ? A form for an operator, its input files and what was observed.

The arguments that are not tensors come as a line of text, which is parsed and never run.
"""

import ast
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from types import UnionType
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from labkit.ascend.chips import CHIPS, Chip
from labkit.ascend.dtypes import FLOAT4_E1M2, FLOAT4_E2M1, FLOAT8_E8M0, HIFLOAT8
from labkit.ascend.operator import Operator, map_argument
from labkit.ascend.ops import operators
from labkit.errors import ContractError, LabError
from labkit.explorer.context import Context
from labkit.explorer.study import Study, StudySettings, UnmetError, control
from labkit.extras.kernels.diagnosis.cases import first_accepted, layouts
from labkit.extras.kernels.diagnosis.diagnose import chip_or_hosts, examine, make_trial
from labkit.extras.kernels.panels import (
    PANELS,
    Diagnosed,
    comparison_fields,
    first_difference,
    headline,
)
from labkit.files.tensors import describe, read_dtype

_OPERATORS, _CHIPS = tuple(sorted(operators())), ("auto", *CHIPS)
_OBSERVED = ("observed", *(f"observed_{number}" for number in range(2, 9)))
MAX_CHARACTERS = 2000
_NPU_DTYPES = {
    "hifloat8": HIFLOAT8,
    "float8_e8m0fnu": FLOAT8_E8M0,
    "float4_e2m1fn_x2": FLOAT4_E2M1,
    "float4_e1m2fn_x2": FLOAT4_E1M2,
}
_TENSOR_TYPES = {Tensor, Sequence[Tensor]}


class Settings(StudySettings):
    operator: Literal[_OPERATORS] = control(  # type: ignore[valid-type]
        "npu_quant_matmul", "Operator", "The operator that your kernel stands for", role="data"
    )
    chip: Literal[_CHIPS] = control(  # type: ignore[valid-type]
        "auto", "Chip", "Whose model gives the golden; auto is this host's NPU, or A2", role="data"
    )
    arguments: str = control(
        "", "Arguments", "Those that are not tensors, such as output_dtype=float16", role="data"
    )


def slots(context: Context, settings: Settings) -> dict[str, str]:
    operator = operators()[settings.operator]
    outputs: tuple[str, ...]
    outputs = operator.outputs if isinstance(operator.outputs, tuple) else ("y",)
    with suppress(LabError):  # running the study reports the same fault
        outputs = _call(context, settings).outputs
    needs = _tensor_arguments(operator)
    hints = {name: "required" if needed else "optional" for name, needed in needs.items()}
    return hints | {slot: f"output {name}" for slot, name in zip(_OBSERVED, outputs, strict=False)}


def run(context: Context, settings: Settings) -> Diagnosed:
    inputs, chip = context.inputs, chip_or_hosts(settings.chip)
    call = _call(context, settings)
    if "observed" not in inputs:
        raise UnmetError(f"Give observed, the output to explain. {_arguments_text(type(call))}")
    used = slots(context, settings)
    observed = tuple(inputs[k].value if k in inputs else None for k in used if k in _OBSERVED)
    accepted = _accepted(call, chip)
    trial, golden = make_trial(accepted, chip, observed)
    found = examine(trial, golden)
    shown, comparison = first_difference(trial, golden)

    notes = [comparison.warning]
    if accepted is not call:
        notes.append(f"{call.roles.weight} is read as a transposed view, as the chip needs it.")
    if unused := [name for name in inputs if name not in used]:
        notes.append(f"Not used by this operator: {', '.join(unused)}.")
    labels = [f"{inputs[k].label} ({describe(inputs[k].value)})" for k in used if k in inputs]
    return Diagnosed(
        title=f"Your output {shown} of {call.name}",
        summary=" ".join(filter(None, [headline(found), *notes])),
        origin=f"the golden is modelled on the CPU as Ascend {chip.name}; the output is yours",
        data=", ".join(labels),
        causes=" ".join(found.causes),
        matches=bool(found.matches),
        output=shown,
        **comparison_fields(comparison),
    )


def _call(context: Context, settings: Settings) -> Operator:
    operator, inputs = operators()[settings.operator], context.inputs
    typed, needs = _read_arguments(operator, settings.arguments), _tensor_arguments(operator)
    missing = [name for name, needed in needs.items() if needed and name not in inputs]
    missing += [
        f"{name} in Arguments"
        for name, default in _other_arguments(operator).items()
        if default is inspect.Parameter.empty and name not in typed
    ]
    if missing:
        if "observed" not in inputs:
            missing.append("observed")
        raise UnmetError(f"Give {', '.join(missing)}. {_arguments_text(operator)}")
    return _assemble(
        operator, {name: inputs[name].value for name in needs if name in inputs}, typed
    )


def _accepted(call: Operator, chip: Chip) -> Operator:
    try:
        return first_accepted(layouts(call), chip)
    except ContractError as error:
        if weight := call.roles.weight:
            turned = replace(call, **{weight: map_argument(_turn, getattr(call, weight))})
            with suppress(LabError):
                first_accepted(layouts(turned), chip)
                error.args = (f"{error} It fits if you press Transpose under {weight}.",)
        raise


def _turn(tensor: Tensor) -> Tensor:
    return tensor.mT if tensor.dim() > 1 else tensor


def _tensor_arguments(operator: type[Operator]) -> dict[str, bool]:
    """Each argument that may be a tensor or a list of them, and whether it must be given."""
    return {
        name: type(None) not in kinds
        for name, kinds in _kinds(operator).items()
        if kinds & _TENSOR_TYPES
    }


def _other_arguments(operator: type[Operator]) -> dict[str, Any]:
    """Each argument that may be typed, with its default, or inspect.Parameter.empty."""
    parameters = operator.signature().parameters
    return {
        name: parameters[name].default
        for name, kinds in _kinds(operator).items()
        if kinds - _TENSOR_TYPES - {type(None)}
    }


def _arguments_text(operator: type[Operator]) -> str:
    listed = [
        f"{name} (required)" if default is inspect.Parameter.empty else f"{name}={default!r}"
        for name, default in _other_arguments(operator).items()
    ]
    return f"For {operator.name}, Arguments takes {', '.join(listed) or 'nothing'}."


def _read_arguments(operator: type[Operator], text: str) -> dict[str, Any]:
    """From text such as "output_dtype=float16, group_sizes=[1, 1, 32]"."""
    if len(text) > MAX_CHARACTERS:
        raise LabError(f"Arguments has {len(text):,} characters. The limit is {MAX_CHARACTERS:,}.")
    refusal = LabError(
        f"Arguments is {text!r}, but must be name=value pairs with commas between. A value is a "
        f"number, a dtype, a word, True, False, None or a list. {_arguments_text(operator)}"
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
        if name not in _other_arguments(operator):
            place = " A tensor goes in its slot." if name in _tensor_arguments(operator) else ""
            raise LabError(f"Arguments cannot hold {name}.{place} {_arguments_text(operator)}")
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


def _assemble(
    operator: type[Operator], tensors: Mapping[str, Tensor], typed: Mapping[str, Any]
) -> Operator:
    """The call, not yet verified. A tensor that is not given is None."""
    arguments: dict[str, Any] = dict.fromkeys(_tensor_arguments(operator))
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


_TENSORS = {name: None for kind in operators().values() for name in _tensor_arguments(kind)}
STUDY = Study("diagnose", Settings, run, PANELS, (*_TENSORS, *_OBSERVED), slots=slots)
