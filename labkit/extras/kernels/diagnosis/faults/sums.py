"""Faults of the loop over K. Each sums a part of K, which is modelled by zeroing the rest."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from labkit.ascend.cube import Matrix, is_transposed
from labkit.ascend.formats.records import Format
from labkit.ascend.operator import Operator
from labkit.extras.kernels.diagnosis.causes import Variant, activations, edited, held

Part = Callable[[int], slice]  # what is summed, of a K of this size
_TILES = (16, 32, 64, 128, 256, 512, 1024)
_MAX_EVEN_SPLIT = 8


def partial_sums(call: Operator) -> Iterator[Variant]:
    """Yield a loop that is one value short, drops its last tile, or keeps only its last tile."""
    name, weights = activations(call), held(call, call.roles.weight)
    if not weights or not (operands := held(call, name)):
        return
    axis = -2 if call.arguments().get("a_trans") else -1
    if "quantized_weight" in call.arguments():
        # This operator quantizes x itself, and would find other peaks. Its weight is [N, K].
        name, operands = call.roles.weight, weights
    fmt = call.code_formats().get(name or "")
    depths = [Matrix(operand, fmt).shape[axis] for operand in operands]

    def summing(cause: str, story: str, part: Part) -> Iterator[Variant]:
        return edited(call, cause, story, name, partial(_zero_outside, part, fmt, axis))

    k = depths[0]
    yield from summing("k-off-by-one", f"stops one value short of K = {k}", lambda _: slice(-1))
    yield from summing("k-off-by-one", f"skips the first of K = {k}", lambda _: slice(1, None))
    for tiles in _tiles_by_last(depths):
        last = k - _last_tile(tiles[0], k).start
        story = f"drops the last {last} of K = {k}"
        yield from summing("k-tile", story, partial(_all_but_last_tile, tiles[0]))
        sizes = " or ".join(map(str, tiles))
        story = f"overwrites the sum with each K tile of {sizes}, leaving the last {last} of {k},"
        yield from summing("k-overwrite", story, partial(_last_tile, tiles[0]))


def _tiles_by_last(depths: list[int]) -> list[list[int]]:
    """Return the likely tile sizes, grouped where their last tile is the same."""
    k = max(depths)
    even = [k // n for n in range(2, _MAX_EVEN_SPLIT + 1) if k % (n * _TILES[0]) == 0]
    groups: dict[tuple[int, ...], list[int]] = {}
    for tile in sorted({*_TILES, *even}):
        if 0 < tile < k:
            starts = tuple(_last_tile(tile, depth).start for depth in depths)
            groups.setdefault(starts, []).append(tile)
    return list(groups.values())


def _last_tile(tile: int, k: int) -> slice:
    return slice((k - 1) // tile * tile, k)


def _all_but_last_tile(tile: int, k: int) -> slice:
    return slice(_last_tile(tile, k).start)


def _zero_outside(part: Part, fmt: Format | None, axis: int, operand: Tensor) -> Tensor:
    matrix = Matrix(operand, fmt)
    k = matrix.shape[axis]
    kept = torch.zeros(k, dtype=torch.uint8)
    kept[part(k)] = 1
    if matrix.per_element > 1 and axis == (-2 if is_transposed(operand) else -1):
        mask = kept[0::2] * 0x0F + kept[1::2] * 0xF0
    else:
        mask = (kept * 0xFF).repeat_interleave(operand.itemsize)
    lines = operand.movedim(axis, -1).clone(memory_format=torch.contiguous_format)
    masked = (lines.view(torch.uint8) & mask).view(operand.dtype).movedim(-1, axis)
    return torch.empty_like(operand).copy_(masked)  # strides say along which axis it is packed
