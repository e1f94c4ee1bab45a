"""Quantization error, scales and matmul accuracy, in the arithmetic of Ascend NPUs.

The names in `__all__` are the public surface. They load on first use, so that importing labkit
is instant, and `labkit doctor` works where torch does not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from labkit.discovery import modules_in
from labkit.errors import ContractError, LabError, LabWarning

if TYPE_CHECKING:
    from labkit.ascend.backends import backend
    from labkit.ascend.doctor import doctor
    from labkit.extras.checkpoints.audit import audit
    from labkit.extras.checkpoints.example import example_checkpoint
    from labkit.extras.checkpoints.reader import open_checkpoint
    from labkit.extras.kernels.diagnosis.compare import compare
    from labkit.extras.kernels.diagnosis.diagnose import diagnose
    from labkit.extras.models.capture import capture
    from labkit.extras.models.evaluation.evaluate import evaluate
    from labkit.extras.models.export import export
    from labkit.extras.models.exporter.tools import tools
    from labkit.extras.models.layer_inputs import layer_inputs
    from labkit.extras.models.survey import survey
    from labkit.extras.models.tune import tune
    from labkit.extras.virtual.start import emulate
    from labkit.files.loading import load
    from labkit.jupyter.entry import explore, sweep
    from labkit.jupyter.report import report
    from labkit.jupyter.results import open_result
    from labkit.quant.prepare import prepare
    from labkit.quant.quantizer import Quantizer

__version__ = "0.1.0"
__all__ = [
    "ContractError",
    "LabError",
    "LabWarning",
    "Quantizer",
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
    "export",
    "layer_inputs",
    "load",
    "open_checkpoint",
    "open_result",
    "prepare",
    "report",
    "survey",
    "sweep",
    "tools",
    "tune",
]

_HOMES = {
    "Quantizer": "quant.quantizer",
    "audit": "extras.checkpoints.audit",
    "backend": "ascend.backends",
    "capture": "extras.models.capture",
    "compare": "extras.kernels.diagnosis.compare",
    "example_checkpoint": "extras.checkpoints.example",
    "diagnose": "extras.kernels.diagnosis.diagnose",
    "doctor": "ascend.doctor",
    "emulate": "extras.virtual.start",
    "evaluate": "extras.models.evaluation.evaluate",
    "explore": "jupyter.entry",
    "export": "extras.models.export",
    "layer_inputs": "extras.models.layer_inputs",
    "load": "files.loading",
    "open_checkpoint": "extras.checkpoints.reader",
    "open_result": "jupyter.results",
    "prepare": "quant.prepare",
    "report": "jupyter.report",
    "survey": "extras.models.survey",
    "sweep": "jupyter.entry",
    "tools": "extras.models.exporter.tools",
    "tune": "extras.models.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    home = _HOMES[name]
    if home.startswith("extras.") and home.split(".")[1] not in modules_in("extras"):
        raise AttributeError(f"labkit.{name} needs labkit/extras/. Install all of labkit again.")
    return getattr(importlib.import_module(f"labkit.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
