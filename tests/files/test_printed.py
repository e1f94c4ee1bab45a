import contextlib
import json
import math
import random

import numpy as np
import pytest
import torch

from labkit import LabError
from labkit.files.readers import printed

LOG = """opType=Add, DumpHead: AIV-0, CoreType=AIV, block dim=2
DumpTensor: desc=5, addr=0, data_type=float16, position=UB, dump_size=3
[1.500000, -nan,
3.000000]
[AIV Block 1] DumpTensor: desc=5, addr=0x40, data_type=DT_INT8, position=UB
[7, -8, ]
...
DumpTensor: desc=9, addr=0, data_type=float32, position=GM, dump_size=8
shape is [2, 2], dumpSize is 8, dumpSize is greater than shapeSize.
[[1.000000,2.000000],
[3.000000,4.000000]]
"""


@pytest.fixture
def shelf(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "print.txt"
        path.write_bytes(text.encode(encoding))
        assert printed.recognises(path.read_bytes()[: 2**16])
        return {name: get() for name, get in printed.read(path).items()}

    return read


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def eighths(*shape):
    """Values that four decimals print exactly."""
    return torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(0)).double() / 8


@pytest.mark.parametrize("shape", [(1,), (90,), (3, 1), (2, 40), (2, 1, 3, 2)])
def test_every_printer_at_every_rank(shelf, shape):
    for x in (eighths(*shape), eighths(*shape).long(), eighths(*shape) > 0):
        array, lists = x.numpy(), x.tolist()
        for text in (repr(x), repr(array), str(array), str(lists), json.dumps(lists, indent=2)):
            assert_same(shelf(text)[""], x)


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([math.nan, -math.inf, 65504, 2**-24]).half(),
        torch.tensor([torch.finfo(torch.bfloat16).max, 0.1]).bfloat16(),
        torch.tensor([448, -0.5]).to(torch.float8_e4m3fn),
        torch.tensor([2**64 - 1], dtype=torch.uint64),
        torch.tensor([-128, 127]).char(),
        torch.tensor([2**62 + 1]),
        torch.tensor(2.5).half(),
        torch.nn.Parameter(eighths(2, 30).half()),
        torch.nn.Parameter(eighths(2, 3).half()) * 2,
    ],
)
def test_a_printed_dtype_is_kept(shelf, x):
    assert_same(shelf(repr(x))[""], x.detach())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_labels_name_the_tensors(shelf, encoding):
    x = "x = tensor([[0.5, 1.5],\r\n [3.5, 4.5]], device='npu:0', dtype=torch.float16)"
    found = shelf(f"{x}\r\ngolden:\r\n[1 2]\r\n{np.float32([3])!r}", encoding)
    assert list(found) == ["x", "golden", "0"]
    assert_same(found["x"], torch.tensor([[0.5, 1.5], [3.5, 4.5]]).half())
    assert_same(found["0"], torch.tensor([3.0]))


def test_prompts_and_indices_are_not_tensors(shelf):
    for text in ("In [3]: x\nOut[3]: array([1, 2])", "Out[3]: [1, 2]", "x[0] = tensor([1, 2])"):
        assert_same(shelf(text)[""], torch.tensor([1, 2]))


def test_the_dumps_of_a_log(shelf):
    found = shelf(LOG)
    assert list(found) == ["desc5#0", "desc5#1", "desc9"]
    assert_same(found["desc5#0"], torch.tensor([1.5, math.nan, 3]).half())
    assert_same(found["desc5#1"], torch.tensor([7, -8]).char())
    assert_same(found["desc9"], torch.tensor([[1.0, 2], [3, 4]]))


def test_numbers_outside_the_prints_are_refused(shelf):
    with pytest.raises(LabError, match="'3, 4' is outside"):
        shelf("tensor([1, 2])\n3, 4\n")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (repr(torch.ones(50, 50)), "shortened.*tolist"),
        (repr(np.ones(2000)), "shortened"),
        (str(np.ones((50, 50))), "shortened"),
        ("[[1, 2], [3], [4, 5, 6]]", "differ in length"),
        ("[[[1], [2]], [[3]]]", "differ in length"),
        ("[1, [2], 3]", "differ in length"),
        ("[1, , 2]", "is missing"),
        ("[1,5 2,5]", "is missing"),
        ("[1.5, null]", "'null' is not"),
        ("[[1, 2], [3", "cut short"),
        ("tensor([1.5], dtype=torch.flo", "cut short"),
        pytest.param("[" * 10**5 + "1" + "]" * 10**5, "nested over", id="deep"),
        ("tensor([128], dtype=torch.int8)", "does not fit int8"),
        ("tensor([1e5], dtype=torch.float16)", "does not fit float16"),
        (f"[{2**63}]", "does not fit int64"),
        (repr(np.complex64([1j])), "complex64 is not read"),
        ("DumpTensor: desc=1, data_type=int8\n[[1,2],\n[-,-]]", "not dumped"),
        ("DumpTensor: desc=1, data_type=int8, dump_size=3\n[1, 2]", "2 values follow"),
    ],
)
def test_refusals(shelf, text, words):
    with pytest.raises(LabError, match=words):
        shelf(text)


@pytest.mark.parametrize(
    "text",
    [
        "time [s],x [1]\n1,2\n",
        "[m],[1/s]\n1,2\n",
        "[0],[1]\n1,2\n",
        "[1]\n0.5\n0.6\n",
        "gain [1]\tloss [1]\n1\t2\n",
        "[0] 1.5\n[1] 2.5\n",
        "shape: [2, 1]\n1\n2\n",
        "1,2\n3,4\nsee [1]\n",
        "# tensor([2, 1])\n1\n2\n",
        "array(2)\n1\n2\n",
        'step,loss\n1,"tensor([0.5])"\n',
        json.dumps({"x": [[1, 2]]}, indent=1),
        '["a text", "another"]',
    ],
)
def test_tables_and_documents_are_not_claimed(text):
    assert not printed.recognises(text.encode())


def test_mutated_prints_raise_nothing_but_lab_errors(tmp_path):
    x, rng, path = eighths(2, 2, 3), random.Random(0), tmp_path / "print.txt"
    seeds = [LOG, repr(x.half()), str(x.numpy()), repr(x.char().numpy()), "tensor(1) [True]"]
    marks = [*"[](),.- \n9e", "", "[]", "nan", "9" * 30, "tensor(", "dtype=bool", "é"]
    read = 0
    for _ in range(400):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(marks) + text[at + rng.choice([0, 1, 9]) :]
        path.write_bytes(text.encode())
        printed.recognises(text.encode())
        with contextlib.suppress(LabError):
            read += all(get().numel() for get in printed.read(path).values())
    assert 50 < read < 350
