"""atb_linear: its contract and its model."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import (
    absent,
    dtype_in,
    nd_only,
    need,
    one_of,
    product_shape,
    rank_in,
    shape_in,
)
from labkit.ascend.cube import SUM_ORDER, CubeOperand, in_tile, product, tile_shape
from labkit.ascend.fixpipe import FIXPIPE_HABITS, dequantize, fixpipe, fixpipe_freedom
from labkit.ascend.formats.records import INT8
from labkit.ascend.formats.scales import scale_value
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages, Vendor
from labkit.ascend.tiling import Index, by_tiles


@dataclass(frozen=True, eq=False)
class AtbLinear(Operator):
    """ATB's Linear: x [(B,) M, K] times weight [(B,) N, K], or [(B,) K, N] without transpose_b.

    For float x, pass deq_scale=None and out_dtype=None. For int8 x, float16 output takes the
    packed int64 scale of npu_trans_quant_param and saturates; bfloat16 output, or any output
    with pertoken_scale [M], takes a float32 scale [N]. On a device the call returns only once
    the stream has synchronized.
    """

    x: Tensor
    weight: Tensor
    deq_scale: Tensor | None
    _: KW_ONLY
    out_dtype: torch.dtype | None
    bias: Tensor | None = None
    pertoken_scale: Tensor | None = None
    transpose_b: bool = True

    name = "atb_linear"
    # ascend-transformer-boost: ops_infer/linear/linear_operation.cpp and atb_ops_info.ini
    evidence = {"310P": Evidence.KERNEL, "A2": Evidence.KERNEL, "950": Evidence.DOCUMENTED}
    roles = Roles(
        rows=("x", "pertoken_scale"),
        scales=("deq_scale", "pertoken_scale"),
        bias="bias",
        weight="weight",
    )

    @property
    def right(self) -> Tensor:
        return self.weight.mT if self.transpose_b else self.weight

    @property
    def uses_fixpipe(self) -> bool:
        half = self.out_dtype == torch.float16
        return self.deq_scale is not None and half and self.pertoken_scale is None

    def check(self, chip: Chip) -> None:
        x, weight = self.x, self.weight
        rank_in("x", x, 2, 3)
        rank_in("weight", weight, 2, x.dim())
        n = product_shape(x.shape, self.right.shape)[-1]
        batch = len(weight) if weight.dim() == 3 else 1
        need(weight.dim() == 2 or batch == len(x), "a 3-D weight must have x's batch size.")
        shapes = [[1, n], [n]] if batch == 1 else [[batch, n]]
        per_token = self.pertoken_scale is not None
        shape_in("deq_scale", self.deq_scale, *([[n]] if per_token else shapes))
        shape_in("bias", self.bias, *shapes)
        if chip.family == "950" and batch > 1 and not per_token:
            absent("with a batched weight", bias=self.bias, deq_scale=self.deq_scale)
        if self.deq_scale is None:
            self._check_float(chip)
        else:
            self._check_integer(chip)
        nd_only(self.tensors(), but=["weight"] if self._takes_nz else [])

    @property
    def _takes_nz(self) -> bool:
        """Whether this call's row of atb_ops_info.ini has a twin with an NZ weight."""
        wide_bias = self.bias is not None and self.bias.dtype == torch.float32
        return self.x.dtype != torch.float32 and not wide_bias and self.pertoken_scale is None

    def _check_float(self, chip: Chip) -> None:
        wide = [torch.float32] if chip.family == "A2" and self.bias is None else []
        dtype_in("x", self.x, *chip.floats, *wide, when="when deq_scale is None")
        dtype_in("weight", self.weight, self.x.dtype, when="like x")
        biases = [self.x.dtype] if chip.family == "310P" else [self.x.dtype, torch.float32]
        dtype_in("bias", self.bias, *biases)
        one_of("for float x, out_dtype", self.out_dtype, [None, self.x.dtype])
        absent("for float x", pertoken_scale=self.pertoken_scale)

    def _check_integer(self, chip: Chip) -> None:
        dtype_in("x", self.x, torch.int8, when="when deq_scale is given")
        dtype_in("weight", self.weight, torch.int8, when="like x")
        one_of("for int8 x, out_dtype", self.out_dtype, chip.floats)
        if chip.family == "310P":
            absent("before A2", pertoken_scale=self.pertoken_scale)
            need(self.bias is not None, "it needs a bias. Pass int32 zeros.")
            need(self.transpose_b, "it needs transpose_b=True, with the weight as [N, K].")
        if self.uses_fixpipe:
            when = "for float16 output (pack it with npu_trans_quant_param)"
            dtype_in("deq_scale", self.deq_scale, torch.int64, when=when)
        else:
            dtype_in("deq_scale", self.deq_scale, torch.float32, when="for this output")
        dtype_in("bias", self.bias, torch.int32)
        if self.pertoken_scale is not None:
            absent("with pertoken_scale", bias=self.bias)
            need(
                self.x.dim() == self.weight.dim(),
                "with pertoken_scale, a 3-D x needs a 3-D weight. Flatten x to [M, K].",
            )
            dtype_in("pertoken_scale", self.pertoken_scale, torch.float32)
            shape_in("pertoken_scale", self.pertoken_scale, self.x.shape[-2:-1])

    def habits(self, chip: Chip) -> Habits:
        return FIXPIPE_HABITS if self.uses_fixpipe else super().habits(chip)

    def freedoms(self, chip: Chip) -> list[Freedom]:
        if self.deq_scale is None:
            return [SUM_ORDER]
        return [fixpipe_freedom(torch.float16)] if self.uses_fixpipe else []

    def model(self, run: Run) -> Stages:
        fmt = None if self.deq_scale is None else INT8
        left, right = CubeOperand(self.x, fmt), CubeOperand(self.right, fmt)
        out, n = self.out_dtype or self.x.dtype, right.shape[-1]

        def kernel(index: Index) -> Stages:
            def by_column(tensor: Tensor) -> Tensor:
                return in_tile(tensor[:, None] if tensor.numel() > n else tensor.view(n), index)

            total = product(left.rows(index), right.columns(index), run.habits)
            bias = None if self.bias is None else by_column(self.bias)
            scale = None if self.deq_scale is None else scale_value(by_column(self.deq_scale))
            if scale is None or self.uses_fixpipe:
                return fixpipe(total, out, run.habits, bias=bias, scale=scale)
            token = None if self.pertoken_scale is None else self.pertoken_scale[index[-2], None]
            return dequantize(total, out, run.habits, scale=scale, token_scale=token, bias=bias)

        tile = tile_shape(left.shape[-1], integer=fmt is INT8)
        return by_tiles(kernel, product_shape(left.shape, right.shape), run.keep, tile)

    def launch(self, vendor: Vendor) -> Tensor:
        atb = vendor.load("torch_atb")
        param = atb.LinearParam()
        param.transpose_b = self.transpose_b
        param.has_bias = self.bias is not None
        if self.deq_scale is not None:
            half = self.out_dtype == torch.float16
            param.out_data_type = atb.AclDataType.ACL_FLOAT16 if half else atb.AclDataType.ACL_BF16
        if self.pertoken_scale is not None:
            param.quant_mode = atb.LinearParam.QuantMode.PER_TOKEN
        ordered = (self.x, self.weight, self.bias, self.deq_scale, self.pertoken_scale)
        inputs = [tensor.contiguous() for tensor in ordered if tensor is not None]
        operation = atb.Operation(param)
        # ATB keeps to the stream of its first call, so first finish whatever makes the inputs.
        vendor.synchronize()
        try:
            return operation.forward(inputs)[0]
        finally:
            # forward only queues a launch that holds a raw pointer to the Operation
            # (torch_atb/operation_wrapper.cpp). These locals must outlive it.
            vendor.synchronize()


OPERATOR = AtbLinear
