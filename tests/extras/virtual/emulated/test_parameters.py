"""A parameter keeps its identity, class and attributes wherever it goes."""

import copy

import pytest
import torch
from torch import nn


class Sharded(nn.Parameter):
    """As a server's weights: its own arguments, and its own __torch_function__."""

    def __new__(cls, data, **options):
        return super().__new__(cls, data=data, requires_grad=False)

    def __init__(self, data, axis):
        self.axis = axis

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


def test_ties_earlier_optimizers_gradients_and_hooks_survive_a_move():
    layers = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    weight = layers[1].weight = nn.init.constant_(layers[0].weight, 3)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.25)
    layers(torch.ones(1)).backward()  # the gradient of w * w is 6
    weight.register_hook(lambda gradient: gradient / 3)
    layers.npu()(torch.ones(1).npu()).backward()
    optimizer.step()
    assert layers[0].weight is layers[1].weight is weight
    assert (weight.is_npu, weight.grad.item(), weight.item()) == (True, 8, 1)
    assert type(layers.cpu()[0].weight) is nn.Parameter


@pytest.mark.parametrize("start", ["cpu", "npu:0"])
@pytest.mark.parametrize("end", ["cpu", "npu:0", "npu:1"])
@pytest.mark.parametrize("make", [torch.clone, nn.Parameter, lambda x: Sharded(x, axis=0)])
def test_data_takes_a_tensor_of_any_device(make, start, end):
    tensor, other = make(torch.zeros(1, device=start)), torch.ones(2, device=end).half()
    tensor.note = "kept"
    before = tensor.requires_grad, isinstance(tensor, Sharded)
    tensor.data = other
    other.add_(1)
    assert (str(tensor.device), tensor.dtype, (tensor * 2).tolist()) == (end, torch.half, [4, 4])
    assert (tensor.note, tensor.requires_grad, isinstance(tensor, Sharded)) == ("kept", *before)


def test_a_subclass_keeps_its_class_and_no_attribute_of_the_emulator():
    weight = Sharded(torch.ones(2).npu(), axis=1)
    weight.data.narrow(0, 1, 1).copy_(torch.tensor([5.0]))
    assert isinstance(weight, Sharded) and vars(weight) == {"axis": 1}
    assert (weight.is_npu, (weight + 1).tolist()) == (True, [2, 6])
    plain = nn.Parameter(weight.data)
    assert type(type(plain)(plain.to("meta"), **vars(plain))) is nn.Parameter
    assert repr(plain).startswith("Parameter containing:\ntensor([1., 5.], device='npu:0'")


def test_a_lazy_layer_takes_its_size_on_the_device():
    for layer in (nn.LazyLinear(1).npu(), nn.LazyLinear(1, device="npu")):
        layer(torch.tensor([2.0, 3.0]).npu()).backward()
        assert layer.weight.grad.tolist() == [[2, 3]]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_a_recurrent_layer_gives_the_values_and_gradients_of_the_cpu(kind):
    torch.manual_seed(0)
    layer, x = kind(3, 4), torch.randn(5, 3)
    moved = copy.deepcopy(layer).npu()
    expected, got = layer(x)[0], moved(x.npu())[0]
    expected.square().sum().backward()
    got.square().sum().backward()
    torch.testing.assert_close(got.cpu(), expected)
    for ours, theirs in zip(moved.parameters(), layer.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
    with torch.inference_mode():
        torch.testing.assert_close(moved(x.npu())[0].cpu(), expected)
