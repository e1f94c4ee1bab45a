"""Say where a file is, from another file's folder, without giving away the names of folders."""

import hashlib
import os
from pathlib import Path

from labkit.errors import LabError


def place_of(path: Path, folder: Path) -> str:
    """Return the path from `folder`, with the name of each folder on the way as a short hash."""
    *folders, name = Path(os.path.relpath(path.resolve(), folder.resolve())).parts or ["."]
    return "/".join([*map(_hashed, folders), name])


def find_place(place: str, folder: Path) -> Path:
    """Return the path that a place, or a plain path, stands for. It need not exist."""
    path = folder
    for part in Path(place).parts:
        names = os.listdir(path) if part.startswith("#") and _can_list(path) else []
        path /= next((name for name in names if _hashed(name) == part), part)
    try:
        path.resolve()
    except (ValueError, RuntimeError) as error:  # a character that no path has, or a loop of links
        raise LabError(
            f"The stored path {place[:200]!a} cannot be followed: {error}. Correct it, or write "
            "the file again."
        ) from None
    return path


def _hashed(name: str) -> str:
    return name if name == ".." else "#" + hashlib.sha256(os.fsencode(name)).hexdigest()[:8]


def _can_list(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.R_OK)
