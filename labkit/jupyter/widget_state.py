"""Find explorers in the widget state that a notebook's metadata holds, and take them out."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Models = dict[str, Json]  # by model id

_VIEW = "application/vnd.jupyter.widget-view+json"
_REFERENCE = "IPY_MODEL_"
_PLACEHOLDER = {
    "model_name": "LabelModel",
    "model_module": "@jupyter-widgets/controls",
    "model_module_version": "2.0.0",
    "state": {"value": "This explorer is saved below."},
}


@dataclass(frozen=True)
class Shown:
    """What one explorer showed."""

    png: str  # base64; empty if it had no figure, or one that was out of date
    code: str
    status: str


def view_id(output: Json) -> str | None:
    """The model that an output displays, if it is a widget."""
    return output.get("data", {}).get(_VIEW, {}).get("model_id")


def is_explorer(models: Models, model_id: str | None) -> bool:
    return "labkit-explorer" in _classes(models, model_id)


def explorers_in(models: Models, model_id: str | None) -> Iterator[Shown]:
    """The explorers at or below a widget, from top to bottom."""
    if model_id and is_explorer(models, model_id):
        yield _shown(models, model_id)
    for child in _children(models, model_id):
        yield from explorers_in(models, child)


def holds_only_explorers(models: Models, model_id: str | None) -> bool:
    """Whether a widget is an explorer, or a box or Output with nothing else in it."""
    if is_explorer(models, model_id):
        return True
    children = _children(models, model_id)
    return bool(children) and all(holds_only_explorers(models, child) for child in children)


def without_explorers(models: Models, displayed: Iterable[str]) -> Models:
    """The state less the explorers, with a placeholder for one that another widget holds."""
    ours = _reachable(models, [key for key in models if holds_only_explorers(models, key)])
    rest = {key: _PLACEHOLDER if is_explorer(models, key) else models[key] for key in models}
    needed = _reachable(rest, [*displayed, *(key for key in models if key not in ours)])
    return {key: model for key, model in rest.items() if key in needed}


def _shown(models: Models, root: str) -> Shown:
    parts = {name: part for part in _parts(models, root) for name in _classes(models, part)}
    picture = parts.get("labkit-picture")  # a save can catch an explorer half closed
    buffers = models[picture].get("buffers", []) if picture else []
    current = buffers and "labkit-stale" not in _classes(models, picture)
    return Shown(
        png=buffers[0]["data"] if current else "",
        code=_text(_state(models, parts.get("labkit-code"))),
        status=_text(_state(models, parts.get("labkit-status"))),
    )


def _parts(models: Models, model_id: str) -> Iterator[str]:
    """The widgets below this one, leaving out those of an explorer that it holds."""
    for child in _children(models, model_id):
        if child and not is_explorer(models, child):
            yield child
            yield from _parts(models, child)


def _text(state: Json) -> str:
    lines = re.sub(r"<br>|</(div|p|li|tr)>", "\n", state.get("value", ""))
    return html.unescape(re.sub(r"<[^>]*>", "", lines)).strip()


def _state(models: Models, model_id: str | None) -> Json:
    return models[model_id]["state"] if model_id in models else {}


def _classes(models: Models, model_id: str | None) -> list[str]:
    return _state(models, model_id).get("_dom_classes", [])


def _children(models: Models, model_id: str | None) -> list[str | None]:
    """What a box or an Output shows. None stands for an output that is no widget."""
    state = _state(models, model_id)
    if model_id in models and models[model_id]["model_name"] == "OutputModel":
        return [view_id(output) for output in state.get("outputs", [])]
    return [*_references(state.get("children"))]


def _reachable(models: Models, starts: list[str]) -> set[str]:
    found: set[str] = set()
    waiting = list(starts)
    while waiting:
        key = waiting.pop()
        if key in models and key not in found:
            found.add(key)
            waiting += _references(models[key]["state"])
            waiting += filter(None, _children(models, key))
    return found


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith(_REFERENCE):
        yield value.removeprefix(_REFERENCE)
    elif isinstance(value, list):
        for item in value:
            yield from _references(item)
    elif isinstance(value, dict):
        yield from _references(list(value.values()))
