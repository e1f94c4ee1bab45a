"""Autocast and custom operators reach the device's kernels, and not the host's."""

import pytest
import torch
import torch_npu
from torch.nn import functional

import labkit

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("asked", "dtype", "product"),
    [(None, torch.float16, 1 + 2**-10), (torch.bfloat16, torch.bfloat16, 1)],
)
def test_autocast_rounds_the_operands_of_a_product(mode, asked, dtype, product):
    x, one = torch.tensor([[1 + 2**-10 + 2**-14]]).npu(), torch.ones(1, 1).npu()
    with mode(), torch.autocast("npu", dtype=asked):
        for y in (x @ one, functional.linear(x, one), torch.einsum("ij,jk", x, one)):
            assert (y.dtype, y.item()) == (dtype, product)
        assert (x + one).dtype == (x.cpu() @ one.cpu()).dtype == torch.float32
        assert (x.double() @ one.double()).dtype == torch.float64
        with torch.autocast("npu", enabled=False):
            assert (x @ one).item() == x.item()
    assert (x @ one).dtype == torch.float32


def test_autocast_widens_what_would_overflow_in_float16():
    x = torch.full((4,), 2.0**15).half().npu()
    with torch.autocast("npu"):
        assert [x.sum().item(), x.norm().item(), (x**2)[0].item()] == [2**17, 2**16, 2**30]
        assert x.softmax(0).dtype == functional.layer_norm(x, [4]).dtype == torch.float32
        assert x.dot(x.float()).item() == 2**32
        assert x.sum(dtype=torch.float16).dtype == torch.float16
        assert x.int().sum().dtype == torch.int64
        assert torch.ops.aten.norm.Scalar(x, 2).item() == 2**16
        with pytest.raises(RuntimeError, match="with_logits"):
            functional.binary_cross_entropy(x * 0, x * 0)


def test_gradients_pass_back_through_autocast():
    layer = torch.nn.Linear(2, 1).npu()
    with torch.autocast("npu"):
        y = layer(torch.tensor([[2.0, 3.0]]).npu())
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.float16, torch.float32)
    assert layer.weight.grad.tolist() == [[2, 3]]


def test_a_chip_without_bfloat16_does_not_autocast_to_it():
    labkit.emulate("310P")
    with pytest.warns(UserWarning, match="not supported"), torch.autocast("npu", torch.bfloat16):
        assert (torch.eye(2).npu() @ torch.eye(2).npu()).dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("other", ["CPU", "CompositeImplicitAutograd"])
def test_a_custom_operator_runs_its_own_kernel(mode, other):
    with torch.library._scoped_library("mine", "DEF") as library, mode():
        library.define("codes(Tensor x) -> Tensor")
        library.impl("codes", lambda x: x * 0, other)
        library.impl("codes", lambda x: torch_npu.npu_dynamic_quant(x)[0], "PrivateUse1")
        x = torch.tensor([[254.0, -2.0]]).half()
        codes = torch.ops.mine.codes(x.npu())
        assert (codes.is_npu, codes.tolist()) == (True, [[127, -1]])
        assert torch.ops.mine.codes(x).tolist() == [[0, 0]]


def test_a_graph_replays_a_custom_operator_that_writes_in_place():
    @torch.library.custom_op("ours::bump", mutates_args=["x"], device_types="npu")
    def bump(x: torch.Tensor) -> None:
        x.add_(torch.ones(1, device=x.device))

    x, graph = torch.zeros(1).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        bump(x)
    graph.replay()
    graph.replay()
    assert x.item() == 2
