import subprocess
import sys

import pytest

import labkit
from labkit.cli import main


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
        ("run error --sweep bits=4,9", "bits is '9'"),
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
