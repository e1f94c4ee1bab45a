"""SSZ, msModelSlim's search for weight scales (core/quantizer/impl/ssz.py, revision 3de0a3c)."""

import torch
from torch import Tensor

from labkit.ascend.formats.records import Format
from labkit.quant.scales import onto_grid, stored_scale

MAX_ROUNDS = 50
LEAST_GAIN = 1e-10  # in mean squared error; the search ends when no scale gains this much


def ssz_scale(groups: Tensor, start: Tensor, fmt: Format, scale_dtype: torch.dtype) -> Tensor:
    """The stored scales [N, G] for float32 groups [N, G, size], none worse than its `start`.

    Each round fits the scale to the codes by least squares, and then rounds the codes again.
    """
    best = start
    codes, least_error = _quantize(groups, start, fmt)
    for _ in range(MAX_ROUNDS):
        # Codes are whole, so the floor acts only on a group of zeros.
        fitted = (groups * codes).sum(-1) / codes.square().sum(-1).clamp(min=1)
        scale = stored_scale(fitted, scale_dtype)
        codes, error = _quantize(groups, scale, fmt)
        if (least_error - error).max() < LEAST_GAIN:
            break
        improved = error < least_error
        best, least_error = scale.where(improved, best), error.where(improved, least_error)
    return best


def _quantize(groups: Tensor, scale: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """The codes as floats, and each group's mean squared error."""
    codes = onto_grid(groups / scale[..., None], fmt)
    return codes, (codes * scale[..., None]).sub_(groups).square_().mean(-1)
