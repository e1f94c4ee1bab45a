"""Quantized weights, as an exporter makes and stores them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.formats.records import Format
from labkit.formats.rounding import decode, encode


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


def quantize_weight(
    weight: Tensor,
    fmt: Format,
    scale_dtype: torch.dtype,
    group_size: int | None = None,
    *,
    top: float | None = None,
) -> Weight:
    """Symmetric min-max, per channel or per group. Codes are chosen with the stored scale."""
    depth = weight.shape[1]
    size = min(group_size or depth, depth)
    padded = pad(weight, (0, -depth % size)) if depth % size else weight
    groups = padded.float().unflatten(1, (-1, size))
    scale = torch.maximum(-groups.amin(-1), groups.amax(-1)) / (top or fmt.max)
    # Any scale stores a row of zeros. A usual one keeps its bias within an int32.
    scale = scale.where(scale > 0, float(scale.amax()) or 1.0)
    limits = torch.finfo(scale_dtype)
    scale = scale.clamp(limits.tiny * limits.eps, limits.max).to(scale_dtype).float()
    codes = encode(groups / scale[..., None], fmt).flatten(1)[:, :depth].contiguous()
    return Weight(codes, fmt, scale, size, limits.bits)
