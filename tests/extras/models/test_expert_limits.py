"""Sweeps, surveys and tunings know the limits of the server's grouped matmul, as the audit does."""

import pytest
import torch

import labkit
from labkit.extras.models.loading import open_model
from labkit.extras.models.options import servable_choices
from labkit.extras.models.quantize import Target
from tests.support.models import byte_tokenizer, tiny_model

TEXT = "A ferry left the harbour at dawn."
NARROW = {"llama": {"intermediate_size": 96}, "qwen3_moe": {"moe_intermediate_size": 96}}


def narrow(family):
    """Only its down_proj has a K that is no multiple of 64."""
    return tiny_model(family, num_hidden_layers=1, **NARROW[family]).bfloat16()


def test_a_sweep_marks_the_depth_that_the_server_refuses():
    sweep = labkit.sweep("matmul", over={"k": [64, 96]}, data="normal", m=4, n=16, recipe="w4a8")
    assert ["multiple of 64" in refusal for refusal in sweep.table["refusal"]] == [False, True]


@pytest.mark.parametrize("family", NARROW)
def test_a_survey_says_that_the_server_refuses_the_depth(family):
    options = {"calibration": TEXT, "tokenizer": byte_tokenizer(), "recipe": "w4a8", "chip": "A2"}
    assert "K is 96" in labkit.survey(narrow(family), TEXT, **options).unservable


@pytest.mark.parametrize("family", NARROW)
def test_tune_does_not_offer_it(family):
    model = open_model(narrow(family), byte_tokenizer())
    offered = servable_choices(model, Target(labkit.backend("A2"), torch.bfloat16))
    recipes = {name.split(".")[-1]: {c.recipe for c in own} for name, own in offered.items()}
    assert "w4a8" in recipes["o_proj"] - recipes["down_proj"]
    assert "w8a8-dynamic" in recipes["down_proj"]
