"""Describe a view's controls and its sweep form for the page, from the schema of its settings."""

from functools import cache
from typing import Any

from labkit.explorer.sheet import value_text
from labkit.explorer.study import StudySettings
from labkit.explorer.sweeps import usual_values
from labkit.explorer.view import View


def describe_controls(view: View) -> list[dict[str, Any]]:
    """Describe a control for each setting that has an effect."""
    schema, menus, twins = _schema(view.study.settings), view.menus, view.twins
    return [
        {"name": name, "title": schema[name]["title"], "help": schema[name]["description"]}
        | {"swept": name in view.over}
        | _control(schema[name], value, menus.get(name), twins.get(name, {}))
        for name, value in view.relevant.items()
    ]


def describe_sweep(view: View) -> dict[str, Any]:
    """Describe the settings that can be swept, with values to suggest, and those that are."""
    menus, twins, settings = view.menus, view.twins, []
    for name, field in _schema(view.study.settings).items():
        values = menus.get(name) or usual_values(field)
        values = [value for value in values if value not in twins.get(name, {})]
        settings.append({"name": name, "title": field["title"], "values": _listed(values)})
    over = [{"name": name, "values": _listed(values)} for name, values in view.over.items()]
    return {"settings": settings, "over": over}


def _control(
    field: dict[str, Any], value: Any, menu: list[str] | None, twins: dict[str, str]
) -> dict[str, Any]:
    if field["type"] == "boolean":
        return {"kind": "checkbox", "value": value}
    if "enum" in field:
        entries = [entry for entry in field["enum"] if entry not in twins]
        return {"kind": "menu", "value": twins.get(value, value), "entries": entries}
    if field["type"] == "string" and field["of_file"]:
        entries = list(dict.fromkeys(["", *(menu or ()), value]))
        return {"kind": "menu", "value": value, "entries": entries}
    if field["type"] == "string":
        return {"kind": "text", "value": value}
    low, high = (int(menu[0]), int(menu[-1])) if menu else (field["minimum"], field["maximum"])
    scale = {"low": low, "high": high, "step": field["step"] or 1, "log": field["log"]}
    return {"kind": "slider", "value": value, **scale}


def _listed(values: list[Any]) -> str:
    return ", ".join(map(value_text, values))


@cache
def _schema(settings: type[StudySettings]) -> dict[str, dict[str, Any]]:
    return settings.model_json_schema()["properties"]
