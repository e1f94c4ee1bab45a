"""npu_fusion_attention, the attention for training, and its dropout masks."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from labkit.ascend.contract import dtype_in, need, one_of, rank_in, shape_in
from labkit.ascend.formats.packing import round_up
from labkit.errors import NotModelledError
from labkit.extras.virtual.references.attention import (
    DEFAULT_MASK,
    PREFIX,
    UNLIMITED,
    WHOLE_MASK,
    Masking,
    from_bnsd,
    grouped_product,
    packed_spans,
    softmax_parts,
    to_bnsd,
)
from labkit.extras.virtual.references.launching import Ints, check_floats, reference

_COPIES = 8  # of each softmax statistic, to fill a block of 32 bytes


@reference(
    gradients=("query", "key", "value", "pse", "sink"), unmodelled=("padding_mask",), on_310p=False
)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    prefix: Ints = None,
    actual_seq_qlen: Ints = None,
    actual_seq_kvlen: Ints = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Return softmax(scale * (query @ key.T + pse)) @ value, with the softmax's peak and sum.

    Then come an empty tensor, the seed and offset as given, and the number of scores. Without
    atten_mask nothing is hidden, whatever sparse_mode says. inner_precise, gen_mask_parallel and
    sync choose how the chip works, and not what it computes.
    """
    layout = input_layout.upper()
    one_of("input_layout", layout, ["BSH", "SBH", "BSND", "BNSD", "TND"])
    one_of("softmax_layout", softmax_layout, ["", "TND"] if layout == "TND" else [""])
    one_of("sparse_mode", sparse_mode, range(9))
    one_of("inner_precise", inner_precise, range(4))
    if sparse_mode > PREFIX or (prefix and sparse_mode != PREFIX):
        raise NotModelledError(f"sparse_mode={sparse_mode} with prefix={prefix}")
    need(head_num > 0, f"head_num is {head_num}, but must be positive.")
    check_floats(query=query, key=key, value=value, pse=pse)
    dtype_in("sink", sink, torch.float32)
    shape_in("sink", sink, [head_num])
    q = to_bnsd("query", query, layout, head_num)
    k = to_bnsd("key", key, layout, max(key.shape[-1] // q.shape[3], 1) if "H" in layout else None)
    v = to_bnsd("value", value, layout, k.shape[1])
    need(len(q) == len(k), f"query has a batch of {len(q)}, but key of {len(k)}.")
    shape_in("value", value, [*key.shape[:-1], value.shape[-1]])
    if layout != "TND" and sparse_mode in (DEFAULT_MASK, WHOLE_MASK, PREFIX):
        batch, _, queries, _ = q.shape
        fronts: list[list[int]] = [[], [1, 1], [batch, 1], [batch, head_num]]
        shape_in("atten_mask", atten_mask, *([*front, queries, k.shape[2]] for front in fronts))
    sequences = _sequences(layout, q, k, actual_seq_qlen, actual_seq_kvlen)
    if sparse_mode == PREFIX:
        need(len(prefix or ()) == len(sequences), "prefix must have a length for each sequence.")
    if pse is not None:
        pse = _whole_bias(pse, layout, [*q.shape[:3], k.shape[2]])
    sizes = [head_num * (r.stop - r.start) * (c.stop - c.start) for _, r, c in sequences]
    kept = _kept(sizes, keep_prob, dropout_mask, seed, offset)
    masking = Masking(atten_mask, sparse_mode, pre_tockens, next_tockens, prefix)

    output = torch.zeros(*q.shape[:3], v.shape[3])
    statistics = torch.zeros(2, *q.shape[:3], _COPIES)
    for place, (batch, rows, columns) in enumerate(sequences):
        if not sizes[place]:
            continue
        scores = grouped_product(q[batch, :, rows], k[batch, :, columns].mT)
        if pse is not None:
            scores = scores + pse[batch]
        hidden = masking.hidden(place, *scores.shape[1:])
        weights, peak, total = softmax_parts(scores * scale, hidden, sink)
        if kept:
            weights = weights * kept[place].view(weights.shape) / keep_prob
        output[batch, :, rows] = grouped_product(weights, v[batch, :, columns]) / total
        statistics[:, batch, :, rows] = torch.stack([peak, total])
    peaks, totals = (_as_stored(part, layout, softmax_layout, sequences) for part in statistics)
    result = from_bnsd(output, layout).to(query.dtype)
    return result, peaks, totals, query.new_empty(0), seed, offset, sum(sizes)


@reference()
def _npu_dropout_gen_mask(
    input: Tensor,
    size: Sequence[int],
    p: float,
    seed: int,
    offset: int,
    *,
    parallel: bool | None = True,
    sync: bool | None = None,
) -> Tensor:
    """Return a bit for each element, lowest first, which is 0 with probability p.

    They follow from seed and offset, but are not the chip's random numbers.
    """
    need(0 <= p <= 1, f"p is {p}, but must be from 0 to 1.")
    return _random_bits(prod(size), p, _generator(seed, offset))


def _generator(seed: int, offset: int) -> torch.Generator:
    return torch.Generator().manual_seed((seed + (offset << 16) + offset) % 2**64)


def _random_bits(count: int, p: float, generator: torch.Generator) -> Tensor:
    kept = torch.rand(round_up(count, 128), generator=generator) >= p
    return torch.from_numpy(np.packbits(kept.numpy(), bitorder="little"))


def _kept(
    sizes: list[int], keep_prob: float, mask: Tensor | None, seed: int, offset: int
) -> Sequence[Tensor]:
    """Return for each sequence which weights dropout keeps, or nothing if it keeps all."""
    need(0 < keep_prob <= 1, f"keep_prob is {keep_prob}, but must be above 0 and at most 1.")
    if keep_prob == 1:
        return ()
    count = sum(sizes)
    generator = _generator(seed, offset) if seed else torch.default_generator
    bits = _random_bits(count, 1 - keep_prob, generator) if mask is None else mask
    dtype_in("dropout_mask", bits, torch.uint8)
    need(bits.numel() * 8 >= count, f"dropout_mask has {bits.numel() * 8} bits, but needs {count}.")
    kept = np.unpackbits(bits.numpy(), count=count, bitorder="little")
    return torch.from_numpy(kept).split(sizes)


def _sequences(
    layout: str, q: Tensor, k: Tensor, query_totals: Ints, key_totals: Ints
) -> list[tuple[int, slice, slice]]:
    """Return each sequence's batch, queries and keys."""
    if layout != "TND":
        if query_totals or key_totals:
            raise NotModelledError(f"actual_seq_qlen or actual_seq_kvlen with the layout {layout}")
        return [(batch, slice(0, q.shape[2]), slice(0, k.shape[2])) for batch in range(len(q))]
    rows = packed_spans("actual_seq_qlen", query_totals, q.shape[2])
    columns = packed_spans("actual_seq_kvlen", key_totals, k.shape[2])
    need(len(rows) == len(columns), "actual_seq_qlen and actual_seq_kvlen must be equally long.")
    return [(0, *pair) for pair in zip(rows, columns, strict=True)]


def _whole_bias(pse: Tensor, layout: str, shape: list[int]) -> Tensor:
    batch, heads, queries, keys = shape
    if layout == "TND" or (pse.dim() == 4 and pse.shape[2] == 1024 < queries):
        raise NotModelledError("pse with the layout TND, or compressed to 1024 rows,")
    rank_in("pse", pse, 4, 4)
    shape_in("pse", pse, shape, [batch, heads, 1, keys], [1, heads, queries, keys])
    return pse.expand(shape)


def _as_stored(
    statistic: Tensor, layout: str, softmax_layout: str, sequences: list[tuple[int, slice, slice]]
) -> Tensor:
    """Lay out a statistic [B, N, S, 8] as the operator returns it."""
    if layout != "TND":
        return statistic.clone()
    by_token = from_bnsd(statistic, layout).clone(memory_format=torch.contiguous_format)
    if not softmax_layout:  # the shape says [T, N, 8], but each sequence lies head by head
        for _, rows, _ in sequences:
            by_token[rows] = statistic[0, :, rows].reshape(by_token[rows].shape)
    return by_token
