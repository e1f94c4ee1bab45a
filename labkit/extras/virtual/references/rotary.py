"""The rotary position embeddings."""

import torch
from torch import Tensor

from labkit.ascend.contract import multiple_of, need, one_of, rank_in, shape_in
from labkit.errors import NotModelledError
from labkit.extras.virtual.references.launching import Ints, check_floats, check_indices, reference


@reference(gradients=("input", "r1", "r2"))
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Return input * r1 + turned(input) * r2, where r1 is the cosine and r2 the sine.

    A matrix `rotate` [D, D] turns the input in place of `rotary_mode`.
    """
    need(
        rotary_mode in ("half", "interleave"),  # in the vendor's words, which its test expects
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {rotary_mode}.",
    )
    if rotate is not None and any(tensor.requires_grad for tensor in (input, r1, r2)):
        raise NotModelledError("The gradient with `rotate`", "torch_npu has none: leave it out.")
    return _rotate(rotary_mode, rotate, input=input, r1=r1, r2=r2)


@reference(on_310p=False)
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Move the even channels of x [B, N, S, D] before the odd ones, and rotate by halves."""
    rank_in("x", x, 4, 4)
    return _rotate("half", None, x=torch.cat([x[..., ::2], x[..., 1::2]], -1), cos=cos, sin=sin)


@reference(written=("query", "key"))
def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """Rotate query and key in place, and return them. cos and sin have one head."""
    one_of("rotary_mode", rotary_mode, ["half", "interleave", "quarter"])
    if rotary_mode == "quarter":
        raise NotModelledError("rotary_mode='quarter'")
    axes = layout if layout in ("BNSD", "SBND", "TND") else "BSND"  # as torch_npu reads it
    rank_in(f"cos, as {axes},", cos, len(axes), len(axes))
    one_of(f"The number of heads in cos, as {axes},", cos.shape[axes.index("N")], [1])
    new_query = _rotate(rotary_mode, None, query=query, cos=cos, sin=sin)
    new_key = _rotate(rotary_mode, None, key=key, cos=cos, sin=sin)
    return query.copy_(new_query), key.copy_(new_key)


@reference(on_310p=False)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Ints = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:
    """Rotate query and key [T, heads * head_size] by rows of a cache of cosines, then sines.

    With positions [sections, T], each section of the frequencies follows its own row.
    """
    mode = rotary_mode or "half"
    one_of("rotary_mode", mode, ["half", "interleave"])
    need(
        cache_mode in (None, "default", "interleave"),  # in the vendor's words, as above
        f"cache_mode only support default or interleave, but got {cache_mode}.",
    )
    check_floats(query=query, key=key, cos_sin_cache=cos_sin_cache)
    rank_in("cos_sin_cache", cos_sin_cache, 2, 2)
    width = cos_sin_cache.shape[1]
    need(width <= head_size, f"cos_sin_cache is {width} wide, more than head_size, {head_size}.")
    for name, size in (("head_size", head_size), ("The width of cos_sin_cache", width)):
        multiple_of(name, size, 64 // query.element_size())
    check_indices("positions", positions, len(cos_sin_cache))
    angles = cos_sin_cache[positions].float()
    if mrope_section and any(mrope_section):
        shape_in("positions", positions, [len(mrope_section), len(query)])
        rows = _row_of_each_frequency(list(mrope_section), width // 2, cache_mode).repeat(2)
        angles = angles.take_along_dim(rows[None, None], 0)[0]
    else:
        shape_in("positions, without mrope_section,", positions, [len(query)])
    cos, sin = (
        half.repeat(1, 1, 2) if mode == "half" else half.repeat_interleave(2, -1)
        for half in angles[:, None].chunk(2, -1)
    )

    def rotated(name: str, tensor: Tensor) -> Tensor:
        shape_in(name, tensor, [len(query), tensor.shape[-1]])
        multiple_of(f"The width of {name}", tensor.shape[1], head_size)
        x, rest = tensor.float().unflatten(1, (-1, head_size)).tensor_split([width], -1)
        return torch.cat([x * cos + _turned(x, mode) * sin, rest], -1).flatten(1).to(tensor.dtype)

    return rotated("query", query), rotated("key", key)


def _rotate(mode: str, matrix: Tensor | None, **tensors: Tensor) -> Tensor:
    """Check and rotate. `tensors` are the input, the cosine and the sine, by their names."""
    (name, x), (cos_name, cos), (sin_name, sin) = tensors.items()
    check_floats(**tensors)
    rank_in(name, x, 3, 4, no_rows=True)
    rank_in(cos_name, cos, x.dim(), x.dim(), no_rows=True)
    width = x.shape[-1]
    multiple_of("The head's size", width, 2)
    shared = [1 if own == 1 else size for own, size in zip(cos.shape, x.shape, strict=True)]
    shape_in(cos_name, cos, [*shared[:-1], width])
    shape_in(sin_name, sin, cos.shape)
    shape_in("rotate", matrix, [width, width])
    if matrix is not None:  # op-plugin's test of this form rounds each product
        return x * cos + (x.float() @ matrix.float()).to(x.dtype) * sin
    wide = x.float()
    return (wide * cos + _turned(wide, mode) * sin).to(x.dtype)


def _turned(x: Tensor, mode: str) -> Tensor:
    """Return each pair (a, b) as (-b, a). A pair is two neighbours, or half a head apart."""
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _row_of_each_frequency(sections: list[int], count: int, cache_mode: str | None) -> Tensor:
    need(sum(sections) == count, f"mrope_section is {sections}, but must add up to {count}.")
    if cache_mode != "interleave":
        return torch.repeat_interleave(torch.tensor(sections))
    if len(sections) != 3 or sections[1] != sections[2]:
        raise NotModelledError(f"cache_mode='interleave' with mrope_section={sections}")
    frequency = torch.arange(count)
    return torch.where(frequency < 3 * sections[1], frequency % 3, 0)
