"""Texts in every encoding that is read, and JSON and YAML that are broken or too large."""

import json

import pytest

from labkit.errors import LabError
from labkit.extras.models.texts import read_texts
from labkit.files.documents import read_text, read_yaml

pytestmark = pytest.mark.filterwarnings("error")
RARE = "朱镕基说，昇腾芯片上的量化误差很小。喆和堃都是少见的字。\n"  # outside GB2312


@pytest.fixture
def saved(tmp_path):
    def save(content, name="x.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("années", "cp1252"),
        ("Les années passent.\n", "cp1252"),
        ("t (µs)\n1.5\n", "cp1252"),
        ("序号,权重\n1,2\n", "gbk"),
        *((RARE, name) for name in ("gbk", "utf-8", "utf-16")),
        *(("Les années passent.\n", name) for name in ("utf-16-le", "utf-16-be")),
        *(("a,b\n−0.5,1\n", name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("µ\n1\n", "utf-8"),
        ("\x1b[31m# coding: cp1252 é", "utf-8"),
    ],
)
def test_a_text_keeps_its_letters(saved, words, encoding):
    assert read_texts(saved(words.encode(encoding))) == [words]


def test_one_late_letter_decides_the_encoding(saved):
    words = "plain words\n" * 50_000 + RARE
    assert read_text(saved(words)) == words


def test_lines_end_only_where_json_lines_do(saved):
    texts = ["Les années 😀", "a\u2028b"]
    lines = [json.dumps({"text": entry}, ensure_ascii=False) for entry in texts]
    assert read_texts(saved("\r\n".join(lines).encode("utf-8-sig"), "a.jsonl")) == texts


def test_plain_text_is_read_under_the_name_json(saved):
    assert read_texts(saved("Plain words [1].\n", "a.json")) == ["Plain words [1].\n"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('{"text": "whole"}\n{"text": "cut \\ud83d"}\n', "a.jsonl", "half a character.*line 2"),
        ('["cut \\ud83d"]', "a.json", "half a character.*entry 1"),
        ('{"text": "权重 😀'.encode()[:-2], "a.jsonl", "broken character"),
        (RARE.encode("utf-16")[:-1], "a.txt", "broken character|Save it as UTF-8"),
        ('["one", "tw', "a.json", "as JSON"),
        ('```json\n["one"]\n```', "a.json", "as JSON"),
        ('// exported\n["one"]', "a.json", "as JSON"),
        ('{"text": "a"}\n{"text": "b"}\n', "a.json", r"\.jsonl"),
        (bytes(range(256)), "a.txt", "not text"),
    ],
)
def test_a_broken_text_is_refused(saved, content, name, message):
    with pytest.raises(LabError, match=message):
        read_texts(saved(content, name))


def test_yaml_may_use_aliases(saved):
    found = read_yaml(saved("a: &int8 {bits: 8}\nb: {<<: *int8, name: 权重}\n"))
    assert found == {"a": {"bits": 8}, "b": {"bits": 8, "name": "权重"}}


def nested(opening, closing):
    """Thirty lines that each hold the one above nine times."""
    lines = (f"k{n + 1}: &k{n + 1} {opening}{f'*k{n}, ' * 9}{closing}\n" for n in range(30))
    return "k0: &k0 {a: 1}\n" + "".join(lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((f"spec: !!{tag} x", "tag|not valid") for tag in ("bool", "int", "timestamp", "set")),
        ("spec: !!int ''", "tag"),
        ("spec: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("spec: [1", "not valid YAML"),
        pytest.param(nested("[", "]"), "aliases", id="lists"),
        pytest.param(nested("{<<: [", "]}"), "aliases", id="merges"),
        ("spec: &itself [*itself]", "holds itself"),
        pytest.param("#" * 2**22 + "\n", "limit of 4 MiB", id="long"),
    ],
)
def test_bad_yaml_is_refused(saved, content, message):
    with pytest.raises(LabError, match=message):
        read_yaml(saved(content))
