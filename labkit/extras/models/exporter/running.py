"""Runs msModelSlim once, in a folder of its own, so that its output appears whole or not at all."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir, mkstemp
from typing import Any

from safetensors import SafetensorError

from labkit.ascend.backends import choose_backend
from labkit.errors import LabError
from labkit.extras.checkpoints.folder import Config, read_config
from labkit.extras.models.exporter import environment
from labkit.extras.models.exporter.datasets import is_multimodal, write_recipe
from labkit.extras.models.exporter.router_biases import restore_router_biases
from labkit.extras.models.exporter.staging import restore, stage
from labkit.extras.models.releases import release_format
from labkit.files.writing import destination, writable_folder
from labkit.progress import progress_bar

_RAISED = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception)): ", re.MULTILINE)
_LAUNCH = Path(__file__).with_name("launch.py")
# What torchrun and MPI tell a rank. Given WORLD_SIZE, transformers 4.51 joins the job's group to
# load a model on an NPU. On several NPUs, the tool would listen on the job's MASTER_PORT.
_OF_A_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|(TORCHELASTIC_|PMI_|OMPI_COMM_WORLD_|MV2_COMM_WORLD_|MPI_LOCAL).*"
)


@dataclass(frozen=True)
class Run:
    """A finished run of the exporter."""

    folder: Path
    log: Path
    device: str  # "cpu", or an NPU
    packages: tuple[str, ...]  # the adapter's pins
    stood_in: bool  # the adapter asked for an NPU by name, and the CPU did that work


def run_exporter(
    model: Path,
    document: Mapping[str, Any],
    texts: Sequence[str],
    out: Path,
    adapter: str,
    trust_remote_code: bool = False,
    *,
    device: str = "auto",
    task: str = "Exporting",
) -> Run:
    """Run a recipe on a model's folder, and write the result to a new or empty folder.

    `document` is the recipe's YAML, parsed. `texts` replace its calibration data, unless there
    are none. `adapter` is the tool's --model_type. `task` labels the progress line.
    """
    out = check_unused(out)
    check_adapter(adapter, read_config(model))
    device, pins = exporter_device(device), environment.pins_of(adapter)
    overlays = environment.search_path(pins, environment.VISION if is_multimodal(document) else [])
    seen = distributions(name="transformers", path=[*map(str, overlays), *sys.path])
    old = next(iter(seen)).version.startswith("4.")
    try:
        with appearing(out) as whole, _workplace(whole.parent) as work:
            stage(model, work / "model", old_transformers=old, trust_remote_code=trust_remote_code)
            arguments = [
                *(device, "quant", "--model_type", adapter),
                *("--trust_remote_code", str(trust_remote_code)),
                *("--model_path", str(work / "model"), "--save_path", str(work / "export")),
                *("--config_path", write_recipe(document, texts, work)),
            ]
            log = _new_log()
            said = _run(arguments, overlays, work, log, task)
            restore(model, work / "export")
            restore_router_biases(model, work / "export")
            shutil.move(work / "export", whole)
            _open_like(model, whole)
    except (OSError, SafetensorError) as error:
        raise LabError(f"Cannot export {model}: {error}. Nothing was written.") from None
    return Run(out, log, device, tuple(pins), "labkit: the CPU stands in" in said)


def check_adapter(adapter: str, config: Config) -> None:
    """Refuse an adapter that the tool lacks, or that cannot read the weights of this config."""
    if adapter not in (known := environment.adapters()):
        raise LabError(f"msModelSlim has no adapter {adapter!r}. It has {', '.join(known)}.")
    if release_format(config) == "FP8" and not environment.reads_fp8(adapter):
        raise LabError(
            f"msModelSlim's {adapter} adapter cannot read an FP8 release. Export the 16-bit one."
        )


def check_unused(out: str | os.PathLike[str]) -> Path:
    """Return the real path of a folder to export to, which must be new or empty."""
    folder = Path(os.path.realpath(destination(out)))
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise LabError(f"{out} exists, and an export replaces nothing. Choose a new folder.")
    return folder


@contextmanager
def appearing(out: Path) -> Iterator[Path]:
    """Yield a private path on the disk of `out`, which is renamed to that if all goes well."""
    with TemporaryDirectory(prefix=".labkit-export-", dir=writable_folder(out)) as folder:
        whole = Path(folder, "whole")
        yield whole
        out.parent.mkdir(parents=True, exist_ok=True)
        whole.rename(check_unused(out))  # something may have been put there meanwhile


def exporter_device(asked: str) -> str:
    """Return the tool's --device. By default that is an NPU, if the host has a real one."""
    if asked == "auto":
        return "npu" if choose_backend("auto", "A2").measured else "cpu"
    if not re.fullmatch(r"cpu|npu(:\d+(,\d+)*)?", str(asked)):
        raise LabError(f"device is {asked!r}, but must be cpu, npu, npu:N or npu:N,M,...")
    return asked


@contextmanager
def _workplace(beside: Path) -> Iterator[Path]:
    """Yield a private folder whose path the tool accepts, on the same disk if that can be."""
    places = (beside, Path(gettempdir()).resolve(), environment.home())
    place = next(p for p in places if not environment.REFUSED_IN_PATHS.search(str(p)))
    with TemporaryDirectory(prefix="labkit-export-", dir=place) as folder:
        yield Path(folder)


def _new_log() -> Path:
    folder = environment.tools_folder() / "logs"
    folder.mkdir(exist_ok=True)
    descriptor, name = mkstemp(".log", time.strftime("%Y%m%d-%H%M%S-"), folder)
    os.close(descriptor)
    return Path(name)


def _run(arguments: list[str], overlays: list[Path], work: Path, log: Path, task: str) -> str:
    """Run the tool to its end, as no rank of any job, and return what it printed."""
    alone = {name: value for name, value in os.environ.items() if not _OF_A_RANK.fullmatch(name)}
    inherited = filter(None, [os.environ.get("PYTHONPATH")])  # CANN's modules are found by it
    variables = alone | {
        "PYTHONPATH": os.pathsep.join([*map(str, overlays), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0" if arguments[0] == "cpu" else "1",
        "HF_HUB_OFFLINE": "1",
        "HF_MODULES_CACHE": str(work / "modules"),
    }
    lifeline, held = os.pipe()
    with open(lifeline), open(held, "w"), log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, _LAUNCH, str(lifeline), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=work,
            env=variables,
            pass_fds=[lifeline],
            start_new_session=True,
        )
        try:
            _follow(process, log, task)
        except KeyboardInterrupt:
            environment.report_stage(f"Stopped. Nothing was written. msModelSlim's log is {log}")
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    text = log.read_text(errors="replace")
    if process.returncode or not any((work / "export").glob("*.safetensors")):
        raise LabError(
            f"msModelSlim failed: {reason_in(text, process.returncode)}\n"
            f"Nothing was written. Its log is {log}"
        )
    return text


def _follow(process: subprocess.Popen[bytes], log: Path, task: str) -> None:
    """Show the time taken and what the tool last said, until it ends."""
    layout = "{desc}: {elapsed}{postfix}"
    with progress_bar(None, task, bar_format=layout) as bar, log.open(errors="replace") as lines:
        while process.poll() is None:
            if said := re.findall(r" - INFO - (.+)", lines.read()):
                bar.set_postfix_str(said[-1][:70], refresh=False)
            bar.update()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)


def reason_in(log: str, code: int) -> str:
    """Return why the tool failed, in its own words."""
    if code < 0:
        return f"it was killed by {signal.Signals(-code).name}. The usual cause is lack of memory."
    raised = [log[found.start(1) :].strip() for found in _RAISED.finditer(log)]
    # Of an error that it did not expect, its own last word is only "Unexpected error".
    told = re.findall(r"Original exception: (.*)", log)[-1:]
    told += [error for error in raised[-1:] if not (told and error.startswith("Unexpected"))]
    return "\n".join(line[:800] for line in told or log.strip().splitlines()[-3:])


def _open_like(model: Path, export: Path) -> None:
    """Open an export as far as its model is. The tool would shut out a server's own user."""
    usual = export.parent / "usual"
    usual.mkdir()  # gets the mode that the umask allows
    mode = usual.stat().st_mode & (model.stat().st_mode | 0o700) & 0o777
    for path in [export, *export.rglob("*")]:
        path.chmod(mode if path.is_dir() else mode & 0o666)
