"""`header` and `index` in studies, and a table's warnings where an explorer shows them."""

from contextlib import nullcontext

import pytest

import labkit
from labkit.cli.settings import open_view
from labkit.errors import LabWarning
from labkit.explorer.widgets.slots import Slot


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "x.csv"
    path.write_text("0,1,2,3\n-7,99,5,-128\n")
    return path


def test_a_doubt_is_shown_and_the_form_settles_it(table):
    slot = Slot("x", True, lambda x: slot.show(x), nullcontext)
    slot.path.value = str(table)
    with pytest.warns(LabWarning):
        slot.load.click()
    assert "read with a warning" in slot.holds.value and "header=" in slot.holds.value
    slot.options["header"].value = "False"
    slot.load.click()
    assert slot.holds.value.endswith("x.csv (int64 2x4)")


def test_the_command_line_and_the_code_line_carry_header(table):
    assignments = [f"x={table}", "x.header=true", "x.index=false"]
    given = open_view("scales", assignments, []).context.inputs["x"]
    assert given.value.tolist() == eval(given.code).tolist() == [[-7, 99, 5, -128]]
    with pytest.raises(labkit.LabError, match="true or false"):
        open_view("scales", [f"x={table}", "x.header=1st"], [])
    with pytest.raises(labkit.LabError, match="True, False or None"):
        labkit.load(table, header=0)  # which to pandas means that there is one
