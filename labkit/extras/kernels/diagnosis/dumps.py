"""Replay many calls: those in a dump that msprobe wrote, or a folder of cases."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field, InstanceOf, NonNegativeInt, RootModel
from pydantic_core import from_json
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.dtypes import FLOAT4_E2M1, FLOAT8_E8M0, DType
from labkit.ascend.operator import Operator
from labkit.ascend.ops import make_call, operators
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.cases import first_accepted, layouts, read_case
from labkit.extras.kernels.diagnosis.diagnose import (
    Diagnosis,
    chip_or_hosts,
    diagnose_call,
    examine,
)
from labkit.files.documents import parse_json, read_head, read_text, validated
from labkit.files.limits import check_size
from labkit.files.loading import load
from labkit.files.tensors import read_dtype
from labkit.torch_defaults import standard_defaults

# msprobe writes {} for a torch dtype, unless its keyword is dtype or output_dtype.
UNRECORDED = object()
_Kind = TypeVar("_Kind")
_NZ = (
    "msprobe saves no weight in NZ layout. Serve with VLLM_ASCEND_ENABLE_NZ=0 and dump again; "
    "W8A8 experts, and weights on 310P, stay NZ even then."
)
_OUTPUT_DTYPES = ("dtype", "dst_type", "dst_dtype", "output_dtype")


class _Record(BaseModel):
    model_config = ConfigDict(strict=True)


class DumpedCall(_Record):
    """One call. `Dump.value` checks each of its records as it reads it."""

    input_args: list[Any] | None = None
    input_kwargs: dict[str, Any] = {}
    output: list[Any] = []


class _Tensor(_Record):
    dtype: str
    shape: list[NonNegativeInt]
    data_name: str | None = None
    peak: Any = Field(None, alias="Max")


class _Value(_Record, Generic[_Kind]):
    value: _Kind


class _Numbers(RootModel[list[InstanceOf[int]]]):
    """An argument that is a list holds tensors, or else whole numbers or flags."""


# By a record's "type". An operator's own contract judges a value of any other.
_VALUES: dict[str, type[_Value[Any]]] = {
    "bool": _Value[bool],
    "int": _Value[int],
    "float": _Value[float],
    "str": _Value[str],
    "torch.dtype": _Value[str],
}


@dataclass(frozen=True)
class Dump:
    file: Path
    task: str
    entries: dict[str, Any]  # in the order of the calls
    cut_short: bool

    def entry(self, key: str) -> DumpedCall:
        return validated(DumpedCall, self.entries[key], "its entry")

    def sources(self, key: str) -> tuple[Path, ...]:
        """Return the files and folders that hold one call."""
        names = re.findall(r'"data_name": "([^"]+)"', json.dumps(self.entries[key]))
        files = [self._tensor_file(name) for name in names]
        return self.file, self.file.parent, *files, *(file.parent for file in files)

    def _tensor_file(self, data_name: str) -> Path:
        # dump_data_dir is a path on the machine that made the dump, so look beside the JSON.
        return self.file.parent / "dump_tensor_data" / Path(data_name).name

    def value(self, record: Any, key: str) -> Any:
        """Return an argument or output, from `key` of its entry, or refuse if it is not held."""
        if isinstance(record, list):
            return [self.value(item, f"{key}.{index}") for index, item in enumerate(record)]
        if not isinstance(record, dict):
            return record
        if "shape" in record or record.get("type") == "torch.Tensor":
            return self._tensor(validated(_Tensor, record, f"its {key}"))
        if "value" not in record:
            return UNRECORDED
        kind = str(record.get("type"))
        value = validated(_VALUES.get(kind, _Value[Any]), record, f"its {key}").value
        return _dtype(value) if kind == "torch.dtype" else value

    def argument(self, record: Any, key: str) -> Any:
        found = self.value(record, key)
        if isinstance(found, list) and not any(isinstance(item, torch.Tensor) for item in found):
            return validated(_Numbers, found, f"its {key}").root
        return found

    def outputs(self, entry: DumpedCall) -> list[Any]:
        """Return a call's results. An operator that returns a list has it as its only one."""
        found = self.value(entry.output, "output")
        return found[0] if len(found) == 1 and isinstance(found[0], list) else found

    def _tensor(self, record: _Tensor) -> Any:
        what = f"a {record.dtype} {record.shape} tensor"
        if 0 in record.shape:  # it has no memory, so msprobe writes no file
            check_size([size or 1 for size in record.shape], 8, what)  # or its strides overflow
            return torch.empty(record.shape, dtype=read_dtype(record.dtype))
        if not record.data_name:
            if self.task == "statistics":
                raise LabError('the dump holds statistics only. Dump again with task "tensor".')
            raise LabError(f"{what} is missing: {_NZ}")
        file = self._tensor_file(record.data_name)
        if os.path.isfile(file):
            return load(file)
        # An NZ tensor is given a file name too, but no statistics.
        cause = f"Otherwise, {_NZ}" if record.peak is None else ""
        raise LabError(
            f"{what} is missing: there is no {file.name}. Copy the whole dump, if this is a "
            f"part. {cause}".strip()
        )


def _dtype(text: str) -> torch.dtype | int | None:
    """msprobe writes str() of whatever was passed, and torch_npu's own dtypes are numbers."""
    if text == "None":
        return None
    return int(text) if re.fullmatch(r"\d{1,9}", text) else read_dtype(text)


def npu_operator(key: str) -> str | None:
    """Name the operator of a key such as NPU.npu_quant_matmul.0.forward, unless it is torch's."""
    kind, _, rest = key.partition(".")
    name = re.sub(r"\.\d+\.(forward|backward)$", "", rest)
    is_npu = kind in ("NPU", "MindSpeed") or (kind != "Module" and "npu_" in name)
    return name if is_npu else None


def find_dumps(path: Path) -> list[Path]:
    """Return every dump.json at or below a path, with steps and ranks in numeric order."""
    if path.is_file():
        return [path]
    patterns = ("dump.json", "*/dump.json", "*/*/dump.json", "*/*/*/dump.json")
    return sorted((file for pattern in patterns for file in path.glob(pattern)), key=_numeric_order)


def _numeric_order(file: Path) -> str:
    """The path with its numbers padded, so that step2 sorts before step10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), str(file))


def read_json_start(path: Path) -> tuple[dict[str, Any], bool]:
    """Return what a JSON file holds of its object, and whether the file was cut short."""
    text = read_text(path)
    try:
        return parse_json(text, path), False
    except LabError as refusal:
        try:
            document = from_json(text, allow_partial=True)
        except ValueError:
            raise refusal from None
        if not isinstance(document, dict):
            raise
        return document, True


def read_dump(file: Path) -> Dump:
    """Read a dump.json. One that was cut short by a crash gives what it has."""
    document, cut_short = read_json_start(file)
    entries = document.get("data", {})
    if not isinstance(entries, dict) or not document.keys() & {"task", "data"}:
        raise LabError(f"{file} is neither a labkit case nor an msprobe dump.json.")
    if cut_short and entries:
        entries.popitem()  # it may lack its end
    return Dump(file, str(document.get("task", "")), entries, cut_short)


@dataclass
class ReplayReport:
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
        """Say whether all calls match, or None if none departs but too little was tested."""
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
        """Return the verdict and each call's diagnosis as JSON."""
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
    """Say whether a path is a case's folder or its case.json."""
    return (path / "case.json").is_file() if path.is_dir() else b"labkit-case" in read_head(path)


@standard_defaults()
def replay_all(path: Path, chip: str | None) -> ReplayReport:
    """Diagnose every case directly below a path, and every dump at or below it."""
    target, report = chip_or_hosts(chip), ReplayReport()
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


def _replay_dump(dump: Dump, prefix: str, chip: Chip, report: ReplayReport) -> None:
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
