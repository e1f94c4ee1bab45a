"""Run msModelSlim's command line on a CPU, with its own Python: python run_msmodelslim.py quant ...

It is needed only for smoothing or GPTQ of a 16-bit model. Both multiply float32 values by 16-bit
ones, which a CPU refuses. Autocast would also round GPTQ's sums, and a float16 model, to bfloat16.
"""

import runpy
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class MatchingDtypes(TorchFunctionMode):
    """Gives a product's operands the dtype of the second, which in a layer is the weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.nn.functional.linear, torch.Tensor.matmul):
            args = [None if operand is None else operand.to(args[1].dtype) for operand in args]
        return func(*args, **kwargs or {})


if __name__ == "__main__":
    with MatchingDtypes():
        runpy.run_module("msmodelslim.cli", run_name="__main__", alter_sys=True)
