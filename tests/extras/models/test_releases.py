"""Each family as it is released, run a block at a time, against transformers' whole model."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from labkit import LabError
from labkit.extras.checkpoints.folder import read_config
from labkit.extras.models.loading import open_model
from labkit.extras.models.releases import dequantized
from tests.families import latent, qwen, without_adapter
from tests.families.release import write_release
from tests.support.models import byte_tokenizer, logits_of

FAMILIES = (*qwen.FAMILIES, *latent.FAMILIES, *without_adapter.FAMILIES)
IDS = (torch.arange(140) * 7 % 256)[None]  # more than DeepSeek V4's window, and its largest ratio


def stored_tensors(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def whole_model(folder, scratch):
    """Load it by transformers, which decodes FP4 itself, but no FP8 block that is cut short."""
    config, tensors = json.loads((folder / "config.json").read_text()), stored_tensors(folder)
    if scales := [name for name in tensors if name.endswith("_scale_inv")]:
        for name in scales:
            codes = tensors[name.removesuffix("_scale_inv")]
            spread = tensors.pop(name).kron(torch.ones(128, 128))[: len(codes), : codes.shape[1]]
            tensors[name.removesuffix("_scale_inv")] = codes.float() * spread
        del config["quantization_config"]
    elif "quantization_config" in config:
        config["quantization_config"]["dequantize"] = True
    config.pop("auto_map", None)
    config["model_type"] = config["model_type"].replace("kimi_k2", "deepseek_v3")
    write_release(scratch, config, tensors)
    kind = getattr(transformers, config["architectures"][0])
    model, report = kind.from_pretrained(scratch, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model.float()


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES, ids=lambda f: f.name)
def test_a_release_runs_a_block_at_a_time_as_transformers_runs_it_whole(family, tmp_path):
    folder = family.write(tmp_path / "release")
    opened = open_model(folder)
    assert len(opened.stages) == opened.config.num_hidden_layers
    assert not any("loaded whole" in note for note in opened.notes)
    with torch.no_grad():
        expected = whole_model(folder, tmp_path / "whole")(IDS).logits[0]
    torch.testing.assert_close(logits_of(opened, IDS), expected, atol=1e-4, rtol=0)

    stored = stored_tensors(folder)
    for layer in map(opened.stored_name, opened.layers):
        stacked = re.sub(r"experts\.\d+\..*", "experts.down_proj", layer)
        assert f"{layer}.weight" in stored or stacked in stored
        assert not any(re.search(pattern, f"{layer}.weight") for pattern in family.in_float)


def test_fp8_blocks_that_are_cut_short_keep_their_own_scale(tmp_path):
    codes = torch.tensor([[1, 2, 3, 4, 448], [-1, 0.5, 0, 6, 1], [2, 2, 2, 2, -2]])
    scales = torch.tensor([[2, 10], [0.5, 0.25]])
    tensors = {"a.weight": codes.to(torch.float8_e4m3fn), "a.weight_scale_inv": scales}
    found = read_release(tmp_path, tensors, weight_block_size=[2, 4])
    assert found == {"a.weight": [[2, 4, 6, 8, 4480], [-2, 1, 0, 12, 10], [1, 1, 1, 1, -0.5]]}


def test_fp8_with_a_scale_for_each_channel(tmp_path):
    codes = torch.tensor([[1, 2], [3, 4]]).to(torch.float8_e4m3fn)
    tensors = {"a.weight": codes, "a.weight_scale": torch.tensor([[2], [0.5]]).bfloat16()}
    declared = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    assert read_release(tmp_path, tensors, **declared) == {"a.weight": [[2, 4], [1.5, 2]]}


def test_fp4_has_its_first_code_in_the_low_half_of_a_byte(tmp_path):
    codes = torch.tensor([[0x71, 0xA3]], dtype=torch.uint8)  # 0.5, 6, 1.5, -1
    exponents = torch.tensor([[128, 125]], dtype=torch.uint8)  # 2, 0.25
    tensors = {"a.weight": codes.view(torch.int8), "a.scale": exponents.view(torch.float8_e8m0fnu)}
    tensors |= {"b_blocks": codes.reshape(1, 1, 2, 1), "b_scales": exponents[None]}
    found = read_release(tmp_path, tensors)
    assert found == {"a.weight": [[1, 12, 0.375, -0.25]], "b": [[[1], [12], [0.375], [-0.25]]]}


@pytest.mark.parametrize(
    ("scales", "message"),
    [({}, "no file has their scale"), ({"a.scale": torch.ones(2, 2)}, "does not fit blocks")],
)
def test_codes_without_a_fitting_scale_are_refused(scales, message, tmp_path):
    with pytest.raises(LabError, match=message):
        read_release(tmp_path, {"a.weight": torch.ones(3, 3).to(torch.float8_e4m3fn)} | scales)


def read_release(folder, tensors, **declared):
    config = {"quantization_config": {"quant_method": "fp8"} | declared}
    (folder / "config.json").write_text(json.dumps(config))
    shelf = dequantized({key: t.clone for key, t in tensors.items()}, read_config(folder))
    return {key: read().tolist() for key, read in shelf.items()}


def test_what_is_left_out_is_named_and_kept_from_plans(tmp_path):
    opened = open_model(latent.write_glm_5(tmp_path))
    indexer = [f"*.self_attn.indexer.{name}" for name in ("wq_b", "wk", "weights_proj")]
    assert opened.float_patterns == ("*.self_attn.kv_b_proj", *indexer, "model.layers.2.*")
    assert all(pattern.rstrip(".*") in " ".join(opened.notes) for pattern in opened.float_patterns)
    assert not [name for name in opened.layers if re.search("kv_b|indexer", name)]


def test_a_block_gets_the_tokens_that_an_earlier_one_chose(tmp_path):
    config = qwen.named("glm_moe_dsa", "GlmMoeDsaForCausalLM") | latent.INDEXED
    config |= {"num_hidden_layers": 3, "index_topk": 8, "indexer_types": ["full", "full", "shared"]}
    torch.manual_seed(0)
    model = transformers.GlmMoeDsaForCausalLM(transformers.AutoConfig.for_model(**config)).eval()
    opened, ids = open_model(model, byte_tokenizer()), IDS[:, :24]
    assert len(opened.stages) == 3
    torch.testing.assert_close(logits_of(opened, ids), model(ids).logits[0], atol=1e-4, rtol=0)


def test_a_vision_model_in_memory_has_the_names_that_it_would_be_saved_under(tmp_path):
    folder = qwen.write_qwen2_5_vl(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    opened, first = open_model(model), "layers.0.mlp.up_proj"
    assert opened.stored_name(f"model.language_model.{first}") == f"model.{first}"
    assert opened.float_patterns == ("visual.*",)
    torch.testing.assert_close(logits_of(opened, IDS), model(IDS).logits[0], atol=1e-4, rtol=0)


def test_a_release_without_its_routers_bias_is_refused(tmp_path):
    tensors = latent.with_draft(latent.V3)
    del tensors["model.layers.1.mlp.gate.e_score_correction_bias"]
    with pytest.raises(LabError, match=r"lack model\.layers\.1\.mlp\.gate\.e_score"):
        open_model(write_release(tmp_path, latent.V3, tensors))
