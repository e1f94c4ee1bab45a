"""Quantized weights, as an exporter makes and stores them."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.formats.records import INT4, INT8, Format
from labkit.ascend.formats.rounding import decode, encode
from labkit.errors import LabError
from labkit.quant.gptq import gptq
from labkit.quant.scales import row_peaks, stored_scale, symmetric_scale
from labkit.quant.ssz import ssz_scale

WeightMethod = Literal["min-max", "ssz", "gptq", "gptq-ordered"]
PIECE = 2**22  # values of a large matrix that are worked on at a time


@dataclass(frozen=True, eq=False)
class Weight:
    """The real weight is (codes - zero_point) * scale."""

    codes: Tensor  # [N, K], one to an element
    format: Format
    scale: Tensor  # [N, groups] float32
    group_size: int  # values along K that share a scale
    scale_bits: int
    zero_point: Tensor | None = None  # like scale

    @property
    def bits_per_value(self) -> float:
        return self.format.bits + self.scale_bits * self.scale.numel() / self.codes.numel()

    def values(self) -> Tensor:
        """[N, K] in float64."""
        codes = decode(self.codes, self.format).double()
        if self.zero_point is not None:
            codes -= self.spread(self.zero_point)
        return codes.mul_(self.spread(self.scale))

    def spread(self, per_group: Tensor) -> Tensor:
        """[N, groups] as something that broadcasts to [N, K]."""
        if per_group.shape[1] == 1:
            return per_group
        return per_group.repeat_interleave(self.group_size, 1)[:, : self.codes.shape[1]]


def in_pieces(rows: Tensor) -> tuple[Tensor, ...]:
    """Cut a tensor into views of whole rows, each of about `PIECE` values."""
    return rows.split(max(PIECE * len(rows) // rows.numel(), 1))


def code_sums(codes: Tensor) -> Tensor:
    """Sum each row of integer codes [N, K] as int32 [N], without widening them all at once."""
    return torch.cat([piece.sum(1, dtype=torch.int32) for piece in in_pieces(codes)])


def needs_hessian(method: WeightMethod) -> bool:
    """Say whether the method is one of GPTQ's, which are fitted to activations."""
    return method in ("gptq", "gptq-ordered")


def hessian_of(x: Tensor, earlier: Tensor | None = None) -> Tensor:
    """x.T @ x over the rows of x [..., K], plus any earlier sum: float32 [K, K], on the CPU."""
    rows = x.detach().reshape(-1, x.shape[-1]).float()
    hessian = (rows.T @ rows).cpu()
    return hessian if earlier is None else hessian + earlier


def quantize_weight(
    weight: Tensor,
    fmt: Format,
    scale_dtype: torch.dtype,
    group_size: int | None = None,
    *,
    top: float | None = None,
    method: WeightMethod = "min-max",
    hessian: Tensor | None = None,
) -> Weight:
    """Symmetric codes for weight [N, K], per channel or per group, chosen with the stored scale.

    Every method starts from the min-max scales, which put each peak on `top`. GPTQ needs the
    `hessian_of` the activations that this weight will multiply, after any transform.
    """
    weight, depth = weight.detach(), weight.shape[1]
    _check_method(method, fmt, hessian, depth)
    size = min(group_size or depth, depth)
    groups = _in_groups(weight, size)
    scale = symmetric_scale(row_peaks(groups), fmt, top)
    # Any scale stores a row of zeros. A usual one keeps its bias within an int32.
    usual = float(scale.amax()) or 1.0
    scale = stored_scale(scale.where(scale > 0, usual), scale_dtype)
    if method == "ssz":
        scale = ssz_scale(groups, scale, fmt, scale_dtype)
    if hessian is not None and needs_hessian(method):
        ordered = method == "gptq-ordered"
        codes, scale = gptq(
            weight, hessian, scale, fmt, scale_dtype, size, top=top, ordered=ordered
        )
    else:
        codes = encode(groups / scale[..., None], fmt).flatten(1)[:, :depth].contiguous()
    return Weight(codes, fmt, scale, size, torch.finfo(scale_dtype).bits)


def _in_groups(weight: Tensor, size: int) -> Tensor:
    """[N, groups, size] in float32, the last group filled up with zeros."""
    if left_over := weight.shape[1] % size:
        weight = pad(weight, (0, size - left_over))
    return weight.float().unflatten(1, (-1, size))


def _check_method(method: WeightMethod, fmt: Format, hessian: Tensor | None, depth: int) -> None:
    if method not in get_args(WeightMethod):
        raise LabError(f"method is {method!r}. Choose from {', '.join(get_args(WeightMethod))}.")
    if method != "min-max" and fmt not in (INT8, INT4):
        raise LabError(
            f"method {method} is for int8 and int4 weights, but these are {fmt.name}. "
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
