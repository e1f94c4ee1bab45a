"""The activation functions. Each computes in float32, and rounds once."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from labkit.ascend.contract import multiple_of, one_of
from labkit.extras.virtual.references.launching import check_floats, reference


@reference(gradients=("input",))
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """Return silu of the first half along `dim`, times the second half."""
    check_floats(input=input)
    one_of("dim", dim, range(-input.dim(), input.dim()))
    multiple_of(f"The size of axis {dim}", input.shape[dim], 2)
    gate, up = input.float().chunk(2, dim)
    return (silu(gate) * up).to(input.dtype)


@reference(gradients=("input",))
def npu_fast_gelu(input: Tensor) -> Tensor:
    """Return x * sigmoid(1.702 x)."""
    check_floats(input=input)
    x = input.float()
    return (x * torch.sigmoid(1.702 * x)).to(input.dtype)
