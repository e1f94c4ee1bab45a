import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import labkit
from labkit.cli import build_parser, main
from labkit.studies import study_named
from tests.support.needs import ROOT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nothing", "Choose from"),
        ("run missing.json", "no file"),
        ("run error --set bits", "KEY=VALUE"),
        ("run error --set bits=many", "bits is 'many'"),
        ("run error --set clip=nan", "finite"),
        ("run error --set x.name=a", "--set x=FILE"),
        ("run error --set x=missing.npy", "no file"),
        ("run error --out fig.jpg", ".png, .svg or .pdf"),
        ("run error --sweep bits", "KEY=V1,V2"),
        ("run error --sweep bits=4,17", "bits is '17'"),
        ("run error --sweep bit=4", "Did you mean bits"),
        ("run compare", "Give observed"),
        ("profile .", "kernel_details.csv"),
        ("diagnose .", "no case.json"),
        ("audit .", "not a quantized checkpoint"),
        ("survey . --recipe w3", "Choose from"),
        ("survey . --text missing.txt", "no file"),
        ("conform --replay missing", "no file"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_help_and_import_load_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "labkit", "--help"],
        capture_output=True,
        text=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "survey" in run.stdout and "labkit.cli" in loaded
    assert not loaded & {"torch", "ipywidgets", "anywidget", "transformers", "pypto"}


def test_every_public_name_resolves():
    assert all(callable(getattr(labkit, name)) for name in labkit.__all__)


@pytest.mark.parametrize("allocate", [np.ones, torch.ones])
def test_running_out_of_memory_exits_with_2(allocate, monkeypatch, capsys):
    study = replace(study_named("tiles"), run=lambda context, settings: allocate(2**55))
    monkeypatch.setattr("labkit.studies.tiles.STUDY", study)
    assert main(["run", "tiles"]) == 2
    assert "does not fit within this process's memory" in capsys.readouterr().err


WITHOUT_EXTRAS = """
import labkit
from labkit.cli import main

assert not hasattr(labkit, "survey") and main(["run", "survey"]) == 2
for study, setting in dict(error="clip", scales="bits", channels="smooth", matmul="smooth").items():
    values = [4, 8] if setting == "bits" else [0.5, 1]
    views = [labkit.explore(study), labkit.sweep(study, over={setting: values})]
    views[0].export(f"{study}.svg")
    views[1].export(f"{study}-sweep.png")
    labkit.report(views, f"{study}-report.html")
    assert main(["run", f"{study}-sweep.json"]) == 0
print(labkit.__file__)
"""


def test_the_lab_works_with_its_extras_deleted(tmp_path):
    shutil.copytree(ROOT / "labkit", tmp_path / "labkit", ignore=shutil.ignore_patterns("extras"))
    command = [sys.executable, "-c", WITHOUT_EXTRAS]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert str(tmp_path) in run.stdout and len(list(tmp_path.glob("*.html"))) == 4


def test_each_transform_is_a_flag_of_the_survey():
    args = build_parser().parse_args(["survey", "model", "--smooth", "0.25", "--rotate"])
    assert (args.smooth, args.rotate) == (0.25, True)
