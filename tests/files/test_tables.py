"""Text tables: the right values, or a refusal that names the doubt."""

import contextlib
import random
import warnings
from math import inf, nan

import numpy as np
import pandas as pd
import pytest

import labkit
from labkit.errors import LabError, LabWarning
from labkit.extras.kernels.profiles import read_profile
from labkit.extras.models.texts import read_texts
from labkit.files.digits import digits_of
from labkit.files.documents import MAX_TEXT_BYTES
from labkit.files.readers import tables

pytestmark = pytest.mark.filterwarnings("error::labkit.errors.LabWarning")
FILTERED = ",a,b\n0,0.5,1.5\n2,2.5,3.5\n3,4.5,5.5\n"
NUMBERED = "0,1,2,3\n-7,99,5,-128\n"
CHINESE = "昇腾第三层的权重\n序号,通道一,通道二\n1,0.5,1.5\n2,2.5,3.5\n"
FRAME = pd.DataFrame([[5, 7, 9], [11, 13, 15]])
MANY = 40_000  # rows, which make more than one block


@pytest.fixture
def read(tmp_path):
    def read(content, shape=None, **options):
        (tmp_path / "x").write_bytes(content.encode() if isinstance(content, str) else content)
        return tables.read(tmp_path / "x", shape, **options).numpy()

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16", "utf-32"])
def test_a_head_may_end_inside_a_character(encoding):
    assert tables.recognises("1,2,权重".encode(encoding)[:-1])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_table_in_utf16_needs_no_mark(read, encoding):
    data = "a\tb\r\n1.5\t-2\r\n3\t4\r\n".encode(encoding)
    assert tables.recognises(data)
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
        (FILTERED, {}, [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]]),
        (CHINESE.encode("gbk"), {}, [[0.5, 1.5], [2.5, 3.5]]),
        ("Weights at 0.5\n1,2,3\n4,5,6\n", {}, [[1, 2, 3], [4, 5, 6]]),
        ("seed,3\na,b,c,d\n1,2,3,4\n", {}, [[1, 2, 3, 4]]),
        ("0,5\n1,6\n2,7\n", {"shape": (3, 2)}, [[0, 5], [1, 6], [2, 7]]),
        ("1\r\r\n2\r\r\n3\r\r\n", {}, [1, 2, 3]),
        ("w\n\n1\n# half\n2\n\n", {}, [1, 2]),
        ("1.300,2\n3,4\n", {}, [[1.3, 2], [3, 4]]),
        ("1.300\t2\n0.125\t4\n", {}, [[1.3, 2], [0.125, 4]]),
        ("1.300\t2.000\n", {}, [[1.3, 2]]),
        ("1.3000\t2\n3\t4\n", {}, [[1.3, 2], [3, 4]]),
        ("1.300\t2,5\n3\t4\n", {}, [[1300, 2.5], [3, 4]]),
    ],
)
def test_what_is_clear_or_settled_is_read_without_a_warning(read, content, options, expected):
    np.testing.assert_equal(read(content, **options).tolist(), expected)


# Each with the likelier reading, which records hold the hash of.
DOUBTFUL = [
    (FRAME.to_csv(index=False), "header=True", [[0, 1, 2], [5, 7, 9], [11, 13, 15]]),
    (pd.Series([1.5]).to_csv(index=False), "header=True", [0, 1.5]),
    ("x,y,3\n1,2,3\n", "line 1.*header=False", [[1, 2, 3]]),
    ("id,a\n10,5\n20,6\n", "index=True", [[10, 5], [20, 6]]),
    ("0,5\n1,6\n2,7\n", "index=True", [[0, 5], [1, 6], [2, 7]]),
    ("a    b\n0  0.5  1.5\n1  2.5  3.5\n", "index=True", [[0, 0.5, 1.5], [1, 2.5, 3.5]]),
    ("step,a\n0,.5\n1,.5\n2,.5\n", "index=True", [[0, 0.5], [1, 0.5], [2, 0.5]]),
    ("5%,1,2\n6%,3,4\n", "column 1 holds '5%'", [[1, 2], [3, 4]]),
    ("1,2,True\n3,4,False\n", "column 3 holds 'True'", [[1, 2], [3, 4]]),
    ("3,2,tensor(5)\n3,4,tensor(6)\n", "column 3", [[3, 2], [3, 4]]),
    ("1\n2\nabout 3\n", "line 3", [1, 2]),
    ("1\n\n2\n", "line 2 is empty", [1, 2]),
    ("1,2\n,\n3,4\n", "line 2 is empty", [[1, 2], [3, 4]]),
    ("a,b\n5,\n7,\n", "column 2 is empty", [5, 7]),
    ("a,b\n,5\n,7\n", "column 1 is empty", [5, 7]),
    ("1,,2\n3,,4\n", "column 2 is empty", [[1, 2], [3, 4]]),
    ("w\n1,5\n2,25\n", "decimal points", [[1, 5], [2, 25]]),
    (f"{2**53 + 1}\n0.5\n", "rounds", [2**53, 0.5]),
    (f"{2**63 + 1}\n", "rounds", [2**63]),
    ("1e999\n", "rounds to inf", [inf]),
    ("5\t1.300\n7\t900\n", "line 1, column 2.*decimals or thousands", [[5, 1.3], [7, 900]]),
    ("900\n1.300\n", "line 2.*decimals or thousands", [900, 1.3]),
]


@pytest.mark.usefixtures("recwarn")  # of words that are left out
@pytest.mark.parametrize(("content", "doubt", "likelier"), DOUBTFUL)
def test_a_doubt_is_refused_unless_a_hash_will_settle_it(read, content, doubt, likelier):
    with pytest.raises(LabError, match=doubt):
        read(content)
    with tables.vouched_for():
        assert read(content).tolist() == likelier


def test_a_shape_does_not_settle_what_a_cell_holds(read):
    with pytest.raises(LabError, match="decimals or thousands"):
        read("900\n1.300\n", shape=(2,))


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("q,1,2\nk,3,4\n", "column 1"),
        ("1,2,checked\n3,4\n", "column 3"),
        ("1,2\n3,4\nMeasured in May\n", "line 3"),
        ("1,2\n3,4\n,\n", "line 3"),
    ],
)
def test_what_surrounds_the_numbers_is_left_out_and_named(read, content, note):
    with pytest.warns(LabWarning, match=note):
        assert read(content).tolist() == [[1, 2], [3, 4]]


@pytest.mark.usefixtures("recwarn")  # of an index of words
@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME[:1],
        FRAME[[0]],
        FRAME / -8,
        FRAME.set_axis(["a", "layer 1", "权重"], axis=1),
        FRAME.set_axis(list("abc"), axis=1)[["a"]],
        FRAME.set_axis([3, 10]),
        FRAME.set_axis(["q", "k"]),
        FRAME.rename_axis("step"),
        FRAME.where(FRAME > 5),
        pd.DataFrame(np.arange(24).reshape(12, 2) * 3),
    ],
)
def test_a_printed_data_frame_gives_its_values(tmp_path, frame):
    (tmp_path / "x.txt").write_text(f"{frame}\n", encoding="utf-8")
    found = labkit.load(tmp_path / "x.txt").reshape(len(frame), -1)
    np.testing.assert_array_equal(found, frame.to_numpy())


@pytest.mark.parametrize(
    "options",
    [
        {"max_rows": 4},
        {"max_cols": 4},
        {"line_width": 30},
        {"max_rows": 4, "show_dimensions": True},
    ],
)
def test_a_data_frame_printed_in_part_is_refused(read, options):
    with pytest.raises(LabError, match="left out"):
        read(pd.DataFrame(np.full((9, 9), 1.5)).to_string(**options))


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("1,2\n", "3,4,5\n", f"line {MANY + 1}, column 3"),
        ("1,2\n", "3\n", f"line {MANY + 1}, column 2 is empty"),
        ("1,2\n", "3,1_0\n", "not a number"),
        ("7;2\n", "1.300;2\n", "decimals or thousands"),
        ("7,2\n", ",\n3,4\n", f"line {MANY + 1} is empty"),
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


def test_a_table_is_known_only_to_its_digits(tmp_path):
    np.savetxt(tmp_path / "x.csv", np.full((2, 2), 1 / 3), fmt="%.4f")
    printed = labkit.load(tmp_path / "x.csv", dtype="float32", shape=4)
    assert digits_of(printed).decimals == 4


def test_one_late_float_makes_floats_of_all(read):
    assert read("7\n-3\n" * MANY + "0.5\n").tolist() == [7, -3] * MANY + [0.5]


@pytest.mark.parametrize("reader", [lambda path: tables.read(path, None), read_profile, read_texts])
def test_a_file_past_the_limit_is_refused_from_its_size(tmp_path, reader):
    with (tmp_path / "x.jsonl").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(LabError, match="over the limit"):
        reader(tmp_path / "x.jsonl")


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
            tables.recognises(data)
            found = read(data, header=header, index=index)
            assert found.size and found.dtype in (np.int64, np.float64)
