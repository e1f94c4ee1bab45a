"""In every study, a control that is shown changes the result, and one that is hidden does not."""

from dataclasses import replace

import numpy as np
import pytest

import labkit
from labkit.explorer.drawing.canvas import Canvas
from labkit.studies import study_named, study_names
from tests.support.studies import inputs_of, small_layer, values_of, view

# Text has no usual values, so these are typed.
TYPED = {"custom_format": ["-1 0 1"], "beside": ["32x32x32"], "arguments": ["dst_type=quint4x2"]}
# A rule on m shows only where m breaks it.
STARTS = {"tiles": {"m": 48}}
QUANTIZERS = [labkit.Quantizer(bits=3), labkit.Quantizer(bits=4)]


def numbers_of(found, setting):
    try:
        sheet = found.sheet()
    except labkit.LabError as error:
        return str(error)
    tables = [table for name, table in sheet.tables if name not in ("settings", "summary")]
    numbers = {name: value for name, value in sheet.numbers.items() if name != setting}
    columns = [np.asarray(column).tobytes() for table in tables for column in table.values()]
    return repr(numbers), sheet.origin, list(sheet.openings), columns


def panels_of(found):
    """The picture without its title and footer, which repeat the settings."""
    return Canvas().render(replace(found.sheet(), title="", settings={}))


def has_effect(found, setting, values, *, on_panels):
    now, before = getattr(found.settings, setting), numbers_of(found, setting)
    try:
        for value in values:
            found.update(**{setting: value})
            if numbers_of(found, setting) != before:
                return True
        if not on_panels or isinstance(before, str):
            return False
        after = panels_of(found)
    finally:
        found.update(**{setting: now})
    return panels_of(found) != after


def faults_of(found):
    """Try each control, in each position of the controls that hide others."""
    fields = found.study.settings.model_json_schema()["properties"]
    gates = {gate for field in fields.values() for gate in field["when"]} & set(found.relevant)
    start, faults = found.settings.model_dump(), []
    states = [{gate: value} for gate in sorted(gates) for value in values_of(found, gate)]
    for state in states or [{}]:
        found.update(**start)
        found.update(**state)
        for setting in fields:
            is_quantizer = fields[setting]["type"] == "object"
            offered = QUANTIZERS if is_quantizer else values_of(found, setting) or TYPED[setting]
            values = [value for value in offered if value != getattr(found.settings, setting)]
            shown = setting in {name.partition(".")[0] for name in found.relevant}
            if (is_quantizer or setting == "accumulator") and not shown:
                continue  # setting it picks the recipe custom, which shows its control
            tried = values if shown else values[-1:]
            found.update(**start)
            found.update(**state)
            if has_effect(found, setting, tried, on_panels=shown) != shown:
                faults.append(f"{setting} {'does nothing' if shown else 'is hidden'} at {state}")
    return faults


@pytest.mark.parametrize("name", study_names())
def test_each_control_changes_the_result_or_is_hidden(name, tmp_path, monkeypatch):
    values = inputs_of(name, tmp_path, monkeypatch) | STARTS.get(name, {})
    if "weight" in study_named(name).tensors and not values:
        values = small_layer()
    assert faults_of(view(name, **values)) == []


@pytest.mark.parametrize("name", ["chips", "channels", "fixpipe"])
def test_so_do_the_controls_of_the_data(name):
    assert faults_of(view(name)) == []


@pytest.mark.parametrize("name", ["error", "scales", "channels", "chips"])
def test_and_those_of_a_study_that_has_only_x(name):
    assert faults_of(view(name, x=small_layer()["x"])) == []


@pytest.mark.parametrize("tensor", ["x", "weight"])
def test_no_two_granularities_on_offer_do_the_same(tensor):
    found = view("scales", tensor=tensor)
    twins = found.twins.get("granularity", {})
    sqnr_db = {}
    for granularity in values_of(found, "granularity"):
        found.update(granularity=granularity)
        sqnr_db[granularity] = found.compute().sqnr_db
    assert all(sqnr_db.pop(entry) == sqnr_db[twin] for entry, twin in twins.items())
    assert len(set(sqnr_db.values())) == len(sqnr_db)
    assert sorted(found.compute().granularity.sqnr_db) == sorted(sqnr_db.values())
