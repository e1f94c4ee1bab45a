"""What to try against a layer's largest cause of error: only controls that can still help."""

from dataclasses import dataclass

from labkit.formats.records import Format


@dataclass(frozen=True)
class Situation:
    smooth: float
    rotate: bool
    can_rotate: bool
    is_static: bool
    clip: float
    dtype: str
    weight_format: Format
    group_size: int | None  # None where the recipe has no choice of it
    outlier_channels: bool
    outlier_tokens: bool


def advice(cause: str, now: Situation) -> str:
    if cause == "activation rounding" and now.is_static and now.outlier_tokens:
        return "x has outlier tokens, so try a scale for each token (w8a8-dynamic)."
    rotation = now.can_rotate and not now.rotate
    options = {
        "activation rounding": {
            "a scale for each token (w8a8-dynamic)": now.is_static,
            "more smoothing" if now.smooth else "smoothing": now.outlier_channels
            and now.smooth < 0.5,
            "rotation": rotation and now.outlier_channels,
        },
        "activation clipping": {
            "a higher Clip": now.is_static and now.clip < 1,
            "rotation": rotation and now.outlier_channels and not now.is_static,
        },
        "weight rounding": {
            "a little less smoothing": now.smooth > 0.5,
            "smaller groups": now.group_size is not None and now.group_size > 32,
            "a recipe with 8-bit weights": now.weight_format.bits < 8,
        },
    }.get(cause, {"float16": now.dtype == "bfloat16"})
    if helpful := [option for option, applies in options.items() if applies]:
        return f"Try {' or '.join(helpful)}."
    if cause == "activation rounding":
        return "What is left to try is 16-bit activations (w8a16)."
    return "No control here aims at that."
