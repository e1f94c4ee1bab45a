"""On this device, at how many tokens does an int8 matmul beat a float16 one?"""

from collections.abc import Callable
from typing import Any

import torch
from matplotlib.axes import Axes

from labkit.backends.base import Backend
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale
from labkit.explorer.study import Result, Study, StudySettings, Table, UnmetError, control
from labkit.explorer.style import BLUE, GREEN, ORANGE

_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
_LINES = {
    "float16_us": ("float16 matmul", "o-", ORANGE),
    "int8_us": ("npu_quant_matmul", "s-", BLUE),
    "with_quantize_us": ("with npu_quantize", "^--", GREEN),
}


class Settings(StudySettings):
    k: int = control(4096, "K", "The weight's input width", between=(256, 16384), step=256)
    n: int = control(4096, "N", "The weight's output width", between=(256, 16384), step=256)


def run(context: Context, settings: Settings) -> Result:
    npu = context.backend("auto")
    if not npu.measured:
        raise UnmetError(
            "Timing needs an Ascend NPU with CANN and torch_npu. The CPU model has no times to "
            "give. `labkit doctor` says what is missing."
        )
    table: Table = {"tokens": list(_TOKENS), **{column: [] for column in _LINES}}
    for done, m in enumerate(_TOKENS):
        context.progress(done / len(_TOKENS))
        for column, work in zip(_LINES, _work(npu, m, settings.k, settings.n), strict=True):
            table[column].append(npu.time_us(work))
    speed_up = table["float16_us"][-1] / table["with_quantize_us"][-1]
    return Result(
        "Time of an int8 matmul against a float16 one",
        f"At {_TOKENS[-1]} tokens, quantizing and multiplying runs at {speed_up:.2f} times the "
        "speed of float16. Each point is the median of 20 synchronized calls, launch included.",
        npu.label,
        f"random values, K = {settings.k}, N = {settings.n}",
        {"speed_up": speed_up},
        {"times": table},
    )


def _work(npu: Backend, m: int, k: int, n: int) -> list[Callable[[], object]]:
    """Straight calls of torch_npu, since labkit's checks would add to the time of a small call."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (npu.place(torch.randn(s, generator=generator).half()) for s in ((m, k), (n, k)))
    step = npu.place(torch.full((k,), 25.0).half())
    words = npu.npu_trans_quant_param(npu.place(torch.full((n,), 1e-3)))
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


def time_by_shape(result: Result, axes: Axes) -> Frame:
    table = result.tables["times"]
    for column, (label, line, colour) in _LINES.items():
        axes.plot(table["tokens"], table[column], line, color=colour, label=label, ms=4)
    times = [time for column in _LINES for time in table[column]]
    x = Scale("Tokens (M)", (0.8, 1.25 * _TOKENS[-1]), log=True)
    return Frame("Time by shape", x, Scale("Time (µs)", (min(times) / 4, max(times) * 4), log=True))


STUDY = Study("timing", Settings, run, [[time_by_shape]], slow=True)
