"""Quantization error, scales and matmul accuracy, in the arithmetic of Ascend NPUs.

The names in `__all__` are the public surface. They load on first use, so that importing labkit
is instant, and `labkit doctor` works where torch does not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from labkit.errors import ContractError, LabError, LabWarning

if TYPE_CHECKING:
    from labkit.backends import backend
    from labkit.checkpoints.audit import audit
    from labkit.checkpoints.example import example_checkpoint
    from labkit.checkpoints.reader import open_checkpoint
    from labkit.data.files import load
    from labkit.device.doctor import doctor
    from labkit.diagnosis.compare import compare
    from labkit.diagnosis.diagnose import diagnose
    from labkit.jupyter.entry import explore, report, sweep
    from labkit.linear.prepare import prepare
    from labkit.models.capture import capture
    from labkit.models.evaluating.evaluate import evaluate
    from labkit.models.survey import survey
    from labkit.models.tuning.tune import tune
    from labkit.virtual.start import emulate

__version__ = "0.1.0"
__all__ = [
    "ContractError",
    "LabError",
    "LabWarning",
    "audit",
    "backend",
    "capture",
    "compare",
    "diagnose",
    "doctor",
    "emulate",
    "evaluate",
    "example_checkpoint",
    "explore",
    "load",
    "open_checkpoint",
    "prepare",
    "report",
    "survey",
    "sweep",
    "tune",
]

_HOMES = {
    "audit": "checkpoints.audit",
    "backend": "backends",
    "capture": "models.capture",
    "compare": "diagnosis.compare",
    "example_checkpoint": "checkpoints.example",
    "diagnose": "diagnosis.diagnose",
    "doctor": "device.doctor",
    "emulate": "virtual.start",
    "evaluate": "models.evaluating.evaluate",
    "explore": "jupyter.entry",
    "load": "data.files",
    "open_checkpoint": "checkpoints.reader",
    "prepare": "linear.prepare",
    "report": "jupyter.entry",
    "survey": "models.survey",
    "sweep": "jupyter.entry",
    "tune": "models.tuning.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"labkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
