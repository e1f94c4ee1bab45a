"""The right values in the wrong order or form: nibbles, rows for columns, and NZ for ND."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from labkit.ascend.formats.packing import as_bytes, round_up, swap_nibbles
from labkit.ascend.formats.records import INT4
from labkit.ascend.layouts import NZ_ROW_BYTES, NZ_ROWS, format_of, tagged
from labkit.ascend.operator import Operator, Stages
from labkit.extras.kernels.diagnosis.causes import (
    Variant,
    activations,
    each,
    edited,
    held,
    main_outputs,
)

Change = Callable[[Tensor], Tensor]


def nibbles(call: Operator) -> Iterator[Variant]:
    """Yield four-bit codes that are packed in another order."""
    changes = {"swaps the nibbles of {}": swap_nibbles, "reverses the nibbles of {}": _reverse}
    for name, fmt in call.code_formats().items():
        for story, change in changes.items() if fmt.bits == 4 else ():
            yield from edited(call, "nibble-order", story, name, _keep_strides(change))


def offset_nibbles(call: Operator) -> Iterator[Variant]:
    """Yield int4 codes that are stored with 8 added, in each tensor and in both operands."""
    change, story = _keep_strides(_plus_eight), "takes the int4 codes of {} to have 8 added"
    names = [name for name, fmt in call.code_formats().items() if fmt is INT4]
    for name in names:
        yield from edited(call, "int4-offset", story, name, change)
    if len(operands := [name for name in names if held(call, name)]) == 2:
        edits = tuple((name, each(change)) for name in operands)
        yield Variant(("int4-offset",), story.format(" and ".join(operands)), inputs=edits)


def transposed(call: Operator) -> Iterator[Variant]:
    """Yield each operand read transposed, and the output written so."""
    for misread in (as_column_major, as_row_major):
        yield from _read(call, "transposed", "reads {} transposed", call.roles.weight, misread)
        yield from _read(call, "transposed", "reads {} transposed", activations(call), misread)
        yield _written(call, "transposed", "writes its output transposed", misread)


def fractal(call: Operator, expected: Stages) -> Iterator[Variant]:
    """Yield NZ memory read as ND, the reverse, and an output that is left in NZ."""
    weight, x = call.roles.weight, activations(call)
    for name in (weight, x) if weight else ():
        story = "reads {} as ND, though it is stored as NZ,"
        for order in _nz_orders(held(call, name)):
            yield from _read(call, "layout", story, name, order)
        if name == x:
            continue
        for order in _nz_orders([tensor.mT for tensor in held(call, name) if tensor.dim() > 1]):
            yield from _read(call, "layout", story, name, partial(_turned, order))
        story = "reads {} as NZ, though it is stored as ND,"
        for width in _widths(held(call, name)):
            yield from _read(call, "layout", story, name, partial(_from_nz, width))
    for order in _nz_orders([expected[name] for name in main_outputs(call)]):
        yield _written(call, "layout", "leaves its output in NZ order", order)


def as_column_major(tensor: Tensor) -> Tensor:
    """Read row-major values as if they were column-major."""
    return tensor.reshape(tensor.mT.shape).mT


def as_row_major(tensor: Tensor) -> Tensor:
    """Read column-major values as if they were row-major."""
    return tensor.mT.reshape(tensor.shape)


def _read(
    call: Operator, cause: str, story: str, name: str | None, change: Change
) -> Iterator[Variant]:
    change = _keep_strides(_of_matrices(change))
    yield from edited(call, cause, story, name, change, mixes_rows=name != call.roles.weight)


def _written(call: Operator, cause: str, story: str, change: Change) -> Variant:
    edits = tuple((name, _of_matrices(change)) for name in main_outputs(call))
    return Variant((cause,), story, outputs=edits, mixes_rows=True)


def _widths(tensors: list[Tensor]) -> list[int]:
    """Return the widths that NZ's strips of columns may have: a square tile's, or 32 bytes."""
    return sorted({NZ_ROWS, NZ_ROW_BYTES // tensors[0].itemsize}) if tensors else []


def _nz_orders(tensors: list[Tensor]) -> Iterator[Change]:
    for width in _widths(tensors):
        yield partial(_to_nz, width)
        if any(t.dim() > 1 and (t.shape[-2] % NZ_ROWS or t.shape[-1] % width) for t in tensors):
            yield partial(_to_padded_nz, width)


def _to_nz(width: int, matrix: Tensor) -> Tensor:
    strips = [strip.flatten(-2) for strip in matrix.split(width, -1)]
    return torch.cat(strips, -1).reshape(matrix.shape)


def _to_padded_nz(width: int, matrix: Tensor) -> Tensor:
    """The start of the buffer in which zeros fill up the tiles at the edges."""
    *batch, rows, columns = matrix.shape
    padded = matrix.new_zeros(*batch, round_up(rows, NZ_ROWS), round_up(columns, width))
    padded[..., :rows, :columns] = matrix
    return _to_nz(width, padded).flatten(-2)[..., : rows * columns].reshape(matrix.shape)


def _from_nz(width: int, matrix: Tensor) -> Tensor:
    rows = matrix.shape[-2]
    strips = matrix.flatten(-2).split(rows * width, -1)
    return torch.cat([strip.unflatten(-1, (rows, -1)) for strip in strips], -1)


def _turned(change: Change, matrix: Tensor) -> Tensor:
    return change(matrix.mT).mT


def _reverse(packed: Tensor) -> Tensor:
    flipped = as_bytes(packed).view(-1, packed.itemsize).flip(1)
    return swap_nibbles(flipped.view(packed.dtype).reshape(packed.shape))


def _plus_eight(packed: Tensor) -> Tensor:
    """Adding 8 to a nibble, like taking 8 away, flips its top bit."""
    return (as_bytes(packed) ^ 0x88).view(packed.dtype).reshape(packed.shape)


def _of_matrices(change: Change) -> Change:
    return lambda tensor: change(tensor) if tensor.dim() > 1 and tensor.numel() else tensor


def _keep_strides(change: Change) -> Change:
    """Strides say along which axis a tensor is packed, so an edit keeps them, and the format."""
    return lambda tensor: tagged(torch.empty_like(tensor).copy_(change(tensor)), format_of(tensor))
