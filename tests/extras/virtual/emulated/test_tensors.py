"""What scripts do with tensors and modules on a device."""

import copy
import subprocess
import sys

import pytest
import torch
import torch_npu

import labkit


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(3.0).npu(),
        lambda: torch.arange(3.0).to("npu:0"),
        lambda: torch.arange(3.0, device="npu"),
        lambda: torch.tensor([0.0, 1, 2], device="npu"),
        lambda: torch.ones(3, device="npu").cumsum(0) - 1,
        lambda: torch.linspace(0, 2, 3, device="npu"),
        lambda: copy.deepcopy(torch.arange(3.0).npu()),
    ],
)
def test_every_way_onto_the_device(make):
    x = make()
    assert (str(x.device), x.is_npu, x.tolist()) == ("npu:0", True, [0, 1, 2])
    assert type(x.cpu()) is torch.Tensor


def test_a_tensor_prints_as_on_a_device():
    assert repr(torch.tensor([0.5, 1.5]).half().npu()) == (
        "tensor([0.5000, 1.5000], device='npu:0', dtype=torch.float16)"
    )
    assert f"{torch.tensor(0.25).npu():.1%}" == "25.0%"


def test_views_share_their_memory():
    x = torch.zeros(2, 2, device="npu")
    x.T[0].add_(1)
    x[x == 0] = 5
    assert x.tolist() == [[1, 5], [1, 5]]


def test_a_module_moves_runs_and_learns():
    layer = torch.nn.Linear(2, 1, bias=False).npu().half()
    torch.nn.init.constant_(layer.weight, 2)
    y = layer(torch.tensor([[3.0, 4.0]]).half().npu())
    y.sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.5).step()
    assert (y.item(), layer.weight.tolist(), layer.weight.is_npu) == (14, [[0.5, 0]], True)
    assert layer.cpu().weight.is_cpu


def test_a_deep_copy_of_a_module_has_its_own_parameters_and_keeps_ties():
    layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2))).npu()
    layers[1].weight = torch.nn.init.constant_(layers[0].weight, 3)
    twin = copy.deepcopy(layers)
    torch.nn.init.zeros_(layers[0].weight)
    twin(torch.ones(1).npu()).backward()
    (weight,) = twin.parameters()
    assert isinstance(weight, torch.nn.Parameter)
    assert (weight.item(), weight.grad.item(), layers[0].weight.grad) == (3, 6, None)
    assert copy.deepcopy(weight).grad is None  # as with any nn.Parameter
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(weight * 2)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_a_views_storage_is_the_whole_tensors():
    torch.npu.config.allow_internal_format = True
    view = torch.tensor([1, 2, 3], dtype=torch.int16).npu()[1:]
    assert view.storage().tolist() == [1, 2, 3]
    assert view.untyped_storage().data_ptr() == view.data_ptr() - 2
    with pytest.raises(labkit.LabError, match="order in memory"):
        torch_npu.npu_format_cast(view[None], 29).storage()


def test_inference_mode_moves_views_and_refuses_as_usual():
    x = torch.arange(4.0).npu()
    with torch.inference_mode():
        assert x.reshape(2, 2).T[0].to("cpu", torch.int8).tolist() == [0, 2]
        assert (x + 1).to("npu:1", torch.half).device.index == 1
        assert (x + 1)[3].item() == 4
        with pytest.raises(RuntimeError, match="cpu and npu:0"):
            x @ x.cpu()


def test_a_language_model_gives_the_logits_of_the_cpu():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    tokens = torch.tensor([[1, 5, 3]])
    with torch.no_grad():
        expected = model(tokens).logits
    model.npu()
    with torch.inference_mode():
        torch.testing.assert_close(model(tokens.npu()).logits.cpu(), expected)


def test_a_saved_tensor_opens_with_and_without_the_device(tmp_path):
    path = tmp_path / "x.pt"
    torch.save({"x": torch.arange(3).npu()}, path)
    assert torch.load(path)["x"].is_npu
    assert torch.load(path, map_location="npu:1")["x"].device.index == 1
    assert labkit.load(path, "x").tolist() == [0, 1, 2]
    script = f"import torch; print(torch.load({str(path)!r}, map_location='cpu')['x'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == (
        "tensor([0, 1, 2])\n"
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + x.cpu(), "cpu and npu:0"),
        (lambda x: x @ x.to("npu:1"), "npu:0 and npu:1"),
        (lambda x: x.to("npu:2"), "There is no npu:2"),
        (lambda x: torch_npu.npu_dynamic_quant(x.cpu()), r"Use \.npu\(\)"),
        (lambda x: torch_npu.npu_dynamic_quant(x.float()), "must be float16"),
    ],
)
def test_a_refusal_is_a_runtime_error_and_a_contract_error(mistake, message):
    with pytest.raises(RuntimeError, match=message) as raised:
        mistake(torch.ones(2, 2).half().npu())
    assert isinstance(raised.value, labkit.ContractError)


def test_numpy_needs_the_host_but_a_host_scalar_mixes():
    x = torch.ones(2).npu() * torch.tensor(3.0)
    with pytest.raises(TypeError, match="npu:0"):
        x.numpy()
    assert x.cpu().numpy().tolist() == [3, 3]


def test_an_operator_without_a_model_says_so_by_name():
    for owner in (torch_npu, labkit.backend(), labkit.backend("A2")):
        with pytest.raises(labkit.LabError, match="npu_nms_v4 is not modelled") as raised:
            owner.npu_nms_v4(torch.ones(1).npu())
        assert not isinstance(raised.value, RuntimeError)


def test_the_chip_decides_the_name_and_the_contract():
    x = torch.ones(2, 32, dtype=torch.bfloat16).npu()
    with pytest.raises(RuntimeError, match="does not offer"):
        torch_npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
    labkit.emulate("950")
    assert (torch.npu.get_device_name(0), torch.npu.device_count()) == ("Ascend950PR", 1)
    # Each 1 becomes 256 under a scale of 2^-8, whose E8M0 code is 119.
    codes, scales = torch.ops.npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
    assert (codes.float().unique().item(), scales[0, 0, 0].item()) == (256, 119)


def test_set_device_chooses_where_new_tensors_go():
    torch_npu.npu.set_device("npu:1")
    assert torch.ones(1, device="npu").device.index == torch.ones(1).npu().device.index == 1
    made = [torch.tensor([1], device="npu"), torch.as_tensor([1], device=torch.device("npu"))]
    made += [torch.ones(1).to("npu"), torch.nn.Linear(1, 1).to("npu").weight]
    with torch.device("npu"):
        made.append(torch.tensor([1]))
    assert [tensor.device.index for tensor in made] == [1] * 5
    assert torch.tensor([1]).is_cpu
    assert torch.ones(1).to("npu:0").device.index == 0


def test_nz_is_a_tag_that_views_and_parameters_keep():
    torch.npu.config.allow_internal_format = True
    weight = torch_npu.npu_format_cast(torch.ones(32, 32).char().npu(), 29)
    kept = (weight.T, torch.nn.Parameter(weight, requires_grad=False), copy.deepcopy(weight))
    kept += (copy.deepcopy(kept[1]),)
    assert [torch_npu.get_npu_format(t) for t in kept] == [torch_npu.Format.FRACTAL_NZ] * 4
    assert torch_npu.get_npu_format(weight.cpu().npu()) == 2
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast_(weight, 2)) == 2


def test_a_gradient_passes_through_a_cast():
    x = torch.ones(2, device="npu", requires_grad=True)
    (torch_npu.npu_dtype_cast(x, torch.half) * 3).sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (torch.float32, [3, 3])


def test_a_view_under_inference_mode_is_of_its_bases_kind():
    layer = torch.nn.Linear(2, 2).npu()
    with torch.inference_mode():
        made = torch.zeros(2, 2, device="npu")
        layer.weight[0].fill_(3)
        views = [layer.weight.T, layer.weight.data.view(4), *layer.weight.split(1), made[0]]
    views.append(made.T)
    assert [view.is_inference() for view in views] == [False] * 4 + [True] * 2
    assert views[0][:, 0].tolist() == [3, 3]


def test_a_conjugate_or_negative_view_counts():
    z = torch.tensor([[1 + 2j]]).npu().conj()
    assert [(z * 1).item(), (z @ z).item(), (z.imag + 0).item()] == [1 - 2j, -3 - 4j, -2]


def test_a_product_of_halves_can_keep_its_float32_sum():
    x, ones = torch.tensor([[2048.0, 1]]).half().npu(), torch.ones(2, 1).half().npu()
    x.record_stream(torch.npu.current_stream())
    wide = {"out_dtype": torch.float32}
    assert torch.mm(x, ones, **wide).item() == torch.bmm(x[None], ones[None], **wide).item() == 2049
    assert torch.addmm(ones[:1], x, ones, **wide, beta=2).item() == 2051
    assert torch.mm(x, ones, out=x.new_empty(0)).tolist() == [[2048]]
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        torch.mm(x, ones, out_dtype=torch.int8)


def test_what_torch_leaves_to_a_devices_own_kernels():
    assert torch.tril_indices(2, 2, device="npu").tolist() == [[0, 1, 1], [0, 0, 1]]
    rank = torch.zeros(0, dtype=torch.int64, device="npu")
    torch.linalg.matrix_rank(torch.eye(3).npu(), out=rank)
    assert rank.tolist() == 3
    x = torch.ones(1, device="npu", requires_grad=True)
    assert torch.autograd.grad(x.sgn(), x)[0].item() == 0
    assert torch.tensor([rank, rank]).tolist() == [3, 3]
    packed = torch.nn.utils.rnn.pack_sequence([torch.tensor([1, 2]).npu(), rank[None]])
    assert (packed.data.tolist(), packed.batch_sizes.numpy().tolist()) == ([1, 3, 2], [2, 1])
    with pytest.raises(labkit.LabError, match="sparse tensor"):
        torch.eye(2).to_sparse().npu()
