import copy

import pytest
import torch
from torch import nn

from labkit.errors import LabError
from labkit.extras.models.capture import capture
from labkit.extras.models.layers import separate_experts
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Conv1D(nn.Module):
    """GPT-2's layer, which stores [K, N]."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 6))

    def forward(self, x):
        return x @ self.weight


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.spare, self.twice = Conv1D(), nn.Linear(4, 4), nn.Linear(4, 4)
        self.conv, self.experts = nn.Conv2d(3, 4, 2), nn.Parameter(torch.ones(2, 4, 5))
        self.drop = nn.Dropout(0.9)

    def forward(self, x, error=None):
        x = self.drop(x).clone()
        self.twice(x)
        y = self.twice(input=x.add_(1))
        x.zero_()
        self.spare(torch.ones(0, 4))
        if error:
            raise error
        return self.head(y)


def test_every_call_is_kept_in_order_as_the_layer_saw_it():
    model, x = Mixed(), torch.randn(2, 3, 4)
    layers, rows = capture(model, x, max_rows=None), x.reshape(6, 4)
    assert list(layers) == ["twice", "head"] and list(layers["head"]) == ["x", "weight"]
    assert layers["twice"]["x"].equal(torch.cat([rows, rows + 1]))
    product = layers["head"]["x"] @ layers["head"]["weight"].T
    torch.testing.assert_close(product, model.eval()(x).reshape(6, 6))


def test_rows_past_the_cap_are_not_held_and_all_that_is_left_out_is_said():
    model, x = Mixed(), torch.randn(1000, 4)
    layers = capture(model, x, max_rows=5)
    kept, weight = layers["twice"].values()
    assert kept.shape == (5, 4) and kept.untyped_storage().nbytes() == 5 * 4 * 4
    assert kept.labkit_label == "twice x, 5 of 2,000 rows, with the largest"
    assert weight.labkit_label == "twice weight" and not vars(model.twice.weight)
    assert repr(copy.deepcopy(layers)).splitlines()[3:] == [
        "Rows dropped: up to 1,995 a layer, in 2 of 2 layers. max_rows=None keeps all.",
        "Linear layers never called: spare.",
        "Other weights, not covered: conv.weight [4, 3, 2, 2], experts [2, 4, 5].",
    ]


def test_a_long_table_is_shortened():
    lines = repr(capture(nn.Sequential(*(nn.Linear(2, 2) for _ in range(30))), torch.ones(2)))
    assert "'8' " in lines and "... 19 more\n'28'" in lines and "Nothing was left out." in lines


def test_the_model_may_itself_be_a_linear():
    (layer,) = capture(nn.Linear(2, 3), torch.tensor([1.0, 2.0])).values()
    assert layer["x"].tolist() == [[1, 2]] and layer["x"].labkit_label == "Linear x"


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was(error):
    model = Mixed()
    model.conv.eval()
    with pytest.raises(error):
        capture(model, torch.ones(4), error=error)
    assert model.training and model.drop.training and not model.conv.training
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert torch.is_grad_enabled() and not torch.overrides.has_torch_function([torch.ones(1)])


@pytest.mark.parametrize("width", [8, 6])
def test_attentions_projections_rebuild_its_output(width):
    model = nn.MultiheadAttention(8, 1, kdim=width, vdim=width, bias=False, batch_first=True)
    inputs = torch.randn(2, 3, 8), torch.randn(2, 5, width), torch.randn(2, 5, width)
    layers = capture(model, *inputs)
    q, k, v, out = ((each["x"] @ each["weight"].T).view(2, -1, 8) for each in layers.values())
    mixed = (q @ k.mT / 8**0.5).softmax(-1) @ v
    torch.testing.assert_close(layers["out_proj"]["x"], mixed.view(6, 8))
    torch.testing.assert_close(out, model(*inputs)[0])


def test_an_encoder_leaves_its_fast_path_and_computes_the_same():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    nn.init.normal_(encoder.layers[0].self_attn.out_proj.bias)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()
    layers = capture(encoder, x, src_key_padding_mask=padding)
    assert len(layers) == 12 and "Nothing was left out." in repr(layers)
    second = encoder.eval().layers[0](x, src_key_padding_mask=padding)[~padding]
    torch.testing.assert_close(layers["layers.1.self_attn.q_proj"]["x"], second)


@pytest.mark.parametrize(("name", "words"), [("haed", "Try 'head'"), ("spare", "never called")])
def test_a_missing_name_is_a_key_error_that_helps(name, words):
    with pytest.raises(KeyError, match=words):
        capture(Mixed(), torch.ones(4))[name]


@pytest.mark.parametrize(
    ("model", "max_rows", "words"),
    [
        ("gpt2", 1, "not a str"),
        (nn.ReLU(), 1, "called no nn.Linear"),
        (nn.Linear(4, 4), 0, "max_rows is 0"),
        (nn.Linear(4, 4, device="meta"), 1, "meta weight"),
    ],
)
def test_bad_input_names_its_cause(model, max_rows, words):
    with pytest.raises(LabError, match=words):
        capture(model, torch.ones(4), max_rows=max_rows)


def test_rows_come_from_the_whole_input_with_the_largest_among_them():
    x = torch.stack([torch.arange(4096.0), torch.zeros(4096)], 1)
    x[4000, 1] = -1e6
    places = capture(nn.Linear(2, 2), x)[""]["x"][:, 0]
    assert len(places) == 512 and 4000 in places and (places.diff() > 0).all()
    assert torch.histc(places, 4, 0, 4096).min() > 100  # 128 are expected in each quarter


def test_a_padded_batch_gives_the_rows_of_its_texts_alone():
    model, ids = tiny_model(), torch.tensor([[5, 6, 7], [8, 0, 0]])
    name = "model.layers.1.mlp.down_proj"
    alone = torch.cat([capture(model, text)[name]["x"] for text in (ids[:1], ids[1:, :1])])
    for layers in (capture(model, ids, attention_mask=ids > 0), capture(model, ids, ids > 0)):
        torch.testing.assert_close(layers[name]["x"], alone, atol=1e-5, rtol=0)
        assert layers.rows_seen[name] == 4


@pytest.mark.parametrize("batch_first", [True, False])
def test_source_and_target_each_lose_their_own_padding(batch_first):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=batch_first)
    source, target = torch.randn(2, 3, 3, 8)
    of_source, of_target = torch.zeros(2, 3, 3, dtype=torch.bool)
    of_source[0, 2], of_target[1, 1:] = True, True
    layers = capture(
        model, source, target, src_key_padding_mask=of_source, tgt_key_padding_mask=of_target
    )
    real = ~of_source if batch_first else ~of_source.T
    assert layers["encoder.layers.0.self_attn.q_proj"]["x"].equal(source[real])
    names = ("linear1", "multihead_attn.q_proj", "multihead_attn.k_proj")
    assert [layers.rows_seen[f"decoder.layers.0.{name}"] for name in names] == [7, 7, 8]


def test_routed_experts_get_the_rows_that_they_would_without_the_padding():
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    separate_experts(model)  # a module for each expert, as transformers 4 and remote code have
    model.model.layers[0].mlp.experts.to_empty(device="cpu")
    for weight in model.model.layers[0].mlp.experts.parameters():
        nn.init.normal_(weight, std=0.1)
    ids = torch.arange(1, 41)[None]
    padded = capture(model, ids, attention_mask=ids <= 24)
    short = capture(model, ids[:, :24])
    names = [name for name in short if ".experts." in name]
    assert sum(padded.rows_seen[name] for name in names) == 24 * 2 * 3
    for name in names:
        torch.testing.assert_close(padded[name]["x"], short[name]["x"], atol=1e-4, rtol=1e-4)
