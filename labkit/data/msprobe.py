"""Read the operator calls in a dump that msprobe wrote."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from labkit.data.documents import read_text
from labkit.data.files import load
from labkit.data.tensors import read_dtype
from labkit.errors import LabError

# msprobe writes {} for a torch dtype, unless its keyword is dtype or output_dtype.
UNRECORDED = object()
_NZ = (
    "msprobe saves no weight in NZ layout. Serve with VLLM_ASCEND_ENABLE_NZ=0 and dump again; "
    "W8A8 experts, and weights on 310P, stay NZ even then."
)


@dataclass(frozen=True)
class Dump:
    file: Path
    task: str
    entries: dict[str, Any]  # in the order of the calls
    cut_short: bool

    def value(self, record: Any) -> Any:
        """An argument or output. Raises LabError where the dump does not hold it."""
        if isinstance(record, list):
            return [self.value(item) for item in record]
        if not isinstance(record, dict):
            return record
        if "shape" in record:
            return self._tensor(record)
        if "value" not in record:
            return UNRECORDED
        if record.get("type") == "torch.dtype":
            return _dtype(str(record["value"]))
        return record["value"]

    def outputs(self, entry: dict[str, Any]) -> list[Any]:
        """A call's results. An operator that returns a list has it as its only one."""
        found = self.value(entry.get("output", []))
        return found[0] if len(found) == 1 and isinstance(found[0], list) else found

    def _tensor(self, record: dict[str, Any]) -> Any:
        what = f"a {record.get('dtype')} {record['shape']} tensor"
        if 0 in record["shape"]:  # it has no memory, so msprobe writes no file
            return torch.empty(record["shape"], dtype=read_dtype(record["dtype"]))
        if not record.get("data_name"):
            if self.task == "statistics":
                raise LabError('the dump holds statistics only. Dump again with task "tensor".')
            raise LabError(f"{what} is missing: {_NZ}")
        # dump_data_dir is a path on the machine that made the dump, so look beside the JSON.
        file = self.file.parent / "dump_tensor_data" / Path(record["data_name"]).name
        if file.is_file():
            return load(file)
        # An NZ tensor is given a file name too, but no statistics.
        cause = f"Otherwise, {_NZ}" if record.get("Max") is None else ""
        raise LabError(
            f"{what} is missing: there is no {file.name}. Copy the whole dump, if this is a "
            f"part. {cause}".strip()
        )


def _dtype(text: str) -> torch.dtype | int | None:
    """msprobe writes str() of whatever was passed, and torch_npu's own dtypes are numbers."""
    if text == "None":
        return None
    return int(text) if text.isdecimal() else read_dtype(text)


def npu_operator(key: str) -> str | None:
    """The operator of an entry such as NPU.npu_quant_matmul.0.forward, unless it is torch's own."""
    kind, _, rest = key.partition(".")
    name = re.sub(r"\.\d+\.(forward|backward)$", "", rest)
    is_npu = kind in ("NPU", "MindSpeed") or (kind != "Module" and "npu_" in name)
    return name if is_npu else None


def find_dumps(path: Path) -> list[Path]:
    """Every dump.json at or below a path, steps and ranks in numeric order."""
    if path.is_file():
        return [path]
    patterns = ("dump.json", "*/dump.json", "*/*/dump.json", "*/*/*/dump.json")
    return sorted((file for pattern in patterns for file in path.glob(pattern)), key=_numeric_order)


def _numeric_order(file: Path) -> str:
    """The path with its numbers padded, so that step2 sorts before step10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), str(file))


def read_dump(file: Path) -> Dump:
    """Entry by entry, so that a file cut short by a crash gives what it has."""
    text = read_text(file)
    task = re.search(r'"task"\s*:\s*"(\w+)"', text)
    start = re.search(r'"data"\s*:\s*\{', text)
    if start is None and task is None:
        raise LabError(f"{file} is neither a labkit case nor an msprobe dump.json.")
    entries, decoder = {}, json.JSONDecoder()
    position = start.end() if start else len(text)
    key = re.compile(r'\s*,?\s*"([^"]*)"\s*:\s*')
    while found := key.match(text, position):
        try:
            entries[found[1]], position = decoder.raw_decode(text, found.end())
        except (ValueError, RecursionError):
            break
    closed = text[position:].lstrip().startswith("}")
    return Dump(file, task[1] if task else "", entries, cut_short=not closed)
