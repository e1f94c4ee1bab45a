"""The RMS norms. Each computes in float32, and rounds once."""

import torch
from torch import Tensor

from labkit.ascend.contract import dtype_in, rank_in, shape_in
from labkit.extras.virtual.references.launching import check_floats, reference


@reference(gradients=("input", "gamma"))
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalize over gamma's axes. Return the result, and 1 / RMS in float32."""
    check_floats(input=input)
    dtype_in("gamma", gamma, input.dtype, torch.float32)
    y, rstd = _normalize(input.float(), gamma.float(), epsilon)
    return y.to(input.dtype), rstd


@reference()
def npu_gemma_rms_norm(
    input: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Normalize as npu_rms_norm does, with 1 + gamma as the weight."""
    check_floats(input=input, gamma=gamma)
    y, rstd = _normalize(input.float(), 1 + gamma.float(), epsilon)
    return y.to(input.dtype), rstd


@reference()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize x1 + x2. Return the result, 1 / RMS in float32, and the sum."""
    check_floats(x1=x1, x2=x2, gamma=gamma)
    shape_in("x2", x2, x1.shape)
    total = x1 + x2
    y, rstd = _normalize(total.float(), gamma.float(), epsilon)
    return y.to(x1.dtype), rstd, total


def _normalize(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rank_in("gamma", gamma, 1, x.dim())
    shape_in("gamma", gamma, x.shape[-gamma.dim() :])
    rstd = torch.rsqrt(x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return x * rstd * gamma, rstd
