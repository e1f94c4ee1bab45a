"""These tests need the virtual NPU, which a process cannot get rid of. So they have their own:

    labkit emulate -m pytest tests/extras/virtual/emulated

An emulated device proves wiring, and nothing about a chip.
"""

import sys

import pytest

import labkit
from labkit.extras.virtual.machine import machine

if not hasattr(sys.modules.get("torch_npu"), "labkit_virtual"):
    collect_ignore_glob = ["*.py"]


@pytest.fixture(autouse=True)
def fresh_machine():
    labkit.emulate("A2", devices=2)
    machine.internal_format = None


@pytest.fixture
def launched():
    """The modelled calls that reach the device."""
    calls = []
    machine.tracers.append(lambda call, outputs: calls.append(call))
    return calls


@pytest.fixture
def as_real(monkeypatch):
    """Hide the mark of the virtual device, to reach what labkit does only on hardware."""
    monkeypatch.setattr("torch_npu.labkit_virtual", False)
