"""Cube tile shapes and the buffers that they must fit (pypto: set_cube_tile_shapes, A2A3.ini)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from labkit.errors import ContractError
from labkit.formats.sizes import round_up
from labkit.ops.core.contract import need

KIB = 1024


class Tiles(NamedTuple):
    """[L0, L1] along each axis."""

    m: tuple[int, int] = (128, 128)
    k: tuple[int, int] = (128, 128)
    n: tuple[int, int] = (128, 128)


@dataclass(frozen=True)
class Buffer:
    name: str
    used: int  # bytes
    capacity: int
    holds: str


def read_tiles(tiles: Any) -> Tiles:
    """Tiles from None, {"m": [L0, L1], "k": ..., "n": ...}, or three such pairs in that order."""
    if tiles is None:
        return Tiles()
    try:
        pairs = [tiles[axis] for axis in "mkn"] if isinstance(tiles, dict) else tiles
        m, k, n = ((int.__index__(inner), int.__index__(outer)) for inner, outer in pairs)
    except (KeyError, TypeError, ValueError):
        example = '{"m": [128, 128], "k": [64, 256], "n": [128, 128]}'
        raise ContractError(f"tiles is {tiles!r}, but must look like {example}.") from None
    return Tiles(m, k, n)


def buffers(tiles: Tiles, element_bytes: int, *, bias: bool, scales: bool) -> list[Buffer]:
    unit = 32 if element_bytes == 1 else 16
    m0, m1 = (round_up(size, unit) for size in tiles.m)
    k0, k1 = (round_up(size, unit) for size in tiles.k)
    n0, n1 = (round_up(size, unit) for size in tiles.n)
    return [
        Buffer("L0A", m0 * k0 * element_bytes, 64 * KIB, "mL0 x kL0"),
        Buffer("L0B", n0 * k0 * element_bytes, 64 * KIB, "nL0 x kL0"),
        Buffer("L0C", m0 * n0 * 4, 128 * KIB, "mL0 x nL0"),
        Buffer("L1", (m1 + n1) * k1 * element_bytes, 512 * KIB, "(mL1 + nL1) x kL1"),
        Buffer("bias", tiles.n[0] * 4 if bias else 0, KIB, "nL0"),
        Buffer("scale", tiles.n[0] * 8 if scales else 0, 2 * KIB, "nL0"),
    ]


def check_tiles(
    tiles: Tiles, element_bytes: int, *, a_trans: bool, bias: bool, scales: bool
) -> None:
    for axis, (inner, outer) in zip("mkn", tiles, strict=True):
        need(inner > 0, f"tile {axis}L0 is {inner}, but must be positive.")
        need(
            outer > 0 and outer % inner == 0,
            f"tile {axis}L1 is {outer}, but must be a positive multiple of {axis}L0 = {inner}.",
        )
        row = 32 // element_bytes
        unit = max(16, row)
        if axis == "m":
            unit = row if a_trans else 1
        need(
            inner % unit == 0,
            f"tile {axis}L0 is {inner}, but must be a multiple of {unit} elements, since the "
            "cube unit moves whole 32-byte rows.",
        )
    for buffer in buffers(tiles, element_bytes, bias=bias, scales=scales):
        need(
            buffer.used <= buffer.capacity,
            f"the tiles need {buffer.used / KIB:g} KiB of the {buffer.name} buffer, which holds "
            f"{buffer.capacity // KIB} KiB. Shrink {buffer.holds}.",
        )
