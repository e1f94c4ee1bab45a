"""A custom matmul: any quantizer for each operand, and any accumulator.

`as_recipe` finds the recipe whose operators run it, if one does. Any other is plain arithmetic:
`quantize_operand` on each side, and then `CustomMatmul.multiply`.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import dtype_name
from labkit.ascend.operator import Stages
from labkit.ascend.ops.quant_matmul import QuantMatmul
from labkit.errors import LabError
from labkit.quant.accumulator import Accumulator
from labkit.quant.layer_config import LayerConfig
from labkit.quant.quantizer import Operand, Quantizer, UserFunction
from labkit.quant.recipes import RECIPES
from labkit.quant.weights import Weight, WeightMethod, encode_rows

AnyQuantizer = Quantizer | UserFunction | None  # None leaves an operand as it is


@dataclass(frozen=True, eq=False)
class QuantizedRows:
    """Rows of x or of the weight as the matmul takes them."""

    values: Tensor  # [R, K] float64
    stored: Weight | None = None  # their codes and scales, where a Quantizer made them


def quantize_operand(
    rows: Tensor, quantizer: Quantizer | UserFunction, tensor: Operand, sample: Tensor | None = None
) -> Weight | Tensor:
    """Return the codes and scales of rows [R, K], or the values that a user's function gives back.

    A static quantizer takes its scales from `sample` [T, K], if there is one.
    """
    if isinstance(quantizer, UserFunction):
        return quantizer(rows.float(), tensor=tensor)
    return encode_rows(rows, quantizer, tensor, sample if quantizer.static else None)


def treats_rows_apart(quantizer: AnyQuantizer, tensor: Operand) -> bool:
    """Say whether some rows get the same codes alone as they do among all the others."""
    if not isinstance(quantizer, Quantizer) or quantizer.is_stochastic:
        return False
    return quantizer.for_tensor(tensor).granularity in ("token", "group", "mx")


def takes_methods(quantizer: AnyQuantizer) -> bool:
    """Say whether SSZ and GPTQ can choose the codes of a weight with this quantizer."""
    if not isinstance(quantizer, Quantizer) or not treats_rows_apart(quantizer, "weight"):
        return False
    rounds_to_nearest = quantizer.rounding_rule == "even"
    return quantizer.number_format.is_integer and quantizer.symmetric and rounds_to_nearest


@dataclass(frozen=True)
class CustomMatmul:
    """How a layer is multiplied in plain arithmetic, which follows no chip's order."""

    x_quantizer: AnyQuantizer = None
    weight_quantizer: AnyQuantizer = None
    accumulator: Accumulator = field(default_factory=Accumulator)
    dtype: torch.dtype | None = None  # of the output; None leaves it in float64
    method: WeightMethod = "min-max"  # any other needs a weight quantizer that `takes_methods`
    backend: Backend | None = None  # whose npu_quant_matmul sums int8 codes in int32, if any

    def check(self, depth: int) -> None:
        """Refuse an accumulator that cannot sum the operands, whose K is `depth`."""
        if self.accumulator.type != "int":
            return
        sides: dict[Operand, AnyQuantizer] = {"x": self.x_quantizer}
        sides["weight"] = self.weight_quantizer
        for tensor, quantizer in sides.items():
            if not isinstance(quantizer, Quantizer) or not quantizer.number_format.is_integer:
                fault = f'{tensor} has none. Give {tensor}_quantizer the format "int"'
            elif quantizer.for_tensor(tensor).block((1, depth))[1] < depth:
                line = "token" if tensor == "x" else "channel"
                fault = f"{tensor}'s scale changes along K. Scale it per {line} or per tensor"
            else:
                continue
            raise LabError(
                f"The {self.accumulator.name} accumulator sums integer codes that share a scale, "
                f"but {fault}, or choose a float accumulator."
            )

    def summands(self, rows: QuantizedRows) -> Tensor:
        """Return what the accumulator multiplies: real values, or codes less their zero point."""
        if self.accumulator.type != "int":
            return rows.values
        assert rows.stored is not None
        return rows.stored.steps()

    def multiply(self, x: QuantizedRows, weight: QuantizedRows, bias: Tensor | None) -> Stages:
        """Return the stages [M, N] of x @ weight.T + bias, in float64.

        They are the "accumulator", its "peak" on the way, the real "product" that it stands for,
        that with the bias as "scaled", and the output "y".
        """
        total, peak = self._sum(self.summands(x), self.summands(weight))
        _check_finite(total, f"The {self.accumulator.name} accumulator", "a wider accumulator")
        product = total
        if self.accumulator.type == "int":
            assert x.stored is not None
            assert weight.stored is not None
            product = total * x.stored.scale * weight.stored.scale.T
        y = scaled = product if bias is None else product + bias
        if self.dtype is not None:
            y = scaled.to(self.dtype).double()
            _check_finite(y, f"The {dtype_name(self.dtype)} output", "dtype bfloat16")
        return {"accumulator": total, "peak": peak, "product": product, "scaled": scaled, "y": y}

    def _sum(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.backend is None:
            return self.accumulator.sum(x, weight)
        unused_scale = torch.ones(1)
        call = QuantMatmul(x.char(), weight.char().T, unused_scale, output_dtype=torch.int32)
        total = self.backend.run(call)["y"].cpu().double()
        return total, total.abs()

    def as_recipe(self) -> LayerConfig | None:
        """Return the recipe, with its options, that quantizes and sums in the same way, if any.

        Where that recipe's operator holds float32 scales in 16 bits, it still counts as the same.
        """
        x, weight = self.x_quantizer, self.weight_quantizer
        if self.dtype is None or isinstance(x, UserFunction) or isinstance(weight, UserFunction):
            return None
        is_int32 = self.accumulator.name == "int32" and self.accumulator.overflow == "wrap"
        if self.accumulator.type != "exact" and not is_int32:
            return None
        options = LayerConfig(method=self.method, dtype=self.dtype)
        if x is not None:
            options = replace(options, clip=x.clip, asymmetric=not x.symmetric)
        if weight is not None and weight.granularity == "group":
            options = replace(options, group_size=weight.group_size)
        for name, recipe in RECIPES.items():
            config = replace(options, recipe=name)
            own_x, own_weight = quantizers_of(config)
            weights = [own_weight, recipe.weight_quantizer_in(self.dtype, config.group_size)]
            weight_alike = _effect(weight, "weight") in [_effect(q, "weight") for q in weights]
            if weight_alike and _effect(x, "x") == _effect(own_x, "x"):
                return config
        return None


def quantizers_of(config: LayerConfig) -> tuple[Quantizer | None, Quantizer | None]:
    """Return the quantizers of x and of the weight that a recipe with its options stands for."""
    recipe = config.definition
    x = recipe.x_quantizer
    if x is not None and x.static:
        x = x.changed(clip=config.clip, symmetric=not config.asymmetric)
    return x, recipe.weight_quantizer_in(torch.float32, config.group_size)


def _effect(quantizer: Quantizer | None, tensor: Operand) -> object:
    """Return what is equal for two quantizers that do the same, whatever their idle settings."""
    if quantizer is None:
        return None
    acting = quantizer.for_tensor(tensor)
    idle = {"format", "bits", "group_size", "percentile", "rounding", "seed"}
    rest = {name: value for name, value in acting if name not in idle}
    endless = 2**62, 2**62
    return (
        acting.number_format,
        acting.block(endless),
        acting.rounding_rule,
        acting.is_stochastic,
        rest,
    )


def _check_finite(values: Tensor, subject: str, fix: str) -> None:
    if not -torch.inf < float(values.amin()) <= float(values.amax()) < torch.inf:
        raise LabError(f"{subject} overflows to inf. Scale the data down, or choose {fix}.")
