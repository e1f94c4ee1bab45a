"""Runs the real msModelSlim, unedited, with the packages that each of its adapters pins."""

from labkit.extras.models.exporter.environment import is_installed, shipped_recipes
from labkit.extras.models.exporter.running import run_exporter

__all__ = ["is_installed", "run_exporter", "shipped_recipes"]
