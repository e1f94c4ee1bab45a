"""labkit.prepare: quantize one layer, and load it on a back end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends import choose_backend
from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.files.tensors import as_tensor, has_values, read_dtype
from labkit.quant.layer_config import LayerCalibration, LayerConfig, quantize_layer
from labkit.quant.loaded_linear import LoadedLinear
from labkit.quant.recipes import default_dtype, own_dtype, recipe_named
from labkit.quant.transforms import TRANSFORMS, checked_transforms, fit_transforms
from labkit.quant.transforms.base import channel_stats
from labkit.quant.weights import WeightMethod
from labkit.torch_defaults import standard_defaults


@standard_defaults()
def prepare(
    weight: Any,
    recipe: str = "w8a8-dynamic",
    *,
    bias: Any = None,
    calibration: Any = None,
    asymmetric: bool = False,
    group_size: int = 128,
    method: WeightMethod = "min-max",
    fused_with: Sequence[Any] = (),
    weight_peak: Any = None,
    dtype: Any = None,
    chip: str | None = None,
    **transforms: float,
) -> LoadedLinear:
    """Quantize weight [N, K]; return a layer that maps x [..., K] to [..., N] in x's dtype.

    `calibration` holds activations [..., K]; w8a8-static, smoothing and GPTQ need it. Each
    transform has a keyword, as in smooth=0.5 (SmoothQuant's alpha), and is off without it.
    `fused_with` holds the other weights that take the same x, so that all get the same factors.
    `weight_peak` [K] replaces the peaks of all these weights in smoothing. `dtype` is the 16-bit
    type that the layer runs in: by default that of `calibration`, or else the weight's, or else
    bfloat16 if the chip has it.
    The layer's `unservable` says why vllm-ascend could not serve it, if it could not.
    """
    chosen = recipe_named(recipe)
    backend = choose_backend(chip, chosen.scheme.home_chip)
    weight = _finite(weight, "weight", None)
    if weight.dim() != 2:
        fix = " Pick one expert, as in weight[0]." if weight.dim() == 3 else ""
        raise LabError(f"weight has shape {list(weight.shape)}, but must be [N, K].{fix}")
    bias = None if bias is None else _finite(bias, "bias", len(weight)).reshape(-1)
    x = None if calibration is None else _finite(calibration, "calibration", weight.shape[1])
    runs_in = default_dtype(own_dtype(x, weight), backend) if dtype is None else read_dtype(dtype)
    steps = checked_transforms(transforms, "prepare")
    config = LayerConfig(recipe, method, asymmetric, group_size, dtype=runs_in, transforms=steps)
    if x is None and config.needs_calibration:
        fitted = [kind.noun for kind in TRANSFORMS if kind.needs_peaks]
        raise LabError(
            f"{', '.join(fitted).capitalize()}, GPTQ and w8a8-static need calibration=, some "
            "activations [..., K]."
        )
    # The server fuses the weights that take one x, so they share their transforms.
    group = [weight, *(_finite(other, "fused_with", weight.shape[1]) for other in fused_with)]
    peak = None if weight_peak is None else checked_peak(weight_peak, weight.shape[1]).float()
    if peak is None and steps:
        peak = torch.stack([channel_stats(each).peak for each in group]).amax(0)
    seen = None if x is None else LayerCalibration.of(x)
    transform = fit_transforms(steps, seen.stats.peak if seen else None, peak)
    return quantize_layer(weight, seen, config, backend, bias=bias, transform=transform)


def checked_peak(value: Any, k: int, name: str = "weight_peak") -> Tensor:
    """Return the peak of each input channel [K] that a user gave for smoothing."""
    peak = _finite(value, name, k).flatten()
    if len(peak) != k or (peak < 0).any():
        raise LabError(f"{name} must be {k} values of 0 or more, one for each input channel.")
    return peak


def _finite(value: Any, name: str, width: int | None) -> Tensor:
    tensor = as_tensor(value, name)
    if tensor.is_complex() or not has_values(tensor.dtype):
        raise LabError(f"{name} is {dtype_name(tensor.dtype)}. Pass real values, such as float32.")
    if tensor.itemsize == 1 or not tensor.is_floating_point():
        tensor = tensor.float()  # torch has little arithmetic on FP8 and unsigned integers
    if tensor.numel() == 0 or not tensor.isfinite().all():
        raise LabError(f"{name} is empty, or holds NaN or inf. Pass finite values.")
    if width is not None and tensor.shape[-1:] != (width,):
        raise LabError(f"{name} has shape {list(tensor.shape)}, but its last size must be {width}.")
    return tensor
