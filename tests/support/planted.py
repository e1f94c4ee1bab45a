"""A survey of a tiny model, one of whose layers gets an outlier channel."""

import torch

import labkit
from tests.support.models import saved, tiny_model

PLANTED_LAYER, PLANTED_CHANNEL = "model.layers.1.mlp.down_proj", 23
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
