"""Replay many calls: those of an msprobe dump, or a folder of cases."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.dtypes import FLOAT4_E2M1, FLOAT8_E8M0, DType
from labkit.ascend.operator import Operator
from labkit.ascend.ops import make_call, operators
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.cases import read_case
from labkit.extras.kernels.diagnosis.diagnose import (
    Diagnosis,
    chip_or_hosts,
    diagnose_call,
    examine,
)
from labkit.extras.kernels.diagnosis.restoring import first_accepted, layouts
from labkit.extras.kernels.msprobe import UNRECORDED, Dump, find_dumps, npu_operator, read_dump
from labkit.files.documents import read_head
from labkit.torch_defaults import standard_defaults

_OUTPUT_DTYPES = ("dtype", "dst_type", "dst_dtype", "output_dtype")


@dataclass
class Report:
    replayed: dict[str, Diagnosis] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    notes: list[str] = field(default_factory=list)
    cut_short: bool = False
    first_departure: str | None = None

    @property
    def complete(self) -> bool:
        """Say whether there were calls, and each was tested."""
        return bool(self.replayed) and not self.skipped and not self.cut_short

    @property
    def matches(self) -> bool | None:
        """None where nothing departs, but there is too little to call it a match."""
        if self.first_departure:
            return False
        return True if self.complete else None

    @property
    def summary(self) -> str:
        departing = sum(not result.matches for result in self.replayed.values())
        verdict = {True: "A match", False: "No match", None: "Not shown to match"}[self.matches]
        if not self.replayed:
            verdict = "Nothing was tested"
        return (
            f"{verdict}. Calls that match: {len(self.replayed) - departing}; "
            f"that depart: {departing}; not replayed: {len(self.skipped)}."
        )

    def add(self, name: str, replay: Callable[[], Diagnosis]) -> None:
        try:
            result = replay()
        except LabError as error:
            self.skipped[name] = str(error)
            return
        if result.matches is None:
            self.skipped[name] = result.verdict
            return
        # Only the first departure keeps its tensors, so memory does not grow with the dump.
        if result.matches or self.first_departure:
            self.replayed[name] = result.without_tensors()
        else:
            self.replayed[name], self.first_departure = result, name

    def __str__(self) -> str:
        lines = [
            f"matches  {name}" if result.matches else f"DEPARTS  {name}: {', '.join(result.causes)}"
            for name, result in self.replayed.items()
        ]
        lines += [f"not replayed  {name}: {reason}" for name, reason in self.skipped.items()]
        if first := self.first_departure:
            lines += [f"First to depart: {first}", repr(self.replayed[first])]
        return "\n".join([*lines, *self.notes, self.summary])

    def to_dict(self) -> dict[str, Any]:
        first = self.first_departure
        return {
            "matches": self.matches,
            "complete": self.complete,
            "summary": self.summary,
            "first_departure": first,
            "causes": self.replayed[first].causes if first else [],
            "replayed": [{"name": name} | d.to_dict() for name, d in self.replayed.items()],
            "skipped": [{"name": name, "reason": why} for name, why in self.skipped.items()],
            "notes": self.notes,
        }


def is_case(path: Path) -> bool:
    return (path / "case.json").is_file() if path.is_dir() else b"labkit-case" in read_head(path)


@standard_defaults()
def replay_all(path: Path, chip: str | None) -> Report:
    """Every case directly below a path, and every dump at or below it."""
    target, report = chip_or_hosts(chip), Report()
    files = find_dumps(path)
    cases = [case.parent for case in path.glob("*/case.json")]
    if not files and not cases:
        raise LabError(
            f"{path} holds no case.json, no folders of cases and no msprobe dump.json. "
            "Name one of those."
        )
    # A case that was not written to its end has its inputs, but no case.json.
    for folder in sorted({*cases, *(inputs.parent for inputs in path.glob("*/input"))}):
        report.add(folder.name, partial(_replay_case, folder, chip))
    for file in files:
        prefix = f"{file.parent.relative_to(path)}/" if len(files) > 1 else ""
        _replay_dump(read_dump(file), prefix, target, report)
    if not report.replayed and not report.skipped:
        report.notes.append(
            "No quantized operator is in the dump, nor any other of torch_npu's; that takes "
            "level L1 or mix."
        )
    return report


def _replay_case(folder: Path, chip: str | None) -> Diagnosis:
    if not is_case(folder):
        raise LabError("it has no case.json; the run may have stopped there.")
    return examine(read_case(folder, chip))


def _replay_dump(dump: Dump, prefix: str, chip: Chip, report: Report) -> None:
    others = 0
    for key in dump.entries:
        if name := npu_operator(key):
            report.add(prefix + key, partial(_replay_entry, dump, key, name, chip))
        elif not key.startswith("Module."):
            others += 1
    if others:
        report.notes.append(f"{dump.file}: calls of torch's own operators, left out: {others}.")
    if dump.cut_short:
        report.cut_short = True
        report.notes.append(f"{dump.file} is cut short after {len(dump.entries)} entries.")
    if dump.task == "statistics":
        report.notes.append(f'{dump.file} holds statistics only. Dump again with task "tensor".')


def _replay_entry(dump: Dump, key: str, name: str, chip: Chip) -> Diagnosis:
    call, outputs = _read_call(dump, key, name)
    accepted = first_accepted(_readings(call, outputs[0]), chip)
    return diagnose_call(accepted, chip, tuple(outputs), dump.sources(key))


def _read_call(dump: Dump, key: str, name: str) -> tuple[Operator, list[Any]]:
    if name not in operators():
        raise LabError(f"{name} is not modelled.")
    if not key.endswith("forward"):
        raise LabError("only forward calls are modelled.")
    if operators()[name].written:
        raise LabError(
            "it writes its result into an argument, which msprobe saves before the call."
        )
    entry = dump.entry(key)
    if entry.input_args is None:
        raise LabError('the dump has no inputs for it. Dump again with data_mode ["all"].')
    outputs = dump.outputs(entry)
    if not outputs or not isinstance(outputs[0], Tensor):
        raise LabError("the dump has no output for it; the run may have stopped there.")
    args = [dump.argument(item, f"input_args.{i}") for i, item in enumerate(entry.input_args)]
    kwargs = {k: dump.argument(item, f"input_kwargs.{k}") for k, item in entry.input_kwargs.items()}
    return make_call(name, args, kwargs), outputs


def _readings(call: Operator, y: Tensor) -> Iterator[Operator]:
    """The calls that would leave this record."""
    lost = [name for name, value in call.arguments().items() if value is UNRECORDED]
    for dtypes in itertools.product(*(_dtypes_for(name, call, y) for name in lost)):
        yield from layouts(replace(call, **dict(zip(lost, dtypes, strict=True))))


def _dtypes_for(name: str, call: Operator, y: Tensor) -> list[DType | None]:
    """What a torch dtype that msprobe did not record can have been, going by the tensors."""
    tensors = call.tensors()
    first = next(iter(tensors.values()), y)
    if name in _OUTPUT_DTYPES:
        packs = y.shape[-1:] != first.shape[-1:]
        packed: dict[torch.dtype, DType] = {torch.int32: torch.quint4x2, torch.uint8: FLOAT4_E2M1}
        return [packed[y.dtype], y.dtype] if packs and y.dtype in packed else [y.dtype]
    if name == "src_dtype":
        return [torch.quint4x2 if first.dtype == torch.int32 else first.dtype]
    owner = name.removesuffix("_dtype")
    tensor = tensors.get(owner, tensors.get(f"{owner}.0"))
    if tensor is not None and tensor.dtype != torch.uint8:
        return [None]
    if tensor is not None and owner.endswith("scale"):
        return [FLOAT8_E8M0]
    raise LabError(f"msprobe did not record its argument {name}.")
