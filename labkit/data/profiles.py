"""Time by operator, from the CSV files that torch_npu's profiler and msprof write."""

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from labkit.data.documents import existing, read_text
from labkit.data.readers.numbers import clean, is_number, to_array
from labkit.errors import LabError

# Best first. One kind is read for each run, since they all count the same work.
_FILES = ("kernel_details*.csv", "op_summary*.csv", "op_statistic*.csv", "operator_details*.csv")
_TYPES = ("optype", "type", "name")
_TIMES = ("duration(us)", "taskduration(us)", "totaltime(us)", "deviceselfduration(us)")
_NAMES = ("opname", "name")
# Types that are missing, or name only the kind of core, or that all of PyPTO's kernels share
# (its machine/runtime/host_prof.cpp). The kernel's name then says more.
_VAGUE = re.compile(
    r"|n/?a|nan|none|null|unknown|pypto|mix|(mix_)?(aic|aiv|ai_?core|ai_?cpu|(ai_)?vector_?core)",
    re.I,
)

_TOTALS = ("total", "grand total", "合计", "总计")  # rows that a spreadsheet user adds


@dataclass(frozen=True)
class Cost:
    type: str
    count: int
    total_us: float


@dataclass(frozen=True)
class Profile:
    operators: list[Cost]  # costliest first
    files: list[str]
    untimed_rows: int  # such as those marked N/A


def read_profile(path: str | Path) -> Profile:
    """From a CSV, or from every profiler run below a folder, summed."""
    found = existing(path)
    files = [found] if found.is_file() else _find_files(found)
    counts: dict[str, int] = defaultdict(int)
    times: dict[str, list[float]] = defaultdict(list)
    untimed = 0
    for file in files:
        try:
            costs, skipped = _read_costs(file)
        except (csv.Error, LabError) as error:
            raise LabError(str(error) if str(file) in str(error) else f"{file}: {error}") from None
        untimed += skipped
        for cost in costs:
            counts[cost.type] += cost.count
            times[cost.type].append(cost.total_us)
    totals = [Cost(name, counts[name], round(math.fsum(times[name]), 6)) for name in counts]
    return Profile(sorted(totals, key=lambda c: -c.total_us), list(map(str, files)), untimed)


def _find_files(folder: Path) -> list[Path]:
    runs: dict[Path, list[Path]] = {}
    for pattern in _FILES:
        taken = set(runs)
        for file in sorted(f for depth in range(6) for f in folder.glob("*/" * depth + pattern)):
            run = next((p for p in file.parents if p.name.endswith("_ascend_pt")), file.parent)
            if run not in taken:
                runs.setdefault(run, []).append(file)
    if not runs:
        raise LabError(
            f"{folder} has no kernel_details.csv or op_statistic.csv. Name the folder that holds "
            "ASCEND_PROFILER_OUTPUT, and check that the schedule reached an active step."
        )
    return [file for files in runs.values() for file in files]


def _read_costs(file: Path) -> tuple[list[Cost], int]:
    header, rows = _read_table(file)
    kind, time = (next(header.index(n) for n in names if n in header) for names in (_TYPES, _TIMES))
    count = header.index("count") if "count" in header else None
    named = next((header.index(n) for n in _NAMES if n in header), kind)
    names, numbers, untimed = [], [], 0
    for line, row in rows:
        if len(row) <= max(kind, time, count or 0):
            raise LabError(f"line {line} has too few cells. The file may be cut short.")
        label = row[kind]
        if named < len(row) and _is_vague(label) and not _is_vague(row[named]):
            label = row[named]
        if not label.strip() or clean(label).lower() in _TOTALS:
            if not any(clean(cell).lower() in _TOTALS for cell in row):
                raise LabError(f"line {line} has no operator type. Fill it in, or delete the row.")
            continue
        if clean(row[time]).upper() in ("N/A", "NA", "NAN", ""):
            untimed += 1
            continue
        cells = [clean(row[time]), "1" if count is None else clean(row[count])]
        if not all(map(is_number, cells)) or re.search("[ni]", "".join(cells), re.I):
            raise LabError(f"line {line} has {cells[0]!r} as a time and {cells[1]!r} as a count.")
        names.append(unicodedata.normalize("NFKC", label).strip(" \t\0"))
        numbers.append((line, cells))
    if not names:
        raise LabError("it has no timed operators. Check that the profiled step ran on the NPU.")
    table = zip(names, to_array(numbers).tolist(), strict=True)
    return [Cost(name, int(calls), float(total)) for name, (total, calls) in table], untimed


def _is_vague(cell: str) -> bool:
    return bool(_VAGUE.fullmatch(clean(cell)))


def _read_table(file: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, in lower case without spaces, and the numbered rows below it."""

    def plain(cells: list[str]) -> list[str]:
        return [re.sub(r"[\s_]", "", clean(cell).lower()).replace("μ", "u") for cell in cells]

    text = read_text(file)
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        for _, cells in zip(range(20), reader, strict=False):
            header = plain(cells)
            if "origin" in header and not set(header) & set(_TIMES):
                raise LabError("it is from a virtual NPU, which lists operators and has no times.")
            if set(header) & set(_TYPES) and set(header) & set(_TIMES):
                rows = ((reader.line_num, row) for row in reader if row != cells)
                return header, [(line, row) for line, row in rows if "".join(row).strip(" \t\x1a")]
    raise LabError("it has no Type and Duration(us) columns, nor OP Type and Total Time(us).")
