"""On this device, at how many tokens does an int8 matmul beat a float16 one?"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from labkit.ascend.backends.base import Backend
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, decades
from labkit.explorer.drawing.style import BLUE, GREEN, ORANGE
from labkit.explorer.result import Result, Table, measure
from labkit.explorer.study import Study, StudySettings, UnmetError, control

_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)


def _width(letter: str, side: str) -> Any:
    return control(
        4096, letter, f"The weight's {side} width",
        between=(256, 16384), step=256, role="data", axis=f"{letter} ({side} channels)",
    )  # fmt: skip


class Settings(StudySettings):
    k: int = _width("K", "input")
    n: int = _width("N", "output")


@dataclass(frozen=True, eq=False)
class Times(Table):
    tokens: list[int]
    float16_us: np.ndarray
    int8_us: np.ndarray
    with_quantize_us: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Timing(Result):
    speed_up: float = measure("Speed against float16", best="highest")
    times: Times


def run(context: Context, settings: Settings) -> Timing:
    """Time both matmuls on the device, at each number of tokens."""
    npu = context.backend("auto")
    if not npu.measured:
        raise UnmetError(
            "Timing needs an Ascend NPU with CANN and torch_npu. The CPU model has no times to "
            "give. `labkit doctor` says what is missing."
        )
    rows = []
    for done, m in enumerate(_TOKENS):
        context.progress(done / len(_TOKENS))
        rows.append([npu.time_us(work) for work in _work(npu, m, settings.k, settings.n)])
    float16_us, int8_us, with_quantize_us = np.transpose(rows)
    speed_up = float(float16_us[-1] / with_quantize_us[-1])
    return Timing(
        title="Time of an int8 matmul against a float16 one",
        summary=f"At {_TOKENS[-1]} tokens, quantizing and multiplying runs at {speed_up:.2f} times "
        "the speed of float16. Each point is the median of 20 synchronized calls, launch included.",
        origin=npu.label,
        data=f"random values, K = {settings.k}, N = {settings.n}",
        speed_up=speed_up,
        times=Times(list(_TOKENS), float16_us, int8_us, with_quantize_us),
    )


def _work(npu: Backend, m: int, k: int, n: int) -> list[Callable[[], object]]:
    """The float16 matmul, the int8 one, and that with its quantizer.

    They call torch_npu straight, since labkit's checks would add to the time of a small call.
    """
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        npu.place(torch.randn(rows, k, generator=generator, dtype=torch.float16)) for rows in (m, n)
    )
    step = npu.place(torch.full((k,), 25.0, dtype=torch.float16))
    words = npu.npu_trans_quant_param(npu.place(torch.full((n,), 1e-3, dtype=torch.float32)))
    codes, weight_codes = (
        npu.npu_quantize(t, step, None, torch.qint8, -1, False) for t in (x, weight)
    )
    npu.npu_quant_matmul(codes, weight_codes.T, words, output_dtype=torch.float16)  # the contract
    vendor: Any = npu.torch_npu

    def matmul(left: torch.Tensor) -> object:
        return vendor.npu_quant_matmul(left, weight_codes.T, words, output_dtype=torch.float16)

    return [
        lambda: x @ weight.T,
        lambda: matmul(codes),
        lambda: matmul(vendor.npu_quantize(x, step, None, torch.qint8, -1, False)),
    ]


def time_by_shape(result: Timing, axes: Axes) -> Frame:
    table, points = result.times, []
    for label, times, marker, colour in (
        ("float16 matmul", table.float16_us, "o", ORANGE),
        ("npu_quant_matmul", table.int8_us, "s", BLUE),
        ("with npu_quantize", table.with_quantize_us, "^", GREEN),
    ):
        marks.line(axes, table.tokens, times, colour, marker=marker, ms=4, label=label)
        points += [(m, time, f"{time:,.0f}") for m, time in zip(table.tokens, times, strict=True)]
    marks.point_values(axes, points)
    x = Scale("Tokens (M)", (0.8, 1.25 * _TOKENS[-1]), log=True)
    return Frame(
        "Time by shape", x, Scale("Time (µs)", decades([t for _, t, _ in points]), log=True)
    )


STUDY = Study("timing", Settings, run, [[time_by_shape]], slow=True)
