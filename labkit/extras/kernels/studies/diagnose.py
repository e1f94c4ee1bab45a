"""Why does my output differ? A form for an operator, its input files and what was observed."""

import inspect
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from torch import Tensor

from labkit.ascend.chips import CHIPS, Chip
from labkit.ascend.operator import Operator, map_argument
from labkit.ascend.ops import operators
from labkit.errors import ContractError, LabError
from labkit.explorer.context import Context
from labkit.explorer.study import Study, StudySettings, UnmetError, control
from labkit.extras.kernels.comparison_panels import PANELS, comparison_fields
from labkit.extras.kernels.diagnosis.arguments import (
    arguments_text,
    assemble,
    other_arguments,
    read_arguments,
    tensor_arguments,
)
from labkit.extras.kernels.diagnosis.diagnose import chip_or_hosts, examine, make_trial
from labkit.extras.kernels.diagnosis.restoring import first_accepted, layouts
from labkit.extras.kernels.diagnosis_panels import Diagnosed, first_difference, headline
from labkit.files.tensors import describe

_OPERATORS, _CHIPS = tuple(sorted(operators())), ("auto", *CHIPS)
_OBSERVED = ("observed", *(f"observed_{number}" for number in range(2, 9)))
_TENSORS = {name: None for kind in operators().values() for name in tensor_arguments(kind)}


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
    needs = tensor_arguments(operator)
    hints = {name: "required" if needed else "optional" for name, needed in needs.items()}
    return hints | {slot: f"output {name}" for slot, name in zip(_OBSERVED, outputs, strict=False)}


def run(context: Context, settings: Settings) -> Diagnosed:
    inputs, chip = context.inputs, chip_or_hosts(settings.chip)
    call = _call(context, settings)
    if "observed" not in inputs:
        raise UnmetError(f"Give observed, the output to explain. {arguments_text(type(call))}")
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
    typed, needs = read_arguments(operator, settings.arguments), tensor_arguments(operator)
    missing = [name for name, needed in needs.items() if needed and name not in inputs]
    missing += [
        f"{name} in Arguments"
        for name, default in other_arguments(operator).items()
        if default is inspect.Parameter.empty and name not in typed
    ]
    if missing:
        missing += ["observed"] * ("observed" not in inputs)
        raise UnmetError(f"Give {', '.join(missing)}. {arguments_text(operator)}")
    return assemble(operator, {name: inputs[name].value for name in needs if name in inputs}, typed)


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


STUDY = Study("diagnose", Settings, run, PANELS, (*_TENSORS, *_OBSERVED), slots=slots)
