"""Says whether the exporter is set up, or sets it up."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.errors import LabError
from labkit.extras.models.exporter import environment


@dataclass(frozen=True, repr=False)
class Tools:
    """The state of the exporter's environment."""

    installed: bool
    folder: Path
    size_bytes: int  # of all that is there: packages, logs and kept models
    recipes: tuple[str, ...]

    def __repr__(self) -> str:
        if not self.installed:
            return "msModelSlim is not set up. Run `labkit tools install msmodelslim`."
        return (
            f"msModelSlim {environment.VERSION} is set up in {self.folder}, which holds "
            f"{self.size_bytes / 1e6:,.0f} MB and may be deleted.\n"
            f"It ships {len(self.recipes)} recipes: {', '.join(self.recipes)}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the state, for JSON."""
        version = environment.VERSION if self.installed else None
        return {"msmodelslim": vars(self) | {"folder": str(self.folder), "version": version}}


def tools(install: str | None = None) -> Tools:
    """Say whether the exporter is set up. With install="msmodelslim", set it up first if not."""
    if install not in (None, "msmodelslim"):
        raise LabError(f"There is no tool {install!r}. The only one is msmodelslim.")
    if install:
        environment.install()
    folder = environment.tools_folder()
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return Tools(environment.is_installed(), folder, size, tuple(environment.shipped_recipes()))
