"""Runs the real msModelSlim, unedited, with the packages that each of its adapters pins."""

from labkit.extras.models.exporter.environment import install, is_installed, shipped_recipes
from labkit.extras.models.exporter.running import Run, run_exporter
from labkit.extras.models.exporter.staging import model_folder

__all__ = ["Run", "install", "is_installed", "model_folder", "run_exporter", "shipped_recipes"]
