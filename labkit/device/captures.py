"""A capture: operator calls and what a back end returned, in one safetensors file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from labkit.data.documents import dump_json, parse_json, stamp, stored, write_file
from labkit.data.readers.safetensors import read_header
from labkit.diagnosis.calls import read_call, read_tensor, write_call, write_tensor
from labkit.ops.core.operator import Operator, Stages

VERSION = 2  # adds lists of tensors, and memory formats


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
    document = stamp("capture", VERSION) | vars(capture) | {"rows": rows}
    write_file(path, save(tensors, {"labkit": dump_json(document)}))


def read_capture(path: Path) -> Capture:
    entries, metadata = read_header(path)
    document = parse_json(metadata.get("labkit", "{}"), path)

    def get(name: str, *_: object) -> Tensor:
        return entries[name].load()

    with stored(document, "capture", VERSION, path):
        rows = []
        for row in document["rows"]:
            outputs = {name: read_tensor(entry, get) for name, entry in row["outputs"].items()}
            rows.append(
                Row(row["name"], read_call(row, get), row["status"], row["detail"], outputs)
            )
        return Capture(document["chip"], document["origin"], document["machine"], rows)
