"""Quantize a tensor under one way of scaling, and keep what other ways can reuse."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import Format
from labkit.ascend.formats.scales import SCALE_BITS, ScaleType, store_scale
from labkit.explorer.context import Context
from labkit.explorer.result import db_text
from labkit.metrics import decibels
from labkit.quant.blocks import MSE_CANDIDATES, Blocks, Calibration, calibrate, row_squares
from labkit.quant.distribution import distribution, levels, rounding_noise
from labkit.quant.scales import SMALLEST_SCALE, clipped_scale, mx_scale, row_peaks
from labkit.studies.core.data import Matrix
from labkit.studies.core.routes import Codes, dynamically, with_scale
from labkit.studies.core.sampling import (
    Sample,
    SampledBlocks,
    range_text,
    rows_within,
    sample_blocks,
    sample_rows,
)
from labkit.studies.core.tokens import Health, health_sentence, token_health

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
MX_GROUP = 32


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
    """What a scaling did to the tensor, or to a sample of its rows or of its blocks."""

    bits_per_value: float
    scale: Tensor  # of each block worked on
    operator: str | None
    rows: Sample
    blocks: Sample  # of those rows
    by_row: tuple[Tensor, Tensor]  # the energies of the signal and of the error
    row_counts: Tensor  # in proportion to how many of the tensor's rows each stands for
    margin_db: float  # how far the whole's SQNR may be from this one

    @property
    def sqnr_db(self) -> float:
        return decibels(*(self.rows.sum(energies) for energies in self.by_row))

    @property
    def health(self) -> Health:
        return token_health(*self.by_row, self.row_counts)

    @property
    def preview(self) -> str:
        for sample, noun in ((self.rows, "rows"), (self.blocks, "blocks")):
            if not sample.is_whole:
                return f"{len(sample.index):,} of {sample.total:,} {noun}, with their true scales"
        return ""

    @property
    def sqnr_text(self) -> str:
        if not self.preview:
            return db_text(self.sqnr_db)
        return range_text(self.sqnr_db - self.margin_db, self.sqnr_db + self.margin_db)

    def sentence(self, noun: str) -> str:
        """Say how the tokens fare. Sampled blocks hold only parts of them, which cannot tell."""
        if not self.blocks.is_whole:
            return f"Compute all gives the figures for each {noun}."
        return health_sentence(self.rows, *self.by_row, noun)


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
        (m, k), size = self.data.values.shape, scaling.group_size
        shapes = {"group": (1, size), "block": (size, size), "mx": (1, MX_GROUP)}
        shapes["channel"] = (m, 1)
        return shapes.get(scaling.granularity, (1, k))

    def _sample(self, shape: tuple[int, int]) -> tuple[Sample, SampledBlocks]:
        """Take whole rows where blocks lie within one, so that each token's error is known."""
        values, budget = self.data.values, self.data.budget(self.context)
        if shape[0] > 1:
            return sample_rows(row_peaks(values), None), sample_blocks(values, shape, budget)
        rows = sample_rows(row_peaks(values), rows_within(budget, values.shape[1]))
        return rows, sample_blocks(rows.take(values), shape, None)

    def _quantize(self, scaling: Scaling) -> Outcome:
        data, shape = self.data, self._shape(scaling)
        key = data.key, data.budget(self.context)
        rows, blocks = self.context.cached(("blocks", shape), key, lambda: self._sample(shape))
        codes = self._by_operator(scaling, blocks) or self._by_scale(scaling, blocks)
        error = codes.values.mul_(codes.scale[:, None]).sub_(blocks.values)
        # Blocks at the edge reach past the last row, and a sample of them may stop short of it.
        signal, noise, counts = (
            pad(per_row, (0, len(rows.index) - len(per_row)))
            for per_row in (blocks.row_signal, blocks.row_energies(error), blocks.row_counts)
        )
        margin_db = rows.margin_db(signal, noise)
        if not blocks.sample.is_whole:
            energies = (row_squares(part, blocks.peak) for part in (blocks.values, error))
            margin_db = blocks.sample.margin_db(*energies)
        count = math.prod(map(ceil_div, data.values.shape, shape))
        if scaling.granularity == "tensor":
            count = 1
        bits = self.format.bits + SCALE_BITS[scaling.scale_type] * count / data.values.numel()
        return Outcome(
            bits_per_value=bits,
            scale=codes.scale,
            operator=codes.operator,
            rows=rows,
            blocks=blocks.sample,
            by_row=(signal, noise),
            row_counts=counts * rows.weight,
            margin_db=margin_db,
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
        scale, zero = clipped_scale(values, fmt, kept, symmetric=True, top=None)
        noise = rounding_noise(values, fmt, levels(fmt, scale, zero), fmt.rounding)
        return scale[noise.argmin()].reshape(1)
