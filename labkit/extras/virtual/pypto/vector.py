"""PyPTO's elementwise operations and reductions: references in torch, not the chip's bits."""

from collections.abc import Callable
from typing import Any

import torch

from labkit.errors import NotModelledError
from labkit.extras.virtual.pypto.enums import ON_A_DEVICE, DataType, TileOpFormat, require
from labkit.extras.virtual.pypto.scope import current
from labkit.extras.virtual.pypto.tensors import Tensor, common_valid, holding

FLOATS = (DataType.DT_FP16, DataType.DT_BF16, DataType.DT_FP32)
_NUMBERS = (*FLOATS, DataType.DT_INT16, DataType.DT_INT32)
_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")


def check_operands(name: str, *tensors: Tensor, dtypes: tuple[DataType, ...] = ()) -> None:
    """Check what every vector operation needs: a tile, ND operands, and one of `dtypes` if any."""
    has_tile = current(name).vector_tiles
    require(has_tile, f"pypto.{name} needs a tile. Call pypto.set_vec_tile_shapes first.")
    for tensor in tensors:
        require(isinstance(tensor, Tensor), f"pypto.{name} got {tensor!r:.60}, not a pypto.Tensor.")
        require(tensor.format is TileOpFormat.TILEOP_ND, f"pypto.{name} takes no NZ tensor.")
        if dtypes and tensor.dtype not in dtypes:
            raise NotModelledError(f"pypto.{name} of {tensor.dtype.name}", ON_A_DEVICE)


def _elementwise(
    name: str, operation: Callable[..., torch.Tensor], dtypes: tuple[DataType, ...]
) -> Callable[..., Tensor]:
    def apply(input: Tensor, other: Tensor | float | None = None, **unknown: Any) -> Tensor:
        if unknown:
            raise NotModelledError(f"pypto.{name} with {' and '.join(unknown)}", ON_A_DEVICE)
        if other is not None and name not in _BINARY:
            raise NotModelledError(f"pypto.{name} with a second argument", ON_A_DEVICE)
        tensors = [input, other] if isinstance(other, Tensor) else [input]
        check_operands(name, *tensors, dtypes=dtypes)
        require(
            tensors[-1].dtype is input.dtype
            and (input.dtype in FLOATS or type(other) is not float),
            f"pypto.{name} needs one dtype, but got {input} and {other}. Use pypto.cast.",
        )
        shape = torch.broadcast_shapes(*(list(map(int, tensor.shape)) for tensor in tensors))
        operands = common_valid(tensors, range(-len(shape), 0))
        if isinstance(other, int | float):
            operands.append(torch.tensor(other, dtype=input.values.dtype))
        elif other is not None and not isinstance(other, Tensor):
            raise NotModelledError(f"pypto.{name} with {other!r:.60}", ON_A_DEVICE)
        return holding(operation(*operands), shape, input.dtype)

    return apply


def _reduction(name: str, operation: Callable[..., torch.Tensor]) -> Callable[..., Tensor]:
    def reduce(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        check_operands(name, input, dtypes=_NUMBERS)
        shape = torch.empty(input.shape, device="meta").sum(dim, keepdim).shape
        values = operation(input.values, dim, keepdim).to(input.values.dtype)
        return holding(values, shape, input.dtype)

    return reduce


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Exchange two axes."""
    check_operands("transpose", input)
    shape = torch.empty(input.shape, device="meta").transpose(dim0, dim1).shape
    values = input.values.transpose(dim0, dim1).clone(memory_format=torch.contiguous_format)
    return holding(values, shape, input.dtype)


_FOR_NUMBERS = ("add", "sub", "mul", "maximum", "minimum", "neg")
_FOR_FLOATS = (
    *("div", "abs", "exp", "sqrt", "rsqrt", "reciprocal", "relu", "sigmoid"),
    *("round", "floor", "ceil", "trunc"),
)
OPERATIONS = (
    {name: _elementwise(name, getattr(torch, name), _NUMBERS) for name in _FOR_NUMBERS}
    | {name: _elementwise(name, getattr(torch, name), FLOATS) for name in _FOR_FLOATS}
    | {name: _reduction(name, getattr(torch, name)) for name in ("sum", "amax", "amin")}
)


def clip(
    input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    """Hold the values within the bounds that are given."""
    raised = input if min is None else OPERATIONS["maximum"](input, min)
    return raised if max is None else OPERATIONS["minimum"](raised, max)
