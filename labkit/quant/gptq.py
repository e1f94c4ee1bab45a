"""GPTQ (Frantar et al., 2023): round a column at a time, and let the rest make up for its error.

Damping, blocks and groups follow msModelSlim (core/quantizer/impl/gptq.py, revision 3de0a3c).
"""

import torch
from torch import Tensor

from labkit.ascend.formats.records import Format
from labkit.errors import LabError
from labkit.quant.scales import onto_grid, row_peaks, stored_scale, symmetric_scale

DAMPING = 0.01  # of the Hessian's mean diagonal
BLOCK = 128  # columns whose errors reach the later ones in one product


def gptq(
    weight: Tensor,
    hessian: Tensor,
    start: Tensor,
    fmt: Format,
    scale_dtype: torch.dtype,
    group_size: int,
    *,
    top: float | None,
    ordered: bool,
) -> tuple[Tensor, Tensor]:
    """The codes [N, K] and stored scales [N, G], given the min-max scales `start`.

    In column order, a group is scaled afresh when the block in which it begins is reached.
    `ordered` takes the largest activations first. That visits a group's columns at scattered
    times, so the scales stay as they started, and each group stays contiguous along K.
    """
    depth = weight.shape[1]
    order = torch.arange(depth)
    if ordered:
        order = hessian.diagonal().argsort(descending=True, stable=True)
    shares = _error_shares(hessian[order][:, order])
    columns, scales = weight.float().T[order].contiguous(), start.T.clone()  # [K, N] and [G, N]
    codes = torch.empty(columns.shape, dtype=fmt.storage)
    for first in range(0, depth, BLOCK):
        end = min(first + BLOCK, depth)
        for at in range(first, end):
            if not ordered and at % group_size == 0:
                peak, group = row_peaks(columns[at : at + group_size].T), at // group_size
                fresh = stored_scale(symmetric_scale(peak, fmt, top), scale_dtype)
                scales[group] = fresh.where(peak > 0, scales[group])
        errors = columns.new_empty(end - first, len(weight))
        for done, position in enumerate(order[first:end].tolist()):
            at, scale = first + done, scales[position // group_size]
            column = columns[at] - shares[first:at, at] @ errors[:done]
            rounded = onto_grid(column / scale, fmt)
            codes[position], errors[done] = rounded, column - rounded * scale
        columns[end:] -= shares[first:end, end:].T @ errors
    return codes.T.contiguous(), scales.T.contiguous()


def _error_shares(hessian: Tensor) -> Tensor:
    """[K, K] float32: row i says how much of column i's error to take from each later column."""
    energy = hessian.diagonal().double()
    # A channel that calibration never excited trades with no other, and is simply rounded.
    # msModelSlim zeroes its weights, which fails as soon as other text excites it.
    damping = torch.where(energy == 0, 1.0, DAMPING * energy.mean())
    lower, failed = torch.linalg.cholesky_ex(hessian.double() + damping.diag())
    if failed:
        raise LabError("hessian is not a sum of x.T @ x. Make it with hessian_of(x).")
    upper = torch.linalg.cholesky(torch.cholesky_inverse(lower), upper=True)
    return (upper / upper.diagonal()[:, None]).float()
