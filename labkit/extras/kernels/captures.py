"""A capture: operator calls and what a back end returned, in one safetensors file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors.torch import save
from torch import Tensor

from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.calls import read_call, read_tensor, write_call, write_tensor
from labkit.files.calls import StoredCall, StoredTensor
from labkit.files.documents import dump_json, parse_json, read_stored, stamp
from labkit.files.readers.safetensors import read_header
from labkit.files.writing import SEAL, write_files

VERSION = 3  # 2 adds lists of tensors and memory formats; 3 has `input` for `self`, and a seal


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    call: Operator
    status: str  # "ran", "failed", "crashed" or "timed out"
    detail: str
    outputs: Stages


@dataclass(frozen=True, eq=False)
class Capture:
    chip: str
    origin: str  # says whether the outputs were measured or modelled
    machine: dict[str, Any]  # versions, and the variables that change arithmetic
    rows: list[Row]


class _StoredRow(StoredCall):
    name: str
    status: str
    detail: str
    outputs: dict[str, StoredTensor]


class _StoredCapture(BaseModel):
    chip: str
    origin: str
    machine: dict[str, Any]
    rows: list[_StoredRow]


def write_capture(path: Path, capture: Capture) -> None:
    tensors: Stages = {}

    def put(prefix: str, name: str, tensor: Tensor) -> str:
        tensors[prefix + name] = tensor
        return prefix + name

    rows = []
    for number, row in enumerate(capture.rows):
        store = partial(put, f"{number}.output.")
        rows.append(
            {"name": row.name, "status": row.status, "detail": row.detail}
            | write_call(row.call, partial(put, f"{number}.input."))
            | {"outputs": {name: write_tensor(name, t, store) for name, t in row.outputs.items()}}
        )
    document = stamp("capture", VERSION) | vars(capture) | {"rows": rows, "seal": SEAL}
    data = save(tensors, {"labkit": dump_json(document)})
    write_files({path: data})


def read_capture(path: Path) -> Capture:
    entries, metadata = read_header(path)
    document = parse_json(metadata.get("labkit", "{}"), path)
    stored = read_stored(document, _StoredCapture, "capture", VERSION, path)

    def get(name: str, _: torch.dtype, shape: list[int]) -> Tensor:
        if name not in entries or list(entries[name].shape) != shape:
            raise LabError(f"{path} lacks its tensor {name} of shape {shape}. Copy it again.")
        return entries[name].load()

    rows = []
    for row in stored.rows:
        outputs = {name: read_tensor(entry, get) for name, entry in row.outputs.items()}
        rows.append(Row(row.name, read_call(row, get), row.status, row.detail, outputs))
    return Capture(stored.chip, stored.origin, stored.machine, rows)
