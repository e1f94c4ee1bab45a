import os

import pytest
import torch
from hypothesis import settings

import labkit

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")

# The tests use the exporter only where they are told to, and never the user's own.
os.environ.setdefault("LABKIT_TOOLS", os.path.join(os.devnull, "labkit-tools"))

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers and their children share the cores, and idle OpenMP threads spin.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["model", pytest.param("device", marks=pytest.mark.npu)])
def on(request):
    """on(chip) is that chip's model, or under -m npu the device if it is of that family."""
    if request.param == "model":
        return labkit.backend
    try:
        device = labkit.backend("npu")
    except labkit.LabError:
        pytest.skip("needs an Ascend NPU")

    def choose(chip):
        if labkit.backend(chip).chip.family != device.chip.family:
            pytest.skip(f"needs a {chip} device")
        return device

    return choose


@pytest.fixture
def a2(on):
    return on("A2")
