"""Run one block of an export on the float model's own input, and compare its outputs.

Earlier damage is so left out. Only outputs that smoothing leaves alone are compared, and a rotated
export is set against the float model on its axes. So any kind of suspect shows, be it a linear
layer, a norm, a router or an expert: in its own output, or else in the next one.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from labkit.extras.checkpoints.architecture import DEFAULT
from labkit.extras.models.evaluation.rotated_source import rotated_source
from labkit.extras.models.evaluation.served_export import Export
from labkit.extras.models.model import Flow, Model
from labkit.progress import progress_bar

Loader = Callable[[str], AbstractContextManager[Any]]  # makes a stage ready to run
Outputs = dict[str, list[Tensor]]  # rows [T, N] of each window, by module in the order of running


@dataclass(frozen=True, eq=False)
class Energies:
    """The energy of an output and of its error, for each token or for each channel."""

    signal: Tensor
    noise: Tensor


@dataclass(frozen=True, eq=False)
class ComparedOutput:
    """One module's output in the export, against the same one in the reference."""

    name: str
    by_token: Energies
    by_channel: Energies
    follows_suspect: bool  # whether it is the suspect's own, or is computed after that


def block_name(layer: str) -> str | None:
    """Return the block that holds a layer, or None for the embeddings, final norm and head."""
    found = re.match(r"(.*?\.)??\d+(?=\.)", layer)
    return found[0] if found else None


def is_embedding(layer: str) -> bool:
    """Say whether a layer outside the blocks comes before them."""
    return "embed" in layer or layer.endswith(DEFAULT.embeddings)


@torch.no_grad()
def check_block(
    export: Export, exact: Model | None, suspect: str, windows: Sequence[Tensor]
) -> list[ComparedOutput]:
    """Compare the outputs around a suspect, in the order of running.

    Without `exact`, the reference is the export with all that the server would lose of it.
    """
    load: Loader
    if exact is None:
        source, load = export.model, replace(export, as_meant=True).served
    else:
        rotated = rotated_source(exact, export)
        source = rotated.model if rotated else exact
        load = source.loaded
    block, flows = block_name(suspect), [source.enter(ids) for ids in windows]
    stages = source.stages
    stage = next((stage for stage in stages if suspect.startswith(f"{stage}.")), None)
    if block is None or stage is None:
        return _ends(export.model, source, load, suspect, flows)
    flows = _through(source, load, stages[: stages.index(stage)], flows)
    names, holder = _comparable(source, block), _holder(source, suspect)
    with load(stage), _recording(source, {holder, *names}) as wanted:
        for flow in flows:
            source.step(stage, flow)
    with export.served(stage), _recording(export.model, names) as found:
        for flow in flows:
            export.model.step(stage, flow)
    order = list(wanted)
    start = order.index(holder) if holder in order else 0
    return [
        _compared(name, wanted[name], found[name], order.index(name) >= start)
        for name in order
        if name in found
    ]


def _through(model: Model, load: Loader, stages: Sequence[str], flows: list[Flow]) -> list[Flow]:
    for stage in progress_bar(stages, "Reaching it", unit="block"):
        with load(stage):
            flows = [model.step(stage, flow) for flow in flows]
    return flows


def _ends(
    model: Model, source: Model, load: Loader, suspect: str, flows: list[Flow]
) -> list[ComparedOutput]:
    """Compare the embeddings, and for a later suspect the logits of the float blocks' output."""
    names = {module: name for name, module in source.module.named_modules()}
    first, head = source.module.get_input_embeddings(), source.module.get_output_embeddings()
    wanted = [flow.hidden[0] for flow in flows]
    found = [model.enter(flow.ids).hidden[0] for flow in flows]
    embedded = _compared(names[first], wanted, found, is_embedding(suspect))
    if embedded.follows_suspect:
        return [embedded]
    (last,) = _through(source, load, source.stages, flows[:1])
    rows = source.pieces(last)[0]  # all tokens' logits may not fit in memory
    wanted, found = [source.logits(last, rows)], [model.logits(last, rows)]
    return [embedded, _compared(names[head], wanted, found, follows_suspect=True)]


def _comparable(model: Model, block: str) -> set[str]:
    """Return the block and those of its modules whose outputs a sound export leaves alone.

    Smoothing scales the output of a norm, and of a layer that another reads, such as v_proj.
    Routed experts get other tokens if the routing differs, so their sum stands for them.
    """
    architecture, layers, names = model.architecture, model.layers_of(block), {block}
    for name in layers:
        if architecture.kind_of(name) == "routed expert":
            names.add(architecture.mixture_of(name))
        elif not architecture.reader_of(name, layers):
            names.add(name)
    return names


def _holder(model: Model, suspect: str) -> str:
    """Return the module whose output is the first that the suspect can change."""
    if model.architecture.kind_of(suspect) == "routed expert":
        return model.architecture.mixture_of(suspect)
    return suspect if suspect in dict(model.module.named_modules()) else suspect.rpartition(".")[0]


@contextmanager
def _recording(model: Model, names: set[str]) -> Iterator[Outputs]:
    outputs: Outputs = {}

    def keep(name: str, _: Any, __: Any, output: Any) -> None:
        rows = output if isinstance(output, Tensor) else output[0]
        outputs.setdefault(name, []).append(rows.reshape(-1, rows.shape[-1]).clone())

    with ExitStack() as stack:
        for name in names:
            module = model.module.get_submodule(name)
            stack.enter_context(module.register_forward_hook(partial(keep, name)))
        yield outputs


def _compared(
    name: str, wanted: list[Tensor], found: list[Tensor], follows_suspect: bool
) -> ComparedOutput:
    reference = torch.cat(wanted).cpu().double()
    signal = reference.square().nan_to_num(0, 0)  # an export as meant may overflow too
    noise = (torch.cat(found).cpu() - reference).square().nan_to_num(torch.inf, torch.inf)
    by_token, by_channel = (Energies(signal.sum(axis), noise.sum(axis)) for axis in (1, 0))
    return ComparedOutput(name, by_token, by_channel, follows_suspect)
