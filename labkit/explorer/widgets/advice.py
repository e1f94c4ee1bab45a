"""Try a view's remedies in the background, so that no control waits for them."""

import copy
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from typing import Any

import torch

from labkit.explorer.result import db_text
from labkit.explorer.study import Remedy
from labkit.explorer.view import View

_WORKER = ThreadPoolExecutor(1, "labkit-advice")


class Advice:
    """The remedies for one state of a view. Each change of the view needs a new one."""

    def __init__(self, *, on_request: bool) -> None:
        # A trial sets the process's default dtype to float32, which a running cell would notice.
        self._on_request = on_request or torch.get_default_dtype() != torch.float32
        self._cancelled = Event()
        self._trial: Future[list[Remedy]] | None = None

    def start(self, view: View, on_done: Callable[[], None]) -> None:
        """Begin the trial, once. `on_done` is called from its thread, unless it is cancelled."""
        if self._trial is None:
            still = copy.copy(view)
            # This context reads the view's cache, and never writes it under a slider's feet.
            context = view.context.for_whole()
            still.context = replace(context, whole=False, progress=self._stop_if_cancelled)
            self._trial = _WORKER.submit(still.remedies)
            self._trial.add_done_callback(lambda _: None if self._cancelled.is_set() else on_done())

    def cancel(self) -> None:
        """Stop the trial at its next report of progress."""
        self._cancelled.set()
        if self._trial:
            self._trial.cancel()

    @property
    def failure(self) -> BaseException | None:
        return self._trial.exception() if self._trial and self._trial.done() else None

    @property
    def remedies(self) -> list[Remedy]:
        is_ready = self._trial and self._trial.done() and not self.failure
        return self._trial.result() if self._trial and is_ready else []

    def describe(self) -> dict[str, Any]:
        """Describe the trial's stage and its remedies for the page."""
        if self._trial is None:
            stage = "on request" if self._on_request else "wanted"
        elif not self._trial.done():
            stage = "working"
        else:
            stage = "failed" if self.failure else "ready"
        remedies = [
            {"label": remedy.label, "gain": _gain_text(remedy.gain_db)} for remedy in self.remedies
        ]
        return {"stage": stage, "remedies": remedies}

    def _stop_if_cancelled(self, share: float) -> None:
        if self._cancelled.is_set():
            raise CancelledError


def _gain_text(gain_db: float) -> str:
    text = db_text(gain_db)
    return f"+{text}" if text[0].isdigit() else text
