"""The graph engine's operators. None has a model."""

from typing import Any

from labkit.errors import NoSuchModelError


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"torchair's graph operator {name}")
