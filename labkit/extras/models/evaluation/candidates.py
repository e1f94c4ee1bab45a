"""Open the exports to be evaluated, and refuse early those that cannot be judged together."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.checkpoints.folder import Folder, read_folder
from labkit.extras.models.devices import backend_beside
from labkit.extras.models.evaluation.comparison import MOST_EXPORTS
from labkit.extras.models.evaluation.result import Given
from labkit.extras.models.evaluation.served_export import (
    Export,
    has_tokenizer,
    open_export,
    prompt_ids,
)
from labkit.extras.models.evaluation.source_check import check_shapes
from labkit.extras.models.loading import open_model
from labkit.extras.models.model import Model
from labkit.extras.models.texts import Entry, window_for, windows
from labkit.files.tensors import read_dtype

Place = str | os.PathLike[str]
Several = Sequence[Place] | Mapping[str, Place]


def read_folders(given: Place | Several) -> dict[str, Folder]:
    """Read each export's headers, and return them by a label that names no folder above it."""
    paths: list[Any]
    if isinstance(given, Mapping):
        paths = list(given.values())
    else:
        paths = list(given) if isinstance(given, list | tuple) else [given]
    if not 1 <= len(paths) <= MOST_EXPORTS:
        raise LabError(
            f"Got {len(paths):,} exports. Give 1 to {MOST_EXPORTS}, and compare more in groups."
        )
    folders = [read_folder(path) for path in paths]
    place, count = Counter(each.path.resolve() for each in folders).most_common(1)[0]
    if count > 1:
        raise LabError(f"{place} is given {count} times. Name each export once.")
    own_names = (Path(os.path.abspath(each.path)).name for each in folders)
    names = [_printable(str(name)) for name in (given if isinstance(given, Mapping) else own_names)]
    if not all(names):
        raise LabError('An export has an empty label. Name each, as in {"static": folder}.')
    while len(set(names)) < len(names):
        names = [f"{n} ({at})" if names.count(n) > 1 else n for at, n in enumerate(names, 1)]
    return dict(zip(names, folders, strict=True))


def open_all(
    folders: Sequence[Folder], given: Given, chip: str | None, dtype: Any, device: torch.device
) -> tuple[list[Export], Model | None]:
    """Open the exports, and the float model if there is one, which must all have the same shapes.

    An export has the tokenizer given, or else its own, or else the one that the float model got.
    """

    def opened(folder: Folder, tokenizer: Any) -> Export:
        runs_in = folder.dtype if dtype is None else read_dtype(dtype)
        backend = backend_beside(device, chip, folder.home_chip(runs_in))
        return open_export(folder, backend, runs_in, tokenizer, given.trust_remote_code)

    bare = [each for each in folders if given.tokenizer is None and not has_tokenizer(each)]
    if bare and given.against is None:
        raise LabError(
            f"{bare[0].path} has no tokenizer. Copy the float model's tokenizer files into it, "
            "or name that model with `against`."
        )
    # These come first, so that a refusal costs no download of the float model.
    found = {each.path: opened(each, given.tokenizer) for each in folders if each not in bare}
    _check_one_model(list(found.values()))
    if given.against is None:
        return list(found.values()), None
    tokenizer = next((each.model.tokenizer for each in found.values()), None)
    exact = open_model(given.against, tokenizer, trust_remote_code=given.trust_remote_code)
    found |= {each.path: opened(each, exact.tokenizer) for each in bare}
    exports = [found[each.path] for each in folders]
    _check_one_model(exports)
    check_shapes(exact, exports[0].model)
    return exports, exact


def common_tokens(
    exports: Sequence[Export], texts: Sequence[Entry], tokens: int, window: int | None, prompt: str
) -> tuple[list[Tensor], Tensor]:
    """Return the windows [1, T] and the prompt [1, T], which must be the same for every export."""
    cached = any(each.has_int8_cache for each in exports)
    longest = min(window_for(each.model, window, tokens, kv_cache=cached) for each in exports)

    def cut(model: Model) -> list[Tensor]:
        judged = windows(model, texts, tokens, longest, "evaluation", joined=cached)
        return [*judged, prompt_ids(model, prompt)]

    first = cut(exports[0].model)
    for other in exports[1:]:
        if list(map(Tensor.tolist, cut(other.model))) != list(map(Tensor.tolist, first)):
            raise LabError(
                f"{exports[0].folder.path} and {other.folder.path} make different tokens of this "
                "text, so their scores would not compare. Give both the float model's tokenizer "
                "files and chat template, or pass `tokenizer`."
            )
    return first[:-1], first[-1]


def _check_one_model(exports: Sequence[Export]) -> None:
    for other in exports[1:]:
        try:
            check_shapes(exports[0].model, other.model)
        except LabError:
            raise LabError(
                f"{exports[0].folder.path} and {other.folder.path} are exports of different "
                "models, since their layers differ in name or shape. Evaluate each alone."
            ) from None


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
