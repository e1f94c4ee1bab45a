"""A matmul written in PyPTO: its tiles and the buffers they fill, its kernel, and its model."""

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8, int32, uint8

from labkit.ascend.chips import Chip, Family, Habits
from labkit.ascend.contract import dtype_in, is_nz, nd_only, need, product_shape, rank_in, shape_in
from labkit.ascend.cube import SUM_ORDER, CubeOperand, in_batch, in_tile, product, tile_shape
from labkit.ascend.fixpipe import FIXPIPE_HABITS, fixpipe, fixpipe_freedom
from labkit.ascend.formats.packing import round_up
from labkit.ascend.formats.records import E2M1, E4M3, E5M2, INT8, dtype_name
from labkit.ascend.formats.scales import MX_GROUP, WORD_DTYPES, e8m0_value, word_offset, word_scale
from labkit.ascend.layouts import NZ_ROWS
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages, Vendor
from labkit.ascend.tiling import Index, by_tiles
from labkit.errors import ContractError, LabError

KIB = 1024


class _Dtypes(NamedTuple):
    """What goes with one dtype of the operands."""

    plain: tuple[torch.dtype, ...]  # outputs without a scale
    scaled: tuple[torch.dtype, ...]  # outputs that need one
    biases: tuple[torch.dtype, ...]


_TYPES = {
    torch.int8: "DT_INT8",
    torch.int32: "DT_INT32",
    torch.float16: "DT_FP16",
    torch.bfloat16: "DT_BF16",
    torch.float32: "DT_FP32",
}
_FORMATS = {int8: INT8, float8_e4m3fn: E4M3, float8_e5m2: E5M2, uint8: E2M1}
_FLOAT8 = (float8_e4m3fn, float8_e5m2)
_FLOATS = (float16, bfloat16, float32)
_NARROW_ROWS = dict.fromkeys((*_FLOAT8, uint8), _Dtypes(_FLOATS, scaled=(int8,), biases=_FLOATS))
_ROWS = {
    float16: _Dtypes(plain=(float16, float32), scaled=(int8,), biases=(float16, float32)),
    bfloat16: _Dtypes(plain=(bfloat16, float32), scaled=(int8,), biases=(float32,)),
    float32: _Dtypes(plain=(float32,), scaled=(int8,), biases=(float32,)),
    int8: _Dtypes(plain=(int32,), scaled=(float16, int8), biases=(int32,)),
}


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
    """Read tiles from None, {"m": [L0, L1], "k": ..., "n": ...}, or three pairs in that order."""
    if tiles is None:
        return Tiles()
    try:
        pairs = [tiles[axis] for axis in "mkn"] if isinstance(tiles, dict) else tiles
        m, k, n = ((int.__index__(inner), int.__index__(outer)) for inner, outer in pairs)
    except (KeyError, TypeError, ValueError):
        example = '{"m": [128, 128], "k": [64, 256], "n": [128, 128]}'
        raise ContractError(f"tiles is {tiles!r}, but must look like {example}.") from None
    return Tiles(m, k, n)


def buffers(
    tiles: Tiles, element_bytes: float, *, bias: bool, scales: bool, family: Family = "A2"
) -> list[Buffer]:
    """Return how many bytes of each on-chip buffer the tiles fill. An FP4 value is 0.5 bytes."""
    # pypto: platform_config/A2A3.ini and 950*.ini
    l0c_kib, bias_kib, scale_kib = (256, 4, 4) if family == "950" else (128, 1, 2)
    unit = 32 if element_bytes <= 1 else 16
    m0, m1 = (round_up(size, unit) for size in tiles.m)
    k0, k1 = (round_up(size, unit) for size in tiles.k)
    n0, n1 = (round_up(size, unit) for size in tiles.n)
    return [
        Buffer("L0A", int(m0 * k0 * element_bytes), 64 * KIB, "mL0 x kL0"),
        Buffer("L0B", int(n0 * k0 * element_bytes), 64 * KIB, "nL0 x kL0"),
        Buffer("L0C", m0 * n0 * 4, l0c_kib * KIB, "mL0 x nL0"),
        Buffer("L1", int((m1 + n1) * k1 * element_bytes), 512 * KIB, "(mL1 + nL1) x kL1"),
        Buffer("bias", tiles.n[0] * 4 if bias else 0, bias_kib * KIB, "nL0"),
        Buffer("scale", tiles.n[0] * 8 if scales else 0, scale_kib * KIB, "nL0"),
    ]


def check_tiles(
    tiles: Tiles,
    element_bytes: float,
    *,
    a_trans: bool,
    bias: bool,
    scales: bool,
    family: Family = "A2",
) -> None:
    """Refuse tiles that are misaligned, or that overflow a buffer."""
    for axis, (inner, outer) in zip("mkn", tiles, strict=True):
        need(inner > 0, f"tile {axis}L0 is {inner}, but must be positive.")
        need(
            outer > 0 and outer % inner == 0,
            f"tile {axis}L1 is {outer}, but must be a positive multiple of {axis}L0 = {inner}.",
        )
        row = 32 // math.ceil(element_bytes)
        unit = max(16, row)
        if axis == "m":
            unit = row if a_trans else 1
        need(
            inner % unit == 0,
            f"tile {axis}L0 is {inner}, but must be a multiple of {unit} elements, since the "
            "cube unit moves whole 32-byte rows.",
        )
    for buffer in buffers(tiles, element_bytes, bias=bias, scales=scales, family=family):
        need(
            buffer.used <= buffer.capacity,
            f"the tiles need {buffer.used / KIB:g} KiB of the {buffer.name} buffer, which holds "
            f"{buffer.capacity // KIB} KiB. Shrink {buffer.holds}.",
        )


@lru_cache(maxsize=16)
def build_kernel(
    pypto: Any,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    tiles: Tiles,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    has_bias: bool = False,
    has_words: bool = False,
    scale: float = 0.0,
    relu: bool = False,
    simulate: bool = False,
) -> Callable[..., None]:
    """Compile kernel(a, b, bias, words, out), for the dtypes of the operands, bias and output.

    It always takes a bias and uint64 scale words [1, N], and reads those that it was built for.
    """
    operand_type, bias_type, out_type = (getattr(pypto, _TYPES[dtype]) for dtype in dtypes)
    tile_m, tile_k, tile_n = (list(pair) for pair in tiles)

    def multiply(a: Any, b: Any, bias: Any, words: Any) -> Any:
        extend = {"bias_tensor": bias} if has_bias else {}
        if has_words:
            extend["scale_tensor"] = words
        if scale:
            extend["scale"] = scale
        if relu:
            extend["relu_type"] = pypto.ReLuType.RELU
        pypto.set_cube_tile_shapes(tile_m, tile_k, tile_n)
        return pypto.matmul(
            a, b, out_type, a_trans=a_trans, b_trans=b_trans, extend_params=extend or None
        )

    # PyPTO compiles this function from its source, and takes the dtypes from its annotations.
    @pypto.frontend.jit(
        runtime_options={"run_mode": pypto.RunMode.SIM if simulate else pypto.RunMode.NPU},
        debug_options={"runtime_debug_mode": int(simulate)},
    )
    def kernel(  # type: ignore[no-untyped-def]  # noqa: ANN202
        a: pypto.Tensor([], operand_type),  # type: ignore[valid-type]
        b: pypto.Tensor([], operand_type),  # type: ignore[valid-type]
        bias: pypto.Tensor([], bias_type),  # type: ignore[valid-type]
        words: pypto.Tensor([], pypto.DT_UINT64),  # type: ignore[valid-type]
        out: pypto.Tensor([], out_type),  # type: ignore[valid-type]
    ):
        out[:] = multiply(a, b, bias, words)

    return kernel


def _operand(stored: Tensor, transposed: bool) -> CubeOperand:
    if stored.dtype == uint8:  # the cube unit tells the packed axis by the strides
        stored = stored.contiguous()
    return CubeOperand(stored.mT if transposed else stored, _FORMATS.get(stored.dtype))


def _block_scales(pairs: Tensor, depth: int) -> Tensor:
    """Spread E8M0 scales [R, K / 64, 2] to a float32 for each value, [R, K]."""
    return e8m0_value(pairs.view(uint8).flatten(1)).repeat_interleave(MX_GROUP, 1)[:, :depth]


@dataclass(frozen=True, eq=False)
class PyptoMatmul(Operator):
    """a [..., M, K] @ b [..., K, N] through PyPTO, then bias, ReLU, a 19-bit scale, and the cast.

    Both have the same rank, 2 to 4, and their batches broadcast. scale is a float (one within
    1e-6 of zero counts as absent) or packed int64 words [..., 1, N]. bias is [1, N] or
    [B, 1, N]. tiles is {"m": [L0, L1], "k": ..., "n": ...}; the default is 128 throughout.

    950 also takes FP8 operands. With E8M0 scale_a [M, K / 64, 2] and scale_b [K / 64, N, 2] it is
    PyPTO's scaled_mm, whose operands are FP8, or FP4 as uint8 with two values along the last axis.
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
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None

    name = "pypto_matmul"
    # pypto: cube_operation_impl.cpp, and its interpreter in calculator/calc_torch.cpp
    evidence = {"A2": Evidence.VENDOR_TEST, "950": Evidence.VENDOR_TEST}
    roles = Roles(rows=("a", "scale_a"), scales=("scale",), bias="bias", weight="b")

    @property
    def operands(self) -> tuple[CubeOperand, CubeOperand]:
        return _operand(self.a, self.a_trans), _operand(self.b, self.b_trans)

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
        rows = _ROWS | _NARROW_ROWS if chip.family == "950" else _ROWS
        dtype_in("a", a, *rows)
        dtype_in("b", self.b, *(_FLOAT8 if a.dtype in _FLOAT8 else [a.dtype]), when="like a")
        *batch, _, n = self.shape
        plain, scaled, biases = rows[a.dtype]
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
        tiles = read_tiles(self.tiles)
        self._check_layouts(tiles)
        if a.dtype == uint8 or self.scale_a is not None or self.scale_b is not None:
            self._check_block_scales(tiles)
        check_tiles(
            tiles,
            0.5 if a.dtype == uint8 else a.itemsize,
            a_trans=self.a_trans,
            bias=self.bias is not None,
            scales=words is not None,
            family=chip.family,
        )

    def _check_layouts(self, tiles: Tiles) -> None:
        nd_only(self.tensors(), but=() if self.a.dtype == float32 else ("a", "b"))
        nd_only({name: t for name, t in self.tensors().items() if t.dtype == float8_e5m2})
        need(
            not is_nz(self.a) or tiles.m[0] % NZ_ROWS == 0,
            f"tile mL0 is {tiles.m[0]}, but must be a multiple of {NZ_ROWS} if a is in NZ layout.",
        )

    def _check_block_scales(self, tiles: Tiles) -> None:
        dtype_in("a", self.a, *_NARROW_ROWS, when="with MX scales, on 950")
        need(
            self.scale_a is not None and self.scale_b is not None,
            "MX needs both scale_a and scale_b, and FP4 (uint8) operands are always MX.",
        )
        *_, m, n = self.shape
        pairs = math.ceil(self.operands[0].shape[-1] / (2 * MX_GROUP))
        for name, shape in (("scale_a", [m, pairs, 2]), ("scale_b", [pairs, n, 2])):
            dtype_in(name, getattr(self, name), torch.float8_e8m0fnu)
            shape_in(name, getattr(self, name), shape)
        shape_in("with MX, scale", self.words, [1, n])
        need(
            tiles.k[0] % (2 * MX_GROUP) == 0,
            f"tile kL0 is {tiles.k[0]}, but must be a multiple of 64 with MX scales.",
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
            rows, columns = left.rows(index), right.columns(index)
            if self.scale_a is not None and self.scale_b is not None:
                depth = len(columns)
                rows = rows * _block_scales(self.scale_a[index[-2]], depth)
                columns = columns * _block_scales(self.scale_b.transpose(0, 1)[index[-1]], depth).T
            return fixpipe(
                product(rows, columns, run.habits),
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
        if self.a.dtype in _NARROW_ROWS:
            raise LabError(
                "labkit's own PyPTO kernel takes no FP8 or FP4 operands. Run your kernel on the "
                'device, or call the model: labkit.backend("950").'
            )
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


OPERATOR = PyptoMatmul
