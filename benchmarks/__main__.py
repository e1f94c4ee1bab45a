"""./lab bench [NAME]... prints a Markdown table, and exits with 1 if a target is missed."""

import argparse
import importlib
import os
import platform
import re
import sys
from pathlib import Path

import torch

from labkit.ascend.cube import uses_int_mm

NAMES = (
    *("operators", "formats", "grouped", "threads", "sliders", "memory"),
    *("model", "depth", "audit", "files", "compare", "dispatch", "ranks"),
)


def main() -> int:
    parser = argparse.ArgumentParser("./lab bench")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; default: all")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark {min(unknown)}; choose from {', '.join(NAMES)}")
    info = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(
        f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores, torch "
        f"{torch.__version__}, integer product by {'_int_mm' if uses_int_mm() else 'float32'}\n"
    )
    print("| Work | labkit | Beside | Ratio | Target |\n|---|---|---|---|---|")
    missed = False
    for name in names:
        for row in importlib.import_module(f"benchmarks.{name}").rows():
            print(row, flush=True)
            missed |= not row.is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
