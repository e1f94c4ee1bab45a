"""An open explorer in the kernel: what each action does to its view, and what the page shows.

It draws as each request arrives. The page merges the moves of a drag, and drawing later would
leave a stale picture in a notebook that is run without a browser.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from labkit.errors import LabError
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.drawing.pointing import describe_spots, opening_at
from labkit.explorer.drawing.spots import Opening
from labkit.explorer.drawing.style import DRAWING, styled
from labkit.explorer.exports import KINDS, download_name, files_of
from labkit.explorer.inputs import Given
from labkit.explorer.layout import on_screen, screen_count
from labkit.explorer.records import VERSION, Record, StoredRecord, functions_of, record_of
from labkit.explorer.sheet import Sheet
from labkit.explorer.study import IncompleteError, Preset, Study, UnmetError
from labkit.explorer.view import View
from labkit.explorer.widgets.advice import Advice
from labkit.explorer.widgets.channel import Channel
from labkit.explorer.widgets.controls import (
    Slot,
    change_case,
    describe_controls,
    describe_sweep,
    read_layout,
)
from labkit.files.documents import read_stored
from labkit.torch_defaults import standard_defaults

OpenView = Callable[[str, dict[str, Any]], View]
_PREVIEW = "This is a preview. Exports use the whole data."
_LAST_GOOD = "This is the last good figure. A later change had failed or was not yet drawn."
_UNDER = "under"  # in a saved view of another study than the cell's: the cell's study
_RUN = "Run the cell for the sliders."


class SavedView:
    """The view that a notebook saves with a cell, and offers back when that cell is run again."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        # A view and its pin may need two uploads in one slot, which come one after the other.
        self._found: list[Given] = []

    def open(self, study: Study, views: Iterable[View]) -> View:
        """Open it with the inputs that these views hold or that files hold, or name the missing."""
        sides = [side for view in views for side in (view, view.pinned) if side]
        at_hand = [given for side in sides for given in side.context.inputs.values()]
        stored = {key: value for key, value in self.record.items() if key != _UNDER}
        document = read_stored(stored, StoredRecord, "record", VERSION, "The saved view")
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
        return Record(record.path, document, self._found, functions_of(sides)).open(study, {})


@dataclass(frozen=True)
class _Level:
    """A view that a click has left, with all that Back needs to show it as it was."""

    view: View
    slots: dict[str, Slot]
    screen: int
    whole: bool
    preset: Preset | None


class Session:
    """A request names an action, and the place on the page where its error belongs.

    A place is "control:NAME", "slot:NAME", or a part such as "sweep" or "figure".
    """

    def __init__(self, view: View, open_view: OpenView) -> None:
        with suppress(UnmetError):
            if not view.waits_for_run:
                view.sheet()  # bad input raises before any widget is made
        self.view, self._open_view = view, open_view
        self.sheet: Sheet | None = None  # None while the picture is not of the view
        self._above: list[_Level] = []  # the levels on the way down to the view
        self._left: list[Given] = []  # the inputs of levels that Back left, for their lines of code
        self._whole = False  # whether the whole data was asked for
        self._drawings = 0  # how many there have been, which tells a picture's spots from old ones
        self._canvas, self._picture, self._status = Canvas(), b"", ""
        self._place = "figure"  # of the request at hand
        self._screen = 0  # which of a tall sheet's screens is shown
        self._failure: tuple[str, str] | None = None  # where to say why there is no sheet, and why
        self._errors: dict[str, str] = {}  # by place, each until it is dismissed or put right
        self._slots: dict[str, Slot] = {}
        self._preset: Preset | None = None
        self._advice: Advice | None = None
        self._offer: SavedView | None = None
        self._home: dict[str, Any] = {}  # its cell, and its place among that cell's explorers
        self._opening_record = record_of(view, Path.cwd())
        self._drawn_code, self._drawn_record = view.saved_code, self._opening_record
        self.channel = Channel()
        try:
            self.channel.on_msg(self._answer)
            view.context = replace(view.context, progress=self.channel.show_progress)
            self._opening = copy.copy(view)
            with self.working():
                self._draw()
        except BaseException:
            self.end("")
            raise

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the lock, and afterwards tell the page how things stand."""
        with DRAWING:
            try:
                yield
            finally:
                self._publish()
                self._place = "figure"

    def settle_in(self, cell: str, place: int, saved: Any) -> None:
        """Say where the notebook saves this view, and offer the one that was saved there."""
        with self.working():
            self._home = {"cell": cell, "place": place}
            top = saved.get(_UNDER, saved.get("study")) if isinstance(saved, dict) else None
            is_ours = top == self.view.study.name
            if is_ours and saved != self._opening_record:
                self._offer = SavedView(saved)

    def end(self, reason: str) -> None:
        """Free the uploads and the channel. The page shows the reason."""
        with DRAWING:
            self._forget_advice()
            self._rise_to(0)
            for slot in self._slots.values():
                slot.close()
            self.channel.on_msg(self._answer, remove=True)
            self.channel.end(reason)

    def set(self, values: Mapping[str, Any]) -> None:
        """Change settings or inputs, and draw."""
        self.view.update(**values)
        for name in values:
            self._dismiss(f"slot:{name}")
        self._draw()

    def reset(self) -> None:
        """Go back to the view that it opened with."""
        self._rise_to(0)
        self._start_afresh(copy.copy(self._opening))

    def pin(self) -> None:
        """Pin the present view, or let the pinned one go."""
        if self.view.pinned:
            self.view.pinned = None
        elif self.sheet:
            self.view.pin()
        self._draw()

    def _answer(self, _: Any, request: dict[str, Any], buffers: list[Any]) -> None:
        """Report any error on the page, as one that is raised here goes to a log nobody reads."""
        with self.working():
            self._place = request["place"]
            if request["action"] not in ("greet", "dismiss"):
                self._errors.pop(self._place, None)
            try:
                self._act(request, buffers)
            except (Exception, KeyboardInterrupt) as error:
                if self._failure != (self._place, _error_text(error)):
                    self._errors[self._place] = _error_text(error)

    def _act(self, request: dict[str, Any], buffers: list[Any]) -> None:
        match request:
            case {"action": "greet"}:
                self.channel.private = None  # a new page has not seen it
            case {"action": "move", "name": name, "value": value}:
                self._move(name, value)
            case {"action": "spots"} if self._is_current:
                with styled():
                    marks, numbers = describe_spots(self._canvas.panels)
                self.channel.send({"spots": marks, "picture": self._drawings}, numbers)
            case {"action": "open", "picture": self._drawings, "mark": mark, "spot": spot}:
                opening, of_pinned = opening_at(self._canvas.panels, mark, spot)
                self._open(opening, self.view.pinned if of_pinned else None)
            case {"action": "open", "name": name} if self.sheet:
                self._open(self.sheet.openings[name])
            case {"action": "back"} if self._above:
                self._go_back()
            case {"action": "run"}:
                self._draw(run=True)
            case {"action": "compute all"}:
                self._draw(whole=True, run=True)
            case {"action": "more panels"}:
                self._screen += 1
                self._draw(whole=bool(self.sheet) and self._whole)
            case {"action": "pin"}:
                self.pin()
            case {"action": "reset"}:
                self.reset()
            case {"action": "preset", "name": name}:
                self._try_preset(name)
            case {"action": "sweep", "over": over}:
                self.view.sweep(
                    over, self.view.cases, request.get("seeds"), request.get("y") or None
                )
                self._draw()
            case {"action": "add case" | "remove case" as action, "name": name}:
                change_case(self.view, name, add=action == "add case")
                self._draw()
            case {"action": "advise"} if self._advice:
                self._advice.start(self.view, self._show_advice)
            case {"action": "remedy", "label": label} if self._advice:
                for remedy in self._advice.remedies:
                    if remedy.label == label:
                        self.set(remedy.changes)
            case {"action": "download", "kind": kind, "inputs": inputs, "asker": asker}:
                layout = read_layout(**request.get("layout", {}))
                path = Path(download_name(self.view, kind, layout))
                files = files_of(self.view, kind, path, inputs, layout)
                self.channel.send({"asker": asker, "files": list(files)}, list(files.values()))
            case {"action": "restore"} if self._offer:
                self._restore(self._offer)
            case {"action": "dismiss", "place": place}:
                self._dismiss(place)
            case {"action": "forget saved"}:
                self._offer = None
            case {"slot": name}:
                self._fill(self._slots[name], request, buffers)

    def _move(self, name: str, value: Any) -> None:
        self.view.update(**{name: value})
        if self._is_slow and not self.view.waits_for_run:
            self._go_stale("Press Run to use these settings.")
        else:
            self._draw()
            if self.sheet and name in self.sheet.openings:
                self._open(self.sheet.openings[name])

    def _open(self, opening: Opening, side: View | None = None) -> None:
        above, view = side or self.view, self._open_view(opening.study, {})
        view.context = replace(view.context, progress=self.channel.show_progress)
        if opening.inherits:
            study = view.study
            known = {*study.settings.model_fields, *study.tensors, *study.paths}
            held = dict(above.settings) | above.context.inputs
            view.update(**{name: value for name, value in held.items() if name in known})
        with standard_defaults():
            view.update(**(opening.values() if callable(opening.values) else opening.values))
        self._go_down(view)

    def _go_down(self, view: View) -> None:
        """Show a view in place of this one. If it cannot be drawn, stay here and raise why."""
        self._above.append(_Level(self.view, self._slots, self._screen, self._whole, self._preset))
        self._errors.clear()
        self._slots, self._screen, self._picture, self._left = {}, 0, b"", []
        try:
            self._start_afresh(view)
        finally:
            if failure := self._failure:
                self._go_back()
        if failure:
            raise LabError(failure[1])

    def _go_back(self) -> None:
        level = self._above[-1]
        self._rise_to(len(self._above) - 1)
        self._draw(whole=level.whole)
        self._preset = level.preset

    def _rise_to(self, depth: int) -> None:
        """Leave levels until `depth` are above the view, without drawing."""
        while len(self._above) > depth:
            self._errors.clear()
            for slot in self._slots.values():
                slot.close()
            self._left += self.view.context.inputs.values()
            level = self._above.pop()
            self.view, self._slots, self._screen = level.view, level.slots, level.screen
            self._picture = b""

    def _try_preset(self, name: str) -> None:
        preset = next(preset for preset in self.view.study.presets if preset.name == name)
        self.view.apply(preset)
        self._start_afresh(self.view)
        self._preset = preset

    def _restore(self, offer: SavedView) -> None:
        study = self._open_view(offer.record["study"], {}).study
        view = offer.open(study, [self.view, self._opening])
        view.context = replace(view.context, progress=self.channel.show_progress)
        self._offer = None
        if study is self.view.study:
            self._start_afresh(view)
        elif study is self._opening.study:
            self._rise_to(0)
            self._start_afresh(view)
        else:
            self._go_down(view)

    def _start_afresh(self, view: View) -> None:
        self.view = view
        for place in list(self._errors):
            self._dismiss(place)
        self._draw()

    def _fill(self, slot: Slot, request: dict[str, Any], buffers: list[Any]) -> None:
        given = None
        match request:
            case {"action": "load", "fields": fields}:
                given = slot.load(fields)
            case {"action": "upload", "file": file, "size": size, "start": start}:
                if upload := slot.receive(file, size, start, b"".join(buffers)):
                    given = slot.load({}, upload)
            case {"action": "unreadable", "file": file}:
                raise LabError(f"The browser could not read {file}. Choose it again.")
            case {"action": "transpose"}:
                given = slot.transposed()
            case {"action": "clear"}:
                slot.follow(None, put_back=True)
                self.set({slot.name: None})
        if given:
            self.set({slot.name: given})

    def _dismiss(self, place: str) -> None:
        kind, _, name = place.partition(":")
        if self._errors.pop(place, None) and kind == "slot":
            self._slots[name].follow(self.view.context.inputs.get(name), put_back=True)

    @property
    def _is_slow(self) -> bool:
        return self.view.study.slow or bool(self.view.over) or self.view.cost is not None

    @property
    def _is_current(self) -> bool:
        """Whether the picture is of all that the page shows, which a failed file is not."""
        return bool(self.sheet) and not any(place.startswith("slot:") for place in self._errors)

    def _draw(self, *, whole: bool = False, run: bool = False) -> None:
        """Draw the view, or say why that cannot be done. Only an interrupt is raised."""
        self._go_stale("")
        try:
            if self.view.waits_for_run and not run:
                raise IncompleteError(f"{self.view.cost} Press Run to start it.")
            sheet = self.view.sheet(whole=whole)
            self._screen %= screen_count(sheet)
            self._picture = self._canvas.render(on_screen(sheet, self._screen))
        except IncompleteError as error:
            self._status = str(error)
        except (Exception, KeyboardInterrupt) as error:
            self._failure = self._place, _error_text(error)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            self.sheet, self._status = sheet, _PREVIEW if sheet.preview else ""
            self._drawn_code, self._whole = self.view.saved_code, whole
            self._drawn_record = record_of(self.view, Path.cwd())
            if self.view.study is not self._opening.study:
                self._drawn_record[_UNDER] = self._opening.study.name
            if self.view.study.remedies and not self.view.over:
                is_large = bool(sheet.preview) or whole
                self._advice = Advice(on_request=is_large or self._is_slow)

    def _go_stale(self, status: str) -> None:
        self.sheet, self._status, self._failure, self._preset = None, status, None, None
        self._drawings += 1
        self._forget_advice()

    def _forget_advice(self) -> None:
        if self._advice:
            self._advice.cancel()
        self._advice = None

    def _show_advice(self) -> None:
        with DRAWING:
            if self._advice:
                if self._advice.failure:
                    self._errors["advice"] = _error_text(self._advice.failure)
                self._publish()

    def _publish(self) -> None:
        view, hints = self.view, self._slot_hints()
        for name in hints:
            slot = self._slots.setdefault(name, Slot(name, name in view.study.tensors))
            slot.follow(view.context.inputs.get(name))
        errors: list[dict[str, Any]] = [
            {"place": place, "text": text} for place, text in self._errors.items()
        ]
        if self._failure:
            errors.append({"place": self._failure[0], "text": self._failure[1], "lasting": True})
        private = {
            "code": view.code if view.code != view.saved_code else "",
            "errors": errors,
            "listings": [asdict(each) for each in self.sheet.listings] if self.sheet else [],
            "slots": {name: self._slots[name].describe_privately() for name in hints},
        }
        self.channel.show(self._picture, self._describe(hints), private)

    def _slot_hints(self) -> dict[str, str]:
        study = self.view.study
        if study.slots:
            return study.slots(self.view.context, self.view.settings)
        return dict.fromkeys((*study.paths, *study.tensors), "")

    def _describe(self, hints: dict[str, str]) -> dict[str, Any]:
        view, study = self.view, self.view.study
        sheet = self.sheet if self._is_current else None
        presets = study.presets if study.suits_presets(view.context) else ()
        screens = screen_count(sheet) if sheet else 1
        table = sheet.overview if sheet and view.over else {}
        return {
            "form": bool(study.slots),
            "current": bool(sheet),
            "title": sheet.title if sheet else "",
            "status": self._status,
            "notes": sheet.summary.partition("\n")[2] if sheet else "",  # not in the picture
            "screen": f"{self._screen + 1}/{screens}" if screens > 1 else "",
            "panels": sheet.panels if sheet else [],
            "code": view.saved_code,
            "table": {name: list(map(str, column)) for name, column in table.items()},
            "presets": [
                {"name": preset.name, "claim": preset.claim, "chosen": preset is self._preset}
                for preset in presets
            ],
            "controls": describe_controls(view),
            "sweep": describe_sweep(view),
            "slots": [self._slots[name].describe(hint) for name, hint in hints.items()],
            "slow": self._is_slow,
            "preview": bool(sheet and sheet.preview),
            "pinned": bool(view.pinned),
            "downloads": [*KINDS, *(sheet.files if sheet else ())],
            "advice": self._advice.describe() if sheet and self._advice else None,
            "offer": bool(self._offer and self._offer.record != self._drawn_record),
            "picture": self._drawings,
            "study": study.name,
            "trail": [_trail_name(level.view) for level in self._above],
            "openings": [
                {"name": name, "value": str(getattr(view.settings, name))}
                for name in (sheet.openings if sheet else ())
            ],
            "saved": self._describe_saved(),
        }

    def _describe_saved(self) -> dict[str, Any]:
        """Describe what the notebook saves beside the picture. Errors may quote the user's data."""
        lines = [self._drawn_code, self._status]
        if not self._picture:
            lines.append("No figure was saved.")
        elif not self._is_current:
            lines[1] = _LAST_GOOD
        elif self.sheet and screen_count(self.sheet) > 1:
            lines.append("This figure has more panels than the picture shows.")
        record = self._offer.record if self._offer else None  # it outlives a save until declined
        if self._drawn_record != self._opening_record:
            record = self._drawn_record
        return {"text": "\n".join(filter(None, [*lines, _RUN])), "view": record, **self._home}


def _trail_name(view: View) -> str:
    return f"sweep of {view.study.name}" if view.over else view.study.name


def _error_text(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    return str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
