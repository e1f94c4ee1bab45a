"""Calls whose results on a device would settle what the vendor's source leaves open."""

import importlib
import pkgutil

import torch

from labkit.extras.kernels.probes.core import Probe


def probes() -> list[Probe]:
    """Those of every module here, for every chip; the contract decides which a chip takes."""
    found: list[Probe] = []
    for module in pkgutil.iter_modules(__path__):
        if module.name != "core":
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                found += importlib.import_module(f"{__name__}.{module.name}").probes()
    return found
