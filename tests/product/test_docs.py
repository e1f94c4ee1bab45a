import re

import pytest

import labkit
from labkit.extras.kernels.diagnosis.causes import FIXES
from labkit.quant.recipes import RECIPES
from labkit.studies import study_named, study_names
from scripts import server_table
from scripts.operator_table import PAGE, table
from tests.support.needs import ROOT


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def test_the_operator_table_is_the_codes():
    assert table() in PAGE.read_text(encoding="utf-8"), "run scripts/operator_table.py"


def test_the_servers_table_is_the_codes():
    assert server_table.rows() in page("serving"), "paste what scripts/server_table.py prints"


def test_every_study_setting_recipe_and_cause_is_documented():
    settings = [key for name in study_names() for key in study_named(name).settings.model_fields]
    names = {"explorers": study_names() + settings, "models": RECIPES, "diagnosis": FIXES}
    assert [
        name for where, listed in names.items() for name in listed if f"`{name}`" not in page(where)
    ] == []


def test_links_lead_to_files():
    for file in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]:
        links = re.findall(r"\]\(([\w./-]+\.\w+)[#)]", file.read_text(encoding="utf-8"))
        assert [link for link in links if not (file.parent / link).exists()] == [], file


@pytest.mark.parametrize("file", ["README.md", "docs/explorers.md"])
def test_the_first_snippet_runs_as_pasted(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / file).read_text(encoding="utf-8"), re.S)[1]
    exec(code, {} if file == "README.md" else {"labkit": labkit})
    assert (tmp_path / "review.html").exists()
