"""What a command hands back, to be printed as text or as JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.data.documents import dump_json


@dataclass(frozen=True)
class Reply:
    text: str
    document: dict[str, Any]
    code: int = 0

    def as_json(self) -> str:
        return dump_json(self.document).rstrip()


def write_figure(study: str, out: Path | None, inputs: bool = False, **values: Any) -> list[str]:
    """Export a study if there is a path. Returns a line for each file."""
    if out is None:
        return []
    from labkit.explorer.exports.files import export
    from labkit.explorer.view import View
    from labkit.studies import study_named

    view = View(study_named(study), **values)
    return [f"Wrote {file}" for file in export(view, out, inputs)]
