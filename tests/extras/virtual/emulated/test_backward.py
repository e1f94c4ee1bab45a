"""Backward passes: on any device, through checkpoints, and with exceptions."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint


def fail(*args):
    raise KeyError("from the hook")


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_a_gradient_crosses_devices(device):
    x = torch.tensor([3.0], device=device, requires_grad=True)
    (x * x + (x.to("npu:1") * x.cpu().to("npu:1")).to(device)).backward()
    assert (str(x.grad.device), x.grad.item()) == (device, 12)
    assert torch.autograd.grad(x**3, x)[0].item() == 27


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_recomputes_with_the_same_dropout(reentrant, device):
    def block(x):
        return torch.nn.functional.dropout(x @ torch.eye(32, device=device)) * x

    x = torch.full((1, 32), 3.0, device=device, requires_grad=True)
    y = checkpoint(block, x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == torch.where(y == 18, 12, 0).tolist()


@pytest.mark.parametrize(
    "attach",
    [
        lambda x, y: x.register_hook(fail),
        lambda x, y: y.register_hook(fail),
        lambda x, y: x.register_post_accumulate_grad_hook(fail),
        lambda x, y: y.grad_fn.register_hook(fail),
        lambda x, y: y.grad_fn.register_prehook(fail),
    ],
)
def test_a_hooks_exception_reaches_the_caller(attach):
    x = torch.ones(1, device="npu", requires_grad=True)
    y = x * 2
    attach(x, y)
    with pytest.raises(KeyError, match="from the hook"):
        y.backward()
    with pytest.raises(RuntimeError, match="does not require grad"):
        x.detach().backward()


def test_a_saved_tensor_hooks_exception_reaches_the_caller():
    x = torch.ones(1, device="npu", requires_grad=True)
    with pytest.raises(KeyError), torch.autograd.graph.saved_tensors_hooks(fail, fail):
        x * x
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, fail):
        y = x * x
    with pytest.raises(KeyError):
        y.backward()


def test_a_checkpoint_of_attention_recomputes_with_the_same_dropout():
    def attend(value):
        return torch.nn.functional.scaled_dot_product_attention(zero, zero, value, dropout_p=0.5)

    zero = torch.zeros(1, 1, 8, 8, device="npu")
    value = torch.eye(8, device="npu")[None, None].requires_grad_()
    weights = checkpoint(attend, value, use_reentrant=True)  # since the values are the identity
    weights.sum().backward()
    assert value.grad[0, 0, :, 0].tolist() == weights[0, 0].sum(0).tolist()
