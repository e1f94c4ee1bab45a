"""The part of msModelSlim's configuration that a plan can express, with msModelSlim's defaults."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from labkit.errors import LabError
from labkit.extras.models.plans.exportable import FORMATS, METHODS, export_objection
from labkit.extras.models.plans.plan import Choice, Plan, Step
from labkit.files.documents import validated
from labkit.quant.recipes import recipe_named
from labkit.quant.weights import needs_hessian

# The head and the routers are Linear modules, but the server loads them in float.
ALWAYS_FLOAT = ("lm_head", "*.gate", "*.router", "*.shared_expert_gate")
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


class Quantizer(Closed):
    scope: str
    dtype: str
    symmetric: bool
    method: str
    ext: dict[str, Any] = {}

    def __str__(self) -> str:
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        options = "".join(f" with ext.{key}" for key in self.ext)
        return f"{symmetry} {self.dtype} {self.scope} by {self.method}{options}"


_CACHE = Quantizer(scope="per_channel", dtype="int8", symmetric=True, method="minmax")


class Quantizers(Closed):
    act: Quantizer = Quantizer(scope="per_tensor", dtype="float", symmetric=True, method="none")
    weight: Quantizer


class LinearQuant(Closed):
    qconfig: Quantizers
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
    qconfig: Quantizer
    include: Everything = None
    exclude: Nothing = None


class Process(BaseModel):
    model_config = ConfigDict(extra="allow")
    type: str


class Group(Closed):
    configs: list[Process]


class Saver(Closed):
    type: Literal["ascendv1_saver", "compressed_tensors"]
    part_file_size: float | None = 4


class Spec(Closed):
    runner: str = "auto"  # how blocks are scheduled, which changes no result
    process: list[Process] = []
    save: list[Saver] = []
    dataset: str = "mix_calib.jsonl"


def processes_of(plan: Plan) -> list[dict[str, Any]]:
    """The plan as the list under spec.process."""
    if plan.rotate:
        raise LabError("rotate is not exportable. Make the plan without it, or smooth instead.")
    processes: list[dict[str, Any]] = []
    if plan.smooth:
        smooth = {"alpha": float(plan.smooth), "enable_subgraph_type": list(SUBGRAPHS)}
        validated(IterSmooth, smooth, "The plan's smoothing")
        processes.append({"type": "iter_smooth", **smooth, "include": ["*"]})
    # A step leaves layers that return float32, and a 16-bit model cannot run again after that. So
    # all that needs a run is one group. The later steps do not disturb what it measures.
    linear = [_linear_quant(step) for step in plan.steps]
    run = max((n for n, step in enumerate(plan.steps, 1) if _needs_data(step.choice)), default=0)
    together = linear[:run]
    if plan.kv_cache:
        qconfig = _CACHE.model_dump(exclude_defaults=True)
        together.append({"type": "dynamic_cache", "qconfig": qconfig, "include": ["*"]})
    if together:
        processes.append({"type": "group", "configs": together})
    return processes + linear[run:]


def _linear_quant(step: Step) -> dict[str, Any]:
    if objection := export_objection(step.choice):
        raise LabError(f"The plan is not exportable: {objection}")
    linear = {
        "qconfig": _quantizers(step.choice).model_dump(exclude_defaults=True),
        "include": list(step.include),
        "exclude": [*step.exclude, *ALWAYS_FLOAT],
    }
    validated(LinearQuant, linear, f"The plan's {step.choice.label} step")
    return {"type": "linear_quant", **linear}


def _needs_data(choice: Choice) -> bool:
    return recipe_named(choice.recipe).scheme.is_static or needs_hessian(choice.method)


def plan_of(processes: list[Process], source: object) -> Plan:
    steps: list[Step] = []
    smooth, kv_cache = 0.0, False
    for process in _ungrouped(processes, source):
        where = f"The {process.type} step of {source}"
        if process.type == "linear_quant":
            steps.append(_step(validated(LinearQuant, process.model_extra, where), where))
        elif process.type == "iter_smooth":
            if smooth or steps or kv_cache:
                raise LabError(f"{where} must come first, and only once, to be read as a plan.")
            smooth = _alpha(validated(IterSmooth, process.model_extra, where), where)
        elif process.type == "dynamic_cache":
            cache = validated(DynamicCache, process.model_extra, where).qconfig
            if cache != _CACHE:
                raise LabError(f"{where} is {cache}. A plan's KV cache must be {_CACHE}.")
            kv_cache = True
        else:
            raise LabError(
                f"{source} has a {process.type} step, but a plan holds only iter_smooth, "
                "linear_quant and dynamic_cache. Remove it, or export it and use labkit evaluate."
            )
    return Plan(tuple(steps), smooth, kv_cache)


def _ungrouped(processes: list[Process], source: object) -> Iterator[Process]:
    waiting = processes[::-1]
    for _ in range(MAX_PROCESSES + 1):
        if not waiting:
            return
        process = waiting.pop()
        if process.type == "group":
            waiting += validated(Group, process.model_extra, f"A group of {source}").configs[::-1]
        else:
            yield process
    raise LabError(f"{source} has over {MAX_PROCESSES} steps. Merge those with the same qconfig.")


def _alpha(smooth: IterSmooth, where: str) -> float:
    if set(smooth.enable_subgraph_type) - {"linear-linear"} != set(SUBGRAPHS):
        raise LabError(
            f"{where} has enable_subgraph_type {smooth.enable_subgraph_type}. "
            f"A plan smooths all of {', '.join(SUBGRAPHS)}, so list those."
        )
    return smooth.alpha


def _step(linear: LinearQuant, where: str) -> Step:
    every = (Choice(*parts) for parts in product(FORMATS, METHODS, (False, True)))
    exportable = (choice for choice in every if not export_objection(choice))
    choice = next((c for c in exportable if _quantizers(c) == linear.qconfig), None)
    if choice is None:
        raise LabError(
            f"{where} has weights {linear.qconfig.weight} and activations {linear.qconfig.act}, "
            f"which a plan cannot express. Its recipes are {', '.join(FORMATS)}."
        )
    exclude = tuple(linear.exclude)
    if exclude[-len(ALWAYS_FLOAT) :] == ALWAYS_FLOAT:
        exclude = exclude[: -len(ALWAYS_FLOAT)]
    return Step(choice, tuple(linear.include), exclude)


def _quantizers(choice: Choice) -> Quantizers:
    act_dtype, act_scope, dtype, scope = FORMATS[choice.recipe]
    weight = Quantizer(scope=scope, dtype=dtype, symmetric=True, method=METHODS[choice.method])
    if act_dtype == "float":
        return Quantizers(weight=weight)
    symmetric = not (choice.asymmetric and act_scope == "per_tensor")
    act = Quantizer(scope=act_scope, dtype=act_dtype, symmetric=symmetric, method="minmax")
    return Quantizers(act=act, weight=weight)
