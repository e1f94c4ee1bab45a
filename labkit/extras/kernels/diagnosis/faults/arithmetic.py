"""Faults of rounding, precision and order, which are changes to a kernel's habits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.chips import CHIPS, Chip
from labkit.ascend.formats.records import INT4
from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.causes import Variant, main_outputs

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_EARLY = (("sum",), ("product",), ("sum", "product"), ("sum", "product", "shifted"))


def habit(cause: str, story: str, control: Any = None, **changes: Any) -> Variant:
    return Variant((cause,), story, {**(control or {}), **changes}, control=control)


def scale_widths() -> Iterator[Variant]:
    for kind in ("fp32", "19-bit", "19-bit-rounded", "fp16", "bf16"):
        yield habit("scale-width", f"uses the scale as {kind}", scale_type=kind)


def habits(call: Operator) -> Iterator[Variant]:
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
    if "scale" in call.outputs:
        routes["unit"] = "divides by the peak and then multiplies by top"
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
    yield from scale_widths()
    yield habit(
        "early-fp16", "stays in float32 where the chip has fp16", {"scale_type": "fp32"}, early=()
    )
    if call.roles.weight is None:
        return
    for kind in ("float32", "float32-serial", "float16-serial"):
        yield habit(
            "float-accumulator", f"sums in {kind.removesuffix('-serial')}", accumulator=kind
        )


def last_casts(call: Operator, expected: Stages) -> Iterator[Variant]:
    """W4A8 also rounds its partial sums, which a kernel that truncates y may get right."""
    if INT4 in call.code_formats().values() and expected["y"].dtype in _HALVES.values():
        yield Variant(("truncation",), "truncates only its last cast", last_cast="zero")


def early_casts(call: Operator, chip: Chip) -> Iterator[Variant]:
    cuts_scale = call.habits(chip).scale_type == "19-bit"
    saturation = tuple((name, _saturate) for name in main_outputs(call))
    for kind, dtype in _HALVES.items():
        for early in _EARLY:
            for width in ({}, {"scale_type": "fp32"}, {"scale_type": kind}):
                story = f"rounds to {kind} {'before' if 'sum' in early else 'right after'} scaling"
                control = {"saturates": False, **width}
                cast = habit("early-fp16", story, control, early=early, early_dtype=dtype)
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
    """A dynamic quantizer written in torch stays in its input's 16 bits at every step."""
    if "scale" not in call.outputs:
        return
    formulas = {"divide": "x / scale", "multiplier": "x * (top / peak)", "unit": "x / peak * top"}
    for kind, dtype in _HALVES.items():
        narrowed = (("scale", partial(_held_in, dtype)),)
        yield Variant(
            ("scale-width",), f"returns the scale in {kind}", {"step_rule": "divide"}, (), narrowed
        )
        exact = {"scaling": "divide", "step_rule": "divide"}
        story = f"holds the scale in {kind}, divides by that and returns it"
        yield replace(habit("scale-width", story, exact, scale_type=kind), outputs=narrowed)
        steps = {"early": ("product",), "early_dtype": dtype, "scale_type": kind}
        for scaling, formula in formulas.items():
            story = f"computes {formula} in {kind}"
            codes = habit("early-fp16", story, scaling=scaling, step_rule="divide", **steps)
            yield codes
            yield replace(codes, story=f"{story}, as it does the scale", outputs=narrowed)


def other_chips(call: Operator, chip: Chip) -> Iterator[Variant]:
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
