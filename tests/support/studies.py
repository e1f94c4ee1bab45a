"""Open any study on small inputs, with stand-ins for the tools that a test machine lacks."""

import math
from types import SimpleNamespace

import torch

import labkit
from labkit.explorer.context import Context
from labkit.explorer.sweeps import usual_values
from labkit.explorer.view import View
from labkit.extras.kernels.simulation import Simulation, Task
from labkit.studies import study_named
from tests.support.needs import ROOT
from tests.support.planted import shared_comparison

STORED = ROOT / "tests" / "stored"


def view(name, over=None, **values):
    found = View(study_named(name), **values)
    found.sweep(over)
    return found


def small_layer():
    """x has an outlier channel, and is off centre so that a zero point matters."""
    random = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 512, generator=random) for rows in (16, 64))
    x[:, 7] = 20 + 3 * x[:, 7]
    return {"x": x.bfloat16(), "weight": (weight / 16).bfloat16()}


def inputs_of(name, folder, monkeypatch):
    """Return what the study needs in order to open, if anything."""
    if name == "checkpoint":
        return {"folder": labkit.example_checkpoint(folder)}
    if name in ("evaluation", "suspect"):
        return {"evaluation": shared_comparison()}
    if name == "profile":
        (folder / "times.csv").write_text("Type,Duration(us)\nMatMul,30\nAdd,10\nCast,1\n")
        return {"path": folder / "times.csv"}
    if name == "simulation":
        monkeypatch.setattr("labkit.extras.kernels.studies.simulation.missing_tool", lambda: None)
        monkeypatch.setattr("labkit.extras.kernels.studies.simulation.simulate", _simulate)
    if name == "timing":
        device = SimpleNamespace(measured=True, label="a stand-in", time_us=float)
        monkeypatch.setattr(Context, "backend", lambda *_: device)
        monkeypatch.setattr("labkit.studies.timing._work", lambda _, m, k, n: [k * n, k, k + n + m])
    x = torch.arange(64).reshape(2, 32).half()
    return {
        "audit": {"audit": STORED / "audit-v1.json"},
        "survey": {"survey": STORED / "survey-v3.json"},
        "tune": {"tuning": STORED / "tuning-v1.json"},
        "compare": {"observed": x + 1, "golden": x},
        "diagnose": {"operator": "npu_dynamic_quant", "input": x, "observed": x.char()},
    }.get(name, {})


def values_of(found, setting):
    """Return the values that the Sweep form offers for a setting."""
    field = found.study.describe_setting(setting)
    return found.menus.get(setting) or usual_values(field)


def _simulate(call):
    """Time falls with the tiles' volume, and the real check refuses tiles that do not fit."""
    call.check(labkit.backend("A2").chip)
    time_us = call.a.numel() / math.prod(inner for inner, _ in call.tiles)
    return Simulation(time_us, [Task("AIC_0", 0, time_us)])
