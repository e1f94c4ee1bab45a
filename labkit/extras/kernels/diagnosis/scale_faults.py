"""Scales that are inverted, left out, doubled or misplaced, and wrong MX exponents and pads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.scales import (
    E8M0_LARGEST,
    E8M0_ONE,
    is_word,
    pack_word,
    scale_value,
    store_scale,
    word_offset,
    word_scale,
)
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.extras.kernels.diagnosis.causes import (
    Edit,
    Variant,
    activations,
    each,
    edited,
    held,
    set_to,
)
from labkit.extras.kernels.diagnosis.layout_faults import as_column_major, as_row_major

_SHARED: dict[str, Callable[[Tensor], Tensor]] = {
    "first value": lambda scale: scale.flatten()[0],
    "largest value": Tensor.max,
    "smallest value": Tensor.min,
    "mean": lambda scale: scale.double().mean(),
}


def inverted(call: Operator) -> Iterator[Variant]:
    """Yield each scale inverted, and a packed offset negated."""
    for name in call.roles.scales:
        if name in _given(call):
            yield Variant(("inverted-scale",), f"inverts {name}", inputs=(_raised(name, -1),))
        else:
            yield from edited(call, "inverted-scale", "inverts {}", name, partial(_power, -1))
        for stored in held(call, name)[:1]:
            if is_word(stored):
                yield from edited(call, "offset-sign", "negates the offset in {}", name, _negate)
            elif stored.itemsize == 2:
                yield from edited(call, "inverted-scale", "inverts {}", name, Tensor.reciprocal)


def miscounted(call: Operator, chip: Chip) -> Iterator[Variant]:
    """Yield each scale, and all of them, left out or applied twice."""
    names = _given(call)
    choices = [[name] for name in names]
    if len(names) > 1:
        choices.append(names)
    for chosen in choices:
        listed = " and ".join(chosen)
        ones, squares = (tuple(_raised(name, power) for name in chosen) for power in (0, 2))
        yield Variant(("scale-missing",), f"leaves out {listed}", inputs=ones)
        twice = Variant(("scale-twice",), f"applies {listed} twice", inputs=squares)
        yield twice
        if call.habits(chip).scale_type == "19-bit":
            # Each factor is cut, and their product is not.
            cuts = tuple((name, each(partial(_revalue, _cut))) for name in chosen)
            yield replace(twice, habits={"scale_type": "fp32"}, inputs=cuts + squares)


def misplaced(call: Operator, expected: Stages) -> Iterator[Variant]:
    """Yield scales that are shared too widely, or applied along the wrong axis."""
    for name in call.roles.scales:
        if not (stored := held(call, name)):
            continue
        changes: dict[str, Callable[[Tensor], Tensor]] = {}
        for word, choose in _SHARED.items():
            value = ""
            if len(stored) == 1 and stored[0].numel() and stored[0].itemsize > 1:
                value = f", {float(choose(scale_value(stored[0]))):.6g},"
            changes[f"uses the {word} of {{}}{value} for all"] = partial(_shared, choose)
        if stored[0].squeeze().dim() > 1:
            changes["uses the first row of {} for all"] = lambda t: t[:1].expand_as(t)
            changes["uses the first column of {} for all"] = lambda t: t[:, :1].expand_as(t)
            changes["reads {} by columns"] = as_column_major
            changes["takes {} to be stored by columns"] = as_row_major
        for story, change in changes.items():
            by_row = name in call.roles.rows
            yield from edited(call, "scale-axis", story, name, change, mixes_rows=by_row)
        if len(stored) > 1 and len({scale.shape for scale in stored}) == 1:
            first = (name, lambda scales: [scales[0]] * len(scales))
            yield Variant(("scale-axis",), f"uses the first expert's {name}", inputs=(first,))
    yield from _crossed(call, expected["y"])
    yield from _other_peaks(call, expected)


def shifted(call: Operator) -> Iterator[Variant]:
    """Yield each scale read one place late or early. Past its end, it wraps around."""
    for name in call.roles.scales:
        for index, shift in {"i + 1": -1, "i - 1": 1}.items():
            story, change = (
                f"reads {{}} at {index} in place of i",
                partial(torch.roll, shifts=shift),
            )
            by_row = name in call.roles.rows
            yield from edited(call, "scale-index", story, name, change, mixes_rows=by_row)


def _crossed(call: Operator, y: Tensor) -> Iterator[Variant]:
    """In a square output, a scale for each column broadcasts just as well along the rows."""
    names, x = _given(call), activations(call)
    if y.dim() != 2 or y.shape[0] != y.shape[1] or not names or x is None:
        return
    fault = partial(Variant, ("scale-axis",), mixes_rows=True)
    channel, by_row = names[0], [name for name in call.roles.scales if name in call.roles.rows]
    scale, along_rows = getattr(call, channel), f"applies {channel} along the rows"
    if call.roles.weight is None and [t.shape for t in held(call, x)] == [y.shape]:
        if call.outputs == ("y",):
            yield fault(along_rows, inputs=((x, each(Tensor.t)),), outputs=(("y", Tensor.t),))
    elif by_row and isinstance(scale, Tensor) and scale.shape == y.shape[:1]:
        token = by_row[0]
        tokens, ones = getattr(call, token), torch.ones(len(y))
        scale = word_scale(scale) if is_word(scale) else scale.float()
        if tokens is None:
            forms = {along_rows: (ones, scale)}
        elif tokens.shape == scale.shape:
            forms = {
                along_rows: (ones, scale * tokens),
                f"applies {token} along the columns": (scale * tokens, ones),
                f"exchanges {channel} and {token}": (tokens, scale),
            }
        else:
            return
        for story, (columns, rows) in forms.items():
            yield fault(story, inputs=(set_to(channel, columns), set_to(token, rows)))


def _other_peaks(call: Operator, expected: Stages) -> Iterator[Variant]:
    if "scale" not in call.outputs or call.arguments().get("quant_mode") != "pertoken":
        return
    shape = expected["scale"].shape
    spread = tuple(
        (name, lambda value: value if value.dim() else value.expand(shape))
        for name in call.outputs[1:]
    )
    modes = {"pertensor": "the whole tensor"}
    if call.arguments().get(call.roles.groups or "") is None and len(_given(call)) == 0:
        modes["perchannel"] = "each column"
    for mode, words in modes.items():
        story, edit = f"takes one scale for {words}", set_to("quant_mode", mode)
        yield Variant(("scale-axis",), story, inputs=(edit,), outputs=spread, mixes_rows=True)


def _given(call: Operator) -> list[str]:
    """The scales that this call is passed, as tensors or as a number."""
    return [
        name
        for name in call.roles.scales
        if held(call, name) or isinstance(call.arguments().get(name), int | float)
    ]


def _raised(name: str, power: int) -> Edit:
    def change(scale: Any) -> Any:
        if isinstance(scale, int | float):
            return float(scale) ** power if scale else scale
        return each(partial(_power, power))(scale)

    return name, change


def _power(power: int, scale: Tensor) -> Tensor:
    if scale.itemsize == 1:  # E8M0
        exponent = (scale.view(torch.uint8).int() - E8M0_ONE) * power
        return (exponent + E8M0_ONE).clamp(0, E8M0_LARGEST).byte().view(scale.dtype)
    return _revalue(lambda value: value**power, scale)


def _revalue(change: Callable[[Tensor], Tensor], scale: Tensor) -> Tensor:
    if is_word(scale):
        return pack_word(change(word_scale(scale)), word_offset(scale))
    return change(scale.float())


def _cut(scale: Tensor) -> Tensor:
    return store_scale(scale, "19-bit")


def _shared(choose: Callable[[Tensor], Tensor], scale: Tensor) -> Tensor:
    """Return the scale with one of its values, or their mean, in every place."""
    if not scale.numel():
        return scale
    if is_word(scale):
        return _revalue(partial(_shared, choose), scale)
    stored = scale.view(torch.uint8) if scale.itemsize == 1 else scale  # E8M0 has no arithmetic
    return choose(stored).to(stored.dtype).expand_as(scale).contiguous().view(scale.dtype)


def _negate(word: Tensor) -> Tensor:
    return pack_word(word_scale(word), -word_offset(word))


def exponents(call: Operator) -> Iterator[Variant]:
    """Yield the other rules for a block's exponent."""
    if not isinstance(call, DynamicMxQuant):
        return
    power = 2.0**call.format.max_exponent
    # scale_alg 2 takes ceil(log2(peak / dst_type_max)), which gives any rule of that form.
    rules = {
        "rounds each block's exponent down, as floor(log2(peak)),": (0, 0.0),
        "rounds each block's exponent up until its peak fits, as scale_alg=1 does,": (1, 0.0),
        "rounds each block's exponent up, as ceil(log2(peak)),": (2, power),
        "rounds each block's exponent to nearest, as round(log2(peak)),": (2, power * math.sqrt(2)),
    }
    for story, (algorithm, top) in rules.items():
        edits = set_to("scale_alg", algorithm), set_to("dst_type_max", top)
        yield Variant(("block-exponent",), story, inputs=edits)


def pads(call: Operator, observed: Stages) -> Iterator[Variant]:
    """Yield a kernel that pads an odd count of scales with the bytes that were observed there."""
    if not isinstance(call, DynamicMxQuant):
        return
    count, axis = ceil_div(call.input.shape[call.axis], call.block_size), call.axis
    if count % 2 == 0:
        return
    axis %= call.input.dim()
    pad: Tensor | int = E8M0_ONE  # the usual wrong pad
    if "mxscale" in observed:
        seen = _pad_of(axis, observed["mxscale"])
        pad = int(seen.max()) if len(seen.unique()) == 1 else seen
    is_stale = isinstance(pad, Tensor)
    words = "whatever was in memory" if is_stale else f"the byte {pad}"
    story = f"pads its {count} scale(s) with {words}, where the chip has 0,"
    edit = "mxscale", partial(_padded, axis, pad)
    yield Variant(("scale-padding",), story, outputs=(edit,), mixes_rows=is_stale)


def _pad_of(axis: int, scale: Tensor) -> Tensor:
    return scale.select(axis, -1)[..., 1]


def _padded(axis: int, pad: Tensor | int, scale: Tensor) -> Tensor:
    scale = scale.clone()
    _pad_of(axis, scale)[...] = pad
    return scale
