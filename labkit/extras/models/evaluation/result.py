"""What running an export showed, the verdict on it, and how that is stored."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, PrivateAttr, model_validator
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.models.evaluation import display
from labkit.extras.models.evaluation.passages import Passage
from labkit.extras.models.model import Model
from labkit.extras.models.sharing import digest, find_model, model_place
from labkit.extras.models.survey_result import Reading
from labkit.extras.models.texts import Text
from labkit.files.documents import stamp
from labkit.files.places import find_place, place_of
from labkit.jupyter.results import Explorable

if TYPE_CHECKING:
    from pandas import DataFrame

VERSION = 1
PROMPT = "The capital of France is"
_LARGE_KL = 0.1  # nats a token, or about a tenth more perplexity
_SMALL_KL = 0.02  # what sound 8-bit exports lose; only under it is a checkpoint cleared


class Suspect(BaseModel):
    """A layer that does not fit the float model's, or that the server misloads, and how."""

    model_config = ConfigDict(frozen=True)

    name: str
    message: str

    def __repr__(self) -> str:
        return f"{self.name}: {self.message}"

    __str__ = __repr__


class WindowMeans(BaseModel):
    """Each window's means over its tokens. Without a float model, `kl` and `top1` are empty."""

    model_config = ConfigDict(frozen=True)

    predictions: list[PositiveInt]  # one fewer than its tokens
    loss: list[float]  # in nats, so the log of its perplexity
    kl: list[float] = []
    top1: list[float] = []


class Sources(BaseModel):
    """Where the two models and the text are, so that a layer can be opened again."""

    model_config = ConfigDict(frozen=True)

    export: str  # its folder
    against: str  # the float model's name or folder; "" if there was none, or it was in memory
    reading: Reading
    judged: list[list[int]] = []  # the tokens of each window; none if they were left out

    def shared(self, folder: Path, inputs: bool) -> "Sources":
        """Return a copy for a file in `folder`, with the tokens only if `inputs`."""
        file = self.reading.file and place_of(Path(self.reading.file), folder)
        return Sources(
            export=model_place(self.export, folder),
            against=model_place(self.against, folder),
            reading=self.reading.model_copy(update={"file": file}),
            judged=self.judged if inputs else [],
        )

    def found_from(self, folder: Path) -> "Sources":
        """Return a copy in which the places that `shared` wrote are paths again."""
        file = self.reading.file and str(find_place(self.reading.file, folder).resolve())
        return Sources(
            export=find_model(self.export, folder),
            against=find_model(self.against, folder),
            reading=self.reading.model_copy(update={"file": file}),
            judged=self.judged,
        )

    def windows(self, model: Model, text: Text = None) -> list[Tensor]:
        """Return the judged windows [1, T]: as held, or from `text`, or from where the text was."""
        if self.judged:
            return [torch.tensor([ids]) for ids in self.judged]
        if text is None and os.path.isfile(self.reading.file):
            text = Path(self.reading.file)
        if text is not None or self.reading.bundled:
            found = self.reading.windows(model, text, "evaluation")
            if digest([ids[0].tolist() for ids in found]) == self.reading.sha256:
                return found
        raise LabError(
            f"This evaluation holds only a hash of its text, {self.reading.sha256[:12]}, and no "
            "text with that hash was found. Put the text's file back, or save or export the "
            "evaluation with its inputs."
        )


@dataclass(frozen=True)
class Given:
    """What the caller passed, which no file holds. It has no say in whether results are equal."""

    against: Any = field(default=None, compare=False)
    tokenizer: Any = field(default=None, compare=False)
    trust_remote_code: bool = field(default=False, compare=False)
    text_files: tuple[Path, ...] = field(default=(), compare=False)


class Evaluation(BaseModel, Explorable):
    """What running an export showed, and whether that points to the checkpoint or the engine."""

    kind: ClassVar[str] = "evaluation"
    model_config = ConfigDict(frozen=True)

    checkpoint: str  # its label, which no other export of a comparison has
    against: str | None
    origin: str  # modelled or measured, and on which chip
    chip: str
    dtype: str
    tokens: int
    window: int  # the longest that was run
    judged_sha256: str  # of those tokens, which tells whether two results are of one text
    vocabulary: int
    perplexity: dict[str, float | None]  # "float", which needs `against`, and "quantized"
    kl: float | None  # in nats per token
    kl_interval: tuple[float, float] | None  # 95%; None for one window, or a KL that is not finite
    top1: float | None  # the share of tokens at which both models' likeliest token is the same
    kl_as_meant: float | None  # with the biases and input scales that the server loses, if any
    size_bytes: PositiveInt  # of all stored tensors
    quantized_share: float  # of the linear layers' and experts' weights
    weight_only_share: float  # of the same: quantized, but multiplied in float
    rotated: bool | None  # None without a float model to tell that by
    prompt: str | None  # None, like `generated`, if it was the user's and a file left it out
    generated: str | None  # what follows the prompt
    suspects: list[Suspect]  # worst first
    mismatch: str  # why layers could not be compared, or ""
    partly_float: bool  # whether something that is stored quantized ran in float
    drift: dict[str, float]  # the median token's relative error after each block
    audit_errors: list[str]
    notes: list[str]
    windows: WindowMeans
    passages: list[Passage] = []  # worst first; none if the text was left out
    sources: Sources
    _given: Given = PrivateAttr(Given())

    @model_validator(mode="after")
    def _is_whole(self) -> "Evaluation":
        wanted = {"perplexity.quantized": self.perplexity.get("quantized")}
        means = [self.windows.loss]
        if self.kl is not None:
            wanted |= {"perplexity.float": self.perplexity.get("float"), "top1": self.top1}
            means += [self.windows.kl, self.windows.top1]
        if missing := [key for key, value in wanted.items() if value is None]:
            raise ValueError(f"it lacks {missing[0]}")
        if self.kl is not None and not (self.drift or self.mismatch):
            raise ValueError("it lacks drift")
        if any(not each or len(each) != len(self.windows.predictions) for each in means):
            raise ValueError("its windows' lists are empty, or differ in length")
        return self

    @property
    def faulty(self) -> bool:
        """Say whether the verdict suspects the checkpoint."""
        return self._suspicion() is not None

    @property
    def verdict(self) -> str:
        """Say in a sentence whether to suspect the checkpoint or the engine."""
        if suspicion := self._suspicion():
            return f"Suspect the checkpoint: {suspicion}."
        if self.kl is None:
            return (
                "Undecided without the float model: the audit finds no error, so suspect the "
                "engine if it serves much worse than this, and the checkpoint if this is bad too."
            )
        if self.mismatch and self.kl > _SMALL_KL:
            return f"Undecided: KL is {self.kl:.3g}, but {self.mismatch}, so no layer can be named."
        if self.kl > _SMALL_KL:
            return (
                f"Undecided: no damaged layer was found, so the KL of {self.kl:.3g} is the plan's "
                f"own loss, with no engine involved. It grows most in {self._steepest()}."
            )
        near = f"the checkpoint is near the float model (KL {self.kl:.2g})"
        if self.partly_float:
            return f"Undecided: {near}, but some of what it quantizes ran in float; see the notes."
        if self.mismatch:
            return f"On this text {near}, though {self.mismatch}, so no layer was checked."
        return (
            f"If it serves badly, suspect the engine or its settings: on this text {near}, and no "
            "damaged layer was found."
        )

    @property
    def table(self) -> "DataFrame":
        """One row, as in a comparison's table."""
        return display.table_of([self])

    @property
    def given(self) -> Given:
        """What `evaluate` was passed. One that was read from a file has none of it."""
        return self._given

    @property
    def text_files(self) -> tuple[Path, ...]:
        return self._given.text_files

    def to_dict(self, folder: Path | None = None, inputs: bool = False) -> dict[str, Any]:
        """Return the JSON object, with the tokens and passages only if `inputs`.

        For a file in `folder`, the same holds of the user's own prompt and what follows it.
        """
        changes: dict[str, Any] = {"sources": self.sources.shared(folder or Path(), inputs)}
        if not inputs:
            changes["passages"] = []
            if folder is not None and self.prompt != PROMPT:
                changes |= {"prompt": None, "generated": None}
        fields = self.model_copy(update=changes).model_dump()
        fields["kl_interval"] = self.kl_interval and list(self.kl_interval)
        return stamp(self.kind, VERSION) | fields | {"verdict": self.verdict, "faulty": self.faulty}

    def found_from(self, folder: Path, files: tuple[Path, ...] = ()) -> "Evaluation":
        """Return a copy of one that was read from `files`, with its places as paths again."""
        found = self.model_copy(update={"sources": self.sources.found_from(folder)})
        found._given = Given(text_files=files)
        return found

    def __repr__(self) -> str:
        return display.evaluation_text(self)

    __str__ = __repr__

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(display.evaluation_text(self, is_cell=True))

    def _repr_html_(self) -> str:
        return display.evaluation_html(self)

    def _suspicion(self) -> str | None:
        """Return the reason to suspect the checkpoint, if there is one."""
        if self.suspects:
            more = f" and {len(self.suspects) - 1:,} more" if self.suspects[1:] else ""
            first = self.suspects[0].name
            return f"with no engine involved, it departs from the float model at {first}{more}"
        if self.audit_errors:
            return (
                f"its audit finds {len(self.audit_errors):,} error(s) for this chip and dtype, so "
                "mend those before you blame the engine"
            )
        perplexity = self.perplexity["quantized"]
        if perplexity is None or not math.isfinite(perplexity):
            return f"in {self.dtype} it overflows with no engine involved"
        if self.kl is None and perplexity > self.vocabulary / 2:  # a blind guess scores all of it
            return (
                "with no engine involved, it predicts this text hardly better than a blind guess, "
                "which is a fault unless the float model is as bad"
            )
        if self.kl is not None and self.kl > _LARGE_KL and not self.mismatch:
            return (
                f"with no engine involved KL is {self.kl:.3g}, which no single layer explains. The "
                f"error grows most in {self._steepest()}, so calibrate again or try a gentler plan"
            )
        return None

    def _steepest(self) -> str:
        """Return the block in which the error grows most."""
        errors = [0.0, *self.drift.values()]
        growth = {block: errors[at + 1] - errors[at] for at, block in enumerate(self.drift)}
        return max(growth, key=growth.__getitem__)
