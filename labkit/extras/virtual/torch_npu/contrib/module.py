"""The quantized linear layers. Their parameters start empty, for the caller to fill."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from labkit.errors import NoSuchModelError
from labkit.extras.virtual import torch_npu


def _empty(*shape: int, wanted: bool = True, **options: Any) -> Any:
    return nn.Parameter(torch.empty(shape, **options), requires_grad=False) if wanted else None


def _transposed(tensor: Tensor | None) -> Tensor | None:
    return tensor.mT if tensor is not None and tensor.dim() == 2 else tensor


class LinearQuant(nn.Module):
    """npu_quant_matmul with a weight [N, K]. As in torch_npu, `device` and `dtype` do nothing."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        offset: bool = False,
        pertoken_scale: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.output_dtype = output_dtype
        self.weight = _empty(out_features, in_features)
        self.scale = _empty(out_features)
        self.offset = _empty(out_features, wanted=offset)
        self.pertoken_scale = _empty(out_features, wanted=pertoken_scale)
        self.bias = _empty(out_features, wanted=bias, dtype=torch.int32)

    def forward(self, linear_quant_input: Tensor) -> Tensor:
        x, scale = linear_quant_input, self.scale
        if x.dtype != self.weight.dtype or x.dtype not in (torch.int8, torch.int32):
            raise ValueError(
                f"The input is {x.dtype} and the weight {self.weight.dtype}. "
                "Make both torch.int8, or both torch.int32 for packed int4."
            )
        on_fixpipe = self.output_dtype not in (torch.bfloat16, torch.int32)
        if on_fixpipe and self.pertoken_scale is None and scale.dtype == torch.float32:
            scale = torch_npu.npu_trans_quant_param(scale, self.offset)
        return torch_npu.npu_quant_matmul(
            x,
            self.weight.mT,
            scale,
            offset=self.offset,
            pertoken_scale=self.pertoken_scale,
            bias=self.bias,
            output_dtype=self.output_dtype,
        )


class LinearA8W8Quant(LinearQuant):
    """The older name of LinearQuant."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn("torch_npu deprecates this layer. Use LinearQuant.", FutureWarning, 2)
        super().__init__(*args, **kwargs)


class LinearWeightQuant(nn.Module):
    """npu_weight_quant_batchmatmul with a weight [N, K], and group scales [N, groups]."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        antiquant_offset: bool = False,
        quant_scale: bool = False,
        quant_offset: bool = False,
        antiquant_group_size: int = 0,
        inner_precise: int = 0,
        weight_dtype: int | None = None,
    ) -> None:
        super().__init__()
        self.weight = _empty(out_features, in_features, device=device)
        self.antiquant_scale = _empty(out_features, device=device)
        self.antiquant_offset = _empty(out_features, wanted=antiquant_offset, device=device)
        self.quant_scale = _empty(out_features, wanted=quant_scale, device=device)
        self.quant_offset = _empty(out_features, wanted=quant_offset, device=device)
        self.bias = _empty(out_features, wanted=bias, device=device)
        self.antiquant_group_size = antiquant_group_size
        self.inner_precise = inner_precise
        self.weight_dtype = weight_dtype

    def forward(self, x: Tensor) -> Tensor:
        return torch_npu.npu_weight_quant_batchmatmul(
            x,
            self.weight.mT,
            _transposed(self.antiquant_scale),
            _transposed(self.antiquant_offset),
            self.quant_scale,
            self.quant_offset,
            self.bias,
            self.antiquant_group_size,
            self.inner_precise,
            weight_dtype=self.weight_dtype,
        )


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"torch_npu.contrib.module.{name}")
