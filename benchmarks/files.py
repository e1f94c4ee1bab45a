"""Memory and time to read big text files. Linux only."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import labkit
from benchmarks.measure import Row, in_child, interleaved
from benchmarks.memory import MIB, resident_mib
from labkit.extras.kernels.profiles import read_profile
from labkit.extras.models.texts import read_texts

_READERS: dict[str, Callable[[Path], object]] = {
    "table": labkit.load,
    "profile": read_profile,
    "texts": read_texts,
}


def kernels(count: int) -> str:
    header = "Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes\n"
    times = np.random.default_rng(0).exponential(20, count)
    return header + "".join(
        f'3,aclnnOp{n % 500},Op{n % 40},AI_CORE,{1760000000000000 + 50 * n}.125\t,{us:.3f},"4,8"\n'
        for n, us in enumerate(times)
    )


def samples() -> Iterator[tuple[str, str, str]]:
    """What each file is, its reader, and its text."""
    values = np.random.default_rng(0).standard_normal(4096).tolist()
    yield "a table of floats", "table", (",".join(map(repr, values)) + "\n") * 256
    yield "a column of floats", "table", "权重\n" + "".join(f"{v:.4f}\n" for v in values) * 512
    yield "a column of single digits", "table", "7\n3\n" * 2**22
    yield "calibration text", "texts", '{"text": "The quick brown fox jumps over a dog."}\n' * 2**18
    yield "a profile", "profile", kernels(10**6)


def peaks_mib(jobs: list[tuple[str, str]]) -> list[float]:
    peaks = []
    for reader, path in jobs:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_mib()
        _READERS[reader](Path(path))
        peaks.append(resident_mib("VmHWM") - before)
    return peaks


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for work, reader, text in samples():
            path = Path(folder, f"{work}.jsonl" if reader == "texts" else f"{work}.csv")
            path.write_text(text, encoding="utf-8")
            jobs[work] = (reader, str(path))
        # Without the threshold, glibc keeps freed blocks and hides the next file's peak.
        peaks = in_child(peaks_mib, list(jobs.values()), MALLOC_MMAP_THRESHOLD_="131072")
        for (work, (_, name)), peak in zip(jobs.items(), peaks, strict=True):
            size = Path(name).stat().st_size / MIB
            beside = f"the file, {size:.0f} MiB"
            yield Row(f"Peak memory, {work}", f"{peak:.0f} MiB", beside, peak / size, 5, False)

        _, profile = jobs["a profile"]
        ours, theirs = interleaved(
            lambda: read_profile(profile), lambda: pd.read_csv(profile), rounds=3
        )
        beside = f"`pandas.read_csv`, {theirs:.0f} ms"
        yield Row("A profile of a million rows", f"{ours:.0f} ms", beside, ours / theirs, 2, False)
