"""Tensors as torch, NumPy, Python, JSON and AscendC's DumpTensor print them."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.files.digits import digits_in, with_digits
from labkit.files.documents import read_text
from labkit.files.readers import Shelf

MAX_RANK, MAX_PRINTS = 32, 100_000
_TRIED = 20  # a table may have brackets on every line, and each try reads the whole head
_TRUTHS = {"True": 1, "true": 1, "False": 0, "false": 0}
_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("bool", "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    )
}
_DTYPES |= {"float": torch.float32, "bf16": torch.bfloat16, "double": torch.float64}
# These print the values that their codes stand for.
_DTYPES |= dict.fromkeys(["qint8", "quint8", "qint32", "hifloat8", "float8_e8m0"], torch.float32)

_FIRST = r"(?:[-+]?(?:[\d.]{1,400}(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity|true|false|null|none)))"
_DUMP = r"DumpTensor: desc=(?P<desc>\d+)(?P<fields>[^\n\[]*)\s*(?P<note>shape is [^\n]*\s*)?"
_CALL = rf"\b(?P<call>tensor|array)\((?=\[|{_FIRST}[,)])"
# A label is followed by neither an index, as in x[0], nor the rest of a prompt, as in "In [3]:".
_LABEL = r"^(?:Out\[\d+\]: )?(?P<label>[^\n\[\](){},;#\"]{0,80})(?<!\w)(?!\[\d+\]:)"
_LIST = rf"{_LABEL}(?=\[[\[\s]{{0,4000}}{_FIRST}[\s,\]]|\[\[\[)"
_START = re.compile(f"{_DUMP}|{_CALL}|{_LIST}", re.MULTILINE)
_ARGUMENTS = re.compile(r"\s*(,([^()]|\([^()]*\)){0,2000})?\)")
_BRACKET, _ROW = re.compile(r"[\[\]]"), re.compile(r"\[[^\[\]]*\]")
_VALUE = re.compile(r"[^\s,\[\]]+")
_STRAY = re.compile(r"^[-+. \t,;\[\]]*\d[-+.\deE \t\r,;\[\]]*$", re.MULTILINE)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]"))


@dataclass(frozen=True)
class _Print:
    """Where one tensor's values are in the text, and what was printed around them."""

    name: str
    start: int
    end: int
    dtype: str = ""
    promised: int = 0  # how many values a header announced
    is_whole: bool = True


def recognises(head: bytes) -> bool:
    """Say whether a file that starts so holds a printed tensor."""
    # Every mark sought is ASCII, which is what UTF-16 and UTF-32 leave without their zeros.
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff").decode("latin-1")
    return any(_is_no_table(text, start) for start in islice(_START.finditer(text), _TRIED))


def _is_no_table(text: str, start: re.Match[str]) -> bool:
    """Whether a print stands by itself, and is not a table's cell, unit or comment."""
    if start["desc"]:
        return True
    before, at = text[: start.start()], start.end()
    if start["call"]:
        line = before.rpartition("\n")[2]
        if re.search(r'^\s*(#|//)|[,;\t"]$', line):
            return False
        return text[at] == "[" or not re.search(r"^[ \t]*[-+.\d]", text, re.MULTILINE)
    if "{" in before:
        return False
    if text.startswith("[[", at):
        return True
    if re.search(r'[\d"]', before) or re.match(r"\s*[-+.\d]", start["label"]):
        return False
    after = text[_list_end(text, at) or len(text) :]
    return not re.search(r"\d", after) or bool(re.match(rf",?\s*\n{_LIST}", after, re.MULTILINE))


def read(path: Path) -> Shelf:
    """Return each print by its label or `desc`, numbered where those repeat."""
    text = read_text(path)
    prints = list(islice(_prints(text, path), MAX_PRINTS + 1))
    if not prints:
        raise LabError(f"{path} holds no printed tensor. Copy the print with all its brackets.")
    if len(prints) > MAX_PRINTS:
        raise LabError(f"{path} holds over {MAX_PRINTS:,} prints, which is the limit. Split it.")
    totals, seen = Counter(found.name for found in prints), Counter[str]()
    shelf: Shelf = {}
    for found in prints:
        name = found.name
        if len(prints) > 1 and (totals[name] > 1 or not name):
            name = f"{name}#{seen[name]}".removeprefix("#")
        seen[found.name] += 1
        shelf[name] = partial(_tensor, text, found, path)
    return shelf


def _prints(text: str, path: Path) -> Iterator[_Print]:
    position, stray = 0, None
    while start := _START.search(text, position):
        stray = stray or _STRAY.search(text[position : start.start()])
        found, position = _locate(text, start)
        yield found
    if stray := stray or _STRAY.search(text[position:]):
        raise LabError(
            f"{path}: {stray[0].strip()[:40]!r} is outside every printed tensor. "
            "Put it inside the brackets, or delete it."
        )


def _locate(text: str, start: re.Match[str]) -> tuple[_Print, int]:
    """The print that opens at `start`, and where the text goes on after it."""
    at = start.end()
    end = _list_end(text, at) if text.startswith("[", at) else at
    if start["desc"]:
        name = f"desc{start['desc']}"
        size = "" if start["note"] else _find(r"dump_size=(\d{1,18})", start["fields"])
        dtype = _find(r"data_type=(?:DT_)?(\w+)", start["fields"]).lower()
        found = _Print(name, at, end or at, dtype, int(size or 0), end is not None)
        return found, end or at
    line = text[max(0, start.start() - 80) : start.start()] + (start["label"] or "")
    line = line.replace("Parameter containing:", "")
    name = _find(r"([^\W\d][\w.]*)['\"]?\s*[=:]\s*$", line)
    if start["call"] and end == at:
        end += len(_find(r"^([^,)]*)", text[at : at + 500]))
    if end is None:
        return _Print(name, at, at, is_whole=False), len(text)
    if not start["call"]:
        return _Print(name, at, end), end
    arguments = _ARGUMENTS.match(text, end)
    if arguments is None:
        return _Print(name, at, end, is_whole=False), end
    dtype = _find(r"dtype=(?:torch\.|np\.|numpy\.)?([^\s,)]+)", arguments[0])
    return _Print(name, at, end, dtype), arguments.end()


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""


def _list_end(text: str, start: int) -> int | None:
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] == "[" else -1
        if depth == 0:
            return bracket.end()
    return None


def _tensor(text: str, found: _Print, path: Path) -> Tensor:
    try:
        if not found.is_whole:
            raise LabError("the print was cut short. Copy it up to its last bracket.")
        body = text[found.start : found.end]
        _check_marks(body)
        shape = _shape(body)
        if math.prod(shape) < found.promised:
            raise LabError(
                f"dump_size is {found.promised}, but {math.prod(shape)} values follow. "
                "Copy all of the dump's lines."
            )
        tensor = _values(body, math.prod(shape), found.dtype).reshape(shape)
        return with_digits(tensor, digits_in(value[0] for value in _VALUE.finditer(body)))
    except LabError as error:
        raise LabError(f"{path}{f', {found.name}' if found.name else ''}: {error}") from None


def _check_marks(body: str) -> None:
    if "..." in body or "…" in body:
        raise LabError(
            'the print was shortened with "...", so values are missing. Save the tensor with '
            "torch.save or numpy.save, or print all of it: print(x.tolist())."
        )
    if not _VALUE.search(body):
        raise LabError("the print holds no values. Copy it with the numbers in its brackets.")
    if re.search(r"-[,\]]", body):
        raise LabError(
            'a "-" stands for a value that was not dumped. Raise DumpTensor\'s dumpSize to the '
            "size of the shape."
        )
    if "," in body and re.search(r"[\[,]\s*,|[^\s,\[\]]\s+[^\s,\[\]]", body):
        raise LabError("a value or a comma is missing. Put one comma between each two values.")


def _shape(body: str) -> tuple[int, ...]:
    """json gets the nesting alone, with a 0 for each row: as lists, values take 32 bytes each."""
    if not body.startswith("["):
        return ()
    nesting = body.encode(errors="ignore").translate(None, _NOT_BRACKETS)
    if b"[" * (MAX_RANK + 1) in nesting:
        raise LabError(f"the lists are nested over {MAX_RANK} deep. Reshape the tensor first.")
    ragged = LabError("the lists differ in length or depth. Every row needs as many values.")
    try:
        rows = np.array(json.loads(nesting.replace(b"][", b"],[").replace(b"[]", b"0")), np.int8)
    except (ValueError, RecursionError):
        raise ragged from None
    widths = {_count(body, *row.span()) for row in _ROW.finditer(body)}
    if len(widths) > 1 or rows.size * max(widths) != _count(body, 0, len(body)):
        raise ragged
    return (*rows.shape, *widths)


def _count(body: str, start: int, end: int) -> int:
    return sum(1 for _ in _VALUE.finditer(body, start, end))


def _values(body: str, count: int, printed: str) -> Tensor:
    if printed and printed not in _DTYPES:
        raise LabError(f"the dtype {printed[:40]} is not read. Print the tensor as float32.")
    dtype = _DTYPES[printed] if printed else _implied_dtype(body)
    unfit = LabError(f"a value does not fit {printed or 'int64'}. Correct the value or the dtype.")
    kind = float if dtype.is_floating_point else int
    numbers = (_number(value[0], kind) for value in _VALUE.finditer(body))
    storage = np.float64 if kind is float else np.uint64 if printed == "uint64" else np.int64
    try:
        values = np.fromiter(numbers, storage, count)
    except OverflowError:
        raise unfit from None
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        # A print rounds, so the largest value may come out a little above itself.
        high = min(info.max * (1 + max(info.eps / 4, 1e-8)), np.finfo(np.float64).max)
        low = -high
    else:
        low, high = (0, 1) if dtype == torch.bool else _integer_range(dtype)
    finite = np.isfinite(values)
    if values.min(where=finite, initial=0) < low or values.max(where=finite, initial=0) > high:
        raise unfit
    return torch.from_numpy(values).to(dtype)


def _integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _implied_dtype(body: str) -> torch.dtype:
    if all(value[0] in _TRUTHS for value in _VALUE.finditer(body)):
        return torch.bool
    return torch.float64 if re.search(r"[^-+\d\s,\[\]]", body) else torch.int64


def _number(word: str, kind: type[float] | type[int]) -> float:
    try:
        return _TRUTHS[word] if word in _TRUTHS else kind(word)
    except ValueError:
        wanted = "a real number" if kind is float else "an integer"
        raise LabError(
            f"{word[:40]!r} is not {wanted}. Correct it; write nan for a missing float."
        ) from None
