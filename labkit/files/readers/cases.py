"""How cases and captures store an operator call, and a reader for a case's tensors."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, NonNegativeInt, model_validator
from torch import Tensor

from labkit.errors import LabError
from labkit.files.digits import with_digits
from labkit.files.documents import read_stored
from labkit.files.readers import Shelf
from labkit.files.readers.binary import read_bytes
from labkit.files.tensors import read_dtype

# Version 1 has no lists of tensors, memory formats or "observed_is". Versions 1 and 2 have no
# "printed", and call some first arguments "self".
VERSION = 3
GIVEN = "the case's"
_Count = Annotated[int, Field(strict=True, ge=0, le=300)]


class Argument(BaseModel):
    """A tensor, a list of them, a torch dtype, or any other value."""

    tensor: str | None = None  # its file or key
    dtype: str | None = None
    shape: list[NonNegativeInt] = []  # as stored
    permute: list[int] = []
    acl_format: int | None = None
    items: list["StoredTensor"] | None = Field(None, validation_alias="list")
    value: Any = None

    @model_validator(mode="after")
    def _is_whole(self) -> "Argument":
        given = self.model_fields_set
        if self.tensor is None:
            if self.dtype is None and self.items is None and "value" not in given:
                raise ValueError("it needs tensor, list, dtype or value")
        elif self.dtype is None or "shape" not in given:
            raise ValueError("a tensor needs its dtype and shape")
        elif sorted(self.permute) != list(range(len(self.shape))):
            raise ValueError(f"permute must name each of the {len(self.shape)} axes once")
        return self


class StoredTensor(Argument):
    tensor: str
    dtype: str


class StoredCall(BaseModel):
    operator: str
    arguments: dict[str, Argument]


class Case(StoredCall):
    chip: str
    golden: dict[str, StoredTensor] = {}
    observed: dict[str, StoredTensor]
    observed_is: str = GIVEN
    printed: dict[str, tuple[_Count | None, _Count]] = {}  # each print's decimals and digits
    rows: list[Annotated[int, Field(strict=True, ge=0, lt=2**40)]] | None = None


def case_file(path: Path) -> Path:
    """Return the case.json of a case's folder, or the path itself if it is a file."""
    return path / "case.json" if path.is_dir() else path


def recognises(path: Path) -> bool:
    """Say whether a path is a case's folder or its case.json."""
    return case_file(path).name == "case.json" and case_file(path).is_file()


def read_part(file: Path, name: str, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """Read one .bin of the case that `file` describes. It must lie in the case's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LabError(f"{file} names {name}, which is outside the case's folder.")
    return read_bytes(file.parent / name, 0, dtype, tuple(shape))


def read_document(path: Path) -> Case:
    """Read and check a case.json of any version."""
    return read_stored(case_file(path), Case, "case", VERSION)


def read(path: Path) -> Shelf:
    """Return the inputs by their argument's name, and outputs by names such as "observed.y"."""
    case = read_document(path)

    def load(name: str, entry: Argument) -> Tensor:
        tensor = read_part(case_file(path), str(entry.tensor), read_dtype(entry.dtype), entry.shape)
        return with_digits(tensor.permute(entry.permute), case.printed.get(name))

    entries = dict(case.arguments)
    for name, entry in case.arguments.items():
        entries |= {f"{name}.{index}": item for index, item in enumerate(entry.items or [])}
    for kind, outputs in (("golden", case.golden), ("observed", case.observed)):
        entries |= {f"{kind}.{name}": entry for name, entry in outputs.items()}
    return {name: partial(load, name, entry) for name, entry in entries.items() if entry.tensor}
