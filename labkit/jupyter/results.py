"""What the results of long runs share: each can be explored, saved and opened again."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from labkit.errors import LabError
from labkit.files.documents import dump_json, existing, read_json, stamped_kind
from labkit.files.writing import SEAL, destination, write_files

if TYPE_CHECKING:
    from labkit.explorer.widgets.explorer import Explorer

# The study that shows each kind of result. It reads the kind too, so no extra is imported here.
STUDIES = {
    "survey": "survey",
    "tuning": "tune",
    "audit": "audit",
    "evaluation": "evaluation",
    "comparison": "evaluation",
}
_NOT_JSON = (".svg", ".png", ".pdf", ".html", ".csv", ".yaml", ".yml")  # which labkit writes too


class Explorable:
    """The base of a survey, a tuning, an audit, an evaluation and a comparison."""

    kind: ClassVar[str]  # as in the format of its file, "labkit-KIND"

    def to_dict(self, folder: Path = Path(), inputs: bool = False) -> dict[str, Any]:
        """Return the JSON object for a file in `folder`, with the user's texts only if `inputs`."""
        raise NotImplementedError

    @property
    def text_files(self) -> tuple[Path, ...]:
        """The files that its texts came from."""
        return ()

    def explore(self, **settings: Any) -> "Explorer":
        """Open its figure with sliders, tables and downloads. Keywords are as for `explore`."""
        from labkit.jupyter.entry import explore  # late, as commands need no widgets
        from labkit.studies import study_named

        study = study_named(STUDIES[self.kind])
        return explore(study.name, **{study.paths[0]: self, **settings})

    def save(self, path: str | os.PathLike[str], inputs: bool = True) -> list[Path]:
        """Write it as JSON, which `labkit.open_result` reads. Return the files written.

        With `inputs` it holds your texts, and is no more open to others than their files.
        """
        path = destination(path)
        if path.suffix.lower() in _NOT_JSON:
            raise LabError(
                f"save writes JSON, so {path} must end in .json. For a figure and its tables, use "
                "explore().export(...)."
            )
        if stamped_kind(path) == "record":
            raise LabError(f"{path} is the record of a figure. Choose another name.")
        document = self.to_dict(path.parent, inputs) | {"seal": SEAL}
        files = {path: dump_json(document).encode()}
        return write_files(files, like=self.text_files if inputs else ())


def open_result(path: str | os.PathLike[str]) -> Any:
    """Return the survey, tuning, audit, evaluation or comparison that a JSON file holds.

    The file is what `save` wrote, what a command printed with --json, or the .json of a figure.
    """
    from labkit.explorer.view import View
    from labkit.studies import study_named

    file = existing(path)
    document = read_json(file)
    kind = str(document.get("format")).removeprefix("labkit-")
    name = document.get("study") if kind == "record" else STUDIES.get(kind)
    if name not in STUDIES.values():
        hint = " Draw it again with `labkit run`." if kind == "record" else ""
        raise LabError(f"{file} holds none of these results: {', '.join(STUDIES)}.{hint}")
    study = study_named(str(name))
    assert study.stored is not None
    return study.stored(View(study, **{study.paths[0]: file}).context)
