"""Run a vendor's own tests and documented examples on the virtual NPU, unedited.

python scripts/vendor_tests.py PATH/TO/op-plugin [--examples]
python scripts/vendor_tests.py PATH/TO/pypto

This runs the checkout's code, so name only one that you trust.
"""

import argparse
import multiprocessing
import os
import re
import resource
import runpy
import sys
import tempfile
import unittest
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from doc_examples import Example, examples
from pypto_tests import is_pypto, run_pypto

import labkit
from labkit.ascend.ops import operators
from labkit.extras.virtual.references import references
from labkit.extras.virtual.torch_npu.names import NPU_OPERATORS

CHIPS = ("A2", "950", "310P")
FILES = (
    "test_base_ops/test_dtype_cast.py",
    "test_base_ops/test_fast_gelu.py",
    "test_base_ops/test_fast_gelu_backward.py",
    "test_base_ops/test_format_cast.py",
    "test_base_ops/test_mrope.py",
    "test_base_ops/test_quant_grouped_matmul_dequant.py",
    "test_base_ops/test_quant_matmul_dequant.py",
    "test_custom_ops/test_atb_quant_per_tensor.py",
    "test_custom_ops/test_npu_add_rms_norm.py",
    "test_custom_ops/test_npu_add_rms_norm_dynamic_quant.py",
    "test_custom_ops/test_npu_add_rms_norm_quant.py",
    "test_custom_ops/test_npu_anti_quant.py",
    "test_custom_ops/test_npu_apply_rotary_pos_emb.py",
    "test_custom_ops/test_npu_convert_weight_to_int4pack.py",
    "test_custom_ops/test_npu_dequant_swiglu_quant.py",
    "test_custom_ops/test_npu_dynamic_block_quant.py",
    "test_custom_ops/test_npu_dynamic_quant.py",
    "test_custom_ops/test_npu_dynamic_quant_asymmetric.py",
    "test_custom_ops/test_npu_flash_attention.py",
    "test_custom_ops/test_npu_fused_infer_attention_score.py",
    "test_custom_ops/test_npu_gemma_rms_norm.py",
    "test_custom_ops/test_npu_grouped_matmul.py",
    "test_custom_ops/test_npu_grouped_matmul_swiglu_quant.py",
    "test_custom_ops/test_npu_grouped_matmul_swiglu_quant_v2.py",
    "test_custom_ops/test_npu_moe_gating_top_k_softmax.py",
    "test_custom_ops/test_npu_moe_gating_topk.py",
    "test_custom_ops/test_npu_moe_init_routing_v2.py",
    "test_custom_ops/test_npu_moe_token_permute_and_unpermute.py",
    "test_custom_ops/test_npu_mrope.py",
    "test_custom_ops/test_npu_quant_matmul.py",
    "test_custom_ops/test_npu_quantize.py",
    "test_custom_ops/test_npu_rms_norm.py",
    "test_custom_ops/test_npu_rms_norm_backward.py",
    "test_custom_ops/test_npu_rotary_mul.py",
    "test_custom_ops/test_npu_rotary_mul_backward.py",
    "test_custom_ops/test_npu_swi_glu.py",
    "test_custom_ops/test_npu_swi_glu_backward.py",
    "test_custom_ops/test_npu_trans_quant_param.py",
    "test_custom_ops/test_npu_weight_quant_batchmatmul.py",
    "test_custom_ops/test_scatter_pa_kv_cache.py",
    "test_v2r1_ops/test_npu_anti_quant.py",
)
MAX_BYTES = 8 * 2**30  # for each job; one example asks for 60 GB
# Examples that would start other processes, open sockets or write outside their folder.
REACHES_OUT = re.compile(r"""distributed|multiprocessing|subprocess|["']/\w""")

Outcome = tuple[int, dict[str, str]]  # how many ran, and each failure's reason by its name


def run_forked(job: Callable[[], Outcome], chip: str, seconds: float) -> Outcome:
    """Run a job in a copy of this process, in an empty folder. A lost job counts as one failure."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        child = context.Process(target=_report, args=(job, chip, folder, sender))
        child.start()
        sender.close()
        try:
            if receiver.poll(seconds):
                return receiver.recv()
            return 1, {"all": f"stopped after {seconds:g} s"}
        except EOFError:
            return 1, {"all": "the process ended"}
        finally:
            child.kill()
            child.join()


def _report(job: Callable[[], Outcome], chip: str, folder: str, sender: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    os.chdir(folder)
    del sys.argv[1:]
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        try:
            labkit.emulate(chip, devices=8)
            sender.send(job())
        except Exception as error:
            sender.send((1, {"all": last_line(f"{type(error).__name__}: {error}")}))


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def run_test_file(file: Path) -> Outcome:
    """Run one file's unittest cases, even those that it marks as skipped."""

    def never_skip(*reasons: Any, **named: Any) -> Callable[[Any], Any]:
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
    return result.testsRun - len(result.skipped), failures


def run_tests(files: list[Path], chip: str, seconds: float) -> None:
    total = failed = 0
    for file in files:
        count, failures = run_forked(partial(run_test_file, file), chip, seconds)
        total, failed = total + count, failed + len(failures)
        print(f"{chip} {file.parent.name}/{file.name}: {count - len(failures)} of {count} pass")
        for test, line in failures.items():
            print(f"    {test}: {line}")
    print(f"{chip}, modelled: {total - failed} of {total} pass")


def run_example(example: Example) -> Outcome:
    """Run an example as a script. Many pages take the two imports for granted."""
    Path("example.py").write_text(example.code, encoding="utf-8")
    imported = {name: sys.modules[name] for name in ("torch", "torch_npu")}
    try:
        runpy.run_path("example.py", imported, run_name="__main__")
    except SystemExit as ending:  # some examples are unit tests
        if ending.code:
            return 1, {"all": f"it exits with {ending.code}"}
    return 1, {}


def try_example(example: Example, modelled: set[str], seconds: float) -> str | None:
    """Return why an example runs on none of its page's chips, or None if one runs it."""
    if example.subject in NPU_OPERATORS - modelled:
        return "not run: its operator has no model"
    if REACHES_OUT.search(example.code):
        return "not run: it needs other processes, or a folder outside its own"
    reasons = {}
    for chip in example.chips or CHIPS[:1]:
        if chip == "A3" and "A2" in reasons:
            continue  # the same kernels
        _, failures = run_forked(partial(run_example, example), chip, seconds)
        if not failures:
            return None
        reasons[chip] = failures["all"]
    return "".join(f"\n    {chip}: {reason}" for chip, reason in reasons.items())


def run_examples(found: list[Example], seconds: float) -> None:
    modelled = {*operators(), *references(), "npu_format_cast_"}
    total: Counter[str] = Counter()
    ran: Counter[str] = Counter()
    for example in found:
        group = "modelled operators" if example.subject in modelled else "other pages"
        reason = try_example(example, modelled, seconds)
        total[group] += 1
        ran[group] += reason is None
        print(f"{example.subject} {example.number}: {reason or 'runs'}")
    for group in total:
        print(f"Examples of {group}, modelled: {ran[group]} of {total[group]} run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a checkout of op-plugin or of PyPTO")
    parser.add_argument("--examples", action="store_true", help="run op-plugin's API examples")
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=CHIPS, help="for the tests")
    parser.add_argument("--only", default="", help="run what has this pattern in its name")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each file")
    args = parser.parse_args()
    checkout = args.path.resolve()
    if is_pypto(checkout):
        for chip in args.chips:
            run_pypto(checkout, chip, args.only, args.timeout)
        return
    files = [checkout / "test" / name for name in FILES if re.search(args.only, name)]
    if not (checkout / "op_plugin").is_dir():
        parser.error(f"{checkout} is not the top folder of op-plugin or of PyPTO.")
    labkit.emulate()
    import torch._dynamo  # noqa: F401  Most jobs load it, so they share the seconds that it takes.

    if args.examples:
        found = [one for one in examples(checkout) if re.search(args.only, one.subject)]
        return run_examples(found, args.timeout)
    for chip in args.chips:
        run_tests(files, chip, args.timeout)


if __name__ == "__main__":
    main()
