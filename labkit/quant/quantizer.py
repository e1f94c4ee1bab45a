"""A way to quantize: a format, which values share a scale, and how that is chosen and stored."""

import math
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.chips import Habits
from labkit.ascend.formats.packing import ceil_div, round_up
from labkit.ascend.formats.records import (
    MOST_BITS,
    Format,
    FormatName,
    Rounding,
    named_format,
    read_format,
)
from labkit.ascend.formats.rounding import decode, encode, narrow, round_to_values, uniform_draws
from labkit.ascend.formats.scales import MX_GROUP, SCALE_BITS, ScaleType, store_scale
from labkit.ascend.vector import peak_step, shift, to_steps
from labkit.errors import LabError
from labkit.files.limits import check_size
from labkit.files.tensors import as_tensor, describe, finite_rows, is_convolution, is_dense
from labkit.quant.distribution import Distribution, distribution, levels, rounding_noise
from labkit.quant.scales import (
    SMALLEST_SCALE,
    affine_scale,
    clipped_scale,
    mx_scale,
    row_peaks,
    row_squares,
)
from labkit.torch_defaults import standard_defaults

Granularity = Literal["tensor", "channel", "token", "group", "block", "mx"]
Calibration = Literal["min-max", "percentile", "mse"]
RoundingChoice = Literal["chip", "even", "away", "up", "zero", "floor", "stochastic"]
FormatChoice = Annotated[FormatName, BeforeValidator(read_format)]
# A type, and then how the codes are made if not by dividing by the stored scale: by multiplying
# by its stored reciprocal, or with the exact scale, so that only reading back meets the stored one.
Storage = Literal[
    "fp32", "19-bit", "fp16", "bf16", "e8m0",
    "fp32 reciprocal", "fp16 reciprocal", "bf16 reciprocal", "19-bit read-back", "bf16 read-back",
]  # fmt: skip
Operand = Literal["x", "weight"]

LARGEST_SEED = 2**32 - 1
_STRIP_VALUES = 2**18  # worked on at a time, so that every pass over them stays in the cache
# The fractions of a block's peak that MSE calibration tries.
_MSE_CANDIDATES = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
_FIXED_BY_MX = ("calibration", "clip", "symmetric", "storage", "top")


@dataclass(frozen=True, eq=False)
class Blocks:
    """Sets of values that each share one scale."""

    values: Tensor  # [B, size] float32, edge blocks padded with zeros
    sizes: Tensor  # [B] values that are not padding

    @cached_property
    def peak(self) -> Tensor:
        return row_peaks(self.values)

    @cached_property
    def magnitudes(self) -> Tensor:
        """[B, size], ascending."""
        return torch.from_numpy(np.sort(self.values.abs().numpy(), axis=1))


def tiled(x: Tensor, block: tuple[int, int]) -> Tensor:
    """Cut x [M, K] into [blocks down, blocks across, *block], with zeros past its edges."""
    missing_rows, missing_columns = -x.shape[0] % block[0], -x.shape[1] % block[1]
    if missing_rows or missing_columns:
        x = pad(x, (0, missing_columns, 0, missing_rows))
    return x.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).transpose(1, 2)


def untiled(by_block: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> Tensor:
    """Join blocks, given row by row, into a matrix of this shape."""
    tiles = by_block.reshape(-1, ceil_div(shape[1], block[1]), *block)
    return tiles.transpose(1, 2).flatten(0, 1).flatten(1)[: shape[0], : shape[1]]


def block_sizes(shape: tuple[int, ...], block: tuple[int, int]) -> Tensor:
    """Count the values of a matrix that lie in each of its blocks, row by row: int64 [B]."""
    heights, widths = (
        (size - torch.arange(0, size, step)).clamp(max=step)
        for size, step in zip(shape, block, strict=True)
    )
    return heights.outer(widths).flatten()


@dataclass(frozen=True, eq=False)
class Scaling:
    """The scales chosen for B blocks. Each part is float32 [B], or [1] if all share it."""

    scale: Tensor  # multiplies codes back to real values
    step: Tensor  # what the codes are made with
    zero_point: Tensor | None = None

    def in_steps(self, values: Tensor, habits: Habits) -> Tensor:
        """Return what is rounded to make the codes of float32 values [B, size]."""
        ratio = to_steps(values, self.step[:, None], habits)
        if self.zero_point is None:
            return ratio
        return shift(ratio, self.zero_point[:, None], habits)

    def real(self, on_grid: Tensor) -> Tensor:
        """Turn the codes' float32 values [B, size] into real ones, in place."""
        if self.zero_point is not None:
            on_grid.sub_(self.zero_point[:, None])
        return on_grid.mul_(self.scale[:, None])


@dataclass(frozen=True, eq=False)
class Encoded:
    """A quantized tensor. Its real values are (codes - zero_point) * scale, block by block."""

    codes: Tensor  # in the input's shape, one to an element. See `Quantizer.encode`.
    scale: Tensor  # [blocks down, blocks across] float32
    zero_point: Tensor | None  # like scale
    format: Format
    shape: tuple[int, int]  # of the input, as a matrix
    block: tuple[int, int]  # the rows and columns that share a scale

    def values(self) -> Tensor:
        """Return the real values, in float32 and in the input's shape."""
        real = tiled(decode(self.codes, self.format).reshape(self.shape), self.block)
        if self.zero_point is not None:
            real = real - self.zero_point[..., None, None]
        real = real * self.scale[..., None, None]
        return untiled(real, self.shape, self.block).reshape(self.codes.shape)


@dataclass(frozen=True, eq=False)
class _Strip:
    """Some rows of a matrix, once rounded."""

    rows: slice
    shape: tuple[int, int]
    block: tuple[int, int]
    scaling: Scaling
    on_grid: Tensor  # [B, size] float32: the codes' values

    def as_rows(self, by_block: Tensor) -> Tensor:
        """Put values [B, size] back in the rows' shape."""
        return untiled(by_block, self.shape, self.block)


class Quantizer(BaseModel):
    """A way to quantize a tensor, with the settings of the studies `error` and `scales`.

    `q(x)` is x after a round trip, and `q.encode(x)` has its codes and scales. Both are modelled
    on the CPU in float32, and follow no one chip's order of arithmetic.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format: FormatChoice = "int"  # or an eXmY, "hif8", "fp4", "nf4", or a list of levels
    bits: int = Field(8, ge=2, le=MOST_BITS)  # of an integer
    granularity: Granularity = "token"
    group_size: int = Field(128, ge=1)  # values along a group, or a side of a block
    calibration: Calibration = "min-max"
    percentile: float = Field(99.5, gt=0, le=100)
    clip: float = Field(1.0, gt=0, le=1)  # the share of the calibrated range that the grid covers
    symmetric: bool = True  # else integers get a zero point
    top: float | None = Field(None, gt=0)  # the code that a peak maps to, if not the largest
    static: bool = False  # the scales come from a sample of rows, where one is given
    rounding: RoundingChoice = "chip"
    seed: int = Field(0, ge=0, le=LARGEST_SEED)  # of stochastic rounding
    storage: Storage = "fp32"

    def __init__(self, format: Any = "int", **settings: Any) -> None:
        try:
            super().__init__(format=format, **settings)
        except ValidationError as error:
            raise LabError(" ".join(map(_problem, error.errors()))) from None
        if conflict := self._conflict():
            raise LabError(conflict)

    def __repr__(self) -> str:
        chosen = self.model_dump(exclude_defaults=True, exclude={"format"})
        settings = "".join(f", {name}={value!r}" for name, value in chosen.items())
        return f"Quantizer({self.format!r}{settings})"

    __str__ = __repr__

    @standard_defaults()
    def __call__(
        self, x: Any, *, tensor: Operand = "x", sample: Any = None, first_row: int = 0
    ) -> Tensor:
        """Return x after a round trip, on its device and in its float type. See `encode`."""
        given, rows = _as_rows(x, tensor)
        is_wide = given.dtype == torch.float64
        copy = _blank(rows.shape, torch.float64 if is_wide else rows.dtype)
        for strip in self._strips(rows, tensor, sample, first_row):
            real = strip.as_rows(strip.scaling.real(strip.on_grid))
            copy[strip.rows] = (
                narrow(real, copy.dtype, saturate=True) if copy.itemsize == 2 else real
            )
        copy = copy.reshape(given.shape)
        return copy.to(x.device) if isinstance(x, Tensor) else copy

    @standard_defaults()
    def encode(
        self, x: Any, *, tensor: Operand = "x", sample: Any = None, first_row: int = 0
    ) -> Encoded:
        """Quantize x [..., K], whose channels are its columns, or its rows for tensor="weight".

        An integer's code is its value, and a level's is its place in the list. A float's is its
        bits, in torch's own type for E4M3 and E5M2. Codes of over eight bits are int32.

        A static quantizer takes its scales from `sample` [..., K], or else from x. Where x is a
        part of a larger matrix, `first_row` gives it the stochastic draws that it has there.
        """
        (given, rows), fmt = _as_rows(x, tensor), self.number_format
        quantizer, shape = self.for_tensor(tensor), (rows.shape[0], rows.shape[1])
        codes = torch.empty_like(rows, dtype=fmt.storage)
        scalings: list[Scaling] = []
        for strip in self._strips(rows, tensor, sample, first_row):
            codes[strip.rows] = strip.as_rows(encode(strip.on_grid, fmt, in_range=True))
            if not (scalings and quantizer._spans_rows):
                scalings.append(strip.scaling)
        block = quantizer.block(shape)
        across = ceil_div(shape[1], block[1])
        zero_points = [each.zero_point for each in scalings if each.zero_point is not None]
        return Encoded(
            codes=codes.reshape(given.shape),
            scale=torch.cat([each.scale for each in scalings]).reshape(-1, across),
            zero_point=torch.cat(zero_points).reshape(-1, across) if zero_points else None,
            format=fmt,
            shape=shape,
            block=block,
        )

    def changed(self, **settings: Any) -> "Quantizer":
        """Return a checked copy with these settings."""
        return Quantizer(**dict(self) | settings)

    def for_tensor(self, tensor: str) -> "Quantizer":
        """Return the quantizer that does this to the rows of "x" or of "weight"."""
        if tensor not in ("x", "weight"):
            raise LabError(f'tensor is {tensor!r}, but must be "x" or "weight".')
        if tensor == "weight" and self.granularity == "channel":
            return self.changed(granularity="token", static=False)
        return self

    @property
    def number_format(self) -> Format:
        return named_format(self.format, self.bits)

    @property
    def rounding_rule(self) -> Rounding:
        """The rule of its cast. A stochastic quantizer chooses its scales with the chip's."""
        if self.rounding == "chip" or self.rounding == "stochastic":
            return self.number_format.rounding
        return self.rounding

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def scale_type(self) -> ScaleType:
        stored_as: Any = self.storage.split()[0]
        return "e8m0" if self.granularity == "mx" else stored_as

    @property
    def habits(self) -> Habits:
        """Its arithmetic, in the terms that describe the operators'."""
        if self.storage.endswith("reciprocal"):
            return Habits(self.rounding_rule, scaling="reciprocal", scale_type=self.scale_type)
        return Habits(self.rounding_rule)

    def block(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the rows and columns that share a scale, in a matrix of this shape."""
        (m, k), size = shape, self.group_size
        tall, wide = {
            "tensor": (m, k),
            "channel": (m, 1),
            "token": (1, k),
            "group": (1, size),
            "block": (size, size),
            "mx": (1, MX_GROUP),
        }[self.granularity]
        return min(tall, m), min(wide, k)

    def bits_per_value(self, shape: tuple[int, ...]) -> float:
        """Count the bits of a code, and its share of the scales and zero points of a matrix."""
        bits, blocks = self.number_format.bits, math.prod(map(ceil_div, shape, self.block(shape)))
        per_block = SCALE_BITS[self.scale_type] + (0 if self.symmetric else bits)
        return bits + per_block * blocks / math.prod(shape)

    def blocks(self, rows: Tensor) -> Blocks:
        """Cut a matrix into the sets of values that share a scale."""
        block = self.block(rows.shape)
        values = tiled(rows, block).flatten(0, 1).flatten(1).float()
        return Blocks(values, block_sizes(rows.shape, block))

    def calibrate(self, blocks: Blocks) -> tuple[Tensor, Tensor | None]:
        """Choose each block's exact scale, and any zero point: float32 [B]."""
        fmt, peak = self.number_format, blocks.peak
        if self.granularity == "mx":
            return mx_scale(peak, fmt), None
        span, zero_point = None, None
        if not self.symmetric:
            span, zero_point = affine_scale(blocks.values.amin(1), blocks.values.amax(1), fmt)

        def scale_for(threshold: Tensor) -> Tensor:
            if span is None:
                scale = peak_step(threshold, self.top or fmt.max, self.habits)
            else:
                scale = span * (threshold / peak).nan_to_num(0.0)
            return scale.clamp(min=SMALLEST_SCALE)

        threshold = peak
        if self.calibration == "percentile":
            beyond = (blocks.sizes.double() * (100 - self.percentile) / 100).long()
            position = blocks.values.shape[1] - 1 - beyond
            found = blocks.magnitudes.gather(1, position[:, None])[:, 0]
            threshold = found.where(found > 0, peak)
        elif self.calibration == "mse":
            tried = [scale_for(peak * kept) for kept in _MSE_CANDIDATES]
            errors = [self._squared_error(blocks, scale, zero_point) for scale in tried]
            threshold = peak * torch.tensor(_MSE_CANDIDATES)[torch.stack(errors, 1).argmin(1)]
        return scale_for(threshold * self.clip), zero_point

    def calibrate_tensor(self, values: Distribution) -> tuple[Tensor, Tensor | None]:
        """Choose the exact scale, and any zero point, that all the values share: float32 [1]."""
        fmt, kept = self.number_format, torch.ones(1)
        if self.calibration == "percentile":
            if threshold := values.percentile(self.percentile):
                kept *= threshold / values.peak
        elif self.calibration == "mse":
            tried = torch.cat([torch.tensor(_MSE_CANDIDATES), torch.linspace(1, 0.01, 100)])
            grids = levels(fmt, *self.clipped(values, tried))
            kept = tried[rounding_noise(values, fmt, grids, self.rounding_rule).argmin()][None]
        scale, zero_point = self.clipped(values, kept.double() * self.clip)
        return scale, None if self.symmetric else zero_point

    def calibrate_rows(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Choose the exact scales, and any zero points, of a whole matrix."""
        if self.granularity != "tensor":
            return self.calibrate(self.blocks(rows))
        if self.calibration == "min-max":  # the two ends decide, which saves a sort
            rows = torch.stack([rows.amin(), rows.amax()])
        return self.calibrate_tensor(distribution(rows))

    def clipped(self, values: Distribution, kept: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scales and zero points [P] that keep each share `kept` [P] of the range."""
        fmt = self.number_format
        return clipped_scale(values, fmt, kept, symmetric=self.symmetric, top=self.top)

    def stored(self, exact: Tensor, zero_point: Tensor | None = None) -> Scaling:
        """Store the exact scales [B], keeping them positive and finite."""
        scale = store_scale(exact, self.scale_type).clamp(SMALLEST_SCALE, 1 / SMALLEST_SCALE)
        return Scaling(scale, exact if self.storage.endswith("read-back") else scale, zero_point)

    def draws(self, positions: Tensor, tensor: str) -> Tensor:
        """Return the draws at these flat positions. x and a weight get different ones."""
        return uniform_draws(2 * self.seed + (tensor == "weight"), positions)

    def round_trip(self, values: Tensor, scaling: Scaling, draws: Tensor | None = None) -> Tensor:
        """Return float32 values [B, size] as their codes give them back.

        It rounds stochastically with `draws` [B, size], and otherwise by `rounding_rule`.
        """
        return scaling.real(self._on_grid(values, scaling, draws))

    def _on_grid(self, values: Tensor, scaling: Scaling, draws: Tensor | None) -> Tensor:
        ratio = scaling.in_steps(values, self.habits)
        rounding = self.rounding_rule if draws is None else draws
        return round_to_values(ratio, self.number_format, rounding)

    @property
    def _spans_rows(self) -> bool:
        return self.granularity in ("tensor", "channel")

    def _strips(self, rows: Tensor, tensor: str, sample: Any, first_row: int) -> Iterator[_Strip]:
        """Round a matrix, a few rows at a time. No strip cuts a block that it must calibrate."""
        quantizer, width = self.for_tensor(tensor), rows.shape[1]
        seen = rows if sample is None else quantizer._sample_rows(sample, width)
        height, shared = ceil_div(_STRIP_VALUES, width), None
        if quantizer._spans_rows:
            shared = quantizer.stored(*quantizer.calibrate_rows(seen))
        else:
            height = round_up(height, quantizer.block(rows.shape)[0])
        for start in range(0, len(rows), height):
            part, draws = rows[start : start + height], None
            blocks = quantizer.blocks(part)
            scaling = shared or quantizer.stored(*quantizer.calibrate(blocks))
            if self.is_stochastic:
                positions = (
                    torch.arange(part.numel()).view(part.shape) + (first_row + start) * width
                )
                draws = quantizer.blocks(self.draws(positions, tensor)).values
            on_grid = quantizer._on_grid(blocks.values, scaling, draws)
            span = slice(start, start + len(part))
            yield _Strip(span, (len(part), width), quantizer.block(part.shape), scaling, on_grid)

    def _squared_error(self, blocks: Blocks, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        """Judge scales as they are before storage, so that the choice does not depend on it."""
        exact, scaling = (
            self.model_copy(update={"storage": "fp32"}),
            Scaling(scale, scale, zero_point),
        )
        error = row_squares(
            exact.round_trip(blocks.values, scaling).sub_(blocks.values), blocks.peak
        )
        if not self.number_format.is_list:
            return error
        # A list may lack zero, and the zeros that pad a block must not count.
        of_zero = exact.round_trip(torch.zeros(len(scale), 1), scaling)[:, 0].double().square()
        return error - of_zero * (blocks.values.shape[1] - blocks.sizes)

    def _sample_rows(self, sample: Any, width: int) -> Tensor:
        if not self.static:
            raise LabError("Only static activations take a sample. Drop it, or set static=True.")
        rows = finite_rows(as_tensor(sample, "sample"), "sample")
        if rows.shape[1] != width:
            raise LabError(f"sample has {rows.shape[1]} channels, but must have x's {width}.")
        return rows

    def _conflict(self) -> str | None:
        """Name settings that cannot hold together, so that none is ignored unsaid."""
        fmt, known = self.number_format, type(self).model_fields
        if self.bits not in (fmt.bits, known["bits"].default):
            return f"bits is {self.bits}, but {self.format} has {fmt.bits}. Leave bits out."
        if not self.symmetric and (self.top or not fmt.is_integer):
            return 'symmetric=False needs the format "int", and no top.'
        # compressed-tensors takes a peak to 127.5, half a step past the largest code.
        if self.top and self.top > fmt.max + (0.5 if fmt.is_integer else 0):
            return f"top is {self.top:g}, but must be at most {fmt.name}'s largest, {fmt.max:g}."
        if self.static and self.granularity not in ("tensor", "channel"):
            return 'static=True needs the granularity "tensor" or "channel".'
        if self.granularity == "mx":
            fixed = [name for name in _FIXED_BY_MX if getattr(self, name) != known[name].default]
            if self.group_size not in (MX_GROUP, known["group_size"].default):
                fixed.append("group_size")
            if fixed:
                return f'The MX rule fixes {", ".join(fixed)}. Drop that, or scale per "group".'
        return None


class UserFunction:
    """A user's function that takes a tensor and returns it after a round trip, with checks.

    The function gets a copy on the CPU, so it cannot harm the data.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        if not callable(function):
            raise LabError(
                f"{reprlib.repr(function)} is not a function. Pass a Quantizer, or a function "
                "that takes a tensor and returns it after a round trip."
            )
        self.function = function
        named = getattr(function, "func", function)  # a partial has no name of its own
        self.name = str(getattr(named, "__name__", type(named).__name__))

    def __repr__(self) -> str:
        return f"UserFunction({self.name})"

    # Two functions may share a name, and a callable object need not be hashable.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and other.function is self.function

    def __hash__(self) -> int:
        return id(self.function)

    @standard_defaults()
    def __call__(self, x: Any, *, tensor: Operand = "x") -> Tensor:
        """Return what the function makes of x, on x's device and in its float type."""
        given, rows = _as_rows(x, tensor)
        if given.dtype != torch.float64:
            given = rows.reshape(given.shape)
        argument = given.clone()
        try:
            with torch.no_grad():
                result = self.function(argument)
        except (Exception, SystemExit) as error:
            raise LabError(
                f"The function {self.name} raised {type(error).__name__} on {tensor} "
                f"({describe(given)}): {error}. Try it on such a tensor, and correct it."
            ) from error
        if fault := _fault(given, argument, result):
            raise LabError(f"The function {self.name}, given {tensor} ({describe(given)}), {fault}")
        device = x.device if isinstance(x, Tensor) else "cpu"
        return result.detach().to(device, given.dtype, copy=True)  # it may reuse its buffer


def _fault(given: Tensor, argument: Tensor, result: Any) -> str | None:
    """Say what a function did wrong, if anything, and how to put it right."""
    if not torch.equal(argument, given):
        return "changed its argument. Start it with x = x.clone(), or use no in-place operation."
    if not is_dense(result):
        return f"returned a {type(result).__name__}. It must return a dense torch tensor."
    if result.shape != given.shape or not result.is_floating_point():
        return (
            f"returned {describe(result)}. It must return floats of the same shape: the values "
            "after a round trip, not the codes."
        )
    if bad := int((~result.detach().to(given.dtype).isfinite()).sum()):
        return f"returned {bad:,} NaN or inf value(s). Look for a scale of zero, or an overflow."
    return None


def _as_rows(x: Any, tensor: str) -> tuple[Tensor, Tensor]:
    """Return x as a checked tensor, and as a matrix."""
    given = as_tensor(x, tensor)
    check_size(given.shape, 8 * given.itemsize, tensor)  # a view can be far larger than its memory
    is_kernel = tensor == "weight" and is_convolution(given)
    return given, finite_rows(given.flatten(1) if is_kernel else given, tensor)


def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Allocate through NumPy, which asks for huge pages, and so saves most of the page faults."""
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def _problem(error: Any) -> str:
    name = error["loc"][0]
    if error["type"] == "extra_forbidden":
        return f"A Quantizer has no {name!r}. It takes {', '.join(Quantizer.model_fields)}."
    reason = error["msg"].removeprefix("Value error, ")
    return f"{name} is {reprlib.repr(error['input'])}. {reason}."
