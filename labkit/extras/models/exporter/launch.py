"""Starts msModelSlim's command line: python launch.py LIFELINE DEVICE quant ...

This is a script for the exporter's own process, so it imports nothing of labkit's.
"""

import os
import runpy
import signal
import sys
import threading
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

PRODUCTS = {
    *(functional.linear, functional.scaled_dot_product_attention),
    *(torch.matmul, torch.mm, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__),
}
# labkit's environment may hold these, which an older transformers would import and trip over.
HIDDEN = ("kernels", "torchao")


class CubeProducts(TorchFunctionMode):
    """Sums a 16-bit product in float32 and rounds it once, as the cube does.

    Many CPUs multiply 16-bit values very slowly. All refuse a float32 value times a 16-bit one,
    which smoothing and GPTQ ask for, so the result has the dtype of the second operand: in a
    layer, the weight. Autocast would also round GPTQ's sums, and a float16 model, to bfloat16.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in PRODUCTS or len(args) < 2 or "out" in kwargs:
            return func(*args, **kwargs)
        dtype = args[1].dtype
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype

        def widened(value: Any) -> Any:
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            return value.to(dtype).to(wide) if is_float else value

        named = {name: widened(value) for name, value in kwargs.items()}
        return func(*map(widened, args), **named).to(dtype)


def stand_in_for_npu() -> None:
    """Keep on the CPU what an adapter sends to "npu" by name, although it was told to use a CPU."""

    def staying(move: Any) -> Any:
        def to(self: Any, *args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], str) and args[0].startswith("npu"):
                print("labkit: the CPU stands in", flush=True)
                args = ("cpu", *args[1:])
            return move(self, *args, **kwargs)

        return to

    for kind in (torch.Tensor, torch.nn.Module):
        for name, method in {"to": staying(kind.to), "npu": lambda self: self.to("npu")}.items():
            setattr(kind, name, method)


def end_with_parent(lifeline: int) -> None:
    """Kill this process and its workers when labkit's end of the pipe closes."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Prepare this process, and hand over to the tool."""
    del sys.path[0]  # the modules beside this script would hide packages, such as datasets
    _, lifeline, device, *arguments = sys.argv
    threading.Thread(target=end_with_parent, args=[int(lifeline)], daemon=True).start()
    if device == "cpu":
        stand_in_for_npu()
    sys.modules.update(dict.fromkeys(HIDDEN))  # type: ignore[arg-type]
    # Only its image transforms are used, and this fails unless it was built for this very torch.
    sys.modules["torchvision._meta_registrations"] = ModuleType("_meta_registrations")
    sys.argv = ["msmodelslim", *arguments, "--device", device]
    with CubeProducts() if device == "cpu" else nullcontext():
        runpy.run_module("msmodelslim.cli", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
