"""Run a model over cache-sized pieces, and keep only the stages asked for."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from labkit.ascend.operator import Stages

# A float32 piece is 2 MiB: it stays in cache between passes, and the cost of a call is small.
PIECE = 2**19

Index = tuple[Any, ...]  # batch positions, then a slice of rows and a slice of columns


def by_rows(
    kernel: Callable[[slice], Stages], shape: Sequence[int], keep: Collection[str]
) -> Stages:
    """Join what `kernel` gives for runs of rows. Each stage has one entry per row."""
    rows, width = shape[0], max(1, math.prod(shape[1:]))
    return _join(kernel, spans(rows, max(1, PIECE // width)), keep, (rows,))


def by_tiles(
    kernel: Callable[[Index], Stages],
    shape: Sequence[int],
    keep: Collection[str],
    tile: tuple[int, int] | None = None,
) -> Stages:
    """Join what `kernel` gives for tiles of a [..., M, N] result. Each stage has that shape."""
    *batch, rows, columns = shape
    tall, wide = tile or (max(1, PIECE // columns), PIECE)
    tiles = itertools.product(*map(range, batch), spans(rows, tall), spans(columns, wide))
    return _join(kernel, tiles, keep, tuple(shape))


def once_per_band(read: Callable[[Index], Tensor]) -> Callable[[Index], Tensor]:
    """Wrap `read`, which ignores a tile's columns, so that tiles side by side share one result."""
    band: Index | None = None
    result: Tensor

    def shared(index: Index) -> Tensor:
        nonlocal band, result
        if band != index[:-1]:
            band, result = index[:-1], read(index)
        return result

    return shared


def block_tile(width: int, tall: int, wide: int) -> tuple[int, int]:
    """Choose a tile of about one piece, in whole `tall` x `wide` blocks, for `width` columns."""
    blocks_down = max(1, PIECE // width // tall)
    blocks_across = max(1, PIECE // tall // wide)
    return blocks_down * tall, blocks_across * wide


def spans(size: int, step: int) -> list[slice]:
    """Cut range(size) into slices of `step`. A size of 0 gives one empty slice."""
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]


def _join(
    kernel: Callable[[Any], Stages],
    pieces: Iterable[Any],
    keep: Collection[str],
    shape: tuple[int, ...],
) -> Stages:
    whole: Stages = {}
    for piece in pieces:
        for name, part in kernel(piece).items():
            if name not in keep:
                continue
            if name not in whole:
                rest = part.shape[1:] if len(shape) == 1 else ()
                whole[name] = part.new_empty((*shape, *rest))
            whole[name][piece] = part
    return whole
