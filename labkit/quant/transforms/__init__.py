"""The list of transforms, from which keywords, controls, flags, titles and remedies are made."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from labkit.errors import LabError
from labkit.quant.transforms.base import FittedTransform, LayerTransform, chained
from labkit.quant.transforms.rotation import Rotation
from labkit.quant.transforms.smoothing import Smoothing

# Every transform, in the order in which they are applied.
TRANSFORMS: tuple[type[LayerTransform], ...] = (Smoothing, Rotation)

Transforms = tuple[LayerTransform, ...]


def transforms_from(keywords: Mapping[str, Any]) -> Transforms:
    """Make the transforms that keywords such as smooth=0.5 turn on. Other keys are passed over."""
    return tuple(kind(keywords[kind.keyword]) for kind in TRANSFORMS if keywords.get(kind.keyword))


def checked_transforms(keywords: Mapping[str, Any], function: str) -> Transforms:
    """Make the transforms from a function's remaining keywords, and refuse any other keyword."""
    known = [kind.keyword for kind in TRANSFORMS]
    for name in keywords:
        if name not in known:
            raise LabError(
                f"{function} has no keyword {name!r}. Its transforms are {', '.join(known)}, and "
                f"help(labkit.{function}) lists the rest."
            )
    return transforms_from(keywords)


def transform_keywords(transforms: Iterable[LayerTransform]) -> dict[str, Any]:
    """Return the keyword of every transform with its value, as in {"smooth": 0.5, ...}."""
    off = {kind.keyword: kind.off() for kind in TRANSFORMS}
    return off | {transform.keyword: transform.value for transform in transforms}


def transform_words(transforms: Iterable[LayerTransform]) -> list[str]:
    """Describe each transform for a title, with its amount if it has one."""
    return [transform.participle + transform.amount_text for transform in transforms]


def fit_transforms(
    transforms: Transforms,
    x_peak: Tensor | None,
    weight_peak: Tensor | None,
    fitted: Mapping[str, FittedTransform] | None = None,
) -> FittedTransform:
    """Work out the transforms for a layer whose input channels have these peaks [K], as one.

    `fitted` holds, by keyword, any that the caller has worked out for a whole block.
    """
    given = fitted or {}
    return chained([given.get(t.keyword) or t.fit(x_peak, weight_peak) for t in transforms])
