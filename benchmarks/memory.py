"""Peak memory, growth with size, and growth over many slider moves. Linux only."""

import ctypes
import gc
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import labkit
from benchmarks.measure import Row, in_child, interleaved
from labkit.ascend.layouts import NZ, format_of, tagged
from labkit.ascend.operator import Operator
from labkit.ascend.ops import make_call, operators
from labkit.explorer.view import View
from labkit.studies import study_named

GB, MIB, WIDTH = 10**9, 2**20, 4096
# A study, and the shapes and dtype of inputs that are as large as it takes.
_AT_THE_LIMIT = [
    ("error", {"weight": [262144, 1024]}, "float16"),
    ("error", {"weight": [16384, 16384]}, "float32"),
    ("scales", {"weight": [262144, 1024]}, "float16"),
    ("channels", {"x": [512, 28672], "weight": [8192, 28672]}, "float16"),
    ("matmul", {"x": [8192, 4], "weight": [8192, 4]}, "float16"),
    ("matmul", {"x": [512, 28672], "weight": [8192, 28672]}, "float16"),
]
# Without this, glibc keeps freed blocks and hides a call's peak.
_RETURN_FREED = {"MALLOC_MMAP_THRESHOLD_": "131072"}
# Without this, glibc recycles small outputs but maps large ones afresh, a page fault per 4 KiB.
_KEEP_FREED = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def resident_mib(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def example(name: str, m: int) -> tuple[Operator, str]:
    """A call on m rows, and a chip that takes it."""
    x, codes = torch.randn(m, WIDTH).half(), torch.randint(-128, 128, (m, WIDTH), dtype=torch.int8)
    weight = torch.randint(-128, 128, (1024, WIDTH), dtype=torch.int8)
    step, scale, half = torch.ones(WIDTH).half(), torch.full((1024,), 1e-4), torch.float16
    experts = tagged(torch.randint(-128, 128, (2, WIDTH, 1024), dtype=torch.int8), NZ)
    totals, scales, token = torch.tensor([m // 2, m]), scale.repeat(2, 1), torch.ones(m)
    arguments: dict[str, tuple[Any, ...]] = {
        "npu_quantize": (x, step, None, torch.qint8),
        "_npu_quantize_per_tensor": (x, step, step.char(), codes),
        "npu_anti_quant": (codes, step.float()),
        "npu_trans_quant_param": (torch.rand(m, 1024),),
        "npu_quant_matmul": (codes, weight.T, scale),
        "npu_quant_matmul_dequant": (x, weight, scale),
        "npu_quant_grouped_matmul_dequant": (x, weight.repeat(2, 1, 1), scales, totals),
        "npu_weight_quant_batchmatmul": (x, weight.T, scale.half()),
        "atb_linear": (codes, weight, scale),
        "pypto_matmul": (codes, weight.T, half),
        "npu_grouped_matmul": ([codes], [experts]),
        "npu_grouped_matmul_swiglu_quant": (codes, experts, totals, scales, token),
        "npu_grouped_matmul_swiglu_quant_v2": (codes, [experts], [scales], token, totals),
        "npu_add_rms_norm_quant": (x, x.clone(), step, step.float(), None),
        "npu_add_rms_norm_dynamic_quant": (x, x.clone(), step),
        "npu_convert_weight_to_int4pack": ((codes >> 4).int(),),
        "npu_dtype_cast": (x, torch.bfloat16),
        "npu_format_cast": (codes, NZ),
    }
    options: dict[str, dict[str, Any]] = {
        "atb_linear": {"out_dtype": torch.bfloat16},
        "pypto_matmul": {"scale": 1e-4},
        "npu_grouped_matmul": {
            "scale": [scales],
            "per_token_scale": [token],
            "group_list": totals,
            "group_type": 0,
            "split_item": 2,
            "output_dtype": half,
        },
        "npu_dequant_swiglu_quant": {"quant_mode": 1},
    }
    chip = "310P" if name.endswith("matmul_dequant") else "A2"
    chip = "950" if name == "npu_dynamic_mx_quant" else chip
    chip = "950" if name == "npu_trans_quant_param" else chip  # for scales with several rows
    return make_call(name, arguments.get(name, (x,)), options.get(name, {})), chip


def footprints() -> dict[str, list[list[float]]]:
    """For each operator at 1024 and 10240 rows: peak extra MiB, and MiB of inputs and outputs."""
    found: dict[str, list[list[float]]] = {}
    for name in operators():
        for m in (128, 1024, 10240):  # the first builds tables and starts threads
            call, chip = example(name, m)
            npu = labkit.backend(chip)
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = resident_mib()
            outputs = npu.run(call)
            size = sum(t.nbytes for t in [*call.tensors().values(), *outputs.values()]) / MIB
            found.setdefault(name, []).append([resident_mib("VmHWM") - before, size])
            del outputs
    return {name: sizes[1:] for name, sizes in found.items()}


def times_ms() -> dict[str, list[float]]:
    """For each operator: ten calls on 1024 rows, each with its own inputs, and one on 10240."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tagged(tensor.clone(), format_of(tensor))

    def both(name: str) -> list[float]:
        (small, chip), (large, _) = example(name, 1024), example(name, 10240)
        run, parts = labkit.backend(chip).run, [small.map_tensors(copy) for _ in range(10)]
        return interleaved(lambda: [run(part) for part in parts], lambda: run(large))

    return {name: both(name) for name in operators()}


def growth_mib(study: str, setting: str, low: float, high: float) -> float:
    explorer, marks = labkit.explore(study), []
    for move in range(600):
        explorer.set(**{setting: low + (high - low) * (move * 0.618 % 1)})
        if move in (99, 599):
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # glibc's free lists swing by 10 MiB, with no trend
            marks.append(resident_mib())
    return marks[1] - marks[0]


def whole_numbers(study: str, shapes: dict[str, list[int]], dtype: str) -> list[float]:
    """Open a study on normal values, and compute all of it.

    Return the peak extra MiB, the inputs' MiB, and the seconds for the preview and the whole.
    """
    kind = getattr(torch, dtype)
    inputs = {name: torch.empty(shape, dtype=kind).normal_() for name, shape in shapes.items()}
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident_mib(), time.perf_counter()
    view = View(study_named(study), **inputs)
    view.sheet()
    opened = time.perf_counter()
    view.sheet(whole=True)
    size = sum(tensor.nbytes for tensor in inputs.values()) / MIB
    return [resident_mib("VmHWM") - before, size, opened - start, time.perf_counter() - opened]


def study_rows() -> Iterator[Row]:
    for study, shapes, dtype in _AT_THE_LIMIT:
        peak, size, preview_s, whole_s = in_child(whole_numbers, study, shapes, dtype)
        inputs = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        work = f"Whole numbers, `{study}`, {dtype} {inputs}"
        ours = f"{peak:.0f} MiB; opens in {preview_s:.0f} s, whole in {whole_s:.0f} s"
        allowed = GB / MIB + 3 * size
        beside = f"1 GB and 3 times the inputs, {allowed:.0f} MiB"
        yield Row(work, ours, beside, peak / allowed, 1, at_least=False)


def rows() -> Iterator[Row]:
    yield from study_rows()

    sizes = in_child(footprints, **_RETURN_FREED)
    name, (peak, size) = max(
        ((name, pair) for name, pairs in sizes.items() for pair in pairs),
        key=lambda i: i[1][0] / i[1][1],
    )
    work = f"Peak extra memory, worst operator (`{name}`)"
    yield Row(work, f"{peak:.0f} MiB", f"inputs and outputs, {size:.0f} MiB", peak / size, 2, False)
    name, (small, large) = max(sizes.items(), key=lambda item: item[1][1][0] / item[1][0][0])
    work = f"Memory at ten times the rows, worst (`{name}`)"
    yield Row(work, f"{large[0]:.0f} MiB", f"{small[0]:.0f} MiB", large[0] / small[0], 10, False)

    times = in_child(times_ms, **_KEEP_FREED)
    name, (ten, one) = max(times.items(), key=lambda item: item[1][1] / item[1][0])
    work = f"Time at ten times the rows, worst (`{name}`)"
    yield Row(work, f"{one:.0f} ms", f"{ten / 10:.1f} ms", 10 * one / ten, 10, False)

    for slider in (
        ("error", "clip", 0.1, 1),
        ("scales", "percentile", 90, 100),
        ("matmul", "smooth", 0, 1),
    ):
        grown = in_child(growth_mib, *slider)
        work = f"Growth over 500 moves, `{slider[0]}`"
        yield Row(work, f"{grown:.1f} MiB", "10 MiB", grown / 10, 1, False)
