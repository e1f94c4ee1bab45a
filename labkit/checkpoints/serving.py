"""A stored layer as vllm-ascend would serve it, and what that changes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from labkit.backends import choose_backend
from labkit.backends.base import Backend
from labkit.checkpoints.stored import StoredLayer
from labkit.data.tensors import as_tensor, read_dtype
from labkit.errors import ContractError, LabError, NotModelledError
from labkit.formats.records import E2M1, E4M3, INT4, INT8, dtype_name
from labkit.quant.transform import Transform
from labkit.recipes import recipe_named, w8a8_static
from labkit.recipes.core.chains import pack_weight, per_token, weight_only
from labkit.recipes.core.layer import Forward, Layer, Options

_RECIPES = {
    ("per-token", INT4, INT8): "w4a8",
    ("per-token", E4M3, E4M3): "fp8",
    ("mx", E4M3, E4M3): "mxfp8",
    ("mx", E2M1, E2M1): "mxfp4",
}


@dataclass(frozen=True, eq=False, repr=False)
class ServableLayer(StoredLayer):
    """Calling it gives what the exporter meant; `served` gives what a server would compute."""

    def served(self, x: Any, *, chip: str | None = None, dtype: Any = None) -> Tensor:
        """Through vllm-ascend's chain of operators, in the config's dtype unless one is given."""
        runs_in = self.dtype if dtype is None else read_dtype(dtype)
        return serve(self, backend_of(self, chip), runs_in)(as_tensor(x, "x"))


def backend_of(layer: StoredLayer, chip: str | None) -> Backend:
    return choose_backend(chip, layer.scheme.home_chip if layer.scheme else "A2")


def serve(layer: StoredLayer, backend: Backend, dtype: torch.dtype) -> Layer:
    if layer.scheme is None:
        raise LabError(f"{layer.name} is stored in float, so no quantized operator serves it.")
    return Layer(layer.weight, _chain(layer, backend, Options(dtype)), backend, dtype, Transform())


def _chain(layer: StoredLayer, backend: Backend, options: Options) -> Forward:
    assert layer.scheme is not None
    scheme, weight, bias, dtype = layer.scheme, layer.weight, layer.bias, options.dtype
    if scheme.activations == "float":
        return weight_only(backend, weight, bias, dtype)
    if weight.scale.shape[1] > 1 and not scheme.is_mx:
        raise ContractError(f"vllm-ascend takes {scheme.tag} scales per channel, not by group.")
    if scheme.activations == "static":
        return _static(layer, backend, dtype)
    key = scheme.activations, scheme.weight, scheme.activation_format
    if key in _RECIPES or (key == ("per-token", INT8, INT8) and backend.chip.family == "310P"):
        recipe = recipe_named(_RECIPES.get(key, "w8a8-dynamic"))
        return recipe.bind(replace(weight, zero_point=None), bias, None, backend, options)
    if scheme.is_mx:
        raise NotModelledError(f"Serving {scheme.tag}")
    # An int8 layer's scale is loaded in the model's dtype, and its weight_offset is not used.
    scale = weight.scale[:, 0].to(dtype if scheme.weight is INT8 else torch.float32)
    x2 = pack_weight(weight.codes, scheme.weight, "K").T
    return per_token(backend, scheme.activation_format, x2, scale, bias=bias)


def deq_scale_problem(layer: StoredLayer, dtype: torch.dtype, chip: str | None) -> str | None:
    stored = layer.tensors.get("deq_scale")
    wanted = torch.int64 if dtype == torch.float16 or chip == "310P" else torch.float32
    if stored is None or stored.dtype == wanted:
        return None
    return (
        f"deq_scale is {dtype_name(stored.dtype)}, but serving in {dtype_name(dtype)}"
        f"{' on 310P' * (chip == '310P')} loads it as {dtype_name(wanted)}, which destroys it. "
        "Serve in the dtype that it was exported in, or export again in this one."
    )


def _static(layer: StoredLayer, backend: Backend, dtype: torch.dtype) -> Forward:
    (scale, offset), codes = layer.input_parameters, layer.codes
    if "deq_scale" in layer.tensors:
        if problem := deq_scale_problem(layer, dtype, backend.chip.name):
            raise ContractError(problem)
        deq_scale = layer.tensors["deq_scale"].reshape(-1)
        quant_bias = layer.vector("quant_bias", len(codes))
    else:  # compressed-tensors stores neither, so they are made on loading
        deq_scale = scale * layer.weight.scale[:, 0]
        quant_bias = w8a8_static.fold_bias(codes, offset, deq_scale, layer.bias)
    return w8a8_static.serve(backend, codes, scale, offset, deq_scale, quant_bias)


def differences(layer: StoredLayer, served: Layer, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The output as meant, and terms that add up to the served output minus it. All float64."""
    assert layer.scheme is not None
    rows = layer.rows(x).to(served.dtype)
    trace, meant = served.run(rows, trace=True), layer.multiply(layer.activations(rows))
    seen, first = trace["x_seen"], "activation codes"
    if "x_codes" in trace:
        scale, zero = layer.input_parameters
        seen, first = (trace["x_codes"].double() - zero) * scale, "16-bit reciprocal"
    with_codes = with_offset = layer.multiply(seen)
    weight, weight_only = layer.weight, layer.scheme.activations == "float"
    if weight.zero_point is not None:
        # The weight-only operator adds the offset that the file subtracts; the others drop it.
        served_zero = -weight.zero_point if weight_only else None
        with_offset = (
            with_codes
            + seen @ (replace(weight, zero_point=served_zero).values() - weight.values()).T
        )
    scale_term = "16-bit weights" if weight_only else "scale width"
    if "x_codes" in trace and served.dtype == torch.float16:
        scale_term = "19-bit scale"
    return meant, {
        first: with_codes - meant,
        "offset's sign" if weight_only else "unused offset": with_offset - with_codes,
        scale_term: trace["scaled"].double() - with_offset,
        "output cast": trace["y"].double() - trace["scaled"].double(),
    }
