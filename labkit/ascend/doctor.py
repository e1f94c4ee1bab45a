"""What this machine has, and what stops it from using an NPU. Imports no torch itself."""

import json
import os
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import Version

from labkit.ascend.child import run_python, virtual_launcher

_TOOLKITS = ("/usr/local/Ascend", "~/Ascend")
_LIMIT_S = 120
_PROBE = """
import json, torch, torch_npu
from labkit.errors import LabError
from labkit.ascend.chips import chip_of_device
count = torch.npu.device_count() if torch.npu.is_available() else 0
found = {"devices": [torch.npu.get_device_name(index) for index in range(count)]}
try:
    found["chips"] = [chip_of_device(name).name for name in found["devices"]]
except LabError as error:
    found["unknown"] = str(error)
try:
    found["cann"] = torch_npu.utils.get_cann_version("CANN")
except Exception:  # releases before 2025 lack the function
    pass
print("labkit-probe", json.dumps(found))
"""


@dataclass(frozen=True)
class InstallReport:
    versions: dict[str, str | None]
    devices: list[str]
    backend: str  # what labkit.backend() gives here
    problems: list[str]  # each with its fix; none on a machine that is not meant to have an NPU

    def __repr__(self) -> str:
        rows = {name: version or "not found" for name, version in self.versions.items()}
        rows |= {"devices": ", ".join(self.devices) or "none", "back end": self.backend}
        lines = [f"{name:<14}{value}" for name, value in rows.items()]
        return "\n".join(lines + [f"Problem: {problem}" for problem in self.problems])


def versions() -> dict[str, str | None]:
    """Return the version of Python and of each package that matters, or None if it is absent."""
    found: dict[str, str | None] = {"python": f"{platform.python_version()} ({platform.machine()})"}
    for package in ("labkit", "torch", "torch_npu", "jupyterlab", "transformers", "pypto"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found


def doctor() -> InstallReport:
    """Check the install. torch_npu is loaded in a child process, where a crash does no harm."""
    found, model = versions(), "modelled on the CPU as Ascend A2"
    if virtual_launcher():
        from labkit.ascend.backends import backend

        return InstallReport(found, [], backend().label, [])
    torch, torch_npu = found["torch"] or "none", found["torch_npu"]
    if torch_npu is None:
        problem = f"This Ascend host has no torch_npu. Install the release for torch {torch}."
        return InstallReport(
            found, [], model, [problem] if _set_env_script() or _has_driver() else []
        )
    problems = []
    # The base version is 2.7.1 for 2.7.1+cpu, 2.7.1.post4 and 2.7.1rc1.
    release = Version(torch_npu).base_version
    if found["torch"] is None or Version(torch).base_version != release:
        problems.append(
            f"torch {torch} does not match torch_npu {torch_npu}. Install torch=="
            f"{release}, or the torch_npu release for your torch and CANN."
        )
    outcome = run_python(["-c", _PROBE], _LIMIT_S, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    if "labkit-probe" not in outcome.output:
        cause = _cann_problem() or "Check that torch_npu suits this CANN, and torch is a CPU build."
        problems.append(f"Loading torch_npu {outcome.status} ({outcome.detail}). {cause}")
        return InstallReport(found, [], model, problems)
    probe: dict[str, Any] = json.loads(outcome.output.split("labkit-probe")[1].splitlines()[0])
    found["CANN"], devices = probe.get("cann") or "version unknown", probe["devices"]
    if not devices or "unknown" in probe:
        return InstallReport(
            found, devices, model, [*problems, probe.get("unknown") or _no_device()]
        )
    return InstallReport(
        found, devices, f"measured on {devices[0]}, as {probe['chips'][0]}", problems
    )


def _set_env_script() -> Path | None:
    for root in _TOOLKITS:
        for kit in ("cann", "ascend-toolkit"):
            script = os.path.expanduser(f"{root}/{kit}/set_env.sh")
            if os.path.isfile(script):
                return Path(script)
    return None


def _has_driver() -> bool:
    return Path("/dev/davinci_manager").exists()


def _cann_problem() -> str | None:
    if os.path.isdir(os.environ.get("ASCEND_HOME_PATH", "")):
        return None
    if script := _set_env_script():
        return f"CANN is installed but not sourced. Run `source {script}`, then start labkit again."
    return "CANN is missing or not sourced. Install the toolkit and kernels, and source set_env.sh."


def _no_device() -> str:
    if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
        return (
            f"No device is visible with ASCEND_RT_VISIBLE_DEVICES={visible!r}. Correct or unset it."
        )
    if _has_driver():
        return "No device is visible. Check `npu-smi info`, and that you may read /dev/davinci*."
    return "No device is visible. Install the driver, or in a container pass in /dev/davinci*."
