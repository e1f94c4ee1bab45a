"""Replace a notebook's explorers by stills: outputs of PNG and plain text, which show anywhere.

Saved widget state is no record. It needs a trusted notebook or a network, and JupyterLab empties
it at the first save without the kernel that made it.
"""

from collections.abc import Iterable

from labkit.jupyter.widget_state import (
    Json,
    Models,
    Shown,
    explorers_in,
    holds_only_explorers,
    is_explorer,
    view_id,
    without_explorers,
)

_STATE = "application/vnd.jupyter.widget-state+json"
_EXPLORER = "application/vnd.labkit.explorer+json"
_RUN = "Run the cell for the sliders."
_OPENING = "This is the explorer as it opened. No later move was saved."


def with_stills(notebook: Json, earlier: Json) -> Json:
    """A copy with stills for explorers. `earlier` is the last save, for those with no state."""
    models = _models(notebook)
    cells = [
        cell | {"outputs": _converted(cell["outputs"], models, earlier)}
        if "outputs" in cell
        else cell
        for cell in notebook["cells"]
    ]
    result = notebook | {"cells": cells}
    has_stills = any(_still_of(output) for output in _outputs(result))
    if not has_stills and not any(is_explorer(models, key) for key in models):
        return notebook
    metadata = dict(notebook["metadata"])
    widgets = metadata.pop("widgets", {})
    displayed = _views(result)
    if displayed and _STATE in widgets:
        state = widgets[_STATE] | {"state": without_explorers(models, displayed)}
        metadata["widgets"] = widgets | {_STATE: state}
    return result | {"metadata": metadata}


def lost_views(notebook: Json) -> set[str]:
    """The widgets that are displayed but have no state."""
    return _views(notebook) - set(_models(notebook))


def _converted(outputs: list[Json], models: Models, earlier: Json) -> list[Json]:
    converted: list[Json] = []
    renewed = set()
    for output in outputs:
        if replacement := _replacement(output, models, earlier):
            converted += replacement
            renewed.add(view_id(output))
        elif _still_of(output) not in renewed:
            converted.append(output)
    return converted


def _replacement(output: Json, models: Models, earlier: Json) -> list[Json]:
    """Stills for a widget with explorers, after the widget itself if it holds anything else."""
    key = view_id(output)
    if key is None:
        return []
    if key in models:
        stills = _stills(key, explorers_in(models, key))
        stays = not holds_only_explorers(models, key)
    else:
        stills = _saved_stills(key, earlier)
        stays = key in _views(earlier)
    if stills:
        return [output, *stills] if stays else stills
    if _EXPLORER in output["data"]:
        return _stills(key, [Shown(output["data"].get("image/png", ""), "", _OPENING)])
    return []


def _stills(key: str, explorers: Iterable[Shown]) -> list[Json]:
    bundles = []
    for shown in explorers:
        if shown.png:
            bundles.append({"image/png": shown.png, "text/plain": "<labkit figure>"})
        lines = [shown.code, shown.status, _RUN if shown.png else f"No figure was saved. {_RUN}"]
        bundles.append({"text/plain": "\n".join(filter(None, lines))})
    return [
        {
            "output_type": "display_data",
            "data": bundle,
            "metadata": {"labkit": {"still_of": key, "part": part}},
        }
        for part, bundle in enumerate(bundles)
    ]


def _saved_stills(key: str, notebook: Json) -> list[Json]:
    stills = [output for output in _outputs(notebook) if _still_of(output) == key]
    # An explorer that is displayed twice has each part twice.
    return list({still["metadata"]["labkit"]["part"]: still for still in stills}.values())


def _still_of(output: Json) -> str | None:
    return output.get("metadata", {}).get("labkit", {}).get("still_of")


def _outputs(notebook: Json) -> list[Json]:
    return [output for cell in notebook.get("cells", []) for output in cell.get("outputs", [])]


def _views(notebook: Json) -> set[str]:
    return set(filter(None, map(view_id, _outputs(notebook))))


def _models(notebook: Json) -> Models:
    return notebook["metadata"].get("widgets", {}).get(_STATE, {}).get("state", {})
