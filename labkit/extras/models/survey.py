"""Quantize a causal model, and find which of its layers do the damage."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends import choose_backend
from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.extras.models.calibration import Calibration, calibrated
from labkit.extras.models.loading import open_model
from labkit.extras.models.measure import PlanTrial, measure, trial_notes, unreached_experts
from labkit.extras.models.model import Model, weight_share
from labkit.extras.models.plan import Plan, Step, export_objection, matches, read_plan
from labkit.extras.models.quantize import Setup, Target, can_quantize, size_bytes
from labkit.extras.models.sensitivity import KV_CACHE, estimate_sensitivity
from labkit.extras.models.survey_result import (
    Inputs,
    LayerScore,
    Reading,
    Sensitivity,
    Spared,
    Survey,
)
from labkit.extras.models.texts import (
    CALIBRATION_TOKENS,
    Text,
    check_sizes,
    count_tokens,
    files_among,
    texts_of,
    unseen,
    window_for,
)
from labkit.extras.models.tune_result import Tuned
from labkit.files.documents import existing
from labkit.files.tensors import read_dtype
from labkit.quant.layer_config import LayerConfig
from labkit.quant.recipes import default_dtype
from labkit.quant.transforms import checked_transforms, transform_keywords
from labkit.quant.weights import WeightMethod
from labkit.torch_defaults import standard_defaults

CURVE_TOKENS = 1024  # each point of the fallback curve costs a pass over these
_PLAN_TOKENS = 32768  # of a plan's own calibration texts
_DEFAULT = Plan((Step(LayerConfig("w8a8-dynamic")),))


@standard_defaults()
def survey(
    model: Any,
    text: Text = None,
    *,
    calibration: Text = None,
    tokens: int = 4096,
    calibration_tokens: int | None = None,
    window: int | None = None,
    plan: Plan | Tuned | str | os.PathLike[str] | None = None,
    recipe: str = "w8a8-dynamic",
    method: WeightMethod = "min-max",
    asymmetric: bool = False,
    group_size: int = 128,
    kv_cache: bool = False,
    exclude: str | Sequence[str] = (),
    dtype: Any = None,
    chip: str | None = None,
    tokenizer: Any = None,
    **transforms: float,
) -> Survey:
    """Calibrate and rank on one text, and judge on another. The model is never changed.

    `model` is a Hugging Face name, a folder or a loaded model. Each text is a string, a list of
    them, a Path, or None for a bundled one. `window` defaults to 512, or the model's limit.
    `plan` is what `tune` returned, or an msModelSlim YAML; it stands for `recipe` to `kv_cache`,
    and brings its calibration texts. `exclude` names layers to leave in float, wildcards allowed.
    `transforms` are those of `prepare`, such as smooth=0.5, and a plan stands for them too.
    """
    config = LayerConfig(recipe, method, asymmetric, group_size)
    chosen = _plan(plan, Plan((Step(config),), checked_transforms(transforms, "survey"), kv_cache))
    homes = [step.config.definition.scheme.home_chip for step in chosen.steps]
    backend = choose_backend(chip, chosen.chip or ("950" if "950" in homes else "A2"))
    check_sizes(
        window, tokens, CALIBRATION_TOKENS if calibration_tokens is None else calibration_tokens
    )
    own_texts = chosen.calibration if calibration is None else ()
    if plan is not None and calibration is None and not own_texts:
        raise LabError(
            "The plan's calibration texts were not found, and its scales depend on them. Put the "
            "file that its YAML names as `dataset` beside that YAML, or give `calibration` "
            "(--calibration FILE)."
        )
    texts = texts_of(text, "evaluation"), own_texts or texts_of(calibration, "calibration")
    sources = (*files_among(text, calibration), *chosen.sources)

    opened = open_model(model, tokenizer)
    window = window_for(opened, window, tokens)
    of_text = _reading(text, tokens, window)
    of_calibration = _reading(
        calibration, calibration_tokens or CALIBRATION_TOKENS, window, spread=True
    )
    if own_texts:  # whole, as the exporter will take them
        limits = calibration_tokens or _PLAN_TOKENS, opened.max_window
        of_calibration = _reading(next(iter(chosen.sources), own_texts), *limits, spread=True)
    judged = of_text.windows(opened, texts[0], "evaluation")
    seen = of_calibration.windows(opened, texts[1], "calibration")
    runs_in = default_dtype(opened.dtype, backend) if dtype is None else read_dtype(dtype)
    for step in chosen.steps:
        replace(step.config, dtype=runs_in)  # refuses a bad dtype before the work starts
    chosen = replace(chosen.without(_excluded(opened, exclude)), calibration=())
    configs = chosen.configs(opened.layers, opened.architecture)
    if not configs and not chosen.kv_cache:
        raise LabError(f"That leaves every layer of {opened.name} in float. Check the names.")
    inputs = Inputs(
        source=opened.source,
        plan=chosen,
        judged=[ids[0].tolist() for ids in judged],
        calibration=[ids[0].tolist() for ids in seen],
        readings={"judged": of_text, "calibration": of_calibration},
    )
    with calibrated(opened, seen, chosen.kv_cache) as found:
        result = _survey(found, Target(backend, runs_in), inputs, configs, judged)
    if shared := count_tokens(judged) - count_tokens(unseen(opened, judged, seen)):
        result.notes.append(
            f"The two texts overlap in {shared:,} of the judged tokens, so new text may fare worse."
        )
    result._model, result._sources = opened, sources
    return result


def _reading(text: Text, tokens: int, window: int, spread: bool = False) -> Reading:
    file = "".join(map(str, files_among(text)))
    return Reading(tokens=tokens, window=window, spread=spread, bundled=text is None, file=file)


def _plan(given: Any, from_options: Plan) -> Plan:
    if given is None:
        return from_options
    if from_options != _DEFAULT:
        raise LabError(
            "A plan sets the recipe, its options, transforms and KV cache. Leave those out."
        )
    if isinstance(given, Tuned):
        return given.plan
    return given if isinstance(given, Plan) else read_plan(existing(given))


def _excluded(model: Model, exclude: str | Sequence[str]) -> list[str]:
    """Return the layers that the patterns name, with those that must share their scheme."""
    patterns = [exclude] if isinstance(exclude, str) else exclude
    if not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        raise LabError("exclude takes layers' names, such as an earlier survey's exclude(4).")
    groups = model.architecture.scheme_groups(model.layers)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in (*groups, *model.layers)):
            raise LabError(
                f"exclude has {pattern!r}, which names no layer. Names are like "
                f"{next(iter(model.layers))}, and * stands for any text."
            )
    return [
        layer
        for group, layers in groups.items()
        if any(matches(name, patterns) for name in (group, *layers))
        for layer in layers
    ]


def _survey(
    calibration: Calibration,
    target: Target,
    inputs: Inputs,
    configs: Mapping[str, LayerConfig],
    judged: list[Tensor],
) -> Survey:
    """Rank the groups on the calibration text, then measure the plan and its fallback curve."""
    model, backend = calibration.model, target.backend
    plan, in_float = inputs.plan, [name for name in model.layers if name not in configs]
    configs = {name: c for name, c in configs.items() if can_quantize(calibration, name, c)}
    setup = Setup(configs, plan.kv_cache)
    (kl,) = estimate_sensitivity(calibration, target, [setup])
    ranking = [
        Sensitivity(name=name, layers=sorted(layers), kl=sum(kl.get(layer, 0) for layer in layers))
        for name, layers in model.architecture.scheme_groups(configs).items()
    ]
    ranking.sort(key=lambda group: -group.kl)

    seen = [flow.ids for flow in calibration.outputs]
    whole = PlanTrial(setup, range(len(judged)), by_layer=True)
    check = PlanTrial(setup, range(len(judged), len(judged) + len(seen)))
    short = range(min(len(judged), ceil_div(CURVE_TOKENS, judged[0].shape[1])))
    counts = sorted(
        {0, *(2**power for power in range(len(ranking).bit_length() - 1)), len(ranking)}
    )
    curve = {count: PlanTrial(_sparing(setup, ranking[:count]), short) for count in counts}
    if short == whole.windows:
        curve[0] = whole
    measure(
        calibration, target, judged + seen, list(dict.fromkeys([whole, check, *curve.values()]))
    )

    layers = [LayerScore(name=name, **vars(error)) for name, error in whole.layers.items()]
    settings = {
        "recipe": " + ".join(dict.fromkeys(c.label for c in configs.values())) or "float",
        **transform_keywords(plan.transforms),
        "asymmetric": any(config.has_zero_point for config in configs.values()),
        "kv_cache": plan.kv_cache,
        "dtype": dtype_name(target.dtype),
        "chip": "auto" if backend.measured else backend.chip.name,
    }
    return Survey(
        model=model.source or model.name,
        origin=backend.label,
        settings=settings,
        tokens=count_tokens(judged),
        perplexity=whole.score.perplexity,
        kl=whole.score.kl,
        layers=sorted(layers, key=lambda layer: layer.sqnr_db),
        curve=[_spared(model, setup, count, trial) for count, trial in curve.items()],
        unservable=whole.unservable,
        model_type=model.model_type,
        ranking=ranking,
        in_float=in_float,
        estimated_kl=sum(kl.values()),
        calibration_kl=check.score.kl,
        kv_cache_kl=kl.get(KV_CACHE),
        quantized_share=weight_share(model, configs),
        unreached_experts=unreached_experts(calibration),
        routing_changes=whole.rerouted / whole.routings if whole.routings else None,
        notes=[
            *_estimate_notes(sum(kl.values()), check.score.kl),
            *_export_notes(model, target, plan, setup),
            *trial_notes(calibration, target, whole),
        ],
        inputs=inputs,
    )


def _sparing(setup: Setup, groups: Sequence[Sensitivity]) -> Setup:
    spared = {name for group in groups for name in group.layers}
    return replace(setup, configs={n: c for n, c in setup.configs.items() if n not in spared})


def _spared(model: Model, setup: Setup, count: int, trial: PlanTrial) -> Spared:
    return Spared(
        groups_in_float=count,
        layers_in_float=len(setup.configs) - len(trial.setup.configs),
        kl=trial.score.kl,
        perplexity=trial.score.perplexity["quantized"],
        size_bytes=size_bytes(model, trial.setup.configs),
    )


_ROUGH = 1.5  # the factor between an estimate and its measurement past which we warn


def _estimate_notes(estimated: float, measured: float) -> list[str]:
    if measured / _ROUGH <= estimated <= measured * _ROUGH:
        return []
    return [
        "The estimates do not add up to a full pass's KL, so the ranking is rough: they assume "
        "small errors, and unchanged routing. The curve comes from full passes."
    ]


def _static_objection(model: Model, target: Target) -> str | None:
    """Say if deq_scale's type, which the exporter picks by the stored dtype, cannot be served."""
    if (model.dtype == torch.bfloat16) == (target.dtype == torch.bfloat16):
        return None
    return (
        f"Static W8A8 exported from a {dtype_name(model.dtype)} model cannot be served in "
        f"{dtype_name(target.dtype)}. Save the model in that dtype first."
    )


def _export_notes(model: Model, target: Target, plan: Plan, setup: Setup) -> list[str]:
    """Return sentences on where an export would differ from what was surveyed."""
    configs = list(dict.fromkeys(setup.configs.values()))
    notes = [export_objection(config) for config in configs]
    if any(config.definition.scheme.is_static for config in configs):
        notes.append(_static_objection(model, target))
    for transform in plan.transforms:
        if not transform.exportable:
            notes.append(
                f"{transform.keyword} is not exportable: no server applies this {transform.noun}."
            )
    if plan.smooth and not model.architecture.adapter.smooths:
        notes.append(f"msModelSlim may smooth other layers of {model.model_type} than these.")
    return list(filter(None, notes))
