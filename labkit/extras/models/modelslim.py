"""The part of msModelSlim 26.1.0's configuration that labkit models, with its defaults.

It is written down so that a plan can be read without the tool. The steps that the tool itself
applies are passed on as they are, and its own classes check them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    ValidationError,
    model_validator,
)

from labkit.errors import LabError
from labkit.files.documents import validated
from labkit.quant.weights import WeightMethod

# For each recipe: the activations' dtype and scope, then the weight's, as msModelSlim names them.
FORMATS = {
    "w8a8-static": ("int8", "per_tensor", "int8", "per_channel"),
    "w8a8-dynamic": ("int8", "per_token", "int8", "per_channel"),
    "w8a16": ("float", "per_tensor", "int8", "per_channel"),
    "w4a8": ("int8", "per_token", "int4", "per_channel"),
    "mxfp8": ("mxfp8", "per_block", "mxfp8", "per_block"),
    "mxfp4": ("mxfp4", "per_block", "mxfp4", "per_block"),
}
METHODS: dict[WeightMethod, str] = {"min-max": "minmax", "ssz": "ssz", "gptq": "gptq"}
SUBGRAPHS = ("norm-linear", "ov", "up-down")
TEXT_API, MULTIMODAL_API = "modelslim_v1", "multimodal_vlm_modelslim_v1"
IMAGES = "calibImages"  # shipped with the tool, whose multimodal adapters refuse text alone
# Why a survey cannot follow a recipe, by its apiversion or by the type of one of its steps.
_ONLINE = "transforms activations while the model runs, which a float model cannot hold"
UNMODELLED = {
    "modelslim_v0": "is the older format, whose algorithms run as one and save no float model",
    "modelslim_convert": "converts a stored model, and does not calibrate one",
    "float_sparse": "makes the weights sparse, which labkit does not model",
    "fa3_quant": "quantizes inside attention (FA3), which a survey does not model",
    "autoround_quant": "trains each weight's rounding, which labkit does not model",
    "svd_res": "adds low-rank layers, which a float model has no place for",
    "online_quarot": _ONLINE,
    "flatquant": _ONLINE,
    **dict.fromkeys(("module_func", "load", "saver"), "is one of the exporter's inner workings"),
}
MAX_PROCESSES = 1000  # anchors can make a short file hold any number
# patterns.py follows the tool's wcmatch only in the usual forms of these, so a plan has none.
_WCMATCH_ONLY = re.compile(r"[{\\]|\[[\^:]")


def _plain(pattern: str) -> str:
    if _WCMATCH_ONLY.search(pattern):
        raise ValueError(f"{pattern!r} must be written out with only *, ?, [0-9] and [!0-9]")
    return pattern


Pattern = Annotated[str, StringConstraints(max_length=200), AfterValidator(_plain)]
Everything = list[Literal["*"]] | None
Nothing = Annotated[list[str] | None, Field(max_length=0)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class QConfig(Closed):
    scope: str
    dtype: str
    symmetric: bool
    method: str
    ext: dict[str, Any] = {}

    @model_validator(mode="after")
    def _without_idle_options(self) -> "QConfig":
        """Drop the options that change nothing: the default axis, and a group where none is."""
        idle = {"axes"} if self.ext.get("axes") == -1 else set()
        idle |= {"group_size"} if self.scope == "per_channel" else set()
        self.ext = {key: value for key, value in self.ext.items() if key not in idle}
        return self

    def __str__(self) -> str:
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        options = "".join(f" with ext.{key}" for key in self.ext)
        return f"{symmetry} {self.dtype} {self.scope} by {self.method}{options}"


CACHE_QCONFIG = QConfig(scope="per_channel", dtype="int8", symmetric=True, method="minmax")


class LinearQConfig(Closed):
    act: QConfig = QConfig(scope="per_tensor", dtype="float", symmetric=True, method="none")
    weight: QConfig


class LinearQuant(Closed):
    qconfig: LinearQConfig
    include: list[Pattern] = ["*"]
    exclude: list[Pattern] = []


class IterSmooth(Closed):
    alpha: float = Field(0.9, gt=0, lt=1)
    scale_min: float = Field(1e-5, ge=1e-5, le=1e-5)
    symmetric: Literal[True] = True
    # Also on by default is linear-linear, which the adapters that smooth have none of.
    enable_subgraph_type: list[str] = list(SUBGRAPHS)
    include: Everything = None
    exclude: Nothing = None


class DynamicCache(Closed):
    qconfig: QConfig
    include: Everything = None
    exclude: Nothing = None


class Process(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    type: str


class ProcessGroup(Closed):
    configs: list[Process]


class Saver(Closed):
    type: Literal["ascendv1_saver", "compressed_tensors"]
    part_file_size: float | None = 4


class Spec(Closed):
    runner: str = "auto"  # how blocks are scheduled, which changes no result
    process: list[Process] = []
    save: list[Saver] = []
    dataset: str = "mix_calib.jsonl"
    default_text: str = ""  # the prompt for each calibration image


class PlanLabel(BaseModel):
    """msModelSlim lets metadata.label hold anything."""

    model_config = ConfigDict(protected_namespaces=())

    format: Any = None
    format_version: Any = None
    chip: str = ""
    model_type: str = ""
    calibration: str = ""  # the file of texts, where the dataset is one of images


class Metadata(BaseModel):
    label: PlanLabel = PlanLabel()


class PlanDocument(BaseModel):
    """Other keys at the top are where people keep their anchors."""

    apiversion: Literal["modelslim_v1", "multimodal_vlm_modelslim_v1"]
    metadata: Metadata = Metadata()
    spec: Spec


def ungrouped(processes: list[Process], source: object) -> Iterator[Process]:
    """Yield the processes in order, with each group replaced by its members."""
    waiting = processes[::-1]
    for _ in range(MAX_PROCESSES + 1):
        if not waiting:
            return
        process = waiting.pop()
        if process.type == "group":
            group = validated(ProcessGroup, process.model_extra, f"A group of {source}")
            waiting += reversed(group.configs)
        else:
            yield process
    raise LabError(f"{source} has over {MAX_PROCESSES} steps. Merge those with the same qconfig.")


def unmodelled(what: str, reason: str) -> LabError:
    """Return the error for a recipe that only the exporter can follow."""
    return LabError(
        f"{what} {reason}. So it cannot be surveyed: make it with `labkit export`, and measure "
        "that with `labkit evaluate`."
    )


def refuse_unmodelled(document: Any, source: object) -> None:
    """Refuse a recipe whose format a plan does not have, and say why."""
    if not isinstance(document, dict):
        return
    if (api := str(document.get("apiversion"))) == "multimodal_sd_modelslim_v1":
        raise LabError(f"{source} is for a diffusion model. labkit takes language models only.")
    if reason := UNMODELLED.get(api):
        raise unmodelled(f"{source} has apiversion {api}, which", reason)
    if isinstance(spec := document.get("spec"), dict) and spec.get("prior"):
        raise unmodelled(str(source), "has a prior stage, which a plan does not hold")


def step_objection(step: Mapping[str, Any]) -> str | None:
    """Return why neither labkit nor a float model can stand for a step, or None."""
    if step.get("online"):
        return _ONLINE
    if step.get("symmetric") is False:
        return "is asymmetric, and so gives the norms biases, which a float model has no place for"
    return UNMODELLED.get(step["type"])


def modelled_alpha(step: Mapping[str, Any]) -> float:
    """Return a step's strength if it is an iter_smooth that labkit models, or else 0."""
    settings = {key: value for key, value in step.items() if key != "type"}
    try:
        smooth = IterSmooth.model_validate(settings)
    except ValidationError:
        return 0.0
    whole = set(smooth.enable_subgraph_type) - {"linear-linear"} == set(SUBGRAPHS)
    return smooth.alpha if step["type"] == "iter_smooth" and whole else 0.0
