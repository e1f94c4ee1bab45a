"""Quantize a tensor under one way of scaling, and keep what other ways can reuse."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from labkit.backends.base import Backend
from labkit.explorer.context import Context
from labkit.formats.records import Format
from labkit.formats.scales import SCALE_BITS, ScaleType, store_scale
from labkit.metrics import decibels
from labkit.quant.blocks import MSE_CANDIDATES, Blocks, Calibration, calibrate
from labkit.quant.clipping import levels, rounding_noise
from labkit.quant.distribution import distribution
from labkit.quant.scales import SMALLEST_SCALE, clipped_scale, mx_scale
from labkit.studies.core.data import Matrix
from labkit.studies.core.routes import Codes, dynamically, with_scale
from labkit.studies.core.sampling import sample_blocks
from labkit.studies.core.tokens import Health, token_health

Granularity = Literal["tensor", "channel", "token", "group", "block", "mx"]
Storage = Literal[
    "fp32", "19-bit", "fp16", "bf16", "e8m0",
    "fp32 reciprocal", "fp16 reciprocal", "bf16 reciprocal", "19-bit read-back", "bf16 read-back",
]  # fmt: skip
# Codes come from dividing by the stored scale, multiplying by its stored reciprocal, or dividing
# by the exact scale, so that only reading them back meets the stored one.
ScaleUse = Literal["divide", "reciprocal", "read-back"]
_STORAGE: dict[Storage, tuple[ScaleType, ScaleUse]] = {
    "fp32": ("fp32", "divide"),
    "19-bit": ("19-bit", "divide"),
    "fp16": ("fp16", "divide"),
    "bf16": ("bf16", "divide"),
    "e8m0": ("e8m0", "divide"),
    "fp32 reciprocal": ("fp32", "reciprocal"),
    "fp16 reciprocal": ("fp16", "reciprocal"),
    "bf16 reciprocal": ("bf16", "reciprocal"),
    "19-bit read-back": ("19-bit", "read-back"),
    "bf16 read-back": ("bf16", "read-back"),
}
BLOCK, MX_GROUP = 128, 32


@dataclass(frozen=True)
class Scaling:
    granularity: Granularity
    group_size: int = 0
    calibration: Calibration = "min-max"
    percent: float = 100
    storage: Storage = "fp32"

    @property
    def scale_type(self) -> ScaleType:
        return "e8m0" if self.granularity == "mx" else _STORAGE[self.storage][0]

    @property
    def scale_use(self) -> ScaleUse:
        return _STORAGE[self.storage][1]


@dataclass(frozen=True, eq=False)
class Outcome:
    sqnr_db: float
    bits_per_value: float
    scale: Tensor  # of each block, or each sampled block
    operator: str | None
    preview: str
    health: Callable[[], Health]  # only the chosen scaling's is needed


@dataclass(frozen=True, eq=False)
class Scaler:
    context: Context
    data: Matrix
    format: Format
    backend: Backend

    def outcome(self, scaling: Scaling) -> Outcome:
        budget = self.data.budget(self.context)
        key = self.data.key, budget, self.format, self.backend.label, scaling
        return self.context.cached("outcomes", key, lambda: self._quantize(scaling), keep=32)

    def _shape(self, scaling: Scaling) -> tuple[int, int]:
        """Of the blocks worked on. One scale for the tensor is applied to a sample of rows."""
        m, k = self.data.values.shape
        shapes = {"group": (1, scaling.group_size), "block": (BLOCK, BLOCK), "mx": (1, MX_GROUP)}
        shapes["channel"] = (m, 1) if self.data.name == "x" else (1, k)
        return shapes.get(scaling.granularity, (1, k))

    def _quantize(self, scaling: Scaling) -> Outcome:
        data, shape, budget = self.data, self._shape(scaling), self.data.budget(self.context)
        blocks = self.context.cached(
            ("blocks", shape), (data.key, budget), lambda: sample_blocks(data.values, shape, budget)
        )
        codes = self._by_operator(scaling, blocks) or self._by_scale(scaling, blocks)
        noise = blocks.row_energies(codes.values.mul_(codes.scale[:, None]).sub_(blocks.values))
        sample = blocks.sample
        count = 1 if scaling.granularity == "tensor" else sample.total
        return Outcome(
            decibels(float(blocks.row_signal.sum()), float(noise.sum())),
            self.format.bits + SCALE_BITS[scaling.scale_type] * count / data.values.numel(),
            codes.scale,
            codes.operator,
            "" if sample.is_whole else f"{len(sample.index):,} of {sample.total:,} blocks",
            partial(token_health, blocks.row_signal, noise, blocks.row_counts),
        )

    def _by_operator(self, scaling: Scaling, blocks: Blocks) -> Codes | None:
        """The chip's dynamic quantizers find min-max scales for 16-bit rows themselves."""
        kind, dtype = scaling.granularity, self.data.values.dtype
        min_max = scaling.calibration == "min-max" and scaling.storage == "fp32"
        plain = min_max and dtype.itemsize == 2
        if kind != "mx" and not (plain and kind in ("token", "group")):
            return None
        return dynamically(self.backend.run, blocks.values.to(dtype), self.format, kind)

    def _by_scale(self, scaling: Scaling, blocks: Blocks) -> Codes:
        fmt, run = self.format, self.backend.run
        if scaling.granularity == "mx":
            return with_scale(None, blocks.values, fmt, mx_scale(blocks.peak, fmt))
        choice = scaling.granularity, scaling.group_size, scaling.calibration, scaling.percent
        key = self.data.key, len(blocks.values), fmt, choice
        exact = self.context.cached("scales", key, lambda: self._calibrate(scaling, blocks), keep=4)
        stored = store_scale(exact, scaling.scale_type).clamp(SMALLEST_SCALE, 2.0**126)
        if scaling.scale_use == "reciprocal":
            inverse = store_scale(stored.reciprocal(), scaling.scale_type)
            return with_scale(run, blocks.values, fmt, stored, multiplier=inverse)
        if scaling.scale_use == "read-back":
            codes = with_scale(run, blocks.values, fmt, exact)
            return Codes(codes.values, stored, codes.operator)
        return with_scale(run, blocks.values, fmt, stored)

    def _calibrate(self, scaling: Scaling, blocks: Blocks) -> Tensor:
        fmt, data = self.format, self.data
        if scaling.granularity != "tensor":
            return calibrate(blocks, fmt, scaling.calibration, scaling.percent)
        values = self.context.cached("sorted", data.key, lambda: distribution(data.values))
        kept = torch.ones(1)
        if scaling.calibration == "percentile":
            if threshold := values.percentile(scaling.percent):
                kept *= threshold / values.peak
        elif scaling.calibration == "mse":
            kept = torch.cat([torch.tensor(MSE_CANDIDATES), torch.linspace(1, 0.01, 100)])
        scale, zero = clipped_scale(values, fmt, kept)
        noise = rounding_noise(values, fmt, levels(fmt, scale, zero), fmt.rounding)
        return scale[noise.argmin()].reshape(1)
