"""A case: one call, its golden and what was observed, as bare .bin files and a case.json."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from labkit.data.documents import dump_json, stamp
from labkit.data.readers.cases import GIVEN, VERSION, case_file, read_document, read_part
from labkit.data.writing import destination, is_unused, write_files
from labkit.diagnosis.calls import read_call, read_tensor, write_call, write_tensor
from labkit.diagnosis.causes import FAITHFUL
from labkit.diagnosis.trial import Trial, read_observed
from labkit.errors import LabError
from labkit.formats.packing import as_bytes
from labkit.ops.core.chips import chip_named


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
    for kind, tensors in outputs.items():
        store = partial(put, f"output/{kind}_")
        document[kind] = {k: write_tensor(k, v.contiguous(), store) for k, v in tensors.items()}
    files[folder / "case.json"] = dump_json(document).encode()
    write_files(files, is_ours=lambda _: False)  # a case is evidence, and is never replaced
    return folder


def read_case(path: Path, chip: str | None = None) -> Trial:
    """From a case's folder or its case.json, on its own chip unless another is named."""
    file = case_file(path)
    case, get = read_document(file), partial(read_part, file)
    call, target = read_call(case, get), chip_named(chip or case.chip)
    seen = {name: read_tensor(entry, get) for name, entry in case.observed.items()}
    call.verify(target)
    outputs = tuple(seen.get(name) for name in call.outputs)
    expected = FAITHFUL.compute(call, target)
    numbers = None if case.rows is None else _row_numbers(case.rows, expected["y"], file)
    return Trial(call, target, read_observed(call, outputs, expected), numbers)


def observed_origin(path: Path) -> str:
    """Where the case's observed output came from."""
    return read_document(path).observed_is


def _row_numbers(rows: list[int], y: Tensor, file: Path) -> Tensor:
    numbers = torch.tensor(rows)
    if y.dim() != 2 or len(numbers) != len(y) or not numbers.equal(numbers.unique()):
        raise LabError(
            f'"rows" in {file} must give each saved row its number, in ascending order. '
            "Correct it, or set it to null."
        )
    return numbers
