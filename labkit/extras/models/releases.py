"""Read a model that its makers released in FP8 or FP4 as the float model that it stands for."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import E2M1
from labkit.ascend.formats.rounding import decode_nibbles
from labkit.ascend.formats.scales import e8m0_value
from labkit.errors import LabError
from labkit.extras.checkpoints.folder import Config
from labkit.files.readers import Shelf
from labkit.quant.recipes import FP8_BLOCK_SIZE

Reader = Callable[[], Tensor]
# A weight's name ends in the first of a pair, and its scale's in the second. Each multiplies.
_SCALE_ENDINGS = (
    ("", "_scale_inv"),  # DeepSeek V3 and those who follow it, also for stacked experts
    (".weight", ".weight_scale"),  # compressed-tensors, as GLM-4.5 is released
    (".weight", ".scale"),  # DeepSeek V4
)


def release_format(config: Config) -> str | None:
    """Return the name of the narrow floats that a config declares, if it declares any."""
    method = config.quantization.quant_method
    if method == "compressed-tensors" and config.declared.get("format") == "float-quantized":
        return "FP8"
    return {"fp8": "FP8", "mxfp4": "MXFP4"}.get(method or "")


def release_notes(config: Config) -> tuple[str, ...]:
    """Return what a result should say of a release in narrow floats."""
    if narrow := release_format(config):
        return (f"The release is in {narrow}. Its dequantized weights stand for the float model.",)
    return ()


def dequantized(stored: Shelf, config: Config) -> Shelf:
    """Return readers that give each scaled weight in float32, when called. Scales are left out."""
    block = config.quantization.weight_block_size or (FP8_BLOCK_SIZE, FP8_BLOCK_SIZE)
    shelf: Shelf = {}
    scales = set()
    for key, read in stored.items():
        stem = key.removesuffix("_blocks")
        if stem != key and f"{stem}_scales" in stored:
            scales.add(f"{stem}_scales")
            shelf[stem] = partial(_stacked_mxfp4, read, stored[f"{stem}_scales"])
        elif scale := _scale_of(key, stored):
            scales.add(scale)
            shelf[key] = partial(_scaled, key, read, stored[scale], block)
        else:
            shelf[key] = partial(_unscaled, key, read)
    return {
        key: read
        for key, read in shelf.items()
        if key not in scales and not key.endswith((".input_scale", ".activation_scale"))
    }


def _scale_of(key: str, stored: Shelf) -> str | None:
    names = (key.removesuffix(own) + other for own, other in _SCALE_ENDINGS if key.endswith(own))
    return next((name for name in names if name in stored), None)


def _scaled(key: str, read: Reader, read_scale: Reader, block: Sequence[int]) -> Tensor:
    """Multiply codes [..., N, K] by a scale for each block. The last blocks may be cut short."""
    values, scale = _values(read()), torch.atleast_2d(_multipliers(read_scale()))
    shapes = f"{key} is {list(values.shape)} and its scale is {list(scale.shape)}"
    for axis, declared in zip((-2, -1), block, strict=True):
        size, count = values.shape[axis], scale.shape[axis]
        if count == ceil_div(size, declared):
            step = declared
        elif size % count == 0:  # by tensor, by channel, or FP4's groups of 32
            step = size // count
        else:
            raise LabError(
                f"{shapes}, which does not fit blocks of {list(block)}. "
                "Copy the config and the weights from the same model."
            )
        scale = scale.index_select(axis, torch.arange(size) // step)
    return values * scale


def _stacked_mxfp4(read: Reader, read_scale: Reader) -> Tensor:
    """Turn gpt-oss's bytes [experts, N, K / 32, 16] into its weights [experts, K, N]."""
    return _values(read()).mul_(_multipliers(read_scale())[..., None]).flatten(-2).mT


def _unscaled(key: str, read: Reader) -> Tensor:
    tensor = read()
    if tensor.itemsize == 1 and tensor.dtype != torch.bool:
        raise LabError(f"{key} holds codes, but no file has their scale. Copy the folder again.")
    return tensor


def _values(codes: Tensor) -> Tensor:
    """Decode FP8, or FP4 with two codes to a byte and the first in the low half."""
    if codes.is_floating_point() and "float4" not in str(codes.dtype):
        return codes.float()
    return decode_nibbles(codes.view(torch.uint8), E2M1)


def _multipliers(scale: Tensor) -> Tensor:
    return e8m0_value(scale.view(torch.uint8)) if scale.itemsize == 1 else scale.float()
