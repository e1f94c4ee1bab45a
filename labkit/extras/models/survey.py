"""Quantize a causal model, and find which of its layers do the damage."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.extras.models.calibration import Calibration, calibrated
from labkit.extras.models.devices import backend_beside, choose_device, placed
from labkit.extras.models.expert_limits import experts_fault
from labkit.extras.models.layers import is_linear
from labkit.extras.models.loading import open_model
from labkit.extras.models.measure import PlanTrial, measure, trial_notes, unreached_experts
from labkit.extras.models.model import Model, weight_share
from labkit.extras.models.patterns import matches
from labkit.extras.models.plan import Plan, Step, export_objection, needs_data
from labkit.extras.models.plan_yaml import read_plan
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
    as_strings,
    cache_note,
    check_sizes,
    count_tokens,
    decoded,
    files_among,
    texts_of,
    unjudged_notes,
    unseen,
    window_for,
)
from labkit.extras.models.transformed import can_transform, transformed
from labkit.extras.models.tune_result import Tuned
from labkit.files.tensors import read_dtype
from labkit.quant.layer_config import LayerConfig
from labkit.quant.recipes import default_dtype
from labkit.quant.transforms import checked_transforms, transform_keywords
from labkit.quant.weights import WeightMethod
from labkit.torch_defaults import standard_defaults

CURVE_TOKENS = 1024  # each point of the fallback curve costs a pass over these
_PLAN_TOKENS = 32768  # of a plan's own calibration texts
_LISTED = 5  # of the patterns that match nothing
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
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    **transforms: float,
) -> Survey:
    """Calibrate and rank on one text, and judge on another. The model is never changed.

    `model` is a Hugging Face name, a folder or a loaded model. Each text is a string, a list of
    them, a Path, or None for a bundled one. `window` defaults to 512, or the model's limit.
    `plan` is what `tune` returned, an msModelSlim YAML or the name of a recipe that it ships. It
    stands for `recipe` to `kv_cache`, and brings its calibration texts. msModelSlim itself applies
    its pre-steps, such as quarot. `exclude` names layers to leave in float, wildcards allowed.
    `transforms` are those of `prepare`, such as smooth=0.5, and a plan stands for them too.
    `device` is where the float passes and gradients run: "cpu", "cuda" or "npu".
    """
    config = LayerConfig(recipe, method, asymmetric, group_size)
    chosen = _plan(plan, Plan((Step(config),), checked_transforms(transforms, "survey"), kv_cache))
    homes = [step.config.definition.scheme.home_chip for step in chosen.steps]
    place = choose_device(device)
    backend = backend_beside(place, chip, chosen.chip or ("950" if "950" in homes else "A2"))
    check_sizes(
        window, tokens, CALIBRATION_TOKENS if calibration_tokens is None else calibration_tokens
    )
    own_texts = chosen.calibration if calibration is None else ()
    texts = texts_of(text, "evaluation"), own_texts or texts_of(calibration, "calibration")
    sources = (*files_among(text, calibration), *chosen.sources)

    opened = open_model(model, tokenizer, trust_remote_code=trust_remote_code)
    on_images = opened.architecture.adapter.multimodal
    if plan is not None and calibration is None and not (own_texts or on_images):
        raise LabError(
            "The plan's calibration texts were not found, and its scales depend on them. Put the "
            "file that its YAML names as `dataset` beside that YAML, or give `calibration` "
            "(--calibration FILE)."
        )
    window = window_for(opened, window, tokens, chosen.kv_cache)
    of_text = _reading(text, tokens, window, joined=chosen.kv_cache)
    of_calibration = _reading(
        calibration, calibration_tokens or CALIBRATION_TOKENS, window, True, chosen.kv_cache
    )
    if own_texts:  # whole, as the exporter will take them
        limits = calibration_tokens or _PLAN_TOKENS, opened.max_window
        of_calibration = _reading(next(iter(chosen.sources), own_texts), *limits, spread=True)
    judged = of_text.windows(opened, texts[0], "evaluation")
    seen = of_calibration.windows(opened, texts[1], "calibration")
    runs_in = default_dtype(opened.dtype, backend) if dtype is None else read_dtype(dtype)
    for step in chosen.steps:
        replace(step.config, dtype=runs_in)  # refuses a bad dtype before the work starts
    notes = [] if plan is None else _pattern_notes(opened, chosen)
    if plan is not None and not opened.architecture.adapter.smooths and can_transform(opened):
        chosen = chosen.smoothed_by_exporter()  # its pairs of layers are not labkit's
    chosen = replace(chosen.without(_excluded(opened, exclude)), calibration=())
    configs = chosen.configs_for(opened)
    if not configs and not chosen.kv_cache:
        problem = f"That leaves every layer of {opened.name} in float. Check the names."
        raise LabError(" ".join([problem, *notes]))
    for note in notes:  # now, before the long work
        warnings.warn(note, stacklevel=3)
    seen_ids, subject, key = [ids[0].tolist() for ids in seen], opened, ""
    if chosen.pre_steps:
        whole = own_texts if calibration_tokens is None else ()
        samples = as_strings(opened.tokenizer, whole) or decoded(opened.tokenizer, seen_ids)
        made = transformed(opened, chosen.pre_steps, samples, trust_remote_code)
        subject, key = made.model, made.folder.name
        notes.append(made.note)
    inputs = Inputs(
        source=opened.source,
        plan=chosen,
        judged=[ids[0].tolist() for ids in judged],
        calibration=seen_ids,
        readings={"judged": of_text, "calibration": of_calibration},
        transformed=key,
    )
    with calibrated(placed(subject, place), seen, chosen.kv_cache) as found:
        original = found.model if subject is opened else placed(opened, place)
        result = _survey(found, original, Target(backend, runs_in), inputs, configs, judged)
    result.notes.extend([*notes, *unjudged_notes(opened, texts[0], tokens)])
    if chosen.kv_cache:
        result.notes.append(cache_note(opened, judged))
    if shared := count_tokens(judged) - count_tokens(unseen(opened, judged, seen)):
        result.notes.append(
            f"The two texts overlap in {shared:,} of the judged tokens, so new text may fare worse."
        )
    result._model, result._sources = subject, sources
    return result


def _reading(
    text: Text, tokens: int, window: int, spread: bool = False, joined: bool = False
) -> Reading:
    file = "".join(map(str, files_among(text)))
    return Reading(
        tokens=tokens, window=window, spread=spread, joined=joined, bundled=text is None, file=file
    )


def _plan(given: Any, from_options: Plan) -> Plan:
    if given is None:
        return from_options
    if from_options != _DEFAULT:
        raise LabError(
            "A plan sets the recipe, its options, transforms and KV cache. Leave those out."
        )
    if isinstance(given, Tuned):
        return given.plan
    return given if isinstance(given, Plan) else read_plan(given)


def _pattern_notes(model: Model, plan: Plan) -> list[str]:
    """Return sentences on the patterns that name nothing, or name layers that stay in float."""
    notes = []
    if idle := plan.unmatched(model):
        more = f" and {len(idle) - _LISTED} more" if len(idle) > _LISTED else ""
        notes.append(
            f"No layer matches the plan's {', '.join(map(repr, idle[:_LISTED]))}{more}. "
            f"The checkpoint's names are like {model.stored_name([*model.layers][-1])}."
        )
    kept = (name for name in model.float_layers if is_linear(model.module.get_submodule(name)))
    if taken := [n for n in map(model.stored_name, kept) if any(s.takes(n) for s in plan.steps)]:
        notes.append(
            f"The plan quantizes {len(taken):,} layers that the survey leaves in float, such as "
            f"{taken[0]}. `labkit evaluate` checks an export of it."
        )
    return notes


def _excluded(model: Model, exclude: str | Sequence[str]) -> list[str]:
    """Return the stored names of the layers meant, and of those that must share their scheme."""
    patterns = [exclude] if isinstance(exclude, str) else exclude
    if not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        raise LabError("exclude takes layers' names, such as an earlier survey's exclude(4).")
    groups = model.architecture.scheme_groups(model.layers)
    spellings = {g: [g, *layers, *map(model.stored_name, layers)] for g, layers in groups.items()}
    for pattern in patterns:
        if not any(matches(name, [pattern]) for names in spellings.values() for name in names):
            raise LabError(
                f"exclude has {pattern!r}, which names no layer. Names are like "
                f"{next(iter(model.layers))}, and * stands for any text."
            )
    return [
        model.stored_name(layer)
        for group, layers in groups.items()
        if any(matches(name, patterns) for name in spellings[group])
        for layer in layers
    ]


def _survey(
    calibration: Calibration,
    original: Model,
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
    trials = list(dict.fromkeys([whole, check, *curve.values()]))
    measure(calibration, target, judged + seen, trials, original)

    floor = curve[len(ranking)].score.kl if plan.pre_steps and not plan.kv_cache else 0.0
    layers = [LayerScore(name=name, **vars(error)) for name, error in whole.layers.items()]
    settings = {
        "recipe": " + ".join(dict.fromkeys(c.label for c in configs.values())) or "float",
        **transform_keywords(plan.transforms),
        "asymmetric": any(config.has_zero_point for config in configs.values()),
        "kv_cache": plan.kv_cache,
        **({"pre_steps": [step.type for step in plan.pre_steps]} if plan.pre_steps else {}),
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
        unservable=whole.unservable or _unservable_experts(model, target, configs),
        model_type=model.model_type,
        ranking=ranking,
        in_float=in_float,
        stored_names={n: model.stored_name(n) for n in model.layers if model.stored_name(n) != n},
        float_patterns=list(original.float_patterns),
        estimated_kl=sum(kl.values()),
        calibration_kl=check.score.kl,
        kv_cache_kl=kl.get(KV_CACHE),
        quantized_share=weight_share(model, configs),
        unreached_experts=unreached_experts(calibration),
        routing_changes=whole.rerouted / whole.routings if whole.routings else None,
        notes=[
            *_estimate_notes(sum(kl.values()) + floor, check.score.kl),
            *([f"The pre-steps alone give a KL of {floor:.2g}."] if floor > 0 else []),
            *_export_notes(model, target, plan, setup),
            *trial_notes(calibration, target, whole),
        ],
        inputs=inputs,
    )


def _unservable_experts(model: Model, target: Target, configs: Mapping[str, LayerConfig]) -> str:
    for config in dict.fromkeys(configs.values()):
        layers = [name for name in configs if configs[name] == config]
        if fault := experts_fault(model, layers, config, target):
            return fault
    return ""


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
    if model.architecture.adapter.multimodal and (plan.smooth or any(map(needs_data, configs))):
        notes.append("msModelSlim calibrates this model on images too, and the survey on text.")
    if plan.smooth and not model.architecture.adapter.smooths:
        notes.append(f"msModelSlim may smooth other layers of {model.model_type} than these.")
    return list(filter(None, notes))
