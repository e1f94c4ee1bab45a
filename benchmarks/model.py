"""A pass through SmolLM2-135M with every linear layer quantized, against a float pass."""

from collections.abc import Iterator

import torch

import labkit
from benchmarks.measure import Row, interleaved
from labkit.data.samples import BUNDLED, MODEL
from labkit.linear.recipes import RECIPES, Options, Recipe
from labkit.models.calibration import logits_of, quantize_layers
from labkit.models.layers import linear_layers, swapped
from labkit.models.loading import load_model, windows


def rows() -> Iterator[Row]:
    model, tokenizer, _ = load_model(MODEL)
    text = (BUNDLED / "evaluation.txt").read_text(encoding="utf-8")
    ids, modules = windows(tokenizer, text, 512, 512, "evaluation")[0], linear_layers(model)

    @torch.no_grad()
    def row(recipe: Recipe) -> Row:
        npu, options = labkit.backend(recipe.scheme.home_chip), Options(torch.bfloat16)
        layers = quantize_layers(model, modules, [ids], recipe, npu, options, 0, False)

        def quantized() -> None:
            with swapped(modules, layers):
                logits_of(model, ids)

        ours, plain = interleaved(quantized, lambda: logits_of(model, ids), rounds=3)
        work = f"SmolLM2-135M as `{recipe.name}`, {ids.shape[1]} tokens"
        return Row(work, f"{ours:.0f} ms", f"float32, {plain:.0f} ms", ours / plain, 2, False)

    yield from map(row, RECIPES.values())
