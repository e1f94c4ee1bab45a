"""Installs msModelSlim, and the packages that its adapters pin, in folders of their own.

Each folder is an overlay: it holds only what labkit's environment lacks or has in another
version, and goes on the exporter's PYTHONPATH. So torch and torch_npu are borrowed.
"""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from configparser import ConfigParser
from importlib.metadata import distributions, version
from pathlib import Path
from tempfile import NamedTemporaryFile

from labkit.errors import LabError
from labkit.progress import progress_stream

VERSION = "26.1.0"
REFUSED_IN_PATHS = re.compile(r"[^A-Za-z0-9_./-]")  # by msModelSlim's get_valid_path
# For an adapter that pins none. transformers 5 holds experts in modules that the tool passes over.
UNPINNED = {"transformers": "==4.57.6"}
VISION = ["torchvision", "qwen-vl-utils"]  # which its vision adapters import, but it does not list


def tools_folder() -> Path:
    """Return $LABKIT_TOOLS, or labkit's place in the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("LABKIT_TOOLS") or cache / "labkit/tools").expanduser().resolve()


def home() -> Path:
    """Return the folder of the overlays, which fit only the packages that they were laid over."""
    borrowed = [f"{d.name}{d.version}" for d in distributions(name="transformers")]
    return tools_folder() / "-".join([sys.implementation.cache_tag, *borrowed[:1]])


def package() -> Path:
    """Return the folder of msModelSlim's own source."""
    return home() / f"msmodelslim-{VERSION}" / "msmodelslim"


def is_installed() -> bool:
    """Say whether the exporter is set up."""
    return package().is_dir()


def require_installed() -> None:
    """Refuse to go on without the exporter."""
    if not is_installed():
        raise LabError(
            "msModelSlim is not set up. Run `labkit tools install msmodelslim`, "
            'or labkit.tools(install="msmodelslim").'
        )


def install() -> None:
    """Install msModelSlim, unless it is there. An adapter's packages follow on its first use."""
    if refused := REFUSED_IN_PATHS.search(str(home())):
        raise LabError(
            f"msModelSlim cannot run from {home()}, because of the {refused[0]!r}. Set "
            "LABKIT_TOOLS to a folder whose path has only English letters, digits and _ . / -"
        )
    _overlay(package().parent, [f"msmodelslim=={VERSION}"])


def shipped_recipes() -> dict[str, Path]:
    """Return msModelSlim's own recipes by their files' names, or none if it is not set up."""
    return {file.stem: file for file in sorted(package().glob("lab_practice/*/*.yaml"))}


def adapters() -> dict[str, str]:
    """Return the module of the adapter for each name that the tool's --model_type takes."""
    listed = _settings()["ModelAdapter"]
    return {name.strip(): module for module in listed for name in listed[module].split(",")}


def pins_of(adapter: str) -> list[str]:
    """Return the requirements of an adapter, such as ["transformers==4.51.0"]."""
    pinned = json.loads(_settings()["ModelAdapterDependencies"].get(adapters()[adapter], "{}"))
    return [name + wanted for name, wanted in (UNPINNED | pinned).items()]


def reads_fp8(adapter: str) -> bool:
    """Say whether an adapter applies the block scales of an FP8 release by itself."""
    files = (package() / "model" / adapters()[adapter]).glob("*.py")
    return any(re.search(rb"scale_inv|convert_fp8", file.read_bytes()) for file in files)


def search_path(*needs: list[str]) -> list[Path]:
    """Return an overlay for each list of requirements, installed if need be, then the tool's."""
    folders = {home() / re.sub(r"[^\w.]+", "-", " ".join(need)): need for need in needs if need}
    for folder, requirements in folders.items():
        _overlay(folder, requirements)
    return [*folders, package().parent]


def report_stage(sentence: str) -> None:
    """Say what is happening, where a progress bar would."""
    print(sentence, file=progress_stream(), flush=True)


def _settings() -> ConfigParser:
    require_installed()
    settings = ConfigParser(interpolation=None)
    settings.read(package() / "config" / "config.ini", encoding="utf-8")
    return settings


def _overlay(folder: Path, requirements: list[str]) -> None:
    """Make an overlay, which appears whole or not at all. Processes take turns."""
    if folder.is_dir():
        return
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f".{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.is_dir():
                return
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            report_stage(f"Installing {', '.join(requirements)} for the exporter, once.")
            try:
                # With --target alone, pip would fetch torch again.
                if lacking := _lacking([*requirements, f"torch=={version('torch')}"]):
                    _pip(lacking, "--no-deps", "--target", str(partial))
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise LabError(
            f"Cannot write {folder}: {error.strerror or error}. Set LABKIT_TOOLS to another folder."
        ) from None


def _lacking(requirements: list[str]) -> list[str]:
    """Return the exact releases that pip would add to labkit's environment for these."""
    # In a notebook pip colours what it prints, so the report goes to a file.
    with NamedTemporaryFile(suffix=".json") as report:
        _pip(requirements, "--dry-run", "--report", report.name)
        found = [item["metadata"] for item in json.load(report)["install"]]
    return [f"{item['name']}=={item['version']}" for item in found]


def _pip(requirements: list[str], *options: str) -> str:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", *options]
    # -m imports from the working folder first, which could be a model's, with code in it.
    done = subprocess.run([*command, *requirements], capture_output=True, text=True, cwd=home())
    if done.returncode:
        reason = "\n".join(done.stderr.strip().splitlines()[-5:])
        raise LabError(
            f"pip could not install {', '.join(requirements)} for msModelSlim:\n{reason}\n"
            "Check that pip reaches a package index, and try again."
        )
    return done.stdout
