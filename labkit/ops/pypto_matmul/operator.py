import itertools
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32

from labkit.errors import LabError
from labkit.formats.records import INT8, dtype_name
from labkit.formats.scales import WORD_DTYPES, word_offset, word_scale
from labkit.ops.core.chips import Chip, Habits
from labkit.ops.core.contract import dtype_in, need, product_shape, rank_in, shape_in
from labkit.ops.core.cube import SUM_ORDER, Matrix, in_batch, in_tile, product, tile_shape
from labkit.ops.core.epilogue import FIXPIPE_HABITS, fixpipe, fixpipe_freedom
from labkit.ops.core.operator import Evidence, Freedom, Operator, Roles, Run, Stages, Vendor
from labkit.ops.core.tiling import Index, by_tiles
from labkit.ops.pypto_matmul.kernel import build_kernel
from labkit.ops.pypto_matmul.tiles import check_tiles, read_tiles

# input: (outputs without a scale, outputs that need one, biases)
_ROWS = {
    float16: ((float16, float32), (int8,), (float16, float32)),
    bfloat16: ((bfloat16, float32), (int8,), (float32,)),
    float32: ((float32,), (int8,), (float32,)),
    int8: ((int32,), (float16, int8), (int32,)),
}


@dataclass(frozen=True, eq=False)
class PyptoMatmul(Operator):
    """a [..., M, K] @ b [..., K, N] through PyPTO, then bias, ReLU, a 19-bit scale, and the cast.

    Both have the same rank, 2 to 4, and their batches broadcast. scale is a float (one within
    1e-6 of zero counts as absent) or packed int64 words [..., 1, N]. bias is [1, N] or
    [B, 1, N]. tiles is {"m": [L0, L1], "k": ..., "n": ...}; the default is 128 throughout.
    """

    a: Tensor
    b: Tensor
    out_dtype: torch.dtype
    _: KW_ONLY
    a_trans: bool = False
    b_trans: bool = False
    bias: Tensor | None = None
    scale: float | Tensor | None = None
    relu: bool = False
    tiles: dict | list | tuple | None = None

    name = "pypto_matmul"
    # pypto: cube_operation_impl.cpp, and its interpreter in calculator/calc_torch.cpp
    evidence = {"A2": Evidence.VENDOR_TEST, "950": Evidence.VENDOR_TEST}
    roles = Roles(rows=("a",), scales=("scale",), bias="bias", weight="b")

    @property
    def operands(self) -> tuple[Matrix, Matrix]:
        fmt = INT8 if self.a.dtype == int8 else None
        a, b = self.a.mT if self.a_trans else self.a, self.b.mT if self.b_trans else self.b
        return Matrix(a, fmt), Matrix(b, fmt)

    @property
    def shape(self) -> tuple[int, ...]:
        return product_shape(*(matrix.shape for matrix in self.operands))

    @property
    def words(self) -> Tensor | None:
        return self.scale if isinstance(self.scale, Tensor) else None

    @property
    def scalar(self) -> float:
        if isinstance(self.scale, int | float) and abs(self.scale) > 1e-6:
            return float(self.scale)
        return 0.0

    @property
    def is_scaled(self) -> bool:
        return self.words is not None or bool(self.scalar)

    def check(self, chip: Chip) -> None:
        a, words = self.a, self.words
        rank_in("a", a, 2, 4)
        rank_in("b, like a,", self.b, a.dim(), a.dim())
        dtype_in("a", a, *_ROWS)
        dtype_in("b", self.b, a.dtype, when="like a")
        *batch, _, n = self.shape
        plain, scaled, biases = _ROWS[a.dtype]
        need(
            self.out_dtype in (scaled if self.is_scaled else plain),
            f"out_dtype is {dtype_name(self.out_dtype)}, but {dtype_name(a.dtype)} inputs give "
            f"{' or '.join(map(dtype_name, plain))} without a scale, and "
            f"{' or '.join(map(dtype_name, scaled))} with a scale above 1e-6.",
        )
        own_bias = [bfloat16] if a.dtype == bfloat16 and chip.family == "950" else []
        dtype_in("bias", self.bias, *biases, *own_bias)
        bias_shapes = [[1, n], [*batch, 1, n], [1, 1, n]] if a.dim() == 3 else [[1, n]]
        shape_in("bias", self.bias, *bias_shapes)
        when = "(pack it with npu_trans_quant_param)"
        dtype_in("a scale tensor", words, *WORD_DTYPES, when=when)
        spreads = itertools.product(*([size, 1] for size in batch))
        shape_in("scale", words, *([*spread, 1, n] for spread in spreads), [1, n])
        check_tiles(
            read_tiles(self.tiles),
            a.itemsize,
            a_trans=self.a_trans,
            bias=self.bias is not None,
            scales=words is not None,
        )

    def habits(self, chip: Chip) -> Habits:
        return FIXPIPE_HABITS if self.is_scaled else Habits()

    def freedoms(self, chip: Chip) -> list[Freedom]:
        found = [] if self.a.dtype == int8 else [SUM_ORDER]
        return [*found, fixpipe_freedom(self.out_dtype)] if self.is_scaled else found

    def model(self, run: Run) -> Stages:
        left, right = self.operands

        def kernel(index: Index) -> Stages:
            scale = torch.tensor(self.scalar, dtype=float32) if self.scalar else None
            offset = None
            if self.words is not None:
                words = in_tile(self.words, index)
                scale, offset = word_scale(words), word_offset(words)
            return fixpipe(
                product(left.rows(index), right.columns(index), run.habits),
                self.out_dtype,
                run.habits,
                bias=None if self.bias is None else in_tile(self.bias, index),
                relu=self.relu,
                scale=scale,
                offset=offset,
            )

        tile = tile_shape(left.shape[-1], integer=self.a.dtype == int8)
        return by_tiles(kernel, self.shape, run.keep, tile)

    def device_index(self, default: int) -> int:
        chosen = os.environ.get("TILE_FWK_DEVICE_ID", str(default))
        if not chosen.isdigit():
            raise LabError(f"TILE_FWK_DEVICE_ID is {chosen!r}, but must be a device number.")
        return int(chosen)

    def launch(self, vendor: Vendor) -> Tensor:
        out = self.run_kernel(vendor.load("pypto"))
        vendor.synchronize()
        return out

    def run_kernel(self, pypto: Any, *, simulate: bool = False) -> Tensor:
        """Launch the 2-D kernel once per batch entry. A simulation leaves the output at zero."""
        *batch, m, n = self.shape
        bias = self.a.new_zeros(1, n, dtype=int32) if self.bias is None else self.bias
        words = self.a.new_zeros(1, n, dtype=torch.int64) if self.words is None else self.words
        kernel = build_kernel(
            pypto,
            (self.a.dtype, bias.dtype, self.out_dtype),
            read_tiles(self.tiles),
            a_trans=self.a_trans,
            b_trans=self.b_trans,
            has_bias=self.bias is not None,
            has_words=self.words is not None,
            scale=self.scalar,
            relu=self.relu,
            simulate=simulate,
        )
        results = []
        for position in itertools.product(*map(range, batch)):
            a, b, row, scale = (
                in_batch(tensor, position).clone(memory_format=torch.contiguous_format)
                for tensor in (self.a, self.b, bias, words.view(torch.int64))
            )
            results.append(a.new_zeros(m, n, dtype=self.out_dtype))
            kernel(a, b, row, scale.view(torch.uint64), results[-1])
        return torch.stack(results).reshape(self.shape)
