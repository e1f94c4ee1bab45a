"""Time by operator, from the CSV files that torch_npu's profiler and msprof write."""

import csv
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from labkit.errors import LabError
from labkit.files.documents import existing, open_text
from labkit.files.readers.numbers import clean, clean_all, to_array

if TYPE_CHECKING:
    from pandas import DataFrame

_LAUNCHES = "OpBasicInfo*.csv"  # from msprof op, one for each launch
# Best first. One kind is read for each run, since they all count the same work.
_FILES = (
    "kernel_details*.csv",
    "op_summary*.csv",
    "op_statistic*.csv",
    "operator_details*.csv",
    _LAUNCHES,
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
_CHUNK_ROWS = 2**16
_EXPORTED_AT = re.compile(r"_\d{14,17}(?=\.csv$)")  # msprof stamps each export of a run anew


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
    repeats: list[str]  # files that are left out, as another holds the same work


@dataclass(frozen=True)
class _CsvLayout:
    delimiter: str
    rows_above: int
    line: int  # the header's
    width: int
    type: int
    name: int
    numbers: list[int]  # the time's column, and any count's
    type_title: str  # which marks a repeat of the header


def read_profile(path: str | Path) -> Profile:
    """Sum the time by operator in a CSV, or in every run below a folder. Each counts once."""
    found = existing(path)
    files = [found] if found.is_file() else _find_files(found)
    counts: dict[str, int] = defaultdict(int)
    times: dict[str, list[float]] = defaultdict(list)
    untimed, counted, repeats = 0, dict[Hashable, Path](), []
    for file in files:
        try:
            costs, skipped = _read_costs(file)
        except (csv.Error, LabError) as error:
            raise LabError(str(error) if str(file) in str(error) else f"{file}: {error}") from None
        if counted.setdefault(_work(file, costs), file) != file:
            repeats.append(str(file))
            continue
        untimed += skipped
        for cost in costs:
            counts[cost.type] += cost.count
            times[cost.type].append(cost.total_us)
    totals = [Cost(name, counts[name], round(math.fsum(times[name]), 6)) for name in counts]
    _check_exports(list(counted.values()))
    totals.sort(key=lambda cost: -cost.total_us)
    return Profile(totals, list(map(str, counted.values())), untimed, repeats)


def _work(file: Path, costs: list[Cost]) -> Hashable:
    """Return what two files share only if they record the same work."""
    if file.match(_LAUNCHES):
        # Two launches may well take the same time, so here the place in the run decides.
        run = next((p for p in file.parents if p.name.startswith("OPPROF_")), None)
        return (run.name, file.relative_to(run)) if run else file
    return frozenset((cost.type, cost.count, round(cost.total_us, 3)) for cost in costs)


def _check_exports(files: list[Path]) -> None:
    """Refuse two exports in one folder that disagree, since they may still be of one run."""
    first_of: dict[Path, Path] = {}
    for file in files:
        first = first_of.setdefault(file.with_name(_EXPORTED_AT.sub("", file.name)), file)
        if first != file and not file.match(_LAUNCHES):
            raise LabError(
                f"{first} and {file.name} may be two exports of one run, but their times differ. "
                "Name one of them, or give each run a folder of its own."
            )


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
    costs, untimed, mark = [], 0, ""
    incomplete: dict[int, bool] = {}  # rows without a type or a time, and whether they have a type
    with open_text(path) as file:
        layout = _read_header(file)
        for chunk in _read_chunks(file, layout):
            rows, (codes, types) = chunk.index.to_numpy(), _types(chunk, layout)
            incomplete |= dict.fromkeys(rows[(types == "")[codes]].tolist(), False)
            is_used = ~np.isin(types, ["", _TOTALS[0], layout.type_title])[codes]
            rows, codes = rows[is_used], codes[is_used]
            cells = chunk[layout.numbers].to_numpy()[is_used]
            lines = rows + layout.line + 1
            if cells.dtype.kind not in "fi":  # not numbers as pandas spells them
                cells = clean_all(np.frompyfunc(str, 1, 1)(cells))
                is_blank = cells[:, 0] == ""
                incomplete |= dict.fromkeys(rows[is_blank].tolist(), True)
                cells[is_blank | (cells[:, 0] == "nan")] = "nan"  # whatever their counts hold
                cells, mark = _parse(cells, lines, mark)
            is_timed = ~np.isnan(cells[:, 0])
            untimed += int((~is_timed).sum())
            costs += _sums(cells[is_timed], lines[is_timed], codes[is_timed], types)
        _check_rows(file, incomplete)
    if not costs:
        raise LabError("it has no timed operators. Check that the profiled step ran on the NPU.")
    return costs, untimed


def _read_header(file: TextIO) -> _CsvLayout:
    """Leaves the file at the row below the header."""
    for delimiter in ",;\t|":
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for rows_above, cells in enumerate(islice(reader, 20)):
            titles = [re.sub(r"[\s_]", "", clean(c).lower()).replace("μ", "u") for c in cells]
            types, times, names, counts = (
                [titles.index(name) for name in known if name in titles]
                for known in (_TYPES, _TIMES, _NAMES, ("count",))
            )
            if "origin" in titles and not times:
                raise LabError("it is from a virtual NPU, which lists operators and has no times.")
            if types and times:
                return _CsvLayout(
                    delimiter=delimiter,
                    rows_above=rows_above,
                    line=reader.line_num,
                    width=len(cells),
                    type=types[0],
                    name=(names or types)[0],
                    numbers=times[:1] + counts,
                    type_title=_tidy(cells[types[0]]),
                )
    raise LabError("it has no Type and Duration(us) columns, nor OP Type and Total Time(us).")


def _read_chunks(file: TextIO, layout: _CsvLayout) -> Iterator["DataFrame"]:
    import pandas as pd  # late, so that --help is instant

    dtypes = {layout.name: "object", layout.type: "category"}
    if layout.delimiter != ",":  # then 1.234 may be a thousand
        dtypes |= dict.fromkeys(layout.numbers, "object")
    file.seek(0)
    try:
        yield from pd.read_csv(
            file,
            sep=layout.delimiter,
            header=layout.rows_above,  # without one, pandas 3.0 refuses a chunk of short rows
            names=range(layout.width),
            usecols=sorted({layout.type, layout.name, *layout.numbers}),
            index_col=False,
            dtype=dtypes,
            keep_default_na=False,
            na_values={layout.numbers[0]: ["N/A", "NA"]},
            skipinitialspace=True,
            skip_blank_lines=False,  # so that a row's number gives its line
            low_memory=False,
            chunksize=_CHUNK_ROWS,
        )
    except ValueError as error:
        raise LabError(f"its rows do not fit its header ({error}). It may be cut short.") from None


def _types(chunk: "DataFrame", layout: _CsvLayout) -> tuple[np.ndarray, np.ndarray]:
    """Each row's place in a list of operators, and the list. A million rows have few types."""
    column = chunk[layout.type].astype("category").cat  # which an empty chunk is not yet
    kinds = column.categories.tolist()
    codes = column.codes.to_numpy(np.int64, copy=True)
    vague = np.flatnonzero(np.array([_is_vague(kind) for kind in kinds], bool)[codes])
    name_codes, names = chunk[layout.name].iloc[vague].factorize()
    is_better = np.array([not _is_vague(name) for name in names], bool)[name_codes]
    codes[vague[is_better]] = len(kinds) + name_codes[is_better]
    return codes, np.array([_tidy(label) for label in [*kinds, *names]], object)


def _tidy(label: str) -> str:
    if clean(label).lower() in _TOTALS:
        return _TOTALS[0]
    return unicodedata.normalize("NFKC", label).strip(" \t\0\x1a")


def _is_vague(cell: str) -> bool:
    return bool(_VAGUE.fullmatch(clean(cell)))


def _parse(cells: np.ndarray, lines: np.ndarray, mark: str) -> tuple[np.ndarray, str]:
    values, mark = to_array(cells.ravel(), mark, lambda at: f"line {lines[at // cells.shape[1]]}")
    return values.reshape(cells.shape), mark


def _sums(cells: np.ndarray, lines: np.ndarray, codes: np.ndarray, types: np.ndarray) -> list[Cost]:
    """From each row's time, and its count if it has one."""
    import pandas as pd

    numbers = np.ones((len(cells), 2))
    numbers[:, : cells.shape[1]] = cells
    is_good = (abs(numbers) < 2.0**63).all(axis=1) & (numbers[:, 1] == np.floor(numbers[:, 1]))
    if not is_good.all():
        time, count = numbers[is_good.argmin()]
        raise LabError(
            f"line {lines[is_good.argmin()]} has {time:g} as a time and {count:g} as a count. "
            "A time must be finite, and a count whole."
        )
    sums = pd.DataFrame(numbers).groupby(codes, sort=False).sum()
    return [Cost(types[code], int(calls), float(us)) for code, us, calls in sums.itertuples()]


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
