"""The paged cache of keys and values: writing tokens to it, and reading a sequence back."""

import torch
from torch import Tensor

from labkit.ascend.contract import dtype_in, need, one_of, rank_in, shape_in
from labkit.ascend.formats.packing import ceil_div
from labkit.errors import NotModelledError
from labkit.extras.virtual.references.attention import to_bnsd
from labkit.extras.virtual.references.launching import check_indices, reference


@reference(
    written=("key_cache", "value_cache"),
    unmodelled=("compress_lens", "compress_seq_offsets", "seq_lens"),
    on_310p=False,
)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Write key and value [T, N, D] to their slots. A negative slot skips its token.

    A cache is [blocks, block_size, N, D], or with PA_NZ [blocks, N * D / W, block_size, W], where
    W values fill 32 bytes.
    """
    one_of("cache_mode", cache_mode, ["PA_NZ", "Norm", None])
    rank_in("key", key, 3, 3, no_rows=True)
    shape_in("value", value, [*key.shape[:2], value.shape[-1]])
    dtype_in("value", value, key.dtype, when="like key")
    shape_in("slot_mapping", slot_mapping, [len(key)])
    tiled, used = cache_mode == "PA_NZ", slot_mapping >= 0
    slots = slot_mapping[used]
    need(
        len(slots.unique()) == len(slots),
        "slot_mapping names a slot twice, and the chip may keep either token. Skip one with -1.",
    )
    key_slots = _by_slot("key_cache", key_cache, key, slots, tiled)
    value_slots = _by_slot("value_cache", value_cache, value, slots, tiled)
    for cache, tokens in ((key_slots, key), (value_slots, value)):
        size = cache.shape[1]
        cache[slots // size, slots % size] = tokens[used].reshape(-1, *cache.shape[2:])


def _by_slot(name: str, cache: Tensor, tokens: Tensor, slots: Tensor, tiled: bool) -> Tensor:
    """Check a cache, and return a view of it whose first axes are the block and the slot."""
    rank_in(name, cache, 4, 4)
    dtype_in(name, cache, tokens.dtype, when="like key")
    heads, size = tokens.shape[1:]
    if tiled:
        width = 32 // cache.element_size()
        wanted = [len(cache), heads * size // width, cache.shape[2], width]
        shape_in(f"{name}, with cache_mode='PA_NZ' and not 'Norm',", cache, wanted)
        cache = cache.transpose(1, 2)
    else:
        shape_in(name, cache, [*cache.shape[:2], heads, size])
    check_indices("slot_mapping", slots, len(cache) * cache.shape[1])
    return cache


def read_pages(
    name: str, cache: Tensor, blocks: Tensor, length: int, heads: int, block_size: int
) -> Tensor:
    """Return a sequence [N, length, D] from its row of a block table."""
    if cache.dim() == 5:
        raise NotModelledError(f"A {name} cache of five axes, in NZ tiles,")
    dtype_in("block_table", blocks, torch.int32)
    pages = to_bnsd(name, cache, "BSH" if cache.dim() == 3 else "BNSD", heads)
    one_of("block_size", block_size, [pages.shape[2]])
    count = ceil_div(length, block_size)
    need(count <= len(blocks), f"block_table has {len(blocks)} columns, but needs {count}.")
    check_indices("block_table", blocks[:count], len(pages))
    return pages[blocks[:count]].transpose(0, 1).flatten(1, 2)[:, :length]
