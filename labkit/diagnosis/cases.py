"""A case: one call, its golden and what was observed, as bare .bin files and a case.json."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from labkit.data.documents import dump_json, read_json, stamp, stored, write_file
from labkit.data.readers.cases import VERSION, case_file, read_part
from labkit.diagnosis.calls import read_call, read_tensor, write_call, write_tensor
from labkit.diagnosis.causes import FAITHFUL
from labkit.diagnosis.trial import Trial, read_observed
from labkit.errors import LabError
from labkit.formats.packing import as_bytes
from labkit.ops.core.chips import chip_named

_GIVEN = "the case's"


def write_case(folder: Path, trial: Trial, causes: list[str], observed_is: str = _GIVEN) -> Path:
    folder = folder.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LabError(f"{folder} already exists and is not an empty folder. Choose a new name.")

    def put(prefix: str, name: str, tensor: Tensor) -> str:
        write_file(folder / f"{prefix}{name}.bin", as_bytes(tensor).numpy().tobytes())
        return f"{prefix}{name}.bin"

    outputs = {"golden": FAITHFUL.compute(trial.call, trial.chip), "observed": trial.observed}
    rows = None if trial.rows is None else trial.rows.tolist()
    document = stamp("case", VERSION) | write_call(trial.call, partial(put, "input/"))
    document |= {"chip": trial.chip.name, "golden_is": "modelled", "rows": rows, "causes": causes}
    document["observed_is"] = observed_is
    for kind, tensors in outputs.items():
        store = partial(put, f"output/{kind}_")
        document[kind] = {k: write_tensor(k, v.contiguous(), store) for k, v in tensors.items()}
    write_file(folder / "case.json", dump_json(document).encode())
    return folder


def read_case(path: Path, chip: str | None = None) -> Trial:
    """From a case's folder or its case.json, on its own chip unless another is named."""
    file = case_file(path)
    get = partial(read_part, file)
    document = read_json(file)
    with stored(document, "case", VERSION, file):
        call, target = read_call(document, get), chip_named(chip or document["chip"])
        seen = {name: read_tensor(entry, get) for name, entry in document["observed"].items()}
        rows = document.get("rows")
    call.verify(target)
    outputs = tuple(seen.get(name) for name in call.outputs)
    expected = FAITHFUL.compute(call, target)
    numbers = None if rows is None else _row_numbers(rows, expected["y"], file)
    return Trial(call, target, read_observed(call, outputs, expected), numbers)


def observed_origin(path: Path) -> str:
    """Where the case's observed output came from."""
    return str(read_json(case_file(path)).get("observed_is", _GIVEN))


def _row_numbers(rows: object, y: Tensor, file: Path) -> Tensor:
    whole = isinstance(rows, list) and all(type(n) is int and 0 <= n < 2**40 for n in rows)
    numbers = torch.tensor(rows if whole else [])
    if y.dim() != 2 or len(numbers) != len(y) or not numbers.equal(numbers.unique()):
        raise LabError(
            f'"rows" in {file} must give each saved row its number, in ascending order. '
            "Correct it, or set it to null."
        )
    return numbers
