"""Faults of rounding and precision, of what is summed or added, and of the loop over K.

A loop that sums only a part of K is modelled by zeroing the rest.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.chips import CHIPS, Chip
from labkit.ascend.cube import CubeOperand, is_transposed
from labkit.ascend.formats.records import INT4, INT8, Format, dtype_name
from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.causes import (
    Variant,
    activations,
    edited,
    held,
    main_outputs,
    set_to,
)

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_EARLY = (("sum",), ("product",), ("sum", "product"), ("sum", "product", "shifted"))
_VALUE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int32)
_CODE_DTYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
# The vendor's names for the argument that chooses the dtype of y.
_DTYPE_ARGUMENTS = {
    "output_dtype": _VALUE_DTYPES,
    "out_dtype": _VALUE_DTYPES,
    "dst_dtype": _VALUE_DTYPES,
    "dst_type": _CODE_DTYPES,
    "dtype": _CODE_DTYPES,
}
Part = Callable[[int], slice]  # what is summed, of a K of this size
_TILES = (16, 32, 64, 128, 256, 512, 1024)
_MAX_EVEN_SPLIT = 8


def _habit(cause: str, story: str, control: Any = None, **changes: Any) -> Variant:
    return Variant((cause,), story, {**(control or {}), **changes}, control=control)


def scale_widths() -> Iterator[Variant]:
    """Yield a kernel that holds the scale in each width."""
    for kind in ("fp32", "19-bit", "19-bit-rounded", "fp16", "bf16"):
        yield _habit("scale-width", f"uses the scale as {kind}", scale_type=kind)


def habits(call: Operator) -> Iterator[Variant]:
    """Yield other ways to round, clamp, apply the scale and accumulate."""
    yield _habit("tie-rule", "rounds ties away from zero", rounding="away")
    yield _habit("tie-rule", "rounds ties to even", rounding="even")
    yield _habit("tie-rule", "rounds ties upward", rounding="up")
    yield _habit("tie-rule", "rounds before it adds the zero point", late_offset=True)
    yield _habit("truncation", "truncates toward zero", rounding="zero")
    yield _habit("truncation", "rounds down", rounding="floor")
    yield _habit("narrow-range", "never uses the most negative code", narrow_range=True)
    yield _habit("wraparound", "lets overflow wrap around", wraps=True)
    yield _habit("wraparound", "lets overflow become inf", saturates=False)
    yield _habit(
        "inverted-scale", "multiplies where it should divide, or the reverse", scaling="inverted"
    )
    routes = {
        "divide": "divides by the scale",
        "reciprocal": "multiplies by 1 / scale",
        "multiplier": "multiplies by top / peak",
        "peak-reciprocal": "multiplies by (1 / peak) * top",
    }
    if "scale" in call.outputs:
        routes["unit"] = "divides by the peak and then multiplies by top"
    rules = {"divide": "peak / top", "reciprocal": "peak * (1 / top)"}
    for scaling, story in routes.items():
        yield _habit("reciprocal", story, scaling=scaling)
        if "scale" not in call.outputs:
            continue
        for rule, formula in rules.items():
            yield _habit(
                "reciprocal", f"{story}, with scale = {formula}", scaling=scaling, step_rule=rule
            )
    for kind in ("fp32", "fp16", "bf16"):
        story = f"multiplies by 1 / scale held in {kind}"
        yield _habit("reciprocal", story, {"scale_type": kind}, scaling="reciprocal")
    yield from scale_widths()
    yield _habit(
        "early-fp16", "stays in float32 where the chip has fp16", {"scale_type": "fp32"}, early=()
    )
    if call.roles.weight is None:
        return
    for kind in ("float32", "float32-serial", "float16-serial"):
        yield _habit(
            "float-accumulator", f"sums in {kind.removesuffix('-serial')}", accumulator=kind
        )


def last_casts(call: Operator, expected: Stages) -> Iterator[Variant]:
    """Yield a W4A8 kernel that truncates y, though it rounds its partial sums rightly."""
    if INT4 in call.code_formats().values() and expected["y"].dtype in _HALVES.values():
        yield Variant(("truncation",), "truncates only its last cast", last_cast="zero")


def early_casts(call: Operator, chip: Chip) -> Iterator[Variant]:
    """Yield kernels that round to 16 bits before the last step."""
    cuts_scale = call.habits(chip).scale_type == "19-bit"
    saturation = tuple((name, _saturate) for name in main_outputs(call))
    for kind, dtype in _HALVES.items():
        for early in _EARLY:
            for width in ({}, {"scale_type": "fp32"}, {"scale_type": kind}):
                story = f"rounds to {kind} {'before' if 'sum' in early else 'right after'} scaling"
                control = {"saturates": False, **width}
                cast = _habit("early-fp16", story, control, early=early, early_dtype=dtype)
                if cuts_scale and width == {"scale_type": "fp32"}:
                    cast += Variant(("scale-width",), "uses the scale as fp32")
                    cast = replace(cast, control=control)
                yield cast
                if kind == "fp16" and early == ("sum",):
                    story = f"{cast.story}, and saturates"
                    yield replace(cast, story=f"{story} only at the end", outputs=saturation)
                    control = control | {"saturates": True}
                    changes = {**cast.habits, **control}
                    yield replace(cast, story=story, habits=changes, control=control)


def half_quantizers(call: Operator) -> Iterator[Variant]:
    """Yield dynamic quantizers that stay in 16 bits, as one written in torch does."""
    if "scale" not in call.outputs:
        return
    formulas = {"divide": "x / scale", "multiplier": "x * (top / peak)", "unit": "x / peak * top"}
    for kind, dtype in _HALVES.items():
        narrowed = (("scale", partial(_held_in, dtype)),)
        yield Variant(
            ("scale-width",),
            f"returns the scale in {kind}",
            {"step_rule": "divide"},
            outputs=narrowed,
        )
        exact = {"scaling": "divide", "step_rule": "divide"}
        story = f"holds the scale in {kind}, divides by that and returns it"
        yield replace(_habit("scale-width", story, exact, scale_type=kind), outputs=narrowed)
        steps = {"early": ("product",), "early_dtype": dtype, "scale_type": kind}
        for scaling, formula in formulas.items():
            story = f"computes {formula} in {kind}"
            codes = _habit("early-fp16", story, scaling=scaling, step_rule="divide", **steps)
            yield codes
            yield replace(codes, story=f"{story}, as it does the scale", outputs=narrowed)


def other_chips(call: Operator, chip: Chip) -> Iterator[Variant]:
    """Yield the arithmetic of each other family of chips that takes this call."""
    for other in CHIPS.values():
        stands_for_family = other.name == other.family
        if stands_for_family and other.family != chip.family:
            try:
                call.verify(other)
            except LabError:
                continue
            yield Variant(("other-chip",), f"computes as {other.name} does", chip=other)


def _saturate(y: Tensor) -> Tensor:
    return y.nan_to_num(torch.nan) if y.dtype == torch.float16 else y


def _held_in(dtype: torch.dtype, scale: Tensor) -> Tensor:
    return scale.to(dtype).float() if scale.dtype == torch.float32 else scale


def addends(call: Operator) -> Iterator[Variant]:
    """Yield a bias or offset that is left out or added twice, and an offset that is subtracted."""
    roles = call.roles
    for name in filter(None, (roles.bias, *roles.offsets)):
        yield from edited(call, "bias-missing", "leaves out {}", name, torch.zeros_like)
        yield from edited(call, "bias-twice", "adds {} twice", name, lambda t: _widen(t) * 2)
    for name in roles.offsets:
        yield from edited(call, "offset-sign", "subtracts {}", name, lambda t: -_widen(t))


def narrow_sums(call: Operator) -> Iterator[Variant]:
    """Yield integer sums that wrap around in 8 or 16 bits."""
    if _integer_bits(call, call.roles.weight):
        for dtype in (torch.int8, torch.int16):
            yield _habit("narrow-accumulator", f"sums in {dtype_name(dtype)}", sum_dtype=dtype)


def unsigned(call: Operator) -> Iterator[Variant]:
    """Yield kernels that read signed codes as unsigned."""
    x, weight = activations(call), call.roles.weight
    left, right = _integer_bits(call, x), _integer_bits(call, weight)
    if left:
        yield _habit("signedness", f"reads {x} as unsigned", unsigned=(left, 0))
    if right:
        yield _habit("signedness", f"reads {weight} as unsigned", unsigned=(0, right))
    if left and right:
        yield _habit("signedness", f"reads {x} and {weight} as unsigned", unsigned=(left, right))


def rectified(call: Operator, expected: Stages) -> Iterator[Variant]:
    """Yield a ReLU that is added or left out."""
    x, fmt = activations(call), call.code_formats().get("y", INT8)
    if x is None:
        return
    if fmt.is_integer and fmt.bits != 4:
        edits = tuple((name, _relu) for name in main_outputs(call))
        yield Variant(("relu",), "applies a ReLU to its output", outputs=edits)
    if call.arguments().get("relu"):
        yield Variant(("relu",), "leaves out the ReLU", inputs=(("relu", lambda _: False),))
    elif call.roles.weight is not None:
        yield _habit("relu", "applies a ReLU to its sums", relu=True)
    elif not expected["y"].is_floating_point() or expected["y"].itemsize == 1:
        yield from edited(call, "relu", "applies a ReLU to {}", x, _relu)


def misgated(call: Operator) -> Iterator[Variant]:
    """Yield a SwiGLU that activates the wrong columns, or that loses a clamp."""
    if "swiglu" not in call.name:
        return
    yield _habit("swiglu-halves", "swaps SwiGLU's gate and its linear half", gate="swapped")
    story = "splits SwiGLU's columns by halves where they alternate, or the reverse,"
    yield _habit("swiglu-halves", story, gate="other-layout")
    if call.arguments().get("swiglu_mode"):
        yield _habit("swiglu-clamp", "leaves out SwiGLU's clamp", clamps=())
        yield _habit("swiglu-clamp", "does not clamp SwiGLU's gate", clamps=("linear",))
        yield _habit("swiglu-clamp", "does not clamp SwiGLU's linear half", clamps=("gate",))


def output_dtypes(call: Operator, chip: Chip, expected: Stages) -> Iterator[Variant]:
    """Yield the call with each other output dtype that the chip takes."""
    own = expected["y"].dtype
    # One-byte outputs are compared as the bytes that they are.
    as_own = (("y", lambda y: y.view(own) if y.itemsize == own.itemsize == 1 else y),)
    for name in [name for name in _DTYPE_ARGUMENTS if name in call.arguments()]:
        for dtype in _DTYPE_ARGUMENTS[name]:
            try:
                replace(call, **{name: dtype}).verify(chip)
            except LabError:
                continue
            if dtype != own:
                story = f"is called with {name}={dtype}, where this call gives {dtype_name(own)},"
                edit = set_to(name, dtype)
                yield Variant(("output-dtype",), story, inputs=(edit,), outputs=as_own)


def _integer_bits(call: Operator, name: str | None) -> int:
    """The width of an argument's integer codes, or 0 if it holds none."""
    if fmt := call.code_formats().get(name or ""):
        return fmt.bits if fmt.is_integer else 0
    return 8 if any(tensor.dtype == torch.int8 for tensor in held(call, name)) else 0


def _relu(tensor: Tensor) -> Tensor:
    is_float8 = tensor.is_floating_point() and tensor.itemsize == 1
    return tensor if is_float8 else tensor.clamp(min=0)


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.int()


def partial_sums(call: Operator) -> Iterator[Variant]:
    """Yield a loop that is one value short, drops its last tile, or keeps only its last tile."""
    name, weights = activations(call), held(call, call.roles.weight)
    if not weights or not (operands := held(call, name)):
        return
    axis = -2 if call.arguments().get("a_trans") else -1
    if "quantized_weight" in call.arguments():
        # This operator quantizes x itself, and would find other peaks. Its weight is [N, K].
        name, operands = call.roles.weight, weights
    fmt = call.code_formats().get(name or "")
    depths = [CubeOperand(operand, fmt).shape[axis] for operand in operands]

    def summing(cause: str, story: str, part: Part) -> Iterator[Variant]:
        return edited(call, cause, story, name, partial(_zero_outside, part, fmt, axis))

    k = depths[0]
    yield from summing("k-off-by-one", f"stops one value short of K = {k}", lambda _: slice(-1))
    yield from summing("k-off-by-one", f"skips the first of K = {k}", lambda _: slice(1, None))
    for tiles in _tiles_by_last(depths):
        last = k - _last_tile(tiles[0], k).start
        story = f"drops the last {last} of K = {k}"
        yield from summing("k-tile", story, partial(_all_but_last_tile, tiles[0]))
        sizes = " or ".join(map(str, tiles))
        story = f"overwrites the sum with each K tile of {sizes}, leaving the last {last} of {k},"
        yield from summing("k-overwrite", story, partial(_last_tile, tiles[0]))


def _tiles_by_last(depths: list[int]) -> list[list[int]]:
    """Return the likely tile sizes, grouped where their last tile is the same."""
    k = max(depths)
    even = [k // n for n in range(2, _MAX_EVEN_SPLIT + 1) if k % (n * _TILES[0]) == 0]
    groups: dict[tuple[int, ...], list[int]] = {}
    for tile in sorted({*_TILES, *even}):
        if 0 < tile < k:
            starts = tuple(_last_tile(tile, depth).start for depth in depths)
            groups.setdefault(starts, []).append(tile)
    return list(groups.values())


def _last_tile(tile: int, k: int) -> slice:
    return slice((k - 1) // tile * tile, k)


def _all_but_last_tile(tile: int, k: int) -> slice:
    return slice(_last_tile(tile, k).start)


def _zero_outside(part: Part, fmt: Format | None, axis: int, operand: Tensor) -> Tensor:
    matrix = CubeOperand(operand, fmt)
    k = matrix.shape[axis]
    kept = torch.zeros(k, dtype=torch.uint8)
    kept[part(k)] = 1
    if matrix.per_element > 1 and axis == (-2 if is_transposed(operand) else -1):
        mask = kept[0::2] * 0x0F + kept[1::2] * 0xF0
    else:
        mask = (kept * 0xFF).repeat_interleave(operand.itemsize)
    lines = operand.movedim(axis, -1).clone(memory_format=torch.contiguous_format)
    masked = (lines.view(torch.uint8) & mask).view(operand.dtype).movedim(-1, axis)
    return torch.empty_like(operand).copy_(masked)  # strides say along which axis it is packed
