"""An operator call in files: how it is stored, and how it gets back the strides that files lose.

A case is one call, its golden and what was observed, as bare .bin files and a case.json.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, chip_named
from labkit.ascend.cube import stride_order
from labkit.ascend.formats.packing import as_bytes
from labkit.ascend.formats.records import dtype_name
from labkit.ascend.layouts import ND, format_of, tagged
from labkit.ascend.operator import Operator, is_tensor_list, map_argument
from labkit.ascend.ops import make_call
from labkit.errors import LabError, NotModelledError
from labkit.extras.kernels.diagnosis.causes import FAITHFUL
from labkit.extras.kernels.diagnosis.trial import Trial, read_observed
from labkit.files.digits import Digits, digits_of, with_digits
from labkit.files.documents import dump_json, stamp
from labkit.files.readers.cases import (
    GIVEN,
    VERSION,
    Argument,
    Case,
    StoredCall,
    case_file,
    read_document,
    read_part,
)
from labkit.files.tensors import read_dtype
from labkit.files.writing import destination, is_unused, write_files
from labkit.torch_defaults import standard_defaults

# A right kernel writes the very bytes that a trace holds, so only the file's time tells them apart.
_TRACED_AT = 946_684_800  # the start of 2000
Put = Callable[[str, Tensor], str]  # stores a contiguous tensor, and says where
Get = Callable[[str, torch.dtype, list[int]], Tensor]


def write_case(folder: Path, trial: Trial, causes: list[str], observed_is: str = GIVEN) -> Path:
    """Write a trial and the model's golden into a new folder, and return that folder."""
    folder = destination(folder)
    if not is_unused(folder):
        raise LabError(f"{folder} already exists and is not an empty folder. Choose a new name.")
    files: dict[Path, bytes] = {}

    def put(prefix: str, name: str, tensor: Tensor) -> str:
        files[folder / f"{prefix}{name}.bin"] = as_bytes(tensor).numpy().tobytes()
        return f"{prefix}{name}.bin"

    outputs = {"golden": FAITHFUL.compute(trial.call, trial.chip), "observed": trial.observed}
    rows = None if trial.rows is None else trial.rows.tolist()
    document = stamp("case", VERSION) | write_call(trial.call, partial(put, "input/"))
    document |= {"chip": trial.chip.name, "golden_is": "modelled", "rows": rows, "causes": causes}
    document["observed_is"] = observed_is
    document["printed"] = dict(trial.printed)
    for kind, tensors in outputs.items():
        store = partial(put, f"output/{kind}_")
        document[kind] = {k: write_tensor(k, v.contiguous(), store) for k, v in tensors.items()}
    files[folder / "case.json"] = dump_json(document).encode()
    write_files(files, like=trial.sources)  # with no seal: a case is evidence, never replaced
    if _is_trace(observed_is, trial.chip.name):
        for file in folder.glob("output/*.bin"):
            with suppress(OSError):  # some disks keep no times
                os.utime(file, (_TRACED_AT, _TRACED_AT))
    return folder


@standard_defaults()
def read_case(path: Path, chip: str | None = None) -> Trial:
    """Read a case's folder or its case.json, for its own chip unless another is named."""
    file = case_file(path)
    case, get = read_document(file), partial(read_part, file)
    call, target = read_call(case, get), chip_named(chip or case.chip)
    seen = {name: read_tensor(entry, get) for name, entry in case.observed.items()}
    replaced = _replaced_outputs(case, file)
    # What is left of a trace beside the user's outputs is the model's, and would mislead.
    seen = {name: seen[name] for name in replaced or seen}
    is_own = _is_trace(case.observed_is, case.chip) and not replaced
    call.verify(target)
    outputs = tuple(seen.get(name) for name in call.outputs)
    expected = FAITHFUL.compute(call, target)
    numbers = None if case.rows is None else _row_numbers(case.rows, expected["y"], file)
    return Trial(
        call,
        target,
        read_observed(call, outputs, expected),
        numbers,
        printed={name: Digits(*digits) for name, digits in case.printed.items()},
        observed_is=observed_origin(file),
        is_test=not is_own or target.family != chip_named(case.chip).family,
        sources=(file, file.parent, *file.parent.glob("*put"), *file.parent.glob("*put/*.bin")),
    )


def observed_origin(path: Path) -> str:
    """Say where the case's observed output came from."""
    case = read_document(path)
    if _replaced_outputs(case, case_file(path)):
        return "a file that replaced the traced one"
    return case.observed_is


def _is_trace(observed_is: str, chip: str) -> bool:
    return observed_is == f"modelled on a virtual Ascend {chip}"


def _replaced_outputs(case: Case, file: Path) -> list[str]:
    """Return the observed outputs of a traced case that were written again since."""
    if not _is_trace(case.observed_is, case.chip):
        return []
    replaced = []
    for name in filter(case.golden.__contains__, case.observed):
        entries = case.observed[name], case.golden[name]
        parts = (read_tensor(entry, partial(read_part, file)) for entry in entries)
        is_changed = not torch.equal(*map(as_bytes, parts))
        observed_at, golden_at = ((file.parent / e.tensor).stat().st_mtime for e in entries)
        if is_changed or observed_at != golden_at == _TRACED_AT:
            replaced.append(name)
    return replaced


def _row_numbers(rows: list[int], y: Tensor, file: Path) -> Tensor:
    numbers = torch.tensor(rows)
    if y.dim() != 2 or len(numbers) != len(y) or not numbers.equal(numbers.unique()):
        raise LabError(
            f'"rows" in {file} must give each saved row its number, in ascending order. '
            "Correct it, or set it to null."
        )
    return numbers


def write_tensor(name: str, tensor: Tensor, put: Put) -> dict[str, Any]:
    """Store a tensor with `put`, and return its entry for the JSON.

    It is stored in memory order, since operators tell a transposed view by its strides.
    """
    order = list(range(tensor.dim())) if tensor.is_contiguous() else stride_order(tensor)
    stored = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    entry = {
        "tensor": put(name, stored),
        "dtype": dtype_name(tensor.dtype),
        "shape": list(stored.shape),
        "permute": [order.index(axis) for axis in range(tensor.dim())],
    }
    return entry if format_of(tensor) == ND else entry | {"acl_format": format_of(tensor)}


def read_tensor(entry: Argument, get: Get) -> Tensor:
    """Fetch a stored tensor with `get`, and give it back its strides and memory format."""
    tensor = get(str(entry.tensor), read_dtype(entry.dtype), entry.shape)
    if entry.acl_format is not None:
        tensor = tagged(tensor.clone(), entry.acl_format)  # a file's tensors share storage
    return tensor.permute(entry.permute)


def write_call(call: Operator, put: Put) -> dict[str, Any]:
    """Store a call's tensors with `put`, and return the call as JSON."""

    def write(name: str, value: Any) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return write_tensor(name, value, put)
        if is_tensor_list(value):
            return {"list": [write(f"{name}.{index}", item) for index, item in enumerate(value)]}
        return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else {"value": value}

    arguments = {name: write(name, value) for name, value in call.arguments().items()}
    return {"operator": call.name, "arguments": arguments}


def read_call(stored: StoredCall, get: Get) -> Operator:
    """Rebuild a stored call, fetching its tensors with `get`."""

    def read(entry: Argument) -> Any:
        if entry.tensor is not None:
            return read_tensor(entry, get)
        if entry.items is not None:
            return [read(item) for item in entry.items]
        return entry.value if entry.dtype is None else read_dtype(entry.dtype)

    arguments = {name: read(entry) for name, entry in stored.arguments.items()}
    if "self" in arguments:  # the name of `input` in versions 1 and 2
        arguments["input"] = arguments.pop("self")
    return make_call(stored.operator, (), arguments)


def layouts(call: Operator) -> Iterator[Operator]:
    """Yield the call as saved, then with its weight as a transposed view, then its scale too.

    Shapes and values stay. Strides decide along which axis four-bit codes are packed, and only
    one of the two axes gives the K of the activations.
    """
    yield call
    if call.roles.weight is None:
        return
    call = _with_view(call, call.roles.weight, -2)
    yield call
    for scale in call.roles.scales[:1]:
        yield _with_view(call, scale, -2)
        yield _with_view(call, scale, -3)  # MX scales are [K / 64, N, 2]


def first_accepted(calls: Iterable[Operator], chip: Chip) -> Operator:
    """Return the first of these readings of one call that the chip takes."""
    errors = []
    for call in calls:
        try:
            call.verify(chip)
        except LabError as error:
            errors.append(error)
        else:
            return call
    raise next((error for error in errors if isinstance(error, NotModelledError)), errors[0])


def _with_view(call: Operator, name: str, axis: int) -> Operator:
    return replace(call, **{name: map_argument(partial(_view, axis=axis), getattr(call, name))})


def _view(tensor: Tensor, axis: int) -> Tensor:
    if tensor.dim() < -axis:
        return tensor
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # torch cannot copy FP4
    stored = bits.transpose(axis, axis + 1).clone(memory_format=torch.contiguous_format)
    return with_digits(stored.view(tensor.dtype).transpose(axis, axis + 1), digits_of(tensor))
