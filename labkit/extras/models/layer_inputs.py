"""labkit.layer_inputs: a layer of a stored survey or tuning, for an explorer's line of code."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from labkit.errors import LabError
from labkit.explorer.inputs import Given, Maker, given_path, given_tensor
from labkit.explorer.records import folder_of, unwrapped
from labkit.extras.models.survey_result import as_survey
from labkit.extras.models.tune_result import as_tuned
from labkit.torch_defaults import standard_defaults


@standard_defaults()
def layer_inputs(
    file: str | os.PathLike[str], layer: str, *names: str, point: int | None = None
) -> dict[str, Given]:
    """Run the model of a survey's file up to a layer, and return keywords for `explore`.

    They are the inputs that are named, such as "x" and "weight", or else all that the layer has.
    With `point`, the file is a tuning's, and that is the number of its plan.
    """
    source = given_path("file", file)
    if point is None:
        values = as_survey(unwrapped(source.value, "survey"), folder_of(source)).layer(layer)
    else:
        values = as_tuned(unwrapped(source.value, "tuning"), folder_of(source)).layer(layer, point)
    found = with_maker(values, source, layer, point)
    inputs = {name: given for name, given in found.items() if isinstance(given, Given)}
    if unknown := [name for name in names if name not in inputs]:
        raise LabError(f"{layer} has no input {unknown[0]!r}. It has {', '.join(inputs)}.")
    return {name: inputs[name] for name in names or inputs}


def with_maker(
    values: Mapping[str, Any], source: Given, layer: str, point: int | None = None
) -> dict[str, Any]:
    """Turn a layer's tensors into inputs that name the call which makes them again, if any does."""
    keywords = () if point is None else (f"point={point}",)
    maker = Maker("labkit.layer_inputs", source, repr(layer), keywords) if source.file else None
    return dict(values) | {
        name: replace(given_tensor(name, value), made=(maker, name) if maker else None)
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
