"""Quantize through an operator wherever the chip has one, and say so where it has none."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from labkit.ascend.dtypes import REQUESTS
from labkit.ascend.formats.records import HIF8, INT4, Format, Rounding
from labkit.ascend.formats.rounding import code_values
from labkit.ascend.formats.scales import e8m0_value
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops.dynamic_block_quant import DynamicBlockQuant
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.ops.quantize import Quantize
from labkit.errors import ContractError
from labkit.quant.blocks import onto_grid

Runner = Callable[[Operator], Stages]


@dataclass(frozen=True, eq=False)
class Codes:
    values: Tensor  # [B, size] float32: what the codes stand for, before the scale
    scale: Tensor  # [B] or [1]
    operator: str | None  # None for plain arithmetic


def with_scale(
    run: Runner | None,
    x: Tensor,
    fmt: Format,
    scale: Tensor,
    zero_point: Tensor | None = None,
    rounding: Rounding | None = None,
    multiplier: Tensor | None = None,
) -> Codes:
    """Quantize float32 rows by dividing by `scale`, or by multiplying by `multiplier`."""
    if run is not None and fmt in REQUESTS and rounding in (None, fmt.rounding):
        if fmt is INT4 and multiplier is None:
            multiplier = scale.reciprocal()  # only the multiply mode has int4
        if multiplier is None:
            whole = None if zero_point is None else zero_point.int()
            call = Quantize(x, scale, whole, REQUESTS[fmt], 0)
        else:
            call = Quantize(x, multiplier, zero_point, REQUESTS[fmt], -2, False)
        if stages := _attempt(run, call):
            return Codes(code_values(stages["y"], fmt), scale, call.name)
    ratio = x / scale[:, None] if multiplier is None else x * multiplier[:, None]
    if zero_point is not None:
        ratio += zero_point[:, None]
    return Codes(onto_grid(ratio, fmt, rounding), scale, None)


def dynamically(run: Runner, x: Tensor, fmt: Format, granularity: str) -> Codes | None:
    """Quantize 16-bit rows with the operator that finds min-max scales at this granularity."""
    if fmt not in REQUESTS:
        return None
    request = REQUESTS[fmt]
    calls: dict[str, Operator] = {
        "token": DynamicQuant(x, dst_type=request),
        "mx": DynamicMxQuant(x, dst_type=request),
    }
    if x.shape[1] <= 256:
        mode = "round" if fmt is HIF8 else "rint"
        calls["group"] = DynamicBlockQuant(
            x, dst_type=request, round_mode=mode, col_block_size=x.shape[1]
        )
    call = calls.get(granularity)
    if call is None or not (stages := _attempt(run, call)):
        return None
    scale = e8m0_value(stages["mxscale"][:, 0, 0]) if "mxscale" in stages else stages["scale"]
    return Codes(code_values(stages["y"], fmt), scale.reshape(-1), call.name)


def _attempt(run: Runner, call: Operator) -> Stages | None:
    try:
        return run(call)
    except ContractError:
        return None
