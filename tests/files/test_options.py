"""`header` and `index` in studies and records."""

import json

import pytest

import labkit
from labkit.cli.settings import open_view
from labkit.errors import LabWarning
from labkit.explorer.inputs import given_tensor


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "x.csv"
    path.write_text("0,1,2,3\n-7,99,5,-128\n")
    return path


def test_an_input_keeps_what_was_left_out_of_its_file(table):
    table.write_text("q,1,2\nk,3,4\n")
    with pytest.warns(LabWarning):
        given = given_tensor("x", table)
    assert "the words in column 1" in given.doubts[0]


def test_the_command_line_and_the_code_line_carry_header(table):
    with pytest.raises(labkit.LabError, match="header=True"):
        open_view("scales", [f"x={table}"], [])
    assignments = [f"x={table}", "x.header=true", "x.index=false"]
    given = open_view("scales", assignments, []).context.inputs["x"]
    assert given.value.tolist() == eval(given.code()).tolist() == [[-7, 99, 5, -128]]
    with pytest.raises(labkit.LabError, match="true or false"):
        open_view("scales", [f"x={table}", "x.header=1st"], [])
    with pytest.raises(labkit.LabError, match="True, False or None"):
        labkit.load(table, header=0)  # which to pandas means that there is one


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        ("0,1\n-7,99\n", [[0, 1], [-7, 99]]),
        ("   a\n0  5\n1  7\n", [[0, 5], [1, 7]]),  # a printed index, which was taken for data
    ],
)
def test_a_records_hash_settles_how_its_table_is_read(table, content, kept):
    table.write_text(content)
    entry = {"paths": ["x.csv"], "sha256": given_tensor("x", kept).sha256}
    stamp = {"format": "labkit-record", "format_version": 2}
    record = table.with_name("figure.json")
    record.write_text(
        json.dumps(stamp | {"study": "scales", "settings": {}, "inputs": {"x": entry}})
    )
    assert open_view(str(record), [], []).context.inputs["x"].value.tolist() == kept
    table.write_text("0,1,2,3\n-7,99,5,127\n")
    with pytest.raises(labkit.LabError, match="has changed"):
        open_view(str(record), [], [])
