"""A case: one call, its golden and what was observed, as bare .bin files and a case.json."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from labkit.ascend.chips import chip_named
from labkit.ascend.formats.packing import as_bytes
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.calls import read_call, read_tensor, write_call, write_tensor
from labkit.extras.kernels.diagnosis.causes import FAITHFUL
from labkit.extras.kernels.diagnosis.trial import Trial, read_observed
from labkit.files.digits import Digits
from labkit.files.documents import dump_json, stamp
from labkit.files.readers.cases import GIVEN, VERSION, Case, case_file, read_document, read_part
from labkit.files.writing import destination, is_unused, write_files
from labkit.torch_defaults import standard_defaults

# A right kernel writes the very bytes that a trace holds, so only the file's time tells them apart.
_TRACED_AT = 946_684_800  # the start of 2000


def write_case(folder: Path, trial: Trial, causes: list[str], observed_is: str = GIVEN) -> Path:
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
    """From a case's folder or its case.json, on its own chip unless another is named."""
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
