"""Surveys, tunings and evaluations of tiny models, to be run in several ways and compared."""

from types import SimpleNamespace

import pytest
from transformers.core_model_loading import revert_weight_conversion

import labkit
from tests.extras.models.test_evaluate import DOWN, TEXT, layers_of, llama, smoothed
from tests.extras.models.test_rotated_export import rotated, source
from tests.support.exports import ascend, export_of
from tests.support.models import byte_tokenizer, tiny_model

# Three windows of each, of unequal lengths, so that two ranks get unequal parts.
JUDGED = {"text": TEXT * 2, "window": 32}
SEEN = {"calibration": "Pack my box with five dozen liquor jugs, and 0123456789 more of them. "}


def _survey(family, **options):
    found = labkit.survey(tiny_model(family), tokenizer=byte_tokenizer(), **JUDGED | SEEN | options)
    return found.to_dict()


def static_survey(folder, **options):
    static = {"recipe": "w8a8-static", "smooth": 0.5, "kv_cache": True, "method": "gptq"}
    return _survey("llama", **static | options)


def survey_of_experts(folder, **options):
    return _survey("qwen3_moe", recipe="w4a8", **options)


def survey_of_one_window(folder, **options):
    return _survey("llama", kv_cache=True, tokens=32, calibration_tokens=32, **options)


def tuning(folder, **options):
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    options = JUDGED | SEEN | options
    return labkit.tune(model, max_kl=0.02, tokenizer=byte_tokenizer(), **options).to_dict()


def _evaluation(export, exact, **options):
    options = JUDGED | {"tokenizer": byte_tokenizer(), "prompt": "the"} | options
    return labkit.evaluate(export, exact, **options).to_dict()


def damaged_export(folder, **options):
    model = smoothed(llama())
    layers = layers_of(model, byte_tokenizer())
    layers[DOWN][1]["weight_scale"] *= 3
    ascend(folder, layers, model.config.to_dict() | {"dtype": "bfloat16"}, {"kv_cache_type": "C8"})
    return _evaluation(folder, llama(), **options)


def rotated_export_on_one_window(folder, **options):
    exact = source()
    return _evaluation(export_of(rotated(exact), folder), exact, tokens=32, **options)


def export_of_experts(folder, **options):
    exact = tiny_model("qwen3_moe").requires_grad_(False)
    stored = revert_weight_conversion(exact, exact.state_dict())
    by_expert = SimpleNamespace(state_dict=lambda: stored, config=exact.config)
    return _evaluation(export_of(by_expert, folder), exact, **options)


CASES = (
    static_survey,
    survey_of_experts,
    survey_of_one_window,
    tuning,
    damaged_export,
    rotated_export_on_one_window,
    export_of_experts,
)


def leaves(value, place=""):
    """Flatten a JSON object, so that a failure names what differs."""
    if not isinstance(value, dict | list | tuple):
        return {place: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in leaves(part, f"{place}/{key}").items()}


def assert_alike(found, expected, but=()):
    found, expected = (
        leaves({key: value for key, value in each.items() if key not in but})
        for each in (found, expected)
    )
    assert found == {
        place: pytest.approx(value, rel=1e-6) if isinstance(value, float) else value
        for place, value in expected.items()
    }
