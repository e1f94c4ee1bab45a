"""Quantize every linear layer of a causal model, and find which ones do the damage."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.backends import choose_backend
from labkit.data.documents import read_text
from labkit.data.samples import BUNDLED
from labkit.data.tensors import read_dtype
from labkit.errors import LabError
from labkit.formats.records import dtype_name
from labkit.formats.sizes import ceil_div
from labkit.linear.recipes import Options, default_dtype, recipe_named
from labkit.linear.serving import LoadedLinear
from labkit.metrics import decibels, energy
from labkit.models.calibration import logits_of, model_type, quantize_layers
from labkit.models.layers import evaluating, linear_layers, swapped, watching, weight_of
from labkit.models.loading import load_model, windows
from labkit.models.report import Survey, with_fused
from labkit.progress import progress_bar

CALIBRATION_TOKENS = 2048
CURVE_TOKENS = 1024  # each point of the fallback curve costs a pass over these
SAMPLE_TOKENS = 128  # kept of each layer's input, for the matmul explorer


def survey(
    model: Any,
    text: str | Path | None = None,
    *,
    calibration: str | Path | None = None,
    tokens: int = 4096,
    window: int | None = None,
    recipe: str = "w8a8-dynamic",
    smooth: float = 0.0,
    rotate: bool = False,
    dtype: Any = None,
    chip: str | None = None,
    tokenizer: Any = None,
) -> Survey:
    """Calibrate on one text and judge on another. The model is left as it was, even if interrupted.

    `model` is a Hugging Face name, a folder or a loaded model. Each text is a string, a Path to
    a file, or None for a short bundled one. `window` defaults to 512, or the model's limit.
    """
    chosen = recipe_named(recipe)
    backend = choose_backend(chip, chosen.scheme.home_chip)
    if tokens < 2 or (window is not None and window < 2) or not 0 <= smooth <= 1:
        raise LabError("tokens and window must be 2 or more, and smooth must lie in 0..1.")
    texts = _text(text, "evaluation"), _text(calibration, "calibration")
    model, tokenizer, name = load_model(model, tokenizer)
    limit = getattr(model.config, "max_position_embeddings", None) or 2**31
    window = window or min(512, limit)
    if min(window, tokens) > limit:
        raise LabError(f"window is {window}, but {name} takes at most {limit} tokens at once.")
    judged = windows(tokenizer, texts[0], tokens, window, "evaluation")
    seen = windows(tokenizer, texts[1], CALIBRATION_TOKENS, min(window, limit), "calibration")
    options = Options(default_dtype(model.dtype, backend) if dtype is None else read_dtype(dtype))
    modules = linear_layers(model)
    with torch.no_grad(), evaluating(model):
        layers = quantize_layers(model, modules, seen, chosen, backend, options, smooth, rotate)
        totals, sqnr_db, inputs = _judge(model, modules, layers, judged)
        fallback = _fallback(
            model, modules, layers, judged[: ceil_div(CURVE_TOKENS, window)], list(sqnr_db)
        )
    means = totals / sum(ids.shape[1] - 1 for ids in judged)
    settings = {"recipe": recipe, "smooth": smooth, "rotate": rotate}
    settings |= {
        "dtype": dtype_name(options.dtype),
        "chip": "auto" if backend.measured else backend.chip.name,
    }
    return Survey(
        name,
        backend.label,
        settings,
        sum(ids.shape[1] for ids in judged),
        {"float": float(means[0].exp()), "quantized": float(means[1].exp())},
        float(means[2]),
        sqnr_db,
        fallback,
        {name: (x, weight_of(modules[name])) for name, x in inputs.items()},
        _unservable(layers),
        model_type(model),
    )


def _unservable(layers: dict[str, LoadedLinear]) -> str:
    """The first reason why the server could not serve a layer. One of each kind is asked."""
    kinds = {
        (each.layer.shape, each.layer.bias is None, each.placement): each
        for each in layers.values()
    }
    return next(filter(None, (each.unservable for each in kinds.values())), "")


def _text(given: str | Path | None, kind: str) -> str:
    if isinstance(given, str):
        if len(given) < 256 and given.endswith(".txt") and " " not in given:
            raise LabError(f"The {kind} text looks like a file name. Pass Path({given!r}).")
        return given
    return read_text(BUNDLED / f"{kind}.txt" if given is None else Path(given).expanduser())


def _judge(
    model: Any, modules: Mapping[str, Any], layers: dict[str, LoadedLinear], judged: list[Tensor]
) -> tuple[Tensor, dict[str, float], dict[str, Tensor]]:
    """The summed losses, each layer's SQNR (worst first), and a sample of each layer's input."""
    signal: dict[str, float] = defaultdict(float)
    noise: dict[str, float] = defaultdict(float)
    inputs: dict[str, Tensor] = {}

    def watch(name: str, x: Tensor, y: Tensor) -> None:
        signal[name] += energy(y.cpu())
        error = energy((layers[name](x).float() - y).cpu())
        noise[name] += math.inf if math.isnan(error) else error  # overflow ranks worst
        if name not in inputs:
            rows = x.reshape(-1, x.shape[-1])[:SAMPLE_TOKENS]
            inputs[name] = rows.to("cpu", torch.bfloat16, copy=True)

    totals = torch.zeros(3, dtype=torch.float64)
    for ids in progress_bar(judged, "Judging", unit="window"):
        with watching({name: modules[name] for name in layers}, watch):
            exact = logits_of(model, ids)
        with swapped(modules, layers):
            totals += _losses(exact, logits_of(model, ids), ids)
    sqnr_db = {name: decibels(signal[name], noise[name]) for name in signal}
    return totals, dict(sorted(sqnr_db.items(), key=lambda item: item[1])), inputs


def _fallback(
    model: Any,
    modules: Mapping[str, Any],
    layers: dict[str, LoadedLinear],
    judged: list[Tensor],
    worst_first: list[str],
) -> list[tuple[int, float]]:
    counts = [0, *(2**power for power in range(len(worst_first).bit_length() - 1))]
    spared = {
        len(names): set(names)
        for names in (with_fused(worst_first, n, model_type(model)) for n in counts)
    }
    spared.pop(len(worst_first), None)
    kl = dict.fromkeys(spared, 0.0)
    with progress_bar(None, "Sparing layers", total=len(judged) * len(kl), unit="pass") as bar:
        for ids in judged:
            exact = logits_of(model, ids)
            for count, names in spared.items():
                with swapped(modules, {n: layer for n, layer in layers.items() if n not in names}):
                    kl[count] += float(_losses(exact, logits_of(model, ids), ids)[2])
                bar.update()
    predictions = sum(ids.shape[1] - 1 for ids in judged)
    return [*((count, total / predictions) for count, total in kl.items()), (len(worst_first), 0.0)]


def _losses(exact: Tensor, quantized: Tensor, ids: Tensor) -> Tensor:
    """Sums over the predicted tokens: the float loss, the quantized loss, and KL."""
    totals = torch.zeros(3, dtype=torch.float64)
    pieces = (tensor.cpu().split(8) for tensor in (exact[:-1], quantized[:-1], ids[0, 1:, None]))
    for first, second, targets in zip(*pieces, strict=True):
        p, q = first.float().log_softmax(-1), second.float().log_softmax(-1)
        kl = (p.exp() * (p - q)).masked_fill(p.isinf(), 0).sum()
        totals += torch.stack([-p.gather(1, targets).sum(), -q.gather(1, targets).sum(), kl])
    return totals
