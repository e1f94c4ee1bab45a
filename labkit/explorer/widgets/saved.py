"""The view that a notebook saves with a cell, and offers back when that cell is run again."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from labkit.errors import LabError
from labkit.explorer.inputs import Given
from labkit.explorer.records import VERSION, Document, Record
from labkit.explorer.view import View
from labkit.files.documents import read_stored


class SavedView:
    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        # A view and its pin may need two uploads in one slot, which come one after the other.
        self._found: list[Given] = []

    def open(self, views: Iterable[View]) -> View:
        """Open it with the inputs that these views hold or that files hold, or name the missing."""
        sides = [side for view in views for side in (view, view.pinned) if side]
        at_hand = [given for side in sides for given in side.context.inputs.values()]
        document = read_stored(self.record, Document, "record", VERSION, "The saved view")
        record = Record(Path.cwd() / "notebook", document, [*self._found, *at_hand])
        entries = [*document.inputs.items(), *(document.pinned or document).inputs.items()]
        missing = []
        for name, entry in entries:
            try:
                self._found.append(record.find(name, entry))
            except LabError:
                missing.append(f"{entry.label} as {name}")
        if missing:
            raise LabError(
                f"The saved view needs {' and '.join(dict.fromkeys(missing))}, with the values "
                "that it had then. Give that under Your own files, and press Restore again."
            )
        return Record(record.path, document, self._found).open(sides[0].study, {})
