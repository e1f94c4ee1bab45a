"""The cube unit: read tiles of stored matrices, and sum their products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from time import perf_counter

import torch
from torch import Tensor

from labkit.ascend.chips import Habits
from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import Format
from labkit.ascend.formats.rounding import decode, decode_nibbles
from labkit.ascend.operator import Freedom
from labkit.ascend.tiling import Index, spans

# 1024 products of 128 x 128 reach 2^24, the last count that float32 holds exactly.
_EXACT_DEPTH = 1024
_TIMED_RUNS = 5
_MAX_TILE_ROWS = 512
_MAX_INTEGER_TILE_COLUMNS = 1024
_MAX_FLOAT_TILE_COLUMNS = 512

SUM_ORDER = Freedom("the order of a float sum is unknown", ({"sum_error": -1}, {"sum_error": 1}))


def is_transposed(tensor: Tensor) -> bool:
    """Return whether the tensor is a transposed view, by the test in torch_npu's adapters."""
    if tensor.dim() < 2 or tensor.shape[-2:] == (1, 1):
        return False
    return tensor.stride(-2) == 1 and tensor.stride(-1) == tensor.shape[-2]


def stride_order(tensor: Tensor) -> list[int]:
    """Return the tensor's axes as they lie in memory, outermost first."""
    return sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])


@dataclass(frozen=True, eq=False)
class CubeOperand:
    """A stored operand [..., R, C]. Four-bit codes are packed along the innermost stored axis."""

    data: Tensor
    format: Format | None = None  # None for plain floats

    @property
    def per_element(self) -> int:
        return self.data.itemsize * 2 if self.format and self.format.bits == 4 else 1

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.data.shape)
        shape[-2 if is_transposed(self.data) else -1] *= self.per_element
        return tuple(shape)

    def rows(self, index: Index) -> Tensor:
        """Return what the output tile at `index` needs of a left operand."""
        return self._block(index[:-2], index[-2], slice(0, self.shape[-1]))

    def columns(self, index: Index) -> Tensor:
        """Return what the output tile at `index` needs of a right operand."""
        return self._block(index[:-2], slice(0, self.shape[-2]), index[-1])

    def _block(self, batch: Index, rows: slice, columns: slice) -> Tensor:
        """int8 for integer codes, float32 for anything else."""
        data, per = in_batch(self.data, batch), self.per_element
        if self.format is None:
            return data[rows, columns].float()
        if per == 1:
            codes = data[rows, columns]
            return codes if self.format.is_integer else decode(codes, self.format)
        unpack = unpack_nibbles if self.format.is_integer else decode_nibbles
        if is_transposed(self.data):
            return unpack(data.T[columns, rows.start // per : rows.stop // per], self.format).T
        return unpack(data[rows, columns.start // per : columns.stop // per], self.format)


def in_batch(tensor: Tensor, batch: Index, rank: int = 2) -> Tensor:
    """Return one batch entry of a tensor whose leading axes broadcast."""
    own = tensor.shape[:-rank]
    positions = batch[len(batch) - len(own) :]
    return tensor[tuple(at if size > 1 else 0 for at, size in zip(positions, own, strict=True))]


def in_tile(tensor: Tensor, index: Index) -> Tensor:
    """Return the part of a bias or scale, broadcastable to the output, that one tile needs."""
    positions = index[len(index) - tensor.dim() :]
    part = []
    for at, size in zip(positions, tensor.shape, strict=True):
        if size > 1:
            part.append(at)
        else:  # it broadcasts along this axis
            part.append(slice(None) if isinstance(at, slice) else 0)
    return tensor[tuple(part)]


def tile_shape(depth: int, *, integer: bool) -> tuple[int, int]:
    """Choose output tiles for sums of `depth` products, so that the operands stay a few MiB."""
    operand_values = 2**22 if integer else 2**20  # 4 MiB of int8, or of float32
    widest = _MAX_INTEGER_TILE_COLUMNS if integer else _MAX_FLOAT_TILE_COLUMNS
    lines = operand_values // depth // 32 * 32
    rows = min(max(2 * lines, 32), _MAX_TILE_ROWS)
    columns = min(max(lines, 32), widest)
    return rows, columns


def product(a: Tensor, b: Tensor, habits: Habits) -> Tensor:
    """Multiply a [M, K] by b [K, N]: to exact int32 if they are int8, and else in float32."""
    integer = not a.is_floating_point()
    if habits.accumulator != "wide":
        total = _narrow_product(a.float(), b.float(), habits)
        return total.int() if integer and total.isfinite().all() else total
    if integer and any(habits.unsigned):
        return (habits.read(0, a).double() @ habits.read(1, b).double()).long().int()
    if integer:
        return integer_product(a, b).to(habits.sum_dtype).int()
    total = a @ b
    if habits.sum_error:
        # K roundings bound the error by K u sum|ab|. Independent ones pass 8 sqrt(K) u sum|ab|
        # with negligible probability (Higham and Mary, 2019).
        depth = a.shape[1] + 1
        total += habits.sum_error * min(depth, 8 * math.sqrt(depth)) * 2**-24 * (a.abs() @ b.abs())
    return total


def _narrow_product(a: Tensor, b: Tensor, habits: Habits) -> Tensor:
    """What a kernel gets that sums in a float type too narrow for the job."""
    if habits.accumulator == "float32":
        return a @ b
    total = a.new_zeros(len(a), b.shape[1])
    for column, row in zip(a.T, b, strict=True):
        total += column[:, None] * row
        if habits.accumulator == "float16-serial":
            total = total.half().float()
    return total


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply int8 a [M, K] by int8 b [K, N], exactly, to int32."""
    # _int_mm picks its layout from the strides, which say nothing along an axis of size 1.
    if min(*a.shape, b.shape[1]) > 1 and uses_int_mm():
        return torch._int_mm(a.contiguous(), b if b.T.is_contiguous() else b.contiguous())
    return _float_product(a, b)


def uses_int_mm() -> bool:
    """Return whether torch._int_mm is both faster than float32 here, and exact.

    Without VNNI or oneDNN it is a plain loop, or goes through 16-bit sums that saturate.
    """
    return _int_mm_wins(torch.backends.mkldnn.enabled)


@cache
def _int_mm_wins(mkldnn_enabled: bool) -> bool:
    """The argument is the cache's key: that switch changes the kernel behind _int_mm."""
    try:
        # Speed comes first, which spares a plain loop the larger products of the other check.
        return _int_mm_is_faster() and _int_mm_is_exact()
    except RuntimeError:  # this build has no kernel for the CPU
        return False


def _int_mm_is_faster() -> bool:
    # A plain loop takes 5 ms at this size, and a good kernel's time is not yet all overhead.
    a = torch.ones(128, 256, dtype=torch.int8)
    threads = torch.get_num_threads()
    # On a busy host, a team of threads would time the wait for its last member.
    torch.set_num_threads(1)
    try:
        return _best_seconds(torch._int_mm, a, a.T) < _best_seconds(_float_product, a, a.T)
    finally:
        torch.set_num_threads(threads)


def _best_seconds(route: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> float:
    """The shortest of a few runs, since warming up and other processes only ever add time."""
    seconds = []
    for _ in range(_TIMED_RUNS):
        start = perf_counter()
        route(a, b)
        seconds.append(perf_counter() - start)
    return min(seconds)


def _int_mm_is_exact() -> bool:
    generator = torch.Generator().manual_seed(0)
    extremes = torch.tensor([-128, -127, 127], dtype=torch.int8)
    for m, k, n in ((2, 2, 2), (3, 67, 5), (33, 1100, 65), (128, 256, 128)):
        a, b = (extremes[torch.randint(3, s, generator=generator)] for s in ((m, k), (k, n)))
        a[0], a[1], b[:, 0], b[:, 1] = 127, -128, 127, -128
        exact = (a.double() @ b.double()).int()
        if not all(torch._int_mm(a, right).equal(exact) for right in (b, b.T.contiguous().T)):
            return False
    return True


def _float_product(a: Tensor, b: Tensor) -> Tensor:
    sums = ((a[:, part].float() @ b[part].float()).int() for part in spans(len(b), _EXACT_DEPTH))
    return reduce(Tensor.add_, sums)
