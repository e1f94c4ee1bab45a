"""Read the operator calls in a dump that msprobe wrote."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field, InstanceOf, NonNegativeInt, RootModel

from labkit.errors import LabError
from labkit.files.documents import read_json_start, validated
from labkit.files.limits import check_size
from labkit.files.loading import load
from labkit.files.tensors import read_dtype

# msprobe writes {} for a torch dtype, unless its keyword is dtype or output_dtype.
UNRECORDED = object()
_Kind = TypeVar("_Kind")
_NZ = (
    "msprobe saves no weight in NZ layout. Serve with VLLM_ASCEND_ENABLE_NZ=0 and dump again; "
    "W8A8 experts, and weights on 310P, stay NZ even then."
)


class _Record(BaseModel):
    model_config = ConfigDict(strict=True)


class Entry(_Record):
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

    def entry(self, key: str) -> Entry:
        return validated(Entry, self.entries[key], "its entry")

    def sources(self, key: str) -> tuple[Path, ...]:
        """Return the files and folders that hold one call."""
        names = re.findall(r'"data_name": "([^"]+)"', json.dumps(self.entries[key]))
        files = [self._tensor_file(name) for name in names]
        return self.file, self.file.parent, *files, *(file.parent for file in files)

    def _tensor_file(self, data_name: str) -> Path:
        # dump_data_dir is a path on the machine that made the dump, so look beside the JSON.
        return self.file.parent / "dump_tensor_data" / Path(data_name).name

    def value(self, record: Any, key: str) -> Any:
        """An argument or output, from `key` of its entry. Raises LabError if it is not held."""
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

    def outputs(self, entry: Entry) -> list[Any]:
        """A call's results. An operator that returns a list has it as its only one."""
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
    """Read a dump.json. One that was cut short by a crash gives what it has."""
    document, cut_short = read_json_start(file)
    entries = document.get("data", {})
    if not isinstance(entries, dict) or not document.keys() & {"task", "data"}:
        raise LabError(f"{file} is neither a labkit case nor an msprobe dump.json.")
    if cut_short and entries:
        entries.popitem()  # it may lack its end
    return Dump(file, str(document.get("task", "")), entries, cut_short)
