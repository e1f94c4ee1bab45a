"""An explorer's page without a browser: it sends the script's requests, and reads the answers."""

import io
from collections import namedtuple

import numpy as np

Spot = namedtuple("Spot", "panel label values opens place")


class Page:
    def __init__(self, explorer):
        self.session = getattr(explorer, "_session", explorer)
        self.channel = self.session.channel
        self.messages = messages = []
        self.channel.send = lambda *message: messages.append(message)

    @property
    def state(self):
        return self.channel.state

    @property
    def errors(self):
        return {error["place"]: error["text"] for error in self.channel.private["errors"]}

    @property
    def controls(self):
        return {control["name"]: control for control in self.state["controls"]}

    @property
    def holds(self):
        return {slot["name"]: slot["holds"] for slot in self.state["slots"]}

    @property
    def percents(self):
        sent = (message[0].get("percent") for message in self.messages)
        return [percent for percent in sent if percent is not None]

    def fields(self, slot):
        return self.channel.private["slots"][slot]["fields"]

    def ask(self, action, place="tools", buffers=(), **values):
        request = {"action": action, "place": place, "asker": 1, **values}
        self.channel._handle_custom_msg(request, list(buffers))

    def move(self, name, value):
        self.ask("move", f"control:{name}", name=name, value=value)

    def press(self, action, slot, **values):
        self.ask(action, f"slot:{slot}", slot=slot, **values)

    def load(self, slot, **typed):
        self.press("load", slot, fields={key: str(value) for key, value in typed.items()})

    def upload(self, slot, file, data, **typed):
        if isinstance(data, np.ndarray):
            np.save(stream := io.BytesIO(), data)
            data = stream.getvalue()
        if typed:
            self.load(slot, **typed)
        for start, piece in ((0, data[:4]), (4, data[4:])):
            self.press("upload", slot, file=file, size=len(data), start=start, buffers=[piece])

    def spots(self):
        """Return each spot in view: its panel, the lines of its read-out, and whether it opens."""
        self.ask("spots", "spots")
        assert "spots" not in self.errors, self.errors
        answer, buffers = [message for message in self.messages if "spots" in message[0]][-1]

        def read(column):
            if isinstance(column, list):
                return column
            return np.frombuffer(buffers[column["buffer"]], column["type"]).tolist()

        found = []
        for number, mark in enumerate(answer["spots"]):
            named = enumerate(mark["lines"])  # a line without a name goes by its place
            lines = {line["name"] or at: read(line["values"]) for at, line in named}
            for index, use in enumerate(read(mark["uses"])):
                values = {name: column[index] for name, column in lines.items()}
                place = {"picture": answer["picture"], "mark": number, "spot": index}
                if use:
                    found.append(Spot(mark["panel"], mark["label"], values, use == 2, place))
        return found

    def click(self, *values, panel=""):
        """Open the first spot that has all these values in its read-out, in a panel so titled."""
        spots = (spot for spot in self.spots() if spot.opens and panel in spot.panel)
        spot = next(spot for spot in spots if set(values) <= set(spot.values.values()))
        self.ask("open", "figure", **spot.place)

    def back(self):
        self.ask("back", "figure")

    def download(self, kind, inputs=False):
        """Return the files by name."""
        self.messages.clear()
        self.ask("download", "downloads", kind=kind, inputs=inputs)
        assert "downloads" not in self.errors, self.errors
        ((answer, contents),) = (message for message in self.messages if "files" in message[0])
        return dict(zip(answer["files"], contents, strict=True))

    def download_one(self, kind):
        (content,) = self.download(kind).values()
        return content
