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
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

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
    """Return the back end for quantized layers. Unless a chip is named, an NPU runs its own."""
    is_own = device.type == "npu" and chip in (None, "auto", "npu")
    return choose_backend(str(device) if is_own else chip, home_chip)


def placed(model: Model, device: torch.device) -> Model:
    """Return the model with its weights to be loaded on this device."""
    if model.device == device:
        return model
    return replace(model, module=copied(model.module), device=device)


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
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for owner, switch in _shortcuts(device):
            stack.callback(setattr, owner, switch, getattr(owner, switch))
            setattr(owner, switch, False)
        try:
            yield
        except torch.OutOfMemoryError:
            raise LabError(
                f"{device} ran out of memory. It must hold one block, the embeddings and the head "
                "in float32. Free it, shorten `window`, or leave `device` out."
            ) from None


def _shortcuts(device: torch.device) -> list[tuple[Any, str]]:
    if device.type == "cuda":
        return [(torch.backends.cuda.matmul, "allow_tf32"), (torch.backends.cudnn, "allow_tf32")]
    npu = torch.npu  # type: ignore[attr-defined]
    return [(npu.matmul, "allow_hf32"), (npu.conv, "allow_hf32")]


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
