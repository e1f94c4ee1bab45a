"""A pass through SmolLM2-135M's blocks with every layer quantized, against a float pass."""

from collections.abc import Iterator

import torch

import labkit
from benchmarks.measure import Row, interleaved
from labkit.extras.models.calibration import Calibration, calibrated
from labkit.extras.models.loading import open_model
from labkit.extras.models.quantize import Setup, StageQuantizer, Target
from labkit.extras.models.serving import serving
from labkit.extras.models.texts import texts_of, windows
from labkit.files.samples import MODEL
from labkit.quant.layer_config import LayerConfig
from labkit.quant.recipes import RECIPES, Recipe


def block_times(calibration: Calibration, stage: str, recipe: Recipe) -> list[float]:
    """Quantized and float, in ms."""
    model, (flow,) = calibration.model, calibration.inputs(stage)
    target = Target(labkit.backend(recipe.scheme.home_chip), torch.bfloat16)
    setup = Setup(dict.fromkeys(model.layers, LayerConfig(recipe.name)))

    def quantized() -> None:
        with serving(model, stage, layers, None):
            model.step(stage, flow)

    with model.loaded(stage):
        layers = StageQuantizer(calibration, stage, target, [setup]).layers(setup)
        return interleaved(quantized, lambda: model.step(stage, flow), rounds=3)


def rows() -> Iterator[Row]:
    model = open_model(MODEL)
    window = windows(model, texts_of(None, "evaluation"), 512, 512, "evaluation")
    with calibrated(model, window, kv_cache=False) as calibration:
        for recipe in RECIPES.values():
            times = [block_times(calibration, stage, recipe) for stage in model.stages]
            ours, plain = map(sum, zip(*times, strict=True))
            work = f"SmolLM2-135M's blocks as `{recipe.name}`, 512 tokens"
            yield Row(work, f"{ours:.0f} ms", f"float32, {plain:.0f} ms", ours / plain, 2, False)
