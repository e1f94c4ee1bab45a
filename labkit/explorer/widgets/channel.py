"""The line from an explorer in the kernel to its page."""

from typing import Any

import ipywidgets
import traitlets


class Channel(ipywidgets.Widget):
    """What the kernel tells the page about one explorer.

    It is a plain widget with no view. anywidget only loads the page's script: its own messages are
    dropped for good in a browser that takes over 2 s to load it. Other tools may save a widget's
    traits, so what could name a folder goes as a message.
    """

    picture = traitlets.Bytes().tag(sync=True)  # the last good figure, as a PNG
    state = traitlets.Dict().tag(sync=True)
    private: dict[str, Any] | None = None  # as last sent
    _percent: int | None = None

    def show(self, picture: bytes, state: dict[str, Any], private: dict[str, Any]) -> None:
        """Send whatever has changed."""
        with self.hold_sync():
            self.picture, self.state = picture, state
        if private != self.private:
            self.send({"private": private})
        if self._percent is not None:
            self.send({"percent": None})
        self.private, self._percent = private, None

    def show_progress(self, share: float) -> None:
        """Send the share that is done, when it reaches another percent."""
        percent = round(100 * share)
        if percent != self._percent:
            self._percent = percent
            self.send({"percent": percent})

    def end(self, reason: str) -> None:
        """Close. The page keeps the last figure, and shows the reason above it."""
        self.send({"ended": reason})
        self.close()
        self.picture, self.state, self.private = b"", {}, None
