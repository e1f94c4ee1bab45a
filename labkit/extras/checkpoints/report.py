"""What an audit found, what it checked, and what it could not; and how that is stored."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from jinja2 import Template
from pydantic import BaseModel, model_validator

from labkit.extras.checkpoints.census import LayerCount
from labkit.files.documents import read_stored, stamp
from labkit.files.places import find_place, place_of
from labkit.jupyter.results import Explorable

VERSION = 1
Severity = Literal["error", "warning", "note"]
# What an error does to the server: it stops the load, an operator's call, or nothing at all.
Effect = Literal["load", "call", "numbers"]
_EFFECTS = {
    "load": "The server cannot load it.",
    "call": "The server loads it, but an operator refuses to run it.",
    "numbers": "The server loads it, and computes wrong numbers.",
}
_BRIEFLY = {"load": "fails to load", "call": "fails to run", "numbers": "wrong numbers"}
# Each finding's label, from the worst.
SEVERITIES = (*(f"error ({words})" for words in _BRIEFLY.values()), "warning", "note")
_COLOURS = {"error": "#d03b3b", "warning": "#b07400", "note": "inherit"}
# A place hides all names but the last, so it leads to this name inside the export. A real file may
# be a link to another folder, as in the Hugging Face cache.
_INSIDE = "export"
_NAMED = 5  # layers on the line of a fault that they share
# The classes keep Jupyter from reading a name with dollar signs as mathematics.
_HTML = """\
{% set cell = "text-align: left; vertical-align: top" -%}
<div class="tex2jax_ignore mathjax_ignore">
<p><b>{{ verdict }}</b></p>
{% if faults %}<table style="table-layout: auto">
  <tr>{% for title in ("Severity", "Count", "Layers", "Cause and fix") %}
    <th style="{{ cell }}">{{ title }}</th>{% endfor %}
  </tr>
  {% for first, count, layers in faults %}<tr>
    <td style="{{ cell }}"><b style="color: {{ colours[first.severity] }}">
      {{- first.label }}</b></td>
    <td style="{{ cell }}">{{ "{:,}".format(count) }}</td>
    <td style="{{ cell }}"><code>{{ layers }}</code></td>
    <td style="{{ cell }}">{{ first.message }}</td>
  </tr>{% endfor %}
</table>{% endif %}
{% for title, phrases in ending %}<p><b>{{ title }}</b></p>
<ul>{% for phrase in phrases %}<li>{{ phrase }}</li>{% endfor %}</ul>{% endfor %}
</div>"""


@dataclass(frozen=True)
class Finding:
    """One thing that the audit has to say about a layer."""

    severity: Severity
    layer: str  # or the file, for a finding about a whole file
    message: str  # the cause, then the fix
    # Names a fault whose message differs from layer to layer, so that it can be shown once.
    fault: str | None = field(default=None, compare=False)
    effect: Effect | None = None  # every error in a report has one
    opens: bool = field(default=False, compare=False)  # the checkpoint study can run the layer

    @property
    def label(self) -> str:
        """Return the severity, and an error's effect in words."""
        return f"{self.severity} ({_BRIEFLY[self.effect]})" if self.effect else self.severity

    def __repr__(self) -> str:
        return f"{self.label}: {self.layer}: {self.message}"


def with_effect(effect: Effect, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Give this effect to each error that names none."""
    for finding in findings:
        is_open = finding.severity == "error" and finding.effect is None
        yield replace(finding, effect=effect) if is_open else finding


@dataclass
class Coverage:
    """Phrases for the end of the report, which each check adds to."""

    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Subject:
    """What was audited, and for which server."""

    tp: int
    ep: bool
    chip: str | None = None  # it and the dtype are unknown if the config could not be read
    dtype: str | None = None
    model_type: str = ""
    layers: tuple[LayerCount, ...] = ()


class AuditReport(list[Finding], Explorable):
    """A finding for each layer, errors first. It shows a shared fault once, with a count."""

    kind: ClassVar[str] = "audit"

    def __init__(
        self,
        findings: Iterable[Finding],
        coverage: Coverage,
        subject: Subject,
        folder: Path,
        bytes_per_card: int | None = None,
    ) -> None:
        order = get_args(Severity)
        super().__init__(sorted(findings, key=lambda finding: order.index(finding.severity)))
        self.checked, self.not_checked = coverage.checked, coverage.not_checked
        self.subject, self.folder, self.bytes_per_card = subject, folder.resolve(), bytes_per_card

    @property
    def errors(self) -> list[Finding]:
        """Return the findings that would stop or mislead a server."""
        return [finding for finding in self if finding.severity == "error"]

    @property
    def effect(self) -> Effect | None:
        """Return the effect of the errors that a server would meet first, if there are any."""
        found = {finding.effect for finding in self}
        return next((effect for effect in get_args(Effect) if effect in found), None)

    @property
    def loads(self) -> bool:
        """Say whether the server would load the export, rightly or not."""
        return self.effect != "load"

    @property
    def faults(self) -> list[list[Finding]]:
        """Return the findings in groups, each of which shares a cause and a fix."""
        groups: dict[tuple[str, str], list[Finding]] = {}
        for finding in self:
            key = finding.label, finding.fault or finding.message
            groups.setdefault(key, []).append(finding)
        return list(groups.values())

    def to_dict(self, folder: Path = Path(), inputs: bool = False) -> dict[str, Any]:
        """Return the JSON object for a file in `folder`. It holds no text of the user's."""
        return stamp("audit", VERSION) | {
            "findings": [dict(vars(finding)) for finding in self],
            "loads": self.loads,
            "bytes_per_card": self.bytes_per_card,
            "checked": self.checked,
            "not_checked": self.not_checked,
            "source": place_of(self.folder / _INSIDE, folder),
            "subject": asdict(self.subject),
        }

    def __repr__(self) -> str:
        lines = [f"{each[0].label}: {layers_text(each)}: {each[0].message}" for each in self.faults]
        lines.append(self.verdict)
        for title, phrases in self._ending():
            lines += [f"{title}:", *(f"  - {phrase}" for phrase in phrases)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        faults = [(fault[0], len(fault), layers_text(fault)) for fault in self.faults]
        return Template(_HTML, autoescape=True).render(
            verdict=self.verdict, faults=faults, ending=self._ending(), colours=_COLOURS
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    @property
    def verdict(self) -> str:
        """Count the findings, and say what the server would do."""
        errors = len(self.errors)
        others = len(self) - errors
        sentences = [f"{errors:,} error(s), {others:,} other finding(s) in what was checked."]
        if self.effect:
            sentences.append(_EFFECTS[self.effect])
        if (size := self.bytes_per_card) is not None:
            amount = f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
            sentences.append(f"Weights on each card: {amount} ({size:,} bytes).")
        return " ".join(sentences)

    def _ending(self) -> list[tuple[str, list[str]]]:
        return [("Checked", self.checked), ("Not checked", self.not_checked)]


class _Stored(BaseModel):
    findings: list[Finding]
    bytes_per_card: int | None
    checked: list[str]
    not_checked: list[str]
    source: str
    subject: Subject

    @model_validator(mode="after")
    def _errors_have_effects(self) -> "_Stored":
        if any(finding.label not in SEVERITIES for finding in self.findings):
            raise ValueError("each error must have an effect, and no other finding may")
        return self


def as_audit(source: AuditReport | Path | dict[str, Any], folder: Path = Path()) -> AuditReport:
    """Return an audit, from that, its file, or a JSON object whose places start at `folder`."""
    if isinstance(source, AuditReport):
        return source
    stored = read_stored(source, _Stored, "audit", VERSION)
    inside = find_place(stored.source, source.parent if isinstance(source, Path) else folder)
    coverage = Coverage(stored.checked, stored.not_checked)
    return AuditReport(
        stored.findings, coverage, stored.subject, inside.parent, stored.bytes_per_card
    )


def layers_text(findings: list[Finding], most: int = _NAMED) -> str:
    """Name the first few layers of some findings, and count the rest."""
    layers = list(dict.fromkeys(finding.layer for finding in findings))
    rest = f" and {len(layers) - most:,} more" if len(layers) > most else ""
    return ", ".join(layers[:most]) + rest
