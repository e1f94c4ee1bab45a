"""Run a custom matmul on a layer in plain arithmetic, and split its error by cause."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from labkit.explorer.context import Context
from labkit.quant.budget import clipping_limits, error_budget, weight_clipping
from labkit.quant.custom import (
    AnyQuantizer,
    CustomMatmul,
    QuantizedRows,
    quantize_operand,
    treats_rows_apart,
)
from labkit.quant.quantizer import Operand, Quantizer
from labkit.quant.transforms import Transforms
from labkit.quant.transforms.base import UNCHANGED, FittedTransform
from labkit.quant.weights import Weight, map_pieces, needs_hessian, quantize_weight
from labkit.studies.core.layer import (
    Keep,
    LayerAccuracy,
    Operands,
    Totals,
    fitted_transform,
    folds,
    output_pieces,
)

# An operand's codes, or what a user's function gave back for it, or None if it stays as it is.
Quantized = Weight | Tensor | None


def evaluate_plain(
    context: Context,
    data: Operands,
    matmul: CustomMatmul,
    transforms: Transforms,
    *,
    keep: Keep = False,
) -> LayerAccuracy:
    """Quantize and multiply the layer in float64. With `keep`, the totals hold its tensors too."""
    matmul.check(data.x.shape[1])
    transform, totals = fitted_transform(context, data, transforms), Totals(data, keep=keep)

    def cached(slot: Hashable, key: Hashable, make: Callable[[], Any]) -> Any:
        return context.cached(("plain", slot), (data, transforms, key), make)

    def x_of(rows: slice) -> tuple[Tensor, QuantizedRows, dict[str, Tensor]]:
        x = transform.activations(data.x[rows].double())
        seen = _rows_of(quantized_x, rows, x)
        stages = {"x_seen": seen.values}
        if seen.stored is not None:
            stages["x_low"], stages["x_high"] = clipping_limits(seen.stored)
            stages |= seen.stored.tensors("x") if keep else {}
        return x, seen, stages

    def weights_of(stored: Quantized, columns: slice) -> tuple[Tensor, QuantizedRows, Any]:
        weight = transform.weight(data.weight[columns].double())
        seen = _rows_of(stored, columns, weight)
        clipped = seen.stored and weight_clipping(weight, seen.stored, seen.values)
        return weight, seen, clipped

    x_key, weight_key = (matmul.x_quantizer, bool(keep)), (matmul.weight_quantizer, matmul.method)
    quantize_x = partial(_quantize, data, transform, matmul.x_quantizer, "x")
    quantized_x = cached("x", matmul.x_quantizer, quantize_x)
    for fold, (tokens, gptq_rows) in enumerate(folds(data, matmul.method)):
        store = partial(_quantize_weight, data, transform, matmul, gptq_rows)
        stored = cached(("weight", fold), weight_key, store)
        all_rows, all_columns = output_pieces(data, tokens)
        for columns in all_columns:
            if totals.focus and totals.focus.skips(tokens, columns):
                continue
            context.progress_of_whole(columns.start / len(data.weight))
            make = partial(weights_of, stored, columns)
            weight, weight_seen, clipped = cached(
                ("weight rows", fold), (weight_key, columns.start), make
            )
            bias = None if data.bias is None else data.bias[columns]
            for rows in all_rows:
                if totals.focus and totals.focus.skips(rows, columns):
                    continue
                place = rows.start, rows.stop
                x, x_seen, x_stages = cached(("x rows", fold), (x_key, place), partial(x_of, rows))
                trace = x_stages | matmul.multiply(x_seen, weight_seen, bias)
                if totals.focus:
                    seen = weight_seen.values, weight_seen.stored
                    totals.focus.take(rows, columns, (x, weight, bias), trace, *seen)
                    continue
                product = partial(data.reference, rows, columns)
                reference = context.cached(
                    ("reference", fold), (data, place, columns.start), product
                )
                exact = trace["product"] if matmul.accumulator.type == "exact" else None
                unbiased = {"scaled": trace["product"], "y": trace["product"]}
                if matmul.dtype is not None:
                    unbiased["y"] = trace["y"] if bias is None else trace["y"] - bias
                budget = error_budget(
                    reference,
                    x,
                    weight,
                    weight_seen.values,
                    trace | unbiased,
                    clipped,
                    rounded_both=exact,
                    sum_term="accumulator",
                )
                totals.add(rows, columns, budget, trace["peak"])
                totals.keep(rows, columns, budget, trace, weight_seen.values, weight_seen.stored)
    return LayerAccuracy(data, totals, _bits_per_weight(data, matmul), unservable="", floors={})


def _rows_of(quantized: Quantized, kept: slice, exact: Tensor) -> QuantizedRows:
    if isinstance(quantized, Weight):
        part = quantized.rows(kept)
        return QuantizedRows(part.values(), part)
    return QuantizedRows(exact if quantized is None else quantized[kept].double())


def _transformed(rows: Tensor, transform: FittedTransform, tensor: Operand) -> Tensor:
    if transform is UNCHANGED:
        return rows
    step = transform.activations if tensor == "x" else transform.weight
    return map_pieces(lambda piece: step(piece).float(), rows)


def _quantize(
    data: Operands, transform: FittedTransform, quantizer: AnyQuantizer, tensor: Operand
) -> Quantized:
    """Quantize the computed rows of an operand, as they would be among all its rows."""
    if quantizer is None:
        return None
    whole, sample = data.whole_x, data.tokens
    if tensor == "weight":
        whole, sample = data.whole_weight, data.channels
    if treats_rows_apart(quantizer, tensor):
        rows = _transformed(sample.take(whole.values), transform, tensor)
        return quantize_operand(rows, quantizer, tensor)
    seen = None
    if tensor == "x" and data.calibration and isinstance(quantizer, Quantizer) and quantizer.static:
        seen = _transformed(data.calibration.values, transform, tensor)
    found = quantize_operand(_transformed(whole.values, transform, tensor), quantizer, tensor, seen)
    if isinstance(found, Weight):
        return found if sample.is_whole else found.rows(sample.index)
    return sample.take(found)


def _quantize_weight(
    data: Operands, transform: FittedTransform, matmul: CustomMatmul, gptq_rows: Tensor | None
) -> Quantized:
    if matmul.method == "min-max":
        return _quantize(data, transform, matmul.weight_quantizer, "weight")
    assert isinstance(matmul.weight_quantizer, Quantizer)
    hessian = None
    if needs_hessian(matmul.method):
        hessian = replace(data.observed, gptq_rows=gptq_rows).hessian_after(transform)
    weight = _transformed(data.weight, transform, "weight")
    return quantize_weight(weight, matmul.weight_quantizer, method=matmul.method, hessian=hessian)


def _bits_per_weight(data: Operands, matmul: CustomMatmul) -> float:
    """Count a weight's bits, scales included. Nothing tells those of a user's function."""
    quantizer, weight = matmul.weight_quantizer, data.whole_weight.values
    if isinstance(quantizer, Quantizer):
        return quantizer.for_tensor("weight").bits_per_value(tuple(weight.shape))
    return float(torch.finfo(weight.dtype).bits) if quantizer is None else torch.nan
