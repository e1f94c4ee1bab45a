"""Time by operator, from the CSV files that torch_npu's profiler and msprof write."""

import csv
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from labkit.data.documents import existing
from labkit.data.readers.numbers import clean, clean_all, to_array
from labkit.data.streams import open_text
from labkit.errors import LabError

if TYPE_CHECKING:
    from pandas import DataFrame

# Best first. One kind is read for each run, since they all count the same work.
_FILES = (
    "kernel_details*.csv",
    "op_summary*.csv",
    "op_statistic*.csv",
    "operator_details*.csv",
    "OpBasicInfo*.csv",  # from msprof op, one for each launch
)
_TYPES = ("optype", "type", "name")
_TIMES = ("duration(us)", "taskduration(us)", "totaltime(us)", "deviceselfduration(us)")
_NAMES = ("opname", "name")
# Types that are missing, or name only the kind of core, or that all of PyPTO's kernels share
# (its machine/runtime/host_prof.cpp). The kernel's name then says more.
_VAGUE = re.compile(
    r"|n/?a|nan|none|null|unknown|pypto|mix|cube|vector"
    r"|(mix_)?(aic|aiv|ai_?core|ai_?cpu|(ai_)?vector_?core)",
    re.I,
)

_TOTALS = ("total", "grand total", "合计", "总计")  # rows that a spreadsheet user adds
_CHUNK_ROWS = 2**15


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


@dataclass(frozen=True)
class Layout:
    delimiter: str
    line: int  # the header's
    width: int
    type: int
    name: int
    numbers: list[int]  # the time's column, and any count's
    time_title: str  # which marks a repeat of the header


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
            f"{folder} has no kernel_details.csv, op_statistic.csv or OpBasicInfo.csv. Name the "
            "folder that holds ASCEND_PROFILER_OUTPUT or OPPROF_*, and check that the schedule "
            "reached an active step."
        )
    return [file for files in runs.values() for file in files]


def _read_costs(path: Path) -> tuple[list[Cost], int]:
    import pandas as pd  # late, so that --help is instant

    costs, untimed, mark = [], 0, ""
    incomplete: dict[int, bool] = {}  # rows without a type or a time, and whether they have a type
    with open_text(path) as file:
        layout = _read_header(file)
        for chunk in _read_chunks(file, layout):
            rows, types = chunk.index.to_numpy(), _types(chunk, layout)
            times = chunk[layout.numbers[0]].to_numpy()
            is_typed = types != ""
            is_used = is_typed & (types != _TOTALS[0]) & (times != layout.time_title)
            cells = chunk[layout.numbers].to_numpy()[is_used]
            incomplete |= dict.fromkeys(rows[~is_typed].tolist(), False)
            rows, types, cells = rows[is_used], types[is_used], clean_all(cells)
            incomplete |= dict.fromkeys(rows[cells[:, 0] == ""].tolist(), True)
            is_timed = (cells[:, 0] != "") & (cells[:, 0] != "nan")
            untimed += int((~is_timed).sum())
            numbers, mark = _numbers(cells[is_timed], rows[is_timed] + layout.line + 1, mark)
            sums = pd.DataFrame(numbers).groupby(types[is_timed], sort=False).sum()
            costs += [Cost(name, int(calls), float(us)) for name, us, calls in sums.itertuples()]
        _check_rows(file, incomplete)
    if not costs:
        raise LabError("it has no timed operators. Check that the profiled step ran on the NPU.")
    return costs, untimed


def _read_header(file: TextIO) -> Layout:
    """Leaves the file at the row below the header."""
    for delimiter in ",;\t|":
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for cells in islice(reader, 20):
            titles = [re.sub(r"[\s_]", "", clean(c).lower()).replace("μ", "u") for c in cells]
            types, times, names, counts = (
                [titles.index(name) for name in known if name in titles]
                for known in (_TYPES, _TIMES, _NAMES, ("count",))
            )
            if "origin" in titles and not times:
                raise LabError("it is from a virtual NPU, which lists operators and has no times.")
            if types and times:
                return Layout(
                    delimiter=delimiter,
                    line=reader.line_num,
                    width=len(cells),
                    type=types[0],
                    name=(names or types)[0],
                    numbers=times[:1] + counts,
                    time_title=cells[times[0]],
                )
    raise LabError("it has no Type and Duration(us) columns, nor OP Type and Total Time(us).")


def _read_chunks(file: TextIO, layout: Layout) -> Iterator["DataFrame"]:
    import pandas as pd

    try:
        yield from pd.read_csv(
            file,
            sep=layout.delimiter,
            names=range(layout.width),
            usecols=sorted({layout.type, layout.name, *layout.numbers}),
            index_col=False,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,  # so that a row's number gives its line
            low_memory=False,
            chunksize=_CHUNK_ROWS,
        )
    except ValueError as error:
        raise LabError(f"its rows do not fit its header ({error}). It may be cut short.") from None


def _types(chunk: "DataFrame", layout: Layout) -> np.ndarray:
    """Each row's operator. A million rows have few types, so each is looked at once."""
    codes, kinds = chunk[layout.type].factorize()
    types = np.array([_tidy(kind) for kind in kinds], object)[codes]
    vague = np.flatnonzero(np.array([_is_vague(kind) for kind in kinds], bool)[codes])
    codes, names = chunk[layout.name].iloc[vague].factorize()
    better = np.array(["" if _is_vague(name) else _tidy(name) for name in names], object)[codes]
    types[vague] = np.where(better == "", types[vague], better)
    return types


def _tidy(label: str) -> str:
    if clean(label).lower() in _TOTALS:
        return _TOTALS[0]
    return unicodedata.normalize("NFKC", label).strip(" \t\0\x1a")


def _is_vague(cell: str) -> bool:
    return bool(_VAGUE.fullmatch(clean(cell)))


def _numbers(cells: np.ndarray, lines: np.ndarray, mark: str) -> tuple[np.ndarray, str]:
    """A time and a count for each row, and the decimal mark."""
    width = cells.shape[1]
    values, mark = to_array(cells.ravel(), mark, lambda at: f"line {lines[at // width]}")
    numbers = np.ones((len(cells), 2))
    numbers[:, :width] = values.reshape(-1, width)
    is_good = (abs(numbers) < 2**63).all(axis=1) & (numbers[:, 1] == numbers[:, 1].round())
    if not is_good.all():
        at = is_good.argmin()
        raise LabError(
            f"line {lines[at]} holds {' and '.join(cells[at])}. "
            "A time must be finite, and a count whole."
        )
    return numbers, mark


def _check_rows(file: TextIO, is_typed: dict[int, bool]) -> None:
    """Look at the whole of some rows, since pandas reads a row that is cut short as blanks."""
    layout = _read_header(file)
    reader = csv.reader(file, delimiter=layout.delimiter, skipinitialspace=True)
    for at, row in enumerate(islice(reader, max(is_typed, default=-1) + 1)):
        if at not in is_typed or not "".join(row).strip(" \t\x1a"):
            continue
        line = layout.line + reader.line_num
        if len(row) <= max(layout.type, *layout.numbers):
            raise LabError(f"line {line} has too few cells. The file may be cut short.")
        if not is_typed[at] and _TOTALS[0] not in map(_tidy, row):
            raise LabError(f"line {line} has no operator type. Fill it in, or delete the row.")
