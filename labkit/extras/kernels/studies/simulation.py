"""How long does PyPTO's timing model say that an int8 matmul takes, by tile shape?"""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes

from labkit.ascend.ops.pypto_matmul import PyptoMatmul
from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.spots import Spots, note
from labkit.explorer.drawing.style import BLUE, ORANGE, RED
from labkit.explorer.result import Result, Table, measure
from labkit.explorer.study import Study, StudySettings, UnmetError, control
from labkit.extras.kernels.simulation import Simulation, missing_tool, simulate

_MOST_SHAPES = 12


class TileShape(NamedTuple):
    m: int
    k: int
    n: int


def _tile(axis: str) -> Any:
    return control(
        128, f"Tile {axis}", f"The cube tile along {axis}",
        between=(32, 512), step=32, axis=f"Tile along {axis} (elements)",
    )  # fmt: skip


class Settings(StudySettings):
    size: int = control(
        512, "M = K = N", "The matmul's size",
        between=(128, 1024), step=128, role="data", axis="M = K = N (elements)",
    )  # fmt: skip
    m: int = _tile("m")
    k: int = _tile("k")
    n: int = _tile("n")
    beside: str = control(
        "64x64x64 128x128x128 128x256x256", "Beside", "Tiles to compare with; each run joins them",
        role="view",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class TileTimes(Table):
    tile: list[str]
    time_us: list[float]
    chosen: list[bool]


@dataclass(frozen=True, eq=False)
class Timeline(Table):
    core: list[str]
    start_us: list[float]
    time_us: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Simulated(Result):
    time_us: float = measure("Simulated time", "µs", "lowest")
    tasks: int = measure("Tasks")
    cores: int = measure("Cores")
    tiles: TileTimes
    timeline: Timeline


def run(context: Context, settings: Settings) -> Simulated:
    chosen, size = TileShape(settings.m, settings.k, settings.n), settings.size
    shapes = [*dict.fromkeys([*_read_shapes(settings.beside), chosen])]
    if len(shapes) > _MOST_SHAPES:
        raise LabError(f"At most {_MOST_SHAPES} tiles can be shown. Take some out of Beside.")
    if problem := missing_tool():
        raise UnmetError(problem)
    found = {}
    for done, shape in enumerate(reversed(shapes)):  # the new one first, as it may be refused
        context.progress(done / len(shapes))
        found[shape] = context.cached("runs", (size, shape), partial(_run, size, shape), keep=64)
    now, best = found[chosen], min(found, key=lambda shape: found[shape].time_us)
    by_size, cores = sorted(shapes, key=math.prod), len({task.core for task in now.tasks})
    return Simulated(
        title="Simulated time of a PyPTO int8 matmul, by tile shape",
        summary=f"Tiles of {_name(chosen)} take {now.time_us:.2f} µs, as {len(now.tasks)} tasks on "
        f"{cores} cores. The fastest here is {_name(best)}, at {found[best].time_us:.2f} µs.",
        origin="simulated by PyPTO's timing model, not measured on a device",
        data=f"int8 {size}x{size}x{size}, weight stored as [N, K], int32 output",
        remember={"beside": " ".join(map(_name, shapes))},
        time_us=now.time_us,
        tasks=len(now.tasks),
        cores=cores,
        tiles=TileTimes(
            tile=list(map(_name, by_size)),
            time_us=[found[shape].time_us for shape in by_size],
            chosen=[shape == chosen for shape in by_size],
        ),
        timeline=Timeline(
            core=[task.core for task in now.tasks],
            start_us=[task.start_us for task in now.tasks],
            time_us=[task.time_us for task in now.tasks],
        ),
    )


def _read_shapes(text: str) -> list[TileShape]:
    words = text.replace(",", " ").split()
    for word in words:
        if not re.fullmatch(r"\d{1,4}x\d{1,4}x\d{1,4}", word):
            raise LabError(f"beside holds {word!r}. Write each tile as m, k and n: 128x256x256.")
    return [TileShape(*map(int, word.split("x"))) for word in words]


def _name(shape: TileShape) -> str:
    return "x".join(map(str, shape))


def _run(size: int, shape: TileShape) -> Simulation:
    a = torch.zeros(size, size, dtype=torch.int8)  # the timing model reads no values
    return simulate(
        PyptoMatmul(a, a, torch.int32, b_trans=True, tiles=[(side, side) for side in shape])
    )


def time_by_tile(result: Simulated, axes: Axes) -> Frame:
    table = result.tiles
    colours = [RED if chosen else BLUE for chosen in table.chosen]
    y = marks.bars(axes, table.tile, table.time_us, [f"{t:.2f}" for t in table.time_us], colours)
    x = Scale("Simulated time (µs)", from_zero(table.time_us))
    return Frame("Time by tile shape (m x k x n)", x, y)


def core_timeline(result: Simulated, axes: Axes) -> Frame:
    timeline = result.timeline
    tasks = list(zip(timeline.core, timeline.start_us, timeline.time_us, strict=True))
    cores = sorted({core for core, *_ in tasks}, key=lambda core: (len(core), core))
    origin = min((start for _, start, _ in tasks), default=0)
    for row, core in enumerate(cores):
        spans = sorted((start - origin, time) for name, start, time in tasks if name == core)
        axes.broken_barh(spans, (row - 0.4, 0.8), facecolors=(BLUE, ORANGE))
        starts, times = np.transpose(spans)
        spots = Spots({"Core": core, "Start (µs)": starts, "Time (µs)": times})
        rows = np.full(len(spans), row)
        note(axes, "boxes", (starts, starts + times), (rows - 0.4, rows + 0.4), spots)
    end = max((start - origin + time for _, start, time in tasks), default=1)
    y = Scale("Core", (len(cores) - 0.5, -0.5), whole=True)
    return Frame(
        "The chosen tiles' tasks on each core",
        Scale("Simulated time (µs)", (0, 1.03 * end)),
        y,
    )


STUDY = Study("simulation", Settings, run, [[time_by_tile, core_timeline]], slow=True)
