import math
import re
import textwrap

import pytest
import torch

import labkit
from labkit.explorer.view import View
from labkit.extras.kernels.diagnosis.causes import FIXES
from labkit.quant.recipes import RECIPES
from labkit.studies import study_named, study_names
from scripts import server_table
from scripts.operator_table import PAGE, table
from tests.support.figures import misplaced_words
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
NOTEBOOKS = [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("notebooks/extras/*.ipynb")]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def test_the_operator_table_is_the_codes():
    assert table() in PAGE.read_text(encoding="utf-8"), "run scripts/operator_table.py"


def test_the_servers_table_is_the_codes():
    assert server_table.rows() in page("serving"), "paste what scripts/server_table.py prints"


def test_every_study_setting_recipe_and_cause_is_documented():
    settings = [key for name in study_names() for key in study_named(name).settings.model_fields]
    names = {"explorers": study_names() + settings, "recipes": RECIPES, "extras/diagnosis": FIXES}
    assert [
        name for where, listed in names.items() for name in listed if f"`{name}`" not in page(where)
    ] == []


def test_links_lead_to_files():
    for file in [*PAGES, *NOTEBOOKS, ROOT / "README.zh-CN.md"]:
        links = re.findall(r"\]\(([\w./-]+\.\w+)[#)]", file.read_text(encoding="utf-8"))
        assert [link for link in links if not (file.parent / link).exists()] == [], file


def test_links_lead_to_headings():
    for file in PAGES:
        for link, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", file.read_text("utf-8")):
            target = file.parent / link if link else file
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (file, link)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [file for file in PAGES[1:] if f"({file.relative_to(ROOT)})" not in readme] == []


def test_the_chinese_readme_has_the_same_code_links_and_figures():
    def facts(name):
        text = (ROOT / name).read_text("utf-8")
        code = [re.sub(r" +#.*", "", block) for block in re.findall(r"```(.*?)```", text, re.S)]
        links = set(re.findall(r"\]\((?!README)(.*?)\)", text))
        return code, links, set(re.findall(r"\d+(?:\.\d+)?", text))

    assert facts("README.zh-CN.md") == facts("README.md")


def test_each_term_of_the_glossary_has_a_chinese_one():
    rows = [line.split("|") for line in page("glossary").splitlines() if line.startswith("| ")]
    assert rows[0][2] == " 中文 " and all(len(row) == 5 and row[2].strip() for row in rows)


@pytest.mark.parametrize("file", ["README.md", "docs/explorers.md"])
def test_the_first_snippet_runs_as_pasted(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / file).read_text(encoding="utf-8"), re.S)[1]
    exec(code, {} if file == "README.md" else {"labkit": labkit})
    assert (tmp_path / "review.html").exists()


def test_every_path_that_the_manual_names_exists():
    """A path starts at the root, but a bare module's name may be anywhere in the source."""
    folders = ("labkit", "tests", "scripts", "benchmarks", "docs", "notebooks", ".ci")
    modules = [file.as_posix() for name in folders for file in (ROOT / name).rglob("*.py")]
    missing = []
    for file in PAGES:
        text = file.read_text("utf-8")
        for path in re.findall(rf"(?<![\w./-])(?:{'|'.join(folders)})/[\w./*-]*[\w/]", text):
            if "toy" not in path and not any(ROOT.glob(path.rstrip("/"))):
                missing.append((file.name, path))
    for name in re.findall(r"`([\w/]+\.py)`", page("development")):
        if "toy" not in name and not any(module.endswith(f"/{name}") for module in modules):
            missing.append(("development.md", name))
    assert missing == []


def example_under(heading, name, **names):
    """Run the first example under a page's heading, and return what it defines."""
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", page(name), re.S)[1]
    names["__name__"] = __name__
    exec(textwrap.dedent(code), names)
    return names


def test_the_example_of_a_study_runs_as_written():
    # At 4 bits the step is 14 / 7 = 2, so the errors are 0.25 and 0.5.
    view = View(
        example_under("Adding a study", "development")["STUDY"], x=[[14, 0.25, 2.5, 0]], bits=4
    )
    assert view.sheet().numbers == {"sqnr_db": pytest.approx(10 * math.log10(202.3125 / 0.3125))}
    assert misplaced_words(view.sheet()) == []


def test_the_example_of_a_quantizer_runs_as_written():
    names = example_under("A quantized tensor", "recipes", labkit=labkit, torch=torch)
    assert names["encoded"].codes.abs().amax(1).tolist() == [31] * 16
