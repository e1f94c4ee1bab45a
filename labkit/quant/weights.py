"""Quantized weights as an exporter stores them, and the methods that choose their codes.

SSZ, and GPTQ's damping, blocks and groups, follow msModelSlim (ssz.py and gptq.py under
core/quantizer/impl, revision 3de0a3c).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from labkit.ascend.formats.records import PLAIN16, Format
from labkit.ascend.formats.rounding import decode
from labkit.ascend.formats.scales import SCALE_BITS
from labkit.ascend.vector import to_codes
from labkit.errors import LabError
from labkit.quant.quantizer import Operand, Quantizer, tiled
from labkit.quant.scales import onto_grid, stored_scale

WeightMethod = Literal["min-max", "ssz", "gptq", "gptq-ordered"]
PIECE = 2**22  # values of a large matrix that are worked on at a time
_SCALE_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SSZ_ROUNDS = 50
_SSZ_LEAST_GAIN = 1e-10  # in mean squared error; the search ends when no scale gains this much
_GPTQ_DAMPING = 0.01  # of the Hessian's mean diagonal
_GPTQ_BLOCK = 128  # columns whose errors reach the later ones in one product


@dataclass(frozen=True, eq=False)
class Weight:
    """The real weight is (codes - zero_point) * scale."""

    codes: Tensor  # [N, K], one to an element
    format: Format
    scale: Tensor  # [N, groups] float32
    group_size: int  # values along K that share a scale
    scale_bits: int
    zero_point: Tensor | None = None  # like scale
    block_rows: int = 1  # rows that share a stored scale, which `scale` repeats for each

    @property
    def bits_per_value(self) -> float:
        """Count the bits of a code, and its share of the scales."""
        scales = -(-len(self.scale) // self.block_rows) * self.scale.shape[1]
        return self.format.bits + self.scale_bits * scales / self.codes.numel()

    def rows(self, kept: slice | Tensor) -> "Weight":
        """Return only these rows. A slice of them shares this one's memory."""
        zero_point = None if self.zero_point is None else self.zero_point[kept]
        return replace(self, codes=self.codes[kept], scale=self.scale[kept], zero_point=zero_point)

    def values(self) -> Tensor:
        """Return the real weight [N, K], in float64."""
        return self.steps().mul_(self.spread(self.scale))

    def steps(self) -> Tensor:
        """Return what the scale multiplies [N, K], in float64: each code less its zero point."""
        codes = decode(self.codes, self.format).double()
        return codes if self.zero_point is None else codes.sub_(self.spread(self.zero_point))

    def tensors(self, name: str) -> dict[str, Tensor]:
        """Return the codes' values, and the scale and any zero point that broadcast to them."""
        found = {
            f"{name}_codes": decode(self.codes, self.format),
            f"{name}_scale": self.spread(self.scale),
        }
        if self.zero_point is not None:
            found[f"{name}_zero_point"] = self.spread(self.zero_point)
        return found

    def spread(self, per_group: Tensor) -> Tensor:
        """Repeat values [N, groups] so that they broadcast to [N, K]."""
        if per_group.shape[1] == 1 or self.group_size == 1:
            return per_group[:, : self.codes.shape[1]]  # MX pads its scales to pairs
        return per_group.repeat_interleave(self.group_size, 1)[:, : self.codes.shape[1]]


def in_pieces(rows: Tensor) -> tuple[Tensor, ...]:
    """Cut a tensor into views of whole rows, each of about `PIECE` values."""
    return rows.split(max(PIECE * len(rows) // rows.numel(), 1))


def map_pieces(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply a function that treats each row apart, a piece of the rows at a time."""
    first, *rest = in_pieces(rows)
    found = function(first)
    if not rest:
        return found
    # Small results that are kept for a `cat` would pin each piece's freed memory in glibc's heap.
    result = found.new_empty(len(rows), *found.shape[1:])
    targets = result.split(len(first))
    targets[0].copy_(found)
    for piece, target in zip(rest, targets[1:], strict=True):
        target.copy_(function(piece))
    return result


def code_sums(codes: Tensor) -> Tensor:
    """Sum each row of integer codes [N, K] as int32 [N], without widening them all at once."""
    return map_pieces(lambda piece: piece.sum(1, dtype=torch.int32), codes)


def needs_hessian(method: WeightMethod) -> bool:
    """Say whether the method is one of GPTQ's, which are fitted to activations."""
    return method in ("gptq", "gptq-ordered")


def hessian_of(x: Tensor) -> Tensor:
    """Sum x.T @ x over the rows of x [..., K]: float32 [K, K], on the CPU."""
    rows = x.detach().reshape(-1, x.shape[-1]).float()
    return (rows.T @ rows).cpu()


def unquantized(weight: Tensor, dtype: torch.dtype) -> Weight:
    """Hold weight [N, K] in a 16-bit float type, with scales of 1 that are not stored."""
    return Weight(weight.to(dtype), PLAIN16, torch.ones(len(weight), 1), weight.shape[1], 0)


def encode_rows(
    rows: Tensor, quantizer: Quantizer, tensor: Operand, sample: Tensor | None = None
) -> Weight:
    """Quantize rows [R, K] as `Quantizer.encode` does, and give each row the scales it uses."""
    encoded = quantizer.encode(rows, tensor=tensor, sample=sample)
    tall, wide = encoded.block

    def by_row(by_block: Tensor) -> Tensor:
        if len(by_block) == 1:
            return by_block.expand(len(rows), -1)
        return by_block.repeat_interleave(tall, 0)[: len(rows)]

    zero_point = None if encoded.zero_point is None else by_row(encoded.zero_point)
    scale, scale_bits = by_row(encoded.scale), SCALE_BITS[quantizer.scale_type]
    return Weight(encoded.codes, encoded.format, scale, wide, scale_bits, zero_point, tall)


def quantize_weight(
    weight: Tensor,
    quantizer: Quantizer,
    *,
    method: WeightMethod = "min-max",
    hessian: Tensor | None = None,
) -> Weight:
    """Give weight [N, K] symmetric codes, chosen with the scale as it is stored.

    Every method starts from the quantizer's scales, and only min-max takes square blocks. GPTQ
    needs the `hessian_of` the activations that this weight will multiply, after any transform.
    """
    weight, quantizer = weight.detach(), quantizer.for_tensor("weight")
    fmt, depth = quantizer.number_format, weight.shape[1]
    _check_method(method, fmt, hessian, depth)
    if quantizer.granularity == "block":
        return encode_rows(weight, quantizer, "weight")
    if weight.numel() <= PIECE:
        weight = weight.float()  # once, where a larger one is widened again in each pass
    size = quantizer.block(weight.shape)[1]
    exact = map_pieces(lambda piece: _exact_scales(piece, quantizer), weight)
    # Any scale stores a row of zeros. A usual one keeps its bias within an int32.
    usual = float(exact.amax()) or 1.0
    scale = _stored(exact.where(exact > 0, usual), quantizer)
    if method == "ssz":
        scale = _ssz_scales(weight, scale, quantizer)
    if hessian is not None and needs_hessian(method):
        codes, scale = _gptq(weight, hessian, scale, quantizer, ordered=method == "gptq-ordered")
    else:
        codes = torch.empty(weight.shape, dtype=fmt.storage)
        for rows, groups in _groups_by_piece(weight, size):
            found = to_codes(groups / scale[rows, :, None], fmt, quantizer.habits)
            codes[rows] = found.flatten(1)[:, :depth]
    return Weight(codes, fmt, scale, size, SCALE_BITS[quantizer.scale_type])


def _exact_scales(rows: Tensor, quantizer: Quantizer) -> Tensor:
    """Choose the float32 scales [N, groups] of rows [N, K]. A group of zeros gets 0."""
    blocks = quantizer.blocks(rows)
    scale, _ = quantizer.calibrate(blocks)
    return scale.where(blocks.peak > 0, 0.0).reshape(len(rows), -1)


def _stored(scale: Tensor, quantizer: Quantizer) -> Tensor:
    return stored_scale(scale, _SCALE_DTYPES.get(quantizer.scale_type, torch.float32))


def _groups_by_piece(weight: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield runs of rows, each as float32 [rows, groups, size] filled up with zeros."""
    done = 0
    for piece in in_pieces(weight):
        yield slice(done, done + len(piece)), tiled(piece, (1, size))[:, :, 0].float()
        done += len(piece)


def _ssz_scales(weight: Tensor, start: Tensor, quantizer: Quantizer) -> Tensor:
    """Search for stored scales [N, groups], none worse than its `start`.

    Each round fits the scale to the codes by least squares, and then rounds the codes again.
    """
    size = quantizer.block(weight.shape)[1]

    def error_and_refit(scale: Tensor) -> tuple[Tensor, Tensor]:
        error, fitted = torch.empty_like(scale), torch.empty_like(scale)
        for rows, groups in _groups_by_piece(weight, size):
            step = scale[rows, :, None]
            codes = onto_grid(groups / step, quantizer.number_format)
            error[rows] = (codes * step).sub_(groups).square_().mean(-1)
            # Codes are whole, so the floor acts only on a group of zeros.
            fitted[rows] = (groups * codes).sum(-1) / codes.square().sum(-1).clamp(min=1)
        return error, _stored(fitted, quantizer)

    best = start
    least_error, scale = error_and_refit(start)
    for _ in range(_SSZ_ROUNDS):
        error, refitted = error_and_refit(scale)
        if (least_error - error).max() < _SSZ_LEAST_GAIN:
            break
        improved = error < least_error
        best, least_error = scale.where(improved, best), error.where(improved, least_error)
        scale = refitted
    return best


def _gptq(
    weight: Tensor, hessian: Tensor, start: Tensor, quantizer: Quantizer, *, ordered: bool
) -> tuple[Tensor, Tensor]:
    """Round a column at a time, and let the rest make up for its error (Frantar et al., 2023).

    Returns the codes [N, K] and stored scales [N, groups], given the min-max scales `start`.
    In column order, a group is scaled afresh when the block in which it begins is reached.
    `ordered` takes the largest activations first. That visits a group's columns at scattered
    times, so the scales stay as they started, and each group stays contiguous along K.
    """
    fmt, depth = quantizer.number_format, weight.shape[1]
    group_size, order = quantizer.block(weight.shape)[1], torch.arange(depth)
    if ordered:
        order = hessian.diagonal().argsort(descending=True, stable=True)
    shares = _error_shares(hessian, order)
    columns, scales = weight.T[order].float().contiguous(), start.T.clone()  # [K, N] and [G, N]
    codes = torch.empty(columns.shape, dtype=fmt.storage)
    for first in range(0, depth, _GPTQ_BLOCK):
        end = min(first + _GPTQ_BLOCK, depth)
        for at in range(first, end):
            if not ordered and at % group_size == 0:
                fresh = _exact_scales(columns[at : at + group_size].T, quantizer)[:, 0]
                group = at // group_size
                scales[group] = _stored(fresh, quantizer).where(fresh > 0, scales[group])
        errors = columns.new_empty(end - first, len(weight))
        for done, position in enumerate(order[first:end].tolist()):
            at, scale = first + done, scales[position // group_size]
            column = columns[at] - shares[first:at, at] @ errors[:done]
            rounded = onto_grid(column / scale, fmt)
            codes[position], errors[done] = rounded, column - rounded * scale
        columns[end:] -= shares[first:end, end:].T @ errors
    return codes.T.contiguous(), scales.T.contiguous()


def _error_shares(hessian: Tensor, order: Tensor) -> Tensor:
    """Return float32 [K, K], whose row i says how much of column i's error each later one takes."""
    # One name serves every step, so that no more than two of these large matrices are held.
    matrix = hessian[order[:, None], order].double()
    energy = matrix.diagonal()
    # A channel that calibration never excited trades with no other, and is simply rounded.
    # msModelSlim zeroes its weights, which fails as soon as other text excites it.
    energy += torch.where(energy == 0, 1.0, _GPTQ_DAMPING * energy.mean())
    del energy
    matrix, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise LabError("hessian is not a sum of x.T @ x. Make it with hessian_of(x).")
    matrix = torch.cholesky_inverse(matrix)
    matrix = torch.linalg.cholesky(matrix, upper=True)
    return matrix.div_(matrix.diagonal()[:, None].clone()).float()


def _check_method(method: WeightMethod, fmt: Format, hessian: Tensor | None, depth: int) -> None:
    if method not in get_args(WeightMethod):
        raise LabError(f"method is {method!r}. Choose from {', '.join(get_args(WeightMethod))}.")
    if method != "min-max" and not fmt.is_integer:
        raise LabError(
            f"method {method} is for integer weights, but these are {fmt.name}. "
            "Use method min-max, or a recipe with integer weights."
        )
    if not needs_hessian(method):
        return
    if hessian is None:
        raise LabError(f"method {method} needs calibration activations. Give some, or use ssz.")
    if hessian.shape != (depth, depth):
        raise LabError(
            f"hessian is {list(hessian.shape)}, but the weight has K = {depth}. "
            "Calibrate on this layer's own activations."
        )
    if not hessian.isfinite().all():
        raise LabError(
            f"method {method} met calibration activations whose squares are inf or NaN. "
            "Leave those rows out, or use ssz."
        )
