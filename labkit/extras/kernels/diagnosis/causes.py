"""The causes that a diagnosis names, and the record of one change to the model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.formats.records import Rounding
from labkit.ascend.formats.rounding import narrow
from labkit.ascend.operator import Operator, Stages, is_tensor_list, map_argument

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
    "int4-offset": "Store int4 in two's complement; compressed-tensors and GPTQ add 8 to a code.",
    "output-dtype": "Name the output's dtype in the call; left out, it may default to int8.",
    "scale-missing": "Apply every scale once: the weight's for each channel, and each token's.",
    "scale-twice": "Apply it once; check that it is not already folded into another operand.",
    "scale-axis": "Give each channel, token, group and expert its own scale, along its own axis.",
    "scale-index": "Read the scale at the index of its own channel or token, counting from 0.",
    "block-exponent": "Round the block's exponent as scale_alg asks: 0 floors, 1 and 2 round up.",
    "scale-padding": "Fill an odd count of MX scales up with the byte 0.",
    "narrow-accumulator": "Widen both operands to int32 first; int8 @ int8 wraps around in int8.",
    "signedness": "Read the codes as signed: int8, not uint8, and extend the sign of int4.",
    "relu": "Apply a ReLU on both sides or on neither; check the fixpipe's ReLU flag.",
    "swiglu-halves": "Agree on which columns are the gate: check activate_left and swiglu_mode.",
    "swiglu-clamp": "Clamp the gate from above and the linear half on both sides, to clamp_limit.",
    "k-tile": "Loop over ceil(K / tile) tiles, and add the last one to the sum.",
    "k-off-by-one": "Loop from 0 up to and including K - 1.",
    "k-overwrite": "Add each K tile to the sum; only the first may initialize it.",
    "layout": "Convert between NZ and ND (npu_format_cast) before reading the memory as rows.",
    "group-list": "Agree on the group list: type 0 holds running totals, and type 1 counts.",
    "other-chip": "Make the golden for the chip that ran, or name that chip here.",
    "region": "Check the tiling there: tail sizes, strides, masks and synchronization.",
    "unexplained": "Check that both sides had the same inputs, and look at the map of differences.",
}
Edit = tuple[str, Callable[[Any], Any]]  # an argument or output, and what happens to it


def rank(cause: str) -> tuple[bool, int]:
    """Order causes that are needed together. A scale's width is the least of them."""
    return cause == "scale-width", list(FIXES).index(cause)


@dataclass(frozen=True, eq=False)
class Variant:
    """One change to an operator's model: to its habits, inputs, outputs or chip."""

    causes: tuple[str, ...]
    story: str  # completes "the other side ..."
    habits: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Edit, ...] = ()
    outputs: tuple[Edit, ...] = ()
    chip: Chip | None = None
    # The incidental part of `habits`. If it alone gives the same result, the cause plays no part.
    control: Mapping[str, Any] | None = None
    mixes_rows: bool = False  # a row depends on its place, so only the whole call can judge it
    is_rough: bool = False  # it gives the observed output only up to rounding
    last_cast: Rounding | None = None  # for the cast to y alone; a habit holds for every cast

    @property
    def is_serial(self) -> bool:
        return self.habits.get("accumulator", "").endswith("serial")

    def __add__(self, other: "Variant") -> "Variant":
        stories = [variant.story.removesuffix(",") for variant in (self, other) if variant.causes]
        return Variant(
            tuple(sorted(self.causes + other.causes, key=rank)),
            ", and ".join(stories),
            {**self.habits, **other.habits},
            self.inputs + other.inputs,
            self.outputs + other.outputs,
            self.chip or other.chip,
            mixes_rows=self.mixes_rows or other.mixes_rows,
            last_cast=self.last_cast or other.last_cast,
        )

    def compute(self, call: Operator, chip: Chip, **changes: Any) -> Stages:
        """Return the call's outputs under this variant, with any further `changes` of habit."""
        for name, edit in self.inputs:
            call = replace(call, **{name: edit(getattr(call, name))})
        keep = ["scaled"] if self.last_cast else []
        stages = call.compute(self.chip or chip, keep, **{**self.habits, **changes})
        if self.last_cast and "scaled" in stages:
            stages["y"] = narrow(stages["scaled"], stages["y"].dtype, self.last_cast)
        for name, edit in self.outputs:
            stages[name] = edit(stages[name])
        return {name: stages[name] for name in call.outputs}


FAITHFUL = Variant((), "follows the model")


def each(change: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    """Extend a change of one tensor to an argument that may be a list of them."""
    return partial(map_argument, change)


def set_to(name: str, value: Any) -> Edit:
    """Return the edit that gives an argument this value."""
    return name, lambda _: value


def held(call: Operator, name: str | None) -> list[Tensor]:
    """Return the tensors of an argument: none, one, or those of its list."""
    value = call.arguments().get(name or "")
    if value is not None and is_tensor_list(value):
        return list(value)
    return [value] if isinstance(value, Tensor) else []


def activations(call: Operator) -> str | None:
    """Return the name of the argument that holds x, if the call has one."""
    return call.roles.rows[0] if call.roles.rows else None


def main_outputs(call: Operator) -> list[str]:
    """Return the name y, or that of each of its tensors if it is a list."""
    return [name for name in call.outputs if name.partition(".")[0] == "y"]


def edited(
    call: Operator, cause: str, story: str, name: str | None, change: Any, **options: Any
) -> Iterator[Variant]:
    """Yield the variant that changes each tensor of this argument or output, if there is any."""
    if name in call.outputs and name not in call.arguments():
        yield Variant((cause,), story.format(name), outputs=((name, change),), **options)
    elif name is not None and held(call, name):
        yield Variant((cause,), story.format(name), inputs=((name, each(change)),), **options)
