"""Turn the tensors of one stored layer into a QuantizedLinear."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import INT4, UINT8, dtype_name
from labkit.ascend.formats.scales import e8m0_value, is_word, scale_value
from labkit.errors import LabError, NotModelledError
from labkit.extras.checkpoints.layouts import SECOND_LEVEL, Layout
from labkit.files.tensors import describe
from labkit.quant.quantized_linear import QuantizedLinear, StaticScales
from labkit.quant.scheme import FP8_BLOCK, FP8_BLOCK_SIZE, Scheme
from labkit.quant.weights import Weight


class MisfitError(LabError):
    """A tensor whose shape or dtype does not fit its layer."""

    def __init__(self, name: str, part: str, tensor: Tensor, expectation: str) -> None:
        super().__init__(
            f"{name}.{part} is {describe(tensor)}, but {expectation}. Export the layer again."
        )
        self.part = part


def decode_layer(name: str, layout: Layout, tensors: dict[str, Tensor]) -> QuantizedLinear:
    """`tensors` go by the last part of their names, and include all that the layout requires."""
    if layout.scheme is None:
        raise NotModelledError(f"{name}, a {layout.tag} layer,")
    if SECOND_LEVEL.intersection(tensors):
        raise NotModelledError(f"{name}, with its two levels of scales,")
    stored = _Stored(name, layout, layout.scheme, tensors)
    codes = stored.codes()
    bias = stored.vector("bias", len(codes)).float() if "bias" in tensors else None
    static = stored.static(len(codes)) if layout.scheme.is_static else None
    return QuantizedLinear(layout.scheme, stored.weight(codes, static), bias, static)


@dataclass(frozen=True, eq=False)
class _Stored:
    name: str
    layout: Layout
    scheme: Scheme
    tensors: dict[str, Tensor]

    def codes(self) -> Tensor:
        """[N, K], one to an element."""
        fmt, part = self.scheme.weight_format, self.layout.required[0]
        stored = self.tensors[part]
        wanted = torch.int32 if part == "weight_packed" else fmt.storage
        if stored.dtype != wanted or stored.dim() != 2 or stored.numel() == 0:
            expectation = f"a {self.layout.tag} weight is a matrix of {dtype_name(wanted)}"
            raise self.misfit(part, expectation)
        if part == "weight_packed":  # each nibble holds the code plus 8
            codes = unpack_nibbles(stored, UINT8).view(torch.int8) - 8
            if "weight_shape" not in self.tensors:
                return codes
            depth = float(self.vector("weight_shape", 2)[1])
            if not codes.shape[1] - 8 < depth <= codes.shape[1]:
                raise self.misfit("weight_shape", "its K is not that of weight_packed")
            return codes[:, : int(depth)]
        if self.layout.packed_along == "N":
            return unpack_nibbles(stored.T, INT4).T.contiguous()
        return unpack_nibbles(stored, fmt) if self.layout.packed_along else stored

    def static(self, n: int) -> StaticScales:
        scale = self.vector("input_scale", 1).float()
        offset = torch.zeros_like(scale)
        for part in self.tensors.keys() & {"input_offset", "input_zero_point"}:
            offset = self.vector(part, 1).float()
        if "deq_scale" not in self.tensors:
            return StaticScales(scale, offset)
        deq_scale, quant_bias = self.vector("deq_scale", n), self.vector("quant_bias", n)
        if not (is_word(deq_scale) or deq_scale.is_floating_point()):
            raise self.misfit("deq_scale", "it should be float32 or int64")
        if quant_bias.dtype != torch.int32:
            raise self.misfit("quant_bias", "it should be int32")
        return StaticScales(scale, offset, deq_scale, quant_bias)

    def weight(self, codes: Tensor, static: StaticScales | None) -> Weight:
        (n, k), fmt, group = codes.shape, self.scheme.weight_format, self.scheme.group_size
        if self.scheme is FP8_BLOCK:
            return Weight(codes, fmt, self.block_scales(n, k), FP8_BLOCK_SIZE, 32)
        if "weight_scale" in self.tensors:
            scale = self.by_group("weight_scale", n)
        else:
            assert static is not None and static.deq_scale is not None
            scale = (scale_value(static.deq_scale) / static.input_scale)[:, None]
        if self.scheme.is_mx:
            if scale.itemsize != 1:
                raise self.misfit("weight_scale", "MX scales are bytes")
            scale = e8m0_value(scale.view(torch.uint8))
        groups = scale.shape[1]
        fits = math.ceil(k / group) == groups if group else k % groups == 0
        if not fits:
            raise self.misfit("weight_scale", f"that does not divide K = {k} into its groups")
        zero_point = None
        for part in self.tensors.keys() & {"weight_offset", "weight_zero_point"}:
            offset = self.by_group(part, n).float()
            if offset.shape != scale.shape:
                raise self.misfit(part, f"weight_scale is {list(scale.shape)}")
            zero_point = offset if offset.any() else None
        bits = 8 if self.scheme.is_mx else 32
        return Weight(codes, fmt, scale.float(), group or k // groups, bits, zero_point)

    def block_scales(self, n: int, k: int) -> Tensor:
        """[N, groups]: each block's scale, repeated for its rows."""
        part = self.layout.required[1]
        scale, wanted = self.tensors[part], [math.ceil(size / FP8_BLOCK_SIZE) for size in (n, k)]
        if list(scale.shape) != wanted:
            raise self.misfit(part, f"blocks of {FP8_BLOCK_SIZE} need {wanted}")
        scale = e8m0_value(scale.view(torch.uint8)) if scale.itemsize == 1 else scale.float()
        return scale.repeat_interleave(FP8_BLOCK_SIZE, 0)[:n]

    def vector(self, part: str, size: int) -> Tensor:
        if self.tensors[part].numel() != size:
            raise self.misfit(part, f"it should hold {size} value(s)")
        return self.tensors[part].reshape(-1)

    def by_group(self, part: str, n: int) -> Tensor:
        tensor = self.tensors[part]
        if tensor.numel() == 1:
            return tensor.reshape(1, 1).repeat(n, 1)
        if tensor.shape[:1] != (n,) or tensor.dim() > 2 or tensor.numel() == 0:
            raise self.misfit(part, f"the weight has N = {n} rows")
        return tensor.reshape(n, -1)

    def misfit(self, part: str, expectation: str) -> MisfitError:
        return MisfitError(self.name, part, self.tensors[part], expectation)
