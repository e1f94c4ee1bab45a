"""Do these cube tiles fit the chip's buffers?"""

from dataclasses import dataclass
from typing import Any, Literal

from matplotlib.axes import Axes

from labkit.ascend.ops.pypto_matmul import KIB, Tiles, buffers, check_tiles
from labkit.errors import ContractError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.style import BLUE, INK, RED
from labkit.explorer.result import Result, Table, measure
from labkit.explorer.study import Preset, Study, StudySettings, control
from labkit.files.tensors import read_dtype


def _inner(axis: str) -> Any:
    return control(
        128, f"{axis}L0", f"The L0 tile along {axis}",
        between=(16, 512), step=16, axis=f"{axis}L0 (elements)",
    )  # fmt: skip


def _outer(axis: str) -> Any:
    return control(
        1, f"{axis}L1 / {axis}L0", "How many L0 tiles an L1 tile holds",
        between=(1, 8), axis=f"{axis}L1 (L0 tiles)",
    )  # fmt: skip


class Settings(StudySettings):
    m: int = _inner("m")
    k: int = _inner("k")
    n: int = _inner("n")
    m_tiles: int = _outer("m")
    k_tiles: int = _outer("k")
    n_tiles: int = _outer("n")
    dtype: Literal["int8", "float16", "bfloat16", "float32"] = control(
        "int8", "Dtype", "Of a and b"
    )
    a_trans: bool = control(False, "a is transposed", "Then mL0 must fill 32-byte rows too")
    bias: bool = control(True, "Bias", "Needs the bias buffer")
    scales: bool = control(True, "Channel scales", "Need the scale buffer")


@dataclass(frozen=True, eq=False)
class Buffers(Table):
    buffer: list[str]
    holds: list[str]
    used_kib: list[float]
    capacity_kib: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit(Result):
    fullest_share: float = measure("The fullest buffer's use", "%", "lowest")
    fits: bool = measure("Fits")
    each: dict[str, float]
    buffers: Buffers


def run(context: Context, settings: Settings) -> Fit:
    """Work out each buffer's use, and whether PyPTO accepts the tiles."""
    sizes = {axis: getattr(settings, axis) for axis in "mkn"}
    tiles = Tiles(
        *((size, size * getattr(settings, f"{axis}_tiles")) for axis, size in sizes.items())
    )
    width = read_dtype(settings.dtype).itemsize
    has = settings.model_dump(include={"bias", "scales"})
    found = buffers(tiles, width, **has)
    fullest, refusal = max(found, key=lambda buffer: buffer.used / buffer.capacity), ""
    try:
        check_tiles(tiles, width, a_trans=settings.a_trans, **has)
    except ContractError as error:
        refusal = str(error)
    share = fullest.used / fullest.capacity
    verdict = f"They fit. The fullest buffer is {fullest.name}, at {share:.0%}."
    turned = ", with a transposed" if settings.a_trans else ""
    return Fit(
        title=f"Buffer use of {settings.dtype} cube tiles{turned}",
        summary=f"Refused: {refusal}" if refusal else verdict,
        origin="modelled from PyPTO's tile rules and the buffer sizes of A2 and A3",
        data=f"tiles={ {axis: list(pair) for axis, pair in tiles._asdict().items()} }",
        refusal=refusal,
        fullest_share=share,
        fits=not refusal,
        each={f"{buffer.name}_share": buffer.used / buffer.capacity for buffer in found},
        buffers=Buffers(
            buffer=[buffer.name for buffer in found],
            holds=[buffer.holds for buffer in found],
            used_kib=[buffer.used / KIB for buffer in found],
            capacity_kib=[buffer.capacity / KIB for buffer in found],
        ),
    )


def buffer_use(result: Fit, axes: Axes) -> Frame:
    table = result.buffers
    sizes = list(zip(table.used_kib, table.capacity_kib, strict=True))
    percents = [100 * used / capacity for used, capacity in sizes]
    names = [
        f"{name}: {holds} ({used:g} of {capacity:g} KiB)"
        for name, holds, (used, capacity) in zip(table.buffer, table.holds, sizes, strict=True)
    ]
    colours = [RED if percent > 100 else BLUE for percent in percents]
    y = marks.bars(axes, names, percents, [f"{percent:.0f}%" for percent in percents], colours)
    marks.rule(axes, 100, INK, label="capacity")
    return Frame("Each buffer against its capacity", Scale("Use (%)", from_zero(percents, 110)), y)


PRESETS = [
    Preset("Too wide", "256 x 256 sums need twice what L0C holds.", {"m": 256, "n": 256}),
    Preset("Full", "128 x 256 x 256 tiles just fit: L0B and L0C are full.", {"k": 256, "n": 256}),
]
STUDY = Study("tiles", Settings, run, [[buffer_use]], presets=PRESETS)
