"""A model run a block at a time, against transformers' own forward pass."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from labkit import LabError
from labkit.extras.models.loading import loading, open_model
from labkit.extras.models.serving import Int8Cache
from tests.support.models import byte_tokenizer, saved, tiny_model

IDS = torch.arange(1, 250, 9)[None]


@torch.no_grad()
def logits_of(opened):
    flow = opened.enter(IDS)
    for stage in opened.stages:
        with opened.loaded(stage):
            flow = opened.step(stage, flow)
    return opened.logits(flow)


def assert_runs_as(opened, model):
    torch.testing.assert_close(logits_of(opened), model(IDS).logits[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "qwen3_moe", "mixtral"])
def test_logits_are_transformers_own_from_a_folder_and_from_memory(family, tmp_path):
    model = tiny_model(family)
    folder = saved(model, tmp_path, max_shard_size="200KB")
    for opened in (open_model(folder), open_model(model, byte_tokenizer())):
        assert len(opened.stages) == 2 and not opened.notes
        assert_runs_as(opened, model)
        assert opened.parameter_count == model.num_parameters()
        assert all(layer.weight.is_meta for layer in opened.layers.values())


def test_each_block_gets_its_own_mask_and_positions(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    model = tiny_model("gemma3_text", sliding_window=4, layer_types=kinds)
    assert_runs_as(open_model(saved(model, tmp_path)), model)


def test_a_bfloat16_folder_runs_in_float32(tmp_path):
    model = tiny_model()
    opened = open_model(saved(tiny_model().bfloat16(), tmp_path))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert opened.dtype == torch.bfloat16
    assert_runs_as(opened, model)


def test_a_folder_that_lacks_a_weight_is_refused(tmp_path):
    file = saved(tiny_model(), tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(LabError, match=r"lack model\.layers\.1\.mlp\.up_proj"):
        open_model(tmp_path)


def test_a_model_without_its_head_is_refused():
    with pytest.raises(LabError, match="AutoModelForCausalLM"):
        open_model(tiny_model().model, byte_tokenizer())


def test_the_int8_cache_gives_a_repeated_head_its_own_scale_and_clips():
    cache = Int8Cache({"k": torch.tensor([0.5, 0.25])}, {"k": torch.zeros(1)}, torch.float16)
    states = torch.tensor([1.2, 100, 1.2, -100]).reshape(1, 4, 1, 1)
    assert cache("k", states).flatten().tolist() == [1, 63.5, 1.25, -32]


def test_a_single_file_outranks_a_stale_index(tmp_path):
    stale = saved(tiny_model(initializer_range=0.2), tmp_path / "stale", max_shard_size="200KB")
    model = tiny_model()
    (saved(model, tmp_path / "new") / "model.safetensors").rename(stale / "model.safetensors")
    assert_runs_as(open_model(stale), model)


def test_a_quantized_model_is_refused_by_its_hub_name_too(tmp_path, monkeypatch):
    config = saved(tiny_model(), tmp_path) / "config.json"
    declared = {"quantization_config": {"quant_method": "gptq"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | declared))
    monkeypatch.setattr(
        "transformers.utils.cached_file",
        lambda _, name, **options: tmp_path / name if (tmp_path / name).exists() else None,
    )
    with pytest.raises(LabError, match="owner/model is already quantized"):
        open_model("owner/model")


@pytest.mark.parametrize("name", ["./qwen", "models/small/qwen", "my model"])
def test_a_mistyped_folder_is_not_looked_for_on_the_hub(name):
    with pytest.raises(LabError, match=r"^There is no folder"):
        open_model(name)


def test_a_torch_npu_that_does_not_load_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    with pytest.raises(LabError, match=r"libhccl.*set_env\.sh"), loading(str(tmp_path)):
        import torch_npu  # noqa: F401 (as transformers does)
