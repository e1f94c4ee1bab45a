"""Where a model's float passes run, and that they run in true float32 there.

No accelerator has run this file: only the CPU and the virtual NPU have.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from labkit.ascend.backends import choose_backend
from labkit.ascend.backends.base import Backend
from labkit.ascend.backends.npu import NpuBackend
from labkit.errors import LabError
from labkit.extras.models.loading import copied
from labkit.extras.models.model import CPU, Model
from labkit.extras.models.ranks import local_rank

# float32 leaves under 1e-6 in the probe. TF32, HF32 and float16 leave over 1e-4.
_MOST_ERROR = 1e-5


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the device named, once it has shown that it multiplies in float32.

    Without a number it is the current one, or under torchrun that of the host's rank.
    """
    found = re.fullmatch(r"(cpu|cuda|npu)(?::(\d{1,2}))?", str("cpu" if name is None else name))
    if found is None:
        raise LabError(f"device is {name!r}. Choose cpu, cuda, cuda:N, npu or npu:N.")
    if found[1] == "cpu":
        return CPU
    index = int(found[2]) if found[2] else local_rank()
    index = NpuBackend(index).index if found[1] == "npu" else _cuda_index(index)
    device = torch.device(found[1], index)
    if not (error := _probe(device)) <= _MOST_ERROR:
        raise LabError(
            f"{device} does not multiply in true float32: a trial is off by {error:.1g} of its "
            "size, which would count as quantization error. Leave `device` out, and the float "
            "passes run on the CPU."
        )
    return device


def backend_beside(device: torch.device, chip: str | None, home_chip: str) -> Backend:
    """Return the back end for quantized layers. Unless a chip is named, an NPU runs them."""
    if chip not in (None, "auto", "npu"):
        return choose_backend(chip, home_chip)
    found = choose_backend(str(device) if device.type == "npu" else chip, home_chip)
    if device.type != "npu" and isinstance(found, NpuBackend) and (number := local_rank()):
        return NpuBackend(number % torch.npu.device_count())  # type: ignore[attr-defined]
    return found


def placed(model: Model, device: torch.device) -> Model:
    """Return the model with its weights to be loaded on this device."""
    if model.device == device:
        return model
    module = copied(model.module)
    module.set_experts_implementation("eager")  # plain matmuls, which any device has in float32
    return replace(model, module=module, device=device)


def device_words(device: torch.device) -> str:
    """Name the device for a result's notes, as in "the CPU"."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({device})"
    if device.type == "npu":
        return f"{'the' if NpuBackend(device.index).measured else 'a virtual'} NPU ({device})"
    return "the CPU"


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turn off the device's shortcuts for float32, and afterwards restore the caller's choices."""
    if device == CPU:
        yield
        return
    vendor = getattr(torch, device.type)
    with ExitStack() as stack:
        stack.enter_context(vendor.device(device.index))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_PlainAttention())
        for owner, switch, off in _shortcuts(device):
            stack.callback(setattr, owner, switch, getattr(owner, switch))
            setattr(owner, switch, off)
        try:
            yield
        except torch.OutOfMemoryError:
            raise LabError(
                f"{device} ran out of memory. It must hold one block, the embeddings and the head "
                "in float32, and an NPU that block's quantized layers too. Free it, shorten "
                "`window`, or leave `device` out."
            ) from None


def _shortcuts(device: torch.device) -> list[tuple[Any, str, object]]:
    """Return each switch that trades bits for speed, with its owner and the value for off."""
    if device.type == "npu":
        npu = torch.npu  # type: ignore[attr-defined]
        return [(owner, "allow_hf32", False) for owner in (npu.matmul, npu.conv)]
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if torch.__version__ < "2.9":
        return [(owner, "allow_tf32", False) for owner in (matmul, cudnn)]
    owners = matmul, cudnn.conv  # type: ignore[attr-defined]
    return [(owner, "fp32_precision", "ieee") for owner in owners]


class _PlainAttention(TorchFunctionMode):
    """Runs attention as matmuls and a softmax, since no switch governs a fused kernel's bits.

    torch_npu by default ignores `sdpa_kernel` (ScaledDotProductAttentionKernelNpuOpApi.cpp).
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_attend if func is scaled_dot_product_attention else func)(*args, **kwargs or {})


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    found = torch._scaled_dot_product_attention_math(query, key, value, attn_mask, *rest, **options)
    return found[0]


def _cuda_index(index: int | None) -> int:
    count = torch.cuda.device_count()
    if (index or 0) >= count:
        raise LabError(
            f"No GPU cuda:{index or 0}: torch {torch.__version__} sees {count}. It takes a build "
            "of torch for CUDA, and a GPU for each of the host's ranks."
        )
    return torch.cuda.current_device() if index is None else index


def _probe(device: torch.device) -> float:
    """Return the relative error of a matmul and an attention on the device, against float64."""

    def run(x: Tensor, weight: Tensor) -> Tensor:
        query, key, value = linear(x, weight).chunk(3, -1)
        return scaled_dot_product_attention(query, key, value, is_causal=True)

    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, generator=generator) for size in [(1, 2, 64, 256), (192, 256)])
    weight /= 16
    with true_float32(device):
        found = run(x.to(device), weight.to(device)).cpu()
    exact = run(x.double(), weight.double())
    return float((found - exact).norm() / exact.norm())
