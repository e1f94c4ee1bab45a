"""What an audit found, what it checked, and what it could not."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from jinja2 import Template

Severity = Literal["error", "warning", "note"]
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
      {{- first.severity }}</b></td>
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

    def __repr__(self) -> str:
        return f"{self.severity}: {self.layer}: {self.message}"


@dataclass
class Coverage:
    """Phrases for the end of the report, which each check adds to."""

    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


class AuditReport(list[Finding]):
    """A finding for each layer, errors first. It shows a shared fault once, with a count."""

    def __init__(self, findings: Iterable[Finding], coverage: Coverage) -> None:
        order = get_args(Severity)
        super().__init__(sorted(findings, key=lambda finding: order.index(finding.severity)))
        self.checked, self.not_checked = coverage.checked, coverage.not_checked

    @property
    def errors(self) -> list[Finding]:
        """Return the findings that would stop or mislead a server."""
        return [finding for finding in self if finding.severity == "error"]

    def to_dict(self) -> dict[str, Any]:
        """Return the findings and the coverage, for JSON."""
        findings = [
            {"severity": finding.severity, "layer": finding.layer, "message": finding.message}
            for finding in self
        ]
        return {"findings": findings, "checked": self.checked, "not_checked": self.not_checked}

    def __repr__(self) -> str:
        lines = []
        for first, layers in self._faults():
            lines.append(f"{first.severity}: {_named(layers)}: {first.message}")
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
            key = finding.severity, finding.fault or finding.message
            groups.setdefault(key, []).append(finding)
        return [(group[0], [each.layer for each in group]) for group in groups.values()]

    def _verdict(self) -> str:
        errors = len(self.errors)
        return f"{errors:,} error(s), {len(self) - errors:,} other finding(s) in what was checked."

    def _ending(self) -> list[tuple[str, list[str]]]:
        return [("Checked", self.checked), ("Not checked", self.not_checked)]


def _named(layers: list[str]) -> str:
    rest = f" and {len(layers) - _NAMED:,} more" if len(layers) > _NAMED else ""
    return ", ".join(layers[:_NAMED]) + rest
