"""Text tables and encodings: the right values, and a word about anything left out."""

import contextlib
import json
import random
import warnings
from math import nan

import numpy as np
import pandas as pd
import pytest

from labkit.data.decoding import encoding_of
from labkit.data.documents import MAX_TEXT_BYTES
from labkit.data.profiles import read_profile
from labkit.data.readers import text
from labkit.data.texts import read_texts
from labkit.errors import LabError, LabWarning

pytestmark = pytest.mark.filterwarnings("error::labkit.errors.LabWarning")
FILTERED = ",a,b\n0,0.5,1.5\n2,2.5,3.5\n3,4.5,5.5\n"
NUMBERED = "0,1,2,3\n-7,99,5,-128\n"
MANY = 40_000  # rows, which make more than one block


@pytest.fixture
def read(tmp_path):
    def read(content, shape=None, **options):
        (tmp_path / "x").write_bytes(content.encode() if isinstance(content, str) else content)
        return text.read(tmp_path / "x", shape, **options).numpy()

    return read


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("années", "cp1252"),
        ("Les années passent.\n", "cp1252"),
        ("t (µs)\n1.5\n", "cp1252"),
        ("序号,权重\n1,2\n", "gbk"),
        *(("a,b\n−0.5,1\n", name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("µ\n1\n", "utf-8"),
        ("\x1b[31m# coding: cp1252 é", "utf-8"),
    ],
)
def test_short_files_decode(words, encoding):
    data = words.encode(encoding)
    assert data.decode(encoding_of(data, "x")) == words


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16", "utf-32"])
def test_a_head_may_end_inside_a_character(encoding):
    assert text.recognises("1,2,权重".encode(encoding)[:-1])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_table_in_utf16_needs_no_mark(read, encoding):
    data = "a\tb\r\n1.5\t-2\r\n3\t4\r\n".encode(encoding)
    assert text.recognises(data)
    assert read(data).tolist() == [[1.5, -2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1.5\n2.5\nNA\n", {}, [1.5, 2.5, nan]),
        ("NA\n1.5\n", {}, [nan, 1.5]),
        ("NA,NA,3\n1,2,3\n", {}, [[nan, nan, 3], [1, 2, 3]]),
        ("Weights,\nlayer 1,layer 2\n1,2\nlayer 1,layer 2\n3,4\n", {}, [[1, 2], [3, 4]]),
        (",0,1\n0,5,6\n1,7,8\n", {}, [[5, 6], [7, 8]]),
        ("0,05\n1,5\n", {}, [0.05, 1.5]),
        ("1,5 2,5\n3,5 4\n", {}, [[1.5, 2.5], [3.5, 4]]),
        (FILTERED, {"index": True}, [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]]),
        (FILTERED, {"index": False}, [[0, 0.5, 1.5], [2, 2.5, 3.5], [3, 4.5, 5.5]]),
        (NUMBERED, {"header": True}, [[-7, 99, 5, -128]]),
        (NUMBERED, {"shape": (4,)}, [[-7, 99, 5, -128]]),
        (NUMBERED, {"header": False}, [[0, 1, 2, 3], [-7, 99, 5, -128]]),
        (NUMBERED, {"shape": (2, 4)}, [[0, 1, 2, 3], [-7, 99, 5, -128]]),
        ("a,b\n1,2\n", {"header": True}, [[1, 2]]),
        (",3,7\n4,1,2\n", {"header": True, "index": True}, [[1, 2]]),
    ],
)
def test_what_is_clear_or_settled_is_read_without_a_warning(read, content, options, expected):
    np.testing.assert_equal(read(content, **options).tolist(), expected)


@pytest.mark.parametrize(
    ("content", "expected", "doubt"),
    [
        (FILTERED, [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]], "index=False"),
        (NUMBERED, [[0, 1, 2, 3], [-7, 99, 5, -128]], "header=True"),
        ("0\n1.5\n", [0, 1.5], "header=True"),
        ("x,y,3\n1,2,3\n", [[1, 2, 3]], "line 1.*header=False"),
        ("id,a\n10,5\n20,6\n", [[10, 5], [20, 6]], "index=True"),
        ("0,5\n1,6\n2,7\n", [[0, 5], [1, 6], [2, 7]], "index=True"),
        ("q,1,2\nk,3,4\n", [[1, 2], [3, 4]], "column 1"),
        ("1\n2\nabout 3\n", [1, 2], "line 3"),
        ("1\n\n2\n", [1, 2], "line 2"),
        ("1,2\n,\n3,4\n", [[1, 2], [3, 4]], "line 2"),
        ("w\n1,5\n2,25\n", [[1, 5], [2, 25]], "decimal points"),
        (f"{2**53 + 1}\n0.5\n", [2**53, 0.5], "rounds"),
    ],
)
def test_a_doubt_is_named(read, content, expected, doubt):
    with pytest.warns(LabWarning, match=doubt):
        assert read(content).tolist() == expected


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("1,2\n", "3,4,5\n", f"line {MANY + 1}, column 3"),
        ("1,2\n", "3\n", f"line {MANY + 1}, column 2 is empty"),
        ("1,2\n", "3,1_0\n", "not a number"),
        ("1.5;2\n", "1,5;2\n", "one decimal mark"),
        ("1,5;2\n", "1.5;2\n", "one decimal mark"),
    ],
)
def test_a_late_fault_is_found(read, start, end, message):
    with pytest.raises(LabError, match=message):
        read(start * MANY + end)


def test_numbers_come_back_exactly(read):
    bits = np.random.default_rng(0).integers(-(2**63), 2**63, (4000, 3))
    bits[0] = -(2**63), 2**63 - 1, 2**53 + 1
    floats = np.nan_to_num(bits.view(np.float64))
    for values in (bits, floats):
        found = read(pd.DataFrame(values).to_csv())
        assert found.dtype == values.dtype
        np.testing.assert_array_equal(found, values)


def test_one_late_float_makes_floats_of_all(read):
    assert read("7\n-3\n" * MANY + "0.5\n").tolist() == [7, -3] * MANY + [0.5]


@pytest.mark.parametrize("reader", [lambda path: text.read(path, None), read_profile, read_texts])
def test_a_file_past_the_limit_is_refused_from_its_size(tmp_path, reader):
    with (tmp_path / "x.jsonl").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(LabError, match="over the limit"):
        reader(tmp_path / "x.jsonl")


def test_calibration_text_keeps_its_letters(tmp_path):
    texts = ["Les années", "a\u2028b"]
    lines = [json.dumps({"text": entry}, ensure_ascii=False) for entry in texts]
    (tmp_path / "a.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_texts(tmp_path / "a.jsonl") == texts
    (tmp_path / "a.txt").write_bytes(texts[0].encode("cp1252"))
    with pytest.warns(LabWarning, match="read as cp1252"):
        assert read_texts(tmp_path / "a.txt") == texts[:1]
    (tmp_path / "a.txt").write_bytes(texts[0].encode("utf-16-le"))
    with pytest.raises(LabError, match="Save it as UTF-8"):
        read_texts(tmp_path / "a.txt")


def test_a_mangled_table_gives_a_tensor_or_a_lab_error(read):
    rng = random.Random(0)
    good = [FILTERED, NUMBERED, "t\n1,5;2\n3;4\nnote\n", "1 2\n3 4\n", "1\n2\n", 'q,"1,000.5",ok\n']
    pieces = [*',;\t |\n\r"#-.e0_(\0\x1aé−１', "", "nan", "NA", "9" * 30, "9" * 5000, "\n,,\n"]
    for _ in range(600):
        letters = list(rng.choice(good))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(letters) + 1)
            letters[at : at + rng.choice([0, 1, 5])] = [rng.choice(pieces)]
        data = "".join(letters).encode(rng.choice(["utf-8", "utf-8", "utf-16", "gb18030"]))
        header, index = rng.choices([None, None, True, False], k=2)
        with warnings.catch_warnings(), contextlib.suppress(LabError):
            warnings.simplefilter("ignore", LabWarning)
            text.recognises(data)
            found = read(data, header=header, index=index)
            assert found.size and found.dtype in (np.int64, np.float64)
