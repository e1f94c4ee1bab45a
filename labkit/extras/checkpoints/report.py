"""What an audit found, what it checked, and what it could not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from jinja2 import Template

Severity = Literal["error", "warning", "note"]
# What an error does to the server: it stops the load, an operator's call, or nothing at all.
Effect = Literal["load", "call", "numbers"]
_EFFECTS = {
    "load": "The server cannot load it.",
    "call": "The server loads it, but an operator refuses to run it.",
    "numbers": "The server loads it, and computes wrong numbers.",
}
_BRIEFLY = {"load": "fails to load", "call": "fails to run", "numbers": "wrong numbers"}
_COLOURS = {"error": "#d03b3b", "warning": "#b07400", "note": "inherit"}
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


class AuditReport(list[Finding]):
    """A finding for each layer, errors first. It shows a shared fault once, with a count."""

    def __init__(
        self, findings: Iterable[Finding], coverage: Coverage, bytes_per_card: int | None = None
    ) -> None:
        order = get_args(Severity)
        super().__init__(sorted(findings, key=lambda finding: order.index(finding.severity)))
        self.checked, self.not_checked = coverage.checked, coverage.not_checked
        self.bytes_per_card = bytes_per_card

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

    def to_dict(self) -> dict[str, Any]:
        """Return the findings, the verdict and the coverage, for JSON."""
        keys = "severity", "effect", "layer", "message"
        return {
            "findings": [{key: getattr(finding, key) for key in keys} for finding in self],
            "loads": self.loads,
            "bytes_per_card": self.bytes_per_card,
            "checked": self.checked,
            "not_checked": self.not_checked,
        }

    def __repr__(self) -> str:
        lines = []
        for first, layers in self._faults():
            lines.append(f"{first.label}: {_named(layers)}: {first.message}")
        lines.append(self._verdict())
        for title, phrases in self._ending():
            lines += [f"{title}:", *(f"  - {phrase}" for phrase in phrases)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        faults = [(first, len(layers), _named(layers)) for first, layers in self._faults()]
        return Template(_HTML, autoescape=True).render(
            verdict=self._verdict(), faults=faults, ending=self._ending(), colours=_COLOURS
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _faults(self) -> list[tuple[Finding, list[str]]]:
        """Return the first finding of each fault, and the layers that have it."""
        groups: dict[tuple[str, str], list[Finding]] = {}
        for finding in self:
            key = finding.label, finding.fault or finding.message
            groups.setdefault(key, []).append(finding)
        return [(group[0], [each.layer for each in group]) for group in groups.values()]

    def _verdict(self) -> str:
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


def _named(layers: list[str]) -> str:
    rest = f" and {len(layers) - _NAMED:,} more" if len(layers) > _NAMED else ""
    return ", ".join(layers[:_NAMED]) + rest
