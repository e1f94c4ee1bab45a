"""The faults that a diagnosis tries, each as one change to the model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.formats.packing import as_bytes, swap_nibbles
from labkit.formats.scales import E8M0_LARGEST, is_word, pack_word, word_offset, word_scale
from labkit.ops.core.chips import CHIPS, Chip
from labkit.ops.core.operator import Operator, Stages

FIXES = {
    "tie-rule": "Round ties as the chip does, after adding any zero point.",
    "truncation": "Round to nearest before the cast; a bare cast truncates.",
    "reciprocal": "Divide or multiply exactly as the kernel does, in the same precision.",
    "inverted-scale": "Pass the other of the step and its inverse (check div_mode).",
    "narrow-range": "Clamp to the full range, which includes the most negative code.",
    "wraparound": "Treat overflow as the chip does: clamp before an integer or fixpipe cast.",
    "scale-width": "Hold the scale in the chip's width; the fixpipe clears the low 13 bits.",
    "early-fp16": "Keep intermediates in the kernel's precision, and cast once, where it does.",
    "float-accumulator": "Sum integer products in int32, and float products in float32.",
    "bias-missing": "Add it once; with tensor parallelism only rank 0 passes the bias.",
    "bias-twice": "Add it once; quant_bias already holds the float bias.",
    "offset-sign": "Negate the offset: these operators add it, and checkpoints subtract theirs.",
    "transposed": "Check which of [K, N] and [N, K] each side stores.",
    "nibble-order": "Pack the earlier value into the lower nibble.",
    "other-chip": "Make the golden for the chip that ran, or name that chip here.",
    "region": "Check the tiling there: tail sizes, strides, masks and synchronization.",
    "unexplained": "Check that both sides had the same inputs, and look at the map of differences.",
}
Edit = tuple[str, Callable[[Any], Any]]  # an argument or output, and what happens to it


@dataclass(frozen=True, eq=False)
class Variant:
    causes: tuple[str, ...]
    story: str  # completes "the other side ..."
    habits: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Edit, ...] = ()
    outputs: tuple[Edit, ...] = ()
    chip: Chip | None = None
    # The incidental part of `habits`. If it alone gives the same result, the cause plays no part.
    control: Mapping[str, Any] | None = None

    @property
    def is_serial(self) -> bool:
        return self.habits.get("accumulator", "").endswith("serial")

    def __add__(self, other: "Variant") -> "Variant":
        return Variant(
            self.causes + other.causes,
            f"{self.story}, and {other.story}",
            {**self.habits, **other.habits},
            self.inputs + other.inputs,
            self.outputs + other.outputs,
            self.chip or other.chip,
        )

    def compute(self, call: Operator, chip: Chip, **changes: Any) -> Stages:
        for name, edit in self.inputs:
            call = replace(call, **{name: edit(getattr(call, name))})
        stages = call.compute(self.chip or chip, **{**self.habits, **changes})
        for name, edit in self.outputs:
            stages[name] = edit(stages[name])
        return {name: stages[name] for name in call.outputs}


FAITHFUL = Variant((), "follows the model")


def variants(call: Operator, chip: Chip) -> list[Variant]:
    """Every single fault that this call can have, in the order of FIXES."""
    found = [*_habits(call), *_arguments(call), *_layouts(call), *_chips(call, chip)]
    return sorted(found, key=lambda variant: list(FIXES).index(variant.causes[0]))


def _habits(call: Operator) -> Iterator[Variant]:
    def habit(cause: str, story: str, control: Any = None, **changes: Any) -> Variant:
        return Variant((cause,), story, {**(control or {}), **changes}, control=control)

    yield habit("tie-rule", "rounds ties away from zero", rounding="away")
    yield habit("tie-rule", "rounds ties to even", rounding="even")
    yield habit("tie-rule", "rounds ties upward", rounding="up")
    yield habit("tie-rule", "rounds before it adds the zero point", late_offset=True)
    yield habit("truncation", "truncates toward zero", rounding="zero")
    yield habit("truncation", "rounds down", rounding="floor")
    yield habit("narrow-range", "never uses the most negative code", narrow_range=True)
    yield habit("wraparound", "lets overflow wrap around", wraps=True)
    yield habit("wraparound", "lets overflow become inf", saturates=False)
    yield habit(
        "inverted-scale", "multiplies where it should divide, or the reverse", scaling="inverted"
    )
    routes = {
        "divide": "divides by the scale",
        "reciprocal": "multiplies by 1 / scale",
        "multiplier": "multiplies by top / peak",
        "peak-reciprocal": "multiplies by (1 / peak) * top",
    }
    rules = {"divide": "peak / top", "reciprocal": "peak * (1 / top)"}
    for scaling, story in routes.items():
        yield habit("reciprocal", story, scaling=scaling)
        if "scale" not in call.outputs:
            continue
        for rule, formula in rules.items():
            yield habit(
                "reciprocal", f"{story}, with scale = {formula}", scaling=scaling, step_rule=rule
            )
    for kind in ("fp32", "fp16", "bf16"):
        story = f"multiplies by 1 / scale held in {kind}"
        yield habit("reciprocal", story, {"scale_type": kind}, scaling="reciprocal")
    for kind in ("fp32", "19-bit", "19-bit-rounded", "fp16", "bf16"):
        yield habit("scale-width", f"uses the scale as {kind}", scale_type=kind)
    for dtype, kind in ((torch.float16, "fp16"), (torch.bfloat16, "bf16")):
        for early in (("sum",), ("product",), ("sum", "product"), ("sum", "product", "shifted")):
            for width in ({}, {"scale_type": "fp32"}, {"scale_type": kind}):
                story = f"rounds to {kind} {'before' if 'sum' in early else 'right after'} scaling"
                control = {"saturates": False, **width}
                yield habit("early-fp16", story, control, early=early, early_dtype=dtype)
    yield habit(
        "early-fp16", "stays in float32 where the chip has fp16", {"scale_type": "fp32"}, early=()
    )
    if call.roles.weight is None:
        return
    for kind in ("float32", "float32-serial", "float16-serial"):
        yield habit(
            "float-accumulator", f"sums in {kind.removesuffix('-serial')}", accumulator=kind
        )


def _edit(
    call: Operator, cause: str, story: str, name: str | None, change: Any
) -> Iterator[Variant]:
    if name in call.outputs and name not in call.arguments():
        yield Variant((cause,), story.format(name), outputs=((name, change),))
    elif name is not None and getattr(call, name) is not None:
        yield Variant((cause,), story.format(name), inputs=((name, change),))


def _arguments(call: Operator) -> Iterator[Variant]:
    roles = call.roles
    for name in roles.scales:
        yield from _edit(call, "inverted-scale", "inverts {}", name, _invert)
        stored = getattr(call, name, None)
        if isinstance(stored, Tensor) and is_word(stored):
            yield from _edit(call, "offset-sign", "negates the offset in {}", name, _negate_word)
        elif isinstance(stored, Tensor) and stored.itemsize == 2:
            yield from _edit(call, "inverted-scale", "inverts {}", name, Tensor.reciprocal)
    for name in filter(None, (roles.bias, *roles.offsets)):
        yield from _edit(call, "bias-missing", "leaves out {}", name, torch.zeros_like)
        yield from _edit(call, "bias-twice", "adds {} twice", name, lambda t: _widen(t) * 2)
    for name in roles.offsets:
        yield from _edit(call, "offset-sign", "subtracts {}", name, lambda t: -_widen(t))


def _layouts(call: Operator) -> Iterator[Variant]:
    for name, fmt in call.code_formats().items():
        if fmt.bits == 4:
            yield from _edit(
                call, "nibble-order", "swaps the nibbles of {}", name, _keep_strides(swap_nibbles)
            )
            yield from _edit(
                call, "nibble-order", "reverses the nibbles of {}", name, _keep_strides(_reverse)
            )
    first = call.roles.rows[0] if call.roles.rows else None
    for name in filter(None, (call.roles.weight, first)):
        if getattr(call, name).dim() >= 2:
            for misread in (_as_column_major, _as_row_major):
                yield from _edit(
                    call, "transposed", "reads {} transposed", name, _keep_strides(misread)
                )
    for misread in (_as_column_major, _as_row_major):
        yield Variant(("transposed",), "writes its output transposed", outputs=(("y", misread),))


def _chips(call: Operator, chip: Chip) -> Iterator[Variant]:
    for other in CHIPS.values():
        stands_for_family = other.name == other.family
        if stands_for_family and other.family != chip.family:
            try:
                call.verify(other)
            except LabError:
                continue
            yield Variant(("other-chip",), f"computes as {other.name} does", chip=other)


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.int()


def _invert(scale: Tensor | float) -> Tensor | float:
    if not isinstance(scale, Tensor):
        return 1 / scale if scale else scale
    if is_word(scale):
        return pack_word(word_scale(scale).reciprocal(), word_offset(scale))
    if scale.itemsize == 1:  # E8M0
        return (E8M0_LARGEST - scale.view(torch.uint8)).view(scale.dtype)
    return scale.float().reciprocal()


def _negate_word(word: Tensor) -> Tensor:
    return pack_word(word_scale(word), -word_offset(word))


def _reverse(packed: Tensor) -> Tensor:
    flipped = as_bytes(packed).view(-1, packed.itemsize).flip(1)
    return swap_nibbles(flipped.view(packed.dtype).reshape(packed.shape))


def _as_column_major(tensor: Tensor) -> Tensor:
    """Row-major values read as if they were column-major."""
    return tensor if tensor.dim() < 2 else tensor.reshape(tensor.mT.shape).mT


def _as_row_major(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() < 2 else tensor.mT.reshape(tensor.shape)


def _keep_strides(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Strides say along which axis a tensor is packed, so an edit must leave them alone."""
    return lambda tensor: torch.empty_like(tensor).copy_(change(tensor))
