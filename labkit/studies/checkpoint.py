"""How does a stored layer, as vllm-ascend would serve it, differ from what its exporter meant?"""

import math
from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.checkpoints.reader import Checkpoint, open_checkpoint
from labkit.checkpoints.serving import ServableLayer, differences, serve
from labkit.data.samples import synthetic
from labkit.data.tensors import describe, read_dtype
from labkit.errors import LabError
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, round_up, snapped
from labkit.explorer.study import Result, Study, StudySettings, UnmetError, control
from labkit.explorer.style import BLUE, RED
from labkit.formats.records import dtype_name
from labkit.metrics import decibels, energy
from labkit.studies.core.data import ChipChoice, chip_control, finite_rows
from labkit.studies.core.formats import db_text
from labkit.studies.core.layer import check_output_size

_TOKENS = 72


class Settings(StudySettings):
    layer: str = control("", "Layer", "The first quantized layer, until you choose")
    dtype: Literal["config", "float16", "bfloat16"] = control(
        "config", "Dtype", "What it is served in"
    )
    chip: ChipChoice = chip_control()


def _checkpoint(context: Context) -> Checkpoint:
    if "folder" not in context.inputs:
        raise UnmetError("Give folder: an msModelSlim AscendV1 or compressed-tensors export.")
    return context.cached("index", None, lambda: open_checkpoint(context.inputs["folder"].value))


def run(context: Context, settings: Settings) -> Result:
    checkpoint, folder = _checkpoint(context), context.inputs["folder"].label
    name = settings.layer or next(iter(checkpoint.layers), "")
    if not name:
        raise LabError(f"{folder} has no quantized layers that can be read. Run `labkit audit`.")
    layer = context.cached("layer", name, lambda: checkpoint.layer(name))
    backend = context.backend(settings.chip, layer.scheme.home_chip if layer.scheme else "A2")
    dtype = layer.dtype if settings.dtype == "config" else read_dtype(settings.dtype)
    served = serve(layer, backend, dtype)
    x, source = _activations(context, layer)
    check_output_size(len(x), layer.shape[0])
    meant, terms = differences(layer, served, x)
    error, signal = sum(terms.values(), torch.zeros(())), energy(meant)
    if not error.isfinite().all():
        raise LabError(f"{name} gives NaN or inf in {dtype_name(dtype)}. Run `labkit audit`.")
    sizes = {term: 100 * math.sqrt(energy(part) / (signal or 1)) for term, part in terms.items()}
    largest, sqnr_db = max(sizes, key=lambda term: sizes[term]), decibels(signal, energy(error))
    noise = error.square().sum(0)
    by_channel = (10 * (meant.square().sum(0) / noise).log10()).where(noise > 0, torch.inf)
    return Result(
        f"Served against meant: {name}",
        f"This {checkpoint.layers[layer.name]} layer, served in {dtype_name(dtype)}, is "
        f"{db_text(sqnr_db)} from what its exporter meant. The largest cause is the {largest}.",
        f"{backend.label}, through vllm-ascend's chain of operators"
        + "; the split by cause is modelled" * backend.measured,
        f"{folder}, with {source} ({describe(x)})",
        {"sqnr_db": sqnr_db, "largest_cause": largest},
        {
            "causes": {"cause": list(sizes), "percent_of_output": list(sizes.values())},
            "channels": {"index": np.arange(len(by_channel)), "sqnr_db": by_channel.numpy()},
        },
    )


def choices(context: Context) -> dict[str, list[str]]:
    return {"layer": list(_checkpoint(context).layers)}


def _activations(context: Context, layer: ServableLayer) -> tuple[Tensor, str]:
    if given := context.inputs.get("x"):
        return finite_rows(given.value, "x"), given.label
    x = synthetic("normal", (_TOKENS, layer.shape[1])).float()
    if layer.scheme and layer.scheme.activations == "static":
        x *= 32 * layer.input_parameters[0]  # four deviations then fill the calibrated range
    return x, "synthetic normal x"


def cause_bars(result: Result, axes: Axes) -> Frame:
    names, sizes = result.tables["causes"].values()
    limits, notes = (
        (0, round_up(max(sizes))),
        [f"{size:.3g}%" if size > 1e-9 else "none" for size in sizes],
    )
    colours = [RED if name == result.numbers["largest_cause"] else BLUE for name in names]
    y = marks.bars(axes, names, sizes, notes, colours, limits)
    return Frame("What serving changes", Scale("RMS change (% of the output's RMS)", limits), y)


def by_channel(result: Result, axes: Axes) -> Frame:
    index, values = result.tables["channels"].values()
    limits = snapped(values.clip(-20, 99), 20, least=(0, 59))
    axes.plot(index, values.clip(*limits), ".", color=BLUE, ms=4, mew=0, clip_on=False)
    x = Scale("Output channel", (-0.02 * len(index) - 0.5, 1.02 * len(index)), whole=True)
    return Frame("Served against meant, by channel", x, Scale("SQNR (dB)", limits))


PANELS = [[cause_bars, by_channel]]
STUDY = Study("checkpoint", Settings, run, PANELS, ("x",), ("folder",), choices=choices)
