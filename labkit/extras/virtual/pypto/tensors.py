"""A tensor within a kernel, and the operations that only move its values.

Its shape is the declared one, such as that of a whole tile. Its values are those of the valid
part, which is smaller where a view passes the edge of what it views.
"""

import importlib
from collections.abc import Sequence
from functools import cached_property, partial
from math import nan, prod
from typing import Any

import torch

from labkit.errors import NoSuchModelError, NotModelledError
from labkit.extras.virtual.pypto.enums import (
    ON_A_DEVICE,
    DataType,
    TileOpFormat,
    require,
    torch_dtype,
)
from labkit.extras.virtual.pypto.loops import SymbolicScalar

_METHODS = {
    *("add", "sub", "mul", "div", "maximum", "exp", "sqrt", "rsqrt", "reciprocal", "relu"),
    *("round", "floor", "ceil", "trunc"),
    *("sigmoid", "sum", "amax", "amin", "view", "reshape", "transpose", "unsqueeze", "matmul"),
}


def _operation(name: str) -> Any:
    """Look up one of the package's functions late, since they all import this module."""
    return getattr(importlib.import_module(__package__), name)


def _operator(name: str) -> Any:
    return lambda *operands: _operation(name)(*operands)


class Tensor:
    """A parameter's annotation, or a tensor that a kernel declares for itself."""

    def __init__(
        self,
        shape: Sequence[Any] | None = None,
        dtype: DataType | None = None,
        name: str = "",
        format: TileOpFormat | None = None,
    ) -> None:
        self.shape = [SymbolicScalar(s) if isinstance(s, int) else s for s in shape or ()]
        self.name, self.explicit_dtype, self.explicit_format = name, dtype, format
        self.dtype, self.format = dtype or DataType.DT_FP32, format or TileOpFormat.TILEOP_ND
        self.is_argument = False  # its values are the caller's memory
        self.is_copy = False  # its values are a copy of other memory, so a write would be lost

    def __class_getitem__(cls, parts: Any) -> "Tensor":
        """Read an annotation such as Tensor[[M, N], DT_FP16], whose parts come in any order."""
        keywords = {list: "shape", DataType: "dtype", str: "name", TileOpFormat: "format"}
        given = {}
        for part in parts if isinstance(parts, tuple) else [parts]:
            if type(part) in keywords:
                given[keywords[type(part)]] = part
            elif part is not ...:
                raise NotModelledError(f"{part!r:.60} in pypto.Tensor[...]", "Use pypto.Tensor().")
        return cls(**given)

    @cached_property
    def values(self) -> torch.Tensor:
        """The valid part. What was never written is NaN, or the lowest integer, to stand out."""
        dtype = torch_dtype(self.dtype)
        blank = nan if dtype.is_floating_point else torch.iinfo(dtype).min
        return torch.full(self.shape, blank, dtype=dtype, device="cpu")

    @property
    def dim(self) -> int:
        return len(self.shape)

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        return [SymbolicScalar(size) for size in self.values.shape]

    def __repr__(self) -> str:
        return f"pypto.Tensor({self.shape}, {self.dtype.name})"

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise NoSuchModelError(f"pypto.Tensor.{name}", ON_A_DEVICE)
        return partial(_operation(name), self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __truediv__, __neg__ = _operator("sub"), _operator("div"), _operator("neg")

    def __rsub__(self, other: float) -> "Tensor":
        return -self + other

    def __matmul__(self, other: "Tensor") -> "Tensor":
        out_dtype = DataType.DT_INT32 if other.dtype is DataType.DT_INT8 else other.dtype
        return self.matmul(other, out_dtype)

    def _compare(self, other: object) -> Any:
        raise NotModelledError("A comparison of PyPTO tensors", ON_A_DEVICE)

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> Any:
        if key == slice(None):
            return self
        offsets, sizes, kept = self._region(key)
        part = view(self, sizes, offsets)
        if kept:
            return part if len(kept) == self.dim else reshape(part, [sizes[axis] for axis in kept])
        require(part.values.numel(), f"{offsets} is outside a tensor of shape {self.valid_shape}.")
        require(self.dtype is DataType.DT_INT32, "Only a DT_INT32 tensor gives a single value.")
        return SymbolicScalar(part.values.item())

    def __setitem__(self, key: Any, source: "Tensor") -> None:
        if not isinstance(source, Tensor):
            raise NotModelledError("Writing a scalar into a PyPTO tensor", "Use pypto.full.")
        if key == slice(None):
            self.move(source)
            return
        offsets, _, kept = self._region(key)
        for axis in range(self.dim):
            if axis not in kept:
                source = unsqueeze(source, axis)
        assemble(source, offsets, self)

    def _region(self, key: Any) -> tuple[list[int], list[int], list[int]]:
        """Return an index's offsets and sizes, and the axes that it slices and so keeps."""
        parts = list(key) if isinstance(key, tuple) else [key]
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (self.dim - len(parts) + 1)
        require(len(parts) == self.dim, f"{self} needs an index for each axis, but got {key}.")
        offsets, sizes = [], []
        for part, size in zip(parts, self.shape, strict=True):
            if isinstance(part, slice):
                require(part.step in (None, 1), f"A slice's step is {part.step}, but must be 1.")
                start = _position(part.start or 0, size)
                stop = size if part.stop is None else _position(part.stop, size)
            else:
                start = _position(part, size)
                stop = start + 1
            offsets.append(start)
            sizes.append(stop - start)
        return offsets, sizes, [axis for axis, part in enumerate(parts) if isinstance(part, slice)]

    def move(self, source: "Tensor") -> None:
        """Take the source's values. A kernel's argument receives them in the caller's memory."""
        if self.is_argument:
            require(source.shape == self.shape, f"{self} cannot take all of {source}. Slice it.")
            assemble(source, [0] * self.dim, self)
        else:
            self.shape, self.dtype, self.values = source.shape, source.dtype, source.values.clone()

    def assemble(self, source: "Tensor", offsets: Sequence[int]) -> None:
        """Write the source into this tensor."""
        assemble(source, offsets, self)


def _position(index: Any, size: int) -> int:
    if not isinstance(index, int):
        raise NotModelledError(f"An index of type {type(index).__name__} in PyPTO", ON_A_DEVICE)
    return index + size if index < 0 else index


def holding(
    values: torch.Tensor, shape: Sequence[int], dtype: DataType, layout: TileOpFormat | None = None
) -> Tensor:
    """Return a tensor of a declared shape, whose valid part is `values`."""
    tensor = Tensor(shape, dtype, format=layout)
    tensor.values = values
    return tensor


def _slices(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def view(
    input: Tensor,
    shape: Sequence[int] = (),
    offsets: Sequence[int] = (),
    *,
    valid_shape: Sequence[int] | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """Return the part at `offsets`. Its valid part ends at the input's edge, or as given."""
    if dtype is not None:
        raise NotModelledError("pypto.view as another dtype", ON_A_DEVICE)
    valid = shape if valid_shape is None else [max(size, 0) for size in valid_shape]
    asked = f"A view of shape {list(shape)} and valid shape {list(valid)} at {list(offsets)}"
    ranks = {len(shape), len(offsets), len(valid)}
    require(ranks == {input.dim}, f"{asked} needs one number for each axis of {input}.")
    require(min(offsets) >= 0 and min(shape) > 0, f"{asked} has a negative offset or no size.")
    require(all(map(int.__le__, valid, shape)), f"{asked} has more valid values than it holds.")
    values = input.values[_slices(offsets, valid)].clone(memory_format=torch.contiguous_format)
    # MX scales stop short of an NZ operand's padding, and scaled_mm checks what is missing.
    if valid_shape is not None and input.dtype is not DataType.DT_FP8E8M0:
        require(
            list(values.shape) == list(valid),
            f"{asked} reads past the edge of {input.valid_shape}. Shrink valid_shape.",
        )
    part = holding(values, shape, input.dtype, input.format)
    part.is_copy = True
    return part


def assemble(*arguments: Any, parallel: bool = False) -> None:
    """Write (source, offsets, target), or ([(source, offsets), ...], target): the valid parts."""
    *given, target = arguments
    if target.is_copy:
        raise NotModelledError("Writing into a view, or an NZ or FP4 argument,", ON_A_DEVICE)
    for source, offsets in given[0] if len(given) == 1 else [given]:
        asked = f"Writing {source}, valid for {source.valid_shape}, at {list(offsets)} of {target}"
        require(source.dtype is target.dtype, f"{asked} needs one dtype. Use pypto.cast.")
        require(source.dim == len(offsets) == target.dim, f"{asked} needs one number of axes.")
        if source.values.numel():
            place = target.values[_slices(offsets, source.values.shape)]
            fits = min(offsets) >= 0 and place.shape == source.values.shape
            require(fits, f"{asked} passes its edge. Give the view a valid_shape.")
            place.copy_(source.values)


def reshape(
    input: Tensor,
    shape: Sequence[int],
    *,
    valid_shape: Sequence[int] | None = None,
    inplace: bool = False,
) -> Tensor:
    """Give a tensor another shape. With `inplace`, writes to the result reach the input."""
    rest = prod(size for size in shape if size != -1)
    shape = [prod(input.shape) // rest if size == -1 else size for size in shape]
    require(prod(shape) == prod(input.shape), f"{input} cannot take the shape {shape}.")
    if input.format is TileOpFormat.TILEOP_NZ and shape[-2:] != input.shape[-2:]:
        raise NotModelledError("Reshaping the last two axes of an NZ tensor", ON_A_DEVICE)
    if input.valid_shape == input.shape:
        values = input.values.reshape(shape)
    elif [size for size in shape if size != 1] == [size for size in input.shape if size != 1]:
        valid = (v for v, size in zip(input.valid_shape, input.shape, strict=True) if size != 1)
        sizes = [1 if size == 1 else next(valid) for size in shape]
        values = input.values.reshape(sizes if input.values.numel() else [0] * len(shape))
    else:
        values = _reshape_partial(input, shape, valid_shape)
    if valid_shape is not None:
        values = values[_slices([0] * len(shape), valid_shape)]
    result = holding(values if inplace else values.clone(), shape, input.dtype, input.format)
    result.is_argument = inplace and input.is_argument
    result.is_copy = input.is_copy or not inplace
    return result


def _reshape_partial(
    input: Tensor, shape: Sequence[int], valid_shape: Sequence[int] | None
) -> torch.Tensor:
    if valid_shape is None:
        raise NotModelledError("Reshaping a partly valid tensor", "Pass valid_shape.")
    whole = Tensor(input.shape, input.dtype)
    assemble(input, [0] * input.dim, whole)
    return whole.values.reshape(shape)


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Add an axis of size 1."""
    shape = torch.empty(input.shape, device="meta").unsqueeze(dim).shape
    return holding(input.values.unsqueeze(dim).clone(), shape, input.dtype, input.format)


def full(
    size: Sequence[int],
    fill_value: float,
    dtype: DataType,
    *,
    valid_shape: Sequence[int] | None = None,
) -> Tensor:
    """Return a tensor that holds one value."""
    values = torch.full(valid_shape or size, fill_value, dtype=torch_dtype(dtype), device="cpu")
    return holding(values, size, dtype)


def zeros(*size: Any, dtype: DataType | None = None) -> Tensor:
    """Return zeros, in DT_FP32 unless told otherwise."""
    return full(size[0] if isinstance(size[0], Sequence) else size, 0, dtype or DataType.DT_FP32)


def common_valid(tensors: Sequence[Tensor], axes: Sequence[int]) -> list[torch.Tensor]:
    """Cut the tensors' values to what is valid in all, along axes that count from the end.

    An axis broadcasts if its declared size is 1, and not because one line of it is valid.
    """
    values = [tensor.values for tensor in tensors]
    for axis in axes:
        full = [at for at, t in enumerate(tensors) if t.dim >= -axis and t.shape[axis] != 1]
        for at in full:
            values[at] = values[at].narrow(axis, 0, min(values[i].shape[axis] for i in full))
    return values
