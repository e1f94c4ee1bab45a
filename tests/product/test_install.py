"""The wheel, the launcher, and ./lab on an Ascend host."""

import os
import shutil
import subprocess
import sys
import zipfile

from labkit.files.writing import SEAL, write_files
from labkit.jupyter.launcher import lab_command
from tests.support.needs import ROOT


def test_the_wheel_has_its_data_and_never_replaces_an_edited_notebook(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    shipped = tmp_path / "site" / "labkit"
    assert (
        4e6 < sum(file.stat().st_size for file in (shipped / "files" / "bundled").iterdir()) < 5e6
    )
    assert (shipped / "explorer/widgets/page/explorer.js").exists()
    assert (shipped / "explorer/templates/report.html").exists()
    edited = tmp_path / "labkit-notebooks" / "01-start-here.ipynb"
    edited.parent.mkdir()
    edited.write_text("mine")
    environment = os.environ | {"PYTHONPATH": str(shipped.parent)}
    subprocess.run(
        [sys.executable, "-m", "labkit", "lab", "--version"],
        cwd=tmp_path,
        env=environment,
        check=True,
    )
    assert edited.read_text() == "mine"
    for page in ("glossary.md", "extras/tuning.md"):
        copy = (edited.parent / "manual" / page).read_bytes()
        assert copy.startswith((ROOT / "docs" / page).read_bytes())
    assert set(os.listdir(edited.parent)) == {"extras", "manual"} | {
        file.name for file in ROOT.glob("notebooks/*.ipynb")
    }
    assert set(os.listdir(edited.parent / "extras")) == {
        file.name for file in ROOT.glob("notebooks/extras/*.ipynb")
    }


def test_an_earlier_releases_manual_is_replaced_unless_it_was_edited(tmp_path):
    old, edited = tmp_path / "manual" / "glossary.md", tmp_path / "manual" / "files.md"
    for page in (old, edited):
        write_files({page: f"An earlier release's page. {SEAL}".encode()})
    edited.write_text(edited.read_text() + "My note.")
    lab_command(tmp_path, [])
    assert old.read_text("utf-8").startswith("# Glossary")
    assert edited.read_text().endswith("My note.")


def test_jupyters_token_and_address_are_left_alone(tmp_path):
    options = " ".join(lab_command(tmp_path, [])[0][3:]).replace(str(tmp_path), "")
    assert "01-start-here" in options and "token" not in options and ".ip=" not in options


def test_an_ascend_hosts_torch_is_used_and_pinned(tmp_path):
    site = tmp_path / "host" / "site-packages"
    for name, version in (("torch", "2.7.1"), ("torch_npu", "2.7.1.post4")):
        (site / f"{name}-{version}.dist-info").mkdir(parents=True)
        (site / f"{name}-{version}.dist-info" / "METADATA").write_text(
            f"Name: {name}\nVersion: {version}\n"
        )
        (site / f"{name}.py").write_text(f"version = {version!r}")
    for name in ("lab", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    # With no index, pip then fails as on an offline host.
    host = {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(site),
        "PIP_NO_INDEX": "1",
        "LABKIT_ROUTE": "",
    }
    run = subprocess.run(
        [tmp_path / "lab", "setup"], env=os.environ | host, capture_output=True, text=True
    )
    assert "ascend route" in run.stderr and "docs/install.md" in run.stderr and run.returncode == 2
    pins = (tmp_path / ".venv/host-pins.txt").read_text().split()
    assert {"torch==2.7.1", "torch_npu==2.7.1.post4", "torchao<0.18"} <= set(pins)
    code = "import torch; print(torch.version)"
    assert (
        subprocess.check_output([tmp_path / ".venv/bin/python", "-I", "-c", code], text=True)
        == "2.7.1\n"
    )
