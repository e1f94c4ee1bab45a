"""What tuning found."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, computed_field, model_validator

from labkit.ascend.backends import choose_backend
from labkit.errors import LabError
from labkit.extras.models.export_points import ExportPoint, export_points
from labkit.extras.models.loading import open_model
from labkit.extras.models.model import Model
from labkit.extras.models.opened_layer import reaching
from labkit.extras.models.plan import Plan
from labkit.extras.models.quantize import Target, is_weight_only
from labkit.extras.models.sharing import digest, find_model, model_label, model_place
from labkit.extras.models.texts import read_texts, windows
from labkit.extras.models.transformed import rotation_steps, transformed
from labkit.files.documents import read_stored, stamp
from labkit.files.places import find_place, place_of
from labkit.files.tensors import read_dtype
from labkit.files.writing import destination
from labkit.jupyter.results import Explorable
from labkit.torch_defaults import standard_defaults

VERSION = 2  # version 1 always has the texts, and never a source or a point's calibration_kl


class TunedPoint(BaseModel):
    """One plan, on the way from the smallest to the most accurate."""

    model_config = ConfigDict(frozen=True)

    plan: Plan  # without its calibration texts, which all points share
    groups: dict[str, str]  # the label of each fused group's choice, or "float"
    shares: dict[str, float]  # of the weights, by the same labels
    size_bytes: int
    estimated_kl: float  # on the calibration text
    calibration_kl: float | None = None  # measured there, if the plan could have been chosen
    kl: float  # measured on the other text
    perplexity: float

    @property
    def float_share(self) -> float:
        return self.shares.get("float", 0.0)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def weight_only_share(self) -> float:
        """The share of the weights that are quantized, but multiplied in 16 bits."""
        configs = {step.config.label: step.config for step in self.plan.steps}
        slow = (label for label, config in configs.items() if is_weight_only(config))
        return sum((self.shares.get(label, 0.0) for label in slow), 0.0)


class Tuned(BaseModel, Explorable):
    """The chosen plan, with the others that were measured."""

    kind: ClassVar[str] = "tuning"
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model: str  # its name or folder; once stored, its label
    source: str = ""  # where the model is found again; empty for one in memory
    origin: str
    dtype: str
    max_kl: float
    max_weight_only_share: float = 1.0
    tokens: int
    window: int | None = None  # the longest that the KL was measured on
    judged_sha256: str = ""  # of those windows
    calibration: tuple[str, ...]  # empty if they were left out of the stored tuning
    calibration_sha256: str = ""
    calibration_file: str = ""  # where `labkit tune` wrote them
    bundled: bool = False  # they are labkit's own
    float_perplexity: float
    float_bytes: int
    points: list[TunedPoint] = Field(min_length=1)  # the cheapest first
    chosen: int
    notes: list[str]  # what was left out, or could not be offered
    exports: list[ExportPoint] = []  # to be drawn beside the plans
    _model: Model | None = PrivateAttr(None)
    _trusted: bool = PrivateAttr(False)  # the model's own code may run; never stored
    _sources: tuple[Path, ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _has_its_plan(self) -> "Tuned":
        if self.chosen not in range(len(self.points)):
            raise ValueError(f"chosen is {self.chosen}, but must lie in 0..{len(self.points) - 1}")
        return self

    def __repr__(self) -> str:
        point = self.points[self.chosen]
        shares = [f"{share:7.1%}  {label}" for label, share in point.shares.items()]
        title = f"A plan for {self.label} in {self.dtype}, {self.origin}"
        smoothing = (
            f"smoothed with alpha {point.plan.smooth:g}" if point.plan.smooth else "unsmoothed"
        )
        rotation = "rotated and " if point.plan.pre_steps else ""
        heading = f"Shares of the weights, {rotation}{smoothing}:"
        return "\n".join([title, self.summary, heading, *shares, *self.notes])

    __str__ = __repr__

    @property
    def label(self) -> str:
        return model_label(self.model, self.points[0].plan.model_type)

    @property
    def plan(self) -> Plan:
        return self.plan_at(self.chosen)

    @property
    def kl(self) -> float:
        return self.points[self.chosen].kl

    @property
    def met(self) -> bool:
        return self.kl <= self.max_kl

    @property
    def perplexity(self) -> dict[str, float]:
        return {"float": self.float_perplexity, "quantized": self.points[self.chosen].perplexity}

    @property
    def float_share(self) -> float:
        return self.points[self.chosen].float_share

    @property
    def weight_only_share(self) -> float:
        return self.points[self.chosen].weight_only_share

    @property
    def summary(self) -> str:
        point = self.points[self.chosen]
        verdict = f"It meets the target of {self.max_kl:g}"
        if not self.met:
            verdict = f"It misses the target of {self.max_kl:g}"
        return (
            f"{verdict}: KL {point.kl:.3g} on {self.tokens:,} tokens of other text, where "
            f"{point.estimated_kl:.3g} was estimated. Perplexity {self.float_perplexity:.2f} in "
            f"float and {point.perplexity:.2f} quantized. It quantizes {1 - point.float_share:.1%} "
            f"of the weights, and takes {point.size_bytes / self.float_bytes:.0%} of the bytes, "
            f"with {point.weight_only_share:.1%} weight-only.{self.advice}"
        )

    @property
    def advice(self) -> str:
        """What to do about a missed target, as a sentence to append."""
        if self.met:
            return ""
        if all(point.kl > self.max_kl for point in self.points):
            return " No plan that was tried meets the target."
        return (
            " This text is harder than the calibration text. Calibrate on text like it, or take "
            f"plan {next(at for at, p in enumerate(self.points) if p.kl <= self.max_kl)}."
        )

    def with_exports(self, evaluations: Mapping[str, Any]) -> "Tuned":
        """Return a copy whose figure also shows these results of `evaluate`, by name."""
        return self.model_copy(update={"exports": export_points(evaluations, self.judged_sha256)})

    def plan_at(self, index: int) -> Plan:
        """Return the plan of one point, with its calibration texts."""
        count = len(self.points)
        if not isinstance(index, Integral) or not -count <= index < count:
            raise LabError(f"There is no plan {index!r}. The plans are 0..{count - 1}.")
        return replace(self.points[index].plan, calibration=self.calibration, sources=self._sources)

    @standard_defaults()
    def layer(
        self, name: str, point: int | None = None, trust_remote_code: bool = False
    ) -> dict[str, Any]:
        """Return the matmul explorer's inputs and settings for a layer, or a group's worst one.

        It runs the calibration texts up to there, and takes the scheme, rotation and smoothing of
        the plan at `point`, or else of the chosen one.
        """
        plan = self.plan_at(self.chosen if point is None else point)
        trusted = self._trusted or trust_remote_code
        model = self._open_model(trusted)
        plan = plan.respelt(model)  # version 1 has transformers' names
        if plan.pre_steps:
            model = self._rotated(model, plan, trusted)
        names = model.architecture.scheme_groups(model.layers).get(name, [name])
        if names[0] not in model.layers:
            raise LabError(f"{model.name} has no layer or group {name!r}.")
        if names[0] not in plan.configs_for(model):
            raise LabError(f"This plan leaves {name} in float. Choose a smaller plan.")
        chip = (plan.chip or "A2") if self.origin.startswith("modelled") else "auto"
        target = Target(choose_backend(chip, "A2"), read_dtype(self.dtype))
        most = sum(len(text.encode()) + model.max_window for text in self.calibration)
        seen = windows(model, self.calibration, most, model.max_window, "calibration")
        with reaching(model, plan, names[0], seen, judged=()) as stage:
            values = stage.values_of(stage.worst_of(names, target))
        return values | {"dtype": self.dtype, "chip": chip}

    def _open_model(self, trusted: bool) -> Model:
        if not self.calibration:
            raise LabError(
                "A layer is opened on the tuning's calibration texts, which were not found. Keep "
                "its NAME.calibration.json where it was written, or export it with its inputs."
            )
        if self._model is None:
            if not self.source:
                raise LabError(
                    "A layer is opened by running the model, and this tuning does not say where "
                    "that is. Tune the model again, from its name or folder."
                )
            self._model = open_model(self.source, trust_remote_code=trusted)
        return self._model

    def _rotated(self, model: Model, plan: Plan, trusted: bool) -> Model:
        """Return the kept rotated model, or make it again. A file never chooses the steps."""
        steps = rotation_steps(model)
        if plan.pre_steps != steps:
            raise LabError(f"This plan does not rotate {model.name} as tune does. Tune it again.")
        return transformed(model, steps, self.calibration, trusted).model

    @property
    def text_files(self) -> tuple[Path, ...]:
        return self._sources

    def save(self, path: str | os.PathLike[str], inputs: bool = True) -> list[Path]:
        """Write the whole tuning to a .json, or the chosen plan to a .yaml. Return the files.

        The YAML is msModelSlim's, and has its calibration data beside it. A .json leaves out your
        calibration texts if `inputs` is false.
        """
        if destination(path).suffix.lower() == ".json":
            return super().save(path, inputs)
        if not inputs and not self.bundled:
            raise LabError("A YAML needs its calibration texts. Save a .json to leave them out.")
        return self.plan.save(path)

    def to_dict(self, folder: Path = Path(), inputs: bool = False) -> dict[str, Any]:
        """Return the JSON object for a file in `folder`, with the user's texts only if `inputs`."""
        headline = ("met", "kl", "perplexity", "float_share", "weight_only_share")
        found = {name: getattr(self, name) for name in headline}
        found["quantized_share"] = 1 - self.float_share
        found |= self.model_dump() | {
            "model": self.label,
            "source": model_place(self.source, folder),
        }
        if self.calibration:
            found["calibration_sha256"] = digest(self.calibration)
        if self.calibration_file:
            found["calibration_file"] = place_of(Path(self.calibration_file), folder)
        if not (inputs or self.bundled):
            found["calibration"] = []
        return stamp("tuning", VERSION) | found


def as_tuned(
    source: Tuned | Path | dict[str, Any], folder: Path = Path(), files: tuple[Path, ...] = ()
) -> Tuned:
    """Return what `tune` returned, from that or its JSON, whose places start at `folder`."""
    if isinstance(source, Tuned):
        return source
    tuned = read_stored(source, Tuned, "tuning", VERSION)
    if isinstance(source, Path):
        folder, files = source.parent, (source,)
    tuned._sources = files
    # Version 1 has the model's folder in place of its label.
    place = tuned.source or (tuned.model if os.path.isabs(tuned.model) else "")
    tuned = tuned.model_copy(update={"source": find_model(place, folder)})
    if not tuned.calibration_file:
        return tuned
    file = find_place(tuned.calibration_file, folder).resolve()
    changes: dict[str, Any] = {"calibration_file": str(file)}
    with suppress(LabError):  # the figure needs no texts
        if digest(texts := tuple(read_texts(file))) == tuned.calibration_sha256:
            changes["calibration"] = texts
            tuned._sources += (file,)
    return tuned.model_copy(update=changes)
