"""The float operators against torch's own, transformers' modules and worked cases."""

import inspect
import math
import os
import re
import zipfile

import pytest
import torch
import torch_npu
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import labkit
from labkit.errors import NotModelledError
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.references import references
from tests.support.needs import tool

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(name, *args, **kwargs):
    """Call an operator with CPU tensors. Gradients flow back to them."""
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.npu(), (args, kwargs))
    outputs = getattr(torch_npu, name)(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), outputs)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(ours, theirs, inputs):
    assert_close(ours, theirs)
    weights = torch.randn_like(theirs)
    assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (ours, theirs)))


def attention(q, k, v, **options):
    """torch's attention in float32, with the operators' default scale."""
    options = {"scale": 1.0, "enable_gqa": True} | options
    return functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), **options)


def test_signatures_equal_the_wheels_schemas():
    path = os.environ.get("LABKIT_TORCH_NPU_WHEEL")
    tool(path, "set LABKIT_TORCH_NPU_WHEEL to the file from `pip download --no-deps torch_npu`")
    with zipfile.ZipFile(path) as wheel:
        binary = wheel.read("torch_npu/lib/libtorch_npu.so")
    found = [text.decode() for text in re.findall(rb"npu_[\w.]+\(Tensor[ -~]* -> [ -~]*", binary)]
    for name, operator in references().items():
        texts = [text for text in found if re.match(rf"{name.lstrip('_')}(\.Tensor)?\(", text)]
        theirs = [
            (a.name, a.kwarg_only, a.default_value if a.has_default_value() else inspect._empty)
            for a in torch._C.parse_schema(texts[0]).arguments
        ]
        ours = [
            (p.name, p.kind == p.KEYWORD_ONLY, [] if p.default == () else p.default)
            for p in inspect.signature(operator).parameters.values()
        ]
        assert ours == theirs, name


@pytest.mark.parametrize("axes", [(8,), (3, 8)])
def test_rms_norm_is_torchs(axes):
    x, gamma = inputs = leaves((2, 3, 8), axes)
    y, rstd = run("npu_rms_norm", x, gamma, 0.5)
    assert_same_with_gradients(y, functional.rms_norm(x, axes, gamma, 0.5), inputs)
    assert rstd.shape == ((2, 3, 1) if len(axes) == 1 else (2, 1, 1))
    assert not rstd.requires_grad


def test_the_other_norms_on_a_worked_case():
    x, gamma = torch.tensor([[1.0, 7.0]]), torch.tensor([5.0, 10.0])  # the RMS is 5
    y, rstd, total = run("npu_add_rms_norm", x - 2, torch.full((1, 2), 2.0), gamma, 0.0)
    assert_close((y, rstd, total), (torch.tensor([[1.0, 14.0]]), torch.tensor([[0.2]]), x))
    assert_close(run("npu_gemma_rms_norm", x, gamma - 1, 0.0)[0], y)


def test_activations():
    (x,) = leaves((4, 6))
    assert_same_with_gradients(run("npu_swiglu", x, 0), functional.silu(x[:2]) * x[2:], [x])
    assert_same_with_gradients(run("npu_fast_gelu", x), functional.silu(1.702 * x) / 1.702, [x])


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_embeddings_multiply_complex_numbers(mode):
    def as_pairs(tensor):
        return tensor.chunk(2, -1) if mode == "half" else (tensor[..., ::2], tensor[..., 1::2])

    def spread(a, b):
        return torch.cat([a, b], -1) if mode == "half" else torch.stack([a, b], -1).flatten(-2)

    (x,), angles = leaves((5, 2, 16)), torch.randn(5, 1, 8)
    product = torch.complex(*as_pairs(x)) * torch.exp(1j * angles)
    expected, cos, sin = spread(product.real, product.imag), angles.cos(), angles.sin()
    y = run("npu_rotary_mul", x, spread(cos, cos), spread(sin, sin), mode)
    assert_same_with_gradients(y, expected, [x])
    wider = torch.cat([x, x], -1).flatten(1)  # the second half of each head is not rotated
    cache = torch.cat([cos, sin], -1)[:, 0].flip(0)
    y, _ = run("npu_mrope", torch.arange(5).flip(0), wider, wider, cache, 32, rotary_mode=mode)
    assert_close(y, torch.cat([expected, x], -1).flatten(1))


def test_a_quarter_turn_in_place_and_from_interleaved_channels():
    x = torch.tensor([1.0, 2, 3, 4]).view(1, 1, 1, 4)
    cos, sin, query, key = x * 0, x / x, x.npu(), -x.npu()
    assert run("npu_interleave_rope", x, cos, sin).flatten().tolist() == [-2, -4, 1, 3]
    run("npu_apply_rotary_pos_emb", query, key, cos, sin)
    assert query.flatten().tolist() == (-key).flatten().tolist() == [-3, -4, 1, 2]


@pytest.mark.parametrize(
    ("mode", "rows"),
    [("default", [0, 0, 0, 0, 1, 1, 2, 2]), ("interleave", [0, 1, 2, 0, 1, 2, 0, 0])],
)
def test_each_section_of_mrope_follows_its_own_position(mode, rows):
    cache = torch.cat([torch.arange(3.0)[:, None].expand(3, 8), torch.zeros(3, 8)], 1)
    ones, options = torch.ones(1, 16), {"mrope_section": [4, 2, 2], "cache_mode": mode}
    y, _ = run("npu_mrope", torch.arange(3)[:, None], ones, ones, cache, 16, **options)
    assert y.tolist() == [rows * 2]


@pytest.mark.parametrize(
    ("layout", "arrange"),
    [
        ("BNSD", lambda t: t),
        ("BSND", lambda t: t.transpose(1, 2)),
        ("BSH", lambda t: t.transpose(1, 2).flatten(2)),
        ("SBH", lambda t: t.permute(2, 0, 1, 3).flatten(2)),
        ("TND", lambda t: t.transpose(1, 2).flatten(0, 1)),
    ],
)
def test_attention_is_torchs_in_each_layout(layout, arrange):
    inputs = leaves((2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8))
    options = {"atten_mask": TRIANGLE, "sparse_mode": 3, "scale": 0.3}
    totals = {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]} if layout == "TND" else {}
    y = run("npu_fusion_attention", *map(arrange, inputs), 4, layout, **options, **totals)[0]
    expected = arrange(attention(*inputs, attn_mask=torch.ones(3, 5).tril(2).bool(), scale=0.3))
    assert_same_with_gradients(y, expected, inputs)
    if layout != "SBH":
        options |= dict(zip(["actual_seq_lengths", "actual_seq_lengths_kv"], totals.values()))  # noqa: B905
        options |= {"num_heads": 4, "num_key_value_heads": 2, "input_layout": layout}
        halves = [arrange(tensor).half() for tensor in inputs]
        y, _ = run("npu_fused_infer_attention_score", *halves, **options)
        assert_close(y.float(), expected, atol=5e-3, rtol=0)  # float16 has 11 bits


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"sparse_mode": 2, "atten_mask": TRIANGLE}, ["1000", "1100"]),
        ({"sparse_mode": 3, "atten_mask": TRIANGLE}, ["1110", "1111"]),
        ({"sparse_mode": 3}, ["1111", "1111"]),
        (
            {"sparse_mode": 4, "atten_mask": TRIANGLE, "pre_tockens": 1, "next_tockens": 0},
            ["0110", "0011"],
        ),
        ({"atten_mask": torch.tensor([[0, 1, 0, 1], [1, 1, 1, 1]]).bool()}, ["1010", "0000"]),
        (
            {"keep_prob": 0.5, "dropout_mask": torch.tensor([0b0010_1101], dtype=torch.uint8)},
            ["1011", "0100"],
        ),
    ],
)
def test_which_keys_each_query_sees(options, seen):
    q, k, v = torch.zeros(1, 2, 4), torch.zeros(1, 4, 4), torch.eye(4)[None]
    y = run("npu_fusion_attention", q, k, v, 1, "BSH", **options)[0]
    assert ["".join(str(int(weight != 0)) for weight in row) for row in y[0]] == seen


def test_the_gradient_has_the_dropout_of_the_forward_pass():
    zeros, v = torch.zeros(1, 16, 16), torch.eye(16)[None].requires_grad_()
    first, second = (
        run("npu_fusion_attention", zeros, zeros, v, 1, "BSH", keep_prob=0.5)[0] for _ in range(2)
    )
    assert first.unique().tolist() == [0, 2 / 16] and not first.equal(second)
    assert torch.autograd.grad(first, v, v.detach())[0].equal(first.mT)


def test_attention_with_a_bias_and_a_sink():
    q, k, v, pse, sink = inputs = leaves(*[(1, 2, 3, 3)] * 4, (2,))
    y, peak, total, *_ = run("npu_fusion_attention", q, k, v, 2, "BNSD", pse, scale=0.5, sink=sink)
    scores = torch.cat([(q @ k.mT + pse) / 2, sink.view(1, 2, 1, 1).expand(1, 2, 3, 1)], -1)
    assert_close(peak + total.log(), scores.logsumexp(-1, keepdim=True).expand(1, 2, 3, 8))
    assert_same_with_gradients(y, scores.softmax(-1)[..., :3] @ v, inputs)


def test_decoding_reads_what_was_written_to_the_paged_cache():
    q, k, v = torch.randn(1, 4, 16).half(), *torch.randn(2, 21, 2, 16).half()
    slots = torch.tensor([*range(32, 48), *range(4), -1])  # block 2, then 0; the last is padding
    caches = torch.zeros(2, 3, 16, 2, 16, dtype=torch.half, device="npu")
    run("npu_scatter_pa_kv_cache", k, v, *caches, slots, cache_mode="Norm")
    assert caches[0].flatten(2).any(-1).sum(1).tolist() == [4, 0, 16]
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "TND", "block_size": 16}
    options |= {"actual_seq_lengths": [1], "actual_seq_lengths_kv": [20], "softmax_lse_flag": True}
    table = torch.tensor([[2, 0, -1]], dtype=torch.int32)
    y, lse = run(
        "npu_fused_infer_attention_score", q, *caches.flatten(3), block_table=table, **options
    )
    q, k, v = (tensor[:20].transpose(0, 1).float() for tensor in (q, k, v))
    assert_close(y, attention(q, k, v).transpose(0, 1).half())
    assert_close(lse[0], (q @ k.repeat_interleave(2, 0).mT).logsumexp(-1))


def test_attention_with_quantized_keys_values_and_output():
    q, scales = torch.randn(1, 2, 1, 8).half(), torch.rand(1, 2, 1, 8).half() / 64
    k, v = torch.randint(-128, 128, (2, 1, 2, 5, 8), dtype=torch.int8)
    options = {"key_antiquant_scale": scales, "value_antiquant_scale": scales, "num_heads": 2}
    options |= {"quant_scale2": torch.tensor([50.0]), "quant_offset2": torch.tensor([3.0])}
    y, _ = run("npu_fused_infer_attention_score", q, k, v, input_layout="BNSD", **options)
    expected = attention(q, k * scales.float(), v * scales.float()) * 50 + 3
    assert y.equal(expected.round().to(torch.int8))


def test_attention_with_a_shared_prefix_and_rotary_parts():
    q, k, v, more_q, more_k = torch.randn(5, 1, 1, 3, 8).half()
    options = {"input_layout": "BNSD", "query_rope": more_q, "key_rope": more_k}
    y, _ = run("npu_fused_infer_attention_score", q, k, v, **options)
    assert_close(y, attention(torch.cat([q, more_q], -1), torch.cat([k, more_k], -1), v).half())
    options = {"key_shared_prefix": k[:, :, :2], "value_shared_prefix": v[:, :, :2]}
    last = k[:, :, 2:], v[:, :, 2:]
    y, _ = run("npu_fused_infer_attention_score", q, *last, input_layout="BNSD", **options)
    assert_close(y, attention(q, k, v).half())


EXPERTS = torch.tensor([[2, 0], [1, 2], [2, 3]], dtype=torch.int32)
TOKENS = torch.tensor([[10.0], [20.0], [30.0]])


@pytest.mark.parametrize(
    ("options", "rows", "row_map", "groups"),
    [
        ({}, [10, 20, 10, 20, 30, 30], [2, 0, 1, 3, 4, 5], [1, 2, 5, 6]),
        ({"row_idx_type": 1, "active_num": 2}, [10, 20], [1, 2, 0, 3, 4, 5], [1, 2, 5, 6]),
        (
            {"active_expert_range": [1, 3], "expert_tokens_num_type": 2},
            [20, 10, 20, 30, 0, 0],
            [1, -1, 0, 2, 3, -1],
            [[1, 1], [2, 3], [0, 0], [0, 0]],
        ),
        (
            {"drop_pad_mode": 1, "expert_capacity": 2, "expert_tokens_num_type": 1},
            [10, 0, 20, 0, 10, 20, 30, 0],
            [4, 0, 2, 5, -1, 6],
            [1, 1, 3, 1],
        ),
        ({"quant_mode": 1}, [127] * 6, [2, 0, 1, 3, 4, 5], [1, 2, 5, 6]),
    ],
)
def test_routing_on_a_worked_case(options, rows, row_map, groups):
    options = options | {"expert_num": 4, "expert_tokens_num_flag": True}
    outputs = run("npu_moe_init_routing_v2", TOKENS, EXPERTS, **options)
    assert outputs[0].flatten().tolist() == rows
    assert (outputs[1].tolist(), outputs[2].tolist()) == (row_map, groups)


def test_unpermute_undoes_permute():
    tokens, probs = inputs = leaves((3, 4), (3, 2))
    copies, rows = run("npu_moe_token_permute", tokens, EXPERTS)
    assert copies.equal(tokens[[0, 1, 0, 1, 2, 2]])
    y = run("npu_moe_token_unpermute", copies, rows, probs)
    assert_same_with_gradients(y, tokens * probs.sum(1, keepdim=True), inputs)


def test_gating_on_a_worked_case():
    logits, finished = torch.tensor([[1.0, 5, 4], [6, 3, 1]]).log(), torch.tensor([False, True])
    weights, experts, rows = run("npu_moe_gating_top_k_softmax", logits, finished, 2)
    assert_close(weights, torch.tensor([[0.5, 0.4], [0.6, 0.3]]))
    assert (experts.tolist(), rows.tolist()) == ([[1, 2], [3, 3]], [[0, 2], [1, 3]])


def test_gating_by_groups_is_deepseeks():
    config = pytest.importorskip("transformers").DeepseekV3Config(
        hidden_size=16, n_routed_experts=16, n_group=4, topk_group=2, num_experts_per_tok=3
    )
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    router, (x,) = DeepseekV3TopkRouter(config), leaves((9, 16))
    router.weight.data, router.e_score_correction_bias = torch.eye(16), torch.randn(16)
    options = {"bias": router.e_score_correction_bias, "norm_type": 1, "routed_scaling_factor": 2.5}
    options |= {"k_group": 2, "group_count": 4, "group_select_mode": 1}
    ours, theirs = (
        torch.zeros(9, 16).scatter(1, experts.long(), weights)
        for weights, experts in (run("npu_moe_gating_top_k", x, 3, **options)[:2], router(x)[-2:])
    )
    assert_same_with_gradients(ours, theirs, [x])


def test_310p_refuses_the_operators_that_it_lacks():
    labkit.emulate("310P")
    x, slots = torch.ones(1, 1, 1, 32).half(), torch.tensor([0])
    calls = {
        "npu_fusion_attention": (x, x, x, 1, "BNSD"),
        "npu_fused_infer_attention_score": (x[0], x[0], x[0]),
        "npu_scatter_pa_kv_cache": (x[0], x[0], *torch.zeros(2, 1, 2, 1, 16).half(), slots),
        "npu_interleave_rope": (x, x, x),
        "npu_mrope": (slots, x[0, 0], x[0, 0], x[0, 0], 32),
        "npu_moe_gating_top_k": (x[0, 0], 1),
        "npu_moe_token_permute": (x[0, 0], slots),
    }
    for name, arguments in calls.items():
        with pytest.raises(RuntimeError, match=f"{name}: 310P does not offer it"):
            run(name, *arguments)
    assert run("npu_swiglu", x).shape == (1, 1, 1, 16)  # which vllm-ascend calls there
    labkit.emulate("A2")
    for name, arguments in calls.items():
        run(name, *arguments)


def test_two_tokens_cannot_share_a_slot():
    tokens, caches = torch.ones(2, 1, 16).half(), torch.zeros(2, 1, 1, 4, 16).half()
    run("npu_scatter_pa_kv_cache", tokens, tokens, *caches, torch.tensor([-1, -1]))
    with pytest.raises(RuntimeError, match="names a slot twice"):
        run("npu_scatter_pa_kv_cache", tokens, tokens, *caches, torch.tensor([3, 3]))


def test_a_score_that_the_chip_has_is_unmodelled_and_not_refused():
    with pytest.raises(NotModelledError, match="norm_type=2"):
        run("npu_moe_gating_top_k", torch.ones(1, 4), 1, norm_type=2)


def test_there_is_no_gradient_where_the_vendor_has_none():
    y, *_ = run("npu_add_rms_norm", *leaves((2, 8), (2, 8), (8,)))
    with pytest.raises(RuntimeError, match="derivative for npu::npu_add_rms_norm is not impl"):
        y.sum().backward()


def test_a_graph_replays_an_operator_and_its_gradient_as_single_launches(monkeypatch):
    x, graph = torch.zeros(1, 2, device="npu", requires_grad=True), torch.npu.NPUGraph()
    ones = torch.ones(1, 1, device="npu")
    with torch.npu.graph(graph):
        y = torch_npu.npu_swiglu(x)
        (gradient,) = torch.autograd.grad(y, x, ones)
    x.detach().copy_(torch.tensor([[math.log(3), 4.0]]))  # the sigmoid is 3/4
    names = []
    monkeypatch.setattr(machine, "profilers", [lambda name, inputs: names.append(name)])
    graph.replay()
    assert names == ["npu_swiglu", "npu_swiglu_backward"]
    assert y.item() == pytest.approx(3 * math.log(3))
    assert gradient[0, 1].item() == pytest.approx(0.75 * math.log(3))


def test_the_default_device_does_not_reach_a_reference():
    with torch.device("npu"):
        assert torch_npu.npu_moe_gating_top_k_softmax(torch.ones(2, 3))[2].tolist() == [[0], [1]]


X = torch.ones(1, 2, 16, dtype=torch.half)
HEAD = (X, X, X, 1, "BSH")


@pytest.mark.parametrize(
    ("name", "args", "options", "words"),
    [
        ("npu_rms_norm", (X, X[0, 0, :8]), {}, "gamma has shape"),
        ("npu_rms_norm", (X, 1.0), {}, "gamma is of type float"),
        ("npu_swiglu", (X, 1.5), {}, "dim is of type float"),
        ("npu_fusion_attention", HEAD, {"atten_mask": TRIANGLE}, "atten_mask has shape"),
        ("npu_fusion_attention", (X, X[:, :1], X, 1, "BSH"), {}, "value has shape"),
        ("npu_swiglu", (X.int(),), {}, "input is int32"),
        ("npu_swiglu", (X,), {"axis": 1}, "unexpected keyword argument 'axis'"),
        ("npu_rotary_mul", (X, X.float(), X), {}, "r1 is float32"),
        ("npu_fusion_attention", HEAD, {"atten_mask": ~TRIANGLE, "sparse_mode": 2}, "triu"),
        ("npu_fusion_attention", (X, X, X, 2, "TND"), {}, "needs actual_seq_qlen"),
    ],
)
def test_bad_calls_are_refused_as_a_device_refuses(name, args, options, words):
    with pytest.raises(RuntimeError, match=f"{name}: .*{words}"):
        run(name, *args, **options)


def test_tensors_must_be_on_one_npu():
    with pytest.raises(RuntimeError, match="same device"):
        torch_npu.npu_rms_norm(X.npu(), X[0, 0])


@pytest.mark.parametrize(
    ("name", "args", "options", "words"),
    [
        ("npu_fused_infer_attention_score", (X, X, X), {"pse_shift": X}, "pse_shift"),
        ("npu_fusion_attention", HEAD, {"sparse_mode": 7}, "sparse_mode=7"),
        (
            "npu_fusion_attention",
            HEAD,
            {"atten_mask": X[0, :, :2] < 0, "next_tockens": 0},
            "outside",
        ),
        ("npu_moe_token_permute", (TOKENS, EXPERTS), {"padded_mode": True}, "padded_mode"),
        ("npu_moe_init_routing_v2", (TOKENS, EXPERTS), {"quant_mode": 3}, "quant_mode=3"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(name, args, options, words):
    with pytest.raises(NotModelledError, match=words):
        run(name, *args, **options)
