"""npu_fused_infer_attention_score, the attention for inference."""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from labkit.ascend.contract import absent, dtype_in, need, one_of, shape_in
from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import INT4, INT8
from labkit.ascend.formats.rounding import encode
from labkit.errors import NotModelledError
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.references.attention import (
    BAND,
    CAUSAL_FROM_END,
    COMPRESSED,
    UNLIMITED,
    WHOLE_MASK,
    Masking,
    from_bnsd,
    grouped_product,
    packed_spans,
    softmax_parts,
    to_bnsd,
)
from labkit.extras.virtual.references.kv_cache import read_pages
from labkit.extras.virtual.references.launching import Ints, reference

# The input's layout, and after an underscore the output's.
_LAYOUTS = [
    "BSH",
    "BSND",
    "BNSD",
    "NSD",
    "TND",
    "NTD",
    "BNSD_BSND",
    "BSH_BNSD",
    "BSND_BNSD",
    "BSH_NBSD",
    "BSND_NBSD",
    "BNSD_NBSD",
    "TND_NTD",
    "NTD_TND",
]
_UNMODELLED = [
    "pse_shift",
    "antiquant_scale",
    "antiquant_offset",
    "antiquant_mode",
    "key_antiquant_mode",
    "value_antiquant_mode",
    "query_padding_size",
    "kv_padding_size",
    "key_rope_antiquant_scale",
]


@reference(unmodelled=_UNMODELLED, on_310p=False)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Ints = None,
    actual_seq_lengths_kv: Ints = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Ints = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return softmax(scale * query @ key.T) @ value, and the softmax's log-sum-exp if asked.

    Keys and values may be paged, follow a shared prefix, or be integers with a scale for the
    tensor or each channel. inner_precise chooses how the chip works, and not what it computes.
    """
    one_of("input_layout", input_layout, _LAYOUTS)
    one_of("sparse_mode", sparse_mode, range(BAND + 1))
    one_of("inner_precise", inner_precise, range(4))
    need(num_heads > 0 and num_key_value_heads >= 0, "The numbers of heads must be positive.")
    layout, output_layout = input_layout.split("_")[0], input_layout.split("_")[-1]
    dtype_in("query", query, *machine.chip.floats, torch.int8)
    _together(query_rope=query_rope, key_rope=key_rope)
    _together(key_shared_prefix=key_shared_prefix, value_shared_prefix=value_shared_prefix)
    _together(key_antiquant_scale=key_antiquant_scale, value_antiquant_scale=value_antiquant_scale)
    to_scores, to_codes, to_output = _int8_scales(
        query,
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
    )
    q = to_bnsd("query", query, layout, num_heads)
    is_decode = "T" not in layout and q.shape[2] == 1 and query_rope is None
    if query_rope is not None:
        q = torch.cat([q, to_bnsd("query_rope", query_rope, layout, num_heads)], -1)
    lengths = None if is_decode else actual_seq_lengths  # documented as having no effect there
    sequences = _spans("actual_seq_lengths", lengths, layout, q)
    heads = num_key_value_heads or num_heads
    store = _Store(layout, heads, len(sequences), actual_seq_lengths_kv, block_table, block_size)
    keys = store.read("key", key, key_shared_prefix, actual_shared_prefix_len)
    values = store.read("value", value, value_shared_prefix, actual_shared_prefix_len)
    keys = [_real("key", k, query, key_antiquant_scale, key_antiquant_offset) for k in keys]
    values = [
        _real("value", v, query, value_antiquant_scale, value_antiquant_offset) for v in values
    ]
    if key_rope is not None:
        keys = [
            torch.cat(pair, -1) for pair in zip(keys, store.read("key_rope", key_rope), strict=True)
        ]
    masking = _masking(atten_mask, sparse_mode, pre_tokens, next_tokens, is_decode)

    output = torch.zeros(*q.shape[:3], values[0].shape[2])
    lse = torch.full((*q.shape[:3], 1), inf)  # inf where nothing is seen
    for place, ((batch, rows), k, v) in enumerate(zip(sequences, keys, values, strict=True)):
        if rows.start == rows.stop or not k.shape[1]:
            continue
        scores = grouped_product(q[batch, :, rows], k.mT) * (scale * to_scores)
        weights, peak, total = softmax_parts(scores, masking.hidden(place, *scores.shape[1:]))
        lse[batch, :, rows] = torch.where(weights.any(-1, keepdim=True), peak + total.log(), inf)
        if query.dtype == torch.int8:
            weights = encode(weights * to_codes, INT8)
        output[batch, :, rows] = grouped_product(weights, v) * to_output / total
    result = from_bnsd(_finish(output, query.dtype, quant_scale2, quant_offset2), output_layout)
    if not softmax_lse_flag:
        return result, lse.new_zeros(0)
    return result, from_bnsd(lse, "TND" if "T" in layout else "BNSD")


def _together(**pair: Tensor | None) -> None:
    first, second = pair.values()
    need((first is None) == (second is None), f"Pass both {' and '.join(pair)}, or neither.")


def _lengths(name: str, given: Ints, count: int) -> list[int]:
    """Return a length for each of `count` sequences. A single one stands for all."""
    lengths = list(given or ())
    lengths = lengths * count if len(lengths) == 1 else lengths[:count]
    need(
        len(lengths) == count and min(lengths) >= 0,
        f"{name} is {given}, but must hold 1 or {count} lengths, none negative.",
    )
    return lengths


def _spans(name: str, given: Ints, layout: str, tensor: Tensor) -> list[tuple[int, slice]]:
    """Return each sequence's batch and tokens in a tensor [B, N, S, D]."""
    tokens = tensor.shape[2]
    if "T" in layout:
        return [(0, span) for span in packed_spans(name, given, tokens)]
    lengths = _lengths(name, given or [tokens], len(tensor))
    need(max(lengths) <= tokens, f"{name} holds {max(lengths)}, but there are {tokens} tokens.")
    return [(batch, slice(0, length)) for batch, length in enumerate(lengths)]


@dataclass(frozen=True)
class _Store:
    """How the keys and values of `count` sequences are stored."""

    layout: str
    heads: int
    count: int
    lengths: Ints
    table: Tensor | None
    block_size: int

    def read(
        self, name: str, tensor: Tensor, prefix: Tensor | None = None, prefix_length: Ints = None
    ) -> list[Tensor]:
        """Return each sequence as [N, S, D], after the prefix that they share."""
        if self.table is None:
            whole = to_bnsd(name, tensor, self.layout, self.heads)
            spans = _spans("actual_seq_lengths_kv", self.lengths, self.layout, whole)
            need(len(spans) == self.count, f"{name} has {len(spans)} sequences, not {self.count}.")
            own = [whole[batch, :, span] for batch, span in spans]
        else:
            absent("with block_table", **{f"{name}_shared_prefix": prefix})
            shape_in("block_table", self.table, [self.count, self.table.shape[-1]])
            lengths = _lengths("actual_seq_lengths_kv", self.lengths, self.count)
            own = [
                read_pages(name, tensor, blocks, length, self.heads, self.block_size)
                for blocks, length in zip(self.table, lengths, strict=True)
            ]
        if prefix is None:
            return own
        shared = to_bnsd(f"{name}_shared_prefix", prefix, self.layout, self.heads)
        one_of(f"The batch size of {name}_shared_prefix", len(shared), [1])
        ((_, span),) = _spans("actual_shared_prefix_len", prefix_length, self.layout, shared)
        return [torch.cat([shared[0, :, span], sequence], 1) for sequence in own]


def _masking(mask: Tensor | None, mode: int, before: int, after: int, is_decode: bool) -> Masking:
    """Return the masking. For one query in a batch's layout, only the mask itself counts."""
    if not is_decode:
        need(mask is not None or not mode, f"sparse_mode={mode} needs atten_mask.")
        return Masking(mask, mode, before, after)
    if mask is None or (mode == CAUSAL_FROM_END and mask.shape[-2:] == COMPRESSED):
        return Masking(mask, mode, before, after)
    if (mask.dim() > 2 and mask.shape[-2] > 1) or mask.shape == COMPRESSED:
        raise NotModelledError(f"For one query, sparse_mode={mode} with a mask of several rows")
    return Masking(mask[:, None] if mask.dim() == 2 else mask, WHOLE_MASK, before, after)


def _int8_scales(query: Tensor, **scales: Tensor | None) -> list[float]:
    """Return the scales of the scores, the weights and the output, which an int8 query needs."""
    if query.dtype != torch.int8:
        absent("unless query is int8", **scales)
    for name, scale in scales.items():
        need(scale is not None or query.dtype != torch.int8, f"An int8 query needs {name}.")
        if scale is not None and (scale.dtype != torch.float32 or scale.numel() != 1):
            raise NotModelledError(f"A {name} other than one float32")
    return [1.0 if scale is None else float(scale) for scale in scales.values()]


def _by_channel(name: str, factor: Tensor, like: Tensor) -> Tensor:
    """Return one value, or one for each head and channel, to broadcast against [..., N, S, D]."""
    heads, _, size = like.shape[-3:]
    count = factor.numel()
    need(count in (1, heads * size), f"{name} has {count} values, but needs 1 or {heads * size}.")
    return factor.float().reshape((heads, 1, size) if count > 1 else ())


def _real(
    name: str, codes: Tensor, query: Tensor, scale: Tensor | None, offset: Tensor | None
) -> Tensor:
    """Return keys or values [N, S, D] as (codes + offset) * scale, if they have a scale."""
    if scale is None:
        dtype_in(name, codes, query.dtype, when=f"like query, without {name}_antiquant_scale")
        absent("without its scale", **{f"{name}_antiquant_offset": offset})
        return codes
    dtype_in(name, codes, torch.int8, torch.int32, when=f"with {name}_antiquant_scale")
    real = (unpack_nibbles(codes, INT4) if codes.dtype == torch.int32 else codes).float()
    if offset is not None:
        real = real + _by_channel(f"{name}_antiquant_offset", offset, real)
    return real * _by_channel(f"{name}_antiquant_scale", scale, real)


def _finish(
    output: Tensor, dtype: torch.dtype, scale: Tensor | None, offset: Tensor | None
) -> Tensor:
    """Round the output to floats, or with a scale to int8."""
    if scale is None:
        absent("without quant_scale2", quant_offset2=offset)
        return output.to(torch.float16 if dtype == torch.int8 else dtype)
    steps = output * _by_channel("quant_scale2", scale, output)
    if offset is not None:
        steps = steps + _by_channel("quant_offset2", offset, output)
    return encode(steps, INT8)
