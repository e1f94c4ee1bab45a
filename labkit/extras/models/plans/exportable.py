"""What msModelSlim 26.1.0 can export, and through which of its model adapters."""

from dataclasses import dataclass

from labkit.extras.models.plans.plan import Choice
from labkit.quant.recipes import recipe_named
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


@dataclass(frozen=True)
class Adapter:
    name: str  # msModelSlim's --model_type
    smooths: bool = False  # its iter_smooth takes the pairs of layers that labkit's does
    caches: bool = False  # dynamic_cache works


_ADAPTERS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Adapter("Qwen3-8B", True, True)),
    "qwen3_moe": Adapter("Qwen3-30B", True, True),
    # These are from msModelSlim's config.ini, and have not been run.
    "deepseek_v3": Adapter("DeepSeek-V3"),
    "deepseek_v32": Adapter("DeepSeek-V3.2"),
    "deepseek_v4": Adapter("DeepSeek-V4-Flash"),
    "glm4_moe": Adapter("GLM-4.5"),
    "glm_moe_dsa": Adapter("GLM-5"),
    "kimi_k2": Adapter("Kimi-K2-Instruct-0905"),
    "longcat_flash": Adapter("LongCat-Flash-Chat"),
    "minimax_m2": Adapter("MiniMax-M2.7"),
    "qwen3_5": Adapter("Qwen3.5-27B"),
    "qwen3_5_moe": Adapter("Qwen3.5-35B-A3B"),
    "qwen3_next": Adapter("Qwen3-Next-80B-A3B-Instruct"),
    "step3p5": Adapter("Step-3.5-Flash"),
}


def adapter_for(model_type: str) -> Adapter:
    """From the model_type of a config.json."""
    return _ADAPTERS.get(model_type.removesuffix("_text"), Adapter("default"))


def export_objection(choice: Choice) -> str:
    """Why msModelSlim cannot export this under a tag that vllm-ascend serves, or ""."""
    recipe = recipe_named(choice.recipe)
    if choice.recipe == "fp8":
        return (
            "msModelSlim tags fp8 as WFP8AFP8_DYNAMIC, which the server does not load. Use mxfp8."
        )
    if choice.recipe not in FORMATS:
        return f"msModelSlim cannot export {choice.recipe}. Choose from {', '.join(FORMATS)}."
    if choice.method not in METHODS:
        return f"msModelSlim has no method {choice.method}. Choose from {', '.join(METHODS)}."
    if choice.method != "min-max" and not recipe.takes_methods:
        return f"{choice.method} needs integer weights. Use min-max for {choice.recipe}."
    return ""
