"""Do these cube tiles fit the chip's buffers?"""

from typing import Any, Literal

from matplotlib.axes import Axes

from labkit.data.tensors import read_dtype
from labkit.errors import ContractError
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale
from labkit.explorer.study import Result, Study, StudySettings, control
from labkit.explorer.style import BLUE, INK, RED
from labkit.ops.pypto_matmul.tiles import KIB, Tiles, buffers, check_tiles


def _inner(axis: str) -> Any:
    return control(128, f"{axis}L0", f"The L0 tile along {axis}", between=(16, 512), step=16)


def _outer(axis: str) -> Any:
    return control(1, f"{axis}L1 / {axis}L0", "How many L0 tiles an L1 tile holds", between=(1, 8))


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


def run(context: Context, settings: Settings) -> Result:
    sizes = {axis: getattr(settings, axis) for axis in "mkn"}
    tiles = Tiles(
        *((size, size * getattr(settings, f"{axis}_tiles")) for axis, size in sizes.items())
    )
    width, has = (
        read_dtype(settings.dtype).itemsize,
        settings.model_dump(include={"bias", "scales"}),
    )
    found = buffers(tiles, width, **has)
    fullest, refusal = max(found, key=lambda buffer: buffer.used / buffer.capacity), ""
    try:
        check_tiles(tiles, width, a_trans=settings.a_trans, **has)
    except ContractError as error:
        refusal = f"Refused: {error}"
    table = {
        "buffer": [buffer.name for buffer in found],
        "holds": [buffer.holds for buffer in found],
        "used_kib": [buffer.used / KIB for buffer in found],
        "capacity_kib": [buffer.capacity / KIB for buffer in found],
    }
    return Result(
        f"Buffer use of {settings.dtype} cube tiles",
        refusal
        or f"They fit. The fullest buffer is {fullest.name}, at "
        f"{fullest.used / fullest.capacity:.0%}.",
        "modelled from PyPTO's tile rules and the buffer sizes of A2 and A3",
        f"tiles={ {axis: list(pair) for axis, pair in tiles._asdict().items()} }",
        {
            "fits": not refusal,
            **{f"{buffer.name}_share": buffer.used / buffer.capacity for buffer in found},
        },
        {"buffers": table},
    )


def buffer_use(result: Result, axes: Axes) -> Frame:
    rows = list(zip(*result.tables["buffers"].values(), strict=True))
    percents = [100 * used / capacity for *_, used, capacity in rows]
    names = [f"{name}: {holds}" for name, holds, *_ in rows]
    colours = [RED if percent > 100 else BLUE for percent in percents]
    y = marks.bars(
        axes, names, [min(p, 160) for p in percents], [""] * len(rows), colours, (0, 200)
    )
    for row, (*_, used, capacity) in enumerate(rows):
        axes.text(162, row, f"{used:g} of {capacity:g} KiB", va="center_baseline")
    axes.plot([100, 100], y.limits, "--", color=INK, lw=1, label="capacity")
    return Frame(
        "Each buffer against its capacity",
        Scale("Use (% of capacity, drawn up to 160)", (0, 200)),
        y,
    )


STUDY = Study("tiles", Settings, run, [[buffer_use]])
