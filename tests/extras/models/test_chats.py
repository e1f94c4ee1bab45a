"""Chats and special tokens reach the model as served, and an int8 KV cache gets long windows."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from tokenizers import processors

import labkit
from labkit.errors import LabError
from labkit.extras.models.plan import Plan, Step
from labkit.extras.models.texts import (
    as_strings,
    cache_note,
    samples,
    spread_windows,
    texts_of,
    window_for,
    windows,
)
from labkit.quant.layer_config import LayerConfig
from tests.support.models import byte_tokenizer, saved, tiny_model

TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('No robots') }}"
    "{% endif %}<turn>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
ASKED = [{"role": "user", "content": "你好?"}]
CHAT = [*ASKED, {"role": "assistant", "content": "Hello ."}]
WRITTEN = "<s><turn>user:你好?</s><turn>assistant:Hello .</s>"


def model_with(adds="$A", template=TEMPLATE, max_window=8192):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<s>", "</s>", "<turn>"], special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=adds, special_tokens=[("<s>", 256), ("</s>", 257)]
    )
    tokenizer.chat_template = template
    return SimpleNamespace(tokenizer=tokenizer, name="m", vocabulary=259, max_window=max_window)


def lengths(found):
    return [ids.shape[1] for ids in found]


@pytest.mark.parametrize("adds", ["$A", "<s> $A"])
@pytest.mark.parametrize("given", [CHAT, [CHAT], {"messages": CHAT}, [{"messages": CHAT}], WRITTEN])
def test_labkit_and_the_exporter_get_the_servers_tokens(adds, given):
    model, texts = model_with(adds), texts_of(given, "calibration")
    served = model.tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert served[:2] == [256, 258]
    assert windows(model, texts, 512, 512, "calibration")[0].tolist() == [served]
    for (text,) in (samples(model, texts, 512, 512), as_strings(model.tokenizer, texts)):
        assert model.tokenizer(text).input_ids == served  # the exporter's call


def test_an_end_that_the_tokenizer_adds_comes_once():
    assert samples(model_with("<s> $A </s>"), ["plain"], 512, 512) == ("plain",)


def test_a_question_ends_with_the_cue_for_its_answer():
    parts = [{"role": "user", "content": [{"type": "text", "text": "你好?"}]}]
    found = as_strings(model_with().tokenizer, texts_of([ASKED, parts], "calibration"))
    assert found == ("<s><turn>user:你好?</s><turn>assistant:",) * 2


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_files_hold_chats_and_every_key(tmp_path, name):
    entries = [
        {"messages": CHAT, "prompt": "its first question"},
        {"text": "a summary", "prompt": "code"},  # as in msModelSlim's humaneval_x.jsonl
        {"inputs_pretokenized": "question", "id": 3},
        {"messages": None, "prompt": "", "text": "words"},
    ]
    lines = "\n".join(map(json.dumps, entries))
    (tmp_path / name).write_text(lines if name == "a.jsonl" else json.dumps(entries))
    found = as_strings(model_with().tokenizer, texts_of(tmp_path / name, "calibration"))
    assert found == (WRITTEN, "code", "question", "words")


def test_a_recipes_dataset_of_chats_goes_through_the_template(tmp_path, monkeypatch):
    folder = saved(tiny_model(vocab_size=259, num_hidden_layers=1), tmp_path / "model")
    tokenizer = model_with("<s> $A").tokenizer
    tokenizer.save_pretrained(folder)
    plan = Plan((Step(LayerConfig("w8a8-dynamic")),), calibration=("a",))
    recipe, dataset = plan.save(tmp_path / "plan.yaml")
    dataset.write_text(json.dumps([{"messages": CHAT}]))
    served = tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert labkit.survey(folder, "Some words.", plan=recipe).inputs.calibration == [served]

    tool = Mock(side_effect=LabError("The tool was reached."))
    monkeypatch.setattr("labkit.extras.models.export.run_exporter", tool)
    monkeypatch.setattr("labkit.extras.models.exporter.environment.is_installed", lambda: True)
    monkeypatch.setattr("labkit.extras.models.export.check_adapter", Mock())
    with pytest.raises(LabError, match="reached"):
        labkit.export(folder, recipe, tmp_path / "out")
    assert [tokenizer(text).input_ids for text in tool.call_args.args[2]] == [served]


@pytest.mark.parametrize(
    ("given", "template", "message"),
    [
        (CHAT, None, "no chat template"),
        (["a", [{"role": "robot", "content": "b"}]], TEMPLATE, "entry 2 .*No robots"),
        ([[*ASKED, {"from": "gpt", "value": "b"}]], TEMPLATE, "Message 2 in entry 1"),
        ([{"role": "user", "content": [{"type": "image"}]}], TEMPLATE, "not text"),
        ([{"role": "user", "content": "\ud83d"}], TEMPLATE, "half a character"),
        ([{"question": "a"}], TEMPLATE, "no text in entry 1"),
    ],
)
def test_a_chat_that_cannot_be_served_is_refused(given, template, message):
    with pytest.raises(LabError, match=message):
        as_strings(model_with(template=template).tokenizer, texts_of(given, "calibration"))


def test_short_texts_fill_long_windows_for_a_kv_cache():
    model, texts = model_with(), ["x" * 100] * 50
    window = window_for(model, None, 4096, kv_cache=True)
    judged = windows(model, texts, 4096, window, "evaluation", joined=True)
    assert lengths(judged) == [2048, 2048]
    assert lengths(spread_windows(model, texts, 3000, window, joined=True)) == [952, 2048]
    assert "up to 2,048 tokens. " in cache_note(model, judged)
    assert window_for(model_with(max_window=1024), None, 4096, kv_cache=True) == 1024
    assert window_for(model, None, 4096) == 512
