"""What `device` refuses on a host without one. The virtual NPU's tests have the wiring."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from labkit.cli import main
from labkit.extras.models import devices


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ("gpu", "device is 'gpu'. Choose cpu, cuda"),
        ("cuda:99", "No GPU cuda:99: torch"),
        ("npu:99", "No NPU"),
    ],
)
@pytest.mark.parametrize("command", ["survey", "tune"])
def test_an_absent_device_is_refused_before_the_model_is_opened(
    command, device, cause, tmp_path, capsys
):
    more = ["--max-kl", "1", "--out", str(tmp_path / "plan.yaml")] if command == "tune" else []
    assert main([command, "./absent", "--device", device, *more]) == 2
    assert cause in capsys.readouterr().err


@pytest.fixture
def gpu(monkeypatch):
    """A GPU's name, for the settings that need no GPU."""
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return torch.device("cuda:0")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it has other switches")
def test_tf32_is_off_on_a_gpu_and_the_callers_choice_comes_back(gpu):
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        with devices.true_float32(gpu):
            assert matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("masking", [{"is_causal": True}, {"attn_mask": torch.eye(8).flip(0) == 0}])
def test_attention_on_a_device_is_torchs_own_without_a_fused_kernel(gpu, masking):
    query, key, value = torch.randn(1, 4, 8, 16), *torch.randn(2, 1, 2, 8, 16)
    options = masking | {"scale": 0.5, "enable_gqa": True}
    expected = scaled_dot_product_attention(query, key, value, **options)
    with sdpa_kernel([]), devices.true_float32(gpu):  # so torch has no kernel of its own to pick
        found = scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(found, expected)
