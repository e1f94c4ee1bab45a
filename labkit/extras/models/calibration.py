"""Run the calibration text through the float model, and keep what quantizing needs of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from tempfile import TemporaryFile, gettempdir
from typing import IO

import torch
from safetensors.torch import load, save
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.models.devices import true_float32
from labkit.extras.models.layers import watching
from labkit.extras.models.model import Flow, Flows, Model
from labkit.extras.models.ranks import check_same, gathered, own_part
from labkit.extras.models.serving import changing_cache, has_cache
from labkit.progress import progress_bar
from labkit.quant.transforms.base import Stats, channel_stats


@dataclass(frozen=True, eq=False)
class Calibration:
    model: Model
    outputs: list[Flow]  # of the last stage
    own: list[int]  # the windows that this rank runs; it holds the states of all
    stats: dict[str, Stats]  # of each layer's input; a layer that was never reached has none
    cache_stats: dict[str, dict[str, Stats]]  # of "k" and "v", by stage
    # Each stage's inputs are on disk, so that memory does not grow with the blocks.
    file: IO[bytes]
    spans: dict[str, range]

    def inputs(self, stage: str) -> list[Flow]:
        """Read back the windows as they enter a stage of the float model."""
        self.file.seek(self.spans[stage].start)
        stored = load(self.file.read(len(self.spans[stage])))
        return [replace(flow, hidden=stored[str(n)]) for n, flow in enumerate(self.outputs)]


@contextmanager
def calibrated(model: Model, windows: Sequence[Tensor], kv_cache: bool) -> Iterator[Calibration]:
    """Run the windows through the float model, and yield what its layers saw.

    Until it ends, a caller's inference mode is off, so that gradients can be taken, and the
    model's device keeps to true float32.
    """
    # The file has no name, so the system frees it however the process ends.
    with (
        TemporaryFile() as file,
        torch.inference_mode(False),
        torch.no_grad(),
        true_float32(model.device),
    ):
        yield _calibrate(model, windows, kv_cache, file)


def _calibrate(
    model: Model, windows: Sequence[Tensor], kv_cache: bool, file: IO[bytes]
) -> Calibration:
    stages = model.stages
    if kv_cache and not any(has_cache(model, stage) for stage in stages):
        raise LabError(
            "The int8 KV cache is modelled for separate blocks that each have a "
            f"{model.architecture.keys}, and {model.name} has none. Turn kv_cache off."
        )
    check_same("their model", model.fingerprint())
    check_same("their calibration tokens", [ids.tolist() for ids in windows])
    stats: dict[str, Stats] = {}
    cache_stats: dict[str, dict[str, Stats]] = {}
    flows = [model.enter(ids) for ids in windows]
    own = own_part([ids.numel() for ids in windows])
    spans: dict[str, range] = {}
    for stage in progress_bar(stages, "Calibrating", unit="block"):
        spans[stage] = _spill(flows, file)
        with model.loaded(stage):
            is_cached = kv_cache and has_cache(model, stage)
            parts = gathered(_observe(model, stage, {at: flows[at] for at in own}, is_cached))
        for part in parts:
            for at, flow in part.outputs.items():
                flows[at] = flow
            for name, seen in part.stats.items():
                stats[name] = channel_stats(torch.stack([seen.low, seen.high]), stats.get(name))
            # msModelSlim's dynamic_cache keeps only the last text's extremes.
            if is_cached and len(windows) - 1 in part.outputs:
                cache_stats[stage] = part.cache_stats
        if not all(flow.hidden.isfinite().all() for flow in flows):
            raise LabError(f"The float model gives NaN or inf in {stage}. Check its weights.")
    return Calibration(model, flows, own, stats, cache_stats, file, spans)


@dataclass(frozen=True, eq=False)
class _Observed:
    """What one rank saw of one stage."""

    outputs: Flows
    stats: dict[str, Stats]
    cache_stats: dict[str, Stats]  # of its last window


def _observe(model: Model, stage: str, flows: Flows, is_cached: bool) -> _Observed:
    stats: dict[str, Stats] = {}
    cache_stats: dict[str, Stats] = {}

    def watch(name: str, x: Tensor, _: Tensor) -> None:
        stats[name] = channel_stats(x, stats.get(name))

    def watch_cache(kind: str, states: Tensor) -> Tensor:
        cache_stats[kind] = channel_stats(states.transpose(1, 2).flatten(2))
        return states

    with (
        watching(model.layers_of(stage), watch),
        changing_cache(model, stage, watch_cache if is_cached else None),
    ):
        return _Observed(model.step_all(stage, flows), stats, cache_stats)


def layer_inputs(
    model: Model, stage: str, flows: Sequence[Flow], layers: Mapping[str, torch.nn.Module]
) -> dict[str, Tensor]:
    """Return the rows [T, K] that reach these layers of a loaded stage."""
    seen: dict[str, list[Tensor]] = {}

    def watch(name: str, x: Tensor, _: Tensor) -> None:
        seen.setdefault(name, []).append(x.reshape(-1, x.shape[-1]))

    with watching(layers, watch):
        for flow in flows:
            model.step(stage, flow)
    return {name: torch.cat(parts) for name, parts in seen.items()}


def _spill(flows: Sequence[Flow], file: IO[bytes]) -> range:
    """Append the flows' states to the file, and return where they lie."""
    start = file.tell()
    try:
        file.write(save({str(n): flow.hidden.contiguous() for n, flow in enumerate(flows)}))
        file.flush()
    except OSError as error:
        raise LabError(
            f"Cannot keep activations in {gettempdir()}: {error}. Set TMPDIR to a larger disk."
        ) from None
    return range(start, file.tell())
