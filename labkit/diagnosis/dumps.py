"""Replay each quantized operator of an msprobe dump from its dumped inputs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from labkit.data.documents import read_head, well_formed
from labkit.data.msprobe import UNRECORDED, Dump, find_dumps, read_dump
from labkit.diagnosis.diagnose import Diagnosis, diagnose_call
from labkit.errors import LabError
from labkit.ops import make_call, operators
from labkit.ops.core.chips import Chip


@dataclass
class DumpReport:
    replayed: dict[str, Diagnosis] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    notes: list[str] = field(default_factory=list)

    @property
    def first_departure(self) -> str | None:
        return next((name for name, result in self.replayed.items() if not result.matches), None)

    def __str__(self) -> str:
        lines = [f"{'matches' if d.matches else 'DEPARTS'}  {k}" for k, d in self.replayed.items()]
        lines += [f"not replayed  {name}: {reason}" for name, reason in self.skipped.items()]
        if first := self.first_departure:
            lines += [f"First to depart: {first}", repr(self.replayed[first])]
        return "\n".join(lines + self.notes)

    def to_dict(self) -> dict[str, Any]:
        first = self.first_departure
        return {
            "matches": first is None if self.replayed else None,
            "first_departure": first,
            "causes": self.replayed[first].causes if first else [],
            "replayed": [{"name": name} | d.to_dict() for name, d in self.replayed.items()],
            "skipped": [{"name": name, "reason": why} for name, why in self.skipped.items()],
            "notes": self.notes,
        }


def is_case(path: Path) -> bool:
    return (path / "case.json").is_file() if path.is_dir() else b"labkit-case" in read_head(path)


def replay_dumps(path: Path, chip: Chip) -> DumpReport:
    files, report = find_dumps(path), DumpReport()
    if not files:
        raise LabError(f"{path} holds no case.json and no msprobe dump.json. Name one of those.")
    for file in files:
        dump = read_dump(file)
        prefix = f"{file.parent.relative_to(path)}/" if len(files) > 1 else ""
        for key, entry in dump.entries.items():
            kind, _, rest = key.partition(".")
            name = rest.partition(".")[0]
            if kind == "Module" or not key.endswith("forward") or "quant" not in name:
                continue
            try:
                result = _replay(dump, name, entry, chip)
            except LabError as error:
                report.skipped[prefix + key] = str(error)
                continue
            # Only the first departure keeps its tensors, so memory does not grow with the dump.
            keep = not result.matches and report.first_departure is None
            report.replayed[prefix + key] = result if keep else result.without_tensors()
        if dump.cut_short:
            report.notes.append(f"{file} is cut short after {len(dump.entries)} entries.")
        if dump.task == "statistics":
            report.notes.append(f'{file} holds statistics only. Dump again with task "tensor".')
    if not report.replayed and not report.skipped:
        report.notes.append("No quantized operator is in the dump; that takes level L1 or mix.")
    return report


def _replay(dump: Dump, name: str, entry: dict[str, Any], chip: Chip) -> Diagnosis:
    if name not in operators():
        raise LabError(f"{name} is not modelled.")
    with well_formed("Its entry"):
        if "output" not in entry:
            raise LabError("the dump has no output for it; the run may have stopped there.")
        outputs = dump.value(entry["output"])
        named = dict(
            zip(operators()[name].signature().parameters, entry["input_args"], strict=False)
        )
        records = named | entry.get("input_kwargs", {})
        arguments = {key: dump.value(record) for key, record in records.items()}
    if name == "_npu_quantize_per_tensor":
        raise LabError(
            "it writes its result into an argument, which msprobe saves before the call."
        )
    for key in [key for key, value in arguments.items() if value is UNRECORDED]:
        if key not in ("dtype", "dst_type", "dst_dtype", "output_dtype") or not outputs:
            raise LabError(f"msprobe did not record its argument {key}.")
        # The output's dtype tells which was asked for.
        packs = outputs[0].dtype == torch.int32 and key == "dst_type"
        arguments[key] = torch.quint4x2 if packs else outputs[0].dtype
    return diagnose_call(make_call(name, (), arguments), chip, tuple(outputs))
