"""Run a block's routed experts through the server's calls.

The calls are those of `apply_moe_mlp` and the quantization methods of vllm-ascend 0.35.0rc1, with
its default settings. On A2 it brings its own builds of the two grouped SwiGLU operators, for which
torch_npu's stand in. It may also quantize the rows while it routes them, which is not modelled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from labkit.ascend.backends.base import Backend
from labkit.ascend.contract import need
from labkit.ascend.dtypes import FLOAT8_E8M0, REQUESTS
from labkit.ascend.formats.records import E2M1, E4M3
from labkit.ascend.layouts import NZ
from labkit.ascend.operator import Operator
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.ops.format_cast import FormatCast
from labkit.ascend.vector import packed
from labkit.errors import NotModelledError
from labkit.extras.checkpoints.served_layer import summed_scale_bias
from labkit.extras.fused.groups import COUNTS
from labkit.extras.fused.ops.grouped_matmul import GroupedMatmul
from labkit.extras.fused.ops.grouped_matmul.contract import ALONG_M
from labkit.extras.fused.ops.grouped_matmul_swiglu_quant import GroupedMatmulSwigluQuant
from labkit.extras.fused.ops.grouped_matmul_swiglu_quant_v2 import MX, GroupedMatmulSwigluQuantV2
from labkit.extras.fused.ops.quant_grouped_matmul_dequant import QuantGroupedMatmulDequant
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.recipes import Scheme
from labkit.quant.server_rules import Placement, mx_scale_alg
from labkit.quant.weights import Weight
from labkit.torch_defaults import standard_defaults

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
Activation = Callable[[Tensor], Tensor]  # from the gate's and the up's outputs, side by side
Mlp = Callable[[Tensor, Tensor], Tensor]  # from rows sorted by expert, and how many each has
Arguments = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Expert:
    """One routed expert's layers, in the order of PROJECTIONS."""

    layers: Sequence[QuantizedLinear]
    # W4A8's, as stored. Where there is none, it is worked out from the weight.
    scale_biases: Sequence[Tensor | None] = (None, None, None)


def swiglu(gate_up: Tensor) -> Tensor:
    """Turn [M, 2H] into [M, H]: the SiLU of the first half, times the second."""
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


@standard_defaults()
def load_experts(
    experts: Sequence[Expert], backend: Backend, placement: Placement, activate: Activation = swiglu
) -> Mlp:
    """Load a block's experts as the server does, and return the function that runs them.

    Only a plain SwiGLU is fused. Any other activation runs between two grouped matmuls. Raises
    ContractError where an operator refuses a call, and NotModelledError where labkit has no chain.
    """
    scheme = experts[0].layers[0].scheme
    kind = scheme.tag, backend.chip.family
    if kind not in (*_METHODS, _ON_310P):
        raise NotModelledError(f"Serving {scheme.tag} experts on {backend.chip.name}")
    if not _are_alike(experts):
        raise NotModelledError("Serving experts of several schemes or shapes, or with biases,")
    gate_up = _Stack(experts, slice(0, 2), backend)
    down = _Stack(experts, slice(2, 3), backend)
    is_plain = is_swiglu(activate, gate_up.width)
    if kind == _ON_310P:
        need(is_plain, "on 310P, the experts' activation must be a plain SwiGLU.")
        chain = _on_310p(gate_up, down, placement.dtype)
    else:
        calls = _METHODS[kind](gate_up, down, placement.dtype)
        calls = calls if is_plain else replace(calls, fused=None)
        chain = _Chain(calls, scheme, backend, placement, activate)
    # With no expert chosen, every contract is checked and nothing is multiplied.
    chain(torch.zeros(1, gate_up.depth), torch.zeros(len(experts)))
    return chain


def _are_alike(experts: Sequence[Expert]) -> bool:
    layers = [layer for expert in experts for layer in expert.layers]
    forms = {tuple((e.shape, e.weight.scale.shape) for e in expert.layers) for expert in experts}
    gate, up, _ = next(iter(forms))
    same = len({layer.scheme for layer in layers}) == len(forms) == 1 and gate == up
    return same and all(layer.bias is None for layer in layers)


def is_swiglu(activate: Activation, width: int) -> bool:
    """Say whether it is a plain SwiGLU, on small values and on ones that a clamp would cut."""
    probe = torch.linspace(2, 0.1, width) * torch.tensor([[1.0], [-3.0], [1e3], [-1e3]])
    return torch.allclose(activate(probe), swiglu(probe), atol=1e-6)


@dataclass(frozen=True, eq=False)
class _Stack:
    """The layers that the server holds as one tensor: every gate with its up, or every down."""

    experts: Sequence[Expert]
    projections: slice
    backend: Backend

    @property
    def first(self) -> Weight:
        return self.experts[0].layers[self.projections][0].weight

    @property
    def width(self) -> int:
        return sum(layer.shape[0] for layer in self.experts[0].layers[self.projections])

    @property
    def depth(self) -> int:
        return self.first.codes.shape[1]

    def joined(self, part: Callable[[Weight], Tensor]) -> Tensor:
        """Return a part [n, ...] of each weight, as [E, N, ...] on the host."""
        parts = [part(layer.weight) for e in self.experts for layer in e.layers[self.projections]]
        return torch.stack(parts).reshape(len(self.experts), self.width, *parts[0].shape[1:])

    def upright(self, part: Callable[[Weight], Tensor]) -> Tensor:
        """Return a part [n, k, ...] of each weight, as a contiguous [E, k, N, ...]."""
        return self.backend.place(self.joined(part).transpose(1, 2).contiguous())

    def codes(self) -> Tensor:
        """Return the codes [E, K, N], int4 ones packed along N."""
        codes = self.joined(lambda weight: weight.codes).mT.contiguous()
        if self.first.format.bits == 4:
            need(self.width % 8 == 0, f"N is {self.width}, but int4 codes are packed in eights.")
        return self.backend.place(packed(codes, self.first.format))

    def tiled(self) -> Tensor:
        """Return the codes in the NZ format. The server casts packed ones as bytes."""
        codes = self.codes()
        as_bytes = codes.view(torch.int8) if codes.dtype == torch.int32 else codes
        return self.backend.run(FormatCast(as_bytes, NZ))["y"].view(codes.dtype)

    def channel_scales(self, dtype: torch.dtype) -> Tensor:
        """Return the scales [E, N]."""
        if self.first.scale.shape[1] > 1:
            raise NotModelledError("Serving per-token experts with several scales for a channel")
        return self.backend.place(self.joined(lambda weight: weight.scale[:, 0].to(dtype)))

    def scale_biases(self) -> Tensor:
        """Return 8 times the sum of each channel's real weights, as float32 [E, N]."""
        sums: list[Tensor] = []
        for expert in self.experts:
            layers, biases = expert.layers[self.projections], expert.scale_biases[self.projections]
            sums += map(summed_scale_bias, layers, biases)
        return self.backend.place(torch.cat(sums).reshape(len(self.experts), -1))


@dataclass(frozen=True, eq=False)
class _Calls:
    """A scheme's calls, less the arguments that depend on the rows."""

    gate_up: Arguments  # of npu_grouped_matmul, as is `down`
    down: Arguments
    # From the rows' codes, their scales and the counts, to the call that ends in SwiGLU's codes.
    fused: Callable[[Tensor, Tensor, Tensor], Operator] | None = None


def _int8(gate_up: _Stack, down: _Stack, dtype: torch.dtype) -> _Calls:
    """The scales are loaded in the model's dtype, and widened again for the fused call."""
    weight, scale = gate_up.tiled(), gate_up.channel_scales(dtype)
    wide = scale.float()
    return _Calls(
        {"weight": [weight], "scale": [scale], "output_dtype": dtype},
        {"weight": [down.tiled()], "scale": [down.channel_scales(dtype)], "output_dtype": dtype},
        lambda x, x_scale, counts: GroupedMatmulSwigluQuant(
            x, weight, counts.cumsum(0), wide, x_scale
        ),
    )


def _int4(gate_up: _Stack, down: _Stack, dtype: torch.dtype) -> _Calls:
    """The server asks for bfloat16 whatever the model's dtype."""

    def arguments(stack: _Stack) -> Arguments:
        words = stack.channel_scales(torch.float32).view(torch.int32).long()
        return {
            "weight": [stack.tiled()],
            "scale": [words[:, None]],
            "bias": [stack.scale_biases()],
            "output_dtype": torch.bfloat16,
        }

    first = arguments(gate_up)
    return _Calls(
        first,
        arguments(down),
        lambda x, x_scale, counts: GroupedMatmulSwigluQuantV2(
            x,
            first["weight"],
            [first["scale"][0][:, 0]],
            x_scale,
            counts,
            weight_assist_matrix=first["bias"],
            group_list_type=COUNTS,
        ),
    )


def _weight_only(gate_up: _Stack, down: _Stack, dtype: torch.dtype) -> _Calls:
    def arguments(stack: _Stack) -> Arguments:
        group = stack.first.group_size
        need(stack.depth % group == 0, f"K is {stack.depth}, but its groups are of {group}.")
        scale = stack.upright(lambda weight: weight.scale.to(dtype))
        return {
            "weight": [stack.codes()],
            "antiquant_scale": [scale],
            "antiquant_offset": [torch.zeros_like(scale)],
            "output_dtype": dtype,
        }

    return _Calls(arguments(gate_up), arguments(down))


def _fp8(gate_up: _Stack, down: _Stack, dtype: torch.dtype) -> _Calls:
    def arguments(stack: _Stack) -> Arguments:
        scale = stack.channel_scales(torch.float32)
        return {"weight": [stack.codes()], "scale": [scale], "output_dtype": dtype}

    first = arguments(gate_up)
    return _Calls(
        first,
        arguments(down),
        lambda x, x_scale, counts: GroupedMatmulSwigluQuantV2(
            x, first["weight"], first["scale"], x_scale, counts.cumsum(0), quant_dtype=E4M3.storage
        ),
    )


def _microscaled(gate_up: _Stack, down: _Stack, dtype: torch.dtype) -> _Calls:
    """MXFP8 weights are copied into NZ. MXFP4 ones stay packed along K, as transposed views."""
    fmt = gate_up.first.format
    types = dict.fromkeys(("x_dtype", "weight_dtype"), REQUESTS[fmt] if fmt is E2M1 else None)

    def pairs(weight: Weight) -> Tensor:
        exponents = weight.scale.to(torch.float8_e8m0fnu).view(torch.uint8)
        return pad(exponents, (0, exponents.shape[1] % 2)).unflatten(1, (-1, 2))

    def arguments(stack: _Stack, out: torch.dtype) -> Arguments:
        step = 32 if fmt is E2M1 else 64  # only MXFP4's loader fills up an odd count of scales
        need(stack.depth % step == 0, f"K is {stack.depth}, but must be a multiple of {step}.")
        if fmt is E2M1:
            weight = stack.backend.place(stack.joined(lambda w: packed(w.codes, fmt))).mT
            scale = stack.backend.place(stack.joined(pairs)).transpose(1, 2)
        else:
            weight, scale = stack.tiled(), stack.upright(pairs)
        return types | {
            "weight": [weight],
            "scale": [scale],
            "scale_dtype": FLOAT8_E8M0,
            "per_token_scale_dtype": FLOAT8_E8M0,
            "output_dtype": out,
        }

    first = arguments(gate_up, torch.bfloat16)
    return _Calls(
        first,
        arguments(down, dtype),
        lambda x, x_scale, counts: GroupedMatmulSwigluQuantV2(
            x,
            first["weight"],
            first["scale"],
            x_scale,
            counts.cumsum(0),
            dequant_mode=MX,
            quant_mode=MX,
            quant_dtype=REQUESTS[fmt],
            x_dtype=types["x_dtype"],
            weight_dtype=types["weight_dtype"],
            weight_scale_dtype=FLOAT8_E8M0,
            x_scale_dtype=FLOAT8_E8M0,
        ),
    )


def _on_310p(gate_up: _Stack, down: _Stack, dtype: torch.dtype) -> Mlp:
    """Each of its two matmuls quantizes its own rows, and takes NZ weights [E, N, K]."""
    backend = gate_up.backend

    def stored(stack: _Stack) -> tuple[Tensor, Tensor]:
        codes = backend.place(stack.joined(lambda weight: weight.codes))
        return backend.run(FormatCast(codes, NZ))["y"], stack.channel_scales(torch.float32)

    first, second = stored(gate_up), stored(down)

    @standard_defaults()
    def run(x: Tensor, counts: Tensor) -> Tensor:
        rows, totals = backend.place(x.detach().to(dtype)), backend.place(counts.long().cumsum(0))
        both = backend.run(QuantGroupedMatmulDequant(rows, *first, totals))["y"]
        call = QuantGroupedMatmulDequant(swiglu(both.float()).to(dtype), *second, totals)
        return backend.run(call)["y"].to(x.device, x.dtype)

    return run


# By the scheme's tag and the chip's family.
_ON_310P = "W8A8_DYNAMIC", "310P"
_METHODS = {
    ("W8A8_DYNAMIC", "A2"): _int8,
    ("W4A8_DYNAMIC", "A2"): _int4,
    ("W4A16", "A2"): _weight_only,
    ("W4A16", "950"): _weight_only,
    ("W8A8FP8_DYNAMIC", "950"): _fp8,
    ("W8A8_MXFP8", "950"): _microscaled,
    ("W4A4_MXFP4", "950"): _microscaled,
}


@dataclass(frozen=True, eq=False)
class _Chain:
    """Turns rows [M, hidden], sorted by expert, into the experts' outputs in the rows' dtype."""

    calls: _Calls
    scheme: Scheme
    backend: Backend
    placement: Placement
    activate: Activation

    @standard_defaults()
    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        counts = self.backend.place(counts.long())
        rows, scale = self._quantized(self.backend.place(x.detach().to(self.placement.dtype)))
        if self.calls.fused and scale is not None:
            activated = self.backend.run(self.calls.fused(rows, scale, counts))
            rows, scale = activated["y"], activated["scale"]
        else:
            gate_up = self._matmul(self.calls.gate_up, rows, scale, counts)
            rows, scale = self._quantized(self.activate(gate_up.float()).to(gate_up.dtype))
        return self._matmul(self.calls.down, rows, scale, counts).to(x.device, x.dtype)

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.scheme.activations == "float":
            return x, None
        wanted = REQUESTS[self.scheme.activation_format]
        if not self.scheme.is_mx:
            stages = self.backend.run(DynamicQuant(x, dst_type=wanted))
            return stages["y"], stages["scale"]
        # Unlike the dense FP4 call, this one leaves round_mode at its default.
        algorithm = mx_scale_alg(self.placement, self.scheme)
        stages = self.backend.run(DynamicMxQuant(x, dst_type=wanted, scale_alg=algorithm))
        return stages["y"], stages["mxscale"]

    def _matmul(self, stored: Arguments, x: Tensor, scale: Tensor | None, counts: Tensor) -> Tensor:
        call = GroupedMatmul(
            [x],
            **stored,
            per_token_scale=None if scale is None else [scale],
            group_list=counts,
            group_list_type=COUNTS,
            group_type=ALONG_M,
            split_item=2,
        )
        return self.backend.run(call)["y"]
