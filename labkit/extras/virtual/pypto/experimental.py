"""pypto.experimental: the gather that feeds a matmul from a paged buffer."""

from typing import Any

from labkit.errors import NoSuchModelError
from labkit.extras.virtual.pypto.enums import ON_A_DEVICE, require
from labkit.extras.virtual.pypto.tensors import Tensor, holding


def gather_in_l1(
    src: Tensor,
    indices: Tensor,
    block_table: Tensor,
    block_size: int,
    size: int,
    is_b_matrix: bool,
    is_trans: bool,
) -> Tensor:
    """Return the first `size` columns of the rows that `indices` [1, R] name through a page table.

    The last two arguments say how the matmul will load the result, and change no value.
    """
    is_right = src.dim == 2 and indices.shape[:-1] == block_table.shape[:-1] == [1]
    require(is_right, "gather_in_l1 needs a 2-D src, and one row each of indices and block_table.")
    require(size <= src.shape[1], f"gather_in_l1: size is {size}, but src is {src}.")
    logical, table = indices.values[0].long(), block_table.values[0].long()
    is_mapped = ((logical >= 0) & (logical < len(table) * block_size)).all()
    require(is_mapped, f"gather_in_l1: an index is outside the table's {len(table)} blocks.")
    rows = table[logical // block_size] * block_size + logical % block_size
    is_inside = ((rows >= 0) & (rows < len(src.values))).all()
    require(is_inside, f"gather_in_l1: block_table points outside the {len(src.values)} rows.")
    return holding(src.values[rows, :size], [indices.shape[1], size], src.dtype)


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"pypto.experimental.{name}", ON_A_DEVICE)
