"""How long does PyPTO's timing model say that an int8 matmul takes, by tile shape?"""

import math
from functools import partial
from typing import Any

import torch
from matplotlib.axes import Axes

from labkit.device.simulation import Simulation, missing_tool, simulate
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, round_up
from labkit.explorer.study import Result, Study, StudySettings, Table, UnmetError, control
from labkit.explorer.style import BLUE, ORANGE, RED
from labkit.ops.pypto_matmul.operator import PyptoMatmul

_COMPARED = [(64, 64, 64), (128, 128, 128), (128, 256, 256)]


def _tile(axis: str) -> Any:
    return control(128, f"Tile {axis}", f"The cube tile along {axis}", between=(32, 512), step=32)


class Settings(StudySettings):
    size: int = control(512, "M = K = N", "The matmul's size", between=(128, 1024), step=128)
    m: int = _tile("m")
    k: int = _tile("k")
    n: int = _tile("n")


def run(context: Context, settings: Settings) -> Result:
    if problem := missing_tool():
        raise UnmetError(problem)
    chosen, size = (settings.m, settings.k, settings.n), settings.size
    shapes, found = list(dict.fromkeys([chosen, *_COMPARED])), {}
    for done, shape in enumerate(shapes):
        context.progress(done / len(shapes))
        found[shape] = context.cached("runs", (size, shape), partial(_run, size, shape), keep=16)
    names = {shape: "x".join(map(str, shape)) for shape in sorted(shapes, key=math.prod)}
    now, best = found[chosen], min(found, key=lambda shape: found[shape].time_us)
    tables: dict[str, Table] = {
        "tiles": {
            "tile": list(names.values()),
            "time_us": [found[shape].time_us for shape in names],
            "chosen": [shape == chosen for shape in names],
        },
        "timeline": {
            key: [getattr(t, key) for t in now.tasks] for key in ("core", "start_us", "time_us")
        },
    }
    cores = len({task.core for task in now.tasks})
    return Result(
        "Simulated time of a PyPTO int8 matmul, by tile shape",
        f"Tiles of {names[chosen]} take {now.time_us:.2f} µs, as {len(now.tasks)} tasks on {cores} "
        f"cores. The fastest here is {names[best]}, at {found[best].time_us:.2f} µs.",
        "simulated by PyPTO's timing model, not measured on a device",
        f"int8 {size}x{size}x{size}, weight stored as [N, K], int32 output",
        {"time_us": now.time_us, "tasks": len(now.tasks), "cores": cores},
        tables,
    )


def _run(size: int, shape: tuple[int, int, int]) -> Simulation:
    a = torch.zeros(size, size, dtype=torch.int8)  # the timing model reads no values
    return simulate(
        PyptoMatmul(a, a, torch.int32, b_trans=True, tiles=[(side, side) for side in shape])
    )


def time_by_tile(result: Result, axes: Axes) -> Frame:
    table = result.tables["tiles"]
    limits, notes = (0, round_up(max(table["time_us"]))), [f"{t:.2f}" for t in table["time_us"]]
    colours = [RED if chosen else BLUE for chosen in table["chosen"]]
    y = marks.bars(axes, table["tile"], table["time_us"], notes, colours, limits)
    return Frame("Time by tile shape (mxkxn)", Scale("Simulated time (µs)", limits), y)


def core_timeline(result: Result, axes: Axes) -> Frame:
    tasks = list(zip(*result.tables["timeline"].values(), strict=True))
    cores = sorted({core for core, *_ in tasks}, key=lambda core: (len(core), core))
    origin = min((start for _, start, _ in tasks), default=0)
    for row, core in enumerate(cores):
        spans = sorted((start - origin, time) for name, start, time in tasks if name == core)
        axes.broken_barh(spans, (row - 0.4, 0.8), facecolors=(BLUE, ORANGE))
    end = max((start - origin + time for _, start, time in tasks), default=1)
    y = Scale("Core", (len(cores) - 0.5, -0.5), whole=True)
    return Frame(
        "The chosen tiles' tasks, in alternating colours",
        Scale("Simulated time (µs)", (0, 1.03 * end)),
        y,
    )


STUDY = Study("simulation", Settings, run, [[time_by_tile, core_timeline]], slow=True)
