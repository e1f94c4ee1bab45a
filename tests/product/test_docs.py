import re

import pytest

import labkit
from labkit.extras.kernels.diagnosis.causes import FIXES
from labkit.quant.recipes import RECIPES
from labkit.studies import study_named, study_names
from scripts import server_table
from scripts.operator_table import PAGE, table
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
    for file in [*PAGES, *NOTEBOOKS]:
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


@pytest.mark.parametrize("file", ["README.md", "docs/explorers.md"])
def test_the_first_snippet_runs_as_pasted(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / file).read_text(encoding="utf-8"), re.S)[1]
    exec(code, {} if file == "README.md" else {"labkit": labkit})
    assert (tmp_path / "review.html").exists()
