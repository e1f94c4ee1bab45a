"""Run op-plugin's own tests of labkit's operators on the virtual NPU, unedited.

python scripts/vendor_tests.py PATH/TO/op-plugin
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

CHIPS = ("A2", "950", "310P")
FILES = (
    "test_base_ops/test_dtype_cast.py",
    "test_base_ops/test_format_cast.py",
    "test_base_ops/test_quant_matmul_dequant.py",
    "test_custom_ops/test_atb_quant_per_tensor.py",
    "test_custom_ops/test_npu_add_rms_norm_dynamic_quant.py",
    "test_custom_ops/test_npu_add_rms_norm_quant.py",
    "test_custom_ops/test_npu_anti_quant.py",
    "test_custom_ops/test_npu_convert_weight_to_int4pack.py",
    "test_custom_ops/test_npu_dequant_swiglu_quant.py",
    "test_custom_ops/test_npu_dynamic_block_quant.py",
    "test_custom_ops/test_npu_dynamic_quant.py",
    "test_custom_ops/test_npu_dynamic_quant_asymmetric.py",
    "test_custom_ops/test_npu_grouped_matmul.py",
    "test_custom_ops/test_npu_grouped_matmul_swiglu_quant.py",
    "test_custom_ops/test_npu_grouped_matmul_swiglu_quant_v2.py",
    "test_custom_ops/test_npu_quant_matmul.py",
    "test_custom_ops/test_npu_quantize.py",
    "test_custom_ops/test_npu_trans_quant_param.py",
    "test_custom_ops/test_npu_weight_quant_batchmatmul.py",
    "test_v2r1_ops/test_npu_anti_quant.py",
)


def run_here(file: Path, report: Path) -> None:
    """Run one file's tests in this process, and write each failure's last line to `report`."""

    def never_skip(*reasons: Any) -> Callable[[Any], Any]:
        return lambda test: test

    # SupportedDevices raises SkipTest itself, so it still leaves out the tests of other chips.
    with mock.patch.multiple(unittest, skip=never_skip, skipIf=never_skip, skipUnless=never_skip):
        names = runpy.run_path(str(file))
    suite = unittest.TestSuite(
        unittest.defaultTestLoader.loadTestsFromTestCase(value)
        for value in names.values()
        if isinstance(value, type) and issubclass(value, unittest.TestCase)
    )
    result = suite.run(unittest.TestResult())
    failures = {
        test.id().rpartition(".")[2]: last_line(trace)
        for test, trace in result.errors + result.failures
    }
    report.write_text(json.dumps([result.testsRun - len(result.skipped), failures]))


def run_emulated(file: Path, chip: str, seconds: float) -> tuple[int, dict[str, str]]:
    """How many tests the file has for the chip, and the failures. A lost file counts as one."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "labkit", "emulate", "--chip", chip, __file__]
        command += [str(file), "--report", str(report)]
        try:
            child = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return 1, {"the whole file": f"stopped after {seconds:g} s"}
        if child.returncode:
            return 1, {"the whole file": f"exit {child.returncode}: {last_line(child.stderr)}"}
        count, failures = json.loads(report.read_text())
    return count, failures


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def run_all(files: list[Path], chip: str, seconds: float) -> None:
    total = failed = 0
    for file in files:
        count, failures = run_emulated(file, chip, seconds)
        total, failed = total + count, failed + len(failures)
        print(
            f"{chip} {file.parent.name}/{file.name}: {count - len(failures)} of {count} pass",
            flush=True,
        )
        for test, line in failures.items():
            print(f"    {test}: {line}", flush=True)
    print(f"{chip}, modelled: {total - failed} of {total} pass", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a checkout of op-plugin")
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=CHIPS)
    parser.add_argument("--only", default="", help="run the files whose names hold this")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each file")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)  # set for a child
    args = parser.parse_args()
    if args.report:
        return run_here(args.path, args.report)
    files = [args.path / "test" / name for name in FILES if args.only in name]
    if missing := [file for file in files if not file.is_file()]:
        parser.error(f"{missing[0]} is missing. Give the top folder of op-plugin.")
    for chip in args.chips:
        run_all(files, chip, args.timeout)


if __name__ == "__main__":
    main()
