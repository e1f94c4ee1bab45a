"""Run a quantized layer on a back end: as the server would, or as nearly as the chip allows."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from labkit.ascend.backends import backend as backend_named
from labkit.ascend.backends.base import Backend
from labkit.ascend.contract import grouped_w4a8_depth
from labkit.ascend.formats.records import INT4, INT8, dtype_name
from labkit.ascend.formats.scales import scale_value
from labkit.ascend.operator import Stages
from labkit.errors import ContractError, LabError, NotModelledError
from labkit.files.tensors import as_tensor, is_dense
from labkit.quant import chains
from labkit.quant.chains import Chain, Forward, Loading
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.recipes import UNQUANTIZED, W4A8_DYNAMIC, Scheme
from labkit.quant.server_rules import Placement, mx_scale_alg, objection, offered
from labkit.quant.transforms.base import UNCHANGED, FittedTransform
from labkit.torch_defaults import standard_defaults


@dataclass(frozen=True, eq=False)
class LoadedLinear:
    """A layer on a back end. Calling it maps x [..., K] to [..., N], in x's dtype."""

    layer: QuantizedLinear
    forward: Forward
    backend: Backend
    placement: Placement
    transform: FittedTransform = UNCHANGED

    @property
    def dtype(self) -> torch.dtype:
        return self.placement.dtype

    @cached_property
    def unservable(self) -> str:
        """Say why vllm-ascend could not serve this layer. It is empty if it could."""
        return serving_fault(self.layer, self.placement) or ""

    def __repr__(self) -> str:
        note = f" The server could not serve it: {self.unservable}" if self.unservable else ""
        return (
            f"<{self.layer.scheme.tag} layer {list(self.layer.shape)}, {self.backend.label}.{note}>"
        )

    def __call__(self, x: Tensor) -> Tensor:
        x = x if is_dense(x) else as_tensor(x, "x")  # which would move it off its device
        y = self._forward(x, trace=False)["y"].reshape(*x.shape[:-1], -1)
        return y.to(x.device, x.dtype if x.is_floating_point() else self.dtype)

    def trace(self, x: Tensor) -> Stages:
        """Run x [..., K], and return the output and the stages that `chains.Forward` lists."""
        return {name: stage.cpu() for name, stage in self._forward(x, trace=True).items()}

    def operand(self, rows: Tensor) -> Tensor:
        """Return rows [M, K] as the operators get them: transformed, and in the layer's dtype."""
        return self.transform.activations(rows).to(self.dtype)

    @standard_defaults()
    def _forward(self, x: Tensor, trace: bool) -> Stages:
        depth = self.layer.shape[1]
        if x.shape[-1:] != (depth,) or x.numel() == 0:
            raise LabError(f"x has shape {list(x.shape)}, but the layer takes [..., {depth}].")
        rows = self.operand(x.detach().reshape(-1, depth))
        return self.forward(self.backend.place(rows), trace)


def serve(layer: QuantizedLinear, backend: Backend, placement: Placement) -> LoadedLinear:
    """Load the layer with the very arguments that the server passes.

    Raises ContractError where it cannot load; a call then raises where an operator refuses.
    A routed expert gets the nearest dense calls, in place of a grouped matmul.
    """
    scheme, dtype = layer.scheme, placement.dtype
    _check_dtype(backend, dtype)
    refusal = objection(scheme.tag, placement, scheme.source)
    if problem := refusal or deq_scale_problem(layer, placement):
        raise ContractError(problem)
    if placement.kind == "routed expert":
        return replace(run_anyway(layer, backend, dtype), placement=placement)
    method = offered(placement, scheme.source)[scheme.tag]
    if method.chain is None:
        raise NotModelledError(f"Serving {scheme.tag}")
    scale_dtype = torch.float32 if method.float32_scale else dtype
    loading = Loading(backend, dtype, scale_dtype, dtype, mx_scale_alg(placement, scheme))
    return LoadedLinear(layer, method.chain(layer, loading), backend, placement)


@standard_defaults()
def serving_fault(layer: QuantizedLinear, placement: Placement) -> str | None:
    """Say why the server could not run this layer there, if so. Only shapes and types decide it.

    Raises NotModelledError where labkit cannot tell. For a routed expert only the table is asked.
    """
    if layer.scheme is UNQUANTIZED:
        return None
    model = backend_named(placement.chip)
    try:
        if placement.kind == "routed expert":
            _check_dtype(model, placement.dtype)
            return objection(layer.scheme.tag, placement, layer.scheme.source)
        loaded = serve(layer, model, placement)
    except ContractError as error:
        return str(error)
    try:
        loaded(torch.zeros(1, layer.shape[1]))
    except ContractError as error:
        # The operator's advice is for whoever writes the call, so it is quoted.
        dtype = dtype_name(placement.dtype)
        return f'In {dtype}, vllm-ascend makes a call that the chip refuses: "{error}"'
    try:
        if layer.scheme is W4A8_DYNAMIC:  # the chain stands in for a grouped matmul
            grouped_w4a8_depth(layer.shape[1])
    except ContractError as error:
        return f'vllm-ascend calls npu_grouped_matmul, which the chip refuses: "{error}"'
    return None


def run_anyway(layer: QuantizedLinear, backend: Backend, dtype: torch.dtype) -> LoadedLinear:
    """Load it by the nearest calls that the chip accepts, whether a server makes them or not."""
    scheme = layer.scheme
    _check_dtype(backend, dtype)
    check_formats(scheme, backend)
    scale_dtype, bias_dtype = torch.float32, torch.float32
    if scheme.activations == "float":
        scale_dtype, bias_dtype = dtype, torch.float16 if dtype == torch.float16 else torch.float32
    elif scheme.weight_format is INT8 and not scheme.is_static and dtype == torch.bfloat16:
        scale_dtype = dtype
    if layer.static and layer.static.deq_scale is not None and dtype == torch.bfloat16:
        layer = replace(
            layer, static=replace(layer.static, deq_scale=scale_value(layer.static.deq_scale))
        )
    loading = Loading(backend, dtype, scale_dtype, bias_dtype)
    forward = _nearest_chain(layer, backend)(layer, loading)
    return LoadedLinear(layer, forward, backend, Placement(backend.chip.name, dtype))


def check_formats(scheme: Scheme, backend: Backend) -> None:
    """Refuse a chip that has no operators for the scheme's weights."""
    if scheme.needs_950 and backend.chip.family != "950":
        name = scheme.weight_format.name
        raise ContractError(f"{backend.chip.name} has no operators for {name} weights. Use 950.")


def _nearest_chain(layer: QuantizedLinear, backend: Backend) -> Chain:
    scheme = layer.scheme
    if scheme is UNQUANTIZED:
        return chains.unquantized
    if scheme.activations != "per-token":
        return {
            "float": chains.weight_only,
            "static": chains.static,
            "per-group": chains.per_group,
            "mx": chains.microscaled,
        }[scheme.activations]
    if scheme.weight_format is INT4:
        return chains.int4_by_int4 if scheme.activation_format is INT4 else chains.int8_by_int4
    return chains.per_token_fused if backend.chip.family == "310P" else chains.per_token


def _check_dtype(backend: Backend, dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise LabError(f"dtype is {dtype_name(dtype)}, but must be float16 or bfloat16.")
    if dtype not in backend.chip.floats:
        raise ContractError(f"{backend.chip.name} has no bfloat16. Use float16.")


def deq_scale_problem(layer: QuantizedLinear, placement: Placement) -> str | None:
    """Say why the server would destroy a static layer's deq_scale on loading, if it would."""
    stored, dtype = layer.static.deq_scale if layer.static else None, placement.dtype
    wanted = torch.int64 if dtype == torch.float16 else torch.float32
    if stored is None or stored.dtype == wanted:
        return None
    return (
        f"deq_scale is {dtype_name(stored.dtype)}, but serving in {dtype_name(dtype)} loads it as "
        f"{dtype_name(wanted)}, which destroys it. Serve in "
        f"{'bfloat16' if wanted == torch.int64 else 'float16'}, or export again in this dtype."
    )
