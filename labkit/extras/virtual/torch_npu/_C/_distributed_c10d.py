"""HCCL's process group, which libraries import for its options."""

from types import SimpleNamespace
from typing import Any

from labkit.errors import NotModelledError


class ProcessGroupHCCL:
    Options = SimpleNamespace

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotModelledError("HCCL")
