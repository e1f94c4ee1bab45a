"""Show an evaluation or a comparison: as a DataFrame, in a terminal, and in a notebook."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
from jinja2 import Template

from labkit.extras.models.evaluation.passages import Passage

if TYPE_CHECKING:
    from labkit.extras.models.evaluation.comparison import Comparison, Difference
    from labkit.extras.models.evaluation.result import Evaluation

_SUSPECTS, _ERRORS = 10, 3  # the most that are listed
_NO_INTERVAL = float("nan"), float("nan")
_LEGEND = (
    "Each row is a token of the text, beside what each model would have put there. "
    "A number in angle brackets is a token that ends inside a character."
)
_HELD_BACK = (
    "The passages that depart most are your text, so a cell's output, which a notebook saves, "
    "leaves them out. See them with .explore(), or print the result."
)
# The classes keep Jupyter from reading text between dollar signs as mathematics.
_HTML = """\
{% macro grid(frame) %}<table style="table-layout: auto">
<tr>{% for title in frame.columns %}<th style="text-align: left">{{ title }}</th>{% endfor %}</tr>
{% for row in frame.values %}<tr>{% for cell in row -%}
<td style="text-align: left; white-space: pre">{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>{% endmacro -%}
<div class="tex2jax_ignore mathjax_ignore">
<p><b>{{ verdict }}</b></p>
{% for caption, frame in tables %}<p>{{ caption }}</p>{{ grid(frame) }}{% endfor %}
{% for title, items in lists if items %}<p><b>{{ title }}</b></p>
<ul>{% for item in items %}<li>{{ item }}</li>{% endfor %}</ul>{% endfor %}
{% for title, found in passages if found %}<details{% if loop.first %} open{% endif %}>
<summary><b>{{ title }}</b></summary><p>{{ legend }}</p>
{% for caption, frame in found %}<p style="white-space: pre-wrap">{{ caption }}</p>
{{ grid(frame) }}{% endfor %}</details>{% endfor %}
{% if held_back %}<p>{{ held_back }}</p>{% endif %}
</div>"""

Captioned = tuple[str, pd.DataFrame]
Listed = tuple[str, list[str]]


def table_of(exports: Sequence["Evaluation"]) -> pd.DataFrame:
    """Return a row of numbers for each export, by its label. What is not known is NaN."""
    rows = {}
    for each in exports:
        low, high = each.kl_interval or _NO_INTERVAL
        rows[each.checkpoint] = {
            "kl": each.kl,
            "kl_low": low,
            "kl_high": high,
            "top1": each.top1,
            "perplexity": each.perplexity["quantized"],
            "size_bytes": each.size_bytes,
            "weight_only_share": each.weight_only_share,
            "faulty": each.faulty,
        }
    frame = pd.DataFrame.from_dict(rows, orient="index").rename_axis("export")
    return frame.astype({"kl": float, "top1": float})


def pairs_of(differences: Sequence["Difference"]) -> pd.DataFrame:
    """Return a row for each difference, which is the second export's mean less the first's."""
    columns = ["first", "second", "measure", "difference", "low", "high", "told_apart"]
    rows = [
        (d.first, d.second, d.measure, d.value, *(d.interval or _NO_INTERVAL), d.told_apart)
        for d in differences
    ]
    needed = pd.array([each.tokens_needed for each in differences], dtype="Int64")
    return pd.DataFrame(rows, columns=columns).assign(tokens_needed=needed)


def evaluation_text(found: "Evaluation", is_cell: bool = False) -> str:
    """Return one export's figures, passages, suspects, verdict and notes."""
    lines = [*_summary(found), *_passage_lines([found], None, is_cell)]
    lines += [*_list_lines(_faults(found)), found.verdict, *_list_lines([("Notes", found.notes)])]
    return "\n".join(lines)


def comparison_text(found: "Comparison", is_cell: bool = False) -> str:
    """Return each export's two worst passages and own verdict, then the tables and the choice."""
    lines = _passage_lines(found.exports, 2, is_cell)
    lines += _list_lines([_own(each, found) for each in found.exports])
    for caption, frame in captioned_tables(found):
        lines += ["", caption, _aligned(frame)]
    lines += ["", found.verdict, *_list_lines([("Notes", found.notes)])]
    return "\n".join(lines).lstrip()


def evaluation_html(found: "Evaluation") -> str:
    """Return the same as `evaluation_text`, with the verdict first."""
    tables = [(" ".join(_summary(found)), rounded_table([found]))]
    return _html(found.verdict, tables, [*_faults(found), ("Notes", found.notes)], [found])


def comparison_html(found: "Comparison") -> str:
    """Return the same as `comparison_text`, with the verdict first and with every passage."""
    lists = [*(_own(each, found) for each in found.exports), ("Notes", found.notes)]
    return _html(found.verdict, captioned_tables(found), lists, found.exports)


def _html(
    verdict: str, tables: list[Captioned], lists: list[Listed], exports: Sequence["Evaluation"]
) -> str:
    render = partial(
        Template(_HTML, autoescape=True).render, verdict=verdict, tables=tables, lists=lists
    )
    if _quotes_the_user(exports):
        return render(held_back=_HELD_BACK)
    passages = [(_departs(each), list(map(passage_table, each.passages))) for each in exports]
    return render(passages=passages, legend=_LEGEND)


def _quotes_the_user(exports: Sequence["Evaluation"]) -> bool:
    return any(each.passages and not each.sources.reading.bundled for each in exports)


def scores_of(found: "Evaluation") -> str:
    """Give the perplexity, and against a float model the KL and top-1 agreement."""
    figures = f"Perplexity {found.perplexity['quantized']:,.5g}"
    if found.kl is not None:
        figures += f", against {found.perplexity['float']:,.5g} in float; KL {found.kl:.3g}"
        if found.kl_interval:
            figures += f" (95% interval {_span(found.kl_interval)})"
        figures += f"; top-1 agreement {found.top1:.1%}"
    return figures


def _summary(found: "Evaluation") -> list[str]:
    figures = f"{scores_of(found)}, on {extent_of(found)}."
    if found.kl is not None and len(found.windows.predictions) == 1:
        figures += " One window gives no interval."
    return [
        f"{found.checkpoint} in {found.dtype}, {found.origin}.",
        " ".join([figures, *as_meant_words(found)]),
        f"It takes {found.size_bytes / 1e6:,.1f} MB. {found.quantized_share:.1%} of the linear "
        f"layers' weights are quantized, and {found.weight_only_share:.1%} are weight-only.",
        *_continuation(found),
    ]


def extent_of(found: "Evaluation") -> str:
    """Say how many tokens and windows were judged."""
    count = len(found.windows.predictions)
    windows = "one window" if count == 1 else f"{count:,} windows of up to {found.window:,}"
    return f"{found.tokens:,} tokens in {windows}"


def as_meant_words(found: "Evaluation") -> list[str]:
    """Return a sentence on the KL as meant, if the server loads the export otherwise."""
    if found.kl_as_meant is None:
        return []
    return [
        "The KL is as the server loads it. With every bias and input scale as stored, it would be "
        f"{found.kl_as_meant:.2g}."
    ]


def _continuation(found: "Evaluation") -> list[str]:
    if found.prompt is None:
        return []
    return [f"It continues {found.prompt!r} with {found.generated!r}."]


def _faults(found: "Evaluation") -> list[Listed]:
    return [
        ("Suspects, worst first", _first(found.suspects, _SUSPECTS)),
        ("Audit errors", _first(found.audit_errors, _ERRORS)),
    ]


def _own(export: "Evaluation", found: "Comparison") -> Listed:
    """Return what a comparison says of one export alone."""
    faults = _first([*export.suspects, *export.audit_errors], _ERRORS)
    notes = found.own_notes(export)
    items = [export.verdict, *faults, *as_meant_words(export), *_continuation(export), *notes]
    return export.checkpoint, items


def _first(items: Sequence[Any], most: int) -> list[str]:
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return [*map(str, items[:most]), *more]


def captioned_tables(found: "Comparison") -> list[Captioned]:
    """Return the table of exports and that of their differences, each with its caption."""
    first = found.exports[0]
    runs = dict.fromkeys(f"in {each.dtype}, {each.origin}" for each in found.exports)
    caption = f"On {extent_of(first)}, {'; '.join(runs)}."
    if first.kl is not None:
        caption += f" The float model, {first.against}, has a perplexity of "
        caption += f"{first.perplexity['float']:,.5g}."
    tables = [(caption, rounded_table(found.exports))]
    if found.deciding:
        name = "KL" if found.measure == "kl" else "the log of the perplexity"
        caption = f"Differences in {name}, with 95% intervals that hold for all pairs at once."
        tables.append((caption, pd.DataFrame(map(_pair, found.deciding))))
    return tables


def rounded_table(exports: Sequence["Evaluation"]) -> pd.DataFrame:
    """Return the table of exports as text, with the digits that are worth reading."""
    rows = []
    for each in exports:
        row = {"Export": each.checkpoint + (" (suspect)" if each.faulty else "")}
        if each.kl is not None:
            row["KL"] = f"{each.kl:.3g}"
            row["95% interval"] = _span(each.kl_interval)
            row["Top-1"] = f"{each.top1:.1%}"
        row["Perplexity"] = f"{each.perplexity['quantized']:,.5g}"
        row["Size"] = f"{each.size_bytes / 1e6:,.1f} MB"
        row["Weight-only"] = f"{each.weight_only_share:.1%}"
        rows.append(row)
    return pd.DataFrame(rows)


def _pair(difference: "Difference") -> dict[str, str]:
    apart = "yes" if difference.told_apart else "no"
    if difference.tokens_needed:
        apart += f" (about {difference.tokens_needed:,} tokens might)"
    return {
        "Pair": f"{difference.second} less {difference.first}",
        "Difference": f"{difference.value:+.3g}",
        "Interval": _span(difference.interval),
        "Told apart": "identical" if difference.identical else apart,
    }


def _span(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.3g} to {interval[1]:.3g}" if interval else "none"


def _departs(export: "Evaluation") -> str:
    return f"Where {export.checkpoint} departs most"


def passage_table(passage: Passage) -> Captioned:
    """Return a caption and a table. Quoting shows spaces, and escapes control characters."""
    rows = [
        {
            "Text": repr(each.token),
            "Float model": f"{each.float_choice!r} {each.float_chance:.0%}",
            "Export": f"{each.choice!r} {each.chance:.0%}",
            "KL": f"{each.kl:.3f}",
            "": "" if each.agrees else "differs",
        }
        for each in passage.predictions
    ]
    return f"In window {passage.window + 1:,}, after {passage.context!r}:", pd.DataFrame(rows)


def _passage_lines(exports: Sequence["Evaluation"], most: int | None, is_cell: bool) -> list[str]:
    if is_cell and _quotes_the_user(exports):
        return [_HELD_BACK]
    lines = []
    for export in exports:
        if export.passages:
            lines += ["", f"{_departs(export)}:"]
        for caption, frame in map(passage_table, export.passages[:most]):
            lines += [caption, _aligned(frame)]
    return [*lines, _LEGEND, ""] if lines else []


def _list_lines(lists: Sequence[Listed]) -> list[str]:
    lines = []
    for title, items in lists:
        if items:
            lines += [f"{title}:", *(f"  - {item}" for item in items)]
    return lines


def _aligned(frame: pd.DataFrame) -> str:
    """Return a table as text, in which a Chinese character takes two columns."""
    with pd.option_context("display.unicode.east_asian_width", True):
        return "\n".join(line.rstrip() for line in frame.to_string(index=False).split("\n"))
