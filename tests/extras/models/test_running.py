"""A model run a block at a time, against transformers' own forward pass."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from labkit import LabError
from labkit.extras.models.loading import loading, open_model
from labkit.extras.models.serving import Int8Cache
from tests.support.models import byte_tokenizer, logits_of, saved, tiny_model

FILE = "model.safetensors"
IDS = torch.arange(1, 250, 9)[None]


def assert_runs_as(opened, model):
    torch.testing.assert_close(logits_of(opened, IDS), model(IDS).logits[0], atol=2e-5, rtol=0)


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


def as_exported(folder, tensors, tag="FLOAT"):
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "quant_model_weights.safetensors")
    tags = dict.fromkeys(tensors, "FLOAT") | {"model.layers.0.self_attn.q_proj.weight": tag}
    (folder / "quant_model_description.json").write_text(json.dumps(tags | {"version": "1.0.0"}))
    return folder


def test_the_exporters_float_output_runs_with_the_biases_that_smoothing_gave_it(tmp_path):
    model = tiny_model("mixtral")
    tensors = {k: t.clone() for k, t in load_file(saved(model, tmp_path) / FILE).items()}
    shift, block = torch.linspace(-1, 1, 64), "model.layers.0"
    tensors[f"{block}.input_layernorm.bias"] = shift
    for layer in (f"{block}.self_attn.{kind}_proj" for kind in "qkv"):
        tensors[f"{layer}.bias"] = -tensors[f"{layer}.weight"] @ shift  # which undoes the shift
    assert_runs_as(open_model(as_exported(tmp_path, tensors)), model)
    tensors[f"{block}.input_layernorm.bias"] = 0 * shift
    changed = open_model(as_exported(saved(model, tmp_path / "changed"), tensors))
    assert not torch.allclose(logits_of(changed, IDS), model(IDS).logits[0], atol=0.01)


def test_an_export_with_one_quantized_layer_is_refused(tmp_path):
    tensors = {k: t.clone() for k, t in load_file(saved(tiny_model(), tmp_path) / FILE).items()}
    with pytest.raises(LabError, match="already quantized"):
        open_model(as_exported(tmp_path, tensors, "W8A16"))


def test_a_model_in_memory_has_the_names_that_it_would_be_saved_under():
    opened = open_model(tiny_model("mixtral"), byte_tokenizer())
    stored = opened.stored_name("model.layers.1.mlp.experts.3.up_proj")
    assert stored == "model.layers.1.block_sparse_moe.experts.3.w3"


@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("whisper", "WhisperForConditionalGeneration"),
        ("t5", "T5ForConditionalGeneration"),
        ("bert", "BertModel"),
        ("bert", "BertForMaskedLM"),
        ("qwen3", "Qwen3Model"),
        ("qwen3", "Qwen3ForSequenceClassification"),
    ],
)
def test_a_model_that_predicts_no_next_token_is_refused(model_type, named, tmp_path):
    transformers.AutoConfig.for_model(model_type, architectures=[named]).save_pretrained(tmp_path)
    with pytest.raises(LabError, match="no causal language model"):
        open_model(tmp_path)


def test_an_embedding_model_is_refused_though_its_class_is_causal(tmp_path):
    (saved(tiny_model(), tmp_path) / "modules.json").write_text("[]")
    with pytest.raises(LabError, match="is an embedding model"):
        open_model(tmp_path)


OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "homemade"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
class Tokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""


@pytest.mark.parametrize("part", ["model", "tokenizer"])
def test_a_models_own_code_runs_only_if_it_is_trusted(part, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    model, mark = tiny_model(), tmp_path / "ran"
    folder = saved(model, tmp_path / part)
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    if part == "model":
        file, own = folder / "config.json", {"model_type": "homemade"}
        own["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    else:
        file, own = folder / "tokenizer_config.json", {"tokenizer_class": "Tokenizer"}
        own["auto_map"] = {"AutoTokenizer": [None, "own.Tokenizer"]}
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    with pytest.raises(LabError, match="--trust-remote-code"):
        open_model(folder)
    assert not mark.exists()
    try:
        assert_runs_as(open_model(folder, trust_remote_code=True), model)
    finally:
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]
    assert mark.exists()


def test_a_block_larger_than_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr("labkit.extras.models.model._memory_bytes", lambda: 1000)
    with pytest.raises(LabError, match=r"model\.layers\.0 .* in float32, and this machine has"):
        logits_of(open_model(tiny_model(), byte_tokenizer()), IDS)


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
