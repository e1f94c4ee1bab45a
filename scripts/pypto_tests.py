"""Run PyPTO's own matmul tests and their demos on the virtual NPU, unedited.

python scripts/vendor_tests.py PATH/TO/pypto
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FOLDER = "python/tests/st/operation/matmul"
PRODUCTS = {"A2": "910", "950": "950"}  # as the tests' `soc` marks name the chips
NEEDS_950 = "test_scaled_"  # a demo has no mark, and A2 has no MX types


class Plugin:
    """Keeps the cases that PyPTO's conftest would keep for a product, and notes how each ends."""

    def __init__(self, product: str) -> None:
        self.product = product
        self.failures: dict[str, str | None] = {}  # None for a pass

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        def products(item: Any) -> tuple[str, ...]:
            mark = item.get_closest_marker("soc")
            return mark.args if mark else ("910",)

        items[:] = [item for item in items if self.product in products(item)]

    def pytest_runtest_setup(self) -> None:
        import torch

        torch.manual_seed(0)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.pytest_collectreport(report)
            self.failures.setdefault(report.nodeid, None)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.failures[report.nodeid] = report.longreprtext.strip().rpartition("\n")[2]


def run_here(folder: Path, chip: str, only: str, report: Path) -> None:
    """Run the tests, then each file as a script, and write how each ended to `report`."""
    import pytest

    files = [file for file in sorted(folder.glob("test_*.py")) if only in file.name]
    plugin = Plugin(PRODUCTS[chip])
    sys.path.insert(0, str(folder))
    # PyPTO's conftest drives real cards, and the checkout is not to be written to.
    options = ["--noconftest", "-c", os.devnull, "-p", "no:cacheprovider", "--tb=native"]
    pytest.main([*options, f"--rootdir={folder}", *map(str, files)], plugins=[plugin])
    demos: dict[str, str | None] = {}
    for file in files:
        has_demo = '__name__ == "__main__"' in file.read_text(encoding="utf-8")
        if has_demo and (chip == "950" or not file.name.startswith(NEEDS_950)):
            try:
                runpy.run_path(str(file), run_name="__main__")
                demos[file.name] = None
            except Exception as error:
                demos[file.name] = f"{type(error).__name__}: {error}"
    report.write_text(json.dumps({"cases": plugin.failures, "demos": demos}))


def is_pypto(checkout: Path) -> bool:
    """Return whether a folder is a checkout of PyPTO."""
    return (checkout / FOLDER).is_dir()


def run_pypto(checkout: Path, chip: str, only: str, seconds: float) -> None:
    """Run the files whose names hold `only` in an emulated child, and print the counts."""
    folder = (checkout / FOLDER).resolve()
    if chip not in PRODUCTS:
        return print(f"{chip}: PyPTO does not run on it")
    if not any(only in file.name for file in folder.glob("test_*.py")):
        sys.exit(f"No test in {folder} has {only!r} in its name.")
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        command = [sys.executable, "-B", "-m", "labkit", "emulate", "--chip", chip, __file__]
        command += [str(folder), chip, only, str(report)]
        child = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        if child.returncode:
            sys.exit(f"{chip}: the tests ended with {child.returncode}.\n{child.stderr}")
        results = json.loads(report.read_text())
    for kind, outcomes in results.items():
        failures = {name: line for name, line in outcomes.items() if line is not None}
        for name, line in failures.items():
            print(f"    {name}: {line}")
        passed = len(outcomes) - len(failures)
        print(f"{chip}, modelled: {passed} of {len(outcomes)} {kind} pass", flush=True)


if __name__ == "__main__":
    run_here(Path(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4]))
