"""One stored layer, decoded and run as its exporter meant it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.checkpoints.schemes import Scheme
from labkit.data.tensors import as_tensor, describe
from labkit.errors import LabError, NotModelledError
from labkit.formats.packing import unpack_nibbles
from labkit.formats.records import E2M1, INT4, INT8, UINT8
from labkit.formats.rounding import decode, encode
from labkit.formats.scales import e8m0_value, scale_value
from labkit.quant.scales import mx_scale
from labkit.quant.weights import Weight


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """Calling it maps x [..., K] to [..., N] in x's dtype, with no rounding but the codes'."""

    name: str
    scheme: Scheme | None  # None for a layer left in float
    tensors: dict[str, Tensor]  # by the last part of each name
    dtype: torch.dtype  # what a server would run it in

    def __repr__(self) -> str:
        return f"<{self.name}: {self.scheme.tag if self.scheme else 'FLOAT'} {list(self.shape)}>"

    def __call__(self, x: Any) -> Tensor:
        x = as_tensor(x, "x")
        y = self.multiply(self.activations(self.rows(x))).reshape(*x.shape[:-1], -1)
        return y.to(x.dtype if x.is_floating_point() else torch.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensors["weight"].shape if self.scheme is None else self.codes.shape)

    def rows(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.shape[1:] or x.numel() == 0:
            raise LabError(f"x is {list(x.shape)}, but {self.name} takes [..., {self.shape[1]}].")
        return x.reshape(-1, x.shape[-1])

    @cached_property
    def codes(self) -> Tensor:
        """[N, K], one to an element."""
        assert self.scheme is not None
        fmt, part = self.scheme.weight, self.scheme.required[0]
        stored = self.tensors[part]
        wanted = torch.int32 if part == "weight_packed" else fmt.storage
        if stored.dtype != wanted or stored.dim() != 2 or stored.numel() == 0:
            raise self._misfit(part, f"a {self.scheme.tag} weight is a matrix of {wanted}")
        if "weight_scale_second" in self.tensors:
            raise NotModelledError(f"{self.name}, with its two levels of scales,")
        if part == "weight_packed":  # each nibble holds the code plus 8
            codes = unpack_nibbles(stored, UINT8).view(torch.int8) - 8
            return (
                codes[:, : int(self.tensors["weight_shape"][1])]
                if "weight_shape" in self.tensors
                else codes
            )
        if self.scheme.packed_along == "N":
            return unpack_nibbles(stored.T, INT4).T.contiguous()
        return unpack_nibbles(stored, fmt) if self.scheme.packed_along else stored

    @cached_property
    def weight(self) -> Weight:
        assert self.scheme is not None
        (n, k), group = self.codes.shape, self.scheme.group_size
        if "deq_scale" in self.tensors:
            scale = self.vector("deq_scale", n) / self.vector("input_scale", 1)
            return Weight(self.codes, INT8, scale[:, None], k, 32)
        scale = self._by_group("weight_scale", n)
        if self.scheme.is_mx:
            if scale.itemsize != 1:
                raise self._misfit("weight_scale", "MX scales are bytes")
            scale = e8m0_value(scale.view(torch.uint8))
        groups = scale.shape[1]
        if (-(-k // group) != groups) if group else k % groups:
            raise self._misfit("weight_scale", f"that does not divide K = {k} into its groups")
        zero = None
        for part in {"weight_offset", "weight_zero_point"} & set(self.tensors):
            zero = self._by_group(part, n).float()
            if zero.shape != scale.shape:
                raise self._misfit(part, f"weight_scale is {list(scale.shape)}")
        zero = zero if zero is not None and zero.any() else None
        return Weight(self.codes, self.scheme.weight, scale.float(), group or k // groups, 32, zero)

    @property
    def bias(self) -> Tensor | None:
        return self.vector("bias", self.shape[0]) if "bias" in self.tensors else None

    @property
    def input_parameters(self) -> tuple[Tensor, Tensor]:
        """A static layer's scale and zero point, float32 [1]."""
        named = {"input_offset", "input_zero_point"} & set(self.tensors)
        zero = self.vector(min(named), 1) if named else torch.zeros(1)
        return self.vector("input_scale", 1), zero

    def vector(self, part: str, size: int) -> Tensor:
        """In float32, or int32 for quant_bias. An int64 scale holds float32 bits."""
        tensor = self.tensors[part].reshape(-1)
        if len(tensor) != size:
            raise self._misfit(part, f"it should hold {size} value(s)")
        if part == "quant_bias":
            return tensor
        return scale_value(tensor) if part == "deq_scale" else tensor.float()

    def activations(self, x: Tensor) -> Tensor:
        """x [M, K] after the exporter's fake quantization, in float64."""
        scheme, wide = self.scheme, x.float()
        if scheme is None or scheme.activations == "float":
            return x.double()
        fmt, zero = scheme.activation_format, torch.zeros(1)
        if scheme.activations == "static":
            scale, zero = self.input_parameters
        elif scheme.is_mx:
            peak = pad(wide, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32)).abs().amax(-1)
            # msModelSlim's FP4 rule leaves headroom, so that less is clipped.
            scale = self.weight.spread(mx_scale(peak * (8 / 7 if fmt is E2M1 else 1), fmt))
        elif scheme.symmetric_tokens:
            scale = wide.abs().amax(1, keepdim=True) / (scheme.token_top or fmt.max)
        else:
            low, high = (
                wide.amin(1, keepdim=True).clamp(max=0),
                wide.amax(1, keepdim=True).clamp(min=0),
            )
            scale = (high - low) / 255
            zero = (-128 - low / scale).nan_to_num(0.0).round()
        codes = encode(wide / scale + zero, fmt, "away" if scheme.is_mx else None)
        return (decode(codes, fmt).double() - zero) * scale

    def multiply(self, x: Tensor) -> Tensor:
        """The layer's output for activations that are already quantized, in float64."""
        if "deq_scale" in self.tensors:
            (scale, zero), n = self.input_parameters, self.shape[0]
            sums = (x / scale + zero) @ self.codes.double().T
            # The float bias is already inside quant_bias.
            return (sums + self.vector("quant_bias", n)) * self.vector("deq_scale", n)
        weight = self.tensors["weight"].double() if self.scheme is None else self.weight.values()
        return x @ weight.T if self.bias is None else x @ weight.T + self.bias

    def _by_group(self, part: str, n: int) -> Tensor:
        tensor = self.tensors[part]
        if tensor.numel() == 1:
            return tensor.reshape(1, 1).expand(n, 1)
        if tensor.shape[:1] != (n,) or tensor.dim() > 2 or tensor.numel() == 0:
            raise self._misfit(part, f"the weight has N = {n} rows")
        return tensor.reshape(n, -1)

    def _misfit(self, part: str, expectation: str) -> LabError:
        found = describe(self.tensors[part])
        return LabError(
            f"{self.name}.{part} is {found}, but {expectation}. Export the layer again."
        )
