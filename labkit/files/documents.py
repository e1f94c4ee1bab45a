"""Text, JSON and YAML as people save them, and the documents that labkit stores."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from labkit.errors import LabError

if TYPE_CHECKING:
    from pydantic import BaseModel
    from yaml import Node

Shape = TypeVar("Shape", bound="BaseModel")
MAX_TEXT_BYTES = 2**29
MAX_YAML_BYTES = 2**22
# Unicode, and what Chinese and Western Windows write. Big5 and Shift-JIS would claim GBK's texts.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "cp1252"),
)
_LFS_POINTER = b"version https://git-lfs"


def existing(path: str | os.PathLike[str]) -> Path:
    """Return the path with ~ expanded, or refuse it if it is neither a file nor a folder."""
    if not isinstance(path, str | os.PathLike) or not str(path).strip():
        raise LabError(f"Expected a path, but got {path!r}.")
    try:
        found = Path(path).expanduser()
        if found.is_file() or found.is_dir():
            return found
    except (OSError, ValueError, RuntimeError) as error:
        raise LabError(f"Cannot use the path {str(path)[:200]!r}: {error}.") from None
    raise LabError(f"There is no file or folder {found}. The working folder is {Path.cwd()}.")


def read_head(path: Path, size: int = 2**16) -> bytes:
    """Return the start of a file, which must be readable, not empty and no Git LFS pointer."""
    try:
        with existing(path).open("rb") as file:
            head = file.read(size)
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}.") from None
    if not head:
        raise LabError(f"{path} is empty. Copy or save it again.")
    if head.startswith(_LFS_POINTER):
        raise LabError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` there.")
    return head


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file in the encoding that it was saved in. Every kind of line end comes out as \\n."""
    import chardet  # late, so that --help is instant

    read_head(path)
    size = path.stat().st_size
    if size > MAX_TEXT_BYTES:
        raise LabError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text. "
            "Split it, or save tensors as .npy or safetensors."
        )
    found = chardet.detect(path.read_bytes(), max_bytes=size, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise LabError(f"{path} is not text in any known encoding. Save it as UTF-8.")
    try:
        with path.open(encoding=found["encoding"]) as file:
            yield file
    except UnicodeDecodeError as error:
        raise LabError(
            f"{path} holds a broken character ({error.reason} in {found['encoding']}), as if it "
            "was cut short. Copy it again, or save it as UTF-8."
        ) from None


def read_text(path: Path) -> str:
    """Return a file's text, in whichever encoding it was saved."""
    with open_text(path) as file:
        return file.read()


def parse_json(text: str, source: object) -> dict[str, Any]:
    """Return the JSON object in a text. An error names `source`."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LabError(f"{source} is not valid JSON, or was cut short: {error}.") from None
    if not isinstance(document, dict):
        raise LabError(f"{source} must hold a JSON object, but holds a {type(document).__name__}.")
    return document


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file."""
    return parse_json(read_text(path), path)


def read_yaml(path: Path) -> Any:
    """Return the plain values of a YAML file, whose size is limited with its aliases expanded."""
    import yaml  # late, so that --help is instant

    too_large = f"{path} is over the limit of {MAX_YAML_BYTES >> 20} MiB for YAML"
    if len(read_head(path, MAX_YAML_BYTES + 1)) > MAX_YAML_BYTES:
        raise LabError(f"{too_large}. Shorten it.")
    text = read_text(path)
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        if _expanded_size(root) <= MAX_YAML_BYTES:
            return loader.construct_document(root)
    except RecursionError:
        raise LabError(f"{path} is nested too deeply, or holds itself. Flatten it.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise LabError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except (LookupError, AttributeError, TypeError):  # PyYAML trusts a tag, as in "!!bool x"
        raise LabError(f"{path} has a value that does not fit its !!tag. Remove the tag.") from None
    raise LabError(f"{too_large}, once its aliases (*name) are expanded. Use fewer of them.")


def _expanded_size(root: "Node") -> int:
    """Count the characters that a YAML node would have without aliases, visiting each once."""

    @cache
    def size(item: Any) -> int:
        if isinstance(item, tuple):  # a key and its value
            return sum(map(size, item))
        if isinstance(item.value, str):
            return 1 + len(item.value)
        return 1 + sum(map(size, item.value))

    return size(root)


def dump_json(document: Any) -> str:
    """Return strict JSON, in which inf and NaN are the strings "inf", "-inf" and "nan"."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    text = json.dumps(plain(document), indent=1, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace").decode()  # for file names that are not UTF-8


def stamp(kind: str, version: int) -> dict[str, Any]:
    """Return the keys that open every file that labkit stores."""
    return {"format": f"labkit-{kind}", "format_version": version}


def stamped_kind(path: Path) -> str | None:
    """Return the kind that a JSON file's `stamp` names, or None if there is no such file."""
    with suppress(LabError):
        if found := re.match(rb'\{\s*"format": "labkit-(\w+)"', read_head(path)):
            return found[1].decode()
    return None


def check_stamp(document: dict[str, Any], kind: str, version: int, source: object) -> None:
    """Refuse a document of another kind, or of a version later than `version`."""
    if document.get("format") != f"labkit-{kind}":
        raise LabError(f"{source} is not a labkit {kind}.")
    if document.get("format_version") not in range(1, version + 1):
        raise LabError(
            f"{source} has format version {document.get('format_version')!r}, and this labkit "
            f"reads the numbers 1 to {version}. Upgrade labkit, or correct format_version."
        )


def read_stored(
    source: Path | dict[str, Any], shape: type[Shape], kind: str, version: int, name: object = ""
) -> Shape:
    """Check and return a stored document, from its file or its JSON object."""
    document = read_json(source) if isinstance(source, Path) else source
    name = name or (source if isinstance(source, Path) else f"The {kind}")
    check_stamp(document, kind, version, name)
    return validated(shape, document, name)


def validated(shape: type[Shape], document: Any, source: object) -> Shape:
    """Return the document as a pydantic model, or refuse it by its first fault."""
    from pydantic import ValidationError  # late, so that --help is instant

    try:
        return shape.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "its top level"
        raise LabError(
            f"{source} has a fault at {key}: {first['msg']}. Correct it, or write the file again."
        ) from None
