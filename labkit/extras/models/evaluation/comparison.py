"""Set several exports side by side, and say which to choose if the text can tell."""

import math
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from labkit.extras.models.evaluation import display
from labkit.extras.models.evaluation.intervals import RISK, growth_needed, mean_interval
from labkit.extras.models.evaluation.result import VERSION, Evaluation
from labkit.files.documents import read_json, read_stored, stamp
from labkit.jupyter.results import Explorable

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_EXPORTS = 6  # that a figure can tell apart; each also holds its embeddings and head in memory
Measure = Literal["kl", "top1", "loss"]
_TIES_NAMED = 3  # in a verdict
_FAR_MORE = 100  # times the text, past which an estimate of the tokens needed says little


class Difference(BaseModel):
    """The second export's mean less the first's, on the same windows."""

    model_config = ConfigDict(frozen=True)

    first: str
    second: str
    measure: Measure  # "loss" is the log of the perplexity
    value: float
    # The intervals of one measure hold for all pairs at once, 95 times in 100. There is none for
    # one window or copies of it, or for a value that is not finite.
    interval: tuple[float, float] | None
    identical: bool  # on every window
    tokens_needed: int | None  # roughly, to tell them apart if the gap is real; None if they are

    @property
    def told_apart(self) -> bool:
        """Say whether the interval leaves out zero."""
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


class Comparison(BaseModel, Explorable):
    """Exports of one model that were judged on the same windows."""

    kind: ClassVar[str] = "comparison"
    model_config = ConfigDict(frozen=True)

    exports: list[Evaluation] = Field(min_length=1, max_length=MOST_EXPORTS)  # in the order given
    differences: list[Difference]

    @model_validator(mode="after")
    def _is_whole(self) -> "Comparison":
        labels = [each.checkpoint for each in self.exports]
        if len(set(labels)) < len(labels):
            raise ValueError("two exports have one label")
        if len({(each.judged_sha256, each.kl is None) for each in self.exports}) > 1:
            raise ValueError("its exports were not judged alike")
        held = {frozenset((each.first, each.second)) for each in self.deciding}
        if held != set(map(frozenset, combinations(labels, 2))):
            raise ValueError("its differences are not those of its exports")
        return self

    def __getitem__(self, label: str) -> Evaluation:
        return {each.checkpoint: each for each in self.exports}[label]

    @property
    def measure(self) -> Measure:
        """What the exports are ranked by: the KL, or without a float model the loss."""
        return "loss" if self.exports[0].kl is None else "kl"

    @property
    def deciding(self) -> list[Difference]:
        """The differences in that measure."""
        return [each for each in self.differences if each.measure == self.measure]

    @property
    def table(self) -> "DataFrame":
        """A row for each export."""
        return display.table_of(self.exports)

    @property
    def pairs(self) -> "DataFrame":
        """A row for each pair and measure."""
        return display.pairs_of(self.differences)

    @property
    def faulty(self) -> bool:
        """Say whether any export's verdict suspects it."""
        return any(each.faulty for each in self.exports)

    @property
    def best(self) -> str | None:
        """The label of the sound export whose KL is below every other sound one's, beyond doubt."""
        sound = self._sound()
        if not sound or self.measure != "kl" or _doubt(sound[0]) or not self._is_clear():
            return None
        return sound[0].checkpoint

    @property
    def verdict(self) -> str:
        """Say which export is best, or why the text does not tell."""
        if len(self.exports) == 1:
            return self.exports[0].verdict
        faulty = _joined([each.checkpoint for each in self.exports if each.faulty])
        if not self._sound():
            return "No export can be recommended, since each is suspect."
        ruled_out = [f"Ruled out as suspect: {faulty}."] if faulty else []
        return " ".join([*self._ranking(), *ruled_out])

    @property
    def notes(self) -> list[str]:
        """What was left out, what differs between the runs, and the notes that all exports have."""
        notes = [
            "Speed was not measured, and weight-only layers multiply in 16 bits. The intervals "
            "speak of more text like what was judged: another document, language, task or length "
            "may rank the exports otherwise."
        ]
        if any(not (each.told_apart or each.identical) for each in self.deciding):
            notes.append(
                "To judge more tokens, give a longer `text` and raise `tokens`. Keep the window: "
                "short ones give undue weight to their first tokens, which have no context."
            )
        if len({(each.chip, each.dtype) for each in self.exports}) > 1:
            runs = [f"{each.checkpoint} on {each.chip} in {each.dtype}" for each in self.exports]
            notes.append(
                f"The differences include those of the chip and dtype: {_joined(runs)}. "
                "Give `chip` and `dtype` to run all alike."
            )
        first = self.exports[0].notes
        return notes + [note for note in first if all(note in each.notes for each in self.exports)]

    @property
    def text_files(self) -> tuple[Path, ...]:
        return self.exports[0].text_files

    def to_dict(self, folder: Path | None = None, inputs: bool = False) -> dict[str, Any]:
        """Return the JSON object, in which each export is as its own `to_dict` gives it."""
        differences = [
            each.model_dump()
            | {"interval": each.interval and list(each.interval), "told_apart": each.told_apart}
            for each in self.differences
        ]
        return stamp(self.kind, VERSION) | {
            "verdict": self.verdict,
            "best": self.best,
            "faulty": self.faulty,
            "notes": self.notes,
            "differences": differences,
            "exports": [each.to_dict(folder, inputs) for each in self.exports],
        }

    def __repr__(self) -> str:
        return display.comparison_text(self)

    __str__ = __repr__

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(display.comparison_text(self, is_cell=True))

    def _repr_html_(self) -> str:
        return display.comparison_html(self)

    def own_notes(self, export: Evaluation) -> list[str]:
        """Return an export's notes that not all have."""
        return [note for note in export.notes if note not in self.notes]

    def _sound(self) -> list[Evaluation]:
        """Return the exports that are not suspect, best first."""
        sound = (each for each in self.exports if not each.faulty)
        return sorted(sound, key=lambda each: _mean(each, self.measure))

    def _ties(self) -> list[Difference]:
        """Return the pairs of sound exports that were not told apart, the best's first."""
        pairs = {frozenset((each.first, each.second)): each for each in self.deciding}
        ranked = combinations([each.checkpoint for each in self._sound()], 2)
        found = (pairs[frozenset(labels)] for labels in ranked)
        return [each for each in found if not each.told_apart]

    def _is_clear(self) -> bool:
        """Say whether the best sound export was told from every other."""
        leader = self._sound()[0].checkpoint
        return all(leader not in (each.first, each.second) for each in self._ties())

    def _ranking(self) -> list[str]:
        """Return the verdict's sentences on the sound exports."""
        leader, *others = self._sound()
        name, ties = leader.checkpoint, self._ties()
        if self.measure == "kl":
            lead = f"has the lowest KL, {leader.kl:.3g}"
        else:
            lead = f"has the lowest perplexity, {leader.perplexity['quantized']:,.5g}"
        if not others:
            sentences = [f"{name} is the only export that is not suspect."]
        elif self._is_clear():
            rest = _joined([each.checkpoint for each in others])
            start = f"{name} is nearest the float model: it" if self.best else name
            sentences = [f"{start} {lead}, and this text tells it from {rest}."]
        else:
            sentences = [f"Undecided: {name} {lead}."]
        if self.measure != "kl":
            sentences.append(
                "None is recommended without the float model, since damage can lower a "
                "perplexity too. Name that model with `against`."
            )
        elif doubt := _doubt(leader):
            sentences.append(f"{name} is not recommended, since {doubt}.")
        sentences += [_on_tie(each, leader.tokens) for each in ties[:_TIES_NAMED]]
        if unnamed := ties[_TIES_NAMED:]:
            sentences.append(f"Nor does it tell {len(unnamed)} more pair(s) apart.")
        return sentences + _price(leader, others)


def compare(exports: Sequence[Evaluation]) -> Comparison:
    """Return the comparison of exports that were judged on the same windows."""
    pairs = list(combinations(exports, 2))
    measures: list[Measure] = ["loss"] if exports[0].kl is None else ["kl", "top1", "loss"]
    differences = [
        _difference(first, second, measure, RISK / len(pairs))
        for measure in measures
        for first, second in pairs
    ]
    return Comparison(exports=list(exports), differences=differences)


def as_evaluated(
    source: Evaluation | Comparison | Path | dict[str, Any],
    folder: Path = Path(),
    files: tuple[Path, ...] = (),
) -> Evaluation | Comparison:
    """Return either result, from that, its file, or an object whose places start at `folder`."""
    if isinstance(source, Evaluation | Comparison):
        return source
    document = read_json(source) if isinstance(source, Path) else source
    if isinstance(source, Path):
        folder, files = source.parent, (source,)
    name = files[0] if files else ""
    if document.get("format") != "labkit-comparison":
        found = read_stored(document, Evaluation, "evaluation", VERSION, name)
        return found.found_from(folder, files)
    stored = read_stored(document, Comparison, "comparison", VERSION, name)
    exports = [each.found_from(folder, files) for each in stored.exports]
    return stored.model_copy(update={"exports": exports})


def _difference(first: Evaluation, second: Evaluation, measure: Measure, risk: float) -> Difference:
    ours, theirs = (getattr(each.windows, measure) for each in (first, second))
    gaps = [after - before for before, after in zip(ours, theirs, strict=True)]
    weights = first.windows.predictions
    found = Difference(
        first=first.checkpoint,
        second=second.checkpoint,
        measure=measure,
        value=_mean(second, measure) - _mean(first, measure),
        interval=mean_interval(gaps, weights, risk),
        identical=not any(gaps),
        tokens_needed=None,
    )
    growth = None if found.told_apart else growth_needed(gaps, weights, risk)
    if growth is None:
        return found
    rounded = int(float(f"{growth * first.tokens:.2g}"))
    return found.model_copy(update={"tokens_needed": rounded})


def _mean(export: Evaluation, measure: Measure) -> float:
    weights, values = export.windows.predictions, getattr(export.windows, measure)
    return float(sum(w * value for w, value in zip(weights, values, strict=True)) / sum(weights))


def _on_tie(difference: Difference, tokens: int) -> str:
    """Say why a text of so many tokens did not tell two exports apart, and what would."""
    both, needed = f"{difference.first} from {difference.second}", difference.tokens_needed
    short = f"The text was too short to tell {both}"
    if difference.identical:
        return f"Nothing tells {both}: they score the same on every window."
    if not math.isfinite(difference.value):
        return f"No interval tells {both}, since a score is not finite."
    if difference.interval is None:
        return f"{short}: one window gives no interval, nor do copies of it. Give 8 or more."
    if needed is None or needed > _FAR_MORE * tokens:
        return f"{short}, and {_FAR_MORE} times as much may not do it."
    return f"{short}: if the gap is real, about {needed:,} tokens would."


def _price(leader: Evaluation, others: Sequence[Evaluation]) -> list[str]:
    """Return sentences on what the best export costs in size and in 16-bit matmuls."""
    name, sentences = leader.checkpoint, []
    smallest = min([leader, *others], key=lambda each: each.size_bytes)
    if (saved := 1 - smallest.size_bytes / leader.size_bytes) >= 0.01:
        sentences.append(f"{smallest.checkpoint} is {saved:.0%} smaller than {name}.")
    least = min([leader, *others], key=lambda each: each.weight_only_share)
    if leader.weight_only_share - least.weight_only_share >= 0.01:
        sentences.append(
            f"{name} is {leader.weight_only_share:.0%} weight-only, and {least.checkpoint} "
            f"{least.weight_only_share:.0%}."
        )
    return sentences


def _doubt(export: Evaluation) -> str | None:
    """Return why an export that is not suspect still cannot be recommended, if that is so."""
    if export.mismatch:
        return export.mismatch
    if export.partly_float:
        return "some of what it quantizes ran in float, which flatters its KL"
    return None


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
