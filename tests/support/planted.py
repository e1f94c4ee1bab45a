"""Tiny models with planted trouble: an outlier channel in a survey, and faults in an export."""

import functools
import tempfile
from pathlib import Path

import torch

import labkit
from tests.support.exports import export_of
from tests.support.models import saved, tiny_model

PLANTED_LAYER, PLANTED_CHANNEL = "model.layers.1.mlp.down_proj", 23
PLANTED_NORM = "model.layers.0.post_attention_layernorm"
TEXT = "The quick brown fox jumps over the lazy dog. Pack my box with five dozen jugs."
CALIBRATION = "Sphinx of black quartz, judge my vow. How vexingly quick daft zebras jump!"


def planted_model(folder):
    """The channel is 256 times as large, and its weights as much smaller, so floats agree."""
    model = tiny_model()
    mlp = model.model.layers[1].mlp
    with torch.no_grad():
        mlp.up_proj.weight[PLANTED_CHANNEL] *= 256
        mlp.down_proj.weight[:, PLANTED_CHANNEL] /= 256
    return saved(model.bfloat16(), folder / "model")


def planted_survey(folder, **options):
    """The file of its survey, in which the planted layer does the most harm."""
    options = {"recipe": "w8a8-static", "chip": "A2"} | options
    found = labkit.survey(planted_model(folder), TEXT, calibration=CALIBRATION, **options)
    found.save(folder / "survey.json")
    return folder / "survey.json"


def planted_exports(folder):
    """A float model's folder, and three exports: of 8 bits, of 7, and one with a wrong scale."""
    model = tiny_model().bfloat16().float().requires_grad_(False)
    source = saved(model, folder / "model")
    sound, coarse = export_of(model, folder / "int8"), export_of(model, folder / "int7", top=63)
    model.get_submodule(PLANTED_LAYER).weight[PLANTED_CHANNEL] *= 9
    model.get_submodule(PLANTED_NORM).weight *= 3
    return source, [sound, coarse, export_of(model, folder / "damaged")]


def planted_comparison(folder):
    """The file of their comparison, in which `damaged` has the planted layer and norm."""
    source, exports = planted_exports(folder)
    found = labkit.evaluate(exports, source, text=TEXT + CALIBRATION, window=20, chip="A2")
    found.save(folder / "comparison.json")
    return folder / "comparison.json"


def shared_comparison():
    """That file, made once for all the tests that only read it."""
    return _kept_comparison()[0]


@functools.cache
def _kept_comparison():
    folder = tempfile.TemporaryDirectory()  # which lasts as long as the cache holds it
    return planted_comparison(Path(folder.name)), folder
