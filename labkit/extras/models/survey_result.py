"""What a survey found, how it is stored, and how one of its layers is opened again."""

import json
import math
import os
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import architecture_of
from labkit.extras.models.loading import open_model
from labkit.extras.models.model import Model
from labkit.extras.models.opened_layer import reaching
from labkit.extras.models.plan import Plan
from labkit.extras.models.sharing import digest, find_model, model_label, model_place
from labkit.extras.models.texts import Text, spread_windows, texts_of, windows
from labkit.extras.models.transformed import reopened
from labkit.files.documents import check_stamp, read_json, stamp, validated
from labkit.files.places import find_place, place_of
from labkit.jupyter.results import Explorable
from labkit.torch_defaults import standard_defaults

# Version 1 has only the keys without a default. Version 3 has plain paths and always the tokens,
# and lacks "in_float" and "readings".
VERSION = 4


class Reading(BaseModel):
    """How a text became windows of tokens. It can stand for them, and gives nothing away."""

    tokens: int
    window: int
    spread: bool = False  # the windows are from all of the text, and not from its start
    joined: bool = False  # a window may span several texts
    bundled: bool = False
    file: str = ""
    sha256: str = ""  # of the windows

    def windows(self, model: Model, text: Text, kind: str) -> list[Tensor]:
        """Cut a text into windows, as the survey did."""
        texts = texts_of(text, kind)
        if self.spread:
            return spread_windows(model, texts, self.tokens, self.window, self.joined)
        return windows(model, texts, self.tokens, self.window, kind, self.joined)


class Inputs(BaseModel):
    """What a survey was run on. It is far smaller than the activations that it stands for."""

    source: str  # the model's name or folder
    plan: Plan
    judged: list[list[int]]  # the tokens of each window; none if they were left out
    calibration: list[list[int]]
    readings: dict[str, Reading] = {}  # of "judged" and "calibration"
    transformed: str = ""  # the key of the model that the plan's pre-steps made

    @model_validator(mode="after")
    def _with_hashes(self) -> "Inputs":
        for part in ("judged", "calibration"):
            if lengths := [len(ids) for ids in getattr(self, part)]:
                from_start = Reading(tokens=sum(lengths), window=max(lengths))
                self.readings.setdefault(part, from_start).sha256 = digest(getattr(self, part))
            elif part not in self.readings:
                raise ValueError(f"it has neither the tokens nor a reading of {part}")
        return self

    def shared(self, folder: Path, inputs: bool) -> "Inputs":
        """Return a copy for a file in `folder`, with the tokens only if `inputs`."""
        copy = self.model_copy(deep=True, update={"source": model_place(self.source, folder)})
        for reading in copy.readings.values():
            reading.file = reading.file and place_of(Path(reading.file), folder)
        if not inputs:
            copy.judged, copy.calibration = [], []
        return copy

    def found_from(self, folder: Path) -> "Inputs":
        """Return a copy in which the places that `shared` wrote are paths again."""
        copy = self.model_copy(deep=True, update={"source": find_model(self.source, folder)})
        for reading in copy.readings.values():
            reading.file = reading.file and str(find_place(reading.file, folder).resolve())
        return copy

    def with_tokens(self, model: Model, text: Text, calibration: Text) -> "Inputs":
        """Return a copy that has its tokens, from the texts given or else from where they were."""
        judged = self.judged or self._read(model, "judged", "text", text)
        seen = self.calibration or self._read(model, "calibration", "calibration", calibration)
        return self.model_copy(update={"judged": judged, "calibration": seen})

    def _read(self, model: Model, part: str, keyword: str, given: Text) -> list[list[int]]:
        reading = self.readings[part]
        if given is None and os.path.isfile(reading.file):
            given = Path(reading.file)
        if given is not None or reading.bundled:
            kind = "evaluation" if part == "judged" else part
            tokens = [ids[0].tolist() for ids in reading.windows(model, given, kind)]
            if digest(tokens) == reading.sha256:
                return tokens
        raise LabError(
            f"This survey holds only a hash of its {part} text, {reading.sha256[:12]}, and no "
            f"text with that hash was found. Pass it as `{keyword}` to the survey's `layer`, or "
            "export the survey with its inputs."
        )


class LayerScore(BaseModel):
    """One layer alone, on the float model's inputs."""

    name: str
    sqnr_db: float
    median_token_sqnr_db: float | None = None
    output_energy: float | None = None  # tells whether a model is still the one surveyed


class Sensitivity(BaseModel):
    """A fused group's part of the KL, estimated on the calibration text."""

    name: str
    layers: list[str]
    kl: float  # NaN in a survey that is ranked by SQNR
    listed_from: int | None = None  # the least count that excludes it, if not its place from 1


class Spared(BaseModel):
    """The model with its most harmful groups in float, measured."""

    layers_in_float: int
    kl: float
    groups_in_float: int | None = None
    perplexity: float | None = None
    size_bytes: int | None = None


class Survey(BaseModel, Explorable):
    """A model quantized one way, with its fused groups ranked by their harm."""

    kind: ClassVar[str] = "survey"
    model_config = ConfigDict(frozen=True, populate_by_name=True, protected_namespaces=())

    model: str  # its name or folder; once stored, its label
    origin: str  # says whether the layers were modelled or measured
    settings: dict[str, Any]
    tokens: int
    perplexity: dict[str, float]  # "float" and "quantized"
    kl: float  # of the quantized model from the float one, in nats per token
    layers: list[LayerScore]  # lowest SQNR first
    curve: list[Spared] = Field(validation_alias="fallback", serialization_alias="fallback")
    unservable: str = ""  # why vllm-ascend could not serve these layers, if it could not
    model_type: str = ""
    ranking: list[Sensitivity] = []  # most harmful first
    in_float: list[str] = []  # the layers that were excluded from the survey
    stored_names: dict[str, str] = {}  # of the layers that the checkpoint names otherwise
    float_patterns: list[str] = []  # what an export must leave in float, and is not surveyed
    estimated_kl: float | None = None  # the ranking's sum, with the KV cache's part
    calibration_kl: float | None = None  # what that estimates, measured
    kv_cache_kl: float | None = None  # estimated
    quantized_share: float | None = None
    unreached_experts: list[str] = []  # by the calibration text
    routing_changes: float | None = None  # the share of routings that pick other experts
    notes: list[str] = []  # what was left out
    inputs: Inputs | None = None  # enough to open a layer again
    _model: Model | None = PrivateAttr(None)
    _sources: tuple[Path, ...] = PrivateAttr(())  # the files that its tokens came from

    @model_validator(mode="after")
    def _is_whole(self) -> "Survey":
        wanted: dict[str, Any] = {}
        wanted |= {f"perplexity.{key}": self.perplexity.get(key) for key in ("float", "quantized")}
        wanted |= {f"settings.{key}": self.settings.get(key) for key in ("recipe", "dtype", "chip")}
        wanted["fallback"] = self.curve or None
        ranked = {key: getattr(self, key) for key in ("estimated_kl", "calibration_kl")}
        ranked["quantized_share"] = self.quantized_share
        if any(value is not None for value in ranked.values()):
            wanted |= ranked | {"ranking": self.ranking or (None if self.layers else [])}
        if missing := [key for key, value in wanted.items() if value is None]:
            raise ValueError(f"it lacks {missing[0]}")
        return self

    def __repr__(self) -> str:
        title = f"{self.label} as {self.settings['recipe']}, {self.origin}"
        total = self.estimated_kl or 1.0
        lines = [title, self.summary, *self.notes]
        if self.ranking and self.ranked_by == "harm":
            lines.append("Most harmful groups, by their share of the KL:")
            lines += [f"{group.kl / total:7.1%}  {group.name}" for group in self.ranking[:10]]
        return "\n".join(lines)

    __str__ = __repr__

    @property
    def sqnr_db(self) -> dict[str, float]:
        """Worst first."""
        return {layer.name: layer.sqnr_db for layer in self.layers}

    @property
    def median_token_sqnr_db(self) -> dict[str, float | None]:
        return {layer.name: layer.median_token_sqnr_db for layer in self.layers}

    @property
    def label(self) -> str:
        source = self.inputs.source if self.inputs else ""
        return model_label(source or self.model, self.model_type)

    @property
    def ranked_by(self) -> Literal["harm", "sqnr"]:
        return "sqnr" if self.estimated_kl is None else "harm"

    @property
    def summary(self) -> str:
        text = (
            f"Perplexity {self.perplexity['float']:.2f} in float and "
            f"{self.perplexity['quantized']:.2f} quantized; KL {self.kl:.3g} nats per token, "
            f"on {self.tokens:,} tokens."
        )
        if self.quantized_share is not None:
            text += (
                f" It quantizes {self.quantized_share:.1%} of the weights, in "
                f"{self.settings['dtype']}. On the calibration text the estimates sum to "
                f"{self.estimated_kl:.3g}, and a full pass gives {self.calibration_kl:.3g}."
            )
        if self.unservable:
            text += f" The server could not serve it: {self.unservable}"
        return text

    def exclude(self, count: int) -> list[str]:
        """Return the layers that were in float, and those of the `count` most harmful groups."""
        if not isinstance(count, Integral) or count < 0:
            raise LabError(f"The number of groups is {count!r}, but must be whole, and 0 or more.")
        ranking = enumerate(self.ranking, 1)
        listed = [group for place, group in ranking if (group.listed_from or place) <= count]
        return [*self.in_float, *(name for group in listed for name in group.layers)]

    def export_exclude(self, count: int) -> list[str]:
        """Return that list in the checkpoint's own names, with all else that must stay in float."""
        layers = (self.stored_names.get(name, name) for name in self.exclude(count))
        return [*self.float_patterns, *layers]

    def exclude_yaml(self, count: int) -> str:
        """Return that list as the `exclude` key of an msModelSlim linear_quant step."""
        lines = [f"\n  - {json.dumps(name)}" for name in self.export_exclude(count)]
        return f"exclude:{''.join(lines) or ' []'}\n"

    @standard_defaults()
    def layer(
        self,
        name: str,
        text: Text = None,
        calibration: Text = None,
        trust_remote_code: bool = False,
    ) -> dict[str, Any]:
        """Return the matmul explorer's inputs and settings, with the survey's tokens and scales.

        It runs the model up to that layer again. A stored survey reads the model from where it was,
        and without its tokens the texts too, unless they are given again.
        """
        score = next((layer for layer in self.layers if layer.name == name), None)
        if score is None:
            raise LabError(f"The survey has no layer {name!r}. Its `sqnr_db` lists them.")
        if self.inputs is None or score.output_energy is None:
            raise LabError("This survey was stored without its tokens. Run it again.")
        if self._model is None:
            if not self.inputs.source:
                raise LabError(
                    "This survey was of a model in memory, which it cannot find again. "
                    "Save the model, and survey its folder."
                )
            model = open_model(self.inputs.source, trust_remote_code=trust_remote_code)
            if steps := self.inputs.plan.pre_steps:
                model = reopened(model, steps, self.inputs.transformed, trust_remote_code).model
            self._model = model
        inputs = self.inputs.with_tokens(self._model, text, calibration)
        values = _open_layer(self._model, inputs, name, score.output_energy)
        return values | {key: self.settings[key] for key in ("dtype", "chip")}

    def to_dict(self, folder: Path = Path(), inputs: bool = False) -> dict[str, Any]:
        """Return the JSON object for a file in `folder`, with the tokens only if `inputs`."""
        changes = {
            "model": self.label,
            "inputs": self.inputs and self.inputs.shared(folder, inputs),
        }
        return stamp("survey", VERSION) | self.model_copy(update=changes).model_dump(by_alias=True)

    @property
    def text_files(self) -> tuple[Path, ...]:
        return self._sources


def as_survey(
    source: Survey | Path | dict[str, Any], folder: Path = Path(), files: tuple[Path, ...] = ()
) -> Survey:
    """Return a survey, from that, its file, or a JSON object whose places start at `folder`."""
    if isinstance(source, Survey):
        return source
    document = read_json(source) if isinstance(source, Path) else source
    name = source if isinstance(source, Path) else "The survey"
    check_stamp(document, "survey", VERSION, name)
    if document["format_version"] == 2:
        raise LabError(f"{name} has format version 2, which no release wrote. Survey it again.")
    survey = validated(Survey, document, name)
    if isinstance(source, Path):
        folder, files = source.parent, (source,)
    survey._sources = files
    if survey.inputs:
        changes: dict[str, Any] = {"inputs": survey.inputs.found_from(folder)}
        if "in_float" not in survey.model_fields_set:
            changes["in_float"] = _excluded_by_every_step(survey.inputs.plan)
        return survey.model_copy(update=changes)
    return survey if survey.ranking else _ranked_by_sqnr(survey)


def _excluded_by_every_step(plan: Plan) -> list[str]:
    names = dict.fromkeys(name for step in plan.steps for name in step.exclude)
    return [name for name in names if all(name in step.exclude for step in plan.steps)]


def _ranked_by_sqnr(survey: Survey) -> Survey:
    """Convert a survey of version 1, in which `exclude` counts the layers of lowest SQNR."""
    places = {name: place for place, name in enumerate(survey.sqnr_db, 1)}
    ranking = [
        Sensitivity(name=name, layers=sorted(layers), kl=math.nan, listed_from=places[layers[0]])
        for name, layers in architecture_of(survey.model_type).scheme_groups(places).items()
    ]
    note = (
        "This survey is ranked by SQNR, which can be far from harm: run it again to rank by harm. "
        "Here, exclude counts the lowest layers, and each brings its group."
    )
    return survey.model_copy(update={"ranking": ranking, "notes": [*survey.notes, note]})


def _open_layer(model: Model, inputs: Inputs, name: str, output_energy: float) -> dict[str, Any]:
    """Return the matmul study's inputs and settings for a layer, as the survey quantized it."""
    if name in model.layers:
        parts = inputs.calibration, inputs.judged
        seen, judged = ([torch.tensor([ids]) for ids in part] for part in parts)
        plan = inputs.plan.respelt(model)  # version 3 has transformers' names
        # An IndexError is of a token that the embeddings lack.
        with suppress(IndexError), reaching(model, plan, name, seen, judged) as stage:
            if stage.gives(name, output_energy):
                return stage.values_of(name)
    raise LabError(f"{model.name} has changed since the survey. Survey it again.")
