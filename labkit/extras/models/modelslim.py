"""The part of msModelSlim 26.1.0's configuration that a plan can express, with its defaults."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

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
MAX_PROCESSES = 1000  # anchors can make a short file hold any number
# msModelSlim matches with wcmatch, which reads these otherwise than plan.matches does.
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


class PlanLabel(BaseModel):
    """msModelSlim lets metadata.label hold anything."""

    model_config = ConfigDict(protected_namespaces=())

    format: Any = None
    format_version: Any = None
    chip: str = ""
    model_type: str = ""


class Metadata(BaseModel):
    label: PlanLabel = PlanLabel()


class PlanDocument(BaseModel):
    """Other keys at the top are where people keep their anchors."""

    apiversion: Literal["modelslim_v1"]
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
            waiting += validated(ProcessGroup, process.model_extra, f"A group of {source}").configs[
                ::-1
            ]
        else:
            yield process
    raise LabError(f"{source} has over {MAX_PROCESSES} steps. Merge those with the same qconfig.")


def alpha_of(smooth: IterSmooth, where: str) -> float:
    """Return iter_smooth's strength, if it smooths the pairs of layers that a plan does."""
    if set(smooth.enable_subgraph_type) - {"linear-linear"} != set(SUBGRAPHS):
        raise LabError(
            f"{where} has enable_subgraph_type {smooth.enable_subgraph_type}. "
            f"A plan smooths all of {', '.join(SUBGRAPHS)}, so list those."
        )
    return smooth.alpha
