"""Copy the notebooks and the manual to a folder of the user's, and start JupyterLab there."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from labkit.errors import LabError
from labkit.files.writing import SEAL, write_files

_HERE = Path(__file__).parent
# glibc hands freed tensors back to the system, and faulting them in again is a fifth of a slider's
# move. These are the values that its thresholds grow to by themselves, after larger frees.
_KEEP_FREED = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the notebooks into `folder`, and return them in order. None is ever replaced."""
    source = _shipped_notebooks()
    notebooks = sorted([*source.glob("*.ipynb"), *source.glob("extras/*.ipynb")])
    copies = {folder / notebook.relative_to(source): notebook for notebook in notebooks}
    try:
        for copy, notebook in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(copy):
                copy.write_bytes(notebook.read_bytes())
    except OSError as error:
        raise LabError(f"Cannot write in {folder}: {error.strerror}. Give another --dir.") from None
    return list(copies)


def copy_manual(folder: Path) -> None:
    """Bring the manual beside the notebooks up to date. A page that was edited stays."""
    source, target = _shipped_notebooks() / "manual", folder / "manual"
    if target.resolve() == source.resolve():  # in a clone, where it is a link to docs/
        return
    for page in source.resolve().rglob("*.md"):
        text = page.read_bytes() + f"\n<!-- {SEAL} -->\n".encode()
        with suppress(LabError):
            write_files({target / page.relative_to(source.resolve()): text})


def _shipped_notebooks() -> Path:
    """Return their folder, which a wheel holds here, and a clone at its root."""
    return next(p for p in (_HERE / "notebooks", _HERE.parents[1] / "notebooks") if p.is_dir())


def lab_command(folder: Path, options: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the command and its environment. Jupyter keeps its token and loopback address."""
    first = copy_notebooks(folder)[0]
    copy_manual(folder)
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        f"--ServerApp.root_dir={folder}",
        f"--LabApp.default_url=/lab/tree/{first.name}",
        "--HTMLExporter.filters=clean_html=labkit.jupyter.sanitizing.clean_html",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    environment = _KEEP_FREED | dict(os.environ)
    programs = [str(Path(sys.executable).parent), os.environ.get("PATH")]
    environment["PATH"] = os.pathsep.join(filter(None, programs))
    # This makes the manual's pages open rendered, unless the user's own settings say otherwise.
    settings = [os.environ.get("JUPYTER_CONFIG_PATH"), str(_HERE / "config")]
    environment["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, settings))
    return command + options, environment


def launch(folder: Path, options: list[str]) -> NoReturn:
    """Replace this process with JupyterLab, opened on the notebooks in `folder`."""
    command, environment = lab_command(folder.expanduser().resolve(), options)
    os.execve(command[0], command, environment)
