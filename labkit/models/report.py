"""What a survey found."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from labkit.data.documents import dump_json, read_stored, stamp, stamp_mark
from labkit.data.writing import destination, holds, write_files
from labkit.errors import LabError
from labkit.linear.fusion import scheme_groups
from labkit.models.opening import Inputs, open_layer
from labkit.models.running.loading import open_model
from labkit.models.running.model import Model

# Version 2 adds "unservable" and "model_type", and version 3 every other key with a default.
VERSION = 3
EXCLUDE_MARK = b"# An exclude list by labkit"  # ends the exported file


class LayerScore(BaseModel):
    """One layer alone, on the float model's inputs."""

    name: str
    sqnr_db: float
    median_token_sqnr_db: float | None = None
    output_energy: float | None = None  # tells whether a model is still the one surveyed


class Harm(BaseModel):
    """A fused group's part of the KL, estimated on the calibration text."""

    name: str
    layers: list[str]
    kl: float


class Spared(BaseModel):
    """The model with its most harmful groups in float, measured."""

    layers_in_float: int
    kl: float
    groups_in_float: int | None = None
    perplexity: float | None = None
    size_bytes: int | None = None


class Survey(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True)

    model: str
    origin: str  # says whether the layers were modelled or measured
    settings: dict[str, Any]
    tokens: int
    perplexity: dict[str, float]  # "float" and "quantized"
    kl: float  # of the quantized model from the float one, in nats per token
    layers: list[LayerScore]  # lowest SQNR first
    curve: list[Spared] = Field(validation_alias="fallback", serialization_alias="fallback")
    unservable: str = ""  # why vllm-ascend could not serve these layers, if it could not
    model_type: str = ""
    ranking: list[Harm] = []  # most harmful first
    estimated_kl: float | None = None  # the ranking's sum, with the KV cache's part
    calibration_kl: float | None = None  # what that estimates, measured
    kv_cache_kl: float | None = None  # estimated
    quantized_share: float | None = None
    unreached_experts: list[str] = []  # by the calibration text
    routing_changes: float | None = None  # the share of routings that pick other experts
    notes: list[str] = []  # what was left out
    inputs: Inputs | None = None  # enough to open a layer again
    _model: Model | None = PrivateAttr(None)

    def __repr__(self) -> str:
        title = f"{self.model} as {self.settings['recipe']}, {self.origin}"
        total = self.estimated_kl or 1.0
        worst = [f"{harm.kl / total:7.1%}  {harm.name}" for harm in self.ranking[:10]]
        heading = ["Most harmful groups, by their share of the KL:"] if worst else []
        return "\n".join([title, self.summary, *self.notes, *heading, *worst])

    __str__ = __repr__

    @property
    def sqnr_db(self) -> dict[str, float]:
        """Worst first."""
        return {layer.name: layer.sqnr_db for layer in self.layers}

    @property
    def median_token_sqnr_db(self) -> dict[str, float | None]:
        return {layer.name: layer.median_token_sqnr_db for layer in self.layers}

    @property
    def fallback(self) -> list[tuple[int, float]]:
        """The KL when so many layers, those of the most harmful groups, stay in float."""
        return [(point.layers_in_float, point.kl) for point in self.curve]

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
        """The layers of the `count` most harmful groups.

        A survey stored without a ranking gives its `count` lowest SQNRs, and what is fused to them.
        """
        if count < 0:
            raise LabError(f"The number of groups to exclude is {count}, but must be 0 or more.")
        if self.ranking:
            return [name for harm in self.ranking[:count] for name in harm.layers]
        chosen = set(list(self.sqnr_db)[:count])
        groups = scheme_groups(self.sqnr_db, self.model_type).values()
        return [name for group in groups if chosen.intersection(group) for name in sorted(group)]

    def exclude_yaml(self, count: int) -> str:
        """That list as the `exclude` key of an msModelSlim linear_quant step."""
        lines = [f"\n  - {json.dumps(name)}" for name in self.exclude(count)]
        return f"exclude:{''.join(lines) or ' []'}\n"

    def layer(self, name: str) -> dict[str, Any]:
        """Inputs and settings for the matmul explorer, with the survey's own tokens and scales.

        It runs the model up to that layer again. A stored survey reads the model from where it was.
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
            self._model = open_model(self.inputs.source)
        values = open_layer(self._model, self.inputs, name, score.output_energy)
        return values | {key: self.settings[key] for key in ("dtype", "chip")}

    def to_dict(self) -> dict[str, Any]:
        return stamp("survey", VERSION) | self.model_dump(by_alias=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, which labkit.explore("survey", survey=path) opens."""
        files = {destination(path): dump_json(self.to_dict()).encode()}
        write_files(files, partial(holds, mark=stamp_mark("survey")))


def as_survey(source: Survey | Path | dict[str, Any]) -> Survey:
    """From a survey, its saved file, or the JSON object in that."""
    return source if isinstance(source, Survey) else read_stored(source, Survey, "survey", VERSION)
