"""The compiler's settings, which change nothing where no graph is built."""

from typing import Any


class CompilerConfig:
    """Takes any setting at any depth, as in `config.debug.graph_dump.type = "pbtxt"`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, CompilerConfig())
