"""What a survey found."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from labkit.data.documents import dump_json, read_json, stamp, stored, write_file
from labkit.errors import LabError
from labkit.linear.fusion import scheme_groups

VERSION = 2  # version 1 has no "unservable" or "model_type"


@dataclass(frozen=True, eq=False)
class Survey:
    model: str
    origin: str  # says whether the layers were modelled or measured
    settings: dict[str, Any]  # recipe, smooth, rotate, chip and dtype
    tokens: int
    perplexity: dict[str, float]  # "float" and "quantized"
    kl: float  # of the quantized model from the float one, in nats per token
    sqnr_db: dict[str, float]  # of each layer alone, on the float model's inputs; worst first
    fallback: list[tuple[int, float]]  # KL when this many of the worst layers stay in float
    # A sample of each layer's input, and its weight. A survey read from a file has none.
    tensors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    unservable: str = ""  # why vllm-ascend could not serve these layers, if it could not
    model_type: str = ""

    def __repr__(self) -> str:
        worst = [f"{value:7.1f} dB  {name}" for name, value in list(self.sqnr_db.items())[:10]]
        title = f"{self.model} as {self.settings['recipe']}, {self.origin}"
        return "\n".join([title, self.summary, "Worst layers:", *worst])

    @property
    def summary(self) -> str:
        text = (
            f"Perplexity {self.perplexity['float']:.2f} in float and "
            f"{self.perplexity['quantized']:.2f} quantized; KL {self.kl:.3g} nats per token, "
            f"on {self.tokens:,} tokens."
        )
        return (
            f"{text} The server could not serve it: {self.unservable}" if self.unservable else text
        )

    def exclude(self, count: int) -> list[str]:
        """The `count` worst layers, with the layers that a server fuses with them."""
        return with_fused(list(self.sqnr_db), count, self.model_type)

    def exclude_yaml(self, count: int) -> str:
        """That list as the `exclude` key of an msModelSlim linear_quant step."""
        lines = [f"\n  - {json.dumps(name)}" for name in self.exclude(count)]
        return f"exclude:{''.join(lines) or ' []'}\n"

    def to_dict(self) -> dict[str, Any]:
        plain = (
            "model",
            "origin",
            "settings",
            "tokens",
            "perplexity",
            "kl",
            "unservable",
            "model_type",
        )
        return stamp("survey", VERSION) | {
            **{name: getattr(self, name) for name in plain},
            "layers": [{"name": name, "sqnr_db": value} for name, value in self.sqnr_db.items()],
            "fallback": [{"layers_in_float": count, "kl": kl} for count, kl in self.fallback],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the numbers as JSON, which labkit.explore("survey", survey=path) opens."""
        write_file(Path(path), dump_json(self.to_dict()).encode())


def with_fused(worst_first: list[str], count: int, model_type: str) -> list[str]:
    if count < 0:
        raise LabError(f"The number of layers to exclude is {count}, but must be 0 or more.")
    chosen = set(worst_first[:count])
    groups = scheme_groups(worst_first, model_type).values()
    return [name for group in groups if chosen.intersection(group) for name in sorted(group)]


def as_survey(source: Survey | Path | dict[str, Any]) -> Survey:
    """From a survey, its saved file, or the JSON object in that."""
    if isinstance(source, Survey):
        return source
    document = read_json(source) if isinstance(source, Path) else source
    with stored(document, "survey", VERSION, source if isinstance(source, Path) else "The survey"):
        return Survey(
            str(document["model"]),
            str(document["origin"]),
            dict(document["settings"]),
            int(document["tokens"]),
            {name: float(document["perplexity"][name]) for name in ("float", "quantized")},
            float(document["kl"]),
            {layer["name"]: float(layer["sqnr_db"]) for layer in document["layers"]},
            [(point["layers_in_float"], float(point["kl"])) for point in document["fallback"]],
            unservable=str(document.get("unservable", "")),
            model_type=str(document.get("model_type", "")),
        )
