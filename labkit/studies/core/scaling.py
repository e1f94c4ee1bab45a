"""Quantize a tensor under one scheme of scales, and keep what other schemes can reuse."""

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
BLOCK, MX_GROUP = 128, 32


@dataclass(frozen=True)
class Scheme:
    granularity: Granularity
    group_size: int = 0
    calibration: Calibration = "min-max"
    percent: float = 100
    storage: Storage = "fp32"

    @property
    def scale_type(self) -> ScaleType:
        return "e8m0" if self.granularity == "mx" else self.storage.split()[0]  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class Outcome:
    sqnr_db: float
    bits_per_value: float
    scale: Tensor  # of each block, or each sampled block
    operator: str | None
    preview: str
    health: Callable[[], Health]  # only the chosen scheme's is needed


@dataclass(frozen=True, eq=False)
class Scaler:
    context: Context
    data: Matrix
    format: Format
    backend: Backend

    def outcome(self, scheme: Scheme) -> Outcome:
        key = self.data.key, self.data.budget(self.context), self.format, self.backend.label, scheme
        return self.context.cached("outcomes", key, lambda: self._quantize(scheme), keep=32)

    def _shape(self, scheme: Scheme) -> tuple[int, int]:
        """Of the blocks worked on. One scale for the tensor is applied to a sample of rows."""
        m, k = self.data.values.shape
        shapes = {"group": (1, scheme.group_size), "block": (BLOCK, BLOCK), "mx": (1, MX_GROUP)}
        shapes["channel"] = (m, 1) if self.data.name == "x" else (1, k)
        return shapes.get(scheme.granularity, (1, k))

    def _quantize(self, scheme: Scheme) -> Outcome:
        data, shape, budget = self.data, self._shape(scheme), self.data.budget(self.context)
        blocks = self.context.cached(
            ("blocks", shape), (data.key, budget), lambda: sample_blocks(data.values, shape, budget)
        )
        codes = self._by_operator(scheme, blocks) or self._by_scale(scheme, blocks)
        noise = blocks.row_energies(codes.values.mul_(codes.scale[:, None]).sub_(blocks.values))
        sample, count = blocks.sample, 1 if scheme.granularity == "tensor" else blocks.sample.total
        return Outcome(
            decibels(float(blocks.row_signal.sum()), float(noise.sum())),
            self.format.bits + SCALE_BITS[scheme.scale_type] * count / data.values.numel(),
            codes.scale,
            codes.operator,
            "" if sample.is_whole else f"{len(sample.index):,} of {sample.total:,} blocks",
            partial(token_health, blocks.row_signal, noise, blocks.row_counts),
        )

    def _by_operator(self, scheme: Scheme, blocks: Blocks) -> Codes | None:
        """The chip's dynamic quantizers find min-max scales for 16-bit rows themselves."""
        kind, dtype = scheme.granularity, self.data.values.dtype
        plain = (scheme.calibration, scheme.storage) == ("min-max", "fp32") and dtype.itemsize == 2
        if kind != "mx" and not (plain and kind in ("token", "group")):
            return None
        return dynamically(self.backend.run, blocks.values.to(dtype), self.format, kind)

    def _by_scale(self, scheme: Scheme, blocks: Blocks) -> Codes:
        fmt, run = self.format, self.backend.run
        if scheme.granularity == "mx":
            return with_scale(None, blocks.values, fmt, mx_scale(blocks.peak, fmt))
        choice = scheme.granularity, scheme.group_size, scheme.calibration, scheme.percent
        key = self.data.key, len(blocks.values), fmt, choice
        exact = self.context.cached("scales", key, lambda: self._calibrate(scheme, blocks), keep=4)
        stored = store_scale(exact, scheme.scale_type).clamp(SMALLEST_SCALE, 2.0**126)
        if scheme.storage.endswith("reciprocal"):
            inverse = store_scale(stored.reciprocal(), scheme.scale_type)
            return with_scale(run, blocks.values, fmt, stored, multiplier=inverse)
        if scheme.storage.endswith("read-back"):
            codes = with_scale(run, blocks.values, fmt, exact)
            return Codes(codes.values, stored, codes.operator)
        return with_scale(run, blocks.values, fmt, stored)

    def _calibrate(self, scheme: Scheme, blocks: Blocks) -> Tensor:
        fmt, data = self.format, self.data
        if scheme.granularity != "tensor":
            return calibrate(blocks, fmt, scheme.calibration, scheme.percent)
        values = self.context.cached("sorted", data.key, lambda: distribution(data.values))
        kept = torch.ones(1)
        if scheme.calibration == "percentile" and (threshold := values.percentile(scheme.percent)):
            kept *= threshold / values.peak
        elif scheme.calibration == "mse":
            kept = torch.cat([torch.tensor(MSE_CANDIDATES), torch.linspace(1, 0.01, 100)])
        scale, zero = clipped_scale(values, fmt, kept)
        noise = rounding_noise(values, fmt, levels(fmt, scale, zero), fmt.rounding)
        return scale[noise.argmin()].reshape(1)
