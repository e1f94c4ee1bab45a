"""Time each step on one block of a real model, and work out what larger models would take.

    python -m scripts.time_estimates MODEL EXPORT

EXPORT is the model in W8A8_DYNAMIC. The first rows are for the model itself on one core, to be set
against whole runs. Every other figure is an estimate, for the default 4,096 and 2,048 tokens.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from labkit.ascend.backends import backend
from labkit.extras.checkpoints.folder import read_folder
from labkit.extras.models.evaluation.served_export import open_export
from labkit.extras.models.evaluation.source_check import BlockComparison, recorded_step
from labkit.extras.models.loading import open_model
from labkit.extras.models.model import weight_count
from labkit.quant.layer_config import LayerConfig, quantize_layer
from tests.support.exports import export_of
from tests.support.models import saved, tiny_model

WINDOW, FEW = 512, 16  # each of 256 experts gets about 16 of a window's tokens, at 8 a token
CORES = 32  # what a host's 64 cores are assumed to give
DISK, NETWORK = 2e9, 1e9  # bytes a second, assumed
Costs = dict[str, float]


@dataclass(frozen=True)
class Size:
    """A model's linear layers."""

    weights: float  # that every token passes, the head included
    layers: int
    expert_weights: float = 0
    expert_layers: int = 0


DENSE, MOE = Size(32e9, 448), Size(16e9, 488, 654e9, 44_544)
# How often each step is taken: by one host, and by the busiest of eight. A pass is of one window,
# and a backward pass counts as a float one. Hosts with many threads do not share min-max.
SURVEY = {"read": (3, 3), "quantize": (2, 2), "float": (28, 5), "quantized": (42, 12)}
TUNE = {"read": (3, 3), "quantize": (13, 13), "float": (28, 6), "quantized": (108, 20)}
TUNE_MOE = TUNE | {"quantize": (4, 4), "ssz": (2, 2 / 8), "quantized": (84, 14)}
# The audit counts as one more loading of the export.
EVALUATE = {"read": (1, 1), "serve": (18, 4), "compare": (1, 1 / 8)}
EVALUATE |= {"float": (8, 1), "quantized": (8, 1), "generate": (16, 16)}


def seconds(work: Callable[[], object]) -> float:
    """Return the least CPU time of three runs."""
    taken = []
    for _ in range(3):
        start = time.process_time()
        work()
        taken.append(time.process_time() - start)
    return min(taken)


@torch.no_grad()
def block_costs(source: str, folder: Path) -> tuple[Costs, Size]:
    """Return each step's seconds for a weight of the model's second block, and the model's size."""
    model, chip = open_model(source), backend("A2")
    export = open_export(read_folder(folder), chip, torch.bfloat16, model.tokenizer, False)
    stage, costs = model.stages[1], {}
    layers = model.layers_of(stage)
    long, short = (model.enter(torch.arange(n)[None] % 256) for n in (WINDOW, FEW))

    def enter(context: Callable[..., object]) -> None:
        with context(stage):
            pass

    def quantize(config: LayerConfig) -> None:
        for layer in layers.values():
            quantize_layer(layer.weight, None, config, chip)

    costs["read"] = seconds(lambda: enter(model.loaded))
    costs["serve"] = seconds(lambda: enter(export.served))
    with model.loaded(stage), export.served(stage) as block:
        for name, runner in (("float", model), ("quantized", export.model)):
            costs[name] = seconds(lambda runner=runner: runner.step(stage, long))
            costs[f"{name}, few"] = seconds(lambda runner=runner: runner.step(stage, short))
        costs["quantize"] = seconds(lambda: quantize(LayerConfig("w8a8-dynamic")))
        costs["ssz"] = seconds(lambda: quantize(LayerConfig("w4a8", "ssz")))
        ranges = recorded_step(model, stage, {0: short}, with_cache=False)[1]
        comparison = BlockComparison(model, export.model, stage, block, ranges, {})
        costs["compare"] = seconds(comparison.run)
    costs["generate"] = costs["quantized, few"]
    head = model.vocabulary * model.config.hidden_size
    size = Size(model.linear_weights + head, len(model.layers))
    return {step: cost / weight_count(model, layers) for step, cost in costs.items()}, size


def layer_costs() -> Costs:
    """Return each step's seconds for a layer of next to no weights, which no thread can share."""
    model = tiny_model(max_position_embeddings=WINDOW)
    with TemporaryDirectory() as folder:
        source, export = saved(model, Path(folder, "float")), Path(folder, "export")
        costs, size = block_costs(str(source), export_of(model, export))
    return {step: cost * size.weights / size.layers for step, cost in costs.items()}


def hours(size: Size, counts: dict, per_weight: Costs, per_layer: Costs, hosts: int) -> float:
    """Add up the steps, the reading of 16-bit weights and of codes, and the sending of codes."""
    total, weights = 0.0, size.weights + size.expert_weights
    for step, (alone, busiest) in counts.items():
        few = f"{step}, few" if f"{step}, few" in per_weight else step
        shared = size.weights * per_weight[step] + size.expert_weights * per_weight[few]
        serial = (size.layers + size.expert_layers) * per_layer[few]
        read = weights * {"read": 2, "serve": 1}.get(step, 0) / DISK
        total += (alone if hosts == 1 else busiest) * (shared / CORES + serial + read)
        if hosts > 1 and step == "ssz":
            total += alone * weights / NETWORK
    return total / 3600


def main(source: str, folder: str) -> None:
    torch.set_num_threads(1)
    (per_weight, own), per_layer = block_costs(source, Path(folder)), layer_costs()
    for step, cost in per_weight.items():
        print(f"{step}: {cost * 1e9:.3g} ns a weight, and {per_layer[step] * 1e3:.2g} ms a layer")
    for name, counts in (("survey", SURVEY), ("evaluate", EVALUATE)):
        each = sum(count * per_weight[step] for step, (count, _) in counts.items())
        print(f"{name} of this model on one core: {each * own.weights / 60:.0f} min")
    jobs = {"survey": (SURVEY,) * 2, "tune": (TUNE, TUNE_MOE), "evaluate": (EVALUATE,) * 2}
    for name, both in jobs.items():
        for label, size, counts in zip(("32B", "671B"), (DENSE, MOE), both, strict=True):
            one, eight = (hours(size, counts, per_weight, per_layer, n) for n in (1, 8))
            print(f"{name} of {label}: {one * 60:.0f} min on one host, {eight * 60:.0f} on eight")


if __name__ == "__main__":
    main(*sys.argv[1:])
