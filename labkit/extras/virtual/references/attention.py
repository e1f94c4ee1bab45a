"""What the attention operators share: layouts, sequences, masks and the softmax."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf

import torch
from torch import Tensor

from labkit.ascend.contract import dtype_in, multiple_of, need, one_of, rank_in, shape_in
from labkit.errors import NotModelledError
from labkit.extras.virtual.references.launching import Ints

UNLIMITED = 2147483647
DEFAULT_MASK, WHOLE_MASK, CAUSAL_FROM_START, CAUSAL_FROM_END, BAND, PREFIX = range(6)  # sparse_mode
COMPRESSED = (2048, 2048)  # the triangle that stands for a causal or band mask of any size


def to_bnsd(name: str, tensor: Tensor, layout: str, heads: int | None) -> Tensor:
    """Return a view [batch, heads, sequence, size]. Packed tokens, T, are a batch of one."""
    rank_in(f"{name}, as {layout},", tensor, len(layout), len(layout))
    if "H" in layout:
        assert heads is not None
        multiple_of(f"The width of {name}, for {heads} heads,", tensor.shape[-1], heads)
        tensor = tensor.unflatten(-1, (heads, -1))
    axes = _axes(layout)
    tensor = tensor if "B" in layout else tensor[None]
    tensor = tensor.permute([axes.index(axis) for axis in "BNSD"])
    found = tensor.shape[1]
    need(heads in (None, found), f"{name} has {found} heads as {layout}, but needs {heads}.")
    return tensor


def from_bnsd(tensor: Tensor, layout: str) -> Tensor:
    """Undo `to_bnsd`."""
    tensor = tensor.permute(["BNSD".index(axis) for axis in _axes(layout)])
    tensor = tensor if "B" in layout else tensor[0]
    return tensor.flatten(-2) if "H" in layout else tensor


def _axes(layout: str) -> str:
    axes = layout.replace("H", "ND").replace("T", "S")
    return axes if "B" in axes else f"B{axes}"


def packed_spans(name: str, totals: Ints, tokens: int) -> list[slice]:
    """Return each sequence's tokens, from running totals. Zeros at the end are empty sequences."""
    need(totals, f"A layout with T needs {name}, the running totals of the sequences' lengths.")
    ends = list(totals or ())
    used = max((place + 1 for place, end in enumerate(ends) if end), default=0)
    spans = [slice(*pair) for pair in pairwise([0, *ends[:used]])]
    need(
        all(span.start <= span.stop <= tokens for span in spans),
        f"{name} starts {ends[:8]}, but must hold running totals that never fall, up to {tokens}.",
    )
    return spans + [slice(0, 0)] * (len(ends) - used)


@dataclass(frozen=True)
class Masking:
    """The arguments that say which keys a query sees. True in `mask` hides one."""

    mask: Tensor | None
    mode: int
    before: int
    after: int
    prefix: Ints = None

    def hidden(self, sequence: int, queries: int, keys: int) -> Tensor | None:
        """Return what is hidden in one sequence, as [queries, keys] or with heads in front."""
        if self.mask is None:
            return None
        dtype_in("atten_mask", self.mask, torch.bool, torch.uint8, torch.int8)
        rank_in("atten_mask", self.mask, 2, 4)
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        if self.mode in (CAUSAL_FROM_END, BAND, PREFIX):
            ahead = ahead - (keys - queries)
        outside = ahead > 0
        if self.mode in (DEFAULT_MASK, BAND):
            outside = (ahead > self.after) | (ahead < -self.before)
        if self.mode in (CAUSAL_FROM_START, CAUSAL_FROM_END, BAND):
            _check_compressed(self.mask, max(queries, keys))
            return outside
        if self.prefix:
            outside = outside & (torch.arange(keys) >= self.prefix[sequence])
        hidden = _part_of(self.mask, sequence, queries, keys)
        if self.mode != WHOLE_MASK and (outside & ~hidden).any():
            raise NotModelledError(
                f"An atten_mask that shows keys outside the range of sparse_mode={self.mode}",
                "The chip skips whole tiles there. Make the two agree, or pass sparse_mode=1.",
            )
        return hidden


def _check_compressed(mask: Tensor, length: int) -> None:
    name = "atten_mask, in this sparse_mode,"
    shape_in(name, mask, COMPRESSED, [1, *COMPRESSED], [1, 1, *COMPRESSED])
    corner = mask.reshape(COMPRESSED)[:length, :length].bool()
    need(
        corner.equal(torch.ones_like(corner).triu(1)),
        f"{name} must be torch.ones(2048, 2048).triu(1).bool(). The chip would not check this.",
    )


def _part_of(mask: Tensor, sequence: int, queries: int, keys: int) -> Tensor:
    shape = list(mask.shape)
    batched = len(shape) > 2 and shape[0] > 1
    need(
        shape[-2] >= queries and shape[-1] >= keys and (not batched or sequence < shape[0]),
        f"atten_mask has shape {shape}, too small for sequence {sequence}: [{queries}, {keys}].",
    )
    if len(shape) > 2:
        mask = mask[sequence if batched else 0]
    return mask[..., :queries, :keys].bool()


def grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """Return [N, S, K] @ [G, K, M] in float32, where N / G neighbouring heads share an operand."""
    multiple_of("The number of query heads", len(left), len(right))
    need(
        left.shape[2] == right.shape[1],
        "query and key must have one head size, and key and value one length, but "
        f"{left.shape[2]} meets {right.shape[1]}.",
    )
    stacked = left.float().reshape(len(right), -1, left.shape[2])
    return (stacked @ right.float()).view(*left.shape[:2], -1)


def softmax_parts(
    scores: Tensor, hidden: Tensor | None, sink: Tensor | None = None
) -> Sequence[Tensor]:
    """Return exp(scores - peak), the peak and the sum. A row that sees nothing has weights of 0.

    `sink` [N] is one more score for each head, which has no value.
    """
    if hidden is not None:
        if hidden.dim() == 3:
            one_of("The number of heads in atten_mask", len(hidden), [1, len(scores)])
        scores = scores.masked_fill(hidden, -inf)
    peak = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    if sink is not None:
        peak = peak.maximum(sink.detach()[:, None, None])
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    if sink is not None:
        total = total + (sink[:, None, None] - peak).exp()
    return weights, peak, total.where(total != 0, 1.0)
