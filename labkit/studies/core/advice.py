"""What to try against a layer's largest cause of error.

It names only controls that can still help, and only recipes that the server can serve.
"""

from dataclasses import dataclass
from functools import cache

import torch

from labkit.formats.records import Format, dtype_name
from labkit.linear.prepare import prepare
from labkit.ops.core.chips import CHIPS


@dataclass(frozen=True)
class Situation:
    smooth: float
    rotate: bool
    can_rotate: bool
    is_static: bool
    clip: float
    dtype: str
    chip: str
    weight_format: Format
    group_size: int | None  # None where the recipe has no choice of it
    outlier_channels: bool
    outlier_tokens: bool


def advice(cause: str, now: Situation) -> str:
    per_token = _servable("w8a8-dynamic", now.chip, now.dtype) if now.is_static else ""
    weight_only = _servable("w8a16", now.chip, now.dtype)
    if cause == "activation rounding" and per_token and now.outlier_tokens:
        return f"x has outlier tokens, so try a scale for each token ({per_token})."
    can_smooth = now.outlier_channels and now.smooth < 0.5
    can_rotate = now.outlier_channels and now.can_rotate and not now.rotate
    options = {
        "activation rounding": {
            f"a scale for each token ({per_token})": bool(per_token),
            "more smoothing" if now.smooth else "smoothing": can_smooth,
            "rotation": can_rotate,
        },
        "activation clipping": {
            "a higher Clip": now.is_static and now.clip < 1,
            "calibration rows that cover x's range": now.is_static and now.clip == 1,
            f"a scale for each token ({per_token})": bool(per_token) and now.clip == 1,
            "rotation": can_rotate and not now.is_static,
        },
        "weight rounding": {
            "a little less smoothing": now.smooth > 0.5,
            "smaller groups": now.group_size is not None and now.group_size > 32,
            "a recipe with 8-bit weights": now.weight_format.bits < 8,
        },
    }.get(cause, {"float16": now.dtype == "bfloat16"})
    if helpful := [option for option, applies in options.items() if applies]:
        return f"Try {' or '.join(helpful)}."
    if cause == "activation rounding" and weight_only:
        return f"What is left to try is 16-bit activations ({weight_only})."
    return "There is no sure remedy among these controls."


@cache
def _servable(recipe: str, chip: str, dtype: str) -> str:
    """The recipe, with the dtype that it needs if that is another one; "" if none is served."""
    present = getattr(torch, dtype)
    for other in sorted(CHIPS[chip].floats, key=lambda other: other != present):
        if not prepare(torch.ones(32, 32), recipe, dtype=other, chip=chip).unservable:
            return recipe if other == present else f"{recipe}, in {dtype_name(other)}"
    return ""
